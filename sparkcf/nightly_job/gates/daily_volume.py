"""Checks of the daily counts: of past days against their earlier counts, and of new days against the usual volume."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparkcf.kernels.arrays import Array
from sparkcf.nightly_job.gates.profile import ACTIVE_USERS, DailyCounts, Profile, describe_series, format_day
from sparkcf.settings.nightly import GateSettings

DAYS_PER_WEEK = 7
USUAL_VOLUME_DAYS = 4 * DAYS_PER_WEEK
# Late events may still add to this many of a run's last days.
UNSETTLED_DAYS = 2
# An export may purge this fraction of its oldest days at once, besides one for each day that has passed.
MAX_PURGED_FRACTION = 0.1
# Smaller changes in a count are noise.
MIN_LOST_COUNT = 15
MIN_CHANGED_COUNT = 100
# A new day may deviate by this many of the series' standard deviations, on a log scale, beyond the set ratio.
NOISE_TOLERANCE = 3
MAX_NOISE_FACTOR = 4
POISSON_TOLERANCE = 2
MAD_TO_STD = 1.4826


class _UsualVolume(NamedTuple):
    """The lower and the higher estimate of a series' count on each of some days."""

    low: Array
    high: Array


def check_past_days(profile: Profile, accepted: Profile, settings: GateSettings) -> Iterator[str]:
    """Yield a reason for each series of `profile` whose counts differ from those of `accepted` on the same days."""
    current = profile.daily_counts
    previous = accepted.daily_counts
    shared_days = np.arange(max(current.first_day, previous.first_day), min(current.end_day, previous.end_day))
    elapsed_days = current.end_day - previous.end_day
    for name in previous.series:
        # An export may keep each behavior for a period of its own, and purge its oldest days every night.
        days = shared_days[shared_days > _find_first_complete_day(previous, name, settings) + elapsed_days]
        counts = current.get_counts(name, days)
        previous_counts = previous.get_counts(name, days)
        is_lost = counts < settings.least_share * previous_counts
        # Erasing one large customer can halve one day, but does not empty it.
        is_systematic = is_lost.sum() > 1 or not counts[is_lost].any()
        if is_systematic and (previous_counts - counts)[is_lost].sum() >= MIN_LOST_COUNT:
            lost_days = days[is_lost]
            yield (
                f"{len(lost_days)} day(s) from {format_day(lost_days[0])} to {format_day(lost_days[-1])} have "
                f"{counts[is_lost].sum():,} {describe_series(name)}, against {previous_counts[is_lost].sum():,} in "
                f"{accepted.run_id} (gates.least_share={settings.least_share:g})"
            )
            continue
        # A day that was incomplete may have been repaired.
        was_complete = previous_counts >= settings.least_share * _compute_nonzero_median(previous_counts)
        is_settled = was_complete & (days < previous.end_day - UNSETTLED_DAYS)
        total = counts[is_settled].sum()
        previous_total = previous_counts[is_settled].sum()
        # The counts in a run.json exclude merged and filtered rows, so they are only a lower bound.
        change = abs(total - previous_total) if accepted.is_complete else previous_total - total
        if change > max(settings.max_change * previous_total, MIN_CHANGED_COUNT):
            yield (
                f"past days have {total:,} {describe_series(name)}, against {previous_total:,} on the same days in "
                f"{accepted.run_id} (gates.max_change={settings.max_change:g})"
            )


def check_first_day(profile: Profile, accepted: Profile, window_start_day: int) -> Iterator[str]:
    """Yield a reason if the input has lost its oldest days, other than by the window or by a rolling export."""
    current = profile.daily_counts
    previous = accepted.daily_counts
    if profile.first_time is None or not len(previous.list_days()):
        return
    lost_day_count = min(current.first_day, previous.end_day) - max(previous.first_day, window_start_day)
    elapsed_days = current.end_day - previous.end_day
    if lost_day_count > elapsed_days + 1 + MAX_PURGED_FRACTION * len(previous.list_days()):
        lost_days = np.arange(lost_day_count) + max(previous.first_day, window_start_day)
        if _count_events(previous, lost_days).sum() >= MIN_CHANGED_COUNT:
            yield (
                f"the input starts on {format_day(current.first_day)}, and started on "
                f"{format_day(previous.first_day)} in {accepted.run_id}"
            )


