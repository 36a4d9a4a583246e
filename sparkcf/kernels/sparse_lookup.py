"""Random access to the cells of a CSR matrix whose columns may be unsorted, as those of a sparse product are."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from sparkcf.kernels.arrays import Array, Sparse, find_in_sorted, split_range

MAX_BUFFER_CELLS = 1 << 22


def scatter_row_batches(
    matrix: Sparse, sorted_rows: Array, batch_size: int, dtype: DTypeLike
) -> Iterator[tuple[slice, Array, Array]]:
    """Scatter each batch of rows into a dense buffer, in which a lookup needs no search.

    Only the cells that were written are reset after a batch, so the cost is proportional to the number of entries.

    Args:
        matrix: The matrix to read.
        sorted_rows: The row of each query, in ascending order.
        batch_size: The number of matrix rows in the buffer.
        dtype: The dtype of the buffer.

    Yields:
        (query_slice, row_offsets, buffer). For query j of `sorted_rows[query_slice]`, `buffer[row_offsets[j] + c]` is
        the cell in column c of its row, and is 0 for c = -1. The buffer is valid until the next iteration.
    """
    row_count, column_count = matrix.shape
    # Each row is preceded by one cell that stays 0, for column -1.
    stride = column_count + 1
    buffer = np.zeros(min(batch_size, row_count) * stride, dtype)
    for batch in split_range(row_count, batch_size):
        indptr = matrix.indptr[batch.start : batch.stop + 1]
        entry_slice = slice(indptr[0], indptr[-1])
        batch_offsets = np.arange(len(indptr) - 1) * stride + 1
        buffer_indices = np.repeat(batch_offsets, np.diff(indptr)) + matrix.indices[entry_slice]
        buffer[buffer_indices] = matrix.data[entry_slice]
        query_slice = slice(*np.searchsorted(sorted_rows, [batch.start, batch.stop]))
        yield query_slice, (sorted_rows[query_slice] - batch.start) * stride + 1, buffer
        buffer[buffer_indices] = 0


def lookup_cells(matrix: Sparse, rows: Array, columns: Array) -> Array:
    """Return `matrix[rows, columns]` as a dense vector of the matrix's dtype. The pairs may be in any order."""
    values = np.zeros(len(rows), matrix.dtype)
    order = np.argsort(rows, kind="stable")
    sorted_rows = rows[order].astype(np.int64)
    batch_size = max(1, MAX_BUFFER_CELLS // matrix.shape[1])
    for query_slice, row_offsets, buffer in scatter_row_batches(matrix, sorted_rows, batch_size, matrix.dtype):
        pair_indices = order[query_slice]
        values[pair_indices] = buffer[row_offsets + columns[pair_indices]]
    return values


def contains_entries(matrix: Sparse, columns: Array) -> Array:
    """Return whether `matrix` has an entry at (r, `columns[r, j]`), in the shape of `columns`. Column -1 has none."""
    rows = np.arange(matrix.shape[0], dtype=np.int64)
    # The additional column prevents the key of column -1 from matching an entry of the previous row.
    stride = matrix.shape[1] + 1
    entry_keys = np.sort(np.repeat(rows, np.diff(matrix.indptr)) * stride + matrix.indices)
    return find_in_sorted(entry_keys, rows[:, None] * stride + columns) >= 0
