"""The `recommend` job: each user's best eligible items, exactly min(N, eligible items) of them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkcf.data.encoding import ScannedTable
from sparkcf.data.id_map import IdMap
from sparkcf.engine.context import Context
from sparkcf.inference.category_caps import CategoryCap
from sparkcf.inference.explain import NO_REASON, explain_recommendations
from sparkcf.inference.filters import Filters
from sparkcf.inference.fitted_model import FALLBACK, FOLD_IN, MODEL, SOURCES, FittedModel
from sparkcf.inference.outlier_users import OutlierUsers
from sparkcf.inference.target_users import TargetUsers, select_target_users
from sparkcf.io.writers.result_table import ResultTable
from sparkcf.kernels.arrays import Array, split_by_weight
from sparkcf.kernels.block import Block
from sparkcf.kernels.top_k import TopK, to_sparse_matrix
from sparkcf.scorers.base import ItemFilter, Scorer, UserBatch
from sparkcf.scorers.fallback import Fallback
from sparkcf.settings.base import validate_top

# A user costs their event count plus the list length, which counts as at least MIN_USER_COST. Users are processed
# in batches of about MAX_BATCH_COST, which bounds a worker's memory.
MAX_BATCH_COST = 1_000_000
MIN_USER_COST = 100

# Under a category cap, the first ranking is this many times as long as the list.
INITIAL_DEPTH_FACTOR = 4
# For users whose list is still short, the ranking grows by this factor.
DEPTH_GROWTH_FACTOR = 8
CANDIDATE_BATCH_SIZE = INITIAL_DEPTH_FACTOR * MAX_BATCH_COST


@dataclass(frozen=True, kw_only=True)
class TopNRecommender:
    """Builds top-N lists from a scorer, subject to the business rules.

    Attributes:
        scorer: The model's scorer for ranking.
        fallback: Its popular items complete the lists that `scorer` cannot fill.
        list_length: N.
        allowed_items: An (items,) mask of the items that may be listed, or None for all.
        category_cap: The limit on the items of one category, if any.
        outlier_users: The users whose history may have to be ignored, if any.
    """

    scorer: Scorer
    fallback: Fallback
    list_length: int
    allowed_items: Array | None = None
    category_cap: CategoryCap | None = None
    outlier_users: OutlierUsers | None = None

    def __call__(self, users: UserBatch, blocked: Block | None = None) -> tuple[TopK, Array]:
        """Recommend items that each user has not seen.

        Args:
            users: The users and their events.
            blocked: Further items to exclude, with one row for each of `users`.

        Returns:
            The (users, list_length) lists, and an index into `SOURCES` for each of their positions.
        """
        if self.outlier_users is not None:
            users = self.outlier_users.clear_shared_histories(users, self.list_length)
        excluded = users.feedback_rules.select_seen(users.events).to_indicator_matrix()
        if blocked is not None:
            excluded = excluded + blocked.to_indicator_matrix()
        item_filter = ItemFilter(excluded, self.allowed_items)
        if self.category_cap is None:
            return self._rank_items(users, self.list_length, item_filter)
        return self._rank_items_with_cap(users, item_filter, self.category_cap)

    def _rank_items(self, users: UserBatch, length: int, item_filter: ItemFilter) -> tuple[TopK, Array]:
        """Return lists of the scorer's items followed by popular items, and the source of each position."""
        lists = TopK.create_empty(len(users), length)
        warm_rows = np.flatnonzero(users.events.row_degrees > 0)
        if len(warm_rows) == len(users):
            lists = self.scorer.select_top_k(users, length, item_filter)
        elif len(warm_rows):
            warm_lists = self.scorer.select_top_k(users.take(warm_rows), length, item_filter.take(warm_rows))
            lists.set_rows(warm_rows, warm_lists)
        user_sources = np.where(users.has_new_events, FOLD_IN, MODEL)
        sources = np.where(lists.columns < 0, FALLBACK, user_sources[:, None]).astype(np.int8)
        self._fill_with_popular_items(lists, users, length, item_filter)
        return lists, sources

    def _fill_with_popular_items(self, lists: TopK, users: UserBatch, length: int, item_filter: ItemFilter) -> None:
        """Append popular items, in place, to the `lists` that have fewer than `length` items."""
        item_counts = (lists.columns >= 0).sum(axis=1)
        short_rows = np.flatnonzero(item_counts < length)
        if not len(short_rows):
            return
        columns = lists.columns[short_rows]
        scores = lists.scores[short_rows]
        listed = to_sparse_matrix(TopK(columns, np.ones_like(scores)), users.events.column_count)
        popular_filter = ItemFilter(item_filter.excluded[short_rows] + listed, self.allowed_items)
        popular = self.fallback.popularity.select_top_k(users.take(short_rows), length, popular_filter)

        offsets = np.arange(length) - item_counts[short_rows, None]
        is_filled = offsets < 0
        popular_positions = offsets.clip(0)
        columns = np.where(is_filled, columns, np.take_along_axis(popular.columns, popular_positions, 1))
        scores = np.where(is_filled, scores, np.take_along_axis(popular.scores, popular_positions, 1))
        # Sorting by score must give the same order as sorting by rank.
        lists.set_rows(short_rows, TopK(columns, np.minimum.accumulate(scores, axis=1)))

    def _rank_items_with_cap(self, users: UserBatch, item_filter: ItemFilter, cap: CategoryCap) -> tuple[TopK, Array]:
        """Apply `cap` to a longer ranking, and repeat with a longer one for the users whose list is still short."""
        lists = TopK.create_empty(len(users), self.list_length)
        sources = np.zeros((len(users), self.list_length), np.int8)
        item_count = users.events.column_count
        max_length = min(self.list_length, cap.compute_max_list_length(self.allowed_items))
        pending_rows = np.arange(len(users))
        depth = min(INITIAL_DEPTH_FACTOR * self.list_length, item_count)
        while len(pending_rows):
            retry_rows = []
            for batch in split_by_weight(np.full(len(pending_rows), depth), CANDIDATE_BATCH_SIZE):
                rows = pending_rows[batch]
                candidates, candidate_sources = self._rank_items(users.take(rows), depth, item_filter.take(rows))
                positions = cap.select_positions(candidates.columns, self.list_length)
                lists.set_rows(rows, _take_positions(candidates, positions))
                sources[rows] = np.take_along_axis(candidate_sources, positions, 1)
                is_short = (positions >= 0).sum(axis=1) < max_length
                has_more_candidates = (candidates.columns[:, -1] >= 0) & (depth < item_count)
                retry_rows.append(rows[is_short & has_more_candidates])
            pending_rows = np.concatenate(retry_rows)
            depth = min(depth * DEPTH_GROWTH_FACTOR, item_count)
        return lists, sources


