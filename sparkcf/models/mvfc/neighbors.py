"""Step 4 of MVFC: nearest-neighbor search among the items, restricted to clusters.

An item issues one query to each cluster that it searches. Each cluster is one shard, with a row of preferences for
each of its queries. Every item searches its own cluster, so those rows include the cluster's members.
"""

import numpy as np
import scipy.sparse as sp

from sparkcf.data.distributed_matrix import shuffle_into_blocks
from sparkcf.engine.base import Shards
from sparkcf.kernels.arrays import Array, split_by_weight
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.entry_arrays import VALUE_KEY
from sparkcf.kernels.similarity import compute_inverse_norms
from sparkcf.kernels.top_k import SCORE_BATCH_SIZE, TopK, select_top_k, select_top_k_of_sparse


def find_cluster_neighbors(
    preferences: Shards[Block], searched_clusters: Array, *, user_count: int, neighbor_count: int, shrinkage: float
) -> TopK:
    """Return each item's most similar items among the members of the clusters that it searches.

    Args:
        preferences: The fused preferences q, in blocks of users.
        searched_clusters: Items × searches, holding cluster indices. An item is a member of the first.
        user_count: The number of rows of `preferences`.
        neighbor_count: The maximum number of neighbors per item.
        shrinkage: The cosine of two items with c common users is multiplied by c / (c + shrinkage).
    """
    item_count, searches_per_item = searched_clusters.shape
    # Queries are numbered in the order of their clusters.
    order = np.argsort(searched_clusters.ravel(), kind="stable")
    item_queries = np.argsort(order).astype(np.int32).reshape(searched_clusters.shape)
    query_items = (order // searches_per_item).astype(np.int32)
    is_member = order % searches_per_item == 0
    _, query_counts = np.unique(searched_clusters, return_counts=True)
    bounds = np.r_[0, np.cumsum(query_counts)]
    clusters = shuffle_into_blocks(preferences.map(_replicate_for_queries, item_queries), bounds, user_count)

    nearest = TopK.create_empty(item_count, neighbor_count)
    for items, new in clusters.stream(_search_cluster, query_items, is_member, neighbor_count, shrinkage):
        columns = np.hstack([nearest.columns[items], new.columns])
        scores = np.hstack([nearest.scores[items], new.scores])
        nearest.set_rows(items, select_top_k(columns, scores, neighbor_count))
    return nearest


def compute_compared_fraction(searched_clusters: Array) -> float:
    """Return the fraction of ordered item pairs that a search of `searched_clusters` compares."""
    cluster_sizes = np.bincount(searched_clusters[:, 0], minlength=searched_clusters.max() + 1)
    return float(cluster_sizes[searched_clusters].sum() / len(searched_clusters) ** 2)


def _replicate_for_queries(by_user: Block, item_queries: Array) -> Entries:
    """Return a block's entries as queries × users, with a copy for each query of the entry's item."""
    copy_count = item_queries.shape[1]
    return Entries(
        item_queries[by_user.columns].ravel(),
        by_user.row_codes.repeat(copy_count),
        {VALUE_KEY: by_user.values.repeat(copy_count)},
    )


def _search_cluster(
    cluster: Block, query_items: Array, is_member: Array, neighbor_count: int, shrinkage: float
) -> tuple[Array, TopK]:
    """Return the items that search `cluster`, and their nearest members as item codes."""
    items = query_items[cluster.row_slice]
    member_rows = np.flatnonzero(is_member[cluster.row_slice])
    normalized = cluster.to_csr(cluster.values * compute_inverse_norms(cluster.to_csr(), 0.0)[cluster.rows])
    indicator = cluster.to_indicator_matrix()
    # Both are users × members.
    member_normalized = normalized[member_rows].T.tocsr()
    member_indicator = indicator[member_rows].T.tocsr()
    multiplication_counts = indicator @ np.diff(member_normalized.indptr).astype(float)
    max_result_sizes = np.minimum(multiplication_counts, len(member_rows))

    nearest = TopK.create_empty(cluster.row_count, neighbor_count)
    for batch in split_by_weight(max_result_sizes, SCORE_BATCH_SIZE):
        shrinkage_factors = indicator[batch] @ member_indicator
        shrinkage_factors.data /= shrinkage_factors.data + np.float32(shrinkage)
        similarities = (normalized[batch] @ member_normalized).multiply(shrinkage_factors).tocsr()
        neighbors = items[member_rows[similarities.indices]]
        is_self = neighbors == items[batch].repeat(np.diff(similarities.indptr))
        scores = np.where((similarities.data <= 0) | is_self, -np.inf, similarities.data)
        candidates = sp.csr_array((scores, neighbors, similarities.indptr), (similarities.shape[0], items.max() + 1))
        nearest.set_rows(batch, select_top_k_of_sparse(candidates, neighbor_count))
    return items, nearest
