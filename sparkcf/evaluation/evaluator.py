"""Score a model or external lists against the ground truth of one split, block by block on the executors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa

from sparkcf.data.distributed_matrix import shuffle_into_blocks
from sparkcf.data.encoding import FactorizedBatch, scan_table
from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.id_map import UNKNOWN, build_id_mismatch_error
from sparkcf.data.schema import RATING
from sparkcf.data.splitting import Split, extend_id_map
from sparkcf.engine.base import Shards
from sparkcf.errors import UserError
from sparkcf.evaluation import metrics
from sparkcf.evaluation.confidence_intervals import (
    COVERED_BY,
    UNCOVERED_BY,
    USER_GROUP_COUNT,
    Estimate,
    MetricAccumulator,
    estimate_coverage,
)
from sparkcf.evaluation.ground_truth import (
    IS_NEW_KEY,
    GroundTruth,
    HeldOutCounts,
    HeldOutSummary,
    build_ground_truth,
    contains_pairs,
    count_held_out,
)
from sparkcf.inference.fitted_model import FALLBACK
from sparkcf.inference.predict import Predictor
from sparkcf.inference.recommend import MAX_BATCH_COST, MIN_USER_COST, TopNRecommender
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array, split_by_weight
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.entry_arrays import TIMESTAMP_KEY
from sparkcf.scorers.base import UserBatch

# The array of a listed item's position in its list, from 0.
POSITION_KEY = "position"


@dataclass(frozen=True)
class Evaluator:
    """A split whose ground truth is cached, to score any number of models.

    Attributes:
        split: The training set and the held-out events.
        top: N, the cutoff of the ranking metrics.
        confidence: The level of the confidence intervals.
    """

    split: Split
    top: int
    confidence: float

    @cached_property
    def ground_truth(self) -> Shards[GroundTruth]:
        """The ground truth of each block of `split.history`."""
        user_groups = (self.split.user_identities % USER_GROUP_COUNT).astype(np.int16)
        shards = self.split.history.zip(self.split.held_out)
        return shards.map(build_ground_truth, self.split.feedback_rules, user_groups).cache()

    @cached_property
    def held_out_counts(self) -> HeldOutCounts:
        """The size of the test set."""
        counts = self._zip_history_with_ground_truth().sum(count_held_out, self.split.train.feedback_rules)
        return cast(HeldOutCounts, dict(counts))

    @property
    def has_ratings(self) -> bool:
        """Whether any held-out event has a rating."""
        return "ratings" in self.held_out_counts

    @property
    def has_relevant_items(self) -> bool:
        """Whether any user has a relevant item."""
        return "wanted" in self.held_out_counts

    def summarize_held_out(self) -> HeldOutSummary:
        """Return the description and the size of the test set, as those of an evaluation with one split."""
        return {"description": self.split.description, "splits": 1, **self.held_out_counts}

    def require_ground_truth(self, measure: str) -> None:
        """Raise UserError if the test set has nothing to score for `measure`, a value of `evaluate.measure`."""
        if measure != "lists" and self.has_ratings and self.split.train.has_ratings:
            return
        if measure != "ratings" and self.has_relevant_items:
            return
        feedback_rules = self.split.feedback_rules
        target = feedback_rules.behaviors[feedback_rules.target_index]
        relevant_noun = f"'{target}' event" if target else "relevant item"
        missing = {"ratings": "rating", "lists": relevant_noun, "both": f"rating and no {relevant_noun}"}[measure]
        raise UserError(f"the test set ({self.split.description}) has no {missing} to evaluate against.")

    def score_predictions(self, predictor: Predictor) -> MetricAccumulator:
        """Return the sums of the errors of `predictor` on the held-out ratings."""
        return self._zip_history_with_ground_truth().sum(_score_block_predictions, predictor)

    def score_recommendations(
        self, recommender: TopNRecommender, user_masks: Mapping[str, Array]
    ) -> tuple[MetricAccumulator, Estimate]:
        """Score the lists of `recommender` for the users that have a relevant item.

        Args:
            recommender: Produces the lists.
            user_masks: For each external table, its mask from `score_external_lists`. The accuracy metrics are also
                summed separately over the users inside and outside each mask.

        Returns:
            The sums of the ranking metrics, and the catalog coverage.
        """
        totals = self._zip_history_with_ground_truth().sum(
            _score_block_recommendations, recommender, self.split.train.feedback_rules, self.top, user_masks
        )
        return totals.accumulator, totals.estimate_coverage(self.confidence)

    def score_external_lists(
        self, name: str, batches: Shards[ValidatedBatch]
    ) -> tuple[MetricAccumulator, Estimate, Array]:
        """Score another system's lists. A test user who has no list scores 0.

        Args:
            name: The table's name in the results.
            batches: Its `user, item, rank` rows.

        Returns:
            The sums of the ranking metrics, the catalog coverage, and for each user code whether it has a list.
        """
        split = self.split
        table = scan_table(batches.map(_convert_rank_to_rating))
        for role, known_ids, ids in (("user", split.users, table.users), ("item", split.items, table.items)):
            if (known_ids.encode(ids) == UNKNOWN).all():
                raise build_id_mismatch_error(f"the --lists table '{name}'", role, ids, known_ids)

        item_ids = extend_id_map(split.items, table.items)
        shape = (len(split.users), len(item_ids))
        factorized_batches = table.batches.move_to(split.held_out.executor)
        entries = factorized_batches.map(FactorizedBatch.encode, split.users, item_ids, shape, ())
        list_blocks = shuffle_into_blocks(entries, split.block_bounds, len(item_ids))
        user_mask = np.isin(np.arange(len(split.users)), split.users.encode(table.users))
        shards = self._zip_history_with_ground_truth().zip(list_blocks)
        totals = shards.sum(_score_block_external_lists, name, self.top, user_mask)
        return totals.accumulator, totals.estimate_coverage(self.confidence), user_mask

    def _zip_history_with_ground_truth(self) -> Shards[tuple[Block, GroundTruth]]:
        return self.split.history.zip(self.ground_truth)


@dataclass(frozen=True)
class RankingTotals:
    """Additive statistics of some users' lists.

    Attributes:
        accumulator: The sums of the ranking metrics.
        list_counts: For each training item, the number of lists that contain it.
        group_index_sums: For each training item, the sum of the user group indices of those lists.
    """

    accumulator: MetricAccumulator
    list_counts: Array
    group_index_sums: Array

    def __add__(self, other: RankingTotals) -> RankingTotals:
        return RankingTotals(
            self.accumulator + other.accumulator,
            self.list_counts + other.list_counts,
            self.group_index_sums + other.group_index_sums,
        )

    def estimate_coverage(self, confidence: float) -> Estimate:
        """Return the catalog coverage with its interval at the level `confidence`."""
        groups = self.accumulator.find_groups("ndcg")
        return estimate_coverage(self.list_counts, self.group_index_sums, groups, confidence)


def _score_block_predictions(shard: tuple[Block, GroundTruth], predictor: Predictor) -> MetricAccumulator:
    history, ground_truth = shard
    rated = ground_truth.rated_events
    accumulator = MetricAccumulator()
    if not len(rated.columns):
        return accumulator

    # The predictor gets what the `predict` job gives it: no ratings, and UNKNOWN for every id that the model lacks.
    user_count, item_count = predictor.shape_with_attributes
    user_codes = rated.row_codes
    pairs = Entries(
        np.where(user_codes < user_count, user_codes, UNKNOWN),
        np.where(rated.columns < item_count, rated.columns, UNKNOWN),
        {TIMESTAMP_KEY: rated.timestamps} if rated.has_timestamps else {},
    )
    output = predictor(history, pairs)
    predictions = output["prediction"]
    groups = ground_truth.user_groups[rated.rows]
    event_counts = history.row_degrees[rated.rows]
    accumulator.add_by_activity("rmse", groups, metrics.compute_squared_error(predictions, rated.ratings), event_counts)
    accumulator.add("mae", groups, metrics.compute_absolute_error(predictions, rated.ratings))
    accumulator.add("fallback_share", groups, output["source"] == FALLBACK)
    return accumulator


def _score_block_recommendations(
    shard: tuple[Block, GroundTruth],
    recommender: TopNRecommender,
    feedback_rules: FeedbackRules,
    cutoff: int,
    user_masks: Mapping[str, Array],
) -> RankingTotals:
    """Recommend for one block's test users, in batches that bound the memory, and score the lists."""
    history, ground_truth = shard
    totals = RankingTotals(MetricAccumulator(), np.zeros(history.column_count), np.zeros(history.column_count))
    test_rows = ground_truth.find_users_with_relevant_items()
    if not len(test_rows):
        return totals

    users = UserBatch.from_block(history, feedback_rules)
    user_costs = history.row_degrees[test_rows] + max(MIN_USER_COST, cutoff)
    for batch_slice in split_by_weight(user_costs, MAX_BATCH_COST):
        rows = test_rows[batch_slice]
        batch = users.take(rows)
        groups = ground_truth.user_groups[rows]
        top_k, sources = recommender(batch)
        list_indices, positions = np.nonzero(top_k.columns >= 0)
        batch_totals = _score_lists(
            Entries(list_indices, top_k.columns[list_indices, positions], {POSITION_KEY: positions}),
            history=batch.events,
            relevant_pairs=ground_truth.relevant_pairs.take_rows(rows),
            groups=groups,
            cutoff=cutoff,
            user_masks={name: mask[batch.codes] for name, mask in user_masks.items()},
        )
        is_fallback = sources[list_indices, positions] == FALLBACK
        batch_totals.accumulator.add("list_fallback_share", groups[list_indices], is_fallback)
        totals += batch_totals
    return totals


