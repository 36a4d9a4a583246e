"""The features of `stack`. Stored trees index them by position, so their order is part of the model format."""

from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.models.ensemble.boosting import AttributeFeatures, FeatureExtractor, count_columns
from sparkcf.models.ensemble.time_windows import compute_window_statistics
from sparkcf.scorers.base import Pairs, Scorer, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer

# The names of the groups that follow the members' groups. They are keys of `contributions` in model.json.
FEATURE_GROUP_NAMES = ("counts", "time", "attributes")
# An item's mean rating is shrunk as if the item had this many more ratings at the global mean.
ITEM_MEAN_SHRINKAGE = 5
# Thresholds on a rating that is normalized to [0, 1].
BOTTOM_RATING_THRESHOLD = 0.05
HIGH_RATING_THRESHOLD = 0.6
TOP_RATING_THRESHOLD = 0.95


@stored("stack_features")
@dataclass(frozen=True, kw_only=True)
class MemberFeatures(FeatureExtractor):
    """The members' predictions, rating statistics, temporal context and attributes of a pair."""

    members: tuple[Scorer, ...]
    """The first member gives the base prediction."""
    bias_model: FactorizationScorer = field(metadata={"stored_name": "biases"})
    item_statistics: Array
    """Items × 2, from `compute_item_statistics`."""
    rating_range: tuple[float, float] = field(metadata={"stored_name": "scale"})
    has_timestamps: bool = field(metadata={"stored_name": "timed"})
    attribute_features: AttributeFeatures = field(metadata={"stored_name": "described"})

    def extract_features(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return float32 pairs × features for `pairs`, whose rows index `users`."""
        features = list(chain.from_iterable(self._extract_feature_groups(users, pairs)))
        return np.column_stack(features).astype(np.float32)

    def count_features_by_group(self, users: UserBatch) -> list[int]:
        """Return the feature count of each member, then of each of `FEATURE_GROUP_NAMES`. `users` gives the schema."""
        no_rows = np.zeros(0, np.int32)
        groups = self._extract_feature_groups(users.take(no_rows), Pairs(no_rows, no_rows))
        return [count_columns(group) for group in groups]

    def _extract_feature_groups(self, users: UserBatch, pairs: Pairs) -> list[list[Array]]:
        """Return the features of each member, then of each of `FEATURE_GROUP_NAMES`."""
        bias_predictions = self.bias_model.score(users, pairs)
        base_predictions = self.members[0].score(users, pairs)
        base_predictions = np.where(np.isfinite(base_predictions), base_predictions, bias_predictions)
        base_predictions = base_predictions.clip(*self.rating_range)

        member_groups = [[base_predictions]]
        for member in self.members[1:]:
            scores = member.score(users, pairs)
            # Trees cannot subtract, so a predicted rating is given as its difference from the base prediction.
            member_groups.append([scores - base_predictions if member.predicts_ratings else scores])

        user_means, user_statistics = _compute_user_statistics(users.ratings, self.rating_range)
        pair_user_means = user_means[pairs.rows]
        statistics_group = [
            self.item_statistics[pairs.items],
            base_predictions - bias_predictions,
            base_predictions - pair_user_means,
            pair_user_means,
            user_statistics[pairs.rows],
        ]
        return [
            *member_groups,
            statistics_group,
            self._extract_time_features(users, pairs, base_predictions),
            self.attribute_features.extract_features(users, pairs),
        ]

    def _extract_time_features(self, users: UserBatch, pairs: Pairs, base_predictions: Array) -> list[Array]:
        """Return each window's size, the first member's mean residual, and the mean rating minus the prediction."""
        if not self.has_timestamps:
            return []
        history = users.ratings
        # A pair with no timestamp is taken to come after all of the user's ratings.
        timestamps = np.full(len(pairs), np.inf) if pairs.timestamps is None else pairs.timestamps
        residuals = history.ratings - self.members[0].score(users, Pairs.from_block(history))
        values = np.column_stack([np.nan_to_num(residuals), history.ratings])
        features = []
        for window in compute_window_statistics(history, values, pairs.rows, timestamps):
            mean_residuals, mean_ratings = window.means.T
            features += [window.sizes, mean_residuals, mean_ratings - base_predictions]
        return features


def compute_item_statistics(dataset: Dataset) -> Array:
    """Return items × 2: each item's number of ratings in `dataset`, and its shrunk mean rating."""
    statistics = dataset.ratings.statistics
    counts = statistics.degrees[ITEMS]
    means = (statistics.item_sums + ITEM_MEAN_SHRINKAGE * statistics.mean) / (counts + ITEM_MEAN_SHRINKAGE)
    return np.column_stack([counts, means]).astype(np.float32)


def _compute_user_statistics(history: Block, rating_range: tuple[float, float]) -> tuple[Array, Array]:
    """Return each user's mean rating, and users × 5: the count, std, and fractions of bottom, high and top ratings."""
    counts = np.where(history.row_degrees > 0, history.row_degrees, np.nan)
    ratings = history.ratings.astype(float)
    means = history.sum_rows(ratings) / counts
    stds = np.sqrt(history.sum_rows((ratings - means[history.rows]) ** 2) / counts)
    min_rating, max_rating = rating_range
    normalized_ratings = (ratings - min_rating) / (max_rating - min_rating)
    statistics = [
        counts,
        stds,
        history.sum_rows(normalized_ratings < BOTTOM_RATING_THRESHOLD) / counts,
        history.sum_rows(normalized_ratings > HIGH_RATING_THRESHOLD) / counts,
        history.sum_rows(normalized_ratings > TOP_RATING_THRESHOLD) / counts,
    ]
    return means, np.column_stack(statistics)
