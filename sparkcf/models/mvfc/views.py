"""Step 1 of MVFC: the views x_v of the events, and their normalization.

Each behavior is a view, with count / (count + 1) as its value. For rating data, see `rating_views`.
"""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import DistributedMatrix
from sparkcf.data.feedback import FeedbackRules
from sparkcf.errors import UserError
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.models.mvfc.rating_views import build_rating_views
from sparkcf.models.mvfc.settings import MvfcSettings

# The prior weight of promptness, relative to that of the rating, which is more informative of a preference.
PROMPTNESS_WEIGHT = 0.25


@dataclass(frozen=True)
class Views:
    """The values of every view, for each (user, item) pair that has any."""

    matrix: DistributedMatrix
    """Each block's array `views` is entries × views, in [0, 1]. Its values are their mean, weighted by `prior`."""
    names: tuple[str, ...]
    prior: Array
    """Each view's prior weight. They sum to 1."""
    from_ratings: bool
    """Whether the views come from ratings, which can be centered, rather than from counts."""

    @staticmethod
    def from_dataset(dataset: Dataset, settings: MvfcSettings) -> Views:
        """Build and cache the views of `dataset` that `settings` selects."""
        from_ratings = dataset.has_ratings and not dataset.schema.has_behaviors and dataset.ratings.statistics.std > 0
        if from_ratings:
            weights = {"rating": 1.0}
            if dataset.has_timestamps:
                weights["promptness"] = PROMPTNESS_WEIGHT
            target_view = "rating"
            blocks = build_rating_views(dataset, settings.release)
        else:
            feedback_rules = dataset.feedback_rules
            behavior_views = get_behavior_view_names(feedback_rules)
            weights = dict(zip(behavior_views, feedback_rules.weights, strict=True))
            target_view = behavior_views[feedback_rules.target_index]
            blocks = dataset.events.map(_compute_behavior_views, feedback_rules)

        names = _select_view_names([name for name, weight in weights.items() if weight > 0], target_view, settings)
        prior = np.array([weights[name] if settings.prior == "learned" else 1.0 for name in names])
        prior /= prior.sum()
        view_indices = [list(weights).index(name) for name in names]
        blocks = blocks.map(_select_views, view_indices, prior).cache()
        return Views(DistributedMatrix(blocks, dataset.shape, dataset.config.blocks), names, prior, from_ratings)


def get_behavior_view_names(feedback_rules: FeedbackRules) -> list[str]:
    """Return the view name of each behavior in `feedback_rules`. Data without behaviors has one view, "events"."""
    return [behavior or "events" for behavior in feedback_rules.behaviors]


def saturate_counts(counts: Array) -> Array:
    """Map `counts` to [0, 1)."""
    return counts / (counts + np.float32(1))


def _compute_behavior_views(events: Block, feedback_rules: FeedbackRules) -> Block:
    interactions = feedback_rules.select_positive(events)
    return interactions.with_arrays(views=saturate_counts(interactions.behavior_counts))


def _select_view_names(available: list[str], target_view: str, settings: MvfcSettings) -> tuple[str, ...]:
    """Validate `settings.views`, or choose its default."""
    requested = tuple(dict.fromkeys(name.strip().lower() for name in settings.views))
    for name in requested:
        if name not in available:
            raise UserError(f"the data has no view '{name}': its views are {', '.join(available)}.")
    if requested:
        return requested
    if settings.clustering != "multiview" and target_view in available:
        return (target_view,)
    if not available:
        raise UserError("events.weights gives every behavior a weight of 0, which leaves no view to cluster.")
    return tuple(available)


def _select_views(block: Block, view_indices: list[int], prior: Array) -> Block:
    """Keep the views at `view_indices`, and drop the entries that are 0 in all of them."""
    views = block.arrays["views"][:, view_indices].astype(np.float32, order="C")
    return block.with_arrays(value=(views @ prior).astype(np.float32), views=views).filter(views.sum(axis=1) > 0)


def normalize_block(block: Block, item_scales: Array | None) -> Block:
    """Scale each entry of `block` by its user's degree^-½ and by `item_scales`. None disables both."""
    if item_scales is None:
        return block
    scales = (block.row_degrees[block.rows] ** -0.5 * item_scales[block.columns]).astype(np.float32)
    return block.with_arrays(value=block.values * scales, views=block.arrays["views"] * scales[:, None])


def compute_item_scales(matrix: DistributedMatrix, prior: Array) -> Array:
    """Return the scales with which `normalize_block` gives each item of `matrix` a `prior`-weighted norm of 1."""
    squared_norms = matrix.by_user.sum(_sum_squared_item_norms, prior)
    return np.where(squared_norms > 0, squared_norms, 1) ** -0.5


def _sum_squared_item_norms(block: Block, prior: Array) -> Array:
    views = normalize_block(block, np.ones(block.column_count)).arrays["views"]
    return block.sum_columns(views**2 @ prior)