def _convert_rank_to_rating(batch: ValidatedBatch) -> ValidatedBatch:
    """Store each rank in the rating column, so that lists can be encoded like events."""
    ranks = batch.table["rank"].cast(pa.float32())
    return replace(batch, table=batch.table.select(["user", "item"]).append_column(RATING.role, ranks))


def _score_block_external_lists(
    shard: tuple[tuple[Block, GroundTruth], Block], name: str, cutoff: int, user_mask: Array
) -> RankingTotals:
    """Sort one block's external lists by rank, truncate them to `cutoff`, and score them."""
    (history, ground_truth), ranks = shard
    if not ranks.mark_pair_starts().all():
        raise UserError(f"the --lists table '{name}' has a duplicate (user, item) pair: pass one list per user.")
    rows = ground_truth.find_users_with_relevant_items()
    ranks = ranks.take_rows(rows)
    order = np.lexsort((ranks.values, ranks.rows))
    positions = np.arange(len(order)) - ranks.indptr[ranks.rows]
    return _score_lists(
        Entries(ranks.rows, ranks.columns[order], {POSITION_KEY: positions}).take(positions < cutoff),
        history=history.take_rows(rows),
        relevant_pairs=ground_truth.relevant_pairs.take_rows(rows),
        groups=ground_truth.user_groups[rows],
        cutoff=cutoff,
        user_masks={name: user_mask[history.row_slice][rows]},
    )


