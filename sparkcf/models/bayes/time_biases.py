"""Biases for time bins: a user's day, hour, ten minutes, minute and second, and an item's 120 days.

Ratings from one session are correlated. The bins of an axis nest, so each rating stores only the index of its finest
bin, and the executors return sums for those bins.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.models.bayes.relaxation import compute_overrelaxed_sample
from sparkcf.settings.base import SECONDS_PER_DAY

# The axis and the bin length in seconds of each level. Levels are added in this order while their bins fit the budget.
LEVELS = (
    (USERS, SECONDS_PER_DAY),
    (ITEMS, 120 * SECONDS_PER_DAY),
    (USERS, 3600),
    (USERS, 600),
    (USERS, 60),
    (USERS, 1),
)
# For each axis, the name of the entry array that holds the index of a rating's finest bin.
BIN_ARRAY_NAMES = {USERS: "user_bin", ITEMS: "item_bin"}

# A bin's key has the user's or the item's code in its high bits, and the bin's number plus an offset in its low bits.
BIN_NUMBER_BITS = 34
BIN_NUMBER_MASK = (1 << BIN_NUMBER_BITS) - 1
BIN_NUMBER_OFFSET = 1 << (BIN_NUMBER_BITS - 1)

INITIAL_PRIOR_PRECISION = 50.0
# The Gamma hyperprior of the precision of a level's biases.
PRECISION_PRIOR_SHAPE = 1
PRECISION_PRIOR_RATE = 0.02


class TimeBins(NamedTuple):
    """The bins of one level that contain a rating."""

    bin_seconds: int
    keys: Array
    """In ascending order."""


@stored("time_biases")
@dataclass(frozen=True, kw_only=True)
class TimeBiases:
    """The posterior of one level. `means` and `variances` have a last element for any bin that contains no rating."""

    axis: int = field(metadata={"stored_name": "side"})
    bin_seconds: int = field(metadata={"stored_name": "span"})
    keys: Array
    means: Array
    variances: Array

    def find_bins(self, codes: Array, timestamps: Array | None) -> Array:
        """Return the index into `means` and `variances` for each of `codes` at its time in `timestamps`, if any."""
        empty_bin_index = len(self.keys)
        if timestamps is None:
            return np.full(len(codes), empty_bin_index)
        query_keys = _encode_bin_keys(codes, timestamps, self.bin_seconds)
        indices = np.searchsorted(self.keys, query_keys)
        return np.where(self.keys.take(indices, mode="clip") == query_keys, indices, empty_bin_index)


class _LevelState:
    """The current sample of one level's biases, and the running posterior means."""

    def __init__(self, axis: int, bin_seconds: int, finest_bins: TimeBins) -> None:
        self.axis = axis
        self.bin_seconds = bin_seconds
        codes = finest_bins.keys >> BIN_NUMBER_BITS
        start_timestamps = ((finest_bins.keys & BIN_NUMBER_MASK) - BIN_NUMBER_OFFSET) * finest_bins.bin_seconds
        # `parent_indices` has, for each finest bin, the bin of this level that contains it.
        self.keys, self.parent_indices = np.unique(
            _encode_bin_keys(codes, start_timestamps, bin_seconds), return_inverse=True
        )
        self.biases: Array = np.zeros(len(self.keys))
        self.prior_precision = INITIAL_PRIOR_PRECISION
        self.posterior_precisions: Array = np.zeros(len(self.keys))
        self.mean_biases = np.zeros(len(self.keys))
        self.mean_prior_precision = 0.0

    def sample(self, weighted_residuals: Array, precisions: Array, rng: np.random.Generator) -> None:
        """Sample the biases and their prior precision from sums by finest bin that exclude this level's biases."""
        self.posterior_precisions = np.bincount(self.parent_indices, precisions) + self.prior_precision
        means = np.bincount(self.parent_indices, weighted_residuals) / self.posterior_precisions
        noise = rng.standard_normal(len(means), np.float32) / np.sqrt(self.posterior_precisions)
        self.biases = compute_overrelaxed_sample(means, self.biases, noise)
        shape = PRECISION_PRIOR_SHAPE + len(self.biases) / 2
        rate = PRECISION_PRIOR_RATE + float(self.biases @ self.biases) / 2
        self.prior_precision = rng.gamma(shape, 1 / rate)

    def build_posterior(self, rating_std: float) -> TimeBiases:
        """Return the accumulated means, and the variances, multiplied back to the scale `rating_std`."""
        precisions = np.append(self.posterior_precisions, np.float64(self.mean_prior_precision))
        return TimeBiases(
            axis=self.axis,
            bin_seconds=self.bin_seconds,
            keys=self.keys,
            means=np.append(rating_std * self.mean_biases, np.float32(0)).astype(np.float32),
            variances=(rating_std**2 / precisions).astype(np.float32),
        )


