"""What the gates know about one run. It is stored as the run's profile.json."""

from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from sparkcf.kernels.arrays import Array
from sparkcf.kernels.sketches import BottomKSketch
from sparkcf.settings.base import SECONDS_PER_DAY

# The name of the daily series of distinct users. Behavior names are lower-case, so none equals it.
ACTIVE_USERS = "Active users"

# Numbers by name, such as `events` or `ndcg`. docs/nightly.md lists them.
type Measures = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class DailyCounts:
    """Counts for consecutive whole UTC days, which are numbered from 1970-01-01.

    Attributes:
        first_day: The day of each series' first count.
        end_day: The day after the last count.
        series: The event counts of each behavior, and the series `ACTIVE_USERS`.
    """

    first_day: int = 0
    end_day: int = 0
    series: dict[str, list[int]] = field(default_factory=dict)

    def get_counts(self, name: str, days: Array) -> Array:
        """Return the counts of the series `name` on `days`, which must be in range. An absent series is all zeros."""
        if name not in self.series:
            return np.zeros(len(days), int)
        return np.array(self.series[name], int)[days - self.first_day]

    def list_days(self, max_count: int | None = None) -> Array:
        """Return the days in range, or only the last `max_count`."""
        days = np.arange(self.first_day, self.end_day)
        return days if max_count is None else days[-max_count:]

    def extend_backward(self, earlier: DailyCounts, max_day_count: int) -> DailyCounts:
        """Return the last `max_day_count` days of these counts, preceded by those of `earlier` if they adjoin."""
        days = self.list_days(max_day_count)
        earlier_days = np.arange(max(earlier.first_day, self.end_day - max_day_count), self.first_day)
        if earlier.end_day < self.first_day:
            earlier_days = earlier_days[:0]
        series = {
            name: [*earlier.get_counts(name, earlier_days).tolist(), *self.get_counts(name, days).tolist()]
            for name in self.series
        }
        return DailyCounts(first_day=self.end_day - len(days) - len(earlier_days), end_day=self.end_day, series=series)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A run's input and, once it has them, its lists and metric.

    Attributes:
        run_id: The run's id.
        as_of: The end of the window.
        model_key: Equal for runs with the same algorithm, list length and training settings.
        measures: The run's scalar statistics.
        daily_counts: The window's counts, from its first event. Empty without timestamps.
        recent_counts: The last weeks' counts, which earlier runs supply for the days before the window.
        sketches: Samples of the `users`, `items`, user-item `pairs` and `lists`.
        first_time: The time of the first event in seconds since 1970, or None without timestamps.
        fingerprint: A hash of the events that does not depend on their order.
        unchanged_since: The as-of time of the first accepted run with this fingerprint.
        level_change_day: The day of the last change in daily volume that was promoted.
    """

    run_id: str
    as_of: datetime
    model_key: str
    measures: Measures
    daily_counts: DailyCounts = field(default_factory=DailyCounts)
    recent_counts: DailyCounts = field(default_factory=DailyCounts)
    sketches: dict[str, BottomKSketch] = field(default_factory=dict)
    first_time: float | None = None
    fingerprint: int | None = None
    unchanged_since: datetime | None = None
    level_change_day: int | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the profile was computed from the input, as opposed to recovered from a run.json."""
        return self.fingerprint is not None


def to_day(time: datetime) -> int:
    """Return the UTC day of `time`, counted from 1970-01-01."""
    return int(time.timestamp() // SECONDS_PER_DAY)


def format_day(day: int) -> str:
    """Return the ISO date of `day`, which is counted from 1970-01-01."""
    return str(np.datetime64(int(day), "D"))


def describe_series(name: str) -> str:
    """Return what the daily series `name` counts, such as "buy events"."""
    return "active users" if name == ACTIVE_USERS else f"{name or 'logged'} events"
