"""The reranker's training set: lists of candidates, labeled by the items that a holdout hid from the sources."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.kernels.block import Block
from sparkcf.kernels.hashing import SeedOffset, hash_keys, hash_to_uniform
from sparkcf.models.base import TrainingContext
from sparkcf.models.ranker.candidates import CandidateGenerator, allows_history_items
from sparkcf.models.ranker.features import extract_features
from sparkcf.models.ranker.holdout import Holdout, plan_holdouts, select_validation_users
from sparkcf.progress import logger, measure_seconds

# A training set with fewer lists than this is small.
SMALL_LIST_COUNT = 2000
# More lists than this add time and no accuracy.
SUFFICIENT_LIST_COUNT = 15_000
MAX_USERS_PER_HOLDOUT = 30_000
# Each holdout refits the sources, so holdouts stop once those fits have read EVENT_BUDGET events in total.
# While the training set is small, they continue up to MAX_EVENT_BUDGET.
EVENT_BUDGET = 2_000_000
MAX_EVENT_BUDGET = 12_000_000


@dataclass(frozen=True, kw_only=True)
class RerankerTrainingSet:
    """Lists of candidates with binary labels. A list is one user in one holdout, and has a relevant item."""

    examples: Shards[TrainingExamples]
    list_count: int
    holdout_count: int

    @property
    def is_small(self) -> bool:
        """Whether there are fewer than `SMALL_LIST_COUNT` lists."""
        return self.list_count < SMALL_LIST_COUNT


def build_training_set(
    dataset: Dataset,
    fit_generator: Callable[[Dataset], CandidateGenerator],
    training: TrainingContext,
    *,
    min_list_count: int,
    max_holdout_count: int,
) -> RerankerTrainingSet | None:
    """Label the candidates of one holdout after another, until there are enough lists.

    Args:
        dataset: The training events.
        fit_generator: Fits the sources on the training events of a holdout.
        training: Supplies the seed and receives the timing.
        min_list_count: With fewer lists than this, the result is None.
        max_holdout_count: The maximum number of holdouts.
    """
    event_count = dataset.statistics.event_count
    affordable_count = -(-MAX_EVENT_BUDGET // event_count)
    plan = plan_holdouts(dataset, min(max_holdout_count, affordable_count), SMALL_LIST_COUNT, training.seed)
    if sum(planned.user_count for planned in plan) < min_list_count:
        return None

    holdout_examples: list[Shards[TrainingExamples]] = []
    list_count = 0
    for holdout, user_count in plan:
        is_within_budget = len(holdout_examples) * event_count < EVENT_BUDGET
        if list_count >= (SUFFICIENT_LIST_COUNT if is_within_budget else SMALL_LIST_COUNT):
            break
        logger.info("ranker: fitting the sources for holdout %d", len(holdout_examples) + 1)
        generator = fit_generator(dataset.filter(holdout.mark_training))
        with measure_seconds(training.seconds, "candidates"):
            examples = dataset.events.map(
                _build_examples,
                holdout=holdout,
                feedback_rules=dataset.feedback_rules,
                generator=generator,
                user_fraction=MAX_USERS_PER_HOLDOUT / user_count,
                seed=training.seed,
            ).checkpoint()
        new_list_count = examples.sum(_count_lists)
        if new_list_count:
            holdout_examples.append(examples)
            list_count += new_list_count

    if list_count < min_list_count:
        return None
    return RerankerTrainingSet(
        examples=_combine_holdouts(holdout_examples), list_count=list_count, holdout_count=len(holdout_examples)
    )


def set_validation_flag(examples: TrainingExamples, is_validation: bool) -> TrainingExamples:
    """Return `examples` with all rows in the validation set if `is_validation`, or else all in the training set."""
    return replace(examples, is_validation=is_validation)


def _combine_holdouts(holdout_examples: list[Shards[TrainingExamples]]) -> Shards[TrainingExamples]:
    """Return the union of the holdouts' examples. With several holdouts, the first is the validation set."""
    if len(holdout_examples) == 1:
        return holdout_examples[0]
    # Trees can memorize which items a holdout happened to get, and other users of that holdout would not reveal it.
    flagged_examples = [
        examples.map(set_validation_flag, is_validation=index == 0) for index, examples in enumerate(holdout_examples)
    ]
    return reduce(lambda left, right: left.union(right), flagged_examples)


def _count_lists(examples: TrainingExamples) -> int:
    return len(np.unique(examples.keys))


def _build_examples(
    events: Block,
    *,
    holdout: Holdout,
    feedback_rules: FeedbackRules,
    generator: CandidateGenerator,
    user_fraction: float,
    seed: int,
) -> TrainingExamples:
    """Return the labeled candidates of a random `user_fraction` of the users that have a relevant candidate."""
    rows, users, ground_truth = select_validation_users(events, holdout, feedback_rules)
    rows = rows[hash_to_uniform(seed + SeedOffset.RANKER_USERS, users.codes[rows]) < user_fraction]
    users = users.take(rows)
    ground_truth = ground_truth.take_rows(rows)

    features = []
    labels = []
    keys = []
    for row_slice, batch in generator.iterate_batches(users, allows_history_items(feedback_rules)):
        pairs = batch.generate_candidates()
        is_relevant = ground_truth.find_entries(pairs.rows + row_slice.start, pairs.items) < len(ground_truth.columns)
        relevant_counts = np.bincount(pairs.rows, is_relevant, len(batch.users))
        is_kept = relevant_counts[pairs.rows] > 0
        pairs = pairs.take(is_kept)
        features.append(extract_features(batch, pairs))
        labels.append(is_relevant[is_kept].astype(np.float32))
        keys.append(hash_keys(0, batch.users.codes[pairs.rows]))
    return TrainingExamples(np.concatenate(features), np.concatenate(labels), np.concatenate(keys))