def _score_lists(
    listed: Entries,
    *,
    history: Block,
    relevant_pairs: Block,
    groups: Array,
    cutoff: int,
    user_masks: Mapping[str, Array],
) -> RankingTotals:
    """Score the lists of users who each have at least one relevant item.

    Args:
        listed: The listed items with the array POSITION_KEY, sorted by row and then by position.
        history: The users' training events.
        relevant_pairs: The users' relevant items, with the array IS_NEW_KEY.
        groups: The group of each user.
        cutoff: N, the maximum length of a list.
        user_masks: For each external table, which of the users have a list in it.
    """
    # The users to average over, by the suffix of the metric's key.
    segments = {"": np.ones(relevant_pairs.row_count, bool)}
    for name, mask in user_masks.items():
        segments[COVERED_BY + name] = mask
        segments[UNCOVERED_BY + name] = ~mask

    accumulator = MetricAccumulator()
    for metric, (values, relevant_counts) in _compute_user_metrics(listed, relevant_pairs, cutoff).items():
        for suffix, in_segment in segments.items():
            if metric + suffix == "ndcg":
                accumulator.add_by_activity(metric, groups, values, history.row_degrees)
            else:
                is_averaged = in_segment & (relevant_counts > 0)
                accumulator.add(metric + suffix, groups[is_averaged], values[is_averaged])
    accumulator.add("new_share", groups[listed.rows], ~contains_pairs(history, listed.rows, listed.columns))

    item_count = history.column_count
    in_catalog = listed.take(listed.columns < item_count)
    list_counts = np.bincount(in_catalog.columns, minlength=item_count)
    group_index_sums = np.bincount(in_catalog.columns, groups[in_catalog.rows], item_count)
    return RankingTotals(accumulator, list_counts, group_index_sums)


def _compute_user_metrics(listed: Entries, relevant_pairs: Block, cutoff: int) -> dict[str, tuple[Array, Array]]:
    """Return, for each ranking metric, each user's value and each user's number of relevant items."""
    # The index is one past the last relevant pair for a listed item that is not relevant.
    pair_indices = relevant_pairs.find_entries(listed.rows, listed.columns)
    lists = metrics.LabeledLists(
        list_indices=listed.rows,
        positions=listed.arrays[POSITION_KEY],
        is_relevant=pair_indices < len(relevant_pairs.columns),
        relevant_counts=relevant_pairs.row_degrees,
        cutoff=cutoff,
    )
    # The same lists, where an item is relevant only if it is also absent from the user's training events.
    is_new = relevant_pairs.arrays[IS_NEW_KEY]
    new_item_lists = replace(
        lists,
        is_relevant=np.append(is_new, False)[pair_indices],
        relevant_counts=relevant_pairs.sum_rows(is_new).astype(int),
    )
    return {
        "ndcg": (metrics.compute_list_ndcg(lists), lists.relevant_counts),
        "recall": (metrics.compute_recall(lists), lists.relevant_counts),
        "precision": (metrics.compute_precision(lists), lists.relevant_counts),
        "hit_rate": (metrics.compute_hit_rate(lists), lists.relevant_counts),
        "map": (metrics.compute_average_precision(lists), lists.relevant_counts),
        "ndcg_new": (metrics.compute_list_ndcg(new_item_lists), new_item_lists.relevant_counts),
        "recall_new": (metrics.compute_recall(new_item_lists), new_item_lists.relevant_counts),
    }
