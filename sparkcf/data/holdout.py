"""Masks that hold out events by pair, by time or by recency, for evaluation, cross-validation and the ranker."""

import numpy as np

from sparkcf.data.feedback import FeedbackRules
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.hashing import hash_keys, hash_to_uniform


def mark_random_pairs(events: Block, seed: int, low: float, high: float) -> Array:
    """Mark the events whose (user, item) pair hashes into [`low`, `high`), so that no pair is split.

    Args:
        events: A block of users' events.
        seed: The seed of the hash. Disjoint ranges under one seed are disjoint folds.
        low: The start of the range, from 0.
        high: The end of the range. `high - low` is the expected fraction of the pairs.
    """
    draws = hash_to_uniform(seed, events.row_codes, events.columns)
    return (draws >= low) & (draws < high)


def mark_time_range(events: Block, start: float, end: float = np.inf) -> Array:
    """Mark the events with `start` <= timestamp < `end`, in seconds since 1970."""
    return (events.timestamps >= start) & (events.timestamps < end)


def mark_last_target_events(events: Block, count: int, feedback_rules: FeedbackRules, seed: int) -> Array:
    """Mark each user's events from the `count`-th last target event on, if at least one event precedes that one.

    Args:
        events: A block of users' events, with timestamps.
        count: The number of target events to hold out for each user.
        feedback_rules: The rules that define the target behavior.
        seed: The seed of the hash that orders pairs with equal timestamps.
    """
    rows = events.rows
    is_target = feedback_rules.get_behavior_indices(events) == feedback_rules.target_index
    # Among a pair's events with one timestamp the target sorts first, so that the others are held out with it.
    order = np.lexsort((~is_target, hash_keys(seed, events.row_codes, events.columns), events.timestamps, rows))
    cumulative_target_counts = np.cumsum(is_target[order])
    # For each sorted event, the number of its user's target events that follow it.
    later_target_counts = cumulative_target_counts[events.indptr[1:][rows] - 1] - cumulative_target_counts
    has_training_event = later_target_counts[events.indptr[rows]] >= count
    is_held_out = np.empty(len(order), bool)
    is_held_out[order] = (later_target_counts < count) & has_training_event
    return is_held_out


def sample_timestamps(events: Block, seed: int, fraction: float) -> Array:
    """Return the timestamps of a `fraction` of the pairs in `events`, sampled with `seed`, to estimate quantiles."""
    return events.timestamps[mark_random_pairs(events, seed, 0, fraction)]
