"""The features of the ranker's candidates.

Stored trees and weights index features by position, so the order of features is part of the model format.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, append_zero_row, compute_pair_dots, normalize_rows
from sparkcf.kernels.block import Block
from sparkcf.kernels.sparse_lookup import lookup_cells
from sparkcf.kernels.top_k import TopK
from sparkcf.models.ensemble.boosting import count_columns
from sparkcf.models.ranker.candidates import MAX_HISTORY_LENGTH, CandidateBatch, CandidateGenerator
from sparkcf.models.ranker.item_features import EPSILON, mark_conversions
from sparkcf.scorers.base import Pairs, Scorer, UserBatch
from sparkcf.settings.base import SECONDS_PER_DAY

# The names of the groups that follow the sources' groups. They are keys of `contributions` in model.json.
FEATURE_GROUP_NAMES = ("own history", "related items", "item", "attributes")
# Each step back from a user's latest item multiplies an item's recency weight by this factor.
RECENCY_DECAY = 0.8
# A user's conversion rate is smoothed as if the user had this many more conversions and opportunities.
PRIOR_CONVERSIONS = 0.2
PRIOR_OPPORTUNITIES = 2
# A user with no events would be inactive for infinitely many days.
MAX_INACTIVE_DAYS = 1e6


class SourceFeature(IntEnum):
    """The offsets of a source's features within its group. The sources' groups come first in the feature matrix."""

    SCORE = 0
    RELATIVE_SCORE = 1
    """The score divided by the user's top score, or NaN if that is not positive."""
    RANK = 2
    """The position among the source's top unseen items, from 0. Any other item has the position after the last."""

    def get_column(self, source_index: int) -> int:
        """Return the column of the feature matrix that holds this feature for the source at `source_index`."""
        return len(SourceFeature) * source_index + self


def extract_features(batch: CandidateBatch, pairs: Pairs) -> Array:
    """Return the float32 matrix of pairs × features for `pairs`, whose rows index the users of `batch`."""
    features = list(chain.from_iterable(_extract_feature_groups(batch, pairs)))
    matrix = np.empty((len(pairs), count_columns(features)), np.float32, order="F")
    start = 0
    for feature in features:
        width = count_columns([feature])
        matrix[:, start : start + width] = feature.reshape(len(pairs), width)
        start += width
    return matrix


def count_features_by_group(generator: CandidateGenerator, users: UserBatch, has_novel_features: bool) -> list[int]:
    """Return the number of features of each source, then of each of `FEATURE_GROUP_NAMES`.

    Args:
        generator: The fitted sources.
        users: Any users. Only their schema and feedback rules are read.
        has_novel_features: Whether the features include the first source's ranks among novel items.
    """
    no_rows = np.zeros(0, np.int32)
    empty_batch = CandidateBatch(generator, users.take(no_rows), has_novel_features)
    return [count_columns(group) for group in _extract_feature_groups(empty_batch, Pairs(no_rows, no_rows))]


def _extract_feature_groups(batch: CandidateBatch, pairs: Pairs) -> list[Sequence[Array]]:
    """Return the features of each source, then of each of `FEATURE_GROUP_NAMES`."""
    groups: list[Sequence[Array]] = []
    for source, top_k in zip(batch.prepared_sources, batch.source_top_ks, strict=True):
        source_features = _extract_source_features(source, top_k, batch.users, pairs)
        groups.append([source_features[offset] for offset in SourceFeature])
    return [
        *groups,
        _extract_history_features(batch, pairs),
        _extract_novel_features(batch, pairs) + _extract_cooccurrence_features(batch, pairs),
        [batch.generator.item_features[pairs.items]],
        batch.generator.attribute_features.extract_features(batch.users, pairs),
    ]


def _extract_source_features(source: Scorer, top_k: TopK, users: UserBatch, pairs: Pairs) -> dict[SourceFeature, Array]:
    """Return each pair's score from `source`, and its relative score and rank in `top_k`."""
    scores = source.score(users, pairs)
    top_scores = np.where(top_k.scores[:, 0] > 0, top_k.scores[:, 0], np.nan)
    k = top_k.columns.shape[1]
    rows, positions = np.nonzero(top_k.columns >= 0)
    # The cells hold k - position, so that an empty cell gives the rank k.
    reversed_ranks = sp.csr_array(
        (k - positions.astype(np.float32), (rows, top_k.columns[rows, positions])),
        shape=(len(users), users.events.column_count),
    )
    return {
        SourceFeature.SCORE: scores,
        SourceFeature.RELATIVE_SCORE: scores / top_scores[pairs.rows],
        SourceFeature.RANK: k - lookup_cells(reversed_ranks, pairs.rows, pairs.items),
    }


def _extract_novel_features(batch: CandidateBatch, pairs: Pairs) -> list[Array]:
    """Return the first source's relative score and rank among the items outside the user's history."""
    if not batch.has_novel_features:
        return []
    features = _extract_source_features(batch.prepared_sources[0], batch.novel_top_k, batch.users, pairs)
    return [features[SourceFeature.RELATIVE_SCORE], features[SourceFeature.RANK]]


