"""Conversion between Spark DataFrames and shards of Arrow tables."""

import gc
import weakref
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from sparkcf.engine.base import identity
from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.spark import dataframes
from sparkcf.engine.spark.dataframes import to_dataframe, to_result_dataframe, to_shards

TABLE = pa.table(
    {
        "id": pa.array([-(2**63), 2**63 - 1, None]),
        "dotted. name": ["007", "", "日本"],
        "score": pa.array([0.5, None, float("inf")], pa.float32()),
        "tags": [["a", None], [], None],
        "day": [date(2020, 2, 29), None, date(1969, 1, 1)],
        "timestamp": pa.array([datetime(2020, 1, 1, 1, 2, 3, 4, UTC), None, None], pa.timestamp("us", "UTC")),
        "price": pa.array([Decimal("1.50"), None, Decimal("-2.25")], pa.decimal128(5, 2)),
    }
)
TABLE_SLICES = [TABLE[:2], TABLE[:0], TABLE[2:]]


def test_dataframe_round_trip_preserves_values_and_partitions(spark_executor):
    dataframe = to_dataframe(DriverExecutor(1).parallelize(TABLE_SLICES), TABLE.schema, spark_executor)
    actual = to_shards(dataframe, spark_executor).collect(identity)
    assert [len(table) for table in actual] == [2, 0, 1]
    assert pa.concat_tables(actual).to_pydict() == TABLE.to_pydict()
    assert actual[0]["score"].type == pa.float32()


def test_to_dataframe_with_several_batches_per_table_preserves_rows(spark_executor, monkeypatch):
    monkeypatch.setattr(dataframes, "MAX_BATCH_ROWS", 1)
    dataframe = to_dataframe(spark_executor.parallelize([TABLE]), TABLE.schema, spark_executor)
    (actual,) = to_shards(dataframe, spark_executor).collect(identity)
    assert actual.to_pydict() == TABLE.to_pydict()


def test_to_dataframe_widens_unsigned_integers(spark_executor):
    table = pa.table({"scalar": pa.array([2**64 - 1], pa.uint64()), "list": pa.array([[255]], pa.list_(pa.uint8()))})
    dataframe = to_dataframe(spark_executor.parallelize([table]), table.schema, spark_executor)
    assert dataframe.collect() == [(2**64 - 1, [255])]


def test_to_dataframe_keeps_source_shards_alive_as_long_as_dataframe(spark_executor):
    tables = spark_executor.parallelize([TABLE]).cache()
    tables_reference = weakref.ref(tables)
    dataframe = to_dataframe(tables, TABLE.schema, spark_executor)
    del tables
    gc.collect()
    assert tables_reference() is not None
    del dataframe
    gc.collect()
    assert tables_reference() is None


def test_to_shards_of_empty_dataframe_preserves_columns(spark, spark_executor):
    actual = to_shards(spark.range(5).where("false"), spark_executor).collect(identity)
    assert pa.concat_tables(actual).to_pydict() == {"id": []}


@pytest.mark.parametrize(
    ("engine", "exceeds_limit", "expected_is_local"),
    [("driver", False, True), ("driver", True, False), ("spark", False, False)],
)
def test_to_result_dataframe_is_local_relation_only_for_small_result_on_driver(
    spark_executor, monkeypatch, engine, exceeds_limit, expected_is_local
):
    tables = [table.append_column("count", pa.array([255] * len(table), pa.uint8())) for table in TABLE_SLICES]
    total_bytes = sum(table.nbytes for table in tables)
    monkeypatch.setattr(dataframes, "MAX_LOCAL_RELATION_BYTES", total_bytes - 1 if exceeds_limit else total_bytes)
    source_executor = DriverExecutor(1) if engine == "driver" else spark_executor

    dataframe = to_result_dataframe(source_executor.parallelize(tables), tables[0].schema, spark_executor)

    assert dataframe.isLocal() == expected_is_local
    actual = dataframe.toArrow()
    assert actual.to_pydict() == pa.concat_tables(tables).to_pydict()
    assert actual["score"].type == pa.float32()
    assert actual["count"].type == pa.int16()
