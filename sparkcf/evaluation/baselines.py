"""The baselines that every evaluation includes."""

from dataclasses import dataclass, replace

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.top_k import TopK, select_top_k_of_sparse
from sparkcf.scorers.base import ItemFilter, Pairs, Scorer, UserBatch
from sparkcf.settings.base import SECONDS_PER_DAY

# Not a registered algorithm: it exists only in evaluations.
HISTORY_BASELINE = "history"
BASELINE_NAMES = ("baseline", "popular", HISTORY_BASELINE)


def select_baselines(dataset: Dataset) -> list[str]:
    """Return the names of the baselines to evaluate on `dataset`."""
    names = ["baseline", "popular"]
    if can_recommend_history_items(dataset):
        names.append(HISTORY_BASELINE)
    return names


def can_recommend_history_items(dataset: Dataset) -> bool:
    """Return whether a list may contain an item on which its user has an event in `dataset`."""
    return dataset.schema.has_behaviors or not dataset.feedback_rules.seen_indices


def build_history_model(popular_model: FittedModel, dataset: Dataset) -> FittedModel:
    """Return the `history` baseline, which lists the user's own items and then popular ones.

    Args:
        popular_model: `popular`, fitted to `dataset`. It supplies the id maps, the events and the fallback.
        dataset: The training set.
    """
    metadata = popular_model.metadata | {"algorithm": HISTORY_BASELINE, "settings": {}}
    return replace(popular_model, scorer=HistoryScorer(dataset.statistics.last_time), metadata=metadata)


@dataclass(frozen=True)
class HistoryScorer(Scorer):
    """Scores a user's own positive interactions as strength / (1 + age in days), and other items as 0.

    Attributes:
        reference_time: The time at which the age is 0, in seconds since 1970.
    """

    reference_time: float

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the decayed strength of each of `pairs` in the history of `users`."""
        # A pair with no interaction gets the index of the appended 0.
        entry_indices = users.positive_interactions.find_entries(pairs.rows, pairs.items)
        return np.append(self._compute_decayed_strengths(users), np.float32(0))[entry_indices]

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the `k` highest-scoring history items of each of `users` that `item_filter` allows."""
        scores = users.positive_interactions.to_csr(self._compute_decayed_strengths(users))
        return select_top_k_of_sparse(scores, k, item_filter.excluded, item_filter.allowed)

    def _compute_decayed_strengths(self, users: UserBatch) -> Array:
        interactions = users.positive_interactions
        if not interactions.has_timestamps:
            return interactions.strengths.astype(np.float32)
        age_days = (self.reference_time - interactions.timestamps) / SECONDS_PER_DAY
        return (interactions.strengths / (1 + age_days)).astype(np.float32)