def _extract_cooccurrence_features(batch: CandidateBatch, pairs: Pairs) -> list[Array]:
    """Return each candidate's co-occurrence with the user's latest items, then with those of the target behavior."""
    generator = batch.generator
    history = batch.users.positive_interactions
    recency_ranks = _rank_by_recency(history, generator.item_popularity)
    weightings = {"strength": history.strengths}
    if generator.has_timestamps:
        weightings["recency"] = history.strengths * RECENCY_DECAY**recency_ranks
    weighted_history = history.with_arrays(**weightings)

    is_recent = recency_ranks < MAX_HISTORY_LENGTH
    is_target = history.behavior_counts[:, batch.users.feedback_rules.target_index] > 0
    features = []
    # With one behavior there is one co-occurrence matrix, and the second mask is unused.
    for cooccurrence, mask in zip(generator.cooccurrences, (is_recent, is_recent & is_target), strict=False):
        features += cooccurrence.extract_features(weighted_history.filter(mask), pairs)
    return features


def _rank_by_recency(history: Block, item_popularity: Array) -> Array:
    """Return each entry's rank within its row, from 0: the latest first or, without timestamps, the strongest."""
    priorities = history.timestamps if history.has_timestamps else history.strengths
    # Among ties the rarest item comes first, because it is the most informative about the user.
    order = np.lexsort((item_popularity[history.columns], -priorities, history.rows))
    ranks = np.empty(len(order), np.float32)
    ranks[order] = np.arange(len(order)) - history.indptr[history.rows]
    return ranks


def _extract_history_features(batch: CandidateBatch, pairs: Pairs) -> list[Array]:
    """Return the features of the user's history, and of the user's own events on the candidate."""
    generator = batch.generator
    history = batch.users.positive_interactions
    popularity = generator.item_popularity
    log_popularity_sums = history.sum_rows(np.log(popularity[history.columns] + EPSILON))
    mean_log_popularity = log_popularity_sums / np.maximum(history.row_degrees, 1)
    # A candidate outside the history gets the index after the last entry, where a default value is appended.
    entry_indices = history.find_entries(pairs.rows, pairs.items)
    features = [
        history.row_degrees[pairs.rows],
        np.log(popularity[pairs.items] + EPSILON) - mean_log_popularity[pairs.rows],
        append_zero_row(history.strengths)[entry_indices],
    ]
    if len(batch.users.feedback_rules.behaviors) > 1:
        features += _extract_behavior_features(batch.users, pairs, entry_indices)
    if generator.has_timestamps:
        features += _extract_recency_features(batch, pairs, entry_indices)
    for interests in batch.interest_matrices:
        user_embeddings = normalize_rows(interests @ generator.item_embeddings)
        features.append(compute_pair_dots(user_embeddings, pairs.rows, generator.item_embeddings, pairs.items))
    return features


def _extract_behavior_features(users: UserBatch, pairs: Pairs, entry_indices: Array) -> list[Array]:
    """Return the pair's event counts by behavior, and the user's behavior fractions and conversion statistics."""
    history = users.positive_interactions
    item_counts = np.column_stack([history.sum_rows(counts > 0) for counts in history.behavior_counts.T])
    behavior_fractions = item_counts / np.maximum(history.row_degrees, 1)[:, None]
    is_conversion, is_opportunity = mark_conversions(history, users.feedback_rules)
    conversions = history.sum_rows(is_conversion)
    opportunities = history.sum_rows(is_opportunity)
    conversion_rates = (conversions + PRIOR_CONVERSIONS) / (opportunities + PRIOR_OPPORTUNITIES)
    return [
        append_zero_row(history.behavior_counts)[entry_indices],
        behavior_fractions[pairs.rows],
        conversions[pairs.rows],
        (opportunities - conversions)[pairs.rows],
        conversion_rates[pairs.rows],
    ]


def _extract_recency_features(batch: CandidateBatch, pairs: Pairs, entry_indices: Array) -> list[Array]:
    """Return the ages in days of the pair's and the user's last events, and the pair's active days and interest."""
    history = batch.users.positive_interactions
    pair_timestamps = np.append(history.timestamps, np.nan)[entry_indices]
    inactive_days = (batch.current_timestamps - batch.last_event_timestamps) / SECONDS_PER_DAY
    active_day_counts, day_spans = _count_active_days(batch.users.events, history)
    features = [
        (batch.current_timestamps[pairs.rows] - pair_timestamps) / SECONDS_PER_DAY,
        (batch.last_event_timestamps[pairs.rows] - pair_timestamps) / SECONDS_PER_DAY,
        inactive_days.clip(max=MAX_INACTIVE_DAYS)[pairs.rows],
        append_zero_row(active_day_counts)[entry_indices],
        append_zero_row(day_spans)[entry_indices],
    ]
    for interests in batch.interest_matrices:
        entry_interests = interests[history.rows, history.columns] if len(history.columns) else np.zeros(0)
        features.append(append_zero_row(entry_interests)[entry_indices])
    return features


def _count_active_days(events: Block, history: Block) -> tuple[Array, Array]:
    """Return, for each entry of `history`, the number of days with events, and the days from the first to the last."""
    is_pair_start = events.mark_pair_starts()
    pair_indices = np.cumsum(is_pair_start) - 1
    pair_starts = np.flatnonzero(is_pair_start)
    days = events.timestamps[np.lexsort((events.timestamps, pair_indices))] // SECONDS_PER_DAY
    is_new_day = is_pair_start | (np.diff(days, prepend=0) != 0)
    day_counts = np.bincount(pair_indices, is_new_day, len(pair_starts))

    history_pair_indices = pair_indices[events.find_entries(history.rows, history.columns)]
    first_days = days[pair_starts[history_pair_indices]]
    return day_counts[history_pair_indices], history.timestamps // SECONDS_PER_DAY - first_days
