"""Derive ratings, positive interactions and seen items from a block of events.

A pair is one (user, item) combination. The events of a pair are adjacent in a block.
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sparkcf.errors import UserError
from sparkcf.io.readers.behavior_names import is_cancellation_name, is_negative_name, is_target_name
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.entry_arrays import BEHAVIOR_COUNTS_KEY, TIMESTAMP_KEY, VALUE_KEY
from sparkcf.progress import logger
from sparkcf.settings.feedback import EventSettings

# The behavior names of an input that has no behavior column.
UNNAMED_BEHAVIORS = ("",)
MIN_LEARNED_WEIGHT = 0.05
WEIGHT_DECIMALS = 3
# Counts by pair and behavior saturate at the maximum of their dtype.
MAX_BEHAVIOR_COUNT = np.iinfo(np.uint16).max
# An unknown name with at least this `difflib` similarity to a known behavior is treated as a typo.
MIN_TYPO_SIMILARITY = 0.75


def select_ratings(events: Block) -> Block:
    """Return one entry for each rated pair of `events`: its latest rating, or the mean of those tied for latest."""
    if np.isnan(events.ratings).any():
        events = events.filter(~np.isnan(events.ratings))
    return merge_repeated_pairs(events)


def merge_repeated_pairs(events: Block, add_values: bool = False) -> Block:
    """Return one entry for each pair, with its rating and its latest timestamp. An unrated pair has the rating NaN.

    Args:
        events: Events that have ratings.
        add_values: Whether the ratings are amounts, which are summed. Otherwise the latest rating is used, and ties
            are averaged.
    """
    events = events.with_arrays(
        **{key: events.arrays[key] for key in (VALUE_KEY, TIMESTAMP_KEY) if key in events.arrays}
    )
    is_pair_start = events.mark_pair_starts()
    if is_pair_start.all():
        return events
    pair_indices = np.cumsum(is_pair_start) - 1
    pair_starts = np.flatnonzero(is_pair_start)
    is_used = ~np.isnan(events.ratings)
    arrays = {}
    if events.has_timestamps:
        arrays[TIMESTAMP_KEY] = np.maximum.reduceat(events.timestamps, pair_starts)
        if not add_values:
            last_rating_times = _find_last_times(events, is_used, pair_starts)
            is_used &= events.timestamps == last_rating_times[pair_indices]
    sums = np.bincount(pair_indices, np.where(is_used, events.ratings, 0))
    counts = np.bincount(pair_indices, is_used)
    values = sums if add_values else sums / np.maximum(counts, 1)
    arrays[VALUE_KEY] = np.where(counts > 0, values, np.nan).astype(np.float32)
    return events.filter(is_pair_start).with_arrays(**arrays)


@stored("meaning")
@dataclass(frozen=True)
class FeedbackRules:
    """The `events.*` settings, resolved against the behaviors and the ratings of a dataset.

    Attributes:
        behaviors: The name of each behavior index, or UNNAMED_BEHAVIORS.
        target_index: The index of the behavior to predict.
        seen_indices: The indices of the behaviors that exclude an item from the user's list.
        cancel_indices: The indices of the behaviors that cancel a target event.
        weights: The weight of each behavior in a pair's strength.
        positive_threshold: The minimum rating that is positive feedback, or None for no threshold.
        rated_is_seen: Whether a rating excludes the item, regardless of its event's behavior.
        unrated_values: The sentinel values of the rating column that mark an event with no rating.
        median_amount: Set if the rating column holds amounts, such as play counts. This amount has the strength 1.
    """

    behaviors: tuple[str, ...]
    target_index: int = field(metadata={"stored_name": "target"})
    seen_indices: tuple[int, ...] = field(metadata={"stored_name": "seen"})
    cancel_indices: tuple[int, ...] = field(metadata={"stored_name": "cancels"})
    weights: tuple[float, ...]
    positive_threshold: float | None = field(metadata={"stored_name": "liked"})
    rated_is_seen: bool = True
    unrated_values: tuple[float, ...] = field(default=(), metadata={"omit_default": True})
    median_amount: float | None = field(default=None, metadata={"omit_default": True})

    @staticmethod
    def from_settings(behaviors: tuple[str, ...], settings: EventSettings) -> FeedbackRules:
        """Resolve the names in `settings` to indices into `behaviors`. Weights are 1 until `with_learned_weights`."""
        target = _find_target(behaviors, settings)
        cancel_names = _get_cancel_names(behaviors, target, settings)
        behaviors = _add_absent_cancellations(behaviors, cancel_names)
        cancels = _find_behavior_indices(behaviors, cancel_names, "events.cancels")
        if target in cancels:
            raise UserError(f"events.cancels names the target behavior, '{behaviors[target]}'.")
        _validate_behavior_names(behaviors, tuple(settings.weights), "events.weights")
        rules = FeedbackRules(
            behaviors=behaviors,
            target_index=target,
            seen_indices=(target,),
            cancel_indices=cancels,
            weights=(1.0,) * len(behaviors),
            positive_threshold=settings.liked,
        )
        return rules.with_seen_behaviors(settings.seen)

    def with_seen_behaviors(self, seen: tuple[str, ...] | None) -> FeedbackRules:
        """Return rules in which the behaviors named in `seen`, and no rating, exclude an item. None changes nothing."""
        if seen is None:
            return self
        return replace(
            self, seen_indices=_find_behavior_indices(self.behaviors, seen, "events.seen"), rated_is_seen=False
        )

    def with_learned_weights(
        self, pair_counts: Array, conversion_counts: Array, settings: EventSettings
    ) -> FeedbackRules:
        """Return rules that weight each behavior by the square root of its smoothed conversion rate to the target.

        The target has the weight 1, and negative behaviors and cancellations have the weight 0.

        Args:
            pair_counts: Shape (behaviors,): the number of pairs that have each behavior.
            conversion_counts: Shape (behaviors,): the number of those pairs that also have the target behavior.
            settings: Its `weights` override all weights except those of cancellations.
        """
        conversion_rates = (conversion_counts + 1) / (pair_counts + 2)
        weights = np.clip(np.sqrt(conversion_rates), MIN_LEARNED_WEIGHT, 1).round(WEIGHT_DECIMALS)
        weights[[is_negative_name(name) for name in self.behaviors]] = 0
        weights[self.target_index] = 1
        overridden_indices = _find_behavior_indices(self.behaviors, tuple(settings.weights), "events.weights")
        weights[list(overridden_indices)] = list(settings.weights.values())
        weights[list(self.cancel_indices)] = 0
        return replace(self, weights=tuple(weights.tolist()))

    def get_behavior_indices(self, events: Block) -> Array:
        """Return the behavior index of each of `events`. Events that have no behaviors are all target events."""
        return events.behaviors if events.has_behaviors else np.full(len(events.columns), self.target_index, np.uint8)

    def count_behaviors(self, events: Block) -> Block:
        """Return one entry for each pair of `events`, with its `behavior_counts` and its latest timestamp."""
        is_pair_start = events.mark_pair_starts()
        behavior_count = len(self.behaviors)
        flat_indices = (np.cumsum(is_pair_start) - 1) * behavior_count + self.get_behavior_indices(events)
        pair_count = int(is_pair_start.sum())
        counts = np.bincount(flat_indices, minlength=pair_count * behavior_count).reshape(-1, behavior_count)
        arrays = {BEHAVIOR_COUNTS_KEY: np.minimum(counts, MAX_BEHAVIOR_COUNT).astype(np.uint16)}
        if events.has_timestamps:
            arrays[TIMESTAMP_KEY] = np.maximum.reduceat(events.timestamps, np.flatnonzero(is_pair_start))
        return events.with_arrays().filter(is_pair_start).with_arrays(**arrays)

    def select_positive(self, events: Block) -> Block:
        """Return the positive pairs of `events`, with `strengths` and the arrays of `count_behaviors`.

        strength = log2(1 + behavior_counts · weights), which is 1 for one target event and sublinear in repeats.
        A rating below `positive_threshold` or a cancellation removes the pair.
        """
        pairs = self.count_behaviors(events)
        strengths = np.log2(1 + pairs.behavior_counts @ np.array(self.weights, np.float32))
        if self.median_amount is not None and events.has_ratings:
            strengths *= _scale_amounts(merge_repeated_pairs(events, add_values=True).values, self.median_amount)
        if self.cancel_indices:
            strengths[self._mark_canceled_pairs(events)] = 0
        if self.positive_threshold is not None and events.has_ratings:
            rated_pairs = select_ratings(events)
            is_low = rated_pairs.ratings < np.float32(self.positive_threshold)
            if len(is_low) == len(strengths):  # Every pair is rated, so no lookup is needed.
                strengths[is_low] = 0
            else:
                strengths[pairs.find_entries(rated_pairs.rows[is_low], rated_pairs.columns[is_low])] = 0
        return pairs.with_arrays(**{VALUE_KEY: strengths}, **pairs.arrays).filter(strengths > 0)

    def select_relevant(self, events: Block) -> Block:
        """Return the ground truth for ranking metrics: the positive pairs of `events` that have a target event."""
        positive_pairs = self.select_positive(events)
        return positive_pairs.filter(positive_pairs.behavior_counts[:, self.target_index] > 0)

    def select_seen(self, events: Block) -> Block:
        """Return, with no arrays, the `events` that exclude an item from the user's list. Pairs can repeat."""
        is_seen_behavior = np.isin(np.arange(len(self.behaviors)), self.seen_indices)
        is_seen = is_seen_behavior[self.get_behavior_indices(events)]
        if self.rated_is_seen and self.median_amount is None and events.has_ratings:
            is_seen |= ~np.isnan(events.ratings)
        if self.cancel_indices:
            is_seen |= self._mark_canceled_pairs(events)[np.cumsum(events.mark_pair_starts()) - 1]
        return events.with_arrays() if is_seen.all() else events.with_arrays().filter(is_seen)

    def _mark_canceled_pairs(self, events: Block) -> Array:
        """Mark the pairs with a cancellation and no later target event. Without timestamps, compare their counts."""
        behavior_indices = self.get_behavior_indices(events)
        pair_starts = np.flatnonzero(events.mark_pair_starts())
        is_target = behavior_indices == self.target_index
        is_cancellation = np.isin(behavior_indices, self.cancel_indices)
        if not events.has_timestamps:
            cancellation_counts = np.add.reduceat(is_cancellation.astype(int), pair_starts)
            target_counts = np.add.reduceat(is_target.astype(int), pair_starts)
            return (cancellation_counts > 0) & (cancellation_counts >= target_counts)
        last_target_times = _find_last_times(events, is_target, pair_starts)
        last_cancellation_times = _find_last_times(events, is_cancellation, pair_starts)
        return np.isfinite(last_cancellation_times) & (last_cancellation_times >= last_target_times)


