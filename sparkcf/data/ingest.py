"""Build a `Dataset` from an event table and optional attribute tables."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkcf.data.attributes import EntityTable
from sparkcf.data.cleaning import clean_events, infer_cleaning_rules
from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import shuffle_into_blocks
from sparkcf.data.encoding import FactorizedBatch, ScannedTable, scan_table
from sparkcf.data.feedback import UNNAMED_BEHAVIORS, merge_repeated_pairs
from sparkcf.data.id_map import IdMap
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context, compute_block_bounds
from sparkcf.errors import UserError
from sparkcf.io.readers.table_reader import Source, read_attributes, read_table
from sparkcf.io.readers.table_specs import EVENTS_SPEC
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.block import Block
from sparkcf.progress import logger
from sparkcf.settings.tables import InputSettings


def ingest(
    events: Source | Shards[ValidatedBatch], context: Context, users: Source | None = None, items: Source | None = None
) -> Dataset:
    """Read, clean and encode the events, and shuffle them into blocks of users.

    Args:
        events: The event table, or its batches if it has already been read.
        context: The settings and the executors.
        users: The table of user attributes.
        items: The table of item attributes.
    """
    # The attribute tables are small, so they are read first: an error in one is then reported without delay.
    user_attributes = None if users is None else read_attributes(users, "user", context)
    item_attributes = None if items is None else read_attributes(items, "item", context)

    all_events = scan_table(events if isinstance(events, Shards) else read_table(events, EVENTS_SPEC, context))
    cleaning_rules = infer_cleaning_rules(all_events, context.config.events)
    all_events = clean_events(all_events, cleaning_rules)
    table = _filter_users_by_row_count(all_events, context.config.input)
    if not table.row_count:
        causes = "".join(f"; {count:,} {cause}" for cause, count in table.dropped.items())
        raise UserError(f"the input has no rows{causes}.")

    user_ids = IdMap.from_distinct(table.users)
    item_ids = IdMap.from_distinct(table.items)
    logger.info(f"read {table.row_count:,} rows: {len(user_ids):,} users, {len(item_ids):,} items")
    blocks = _build_blocks(table, user_ids, item_ids, context)
    if table.schema.has_ratings and not table.schema.has_behaviors:
        blocks = blocks.map(merge_repeated_pairs, add_values=cleaning_rules.has_strengths)

    dataset = Dataset(
        users=_build_entity_table(user_ids, user_attributes, "user"),
        items=_build_entity_table(item_ids, item_attributes, "item"),
        events=blocks.cache(),
        schema=table.schema,
        behaviors=table.behaviors or UNNAMED_BEHAVIORS,
        config=context.config,
        rows_read=table.row_count + table.dropped.total(),
        dropped=dict(table.dropped),
        cleaning_rules=cleaning_rules,
    )
    # Excluding users can leave items with no events.
    return dataset if table.row_count == all_events.row_count else dataset.compact()


def _filter_users_by_row_count(table: ScannedTable, settings: InputSettings) -> ScannedTable:
    """Remove the ids of the users outside `min_events` and `max_events`. Encoding then drops their rows."""
    row_counts = table.user_row_counts
    is_below_minimum = row_counts < settings.min_events
    is_above_maximum = row_counts > (settings.max_events or np.inf)
    is_retained = ~(is_below_minimum | is_above_maximum)
    if is_retained.all():
        return table
    dropped = Counter(
        {
            "rows of users under input.min_events": int(row_counts[is_below_minimum].sum()),
            "rows of users over input.max_events": int(row_counts[is_above_maximum].sum()),
        }
    )
    return replace(
        table,
        users=table.users.filter(is_retained),
        user_row_counts=row_counts[is_retained],
        dropped=table.dropped + dropped,
    )


def _build_blocks(table: ScannedTable, user_ids: IdMap, item_ids: IdMap, context: Context) -> Shards[Block]:
    """Encode the rows of `table`, and shuffle them into user blocks of about equal size."""
    user_degrees = np.zeros(len(user_ids), np.int64)
    user_degrees[user_ids.encode(table.users)] = table.user_row_counts
    executor = context.select_executor(row_count=table.row_count)
    shape = (len(user_ids), len(item_ids))
    entries = table.batches.move_to(executor).map(FactorizedBatch.encode, user_ids, item_ids, shape, table.behaviors)
    bounds = compute_block_bounds(user_degrees, executor, context.config.blocks)
    return shuffle_into_blocks(entries, bounds, len(item_ids))


def _build_entity_table(ids: IdMap, attributes: tuple[pa.Array, pa.Table] | None, role: str) -> EntityTable:
    """Join `ids` with the result of `read_attributes`, if there is one."""
    entities = EntityTable(ids, len(ids))
    if attributes is None:
        return entities
    attribute_ids, attribute_table = attributes
    return entities.with_attributes(attribute_ids, attribute_table, role)
