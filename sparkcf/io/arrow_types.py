"""Arrow type predicates, type promotion, and the conversion, factorization and hashing of id columns."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.kernels.arrays import Array
from sparkcf.kernels.hashing import hash_keys

# pandas writes the integer id 12000 as `12000.0` if its column has a missing value.
FLOAT_SUFFIX = ".0"
FLOAT_ID_PATTERN = r"^(0|-?[1-9][0-9]{0,19})\.0$"

# The names of attribute columns that hold display names.
DISPLAY_NAME_COLUMNS = ("name", "title", "label")
MAX_CATEGORY_DISTINCT_FRACTION = 0.6
MAX_DECIMAL_PRECISION = 38


def is_text(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a string or a large string."""
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype)


def is_number(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is an integer, floating-point or decimal type."""
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)


def is_list(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list, a large list or a fixed-size list."""
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def is_nested_or_binary(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a nested type or any binary type."""
    return pa.types.is_nested(dtype) or "binary" in str(dtype)


def is_display_name(column: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `column` is text with so many distinct values that it holds display names, not categories."""
    if not is_text(column.type):
        return False
    return pc.count_distinct(column).as_py() > MAX_CATEGORY_DISTINCT_FRACTION * pc.count(column).as_py()


def find_common_type(dtypes: set[pa.DataType]) -> pa.DataType:
    """Return the type to which all `dtypes` can be promoted, or string if there is none."""
    # No other numeric type holds every uint64.
    if pa.uint64() in dtypes and len(dtypes - {pa.null()}) > 1:
        return pa.string()
    schemas = [pa.schema({"": dtype}) for dtype in sorted(dtypes, key=str)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowInvalid, pa.ArrowTypeError:
        return pa.string()


def decode_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` without dictionary encoding."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def to_numpy_mask(mask: pa.Array | pa.ChunkedArray) -> Array:
    """Convert the boolean `mask` to NumPy, with nulls as false."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def to_id_text(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Cast `ids` to strings. Floats and decimals are formatted as integers."""
    if pa.types.is_floating(ids.type):
        ids = ids.cast(pa.int64())
    elif pa.types.is_decimal(ids.type):
        ids = ids.cast(pa.decimal128(MAX_DECIMAL_PRECISION, 0))
    return ids.cast(pa.string())


def unify_id_types(arrays: Sequence[pa.Array | pa.ChunkedArray]) -> list[pa.Array | pa.ChunkedArray]:
    """Cast the id `arrays` to one type: the type of the non-empty arrays if they agree, else int64 or string."""
    dtypes = {array.type for array in arrays if len(array)} or {arrays[0].type}
    if len(dtypes) == 1:
        dtype = dtypes.pop()
        return [array if len(array) else pa.array([], dtype) for array in arrays]
    if all(pa.types.is_integer(dtype) and dtype != pa.uint64() for dtype in dtypes):
        return [array.cast(pa.int64()) for array in arrays]
    return [to_id_text(array) for array in arrays]


def factorize(column: pa.ChunkedArray) -> tuple[pa.Array, Array]:
    """Return the distinct values of `column` in order of first occurrence, and each row's index into them."""
    if not len(column):  # Arrow cannot make an empty dictionary of every type.
        return pa.array([], column.type), np.zeros(0, np.int32)
    encoded = pc.dictionary_encode(column).combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def hash_ids(ids: pa.Array) -> Array:
    """Hash the text of each of `ids`, so that the result is independent of the file format. No id may be empty."""
    texts = to_id_text(ids)
    lengths = pc.binary_length(texts).to_numpy()
    starts = np.cumsum(lengths) - lengths
    concatenated = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), "")[0]
    id_bytes = np.frombuffer(concatenated.as_buffer(), np.uint8)
    offsets_in_id = np.arange(len(id_bytes)) - np.repeat(starts, lengths)
    return np.add.reduceat(hash_keys(0, offsets_in_id, id_bytes), starts)
