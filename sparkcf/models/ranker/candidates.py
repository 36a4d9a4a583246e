"""The ranker's first stage: each source's top items and the user's own items become the candidates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS
from sparkcf.data.feedback import FeedbackRules
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse, normalize_rows, split_by_weight
from sparkcf.kernels.block import Block
from sparkcf.kernels.entry_arrays import VALUE_KEY
from sparkcf.kernels.top_k import TopK, select_top_k_of_sparse
from sparkcf.models.ensemble.boosting import AttributeFeatures
from sparkcf.models.ranker.cooccurrence import ItemCooccurrence
from sparkcf.models.ranker.item_features import HALF_LIFE_FRACTIONS, POPULARITY_COLUMN, compute_item_features
from sparkcf.models.ranker.sources import get_source_spec
from sparkcf.scorers.base import ItemFilter, Pairs, Scorer, UserBatch

# A source with dense scores searches only this many of the most popular items. The sparse sources cover the tail.
MAX_HEAD_ITEMS = 15_000
# The co-occurrence features use this many of a user's latest items.
MAX_HISTORY_LENGTH = 60
# A batch of users holds about this many values in memory, of which each candidate takes VALUES_PER_CANDIDATE.
VALUE_BATCH_SIZE = 5_000_000
VALUES_PER_CANDIDATE = 8


@stored("ranker_features")
@dataclass(frozen=True, kw_only=True)
class CandidateGenerator:
    """The fitted sources, and the item data from which their candidates' features are extracted."""

    sources: tuple[Scorer, ...]
    candidate_counts: tuple[int, ...] = field(metadata={"stored_name": "depths"})
    """The number of candidates from each source."""
    history_candidate_count: int = field(metadata={"stored_name": "own_depth"})
    """The number of candidates from the user's own history."""
    item_features: Array = field(metadata={"stored_name": "items"})
    """Items × features: those of `compute_item_features`, then the cosine of the item's nearest neighbor."""
    cooccurrences: tuple[ItemCooccurrence, ...] = field(metadata={"stored_name": "companies"})
    """Over all positive interactions and, with several behaviors, over those with the target behavior."""
    last_timestamp: float | None = field(metadata={"stored_name": "now"})
    """The time of the last training event, or None if the events have no timestamps."""
    time_span: float = field(metadata={"stored_name": "span"})
    """The seconds from the first to the last event of the whole dataset."""
    attribute_features: AttributeFeatures = field(metadata={"stored_name": "described"})

    @staticmethod
    def fit(
        dataset: Dataset, sources: Mapping[str, Scorer], candidate_count: int, time_span: float
    ) -> CandidateGenerator:
        """Compute the item data for some fitted sources.

        Args:
            dataset: The events on which the sources were fitted.
            sources: The fitted sources by algorithm name.
            candidate_count: The candidates from the first source. The others and the history give half as many each.
            time_span: The seconds that the whole dataset covers, so that all folds have the same half-lives.
        """
        last_timestamp = dataset.statistics.last_time if dataset.has_timestamps else None
        item_features = compute_item_features(dataset, last_timestamp, time_span)
        cooccurrences = _fit_cooccurrences(dataset, sources)
        max_cosines = cooccurrences[0].cosines.max(axis=1).toarray().reshape(dataset.shape[ITEMS])
        secondary_count = candidate_count // 2
        return CandidateGenerator(
            sources=tuple(sources.values()),
            candidate_counts=(candidate_count,) + (secondary_count,) * (len(sources) - 1),
            history_candidate_count=secondary_count,
            item_features=np.column_stack([item_features, max_cosines]).astype(np.float32),
            cooccurrences=cooccurrences,
            last_timestamp=last_timestamp,
            time_span=time_span,
            attribute_features=AttributeFeatures.from_dataset(dataset),
        )

    @property
    def has_timestamps(self) -> bool:
        """Whether the training events had timestamps."""
        return self.last_timestamp is not None

    @property
    def item_popularity(self) -> Array:
        """Each item's fraction of the positive interactions."""
        return self.item_features[:, POPULARITY_COLUMN]

    @cached_property
    def is_head_item(self) -> Array:
        """The mask of the `MAX_HEAD_ITEMS` most popular items."""
        popularity_ranks = np.argsort(np.argsort(-self.item_popularity, kind="stable"))
        return popularity_ranks < MAX_HEAD_ITEMS

    @cached_property
    def item_embeddings(self) -> Array:
        """Items × dimensions: the unit vectors of the first source that has item vectors, or else no columns."""
        for source in self.sources:
            similarity = source.get_item_similarity()
            if similarity is not None and similarity.vectors is not None:
                return normalize_rows(similarity.vectors)
        return np.zeros((len(self.item_features), 0), np.float32)

    def iterate_batches(self, users: UserBatch, has_novel_features: bool) -> Iterator[tuple[slice, CandidateBatch]]:
        """Yield slices of `users` of bounded memory, with their candidates. `CandidateBatch` has the parameters."""
        for row_slice in split_by_weight(self._estimate_cost(users), VALUE_BATCH_SIZE):
            batch_users = users.take(np.arange(row_slice.start, row_slice.stop))
            yield row_slice, CandidateBatch(self, batch_users, has_novel_features)

    def _estimate_cost(self, users: UserBatch) -> Array:
        """Return about how many values each user's candidates hold in memory."""
        history = users.positive_interactions
        used_fractions = np.minimum(1, MAX_HISTORY_LENGTH / np.maximum(history.row_degrees, 1))
        costs = self.cooccurrences[0].count_neighbors(history) * used_fractions
        costs += VALUES_PER_CANDIDATE * sum(self.candidate_counts)
        for source in self.sources:
            costs += source.estimate_cost(users)
        return costs


