"""`svdpp`: SVD++ (Koren, 2008), fitted by alternating least squares.

    r̂_ui = μ + b_u + b_i + q_i · z_u        z_u = p_u + |N(u)|^-½ Σ_{j∈N(u)} y_j

The set N(u) of items that a user rated is implicit feedback, independent of the rating values. z_u is solved as one
vector, with the sum over the implicit factors y as its prior mean. Then Y is refitted to Z by conjugate gradients.
In matrix form, Z ≈ N Y, where N is the indicator matrix of the ratings with each row scaled by |N(u)|^-½.
"""

from dataclasses import dataclass, field

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse
from sparkcf.kernels.block import Block
from sparkcf.kernels.conjugate_gradient import CurvatureAndProduct, solve_conjugate_gradient
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.als import create_ridge_prior, initialize_factors, solve_axis
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.base import UserBatch
from sparkcf.scorers.factorization import FactorizationScorer, RowSolver
from sparkcf.settings.base import MAX_RANK, setting

CONJUGATE_GRADIENT_STEPS = 3
# The penalty on the factors, as a multiple of the penalty on the bias.
FACTOR_TO_BIAS_PENALTY_RATIO = 3


@dataclass(frozen=True)
class SvdppSettings:
    """Matrix factorization that also uses the set of items a user rated as implicit feedback."""

    rank: int = setting(32, "The number of latent factors.", ge=1, le=MAX_RANK, tune=(8, 128))
    iterations: int = setting(10, "The number of ALS iterations.", ge=1, le=10_000)
    reg: float = setting(0.035, "The L2 penalty on a user's or item's factors, per rating.", ge=0, tune=(0.005, 0.3))
    reg_base: float = setting(9.0, "The constant L2 penalty on a user's or item's factors.", ge=0, tune=(0.5, 50.0))
    reg_implicit: float = setting(
        1.0, "The L2 penalty on the implicit item factors, as a multiple of that on a user.", gt=0, tune=(0.1, 30.0)
    )


@stored("svdpp")
@dataclass(frozen=True)
class SvdppScorer(FactorizationScorer):
    """A factorization whose `user_factors` hold Z, which already includes the implicit term.

    Attributes:
        implicit_factors: Y, in the shape of `item_factors`. It is needed only to fold in a user.
    """

    implicit_factors: Array = field(metadata={"stored_name": "implicit"})

    def _compute_prior_offsets(self, users: UserBatch) -> Array:
        return _compute_implicit_terms(users.ratings, self.implicit_factors)


def fit(dataset: Dataset, settings: SvdppSettings, training: TrainingContext) -> SvdppScorer:
    """Fit Q, Y and Z in turn.

    Args:
        dataset: The training data, which must have ratings.
        settings: The hyperparameters.
        training: Provides the random seed, and receives the training curve.
    """
    ratings = dataset.ratings
    global_mean = ratings.statistics.mean
    prior = create_ridge_prior(
        rank=settings.rank,
        base_penalty=settings.reg_base,
        per_rating_penalty=settings.reg,
        bias_penalty=settings.reg_base / FACTOR_TO_BIAS_PENALTY_RATIO,
        rating_std=ratings.statistics.std,
    )
    user_factors, item_factors = initialize_factors(ratings, settings.rank, training)
    implicit_factors = np.zeros_like(item_factors)
    implicit_terms = None
    rmse_curve = []
    for iteration in iterate_with_progress("svdpp", settings.iterations):
        # The last iteration is solved exactly, so that folding in a trained user reproduces their factors.
        is_exact = iteration == settings.iterations - 1
        item_factors, _ = solve_axis(
            ratings,
            ITEMS,
            RowSolver.from_fixed_factors(user_factors, global_mean, prior),
            warm_start=None if is_exact else item_factors,
        )
        # In the first iteration the user factors are still random.
        if iteration > 0:
            implicit_factors = update_implicit_factors(ratings, user_factors, implicit_factors, settings.reg_implicit)
            implicit_terms = ratings.by_user.stack(_compute_implicit_terms, implicit_factors)
        user_factors, rmse = solve_axis(
            ratings,
            USERS,
            RowSolver.from_fixed_factors(item_factors, global_mean, prior),
            warm_start=None if is_exact else user_factors,
            prior_offsets=implicit_terms,
        )
        rmse_curve.append(rmse)
    training.notes["curve"] = rmse_curve
    return SvdppScorer(
        mean=global_mean,
        user_factors=user_factors,
        item_factors=item_factors,
        prior=prior,
        implicit_factors=implicit_factors,
    )


def update_implicit_factors(
    ratings: DistributedMatrix, user_factors: Array, implicit_factors: Array, penalty: float
) -> Array:
    """Return Y after a few conjugate gradient steps on ‖Z − N Y‖² + `penalty` ‖Y‖², with one system per column.

    Args:
        ratings: The rating matrix, which determines N.
        user_factors: Z.
        implicit_factors: The current Y.
        penalty: The L2 penalty on Y.
    """

    def apply_system(direction: Array) -> CurvatureAndProduct:
        product = penalty * direction + ratings.by_user.sum(_multiply_by_gram, direction)
        return _compute_column_dots(direction, product), lambda: product

    residual = ratings.by_user.sum(_project_residuals, implicit_factors, user_factors) - penalty * implicit_factors
    return solve_conjugate_gradient(
        initial_solution=implicit_factors,
        residual=residual,
        apply_system=apply_system,
        dot=_compute_column_dots,
        steps=CONJUGATE_GRADIENT_STEPS,
    )


def _build_normalized_indicator(block: Block) -> Sparse:
    """Return the block's rows of N."""
    degrees = block.row_degrees
    row_scales = np.maximum(degrees, 1).astype(np.float32) ** -0.5
    return block.to_csr(np.repeat(row_scales, degrees))


def _compute_implicit_terms(block: Block, implicit_factors: Array) -> Array:
    """Return the block's rows of N Y."""
    return _build_normalized_indicator(block) @ implicit_factors


def _project_residuals(block: Block, implicit_factors: Array, user_factors: Array) -> Array:
    """Return the block's term of Nᵀ (Z − N Y)."""
    indicator = _build_normalized_indicator(block)
    return indicator.T @ (user_factors[block.row_slice] - indicator @ implicit_factors)


def _multiply_by_gram(block: Block, direction: Array) -> Array:
    """Return the block's term of NᵀN `direction`."""
    indicator = _build_normalized_indicator(block)
    return indicator.T @ (indicator @ direction)


def _compute_column_dots(left: Array, right: Array) -> Array:
    return (left * right).sum(axis=0)


SVDPP = Algorithm(SvdppSettings, fit, needs_ratings=True)
