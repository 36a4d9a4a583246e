"""Nearest-neighbor search by dot product, and aggregation of the neighbors' values."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, Sparse, split_by_weight, split_range
from sparkcf.kernels.sparse_lookup import scatter_row_batches
from sparkcf.kernels.top_k import SCORE_BATCH_SIZE, TopK, select_top_k, select_top_k_of_product, select_top_k_of_sparse

# One multiplication in a sparse product costs about as much as this many in a dense product.
SPARSE_TO_DENSE_COST_RATIO = 200
# A product that needs more multiplications per output cell is accumulated in dense batches.
MAX_SPARSE_MULTIPLICATIONS_PER_CELL = 0.25
MAX_DENSE_CELLS = 1 << 25
MIN_ROW_BATCH_SIZE = 64
# The dense buffer of `gather_neighbor_values`, and the values gathered from it, fit the L2 cache.
MAX_BUFFER_CELLS = SCORE_BATCH_SIZE // 4
LOOKUP_BATCH_SIZE = 1 << 16
# Prevents division by 0.
EPSILON = 1e-20


def compute_inverse_norms(matrix: Sparse, shrinkage: float) -> Array:
    """Return 1 / √(‖row‖² + `shrinkage`) for each row of `matrix`.

    These scales convert dot products to cosines, which are shrunk toward 0 for rows with a small norm.
    """
    squared_norms = matrix.power(2).sum(axis=1)
    return (np.maximum(squared_norms + shrinkage, EPSILON) ** -0.5).astype(np.float32)


def select_top_k_similar(left: Sparse, right: Sparse, scales: Array, k: int, self_indices: Array) -> TopK:
    """Return the top `k` positive entries of each row of `left @ right.T * scales`, computed in batches.

    Args:
        left: The query vectors, shape (query_count, feature_count).
        right: The candidate vectors, shape (candidate_count, feature_count).
        scales: A multiplier for the scores of each candidate.
        k: The number of neighbors per query.
        self_indices: For each query, the candidate to exclude. An index that is out of range excludes none.
    """
    transposed = right.T.tocsr()
    candidate_counts = np.diff(transposed.indptr).astype(float)
    # The number of multiplications that each feature contributes to a sparse product.
    feature_costs = np.bincount(left.indices, minlength=len(candidate_counts)) * candidate_counts
    cell_count = left.shape[0] * right.shape[0]
    top = TopK.create_empty(left.shape[0], k)

    if feature_costs.sum() <= MAX_SPARSE_MULTIPLICATIONS_PER_CELL * cell_count:
        query_costs = (left != 0) @ candidate_counts
        for batch in split_by_weight(query_costs, SCORE_BATCH_SIZE):
            scores = left[batch] @ transposed
            is_self = scores.indices == np.repeat(self_indices[batch], np.diff(scores.indptr))
            is_excluded = (scores.data <= 0) | is_self
            scores.data = np.where(is_excluded, -np.inf, scores.data * scales.take(scores.indices))
            top.set_rows(batch, select_top_k_of_sparse(scores, k))
        return top

    candidates = np.arange(right.shape[0], dtype=np.int32)
    for batch, scores in _multiply_in_dense_batches(left, transposed, feature_costs):
        scores *= scales
        self_columns = self_indices[batch]
        self_rows = np.flatnonzero((self_columns >= 0) & (self_columns < len(candidates)))
        scores[self_rows, self_columns[self_rows]] = 0
        top.set_rows(batch, select_top_k(candidates, scores, k))
    return top.keep_positive()


def _multiply_in_dense_batches(left: Sparse, transposed: Sparse, feature_costs: Array) -> Iterator[tuple[slice, Array]]:
    """Yield (row slice, those rows of `left @ transposed` as a dense array)."""
    query_count = left.shape[0]
    candidate_count = transposed.shape[1]
    # A few frequent features account for most of the cost, so those are multiplied as dense arrays by BLAS.
    costliest = np.argsort(-feature_costs, kind="stable")[: MAX_DENSE_CELLS // candidate_count]
    is_cheaper_dense = feature_costs[costliest] * SPARSE_TO_DENSE_COST_RATIO > query_count * candidate_count
    dense_features = np.sort(costliest[is_cheaper_dense])
    sparse_features = np.setdiff1d(np.arange(len(feature_costs)), dense_features)

    right_dense = transposed[dense_features].toarray()
    right_sparse = transposed[sparse_features]
    left_dense = left[:, dense_features]
    left_sparse = left[:, sparse_features]
    for batch in split_range(query_count, max(MIN_ROW_BATCH_SIZE, SCORE_BATCH_SIZE // candidate_count)):
        scores = left_dense[batch].toarray() @ right_dense
        scores += (left_sparse[batch] @ right_sparse).toarray()
        yield batch, scores


def find_nearest_vectors(left: Array, right: Array, k: int, self_indices: Array) -> Array:
    """For each query, return the indices of the `k` candidates with the highest dot products, padded with -1.

    Args:
        left: The dense query vectors, shape (query_count, rank).
        right: The dense candidate vectors, shape (candidate_count, rank).
        k: The number of neighbors per query.
        self_indices: For each query, the candidate to exclude, or -1.
    """
    rows = np.flatnonzero(self_indices >= 0)
    ones = np.ones(len(rows), np.float32)
    excluded = sp.csr_array((ones, (rows, self_indices[rows])), shape=(len(left), len(right)))
    return select_top_k_of_product(left, right, k, excluded).columns


def gather_neighbor_values(
    matrix: Sparse, rows: Array, neighbor_table: Array, table_rows: Array
) -> Iterator[tuple[Array, Array]]:
    """Read `matrix[rows[p], neighbor_table[table_rows[p]]]` for each pair p, in batches.

    Args:
        matrix: The matrix to read.
        rows: Each pair's row of `matrix`.
        neighbor_table: Lists of k columns of `matrix`, shape (list_count, k). Column -1 reads as 0.
        table_rows: Each pair's row of `neighbor_table`.

    Yields:
        The indices of a batch of pairs, and their float32 values, shape (batch_size, k).
    """
    order = np.argsort(rows, kind="stable")
    unique_rows, submatrix_rows = np.unique(rows[order], return_inverse=True)
    row_batch_size = max(MIN_ROW_BATCH_SIZE, MAX_BUFFER_CELLS // (matrix.shape[1] + 1))
    pair_batch_size = LOOKUP_BATCH_SIZE // neighbor_table.shape[1]
    row_batches = scatter_row_batches(matrix[unique_rows], submatrix_rows, row_batch_size, np.float32)
    for query_slice, row_offsets, buffer in row_batches:
        pair_indices = order[query_slice]
        for batch in split_range(len(pair_indices), pair_batch_size):
            batch_pairs = pair_indices[batch]
            buffer_indices = neighbor_table.take(table_rows[batch_pairs], axis=0) + row_offsets[batch, None]
            yield batch_pairs, buffer.take(buffer_indices)


def compute_neighbor_means(matrix: Sparse, rows: Array, neighbors: TopK, table_rows: Array, damping: float) -> Array:
    """For each pair, return Σ w x / (Σ w + `damping`) over the neighbors whose value x is not 0.

    Args:
        matrix: The values x.
        rows: Each pair's row of `matrix`.
        neighbors: Lists of columns of `matrix`, with their weights w. A negative weight counts as 0.
        table_rows: Each pair's row of `neighbors`.
        damping: Shrinks a mean with a small total weight toward 0.
    """
    means = np.empty(len(rows), np.float32)
    weights = neighbors.scores.clip(0)
    for pair_indices, values in gather_neighbor_values(matrix, rows, neighbors.columns, table_rows):
        pair_weights = weights.take(table_rows[pair_indices], axis=0)
        total_weights = np.einsum("nk,nk->n", pair_weights, (values != 0).astype(np.float32))
        weighted_sums = np.einsum("nk,nk->n", pair_weights, values)
        means[pair_indices] = weighted_sums / (total_weights + max(damping, EPSILON))
    return means
