"""The ranker's per-item features: popularity, behavior and conversion rates, and trends."""

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block

# The half-lives of recent popularity and of recent interest, as fractions of the events' time span.
HALF_LIFE_FRACTIONS = (1 / 64, 1 / 12)
# An item's rates are smoothed as if it had this many more interactions at the global rates.
RATE_PRIOR_COUNT = 3
# The column of `compute_item_features` that holds an item's fraction of all positive interactions.
POPULARITY_COLUMN = 0
EPSILON = 1e-9


def compute_item_features(dataset: Dataset, last_timestamp: float | None, time_span: float) -> Array:
    """Return items × features: the popularity, then the rates relative to those of the average item.

    The features are fractions and rates, because those have the same scale in a fold as in the whole dataset.

    Args:
        dataset: The training events.
        last_timestamp: The time from which ages are measured, or None if the events have no timestamps.
        time_span: The seconds that `HALF_LIFE_FRACTIONS` are fractions of.
    """
    feedback_rules = dataset.feedback_rules
    totals = dataset.events.sum(_compute_item_totals, feedback_rules, last_timestamp, time_span)
    interaction_counts = totals[:, :1]
    other_totals = totals[:, 1:]
    popularity = interaction_counts / max(interaction_counts.sum(), EPSILON)

    global_rates = other_totals.sum(axis=0) / max(interaction_counts.sum(), 1)
    rates = (other_totals + global_rates * RATE_PRIOR_COUNT) / (interaction_counts + RATE_PRIOR_COUNT)
    rates /= np.maximum(rates.mean(axis=0), EPSILON)
    features = [popularity, rates]
    if len(feedback_rules.behaviors) > 1:
        features.append(_compute_conversion_lift(dataset))
    return np.column_stack(features)


def mark_conversions(interactions: Block, feedback_rules: FeedbackRules) -> tuple[Array, Array]:
    """Mark the pairs in which another behavior, such as a view, did or could lead to the target behavior.

    Args:
        interactions: Positive interactions, with their behavior counts.
        feedback_rules: Names the target behavior.

    Returns:
        The mask of conversions, which have both the target and another behavior, and the mask of opportunities,
        which have another behavior.
    """
    counts = interactions.behavior_counts
    is_opportunity = np.delete(counts, feedback_rules.target_index, axis=1).sum(axis=1) > 0
    is_conversion = is_opportunity & (counts[:, feedback_rules.target_index] > 0)
    return is_conversion, is_opportunity


def _compute_conversion_lift(dataset: Dataset) -> Array:
    """Return each item's smoothed ratio of its conversions to those expected at the global conversion rate."""
    conversions, opportunities = dataset.events.sum(_count_item_conversions, dataset.feedback_rules)
    global_rate = (conversions.sum() + 1) / (opportunities.sum() + 1)
    return (conversions + 1) / (opportunities * global_rate + 1)


def _count_item_conversions(events: Block, feedback_rules: FeedbackRules) -> tuple[Array, Array]:
    """Return each item's numbers of conversions and of opportunities."""
    interactions = feedback_rules.select_positive(events)
    is_conversion, is_opportunity = mark_conversions(interactions, feedback_rules)
    return interactions.sum_columns(is_conversion), interactions.sum_columns(is_opportunity)


def _compute_item_totals(
    events: Block, feedback_rules: FeedbackRules, last_timestamp: float | None, time_span: float
) -> Array:
    """Return items × totals: positive interactions, those by behavior, conversions, all pairs, and decayed sums."""
    interactions = feedback_rules.select_positive(events)
    totals = [interactions.sum_columns()]
    if len(feedback_rules.behaviors) > 1:
        totals += [interactions.sum_columns(counts > 0) for counts in interactions.behavior_counts.T]
        is_conversion, _ = mark_conversions(interactions, feedback_rules)
        totals.append(interactions.sum_columns(is_conversion))
    if feedback_rules.positive_threshold is not None:
        totals.append(events.sum_columns(events.mark_pair_starts()))
    if last_timestamp is not None:
        for fraction in HALF_LIFE_FRACTIONS:
            decay = np.exp2((interactions.timestamps - last_timestamp) / (fraction * time_span))
            totals.append(interactions.sum_columns(interactions.strengths * decay))
    return np.column_stack(totals).astype(np.float64)
