"""Read local and mounted files with pyarrow in the workers, which is several times faster than Spark's readers."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from sparkcf.engine.base import Executor, Shards
from sparkcf.errors import UserError
from sparkcf.io.readers.file_formats import DataFile, get_codec
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions
from sparkcf.io.readers.text import (
    SPLIT_HEAD_BYTES,
    TextFormat,
    detect_splittable_format,
    parse_text,
    read_complete_rows,
)

MIN_SHARD_BYTES = 1 << 16
MAX_SHARD_BYTES = 32 << 20


@dataclass(frozen=True)
class _FileSplit:
    """A byte range of a file. `text_format` is set if the range starts inside a text file."""

    file: DataFile
    start: int
    stop: int
    text_format: TextFormat | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start


def read_local_files(files: list[DataFile], options: ReadOptions, executor: Executor) -> Shards[Iterable[RawBatch]]:
    """Return lazy shards of about equal size, in file order. Large files are split, and small files are grouped.

    Args:
        files: Text or Parquet files that every worker can open.
        options: The read options.
        executor: The executor that reads them.
    """
    total_bytes = sum(file.size for file in files)
    shards_per_worker = math.ceil(total_bytes / (executor.parallelism * MAX_SHARD_BYTES))
    shard_count = max(executor.parallelism * shards_per_worker, 1)
    shard_bytes = max(math.ceil(total_bytes / shard_count), MIN_SHARD_BYTES)
    splits_by_shard: dict[int, list[_FileSplit]] = {}
    offset = 0
    for file in files:
        for split in _split_file(file, shard_bytes, options):
            midpoint = offset + split.size // 2
            splits_by_shard.setdefault(midpoint // shard_bytes, []).append(split)
            offset += split.size
    return executor.parallelize(list(splits_by_shard.values())).map(_read_splits, options)


def _split_file(file: DataFile, split_bytes: int, options: ReadOptions) -> Iterator[_FileSplit]:
    if file.format == "parquet":
        for start in range(0, max(file.size, 1), split_bytes):
            yield _FileSplit(file, start, min(start + split_bytes, file.size))
        return
    path = file.path.text
    text_format = None
    if file.size > split_bytes and not get_codec(path):
        text_format = detect_splittable_format(file.path.read_prefix(SPLIT_HEAD_BYTES), options, path)
    if text_format is None:
        yield _FileSplit(file, 0, file.size)
        return
    with open(path, "rb") as stream:
        start = 0
        while start < file.size and read_complete_rows(stream, max(split_bytes, SPLIT_HEAD_BYTES)):
            stop = stream.tell()
            yield _FileSplit(file, start, stop, text_format if start else None)
            start = stop


def _read_splits(splits: list[_FileSplit], options: ReadOptions) -> Iterator[RawBatch]:
    for split in splits:
        try:
            if split.file.format == "parquet":
                yield _read_parquet_split(split, options)
            else:
                yield from _read_text_split(split, options)
        except FileNotFoundError:
            raise UserError(
                f"a worker cannot find {split.file.path}: a local path must exist on every executor."
            ) from None
        except (OSError, EOFError, pa.ArrowException) as error:
            raise UserError(f"cannot read {split.file.path}: {error}") from None


def _read_parquet_split(split: _FileSplit, options: ReadOptions) -> RawBatch:
    """Read the same fraction of the row groups as `split` covers of the bytes."""
    path = split.file.path.text
    # In nanoseconds, Spark's INT96 timestamps would overflow outside the years 1677 to 2262.
    file = pq.ParquetFile(path, page_checksum_verification=True, coerce_int96_timestamp_unit="us")
    first_group = split.start * file.num_row_groups // split.file.size
    stop_group = split.stop * file.num_row_groups // split.file.size
    names = file.schema_arrow.names
    selected_names = options.select_columns(names)
    table = file.read_row_groups(range(first_group, stop_group), selected_names, use_threads=False)
    table = table.select(selected_names).replace_schema_metadata()
    # Arrow has no `filter` or `take` kernel for string views.
    if pa.string_view() in table.schema.types:
        columns = [column.cast(pa.string()) if column.type == pa.string_view() else column for column in table.columns]
        table = pa.table(columns, selected_names)
    return RawBatch(table, path, unread_columns=tuple(name for name in names if name not in selected_names))


def _read_text_split(split: _FileSplit, options: ReadOptions) -> Iterator[RawBatch]:
    path = split.file.path.text
    with pa.input_stream(path, get_codec(path)) as stream:
        if split.size == split.file.size:
            yield from parse_text(stream, options, path)
        else:
            yield from parse_text(io.BytesIO(stream.read_at(split.size, split.start)), options, path, split.text_format)
