"""Select the users who get a list, with their merged events and their blocked items."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkcf.data.distributed_matrix import shuffle_into_blocks
from sparkcf.data.encoding import FactorizedBatch, ScannedTable, scan_table
from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.id_map import IdMap
from sparkcf.engine.base import Executor, Shards
from sparkcf.engine.context import Context, compute_block_bounds
from sparkcf.errors import UserError
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.history_merging import merge_new_events
from sparkcf.inference.new_events import encode_new_events, encode_unknown_cancellations, find_last_event_times
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries
from sparkcf.scorers.base import UserBatch
from sparkcf.settings.base import SECONDS_PER_DAY


@dataclass(frozen=True)
class TargetUsers:
    """The users of one block who get a list. `blocked` has a row of excluded items for each of them."""

    users: UserBatch
    blocked: Block | None

    def take(self, rows: Array) -> TargetUsers:
        """Return the users at the indices `rows`."""
        return TargetUsers(self.users.take(rows), None if self.blocked is None else self.blocked.take_rows(rows))


def select_target_users(
    model: FittedModel,
    context: Context,
    *,
    requested_ids: pa.Array | None,
    new_events: ScannedTable | None,
    blocked_pairs: Shards[ValidatedBatch] | None,
) -> tuple[Shards[TargetUsers], IdMap]:
    """Build the blocks of users to recommend to.

    Args:
        model: The fitted model.
        context: The session and the settings, of which `recommend.active_days` narrows the selection.
        requested_ids: The ids of the users who get a list, or None for every user with an event.
        new_events: Events since training, from `read_new_events`.
        blocked_pairs: The `user, item` rows that may not be listed.

    Returns:
        The blocks, and the id of each user code in them. Users that the model lacks have codes after the model's.
    """
    if new_events is not None and not new_events.row_count:
        new_events = None
    user_ids = model.users.ids
    if new_events is not None:
        user_ids = user_ids.extend(new_events.users, "the --fresh log")
    if requested_ids is not None:
        user_ids = user_ids.extend(requested_ids, "the --for table")

    event_counts = np.pad(model.user_event_counts, (0, len(user_ids) - model.users.count))
    if new_events is not None:
        event_counts[user_ids.encode(new_events.users)] += new_events.user_row_counts
    if requested_ids is None:
        is_target = event_counts > 0
    else:
        is_target = np.bincount(user_ids.encode(requested_ids), minlength=len(user_ids)) > 0
    active_days = context.config.recommend.active_days
    if active_days is not None:
        is_target &= _mark_active_users(model, new_events, user_ids, active_days)

    executor = context.select_executor(row_count=int(event_counts.sum()))
    item_count = model.items.count
    history = model.history.move_to(executor)
    block_bounds = model.block_bounds
    # The model's blocks have no rows for new users.
    if new_events is not None or is_target[model.users.count :].any():
        block_bounds = compute_block_bounds(event_counts, executor, context.config.blocks)
        history = shuffle_into_blocks(history.map(Block.to_entries), block_bounds, item_count)

    feedback_rules = model.feedback_rules.with_seen_behaviors(context.config.events.seen)
    if new_events is None:
        users = history.map(UserBatch.from_block, feedback_rules)
    else:
        new_entries = encode_new_events(model, new_events, user_ids).move_to(executor)
        new_blocks = shuffle_into_blocks(new_entries, block_bounds, item_count)
        default_timestamp = model.metadata["data"].get("last_second", 0) + 1
        users = history.zip(new_blocks).map(_build_merged_batch, feedback_rules, default_timestamp)

    excluded_pairs = _encode_excluded_pairs(
        model, user_ids, executor, new_events=new_events, blocked_pairs=blocked_pairs
    )
    if excluded_pairs is None:
        target_users = users.map(lambda batch: TargetUsers(batch, blocked=None))
    else:
        blocked = shuffle_into_blocks(excluded_pairs, block_bounds, item_count)
        target_users = users.zip(blocked).map(lambda shard: TargetUsers(*shard))
    return target_users.map(_filter_users, is_target), user_ids


def _mark_active_users(
    model: FittedModel, new_events: ScannedTable | None, user_ids: IdMap, active_days: float
) -> Array:
    """Return a mask of the `user_ids` that have an event within `active_days` of the newest event."""
    if not model.schema.has_timestamps:
        raise UserError("recommend.active_days needs a timestamp column, and the training log had none.")
    last_times = np.full(len(user_ids), -np.inf) if new_events is None else find_last_event_times(new_events, user_ids)
    trained_users = slice(model.users.count)
    last_times[trained_users] = np.maximum(last_times[trained_users], model.history.stack(_find_last_times))
    newest_time = last_times[np.isfinite(last_times)].max()
    return last_times >= newest_time - active_days * SECONDS_PER_DAY


def _find_last_times(events: Block) -> Array:
    """Return the time of each user's last event, or -inf for a user with none."""
    has_events = events.row_degrees > 0
    last_times = np.full(events.row_count, -np.inf)
    last_times[has_events] = np.maximum.reduceat(events.timestamps, events.indptr[:-1][has_events])
    return last_times


def _build_merged_batch(
    blocks: tuple[Block, Block], feedback_rules: FeedbackRules, default_timestamp: float
) -> UserBatch:
    history, new_events = blocks
    events, has_new_events = merge_new_events(history, new_events, feedback_rules, default_timestamp)
    return replace(UserBatch.from_block(events, feedback_rules), has_new_events=has_new_events)


def _encode_excluded_pairs(
    model: FittedModel,
    user_ids: IdMap,
    executor: Executor,
    *,
    new_events: ScannedTable | None,
    blocked_pairs: Shards[ValidatedBatch] | None,
) -> Shards[Entries] | None:
    """Return, on `executor`, `blocked_pairs` and the unknown cancellations in `new_events`, or None for neither."""
    cancelled = None if new_events is None else encode_unknown_cancellations(model, new_events, user_ids)
    if cancelled is not None:
        cancelled = cancelled.move_to(executor)
    if blocked_pairs is None:
        return cancelled
    shape = (len(user_ids), model.items.count)
    batches = scan_table(blocked_pairs).batches.move_to(executor)
    blocked = batches.map(FactorizedBatch.encode, user_ids, model.items.ids, shape, behaviors=())
    return blocked if cancelled is None else blocked.union(cancelled)


def _filter_users(candidates: TargetUsers, is_target: Array) -> TargetUsers:
    """Keep the users whose code is set in the mask `is_target`."""
    rows = np.flatnonzero(is_target[candidates.users.codes])
    return candidates if len(rows) == len(candidates.users) else candidates.take(rows)
