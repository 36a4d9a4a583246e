"""The `similar` job: each item's nearest neighbors under a model's item similarity."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from sparkcf.data.id_map import IdMap
from sparkcf.engine.context import Context, compute_block_bounds
from sparkcf.errors import UserError
from sparkcf.inference.filters import Filters
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.io.writers.result_table import ResultTable
from sparkcf.kernels.arrays import Array, Sparse, normalize_rows
from sparkcf.kernels.top_k import select_top_k_of_product, select_top_k_of_sparse
from sparkcf.scorers.base import ItemSimilarity
from sparkcf.settings.base import validate_top

# Executors and blocks are sized in events, and each item is compared with every other. These are the numbers of
# comparisons that count as one event in selecting the executor and in sizing the blocks.
COMPARISONS_PER_EXECUTOR_ROW = 500
COMPARISONS_PER_BLOCK_ENTRY = 100


def find_similar_items(model: FittedModel, filters: Filters, context: Context, *, top: int) -> ResultTable:
    """Return each item's most similar items.

    Args:
        model: The fitted model.
        filters: The items and item pairs that may be listed.
        context: The session and the settings.
        top: The length of each list.
    """
    items = model.items
    similarity = model.scorer.get_ranking_scorer().get_item_similarity()
    if similarity is None:
        raise UserError(f"{model.metadata['algorithm']} has no item similarity: train auto, ials or itemknn.")
    list_length = min(validate_top(top), items.count)
    executor = context.select_executor(row_count=items.count**2 // COMPARISONS_PER_EXECUTOR_ROW)
    item_costs = np.full(items.count, items.count // COMPARISONS_PER_BLOCK_ENTRY)
    block_bounds = compute_block_bounds(item_costs, executor, context.config.blocks)
    item_slices = executor.parallelize([slice(start, stop) for start, stop in pairwise(block_bounds.tolist())])
    tables = item_slices.map(
        build_similar_items_table,
        similarity,
        items.ids,
        list_length=list_length,
        allowed_items=filters.allowed_items,
        blocked_pairs=filters.blocked_item_pairs,
    )
    return ResultTable(tables, build_similar_items_schema(items.ids), context, group_column="item")


def build_similar_items_schema(item_ids: IdMap) -> pa.Schema:
    """Return the output schema, whose id columns have the type of `item_ids`."""
    id_type = item_ids.values.type
    return pa.schema({"item": id_type, "similar_item": id_type, "rank": pa.int32(), "score": pa.float64()})


def build_similar_items_table(
    item_slice: slice,
    similarity: ItemSimilarity,
    item_ids: IdMap,
    *,
    list_length: int,
    allowed_items: Array,
    blocked_pairs: Sparse | None = None,
) -> pa.Table:
    """Return the neighbors of a range of items, by positive weight if the model has weights, and else by cosine.

    Args:
        item_slice: The codes of the items.
        similarity: The model's item weights or item vectors.
        item_ids: The id of each item code.
        list_length: The maximum number of neighbors of one item.
        allowed_items: An (items,) mask of the items that may be neighbors.
        blocked_pairs: An items × items matrix of the (item, neighbor) pairs to exclude.
    """
    item_count = len(allowed_items)
    # No item is its own neighbor.
    excluded = sp.eye_array(item_slice.stop - item_slice.start, item_count, k=item_slice.start, format="csr")
    if blocked_pairs is not None:
        excluded = excluded + blocked_pairs[item_slice]
    if similarity.weights is not None:
        weights = similarity.weights[item_slice].maximum(0)
        neighbors = select_top_k_of_sparse(weights, list_length, excluded, allowed_items)
        neighbors.columns[neighbors.scores <= 0] = -1
    else:
        assert similarity.vectors is not None
        vectors = normalize_rows(similarity.vectors[:item_count])
        is_nonzero = np.abs(vectors).sum(axis=1) > 0
        is_candidate = allowed_items & is_nonzero
        neighbors = select_top_k_of_product(vectors[item_slice], vectors, list_length, excluded, is_candidate)
        neighbors.columns[~is_nonzero[item_slice]] = -1
    rows, positions = np.nonzero(neighbors.columns >= 0)
    columns = {
        "item": item_ids.decode(rows + item_slice.start),
        "similar_item": item_ids.decode(neighbors.columns[rows, positions]),
        "rank": positions.astype(np.int32) + 1,
        "score": neighbors.scores[rows, positions].astype(float),
    }
    return pa.table(columns, schema=build_similar_items_schema(item_ids))
