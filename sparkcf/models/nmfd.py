"""`nmfd`: non-negative matrix factorization with diverse latent factors (Tao, Wang and Song), and its baseline `nmf`.

The model factorizes the user factors P and the item factors Q once more:

    R ≈ P Qᵀ        P = A B        Q = C D        A, B, C, D ≥ 0

The loadings A and C have a row for each user and item. The mixing matrices B and D are rank × rank, and `nmf` fixes
them at the identity. Training minimizes, over the observed ratings,

    Σ (r_ui − p_u·q_i)² + λ (‖p_u‖² + ‖q_i‖²)

1. Initialize A and C from U(0, 0.3), and B and D from I + U(0, 0.02).
2. Update A, B, C and D in that order, each from the newest values. With R̂ = P Qᵀ at the observed ratings only, and
   d the users' degrees, let N = R Q and M = R̂ Q + λ diag(d) P. Then

       A ← A ∘ (N Bᵀ) / (M Bᵀ)        B ← B ∘ (Aᵀ N) / (Aᵀ M)

   and symmetrically for C and D. `sparkcf.kernels.multiplicative_updates` implements these rules, which are
   reconstructed from the paper's prose.
3. Repeat step 2 until the training RMSE changes by less than δ, or for T iterations.

λ, δ and T are the settings `reg`, `tolerance` and `iterations`. The defaults depart from the paper in three ways:

- `biases` adds μ + b_u + b_i, which the paper leaves as future work, and standardizes the ratings.
- `reg_base` adds a penalty that does not depend on the degree.
- `updates` repeats the update of A, and that of C, within an iteration.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix, MatrixStatistics
from sparkcf.kernels.arrays import Array, append_zero_row
from sparkcf.kernels.multiplicative_updates import MultiplicativeUpdateRule, update_mixing, update_rows
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.factorization import FactorizationScorer, Prior, with_unit_bias
from sparkcf.settings.base import MAX_RANK, setting

MAX_INITIAL_LOADING = 0.3
MAX_INITIAL_MIXING_NOISE = 0.02
BIAS_PENALTY = 4.0
# The training error underestimates the noise, and can reach 0. The prior for folding in users assumes a noise
# variance of at least this fraction of the rating variance.
MIN_NOISE_FRACTION = 0.25
CURVE_DECIMALS = 5


@dataclass(frozen=True)
class NmfSettings:
    """Non-negative matrix factorization of ratings."""

    rank: int = setting(20, "The number of latent factors.", ge=1, le=MAX_RANK, tune=(5, 100))
    iterations: int = setting(20, "The maximum number of iterations.", ge=1, le=100_000)
    updates: int = setting(
        8, "The number of multiplicative updates of each user and item per iteration.", ge=1, le=1000
    )
    tolerance: float = setting(1e-5, "Stop when an iteration changes the training RMSE by less than this.", ge=0)
    reg: float = setting(0.02, "The L2 penalty on a user's or item's factors, per rating.", ge=0, tune=(0.005, 0.3))
    reg_base: float = setting(5.0, "The constant L2 penalty on a user's or item's factors.", ge=0, tune=(0.5, 30.0))
    biases: bool = setting(True, "Add the mean rating, and a bias for each user and item.")


@dataclass(frozen=True)
class _RatingTransform:
    """The model is fitted to (rating − offset) / scale."""

    offset: float
    scale: float


@dataclass(frozen=True)
class _AxisParameters:
    """The parameters of the users (A, B, b_u) or of the items (C, D, b_i)."""

    loadings: Array
    mixing: Array
    biases: Array

    def to_factor_matrix(self) -> Array:
        """Return [P | b_u] or [Q | b_i], shape (row_count, rank + 1)."""
        return np.column_stack([self.loadings @ self.mixing, self.biases])


def fit(dataset: Dataset, settings: NmfSettings, training: TrainingContext, *, diverse: bool) -> FactorizationScorer:
    """Fit R ≈ (A B)(C D)ᵀ by multiplicative updates.

    Args:
        dataset: The training data, which must have ratings.
        settings: The hyperparameters.
        training: Provides the random seed, and receives the training curve.
        diverse: Whether to learn B and D (`nmfd`), or to fix them at the identity (`nmf`).
    """
    ratings = dataset.ratings
    statistics = ratings.statistics
    transform = _choose_rating_transform(statistics, settings)
    update_axis = partial(_update_axis, ratings=ratings, transform=transform, settings=settings, diverse=diverse)

    users, items = _initialize_parameters(ratings, settings.rank, training.create_rng("factors"), diverse=diverse)
    rmse_curve: list[float] = []
    for _ in iterate_with_progress("nmfd" if diverse else "nmf", settings.iterations):
        users, _ = update_axis(USERS, users, fixed=items)  # A, then B
        items, rmse = update_axis(ITEMS, items, fixed=users)  # C, then D
        rmse_curve.append(rmse)
        if len(rmse_curve) > 1 and abs(rmse_curve[-1] - rmse_curve[-2]) < settings.tolerance:
            break
    training.notes["curve"] = [round(rmse, CURVE_DECIMALS) for rmse in rmse_curve]

    user_factors = _export_factors(users, statistics.degrees[USERS], transform)
    item_factors = _export_factors(items, statistics.degrees[ITEMS], transform)
    noise_variance = max(rmse_curve[-1] ** 2, MIN_NOISE_FRACTION * statistics.std**2)
    return FactorizationScorer(transform.offset, user_factors, item_factors, Prior.fit(user_factors, noise_variance))


def _choose_rating_transform(statistics: MatrixStatistics, settings: NmfSettings) -> _RatingTransform:
    if settings.biases:
        return _RatingTransform(offset=statistics.mean, scale=statistics.std or 1.0)
    # P Qᵀ is non-negative, so a rating scale with negative values is shifted to start at 0.
    return _RatingTransform(offset=min(statistics.minimum, 0.0), scale=1.0)


def _initialize_parameters(
    ratings: DistributedMatrix, rank: int, rng: np.random.Generator, *, diverse: bool
) -> tuple[_AxisParameters, _AxisParameters]:
    """Return the initial parameters of the users and of the items (step 1)."""

    def draw_loadings(row_count: int) -> Array:
        return rng.uniform(0, MAX_INITIAL_LOADING, (row_count, rank)).astype(np.float32)

    def draw_mixing() -> Array:
        mixing = np.eye(rank)
        if diverse:
            mixing += rng.uniform(0, MAX_INITIAL_MIXING_NOISE, (rank, rank))
        return mixing.astype(np.float32)

    user_count, item_count = ratings.shape
    user_loadings = draw_loadings(user_count)
    item_loadings = draw_loadings(item_count)
    users = _AxisParameters(user_loadings, draw_mixing(), biases=np.zeros(user_count, np.float32))
    items = _AxisParameters(item_loadings, draw_mixing(), biases=np.zeros(item_count, np.float32))
    return users, items


def _update_axis(
    axis: int,
    current: _AxisParameters,
    *,
    fixed: _AxisParameters,
    ratings: DistributedMatrix,
    transform: _RatingTransform,
    settings: NmfSettings,
    diverse: bool,
) -> tuple[_AxisParameters, float]:
    """Return the updated parameters of `axis` (step 2), and the training RMSE before the mixing matrix's update."""
    rule = MultiplicativeUpdateRule(
        design=append_zero_row(with_unit_bias(fixed.to_factor_matrix())),
        column_offsets=append_zero_row(transform.offset + transform.scale * fixed.biases),
        rating_scale=transform.scale,
        mixing=current.mixing,
        base_penalty=settings.reg_base,
        per_rating_penalty=settings.reg,
        bias_penalty=BIAS_PENALTY if settings.biases else None,
        update_count=settings.updates,
    )
    # Each block updates its own rows of the loadings. The mixing matrix needs sums over all blocks.
    rows, mixing_terms, squared_errors = ratings.tiles[axis].stack(update_rows, current.loadings, rule)
    mixing = update_mixing(current.mixing, mixing_terms) if diverse else current.mixing
    rmse = transform.scale * math.sqrt(max(squared_errors.sum(), 0) / ratings.statistics.entry_count)
    return _AxisParameters(loadings=rows[:, :-1], mixing=mixing, biases=rows[:, -1]), rmse


def _export_factors(parameters: _AxisParameters, degrees: Array, transform: _RatingTransform) -> Array:
    """Return the factor matrix on the original rating scale. A row with no ratings gets the mean of the others."""
    rank = len(parameters.mixing)
    column_scales = np.array([math.sqrt(transform.scale)] * rank + [transform.scale], np.float32)
    factors = parameters.to_factor_matrix() * column_scales
    factors[degrees == 0] = factors[degrees > 0].mean(axis=0)
    return factors


NMFD = Algorithm(NmfSettings, partial(fit, diverse=True), needs_ratings=True)
NMF = Algorithm(NmfSettings, partial(fit, diverse=False), needs_ratings=True)
