"""`mvfc` and `mvkfc`: multi-view collaborative filtering by fuzzy clustering (Huang, Zhou, Fei and Cui).

1. Each behavior v is a view, with a value x_vin in [0, 1] for item i and user n (`views`).
2. Cluster the items (`clustering`). With memberships μ, centers c, and view weights ω whose prior is π, minimize

       F = Σ_ik μ_ik^α d_ik − β Σ_v Σ_{k<l} ‖c_vk − c_vl‖² + γ Σ ω log(ω/π)      d_ik = Σ_vn ω_vin (x_vin − c_vkn)²

   by alternating

       c_vkn = (Σ_i μ_ik^α ω_vin x_vin − β Σ_{l≠k} c_vln) / (Σ_i μ_ik^α ω_vin − β (K − 1))
       ω_vin ∝ π_v exp(−Σ_k μ_ik^α (x_vin − c_vkn)² / γ)
       μ_ik  ∝ d_ik^(−1/(α − 1))

   `mvkfc` replaces each squared difference by 2σ²(1 − κ), with the Gaussian kernel κ = exp(−(x − c)²/2σ²).
3. The fused preference is q_ni = Σ_v ω_vin x_vin.
4. The similarity of two items is the cosine of their q, times their normalized co-occurrence. Each item is compared
   only with the members of its nearest clusters (`neighbors`).
5. The predicted preference is the similarity-weighted mean of the user's q. The sum ranks far better (`scorer`).

The formulas are reconstructed from the paper's prose. docs/mvfc.md lists where the defaults depart from it.
"""

from typing import NamedTuple

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS
from sparkcf.errors import UserError
from sparkcf.kernels.arrays import Array, find_in_sorted
from sparkcf.kernels.block import Block
from sparkcf.kernels.top_k import TopK
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.ials import select_most_active_users
from sparkcf.models.mvfc.clustering import Clustering, cluster_items, detect_collapse
from sparkcf.models.mvfc.neighbors import compute_compared_fraction, find_cluster_neighbors
from sparkcf.models.mvfc.scorer import CANDIDATE_COUNT, MvfcScorer
from sparkcf.models.mvfc.settings import MvfcSettings, MvkfcSettings
from sparkcf.models.mvfc.views import Views, compute_item_scales, get_behavior_view_names, normalize_block
from sparkcf.models.neighborhood.itemknn import ItemKnnScorer

MAX_DEFAULT_CLUSTERS = 25
# The weight of the baseline in the weighted mean of the neighbors' ratings.
RATING_DAMPING = 0.05
# A sum over neighbors grows with the history, so an unset `own` is this factor times √(mean history length).
SELF_WEIGHT_FACTOR = 0.2
# A centered preference smaller than this is rounding error, as for a user whose ratings are all equal.
MIN_CENTERED_PREFERENCE = 1e-6


def fit_mvfc(dataset: Dataset, settings: MvfcSettings, training: TrainingContext) -> MvfcScorer:
    """Run steps 1 to 4 on `dataset`. Raise UserError if the clustering collapses, unless `settings` allows that."""
    views = Views.from_dataset(dataset, settings)

    sample, sampled_users = select_most_active_users(views.matrix, settings.most_users)
    item_scales = compute_item_scales(sample, views.prior) if settings.scaled else None
    sample = sample.with_blocks(sample.by_user.map(normalize_block, item_scales))
    is_active = sample.statistics.degrees[ITEMS] > 0
    cluster_count = _choose_cluster_count(settings.clusters, int(is_active.sum()))
    clustering = cluster_items(sample, views.prior, cluster_count, settings, training.create_rng("clusters"))
    collapse_reason = detect_collapse(clustering.memberships[is_active])
    if collapse_reason and not settings.allow_collapse:
        raise UserError(
            f"the clustering collapsed: {collapse_reason}. "
            "Leave alpha, beta, gamma, scaled and start unset, or use itemknn."
        )

    fused = views.matrix.by_user.map(
        _fuse_views, clustering, sampled_users, item_scales, center=views.from_ratings
    ).cache()
    weight_sums = fused.sum(lambda block: block.weight_sums)
    mean_weights = weight_sums / weight_sums.sum() if weight_sums.any() else views.prior
    view_weights = dict(zip(views.names, mean_weights.tolist(), strict=True))

    searched_clusters = np.argsort(clustering.distances, axis=1, kind="stable")[:, : settings.searched]
    neighbors = find_cluster_neighbors(
        fused.map(lambda block: block.preferences),
        searched_clusters,
        user_count=dataset.users.count,
        neighbor_count=min(settings.neighbours, dataset.items.count),
        shrinkage=settings.shrinkage,
    )

    _record_notes(training, clustering, searched_clusters, view_weights=view_weights, collapse_reason=collapse_reason)
    if views.from_ratings:
        behavior_weights = [1.0]
    else:
        behavior_weights = [view_weights.get(name, 0) for name in get_behavior_view_names(dataset.feedback_rules)]
    self_weight = settings.own
    if self_weight is None:
        self_weight = SELF_WEIGHT_FACTOR * (views.matrix.statistics.entry_count / dataset.users.count) ** 0.5
    return MvfcScorer(
        memberships=clustering.memberships.astype(np.float32),
        neighbors=neighbors.columns,
        similarities=neighbors.scores,
        behavior_weights=np.array(behavior_weights, np.float32),
        self_weight=self_weight,
        uses_mean=settings.preference == "mean",
        rating_scorer=_fit_rating_scorer(dataset, neighbors, training) if dataset.has_ratings else None,
    )


