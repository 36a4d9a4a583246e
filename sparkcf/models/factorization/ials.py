"""`ials`: ALS for implicit feedback (Hu, Koren and Volinsky, 2008).

The loss covers every (user, item) pair. A positive interaction of strength s has preference 1 and confidence 1 + α s;
any other pair has preference 0 and confidence 1. With N(u) the items of user u's positive interactions,

    p_u = (QᵀQ + λI + Σ_{i∈N(u)} α s_ui q_i q_iᵀ)⁻¹ Σ_{i∈N(u)} (1 + α s_ui) q_i

QᵀQ + λI is the same for all users. Whitening Q by it leaves a ridge regression on N(u) alone, whose cost depends on
the user's degree and not on the number of items.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix, MatrixStatistics
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, compute_pair_dots, find_in_sorted
from sparkcf.kernels.block import Block
from sparkcf.kernels.ridge import MIN_PENALTY, DesignMatrix, compute_whitening_matrix
from sparkcf.kernels.svd import compute_gram_matrix
from sparkcf.kernels.tiles import Tile, Tiles
from sparkcf.kernels.top_k import TopK, select_top_k_of_product
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.als import CURVE_DECIMALS, INITIAL_FACTOR_STD
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch
from sparkcf.settings.base import MAX_RANK, setting

# The minimum λ, as a fraction of the trace of QᵀQ.
MIN_RELATIVE_PENALTY = 1e-6
# Prevents division by 0 when all factors are 0.
EPSILON = 1e-12

# The coefficients of the heuristics for an unset α and λ: see `_choose_hyperparameters`.
ALPHA_COEFFICIENT = 0.3
MIN_DEFAULT_ALPHA = 1
MAX_DEFAULT_ALPHA = 100
NOISE_COEFFICIENT = 2.9
SMALL_DATA_COEFFICIENT = 0.35
SMALL_DATA_EXPONENT = 0.125


@dataclass(frozen=True)
class IalsSettings:
    """Matrix factorization of implicit feedback, for top-N recommendation."""

    rank: int = setting(64, "The number of latent factors.", ge=1, le=MAX_RANK, tune=(16, 256))
    iterations: int = setting(10, "The number of ALS iterations.", ge=1, le=10_000)
    alpha: float | None = setting(
        None,
        "The additional confidence in a positive interaction. Unset: higher for sparser data.",
        gt=0,
        tune=(0.3, 100.0),
    )
    reg: float | None = setting(
        None,
        "The L2 penalty on a user's or item's factors. Unset: chosen from the data size.",
        ge=0,
        tune=(1.0, 1000.0),
    )
    most_users: int = setting(
        300_000,
        "The maximum number of users to train on. The most active are selected; the others are folded in when scored.",
        ge=1,
    )


@stored("implicit_factors")
@dataclass(frozen=True)
class ImplicitFactorScorer(Scorer):
    """Scores a pair as p_u · q_i.

    Attributes:
        user_codes: The sorted codes of the users that were selected for training.
        user_factors: P, with one row for each of `user_codes`.
        item_factors: Q, shape (item_count, rank).
        alpha: α, for folding in users.
        reg: λ, for folding in users.
    """

    user_codes: Array
    user_factors: Array = field(metadata={"stored_name": "users"})
    item_factors: Array = field(metadata={"stored_name": "items"})
    alpha: float
    reg: float

    @cached_property
    def _item_design(self) -> DesignMatrix:
        return _whiten_factors(self.item_factors, self.reg)

    def get_user_factors(self, users: UserBatch) -> Array:
        """Return the factors of `users`. Those who were not selected for training or have new events are folded in."""
        trained_indices = find_in_sorted(self.user_codes, users.codes)
        is_current = (trained_indices >= 0) & ~users.has_new_events
        factors = np.empty((len(users), self.item_factors.shape[1]), np.float32)
        factors[is_current] = self.user_factors[trained_indices[is_current]]
        fold_in_rows = np.flatnonzero(~is_current)
        if len(fold_in_rows):
            interactions = users.take(fold_in_rows).positive_interactions
            tiles = Tiles.from_block(interactions.with_arrays(value=interactions.strengths))
            factors[fold_in_rows] = _solve_block(tiles, self._item_design, self.alpha)
        return factors

    def prepare(self, users: UserBatch) -> Scorer:
        """Look up or fold in the factors of `users`."""
        return _PreparedScorer(self.get_user_factors(users), self.item_factors)

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the score of each of the `pairs` of `users`, or NaN if the user has no positive interactions."""
        return self.prepare(users).score(users, pairs)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the top `k` items that pass `item_filter`, for each of the `users` with positive interactions."""
        return self.prepare(users).select_top_k(users, k, item_filter)

    def get_item_similarity(self) -> ItemSimilarity:
        """Return the item factors as embeddings."""
        return ItemSimilarity(vectors=self.item_factors)


@dataclass(frozen=True)
class _PreparedScorer(Scorer):
    """The factors of one `UserBatch`. A user without positive interactions has zero factors, and gets the fallback."""

    user_factors: Array
    item_factors: Array

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        dots = compute_pair_dots(self.user_factors, pairs.rows, self.item_factors, pairs.items)
        has_factors = np.abs(self.user_factors).sum(axis=1) > 0
        return np.where(has_factors[pairs.rows], dots, np.nan)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        rows = np.flatnonzero(self.user_factors.any(axis=1))
        selected = select_top_k_of_product(
            self.user_factors[rows], self.item_factors, k, item_filter.excluded[rows], allowed=item_filter.allowed
        )
        top = TopK.create_empty(len(users), k)
        top.set_rows(rows, selected)
        return top


def fit(dataset: Dataset, settings: IalsSettings, training: TrainingContext) -> ImplicitFactorScorer:
    """Fit the user and item factors to the positive interactions.

    Args:
        dataset: The training data.
        settings: The hyperparameters.
        training: Provides the random seed, and receives the training curve and the values of α and λ.
    """
    interactions, user_codes = select_most_active_users(dataset.positive_interactions, settings.most_users)
    alpha, reg = _choose_hyperparameters(interactions.statistics, settings)
    user_count, item_count = interactions.shape
    rng = training.create_rng("users")
    user_factors = INITIAL_FACTOR_STD * rng.standard_normal((user_count, settings.rank), np.float32)
    item_factors = np.zeros((item_count, settings.rank), np.float32)

    def solve_axis(axis: int, fixed_factors: Array, warm_start: Array | None) -> Array:
        return interactions.tiles[axis].stack(_solve_block, _whiten_factors(fixed_factors, reg), alpha, warm_start)

    change_curve = []
    for iteration in iterate_with_progress("ials", settings.iterations):
        # The last iteration is solved exactly, so that folding in a trained user reproduces their factors.
        is_exact = iteration == settings.iterations - 1
        previous_item_factors = item_factors
        item_factors = solve_axis(ITEMS, user_factors, warm_start=None if is_exact else item_factors)
        user_factors = solve_axis(USERS, item_factors, warm_start=None if is_exact else user_factors)
        change = np.linalg.norm(item_factors - previous_item_factors) / (np.linalg.norm(item_factors) + EPSILON)
        change_curve.append(round(float(change), CURVE_DECIMALS))

    training.notes.update(curve=change_curve, curve_of="relative change of the item factors", alpha=alpha, reg=reg)
    return ImplicitFactorScorer(
        user_codes=user_codes, user_factors=user_factors, item_factors=item_factors, alpha=alpha, reg=reg
    )


def select_most_active_users(interactions: DistributedMatrix, max_users: int) -> tuple[DistributedMatrix, Array]:
    """Keep the `max_users` rows of `interactions` with the highest degrees. One-time visitors only slow training.

    Returns:
        The matrix of the selected users, renumbered from 0, and their original codes in ascending order.
    """
    user_count, item_count = interactions.shape
    if user_count <= max_users:
        return interactions, np.arange(user_count, dtype=np.int32)
    users_by_degree = np.argsort(-interactions.statistics.degrees[USERS], kind="stable")
    is_selected = np.zeros(user_count, bool)
    is_selected[users_by_degree[:max_users]] = True
    blocks = interactions.by_user.map(_take_selected_rows, is_selected).cache()
    matrix = DistributedMatrix(blocks, (max_users, item_count), interactions.block_count)
    return matrix, np.flatnonzero(is_selected).astype(np.int32)


def _take_selected_rows(block: Block, is_selected: Array) -> Block:
    """Return the block's selected rows, numbered among the selected rows of the whole matrix."""
    selected = block.take_rows(np.flatnonzero(is_selected[block.row_slice]))
    return replace(selected, start=int(is_selected[: block.start].sum()))


