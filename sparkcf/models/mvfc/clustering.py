"""Step 2 of MVFC: the distributed clustering iteration, and the check for a collapsed result.

The user blocks update the centers. The item blocks then give the distances, from which the driver computes the
memberships. `kernels.fuzzy_clustering` implements the updates.
"""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.kernels.arrays import Array, normalize_rows
from sparkcf.kernels.block import Block
from sparkcf.kernels.fuzzy_clustering import FuzzyObjective, compute_memberships, find_fuzziness_exponent
from sparkcf.kernels.kmeans import assign_clusters, fit_kmeans
from sparkcf.kernels.svd import compute_truncated_svd
from sparkcf.models.mvfc.settings import MvfcSettings, MvkfcSettings
from sparkcf.progress import iterate_with_progress

INITIAL_SVD_RANK = 64
INITIAL_SVD_ITERATIONS = 4
# An unset α is chosen so that an item's largest membership has this mean in the first iteration.
INITIAL_TOP_MEMBERSHIP = 0.99
# Each iteration moves the centers closer together, which flattens the memberships further. So with an unset α, the
# iteration stops once that mean is less than this.
MIN_TOP_MEMBERSHIP = 0.9
# The clustering has collapsed if one cluster has more than this fraction of the items,
MAX_CLUSTER_FRACTION = 0.9
# or if the mean top membership is less than this fraction of the way from 1/K to 1.
MIN_MEMBERSHIP_MARGIN = 0.05
# With fewer items, one large cluster may be correct.
MIN_ITEMS_FOR_COLLAPSE_CHECK = 100


@dataclass(frozen=True, kw_only=True)
class Clustering:
    """The state after the last iteration."""

    objective: FuzzyObjective
    alpha: float
    distances: Array
    """d, as items × clusters."""
    memberships: Array
    """μ, as items × clusters."""
    membership_weights: Array
    """μ^α, with zeros for an item that has no entries."""
    centers: Array
    """c, as users × views × clusters."""
    objective_values: list[float]
    """F after each iteration."""


def cluster_items(
    matrix: DistributedMatrix, prior: Array, cluster_count: int, settings: MvfcSettings, rng: np.random.Generator
) -> Clustering:
    """Alternate the updates until the objective converges.

    Args:
        matrix: Users × items, with the array `views`.
        prior: Each view's prior weight.
        cluster_count: K.
        settings: The objective's parameters, the initialization and the stopping rule.
        rng: Initializes the clusters.
    """
    objective = _build_objective(matrix, prior, settings)
    alpha = 1.0 if settings.clustering == "kmeans" else settings.alpha
    # Items with no entries get weight 0: they carry no information, and many of them would form their own cluster.
    is_active = matrix.statistics.degrees[ITEMS] > 0
    initial_clusters = _initialize_clusters(matrix, cluster_count, settings, rng)
    membership_weights = (np.eye(cluster_count)[initial_clusters] * is_active[:, None]).astype(np.float32)
    centers = np.zeros((matrix.shape[USERS], len(prior), cluster_count), np.float32)
    # The other terms depend on the previous centers, so the first update computes plain means.
    center_objective = _build_c_means_objective(prior)
    objective_values = []
    for _ in iterate_with_progress("clusters", settings.iterations):
        centers = matrix.by_user.stack(center_objective.update_centers, centers, membership_weights)
        center_objective = objective
        distances, entropies = matrix.by_item.stack(objective.compute_distance_corrections, centers, membership_weights)
        distances += objective.compute_empty_distances(centers)
        if alpha is None:
            active_distances = distances[is_active] if is_active.any() else distances
            alpha = find_fuzziness_exponent(active_distances, INITIAL_TOP_MEMBERSHIP)
        memberships = compute_memberships(distances, alpha) * is_active[:, None]
        membership_weights = (memberships**alpha).astype(np.float32)

        objective_values.append(objective.compute_value(distances, membership_weights, float(entropies.sum()), centers))
        if _has_converged(objective_values, settings.tolerance):
            break
        if settings.alpha is None and memberships.max(axis=1).sum() < MIN_TOP_MEMBERSHIP * is_active.sum():
            break
    assert alpha is not None
    return Clustering(
        objective=objective,
        alpha=alpha,
        distances=distances,
        memberships=compute_memberships(distances, alpha),
        membership_weights=membership_weights,
        centers=centers,
        objective_values=objective_values,
    )


def detect_collapse(memberships: Array) -> str | None:
    """Describe how `memberships` (items × clusters) are degenerate, or return None if they are not."""
    item_count, cluster_count = memberships.shape
    if cluster_count == 1 or item_count < MIN_ITEMS_FOR_COLLAPSE_CHECK:
        return None
    uniform = 1 / cluster_count
    top_membership = memberships.max(axis=1).mean()
    if top_membership < uniform + MIN_MEMBERSHIP_MARGIN * (1 - uniform):
        return f"the mean top membership is {top_membership:.3f}, and uniform memberships give {uniform:.3f}"
    largest_fraction = np.bincount(memberships.argmax(axis=1)).max() / item_count
    if largest_fraction > MAX_CLUSTER_FRACTION:
        return f"one of {cluster_count} clusters has {largest_fraction:.0%} of the items"
    return None


def _has_converged(values: list[float], tolerance: float) -> bool:
    return len(values) > 1 and abs(values[-1] - values[-2]) < tolerance * abs(values[-1])


def _build_c_means_objective(prior: Array) -> FuzzyObjective:
    """Return the objective of fuzzy c-means: no separation term, fixed view weights and no kernel."""
    return FuzzyObjective(prior, beta=0.0, gamma=np.inf, sigma=None)


def _build_objective(matrix: DistributedMatrix, prior: Array, settings: MvfcSettings) -> FuzzyObjective:
    """With `settings.scaled`, γ and σ² are relative to the mean square of the nonzero values."""
    if settings.clustering != "multiview":
        return _build_c_means_objective(prior)
    square_sum, nonzero_count = matrix.by_user.sum(_sum_squares)
    scale = square_sum / nonzero_count if settings.scaled and nonzero_count else 1.0
    sigma = settings.sigma * scale**0.5 if isinstance(settings, MvkfcSettings) else None
    return FuzzyObjective(prior, beta=settings.beta, gamma=settings.gamma * scale, sigma=sigma)


def _sum_squares(block: Block) -> tuple[float, int]:
    """Return the sum of the squared view values, and the number that are nonzero."""
    views = block.arrays["views"]
    return float(np.square(views, dtype=np.float64).sum()), int(np.count_nonzero(views))


def _initialize_clusters(
    matrix: DistributedMatrix, cluster_count: int, settings: MvfcSettings, rng: np.random.Generator
) -> Array:
    """Return each item's initial cluster: random, or from k-means on its SVD embedding."""
    item_count = matrix.shape[ITEMS]
    is_active = matrix.statistics.degrees[ITEMS] > 0
    if settings.start == "random" or not is_active.any():
        return rng.permutation(item_count) % cluster_count
    initial = rng.standard_normal((item_count, min(INITIAL_SVD_RANK, *matrix.shape)))
    _, singular_values, item_vectors = compute_truncated_svd(
        matrix.multiply, matrix.multiply_transposed, initial, INITIAL_SVD_ITERATIONS
    )
    embeddings = normalize_rows(item_vectors * singular_values)
    return assign_clusters(embeddings, fit_kmeans(embeddings[is_active], cluster_count, rng))
