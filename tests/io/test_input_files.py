"""Input paths: table formats, streaming sinks, symbolic links and ORC time zones."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.engine.spark.internals import get_jvm

EVENT_TIME = datetime(2024, 1, 27, 15, 21, 26, tzinfo=UTC)
TABLE_MARKERS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/v1.metadata.json",
}


def write_events(path, user_count=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"user": range(user_count), "item": range(user_count)}), path)
    return path


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def summarize_events(source):
    return sparkcf.train(source, "popular").summary["data"]


@pytest.fixture(params=["local", "hadoop"])
def input_root(request, remote, tmp_path):
    """A new directory, as the path or URI to pass to sparkcf and the local directory that it denotes."""
    if request.param == "local":
        return str(tmp_path), tmp_path
    remote_uri, remote_directory = remote
    return f"{remote_uri}/{tmp_path.name}", remote_directory / tmp_path.name


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
def test_train_path_inside_table_format_raises(input_root, table_format):
    uri, directory = input_root
    write_events(directory / "table/data/dt=2026-01-01/part.parquet")
    write_file(directory / "table/README.md")
    write_file(directory / "table" / TABLE_MARKERS[table_format])
    for suffix in ("", "/*", "/data", "/data/dt=2026-01-01", "/data/*/*.parquet"):
        with pytest.raises(sparkcf.UserError, match=f"{table_format} format"):
            summarize_events(f"{uri}/table{suffix}")


def test_train_symlink_into_delta_table_raises(spark, tmp_path):
    target = write_events(tmp_path / "table/dt=2026-01-01/part.parquet")
    write_file(tmp_path / "table" / TABLE_MARKERS["Delta"])
    (tmp_path / "latest").symlink_to(target.parent)
    with pytest.raises(sparkcf.UserError, match="Delta format"):
        summarize_events(tmp_path / "latest")


def test_nightly_glob_of_delta_partitions_raises(cli, tmp_path):
    write_events(tmp_path / "table/dt=2026-01-01/part.parquet")
    write_file(tmp_path / "table" / TABLE_MARKERS["Delta"])
    outcome = cli("nightly", "--input", tmp_path / "table/*", "--as-of", "2026-01-02", "--output", tmp_path / "out")
    assert outcome.code == 2
    assert "Delta format" in outcome.err


def test_train_data_beside_ordinary_metadata_is_read(spark, tmp_path):
    write_events(tmp_path / "data/part.parquet")
    write_file(tmp_path / "metadata/columns.json")
    assert summarize_events(tmp_path / "data")["rows_read"] == 3


def test_train_streaming_sink_reads_committed_files(spark, input_root):
    uri, directory = input_root
    source = directory / "source"
    sink = directory / "the sink"
    for batch in range(2):
        write_events(source / f"{batch}.parquet")
    stream = spark.readStream.schema("user long, item long").option("maxFilesPerTrigger", 1).parquet(str(source))
    writer = stream.selectExpr("*", "'a b:c' as shop").writeStream.partitionBy("shop").trigger(availableNow=True)
    writer.option("checkpointLocation", str(directory / "checkpoint")).start(str(sink)).awaitTermination()
    partition = next(sink.glob("shop=*"))
    write_events(partition / "part-uncommitted.parquet", 50)
    for suffix in ("", "/*", f"/{partition.name}"):
        assert summarize_events(f"{uri}/{sink.name}{suffix}")["rows_read"] == 6


def test_train_streaming_sink_starts_at_last_compaction(spark, tmp_path):
    for batch, user_count in (("8", 50), ("9.compact", 3), ("10", 4)):
        path = write_events(tmp_path / f"part-{user_count}.parquet", user_count)
        write_file(tmp_path / "_spark_metadata" / batch, "v1\n" + json.dumps({"path": path.as_uri(), "action": "add"}))
    assert summarize_events(tmp_path)["rows_read"] == 7
    write_file(tmp_path / "_spark_metadata/11", "v1\n{")
    with pytest.raises(sparkcf.UserError, match="_spark_metadata"):
        summarize_events(tmp_path)


def test_train_file_reached_twice_is_read_once(spark, tmp_path):
    target = write_events(tmp_path / "events/event=buy/part.parquet")
    (tmp_path / "events/current").symlink_to(target.parent)
    (tmp_path / "events/event=buy/latest").symlink_to(target)
    (tmp_path / "alias").symlink_to(tmp_path / "events")
    for source in (tmp_path / "events", f"{tmp_path}/events/*", [tmp_path / "alias", tmp_path / "events", target]):
        summary = summarize_events(source)
        assert (summary["rows_read"], summary["target"]) == (3, "buy")


def test_train_identical_copies_are_both_read(spark, tmp_path):
    write_events(tmp_path / "a.parquet")
    write_events(tmp_path / "b.parquet")
    assert summarize_events(tmp_path)["rows_read"] == 6


@pytest.mark.parametrize("job", ["train", "nightly"])
@pytest.mark.parametrize(
    ("target", "source"), [(".", "events"), ("..", "events"), ("loop", "events"), ("loop", "events/loop")]
)
def test_job_symlink_loop_raises(cli, tmp_path, job, target, source):
    write_events(tmp_path / "in/events/part.parquet")
    (tmp_path / "in/events/loop").symlink_to(target)
    outcome = cli(job, "--input", tmp_path / "in" / source, "--output", tmp_path / "out")
    assert outcome.code == 2
    assert "symbolic link loop" in outcome.err


@contextmanager
def set_jvm_time_zone(spark, zone):
    """Temporarily set the JVM's default time zone, as the TZ variable does when a session starts."""
    time_zone = get_jvm(spark.sparkContext).java.util.TimeZone
    original = time_zone.getDefault()
    time_zone.setDefault(time_zone.getTimeZone(zone))
    try:
        yield
    finally:
        time_zone.setDefault(original)


@pytest.mark.parametrize("reader_zone", ["UTC", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize("writer", ["arrow", "arrow with zone", "UTC", "Asia/Tokyo"])
def test_train_orc_times_do_not_depend_on_time_zone(spark, tmp_path, writer, reader_zone):
    time_type = pa.timestamp("us", None if writer == "arrow" else "UTC")
    table = pa.table({"user": [1], "item": [1], "timestamp": pa.array([EVENT_TIME], time_type)})
    path = tmp_path / "events.orc"
    if writer.startswith("arrow"):
        pyarrow.orc.write_table(table, path)
    else:
        with set_jvm_time_zone(spark, writer):
            spark.sql(f"select 1 user, 1 item, timestamp'{EVENT_TIME.isoformat()}' timestamp").write.orc(str(path))
    with set_jvm_time_zone(spark, reader_zone):
        assert summarize_events(path)["first_time"] == EVENT_TIME.isoformat()


def test_train_orc_partitions_from_two_zones_agree(spark, input_root):
    uri, directory = input_root
    for zone, behavior in (("Asia/Tokyo", "buy"), ("America/New_York", "view")):
        with set_jvm_time_zone(spark, zone):
            events = spark.sql(f"select 1 user, 1 item, timestamp'{EVENT_TIME.isoformat()}' timestamp")
            events.write.orc(str(directory / f"event={behavior}"))
    summary = summarize_events(uri)
    assert summary["first_time"] == summary["last_time"] == EVENT_TIME.isoformat()
    assert set(summary["behaviors"]) == {"buy", "view"}
