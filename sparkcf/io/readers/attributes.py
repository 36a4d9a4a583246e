"""Infer the column types of an attribute table, with the same result for a text file as for Parquet."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import (
    DISPLAY_NAME_COLUMNS,
    decode_dictionary,
    factorize,
    is_display_name,
    is_list,
    is_nested_or_binary,
    is_number,
    is_text,
)
from sparkcf.io.readers.numbers import is_missing_marker, try_parse_numbers
from sparkcf.io.readers.table_specs import TYPE_SUFFIX_PATTERN
from sparkcf.io.readers.timestamps import parse_times
from sparkcf.progress import logger
from sparkcf.settings.tables import InputSettings

# Names such as `brand_id` and `zipCode`, whose values are categories even if they are digits.
CODE_NAME_PATTERN = r"(?i:(^|[\W_])(id|code|zip))$|[a-z](Id|ID|Code)$"
# The names under which a data frame's index is read.
INDEX_NAME_PATTERN = r"__index_level_\d+__|Unnamed: 0|column_1"
DATE_LIKE_PATTERN = r"^\w+[-/. ]\w+[-/., ]+\d+([ tT].*)?$"


def infer_attribute_types(
    ids: pa.Array, table: pa.Table, settings: InputSettings, table_name: str
) -> tuple[pa.Array, pa.Table]:
    """Convert the attribute columns to numbers, text, timestamps and lists of text, and drop duplicate rows.

    Args:
        ids: The id of each row.
        table: The other columns.
        settings: The input settings.
        table_name: The table's description, for messages.

    Returns:
        The distinct ids, and a table with one row for each of them.
    """
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        converted = _convert_column(name, column, settings, f"'{name}' in {table_name}")
        if converted is None:
            logger.info("%s: '%s' is not used, as its type %.60s is not supported", table_name, name, column.type)
        elif not re.fullmatch(INDEX_NAME_PATTERN, name):
            columns[name] = converted
    if not columns:
        raise UserError(f"{table_name} has no attributes, only an id column.")
    descriptions = [f"{name} ({_describe_type(column)})" for name, column in columns.items()]
    logger.info("%s: %s", table_name, ", ".join(descriptions))
    return _drop_duplicate_rows(ids, pa.table(columns), table_name)


def _convert_column(
    name: str, column: pa.ChunkedArray, settings: InputSettings, description: str
) -> pa.ChunkedArray | None:
    """Return the column in its inferred type, or None if its type is not supported."""
    is_categorical = _is_categorical_name(name, settings)
    column = decode_dictionary(column)
    dtype = column.type
    if is_list(dtype):
        element_type = dtype.value_type
        has_tokens = is_text(element_type) or pa.types.is_integer(element_type) or pa.types.is_null(element_type)
        return column.cast(pa.list_(pa.string())) if has_tokens else None
    if (is_number(dtype) and not is_categorical) or pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return column
    if is_nested_or_binary(dtype):
        return None

    texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if not is_categorical:
        for try_parse in (try_parse_numbers, _try_parse_dates):
            parsed = try_parse(texts, settings, description)
            if parsed is not None:
                return parsed
    if not name.lower().endswith(DISPLAY_NAME_COLUMNS) and pc.any(pc.match_substring(texts, "|")).as_py():
        return pc.split_pattern_regex(texts, r"\s*\|\s*")
    return texts


def _is_categorical_name(name: str, settings: InputSettings) -> bool:
    if name.lower() in map(str.lower, settings.categories):
        return True
    return re.search(CODE_NAME_PATTERN, re.sub(TYPE_SUFFIX_PATTERN, "", name)) is not None


def _try_parse_dates(texts: pa.ChunkedArray, settings: InputSettings, description: str) -> pa.ChunkedArray | None:
    """Return `texts` as timestamps, or None unless every value is a date or is missing."""
    present_texts = texts.filter(pc.invert(is_missing_marker(pc.utf8_lower(texts))))
    if not pc.all(pc.match_substring_regex(present_texts, DATE_LIKE_PATTERN)).as_py():
        return None
    seconds = parse_times(texts, settings, description)
    # `input.time_format` describes the event table, and this table may use another format.
    if settings.time_format and np.isinf(seconds).any():
        seconds = parse_times(texts, replace(settings, time_format=None), description)
    if np.isinf(seconds).any():
        return None
    whole_seconds = pa.array(seconds // 1, from_pandas=True).cast(pa.int64())
    return pa.chunked_array([whole_seconds.cast(pa.timestamp("s"))])


def _describe_type(column: pa.ChunkedArray) -> str:
    if is_text(column.type):
        return "label" if is_display_name(column) else "category"
    if is_list(column.type):
        return "list"
    return "number" if is_number(column.type) else "time"


def _drop_duplicate_rows(ids: pa.Array, table: pa.Table, table_name: str) -> tuple[pa.Array, pa.Table]:
    """Keep the first row of each id. Raise UserError if two rows of one id differ."""
    distinct_ids, id_codes = factorize(pa.chunked_array([ids]))
    if len(distinct_ids) == len(ids):
        return ids, table
    _, first_rows = np.unique(id_codes, return_index=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        texts = pc.binary_join(column, "|") if is_list(column.type) else column.cast(pa.string())
        _, value_codes = factorize(texts.fill_null(""))
        is_conflict = value_codes != value_codes[first_rows[id_codes]]
        if is_conflict.any():
            duplicate_id = ids[int(is_conflict.argmax())]
            raise UserError(f"{table_name} has the id '{duplicate_id}' twice, with two values of '{name}'.")
    return distinct_ids, table.take(first_rows)