class CandidateBatch:
    """Each source's top items for a batch of users, and the per-user data that candidates and features both need.

    Args:
        generator: The fitted sources.
        users: The users, with the `events.seen` of the current request.
        has_novel_features: Whether the features include the first source's ranks among novel items, which are those
            outside the user's history. This is fixed at training, whatever `events.seen` is later.

    Attributes:
        prepared_sources: The sources, prepared to score `users`.
        source_top_ks: Each source's top unseen items. The rank features come from these, whatever filter applies.
    """

    def __init__(self, generator: CandidateGenerator, users: UserBatch, has_novel_features: bool) -> None:
        self.generator = generator
        self.users = users
        self.has_novel_features = has_novel_features
        self.prepared_sources = [source.prepare(users) for source in generator.sources]
        self._unseen_filter = ItemFilter(users.feedback_rules.select_seen(users.events).to_indicator_matrix())
        self.source_top_ks = self._select_source_top_ks(self._unseen_filter, min_count=0)

    def generate_candidates(self, item_filter: ItemFilter | None = None, min_count: int = 0) -> Pairs:
        """Return the distinct candidates, sorted by user and item. A user with no positive interaction has none.

        Args:
            item_filter: The items that may be candidates. It excludes at least the seen items, which is the default.
            min_count: The minimum number of candidates to request from the first source.
        """
        generator = self.generator
        users = self.users
        item_filter = item_filter or self._unseen_filter
        is_stricter = item_filter.allowed is not None or item_filter.excluded.nnz > self._unseen_filter.excluded.nnz

        source_top_ks = self.source_top_ks
        if is_stricter or min_count > generator.candidate_counts[0]:
            source_top_ks = self._select_source_top_ks(item_filter, min_count)
        history_top_k = select_top_k_of_sparse(
            self.interest_matrices[0], generator.history_candidate_count, item_filter.excluded, item_filter.allowed
        )
        top_ks = [*source_top_ks, history_top_k]
        # The user's own items could fill the first source's list, so its top novel items are candidates too.
        if self.has_novel_features or allows_history_items(users.feedback_rules):
            top_ks.append(self._select_novel_top_k(item_filter) if is_stricter else self.novel_top_k)

        items = np.sort(np.hstack([top_k.columns for top_k in top_ks]), axis=1)
        # Empty positions hold -1 and sort first, so this drops them along with the duplicates.
        is_distinct = np.diff(items, axis=1, prepend=-1) != 0
        has_history = users.positive_interactions.row_degrees > 0
        is_candidate = is_distinct & has_history[:, None] & (items < users.events.column_count)
        return Pairs(np.nonzero(is_candidate)[0], items[is_candidate])

    @cached_property
    def novel_top_k(self) -> TopK:
        """The first source's top unseen items outside each user's history."""
        return self._select_novel_top_k(self._unseen_filter)

    @cached_property
    def interest_matrices(self) -> list[Sparse]:
        """Users × items: the weighted events decayed by each half-life, the longest first.

        Without timestamps, there is one matrix, of the interaction strengths.
        """
        if not self.generator.has_timestamps:
            return [self.users.positive_interactions.to_csr()]
        events = self.users.events
        feedback_rules = self.users.feedback_rules
        weights = np.array(feedback_rules.weights, np.float32)[feedback_rules.get_behavior_indices(events)]
        ages = self.current_timestamps[events.rows] - events.timestamps
        shape = (events.row_count, events.column_count)
        matrices = []
        for fraction in reversed(HALF_LIFE_FRACTIONS):
            decay = np.exp2(-ages / (fraction * self.generator.time_span)).astype(np.float32)
            matrices.append(sp.csr_array((weights * decay, (events.rows, events.columns)), shape=shape))
        return matrices

    @cached_property
    def last_event_timestamps(self) -> Array:
        """The time of each user's last event, or -inf for a user with none."""
        timestamps = np.full(len(self.users), -np.inf)
        np.maximum.at(timestamps, self.users.events.rows, self.users.events.timestamps)
        return timestamps

    @cached_property
    def current_timestamps(self) -> Array:
        """The time from which each user's ages are measured: the end of training, or a later new event."""
        return np.maximum(self.last_event_timestamps, self.generator.last_timestamp or 0)

    def _select_source_top_ks(self, item_filter: ItemFilter, min_count: int) -> list[TopK]:
        """Return each source's top items that pass `item_filter`: at least `min_count` positions for each."""
        generator = self.generator
        head_filter = self._restrict_to_head_items(item_filter)
        top_ks = []
        for source, prepared_source, candidate_count in zip(
            generator.sources, self.prepared_sources, generator.candidate_counts, strict=True
        ):
            source_filter = item_filter if source.has_sparse_scores else head_filter
            top_ks.append(prepared_source.select_top_k(self.users, max(candidate_count, min_count), source_filter))
        return top_ks

    def _restrict_to_head_items(self, item_filter: ItemFilter) -> ItemFilter:
        """Return `item_filter` limited to the head items, unless it already allows at most `MAX_HEAD_ITEMS`."""
        if item_filter.allowed is None:
            allowed = self.generator.is_head_item
        elif item_filter.allowed.sum() > MAX_HEAD_ITEMS:
            allowed = item_filter.allowed & self.generator.is_head_item
        else:
            allowed = item_filter.allowed
        return item_filter if allowed.all() else ItemFilter(item_filter.excluded, allowed)

    def _select_novel_top_k(self, item_filter: ItemFilter) -> TopK:
        """Return the first source's top items that pass `item_filter` and are outside the user's history."""
        excluded = item_filter.excluded + self.users.positive_interactions.to_indicator_matrix()
        novel_filter = ItemFilter(excluded, item_filter.allowed)
        return self.prepared_sources[0].select_top_k(self.users, self.generator.candidate_counts[0], novel_filter)


