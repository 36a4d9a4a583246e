"""Small, mergeable summaries of large sets of uint64 hashes."""

from dataclasses import dataclass

import numpy as np

from sparkcf.kernels.arrays import Array

SKETCH_SIZE = 512
# HyperLogLog's standard error is 1.04 / √REGISTER_COUNT, or 6.5%.
REGISTER_BITS = 8
REGISTER_COUNT = 1 << REGISTER_BITS
HYPERLOGLOG_BIAS = 0.7213 / (1 + 1.079 / REGISTER_COUNT)
# Below this estimate, linear counting is more accurate.
MAX_LINEAR_COUNT = 2.5 * REGISTER_COUNT


@dataclass(frozen=True)
class BottomKSketch:
    """The `SKETCH_SIZE` smallest distinct hashes of a set of rows: a uniform sample that similar sets share.

    Attributes:
        hashes: In ascending order.
        last_times: The latest time of each hash's rows.
        row_counts: The number of each hash's rows.
    """

    hashes: list[int]
    last_times: list[float]
    row_counts: list[int]

    @staticmethod
    def from_rows(hashes: Array, times: Array | None = None, row_counts: Array | None = None) -> BottomKSketch:
        """Sample rows that have these `hashes`, `times` (0 by default) and multiplicities `row_counts` (1)."""
        smallest = np.unique(hashes)[:SKETCH_SIZE]
        rows = np.flatnonzero(hashes <= smallest.max(initial=0))
        indices = np.searchsorted(smallest, hashes[rows])
        last_times = np.full(len(smallest), -np.inf)
        np.maximum.at(last_times, indices, 0.0 if times is None else times[rows])
        totals = np.bincount(indices, None if row_counts is None else row_counts[rows], len(smallest))
        return BottomKSketch(smallest.tolist(), last_times.tolist(), totals.astype(int).tolist())

    def __add__(self, other: BottomKSketch) -> BottomKSketch:
        """Return the sketch of the rows of both."""
        return BottomKSketch.from_rows(
            np.array(self.hashes + other.hashes, np.uint64),
            np.array(self.last_times + other.last_times),
            np.array(self.row_counts + other.row_counts),
        )

    def mark_retained(self, later: BottomKSketch, start_time: float = -np.inf) -> Array:
        """Return, for each sampled hash with a row from `start_time` on, whether the set behind `later` has it too."""
        hashes = np.array(self.hashes, np.uint64)
        is_comparable = np.array(self.last_times) >= start_time
        if len(later.hashes) == SKETCH_SIZE:  # It does not show which larger hashes its set has.
            is_comparable &= hashes <= np.uint64(later.hashes[-1])
        return np.isin(hashes[is_comparable], np.array(later.hashes, np.uint64))


def build_hyperloglogs(hashes: Array, groups: Array, group_count: int) -> Array:
    """Return (group_count, REGISTER_COUNT) HyperLogLog registers of `hashes` by `groups`. `np.maximum` merges them."""
    register_indices = (hashes % np.uint64(REGISTER_COUNT)).astype(np.intp)
    _, bit_lengths = np.frexp((hashes >> np.uint64(REGISTER_BITS)).astype(float))
    leading_zero_counts = 64 - REGISTER_BITS - bit_lengths
    registers = np.zeros(group_count * REGISTER_COUNT, np.int8)
    np.maximum.at(registers, groups * REGISTER_COUNT + register_indices, (leading_zero_counts + 1).astype(np.int8))
    return registers.reshape(group_count, REGISTER_COUNT)


def estimate_distinct_counts(registers: Array) -> Array:
    """Return the estimated number of distinct hashes for each row of `registers`, from `build_hyperloglogs`."""
    estimates = HYPERLOGLOG_BIAS * REGISTER_COUNT**2 / np.exp2(-registers.astype(float)).sum(axis=1)
    empty_counts = (registers == 0).sum(axis=1)
    linear_counts = REGISTER_COUNT * np.log(REGISTER_COUNT / np.maximum(empty_counts, 1))
    is_small = (estimates <= MAX_LINEAR_COUNT) & (empty_counts > 0)
    return np.rint(np.where(is_small, linear_counts, estimates)).astype(int)
