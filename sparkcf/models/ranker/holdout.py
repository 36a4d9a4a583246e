"""Holdouts of the training events, whose relevant items label the reranker's examples.

A holdout marks the training events, on which the sources are fitted, and the held-out events, which give the labels.
Events that come after the held-out ones are in neither set.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.holdout import mark_random_pairs, mark_time_range
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.hashing import SeedOffset, hash_to_uniform
from sparkcf.scorers.base import UserBatch

# The fraction of the target events in one holdout.
HOLDOUT_FRACTION = 0.12
# The cutoffs of temporal holdouts are quantiles of about this many timestamps.
TIMESTAMP_SAMPLE_SIZE = 100_000
# Temporal holdouts are used unless they have less than this fraction of the validation users of per-user holdouts.
MIN_TEMPORAL_USER_FRACTION = 0.25
# A longer interval between two events of a user starts a new session.
SESSION_TIMEOUT_SECONDS = 1800.0
# Below this fraction of the target events, repeats are accidental duplicates and need no validation of their own.
MIN_REPEAT_FRACTION = 0.01


@dataclass(frozen=True)
class TemporalHoldout:
    """Holds out the events with `start` <= timestamp < `end`, and trains on the earlier ones."""

    start: float
    end: float

    def mark_training(self, events: Block) -> Array:
        """Mark the `events` before the period."""
        return mark_time_range(events, -np.inf, self.start)

    def mark_held_out(self, events: Block) -> Array:
        """Mark the `events` in the period."""
        return mark_time_range(events, self.start, self.end)


@dataclass(frozen=True)
class RandomHoldout:
    """Holds out the target events of random pairs. The views and carts that led to them stay in training.

    The pair's cancellations are held out too, as are the events that count as seen, or the pair could not be listed.

    Args:
        seed: The job's seed.
        index: Holdouts with different indices are disjoint.
        feedback_rules: Names the target, cancelling and seen behaviors.
    """

    seed: int
    index: int
    feedback_rules: FeedbackRules

    def mark_training(self, events: Block) -> Array:
        """Mark the `events` that are not held out."""
        return ~self.mark_held_out(events)

    def mark_held_out(self, events: Block) -> Array:
        """Mark the target, cancelling and seen `events` of the sampled pairs."""
        feedback_rules = self.feedback_rules
        behavior_indices = feedback_rules.get_behavior_indices(events)
        is_outcome = np.isin(behavior_indices, (feedback_rules.target_index, *feedback_rules.cancel_indices))
        is_seen = np.isin(behavior_indices, feedback_rules.seen_indices)
        if feedback_rules.rated_is_seen and feedback_rules.positive_threshold is not None and events.has_ratings:
            is_seen |= ~np.isnan(events.ratings)
        low = self.index * HOLDOUT_FRACTION
        high = (self.index + 1) * HOLDOUT_FRACTION
        is_sampled = mark_random_pairs(events, self.seed + SeedOffset.RANDOM_HOLDOUT, low, high)
        return is_sampled & (is_outcome | is_seen)


@dataclass(frozen=True)
class LastEventsHoldout:
    """Cuts each user's events into segments of `HOLDOUT_FRACTION`, holds out one, and trains on the earlier ones.

    Args:
        seed: The job's seed, which breaks ties in time and rounds the segments' bounds.
        index: The segment's index, counted back from the user's last.
    """

    seed: int
    index: int

    def mark_training(self, events: Block) -> Array:
        """Mark the `events` before the user's held-out segment."""
        return self._index_segments(events) > self.index

    def mark_held_out(self, events: Block) -> Array:
        """Mark the `events` in the user's held-out segment."""
        return self._index_segments(events) == self.index

    def _index_segments(self, events: Block) -> Array:
        tie_breakers = hash_to_uniform(self.seed, events.row_codes, events.columns)
        order = np.lexsort((tie_breakers, -events.timestamps, events.rows))
        recency_ranks = np.empty(len(order))
        recency_ranks[order] = np.arange(len(order)) - events.indptr[events.rows]
        rounding_offsets = hash_to_uniform(self.seed + SeedOffset.LAST_EVENTS_HOLDOUT, events.row_codes)
        history_fractions = (recency_ranks + rounding_offsets) / events.row_degrees[events.rows]
        return history_fractions // HOLDOUT_FRACTION


