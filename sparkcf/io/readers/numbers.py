"""Parse numbers with locale-specific decimal marks, thousands separators and missing-value markers."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize, is_number, is_text
from sparkcf.kernels.arrays import Array
from sparkcf.settings.tables import InputSettings

MISSING_MARKERS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n", "?", "")
EXPONENT_PATTERN = r"(e[-+]?\d+)?"
TRIAL_CAST_ROW_COUNT = 100


def normalize_text(texts: pa.Array) -> pa.Array:
    """Return `texts` trimmed, in lower case, and with ASCII digits and minus signs."""
    trimmed = pc.utf8_trim_whitespace(pc.utf8_normalize(texts, "NFKC"))
    return pc.replace_substring(pc.utf8_lower(trimmed), "\N{MINUS SIGN}", "-")


def is_missing_marker(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a mask of the lower-case `texts` that are in `MISSING_MARKERS`."""
    return pc.is_in(texts, pa.array(MISSING_MARKERS))


def try_cast(texts: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray | None:
    """Return `texts` cast to `dtype`, or None if Arrow cannot parse every value."""
    with suppress(pa.ArrowInvalid):
        # Each failed value is slow, so cast a prefix first.
        texts.slice(0, TRIAL_CAST_ROW_COUNT).cast(dtype)
        return texts.cast(dtype)
    return None


def parse_numbers(column: pa.ChunkedArray, settings: InputSettings, description: str) -> Array:
    """Return each value as float64: NaN if it is missing, and infinity if it is not a number.

    Args:
        column: Numbers, booleans or text.
        settings: The input settings. If `decimal` is unset, the decimal mark is detected.
        description: The column's description, for error messages.
    """
    if is_number(column.type) or pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy()
    if not is_text(column.type):
        raise UserError(f"{description} is of type {column.type!s:.60}, and must be a number.")
    if settings.decimal != ",":
        numbers = try_cast(column, pa.float64())
        if numbers is not None:
            return numbers.to_numpy()

    distinct_texts, codes = factorize(column.fill_null(""))
    texts = normalize_text(distinct_texts)
    decimal_mark = settings.decimal or _detect_decimal_mark(texts, description)
    thousands_separator = "[., ']".replace(decimal_mark, "")
    integer_pattern = rf"([1-9]\d{{0,2}}({thousands_separator}\d{{3}})+|\d+)"
    mantissa_pattern = rf"({integer_pattern}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    is_valid = _match_fully(texts, f"[-+]?{mantissa_pattern}{EXPONENT_PATTERN}")
    literals = pc.replace_substring_regex(texts, f"{thousands_separator}|^[+]", "")
    literals = pc.replace_substring(literals, decimal_mark, ".")
    numbers = pc.if_else(is_valid, literals, "inf").cast(pa.float64())
    return pc.if_else(is_missing_marker(texts), np.nan, numbers).to_numpy()[codes]


def try_parse_numbers(texts: pa.ChunkedArray, settings: InputSettings, description: str) -> pa.ChunkedArray | None:
    """Return a text column as int64 or float64, or None if a value is not a number or has a leading zero.

    Args:
        texts: The column. Missing-value markers become nulls.
        settings: The input settings.
        description: The column's description, for error messages.
    """
    distinct_texts = normalize_text(pc.unique(texts).drop_null())
    distinct_texts = distinct_texts.filter(pc.invert(is_missing_marker(distinct_texts)))
    if not pc.all(_match_fully(distinct_texts, rf"[-+]?[\d., ']+{EXPONENT_PATTERN}")).as_py():
        return None
    if pc.any(_match_fully(distinct_texts, r"0\d+")).as_py():  # A code, such as a postal code.
        return None
    integers = try_cast(texts, pa.int64())
    if integers is not None:
        return integers
    numbers = parse_numbers(texts, settings, description)
    return None if np.isinf(numbers).any() else pa.chunked_array([pa.array(numbers, from_pandas=True)])


def _match_fully(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _detect_decimal_mark(texts: pa.Array, description: str) -> str:
    """Return the decimal mark of the unambiguous values. `1,234` is ambiguous."""
    is_ambiguous = _match_fully(texts, r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

    def select_decimals(decimal_mark: str, thousands_separator: str) -> pa.Array:
        pattern = rf"[-+]?[\d{thousands_separator} ']*[{decimal_mark}]\d+{EXPONENT_PATTERN}"
        return texts.filter(pc.and_not(_match_fully(texts, pattern), is_ambiguous))

    point_decimals = select_decimals(".", ",")
    comma_decimals = select_decimals(",", ".")
    if len(point_decimals) and len(comma_decimals):
        raise UserError(
            f"{description} has both '{point_decimals[0]}' and '{comma_decimals[0]}': use one decimal mark."
        )
    if len(comma_decimals):
        return ","
    ambiguous_commas = texts.filter(pc.and_(is_ambiguous, pc.match_substring(texts, ",")))
    if len(ambiguous_commas) and not len(point_decimals):
        raise UserError(
            f"{description} has '{ambiguous_commas[0]}', whose comma may be a decimal mark or a thousands separator: "
            "set input.decimal."
        )
    return "."
