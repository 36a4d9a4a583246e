"""Encode Arrow data as CSV or JSON Lines, without a Python loop over rows, and write it as part files."""

import base64
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.io.filesystem import FileSystemPath, LocalPath
from sparkcf.io.formula_escaping import ESCAPED_CSV_SUFFIX, escape_formulas
lazy from sparkcf.engine.spark.dataframes import to_dataframe
lazy from sparkcf.engine.spark.task_results import translate_user_errors

SUFFIX_BY_FORMAT = {"csv": ESCAPED_CSV_SUFFIX, "json": ".json"}
# The approximate size of the Arrow data that is encoded at once.
BATCH_BYTES = 4 << 20

# The backslash comes first, because the escape sequences of the others contain it.
_JSON_ESCAPED_CHARACTERS = ("\\", '"', *map(chr, range(0x20)))
_JSON_ESCAPED_PATTERN = r'[\\"\x00-\x1f]'
_CHUNK_SCHEMA = pa.schema({"lines": pa.string()})


def write_text_files(tables: Shards[pa.Table], file_format: str, directory: FileSystemPath, context: Context) -> None:
    """Write one part file per shard.

    Args:
        tables: The rows to write.
        file_format: "csv" or "json".
        directory: The output directory, which must not contain part files yet. It is created if necessary.
        context: Provides the Spark session, which writes to a remote `directory`.
    """
    if isinstance(directory, LocalPath):
        directory.make_dirs()
        tables.zip_with_index().collect(_write_part_file, file_format, directory.text)
        return
    with translate_user_errors():
        dataframe = to_dataframe(tables.map(_to_chunk_table, file_format), _CHUNK_SCHEMA, context.spark_executor)
        dataframe.write.mode("append").text(directory.uri, compression="none")
    # Spark names its files part-NUMBER-UUID-c000.txt.
    for path in directory.list_children():
        if path.name.startswith("part-"):
            part_number = path.name.split("-")[1]
            path.rename(directory / f"part-{part_number}{SUFFIX_BY_FORMAT[file_format]}")


