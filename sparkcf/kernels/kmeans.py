"""k-means clustering of dense points."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from sparkcf.kernels.arrays import Array, split_range

# Larger inputs are subsampled, because the centers converge on far fewer points.
MAX_POINTS = 50_000
POINT_BATCH_SIZE = 8192
# Replaces the infinite distances before the first center, so that it is drawn uniformly.
MAX_SQUARED_DISTANCE = 1e30


def fit_kmeans(points: Array, cluster_count: int, rng: np.random.Generator, iterations: int = 20) -> Array:
    """Return the cluster centers, by Lloyd's algorithm with k-means++ initialization.

    Args:
        points: Shape (point_count, dimension). If there are at most `cluster_count`, they are the centers.
        cluster_count: The number of centers.
        rng: The source of randomness for subsampling and initialization.
        iterations: The number of iterations.
    """
    if len(points) <= cluster_count:
        return points
    if len(points) > MAX_POINTS:
        points = points[rng.choice(len(points), MAX_POINTS, replace=False)]

    initial_centers = _initialize_centers(points, cluster_count, rng)
    # An empty cluster keeps its center, so SciPy's warning about it needs no action.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        centers, _ = kmeans2(points, initial_centers, iter=iterations, minit="matrix")
    return np.asarray(centers)


def assign_clusters(points: Array, centers: Array) -> Array:
    """For each row of `points`, return the index of the nearest row of `centers` by Euclidean distance."""
    # Far from the origin, rounding errors would exceed the differences between the centers.
    origin = centers.mean(axis=0)
    labels = [vq(points[batch] - origin, centers - origin)[0] for batch in split_range(len(points), POINT_BATCH_SIZE)]
    return np.concatenate(labels)


def _initialize_centers(points: Array, cluster_count: int, rng: np.random.Generator) -> Array:
    """Draw each center with probability proportional to its squared distance from the previous ones (k-means++).

    SciPy's own `minit="++"` takes time quadratic in `cluster_count`.
    """
    centers = np.empty((cluster_count, points.shape[1]), points.dtype)
    squared_distances = np.full(len(points), np.inf)
    for cluster_index in range(cluster_count):
        # The argmax of weight / Exp(1) is a weighted draw, and rounding in the weights rarely changes it.
        weights = np.minimum(squared_distances, MAX_SQUARED_DISTANCE)
        center = points[np.argmax(weights / rng.exponential(size=len(points)))]
        centers[cluster_index] = center
        squared_distances = np.minimum(squared_distances, ((points - center) ** 2).sum(axis=1))
    return centers
