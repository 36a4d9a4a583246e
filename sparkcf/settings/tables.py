"""Settings and size limits for input and output tables."""

from dataclasses import dataclass
from typing import Literal

from sparkcf.settings.base import setting

# Lengths in characters.
MAX_ID_LENGTH = 4096
MAX_LINE_LENGTH = 1 << 20
MAX_JSON_ARRAY_LENGTH = 1 << 27
# A sum of many squared ratings must fit in a float32.
MAX_RATING = 10**12
# Memory use is proportional to rows × columns, regardless of the file size.
MAX_ATTRIBUTE_COLUMNS = 1024
MAX_JSON_KEYS = 2048

# A tab character is hard to type on a command line.
_TAB_ALIASES = ("tab", r"\t")
_RESERVED_CHARACTERS = frozenset('"\r\n')


@dataclass(frozen=True)
class ColumnSettings:
    """The input column for each role. Needed only for column names that are not recognized automatically."""

    user: tuple[str, ...] = setting((), "The user id column. With several, each row uses its first non-empty value.")
    item: str | None = setting(None, "The item id column.")
    rating: str | None = setting(None, 'The rating column. `""` ignores ratings.')
    timestamp: str | None = setting(None, 'The timestamp column. `""` ignores timestamps.')
    behavior: str | None = setting(None, 'The behavior (event type) column. `""` ignores behaviors.')
    label: str | None = setting(None, 'The binary label column, where 0 is not positive feedback. `""` ignores labels.')
    order: tuple[str, ...] = setting(
        (), "The column names of a file with no header. Unset: user, item, rating, timestamp."
    )


@dataclass(frozen=True)
class InputSettings:
    """The parsing of input files and the filtering of their rows."""

    encoding: str = setting("utf-8", "The character encoding of text files.")
    delimiter: str | None = setting(None, "The field delimiter. Unset: detected from the first lines.", min_length=1)
    quotes: bool = setting(True, 'Whether `"` quotes a field, as in CSV. If false, it is a literal character.')
    missing: tuple[str, ...] = setting((), "The tokens, such as NULL, that mean a missing value in a delimited file.")
    decimal: Literal[".", ","] | None = setting(None, "The decimal separator. Unset: inferred from the values.")
    date_order: Literal["day-first", "month-first"] | None = setting(
        None, "The field order of an ambiguous date, such as 01/02/2024. Unset: inferred from the values."
    )
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = setting(
        None,
        "The unit of numeric timestamps since 1970; `days` means spreadsheet serial dates. "
        "Unset: inferred from each value's magnitude.",
    )
    time_format: str | None = setting(
        None, "The `strptime` pattern of the timestamp column, such as `%d%m%Y %H:%M`. Unset: detected.", min_length=1
    )
    categories: tuple[str, ...] = setting((), "The numeric attribute columns to treat as categorical.")
    bad_rows: Literal["stop", "skip"] = setting(
        "stop",
        "The handling of invalid rows. `stop` fails at the first; `skip` counts them and writes them separately.",
    )
    where: str | None = setting(None, "A Spark SQL predicate on the input's original columns. Other rows are dropped.")
    sample: float = setting(1.0, "The fraction of users whose events are read.", gt=0, le=1)
    min_events: int = setting(1, "The minimum number of rows per user. Other users are excluded from training.", ge=1)
    max_events: int | None = setting(
        None, "The maximum number of rows per user. Other users, such as crawlers, are excluded from training.", ge=1
    )

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"input.encoding '{self.encoding}' is not a known text encoding") from None
        if self.delimiter in _TAB_ALIASES:
            object.__setattr__(self, "delimiter", "\t")
        if _RESERVED_CHARACTERS.intersection(self.delimiter or ""):
            raise ValueError(f"input.delimiter {self.delimiter!r} must not contain a quote or a line break")
        if self.time_format is not None and "%" not in self.time_format:
            raise ValueError(f"input.time_format '{self.time_format}' is not a strptime pattern such as %Y-%m-%d")
        if self.time_format and self.time_unit:
            raise ValueError("input.time_format and input.time_unit cannot both be set")
        if self.max_events is not None and self.max_events < self.min_events:
            raise ValueError(f"input.max_events={self.max_events} is less than input.min_events={self.min_events}")


@dataclass(frozen=True)
class OutputSettings:
    """The format and the layout of predictions, recommendations and similar items."""

    format: Literal["parquet", "csv", "json"] = setting("parquet", "The file format in the output directory.")
    shape: Literal["rows", "lists"] = setting(
        "rows", "`rows` writes one row per pair. `lists` writes one row per user or item, with arrays in rank order."
    )
