"""Apply `input.where`. Spark SQL evaluates the condition on only the columns that it references."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F

from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.engine.spark.dataframes import to_dataframe, to_shards
from sparkcf.errors import UserError
from sparkcf.io.arrow_types import decode_dictionary, find_common_type, is_number, is_text
from sparkcf.io.readers.numbers import try_parse_numbers
from sparkcf.io.readers.partitions import parse_partition_values
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions
from sparkcf.io.readers.schema_merging import collect_column_types
from sparkcf.io.readers.spark_sources import translate_spark_errors
from sparkcf.progress import logger

FILTERED_ROWS_KEY = "rows that fail input.where"
ROW_INDEX_COLUMN = "sparkcf_row"
MASK_COLUMN = "keep"
# Marks the copy of a numeric column that holds its original text.
TEXT_SUFFIX = " (text)"

SQL_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`(?P<quoted>[^`]+)`|(?P<bare>\w+)""")
COMPARISON_PATTERN = r"(?:<=>|<>|[!=<>]?=|[<>]|is\s+(?:not\s+)?distinct\s+from)"
STRING_FUNCTION_PATTERN = (
    "string|length|len|char_length|lower|lcase|upper|ucase|trim|ltrim|rtrim|substr|substring|substring_index|left|"
    "right|lpad|rpad|concat|concat_ws|split|split_part|replace|instr|contains|startswith|endswith|regexp_\\w+"
)
# The SQL before and after a column reference that uses the column as text.
TEXT_CONTEXT_BEFORE = re.compile(
    rf"""(?:['"]\s*{COMPARISON_PATTERN}|\|\||\b(?:{STRING_FUNCTION_PATTERN})\s*\()[\s(]*$""", re.IGNORECASE
)
TEXT_CONTEXT_AFTER = re.compile(
    rf"""[\s)]*(?:{COMPARISON_PATTERN}|(?:not\s+)?(?:in\s*\(|between|[ir]?like|regexp)|when)\s*r?['"]"""
    r"""|\s*(?:,\s*['"]|\|\||(?:as\s|::)\s*(?:string|varchar))""",
    re.IGNORECASE,
)
# The SQL before a function's argument or an arithmetic operand.
OPERAND_CONTEXT_BEFORE = re.compile(r"\b(?!(?:and|or|not|when)\b)\w+\s*\(\s*$|[-+*/%,]\s*$", re.IGNORECASE)


def filter_rows(
    shards: Shards[Iterable[RawBatch]], options: ReadOptions, context: Context
) -> Shards[Iterable[RawBatch]]:
    """Drop and count the rows for which `input.where` is not true.

    Args:
        shards: The raw batches.
        options: The read options. A table that is not strict is returned unfiltered if it lacks a referenced column.
        context: The Spark session and its executor.
    """
    table_name = options.table_spec.name
    cached_shards: Shards[list[RawBatch]] = shards.map(list).cache()
    column_types = collect_column_types(chain.from_iterable(cached_shards.stream(_infer_schemas, options)))
    condition = _rewrite_text_references(options.condition or "", column_types.keys())
    referenced_types = {
        name: _select_condition_type(dtypes)
        for name, dtypes in column_types.items()
        if TEXT_SUFFIX not in name or name in condition
    }
    schema = pa.schema({ROW_INDEX_COLUMN: pa.int32()} | referenced_types)
    frame = to_dataframe(cached_shards.map(_build_condition_table, schema, options), schema, context.spark_executor)
    with translate_spark_errors(f"input.where does not work on {table_name}"):
        try:
            # Unlike select, filter rejects aggregates, window functions and generators, which change the rows.
            frame.filter(F.expr(condition)).schema  # noqa: B018
            is_match = F.when(F.expr(condition), True).otherwise(False)
            mask_frame = frame.select(ROW_INDEX_COLUMN, is_match.alias(MASK_COLUMN))
        except AnalysisException as error:
            if options.table_spec.is_strict or "UNRESOLVED_COLUMN" not in str(error):
                raise
            logger.info("%s lacks a column of input.where, so all its rows are read", table_name)
            return cached_shards
        masks = to_shards(mask_frame, context.spark_executor).checkpoint()
    if masks.count != cached_shards.count:
        raise _build_reordering_error()
    return cached_shards.zip(masks.move_to(cached_shards.executor)).map(_apply_mask)


def _build_reordering_error() -> UserError:
    return UserError("input.where has a subquery that shuffles the rows: filter the table before passing it.")


