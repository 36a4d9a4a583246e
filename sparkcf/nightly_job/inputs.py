"""Read what a run needs before it has a model: the window's events, and the allow and block lists."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow.compute as pc

from sparkcf.data.dataset import Dataset
from sparkcf.data.id_map import IdMap
from sparkcf.data.ingest import ingest
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.errors import GateFailedError
from sparkcf.io.filesystem import resolve_path
from sparkcf.io.readers.table_reader import TABLE_PREFIX, Source, read_filter
from sparkcf.io.readers.table_specs import ALLOW_SPEC, BLOCK_SPEC, TableSpec
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.nightly_job.gates.profile import Measures
from sparkcf.nightly_job.partitions import select_partitions
from sparkcf.nightly_job.request import NightlyRequest
from sparkcf.nightly_job.seen_set import is_seen_set_needed
from sparkcf.nightly_job.window import Window
from sparkcf.progress import logger


@dataclass(frozen=True, kw_only=True)
class WindowRows:
    """The cached rows of the input. They are released before training.

    Attributes:
        source: The partitions that overlap the window.
        opened: Their rows before the window's end, including those before its start.
        inside: The rows in the window.
    """

    source: Source
    opened: Shards[ValidatedBatch]
    inside: Shards[ValidatedBatch]


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """A run's ingested input.

    Attributes:
        dataset: The events in the window.
        newest_time: The time of the last event or, without timestamps, the end of the last date partition.
        allow_list: The cached rows of `--allow`.
        block_list: The cached rows of `--block`.
        filter_sizes: The measures `allowed_items` and `blocked_rows`, for the filters that are set.
    """

    dataset: Dataset
    newest_time: datetime | None
    allow_list: Shards[ValidatedBatch] | None
    block_list: Shards[ValidatedBatch] | None
    filter_sizes: Measures


def read_inputs(request: NightlyRequest, window: Window, context: Context) -> tuple[RunInputs, WindowRows]:
    """Read the inputs of `request` for `window`, under the settings of `context`.

    Raises:
        GateFailedError: The window or the allow list is empty, so there can be no run to promote.
    """
    paths = request.paths
    source, newest_time = select_partitions(paths["input"], window, context)
    opened_rows = window.read_until_end(source, context)
    if is_seen_set_needed(context):
        opened_rows = opened_rows.cache()
    window_rows = window.select_rows(opened_rows).cache()
    allow_list, allow_row_count = _read_filter_rows(paths.get("allow"), ALLOW_SPEC, context)
    if allow_list is not None and not allow_row_count and context.config.gates.allow == "refuse":
        raise GateFailedError(f"the allow list {paths['allow']} is empty.")
    block_list, block_row_count = _read_filter_rows(paths.get("block"), BLOCK_SPEC, context)
    _require_events(window_rows)
    dataset = ingest(window_rows, context, paths.get("users"), paths.get("items"))

    filter_sizes: Measures = {}
    if allow_list is not None:
        item_codes = allow_list.stack(_encode_distinct_items, dataset.items.ids)
        filter_sizes["allowed_items"] = len(np.unique(item_codes[item_codes < dataset.items.count]))
    if block_list is not None:
        filter_sizes["blocked_rows"] = block_row_count
    if dataset.has_timestamps:
        newest_time = datetime.fromtimestamp(dataset.statistics.last_time, UTC)
    inputs = RunInputs(
        dataset=dataset,
        newest_time=newest_time,
        allow_list=allow_list,
        block_list=block_list,
        filter_sizes=filter_sizes,
    )
    return inputs, WindowRows(source=source, opened=opened_rows, inside=window_rows)


def to_absolute_path(path: str, context: Context) -> str:
    """Return `path` resolved against the working directory of `context`'s session. A `table:NAME` is unchanged."""
    return path if path.startswith(TABLE_PREFIX) else resolve_path(context.spark, path).text


def _read_filter_rows(
    path: str | None, table_spec: TableSpec, context: Context
) -> tuple[Shards[ValidatedBatch] | None, int]:
    """Return the cached rows at `path`, or None without a path, and their number."""
    if path is None:
        return None, 0
    batches = read_filter(path, table_spec, context).cache()
    summaries = batches.collect(lambda batch: (len(batch.table), batch.column_info.message))
    column_message = next((message for row_count, message in summaries if row_count), "")
    if column_message:
        logger.info("%s: %s", table_spec.name, column_message)
    return batches, sum(row_count for row_count, _ in summaries)


def _encode_distinct_items(batch: ValidatedBatch, item_ids: IdMap) -> Array:
    return item_ids.encode(pc.unique(batch.table["item"]))


def _require_events(batches: Shards[ValidatedBatch]) -> None:
    """Raise GateFailedError, with the counts of dropped rows, if `batches` has no rows."""
    row_count, dropped_counts = batches.sum(lambda batch: (len(batch.table), batch.dropped))
    if not row_count:
        details = "".join(f"; {count:,} rows {cause}" for cause, count in dropped_counts.items())
        raise GateFailedError(f"the input is empty{details}.")
