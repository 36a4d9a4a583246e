"""Nearest-user search within a bounded pool of the most active users. Comparing all users would be quadratic."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from sparkcf.data.distributed_matrix import USERS, DistributedMatrix
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse, find_in_sorted
from sparkcf.kernels.block import Block
from sparkcf.kernels.similarity import compute_inverse_norms, select_top_k_similar
from sparkcf.kernels.top_k import TopK
from sparkcf.models.neighborhood.residuals import compute_mean_square
from sparkcf.settings.base import setting


@dataclass(frozen=True)
class NeighborPoolSettings:
    """Limits on the neighbor pool, shared by the algorithms that search for similar users."""

    panel_users: int = setting(10_000, "Maximum size of the neighbor pool, which holds the most active users.", ge=1)
    panel_ratings: int = setting(2_000_000, "Maximum total number of ratings in the neighbor pool.", ge=1)

    def select_pool_users(self, ratings: DistributedMatrix) -> Array:
        """Return the sorted codes of the most active users in `ratings` that fit both limits (at least one)."""
        degrees = ratings.statistics.degrees[USERS]
        users_by_degree = np.argsort(-degrees, kind="stable")[: self.panel_users]
        user_count = np.searchsorted(np.cumsum(degrees[users_by_degree]), self.panel_ratings, "right")
        return np.sort(users_by_degree[: max(user_count, 1)]).astype(np.int32)


@stored("panel")
@dataclass(frozen=True)
class NeighborPool:
    """The users who can be neighbors. A user's neighbors are searched for at scoring time."""

    codes: Array
    """The pool's user codes, sorted. Searches return indices into this array."""
    residuals: Sparse
    """Pool users × items."""
    shrinkage: float
    """The h of `find_nearest_by_cosine`."""

    @staticmethod
    def from_residuals(residuals: DistributedMatrix, codes: Array, shrinkage: float = 0.0) -> NeighborPool:
        """Collect the pool's rows on the driver.

        Args:
            residuals: Users × items.
            codes: The sorted codes of the pool's users.
            shrinkage: h, as a number of residuals of mean square size.
        """
        rows = sp.vstack(residuals.by_user.collect(_select_pool_rows, codes), format="csr")
        return NeighborPool(codes, sp.csr_array(rows), shrinkage * compute_mean_square(residuals))

    @cached_property
    def by_item(self) -> Sparse:
        """The residuals as items × pool users."""
        return self.residuals.T.tocsr()

    def find_nearest_by_cosine(self, codes: Array, residuals: Sparse, neighbor_count: int) -> TopK:
        """Return the pool users y with the highest positive x·y / √((‖x‖² + h)(‖y‖² + h)), for each query x.

        Args:
            codes: The query users' codes, so that no user is their own neighbor.
            residuals: Query users × items.
            neighbor_count: The maximum number of neighbors per user.
        """
        pool_scales = compute_inverse_norms(self.residuals, self.shrinkage)
        self_indices = find_in_sorted(self.codes, codes)
        nearest = select_top_k_similar(residuals, self.residuals, pool_scales, neighbor_count, self_indices)
        return TopK(nearest.columns, nearest.scores * compute_inverse_norms(residuals, self.shrinkage)[:, None])

    def find_nearest_by_distance(self, codes: Array, residuals: Sparse, neighbor_count: int) -> TopK:
        """Return the nearest pool users by Euclidean distance, that is, those with the highest x·y − ‖y‖²/2.

        The arguments are those of `find_nearest_by_cosine`. The scores give the order, and are not distances.
        """
        half_squared_norms = self.residuals.power(2).sum(axis=1)[:, None] / 2
        # The search keeps only positive products. Adding a constant makes them positive and preserves their order.
        offsets = 3 * half_squared_norms.max() - half_squared_norms
        pool = sp.hstack([self.residuals, sp.csr_array(offsets)], format="csr")
        queries = sp.hstack([residuals, sp.csr_array(np.ones((len(codes), 1), np.float32))], format="csr")
        unit_scales = np.ones(len(offsets), np.float32)
        return select_top_k_similar(queries, pool, unit_scales, neighbor_count, find_in_sorted(self.codes, codes))


def _select_pool_rows(block: Block, codes: Array) -> Sparse:
    in_block = (codes >= block.row_slice.start) & (codes < block.row_slice.stop)
    return block.take_rows(codes[in_block] - block.start).to_csr()
