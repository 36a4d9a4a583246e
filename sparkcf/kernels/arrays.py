"""Array type aliases, and helpers for batching, indexing and searching arrays."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]
type Sparse = Any
"""A `scipy.sparse.csr_array`."""

# Elements gathered from each operand per batch, so that both stay in the CPU cache.
DOT_BATCH_SIZE = 1 << 16
MIN_NORM = 1e-12


def split_range(count: int, batch_size: int) -> Iterator[slice]:
    """Yield slices of at most `batch_size` indices that cover `range(count)`.

    A `count` of 0 yields one empty slice, so that concatenated results keep their shape.
    """
    batch_size = max(batch_size, 1)
    for start in range(0, max(count, 1), batch_size):
        yield slice(start, min(start + batch_size, count))


def split_by_weight(weights: Array, budget: float) -> Iterator[slice]:
    """Return consecutive slices that cover `weights`, each with a total weight of about `budget`."""
    batch_indices = np.cumsum(weights) // budget
    inner_bounds = np.flatnonzero(np.diff(batch_indices)) + 1
    bounds = [0, *inner_bounds.tolist(), len(weights)]
    return (slice(start, stop) for start, stop in pairwise(bounds))


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Concatenate `arange(start, start + length)` over the elements of `starts` and `lengths`."""
    output_starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - output_starts, lengths)


def take_rows_or_zero(values: Array, codes: Array) -> Array:
    """Return `values[codes]`, with zeros where a code is at least `len(values)`, as an unknown id's code is."""
    if not len(values):
        return np.zeros((len(codes), *values.shape[1:]), values.dtype)
    rows = values.take(codes, axis=0, mode="clip")
    rows[codes >= len(values)] = 0
    return rows


def normalize_rows(vectors: Array) -> Array:
    """Scale each row of `vectors` to unit L2 norm, as float32. A row of zeros is unchanged."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.maximum(norms, MIN_NORM)).astype(np.float32)


def compute_pair_dots(left: Array, rows: Array, right: Array, columns: Array) -> Array:
    """Return `(left @ right.T)[rows, columns]` as float32, without forming the product.

    Args:
        left: Row vectors, shape (row_count, rank).
        rows: For each pair, an index into `left`.
        right: Column vectors, shape (column_count, rank).
        columns: For each pair, an index into `right`.
    """
    dots = np.empty(len(rows), np.float32)
    rank = max(left.shape[1], 1)
    for batch in split_range(len(rows), DOT_BATCH_SIZE // rank):
        np.einsum(
            "nk,nk->n",
            left.take(rows[batch], axis=0),
            right.take(columns[batch], axis=0),
            out=dots[batch],
            casting="same_kind",
        )
    return dots


def multiply_batched(matrices: Array, vectors: Array) -> Array:
    """Return `matrices[b] @ vectors[b]` for each b."""
    return (matrices @ vectors[..., None])[..., 0]


def append_zero_row(values: Array) -> Array:
    """Return a copy of `values` with a last row of zeros, which padding indices can refer to."""
    zero_row = np.zeros((1, *values.shape[1:]), values.dtype)
    return np.concatenate([values, zero_row])


def find_in_sorted(sorted_keys: Array, queries: Array) -> Array:
    """Return the index of the first occurrence in `sorted_keys` of each of `queries`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(np.shape(queries), -1)
    indices = np.searchsorted(sorted_keys, queries)
    return np.where(sorted_keys.take(indices, mode="clip") == queries, indices, -1)
