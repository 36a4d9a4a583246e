"""The hierarchical prior of the user rows or of the item rows. A row holds the factors and, last, the bias.

    row ~ N(Bᵀ x, Σ)

The features x are the SVD components of the row's rating pattern, its degree, and its attributes. The coefficients B,
the covariance Σ and the shrinkage of each group of features are sampled too.
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from sparkcf.data.attributes import EntityTable
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.svd import compute_gram_matrix, compute_truncated_svd
from sparkcf.models.bayes.relaxation import compute_overrelaxed_sample

# The SVD components are split into groups at these indices. Each group has its own shrinkage, because the leading
# components are the most informative.
COMPONENT_GROUP_BOUNDS = (4, 16, 64)
DEGREE_GROUP = len(COMPONENT_GROUP_BOUNDS) + 1
ATTRIBUTE_GROUP = DEGREE_GROUP + 1
# The powers 0, 1 and 2 of the standardized log degree. Power 0 is the intercept.
DEGREE_FEATURE_COUNT = 3

# Bounds ratings × components, which is the time of the SVD.
MAX_SVD_COST = 600_000_000
# Bounds (users + items) × components, which is the memory of the features.
MAX_FEATURE_VALUES = 50_000_000
# Those bounds always allow this many components.
MIN_COMPONENT_LIMIT = 16
SVD_ITERATIONS = 3

INITIAL_PRECISION = 10
# This fraction of the Gram matrix's diagonal is added to keep it positive definite.
RELATIVE_JITTER = 1e-6
# The Gamma hyperprior of each group's shrinkage.
SHRINKAGE_PRIOR_SHAPE = 0.5
SHRINKAGE_PRIOR_RATE = 0.5


def compute_pattern_components(
    ratings: DistributedMatrix, max_component_count: int, rng: np.random.Generator
) -> list[Array]:
    """Compute the leading SVD components of the binary matrix of which cells are rated.

    Args:
        ratings: The rating matrix. Its values are ignored.
        max_component_count: The number of components, unless the time and memory bounds allow fewer.
        rng: Initializes the SVD.

    Returns:
        Users × components and items × components: U diag(s) of the matrix with that axis scaled by degree^-½.
    """
    time_bound = MAX_SVD_COST // ratings.statistics.entry_count
    memory_bound = MAX_FEATURE_VALUES // sum(ratings.shape)
    affordable_count = max(MIN_COMPONENT_LIMIT, min(time_bound, memory_bound))
    component_count = min(max_component_count, affordable_count, *ratings.shape)
    if not component_count:
        return [np.zeros((row_count, 0), np.float32) for row_count in ratings.shape]
    return [_compute_axis_components(ratings, axis, component_count, rng) for axis in (USERS, ITEMS)]


class RowPrior:
    """The current sample of the prior's parameters for one axis.

    Args:
        entities: The users or the items, with their attributes.
        degrees: The number of ratings of each training row.
        components: Training rows × components, from `compute_pattern_components`.
        row_size: The rank, plus 1 for the bias.

    Attributes:
        coefficients: B, as features × `row_size`. The dense features come before the attributes.
        covariance_root: A matrix L with L Lᵀ = Σ.
        shrinkages: For each group of features, the prior precision of its coefficients relative to Σ⁻¹.
    """

    def __init__(self, entities: EntityTable, degrees: Array, components: Array, row_size: int) -> None:
        component_count = components.shape[1]
        degree_features = _build_degree_features(degrees)
        self._dense_features = np.hstack([components, degree_features[:-1]], dtype=np.float32)
        self._cold_dense_features = np.concatenate([np.zeros(component_count), degree_features[-1]]).astype(np.float32)

        attributes = entities.attributes.to_regression_features()
        self._attributes = attributes[: entities.count]
        # An unknown id has the mean attributes.
        mean_attributes = sp.csr_array(self._attributes.mean(axis=0)[None])
        self._cold_attributes = sp.vstack([attributes[entities.count :], mean_attributes], format="csr")

        self._feature_groups = _group_features(component_count, attributes.shape[1])
        cross_products = self._attributes.T @ self._dense_features
        self._gram_matrix = np.block(
            [
                [compute_gram_matrix(self._dense_features), cross_products.T],
                [cross_products, (self._attributes.T @ self._attributes).toarray()],
            ]
        )
        self.shrinkages = np.ones(self._feature_groups.max() + 1)
        self.coefficients = np.zeros((len(self._feature_groups), row_size), np.float32)
        self.covariance_root = np.eye(row_size, dtype=np.float32) / np.float32(np.sqrt(INITIAL_PRECISION))

    @property
    def cold_row_count(self) -> int:
        """The number of ids that have attributes and no events, plus 1 for an unknown id."""
        return self._cold_attributes.shape[0]

    def sample_centers(self, previous_rows: Array, rng: np.random.Generator) -> Array:
        """Return one draw from the prior for each training row, over-relaxed against `previous_rows`."""
        dense_coefficients, attribute_coefficients = self._split_coefficients()
        row_count, row_size = previous_rows.shape
        noise = rng.standard_normal((row_count, row_size), np.float32) @ self.covariance_root.T
        means = self._dense_features @ dense_coefficients
        if len(attribute_coefficients):
            means = means + self._attributes @ attribute_coefficients
        return compute_overrelaxed_sample(means, previous_rows, noise)

    def compute_cold_means(self) -> Array:
        """Return the prior mean of each id that has only attributes and, last, of an unknown id."""
        dense_coefficients, attribute_coefficients = self._split_coefficients()
        means = self._cold_dense_features @ dense_coefficients + self._cold_attributes @ attribute_coefficients
        return means.astype(np.float32)

    def sample_parameters(self, rows: Array, rng: np.random.Generator) -> None:
        """Given the training `rows`, sample Σ with B integrated out, then B, then each group's shrinkage."""
        row_size = rows.shape[1]
        penalties = self.shrinkages[self._feature_groups] + RELATIVE_JITTER * np.diag(self._gram_matrix)
        gram_factor = scipy.linalg.cholesky(self._gram_matrix + np.diag(penalties), check_finite=False)
        moments = np.vstack([self._dense_features.T @ rows, self._attributes.T @ rows])
        whitened_moments = scipy.linalg.solve_triangular(gram_factor, moments, trans="T", check_finite=False)

        scatter = compute_gram_matrix(rows) - whitened_moments.T @ whitened_moments + np.eye(row_size)
        covariance_root = _sample_inverse_wishart_root(scatter, len(rows) + row_size, rng)

        noise = rng.standard_normal(whitened_moments.shape) @ covariance_root.T
        coefficients = scipy.linalg.solve_triangular(gram_factor, whitened_moments + noise, check_finite=False)

        squared_norms = (np.linalg.solve(covariance_root, coefficients.T) ** 2).sum(axis=0)
        shapes = SHRINKAGE_PRIOR_SHAPE + np.bincount(self._feature_groups) * row_size / 2
        rates = SHRINKAGE_PRIOR_RATE + np.bincount(self._feature_groups, squared_norms) / 2
        self.shrinkages = rng.gamma(shapes, 1 / rates)
        self.covariance_root = covariance_root.astype(np.float32)
        self.coefficients = coefficients.astype(np.float32)

    def _split_coefficients(self) -> tuple[Array, Array]:
        """Return the coefficients of the dense features and those of the attributes."""
        dense_count = self._dense_features.shape[1]
        return self.coefficients[:dense_count], self.coefficients[dense_count:]


