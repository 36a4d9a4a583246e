"""`ResultTable`: the lazy result of an inference job, convertible to a DataFrame, an Arrow table or files."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
lazy from pyspark.sql import DataFrame

from sparkcf.engine.base import Shards, identity
from sparkcf.engine.context import Context
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.parquet import write_parquet
from sparkcf.io.writers.text import write_text_files
lazy from sparkcf.engine.spark.dataframes import to_result_dataframe


@dataclass(frozen=True)
class ResultTable:
    """Shards of Arrow tables that all have `schema`."""

    tables: Shards[pa.Table]
    schema: pa.Schema
    context: Context
    group_column: str | None = None
    """For ranked lists, the column that identifies a list. A list's rows are adjacent in one table, in rank order."""

    def to_dataframe(self) -> DataFrame:
        """Return the result as a Spark DataFrame, in the shape that `output.shape` selects."""
        tables, schema = self._apply_output_shape(self.tables)
        return to_result_dataframe(tables, schema, self.context.spark_executor)

    def to_arrow(self) -> pa.Table:
        """Collect all rows on the driver, regardless of `output.shape`."""
        return pa.concat_tables(self.tables.collect(identity))

    def write(self, output_directory: FileSystemPath) -> Counter[str]:
        """Write the result to the empty `output_directory`, as `output.format` and `output.shape` select.

        Returns:
            The number of "rows", the number of "lists" if there is a `group_column`, and the number of rows for each
            value of the `source` column.
        """
        cached_tables = self.tables.cache()
        tables, schema = self._apply_output_shape(cached_tables)
        file_format = self.context.config.output.format
        if file_format == "parquet":
            write_parquet(tables, schema, output_directory, self.context)
        else:
            write_text_files(tables, file_format, output_directory, self.context)
        return cached_tables.sum(_count_rows_and_lists, self.group_column)

    def _apply_output_shape(self, tables: Shards[pa.Table]) -> tuple[Shards[pa.Table], pa.Schema]:
        """Return `tables` and their schema, with one row per ranked list if `output.shape` is "lists"."""
        if self.group_column is None or self.context.config.output.shape == "rows":
            return tables, self.schema
        grouped_schema = _group_into_lists(self.schema.empty_table(), self.group_column).schema
        return tables.map(_group_into_lists, self.group_column), grouped_schema


def _group_into_lists(table: pa.Table, group_column: str) -> pa.Table:
    """Return one row per list: `group_column`, and the other columns as arrays in rank order (`items`, `scores`)."""
    first_rows = np.flatnonzero(table["rank"].to_numpy() == 1)
    offsets = pa.array(np.r_[first_rows, len(table)], pa.int32())
    columns = {group_column: table[group_column].take(first_rows)}
    for name in table.column_names:
        if name not in (group_column, "rank"):
            plural_name = name if name == "because" else f"{name}s"
            columns[plural_name] = pa.ListArray.from_arrays(offsets, table[name].combine_chunks())
    return pa.table(columns)


def _count_rows_and_lists(table: pa.Table, group_column: str | None) -> Counter[str]:
    """Return the counts of `ResultTable.write` for one table."""
    counts = Counter({"rows": len(table)})
    if group_column:
        counts["lists"] = int((table["rank"].to_numpy() == 1).sum())
    if "source" in table.column_names:
        for value_count in table["source"].value_counts().to_pylist():
            counts[value_count["values"]] += value_count["counts"]
    return counts
