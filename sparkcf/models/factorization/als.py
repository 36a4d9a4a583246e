"""`als`: biased matrix factorization by alternating least squares.

    r̂_ui = μ + b_u + b_i + p_u · q_i

With the items fixed, each user's (p_u, b_u) is a ridge regression on that user's ratings, and vice versa. The penalty
has a term proportional to the row's degree (Zhou et al., 2008), and a constant term that regularizes rows with few
ratings. It is measured in standard deviations of the ratings, so the defaults suit any rating scale.

A factor matrix has shape (row_count, rank + 1): the last column holds the biases.
"""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.tiles import Tiles
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.factorization import FactorizationScorer, Prior, RowSolver
from sparkcf.settings.base import MAX_RANK, setting

INITIAL_FACTOR_STD = 0.1
# The penalty on the factors, as a multiple of the penalty on the bias.
FACTOR_TO_BIAS_PENALTY_RATIO = 2
CURVE_DECIMALS = 5


@dataclass(frozen=True)
class AlsSettings:
    """Biased matrix factorization of ratings."""

    rank: int = setting(32, "The number of latent factors.", ge=1, le=MAX_RANK, tune=(8, 128))
    iterations: int = setting(10, "The number of ALS iterations.", ge=1, le=10_000)
    reg: float = setting(0.035, "The L2 penalty on a user's or item's factors, per rating.", ge=0, tune=(0.005, 0.3))
    reg_base: float = setting(8.0, "The constant L2 penalty on a user's or item's factors.", ge=0, tune=(0.5, 30.0))


def fit(dataset: Dataset, settings: AlsSettings, training: TrainingContext) -> FactorizationScorer:
    """Fit the user and item factors.

    Args:
        dataset: The training data, which must have ratings.
        settings: The hyperparameters.
        training: Provides the random seed, and receives the training curve.
    """
    prior = create_ridge_prior(
        rank=settings.rank,
        base_penalty=settings.reg_base,
        per_rating_penalty=settings.reg,
        bias_penalty=settings.reg_base / FACTOR_TO_BIAS_PENALTY_RATIO,
        rating_std=dataset.ratings.statistics.std,
    )
    return run_als(dataset.ratings, prior, training, iterations=settings.iterations, progress_label="als")


def create_ridge_prior(
    *, rank: int, base_penalty: float, per_rating_penalty: float, bias_penalty: float, rating_std: float
) -> Prior:
    """Return the zero-mean diagonal prior that is equivalent to L2 regularization.

    Args:
        rank: The number of factors, without the bias.
        base_penalty: The constant penalty on a row's factors.
        per_rating_penalty: Added to the penalty for each of the row's ratings.
        bias_penalty: The constant penalty on a row's bias.
        rating_std: The standard deviation of the ratings. A factor has the square root of the ratings' unit, so its
            penalty is multiplied by `rating_std`. A bias has the unit itself, and needs no correction.
    """
    factor_scale = (rating_std or 1.0) ** -0.5
    bias_scale = np.sqrt(base_penalty / bias_penalty) if bias_penalty else 1.0
    scales = np.r_[np.full(rank, factor_scale), bias_scale]
    return Prior(
        mean=np.zeros(rank + 1, np.float32),
        covariance_root=np.diag(scales).astype(np.float32),
        base_penalty=base_penalty,
        per_rating_penalty=per_rating_penalty,
    )


def initialize_factors(ratings: DistributedMatrix, rank: int, training: TrainingContext) -> tuple[Array, Array]:
    """Return the initial user and item factor matrices: small random user factors, and zeros elsewhere.

    Args:
        ratings: The rating matrix.
        rank: The number of factors, without the bias.
        training: Provides the random seed.
    """
    user_factors = training.create_rng("users").standard_normal((ratings.shape[USERS], rank + 1), np.float32)
    user_factors *= INITIAL_FACTOR_STD * np.sqrt(ratings.statistics.std)
    user_factors[:, -1] = 0
    item_factors = np.zeros((ratings.shape[ITEMS], rank + 1), np.float32)
    return user_factors, item_factors


def run_als(
    ratings: DistributedMatrix, prior: Prior, training: TrainingContext, *, iterations: int, progress_label: str
) -> FactorizationScorer:
    """Alternately solve for the item factors and the user factors.

    Args:
        ratings: The rating matrix.
        prior: The prior of both users and items. Its size determines the rank.
        training: Provides the random seed, and receives the training RMSE of each iteration as the note `curve`.
        iterations: The number of iterations.
        progress_label: The name in progress messages.
    """
    global_mean = ratings.statistics.mean
    user_factors, item_factors = initialize_factors(ratings, len(prior.mean) - 1, training)
    rmse_curve = []
    for iteration in iterate_with_progress(progress_label, iterations):
        # The last iteration is solved exactly, so that folding in a trained user reproduces their factors.
        is_exact = iteration == iterations - 1
        item_factors, _ = solve_axis(
            ratings,
            ITEMS,
            RowSolver.from_fixed_factors(user_factors, global_mean, prior),
            warm_start=None if is_exact else item_factors,
        )
        user_factors, rmse = solve_axis(
            ratings,
            USERS,
            RowSolver.from_fixed_factors(item_factors, global_mean, prior),
            warm_start=None if is_exact else user_factors,
        )
        rmse_curve.append(rmse)
    training.notes["curve"] = rmse_curve
    return FactorizationScorer(global_mean, user_factors, item_factors, prior)


def solve_axis(
    ratings: DistributedMatrix,
    axis: int,
    solver: RowSolver,
    *,
    warm_start: Array | None,
    prior_offsets: Array | None = None,
) -> tuple[Array, float]:
    """Run one ALS half-iteration.

    Args:
        ratings: The rating matrix.
        axis: The axis to solve for, `USERS` or `ITEMS`.
        solver: Holds the fixed factors of the other axis.
        warm_start: The previous factor matrix of `axis` for a faster approximate solution, or None for an exact one.
        prior_offsets: Added to the prior's mean for each row.

    Returns:
        The new factor matrix of `axis`, and the training RMSE with it.
    """
    factors, error_totals = ratings.tiles[axis].stack(_solve_block, solver, warm_start, prior_offsets)
    squared_error = error_totals[:, 0].sum()
    rating_count = error_totals[:, 1].sum()
    rmse = float(np.sqrt(squared_error / max(rating_count, 1)))
    return factors, round(rmse, CURVE_DECIMALS)


def _solve_block(
    tiles: Tiles, solver: RowSolver, warm_start: Array | None, prior_offsets: Array | None
) -> tuple[Array, Array]:
    return solver.solve(
        tiles,
        warm_start=None if warm_start is None else warm_start[tiles.row_slice],
        prior_offsets=None if prior_offsets is None else prior_offsets[tiles.row_slice],
    )


ALS = Algorithm(AlsSettings, fit, needs_ratings=True)
