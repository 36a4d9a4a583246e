"""`mfxgb`: matrix factorization, clustering and XGBoost. Section numbers refer to the MFXGB paper.

1. Fill the missing cells of the rating matrix R with the SVD++ prediction r̂_ui (section 1.1, equation 2).
2. Cluster the filled rows into K₁ user clusters and the filled columns into K₂ item clusters by k-means. The features
   of a pair (u, i) are the Pearson correlations of u's row with the K₁ user centroids, those of i's column with the K₂
   item centroids, and the K₃ attributes of u and i (section 1.2).
3. Regress the observed ratings on those K₁ + K₂ + K₃ features with XGBoost (section 1.3).

The filled matrix is never materialized: it is a low-rank product plus sparse residuals on the observed cells.

Unlike in the paper, by default r̂_ui is a feature too, and each training example's features come from an SVD++ that
was fitted without its rating.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import scipy.sparse as sp

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, compute_pair_dots, normalize_rows
from sparkcf.kernels.block import Block
from sparkcf.kernels.kmeans import assign_clusters, fit_kmeans
from sparkcf.kernels.svd import compute_gram_matrix, compute_truncated_svd
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.ensemble.boosting import AttributeFeatures, BoostedResidualScorer, BoostSettings, FeatureExtractor
from sparkcf.models.ensemble.folds import build_in_sample_examples, build_out_of_fold_examples
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer
from sparkcf.settings.base import setting

# k-means runs on this many leading singular components of the filled matrix, which hold nearly all of its variance.
SVD_RANK = 40
SVD_ITERATIONS = 2
# Gives a constant row the correlation 0 instead of a division by zero.
MIN_SUM_OF_SQUARES = 1e-12


@dataclass(frozen=True)
class MfxgbSettings(BoostSettings):
    """XGBoost on correlations with the clusters of the filled rating matrix. SVD++ takes the `svdpp.*` settings."""

    user_clusters: int = setting(
        60, "The number of user clusters, K1. One per user disables clustering.", ge=1, le=4096, tune=(10, 120)
    )
    item_clusters: int = setting(
        60, "The number of item clusters, K2. One per item disables clustering.", ge=1, le=4096, tune=(10, 120)
    )
    fill: Literal["svdpp", "zeros"] = setting("svdpp", "The values of the rating matrix's missing cells.")
    prediction_feature: bool = setting(True, "Add SVD++'s out-of-fold prediction as a feature. The paper does not.")
    folds: int = setting(5, "The number of folds for the out-of-fold prediction.", ge=2, le=100)
    candidates: int = setting(40, "The number of SVD++'s top items that are reranked for a list.", ge=1, le=100_000)


@dataclass(frozen=True)
class FilledMatrix:
    """The observed ratings of `dataset`, with `row_factors @ column_factors.T` in the missing cells."""

    dataset: Dataset
    row_axis: int
    """USERS for the users × items matrix, or ITEMS for its transpose."""
    row_factors: Array
    column_factors: Array

    @staticmethod
    def from_svdpp(dataset: Dataset, svdpp: FactorizationScorer, fills_zeros: bool) -> FilledMatrix:
        """Return the users × items matrix of `dataset`, filled with 0 if `fills_zeros`, or else by `svdpp`."""
        row_factors, column_factors = _build_fill_factors(svdpp, svdpp.user_factors, fills_zeros)
        return FilledMatrix(dataset, USERS, row_factors, column_factors)

    def transpose(self) -> FilledMatrix:
        """Return the transpose, without copying the arrays."""
        column_axis = ITEMS if self.row_axis == USERS else USERS
        return FilledMatrix(self.dataset, column_axis, self.column_factors, self.row_factors)

    def multiply(self, matrix: Array) -> Array:
        """Return the product of this matrix and the dense `matrix`."""
        blocks = self.dataset.ratings.get_blocks(self.row_axis)
        return blocks.stack(_multiply_block, self.row_factors, self.column_factors, matrix)

    def compute_correlations(self, centroids: Array) -> Array:
        """Return rows × K: each row's Pearson correlation with the standardized `centroids` (columns × K)."""
        blocks = self.dataset.ratings.get_blocks(self.row_axis)
        return blocks.stack(_compute_block_correlations, self.row_factors, self.column_factors, centroids)