@dataclass(frozen=True)
class SessionHoldout:
    """Holds out one whole session of each user, and trains on the earlier ones.

    A cut inside a session would teach basket completion, in which an item hardly ever repeats.

    Args:
        index: The session's index, counted back from the user's last.
        timeout_seconds: The longest interval between consecutive events of one session.
    """

    index: int
    timeout_seconds: float

    def mark_training(self, events: Block) -> Array:
        """Mark the `events` before the user's held-out session."""
        return self._index_sessions(events) > self.index

    def mark_held_out(self, events: Block) -> Array:
        """Mark the `events` in the user's held-out session."""
        return self._index_sessions(events) == self.index

    def _index_sessions(self, events: Block) -> Array:
        order = np.lexsort((-events.timestamps, events.rows))
        timestamps = events.timestamps[order]
        intervals = -np.diff(timestamps, prepend=timestamps[:1])
        boundary_counts = np.cumsum(intervals > self.timeout_seconds)
        session_indices = np.empty(len(order), int)
        session_indices[order] = boundary_counts - boundary_counts[events.indptr[events.rows]]
        return session_indices


type Holdout = TemporalHoldout | RandomHoldout | LastEventsHoldout | SessionHoldout


class PlannedHoldout(NamedTuple):
    """A holdout and its number of validation users."""

    holdout: Holdout
    user_count: int


def allows_repeats(feedback_rules: FeedbackRules) -> bool:
    """Return whether, under `feedback_rules`, an item can be listed after its user's target event on it."""
    return feedback_rules.target_index not in feedback_rules.seen_indices


def expects_repeats(dataset: Dataset) -> bool:
    """Return whether lists for `dataset` may contain repeats, and its target events do repeat."""
    feedback_rules = dataset.feedback_rules
    if not allows_repeats(feedback_rules):
        return False
    target_count = dataset.statistics.behavior_counts[feedback_rules.target_index]
    repeat_count = dataset.events.sum(_count_repeats, feedback_rules)
    return bool(repeat_count > MIN_REPEAT_FRACTION * target_count)


def can_validate(dataset: Dataset) -> bool:
    """Return whether a holdout of `dataset` can represent the repeats that its lists may contain."""
    if dataset.schema.has_ratings and not dataset.schema.has_behaviors:
        # Such events are merged to one for each pair as they are read.
        return not allows_repeats(dataset.feedback_rules)
    # Only a cut in time shows how often items repeat. A random holdout, even of single events, mostly takes items
    # from baskets whose other items stay in training, and so teaches that new items beat repeats.
    has_time_order = dataset.has_timestamps and dataset.statistics.last_time > dataset.statistics.first_time
    return has_time_order or not expects_repeats(dataset)


def plan_holdouts(dataset: Dataset, max_count: int, sufficient_user_count: int, seed: int) -> list[PlannedHoldout]:
    """Choose the type of holdout that suits a dataset, and return those with validation users, the latest first.

    Args:
        dataset: The training events.
        max_count: The maximum number of holdouts.
        sufficient_user_count: If a temporal holdout has this many validation users, no other type is considered.
        seed: The job's seed.
    """
    feedback_rules = dataset.feedback_rules
    temporal_holdouts = _create_temporal_holdouts(dataset, max_count, seed)
    has_repeats = expects_repeats(dataset)
    if not temporal_holdouts and not has_repeats:
        return _count_users(dataset, [RandomHoldout(seed, index, feedback_rules) for index in range(max_count)])

    temporal_plan = _count_users(dataset, temporal_holdouts)
    temporal_user_count = max((planned.user_count for planned in temporal_plan), default=0)
    if temporal_user_count >= sufficient_user_count:
        return temporal_plan
    if has_repeats:
        per_user_plan = _count_users(dataset, _create_session_holdouts(dataset, max_count))
    elif len(feedback_rules.behaviors) > 1:
        return temporal_plan
    else:
        # Where users rate in one session and leave, a period has only the few who returned, who are unrepresentative.
        per_user_plan = _count_users(dataset, _create_alternating_holdouts(feedback_rules, max_count, seed))
    if per_user_plan and temporal_user_count < MIN_TEMPORAL_USER_FRACTION * per_user_plan[0].user_count:
        return per_user_plan
    return temporal_plan


