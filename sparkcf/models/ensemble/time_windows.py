"""Means over the ratings that a user gave near a point in time."""

from typing import NamedTuple

import numpy as np

from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.settings.base import SECONDS_PER_DAY

# A time window reaches this many seconds before and after the query.
WINDOW_RADII_SECONDS = (0, 60, 600, 7200, SECONDS_PER_DAY, 30 * SECONDS_PER_DAY)
# A count window holds up to this many ratings, either before the query or from the query on.
WINDOW_RATING_COUNTS = (1, 4)


class WindowStatistics(NamedTuple):
    """One window's statistics for each query."""

    sizes: Array
    """For a time window, the number of ratings. For a count window, the seconds to its furthest rating, or NaN."""
    means: Array
    """Queries × values. An empty window has NaN."""


def compute_window_statistics(ratings: Block, values: Array, rows: Array, timestamps: Array) -> list[WindowStatistics]:
    """Average per-rating values over windows of a user's ratings around each query.

    Args:
        ratings: The users' ratings, with timestamps.
        values: Entries of `ratings` × the values to average.
        rows: Each query's row of `ratings`.
        timestamps: Each query's time. Infinity is later than every rating.

    Returns:
        The statistics for each of `WINDOW_RADII_SECONDS`. Then, for each of `WINDOW_RATING_COUNTS`, those of the
        preceding ratings and those of the following ratings.
    """
    # All users lie on one time axis, far enough apart that no window reaches another user.
    origin = ratings.timestamps.min(initial=0.0)
    margin = max(WINDOW_RADII_SECONDS) + 1
    user_stride = ratings.timestamps.max(initial=0.0) - origin + 4 * margin
    rating_times = ratings.rows * user_stride + (ratings.timestamps - origin)
    query_times = rows * user_stride + (timestamps - origin).clip(-margin, user_stride - 3 * margin)
    order = np.argsort(rating_times, kind="stable")
    rating_times = rating_times[order]
    prefix_sums = np.vstack([np.zeros(values.shape[1]), values[order].cumsum(axis=0, dtype=float)])

    def compute_means(starts: Array, stops: Array) -> Array:
        counts = np.where(stops > starts, stops - starts, np.nan)
        return (prefix_sums[stops] - prefix_sums[starts]) / counts[:, None]

    windows = []
    for radius in WINDOW_RADII_SECONDS:
        starts = np.searchsorted(rating_times, query_times - radius)
        stops = np.searchsorted(rating_times, query_times + radius, side="right")
        windows.append(WindowStatistics(stops - starts, compute_means(starts, stops)))

    query_indices = np.searchsorted(rating_times, query_times)
    # The padding keeps the bounds of an empty window in range.
    padded_times = np.append(rating_times, np.float64(0))
    for count in WINDOW_RATING_COUNTS:
        starts = np.maximum(query_indices - count, ratings.indptr[rows])
        seconds_before = np.where(starts < query_indices, query_times - padded_times[starts], np.nan)
        windows.append(WindowStatistics(seconds_before, compute_means(starts, query_indices)))
        stops = np.minimum(query_indices + count, ratings.indptr[rows + 1])
        seconds_after = np.where(stops > query_indices, padded_times[stops - 1] - query_times, np.nan)
        windows.append(WindowStatistics(seconds_after, compute_means(query_indices, stops)))
    return windows
