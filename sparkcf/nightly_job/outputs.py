"""Write a run's lists: `recommendations/`, `similar/` and `fallback/`."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkcf.data.encoding import ScannedTable
from sparkcf.data.id_map import IdMap
from sparkcf.engine.context import Context
from sparkcf.inference.filters import Filters
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.recommend import create_recommender, recommend_items
from sparkcf.inference.similar_items import build_similar_items_schema, find_similar_items
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.parquet import count_rows
from sparkcf.io.writers.result_table import ResultTable
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.sketches import BottomKSketch
from sparkcf.nightly_job.gates.profiling import build_list_sketch
from sparkcf.nightly_job.records import OutputCounts
from sparkcf.scorers.base import UserBatch


def write_lists(
    model: FittedModel,
    run_directory: FileSystemPath,
    context: Context,
    *,
    filters: Filters,
    top: int,
    new_events: ScannedTable | None,
) -> tuple[OutputCounts, BottomKSketch]:
    """Write each user's list, each item's similar items and the anonymous list.

    Args:
        model: The run's model. If it has no item similarity, `similar/` is an empty table.
        run_directory: The parent of the three directories.
        context: The session and the settings.
        filters: The target users, and the items and pairs that may be listed.
        top: The length of each list.
        new_events: The events to fold in, from `read_new_events`.

    Returns:
        The sizes of the lists, and a sample of the recommended pairs.
    """
    recommendations = recommend_items(model, filters, context, top=top, new_events=new_events)
    recommendations = replace(recommendations, tables=recommendations.tables.cache())
    recommendation_counts = _write_and_verify(recommendations, run_directory / "recommendations")
    item_occurrences, sketch = recommendations.tables.sum(_summarize_lists, model.items.ids)

    if model.scorer.get_ranking_scorer().get_item_similarity() is None:
        empty_table = build_similar_items_schema(model.items.ids).empty_table()
        similar_items = _to_result_table(empty_table, context, group_column="item")
    else:
        similar_items = find_similar_items(model, filters, context, top=top)
    similar_item_counts = _write_and_verify(similar_items, run_directory / "similar")

    anonymous_list = _build_anonymous_list(model, top, filters.allowed_items, context)
    _write_and_verify(_to_result_table(anonymous_list, context), run_directory / "fallback")
    counts = OutputCounts(
        rows=recommendation_counts["rows"],
        listed_users=recommendation_counts["lists"],
        listed_items=int((item_occurrences > 0).sum()),
        fallback_rows=recommendation_counts["fallback"],
        fold_in_rows=recommendation_counts["fold_in"],
        similar_rows=similar_item_counts["rows"],
    )
    return counts, sketch


def _summarize_lists(recommendations: pa.Table, item_ids: IdMap) -> tuple[Array, BottomKSketch]:
    """Return how often each item is listed, and a sample of the pairs."""
    item_codes = item_ids.encode(recommendations["item"])
    return np.bincount(item_codes, minlength=len(item_ids)), build_list_sketch(recommendations)


def _build_anonymous_list(model: FittedModel, top: int, allowed_items: Array, context: Context) -> pa.Table:
    """Return the list of a user who has no events."""
    empty_history = Block(
        start=0, column_count=model.items.count, indptr=np.zeros(2, int), columns=np.zeros(0, np.int32), arrays={}
    )
    recommender = create_recommender(model, context, top=top, allowed_items=allowed_items)
    lists, _ = recommender(UserBatch.from_block(empty_history, model.feedback_rules))
    is_filled = lists.columns >= 0
    items = lists.columns[is_filled]
    columns = {
        "item": model.items.ids.decode(items),
        "rank": np.arange(1, len(items) + 1, dtype=np.int32),
        "score": lists.scores[is_filled].astype(float),
    }
    return pa.table(columns)


def _to_result_table(table: pa.Table, context: Context, group_column: str | None = None) -> ResultTable:
    return ResultTable(context.select_executor().parallelize([table]), table.schema, context, group_column)


def _write_and_verify(result: ResultTable, directory: FileSystemPath) -> Counter[str]:
    """Write `result` and return its counts. Recount Parquet rows: an executor's disk may not be shared."""
    directory.make_dirs()
    counts = result.write(directory)
    settings = result.context.config.output
    if settings.format == "parquet":
        has_row_per_list = settings.shape == "lists" and result.group_column
        expected_row_count = counts["lists" if has_row_per_list else "rows"]
        row_count = count_rows(directory, result.context)
        if row_count != expected_row_count:
            raise OSError(f"{directory} holds {row_count:,} of the {expected_row_count:,} rows that were written.")
    return counts
