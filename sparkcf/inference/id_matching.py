"""Match a filter's ids with a model's: exactly, or by their form, which tells new ids from another system's."""

import re
import string
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.id_map import UNKNOWN, IdMap
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.io.arrow_types import to_id_text
from sparkcf.kernels.arrays import Array

ID_SAMPLE_SIZE = 10_000
# The fraction of some unknown ids that must have the form of known ids for all of them to count as new users.
MIN_PLAUSIBLE_FRACTION = 0.9
# The fraction of a model's ids that must be random or free text for other such ids to be plausible.
MIN_OPAQUE_FRACTION = 0.05

# Any letter, an uppercase letter, a lowercase letter, and each separator.
_CHARACTER_PATTERNS = (r"\pL", r"\p{Lu}", r"\p{Ll}", *map(re.escape, string.punctuation + " "))


def mark_known_ids(ids: pa.Array, id_maps: Sequence[IdMap]) -> Array:
    """Return a mask of the `ids` that are in any of `id_maps`."""
    return np.any([id_map.encode(ids) != UNKNOWN for id_map in id_maps], axis=0)


def sample_ids(ids: pa.Array) -> pa.Array:
    """Return at most `ID_SAMPLE_SIZE` evenly spaced `ids`, as text."""
    step = len(ids) // ID_SAMPLE_SIZE + 1
    return to_id_text(ids[::step])


def has_user_id_form(ids: pa.Array, user_id_maps: Sequence[IdMap], model: FittedModel) -> bool:
    """Return whether unknown ids are plausibly those of new users.

    A known user's id in another case or with other padding is not, and neither is an item's id.

    Args:
        ids: Distinct ids, none of which is in `user_id_maps`.
        user_id_maps: The known user ids, which define the form.
        model: The fitted model.
    """
    sample = sample_ids(ids)
    is_misspelled = pc.is_in(_normalize_ids(sample), _normalize_ids(to_id_text(model.users.ids.values)))
    # Users and items may share a range of integers, so an integer is never taken for an item's id.
    is_item = mark_known_ids(sample, [model.items.ids]) & ~np.asarray(pc.utf8_is_digit(sample))
    has_known_form = np.any([_match_id_form(sample, sample_ids(id_map.values)) for id_map in user_id_maps], axis=0)
    is_plausible = has_known_form & ~np.asarray(is_misspelled) & ~is_item
    return bool(is_plausible.mean() >= MIN_PLAUSIBLE_FRACTION)


def _normalize_ids(ids: pa.Array) -> pa.Array:
    """Remove case, surrounding spaces and the leading zeros of numbers."""
    return pc.replace_substring_regex(pc.utf8_lower(pc.utf8_trim_whitespace(ids)), r"(^|\D)0+(\d)", r"\1\2")


def _to_templates(ids: pa.Array) -> pa.Array:
    """Replace each number with 0, so that serial ids such as `u17` and `u900` have the same template."""
    return pc.replace_substring_regex(ids, r"^-?\d+|\d+", "0")


def _match_id_form(ids: pa.Array, known_ids: pa.Array) -> Array:
    """Return a mask of the `ids` that have the form of `known_ids`. Both are text."""
    known_templates = _to_templates(known_ids)
    is_match = np.asarray(pc.is_in(_to_templates(ids), known_templates))
    # Opaque ids, such as UUIDs, hashes, names and email addresses, each have a template of their own.
    template_counts = pc.value_counts(known_templates)
    unique_templates = template_counts.field("values").filter(pc.equal(template_counts.field("counts"), 1))
    opaque_ids = known_ids.filter(pc.is_in(known_templates, unique_templates))
    if len(opaque_ids) <= MIN_OPAQUE_FRACTION * len(known_ids):
        return is_match
    return is_match | _match_opaque_id_form(ids, opaque_ids)


def _match_opaque_id_form(ids: pa.Array, known_ids: pa.Array) -> Array:
    """Return a mask of the `ids` that have the separators, the letter case and any fixed length of `known_ids`."""
    is_match = np.ones(len(ids), bool)
    for pattern in _CHARACTER_PATTERNS:
        known_fraction = np.asarray(pc.match_substring_regex(known_ids, pattern)).mean()
        if known_fraction in (0, 1):
            is_match &= np.asarray(pc.match_substring_regex(ids, pattern)) == bool(known_fraction)
    known_lengths = pc.unique(pc.utf8_length(known_ids))
    if len(known_lengths) == 1:
        is_match &= np.asarray(pc.is_in(pc.utf8_length(ids), known_lengths))
    return is_match
