"""Batched ridge regression, with one small problem per matrix row: the solver of every ALS-type model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from sparkcf.kernels.arrays import Array, append_zero_row, multiply_batched
from sparkcf.kernels.conjugate_gradient import CurvatureAndProduct, solve_conjugate_gradient
from sparkcf.kernels.svd import compute_gram_matrix
from sparkcf.kernels.tiles import Tile, Tiles

# Keeps a system solvable in float32 without regularization.
MIN_PENALTY = 1e-3
CONJUGATE_GRADIENT_STEPS = 3

type ProblemBuilder = Callable[[Tile, Array], tuple[Array, Array | float]]
"""Takes a tile and its gathered design, which it may scale in place. Returns the targets and each row's penalty."""


@dataclass(frozen=True)
class DesignMatrix:
    """The fixed factors of an ALS half-iteration, in whitened coordinates.

    A solution w has the coordinates v with w = `basis` @ v, in which its penalty is a multiple of ‖v‖².

    Attributes:
        whitened_factors: The fixed factors times `basis`, with a last row of zeros for tile padding.
        basis: Maps coordinates to solutions, shape (rank, rank).
        column_mean_squares: The mean square of each column of `whitened_factors`.
    """

    whitened_factors: Array
    basis: Array
    column_mean_squares: Array

    @staticmethod
    def from_factors(fixed_factors: Array, covariance_root: Array) -> DesignMatrix:
        """Whiten the fixed factors.

        Args:
            fixed_factors: One row for each column of the matrix to be solved, shape (column_count, rank).
            covariance_root: W, such that the penalty on a solution w is a multiple of wᵀ(W Wᵀ)⁻¹w.
        """
        # A rotation does not change the penalty. This one decorrelates the columns, which makes the diagonal
        # preconditioner of `refine_ridge_solution` effective.
        second_moments = covariance_root.T @ compute_gram_matrix(fixed_factors) @ covariance_root / len(fixed_factors)
        mean_squares, rotation = np.linalg.eigh(second_moments)
        basis = (covariance_root @ rotation).astype(np.float32)
        return DesignMatrix(append_zero_row(fixed_factors @ basis), basis, mean_squares.clip(0).astype(np.float32))

    @cached_property
    def _inverse_basis(self) -> Array:
        return np.linalg.pinv(self.basis)

    def to_coordinates(self, solutions: Array) -> Array:
        """Return the whitened coordinates of each row of `solutions`."""
        return _transform_rows(solutions, self._inverse_basis)

    def solve(
        self,
        tiles: Tiles,
        build_problem: ProblemBuilder,
        warm_start: Array | None = None,
        prior_means: Array | None = None,
        on_residuals: Callable[[Tile, Array], None] | None = None,
    ) -> Array:
        """Solve the ridge regression of each row of a block.

        Args:
            tiles: The block's entries.
            build_problem: Returns the targets and penalties of a tile.
            warm_start: The previous solution of each row. With it, conjugate gradients return an approximate
                solution in half the time. Without it, the solution is exact.
            prior_means: For each row, the point that the penalty shrinks toward. The default is 0.
            on_residuals: Called with each tile and its targets minus the fitted values.

        Returns:
            The solutions, shape (row_count, rank). A row with no entries gets its prior mean.
        """
        start_coordinates = None if warm_start is None else self.to_coordinates(warm_start)
        mean_coordinates = None if prior_means is None else self.to_coordinates(prior_means)

        def solve_tile(tile: Tile) -> Array:
            design = self.whitened_factors.take(tile.columns, axis=0)
            targets, penalty = build_problem(tile, design)
            tile_means = None if mean_coordinates is None else mean_coordinates[tile.rows]
            if start_coordinates is not None:
                coordinates = refine_ridge_solution(
                    design,
                    targets,
                    penalty,
                    warm_start=start_coordinates[tile.rows],
                    gram_diagonal=np.outer(tile.row_degrees, self.column_mean_squares),
                    prior_means=tile_means,
                )
            elif tile_means is not None:
                coordinates = tile_means + solve_ridge(design, targets - multiply_batched(design, tile_means), penalty)
            else:
                coordinates = solve_ridge(design, targets, penalty)
            if on_residuals is not None:
                on_residuals(tile, targets - multiply_batched(design, coordinates))
            return coordinates

        solutions = _transform_rows(tiles.map_tiles(solve_tile, len(self.column_mean_squares)), self.basis)
        if prior_means is not None:
            is_empty = tiles.mark_empty_rows()
            solutions[is_empty] = prior_means[is_empty]
        return solutions