def _compute_axis_components(
    ratings: DistributedMatrix, axis: int, component_count: int, rng: np.random.Generator
) -> Array:
    other_axis = 1 - axis
    row_scales = (np.maximum(ratings.statistics.degrees[axis], 1) ** -0.5).astype(np.float32)[:, None]

    def multiply(matrix: Array) -> Array:
        return row_scales * ratings.get_blocks(axis).stack(_multiply_pattern, matrix)

    def multiply_transposed(matrix: Array) -> Array:
        return ratings.get_blocks(other_axis).stack(_multiply_pattern, row_scales * matrix)

    initial_vectors = rng.standard_normal((ratings.shape[other_axis], component_count), np.float32)
    left_vectors, singular_values, _ = compute_truncated_svd(
        multiply, multiply_transposed, initial_vectors, iterations=SVD_ITERATIONS
    )
    return left_vectors * singular_values


def _multiply_pattern(ratings: Block, matrix: Array) -> Array:
    return ratings.to_indicator_matrix() @ matrix


def _build_degree_features(degrees: Array) -> Array:
    """Return the powers of each row's standardized log degree and, last, those of a row with no ratings."""
    rated_log_degrees = np.log1p(degrees[degrees > 0])
    # A row with no ratings gets the lowest observed degree, so that the polynomial is not extrapolated.
    log_degrees = np.log1p(np.append(degrees, np.int64(0))).clip(rated_log_degrees.min())
    standardized = (log_degrees - rated_log_degrees.mean()) / (rated_log_degrees.std() or 1)
    return standardized[:, None] ** np.arange(DEGREE_FEATURE_COUNT)


def _group_features(component_count: int, attribute_count: int) -> Array:
    """Return each feature's shrinkage group. The non-empty groups are numbered consecutively from 0."""
    groups = [
        np.searchsorted(COMPONENT_GROUP_BOUNDS, np.arange(component_count), side="right"),
        np.full(DEGREE_FEATURE_COUNT, DEGREE_GROUP),
        np.full(attribute_count, ATTRIBUTE_GROUP),
    ]
    _, group_indices = np.unique(np.concatenate(groups), return_inverse=True)
    return group_indices


def _sample_inverse_wishart_root(scatter: Array, degrees_of_freedom: int, rng: np.random.Generator) -> Array:
    """Return L such that L Lᵀ is a draw from the inverse Wishart distribution with the scale matrix `scatter`."""
    size = len(scatter)
    scatter_factor = np.linalg.cholesky(scatter)
    # Bartlett decomposition: with S Sᵀ = scatter, the precision is S⁻ᵀ A Aᵀ S⁻¹, so S A⁻ᵀ is a root of the covariance.
    bartlett_factor = np.tril(rng.standard_normal((size, size)), -1)
    bartlett_factor[np.diag_indices(size)] = np.sqrt(rng.chisquare(degrees_of_freedom - np.arange(size)))
    return scipy.linalg.solve_triangular(bartlett_factor, scatter_factor.T, lower=True, check_finite=False).T
