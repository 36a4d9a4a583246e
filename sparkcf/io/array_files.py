"""Store a dense array, a sparse matrix or a bytes object as one Parquet file.

The file has one row per row of the array. Column `code` is the row index, and column `value` holds the row's values.
A sparse matrix has a third column, `columns`, with their column indices. A bytes object is a single row.
"""

from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array

VALUES_PER_ROW_GROUP = 1 << 22

type StoredArray = Array | sp.sparray | bytes


class ArrayReference(TypedDict):
    """The JSON object that refers to an array file. Its keys are part of the model format."""

    table: str
    """The name of the file."""
    form: Literal["bytes", "sparse", "dense"]
    shape: NotRequired[tuple[int, ...]]
    dtype: NotRequired[str]


def write_array(array: StoredArray, path: Path) -> ArrayReference:
    """Write `array` to the file `path`, and return the reference that `read_array` needs."""
    if isinstance(array, bytes):
        _write_columns({"value": pa.array([array], pa.large_binary())}, path, value_count=1)
        return ArrayReference(table=path.name, form="bytes")
    if sp.issparse(array):
        return _write_sparse_matrix(array, path)
    return _write_dense_array(array, path)


def read_array(reference: ArrayReference, path: Path) -> StoredArray:
    """Read the array that `reference` describes from the file `path`. A sparse matrix is returned in CSR format."""
    table = pq.ParquetFile(path, page_checksum_verification=True).read()
    value_column = table["value"].combine_chunks()
    if reference["form"] == "bytes":
        return value_column[0].as_py()
    shape = tuple(reference["shape"])
    flat_values = np.array(value_column.flatten() if len(shape) > 1 else value_column, reference["dtype"])
    if reference["form"] == "dense":
        return flat_values.reshape(shape)
    column_indices = np.array(table["columns"].combine_chunks().flatten(), np.int32)
    row_offsets = np.array(value_column.offsets, np.int32)
    matrix = sp.csr_array((flat_values, column_indices, row_offsets), shape=shape)
    matrix.check_format()  # SciPy's matrix products do not check bounds.
    return matrix


def _write_sparse_matrix(matrix: sp.sparray, path: Path) -> ArrayReference:
    matrix = matrix.tocsr()
    row_offsets = pa.array(matrix.indptr, pa.int64())
    columns = {
        "columns": pa.LargeListArray.from_arrays(row_offsets, pa.array(matrix.indices)),
        "value": pa.LargeListArray.from_arrays(row_offsets, pa.array(matrix.data)),
    }
    _write_columns(columns, path, value_count=matrix.nnz)
    return ArrayReference(table=path.name, form="sparse", shape=matrix.shape, dtype=matrix.dtype.name)


def _write_dense_array(array: Array, path: Path) -> ArrayReference:
    value_column = pa.array(array.ravel())
    if array.ndim > 1:
        values_per_row = array.size // max(len(array), 1)
        row_offsets = pa.array(np.arange(len(array) + 1) * values_per_row)
        value_column = pa.LargeListArray.from_arrays(row_offsets, value_column)
    _write_columns({"value": value_column}, path, value_count=array.size)
    return ArrayReference(table=path.name, form="dense", shape=array.shape, dtype=array.dtype.name)


def _write_columns(columns: dict[str, pa.Array], path: Path, value_count: int) -> None:
    """Write `code` and `columns`, which hold `value_count` values, in row groups of about VALUES_PER_ROW_GROUP."""
    row_count = len(columns["value"])
    table = pa.table({"code": np.arange(row_count, dtype=np.int32), **columns})
    pq.write_table(
        table,
        path,
        row_group_size=max(1, VALUES_PER_ROW_GROUP * row_count // max(value_count, 1)),
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