def iterate_text_chunks(table: pa.Table, file_format: str) -> Iterator[bytes]:
    """Yield `table` encoded in `file_format`, "csv" with a header or "json", as UTF-8 chunks of complete lines."""
    if file_format == "csv":
        column_names = escape_formulas(pa.array(table.column_names)).to_pylist()
        yield _encode_csv([pa.array([name]) for name in column_names])
    batch_row_count = max(1, len(table) * BATCH_BYTES // max(table.nbytes, 1))
    for batch in table.to_batches(batch_row_count):
        if not len(batch):
            continue
        if file_format == "csv":
            yield _encode_csv([_to_csv_cells(column) for column in batch.columns])
        else:
            yield _encode_json_lines(batch)


def to_json(values: pa.Array) -> pa.Array:
    """Return the JSON text of every element of `values`. A null, NaN or infinite element becomes "null"."""
    arrow_type = values.type
    if pa.types.is_dictionary(arrow_type):
        return to_json(values.dictionary_decode())
    if pa.types.is_map(arrow_type):
        entry_type = pa.struct([arrow_type.key_field, arrow_type.item_field])
        return to_json(values.cast(pa.list_(entry_type)))
    if pa.types.is_struct(arrow_type):
        texts = _encode_json_objects(values)
    elif pa.types.is_nested(arrow_type):
        texts = _encode_json_arrays(values)
    elif pa.types.is_floating(arrow_type):
        texts = _encode_json_floats(values)
    elif _is_unquoted_type(arrow_type):
        texts = values.cast(pa.string())
    else:
        texts = _concatenate_strings('"', _escape_json_strings(_to_strings(values)), '"')
    return texts.fill_null("null")


def _encode_json_objects(structs: pa.StructArray) -> pa.Array:
    fragments = []
    for index, (field, field_values) in enumerate(zip(structs.type, structs.flatten(), strict=True)):
        separator = "," if index > 0 else ""
        fragments.append(f"{separator}{json.dumps(field.name, ensure_ascii=False)}:")
        fragments.append(to_json(field_values))
    return pc.if_else(structs.is_valid(), _concatenate_strings("{", *fragments, "}"), None)


def _encode_json_arrays(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0)
    offsets = np.r_[0, np.cumsum(lengths)].astype(np.int32)
    encoded_elements = pa.ListArray.from_arrays(offsets, to_json(pc.list_flatten(lists)), mask=lists.is_null())
    return _concatenate_strings("[", pc.binary_join(encoded_elements, ","), "]")


def _encode_json_floats(values: pa.Array) -> pa.Array:
    texts = pc.if_else(pc.is_finite(values), values, None).cast(pa.string())
    # An integral value gets a decimal point, so that readers infer one type for the column.
    is_integral = pc.equal(pc.trunc(values), values)
    return pc.if_else(is_integral, pc.replace_substring_regex(texts, r"^-?\d+$", r"\0.0"), texts)


def _escape_json_strings(texts: pa.Array) -> pa.Array:
    needs_escaping = pc.any(pc.match_substring_regex(pc.unique(texts), _JSON_ESCAPED_PATTERN)).as_py()
    if needs_escaping:
        for character in _JSON_ESCAPED_CHARACTERS:
            escape_sequence = json.dumps(character)[1:-1]
            texts = pc.replace_substring(texts, character, escape_sequence)
    return texts


def _encode_json_lines(batch: pa.RecordBatch) -> bytes:
    lines = _concatenate_strings(to_json(batch.to_struct_array()), "\n")
    single_list = pa.ListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(single_list, "")[0].as_buffer().to_pybytes()


def _to_csv_cells(values: pa.Array) -> pa.Array:
    """Prepare a column for Arrow's CSV writer: nested values become JSON, and formulas in text are escaped."""
    if pa.types.is_nested(values.type):
        return pc.if_else(values.is_valid(), to_json(values), None)
    if _is_unquoted_type(values.type):
        return values
    return escape_formulas(_to_strings(values))


def _encode_csv(columns: list[pa.Array]) -> bytes:
    """Return the CSV lines of `columns`, without a header."""
    sink = pa.BufferOutputStream()
    table = pa.table(columns, names=[str(index) for index in range(len(columns))])
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
    return sink.getvalue().to_pybytes()


def _is_unquoted_type(arrow_type: pa.DataType) -> bool:
    """Return whether values of `arrow_type` are written without quotes: numbers, booleans and nulls."""
    return (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
        or pa.types.is_boolean(arrow_type)
        or pa.types.is_null(arrow_type)
    )


def _to_strings(values: pa.Array) -> pa.Array:
    """Cast `values` to strings. Binary values become Base64, and timestamps ISO 8601."""
    if pa.types.is_dictionary(values.type):
        return _to_strings(values.dictionary_decode())
    if "binary" in str(values.type):
        encoded_values = [None if value is None else base64.b64encode(value).decode() for value in values.to_pylist()]
        return pa.array(encoded_values, pa.string())
    texts = values.cast(pa.string())
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring(texts, " ", "T")
    return texts


def _concatenate_strings(*fragments: str | pa.Array) -> pa.Array:
    """Concatenate constants and string arrays element by element."""
    return pc.binary_join_element_wise(*fragments, "")


def _write_part_file(indexed_table: tuple[int, pa.Table], file_format: str, directory: str) -> None:
    """Write one shard to a local file. Empty shards are skipped, except the first, so that there is always a file."""
    shard_index, table = indexed_table
    if len(table) or shard_index == 0:
        with open(f"{directory}/part-{shard_index:05d}{SUFFIX_BY_FORMAT[file_format]}", "wb") as file:
            file.writelines(iterate_text_chunks(table, file_format))


def _to_chunk_table(table: pa.Table, file_format: str) -> pa.Table:
    """Return one row per chunk of text, without its final newline, which Spark's text writer adds."""
    chunks = [chunk[:-1] for chunk in iterate_text_chunks(table, file_format)]
    return pa.table([pa.array(chunks, pa.string())], schema=_CHUNK_SCHEMA)
