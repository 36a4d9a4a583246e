"""The scorer of the biased matrix factorization models, and the row solver that trains and folds in their factors.

    r̂_ui = μ + b_u + b_i + p_u · q_i

A factor matrix has shape (row_count, rank + 1): the last column holds the biases.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, append_zero_row, compute_pair_dots, take_rows_or_zero
from sparkcf.kernels.ridge import DesignMatrix
from sparkcf.kernels.svd import compute_gram_matrix
from sparkcf.kernels.tiles import Tile, Tiles
from sparkcf.kernels.top_k import TopK, select_top_k_of_product
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch


@stored("prior")
@dataclass(frozen=True)
class Prior:
    """A Gaussian prior on one row of a factor matrix.

    The row is `mean + covariance_root @ v`, where v minimizes the squared error of the row's ratings plus
    (`base_penalty` + `per_rating_penalty` · degree) · ‖v‖².
    """

    mean: Array
    covariance_root: Array = field(metadata={"stored_name": "root"})
    base_penalty: float = field(metadata={"stored_name": "base"})
    per_rating_penalty: float = field(default=0.0, metadata={"stored_name": "per_rating"})

    @staticmethod
    def fit(factors: Array, noise_variance: float) -> Prior:
        """Return the maximum-likelihood Gaussian of trained rows.

        Args:
            factors: The trained factor matrix.
            noise_variance: The variance of the ratings around the model's predictions.
        """
        mean = factors.mean(axis=0, dtype=np.float64)
        covariance = compute_gram_matrix(factors) / len(factors) - np.outer(mean, mean)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        covariance_root = eigenvectors * np.sqrt(eigenvalues.clip(0))
        return Prior(mean.astype(np.float32), covariance_root.astype(np.float32), noise_variance)


@dataclass(frozen=True)
class RowSolver:
    """Solves for the factors of one axis (users or items), with the factors of the other axis fixed.

    Attributes:
        design: The fixed factors, whitened by the prior.
        prior_predictions: For each column, the rating predicted for a row at the prior's mean; then 0 for padding.
        prior: The prior of the rows to be solved.
    """

    design: DesignMatrix
    prior_predictions: Array
    prior: Prior

    @staticmethod
    def from_fixed_factors(fixed_factors: Array, global_mean: float, prior: Prior) -> RowSolver:
        """Precompute what the regressions of all rows have in common.

        Args:
            fixed_factors: The factor matrix of the other axis.
            global_mean: μ, the mean rating.
            prior: The prior of the rows to be solved.
        """
        design = with_unit_bias(fixed_factors)
        prior_predictions = global_mean + fixed_factors[:, -1] + design @ prior.mean
        return RowSolver(
            design=DesignMatrix.from_factors(design, prior.covariance_root),
            prior_predictions=append_zero_row(prior_predictions),
            prior=prior,
        )

    def solve(
        self, ratings: Tiles, warm_start: Array | None = None, prior_offsets: Array | None = None
    ) -> tuple[Array, Array]:
        """Solve the ridge regression of each row of a block.

        Args:
            ratings: The block's ratings.
            warm_start: The block's previous factors, for a faster approximate solution. Without them it is exact.
            prior_offsets: Added to the prior's mean for each row of the block.

        Returns:
            The block's factor matrix, and [[sum of squared errors, rating count]].
        """
        error_totals = np.zeros((1, 2))

        def build_problem(tile: Tile, _design: Array) -> tuple[Array, Array]:
            targets = tile.ratings - self.prior_predictions.take(tile.columns)
            penalties = self.prior.base_penalty + self.prior.per_rating_penalty * tile.row_degrees
            return targets, penalties

        def accumulate_errors(tile: Tile, residuals: Array) -> None:
            error_totals[0, 0] += residuals.ravel() @ residuals.ravel()
            error_totals[0, 1] += tile.row_degrees.sum()

        deviations = self.design.solve(
            ratings,
            build_problem,
            warm_start=None if warm_start is None else warm_start - self.prior.mean,
            prior_means=prior_offsets,
            on_residuals=accumulate_errors,
        )
        return self.prior.mean + deviations, error_totals


def with_unit_bias(factors: Array) -> Array:
    """Return a copy of `factors` with 1 in the bias column: the design matrix of the other axis's regression."""
    design = factors.copy()
    design[:, -1] = 1
    return design


