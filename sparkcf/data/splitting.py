"""Split a dataset into training events and held-out events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from sparkcf.data.cleaning import CleaningRules, clean_events
from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import USERS, shuffle_into_blocks
from sparkcf.data.encoding import FactorizedBatch, ScannedTable, scan_table
from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.holdout import mark_last_target_events, mark_random_pairs, mark_time_range, sample_timestamps
from sparkcf.data.id_map import UNKNOWN, IdMap, build_id_mismatch_error
from sparkcf.engine.base import Shards
from sparkcf.engine.context import compute_block_bounds
from sparkcf.errors import UserError
from sparkcf.io.arrow_types import unify_id_types
from sparkcf.io.readers.behavior_names import is_cancellation_name
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.hashing import SeedOffset
from sparkcf.settings.evaluation import EvaluateSettings

# The cutoff for a test fraction is estimated from about this many timestamps.
CUTOFF_SAMPLE_SIZE = 500_000
TEST_TABLE_NAME = "the --test table"

# Returns true for each held-out event of a block.
type HoldoutMask = Callable[[Block], Array]


@dataclass(frozen=True, kw_only=True)
class Split:
    """A training dataset, and held-out events in blocks with the same user ranges.

    Attributes:
        train: The training dataset.
        description: What is held out, as a noun phrase for messages and reports.
        users: The user ids of `train` with their codes, followed by those that only held-out events have.
        items: The item ids, in the same arrangement.
        history: The blocks of `train`, followed by empty blocks for the users that it lacks.
        held_out: The held-out events. Each block has the same users as the block of `history` at its index.
        block_bounds: Shape (blocks + 1,): the first user code of each block, and then `len(users)`.
        feedback_rules: The rules of `train`, extended by the behaviors that only held-out events have.
        user_identities: For each user code, an integer that is the same in every split of one dataset.
    """

    train: Dataset
    description: str
    users: IdMap
    items: IdMap
    history: Shards[Block]
    held_out: Shards[Block]
    block_bounds: Array
    feedback_rules: FeedbackRules
    user_identities: Array


def generate_splits(
    dataset: Dataset, settings: EvaluateSettings, seed: int, cutoff: float | None = None
) -> Iterator[Split]:
    """Yield one split, or one for each fold of the `kfold` strategy.

    Args:
        dataset: All events.
        settings: The split strategy and its parameters.
        seed: The seed of the strategies that are random.
        cutoff: `settings.cutoff` in seconds since 1970.
    """
    for description, mask in _generate_holdout_masks(dataset, settings, seed + SeedOffset.EVALUATION_SPLIT, cutoff):
        remainder = dataset.filter(_mark_training_events, mask)
        _validate_split_sizes(dataset, remainder, description)
        train = remainder.compact()
        users = extend_id_map(train.users.ids, dataset.users.ids.values)
        items = extend_id_map(train.items.ids, dataset.items.ids.values)
        user_codes = users.encode(dataset.users.ids.values)
        item_codes = items.encode(dataset.items.ids.values)
        yield _build_split(
            train=train,
            description=description,
            users=users,
            items=items,
            held_out_entries=dataset.events.map(_select_held_out_entries, mask, user_codes, item_codes),
            feedback_rules=train.feedback_rules,
            user_identities=dataset.users.ids.encode(users.values),
        )


def build_test_split(dataset: Dataset, test: Shards[ValidatedBatch]) -> Split:
    """Return the split that trains on all of `dataset`, and holds out every row of the separate table `test`."""
    cleaning_rules = CleaningRules(unrated_values=dataset.feedback_rules.unrated_values)
    table = clean_events(scan_table(test), cleaning_rules)
    if not table.row_count:
        raise UserError(f"{TEST_TABLE_NAME} has no rows.")
    for role, known_ids, ids in (("user", dataset.users.ids, table.users), ("item", dataset.items.ids, table.items)):
        if (known_ids.encode(ids) == UNKNOWN).all():
            raise build_id_mismatch_error(TEST_TABLE_NAME, role, ids, known_ids)
    feedback_rules = _extend_feedback_rules(dataset, table)
    users = extend_id_map(dataset.users.ids, table.users)
    items = extend_id_map(dataset.items.ids, table.items)
    shape = (len(users), len(items))
    batches = table.batches.move_to(dataset.events.executor)
    return _build_split(
        train=dataset,
        description=TEST_TABLE_NAME,
        users=users,
        items=items,
        held_out_entries=batches.map(FactorizedBatch.encode, users, items, shape, feedback_rules.behaviors),
        feedback_rules=feedback_rules,
        user_identities=np.arange(len(users)),
    )


def extend_id_map(id_map: IdMap, distinct_ids: pa.Array) -> IdMap:
    """Return `id_map` followed by the `distinct_ids` that it lacks. Unlike `IdMap.extend`, it widens the id type."""
    new_ids = IdMap.from_distinct(distinct_ids.filter(pa.array(id_map.encode(distinct_ids) == UNKNOWN)))
    return IdMap(pa.concat_arrays(unify_id_types([id_map.values, new_ids.values])))


def _generate_holdout_masks(
    dataset: Dataset, settings: EvaluateSettings, seed: int, cutoff: float | None
) -> Iterator[tuple[str, HoldoutMask]]:
    """Yield the description and the mask of each split."""
    match _resolve_strategy(dataset, settings, cutoff):
        case "time":
            if cutoff is None:
                cutoff = _estimate_cutoff(dataset, settings.share)
            yield f"the events from {_format_timestamp(cutoff)} on", partial(mark_time_range, start=cutoff)
        case "last":
            yield (
                f"each user's last {settings.last}",
                partial(mark_last_target_events, count=settings.last, feedback_rules=dataset.feedback_rules, seed=seed),
            )
        case "random":
            yield (
                f"{100 * settings.share:g}% of the pairs at random",
                partial(mark_random_pairs, seed=seed, low=0, high=settings.share),
            )
        case "kfold":
            for low, high in pairwise(np.linspace(0, 1, settings.folds + 1)):
                yield (
                    f"each of {settings.folds} folds in turn",
                    partial(mark_random_pairs, seed=seed, low=low, high=high),
                )


def _resolve_strategy(dataset: Dataset, settings: EvaluateSettings, cutoff: float | None) -> str:
    """Return `settings.split` with `auto` resolved, or raise UserError if it needs timestamps that `dataset` lacks."""
    has_time_span = dataset.has_timestamps and dataset.statistics.last_time > dataset.statistics.first_time
    strategy = settings.split
    if strategy == "auto":
        strategy = "time" if has_time_span or cutoff is not None else "random"
    if strategy in ("time", "last") and not has_time_span:
        cause = "all its timestamps are equal" if dataset.has_timestamps else "it has no timestamp column"
        raise UserError(f"the input cannot be split by time: {cause}. Set evaluate.split to random or kfold.")
    return strategy


def _estimate_cutoff(dataset: Dataset, test_fraction: float) -> float:
    """Return an event timestamp, later than the first, that holds out about `test_fraction` of the events."""
    statistics = dataset.statistics
    sample_fraction = CUTOFF_SAMPLE_SIZE / statistics.event_count
    timestamps = np.sort(dataset.events.stack(sample_timestamps, SeedOffset.EVALUATION_SPLIT, sample_fraction))
    cutoff_index = min(round(len(timestamps) * (1 - test_fraction)), len(timestamps) - 1)
    candidates = timestamps[cutoff_index:]
    return float(candidates[candidates > statistics.first_time].min(initial=statistics.last_time))


def _validate_split_sizes(dataset: Dataset, train: Dataset, description: str) -> None:
    """Raise UserError if `train` has none or all of the events of `dataset`."""
    training_event_count = train.statistics.event_count
    statistics = dataset.statistics
    if 0 < training_event_count < statistics.event_count:
        return
    empty_set = "test" if training_event_count else "training"
    message = f"holding out {description} leaves the {empty_set} set empty."
    if dataset.has_timestamps:
        first_time = _format_timestamp(statistics.first_time)
        last_time = _format_timestamp(statistics.last_time)
        message += f" The timestamps range from {first_time} to {last_time}."
    raise UserError(message)


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _mark_training_events(events: Block, mask: HoldoutMask) -> Array:
    return ~mask(events)


def _select_held_out_entries(events: Block, mask: HoldoutMask, user_codes: Array, item_codes: Array) -> Entries:
    """Return the held-out events, with their codes mapped through `user_codes` and `item_codes`."""
    held_out = events.filter(mask(events))
    return Entries(user_codes[held_out.row_codes], item_codes[held_out.columns], held_out.arrays)


def _extend_feedback_rules(dataset: Dataset, test: ScannedTable) -> FeedbackRules:
    """Return the rules of `dataset`, extended by the behaviors that only `test` has."""
    rules = dataset.feedback_rules
    settings = dataset.config.events
    if test.schema.has_behaviors and not dataset.schema.has_behaviors:
        test_rules = FeedbackRules.from_settings(test.behaviors, settings)
        rules = replace(test_rules, positive_threshold=rules.positive_threshold, median_amount=rules.median_amount)
    new_names = tuple(name for name in test.behaviors if name not in rules.behaviors)
    rules = replace(rules, behaviors=rules.behaviors + new_names, weights=rules.weights + (0.0,) * len(new_names))
    if settings.cancels is None:
        new_cancels = tuple(rules.behaviors.index(name) for name in new_names if is_cancellation_name(name))
        rules = replace(rules, cancel_indices=rules.cancel_indices + new_cancels)
    return rules


def _build_split(
    *,
    train: Dataset,
    description: str,
    users: IdMap,
    items: IdMap,
    held_out_entries: Shards[Entries],
    feedback_rules: FeedbackRules,
    user_identities: Array,
) -> Split:
    """Shuffle `held_out_entries` into blocks that align with those of `train`."""
    history, block_bounds = _pad_history(train, len(users))
    return Split(
        train=train,
        description=description,
        users=users,
        items=items,
        history=history,
        held_out=shuffle_into_blocks(held_out_entries, block_bounds, len(items)).cache(),
        block_bounds=block_bounds,
        feedback_rules=feedback_rules,
        user_identities=user_identities,
    )


def _pad_history(train: Dataset, user_count: int) -> tuple[Shards[Block], Array]:
    """Return the blocks of `train` and their bounds, extended to `user_count` users with empty blocks."""
    block_bounds = train.statistics.block_bounds
    unknown_user_count = user_count - train.users.count
    if not unknown_user_count:
        return train.events, block_bounds
    executor = train.events.executor
    median_degree = int(np.median(train.statistics.degrees[USERS]))
    new_bounds = train.users.count + compute_block_bounds(np.full(unknown_user_count, median_degree), executor, None)
    template = train.events.collect(Block.take_rows, np.arange(0))[0]
    empty_blocks = executor.parallelize(list(pairwise(new_bounds.tolist()))).map(_build_empty_block, template)
    return train.events.union(empty_blocks), np.r_[block_bounds, new_bounds[1:]]


def _build_empty_block(row_range: tuple[int, int], template: Block) -> Block:
    """Return a block with no entries for `row_range`, with the arrays and dtypes of the empty `template`."""
    start, stop = row_range
    return replace(template, start=start, indptr=np.zeros(stop - start + 1, int))
