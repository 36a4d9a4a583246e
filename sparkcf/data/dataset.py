"""The training dataset: encoded events, and the statistics and matrices that are derived from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Concatenate

import numpy as np

from sparkcf.data.attributes import EntityTable
from sparkcf.data.cleaning import CleaningRules
from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.data.event_statistics import EventStatistics, compute_event_statistics
from sparkcf.data.feedback import FeedbackRules, select_ratings
from sparkcf.data.outliers import find_outlier_users
from sparkcf.data.rating_scale import compute_positive_threshold
from sparkcf.data.schema import EventSchema
from sparkcf.engine.base import Shards
from sparkcf.errors import UserError
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.entry_arrays import BEHAVIOR_COUNTS_KEY
from sparkcf.kernels.hashing import SeedOffset, hash_to_uniform
from sparkcf.settings.config import Config

# An outlier user is sampled down to this quantile of the other users' event counts.
OUTLIER_CAP_QUANTILE = 0.99


@dataclass(frozen=True, kw_only=True)
class InheritedViews:
    """The cached properties that a dataset takes from another one with the same events and feedback rules.

    It does not refer to that dataset, whose other Spark caches are therefore released when it is dropped.
    """

    statistics: EventStatistics
    positive_interactions: DistributedMatrix


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Events in blocks of users. Statistics and matrices are computed at their first use, and cached.

    Attributes:
        users: The user ids and attributes.
        items: The item ids and attributes.
        events: Cached blocks whose rows are user codes and whose columns are item codes.
        schema: The optional fields of the events that algorithms may use.
        behaviors: The name of each behavior index, or `("",)` if the input has no behavior column.
        config: The job's settings.
        rows_read: The number of input rows, including the dropped rows.
        dropped: The number of dropped input rows, by cause.
        cleaning_rules: The rules that were applied to the rating and timestamp columns.
        is_capped: Whether the events of outlier users have already been sampled.
        inherited_rules: If set, it is used as `feedback_rules`, and nothing is learned from these events.
        inherited_views: If set, it provides `statistics` and `positive_interactions`. Valid only for these `events`.
    """

    users: EntityTable
    items: EntityTable
    events: Shards[Block]
    schema: EventSchema
    behaviors: tuple[str, ...]
    config: Config
    rows_read: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    cleaning_rules: CleaningRules = field(default_factory=CleaningRules)
    is_capped: bool = False
    inherited_rules: FeedbackRules | None = None
    inherited_views: InheritedViews | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of user codes and of item codes, without the ids that have only attributes."""
        return self.users.count, self.items.count

    @property
    def has_ratings(self) -> bool:
        """Whether the schema has ratings and at least one event has a rating."""
        return self.schema.has_ratings and self.statistics.rating_count > 0

    @property
    def has_timestamps(self) -> bool:
        """Whether the events have timestamps."""
        return self.schema.has_timestamps

    @cached_property
    def statistics(self) -> EventStatistics:
        """Counts and ranges of the events."""
        if self.inherited_views is not None:
            return self.inherited_views.statistics
        return compute_event_statistics(self.events, self.items.count, len(self.behaviors))

    @cached_property
    def outlier_users(self) -> Array:
        """The codes of the users, such as crawlers and shared guest ids, who would dominate training."""
        if self.is_capped or "users" not in self.config.events.outliers:
            return np.zeros(0, int)
        return find_outlier_users(self.users.ids.values, self.statistics.degrees[USERS], self.statistics.item_counts)

    @property
    def capped(self) -> Dataset:
        """The dataset to train on: this one, with only a sample of the pairs of each of `outlier_users`."""
        # Caching `self` would be a reference cycle, which delays the release of Spark caches.
        return self._capped_copy if len(self.outlier_users) else self

    @cached_property
    def _capped_copy(self) -> Dataset:
        event_counts = self.statistics.degrees[USERS]
        max_event_count = np.quantile(np.delete(event_counts, self.outlier_users), OUTLIER_CAP_QUANTILE)
        fractions = np.ones(len(event_counts), np.float32)
        fractions[self.outlier_users] = max_event_count / event_counts[self.outlier_users]
        events = self.events.map(_sample_pairs, fractions, self.config.seed + SeedOffset.OUTLIER_USERS)
        return replace(self._with_events(events), is_capped=True)

    @cached_property
    def ratings(self) -> DistributedMatrix:
        """The rating matrix, with one entry for each rated pair. Raises UserError if there are no ratings."""
        self.require_ratings("this algorithm")
        # `ingest` merges repeated pairs if there are no behaviors, so only unrated events could remain to be removed.
        is_merged = not self.schema.has_behaviors and self.statistics.rating_count == self.statistics.event_count
        blocks = self.events if is_merged else self.events.map(select_ratings).cache()
        return DistributedMatrix(blocks, self.shape, self.config.blocks)

    @cached_property
    def positive_interactions(self) -> DistributedMatrix:
        """The implicit feedback matrix: the strength of each positive pair, by `FeedbackRules.select_positive`."""
        if self.inherited_views is not None:
            return self.inherited_views.positive_interactions
        blocks = self.events.map(_select_positive_pairs, self.feedback_rules).cache()
        return DistributedMatrix(blocks, self.shape, self.config.blocks)

    @cached_property
    def feedback_rules(self) -> FeedbackRules:
        """The `events.*` settings, with the unset ones learned from the events of `capped`."""
        if self.inherited_rules is not None:
            return self.inherited_rules
        if len(self.outlier_users):
            return self.capped.feedback_rules
        return self._fit_feedback_rules()

    def require_ratings(self, algorithm: str) -> None:
        """Raise UserError, naming `algorithm`, if the dataset has no ratings."""
        if not self.has_ratings:
            raise UserError(
                f"{algorithm} learns from ratings, and the input has none: use auto or ials, or set columns.rating."
            )

    def filter[**P](
        self, predicate: Callable[Concatenate[Block, P], Array], *args: P.args, **kwargs: P.kwargs
    ) -> Dataset:
        """Return a subset of the events with the same codes, blocks and feedback rules, such as a training fold.

        Args:
            predicate: A function that takes a block and returns true for each event to retain.
            *args: Further arguments of `predicate`.
            **kwargs: Keyword arguments of `predicate`.
        """
        events = self.events.map(lambda block: block.filter(predicate(block, *args, **kwargs)))
        return replace(self._with_events(events), inherited_rules=self.feedback_rules)

    def without_ratings(self) -> Dataset:
        """Return a view with no ratings, so that an algorithm fits implicit feedback instead of predicting ratings.

        The view shares this dataset's events, feedback rules, statistics and positive interactions.
        """
        return replace(
            self,
            schema=replace(self.schema, has_ratings=False),
            inherited_rules=self.feedback_rules,
            inherited_views=InheritedViews(
                positive_interactions=self.positive_interactions, statistics=self.statistics
            ),
        )

    def compact(self) -> Dataset:
        """Return the dataset that reading only these events gives: dense codes, and feedback rules learned again."""
        user_has_events = self.statistics.degrees[USERS] > 0
        users, _ = self.users.select(user_has_events)
        items, item_codes = self.items.select(self.statistics.degrees[ITEMS] > 0)
        events = self.events.map(_remap_codes, user_has_events, item_codes, items.count)
        return replace(self._with_events(events), users=users, items=items, inherited_rules=None)

    def _with_events(self, events: Shards[Block]) -> Dataset:
        """Return a copy that caches `events`, and that inherits no view of the previous events."""
        return replace(self, events=events.cache(), inherited_views=None)

    def _fit_feedback_rules(self) -> FeedbackRules:
        """Learn the behavior weights, and how to interpret the rating column.

        If that column holds amounts, such as play counts, they are normalized by their median. If it holds ratings,
        those from a threshold up are positive.
        """
        settings = self.config.events
        rules = FeedbackRules.from_settings(self.behaviors, settings)
        rules = replace(rules, unrated_values=self.cleaning_rules.unrated_values)
        if self.schema.has_behaviors:
            pair_counts, conversion_counts = self.events.sum(_count_conversions, rules)
            rules = rules.with_learned_weights(pair_counts, conversion_counts, settings)
        histogram = self.statistics.rating_histogram
        if self.cleaning_rules.has_strengths:
            amounts = histogram.select(histogram.values > 0)
            return replace(rules, median_amount=amounts.get_quantile(0.5) if amounts.row_count else 1.0)
        if self.has_ratings and rules.positive_threshold is None:
            threshold = compute_positive_threshold(self.ratings.statistics.mean, histogram)
            return replace(rules, positive_threshold=threshold)
        return rules


def _select_positive_pairs(events: Block, feedback_rules: FeedbackRules) -> Block:
    """Return the positive pairs without `behavior_counts`, which are large to cache and cheap to recompute."""
    pairs = feedback_rules.select_positive(events)
    return pairs.with_arrays(**{key: array for key, array in pairs.arrays.items() if key != BEHAVIOR_COUNTS_KEY})


def _sample_pairs(events: Block, fractions: Array, seed: int) -> Block:
    """Retain each pair, with all its events, with the probability `fractions[user code]`."""
    return events.filter(hash_to_uniform(seed, events.row_codes, events.columns) < fractions[events.row_codes])


def _count_conversions(events: Block, feedback_rules: FeedbackRules) -> tuple[Array, Array]:
    """Return, for each behavior, the number of pairs that have it, and the number that also have the target."""
    has_behavior = feedback_rules.count_behaviors(events).behavior_counts > 0
    has_target = has_behavior[:, feedback_rules.target_index]
    return has_behavior.sum(axis=0), has_behavior[has_target].sum(axis=0)


def _remap_codes(events: Block, user_has_events: Array, item_codes: Array, item_count: int) -> Block:
    """Renumber a block: drop the users for whom `user_has_events` is false, and map old item codes to `item_codes`."""
    retained_rows = np.flatnonzero(user_has_events[events.row_slice])
    return Block(
        start=int(user_has_events[: events.start].sum()),
        column_count=item_count,
        indptr=events.indptr[np.r_[retained_rows, events.row_count]],
        columns=item_codes[events.columns],
        arrays=events.arrays,
    )
