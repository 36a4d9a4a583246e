"""The `because` column: the item in a user's history that contributes most to a recommendation."""

import numpy as np

from sparkcf.kernels.arrays import Array, compute_pair_dots, concatenate_ranges, normalize_rows, split_by_weight
from sparkcf.scorers.base import ItemSimilarity, UserBatch

NO_REASON = -1
# Small, so that the cosine of two item vectors only breaks ties between item weights.
COSINE_WEIGHT = 1e-6
# The number of (history item, recommended item) pairs that are scored in one batch.
PAIR_BATCH_SIZE = 2_000_000


def explain_recommendations(similarity: ItemSimilarity | None, users: UserBatch, rows: Array, items: Array) -> Array:
    """Return, for each (user, item) pair, the user's positive item with the largest contribution to that item.

    The contribution of item j to item i is strength(j) · (weights[j, i] + COSINE_WEIGHT · cos(j, i)). An item that
    is already among the user's positive interactions is its own reason.

    Args:
        similarity: The model's item similarity, or None if it has none.
        users: The users and their events.
        rows: (pairs,) indices into `users`.
        items: (pairs,) codes of the recommended items.

    Returns:
        (pairs,) item codes, with `NO_REASON` where no item contributes.
    """
    reasons = np.full(len(rows), NO_REASON)
    interactions = users.positive_interactions
    if similarity is None:
        return reasons
    unit_vectors = None if similarity.vectors is None else normalize_rows(similarity.vectors)
    explainable_pairs = np.flatnonzero(interactions.row_degrees[rows] > 0)
    if not len(explainable_pairs):
        return reasons

    degrees = interactions.row_degrees[rows[explainable_pairs]]
    for batch in split_by_weight(degrees, PAIR_BATCH_SIZE):
        pair_indices = explainable_pairs[batch]
        entry_indices = concatenate_ranges(interactions.indptr[rows[pair_indices]], degrees[batch])
        history_items = interactions.columns[entry_indices]
        recommended_items = np.repeat(items[pair_indices], degrees[batch])
        if similarity.weights is None:
            contributions = np.zeros(len(entry_indices))
        else:
            contributions = similarity.weights[history_items, recommended_items].astype(float)
        if unit_vectors is not None:
            cosines = compute_pair_dots(unit_vectors, history_items, unit_vectors, recommended_items)
            contributions += COSINE_WEIGHT * cosines
        contributions = np.where(
            history_items == recommended_items, np.inf, contributions * interactions.strengths[entry_indices]
        )
        best_indices = _find_segment_argmax(contributions, degrees[batch])
        has_reason = (contributions[best_indices] > 0) | (unit_vectors is not None)
        reasons[pair_indices] = np.where(has_reason, history_items[best_indices], NO_REASON)
    return reasons


def _find_segment_argmax(values: Array, lengths: Array) -> Array:
    """Return the index in `values` of the first maximum of each consecutive segment. All `lengths` are positive."""
    starts = np.cumsum(lengths) - lengths
    maximum_indices = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), lengths))
    return maximum_indices[np.searchsorted(maximum_indices, starts)]
