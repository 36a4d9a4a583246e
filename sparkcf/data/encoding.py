"""Encode the ids in the batches of a table as codes. The table is read once, and only distinct ids reach the driver."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.histogram import Histogram
from sparkcf.data.id_map import IdMap
from sparkcf.data.schema import BEHAVIOR, EVENT_FIELDS, RATING, TIMESTAMP, EventSchema
from sparkcf.engine.base import Shards
from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize, unify_id_types
from sparkcf.io.readers.raw_batch import ColumnInfo
from sparkcf.io.readers.validation import ValidatedBatch, check_headers, find_common_roles
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Entries
from sparkcf.progress import logger

MAX_BEHAVIORS = 64
# The uint8 index of a behavior that the caller does not know.
UNKNOWN_BEHAVIOR = 255
# The driver deduplicates the ids that it has received when it holds more than this many unmerged ones.
ID_MERGE_BATCH_SIZE = 4_000_000


@dataclass(frozen=True, kw_only=True)
class FactorizedBatch:
    """A batch of events, dictionary-encoded against its own distinct values.

    Attributes:
        users: The batch's distinct user ids.
        items: The batch's distinct item ids.
        behaviors: The batch's distinct behavior names.
        entries: The events. Their rows, columns and behaviors are indices into `users`, `items` and `behaviors`.
        dropped: The number of dropped input rows, by cause.
        column_info: How the input's columns were mapped to roles.
    """

    users: pa.Array
    items: pa.Array
    behaviors: tuple[str, ...]
    entries: Entries
    dropped: Counter[str]
    column_info: ColumnInfo

    def encode(self, users: IdMap, items: IdMap, shape: tuple[int, int], behaviors: tuple[str, ...]) -> Entries:
        """Return the entries with global codes, without those whose user, item or behavior is unknown.

        Args:
            users: The global user codes.
            items: The global item codes.
            shape: The user count and the item count. A code at or beyond its count is treated as unknown.
            behaviors: The name of each global behavior index.
        """
        user_count, item_count = shape
        user_codes = users.encode(self.users)
        item_codes = items.encode(self.items)
        behavior_indices = np.array(
            [behaviors.index(name) if name in behaviors else UNKNOWN_BEHAVIOR for name in self.behaviors], np.uint8
        )
        arrays = dict(self.entries.arrays)
        if self.entries.has_behaviors:
            arrays[BEHAVIOR.key] = behavior_indices.take(self.entries.behaviors)
        entries = Entries(user_codes.take(self.entries.rows), item_codes.take(self.entries.columns), arrays)
        are_all_ids_known = (user_codes < user_count).all() and (item_codes < item_count).all()
        if are_all_ids_known and UNKNOWN_BEHAVIOR not in behavior_indices:
            return entries
        is_known = (entries.rows < user_count) & (entries.columns < item_count)
        if entries.has_behaviors:
            is_known &= entries.behaviors != UNKNOWN_BEHAVIOR
        return entries.take(is_known)

    def select(self, mask: Array) -> FactorizedBatch:
        """Return the entries where `mask` is true, without the ids that only the other entries have."""
        if mask.all():
            return self
        entries = self.entries.take(mask)
        user_indices, rows = np.unique(entries.rows, return_inverse=True)
        item_indices, columns = np.unique(entries.columns, return_inverse=True)
        entries = Entries(rows.astype(entries.rows.dtype), columns.astype(entries.columns.dtype), entries.arrays)
        return replace(self, users=self.users.take(user_indices), items=self.items.take(item_indices), entries=entries)


@dataclass(frozen=True, kw_only=True)
class ScannedTable:
    """A cached table of events, and a summary of it on the driver.

    Attributes:
        batches: The events. Every batch has the arrays of `schema`.
        users: The distinct user ids.
        user_row_counts: The number of rows of each of `users`.
        items: The distinct item ids.
        behaviors: The distinct behavior names in sorted order, or none if there is no behavior column.
        schema: The optional fields that the events have.
        dropped: The number of dropped input rows, by cause.
        column_infos: The column mapping of each batch that has rows.
        rating_histogram: The distribution of the ratings.
        day_histogram: The distribution of the timestamps, by day since 1970.
    """

    batches: Shards[FactorizedBatch]
    users: pa.Array
    user_row_counts: Array
    items: pa.Array
    behaviors: tuple[str, ...]
    schema: EventSchema
    dropped: Counter[str]
    column_infos: list[ColumnInfo]
    rating_histogram: Histogram
    day_histogram: Histogram

    @property
    def row_count(self) -> int:
        """The total number of rows of `users`."""
        return int(self.user_row_counts.sum())


@dataclass(frozen=True, kw_only=True)
class _DistinctIds:
    """The distinct ids of one or more batches, and the number of rows of each user."""

    users: pa.Array
    user_row_counts: Array
    items: pa.Array


@dataclass(frozen=True, kw_only=True)
class _BatchSummary:
    """The values that the driver needs from one batch. See `ScannedTable`."""

    ids: _DistinctIds
    behaviors: tuple[str, ...]
    schema: EventSchema
    dropped: Counter[str]
    column_info: ColumnInfo
    rating_histogram: Histogram
    day_histogram: Histogram


def scan_table(batches: Shards[ValidatedBatch]) -> ScannedTable:
    """Factorize, cache and summarize `batches`. Raise UserError if their headers or their columns are inconsistent."""
    table = summarize_batches(batches.map(_factorize_batch).cache())
    check_headers(table.column_infos)
    if table.column_infos and table.column_infos[0].message:
        logger.info("columns: %s", table.column_infos[0].message)
    return table


def summarize_batches(batches: Shards[FactorizedBatch]) -> ScannedTable:
    """Collect the distinct ids, the counts and the histograms of the cached `batches`, in one pass."""
    rating_histogram = Histogram()
    day_histogram = Histogram()
    id_sets: list[_DistinctIds] = []
    behaviors: set[str] = set()
    dropped: Counter[str] = Counter()
    column_infos = []
    all_schemas = []
    nonempty_schemas = []
    for summary in batches.stream(_summarize_batch):
        rating_histogram += summary.rating_histogram
        day_histogram += summary.day_histogram
        behaviors.update(summary.behaviors)
        dropped.update(summary.dropped)
        all_schemas.append(summary.schema)
        if len(summary.ids.users):
            column_infos.append(summary.column_info)
            nonempty_schemas.append(summary.schema)
        id_sets.append(summary.ids)
        # The first set is the result of the previous merge.
        if sum(len(ids.users) + len(ids.items) for ids in id_sets[1:]) > ID_MERGE_BATCH_SIZE:
            id_sets = [_merge_ids(id_sets)]
    behavior_names = tuple(sorted(behaviors))
    _validate_behavior_count(behavior_names)
    schema = _unify_schemas(nonempty_schemas or all_schemas[:1])
    if any(batch_schema != schema for batch_schema in all_schemas):
        batches = batches.map(_convert_to_schema, schema)
    distinct_ids = _merge_ids(id_sets)
    return ScannedTable(
        batches=batches,
        users=distinct_ids.users,
        user_row_counts=distinct_ids.user_row_counts,
        items=distinct_ids.items,
        behaviors=behavior_names,
        schema=schema,
        dropped=dropped,
        column_infos=column_infos,
        rating_histogram=rating_histogram,
        day_histogram=day_histogram,
    )


def _factorize_batch(batch: ValidatedBatch) -> FactorizedBatch:
    """Dictionary-encode the ids and the behaviors, with indices of the narrowest dtype."""
    table = batch.table
    users, user_indices = factorize(table["user"])
    items, item_indices = factorize(table["item"])
    arrays = {
        field.key: table[field.role].to_numpy() for field in (RATING, TIMESTAMP) if field.role in table.column_names
    }
    behaviors: tuple[str, ...] = ()
    if BEHAVIOR.role in table.column_names:
        distinct_behaviors, behavior_indices = factorize(table[BEHAVIOR.role])
        behaviors = tuple(distinct_behaviors[: MAX_BEHAVIORS + 1].to_pylist())
        _validate_behavior_count(behaviors)
        arrays[BEHAVIOR.key] = behavior_indices.astype(np.uint8)
    rows = user_indices.astype(np.min_scalar_type(len(users)))
    columns = item_indices.astype(np.min_scalar_type(len(items)))
    return FactorizedBatch(
        users=users,
        items=items,
        behaviors=behaviors,
        entries=Entries(rows, columns, arrays),
        dropped=batch.dropped,
        column_info=batch.column_info,
    )


def _summarize_batch(batch: FactorizedBatch) -> _BatchSummary:
    entries = batch.entries
    user_row_counts = np.bincount(entries.rows, minlength=len(batch.users))
    return _BatchSummary(
        ids=_DistinctIds(users=batch.users, user_row_counts=user_row_counts, items=batch.items),
        behaviors=batch.behaviors,
        schema=EventSchema.from_keys(entries.arrays),
        dropped=batch.dropped,
        column_info=batch.column_info,
        rating_histogram=Histogram.from_ratings(entries.ratings) if entries.has_ratings else Histogram(),
        day_histogram=Histogram.from_timestamps(entries.timestamps) if entries.has_timestamps else Histogram(),
    )


def _merge_ids(id_sets: Sequence[_DistinctIds]) -> _DistinctIds:
    """Return the union of the ids in one type, and sum the row counts by user."""
    users, user_indices = factorize(pa.chunked_array(unify_id_types([ids.users for ids in id_sets])))
    row_counts = np.concatenate([ids.user_row_counts for ids in id_sets])
    return _DistinctIds(
        users=users,
        user_row_counts=np.bincount(user_indices, row_counts, len(users)).astype(np.int64),
        items=pc.unique(pa.chunked_array(unify_id_types([ids.items for ids in id_sets]))),
    )


def _unify_schemas(schemas: Sequence[EventSchema]) -> EventSchema:
    """Return the schema of a table whose batches have `schemas`, or raise UserError if they are incompatible."""
    roles = find_common_roles([[field.role for field in schema.fields] for schema in schemas])
    return EventSchema.from_keys([field.key for field in EVENT_FIELDS if field.role in roles])


def _convert_to_schema(batch: FactorizedBatch, schema: EventSchema) -> FactorizedBatch:
    """Give `batch` exactly the arrays of `schema`. An empty or unrated batch gets defaults for those it lacks."""
    entries = batch.entries
    arrays = {
        field.key: entries.arrays[field.key]
        if field.key in entries.arrays
        else np.full(len(entries.rows), field.default)
        for field in schema.fields
    }
    return replace(batch, entries=replace(entries, arrays=arrays))


def _validate_behavior_count(names: Sequence[str]) -> None:
    if len(names) > MAX_BEHAVIORS:
        raise UserError(
            f"the behavior column has more than {MAX_BEHAVIORS} distinct values ({', '.join(names[:3])}, ...): "
            "set columns.behavior to the correct column."
        )
