"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas.

Such a cell is prefixed with an apostrophe. So is a cell that already looks escaped, which makes the escaping
reversible. The suffix of a file's name marks it as escaped, so apostrophes in other files are never removed.
"""

import pyarrow as pa
import pyarrow.compute as pc

ESCAPED_CSV_SUFFIX = ".sparkcf.csv"

_FORMULA_PATTERN = r"^'*([\s\pZ\pC]*[-=+@＝＋－＠]|[\t\r\n])"
_NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?([eE][-+]?\d+)?$"


def has_escaped_formulas(path: str) -> bool:
    """Return whether the file name in `path` marks a CSV file that sparkcf wrote, compressed afterwards or not."""
    file_name = path.rsplit("/", 1)[-1]
    return ESCAPED_CSV_SUFFIX in file_name


def escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix with an apostrophe every string in `texts` that looks like a formula or an escaped formula."""
    return pc.if_else(_is_formula(texts), pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def unescape_formulas(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove from `texts` the apostrophes that `escape_formulas` added."""
    without_first_character = pc.utf8_replace_slice(texts, 0, 1, "")
    is_escaped = pc.and_(pc.starts_with(texts, "'"), _is_formula(without_first_character))
    return pc.if_else(is_escaped, without_first_character, texts)


def _is_formula(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the mask of the strings that need escaping. A plain negative number does not."""
    starts_like_formula = pc.match_substring_regex(texts, _FORMULA_PATTERN)
    is_negative_number = pc.match_substring_regex(texts, _NEGATIVE_NUMBER_PATTERN)
    return pc.and_not(starts_like_formula, is_negative_number)