def _rewrite_text_references(condition: str, column_names: Iterable[str]) -> str:
    """Replace each reference that uses a numeric column as text, as in `version = '1.10'`, by its text copy."""
    text_columns = {name.lower(): name for name in column_names if name.endswith(TEXT_SUFFIX)}

    def rewrite_token(token: re.Match[str]) -> str:
        identifier = token["quoted"] or token["bare"] or ""
        text_column = text_columns.get(f"{identifier}{TEXT_SUFFIX}".lower())
        before = condition[: token.start()]
        after = condition[token.end() :]
        if text_column is None or after.lstrip().startswith("("):
            return token[0]
        # In `round(price) = '4'` and `1 + price = '4'`, the expression is compared and not the column.
        is_operand = OPERAND_CONTEXT_BEFORE.search(before) and not after.lstrip().startswith((",", "as ", "AS ", "|"))
        if TEXT_CONTEXT_BEFORE.search(before) or (TEXT_CONTEXT_AFTER.match(after) and not is_operand):
            return f"`{text_column}`"
        return token[0]

    return SQL_TOKEN.sub(rewrite_token, condition)


def _convert_column(batch: RawBatch, name: str, options: ReadOptions) -> pa.ChunkedArray:
    """Parse an untyped column as numbers if possible, because Spark cannot compare the string `4.5` with 4."""
    column = batch.table[name]
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column))])
    column = decode_dictionary(column)
    if batch.delimiter is None and name not in parse_partition_values(batch.origin):
        return column
    numbers = try_parse_numbers(column, options.input, f"'{name}' in {batch.origin}")
    return column if numbers is None else numbers


def _infer_schemas(batches: list[RawBatch], options: ReadOptions) -> list[pa.Schema]:
    """Return each batch's referenced columns, with a text copy of those that were parsed as numbers."""
    schemas = []
    for batch in batches:
        dtypes = {}
        for name in options.find_condition_columns(batch.table.column_names):
            dtypes[name] = _convert_column(batch, name, options).type
            if is_text(batch.table[name].type) and is_number(dtypes[name]):
                dtypes[name + TEXT_SUFFIX] = pa.string()
        schemas.append(pa.schema(dtypes))
    return schemas


def _select_condition_type(dtypes: set[pa.DataType]) -> pa.DataType:
    """Return the type that Spark sees for a column whose batches have `dtypes`."""
    value_types = (dtypes - {pa.null()}) or {pa.string()}
    if len(value_types) > 1:
        value_types = {_promote_type(dtype) for dtype in value_types}
    return find_common_type(value_types)


def _promote_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_integer(dtype):
        return pa.int64()
    return pa.float64() if pa.types.is_floating(dtype) else pa.string()


def _build_condition_table(batches: list[RawBatch], schema: pa.Schema, options: ReadOptions) -> pa.Table:
    """Concatenate the referenced columns of a shard's batches, and number the rows."""
    tables = [schema.empty_table()]
    for batch in batches:
        tables.append(pa.table([_build_condition_column(batch, field, options) for field in schema], schema=schema))
    table = pa.concat_tables(tables)
    return table.set_column(0, ROW_INDEX_COLUMN, [np.arange(len(table), dtype=np.int32)])


def _build_condition_column(batch: RawBatch, field: pa.Field, options: ReadOptions) -> pa.ChunkedArray | pa.Array:
    name = field.name if field.name in batch.table.column_names else field.name.removesuffix(TEXT_SUFFIX)
    if name not in batch.table.column_names:
        return pa.nulls(len(batch.table), field.type)
    column = batch.table[name] if field.type == pa.string() else _convert_column(batch, name, options)
    return column.cast(field.type, safe=False)


def _apply_mask(shard: tuple[list[RawBatch], pa.Table]) -> Iterable[RawBatch]:
    batches, mask_table = shard
    row_counts = [len(batch.table) for batch in batches]
    if not np.array_equal(mask_table[ROW_INDEX_COLUMN].to_numpy(), np.arange(sum(row_counts))):
        raise _build_reordering_error()
    masks = np.split(mask_table[MASK_COLUMN].to_numpy(), np.cumsum(row_counts))[:-1]
    filtered_batches = []
    for batch, mask in zip(batches, masks, strict=True):
        dropped = batch.dropped + Counter({FILTERED_ROWS_KEY: int((~mask).sum())})
        filtered_batches.append(replace(batch, table=batch.table.filter(mask), dropped=dropped))
    return filtered_batches
