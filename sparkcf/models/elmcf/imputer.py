"""Step 1 of ELMCF: the filled matrix F, which holds the rating where there is one and an imputed value elsewhere.

F is never materialized. It is a factor model plus two sparse corrections: one for the kNN imputation, and one for
the observed ratings.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse, split_range
from sparkcf.kernels.sparse_lookup import lookup_cells
from sparkcf.kernels.top_k import TopK, to_sparse_matrix
from sparkcf.models.neighborhood.neighbor_pool import NeighborPool
from sparkcf.models.neighborhood.residuals import build_zero_scorer, compute_residuals
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer

# A user's kNN correction has an entry for every item that any neighbor rated, so users are imputed in batches.
KNN_USER_BATCH_SIZE = 512


class ProjectedRatings(NamedTuple):
    """The result of `Imputer.project`."""

    projected: Array
    """F_u A, as users × hidden units."""
    imputed: Array
    """Each pair's imputed value, whether or not it has a rating."""
    filled: Array
    """Each pair's F_ui."""


@stored("fill")
@dataclass(frozen=True)
class Imputer:
    """Imputes by `model` or, with a `pool`, by the mean of the nearest users' ratings and the model's prediction."""

    model: FactorizationScorer
    pool: NeighborPool | None = field(default=None, metadata={"stored_name": "panel"})
    """Holds raw ratings."""
    neighbor_count: int = field(default=0, metadata={"stored_name": "neighbours"})

    def project(self, users: UserBatch, pairs: Pairs, projection: Array) -> ProjectedRatings:
        """Multiply the users' rows of F by A, and look up individual cells.

        Args:
            users: The rows of F.
            pairs: The cells to look up, whose rows index `users`.
            projection: A, as items × hidden units.
        """
        left, right = self.model.to_matrix_product(self.model.get_user_factors(users))
        projected = left @ (right.T @ projection)
        imputed = self.model.score(users, pairs)
        filled = imputed.copy()
        for user_slice in split_range(len(users), KNN_USER_BATCH_SIZE if self.pool else len(users)):
            batch = users.take(np.arange(user_slice.start, user_slice.stop))
            knn_correction = self._compute_knn_correction(batch)
            residuals = compute_residuals(batch, self.model)
            rating_correction = residuals.to_csr(
                residuals.values - lookup_cells(knn_correction, residuals.rows, residuals.columns)
            )
            projected[user_slice] += knn_correction @ projection + rating_correction @ projection

            pair_indices = np.flatnonzero((pairs.rows >= user_slice.start) & (pairs.rows < user_slice.stop))
            rows = pairs.rows[pair_indices] - user_slice.start
            items = pairs.items[pair_indices]
            imputed[pair_indices] += lookup_cells(knn_correction, rows, items)
            filled[pair_indices] = imputed[pair_indices] + lookup_cells(rating_correction, rows, items)
        return ProjectedRatings(projected, imputed, filled)

    def _compute_knn_correction(self, users: UserBatch) -> Sparse:
        """Return the imputed values minus the model's predictions, as users × items. It is empty without a pool."""
        if self.pool is None:
            return users.ratings.filter(np.zeros(len(users.ratings.columns), bool)).to_csr()
        ratings = compute_residuals(users, build_zero_scorer(users.events.column_count)).to_csr()
        neighbors = self.pool.find_nearest_by_distance(users.codes, ratings, self.neighbor_count).columns
        adjacency = to_sparse_matrix(TopK(neighbors, np.ones(neighbors.shape, np.float32)), len(self.pool.codes))
        # The real part sums the neighbors' ratings and the imaginary part counts them, so one product gives both
        # with the same sparsity pattern.
        correction = adjacency @ (self.pool.residuals + np.complex64(1j) * (self.pool.residuals != 0))
        rating_sums = correction.data.real
        rating_counts = correction.data.imag
        cells = correction.tocoo()
        predictions = self.model.score(users, Pairs(cells.row, cells.col))
        correction.data = (rating_sums - rating_counts * predictions) / (rating_counts + 1)
        return correction
