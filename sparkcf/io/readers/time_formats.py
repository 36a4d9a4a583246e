"""Parse times with a `strptime` pattern.

Arrow's `strptime` lacks `%f` and ignores `%Z`, and executors need not have pandas. So a regular expression splits
each value into its fields, and Arrow parses those that it supports.
"""

import re
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize, is_number
from sparkcf.io.readers.numbers import is_missing_marker, normalize_text
from sparkcf.kernels.arrays import Array

DIRECTIVE_PATTERNS = {
    **dict.fromkeys(("%y", "%m", "%d", "%H", "%I", "%M", "%S"), r"\d\d?"),
    **dict.fromkeys(("%a", "%A", "%b", "%B"), "[a-z]+"),
    "%Y": r"\d{4}",
    "%j": r"\d{1,3}",
    "%p": "[ap]m",
    "%f": r"\d{1,9}",
    "%z": r"z|[-+]\d\d(?::?\d\d)?",
    "%Z": "utc|gmt|z",
}
DIRECTIVE_ALIASES = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d"}


def parse_with_format(column: pa.ChunkedArray, time_format: str) -> Array:
    """Return seconds since 1970: NaN for a missing value, and infinity for one that does not match.

    Args:
        column: Text or numbers.
        time_format: The `strptime` pattern.
    """
    time_format = re.sub(r"%-?(.)", _expand_directive, time_format)
    pattern = _build_pattern(time_format)
    if is_number(column.type):  # A number has lost its leading zeros.
        width = len(datetime(2000, 1, 1).strftime(time_format))
        column = pc.utf8_lpad(column.cast(pa.string()), width, "0")
    distinct_texts, codes = factorize(column.fill_null(""))
    texts = normalize_text(distinct_texts)
    matches = pc.extract_regex(texts, pattern)
    seconds = np.where(is_missing_marker(texts), np.nan, np.inf)
    seconds[np.flatnonzero(matches.is_valid())] = _convert_fields(matches.drop_null())
    return seconds[codes]


def _expand_directive(match: re.Match[str]) -> str:
    """Remove the flag from a directive such as `%-d`, and expand an alias such as `%F`."""
    directive = f"%{match[1]}"
    return DIRECTIVE_ALIASES.get(directive, directive)


def _build_pattern(time_format: str) -> str:
    """Return a regular expression with a group for each directive, named by its letter."""
    unused_patterns = dict(DIRECTIVE_PATTERNS)
    if "%z" in time_format:  # The offset determines the instant, so any zone name is acceptable.
        unused_patterns["%Z"] = "[a-z]+"
    fragments = []
    for token in re.findall(r"%.?|\s+|.", time_format):
        if token in unused_patterns:
            fragments.append(f"(?P<{token[1]}>{unused_patterns.pop(token)})")
        elif token.startswith("%"):
            raise UserError(
                f"input.time_format '{time_format}' is not a valid strptime pattern: {token} is repeated, "
                f"or is not one of {' '.join(DIRECTIVE_PATTERNS)}."
            )
        else:
            fragments.append(r"\s+" if token.isspace() else re.escape(token.lower()))
    if not re.search("%[Yy]", time_format):
        raise UserError(f"input.time_format '{time_format}' has no year: add %Y or %y.")
    return f"^{''.join(fragments)}$"


def _convert_fields(matches: pa.StructArray) -> Array:
    """Convert the groups of `_build_pattern` to seconds since 1970, or to infinity if they are not a valid time."""
    fields = {field.name: matches.field(field.name) for field in matches.type}
    arrow_fields = {letter: texts for letter, texts in fields.items() if letter not in "fzZ"}
    arrow_format = "|".join(f"%{letter}" for letter in arrow_fields)
    joined = pc.binary_join_element_wise(*arrow_fields.values(), "|")
    timestamps = pc.strptime(joined, arrow_format, "s", error_is_null=True)
    seconds = timestamps.cast(pa.int64()).cast(pa.float64())
    if "f" in fields:
        fractions = pc.binary_join_element_wise("0", fields["f"], ".").cast(pa.float64())
        seconds = pc.add(seconds, fractions)
    if "z" in fields:
        # The start of 1970 in a zone is the zone's UTC offset, negated.
        local_epochs = pc.binary_join_element_wise("1970", pc.utf8_upper(fields["z"]), " ")
        seconds = pc.add(seconds, pc.strptime(local_epochs, "%Y %z", "s", error_is_null=True).cast(pa.int64()))
    return seconds.fill_null(np.inf).to_numpy()
