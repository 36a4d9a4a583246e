"""A histogram that partitions can add up exactly, so that quantiles do not depend on the partitioning."""

from dataclasses import dataclass, field

import numpy as np

from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY

# Keeps 11 significant bits of a float32: integers up to 2,048 stay exact, and the number of bins is bounded.
_SIGNIFICANT_BITS_MASK = np.uint32(0xFFFFE000)
# Up to this fraction of the rows at each end of a distribution can be outliers.
TAIL_FRACTION = 0.005
# A smaller sample has no tail.
MIN_ROWS_FOR_TAIL = 50


@dataclass(frozen=True)
class Histogram:
    """The number of rows for each distinct value.

    Attributes:
        values: The distinct values, in ascending order.
        counts: The number of rows with each of `values`.
    """

    values: Array = field(default_factory=lambda: np.zeros(0))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @staticmethod
    def from_ratings(ratings: Array) -> Histogram:
        """Count the `ratings` that are not NaN, after `quantize_ratings`."""
        values, counts = np.unique(quantize_ratings(ratings[~np.isnan(ratings)]), return_counts=True)
        return Histogram(values.astype(float), counts)

    @staticmethod
    def from_timestamps(timestamps: Array) -> Histogram:
        """Count `timestamps`, in seconds since 1970, by day since 1970."""
        return Histogram(*np.unique(np.floor(timestamps / SECONDS_PER_DAY), return_counts=True))

    def __add__(self, other: Histogram) -> Histogram:
        values, bins = np.unique(np.r_[self.values, other.values], return_inverse=True)
        return Histogram(values, np.bincount(bins, np.r_[self.counts, other.counts]).astype(np.int64))

    @property
    def row_count(self) -> int:
        """The total number of rows."""
        return int(self.counts.sum())

    @property
    def tail_row_count(self) -> int:
        """The number of rows at each end that can be outliers."""
        return max(int(self.row_count * TAIL_FRACTION), 1) if self.row_count >= MIN_ROWS_FOR_TAIL else 0

    def select(self, mask: Array) -> Histogram:
        """Return the bins where `mask` is true."""
        return Histogram(self.values[mask], self.counts[mask])

    def count_between(self, low: float, high: float) -> int:
        """Return the number of rows with `low` <= value <= `high`."""
        return self.select((self.values >= low) & (self.values <= high)).row_count

    def get_quantile(self, fraction: float) -> float:
        """Return the value that `fraction` of the rows precede."""
        return self._get_value_at(int(fraction * (self.row_count - 1)))

    def get_trimmed_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum, ignoring `tail_row_count` rows at each end."""
        return self._get_value_at(self.tail_row_count), self._get_value_at(self.row_count - 1 - self.tail_row_count)

    def extend_range(self, low: float, high: float, max_gap_below: float, max_gap_above: float) -> tuple[float, float]:
        """Widen a range over adjacent values, stopping at the first large gap in each direction.

        Args:
            low: The initial lower bound.
            high: The initial upper bound.
            max_gap_below: The largest gap between consecutive values that the lower bound crosses.
            max_gap_above: The same for the upper bound.

        Returns:
            The new lower and upper bounds.
        """
        below = np.r_[low, self.values[self.values < low][::-1]]
        above = np.r_[high, self.values[self.values > high]]
        last_below = np.argmax(np.r_[-np.diff(below) > max_gap_below, True])
        last_above = np.argmax(np.r_[np.diff(above) > max_gap_above, True])
        return float(below[last_below]), float(above[last_above])

    def _get_value_at(self, row_index: int) -> float:
        return float(self.values[np.searchsorted(np.cumsum(self.counts), row_index, "right")])


def quantize_ratings(ratings: Array) -> Array:
    """Round each of `ratings` toward zero to about three significant digits."""
    return (np.ascontiguousarray(ratings, np.float32).view(np.uint32) & _SIGNIFICANT_BITS_MASK).view(np.float32)