@stored("mfxgb_features")
@dataclass(frozen=True, kw_only=True)
class ClusterFeatures(FeatureExtractor):
    """The K₁ + K₂ + K₃ features of section 1.2, after the base prediction that the trees correct."""

    svdpp: FactorizationScorer = field(metadata={"stored_name": "factors"})
    fills_zeros: bool = field(metadata={"stored_name": "zeros"})
    has_prediction_feature: bool = field(metadata={"stored_name": "with_prediction"})
    user_centroids: Array = field(metadata={"stored_name": "user_centres"})
    """Items × K₁, standardized. A user's correlations are computed at scoring time, so that new ratings count."""
    item_correlations: Array
    """Items × K₂."""
    attribute_features: AttributeFeatures = field(metadata={"stored_name": "described"})

    def extract_features(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return pairs × features for `pairs`, whose rows index `users`."""
        user_factors = self.svdpp.get_user_factors(users)
        row_factors, column_factors = _build_fill_factors(self.svdpp, user_factors, self.fills_zeros)
        user_correlations = compute_pearson_correlations(
            users.ratings, row_factors, column_factors, self.user_centroids
        )
        return np.column_stack(
            [
                *self._extract_prediction_features(user_factors, pairs),
                user_correlations[pairs.rows],
                self.item_correlations[pairs.items],
                *self.attribute_features.extract_features(users, pairs),
            ]
        )

    def _extract_prediction_features(self, user_factors: Array, pairs: Pairs) -> list[Array]:
        """Return r̂_ui, b_u and b_i or, as in the paper, only the constant μ."""
        if not self.has_prediction_feature:
            return [np.full(len(pairs), self.svdpp.mean, np.float32)]
        predictions = self.svdpp.score_cells(user_factors, pairs.rows, pairs.items)
        # A correlation ignores the mean of a row, so the biases are features too.
        user_biases = user_factors[pairs.rows, -1]
        item_biases = self.svdpp.item_factors[pairs.items, -1]
        return [predictions, user_biases, item_biases]


def fit(dataset: Dataset, settings: MfxgbSettings, training: TrainingContext) -> BoostedResidualScorer:
    """Run the paper's three steps (section 1.4).

    Args:
        dataset: The training ratings, and the attributes of users and items.
        settings: The `mfxgb.*` settings.
        training: Fits SVD++ and seeds the clustering.
    """
    # Step 1: fill the rating matrix.
    svdpp = training.fit("svdpp", dataset)
    fills_zeros = settings.fill == "zeros"

    # Step 2: cluster users and items, and construct the features.
    user_centroids, item_centroids = _cluster_users_and_items(
        FilledMatrix.from_svdpp(dataset, svdpp, fills_zeros), settings, training.create_rng("clusters")
    )
    attribute_features = AttributeFeatures.from_dataset(dataset)

    def build_extractor(subset: Dataset, subset_svdpp: FactorizationScorer) -> ClusterFeatures:
        # Every fold uses the same centroids, so that a feature has the same meaning in all of them.
        filled_columns = FilledMatrix.from_svdpp(subset, subset_svdpp, fills_zeros).transpose()
        return ClusterFeatures(
            svdpp=subset_svdpp,
            fills_zeros=fills_zeros,
            has_prediction_feature=settings.prediction_feature,
            user_centroids=user_centroids,
            item_correlations=filled_columns.compute_correlations(item_centroids),
            attribute_features=attribute_features,
        )

    extractor = build_extractor(dataset, svdpp)
    if settings.prediction_feature:
        examples = build_out_of_fold_examples(
            dataset=dataset,
            fold_count=settings.folds,
            seed=training.seed,
            fit_first_stage=lambda subset: build_extractor(subset, training.without_notes.fit("svdpp", subset)),
            extract_features=ClusterFeatures.extract_features,
        )
    else:
        examples = build_in_sample_examples(dataset, training.seed, extractor, ClusterFeatures.extract_features)

    # Step 3: train XGBoost.
    rating_std = dataset.ratings.statistics.std
    return BoostedResidualScorer(
        first_stage=svdpp,
        candidate_count=settings.candidates,
        feature_extractor=extractor,
        trees=BoostedResidualScorer.fit_trees(examples, rating_std, settings, training),
        rating_std=rating_std,
    )


def compute_pearson_correlations(ratings: Block, row_factors: Array, column_factors: Array, centroids: Array) -> Array:
    """Return rows × K: the Pearson correlation of each filled row x with each centroid c.

        corr(x, c) = x · c / ‖x − mean(x)‖        x = the low-rank row + its residuals on the observed cells

    Args:
        ratings: The rows' observed ratings.
        row_factors: Rows × rank, one row for each row of `ratings`.
        column_factors: Columns × rank.
        centroids: Columns × K. Each centroid is standardized to mean 0 and norm 1.
    """
    predictions = compute_pair_dots(row_factors, ratings.rows, column_factors, ratings.columns)
    residuals = ratings.ratings - predictions
    factor_means = column_factors.mean(axis=0, dtype=np.float64)
    centered_factors = (column_factors - factor_means).astype(np.float32)
    centered_predictions = predictions - (row_factors @ factor_means)[ratings.rows]

    low_rank_squares = ((row_factors @ compute_gram_matrix(centered_factors)) * row_factors).sum(axis=1)
    sums_of_squares = low_rank_squares + ratings.sum_rows(residuals * (2 * centered_predictions + residuals))
    # The residuals also shift the mean of the row.
    sums_of_squares -= ratings.sum_rows(residuals) ** 2 / len(column_factors)
    dot_products = row_factors @ (centered_factors.T @ centroids) + ratings.to_csr(residuals) @ centroids
    norms = np.sqrt(np.maximum(sums_of_squares, MIN_SUM_OF_SQUARES))
    return (dot_products / norms[:, None]).astype(np.float32)


def _cluster_users_and_items(
    filled: FilledMatrix, settings: MfxgbSettings, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the standardized centroids of the user clusters (items × K₁) and of the item clusters (users × K₂)."""
    transposed = filled.transpose()
    initial_vectors = rng.standard_normal((len(filled.column_factors), SVD_RANK), np.float32)
    user_vectors, singular_values, item_vectors = compute_truncated_svd(
        filled.multiply, transposed.multiply, initial_vectors, iterations=SVD_ITERATIONS
    )
    user_labels = _cluster_points(user_vectors * singular_values, settings.user_clusters, rng)
    item_labels = _cluster_points(item_vectors * singular_values, settings.item_clusters, rng)
    return _compute_centroids(filled, user_labels), _compute_centroids(transposed, item_labels)


def _cluster_points(points: Array, cluster_count: int, rng: np.random.Generator) -> Array:
    """Return each point's k-means cluster. The non-empty clusters are numbered consecutively from 0."""
    mean = points.mean(axis=0)
    centers = fit_kmeans(points - mean, cluster_count, rng) + mean
    _, labels = np.unique(assign_clusters(points, centers), return_inverse=True)
    return labels


def _compute_centroids(filled: FilledMatrix, row_labels: Array) -> Array:
    """Return columns × K: the mean filled row of each cluster, standardized to mean 0 and norm 1."""
    row_count = len(row_labels)
    memberships = sp.csr_array((np.ones(row_count, np.float32), (np.arange(row_count), row_labels))).toarray()
    cluster_sums = filled.transpose().multiply(memberships)
    centered_sums = cluster_sums - cluster_sums.mean(axis=0)
    return normalize_rows(centered_sums.T).T.copy()


def _build_fill_factors(svdpp: FactorizationScorer, user_factors: Array, fills_zeros: bool) -> tuple[Array, Array]:
    """Return the row and column factors whose product fills the missing cells of the users in `user_factors`."""
    row_factors, column_factors = svdpp.to_matrix_product(user_factors)
    if fills_zeros:
        return np.zeros_like(row_factors[:, :1]), np.zeros_like(column_factors[:, :1])
    return row_factors, column_factors


def _multiply_block(ratings: Block, row_factors: Array, column_factors: Array, matrix: Array) -> Array:
    block_factors = row_factors[ratings.row_slice]
    residuals = ratings.ratings - compute_pair_dots(block_factors, ratings.rows, column_factors, ratings.columns)
    return block_factors @ (column_factors.T @ matrix) + ratings.to_csr(residuals) @ matrix


def _compute_block_correlations(ratings: Block, row_factors: Array, column_factors: Array, centroids: Array) -> Array:
    return compute_pearson_correlations(ratings, row_factors[ratings.row_slice], column_factors, centroids)


MFXGB = Algorithm(MfxgbSettings, fit, needs_ratings=True)
