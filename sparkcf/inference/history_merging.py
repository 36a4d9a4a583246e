"""Merge the events since training into a model's history. The two may overlap, as exports of a log often do."""

import numpy as np

from sparkcf.data.feedback import FeedbackRules, merge_repeated_pairs, select_ratings
from sparkcf.data.schema import BEHAVIOR, RATING, TIMESTAMP, EventSchema
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries


def merge_new_events(
    history: Block, new_events: Block, feedback_rules: FeedbackRules, default_timestamp: float
) -> tuple[Block, Array]:
    """Add to `history` those of `new_events` that it does not already contain.

    Args:
        history: The training events of a block of users.
        new_events: The events of the same users since training.
        feedback_rules: The model's rules. A new event with no behavior has the target behavior.
        default_timestamp: The time of a new event that has none.

    Returns:
        The merged events, and a (users,) mask of the users who gained an event.
    """
    if new_events.has_ratings and not new_events.has_behaviors:
        new_events = merge_repeated_pairs(new_events, add_values=feedback_rules.median_amount is not None)
    compared_keys = [key for key in history.arrays if key in new_events.arrays or key == BEHAVIOR.key]
    new_events = _align_with_schema(
        new_events, EventSchema.from_keys(history.arrays), feedback_rules.target_index, default_timestamp
    )
    is_duplicate = _mark_duplicates(history.filter(_mark_common_pairs(history, new_events)), new_events, compared_keys)
    new_events = new_events.filter(~is_duplicate)
    if history.has_ratings:
        history, new_events = _replace_old_ratings(history, new_events)
    entries = Entries.concatenate([history.to_entries(), new_events.to_entries()])
    merged = Block.from_entries(entries, history.row_slice.start, history.row_slice.stop, history.column_count)
    return merged, new_events.row_degrees > 0


def _align_with_schema(events: Block, schema: EventSchema, default_behavior: int, default_timestamp: float) -> Block:
    """Return `events` with exactly the fields of `schema`, filling a missing field with its default."""
    defaults = {BEHAVIOR.key: default_behavior, TIMESTAMP.key: default_timestamp}
    arrays = {}
    for field in schema.fields:
        if field.key in events.arrays:
            arrays[field.key] = events.arrays[field.key]
        else:
            default = defaults.get(field.key, field.default)
            arrays[field.key] = np.full(len(events.columns), default, field.default.dtype)
    return events.with_arrays(**arrays)


def _mark_duplicates(history: Block, new_events: Block, compared_keys: list[str]) -> Array:
    """Return a mask of the `new_events` that are in `history`. If it has k equal events, the first k are marked."""
    history_count = len(history.columns)
    events = Entries.concatenate([history.to_entries(), new_events.to_entries()])
    sort_keys = [np.nan_to_num(events.arrays[key], nan=np.inf) for key in compared_keys]
    sort_keys += [events.columns, events.rows]
    # The sort is stable, so the events of `history` come first in each group of equal events.
    order = np.lexsort(sort_keys)
    is_group_start = np.ones(len(order), bool)
    is_group_start[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in sort_keys], axis=0)
    groups = np.cumsum(is_group_start) - 1
    index_in_group = np.arange(len(order)) - np.flatnonzero(is_group_start)[groups]
    history_counts = np.bincount(groups, order < history_count)
    is_duplicate = np.empty(len(order), bool)
    is_duplicate[order] = index_in_group < 2 * history_counts[groups]
    return is_duplicate[history_count:]


def _replace_old_ratings(history: Block, new_events: Block) -> tuple[Block, Block]:
    """Return both blocks without superseded ratings. A new rating wins unless its timestamp is older."""
    new_ratings = select_ratings(new_events)
    rating_indices = new_ratings.find_entries(history.rows, history.columns)
    is_replaced = rating_indices < len(new_ratings.columns)
    if history.has_timestamps:
        is_replaced &= np.append(new_ratings.timestamps, 0)[rating_indices] >= history.timestamps
    if history.has_behaviors:
        # The old event still counts as a behavior, so only its rating is cleared.
        ratings = np.where(is_replaced, RATING.default, history.ratings)
        return history.with_arrays(**{**history.arrays, RATING.key: ratings}), new_events
    # A history that has only ratings holds each pair once.
    history = history.filter(~is_replaced)
    return history, new_events.filter(~_mark_common_pairs(new_events, history))


def _mark_common_pairs(events: Block, other_events: Block) -> Array:
    """Return a mask of the `events` whose (user, item) pair also occurs in `other_events`."""
    return other_events.find_entries(events.rows, events.columns) < len(other_events.columns)