def solve_ridge(design: Array, targets: Array, penalty: Array | float) -> Array:
    """For each row b, return the w that minimizes ‖design[b] w − targets[b]‖² + penalty[b] ‖w‖².

    Args:
        design: Shape (row_count, entry_count, rank), with zeros at padding entries.
        targets: Shape (row_count, entry_count).
        penalty: A scalar, or one value per row. It is raised to at least `MIN_PENALTY`.
    """
    _, entry_count, rank = design.shape
    transposed = design.transpose(0, 2, 1)
    targets = targets[..., None]
    if entry_count >= rank:
        primal_system = transposed @ design
        _add_to_diagonals(primal_system, _to_penalty_column(penalty))
        return np.linalg.solve(primal_system, transposed @ targets)[..., 0]

    # With fewer entries than unknowns, the dual system is smaller.
    dual_system = design @ transposed
    _add_to_diagonals(dual_system, _to_penalty_column(penalty))
    return (transposed @ np.linalg.solve(dual_system, targets))[..., 0]


def refine_ridge_solution(
    design: Array,
    targets: Array,
    penalty: Array | float,
    *,
    warm_start: Array,
    gram_diagonal: Array,
    prior_means: Array | None = None,
    steps: int = CONJUGATE_GRADIENT_STEPS,
) -> Array:
    """Approximate the result of `solve_ridge` by conjugate gradients.

    Args:
        design: Shape (row_count, entry_count, rank), with zeros at padding entries.
        targets: Shape (row_count, entry_count).
        penalty: A scalar, or one value per row. It is raised to at least `MIN_PENALTY`.
        warm_start: The initial solutions, shape (row_count, rank).
        gram_diagonal: An estimate of the diagonal of each row's designᵀ design, for preconditioning.
        prior_means: For each row, the point that the penalty shrinks toward. The default is 0.
        steps: The number of conjugate gradient steps.
    """
    penalties = _to_penalty_column(penalty)

    def multiply_transposed(vectors: Array) -> Array:
        return (vectors[:, None] @ design)[:, 0]

    def apply_system(direction: Array) -> CurvatureAndProduct:
        fitted = multiply_batched(design, direction)
        penalty_term = penalties * direction
        curvature = _compute_row_dots(fitted, fitted) + _compute_row_dots(penalty_term, direction)
        return curvature, lambda: multiply_transposed(fitted) + penalty_term

    deviations = warm_start if prior_means is None else warm_start - prior_means
    return solve_conjugate_gradient(
        initial_solution=warm_start,
        residual=multiply_transposed(targets - multiply_batched(design, warm_start)) - penalties * deviations,
        apply_system=apply_system,
        dot=_compute_row_dots,
        steps=steps,
        inverse_diagonal=1 / (gram_diagonal.astype(np.float32) + penalties),
    )


def compute_whitening_matrix(precision: Array) -> Array:
    """Return W with W Wᵀ = `precision`⁻¹. For w = W v, the penalty wᵀ·precision·w equals ‖v‖²."""
    upper = scipy.linalg.cholesky(precision.astype(np.float64))
    return scipy.linalg.solve_triangular(upper, np.eye(len(upper))).astype(np.float32)


def _transform_rows(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix.T` row by row, because in a single product a row's rounding depends on its index."""
    return multiply_batched(np.ascontiguousarray(matrix)[None], rows)


def _compute_row_dots(left: Array, right: Array) -> Array:
    """Return the dot products of corresponding rows, shape (row_count, 1)."""
    return (left[:, None] @ right[..., None])[:, 0]


def _add_to_diagonals(matrices: Array, values: Array) -> None:
    """Add `values[b]` in place to the diagonal of each of the contiguous square `matrices`."""
    diagonals = matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]
    diagonals += values


def _to_penalty_column(penalty: Array | float) -> Array:
    return np.maximum(penalty, MIN_PENALTY, dtype=np.float32).reshape(-1, 1)
