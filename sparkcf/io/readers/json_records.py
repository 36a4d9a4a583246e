"""Parse JSON Lines, or one JSON array of objects, into a table."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.json

from sparkcf.engine.context import BadRow
from sparkcf.errors import UserError
from sparkcf.io.readers.raw_batch import RawBatch
from sparkcf.settings.tables import MAX_JSON_KEYS

SAMPLE_LENGTH = 1 << 14
KEY_SAMPLE_COUNT = 16
KEY_PATTERN = r'[{,]\s*"([^"\\]{1,200})"\s*:'
MAX_EXACT_FLOAT_INTEGER = 2**53


def parse_json_lines(text: str, origin: str) -> RawBatch:
    """Parse `text`, complete lines of the file `origin`, with Arrow or, if that fails or rounds, with `json`."""
    # Arrow allocates a column for every key, nested or not, before it returns: so count the keys in samples first.
    _check_key_count(_sample_keys(text), origin)
    content = text.encode()
    # Without an explicit schema, Arrow converts ids that look like dates to timestamps, and large integers to floats.
    sample_end = text.find("\n", SAMPLE_LENGTH) + 1 or len(text)
    sample_schema = _parse_lines_in_python(text[:sample_end], origin).table.schema
    for explicit_types in ((pa.string(), pa.int64(), pa.uint64()), (pa.string(),)):
        schema = pa.schema(field for field in sample_schema if field.type in explicit_types)
        with suppress(pa.ArrowInvalid):
            table = pyarrow.json.read_json(
                pa.BufferReader(content),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
                pyarrow.json.ParseOptions(explicit_schema=schema),
            )
            if not any(map(_has_inexact_integers, table.columns)):
                _check_key_count(table.column_names, origin)
                table.validate(full=True)
                return RawBatch(table, origin)
    return _parse_lines_in_python(text, origin)


def parse_json_array(text: str, origin: str) -> RawBatch:
    """Parse `text`, the whole content of the file `origin`."""
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid JSON: {error}.") from None
    if not all(isinstance(record, dict) for record in records):
        raise UserError(f'{origin} must hold objects, such as {{"user": 1, "item": 2}}.')
    return RawBatch(_build_table(records, origin), origin)


def _sample_keys(text: str) -> set[str]:
    starts = range(0, len(text), max(len(text) // KEY_SAMPLE_COUNT, SAMPLE_LENGTH))
    samples = "".join(text[start : start + SAMPLE_LENGTH] for start in starts)
    return set(re.findall(KEY_PATTERN, samples))


def _check_key_count(keys: Collection[str], origin: str) -> None:
    if len(keys) > MAX_JSON_KEYS:
        raise UserError(
            f"{origin} exceeds the limit of {MAX_JSON_KEYS:,} distinct JSON keys, each of which becomes a column: "
            "remove the keys that are not needed."
        )


def _has_inexact_integers(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has floats so large that they may be rounded integers."""
    return pa.types.is_floating(column.type) and bool((abs(column.to_numpy()) >= MAX_EXACT_FLOAT_INTEGER).any())


def _parse_lines_in_python(text: str, origin: str) -> RawBatch:
    """Parse each line separately. Arrow neither identifies a malformed line nor accepts 42 and "42" in one column."""
    records = []
    malformed_rows = []
    for line in text.replace("\r", "\n").split("\n"):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        if isinstance(record, dict):
            records.append(record)
        else:
            malformed_rows.append(BadRow(origin, line, "it is not one whole JSON object"))
    return RawBatch(_build_table(records, origin), origin, malformed_rows=tuple(malformed_rows))


def _build_table(records: list[dict[str, Any]], origin: str) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    _check_key_count(names, origin)
    try:
        return pa.table({name: _build_column([record.get(name) for record in records]) for name in names})
    except UnicodeEncodeError as error:
        raise UserError(f"{origin} has an invalid Unicode escape, in {error.object[:200]!a}.") from None


def _build_column(values: list[Any]) -> pa.Array:
    """Convert `values` to their common Arrow type or, if they have none, to strings."""
    for dtype in _list_candidate_types(values):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, dtype)
    return pa.array([_to_text(value) for value in values])


def _list_candidate_types(values: list[Any]) -> list[pa.DataType | None]:
    """Return the Arrow types to try in order, where None lets Arrow infer the type."""
    python_types = {type(value) for value in values} - {NoneType}
    if python_types == {int}:
        return [pa.int64(), pa.uint64()]
    # A struct would need a column for each key.
    if python_types == {dict} and len({key for value in values if value for key in value}) > MAX_JSON_KEYS:
        return []
    if len(python_types) <= 1 or python_types == {int, float}:
        return [None]
    return []


def _to_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False)
