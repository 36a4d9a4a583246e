"""Split the first lines of a delimited file with a candidate delimiter, and score the result."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

MAX_SAMPLE_ROWS = 200
MAX_SAMPLE_CELLS = 100_000
QUOTED_FIELD_PATTERN = r'"[^"]*(?:""[^"]*)*"'
NUMBER_PATTERN = r"-?\d+([.,]\d+)?"

# A phrase contains a space, and a code contains a digit.
type CellType = Literal["empty", "number", "phrase", "code", "word"]


@dataclass(frozen=True)
class SampleRow:
    """The unquoted cells of a row, and the character offsets at which it starts and ends."""

    cells: list[str]
    start: int
    end: int

    @cached_property
    def cell_types(self) -> list[CellType]:
        """The type of each cell."""
        return [_classify_cell(cell) for cell in self.cells]

    @property
    def nonempty_count(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))


class DelimiterScore(NamedTuple):
    """The evidence for a delimiter. Scores compare field by field, and the greater one is more likely."""

    has_multiple_columns: bool
    is_plausible: bool
    consistent_row_count: int
    column_count: int


@dataclass(frozen=True)
class CsvSample:
    """The first non-blank rows of a file, split by `delimiter`."""

    delimiter: str
    rows: list[SampleRow]

    @property
    def column_count(self) -> int:
        """The most frequent number of cells in a row. The larger number wins a tie."""
        frequencies = Counter(len(row.cells) for row in self.rows)
        return max(frequencies, key=lambda cell_count: (frequencies[cell_count], cell_count))

    @property
    def is_numeric(self) -> bool:
        """Whether the last two rows contain only numbers."""
        return all(set(row.cell_types) == {"number"} for row in self.rows[-2:])

    @property
    def score(self) -> DelimiterScore:
        """The evidence for `delimiter`. A space ranks last, because it also occurs inside names and times."""
        column_count = self.column_count
        return DelimiterScore(
            has_multiple_columns=column_count > 1,
            is_plausible=self.delimiter != " " or self.is_numeric,
            consistent_row_count=sum(len(row.cells) == column_count for row in self.rows),
            column_count=column_count,
        )


def split_sample(text: str, start: int, delimiter: str, *, has_quotes: bool) -> CsvSample:
    """Split at most `MAX_SAMPLE_ROWS` non-blank rows into cells.

    Args:
        text: The beginning of the file.
        start: The character offset of the first row.
        delimiter: The candidate delimiter. Consecutive spaces count as one.
        has_quotes: Whether `"` quotes a field.
    """
    field_pattern = _compile_field_pattern(delimiter, has_quotes=has_quotes)
    rows: list[SampleRow] = []
    cells: list[str] = []
    for match in islice(field_pattern.finditer(text + "\n", start), MAX_SAMPLE_CELLS):
        cell = match["field"]
        if has_quotes and re.fullmatch(QUOTED_FIELD_PATTERN, cell):
            cell = cell[1:-1].replace('""', '"')
        cells.append(cell.strip())
        if match["line_end"]:
            if any(cells):
                rows.append(SampleRow(cells, start, match.end()))
            cells = []
            start = match.end()
            if len(rows) == MAX_SAMPLE_ROWS:
                break
    return CsvSample(delimiter, rows)


def has_digit(cell: str) -> bool:
    """Return whether `cell` contains a decimal digit."""
    return re.search(r"\d", cell) is not None


def _compile_field_pattern(delimiter: str, *, has_quotes: bool) -> re.Pattern[str]:
    """Return a pattern for one field and the delimiter or line end after it."""
    escaped_delimiter = re.escape(delimiter)
    field = rf"(?:(?!{escaped_delimiter})[^\r\n])*+"
    if has_quotes:
        field = f"{QUOTED_FIELD_PATTERN}|{field}"
    separator = " " if delimiter == " " else f" *+{escaped_delimiter}"
    return re.compile(rf" *+(?P<field>{field})(?: *+(?P<line_end>\r\n?|\n)|{separator})")


def _classify_cell(cell: str) -> CellType:
    if not cell:
        return "empty"
    if re.fullmatch(NUMBER_PATTERN, cell):
        return "number"
    if " " in cell:
        return "phrase"
    return "code" if has_digit(cell) else "word"
