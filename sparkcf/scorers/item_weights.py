"""The scorer of item-to-item models: scores = positive interactions @ a sparse item × item weight matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse, split_by_weight
from sparkcf.kernels.sparse_lookup import lookup_cells
from sparkcf.kernels.top_k import TopK, select_top_k_of_sparse
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch

# The approximate number of entries in the score matrix of one batch of users.
SCORE_BATCH_SIZE = 4_000_000


@stored("item_weights")
@dataclass(frozen=True)
class ItemWeightScorer(Scorer):
    """Scores a user from their positive interactions alone. It has no per-user parameters.

    Attributes:
        weights: Row j is the contribution of an interaction with item j to the scores of other items.
        self_weight: The contribution of an interaction to the score of the same item. It recommends items that were
            viewed or added to a cart, but not purchased.
    """

    weights: Sparse
    self_weight: float = field(default=0.0, metadata={"stored_name": "own"})

    @property
    def has_sparse_scores(self) -> bool:
        """True: only the items that `weights` links to a user's interactions get a score."""
        return True

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the score of each of the `pairs` of `users`, which is 0 if no interaction contributes to it."""
        scores = np.empty(len(pairs), np.float32)
        for batch, score_matrix in self._iterate_score_batches(users):
            pair_indices = np.flatnonzero((pairs.rows >= batch.start) & (pairs.rows < batch.stop))
            batch_rows = pairs.rows[pair_indices] - batch.start
            scores[pair_indices] = lookup_cells(score_matrix, batch_rows, pairs.items[pair_indices])
        return scores

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the top `k` items that pass `item_filter` and have a positive score, for each of the `users`."""
        top = TopK.create_empty(len(users), k)
        for batch, score_matrix in self._iterate_score_batches(users):
            top.set_rows(batch, _select_positive_top_k(score_matrix, k, item_filter.take(batch)))
        return top

    def prepare(self, users: UserBatch) -> Scorer:
        """Compute the whole score matrix of `users`. `estimate_cost` bounds its size."""
        return _PrecomputedScorer(self._compute_scores(users.positive_interactions.to_csr()))

    def estimate_cost(self, users: UserBatch) -> Array:
        """Return an upper bound on the number of nonzero scores of each of the `users`."""
        interactions = users.positive_interactions
        # An interaction contributes to the items in its row of `weights`, and to its own item.
        contribution_counts = np.diff(self.weights.indptr)[interactions.columns] + 1
        return np.minimum(interactions.sum_rows(contribution_counts), self.weights.shape[1])

    def get_item_similarity(self) -> ItemSimilarity:
        """Return the weight matrix as the similarity."""
        return ItemSimilarity(weights=self.weights)

    def _iterate_score_batches(self, users: UserBatch) -> Iterator[tuple[slice, Sparse]]:
        """Yield (a slice of `users`, their score matrix)."""
        interactions = users.positive_interactions.to_csr()
        for batch in split_by_weight(self.estimate_cost(users), SCORE_BATCH_SIZE):
            yield batch, self._compute_scores(interactions[batch])

    def _compute_scores(self, interactions: Sparse) -> Sparse:
        scores = interactions @ self.weights
        if self.self_weight:
            return scores + np.float32(self.self_weight) * interactions
        return scores


@dataclass(frozen=True)
class _PrecomputedScorer(Scorer):
    """The user × item score matrix of one `UserBatch`."""

    scores: Sparse

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        return lookup_cells(self.scores, pairs.rows, pairs.items)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        return _select_positive_top_k(self.scores, k, item_filter)


def _select_positive_top_k(scores: Sparse, k: int, item_filter: ItemFilter) -> TopK:
    # An item without a stored score has the score 0, so an item with a lower score must not be recommended.
    return select_top_k_of_sparse(scores, k, item_filter.excluded, item_filter.allowed).keep_positive()
