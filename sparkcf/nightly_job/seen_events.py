"""The table format of a seen set, and the kernels that filter, merge and apply it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.schema import BEHAVIOR, RATING, TIMESTAMP
from sparkcf.engine.base import Shards
from sparkcf.io.arrow_types import factorize, hash_ids, to_id_text
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.block import Block, Entries, group_indices_by_range

SEEN_SCHEMA = pa.schema(
    {
        "user": pa.string(),
        "item": pa.string(),
        "behavior": pa.string(),
        "rating": pa.float32(),
        "timestamp": pa.float64(),
    }
)
_MISSING_COLUMN_VALUES = {"behavior": "", "rating": None, "timestamp": None}


@dataclass(frozen=True, kw_only=True)
class CachedEvents:
    """Cached tables in `SEEN_SCHEMA`, and their row count by behavior."""

    tables: Shards[pa.Table]
    row_counts: Counter[str]

    @staticmethod
    def from_tables(tables: Shards[pa.Table]) -> CachedEvents:
        """Cache and count `tables`. This reads them, so a read error is raised here."""
        tables = tables.cache()
        return CachedEvents(tables=tables, row_counts=tables.sum(_count_behaviors))

    @staticmethod
    def from_batches(batches: Shards[ValidatedBatch]) -> CachedEvents:
        """Convert `batches` to `SEEN_SCHEMA`, and then cache and count them."""
        return CachedEvents.from_tables(batches.map(_normalize_events))


def select_relevant_events(events: pa.Table, feedback_rules: FeedbackRules) -> pa.Table:
    """Drop the `events` that `feedback_rules.select_seen` ignores, which are usually views."""
    relevant_behaviors = [feedback_rules.target_index, *feedback_rules.seen_indices, *feedback_rules.cancel_indices]
    has_relevant_behavior = np.isin(_encode_behaviors(events, feedback_rules), relevant_behaviors)
    is_unrated = pc.is_in(events["rating"], pa.array(feedback_rules.unrated_values, pa.float32()))
    ratings = pc.if_else(is_unrated, None, events["rating"])
    events = events.set_column(SEEN_SCHEMA.get_field_index("rating"), "rating", ratings)
    return events.filter(pc.or_(pa.array(has_relevant_behavior), events["rating"].is_valid()))


def partition_by_user(events: pa.Table, partition_count: int) -> Iterator[tuple[int, pa.Table]]:
    """Yield each of `partition_count` indices with the `events` whose user id hashes to it."""
    if not len(events):
        return
    user_ids, user_indices = factorize(events["user"])
    partition_indices = (hash_ids(user_ids) % partition_count).astype(np.int32)[user_indices]
    row_groups = group_indices_by_range(partition_indices, np.arange(partition_count + 1))
    for partition_index, row_indices in enumerate(row_groups):
        yield partition_index, events.take(row_indices)


def merge_events(tables: list[pa.Table]) -> pa.Table:
    """Return one row for each (user, item, behavior) in `tables`, so that overlapping windows add nothing."""
    events = pa.concat_tables([SEEN_SCHEMA.empty_table(), *(table.cast(SEEN_SCHEMA) for table in tables)])
    groups = events.group_by(["user", "item", "behavior"], use_threads=False)
    merged = groups.aggregate([("rating", "max"), ("timestamp", "max")])
    return merged.rename_columns({"rating_max": "rating", "timestamp_max": "timestamp"}).select(SEEN_SCHEMA.names)


def find_excluded_pairs(events: pa.Table, feedback_rules: FeedbackRules, *, has_timestamps: bool) -> ValidatedBatch:
    """Return the `user, item` rows that count as seen.

    Args:
        events: All the merged events of some users.
        feedback_rules: Which events exclude an item, and which cancel that.
        has_timestamps: Whether the log has timestamps, which order a cancellation and a purchase.
    """
    if not len(events):
        return ValidatedBatch(events.select(["user", "item"]))
    user_ids, user_indices = factorize(events["user"])
    item_ids, item_indices = factorize(events["item"])
    arrays = {
        BEHAVIOR.key: _encode_behaviors(events, feedback_rules).to_numpy(),
        RATING.key: events["rating"].to_numpy(),
    }
    if has_timestamps:
        arrays[TIMESTAMP.key] = events["timestamp"].fill_null(0).to_numpy()
    block = Block.from_entries(Entries(user_indices, item_indices, arrays), 0, len(user_ids), len(item_ids))
    seen = feedback_rules.select_seen(block)
    return ValidatedBatch(pa.table({"user": user_ids.take(seen.rows), "item": item_ids.take(seen.columns)}))


def _count_behaviors(events: pa.Table) -> Counter[str]:
    return Counter({entry["values"]: entry["counts"] for entry in events["behavior"].value_counts().to_pylist()})


def _normalize_events(batch: ValidatedBatch) -> pa.Table:
    """Convert `batch` to `SEEN_SCHEMA`. Ids become text, because their type may differ between partitions."""
    table = batch.table
    columns = {role: to_id_text(table[role]) for role in ("user", "item")}
    for role, default in _MISSING_COLUMN_VALUES.items():
        if role in table.column_names:
            columns[role] = table[role]
        else:
            columns[role] = pa.repeat(pa.scalar(default, SEEN_SCHEMA.field(role).type), len(table))
    columns["rating"] = pc.if_else(pc.is_nan(columns["rating"]), None, columns["rating"])
    return pa.table(columns).cast(SEEN_SCHEMA)


def _encode_behaviors(events: pa.Table, feedback_rules: FeedbackRules) -> pa.ChunkedArray:
    """Return each event's behavior index. An event with no behavior has the target behavior."""
    return pc.index_in(events["behavior"], pa.array(feedback_rules.behaviors)).fill_null(feedback_rules.target_index)
