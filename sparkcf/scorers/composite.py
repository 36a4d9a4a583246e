"""A scorer that combines a rating prediction model with a separate ranking model."""

from dataclasses import dataclass, field

from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.top_k import TopK
from sparkcf.scorers.base import ItemFilter, Pairs, Scorer, UserBatch


@stored("both")
@dataclass(frozen=True)
class CompositeScorer(Scorer):
    """Delegates rating prediction to `prediction_scorer`, and top-k recommendation to `ranking_scorer`."""

    prediction_scorer: Scorer = field(metadata={"stored_name": "pairs"})
    ranking_scorer: Scorer = field(metadata={"stored_name": "lists"})

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Score the `pairs` of `users` with `prediction_scorer`."""
        return self.prediction_scorer.score(users, pairs)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the top `k` items of `ranking_scorer` that pass `item_filter`, for each of the `users`."""
        return self.ranking_scorer.select_top_k(users, k, item_filter)

    def get_prediction_scorer(self) -> Scorer:
        """Return the component that `predict` uses."""
        return self.prediction_scorer

    def get_ranking_scorer(self) -> Scorer:
        """Return the component that `recommend` and `similar` use."""
        return self.ranking_scorer
