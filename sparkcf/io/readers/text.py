"""Decode a text file, split it between rows, and pass each batch to the CSV or JSON parser."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import IO

import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import FLOAT_ID_PATTERN
from sparkcf.io.readers.csv_dialect import CsvDialect, detect_dialect
from sparkcf.io.readers.delimited import parse_delimited
from sparkcf.io.readers.json_records import parse_json_array, parse_json_lines
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions
from sparkcf.settings.tables import MAX_JSON_ARRAY_LENGTH, MAX_LINE_LENGTH

MAX_BYTES_PER_CHARACTER = 4
# In characters.
TEXT_BATCH_SIZE = 8 << 20
HEAD_LENGTH = 1 << 16
# The prefix that `detect_splittable_format` needs.
SPLIT_HEAD_BYTES = MAX_BYTES_PER_CHARACTER * HEAD_LENGTH

JSON_ARRAY_PATTERN = r'\s*\[\s*([][{"]|\d+\s*,)'
# Comments and Python dicts are not JSON, but they must become its bad rows instead of being split at their commas.
JSON_LINES_PATTERN = r"""\s*+(?:(?:#|//|```).*+\s*+)*+\{\s*["'}]"""


class JsonFormat(Enum):
    """Whether a JSON file has one object per line, or one array of objects."""

    LINES = auto()
    ARRAY = auto()


type TextFormat = CsvDialect | JsonFormat


def parse_text(
    stream: IO[bytes], options: ReadOptions, origin: str, text_format: TextFormat | None = None
) -> Iterator[RawBatch]:
    """Yield the rows of a text file in batches.

    Args:
        stream: The decompressed bytes.
        options: The read options.
        origin: The file name.
        text_format: The file's format, if `stream` starts at a row inside the file. None detects the format.
    """
    file = io.TextIOWrapper(stream, options.input.encoding, newline="")
    try:
        head = ""
        if text_format is None:
            head = read_complete_rows(file, HEAD_LENGTH).removeprefix("\ufeff")
            text_format = _detect_format(head, options, origin)
            if text_format is None:
                return
            if isinstance(text_format, CsvDialect):
                head = head[text_format.data_offset :]
        if text_format is JsonFormat.ARRAY:
            yield parse_json_array(_read_json_array(head, file, origin), origin)
            return
        batches = (_parse_batch(text, text_format, options, origin) for text in _read_text_batches(head, file))
        if isinstance(text_format, CsvDialect) and text_format.float_id_candidates:
            yield from _mark_float_ids(list(batches), text_format)
        else:
            yield from batches
    except UnicodeError as error:
        raise _build_encoding_error(error, options, origin) from None


def detect_splittable_format(head: bytes, options: ReadOptions, origin: str) -> TextFormat | None:
    """Return the format of a file that can be split after any row, or None if one task must read the whole file.

    Args:
        head: The first `SPLIT_HEAD_BYTES` of the file.
        options: The read options. Only UTF-8 files are split.
        origin: The file name, for error messages.
    """
    if codecs.lookup(options.input.encoding).name != "utf-8" or b"\n" not in head:
        return None
    complete_lines = head[: head.rindex(b"\n") + 1]
    try:
        text_format = _detect_format(complete_lines.decode("utf-8-sig"), options, origin)
    except UnicodeError as error:
        raise _build_encoding_error(error, options, origin) from None
    # Whether ids are formatted as floats depends on the whole column.
    if isinstance(text_format, CsvDialect) and text_format.float_id_candidates:
        return None
    return None if text_format is JsonFormat.ARRAY else text_format


def read_complete_rows[Text: (bytes, str)](file: IO[Text], size: int) -> Text:
    """Read `size` characters or bytes from `file`, and continue to a line end that is not inside quotes."""
    max_line_size = MAX_BYTES_PER_CHARACTER * MAX_LINE_LENGTH
    chunks = [file.read(size), file.readline(max_line_size)]
    empty = chunks[0][:0]
    quote: Text = '"' if isinstance(empty, str) else b'"'
    # The membership test is faster than `count` on text without quotes.
    quote_count = sum(chunk.count(quote) for chunk in chunks if quote in chunk)
    # A quote inside a field, as in 12" vinyl, is never closed, so the search for the closing quote is bounded.
    remaining_size = MAX_LINE_LENGTH
    while quote_count % 2 and remaining_size > 0:
        line = file.readline(max_line_size)
        if not line:
            break
        chunks.append(line)
        quote_count += line.count(quote)
        remaining_size -= len(line)
    return empty.join(chunks)


def _read_text_batches(head: str, file: IO[str]) -> Iterator[str]:
    """Yield `head` and the rest of `file` in at least one batch of complete rows."""
    yield head + read_complete_rows(file, TEXT_BATCH_SIZE)
    while text := read_complete_rows(file, TEXT_BATCH_SIZE):
        yield text


def _parse_batch(text: str, text_format: TextFormat, options: ReadOptions, origin: str) -> RawBatch:
    _check_line_lengths(text, origin)
    if isinstance(text_format, CsvDialect):
        return parse_delimited(text, text_format, options, origin)
    return parse_json_lines(text, origin)


def _mark_float_ids(batches: list[RawBatch], dialect: CsvDialect) -> list[RawBatch]:
    """Set `float_id_columns` on the batches of one whole file."""
    names = []
    for name in dialect.float_id_candidates:
        columns = (batch.table[name] for batch in batches if name in batch.table.column_names)
        if all(pc.all(pc.match_substring_regex(column, FLOAT_ID_PATTERN), min_count=0).as_py() for column in columns):
            names.append(name)
    return [replace(batch, float_id_columns=tuple(names)) for batch in batches]


def _read_json_array(head: str, file: IO[str], origin: str) -> str:
    """Return `head` and the rest of `file`, without reading past the size limit."""
    chunks = [head]
    length = len(head)
    while length <= MAX_JSON_ARRAY_LENGTH:
        chunk = file.read(min(TEXT_BATCH_SIZE, MAX_JSON_ARRAY_LENGTH + 1 - length))
        if not chunk:
            return "".join(chunks)
        chunks.append(chunk)
        length += len(chunk)
    raise UserError(
        f"{origin} is a JSON array that exceeds the limit of {MAX_JSON_ARRAY_LENGTH:,} characters, uncompressed: "
        "save it as JSON Lines, CSV or Parquet."
    )


def _detect_format(head: str, options: ReadOptions, origin: str) -> TextFormat | None:
    """Return the format of a file that starts with `head`, or None if the file is blank."""
    if "\0" in head[:2]:  # UTF-16 or UTF-32 without a byte-order mark.
        raise _build_encoding_error(UnicodeError(), options, origin)
    if re.match(JSON_ARRAY_PATTERN, head):
        return JsonFormat.ARRAY
    if re.match(JSON_LINES_PATTERN, head):
        return JsonFormat.LINES
    _check_line_lengths(head, origin)
    return detect_dialect(head, options, origin)


def _check_line_lengths(text: str, origin: str) -> None:
    """Raise UserError if a line is longer than `MAX_LINE_LENGTH`."""
    # Such a line spans a multiple of MAX_LINE_LENGTH, so only the lines at those offsets are measured.
    for offset in range(0, len(text), MAX_LINE_LENGTH):
        window_start = max(offset - MAX_LINE_LENGTH - 1, 0)
        window_stop = offset + MAX_LINE_LENGTH + 1
        previous_end = max(text.rfind(terminator, window_start, offset) for terminator in "\r\n")
        next_ends = [text.find(terminator, offset, window_stop) for terminator in "\r\n"]
        line_start = max(window_start, previous_end + 1)
        line_stop = min((end for end in next_ends if end >= 0), default=len(text))
        if line_stop - line_start > MAX_LINE_LENGTH:
            excerpt = text[line_start : line_start + 60]
            raise UserError(f"{origin} has a line of more than {MAX_LINE_LENGTH:,} characters: {excerpt!r}...")


def _build_encoding_error(error: UnicodeError, options: ReadOptions, origin: str) -> UserError:
    location = ""
    if isinstance(error, UnicodeDecodeError):
        preceding_bytes = error.object[max(error.start - 40, 0) : error.start]
        line_prefix = re.split(rb"[\r\n]", preceding_bytes)[-1]
        location = f", at {bytes(line_prefix + error.object[error.start : error.end + 8])!r}"
    return UserError(
        f"{origin} is not {options.input.encoding} text{location}. Set input.encoding to the file's encoding, "
        "such as cp1252, gbk or utf-16."
    )
