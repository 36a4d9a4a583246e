"""Convert between Spark DataFrames and shards of Arrow tables.

Data passes between an RDD and a DataFrame as serialized Arrow batches in one binary column, so that no Python code
runs per row.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from sparkcf.engine.base import Shards, identity
from sparkcf.engine.spark.executor import SparkExecutor, SparkShards
from sparkcf.engine.spark.session import suppress_pandas_warning

MAX_BATCH_ROWS = 250_000
MAX_LOCAL_RELATION_BYTES = 4 << 20

_PAYLOAD_COLUMN = "payload"
_PAYLOAD_SCHEMA = f"{_PAYLOAD_COLUMN} binary"

# Spark has no unsigned integers. Its Parquet reader widens them to these types.
_SIGNED_TYPE_BY_UNSIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
}

# Keeps the shards that a lazy DataFrame reads, and so their caches, alive for as long as the DataFrame.
_source_shards_by_dataframe: WeakKeyDictionary[DataFrame, Shards[list[tuple[bytes]]]] = WeakKeyDictionary()


@suppress_pandas_warning()
def to_shards(dataframe: DataFrame, executor: SparkExecutor) -> Shards[pa.Table]:
    """Return one Arrow table on `executor` per partition of `dataframe`, or one empty table if it has none."""
    schema = to_arrow_schema(dataframe.schema, timezone="UTC")
    # mapInArrow looks columns up by name, and would parse a dot in a name as access to a struct field.
    renamed = dataframe.toDF(*(f"c{index}" for index in range(len(schema))))
    payloads = renamed.mapInArrow(_serialize_batches, _PAYLOAD_SCHEMA)
    rdd = payloads.rdd.mapPartitions(partial(_deserialize_partition, schema=schema))
    partition_count = rdd.getNumPartitions()
    if partition_count == 0:
        return executor.parallelize([schema.empty_table()])
    return SparkShards(executor, rdd, partition_count)


@suppress_pandas_warning()
def to_dataframe(tables: Shards[pa.Table], schema: pa.Schema, executor: SparkExecutor) -> DataFrame:
    """Return a lazy DataFrame with one partition per table.

    Args:
        tables: The rows, on either executor.
        schema: The schema of every table. Unsigned integer columns are widened.
        executor: The executor of the session that will own the DataFrame.
    """

    # Nested, so that it is pickled by value and Spark's Arrow worker does not have to import sparkcf.
    def deserialize_batches(payload_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for payload_batch in payload_batches:
            for payload in payload_batch.column(0):
                yield from pa.ipc.open_stream(payload.as_buffer())

    spark_schema = _to_spark_schema(schema)
    payload_shards = tables.move_to(executor).map(_serialize_table, to_arrow_schema(spark_schema, timezone="UTC"))
    assert isinstance(payload_shards, SparkShards)
    payloads = executor.spark.createDataFrame(payload_shards.rdd.flatMap(list), _PAYLOAD_SCHEMA, verifySchema=False)
    dataframe = payloads.mapInArrow(deserialize_batches, spark_schema)
    _source_shards_by_dataframe[dataframe] = payload_shards
    return dataframe


@suppress_pandas_warning()
def to_result_dataframe(tables: Shards[pa.Table], schema: pa.Schema, executor: SparkExecutor) -> DataFrame:
    """Like `to_dataframe`, but return small `tables` on the driver as a local relation, which needs no Python worker.

    Tables on the driver are computed immediately, and are small if they total at most MAX_LOCAL_RELATION_BYTES.
    """
    if tables.executor.name == executor.name:
        return to_dataframe(tables, schema, executor)
    local_tables = tables.collect(identity)
    if sum(table.nbytes for table in local_tables) > MAX_LOCAL_RELATION_BYTES:
        return to_dataframe(tables.executor.parallelize(local_tables), schema, executor)
    spark_schema = _to_spark_schema(schema)
    arrow_schema = to_arrow_schema(spark_schema, timezone="UTC")
    combined_table = pa.concat_tables(table.cast(arrow_schema) for table in local_tables)
    return executor.spark.createDataFrame(combined_table.combine_chunks(), spark_schema)


def _to_spark_schema(schema: pa.Schema) -> StructType:
    signed_schema = pa.schema(field.with_type(_to_signed_type(field.type)) for field in schema)
    return from_arrow_schema(signed_schema, prefer_timestamp_ntz=True)


def _to_signed_type(arrow_type: pa.DataType) -> pa.DataType:
    """Widen an unsigned integer type, also inside lists. Other types are unchanged."""
    if pa.types.is_list(arrow_type):
        return pa.list_(_to_signed_type(arrow_type.value_type))
    return _SIGNED_TYPE_BY_UNSIGNED.get(arrow_type, arrow_type)


def _serialize_batch(batch: pa.RecordBatch) -> bytes:
    """Return `batch` in Arrow's IPC stream format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _serialize_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Replace every batch by a batch with a single payload row."""
    for batch in batches:
        yield pa.RecordBatch.from_arrays([pa.array([_serialize_batch(batch)], pa.binary())], [_PAYLOAD_COLUMN])


def _serialize_table(table: pa.Table, schema: pa.Schema) -> list[tuple[bytes]]:
    """Cast `table` to `schema`, and return one payload row per batch."""
    return [(_serialize_batch(batch),) for batch in table.cast(schema).to_batches(MAX_BATCH_ROWS)]


def _deserialize_partition(payload_rows: Iterable[tuple[bytes]], *, schema: pa.Schema) -> list[pa.Table]:
    """Combine the payload rows of one partition into a single table with the column names of `schema`."""
    tables = [pa.ipc.open_stream(payload).read_all().rename_columns(schema.names) for (payload,) in payload_rows]
    if not tables:
        return [schema.empty_table()]
    return [pa.concat_tables(tables).combine_chunks()]
