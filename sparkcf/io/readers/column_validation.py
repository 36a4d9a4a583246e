"""Convert the column of each role to its standard type, and mark the invalid values."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize, is_nested_or_binary, is_number, is_text, to_numpy_mask, unify_id_types
from sparkcf.io.readers.numbers import normalize_text
from sparkcf.kernels.arrays import Array
from sparkcf.settings.tables import MAX_ID_LENGTH, MAX_RATING

EMPTY_ERROR = "is empty"
INVALID_TIME_ERROR = "is not a time"
INEXACT_ID_ERROR = "is a fraction, or too large for its type to hold exactly"
# A long numeric id as a spreadsheet saves it: 1.23457E+12.
ROUNDED_ID_PATTERN = r"^\d[.,]\d+E\+\d\d$"


class ValidatedColumn(NamedTuple):
    """A converted column, and for each error a boolean mask of its rows. An error's text follows "its <role>"."""

    values: pa.ChunkedArray
    error_masks: dict[str, Array]


def validate_ids(columns: list[pa.ChunkedArray], description: str, *, is_delimited: bool) -> ValidatedColumn:
    """Return the first non-empty id of each row.

    Args:
        columns: One or more columns of numbers or text, in order of preference.
        description: The first column's description, for error messages.
        is_delimited: Whether the ids come from a delimited file, in which a spreadsheet may have rounded them.
    """
    error_masks: dict[str, Array] = {}
    nullable_columns = []
    for column in columns:
        if not is_text(column.type) and not is_number(column.type):
            raise UserError(f"{description} is of type {column.type!s:.60}, and ids must be integers or text.")
        is_missing = pc.equal(column, "") if is_text(column.type) else pc.is_null(column, nan_is_null=True)
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            is_inexact = ~_is_exact_integer(column) & ~to_numpy_mask(is_missing)
            error_masks[INEXACT_ID_ERROR] = error_masks.get(INEXACT_ID_ERROR, False) | is_inexact
            is_missing = pc.or_(is_missing, pa.array(is_inexact))
        nullable_columns.append(pc.if_else(is_missing, None, column) if pc.any(is_missing).as_py() else column)
    ids = nullable_columns[0]
    if len(columns) > 1:
        ids = pa.chunked_array(pc.coalesce(*unify_id_types(nullable_columns)))
    if is_text(ids.type):
        error_masks |= _find_text_id_errors(ids, is_delimited=is_delimited)
    if ids.null_count:
        error_masks[EMPTY_ERROR] = to_numpy_mask(ids.is_null())
    return ValidatedColumn(ids, error_masks)


def validate_behaviors(column: pa.ChunkedArray, description: str) -> ValidatedColumn:
    """Return `column` as trimmed lower-case text. `description` names it in error messages."""
    if is_nested_or_binary(column.type):
        raise UserError(f"{description} is of type {column.type!s:.60}, and must name a behavior.")
    names, codes = factorize(column.cast(pa.string()).fill_null(""))
    names = normalize_text(names)
    is_empty = to_numpy_mask(pc.equal(names, ""))[codes]
    return ValidatedColumn(pa.chunked_array([names.take(codes)]), {EMPTY_ERROR: is_empty})


def validate_ratings(numbers: Array, *, is_nullable: bool) -> ValidatedColumn:
    """Return `numbers`, from `parse_numbers`, as float32. NaN is an error unless `is_nullable`."""
    error_masks = {"is not a number": np.isinf(numbers), f"is beyond ±{MAX_RATING:,}": abs(numbers) > MAX_RATING}
    ratings = numbers.clip(-MAX_RATING, MAX_RATING).astype(np.float32)
    if not is_nullable:
        error_masks[EMPTY_ERROR] = np.isnan(ratings)
    return ValidatedColumn(pa.chunked_array([ratings]), error_masks)


def validate_timestamps(seconds: Array, *, is_nullable: bool) -> ValidatedColumn:
    """Return `seconds`, from `parse_times`, as a column. NaN is an error unless `is_nullable`."""
    error_masks = {INVALID_TIME_ERROR: np.isinf(seconds)}
    if not is_nullable:
        error_masks[EMPTY_ERROR] = np.isnan(seconds)
    return ValidatedColumn(pa.chunked_array([seconds]), error_masks)


def _find_text_id_errors(ids: pa.ChunkedArray, *, is_delimited: bool) -> dict[str, Array]:
    """Find overlong and rounded ids. A fast test on the bytes precedes each test on the characters."""
    error_masks = {}
    max_byte_length = pc.max(pc.binary_length(ids)).as_py() or 0
    if max_byte_length > MAX_ID_LENGTH:
        error_masks[f"is longer than {MAX_ID_LENGTH:,} characters"] = to_numpy_mask(
            pc.greater(pc.utf8_length(ids), MAX_ID_LENGTH)
        )
    data_buffers = (chunk.buffers()[2] for chunk in ids.chunks if len(chunk))
    if is_delimited and any(b"E+" in buffer.to_pybytes() for buffer in data_buffers):
        is_rounded = pc.match_substring_regex(ids, ROUNDED_ID_PATTERN)
        error_masks["has been rounded by a spreadsheet"] = to_numpy_mask(is_rounded)
    return error_masks


def _is_exact_integer(column: pa.ChunkedArray) -> Array:
    """Return a mask of the floats or decimals that are null or represent exactly one integer."""
    is_exact = pc.equal(pc.floor(column), column)
    if pa.types.is_floating(column.type):
        max_exact_integer = 2.0 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        is_exact = pc.and_(is_exact, pc.less_equal(pc.abs(column), max_exact_integer))
    return to_numpy_mask(pc.or_kleene(is_exact, column.is_null()))
