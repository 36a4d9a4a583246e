"""`stack`: XGBoost over the out-of-fold predictions of other algorithms, its members.

The trees are fitted to the residuals of the first member. Their features (`stack_features.py`) are the members'
predictions, rating counts, the user's rating distribution, the user's residuals nearest in time, and attributes.
"""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.errors import UserError
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.ensemble.boosting import (
    AttributeFeatures,
    BoostedResidualScorer,
    BoostSettings,
    record_feature_importances,
)
from sparkcf.models.ensemble.folds import build_out_of_fold_examples
from sparkcf.models.ensemble.stack_features import FEATURE_GROUP_NAMES, MemberFeatures, compute_item_statistics
from sparkcf.models.registry import validate_algorithm_name
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.fallback import Fallback
from sparkcf.settings.base import setting


@dataclass(frozen=True)
class StackSettings(BoostSettings):
    """XGBoost over other algorithms' predictions. Each member takes its own settings."""

    members: tuple[str, ...] = setting(
        ("bayes", "itemknn", "ials"),
        "The base algorithms. The first must predict ratings, and the trees are fitted to its residuals.",
        min_length=1,
    )
    folds: int = setting(5, "The number of folds for the members' out-of-fold predictions.", ge=2, le=100)
    candidates: int = setting(
        40, "The number of the first member's top items that are reranked for a list.", ge=1, le=100_000
    )

    def __post_init__(self) -> None:
        for name in self.members:
            validate_algorithm_name(name)
            if name == "stack":
                raise ValueError("members lists 'stack', which cannot be its own member")


@stored("stacked")
@dataclass(frozen=True)
class StackScorer(BoostedResidualScorer):
    """The first member's prediction, corrected by the trees wherever both the user and the item are known."""

    @property
    def supports_cold_start(self) -> bool:
        """Whether the first member can score unknown users and items."""
        return self.first_stage.supports_cold_start

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Predict the ratings of `pairs`, whose rows index `users`. Cold pairs get the first member's score, or NaN."""
        is_known = (users.events.row_degrees[pairs.rows] > 0) & (pairs.items < users.events.column_count)
        scores = np.full(len(pairs), np.nan, np.float32)
        scores[is_known] = super().score(users, pairs.take(is_known))
        if self.supports_cold_start:
            scores[~is_known] = self.first_stage.score(users, pairs.take(~is_known))
        return scores

    def predict_interval(
        self, users: UserBatch, pairs: Pairs, scores: Array, level: float
    ) -> tuple[Array, Array] | None:
        """Return the first member's prediction intervals of coverage `level` around the `scores` of `pairs`."""
        return self.first_stage.predict_interval(users, pairs, scores, level)


def fit(dataset: Dataset, settings: StackSettings, training: TrainingContext) -> StackScorer:
    """Fit the members on all ratings and on each fold, and the trees on their out-of-fold predictions.

    Args:
        dataset: The training ratings.
        settings: The `stack.*` settings.
        training: Fits the members, and receives the feature importances as notes.
    """
    statistics = dataset.ratings.statistics
    attribute_features = AttributeFeatures.from_dataset(dataset)

    def fit_members(subset: Dataset, member_training: TrainingContext) -> MemberFeatures:
        members = tuple(member_training.fit(name, subset).get_prediction_scorer() for name in settings.members)
        bias_model = Fallback.fit(subset).biases
        assert bias_model is not None
        return MemberFeatures(
            members=members,
            bias_model=bias_model,
            item_statistics=compute_item_statistics(subset),
            rating_range=(statistics.minimum, statistics.maximum),
            has_timestamps=dataset.has_timestamps,
            attribute_features=attribute_features,
        )

    extractor = fit_members(dataset, training)
    first_name = settings.members[0]
    if not extractor.members[0].predicts_ratings:
        raise UserError(f"the first of stack.members must predict ratings, and '{first_name}' does not.")
    examples = build_out_of_fold_examples(
        dataset=dataset,
        fold_count=settings.folds,
        seed=training.seed,
        fit_first_stage=lambda subset: fit_members(subset, training.without_notes),
        extract_features=MemberFeatures.extract_features,
    )
    trees = BoostedResidualScorer.fit_trees(examples, statistics.std, settings, training)

    training.notes["summary"] = [f"The trees are fitted to the residuals of {first_name}"]
    group_sizes = dataset.events.collect(_count_block_features, extractor, dataset.feedback_rules)[0]
    record_feature_importances(trees, [*settings.members, *FEATURE_GROUP_NAMES], group_sizes, training)
    return StackScorer(
        first_stage=extractor.members[0],
        candidate_count=settings.candidates,
        feature_extractor=extractor,
        trees=trees,
        rating_std=statistics.std,
    )


def _count_block_features(events: Block, extractor: MemberFeatures, feedback_rules: FeedbackRules) -> list[int]:
    """Return the number of features in each group, which is the same for every block of `events`."""
    return extractor.count_features_by_group(UserBatch.from_block(events, feedback_rules))


STACK = Algorithm(StackSettings, fit, needs_ratings=True)