@stored("factors")
@dataclass(frozen=True)
class FactorizationScorer(Scorer):
    """Predicts μ + b_u + b_i + p_u · q_i.

    Attributes:
        mean: μ, the mean rating.
        user_factors: [p_u | b_u] of each user.
        item_factors: [q_i | b_i] of each item.
        prior: The prior for folding in a user who is new or has new events.
    """

    mean: float
    user_factors: Array = field(metadata={"stored_name": "users"})
    item_factors: Array = field(metadata={"stored_name": "items"})
    prior: Prior

    @property
    def predicts_ratings(self) -> bool:
        """True: the scores are on the rating scale."""
        return True

    @cached_property
    def _user_solver(self) -> RowSolver:
        return RowSolver.from_fixed_factors(self.item_factors, self.mean, self.prior)

    def get_user_factors(self, users: UserBatch) -> Array:
        """Return the factor matrix of `users`. Those with new events are folded in; other unknown users get zeros."""
        factors = take_rows_or_zero(self.user_factors, users.codes)
        updated_rows = np.flatnonzero(users.has_new_events)
        if len(updated_rows):
            factors[updated_rows] = self.fold_in(users.take(updated_rows))
        return factors

    def fold_in(self, users: UserBatch) -> Array:
        """Return the factor matrix of `users`, solved from their ratings with the item factors fixed."""
        ratings = users.ratings
        tiles = Tiles.from_block(ratings.with_arrays(value=ratings.ratings))
        factors, _ = self._user_solver.solve(tiles, prior_offsets=self._compute_prior_offsets(users))
        return factors

    def _compute_prior_offsets(self, users: UserBatch) -> Array | None:
        """Return each user's offset from the prior's mean, in a subclass whose prior depends on the user."""
        return None

    def to_matrix_product(self, user_factors: Array) -> tuple[Array, Array]:
        """Return (left, right), such that `left @ right.T` scores every item for each row of `user_factors`."""
        left = np.column_stack([with_unit_bias(user_factors), user_factors[:, -1] + np.float32(self.mean)])
        right = np.column_stack([self.item_factors, np.ones(len(self.item_factors), np.float32)])
        return left, right

    def score_cells(self, user_factors: Array, rows: Array, items: Array) -> Array:
        """Return the predicted rating of each pair, from precomputed user factors.

        Args:
            user_factors: The result of `get_user_factors`.
            rows: Each pair's index into `user_factors`.
            items: Each pair's item code. An unknown item has zero factors and a zero bias.
        """
        is_known = items < len(self.item_factors)
        dots = compute_pair_dots(with_unit_bias(user_factors), rows, self.item_factors, np.where(is_known, items, 0))
        dots[~is_known] = 0
        return np.float32(self.mean) + user_factors[:, -1].take(rows) + dots

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of the `pairs` of `users`."""
        return self.score_cells(self.get_user_factors(users), pairs.rows, pairs.items)

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return the `k` items that pass `item_filter` with the highest predicted ratings, for each of the `users`."""
        left, right = self.to_matrix_product(self.get_user_factors(users))
        item_count = users.events.column_count
        return select_top_k_of_product(
            left, right[:item_count], k, excluded=item_filter.excluded, allowed=item_filter.allowed
        )

    def get_item_similarity(self) -> ItemSimilarity | None:
        """Return the item factors without their biases, or None if the model has only biases."""
        rank = self.item_factors.shape[1] - 1
        if rank < 1:
            return None
        return ItemSimilarity(vectors=self.item_factors[:, :-1])
