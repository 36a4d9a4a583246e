"""The executors' part of a Gibbs step: sample the rows of one axis, with the rows of the other axis fixed.

A sample from a row's conditional Gaussian is the solution of its ridge regression with perturbed targets and a
perturbed prior center.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparkcf.kernels.arrays import Array
from sparkcf.kernels.hashing import hash_keys
from sparkcf.kernels.ridge import DesignMatrix
from sparkcf.kernels.tiles import Tile, Tiles
from sparkcf.models.bayes.relaxation import compute_overrelaxed_sample
from sparkcf.models.bayes.time_biases import BIN_ARRAY_NAMES

NOISE_TABLE_SIZE = 1 << 15


@dataclass(frozen=True, kw_only=True)
class RowConditional:
    """The conditional distribution of the rows of `axis`. The fixed rows are the columns of the rating blocks."""

    axis: int
    design: DesignMatrix
    """The fixed rows, each multiplied by its element of `column_scales`."""
    column_biases: Array
    """The bias of each fixed row, and a last 0 for padding."""
    column_scales: Array
    """√w of each fixed row, and a last 0 for padding."""
    row_precisions: Array
    """τ w of each sampled row: its factor in the noise precision of its ratings."""
    prior_centers: Array
    """An over-relaxed draw from the prior of each sampled row."""
    time_biases: Mapping[int, Array]
    """For each axis that has time biases, their sum in each finest bin."""
    previous_rows: Array
    seed: int
    is_exact: bool
    """Whether rows are solved exactly, or refined from `previous_rows` by conjugate gradients."""


def sample_rows(ratings: Tiles, conditional: RowConditional) -> tuple[Array, Array, Array]:
    """Sample the rows of one block of standardized `ratings` from `conditional`.

    Returns:
        The new rows; each row's sum of squared residuals, weighted by the columns' w; and the block's finest time
        bins × 2, which holds the sums of precision × residual and of precision.
    """
    sampler = _TileSampler(ratings, conditional)
    rows = conditional.design.solve(
        ratings,
        sampler.build_problem,
        warm_start=None if conditional.is_exact else conditional.previous_rows[ratings.row_slice],
        prior_means=conditional.prior_centers[ratings.row_slice],
        on_residuals=sampler.record_residuals,
    )
    return rows, sampler.squared_errors, sampler.sum_by_time_bin()


class _TileSampler:
    """The solver's callbacks for one block. For each tile, `build_problem` runs before `record_residuals`."""

    def __init__(self, ratings: Tiles, conditional: RowConditional) -> None:
        self._conditional = conditional
        self._row_precisions = conditional.row_precisions[ratings.row_slice]
        self._previous_coordinates = conditional.design.to_coordinates(conditional.previous_rows[ratings.row_slice])

        # Each row reads its noise from one table, at an offset that is a hash of its code. That is far cheaper than
        # a draw for each rating, and does not depend on how the rows are split into blocks.
        noise = np.random.default_rng(conditional.seed).standard_normal(NOISE_TABLE_SIZE, np.float32)
        max_tile_width = max((tile.columns.shape[1] for tile in ratings.tiles), default=1)
        self._noise_table = np.resize(noise - noise.mean(), NOISE_TABLE_SIZE + max_tile_width)
        row_codes = np.arange(ratings.row_slice.start, ratings.row_slice.stop)
        self._noise_offsets = (hash_keys(conditional.seed, row_codes) % NOISE_TABLE_SIZE).astype(np.intp)

        # The state of the current tile, as rows × entries.
        self._perturbations: Array = np.zeros(0)
        self._scales: Array = np.zeros(0)

        self.squared_errors = np.zeros(len(row_codes))
        # One flat array for each tile.
        self._bin_indices: list[Array] = []
        self._weighted_residuals: list[Array] = []
        self._precisions: list[Array] = []

    def build_problem(self, tile: Tile, design: Array) -> tuple[Array, Array]:
        """Return the perturbed targets and the ridge penalties of `tile`. `design` is rows × entries × row size."""
        conditional = self._conditional
        columns = tile.columns.astype(np.intp)
        self._scales = conditional.column_scales.take(columns)
        targets = tile.ratings - conditional.column_biases.take(columns)
        for axis, biases in conditional.time_biases.items():
            targets -= biases.take(tile.arrays[BIN_ARRAY_NAMES[axis]])
        targets *= self._scales

        noise_variances = 1 / self._row_precisions[tile.rows]
        noise_windows = sliding_window_view(self._noise_table, columns.shape[1])
        noise = noise_windows[self._noise_offsets[tile.rows]] * np.sqrt(noise_variances)[:, None]
        # Padding gets no noise.
        noise *= self._scales > 0

        # The solution is linear in the targets and the prior center, so over-relaxing both over-relaxes the row.
        previous_predictions = (design @ self._previous_coordinates[tile.rows, :, None])[..., 0]
        perturbed_targets = compute_overrelaxed_sample(targets, previous_predictions, noise)
        self._perturbations = perturbed_targets - targets
        return perturbed_targets, noise_variances

    def record_residuals(self, tile: Tile, perturbed_residuals: Array) -> None:
        """Record the residuals of `tile`, given the `perturbed_residuals` of its perturbed targets."""
        axis = self._conditional.axis
        residuals = perturbed_residuals - self._perturbations
        self.squared_errors[tile.rows] = np.einsum("bw,bw->b", residuals, residuals)
        if axis not in self._conditional.time_biases:
            return
        # The residuals are already multiplied by √w, so these weights complete the precision τ w_u w_i.
        weights = self._scales * self._row_precisions[tile.rows, None]
        bin_indices = tile.arrays[BIN_ARRAY_NAMES[axis]]
        # Padding has no weight, so it can go to any bin of this block.
        self._bin_indices.append(np.where(self._scales > 0, bin_indices, bin_indices[:, :1]).ravel())
        self._weighted_residuals.append((residuals * weights).ravel())
        self._precisions.append((self._scales * weights).ravel())

    def sum_by_time_bin(self) -> Array:
        """Return the block's finest bins × 2: the sums of precision × residual and of precision."""
        if not self._bin_indices:
            return np.zeros((0, 2), np.float32)
        bin_indices = np.concatenate(self._bin_indices)
        # A block's bins are consecutive, and each contains a rating.
        bin_indices = (bin_indices - bin_indices.min()).astype(np.intp)
        residual_sums = np.bincount(bin_indices, np.concatenate(self._weighted_residuals))
        precision_sums = np.bincount(bin_indices, np.concatenate(self._precisions))
        return np.column_stack([residual_sums, precision_sums]).astype(np.float32)
