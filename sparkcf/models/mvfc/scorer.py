"""Step 5 of MVFC: scores from a user's fused preferences q and the item similarities s.

sum:   Σ_j s_ji q_uj + self_weight·q_ui      over the user's items j that have i as a neighbor
mean:  Σ_j s_ij q_uj / Σ_j s_ij              over the neighbors j of i for which the user has a preference
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.similarity import compute_neighbor_means
from sparkcf.kernels.top_k import TopK, to_sparse_matrix
from sparkcf.models.mvfc.views import saturate_counts
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch
from sparkcf.scorers.item_weights import ItemWeightScorer
from sparkcf.scorers.two_stage import rerank

# Ranking by the mean reranks this many of the top items by the sum.
CANDIDATE_COUNT = 100


@stored("fuzzy_neighbours")
@dataclass(frozen=True)
class MvfcScorer(Scorer):
    """Fuses a user's history with each behavior's mean weight, so that new events need no cluster centers."""

    memberships: Array
    """Items × clusters."""
    neighbors: Array = field(metadata={"stored_name": "neighbours"})
    """Items × k item codes, padded with -1."""
    similarities: Array
    """Items × k."""
    behavior_weights: Array
    self_weight: float = field(metadata={"stored_name": "own"})
    uses_mean: bool = field(metadata={"stored_name": "averaged"})
    rating_scorer: Scorer | None = field(metadata={"stored_name": "ratings"})
    """Predicts ratings from the same neighbors, if the data has ratings."""

    @cached_property
    def _nearest(self) -> TopK:
        return TopK(self.neighbors, self.similarities)

    @cached_property
    def _sum_scorer(self) -> ItemWeightScorer:
        return ItemWeightScorer(to_sparse_matrix(self._nearest, len(self.neighbors)), self.self_weight)

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted preference of each of `pairs`, whose rows index `users`."""
        fused_users = self._fuse_behaviors(users)
        if not self.uses_mean:
            return self._sum_scorer.score(fused_users, pairs)
        preferences = fused_users.positive_interactions.to_csr()
        return compute_neighbor_means(preferences, pairs.rows, self._nearest, pairs.items, 0.0)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the top `k` items that `item_filter` allows for each of `users`."""
        fused_users = self._fuse_behaviors(users)
        if not self.uses_mean:
            return self._sum_scorer.select_top_k(fused_users, k, item_filter)
        candidates = self._sum_scorer.select_top_k(fused_users, max(CANDIDATE_COUNT, k), item_filter)
        return rerank(self.get_prediction_scorer(), users, candidates, k)

    def get_item_similarity(self) -> ItemSimilarity:
        """Return the neighbors' similarities."""
        return self._sum_scorer.get_item_similarity()

    def get_prediction_scorer(self) -> Scorer:
        """Return the scorer of ratings if there is one, and this scorer of preferences otherwise."""
        return self.rating_scorer or self

    def _fuse_behaviors(self, users: UserBatch) -> UserBatch:
        """Return `users` with the fused preferences as the strengths of their positive interactions."""
        interactions = users.positive_interactions
        preferences = saturate_counts(interactions.behavior_counts) @ self.behavior_weights
        return replace(users, weighted_interactions=interactions.with_arrays(value=preferences).filter(preferences > 0))
