"""Two-stage recommendation: a cheap model generates candidates, and an expensive model reranks them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sparkcf.kernels.arrays import Array, split_range
from sparkcf.kernels.top_k import TopK, select_top_k
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch

PAIR_BATCH_SIZE = 200_000
MIN_CANDIDATES_PER_RESULT = 2


def compute_in_batches(compute: Callable[[UserBatch, Pairs], Array], users: UserBatch, pairs: Pairs) -> Array:
    """Return `compute(users, pairs)`, evaluated in batches of pairs to bound the memory use.

    Args:
        compute: Returns an array with one row per pair. Each call receives only the users of its batch.
        users: The users that `pairs.rows` refers to.
        pairs: The pairs, in any order.
    """
    order = np.argsort(pairs.rows, kind="stable")
    batch_results = []
    for batch in split_range(len(pairs), PAIR_BATCH_SIZE):
        batch_pairs = pairs.take(order[batch])
        is_first_of_user = np.diff(batch_pairs.rows, prepend=-1) != 0
        renumbered_pairs = Pairs(np.cumsum(is_first_of_user) - 1, batch_pairs.items, batch_pairs.timestamps)
        batch_results.append(compute(users.take(batch_pairs.rows[is_first_of_user]), renumbered_pairs))
    results = np.concatenate(batch_results)
    # Restore the order of `pairs`.
    results[order] = results.copy()
    return results


def rerank(scorer: Scorer, users: UserBatch, candidates: TopK, k: int) -> TopK:
    """Return the top `k` of each user's candidates.

    Args:
        scorer: Scores the candidates. A candidate whose score is NaN is dropped.
        users: The users to recommend to.
        candidates: One row of candidate items per user. Their scores are ignored.
        k: The number of items per user.
    """
    scores = np.full(candidates.columns.shape, -np.inf, np.float32)
    pair_scores = compute_in_batches(scorer.score, users, Pairs(*candidates.to_pairs()))
    scores[candidates.columns >= 0] = np.where(np.isnan(pair_scores), -np.inf, pair_scores)
    return select_top_k(candidates.columns, scores, k)


@dataclass(frozen=True)
class RerankingScorer(Scorer):
    """The base class of rating predictors that are too expensive to score every (user, item) pair.

    Attributes:
        first_stage: Generates the candidates, and provides the item similarity.
        candidate_count: The number of candidates per user. It is raised to at least twice the list length.
    """

    first_stage: Scorer = field(metadata={"stored_name": "first"})
    candidate_count: int = field(metadata={"stored_name": "candidates"})

    @property
    def predicts_ratings(self) -> bool:
        """True: the scores are on the rating scale."""
        return True

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Rerank the first stage's candidates that pass `item_filter`, and return `k` for each of the `users`."""
        candidate_count = max(self.candidate_count, MIN_CANDIDATES_PER_RESULT * k)
        candidates = self.first_stage.select_top_k(users, candidate_count, item_filter)
        return rerank(self, users, candidates, k)

    def get_item_similarity(self) -> ItemSimilarity | None:
        """Return the first stage's item similarity."""
        return self.first_stage.get_item_similarity()
