"""Steps 2 and 3 of MC+BCF: find the nearest users and items, and build the input of each pair (u, i):

    [D[neighbors of u, i] | D[u, neighbors of i]]

D is the completed matrix for `mcbcf`, and the observed matrix for `bcf`. Item neighbors are found at training time,
and user neighbors at scoring time, so that new users have them too.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix, MatrixStatistics
from sparkcf.engine.context import compute_block_bounds
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, compute_pair_dots, find_in_sorted, normalize_rows
from sparkcf.kernels.similarity import find_nearest_vectors, gather_neighbor_values
from sparkcf.kernels.svd import compute_gram_matrix
from sparkcf.models.mcbcf.settings import BcfSettings
from sparkcf.models.neighborhood.neighbor_pool import NeighborPool
from sparkcf.models.neighborhood.residuals import build_residual_matrix, compute_residuals
from sparkcf.models.neighborhood.search import find_nearest_items
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer

# An item's neighbors in the completed matrix are searched for among this many items, those with the most ratings.
MAX_POOL_ITEMS = 20_000
# For sizing tasks, this many dense comparisons cost as much as one entry of a block.
COMPARISONS_PER_ENTRY = 100
# The cosine shrinkage of `bcf` on residuals.
RESIDUAL_SHRINKAGE = 30.0


@dataclass(frozen=True)
class NeighborFeatures(ABC):
    """Computes the inputs of the broad learning system."""

    base_model: FactorizationScorer = field(metadata={"stored_name": "estimate"})
    """The completion for `mcbcf`, or the baseline for `bcf`."""
    item_neighbors: Array = field(metadata={"stored_name": "item_neighbours"})
    """Items × l item codes, padded with -1."""
    user_neighbor_count: int = field(metadata={"stored_name": "user_neighbours"})
    """k."""
    uses_residuals: bool = field(metadata={"stored_name": "residuals"})
    """Whether the biases are removed from D, and the prediction of `base_model` is an input."""
    rating_mean: float = field(metadata={"stored_name": "mean"})
    rating_std: float = field(metadata={"stored_name": "spread"})

    @property
    def feature_count(self) -> int:
        """The number of columns that `compute_features` returns."""
        neighbor_count = self.user_neighbor_count + self.item_neighbors.shape[1]
        return neighbor_count + 1 if self.uses_residuals else neighbor_count

    @abstractmethod
    def gather_neighbor_ratings(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the neighbors' cells of D for `pairs`, as pairs × (k + l), with 0 for a missing neighbor."""

    def compute_features(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the inputs for `pairs`, whose rows index `users`, in standard deviations of the ratings."""
        neighbor_ratings = self.gather_neighbor_ratings(users, pairs)
        mean = np.float32(self.rating_mean)
        std = np.float32(self.rating_std)
        if not self.uses_residuals:
            return (neighbor_ratings - mean) / std
        # The pair's own prediction is more informative than all the other inputs together, but a random layer weights
        # its inputs equally. So it is scaled to their combined norm.
        scale = np.float32(np.sqrt(neighbor_ratings.shape[1]))
        predictions = (self.base_model.score(users, pairs) - mean) * scale
        return np.column_stack([neighbor_ratings, predictions]) / std


@stored("completed_inputs")
@dataclass(frozen=True)
class CompletedFeatures(NeighborFeatures):
    """The inputs of `mcbcf`. D is kept in factored form."""

    pool_users: Array = field(metadata={"stored_name": "panel"})
    """The sorted codes of the users who can be neighbors."""
    user_metric: Array
    """Maps users' factors to vectors with the same cosines as their rows of D."""

    @staticmethod
    def fit(
        ratings: DistributedMatrix, completion: FactorizationScorer, settings: BcfSettings, scale: MatrixStatistics
    ) -> CompletedFeatures:
        """Find the item neighbors and select the pool of users.

        Args:
            ratings: The ratings that `completion` was fitted to.
            completion: D.
            settings: The neighbor counts, the pool's limits and `residuals`.
            scale: The statistics of all the ratings, so that every fold standardizes its inputs alike.
        """
        left, right = _get_factors(completion, completion.user_factors, without_biases=settings.residuals)
        item_vectors = normalize_rows(right @ _compute_metric(left))
        return CompletedFeatures(
            base_model=completion,
            item_neighbors=_find_item_neighbors(ratings, item_vectors, settings.item_neighbours),
            user_neighbor_count=settings.user_neighbours,
            uses_residuals=settings.residuals,
            rating_mean=scale.mean,
            rating_std=scale.std,
            pool_users=settings.select_pool_users(ratings),
            user_metric=_compute_metric(right),
        )

    def gather_neighbor_ratings(self, users: UserBatch, pairs: Pairs) -> Array:
        """Compute each neighbor's cell for `pairs` as a dot product of factors."""
        model = self.base_model
        left, right = _get_factors(model, model.get_user_factors(users), without_biases=self.uses_residuals)
        pool_left, _ = _get_factors(model, model.user_factors[self.pool_users], without_biases=self.uses_residuals)
        user_neighbors = find_nearest_vectors(
            normalize_rows(left @ self.user_metric),
            normalize_rows(pool_left @ self.user_metric),
            self.user_neighbor_count,
            find_in_sorted(self.pool_users, users.codes),
        )
        user_columns = [
            compute_pair_dots(pool_left, neighbors, right, pairs.items) * (neighbors >= 0)
            for neighbors in user_neighbors[pairs.rows].T
        ]
        item_columns = [
            compute_pair_dots(left, pairs.rows, right, neighbors) * (neighbors >= 0)
            for neighbors in self.item_neighbors[pairs.items].T
        ]
        return np.column_stack(user_columns + item_columns)


@stored("observed_inputs")
@dataclass(frozen=True)
class ObservedFeatures(NeighborFeatures):
    """The inputs of `bcf`. D is sparse, and a missing rating is 0."""

    pool: NeighborPool = field(metadata={"stored_name": "panel"})

    @staticmethod
    def fit(
        dataset: Dataset, baseline: FactorizationScorer, settings: BcfSettings, scale: MatrixStatistics
    ) -> ObservedFeatures:
        """Find the item neighbors and collect the pool of users.

        Args:
            dataset: The ratings.
            baseline: D is the ratings minus its predictions.
            settings: The neighbor counts, the pool's limits and `residuals`.
            scale: The statistics of all the ratings, so that every fold standardizes its inputs alike.
        """
        residuals = build_residual_matrix(dataset, baseline)
        shrinkage = RESIDUAL_SHRINKAGE if settings.residuals else 0.0
        return ObservedFeatures(
            base_model=baseline,
            item_neighbors=find_nearest_items(residuals, settings.item_neighbours, shrinkage).columns,
            user_neighbor_count=settings.user_neighbours,
            uses_residuals=settings.residuals,
            rating_mean=scale.mean,
            rating_std=scale.std,
            pool=NeighborPool.from_residuals(residuals, settings.select_pool_users(dataset.ratings), shrinkage),
        )

    def gather_neighbor_ratings(self, users: UserBatch, pairs: Pairs) -> Array:
        """Look up each neighbor's cell for `pairs` in the residuals of the pool and of `users`."""
        user_count = self.user_neighbor_count
        residuals = compute_residuals(users, self.base_model).to_csr()
        user_neighbors = self.pool.find_nearest_by_cosine(users.codes, residuals, user_count).columns
        ratings = np.empty((len(pairs), user_count + self.item_neighbors.shape[1]), np.float32)
        for pair_indices, values in gather_neighbor_values(self.pool.by_item, pairs.items, user_neighbors, pairs.rows):
            ratings[pair_indices, :user_count] = values
        for pair_indices, values in gather_neighbor_values(residuals, pairs.rows, self.item_neighbors, pairs.items):
            ratings[pair_indices, user_count:] = values
        return ratings


def _get_factors(model: FactorizationScorer, user_factors: Array, *, without_biases: bool) -> tuple[Array, Array]:
    """Return `left` and `right` such that `left @ right.T` holds the rows of D for `user_factors`."""
    if without_biases:
        return user_factors[:, :-1].copy(), model.item_factors[:, :-1].copy()
    return model.to_matrix_product(user_factors)


def _compute_metric(factors: Array) -> Array:
    """Return a square root M of the Gram matrix of `factors`: (x M)·(y M) = (factors x)·(factors y)."""
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram_matrix(factors))
    return (eigenvectors * np.sqrt(eigenvalues.clip(0))).astype(np.float32)


def _find_item_neighbors(ratings: DistributedMatrix, item_vectors: Array, neighbor_count: int) -> Array:
    """Return each item's nearest pool items by dot product, searched for on the executors."""
    pool_items = np.sort(np.argsort(-ratings.statistics.degrees[ITEMS], kind="stable")[:MAX_POOL_ITEMS])
    executor = ratings.by_user.executor
    costs = np.full(len(item_vectors), len(pool_items) // COMPARISONS_PER_ENTRY)
    bounds = compute_block_bounds(costs, executor, ratings.block_count)
    item_slices = executor.parallelize([slice(start, stop) for start, stop in pairwise(bounds.tolist())])
    return item_slices.stack(_search_item_slice, item_vectors, pool_items, neighbor_count)


def _search_item_slice(items: slice, item_vectors: Array, pool_items: Array, neighbor_count: int) -> Array:
    self_indices = find_in_sorted(pool_items, np.arange(items.start, items.stop))
    pool_indices = find_nearest_vectors(item_vectors[items], item_vectors[pool_items], neighbor_count, self_indices)
    # Index -1, a missing neighbor, selects the appended -1.
    return np.append(pool_items, np.int32(-1)).astype(np.int32)[pool_indices]
