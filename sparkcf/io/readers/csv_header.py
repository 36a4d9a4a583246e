"""Heuristics that classify the first rows of a delimited file as title, header or data."""

import re

from sparkcf.io.readers.csv_sample import CsvSample, SampleRow, has_digit
from sparkcf.io.readers.raw_batch import ReadOptions
from sparkcf.io.readers.table_specs import LISTS_SPEC, find_candidate_columns, get_configured_names, is_role_name

MAX_TITLE_ROWS = 30


def find_header_index(sample: CsvSample, options: ReadOptions) -> int | None:
    """Return the index of the row of `sample` that names every role required by `options`, or None.

    Of several such rows, the first one with the most non-empty cells is the header.
    """
    table_spec = options.table_spec
    required_roles = ("user",) if table_spec == LISTS_SPEC else table_spec.required_roles
    configured_names = {name for role in required_roles for name in get_configured_names(role, options.columns) if name}
    candidates = []
    for index, row in enumerate(sample.rows[:MAX_TITLE_ROWS]):
        if not all(find_candidate_columns(role, row.cells, table_spec, options.columns) for role in required_roles):
            continue
        is_configured_header = index == 0 and not configured_names.isdisjoint(row.cells)
        if is_configured_header or not _is_data_row(row, sample):
            candidates.append(index)
    return max(candidates, key=lambda index: sample.rows[index].nonempty_count, default=None)


def count_title_rows(sample: CsvSample) -> int:
    """Return the number of rows above the data in a `sample` that has no header with the required roles."""
    column_count = sample.column_count
    title_count = next((index for index, row in enumerate(sample.rows) if not _is_title_row(row, column_count)), 0)
    if _is_range_index_header(sample.rows[title_count], sample.rows[title_count + 1 :]):
        return title_count + 1
    return title_count


def is_incomplete_header(rows: list[SampleRow], index: int) -> bool:
    """Return whether `rows[index]` is a header although it lacks a required role, and so must not be read as data."""
    cells = rows[index].cells
    if index > 0:
        return sum(map(is_role_name, cells)) > 1
    has_unnamed_index = len(cells) == 2 and not cells[0]
    if has_unnamed_index or _has_generated_names(cells):
        return True
    if any(map(has_digit, cells)):
        return False
    columns = _transpose_rows(rows[1:], len(cells))
    return any(map(is_role_name, cells)) or any(all(map(has_digit, column)) for column in columns)


def _is_data_row(row: SampleRow, sample: CsvSample) -> bool:
    """Return whether `row` is data that contains a role name by coincidence, such as `7,book,4.5`."""
    if is_role_name(row.cells[0]) or not any(map(has_digit, row.cells)):
        return False
    if row.cell_types[0] == "number":
        return True
    return any(row.cell_types == other.cell_types and row.cells != other.cells for other in sample.rows)


def _is_title_row(row: SampleRow, column_count: int) -> bool:
    """Return whether `row` has text in its first cell only. `,x` is not a title but a header with an index column."""
    return column_count > 1 and row.nonempty_count == 1 and row.cell_types[0] not in ("empty", "number")


def _is_range_index_header(row: SampleRow, rows_below: list[SampleRow]) -> bool:
    """Return whether `row` is pandas' default header, `0,1,2`, and not an event of user 0 and item 1."""
    if row.cells != [str(index) for index in range(len(row.cells))]:
        return False
    columns = _transpose_rows(rows_below, len(row.cells))
    if not columns or len(rows_below) < 2 or "0" in columns[0]:
        return False
    # In a data row, each value would resemble another value of its column.
    similar_pattern = r"\d+" if len(columns) == 1 else r"\d{1,2}"
    return any(not any(re.fullmatch(similar_pattern, cell) for cell in column) for column in columns)


def _has_generated_names(cells: list[str]) -> bool:
    """Return whether `cells` start with default column names, such as Spark's `_c0,_c1` or R's `V1,V2`."""
    match = re.fullmatch(r"(?P<prefix>_c|V|X|(?i:col|column)_?)(?P<number>[01])", cells[0])
    return match is not None and cells[1:2] == [f"{match['prefix']}{int(match['number']) + 1}"]


def _transpose_rows(rows: list[SampleRow], column_count: int) -> list[tuple[str, ...]]:
    """Return the columns of the `rows` that have `column_count` cells."""
    complete_rows = [row.cells for row in rows if len(row.cells) == column_count]
    return list(zip(*complete_rows, strict=True))
