"""Read DataFrames, catalog tables, ORC files and remote files through Spark, which has the credentials.

For text files Spark only fetches the bytes: its CSV reader replaces invalid bytes, which can merge two ids.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.engine.spark.dataframes import to_shards
from sparkcf.errors import UserError
from sparkcf.io.parquet import escape_glob_uris
from sparkcf.io.readers.file_formats import DataFile, get_codec
from sparkcf.io.readers.local_files import MAX_SHARD_BYTES
from sparkcf.io.readers.orc_timestamps import correct_orc_timestamps
from sparkcf.io.readers.partitions import HIVE_NULL, add_partition_columns
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions
from sparkcf.io.readers.text import SPLIT_HEAD_BYTES, TextFormat, detect_splittable_format, parse_text

# The limit of Spark's `binaryFile` source.
MAX_BINARY_FILE_BYTES = 2**31 - 1


def read_frame(frame: DataFrame, origin: str, options: ReadOptions, context: Context) -> Shards[Iterable[RawBatch]]:
    """Return the columns of a DataFrame that `options` select, as raw batches.

    Args:
        frame: The rows.
        origin: The source's description, for error messages.
        options: The read options.
        context: The Spark session and its executor.
    """
    names = frame.columns
    selected_names = options.select_columns(names)
    unread_names = tuple(name for name in names if name not in selected_names)
    if not selected_names:
        return context.spark_executor.parallelize([[RawBatch(pa.table({}), origin, unread_columns=unread_names)]])
    # Select by position, because names may repeat or contain dots.
    positional_frame = frame.toDF(*(f"c{index}" for index in range(len(names))))
    columns = [F.col(f"c{index}").alias(name) for index, name in enumerate(names) if name in selected_names]
    tables = to_shards(positional_frame.select(columns), context.spark_executor)
    return tables.map(lambda table: [RawBatch(table, origin, unread_columns=unread_names)])


def read_files(
    files: list[DataFile], *, partition_keys: list[str], origin: str, options: ReadOptions, context: Context
) -> Shards[Iterable[RawBatch]]:
    """Read files through Spark.

    Args:
        files: One or more files of the same format.
        partition_keys: The partition directories to add as columns.
        origin: The source's description, for error messages.
        options: The read options.
        context: The Spark session and its executor.
    """
    file_format = files[0].format
    if file_format == "text":
        return _read_text_files(files, options, context).map(add_partition_columns, partition_keys)
    paths = [file.path for file in files]
    with translate_spark_errors(f"cannot read {origin}"):
        # Without mergeSchema, Spark takes the columns from an arbitrary file.
        frame = context.spark.read.option("mergeSchema", True).format(file_format).load(escape_glob_uris(paths))
        if file_format == "orc":
            frame = correct_orc_timestamps(frame, paths, options)
    for key in [key for key in partition_keys if key not in frame.columns]:
        value = F.regexp_extract(_decode_url(F.input_file_name()), f".*/{key}=([^/]*)/", 1)
        frame = frame.withColumn(key, F.nullif(_decode_url(value), F.lit(HIVE_NULL)))
    return read_frame(frame, origin, options, context)


@contextmanager
def translate_spark_errors(prefix: str) -> Iterator[None]:
    """Convert a Spark exception to a UserError that has `prefix` and Spark's reason, without the traceback."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        message = str(error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error)
        match = re.search(r"\[[A-Z_.]+\] (.*?)(?: SQLSTATE|$)", message, re.MULTILINE)
        reason = match[1] if match else message.strip().splitlines()[0]
        raise UserError(f"{prefix}: {reason}") from None


def _decode_url(url: Column) -> Column:
    """Decode percent escapes. `url_decode` alone would also convert each plus sign to a space."""
    return F.url_decode(F.regexp_replace(url, r"\+", "%2B"))


def _read_text_files(files: list[DataFile], options: ReadOptions, context: Context) -> Shards[Iterable[RawBatch]]:
    """Fetch large splittable files as lines, and all other files whole."""
    shard_groups: list[Shards[Iterable[RawBatch]]] = []
    unsplit_paths = []
    for file in files:
        path = file.path
        text_format = None
        if file.size > 2 * MAX_SHARD_BYTES and not get_codec(path.text):
            text_format = detect_splittable_format(path.read_prefix(SPLIT_HEAD_BYTES), options, path.text)
        if text_format is not None:
            lines = context.spark.read.text(escape_glob_uris([path]), lineSep="\n")
            lines = lines.select(F.col("value").cast("binary"), "_metadata.file_block_start")
            line_shards = to_shards(lines, context.spark_executor)
            shard_groups.append(line_shards.map(_parse_line_blocks, text_format, options, path.text))
        elif file.size > MAX_BINARY_FILE_BYTES:
            raise UserError(f"{path} exceeds 2 GB and is not splittable: split it, or store it as uncompressed UTF-8.")
        else:
            unsplit_paths.append(path)
    if unsplit_paths:
        contents = context.spark.read.format("binaryFile").load(escape_glob_uris(unsplit_paths))
        content_shards = to_shards(contents.select("path", "content"), context.spark_executor)
        shard_groups.append(content_shards.map(_parse_binary_files, options))
    return reduce(lambda left, right: left.union(right), shard_groups)


def _parse_binary_files(files: pa.Table, options: ReadOptions) -> Iterator[RawBatch]:
    for path, content in zip(files["path"].to_pylist(), files["content"], strict=True):
        try:
            yield from parse_text(pa.input_stream(content.as_buffer(), get_codec(path)), options, path)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error}") from None


def _parse_line_blocks(lines: pa.Table, text_format: TextFormat, options: ReadOptions, path: str) -> Iterator[RawBatch]:
    """Join and parse the lines of each file block. Only the block at offset 0 has the header."""
    for block_start in pc.unique(lines["file_block_start"]):
        block_lines = lines["value"].filter(pc.equal(lines["file_block_start"], block_start)).combine_chunks()
        content = pc.binary_join(pa.ListArray.from_arrays([0, len(block_lines)], block_lines), b"\n")[0].as_py()
        yield from parse_text(io.BytesIO(content), options, path, text_format if block_start.as_py() else None)