def normalize_behavior_name(name: str) -> str:
    """Return `name` as the readers store it: stripped and in lower case."""
    return name.strip().lower()


def _find_last_times(events: Block, mask: Array, pair_starts: Array) -> Array:
    """Return each pair's latest timestamp among the events where `mask` is true, or minus infinity."""
    return np.maximum.reduceat(np.where(mask, events.timestamps, -np.inf), pair_starts)


def _scale_amounts(amounts: Array, median_amount: float) -> Array:
    """Return log(1 + amount) / log(1 + median), or 1 for NaN. Small units are rescaled, to keep the curve concave."""
    unit = min(median_amount, 1.0)
    strengths = np.log1p(amounts.clip(0) / unit) / np.log1p(median_amount / unit)
    return np.nan_to_num(strengths, nan=1.0)


def _find_target(behaviors: tuple[str, ...], settings: EventSettings) -> int:
    """Return the index of `events.target`, else of the only purchase, else of the only positive behavior."""
    if settings.target is not None:
        return _find_behavior_indices(behaviors, [settings.target], "events.target")[0]
    cancel_names = {normalize_behavior_name(name) for name in settings.cancels or ()}
    purchase_names = [name for name in behaviors if is_target_name(name)]
    positive_names = [name for name in behaviors if not is_negative_name(name) and name not in cancel_names]
    candidates = purchase_names or positive_names
    if len(candidates) != 1:
        raise UserError(f"the target behavior cannot be inferred: set events.target to one of: {', '.join(behaviors)}.")
    return behaviors.index(candidates[0])


