"""Make the timestamps that Spark reads from ORC files independent of the reader's time zone.

An ORC `timestamp` is a local time in the writer's zone. Spark interprets it in the zone of the executor's JVM,
regardless of `spark.sql.session.timeZone`.
"""

from contextlib import closing
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import TimestampType

from sparkcf.engine.spark.internals import get_hadoop_configuration, get_jvm
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.parquet import escape_glob_uris
from sparkcf.io.readers.raw_batch import ReadOptions


def correct_orc_timestamps(frame: DataFrame, paths: list[FileSystemPath], options: ReadOptions) -> DataFrame:
    """Return the rows of `frame` with the instants that were written.

    Args:
        frame: The result of Spark's ORC reader.
        paths: The files of `frame`.
        options: The read options. Only the columns that they select are corrected.
    """
    spark = frame.sparkSession
    selected_names = options.select_columns(frame.columns)
    names = [field.name for field in frame.schema if field.name in selected_names and field.dataType == TimestampType()]
    if not names:
        return frame
    paths_by_zones: dict[tuple[tuple[str, str], ...], list[FileSystemPath]] = {}
    for path in paths:
        zones = tuple(_read_writer_zones(spark, path).items())
        paths_by_zones.setdefault(zones, []).append(path)
    frames = []
    for zones, group_paths in paths_by_zones.items():
        columns = {name: _convert_from_jvm_zone(name, zone) for name, zone in zones if name in names}
        frames.append(spark.read.schema(frame.schema).orc(escape_glob_uris(group_paths)).withColumns(columns))
    return reduce(DataFrame.union, frames)


def _convert_from_jvm_zone(column_name: str, zone: str) -> Column:
    timestamp = F.col(f"`{column_name.replace('`', '``')}`")
    jvm_zone = F.reflect(F.lit("java.time.ZoneId"), F.lit("systemDefault"))
    converted = F.to_utc_timestamp(F.from_utc_timestamp(timestamp, jvm_zone), zone)
    # A round trip through local time would lose the hour that repeats when daylight saving time ends.
    return F.when(jvm_zone == zone, timestamp).otherwise(converted)


def _read_writer_zones(spark: SparkSession, path: FileSystemPath) -> dict[str, str]:
    """Return the writer's time zone for each column of an ORC file that holds local times."""
    spark_context: Any = spark.sparkContext
    apache = get_jvm(spark_context).org.apache
    reader_options = apache.orc.OrcFile.readerOptions(get_hadoop_configuration(spark_context))
    with closing(apache.orc.OrcFile.createReader(apache.hadoop.fs.Path(path.uri), reader_options)) as reader:
        if not reader.getNumberOfRows():
            return {}
        # An empty range keeps the record reader from fetching the first stripe's data.
        with closing(reader.rows(reader.options().range(0, 0))) as records:
            zone = records.readStripeFooter(reader.getStripes()[0]).getWriterTimezone() or "UTC"
        schema = reader.getSchema()
        fields = zip(schema.getFieldNames(), schema.getChildren(), strict=True)
        return {name: zone for name, orc_type in fields if orc_type.toString() == "timestamp"}
