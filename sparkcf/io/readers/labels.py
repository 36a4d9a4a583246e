"""Convert a binary label column, such as `clicked`, to the behaviors `clicked=1` and `clicked=0`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize
from sparkcf.io.readers.behavior_names import is_cancellation_name, is_target_name
from sparkcf.io.readers.column_validation import ValidatedColumn
from sparkcf.io.readers.numbers import MISSING_MARKERS, normalize_text
from sparkcf.io.readers.raw_batch import ReadOptions
from sparkcf.io.readers.table_specs import (
    COUNT_LABELS,
    find_label_candidates,
    format_column_names,
    normalize_column_name,
)
from sparkcf.kernels.arrays import Array

TRUE_WORDS = ("true", "t", "yes", "y")
FALSE_WORDS = ("false", "f", "no", "n")
NUMBER_PATTERN = r"^[-+]?\d+(\.\d+)?(e[-+]?\d+)?$"
SAMPLE_ROW_COUNT = 1000


def find_label_column(table: pa.Table, column_names: Sequence[str], options: ReadOptions, origin: str) -> str | None:
    """Return the name of the label column, or None if the table has none.

    Args:
        table: The rows, with the input's own columns.
        column_names: All columns of the input, including those that were not read.
        options: The read options. A column named by `columns.label` is returned whatever its values are.
        origin: The file name, for error messages.
    """
    tiers = find_label_candidates(column_names, options.table_spec, options.columns)
    if options.columns.label:
        if options.table_spec.is_strict and not tiers:
            raise UserError(
                f"columns.label names '{options.columns.label}', "
                f"and {origin} has only: {format_column_names(column_names)}."
            )
        return tiers[0][0] if tiers else None
    for tier in tiers:
        names = [name for name in tier if _has_label_values(table, name)]
        if len(names) > 1:
            raise UserError(f"{origin} has both '{names[0]}' and '{names[1]}': name the label in columns.label.")
        if names:
            return names[0]
    return None


def convert_labels(labels: pa.ChunkedArray, name: str, behaviors: pa.ChunkedArray | None) -> ValidatedColumn:
    """Return the behavior column that results from a label column.

    Args:
        labels: The label column. A value above 0 is positive.
        name: The label column's name, which prefixes the new behaviors.
        behaviors: The table's behavior column, if any. Rows keep their behavior unless their label is negative.
    """
    values = _parse_labels(labels)
    prefix = normalize_column_name(name)
    error_masks = {"is not a number, true/false or yes/no": np.isinf(values)}
    is_negative = values <= 0
    if behaviors is None:
        error_masks["is empty"] = np.isnan(values)
        positive_behaviors = f"{prefix}=1"
    else:
        # A purchase or a return keeps its behavior, whether or not a recommendation was clicked.
        behavior_names, behavior_codes = factorize(behaviors)
        overrides_label = [is_target_name(text) or is_cancellation_name(text) for text in behavior_names.to_pylist()]
        is_negative &= ~np.array(overrides_label, bool)[behavior_codes]
        positive_behaviors = behaviors
    converted = pc.if_else(pa.chunked_array([is_negative]), f"{prefix}=0", positive_behaviors)
    return ValidatedColumn(converted, error_masks)


def _has_label_values(table: pa.Table, name: str) -> bool:
    """Return whether the column is binary, or is numeric and has the name of a count."""
    column = table[table.column_names.index(name)]
    # The sample rejects a text column without parsing all its distinct values.
    if np.isinf(_parse_labels(column.slice(0, SAMPLE_ROW_COUNT))).any():
        return False
    values = _parse_labels(column)
    distinct_values = np.unique(values[~np.isnan(values)])
    if not len(distinct_values) or np.isinf(distinct_values).any():
        return False
    if normalize_column_name(name) in COUNT_LABELS:
        return True
    return bool(np.isin(distinct_values, (0, 1)).all() or np.isin(distinct_values, (-1, 1)).all())


def _parse_labels(column: pa.ChunkedArray) -> Array:
    """Return each label as a float: NaN if it is empty, and infinity if it is neither a number nor a boolean."""
    try:
        distinct_texts, codes = factorize(column.cast(pa.string()).fill_null(""))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return np.full(len(column), np.inf)
    texts = pc.replace_substring(normalize_text(distinct_texts), ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(texts, NUMBER_PATTERN), texts, "inf")
    for words, number in ((TRUE_WORDS, "1"), (FALSE_WORDS, "0"), (MISSING_MARKERS, "nan")):
        numbers = pc.if_else(pc.is_in(texts, pa.array(words)), number, numbers)
    return numbers.cast(pa.float64()).to_numpy()[codes]
