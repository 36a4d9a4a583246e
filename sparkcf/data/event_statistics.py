"""Counts and ranges of a dataset's events, computed in one pass over its blocks."""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.data.histogram import Histogram
from sparkcf.engine.base import Shards
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block


@dataclass(frozen=True, kw_only=True)
class EventStatistics:
    """Counts and ranges of a set of events.

    Attributes:
        degrees: The number of events of each user and of each item, indexed by USERS and ITEMS.
        block_bounds: Shape (blocks + 1,): the first user code of each block, and then the user count.
        behavior_counts: The number of events of each behavior.
        rating_histogram: The distribution of the ratings that are not NaN.
        first_time: The earliest timestamp, or infinity if there is none.
        last_time: The latest timestamp, or minus infinity if there is none.
        item_counts: The number of distinct items of each user.
    """

    degrees: tuple[Array, Array]
    block_bounds: Array
    behavior_counts: Array
    rating_histogram: Histogram
    first_time: float
    last_time: float
    item_counts: Array

    @property
    def rating_count(self) -> int:
        """The number of events that have a rating."""
        return self.rating_histogram.row_count

    @property
    def event_count(self) -> int:
        """The total number of events."""
        return int(self.behavior_counts.sum())


def compute_event_statistics(events: Shards[Block], item_count: int, behavior_count: int) -> EventStatistics:
    """Aggregate the statistics of all blocks on the driver.

    Args:
        events: Blocks of consecutive users.
        item_count: The number of item codes.
        behavior_count: The number of behavior indices.
    """
    user_degrees = []
    item_counts = []
    item_degrees = np.zeros(item_count, int)
    behavior_counts = np.zeros(1, int)
    rating_histogram = Histogram()
    first_time = np.inf
    last_time = -np.inf
    for block_statistics in events.stream(_compute_block_statistics, behavior_count):
        user_degrees.append(block_statistics.degrees[USERS])
        item_counts.append(block_statistics.item_counts)
        item_degrees += block_statistics.degrees[ITEMS]
        behavior_counts = behavior_counts + block_statistics.behavior_counts
        rating_histogram += block_statistics.rating_histogram
        first_time = min(first_time, block_statistics.first_time)
        last_time = max(last_time, block_statistics.last_time)
    return EventStatistics(
        degrees=(np.concatenate(user_degrees), item_degrees),
        block_bounds=np.cumsum([0, *map(len, user_degrees)]),
        behavior_counts=behavior_counts,
        rating_histogram=rating_histogram,
        first_time=first_time,
        last_time=last_time,
        item_counts=np.concatenate(item_counts),
    )


def _compute_block_statistics(events: Block, behavior_count: int) -> EventStatistics:
    if events.has_behaviors:
        behavior_counts = np.bincount(events.behaviors, minlength=behavior_count)
    else:
        behavior_counts = np.array([len(events.columns)])
    ratings = events.ratings if events.has_ratings else np.zeros(0)
    timestamps = events.timestamps if events.has_timestamps else np.zeros(0)
    pair_starts = np.flatnonzero(events.mark_pair_starts())
    return EventStatistics(
        degrees=(events.row_degrees, events.sum_columns()),
        block_bounds=np.array([events.row_slice.start, events.row_slice.stop]),
        behavior_counts=behavior_counts,
        rating_histogram=Histogram.from_ratings(ratings),
        first_time=float(timestamps.min(initial=np.inf)),
        last_time=float(timestamps.max(initial=-np.inf)),
        item_counts=np.diff(np.searchsorted(pair_starts, events.indptr)).astype(np.int32),
    )