def _choose_hyperparameters(statistics: MatrixStatistics, settings: IalsSettings) -> tuple[float, float]:
    """Return α and λ: those in `settings`, or else heuristics based on the density and the size of the matrix."""
    interaction_count = max(statistics.entry_count, 1)
    mean_user_degree = interaction_count / max(int(np.count_nonzero(statistics.degrees[USERS])), 1)
    mean_item_degree = interaction_count / max(int(np.count_nonzero(statistics.degrees[ITEMS])), 1)
    degree_product = mean_user_degree * mean_item_degree

    alpha = settings.alpha
    if not alpha:
        inverse_density = interaction_count / degree_product
        alpha = float(np.clip(ALPHA_COEFFICIENT * np.sqrt(inverse_density), MIN_DEFAULT_ALPHA, MAX_DEFAULT_ALPHA))
    if settings.reg is not None:
        return alpha, settings.reg

    # λ removes every component with a singular value below it, so it is scaled to the noise level of the matrix.
    noise_level = NOISE_COEFFICIENT * np.sqrt(1 + alpha)
    # In a very small dataset even the largest singular value is small, and λ must stay below it.
    small_data_limit = SMALL_DATA_COEFFICIENT * (1 + alpha) * interaction_count**SMALL_DATA_EXPONENT
    return alpha, float(min(noise_level, small_data_limit) * degree_product**0.25)


def _whiten_factors(factors: Array, reg: float) -> DesignMatrix:
    """Whiten the fixed factors Q by QᵀQ + λI."""
    precision = compute_gram_matrix(factors)
    precision[np.diag_indices_from(precision)] += max(reg, MIN_PENALTY, MIN_RELATIVE_PENALTY * precision.trace())
    return DesignMatrix.from_factors(factors, compute_whitening_matrix(precision))


def _solve_block(tiles: Tiles, design: DesignMatrix, alpha: float, warm_start: Array | None = None) -> Array:
    """Return the factors of a block's rows. `warm_start` is the previous factors of all blocks, or None to be exact."""

    def build_problem(tile: Tile, tile_design: Array) -> tuple[Array, float]:
        # Divided by α, the normal equations are a ridge regression on √s q, with targets 1/(α √s) + √s and
        # penalty 1/α. Padding has strength 0, which is replaced to avoid a division by 0.
        root_strengths = np.sqrt(np.where(tile.strengths > 0, tile.strengths, 1))
        # In most datasets every strength is 1, and this pass over the design can be skipped.
        if (root_strengths != 1).any():
            tile_design *= root_strengths[..., None]
        return 1 / (alpha * root_strengths) + root_strengths, 1 / alpha

    return design.solve(tiles, build_problem, warm_start=None if warm_start is None else warm_start[tiles.row_slice])


IALS = Algorithm(IalsSettings, fit)
