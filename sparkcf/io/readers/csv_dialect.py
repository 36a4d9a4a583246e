"""Detect the delimiter, the column names and the first data row of a delimited file from its first lines."""

import re
from dataclasses import dataclass, replace

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import FLOAT_ID_PATTERN
from sparkcf.io.readers.csv_header import MAX_TITLE_ROWS, count_title_rows, find_header_index, is_incomplete_header
from sparkcf.io.readers.csv_sample import MAX_SAMPLE_CELLS, CsvSample, SampleRow, split_sample
from sparkcf.io.readers.raw_batch import ColumnInfo, ReadOptions
from sparkcf.io.readers.table_specs import (
    ID_ROLES,
    LISTS_SPEC,
    ROLE_ALIASES,
    TableSpec,
    find_candidate_columns,
    find_roles,
    get_configured_names,
)

# The ASCII unit separator, which is used as the delimiter of a file with one column.
NO_DELIMITER = "\x1f"
CANDIDATE_DELIMITERS = (NO_DELIMITER, "\x01", "\t", "::", ";", ",", "|", " ")
DEFAULT_COLUMN_ORDER = ("user", "item", "rating", "timestamp")
# Excel's first line, such as `sep=;`.
DELIMITER_DECLARATION = re.compile(r'"?sep=(?P<delimiter>.)"?[ \t,;]*(\r\n|\r|\n)', re.IGNORECASE)
ROW_COUNT_FOOTER = re.compile(r"[\r\n]\(\d+ (rows?|row\(s\))( affected)?\)\s*\Z")
MAX_FOOTER_LENGTH = 100


@dataclass(frozen=True, kw_only=True)
class CsvDialect:
    """The structure of one delimited file.

    Attributes:
        delimiter: The field separator, which may have several characters.
        column_names: The name of each column, or an empty string if it has none.
        data_offset: The number of characters before the first data row.
        has_header: Whether `column_names` were read from the file.
        column_info: The assumptions about column order and title lines.
        float_id_candidates: The id columns whose sampled values are all formatted like `12000.0`.
    """

    delimiter: str
    column_names: tuple[str, ...]
    data_offset: int
    has_header: bool
    column_info: ColumnInfo
    float_id_candidates: tuple[str, ...] = ()


def detect_dialect(head: str, options: ReadOptions, origin: str) -> CsvDialect | None:
    """Return the dialect of a delimited file, or None if the file has no rows.

    Args:
        head: The first complete lines of the file.
        options: The read options.
        origin: The file name, for error messages.
    """
    head = remove_footer(head)
    declaration = DELIMITER_DECLARATION.match(head)
    delimiter = options.input.delimiter or (declaration["delimiter"] if declaration else None)
    start = declaration.end() if declaration else 0
    delimiters = [delimiter] if delimiter else CANDIDATE_DELIMITERS
    samples = [split_sample(head, start, candidate, has_quotes=options.input.quotes) for candidate in delimiters]
    if not all(sample.rows for sample in samples):
        if any(head.count(sample.delimiter) >= MAX_SAMPLE_CELLS for sample in samples) and re.search(r"\w", head):
            raise UserError(f"{origin} has more than {MAX_SAMPLE_CELLS:,} fields in its first line.")
        return None
    dialect = _select_dialect(samples, options, origin)
    options.check_column_count([name for name in dialect.column_names if name])
    return replace(dialect, float_id_candidates=_find_float_id_candidates(head, dialect, options))


def remove_footer(text: str) -> str:
    """Return `text` without a last line such as `(2 rows)`, which SQL shells print."""
    footer = ROW_COUNT_FOOTER.search(text, max(len(text) - MAX_FOOTER_LENGTH, 0))
    return text[: footer.start() + 1] if footer else text


def _select_dialect(samples: list[CsvSample], options: ReadOptions, origin: str) -> CsvDialect:
    """Use the sample with the widest header or, if none has a header, the sample with the best score."""
    is_delimiter_known = len(samples) == 1
    # A single id may contain spaces, so a space only separates numbers.
    if not is_delimiter_known and options.table_spec.has_single_id:
        samples = [sample for sample in samples if sample.delimiter != " " or sample.is_numeric]

    headers = []
    for sample in samples:
        header_index = find_header_index(sample, options)
        if header_index is not None:
            headers.append((sample, header_index))
    if headers:
        sample, header_index = max(headers, key=lambda header: _score_header(*header))
        return _build_header_dialect(sample, header_index, options.table_spec, origin)

    # An id may also contain a vertical bar, as in auth0|123.
    if not is_delimiter_known and options.table_spec.is_id_list:
        samples = [sample for sample in samples if sample.delimiter != "|" or sample.is_numeric]
    return _build_headerless_dialect(max(samples, key=lambda sample: sample.score), options, origin)


def _score_header(sample: CsvSample, header_index: int) -> tuple[bool, int]:
    return sample.delimiter != " ", len(sample.rows[header_index].cells)


def _build_header_dialect(sample: CsvSample, header_index: int, table_spec: TableSpec, origin: str) -> CsvDialect:
    _check_title_rows(sample, header_index, table_spec, origin)
    header = sample.rows[header_index]
    data_rows = sample.rows[header_index + 1 :]
    data_offset = header.end
    # SQL shells underline the header.
    if data_rows and all(re.fullmatch(r"-[-+]+", cell) for cell in data_rows[0].cells):
        data_offset = data_rows.pop(0).end
    names = header.cells
    if data_rows:
        # The header alone, or the data rows alone, may have a trailing delimiter.
        column_count = CsvSample(sample.delimiter, data_rows).column_count
        has_unnamed_values = any(any(row.cells[len(names) :]) for row in data_rows)
        if not any(names[column_count:]) and not has_unnamed_values:
            names = _pad_names(names, column_count)
    return CsvDialect(
        delimiter=sample.delimiter,
        column_names=tuple(names),
        data_offset=data_offset,
        has_header=True,
        column_info=ColumnInfo(_describe_title_rows(sample) if header_index else ""),
    )


