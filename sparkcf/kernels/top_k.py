"""Top-k selection in each row of a score matrix.

Ties are broken by the lower column. A column whose score is -inf or NaN is never selected.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, Sparse, split_range
from sparkcf.kernels.sparse_lookup import contains_entries
from sparkcf.kernels.tiles import group_rows_by_degree

# Scores in one batch of a product: 4 MB stay in a last-level cache that is shared with other cores.
SCORE_BATCH_SIZE = 1 << 20
MIN_ROW_BATCH_SIZE = 64
ROW_BATCH_ALIGNMENT = 16
MAX_GROUP_SIZE = 128
SPARSE_ENTRY_BATCH_SIZE = 1 << 17
# A row with more than this multiple of k candidates is partitioned before it is sorted.
MIN_PARTITION_RATIO = 4


class TopK(NamedTuple):
    """The selected columns of each row, by descending score.

    Attributes:
        columns: int32, shape (row_count, k). A row with fewer than k results is padded with -1.
        scores: float32, shape (row_count, k), padded with -inf.
    """

    columns: Array
    scores: Array

    @staticmethod
    def create_empty(row_count: int, k: int) -> TopK:
        """Return `row_count` rows of `k` positions that hold only padding."""
        return TopK(np.full((row_count, k), -1, np.int32), np.full((row_count, k), -np.inf, np.float32))

    def set_rows(self, rows: Array | slice, other: TopK) -> None:
        """Copy `other`, which may have a smaller k, into the leading positions of `rows`."""
        width = other.columns.shape[1]
        self.columns[rows, :width] = other.columns
        self.scores[rows, :width] = other.scores

    def keep_positive(self) -> TopK:
        """Return a copy in which the results with a score of at most 0 are replaced by padding."""
        is_positive = self.scores > 0
        return TopK(np.where(is_positive, self.columns, -1), np.where(is_positive, self.scores, -np.inf))

    def to_pairs(self) -> tuple[Array, Array]:
        """Return the row and the column of each result, without padding."""
        is_filled = self.columns >= 0
        return np.nonzero(is_filled)[0], self.columns[is_filled]


def select_top_k(columns: Array, scores: Array, k: int) -> TopK:
    """Return the top `k` of each row's candidates.

    Args:
        columns: The column of each candidate, in a shape that broadcasts to that of `scores`.
        scores: Shape (row_count, candidate_count).
        k: The number of results per row.
    """
    keys = _encode_sort_keys(columns, scores)
    if keys.shape[1] > MIN_PARTITION_RATIO * k:
        keys.partition(k - 1, axis=1)
        keys = keys[:, :k].copy()
    keys.sort(axis=1)
    top = TopK.create_empty(len(keys), k)
    top.set_rows(slice(None), _decode_sort_keys(keys[:, :k]))
    return top


def _encode_sort_keys(columns: Array, scores: Array) -> Array:
    """Pack each score and column into an int64 whose order is by descending score, then by ascending column."""
    scores = np.fmax(scores, -np.inf, dtype=np.float32)  # Converts NaN to -inf.
    scores += 0  # Converts -0.0 to 0.0, so that the two are tied.
    keys = (~_flip_negative_magnitudes(scores.view(np.int32))).astype(np.int64, order="C")
    keys <<= 32
    keys |= columns.astype(np.uint32, copy=False)
    return keys


def _decode_sort_keys(keys: Array) -> TopK:
    scores = _flip_negative_magnitudes(~(keys >> 32).astype(np.int32)).view(np.float32)
    return TopK(np.where(scores > -np.inf, keys.astype(np.int32), -1), scores)


def _flip_negative_magnitudes(bits: Array) -> Array:
    """Map float32 bit patterns to int32 values in the order of the floats. The mapping is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def select_top_k_of_product(
    left: Array, right: Array, k: int, excluded: Sparse = None, allowed: Array | None = None
) -> TopK:
    """Return the top `k` of each row of `left @ right.T`, computed in batches of rows.

    Args:
        left: Shape (row_count, rank).
        right: Shape (column_count, rank).
        k: The number of results per row.
        excluded: A matrix with an entry at each (row, column) that must not be selected.
        allowed: A mask of the columns that may be selected. The default is all.
    """
    candidates = np.arange(len(right)) if allowed is None else np.flatnonzero(allowed)
    top = TopK.create_empty(len(left), k)
    if not len(candidates) or not len(left):
        return top
    if excluded is not None and allowed is not None:
        excluded = excluded[:, candidates]

    group_size = int(np.clip(np.sqrt(len(candidates) / k), 1, MAX_GROUP_SIZE))
    padded_count = len(candidates) + -len(candidates) % group_size
    right = np.resize(right[candidates].astype(np.float32, copy=False), (padded_count, right.shape[1]))
    aligned_batch_size = SCORE_BATCH_SIZE // padded_count // ROW_BATCH_ALIGNMENT * ROW_BATCH_ALIGNMENT
    batch_size = max(MIN_ROW_BATCH_SIZE, aligned_batch_size)
    buffer = np.empty(padded_count * min(batch_size, len(left)), np.float32)

    for batch in split_range(len(left), batch_size):
        row_count = batch.stop - batch.start
        transposed_scores = buffer[: padded_count * row_count].reshape(padded_count, row_count)
        np.matmul(right, left[batch].T, out=transposed_scores)
        transposed_scores[len(candidates) :] = -np.inf
        if excluded is not None:
            indptr = excluded.indptr[batch.start : batch.stop + 1]
            excluded_rows = np.repeat(np.arange(row_count), np.diff(indptr))
            transposed_scores[excluded.indices[indptr[0] : indptr[-1]], excluded_rows] = -np.inf
        top.set_rows(batch, _select_top_k_by_groups(transposed_scores, group_size, k))
    return TopK(np.where(top.columns < 0, -1, candidates[top.columns]).astype(np.int32), top.scores)


