"""Read an input table from files, a catalog table, a DataFrame or an Arrow table.

A source becomes shards of raw batches (`local_files`, `spark_sources`), which are filtered (`row_filter`) and
validated (`validation`).
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
lazy from pyspark.sql import DataFrame

from sparkcf.engine.base import Shards, identity
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.io.bad_rows import record_bad_rows
from sparkcf.io.filesystem import FileSystemPath, LocalPath, resolve_path
from sparkcf.io.readers.attributes import infer_attribute_types
from sparkcf.io.readers.file_listing import is_hidden, list_data_files, reject_symlink_loop
from sparkcf.io.readers.local_files import read_local_files
from sparkcf.io.readers.partitions import add_partition_columns, find_partition_keys
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions
from sparkcf.io.readers.table_specs import (
    ALLOW_SPEC,
    BLOCK_SPEC,
    TARGET_USERS_SPEC,
    TableSpec,
    find_roles,
    normalize_column_name,
)
from sparkcf.io.readers.validation import BAD_ROWS_KEY, ValidatedBatch, concatenate_batches, validate_batches
from sparkcf.progress import logger
lazy from sparkcf.io.readers.row_filter import filter_rows
lazy from sparkcf.io.readers.spark_sources import read_files, read_frame, translate_spark_errors

type PathLike = str | os.PathLike[str] | FileSystemPath
type Source = PathLike | list[FileSystemPath] | list[str] | DataFrame | pa.Table

TABLE_PREFIX = "table:"
FILTER_SPECS = (TARGET_USERS_SPEC, ALLOW_SPEC, BLOCK_SPEC)
SIMILAR_ITEM_NAME_PATTERN = r"(similar|other|related)(item|product|sku)?(id)?"
# A path from its first component with a wildcard to its end.
GLOB_SUFFIX_PATTERN = r"[^/]*[*?\[{].*"


def read_table(source: Source, table_spec: TableSpec, context: Context) -> Shards[ValidatedBatch]:
    """Read a table lazily. Cache the result, or what is mapped from it, before using it twice.

    Args:
        source: A path, a glob, a list of those, `table:NAME`, a DataFrame or an Arrow table.
        table_spec: The roles to read.
        context: The session and the settings.
    """
    options = _build_read_options(table_spec, context)
    raw_shards = _read_raw_batches(source, options, context)
    if options.condition:
        raw_shards = filter_rows(raw_shards, options, context)
    return _collect_bad_rows(raw_shards.map(validate_batches, options), options, context)


def read_filter(source: Source, table_spec: TableSpec, context: Context) -> Shards[ValidatedBatch]:
    """Read an --allow or --block table lazily, with the columns that have no role as each batch's `input`.

    Args:
        source: The table.
        table_spec: `ALLOW_SPEC`, or `BLOCK_SPEC`, whose batches may also have a `user` or a `similar_item` column.
        context: The session and the settings.
    """
    # Any column may be a condition of the filter.
    options = replace(_build_read_options(table_spec, context), reads_all_columns=True)
    raw_shards = _read_raw_batches(source, options, context)
    return _collect_bad_rows(raw_shards.map(_validate_filter_batches, options), options, context)


def collect_table(source: Source, table_spec: TableSpec, context: Context) -> ValidatedBatch:
    """Read a small table into one batch on the driver.

    Args:
        source: The table.
        table_spec: The roles to read.
        context: The session and the settings.
    """
    options = _build_read_options(table_spec, context)
    batch = concatenate_batches(read_table(source, table_spec, context).collect(identity), options)
    if batch.column_info.message:
        logger.info("%s: %s", table_spec.name, batch.column_info.message)
    return batch


def read_attributes(source: Source, role: str, context: Context) -> tuple[pa.Array, pa.Table]:
    """Read an attribute table on the driver.

    Args:
        source: The table.
        role: The role of its id column, `user` or `item`.
        context: The session and the settings.

    Returns:
        The distinct ids, and their attributes as numbers, text, timestamps and lists of text.
    """
    table_spec = TableSpec(f"the {role}s table", (role,), keeps_input=True)
    batch = collect_table(source, table_spec, context)
    assert batch.input_table is not None
    if not len(batch.input_table):
        raise UserError(f"{table_spec.name} has no rows.")
    id_columns = find_roles(batch.input_table.column_names, table_spec, context.config.columns, table_spec.name)[role]
    ids = batch.table[role].combine_chunks()
    return infer_attribute_types(ids, batch.input_table.drop_columns(id_columns), context.config.input, table_spec.name)


def resolve_input_paths(source: Source, context: Context) -> list[FileSystemPath]:
    """Return the files and directories of `source`, which an output must not overlap, in the session of `context`."""
    if isinstance(source, pa.Table):
        return []
    frame = _resolve_dataframe(source, context)
    if frame is not None:
        return [resolve_path(context.spark, unquote(uri)) for uri in frame.inputFiles()]
    return [path for pattern in _to_path_list(source) for path in resolve_path(context.spark, pattern).expand_glob()]


def _build_read_options(table_spec: TableSpec, context: Context) -> ReadOptions:
    config = context.config
    return ReadOptions(table_spec=table_spec, columns=config.columns, input=config.input, seed=config.seed)


def _validate_filter_batches(raw_batches: Iterable[RawBatch], options: ReadOptions) -> ValidatedBatch:
    raw_batches = list(raw_batches)
    names = [name for raw_batch in raw_batches for name in raw_batch.table.column_names]
    similar_item_names = [
        name for name in names if re.fullmatch(SIMILAR_ITEM_NAME_PATTERN, normalize_column_name(name))
    ]
    has_item_pairs = bool(similar_item_names) and "user" in options.table_spec.roles
    if has_item_pairs:
        # In the role of the pair's other id, the column is validated like any id column.
        options = replace(options, columns=replace(options.columns, user=(similar_item_names[0],)))
    # `keeps_input` is set after parsing, because it also changes how a file without a header is parsed.
    table_spec = replace(options.table_spec, keeps_input=True)
    batch = validate_batches(raw_batches, replace(options, table_spec=table_spec))
    assert batch.input_table is not None
    extra_columns = batch.input_table
    if len(batch.table):
        roles = find_roles(batch.input_table.column_names, table_spec, options.columns, table_spec.name)
        extra_columns = extra_columns.drop_columns([name for role_names in roles.values() for name in role_names])
    table = batch.table
    if has_item_pairs and "user" in table.column_names:
        table = table.rename_columns({"user": "similar_item"})
    return replace(batch, table=table, input_table=extra_columns)


def _collect_bad_rows(
    batches: Shards[ValidatedBatch], options: ReadOptions, context: Context
) -> Shards[ValidatedBatch]:
    """If `input.bad_rows` is `skip`, cache `batches` and move their bad rows to `context`."""
    if options.input.bad_rows == "stop":
        return batches
    batches = batches.cache()
    total_count = 0
    for bad_row_count, bad_rows in batches.stream(lambda batch: (batch.dropped[BAD_ROWS_KEY], batch.bad_rows)):
        record_bad_rows(bad_rows, context)
        total_count += bad_row_count
    if total_count:
        logger.warning("%s: skipped %s bad rows", options.table_spec.name, f"{total_count:,}")
    return batches.map(lambda batch: replace(batch, bad_rows=()))


def _to_path_list(source: Source) -> list[PathLike]:
    paths: list[Any] = source if isinstance(source, list) else [source]
    if not all(isinstance(path, str | os.PathLike | FileSystemPath) for path in paths):
        raise UserError(f"a list given as this table must hold paths, not {paths!r:.60}.")
    return paths


def _resolve_dataframe(source: Source, context: Context) -> DataFrame | None:
    """Return `source` as a DataFrame, or None if it denotes files."""
    if isinstance(source, str) and source.startswith(TABLE_PREFIX):
        with translate_spark_errors(f"cannot read {source}"):
            return context.spark.table(source.removeprefix(TABLE_PREFIX))
    if isinstance(source, str | os.PathLike | FileSystemPath | list):
        return None
    source_type = type(source)
    if not source_type.__module__.startswith("pyspark"):
        raise UserError(
            f"a table must be a path or a Spark DataFrame, not {source_type.__module__}.{source_type.__name__}."
        )
    return source


def _read_raw_batches(source: Source, options: ReadOptions, context: Context) -> Shards[Iterable[RawBatch]]:
    if isinstance(source, pa.Table):
        return context.select_executor(row_count=len(source)).parallelize([[RawBatch(source, options.table_spec.name)]])
    frame = _resolve_dataframe(source, context)
    if frame is not None:
        return read_frame(frame, source if isinstance(source, str) else "the DataFrame", options, context)
    return _read_paths(_to_path_list(source), options, context)


def _read_paths(patterns: list[PathLike], options: ReadOptions, context: Context) -> Shards[Iterable[RawBatch]]:
    """Read local text and Parquet files with pyarrow, and all other files through Spark."""
    try:
        input_paths, roots = _expand_globs(patterns, context)
        files = list_data_files(input_paths)
        # A directory above a filter, such as `client=acme`, is only the filter's location and not a column.
        partition_roots = roots if options.table_spec in FILTER_SPECS else [""]
        partition_keys = find_partition_keys([file.path.text for file in files], partition_roots)
        executor = context.select_executor(file_bytes=sum(file.size for file in files))
        if not files:
            return executor.parallelize([[]])
        if all(isinstance(file.path, LocalPath) and file.format != "orc" for file in files):
            return read_local_files(files, options, executor).map(add_partition_columns, partition_keys)
    except OSError as error:
        raise UserError(f"cannot read {options.table_spec.name}: {error}") from None
    origin = f"{input_paths[0]}, ..." if len(input_paths) > 1 else str(input_paths[0])
    return read_files(files, partition_keys=partition_keys, origin=origin, options=options, context=context)


def _expand_globs(patterns: list[PathLike], context: Context) -> tuple[list[FileSystemPath], list[str]]:
    """Return the paths that match `patterns`, and each pattern's prefix before its first wildcard component."""
    paths = []
    roots = []
    for pattern in patterns:
        path = resolve_path(context.spark, pattern)
        reject_symlink_loop(path)
        matches = [match for match in path.expand_glob() if match == path or not is_hidden(match.name)]
        if not matches:
            raise UserError(f"{path} does not exist.")
        paths += matches
        roots.append(path.text if matches == [path] else re.sub(GLOB_SUFFIX_PATTERN, "", path.text))
    return paths, roots