def _check_title_rows(sample: CsvSample, header_index: int, table_spec: TableSpec, origin: str) -> None:
    """Raise UserError if the rows above the header may be data."""
    title_rows = sample.rows[:header_index]
    header = sample.rows[header_index]
    data_rows = sample.rows[header_index + 1 :]
    for row in title_rows:
        starts_with_ids = set(row.cell_types[:2]) <= {"number", "code"}
        if data_rows and starts_with_ids and row.cell_types == data_rows[0].cell_types:
            raise UserError(f"{origin} has data rows above its header: move the header to the first line.")
    # In a list of words, such as pen, book and cup, a header below a title is indistinguishable from an id.
    if table_spec.has_single_id and title_rows and title_rows[-1].end == header.start:
        adjacent_rows = [title_rows[-1], *data_rows[:1]]
        if all(row.cell_types == header.cell_types for row in adjacent_rows):
            raise UserError(
                f"{origin} has '{header.cells[0]}', which may be a header or an id: put a header in the first line."
            )


def _build_headerless_dialect(sample: CsvSample, options: ReadOptions, origin: str) -> CsvDialect:
    table_spec = options.table_spec
    column_count = sample.column_count
    title_count = count_title_rows(sample)
    rows = sample.rows[title_count:]
    # Empty trailing columns get no role.
    used_count = max(index + 1 for row in rows for index, cell in enumerate(row.cells[:column_count]) if cell)

    is_order_configurable = table_spec != LISTS_SPEC and set(ID_ROLES) <= set(table_spec.roles) and used_count > 1
    has_default_order = not (options.columns.order and is_order_configurable)
    if has_default_order:
        _reject_incomplete_header(rows, column_count, options, origin)
        order = _get_default_order(table_spec, used_count)
        message = "no header, so its columns are read as"
    else:
        order = options.columns.order
        message = "by columns.order, its columns are"
    if not len(table_spec.required_roles) <= used_count <= len(order):
        raise UserError(
            f"{origin} has no header that names {' and '.join(table_spec.required_roles)}, and {used_count} columns "
            f"in lines such as '{sample.delimiter.join(rows[-1].cells)[:200]}'. "
            "Add a header, or set columns.order or input.delimiter."
        )
    if has_default_order and "timestamp" in table_spec.roles and used_count == 3 and _has_time_as_rating(rows[0]):
        raise UserError(f"{origin} has no header, and its third column looks like a time: set columns.order.")

    roles = order[:used_count]
    message += f" {', '.join(roles)}"
    if title_count:
        message += f"; {_describe_title_rows(sample)}"
    return CsvDialect(
        delimiter=sample.delimiter,
        column_names=tuple(_pad_names([_get_column_name(role, options) for role in roles], column_count)),
        data_offset=rows[0].start,
        has_header=False,
        column_info=ColumnInfo(message, has_default_column_order=has_default_order),
    )


def _reject_incomplete_header(rows: list[SampleRow], column_count: int, options: ReadOptions, origin: str) -> None:
    """Raise the missing-column error of `find_roles` if one of the first `rows` is a header."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if len(row.cells) == column_count and is_incomplete_header(rows, index):
            find_roles(row.cells, options.table_spec, options.columns, origin)


def _has_time_as_rating(row: SampleRow) -> bool:
    """Return whether the third cell, the default position of the rating, starts with eight digits."""
    return len(row.cells) > 2 and re.match(r"\d{8}", row.cells[2]) is not None


def _get_default_order(table_spec: TableSpec, column_count: int) -> tuple[str, ...]:
    if table_spec.is_attribute_table:
        return table_spec.required_roles + tuple(f"column_{number}" for number in range(2, column_count + 1))
    if table_spec == LISTS_SPEC or column_count == 1 or "user" not in table_spec.roles:
        return table_spec.required_roles
    return DEFAULT_COLUMN_ORDER


def _get_column_name(role: str, options: ReadOptions) -> str:
    """Name an unnamed column as `columns.<role>` does, so that the setting also matches a file without a header."""
    if role not in ROLE_ALIASES or options.columns.order:
        return role
    return next((name for name in get_configured_names(role, options.columns) if name), role)


def _pad_names(names: list[str], column_count: int) -> list[str]:
    """Truncate `names`, or pad them with empty strings, to `column_count`."""
    return (names + [""] * column_count)[:column_count]


def _describe_title_rows(sample: CsvSample) -> str:
    return f"the lines above the table are skipped, starting at '{sample.rows[0].cells[0][:60]}'"


def _find_float_id_candidates(head: str, dialect: CsvDialect, options: ReadOptions) -> tuple[str, ...]:
    table_spec = options.table_spec
    if table_spec.is_id_list:
        # The roles of a filter's other columns, such as similar_item, are resolved after parsing.
        id_columns = [name for name in dialect.column_names if name]
    else:
        id_columns = []
        for role in table_spec.roles:
            if role in ID_ROLES:
                id_columns += find_candidate_columns(role, dialect.column_names, table_spec, options.columns)
    rows = split_sample(head, dialect.data_offset, dialect.delimiter, has_quotes=options.input.quotes).rows
    candidates = []
    for name in id_columns:
        index = dialect.column_names.index(name)
        cells = {row.cells[index] for row in rows if len(row.cells) == len(dialect.column_names)}
        cells -= {"", name, *options.input.missing}
        if all(re.match(FLOAT_ID_PATTERN, cell) for cell in cells):
            candidates.append(name)
    return tuple(candidates)