def recommend_items(
    model: FittedModel, filters: Filters, context: Context, *, top: int, new_events: ScannedTable | None = None
) -> ResultTable:
    """Return the top-N list of each target user.

    Args:
        model: The fitted model.
        filters: The target users, and the items and pairs that may be listed.
        context: The session and the settings.
        top: The length of each list.
        new_events: Events since training, from `read_new_events`.
    """
    recommender = create_recommender(model, context, top=top, allowed_items=filters.allowed_items)
    target_users, user_ids = select_target_users(
        model,
        context,
        requested_ids=filters.target_users,
        new_events=new_events,
        blocked_pairs=filters.blocked_user_items,
    )
    explain = context.config.explain
    tables = target_users.map(_build_recommendation_table, recommender, user_ids, model.items.ids, explain=explain)
    schema = _build_recommendation_schema(user_ids, model.items.ids, explain=explain)
    return ResultTable(tables, schema, context, group_column="user")


def create_recommender(
    model: FittedModel, context: Context, *, top: int, allowed_items: Array | None = None
) -> TopNRecommender:
    """Return the recommender that applies the `recommend.*` settings to the lists of `model`.

    Args:
        model: The fitted model.
        context: The settings.
        top: The length of each list.
        allowed_items: An (items,) mask of the items that may be listed, or None for all.
    """
    settings = context.config.recommend
    category_cap = None
    if settings.category is not None:
        categories = model.items.get_category_matrix(settings.category)[: model.items.count]
        category_cap = CategoryCap(categories=categories, max_items=settings.per_category or 0)
    if allowed_items is not None and allowed_items.all():
        allowed_items = None
    return TopNRecommender(
        scorer=model.scorer.get_ranking_scorer(),
        fallback=model.fallback,
        list_length=min(validate_top(top), model.items.count),
        allowed_items=allowed_items,
        category_cap=category_cap,
        outlier_users=OutlierUsers.from_model(model),
    )


def _take_positions(lists: TopK, positions: Array) -> TopK:
    """Return the entries of `lists` at `positions`, where -1 gives an empty entry."""
    is_empty = positions < 0
    columns = np.where(is_empty, -1, np.take_along_axis(lists.columns, positions, 1))
    scores = np.where(is_empty, -np.inf, np.take_along_axis(lists.scores, positions, 1))
    return TopK(columns, scores)


def _build_recommendation_schema(user_ids: IdMap, item_ids: IdMap, *, explain: bool) -> pa.Schema:
    types = {
        "user": user_ids.values.type,
        "item": item_ids.values.type,
        "rank": pa.int32(),
        "score": pa.float64(),
        "source": pa.string(),
    }
    if explain:
        types["because"] = item_ids.values.type
    return pa.schema(types)


def _build_recommendation_table(
    target_users: TargetUsers, recommender: TopNRecommender, user_ids: IdMap, item_ids: IdMap, *, explain: bool
) -> pa.Table:
    """Return the lists of one block of users, with one row for each recommended item."""
    schema = _build_recommendation_schema(user_ids, item_ids, explain=explain)
    tables = [schema.empty_table()]
    if not len(target_users.users):
        return tables[0]
    similarity = recommender.scorer.get_item_similarity() if explain else None
    user_costs = target_users.users.events.row_degrees + max(MIN_USER_COST, recommender.list_length)
    for batch_slice in split_by_weight(user_costs, MAX_BATCH_COST):
        batch = target_users.take(np.arange(batch_slice.start, batch_slice.stop))
        lists, list_sources = recommender(batch.users, batch.blocked)
        rows, positions = np.nonzero(lists.columns >= 0)
        items = lists.columns[rows, positions]
        scores = lists.scores[rows, positions].astype(float)
        sources = list_sources[rows, positions]
        if recommender.scorer.predicts_ratings and recommender.fallback.rating_range:
            scores = scores.clip(*recommender.fallback.rating_range)
        columns = {
            "user": user_ids.decode(batch.users.codes[rows]),
            "item": item_ids.decode(items),
            "rank": positions.astype(np.int32) + 1,
            "score": scores,
            "source": pa.array(SOURCES).take(sources),
        }
        if explain:
            reasons = explain_recommendations(similarity, batch.users, rows, items)
            columns["because"] = item_ids.decode(np.where(sources == FALLBACK, NO_REASON, reasons))
        tables.append(pa.table(columns, schema=schema))
    return pa.concat_tables(tables)