def check_new_days(profile: Profile, accepted: Profile | None, settings: GateSettings) -> Iterator[str]:
    """Yield a reason for each series whose last open day is far below its usual count, or any new day far above it.

    Args:
        profile: The new run.
        accepted: The run whose counts define the usual volume. If None, the new run's own earlier days do.
        settings: The thresholds.
    """
    current = profile.recent_counts
    days = current.list_days()
    if not len(days):
        return
    history = current
    if accepted and len(accepted.recent_counts.list_days()):
        history = accepted.recent_counts
    history_days = history.list_days(USUAL_VOLUME_DAYS)
    history_days = history_days[history_days < days[-1]]
    if not len(history_days):
        return
    is_new = days > history_days[-1]
    level_change_day = accepted.level_change_day if accepted else None
    for name in history.series:
        history_counts = history.get_counts(name, history_days)
        counts = current.get_counts(name, days)
        usual = _estimate_usual_volume(history_days, history_counts, days, level_change_day)
        noise_factor = _estimate_noise_factor(history_counts)
        index = _find_decrease(counts, usual.low, settings.least_share / noise_factor)
        expected_counts = usual.low
        if index is None and history_counts.any():
            max_counts = np.maximum(usual.high * noise_factor / settings.least_share**2, MIN_CHANGED_COUNT)
            index = min(np.flatnonzero(is_new & (counts > max_counts)).tolist(), default=None)
            expected_counts = usual.high
        if index is not None:
            day_text = "the last day" if index == len(days) - 1 else format_day(days[index])
            yield (
                f"{day_text} has {counts[index]:,} {describe_series(name)}, against {expected_counts[index]:,.0f} "
                f"expected (gates.least_share={settings.least_share:g})"
            )


def count_closed_days(counts: DailyCounts, days: Array) -> int:
    """Return how many of `days` are on a weekday that usually has no events, in the weeks of `counts` before them."""
    history_days = counts.list_days()
    history_days = history_days[history_days < days.min(initial=counts.end_day)][-USUAL_VOLUME_DAYS:]
    event_counts = _count_events(counts, history_days)
    if not np.median(event_counts if len(event_counts) else 0):
        return 0
    return int((_estimate_usual_volume(history_days, event_counts, days, level_change_day=None).low == 0).sum())


def _find_first_complete_day(counts: DailyCounts, name: str, settings: GateSettings) -> int:
    """Return the first day on which the series `name` has at least `least_share` of its median count."""
    series = np.array(counts.series[name])
    complete_indices = np.flatnonzero(series >= settings.least_share * _compute_nonzero_median(series))
    return counts.first_day + int(complete_indices.min(initial=len(series)))


def _find_decrease(counts: Array, usual_counts: Array, min_ratio: float) -> int | None:
    """Return the index of the last day with a usual count above 0, if its count is under `min_ratio` of that."""
    open_indices = np.flatnonzero(usual_counts > 0)
    if not len(open_indices):
        return None
    index = int(open_indices[-1])
    if counts[index:].any():
        min_count = min_ratio * usual_counts[index]
        is_low = counts[index:].max() < min_count - POISSON_TOLERANCE * min_count**0.5
    else:
        # A rare behavior is absent on some days by chance, so the whole run of zeros is judged.
        last_active_index = np.flatnonzero(counts).max(initial=-1)
        is_low = usual_counts[last_active_index + 1 :].sum() >= MIN_LOST_COUNT
    return index if is_low else None


def _estimate_usual_volume(
    history_days: Array, history_counts: Array, days: Array, level_change_day: int | None
) -> _UsualVolume:
    """Estimate a series on `days` by its medians: of active days, of the weekday, and since a promoted change."""
    overall_median = _compute_nonzero_median(history_counts)
    weekday_medians = np.full(DAYS_PER_WEEK, overall_median)
    for weekday in np.unique(history_days % DAYS_PER_WEEK):
        weekday_medians[weekday] = np.median(history_counts[history_days % DAYS_PER_WEEK == weekday])
    estimates = [weekday_medians[days % DAYS_PER_WEEK], np.full(len(days), overall_median)]
    if level_change_day is not None and history_days[0] < level_change_day <= history_days[-1]:
        changed_counts = history_counts[history_days >= level_change_day]
        # The second is the new level even if most days since the change were closed.
        for level in (np.median(changed_counts), _compute_nonzero_median(changed_counts)):
            estimates.append(np.full(len(days), level))
    return _UsualVolume(np.min(estimates, axis=0), np.max(estimates, axis=0))


def _estimate_noise_factor(counts: Array) -> float:
    """Return the factor, at least 1, by which a day of this series may deviate from its usual count by chance."""
    log_counts = np.log(counts[counts > 0])
    if len(log_counts) < DAYS_PER_WEEK:
        return 1.0
    robust_std = MAD_TO_STD * np.median(np.abs(log_counts - np.median(log_counts)))
    return min(float(np.exp(NOISE_TOLERANCE * robust_std)), MAX_NOISE_FACTOR)


def _compute_nonzero_median(counts: Array) -> float:
    return float(np.median(counts[counts > 0])) if counts.any() else 0.0


def _count_events(counts: DailyCounts, days: Array) -> Array:
    """Return the number of events of all behaviors on each of `days`."""
    behavior_counts = (counts.get_counts(name, days) for name in counts.series if name != ACTIVE_USERS)
    return sum(behavior_counts, np.zeros(len(days), int))