def _get_cancel_names(behaviors: tuple[str, ...], target: int, settings: EventSettings) -> tuple[str, ...]:
    """Return `events.cancels`, else the conventional cancellations that are neither the target nor weighted."""
    if settings.cancels is not None:
        return settings.cancels
    positive_names = {normalize_behavior_name(name) for name, weight in settings.weights.items() if weight}
    positive_names.add(behaviors[target])
    return tuple(name for name in behaviors if is_cancellation_name(name) and name not in positive_names)


def _add_absent_cancellations(behaviors: tuple[str, ...], cancel_names: Sequence[str]) -> tuple[str, ...]:
    """Append the `cancel_names` that no event has, since a period with no returns is valid. Typos are not appended."""
    if behaviors == UNNAMED_BEHAVIORS:
        return behaviors
    for name in map(normalize_behavior_name, cancel_names):
        if name not in behaviors and not difflib.get_close_matches(name, behaviors, n=1, cutoff=MIN_TYPO_SIMILARITY):
            logger.warning("events.cancels names '%s', but no input event has that behavior", name)
            behaviors = (*behaviors, name)
    return behaviors


def _validate_behavior_names(behaviors: tuple[str, ...], names: Sequence[str], setting_key: str) -> None:
    """Raise UserError, naming `setting_key`, if one of `names` is not in `behaviors`."""
    for name in names:
        if normalize_behavior_name(name) not in behaviors:
            hint = f"its behaviors are {', '.join(behaviors)}" if any(behaviors) else "it has no behavior column"
            raise UserError(f"{setting_key} names '{name}', which is not in the input: {hint}.")


def _find_behavior_indices(behaviors: tuple[str, ...], names: Sequence[str], setting_key: str) -> tuple[int, ...]:
    """Validate `names`, and return the index of each in `behaviors`."""
    _validate_behavior_names(behaviors, names, setting_key)
    return tuple(behaviors.index(normalize_behavior_name(name)) for name in names)
