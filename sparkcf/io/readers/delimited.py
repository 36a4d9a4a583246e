"""Parse complete lines of a delimited file into string columns with `pyarrow.csv`."""

import re
from collections import Counter
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparkcf.engine.context import BadRow
from sparkcf.errors import UserError
from sparkcf.io.formula_escaping import has_escaped_formulas, unescape_formulas
from sparkcf.io.readers.csv_dialect import NO_DELIMITER, CsvDialect, remove_footer
from sparkcf.io.readers.csv_sample import QUOTED_FIELD_PATTERN
from sparkcf.io.readers.raw_batch import RawBatch, ReadOptions

PADDING_CHARACTERS = " \t\xa0\u3000"
DOS_END_OF_FILE = "\x1a"
REPEATED_HEADERS_KEY = "repeated headers"


def parse_delimited(text: str, dialect: CsvDialect, options: ReadOptions, origin: str) -> RawBatch:
    """Parse data rows, and drop repeated headers and unnamed empty columns.

    Args:
        text: Complete rows, from below the header.
        dialect: The file's dialect.
        options: The read options.
        origin: The file name.
    """
    # Concatenated files keep their byte-order marks.
    text = (remove_footer(text) + "\n").replace("\n\ufeff", "\n")
    delimiter = dialect.delimiter
    has_quotes = options.input.quotes and '"' in text
    # pyarrow needs a one-byte delimiter. Files with a longer one, such as MovieLens with `::`, have no quoting.
    if len(delimiter.encode()) > 1:
        text = text.replace(delimiter, NO_DELIMITER)
        delimiter = NO_DELIMITER
        has_quotes = False
    if has_quotes:
        content = _normalize_quoted_fields(text, delimiter, origin)
    else:
        content = _trim_fields(text, delimiter, has_quotes=False)
    table, malformed_rows = _read_csv(
        content.as_buffer(), delimiter=delimiter, has_quotes=has_quotes, dialect=dialect, options=options, origin=origin
    )

    dropped = Counter[str]()
    if dialect.has_header:
        is_header = _find_repeated_headers(table, dialect)
        if is_header.true_count:
            table = table.filter(pc.invert(is_header))
            dropped[REPEATED_HEADERS_KEY] = is_header.true_count
    if has_escaped_formulas(origin):
        names = unescape_formulas(pa.chunked_array([table.column_names])).to_pylist()
        table = pa.table([unescape_formulas(column) for column in table.columns], names)
    unnamed_empty_columns = [
        table.column_names[index]
        for index, name in enumerate(dialect.column_names)
        if not name and table[index].null_count == len(table)
    ]
    return RawBatch(
        table=table.drop_columns(unnamed_empty_columns),
        origin=origin,
        delimiter=dialect.delimiter,
        column_info=dialect.column_info,
        malformed_rows=tuple(malformed_rows),
        dropped=dropped,
    )


def _read_csv(
    buffer: pa.Buffer, *, delimiter: str, has_quotes: bool, dialect: CsvDialect, options: ReadOptions, origin: str
) -> tuple[pa.Table, list[BadRow]]:
    """Return the valid rows, and the non-blank rows with the wrong number of fields."""
    malformed_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f'{delimiter}"{PADDING_CHARACTERS}{DOS_END_OF_FILE}'):
            cause = f"it has {row.actual_columns} fields where the table has {row.expected_columns}"
            malformed_rows.append(BadRow(origin, row.text.replace(delimiter, dialect.delimiter), cause))
        return "error" if malformed_rows and options.input.bad_rows == "stop" else "skip"

    names = _make_unique_names(dialect.column_names)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(buffer),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=buffer.size + 1),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=["", *options.input.missing],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        if not malformed_rows:
            raise
        table = pa.table({name: pa.array([], pa.string()) for name in names})
    return table, malformed_rows


