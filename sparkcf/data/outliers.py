"""Detect outlier timestamps and outlier users, which would distort a model of the other events."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.histogram import Histogram
from sparkcf.io.arrow_types import to_id_text
from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY

# An isolated event is an outlier beyond these gaps, in days. A late one shifts the latest time, so its limit is lower.
MIN_GAP_DAYS_BEFORE = 5 * 365
MIN_GAP_DAYS_AFTER = 30
MIN_GAP_DAYS_IN_FUTURE = 2
MIN_GAP_FRACTION_AFTER = 0.25
# Exports write an unknown time as 0, -1 or year 1. Those are placeholders if the other events are after 1980.
LAST_PLACEHOLDER_DAY = 0
FIRST_PLAUSIBLE_DAY = 3652

# In lower case. The one with a backslash is the NULL of MySQL and Hive exports.
GUEST_IDS = ("0", "-1", "na", "n/a", "nan", "null", "none", "nil", "\\n", "guest", "anonymous", "unknown", "undefined")
# An outlier user has at least this many events, and this many times the median.
MIN_OUTLIER_EVENTS = 100
MIN_RATIO_TO_MEDIAN = 20
# It also has this many times the events or items of the next user, or this fraction of all events.
MIN_RATIO_TO_NEXT = 5
MIN_EVENT_FRACTION = 0.2
# A guest id needs only this many times this quantile of the users' event counts.
MIN_GUEST_RATIO_TO_QUANTILE = 2
GUEST_REFERENCE_QUANTILE = 0.99
# Only this fraction of the users, the most active, is searched for a gap.
MAX_OUTLIER_USER_FRACTION = 0.05


def count_placeholder_times(days: Histogram) -> int:
    """Return the number of events in the histogram `days` whose timestamp is a placeholder for "unknown"."""
    valid_days = days.select(days.values > LAST_PLACEHOLDER_DAY)
    if not valid_days.row_count or valid_days.get_trimmed_range()[0] < FIRST_PLAUSIBLE_DAY:
        return 0
    return days.row_count - valid_days.row_count


def find_day_range(days: Histogram) -> tuple[float, float]:
    """Return the first and the last day in the histogram `days` that is neither an outlier nor a placeholder.

    The range starts as that of all but the extreme rows, and is extended in each direction up to the first large gap.
    A gap into the future counts as large much sooner.
    """
    if count_placeholder_times(days):
        days = days.select(days.values > LAST_PLACEHOLDER_DAY)
    trimmed_first, trimmed_last = days.get_trimmed_range()
    span = trimmed_last - trimmed_first
    max_gap_before = max(MIN_GAP_DAYS_BEFORE, span)
    max_gap_after = max(MIN_GAP_DAYS_AFTER, MIN_GAP_FRACTION_AFTER * span)
    first_day, last_day = days.extend_range(trimmed_first, trimmed_last, max_gap_before, max_gap_after)
    tomorrow = get_max_event_day()
    if trimmed_last <= tomorrow:
        _, last_day_by_clock = days.extend_range(
            first_day, tomorrow, max_gap_below=0, max_gap_above=MIN_GAP_DAYS_IN_FUTURE
        )
        last_day = min(last_day, last_day_by_clock)
    return first_day, last_day


def get_max_event_day() -> float:
    """Return the last day since 1970 on which an event can have happened, in any time zone."""
    return time.time() // SECONDS_PER_DAY + 1


def is_guest_id(user_ids: pa.Array) -> Array:
    """Mark the `user_ids` that are conventional placeholders for a visitor who is not logged in."""
    return pc.is_in(pc.utf8_lower(to_id_text(user_ids)), pa.array(GUEST_IDS)).to_numpy(zero_copy_only=False)


def find_outlier_users(user_ids: pa.Array, event_counts: Array, item_counts: Array) -> Array:
    """Return the codes of the users, such as crawlers and shared guest ids, who are far more active than all others.

    Args:
        user_ids: The id of each user code.
        event_counts: The number of events of each user.
        item_counts: The number of distinct items of each user.
    """
    min_event_count = max(MIN_OUTLIER_EVENTS, MIN_RATIO_TO_MEDIAN * float(np.median(event_counts)))
    candidates = np.flatnonzero(event_counts >= min_event_count)
    if not len(candidates):
        return candidates
    candidate_counts = event_counts[candidates]
    is_outlier = candidate_counts >= MIN_EVENT_FRACTION * event_counts.sum()
    # 0 is also an ordinary id, so a guest id must be among the most active.
    min_guest_count = MIN_GUEST_RATIO_TO_QUANTILE * np.quantile(event_counts, GUEST_REFERENCE_QUANTILE)
    is_outlier |= is_guest_id(user_ids.take(candidates)) & (candidate_counts >= min_guest_count)
    for counts in (event_counts, item_counts):
        is_outlier |= counts[candidates] > _find_outlier_threshold(counts)
    return candidates[is_outlier]


def _find_outlier_threshold(counts: Array) -> float:
    """Return the count above which a user is an outlier, or infinity if there is none.

    Among the largest `counts`, that is the smallest one whose successor is at least `MIN_RATIO_TO_NEXT` times larger.
    """
    max_outlier_count = 1 + int(MAX_OUTLIER_USER_FRACTION * len(counts))
    largest = np.sort(counts)[-(max_outlier_count + 1) :]
    below_gap = largest[:-1][largest[1:] >= MIN_RATIO_TO_NEXT * largest[:-1]]
    return float(below_gap[0]) if len(below_gap) else np.inf
