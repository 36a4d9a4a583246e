"""Read and write Parquet directories as shards of Arrow tables.

Workers open local and mounted files directly. All other files are accessed through Spark, which has the credentials.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from sparkcf.engine.base import Executor, Shards
from sparkcf.engine.context import Context
from sparkcf.io.filesystem import FileSystemPath, LocalPath
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import group_indices_by_range
lazy from sparkcf.engine.spark.dataframes import to_dataframe, to_shards
lazy from sparkcf.engine.spark.task_results import translate_user_errors

_GLOB_METACHARACTER = re.compile(r"[\\{}\[\]*?]")


def write_parquet(tables: Shards[pa.Table], schema: pa.Schema, directory: FileSystemPath, context: Context) -> None:
    """Write one Parquet part file per shard.

    Args:
        tables: The rows to write.
        schema: The schema of every table.
        directory: The output directory, which must not contain part files yet. It is created if necessary.
        context: Provides the Spark session, which writes to a remote `directory`.
    """
    if isinstance(directory, LocalPath):
        directory.make_dirs()
        tables.zip_with_index().collect(_write_part_file, directory.text)
        return
    with translate_user_errors():
        dataframe = to_dataframe(tables, schema, context.spark_executor)
        dataframe.write.mode("append").parquet(directory.uri)


def read_parquet(directory: FileSystemPath, executor: Executor, context: Context) -> Shards[pa.Table]:
    """Lazily read a directory that `write_parquet` wrote.

    Args:
        directory: The directory of part files.
        executor: The executor that reads a local `directory`.
        context: Provides the Spark session, which reads a remote `directory`.
    """
    if isinstance(directory, LocalPath):
        return executor.parallelize([path.text for path in list_part_files(directory)]).map(_read_part_file)
    return to_shards(context.spark.read.parquet(*escape_glob_uris([directory])), context.spark_executor)


def read_ranges(
    directory: FileSystemPath, column: str, bounds: Array, executor: Executor, context: Context
) -> Shards[pa.Table]:
    """Lazily read a Parquet directory, range-partitioned by an integer column.

    Args:
        directory: The directory of part files.
        column: The name of the column to partition by.
        bounds: Shape (shards + 1,). Shard `i` holds the rows with `bounds[i] <= value < bounds[i + 1]`. A value
            outside all ranges goes to the first or last shard.
        executor: The executor of the returned shards.
        context: Provides the Spark session, which reads a remote `directory`.
    """
    if isinstance(directory, LocalPath):
        # Parquet's statistics let each worker skip to its own rows, which avoids a shuffle.
        open_ended_bounds = [None, *bounds[1:-1].tolist(), None]
        value_ranges = executor.parallelize(list(pairwise(open_ended_bounds)))
        return value_ranges.map(_read_range, [path.text for path in list_part_files(directory)], column)
    tables = read_parquet(directory, executor, context).move_to(executor)
    return tables.map(_partition_by_range, column, bounds).shuffle(len(bounds) - 1).map(pa.concat_tables)


def count_rows(directory: FileSystemPath, context: Context) -> int:
    """Return the number of rows in the Parquet `directory`. The session of `context` counts a remote one."""
    part_files = list_part_files(directory)
    if isinstance(directory, LocalPath):
        return sum(pq.read_metadata(path.text).num_rows for path in part_files)
    if not part_files:
        return 0
    return context.spark.read.parquet(*escape_glob_uris([directory])).count()


def list_part_files(directory: FileSystemPath) -> list[FileSystemPath]:
    """Return the Parquet files in `directory`, except for hidden ones, whose names start with "." or "_"."""
    return [
        child
        for child in directory.list_children()
        if child.name.endswith(".parquet") and not child.name.startswith((".", "_"))
    ]


def escape_glob_uris(paths: Sequence[FileSystemPath]) -> list[str]:
    """Return the URIs of `paths` with glob metacharacters escaped, because Spark's readers expand globs."""
    return [_GLOB_METACHARACTER.sub(r"\\\g<0>", path.uri) for path in paths]


def _write_part_file(indexed_table: tuple[int, pa.Table], directory: str) -> None:
    shard_index, table = indexed_table
    pq.write_table(table, f"{directory}/part-{shard_index:05d}.parquet", write_page_checksum=True)


def _read_part_file(path: str) -> pa.Table:
    return pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)


def _read_range(value_range: tuple[int | None, int | None], paths: list[str], column: str) -> pa.Table:
    """Read the rows whose `column` lies in the half-open `value_range`. A bound of None is no bound."""
    lower_bound, upper_bound = value_range
    filters = []
    if lower_bound is not None:
        filters.append((column, ">=", lower_bound))
    if upper_bound is not None:
        filters.append((column, "<", upper_bound))
    return pq.read_table(
        paths, filters=filters or None, partitioning=None, use_threads=False, page_checksum_verification=True
    )


def _partition_by_range(table: pa.Table, column: str, bounds: Array) -> Iterator[tuple[int, pa.Table]]:
    """Return `(range_index, rows)` for every range of `bounds`, as input for a shuffle."""
    clipped_values = table[column].to_numpy().clip(0, bounds[-1] - 1)
    row_indices_by_range = group_indices_by_range(clipped_values, bounds)
    return enumerate(table.take(row_indices) for row_indices in row_indices_by_range)
