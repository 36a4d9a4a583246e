"""Partition pruning: the date partitions of a log that are outside a window are never opened, nor even listed."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

lazy from pyspark.sql import DataFrame, functions

from sparkcf.engine.context import Context
from sparkcf.errors import GateFailedError
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.readers.file_listing import is_hidden, list_data_children
from sparkcf.io.readers.table_reader import TABLE_PREFIX, Source, resolve_input_paths
from sparkcf.nightly_job.window import Window

ONE_DAY = timedelta(days=1)
# The default for `nightly.partition`. Any other date, such as a user's sign-up, is not the date of the events.
DATE_KEY_PATTERN = r"(?:(?:event|log|partition|p)_?)?(?:date|dt|day|ds)"
# /year=2026, /year=2026/month=1, /year=2026/month=1/day=31, or the same without the keys.
_NESTED_DATE_PATTERN = r"/(?:year=)?((?:19|20)\d\d)(?:/(?:month=)?(\d\d?)(?:/(?:day=)?(\d\d?))?)?(?=/|$)"
# A table's partition value is a date if it starts with YYYYMMDD once its hyphens are removed.
_COMPACT_DATE_PATTERN = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"
_COMPACT_DATE_LENGTH = 8


def select_partitions(input_path: str, window: Window, context: Context) -> tuple[Source, datetime | None]:
    """Select the date partitions of a log that overlap a window, and everything that is not in a date partition.

    Args:
        input_path: A path, a glob or `table:NAME`.
        window: The time range.
        context: The session and the settings.

    Returns:
        The source to read, which is a list of paths, a filtered DataFrame or `input_path` itself. Then the end time
        of the last selected partition, or None unless the log is files in date partitions.

    Raises:
        GateFailedError: The log exists, and none of its files is selected.
    """
    if input_path.startswith(TABLE_PREFIX):
        return _filter_table(input_path, window, context), None
    roots = resolve_input_paths(input_path, context)
    if not roots:
        return input_path, None  # The reader reports the missing path.

    # What a glob matches may be a partition. The directories above it are only the location of the log.
    glob_depth = _count_glob_levels(input_path)
    key_pattern = _get_date_key_pattern(context)
    partitions: list[tuple[FileSystemPath, Window | None]] = []
    for root in roots:
        if not glob_depth:
            partitions += _walk_partitions(root, "", window, key_pattern)
        elif not is_hidden(root.name):
            matched_path = "/" + "/".join(root.text.split("/")[-glob_depth:])
            partitions += _walk_partitions(root, matched_path, window, key_pattern)
    if not partitions:
        raise GateFailedError(f"the input is empty: {input_path} has no file in the window.")
    last_end = max((period.end for _, period in partitions if period), default=None)
    return [path for path, _ in partitions], last_end


def list_table_partition_days(input_path: str, context: Context) -> list[Window]:
    """Return the day of each date partition of the table `input_path`, in order, from the catalog of `context`.

    The result is empty if `input_path` is not a table with date partitions, or if they cannot be listed.
    """
    if not input_path.startswith(TABLE_PREFIX):
        return []
    table_name = input_path.removeprefix(TABLE_PREFIX)
    try:
        column_name = _find_date_column(table_name, context)
        if column_name is None:
            return []
        rows = context.spark.sql("SHOW PARTITIONS IDENTIFIER(:name)", args={"name": table_name}).collect()
    except Exception:  # Not every table format can list partitions, and each catalog has its own error types.
        return []
    # Each row is a path such as shop=a/dt=2026-01-31.
    value_pattern = rf"(?:^|/){re.escape(column_name)}=([^/]*)"
    values = {value for row in rows for value in re.findall(value_pattern, row[0], re.IGNORECASE)}
    compact_dates = {unquote(value).replace("-", "")[:_COMPACT_DATE_LENGTH] for value in values}
    try:
        starts = [
            datetime.strptime(text, "%Y%m%d").replace(tzinfo=UTC)
            for text in sorted(compact_dates)
            if re.match(_COMPACT_DATE_PATTERN, text)
        ]
        return [Window(start, start + ONE_DAY) for start in starts]
    except ValueError, OverflowError:  # The table's filter selects a value such as 20260231, which has no day.
        return []


def _get_date_key_pattern(context: Context) -> str:
    key = context.config.nightly.partition
    return re.escape(key) if key else DATE_KEY_PATTERN


def _count_glob_levels(input_path: str) -> int:
    """Return the number of path components from the first that has a wildcard to the last, or 0 if none has."""
    literal_prefix = re.split(r"[*?\[{]", input_path)[0]
    if literal_prefix == input_path:
        return 0
    return input_path.rstrip("/").count("/") - literal_prefix.count("/") + 1


def _walk_partitions(
    path: FileSystemPath, relative_path: str, window: Window, key_pattern: str
) -> Iterator[tuple[FileSystemPath, Window | None]]:
    """Yield each daily partition in `window` and each other file, with its period. `relative_path` is from the log."""
    period = _parse_partition_period(relative_path, key_pattern)
    if period and not window.overlaps(period):
        return
    if not path.is_dir():
        yield path, period
        return
    children = list_data_children(path)
    if children and period and period.end - period.start == ONE_DAY:
        yield path, period
        return
    for child in children:
        yield from _walk_partitions(child, f"{relative_path}/{child.name}", window, key_pattern)


def _parse_partition_period(relative_path: str, key_pattern: str) -> Window | None:
    """Return the day, month or year of a path such as /dt=2026-01-31 or /year=2026/month=1, or None if it has none."""
    day_pattern = rf"/(?:{key_pattern}=)?((?:19|20)\d\d)-?(\d\d)-?(\d\d)(?=/|\.[a-z]|$)"
    match = re.search(day_pattern, relative_path, re.IGNORECASE)
    match = match or re.search(_NESTED_DATE_PATTERN, relative_path, re.IGNORECASE)
    if not match:
        return None
    year, month, day = match.groups()
    # A number without a key is a year only if a month and a day follow it.
    if not day and "=" not in match[0]:
        return None
    try:
        start = datetime(int(year), int(month or 1), int(day or 1), tzinfo=UTC)
    except ValueError:
        return None
    if day:
        return Window(start, start + ONE_DAY)
    max_period_length = timedelta(days=31 if month else 366)
    return Window(start, (start + max_period_length).replace(day=1))


def _find_date_column(table_name: str, context: Context) -> str | None:
    """Return the name of the table's date partition column, or None if it has none or does not exist."""
    catalog = context.spark.catalog
    if not catalog.tableExists(table_name):
        return None
    for column in catalog.listColumns(table_name):
        if column.isPartition and re.fullmatch(_get_date_key_pattern(context), column.name, re.IGNORECASE):
            return column.name
    return None


def _filter_table(input_path: str, window: Window, context: Context) -> DataFrame | str:
    """Return the table with a partition filter, which Spark applies before it opens a file, or else `input_path`."""
    table_name = input_path.removeprefix(TABLE_PREFIX)
    column_name = _find_date_column(table_name, context)
    if column_name is None:
        return input_path
    partition_value = functions.col(column_name).cast("string")
    date = functions.regexp_replace(partition_value, "-", "").substr(1, _COMPACT_DATE_LENGTH)
    first_date = _format_compact_date(window.start)
    last_date = _format_compact_date(window.end - timedelta.resolution)
    is_selected = date.between(first_date, last_date) | ~date.rlike(_COMPACT_DATE_PATTERN) | date.isNull()
    return context.spark.table(table_name).where(is_selected)


def _format_compact_date(time: datetime) -> str:
    return time.date().isoformat().replace("-", "")