def _choose_cluster_count(requested: int | None, active_item_count: int) -> int:
    """Return `requested`, or by default about √items / 2. K is at least 1, and at most the number of items."""
    default = min(MAX_DEFAULT_CLUSTERS, round(active_item_count**0.5 / 2))
    return max(min(requested or default, active_item_count), 1)


class _FusedBlock(NamedTuple):
    """The result of step 3 for a block of users."""

    preferences: Block
    weight_sums: Array
    """For each view, the sum of ω over the block's entries."""


def _fuse_views(
    block: Block, clustering: Clustering, sampled_users: Array, item_scales: Array | None, *, center: bool
) -> _FusedBlock:
    """Step 3. Users outside `sampled_users` have no centers, so ω is the prior. `center` subtracts user means."""
    sample_indices = find_in_sorted(sampled_users, np.arange(block.row_slice.start, block.row_slice.stop))
    is_sampled = sample_indices >= 0
    sampled_rows = np.flatnonzero(is_sampled)
    view_weights = np.tile(clustering.objective.prior, (len(block.columns), 1))
    view_weights[is_sampled[block.rows]] = clustering.objective.compute_entry_view_weights(
        normalize_block(block.take_rows(sampled_rows), item_scales),
        clustering.centers[sample_indices[sampled_rows]],
        clustering.membership_weights,
    )
    preferences = (view_weights * block.arrays["views"]).sum(axis=1)
    if center:
        user_means = block.sum_rows(preferences) / np.maximum(block.row_degrees, 1)
        preferences -= user_means[block.rows]
        preferences[np.abs(preferences) < MIN_CENTERED_PREFERENCE] = 0
    return _FusedBlock(block.with_arrays(value=preferences.astype(np.float32)), view_weights.sum(axis=0))


def _fit_rating_scorer(dataset: Dataset, neighbors: TopK, training: TrainingContext) -> ItemKnnScorer:
    baseline = training.fit("baseline", dataset)
    return ItemKnnScorer(
        first_stage=baseline,
        candidate_count=CANDIDATE_COUNT,
        baseline=baseline,
        neighbors=neighbors.columns,
        similarities=neighbors.scores,
        damping=RATING_DAMPING,
    )


def _record_notes(
    training: TrainingContext,
    clustering: Clustering,
    searched_clusters: Array,
    *,
    view_weights: dict[str, float],
    collapse_reason: str | None,
) -> None:
    """Record the clustering's diagnostics for model.json, and the lines of the printed summary."""
    cluster_count = clustering.memberships.shape[1]
    cluster_sizes = np.bincount(searched_clusters[:, 0], minlength=cluster_count)
    compared_fraction = compute_compared_fraction(searched_clusters)
    summary = [
        f"Clusters: {cluster_count}, the largest with {cluster_sizes.max() / cluster_sizes.sum():.1%} of the items; "
        f"{compared_fraction:.1%} of item pairs compared"
    ]
    if collapse_reason:
        summary.append(f"  collapsed: {collapse_reason}")
    summary += [f"  weight of {name}: {weight:.3f}" for name, weight in view_weights.items()]
    training.notes.update(
        curve=clustering.objective_values,
        curve_of="the clustering objective",
        alpha=clustering.alpha,
        collapsed=bool(collapse_reason),
        cluster_sizes=cluster_sizes.tolist(),
        view_weights={name: round(weight, 4) for name, weight in view_weights.items()},
        pairs_compared=round(compared_fraction, 4),
        summary=summary,
    )


MVFC = Algorithm(MvfcSettings, fit_mvfc)
MVKFC = Algorithm(MvkfcSettings, fit_mvfc)
