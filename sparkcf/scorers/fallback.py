"""The fallback for users and items that a model cannot score: popularity for ranking, and biases for ratings."""

from dataclasses import dataclass, field

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix
from sparkcf.data.feedback import FeedbackRules
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, take_rows_or_zero
from sparkcf.kernels.block import Block
from sparkcf.kernels.top_k import TopK, select_top_k_of_shared_scores
from sparkcf.scorers.base import ItemFilter, Pairs, Scorer, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer, Prior
from sparkcf.settings.base import SECONDS_PER_DAY

# A bias is shrunk as if it had this many additional ratings with a residual of 0.
BIAS_SHRINKAGE = 5.0
# The default half-life, as a fraction of the time span of the events.
DEFAULT_HALF_LIFE_FRACTION = 0.25
# Prevents 0/0 when there are no positive interactions.
EPSILON = 1e-30


@stored("popularity")
@dataclass(frozen=True)
class PopularityScorer(Scorer):
    """A non-personalized scorer. `scores` holds each item's popularity, from 0 to 1."""

    scores: Array

    @staticmethod
    def fit(dataset: Dataset, half_life_days: float | None = None) -> PopularityScorer:
        """Count each item's positive interactions, with exponential time decay if the events have timestamps.

        Args:
            dataset: The training data.
            half_life_days: The age at which an interaction has half its weight. The default is a quarter of the time
                span of the events, and at least one day.
        """
        reference_time = 0.0
        half_life_seconds = np.inf
        if dataset.has_timestamps:
            reference_time = dataset.statistics.last_time
            if half_life_days:
                half_life_seconds = half_life_days * SECONDS_PER_DAY
            else:
                time_span = reference_time - dataset.statistics.first_time
                half_life_seconds = max(DEFAULT_HALF_LIFE_FRACTION * time_span, SECONDS_PER_DAY)
        totals = dataset.events.sum(_sum_decayed_weights, dataset.feedback_rules, reference_time, half_life_seconds)
        return PopularityScorer((totals / max(totals.max(), EPSILON)).astype(np.float32))

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the popularity of the item of each of the `pairs`, or 0 for an unknown item."""
        return take_rows_or_zero(self.scores, pairs.items)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the `k` most popular items that pass `item_filter`, for each of the `users`."""
        return select_top_k_of_shared_scores(
            self.scores, len(users), k, excluded=item_filter.excluded, allowed=item_filter.allowed
        )


@stored("fallback")
@dataclass(frozen=True)
class Fallback:
    """The baseline scorers that are saved with every model.

    Attributes:
        popularity: Ranks items.
        biases: Predicts μ + b_u + b_i. None if the training data has no ratings.
        rating_range: The minimum and the maximum training rating. None if the training data has no ratings.
    """

    popularity: PopularityScorer
    biases: FactorizationScorer | None
    rating_range: tuple[float, float] | None = field(metadata={"stored_name": "scale"})

    @staticmethod
    def fit(dataset: Dataset) -> Fallback:
        """Fit the baseline scorers to `dataset`."""
        if not dataset.has_ratings:
            return Fallback(PopularityScorer.fit(dataset), biases=None, rating_range=None)
        statistics = dataset.ratings.statistics
        biases = _fit_biases(dataset.ratings)
        return Fallback(PopularityScorer.fit(dataset), biases, rating_range=(statistics.minimum, statistics.maximum))


def _sum_decayed_weights(
    events: Block, feedback_rules: FeedbackRules, reference_time: float, half_life_seconds: float
) -> Array:
    """Return each item's total weight of positive interactions in a block of users."""
    interactions = feedback_rules.select_positive(events)
    # The cap counts a user once, whatever their number of events. Squaring reduces weak behaviors such as views.
    weights = np.minimum(interactions.strengths, 1) ** 2
    if interactions.has_timestamps:
        weights = weights * np.exp2((interactions.timestamps - reference_time) / half_life_seconds)
    return interactions.sum_columns(weights)


def _fit_biases(ratings: DistributedMatrix) -> FactorizationScorer:
    """Fit shrunk item biases, and then shrunk user biases to their residuals, as a factorization of rank 0."""
    statistics = ratings.statistics
    item_degrees = statistics.degrees[ITEMS]
    item_residual_sums = statistics.item_sums - statistics.mean * item_degrees
    item_biases = (item_residual_sums / (item_degrees + BIAS_SHRINKAGE)).astype(np.float32)
    user_biases = ratings.by_user.stack(_compute_user_biases, item_biases + np.float32(statistics.mean))
    prior = Prior(np.zeros(1, np.float32), np.ones((1, 1), np.float32), BIAS_SHRINKAGE)
    return FactorizationScorer(statistics.mean, user_biases[:, None], item_biases[:, None], prior)


def _compute_user_biases(block: Block, item_means: Array) -> Array:
    residual_sums = block.sum_rows(block.ratings - item_means[block.columns])
    return (residual_sums / (block.row_degrees + BIAS_SHRINKAGE)).astype(np.float32)