def select_validation_users(
    events: Block, holdout: Holdout, feedback_rules: FeedbackRules
) -> tuple[Array, UserBatch, Block]:
    """Split a block of events, and find the users that have both positive training events and held-out items.

    Args:
        events: A block of users' events.
        holdout: The split.
        feedback_rules: Defines positive and relevant interactions.

    Returns:
        The rows of those users; all users with only their training events; and all users' relevant held-out items.
    """
    users = UserBatch.from_block(events.filter(holdout.mark_training(events)), feedback_rules)
    ground_truth = feedback_rules.select_relevant(events.filter(holdout.mark_held_out(events)))
    is_validation_user = (users.positive_interactions.row_degrees > 0) & (ground_truth.row_degrees > 0)
    return np.flatnonzero(is_validation_user), users, ground_truth


def _create_temporal_holdouts(dataset: Dataset, max_count: int, seed: int) -> list[TemporalHoldout]:
    """Return consecutive periods with `HOLDOUT_FRACTION` of the target events each, the latest first."""
    if not dataset.has_timestamps:
        return []
    target_count = dataset.statistics.behavior_counts[dataset.feedback_rules.target_index]
    sample_fraction = TIMESTAMP_SAMPLE_SIZE / max(target_count, 1)
    timestamps = dataset.events.stack(_sample_target_timestamps, dataset.feedback_rules, sample_fraction, seed)
    if not len(timestamps):
        return []
    quantiles = np.quantile(timestamps, 1 - HOLDOUT_FRACTION * np.arange(max_count + 1), method="lower")
    # The maximum starts no period, so there is none if nearly all events have one timestamp.
    cutoffs = np.unique(quantiles)[:-1]
    # An event at a cutoff belongs to the earlier period.
    starts = np.nextafter(cutoffs[::-1], np.inf).tolist()
    ends = [np.inf, *starts]
    return [TemporalHoldout(start, end) for start, end in zip(starts, ends, strict=False)]


def _create_session_holdouts(dataset: Dataset, count: int) -> list[SessionHoldout]:
    short_interval_count, long_interval_count = dataset.events.sum(_count_repeat_intervals, dataset.feedback_rules)
    # If most repeats come within the timeout, as with plays or ordinal times, each timestamp is a session.
    timeout_seconds = 0.0 if short_interval_count > long_interval_count else SESSION_TIMEOUT_SECONDS
    return [SessionHoldout(index, timeout_seconds) for index in range(count)]


def _create_alternating_holdouts(feedback_rules: FeedbackRules, count: int, seed: int) -> list[Holdout]:
    """Alternate a user's last events, which show what comes next, with random ones, which show what else is liked."""
    return [
        RandomHoldout(seed, index, feedback_rules) if index % 2 else LastEventsHoldout(seed, index // 2)
        for index in range(count)
    ]


def _count_users(dataset: Dataset, holdouts: Sequence[Holdout]) -> list[PlannedHoldout]:
    """Pair each of `holdouts` with its number of validation users, and drop those with none."""
    if not holdouts:
        return []
    user_counts = dataset.events.sum(_count_block_users, holdouts, dataset.feedback_rules).tolist()
    return [PlannedHoldout(holdout, count) for holdout, count in zip(holdouts, user_counts, strict=True) if count]


def _count_block_users(events: Block, holdouts: Sequence[Holdout], feedback_rules: FeedbackRules) -> Array:
    user_counts = []
    for holdout in holdouts:
        rows, _, _ = select_validation_users(events, holdout, feedback_rules)
        user_counts.append(len(rows))
    return np.array(user_counts)


def _mark_targets(events: Block, feedback_rules: FeedbackRules) -> Array:
    return feedback_rules.get_behavior_indices(events) == feedback_rules.target_index


def _sample_target_timestamps(events: Block, feedback_rules: FeedbackRules, fraction: float, seed: int) -> Array:
    return events.timestamps[_mark_targets(events, feedback_rules) & mark_random_pairs(events, seed, 0, fraction)]


def _count_repeats(events: Block, feedback_rules: FeedbackRules) -> int:
    """Return the number of target events that are not the first of their pair."""
    targets = events.filter(_mark_targets(events, feedback_rules))
    return int((~targets.mark_pair_starts()).sum())


def _count_repeat_intervals(events: Block, feedback_rules: FeedbackRules) -> Array:
    """Return how many target events follow an earlier one of their pair within the session timeout, and after it."""
    targets = events.filter(_mark_targets(events, feedback_rules))
    is_pair_start = targets.mark_pair_starts()
    timestamps = targets.timestamps[np.lexsort((targets.timestamps, np.cumsum(is_pair_start)))]
    intervals = np.diff(timestamps, prepend=0)[~is_pair_start]
    return np.bincount(intervals[intervals > 0] > SESSION_TIMEOUT_SECONDS, minlength=2)