def _select_top_k_by_groups(transposed_scores: Array, group_size: int, k: int) -> TopK:
    """Select from scores of shape (column_count, row_count), in groups of `group_size` consecutive columns.

    The top k columns are in the k groups with the highest maxima, and a maximum is far cheaper than a sort.
    """
    column_count, row_count = transposed_scores.shape
    group_count = column_count // group_size
    group_maxima = transposed_scores.reshape(group_count, group_size, row_count).max(axis=1).T
    top_groups = select_top_k(np.arange(group_count), group_maxima, min(k, group_count)).columns
    # A padding group of -1 expands to negative columns.
    columns = (top_groups[..., None] * group_size + np.arange(group_size, dtype=np.int32)).reshape(row_count, -1)
    scores = transposed_scores.ravel().take(columns * np.int64(row_count) + np.arange(row_count)[:, None], mode="clip")
    return select_top_k(columns, np.where(columns < 0, -np.inf, scores), k)


def select_top_k_of_sparse(scores: Sparse, k: int, excluded: Sparse = None, allowed: Array | None = None) -> TopK:
    """Return the top `k` of each row's stored entries.

    Args:
        scores: Shape (row_count, column_count).
        k: The number of results per row.
        excluded: A matrix with an entry at each (row, column) that must not be selected.
        allowed: A mask of the columns that may be selected. The default is all.
    """
    row_count = scores.shape[0]
    # The padding of `group_rows_by_degree` refers to the appended element.
    values = np.append(scores.data, np.float32(-np.inf)).astype(np.float32, copy=False)
    columns = np.append(scores.indices, np.int32(0)).astype(np.int32)
    if allowed is not None:
        values[~allowed[columns]] = -np.inf
    excluded_counts = np.zeros(row_count, int) if excluded is None else np.diff(excluded.indptr)

    top = TopK.create_empty(row_count, k)
    for rows, _, entry_indices in group_rows_by_degree(scores.indptr, SPARSE_ENTRY_BATCH_SIZE):
        # Select enough candidates that k remain after the exclusions.
        max_excluded_count = int(excluded_counts[rows].max())
        candidate_count = min(k + max_excluded_count, entry_indices.shape[1])
        batch_top = select_top_k(columns.take(entry_indices), values.take(entry_indices), candidate_count)
        if max_excluded_count:
            is_excluded = contains_entries(excluded[rows], batch_top.columns)
            batch_top = select_top_k(batch_top.columns, np.where(is_excluded, -np.inf, batch_top.scores), k)
        top.set_rows(rows, batch_top)
    return top


def select_top_k_of_shared_scores(
    scores: Array, row_count: int, k: int, excluded: Sparse, allowed: Array | None = None
) -> TopK:
    """Return the top `k` for rows that have the same scores and differ only in their exclusions.

    Args:
        scores: One score per column.
        row_count: The number of rows.
        k: The number of results per row.
        excluded: A matrix with an entry at each (row, column) that must not be selected.
        allowed: A mask of the columns that may be selected. The default is all.
    """
    is_candidate = scores > -np.inf
    if allowed is not None:
        is_candidate &= allowed
    ranking = np.argsort(-scores, kind="stable")
    ranking = ranking[is_candidate[ranking]]

    # A row's result at position j has the rank j + s, where s is the number of the row's excluded ranks that are
    # preceded by at most j eligible ranks.
    excluded_ranks = excluded[:, ranking].tocsr()
    excluded_ranks.sum_duplicates()  # An item that was purchased twice has two entries.
    entry_rows = np.repeat(np.arange(row_count), np.diff(excluded_ranks.indptr))
    preceding_excluded_counts = np.arange(excluded_ranks.nnz) - excluded_ranks.indptr[entry_rows]
    preceding_eligible_counts = excluded_ranks.indices - preceding_excluded_counts
    affects_result = preceding_eligible_counts < k
    flat_positions = entry_rows[affects_result] * k + preceding_eligible_counts[affects_result]
    skip_counts = np.bincount(flat_positions, minlength=row_count * k).reshape(row_count, k)
    ranks = np.minimum(np.arange(k) + skip_counts.cumsum(axis=1), len(ranking))

    padded_columns = np.append(ranking, np.int32(-1)).astype(np.int32)
    padded_scores = np.append(scores[ranking], np.float32(-np.inf)).astype(np.float32)
    return TopK(padded_columns[ranks], padded_scores[ranks])


def to_sparse_matrix(top: TopK, column_count: int) -> Sparse:
    """Return the scores of `top`, without padding, as a matrix with `column_count` columns and sorted indices."""
    is_filled = top.columns >= 0
    indptr = np.r_[0, np.cumsum(is_filled.sum(axis=1))].astype(np.int32)
    shape = (len(is_filled), column_count)
    matrix = sp.csr_array((top.scores[is_filled], top.columns[is_filled], indptr), shape=shape)
    matrix.sort_indices()
    return matrix
