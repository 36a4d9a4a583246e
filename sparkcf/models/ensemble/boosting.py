"""The XGBoost stage that `mfxgb`, `stack` and `ranker` share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sparkcf.data.attributes import Attributes
from sparkcf.data.dataset import Dataset
from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import BoostedTrees, TrainingExamples, train_xgboost
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.models.base import TrainingContext
from sparkcf.progress import logger, measure_seconds
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.two_stage import RerankingScorer
from sparkcf.settings.base import setting

# The fraction of the training examples that is held out for early stopping.
VALIDATION_FRACTION = 0.15
# The feature that holds the first stage's prediction, whose residuals the trees are fitted to.
BASE_PREDICTION_COLUMN = 0
RESIDUAL_PARAMETERS = {"objective": "reg:squarederror", "base_score": 0.0, "reg_lambda": 20.0}

TREE_COUNT_DESCRIPTION = "The maximum number of trees. Training stops early when the validation loss stops improving."
LEARNING_RATE_DESCRIPTION = "The factor that scales each tree's output: XGBoost `eta`."
MIN_CHILD_WEIGHT_DESCRIPTION = "The minimum sum of example weights in a leaf: XGBoost `min_child_weight`."


@dataclass(frozen=True)
class BoostSettings:
    """The XGBoost settings of a two-stage model."""

    trees: int = setting(400, TREE_COUNT_DESCRIPTION, ge=1, le=100_000)
    depth: int = setting(5, "The maximum depth of a tree: XGBoost `max_depth`.", ge=1, le=16, tune=(3, 9))
    learning_rate: float = setting(0.06, LEARNING_RATE_DESCRIPTION, gt=0, le=1, tune=(0.02, 0.3))
    least_leaf: float = setting(100.0, MIN_CHILD_WEIGHT_DESCRIPTION, ge=0, tune=(1.0, 1000.0))


@stored("described")
@dataclass(frozen=True)
class AttributeFeatures:
    """The attributes of users and items, as features for trees."""

    users: Attributes
    items: Attributes

    @staticmethod
    def from_dataset(dataset: Dataset) -> AttributeFeatures:
        """Return the attributes of the users and items of `dataset`."""
        return AttributeFeatures(dataset.users.attributes, dataset.items.attributes)

    def extract_features(self, users: UserBatch, pairs: Pairs) -> list[Array]:
        """Return pairs × user attributes and pairs × item attributes for `pairs`, whose rows index `users`."""
        return [self.users.to_tree_features(users.codes)[pairs.rows], self.items.to_tree_features(pairs.items)]


class FeatureExtractor(ABC):
    """A fitted first stage that computes the features of (user, item) pairs. Subclasses are `@stored` dataclasses."""

    @abstractmethod
    def extract_features(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return float32 pairs × features for `pairs`, whose rows index `users`.

        The column `BASE_PREDICTION_COLUMN` is a predicted rating, which the trees correct.
        """


@stored("corrected")
@dataclass(frozen=True)
class BoostedResidualScorer(RerankingScorer):
    """A first stage's prediction, plus trees that were fitted to its residuals."""

    feature_extractor: FeatureExtractor = field(metadata={"stored_name": "features"})
    trees: BoostedTrees
    rating_std: float = field(metadata={"stored_name": "spread"})
    """The unit of the trees' output, so that their settings suit any rating scale."""

    @staticmethod
    def fit_trees(
        examples: Shards[TrainingExamples], rating_std: float, settings: BoostSettings, training: TrainingContext
    ) -> BoostedTrees:
        """Fit regression trees to (rating − base prediction) / `rating_std`.

        Args:
            examples: The features of a `FeatureExtractor`, labeled with ratings.
            rating_std: The standard deviation of the training ratings.
            settings: The XGBoost settings.
            training: Supplies the seed and receives the timing.
        """
        return train_trees(examples.map(_to_residuals, rating_std), settings, training, RESIDUAL_PARAMETERS)

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the corrected rating prediction for each of `pairs`, whose rows index `users`."""
        features = self.feature_extractor.extract_features(users, pairs)
        return features[:, BASE_PREDICTION_COLUMN] + np.float32(self.rating_std) * self.trees.predict(features)


def train_trees(
    examples: Shards[TrainingExamples],
    settings: BoostSettings,
    training: TrainingContext,
    extra_parameters: Mapping[str, object],
) -> BoostedTrees:
    """Train XGBoost, with early stopping on the validation examples.

    Args:
        examples: The features and labels.
        settings: The number, depth, learning rate and leaf weight of the trees.
        training: Supplies the seed and receives the timing.
        extra_parameters: XGBoost's `objective`, and any other of its parameters to add or override.
    """
    parameters = {
        "max_depth": settings.depth,
        "eta": settings.learning_rate,
        "min_child_weight": settings.least_leaf,
        "colsample_bynode": 0.5,
        **extra_parameters,
    }
    logger.info("training XGBoost")
    with measure_seconds(training.seconds, "xgboost"):
        return train_xgboost(
            examples, parameters, max_trees=settings.trees, seed=training.seed, validation_fraction=VALIDATION_FRACTION
        )


def count_columns(features: Iterable[Array]) -> int:
    """Return the total number of columns of `features`, in which a vector is one column."""
    return sum(1 if feature.ndim == 1 else feature.shape[1] for feature in features)


def record_feature_importances(
    trees: BoostedTrees, group_names: Sequence[str], group_sizes: Sequence[int], training: TrainingContext
) -> None:
    """Record each feature group's fraction of the trees' total gain, in descending order.

    Args:
        trees: The trained trees.
        group_names: The name of each group of consecutive features. Groups with one name are added up.
        group_sizes: The number of features in each group. An empty group is omitted.
        training: Receives the note `contributions` and a line of `summary`.
    """
    feature_groups = np.repeat(group_names, group_sizes)
    feature_importances = trees.get_feature_importances()
    importances = {
        name: round(float(feature_importances[feature_groups == name].sum()), 3)
        for name in dict.fromkeys(feature_groups.tolist())
    }
    ranked_importances = sorted(importances.items(), key=lambda entry: entry[1], reverse=True)
    training.notes["contributions"] = dict(ranked_importances)
    description = ", ".join(f"{name} {importance:.0%}" for name, importance in ranked_importances)
    training.notes.setdefault("summary", []).append(f"Feature importance by gain: {description}")


def _to_residuals(examples: TrainingExamples, rating_std: float) -> TrainingExamples:
    residuals = examples.labels - examples.features[:, BASE_PREDICTION_COLUMN]
    return replace(examples, labels=residuals / np.float32(rating_std))
