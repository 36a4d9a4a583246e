"""The names and formulas of the metrics.

Each function returns one value per rating or per user. `MetricAccumulator` averages those values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkcf.kernels.arrays import Array
from sparkcf.kernels.ranking_metrics import compute_ndcg

# The label of each metric key of metrics.json, in display order.
METRIC_LABELS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "ndcg": "NDCG",
    "recall": "recall",
    "precision": "precision",
    "hit_rate": "hit rate",
    "map": "MAP",
    "ndcg_new": "NDCG new",
    "recall_new": "recall new",
    "new_share": "new items",
    "coverage": "coverage",
    "fallback_share": "fallback",
    "list_fallback_share": "list fallback",
    "fit_seconds": "fit (s)",
}
# Lower is better for these. Higher is better for the other accuracy metrics.
ERROR_METRICS = ("rmse", "mae")
ACCURACY_METRICS = (*ERROR_METRICS, "ndcg", "recall", "precision", "hit_rate", "map", "ndcg_new", "recall_new")
PRIMARY_METRICS = ("rmse", "ndcg", "ndcg_new")
# Reported only if a list may contain items from its user's history.
NEW_ITEM_METRICS = ("ndcg_new", "recall_new", "new_share")


def compute_squared_error(predictions: Array, ratings: Array) -> Array:
    """Return (`predictions` − `ratings`)². RMSE is the square root of its mean."""
    return (predictions - ratings) ** 2


def compute_absolute_error(predictions: Array, ratings: Array) -> Array:
    """Return |`predictions` − `ratings`|. MAE is its mean."""
    return np.abs(predictions - ratings)


@dataclass(frozen=True, kw_only=True)
class LabeledLists:
    """Top-N lists with binary relevance labels, flattened in order of list and then of position.

    Attributes:
        list_indices: For each listed item, the index of its list.
        positions: For each listed item, its position in the list, from 0 to `cutoff` − 1.
        is_relevant: For each listed item, whether it is relevant. A relevant listed item is a hit.
        relevant_counts: For each list, the number of relevant items, listed or not.
        cutoff: N, the maximum length of a list.
    """

    list_indices: Array
    positions: Array
    is_relevant: Array
    relevant_counts: Array
    cutoff: int

    @cached_property
    def hit_counts(self) -> Array:
        """The number of hits in each list."""
        return self.sum_by_list(self.is_relevant)

    def sum_by_list(self, values: Array) -> Array:
        """Sum `values`, which has one element per listed item, within each list."""
        return np.bincount(self.list_indices, values, len(self.relevant_counts))


def compute_list_ndcg(lists: LabeledLists) -> Array:
    """Return NDCG@N for each of `lists`: Σ_hits 1 / log₂(position + 2), divided by that sum for an ideal list."""
    return compute_ndcg(
        list_indices=lists.list_indices,
        positions=lists.positions,
        is_relevant=lists.is_relevant,
        relevant_counts=lists.relevant_counts,
        cutoff=lists.cutoff,
    )


def compute_recall(lists: LabeledLists) -> Array:
    """Return recall@N for each of `lists`: hits / relevant items, or 0 if no item is relevant."""
    return lists.hit_counts / lists.relevant_counts.clip(min=1)


def compute_precision(lists: LabeledLists) -> Array:
    """Return precision@N for each of `lists`: hits / N, even if the list is shorter than N."""
    return lists.hit_counts / lists.cutoff


def compute_hit_rate(lists: LabeledLists) -> Array:
    """Return whether each of `lists` has at least one hit. The hit rate is its mean."""
    return lists.hit_counts > 0


def compute_average_precision(lists: LabeledLists) -> Array:
    """Return AP@N for each of `lists`: Σ_hits precision@(position + 1) / min(N, relevant items). MAP is its mean."""
    hits_in_earlier_lists = np.cumsum(lists.hit_counts) - lists.hit_counts
    cumulative_hits = np.cumsum(lists.is_relevant) - hits_in_earlier_lists[lists.list_indices]
    precision_at_hits = lists.is_relevant * cumulative_hits / (lists.positions + 1)
    return lists.sum_by_list(precision_at_hits) / lists.relevant_counts.clip(1, lists.cutoff)
