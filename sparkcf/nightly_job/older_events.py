"""Read the date partitions before the window for the seen set, and isolate the days that cannot be read."""

from dataclasses import replace
from datetime import UTC, datetime, time

from sparkcf.engine.context import Context
from sparkcf.errors import GateFailedError, find_disk_full_errno
from sparkcf.io.readers.table_reader import Source
from sparkcf.nightly_job.partitions import list_table_partition_days, select_partitions
from sparkcf.nightly_job.seen_events import CachedEvents
from sparkcf.nightly_job.window import Window
from sparkcf.progress import logger

# Bounds the bisection, which would otherwise try every day of a log that cannot be read at all.
MAX_FAILED_READS = 64


def read_older_events(
    input_path: str, time_ranges: list[Window], window_source: Source, context: Context
) -> tuple[list[CachedEvents], list[Window]]:
    """Read the partitions in `time_ranges`. A range that fails is bisected, so a corrupt partition loses only its day.

    Args:
        input_path: The whole log, as given by `--input`.
        time_ranges: The ranges to read.
        window_source: The partitions that were opened for the window, which are not read again.
        context: The session and the settings.

    Returns:
        The events that were read, and the ranges that could not be read, in time order.
    """
    # One bad row must not discard its whole partition.
    input_settings = replace(context.config.input, bad_rows="skip")
    context = replace(context, config=replace(context.config, input=input_settings))
    events: list[CachedEvents] = []
    unread_ranges: list[Window] = []
    pending_ranges = list(time_ranges)
    partition_days: list[Window] | None = None
    failure_count = 0
    first_error = ""
    while pending_ranges:
        time_range = pending_ranges.pop()
        try:
            source = _find_unopened_source(input_path, time_range, window_source, context)
            if source is not None:
                events.append(CachedEvents.from_batches(time_range.read_until_end(source, context)))
        except Exception as error:
            description = describe_read_error(error)
            failure_count += 1
            if partition_days is None:
                partition_days = list_table_partition_days(input_path, context)
            # For a table, every step of the bisection runs Spark jobs, even on a range that has no partition.
            time_range = _trim_to_first_partition(time_range, partition_days)
            halves = _bisect_at_midnight(time_range)
            if halves and failure_count < MAX_FAILED_READS:
                pending_ranges += halves
            else:
                unread_ranges.append(time_range)
                first_error = first_error or description
    if unread_ranges:
        logger.warning(
            "warning: part of the log before the window cannot be read, so items seen there may be recommended. "
            "seen.unread in run.json lists the dates, and the next run tries them again. The cause: %s",
            first_error,
        )
    return events, sorted(unread_ranges, key=lambda time_range: time_range.start)


def describe_read_error(error: Exception) -> str:
    """Return the first line of `error`, or raise it again if it reports a full disk, which is not a data error."""
    if find_disk_full_errno(error) is not None:
        raise error
    return str(error).strip().partition("\n")[0]


def _find_unopened_source(
    input_path: str, time_range: Window, window_source: Source, context: Context
) -> Source | None:
    """Return the date partitions in `time_range` that are not in `window_source`, or None if there are none."""
    if isinstance(window_source, str):  # A table with no date partitions has been read whole.
        return None
    try:
        source, _ = select_partitions(input_path, time_range, context)
    except GateFailedError:  # No file is in the range.
        return None
    if isinstance(source, list) and isinstance(window_source, list):
        opened_paths = set(window_source)
        return [path for path in source if path not in opened_paths] or None
    return source


def _trim_to_first_partition(time_range: Window, partition_days: list[Window]) -> Window:
    """Move the start of `time_range` to the first of the sorted `partition_days` that it overlaps, if there is one."""
    for day in partition_days:
        if time_range.overlaps(day):
            return Window(max(time_range.start, day.start), time_range.end)
    return time_range


def _bisect_at_midnight(time_range: Window) -> list[Window]:
    """Split `time_range` at the last UTC midnight up to its midpoint. Return [] if that is not after its start."""
    midpoint = time_range.start + (time_range.end - time_range.start) / 2
    midnight = datetime.combine(midpoint, time.min, UTC)
    if midnight <= time_range.start:
        return []
    return [Window(time_range.start, midnight), Window(midnight, time_range.end)]
