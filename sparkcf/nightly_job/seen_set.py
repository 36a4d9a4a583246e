"""Keep the items that users have seen before the window excluded from their lists.

Each run stores the latest event of every (user, item, behavior) that can exclude an item, and the next run merges its
window into that set. Events are stored, not pairs, because a later purchase can undo a cancellation.
"""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import reduce

import pyarrow as pa

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.parquet import count_rows, read_parquet, write_parquet
from sparkcf.io.readers.table_reader import Source
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.nightly_job.older_events import describe_read_error, read_older_events
from sparkcf.nightly_job.records import RunRecord, SeenMetadata, format_time
from sparkcf.nightly_job.run_store import StoredRun
from sparkcf.nightly_job.seen_events import (
    SEEN_SCHEMA,
    CachedEvents,
    find_excluded_pairs,
    merge_events,
    partition_by_user,
    select_relevant_events,
)
from sparkcf.nightly_job.window import Window
from sparkcf.progress import logger
from sparkcf.redaction import redact

SEEN_DIRECTORY = "seen"
ROWS_PER_PARTITION = 1_000_000
# No date partition is recognized before this.
MIN_PARTITION_TIME = datetime(1900, 1, 1, tzinfo=UTC)
# These settings change neither which rows are read nor which events exclude an item.
_IRRELEVANT_SETTINGS = ("weights", "liked", "min_events", "max_events", "categories", "bad_rows", "outliers")


def is_seen_set_needed(context: Context) -> bool:
    """Return whether, under the settings of `context`, events before the window can exclude an item."""
    return context.config.nightly.window_days is not None and context.config.events.seen != ()


def update_seen_set(
    *,
    run_directory: FileSystemPath,
    previous_run: StoredRun | None,
    input_path: str,
    window: Window,
    window_source: Source,
    window_events: Shards[ValidatedBatch],
    dataset: Dataset,
    context: Context,
) -> tuple[Shards[ValidatedBatch], SeenMetadata]:
    """Write this run's seen set.

    Args:
        run_directory: The directory of the run that is being built.
        previous_run: The accepted run before this one, if there is one.
        input_path: The whole log, as given by `--input`.
        window: This run's window.
        window_source: The partitions of the log that were opened for the window.
        window_events: The rows of `window_source`, including those before the window.
        dataset: The events in the window.
        context: The session and the settings.

    Returns:
        The `user, item` rows to exclude, and the metadata for run.json.
    """
    fingerprint = _compute_fingerprint(input_path, dataset.feedback_rules, context)
    sources = [CachedEvents.from_batches(window_events)]
    missing_ranges = [Window(MIN_PARTITION_TIME, window.start)]
    if previous_run is not None:
        previous_events = _load_seen_set(previous_run, fingerprint, window, context)
        if previous_events is not None:
            sources.append(previous_events)
            missing_ranges = _find_missing_ranges(previous_run.record, window)
    older_events, unread_ranges = read_older_events(input_path, missing_ranges, window_source, context)
    sources += older_events

    row_counts = sum((source.row_counts for source in sources), Counter[str]())
    feedback_rules = _extend_feedback_rules(dataset.feedback_rules, set(row_counts), context)
    seen_set = _merge_sources(sources, row_counts.total(), feedback_rules, context).cache()
    write_parquet(seen_set, SEEN_SCHEMA, run_directory / SEEN_DIRECTORY, context)
    metadata = SeenMetadata(
        fingerprint=fingerprint,
        rows=seen_set.sum(len),
        window_start=format_time(window.start),
        unread=[[format_time(time_range.start), format_time(time_range.end)] for time_range in unread_ranges],
    )
    excluded_pairs = seen_set.map(find_excluded_pairs, feedback_rules, has_timestamps=dataset.has_timestamps)
    return excluded_pairs.checkpoint(), metadata


def _compute_fingerprint(input_path: str, feedback_rules: FeedbackRules, context: Context) -> str:
    """Hash what decides the content of a seen set. Defaults are omitted, so a new setting invalidates no set."""
    config = context.config
    overrides = {}
    for section in (config.columns, config.input, config.events):
        defaults = type(section)()
        for name, value in asdict(section).items():
            if name not in _IRRELEVANT_SETTINGS and value != getattr(defaults, name):
                overrides[f"{type(section).__name__}.{name}"] = value
    sample_seed = config.seed if config.input.sample < 1 else None
    target = feedback_rules.behaviors[feedback_rules.target_index]
    identity = [redact(input_path).rstrip("/"), config.nightly.partition, target, sample_seed, overrides]
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()


def _load_seen_set(run: StoredRun, fingerprint: str, window: Window, context: Context) -> CachedEvents | None:
    """Return the seen set of `run`, or None if it is absent, damaged, later than `window` or for other settings."""
    metadata = run.record.get("seen")
    if metadata is None or metadata.get("fingerprint") != fingerprint or run.record["as_of"] > format_time(window.end):
        return None
    directory = run.directory / SEEN_DIRECTORY
    expected_row_count = metadata["rows"]
    try:
        row_count = count_rows(directory, context)
        if row_count != expected_row_count:
            raise OSError(f"it has {row_count:,} of {expected_row_count:,} rows")
        return CachedEvents.from_tables(read_parquet(directory, context.select_executor(row_count=row_count), context))
    except Exception as error:  # Arrow, Spark and Hadoop each raise their own types for a damaged file.
        logger.warning("cannot read %s, so it is rebuilt from the log: %s", directory, describe_read_error(error))
        return None


def _find_missing_ranges(previous_run: RunRecord, window: Window) -> list[Window]:
    """Return the time ranges before `window` that the seen set of `previous_run` does not cover."""
    metadata = previous_run["seen"]
    ranges = list(metadata["unread"])
    if previous_run["as_of"] < format_time(window.start):
        # From the previous window's start, since its last events may have arrived after that run.
        ranges.append([metadata["window_start"], format_time(window.start)])
    return [Window(datetime.fromisoformat(start), datetime.fromisoformat(end)) for start, end in ranges]


def _extend_feedback_rules(feedback_rules: FeedbackRules, behaviors: set[str], context: Context) -> FeedbackRules:
    """Add to `feedback_rules` the `behaviors` that occur only before the window, such as a return."""
    added_behaviors = sorted(behaviors - {"", *feedback_rules.behaviors})
    if not added_behaviors or feedback_rules.behaviors == ("",):
        return feedback_rules
    settings = replace(context.config.events, target=feedback_rules.behaviors[feedback_rules.target_index])
    extended = FeedbackRules.from_settings((*feedback_rules.behaviors, *added_behaviors), settings)
    return replace(
        feedback_rules, behaviors=extended.behaviors, cancel_indices=extended.cancel_indices, weights=extended.weights
    )


def _merge_sources(
    sources: list[CachedEvents], row_count: int, feedback_rules: FeedbackRules, context: Context
) -> Shards[pa.Table]:
    """Drop the irrelevant events of `sources`, shuffle the others by user, and merge repeated events."""
    executor = context.select_executor(row_count=row_count)
    partition_count = context.config.blocks or 1 + row_count // ROWS_PER_PARTITION
    relevant_events = [
        source.tables.map(select_relevant_events, feedback_rules).move_to(executor) for source in sources
    ]
    events = reduce(lambda left, right: left.union(right), relevant_events)
    return events.map(partition_by_user, partition_count).shuffle(partition_count).map(merge_events)