def _normalize_quoted_fields(text: str, delimiter: str, origin: str) -> pa.Scalar:
    """Trim the fields and convert backslash escapes. Reject an unclosed quote, which would absorb the next rows."""
    content = _trim_fields(text, delimiter, has_quotes=True)
    if _has_closed_quotes(content, delimiter):
        return content
    # Spark and MySQL write \" where RFC 4180 has "".
    converted_text = r"\\".join(segment.replace(r"\"", '""') for segment in text.split(r"\\"))
    converted_content = _trim_fields(converted_text, delimiter, has_quotes=True)
    if _has_closed_quotes(converted_content, delimiter):
        return converted_content
    raise _build_unclosed_quote_error(content.as_py(), delimiter, origin)


def _trim_fields(text: str, delimiter: str, *, has_quotes: bool) -> pa.Scalar:
    """Remove the padding around fields. Padding inside quotes is part of the value."""
    content = pa.array([text])
    padding = [character for character in PADDING_CHARACTERS if character != delimiter and character in text]
    quoted = f"{QUOTED_FIELD_PATTERN}|" if has_quotes else ""
    if delimiter == " ":
        padding_pattern = "(^|[ \r\n]) | [\r\n]"
        field_pattern = f" *({quoted}[^ \r\n]*)(?: *([\r\n])|( ) *)"
    elif padding:
        space = f"[{''.join(padding)}]"
        terminators = _escape_terminators(delimiter)
        padding_pattern = f"(^|[{terminators}]){space}|{space}[{terminators}]"
        field_pattern = f"{space}*({quoted}[^{terminators}]*?){space}*([{terminators}])()"
    else:
        return content[0]
    if not pc.match_substring_regex(content, padding_pattern)[0].as_py():
        return content[0]
    return pc.replace_substring_regex(content, field_pattern, r"\1\2\3")[0]


def _escape_terminators(delimiter: str) -> str:
    """Return the characters that end a field, for use in a regular expression's character class."""
    return f"\\x{ord(delimiter):02x}\r\n"


def _build_valid_field_pattern(delimiter: str) -> str:
    terminators = _escape_terminators(delimiter)
    return f'(?:{QUOTED_FIELD_PATTERN}|[^"{terminators}][^{terminators}]*|)[{terminators}]'


def _has_closed_quotes(content: pa.Scalar, delimiter: str) -> bool:
    return pc.match_substring_regex(content, f"^(?:{_build_valid_field_pattern(delimiter)})*$").as_py()


def _build_unclosed_quote_error(text: str, delimiter: str, origin: str) -> UserError:
    valid_prefix = re.match(f"(?:{_build_valid_field_pattern(delimiter)})*+", text)
    assert valid_prefix is not None
    line_start = text.rfind("\n", 0, valid_prefix.end()) + 1
    line = text[line_start : line_start + 200].splitlines()[0]
    return UserError(
        f"{origin} has a field that opens with a quote and does not end with one, in: {line} "
        "-- if the file does not quote its fields, set input.quotes=false."
    )


def _find_repeated_headers(table: pa.Table, dialect: CsvDialect) -> pa.Array:
    """Return a mask of the rows that equal the header, which concatenated files have more than once."""
    named_columns = [(column, name) for column, name in zip(table.columns, dialect.column_names, strict=True) if name]
    column_masks = (pc.equal(column, name) for column, name in named_columns)
    is_header = next(column_masks)
    # The other columns are compared only if the first one has a match.
    if pc.any(is_header).as_py():
        is_header = reduce(pc.and_, column_masks, is_header)
    return is_header.fill_null(False).combine_chunks()


def _make_unique_names(names: tuple[str, ...]) -> list[str]:
    """Add the column's number, from 1, to each empty or repeated name."""
    seen_names = set()
    unique_names = []
    for number, name in enumerate(names, start=1):
        if not name:
            unique_names.append(f"column_{number}")
        elif name in seen_names:
            unique_names.append(f"{name} ({number})")
        else:
            unique_names.append(name)
        seen_names.add(name)
    return unique_names
