"""Matrix completion by inexact augmented Lagrange multipliers (IALM; Lin, Chen and Ma, 2010).

Minimize the nuclear norm ‖D‖_* subject to D = R on the observed cells Ω. From Y = E = 0 and μ = 1/‖R‖₂, repeat:

    D ← SVT_{1/μ}(R − E + Y/μ)        Y ← Y + μ·π_Ω(R − D)        μ ← min(ρμ, μ_max)

Singular value thresholding, SVT_τ, subtracts τ from each singular value and drops those that are not positive.
E is −D outside Ω and Y is 0 there, so SVT's argument is the previous D plus π_Ω(R − D + Y/μ): low rank plus sparse.
A truncated SVD needs only its products with a thin matrix.

Each state block holds three arrays on Ω: R, Y and, as its values, the sparse term π_Ω(R − D + Y/μ).
"""

import math

import numpy as np

from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.engine.base import Shards
from sparkcf.kernels.arrays import Array, compute_pair_dots
from sparkcf.kernels.block import Block
from sparkcf.kernels.svd import compute_truncated_svd
from sparkcf.models.base import TrainingContext
from sparkcf.models.neighborhood.residuals import compute_mean_square
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.factorization import FactorizationScorer, Prior

# ρ, and μ_max as a multiple of the initial μ.
MU_GROWTH_RATE = 1.2
MAX_MU_GROWTH = 1e7
# The SVD computes this many singular vectors more than the previous threshold kept.
OVERSAMPLING_RANK = 12
SVD_ITERATIONS = 2
# A singular value is kept if it exceeds the threshold by this factor, so that rounding does not decide the rank.
THRESHOLD_MARGIN = 1.0001
# D fits the ratings exactly, so it gives no estimate of their noise. Fold-in assumes this fraction of the variance.
NOISE_FRACTION = 0.5


def complete_matrix(
    ratings: DistributedMatrix, training: TrainingContext, *, max_rank: int, max_iterations: int, tolerance: float
) -> FactorizationScorer:
    """Return D as a factor model with zero biases.

    Args:
        ratings: R.
        training: Supplies the random generator, and receives the notes `curve` and `rank`.
        max_rank: The maximum rank of D.
        max_iterations: The maximum number of iterations.
        tolerance: Stop when ‖π_Ω(R − D)‖ / ‖R‖ is less than this.
    """
    statistics = ratings.statistics
    rng = training.create_rng("ialm")
    max_rank = min(max_rank, *ratings.shape)
    ratings_norm = math.sqrt(statistics.entry_count * compute_mean_square(ratings)) or 1.0
    # D = left @ right.T, where `right` has orthonormal columns.
    left: Array = np.zeros((ratings.shape[USERS], 0), np.float32)
    right: Array = np.zeros((ratings.shape[ITEMS], 0), np.float32)
    state = ratings.by_user.map(_initialize_state)
    relative_residuals = []
    mu = 0.0
    for _ in iterate_with_progress("ialm", max_iterations):
        left, singular_values, right = _compute_svd(state, left, right, _extend_basis(right, max_rank, rng))
        if not mu:  # The first SVD is that of R.
            mu = 1 / (float(singular_values[0]) or 1.0)
            max_mu = MAX_MU_GROWTH * mu
        is_kept = singular_values * mu > THRESHOLD_MARGIN
        left = left[:, is_kept] * (singular_values[is_kept] - np.float32(1 / mu))
        right = right[:, is_kept]

        next_mu = min(MU_GROWTH_RATE * mu, max_mu)
        state = state.map(_update_state, left, right, mu, next_mu).checkpoint()
        mu = next_mu
        relative_residuals.append(math.sqrt(state.sum(_sum_squared_errors, mu)) / ratings_norm)
        if relative_residuals[-1] < tolerance:
            break

    training.notes.update(
        curve=[round(residual, 6) for residual in relative_residuals],
        rank=right.shape[1],
        curve_of="relative residual of the completion",
    )
    user_factors = _append_zero_bias(left)
    prior = Prior.fit(user_factors[statistics.degrees[USERS] > 0], NOISE_FRACTION * statistics.std**2)
    return FactorizationScorer(0.0, user_factors, _append_zero_bias(right), prior)


def _append_zero_bias(factors: Array) -> Array:
    return np.pad(factors, ((0, 0), (0, 1)))


def _extend_basis(basis: Array, max_rank: int, rng: np.random.Generator) -> Array:
    """Append random columns orthogonal to `basis`, which let the rank grow."""
    new_column_count = min(OVERSAMPLING_RANK, max_rank - basis.shape[1])
    new_columns = rng.standard_normal((len(basis), new_column_count), np.float32)
    new_columns -= basis @ (basis.T @ new_columns)
    return np.hstack([basis, new_columns])


def _compute_svd(state: Shards[Block], left: Array, right: Array, initial: Array) -> tuple[Array, Array, Array]:
    """Return U, s and V of `left @ right.T` plus the sparse term, warm-started from V = `initial`."""

    def multiply(dense_matrix: Array) -> Array:
        return left @ (right.T @ dense_matrix) + state.stack(_multiply_block, dense_matrix)

    def multiply_transposed(dense_matrix: Array) -> Array:
        return right @ (left.T @ dense_matrix) + state.sum(_multiply_transposed_block, dense_matrix)

    return compute_truncated_svd(multiply, multiply_transposed, initial, SVD_ITERATIONS)


def _multiply_block(state: Block, dense_matrix: Array) -> Array:
    return state.to_csr() @ dense_matrix


def _multiply_transposed_block(state: Block, dense_matrix: Array) -> Array:
    return state.to_csr().T @ dense_matrix[state.row_slice]


def _initialize_state(block: Block) -> Block:
    return block.with_arrays(value=block.ratings, rating=block.ratings, multiplier=np.zeros_like(block.ratings))


def _update_state(state: Block, left: Array, right: Array, mu: float, next_mu: float) -> Block:
    """Update Y with `mu`, and compute the sparse term for `next_mu`."""
    ratings = state.arrays["rating"]
    errors = ratings - compute_pair_dots(left, state.row_codes, right, state.columns)
    multipliers = state.arrays["multiplier"] + mu * errors
    return state.with_arrays(value=errors + multipliers / next_mu, rating=ratings, multiplier=multipliers)


def _sum_squared_errors(state: Block, mu: float) -> float:
    """Return a block's term of ‖π_Ω(R − D)‖²."""
    errors = state.values - state.arrays["multiplier"] / mu
    return float((errors**2).sum(dtype=float))