def allows_history_items(feedback_rules: FeedbackRules) -> bool:
    """Return whether, under `feedback_rules`, a list may contain an item on which its user has events."""
    return len(feedback_rules.behaviors) > 1 or not feedback_rules.seen_indices


def _fit_cooccurrences(dataset: Dataset, sources: Mapping[str, Scorer]) -> tuple[ItemCooccurrence, ...]:
    """Fit the co-occurrence of all positive interactions and, with several behaviors, that of the target behavior."""
    interactions = dataset.positive_interactions
    cooccurrence = ItemCooccurrence.fit(interactions, _find_source_cosines(sources))
    if len(dataset.feedback_rules.behaviors) == 1:
        return (cooccurrence,)
    target_blocks = dataset.events.map(_select_binary_targets, dataset.feedback_rules)
    return cooccurrence, ItemCooccurrence.fit(interactions.with_blocks(target_blocks))


def _find_source_cosines(sources: Mapping[str, Scorer]) -> Sparse | None:
    """Return the item cosines that one of `sources` has computed, if any has."""
    for name, source in sources.items():
        if get_source_spec(name).has_cosine_weights:
            similarity = source.get_item_similarity()
            return None if similarity is None else similarity.weights
    return None


def _select_binary_targets(events: Block, feedback_rules: FeedbackRules) -> Block:
    """Return the positive interactions that have the target behavior, each with the value 1."""
    targets = feedback_rules.select_relevant(events)
    return targets.with_arrays(**{VALUE_KEY: np.ones(len(targets.columns), np.float32)})