class TimeBiasSampler:
    """Samples the time biases of all levels.

    Args:
        ratings: The rating matrix.
        max_bin_count: The budget of bins over all levels. With 0 there are no levels, and no timestamps are read.

    Attributes:
        finest_bins: For each axis that has a level, the bins of its finest level.
        total_biases: For each such axis and each finest bin, the sum of the current biases of all levels.
    """

    def __init__(self, ratings: DistributedMatrix, max_bin_count: int) -> None:
        bin_lengths, self.finest_bins = _select_levels(ratings, max_bin_count)
        self._levels = [
            _LevelState(axis, bin_seconds, bins)
            for axis, bins in self.finest_bins.items()
            for bin_seconds in bin_lengths[axis]
        ]
        self.total_biases = {axis: np.zeros(len(bins.keys), np.float32) for axis, bins in self.finest_bins.items()}

    def sample(self, axis: int, weighted_residuals: Array, precisions: Array, rng: np.random.Generator) -> None:
        """Sample each level of an axis in turn, given the others.

        Args:
            axis: USERS or ITEMS.
            weighted_residuals: For each finest bin, the sum of precision × residual under the current biases.
            precisions: For each finest bin, the sum of its ratings' noise precisions.
            rng: The chain's generator.
        """
        total_biases: Array = self.total_biases[axis].astype(np.float64)
        residuals_without_biases = weighted_residuals + precisions * total_biases
        for level in self._levels:
            if level.axis == axis:
                total_biases -= level.biases[level.parent_indices]
                level.sample(residuals_without_biases - precisions * total_biases, precisions, rng)
                total_biases += level.biases[level.parent_indices]
        self.total_biases[axis] = total_biases.astype(np.float32)

    def accumulate(self, weight: float) -> None:
        """Add `weight` times the current sample to the posterior means."""
        for level in self._levels:
            level.mean_biases += weight * level.biases
            level.mean_prior_precision += weight * level.prior_precision

    def build_posterior(self, rating_std: float) -> tuple[TimeBiases, ...]:
        """Return the posterior of each level, multiplied back to the ratings' scale `rating_std`."""
        return tuple(level.build_posterior(rating_std) for level in self._levels)


def assign_bins(ratings: Block, finest_bins: Mapping[int, TimeBins]) -> dict[str, Array]:
    """Return, as named entry arrays, the index of each of `ratings` among the `finest_bins` of each axis."""
    arrays = {}
    for axis, bins in finest_bins.items():
        keys = _compute_rating_keys(ratings, axis, bins.bin_seconds)
        arrays[BIN_ARRAY_NAMES[axis]] = np.searchsorted(bins.keys, keys).astype(np.int32)
    return arrays


def _select_levels(ratings: DistributedMatrix, max_bin_count: int) -> tuple[dict[int, list[int]], dict[int, TimeBins]]:
    """Return, by axis, the bin lengths of the levels that fit in `max_bin_count`, and the bins of the finest one."""
    bin_lengths: dict[int, list[int]] = {}
    finest_bins: dict[int, TimeBins] = {}
    if not max_bin_count:
        return bin_lengths, finest_bins
    remaining_count = max_bin_count
    # Counting first avoids collecting the keys of a user level that cannot fit.
    user_bin_counts = ratings.by_user.sum(_count_user_bins)
    for (axis, bin_seconds), user_bin_count in zip(LEVELS, user_bin_counts, strict=True):
        if user_bin_count > remaining_count:
            continue
        keys = np.unique(ratings.by_user.stack(_find_distinct_keys, axis, bin_seconds))
        if len(keys) <= remaining_count:
            remaining_count -= len(keys)
            bin_lengths.setdefault(axis, []).append(bin_seconds)
            finest_bins[axis] = TimeBins(bin_seconds, keys)
    return bin_lengths, finest_bins


def _encode_bin_keys(codes: Array, timestamps: Array, bin_seconds: int) -> Array:
    bin_numbers = np.clip(np.floor(timestamps / bin_seconds) + BIN_NUMBER_OFFSET, 0, BIN_NUMBER_MASK).astype(np.int64)
    return (codes.astype(np.int64) << BIN_NUMBER_BITS) | bin_numbers


def _compute_rating_keys(ratings: Block, axis: int, bin_seconds: int) -> Array:
    codes = ratings.row_codes if axis == USERS else ratings.columns
    return _encode_bin_keys(codes, ratings.timestamps, bin_seconds)


def _find_distinct_keys(ratings: Block, axis: int, bin_seconds: int) -> Array:
    keys = np.sort(_compute_rating_keys(ratings, axis, bin_seconds))
    return keys[np.diff(keys, prepend=-1) != 0]


def _count_user_bins(ratings: Block) -> Array:
    """Return a block's bin count for each of `LEVELS`. Item bins, which are few and span blocks, count as 0."""
    return np.array(
        [len(_find_distinct_keys(ratings, axis, bin_seconds)) if axis == USERS else 0 for axis, bin_seconds in LEVELS]
    )
