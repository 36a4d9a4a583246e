"""Distributed nearest-neighbor search among the items of a sparse matrix, by shrunk cosine similarity."""

import numpy as np

from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix
from sparkcf.engine.base import Shards
from sparkcf.kernels.block import Block
from sparkcf.kernels.similarity import compute_inverse_norms, select_top_k_similar
from sparkcf.kernels.top_k import TopK, select_top_k, to_sparse_matrix
from sparkcf.models.neighborhood.residuals import compute_mean_square
from sparkcf.scorers.base import ItemSimilarity, Scorer

MAX_NEIGHBORS = 5000


def find_nearest_items(matrix: DistributedMatrix, neighbor_count: int, shrinkage: float) -> TopK:
    """Return each item's most similar other items, and their similarities.

    Args:
        matrix: Users × items: ratings, residuals or positive interactions.
        neighbor_count: The maximum number of neighbors per item.
        shrinkage: The h of `find_nearest_rows`, as a number of entries of mean square size.
    """
    neighbor_count = min(neighbor_count, matrix.shape[ITEMS])
    return find_nearest_rows(matrix.by_item, neighbor_count, shrinkage * compute_mean_square(matrix))


def find_nearest_rows(blocks: Shards[Block], neighbor_count: int, shrinkage: float) -> TopK:
    """Return, for each row x, the other rows y with the highest positive x·y / √((‖x‖² + h)(‖y‖² + h)).

    One block at a time is broadcast to all the blocks, and only each row's top k return to the driver.

    Args:
        blocks: The rows of a sparse matrix.
        neighbor_count: k, the maximum number of neighbors per row.
        shrinkage: h.
    """
    nearest_by_block: dict[int, TopK] = {}
    for candidates in blocks.stream(_select_values):
        for block_index, new in enumerate(blocks.stream(_search_block, candidates, neighbor_count, shrinkage)):
            previous = nearest_by_block.get(block_index, TopK.create_empty(len(new.columns), 0))
            columns = np.hstack([previous.columns, new.columns])
            scores = np.hstack([previous.scores, new.scores])
            nearest_by_block[block_index] = select_top_k(columns, scores, neighbor_count)
    return TopK(
        np.concatenate([nearest.columns for nearest in nearest_by_block.values()]),
        np.concatenate([nearest.scores for nearest in nearest_by_block.values()]),
    )


def _select_values(block: Block) -> Block:
    return block.with_arrays(value=block.values)


def _search_block(queries: Block, candidates: Block, neighbor_count: int, shrinkage: float) -> TopK:
    """Return the nearest rows of `candidates` to each row of `queries`, as row codes of the whole matrix."""
    query_matrix = queries.to_csr()
    candidate_matrix = candidates.to_csr()
    self_indices = np.arange(queries.row_slice.start, queries.row_slice.stop) - candidates.start
    candidate_scales = compute_inverse_norms(candidate_matrix, shrinkage)
    nearest = select_top_k_similar(query_matrix, candidate_matrix, candidate_scales, neighbor_count, self_indices)
    similarities = nearest.scores * compute_inverse_norms(query_matrix, shrinkage)[:, None]
    return TopK(np.where(nearest.columns < 0, -1, nearest.columns + np.int32(candidates.start)), similarities)


def build_item_similarity(neighbors: TopK, first_stage: Scorer) -> ItemSimilarity:
    """Symmetrize `neighbors`. The item vectors of `first_stage` rank the pairs that are not neighbors."""
    weights = to_sparse_matrix(neighbors, len(neighbors.columns))
    fallback = first_stage.get_item_similarity()
    return ItemSimilarity(fallback.vectors if fallback else None, weights.maximum(weights.T).tocsr())
