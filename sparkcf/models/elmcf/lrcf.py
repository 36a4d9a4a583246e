"""`lrcf`: collaborative filtering by linear regression (Vucetic and Obradovic, 2005), the baseline of `elmcf`.

1. Center the ratings: z = r − b, where b is the `baseline` model or the item mean.
2. For each item i and each of its nearest items j, regress z_i on z_j over the n_ij users who rated both.
3. Weight each regression by its squared correlation ρ², shrunk when n_ij is small:

       w_ij = ρ_ij² (n_ij − 2) / (n_ij − 2 + shrinkage)

4. Predict the weighted mean of the regressions, over the neighbors j that u has rated:

       r̂_ui = b_ui + Σ_j w_ij (slope_ij z_uj + intercept_ij) / (Σ_j w_ij + damping)
"""

from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.similarity import gather_neighbor_values
from sparkcf.kernels.top_k import TopK
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.first_stage import define_candidates_setting, fit_first_stage
from sparkcf.models.neighborhood.residuals import (
    build_item_mean_scorer,
    build_residual_matrix,
    compute_item_means,
    compute_residuals,
)
from sparkcf.models.neighborhood.search import MAX_NEIGHBORS, build_item_similarity, find_nearest_items
from sparkcf.scorers.base import ItemSimilarity, Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer
from sparkcf.scorers.two_stage import RerankingScorer
from sparkcf.settings.base import setting

# Variances are at least this fraction of the ratings' variance, so that nearly constant ratings give no slope.
MIN_RELATIVE_VARIANCE = 1e-3
# Both prevent division by zero.
MIN_DAMPING = 1e-20
MIN_DENOMINATOR = 1e-9
# The results of this many neighbor lookups are summed in one pass.
LOOKUP_BATCH_SIZE = 128
# n, Σx, Σy, Σx², Σxy and Σy².
SUM_COUNT = 6


@dataclass(frozen=True)
class LrcfSettings:
    """A weighted mean of linear regressions of one item's ratings on another's."""

    neighbours: int = setting(50, "Number of regressions per item.", ge=1, le=MAX_NEIGHBORS, tune=(10, 200))
    shrinkage: float = setting(
        30.0, "Number of common users at which a regression's weight is about halved.", ge=0, tune=(1.0, 300.0)
    )
    damping: float = setting(
        0.3, "Weight of the baseline in the weighted mean of the regressions.", ge=0, tune=(0.01, 2.0)
    )
    residuals: bool = setting(True, "Regress the residuals of `baseline`. If false, the ratings themselves.")
    candidates: int = define_candidates_setting(100)


@stored("lines")
@dataclass(frozen=True)
class LinearRegressionScorer(RerankingScorer):
    """Step 4. Each array is items × neighbors."""

    baseline: FactorizationScorer = field(metadata={"stored_name": "centre"})
    neighbors: Array = field(metadata={"stored_name": "neighbours"})
    slopes: Array
    intercepts: Array
    weights: Array
    damping: float

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of `pairs`, whose rows index `users`."""
        scores = self.baseline.score(users, pairs)
        residuals = compute_residuals(users, self.baseline).to_csr()
        for pair_indices, predictors in gather_neighbor_values(residuals, pairs.rows, self.neighbors, pairs.items):
            items = pairs.items[pair_indices]
            predictions = self.slopes.take(items, axis=0) * predictors + self.intercepts.take(items, axis=0)
            weights = self.weights.take(items, axis=0)
            weights *= predictors != 0
            weighted_sums = np.einsum("nk,nk->n", weights, predictions)
            scores[pair_indices] += weighted_sums / (weights.sum(axis=1) + max(self.damping, MIN_DAMPING))
        return scores

    def get_item_similarity(self) -> ItemSimilarity:
        """Return the regressions' weights, with the signs of their slopes."""
        return build_item_similarity(TopK(self.neighbors, self.weights * np.sign(self.slopes)), self.first_stage)


def fit_lrcf(dataset: Dataset, settings: LrcfSettings, training: TrainingContext) -> LinearRegressionScorer:
    """Run steps 1 to 3 on the ratings of `dataset`."""
    if settings.residuals:
        baseline = training.fit("baseline", dataset)
    else:
        baseline = build_item_mean_scorer(compute_item_means(dataset.ratings))
    residuals = build_residual_matrix(dataset, baseline)
    neighbors = find_nearest_items(residuals, settings.neighbours, settings.shrinkage).columns

    sums = residuals.by_user.sum(_compute_regression_sums, neighbors)
    counts = sums[0]
    mean_x, mean_y, mean_xx, mean_xy, mean_yy = sums[1:] / np.maximum(counts, 1)
    min_variance = MIN_RELATIVE_VARIANCE * dataset.ratings.statistics.std**2
    variance_x = np.maximum(mean_xx - mean_x * mean_x, min_variance)
    variance_y = np.maximum(mean_yy - mean_y * mean_y, min_variance)
    covariance = mean_xy - mean_x * mean_y
    slopes = covariance / variance_x
    intercepts = mean_y - slopes * mean_x

    r_squared = slopes * covariance / variance_y
    degrees_of_freedom = (counts - 2).clip(0)  # A line fits any two points exactly.
    weights = r_squared * degrees_of_freedom / np.maximum(degrees_of_freedom + settings.shrinkage, MIN_DENOMINATOR)
    return LinearRegressionScorer(
        first_stage=fit_first_stage(dataset, training),
        candidate_count=settings.candidates,
        baseline=baseline,
        neighbors=neighbors,
        slopes=slopes.astype(np.float32),
        intercepts=intercepts.astype(np.float32),
        weights=weights.astype(np.float32),
        damping=settings.damping,
    )


def _compute_regression_sums(residuals: Block, neighbors: Array) -> Array:
    """Return n, Σx, Σy, Σx², Σxy and Σy² over a block's users, as 6 × items × neighbors.

    y is a user's residual on the item, and x is their residual on the neighbor.
    """
    neighbor_count = neighbors.shape[1]

    def select_observations(entry_indices: Array, predictors: Array) -> tuple[Array, Array, Array]:
        """Return the flat regression index, x and y of the rated neighbors, which are few for most users."""
        rated_cells = np.flatnonzero(predictors)
        entries = entry_indices[rated_cells // neighbor_count]
        regression_indices = residuals.columns[entries] * np.int64(neighbor_count) + rated_cells % neighbor_count
        return regression_indices, predictors.ravel()[rated_cells], residuals.values[entries]

    lookups = gather_neighbor_values(residuals.to_csr(), residuals.rows, neighbors, residuals.columns)
    observations = (select_observations(entry_indices, predictors) for entry_indices, predictors in lookups)
    sums = np.zeros((SUM_COUNT, neighbors.size))
    for batch in batched(observations, LOOKUP_BATCH_SIZE, strict=False):
        sums += _sum_by_regression(batch, neighbors.size)
        del batch  # Released before the next batch is built.
    return sums.reshape(SUM_COUNT, *neighbors.shape)


def _sum_by_regression(observations: tuple[tuple[Array, Array, Array], ...], regression_count: int) -> Array:
    regression_indices, x, y = map(np.concatenate, zip(*observations, strict=True))
    terms = (None, x, y, x * x, x * y, y * y)
    return np.array([np.bincount(regression_indices, term, regression_count) for term in terms])


LRCF = Algorithm(LrcfSettings, fit_lrcf, needs_ratings=True)
