"""Training examples for a second stage: ratings, with the features that a first stage computes for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules, select_ratings
from sparkcf.data.holdout import mark_random_pairs
from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.hashing import SeedOffset, hash_keys
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.two_stage import compute_in_batches

# A second stage has few parameters: more examples than this add time and no accuracy.
MAX_EXAMPLE_COUNT = 400_000

type FeatureFunction[FirstStage] = Callable[[FirstStage, UserBatch, Pairs], Array]


@dataclass(frozen=True)
class Fold:
    """The (user, item) pairs whose hash under `seed` lies in [`low`, `high`)."""

    seed: int
    low: float
    high: float

    def mark_held_out(self, events: Block) -> Array:
        """Mark the `events` in the fold."""
        return mark_random_pairs(events, self.seed + SeedOffset.CROSS_VALIDATION, self.low, self.high)

    def mark_training(self, events: Block) -> Array:
        """Mark the `events` outside the fold."""
        return ~self.mark_held_out(events)


def build_out_of_fold_examples[FirstStage](
    dataset: Dataset,
    fold_count: int,
    seed: int,
    fit_first_stage: Callable[[Dataset], FirstStage],
    extract_features: FeatureFunction[FirstStage],
    max_example_count: int = MAX_EXAMPLE_COUNT,
) -> Shards[TrainingExamples]:
    """Return examples whose features come from a first stage and a history that exclude the example's own rating.

    Args:
        dataset: The training ratings.
        fold_count: The number of cross-validation folds.
        seed: The job's seed.
        fit_first_stage: Fits the first stage on the ratings outside a fold.
        extract_features: Returns pairs × features from a fitted first stage. It runs on the executors.
        max_example_count: A larger dataset runs fewer or smaller folds, which give about this many examples.
    """
    sample_fraction = min(1.0, max_example_count / dataset.ratings.statistics.entry_count)
    fold_fraction = min(1 / fold_count, sample_fraction)
    used_fold_count = max(1, round(sample_fraction / fold_fraction))
    fold_examples = []
    for index in iterate_with_progress("folds", used_fold_count):
        fold = Fold(seed, index * fold_fraction, (index + 1) * fold_fraction)
        first_stage = fit_first_stage(dataset.filter(fold.mark_training))
        examples = dataset.events.map(
            _build_examples,
            fold=fold,
            feedback_rules=dataset.feedback_rules,
            first_stage=first_stage,
            extract_features=extract_features,
            is_out_of_fold=True,
        )
        fold_examples.append(examples.checkpoint())
    return reduce(lambda left, right: left.union(right), fold_examples)


def build_in_sample_examples[FirstStage](
    dataset: Dataset,
    seed: int,
    first_stage: FirstStage,
    extract_features: FeatureFunction[FirstStage],
    max_example_count: int = MAX_EXAMPLE_COUNT,
) -> Shards[TrainingExamples]:
    """Return examples as the papers build them: the first stage was fitted on the examples' own ratings.

    Args:
        dataset: The training ratings.
        seed: The job's seed.
        first_stage: The first stage, fitted on all of `dataset`.
        extract_features: Returns pairs × features from `first_stage`. It runs on the executors.
        max_example_count: A larger dataset is sampled to about this many examples.
    """
    sample = Fold(seed, 0.0, max_example_count / dataset.ratings.statistics.entry_count)
    return dataset.events.map(
        _build_examples,
        fold=sample,
        feedback_rules=dataset.feedback_rules,
        first_stage=first_stage,
        extract_features=extract_features,
        is_out_of_fold=False,
    )


def _build_examples[FirstStage](
    events: Block,
    *,
    fold: Fold,
    feedback_rules: FeedbackRules,
    first_stage: FirstStage,
    extract_features: FeatureFunction[FirstStage],
    is_out_of_fold: bool,
) -> TrainingExamples:
    """Return an example for each rating in `fold`. If `is_out_of_fold`, the users' histories exclude the fold."""
    is_in_fold = fold.mark_held_out(events)
    history = events.filter(~is_in_fold) if is_out_of_fold else events
    users = UserBatch.from_block(history, feedback_rules)
    fold_ratings = select_ratings(events.filter(is_in_fold))
    features = compute_in_batches(partial(extract_features, first_stage), users, Pairs.from_block(fold_ratings))
    keys = hash_keys(0, fold_ratings.row_codes, fold_ratings.columns)
    return TrainingExamples(features.astype(np.float32, copy=False), fold_ratings.ratings, keys)
