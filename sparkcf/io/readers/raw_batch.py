"""Rows as they were read from a file or a DataFrame, and the options that control the read."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import pyarrow as pa

from sparkcf.engine.context import BadRow
from sparkcf.errors import UserError
from sparkcf.io.readers.table_specs import (
    LISTS_SPEC,
    TableSpec,
    find_candidate_columns,
    find_date_column,
    find_label_candidates,
)
from sparkcf.settings.tables import MAX_ATTRIBUTE_COLUMNS, ColumnSettings, InputSettings


@dataclass(frozen=True)
class ColumnInfo:
    """How the columns of an input were mapped to roles.

    Attributes:
        message: A description for the log, or an empty string if the mapping is obvious.
        has_default_column_order: Whether the file has no header and `columns.order` does not apply.
        label_column: The column that was converted to behaviors, if any.
        unused_columns: The columns of an event table that have no role.
    """

    message: str = ""
    has_default_column_order: bool = False
    label_column: str | None = None
    unused_columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Everything that an executor needs to read a table.

    Attributes:
        table_spec: The roles to find.
        columns: The column settings.
        input: The input settings.
        seed: The seed of `input.sample`.
        reads_all_columns: Whether to read columns without a role even if `table_spec` does not keep them.
    """

    table_spec: TableSpec
    columns: ColumnSettings
    input: InputSettings
    seed: int
    reads_all_columns: bool = False

    @property
    def condition(self) -> str | None:
        """`input.where`, if it applies to this table."""
        return self.input.where if self.table_spec.is_event_table else None

    def find_condition_columns(self, names: Sequence[str]) -> list[str]:
        """Return the column `names` that occur as a word in `condition`."""
        condition = self.condition or ""
        return [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", condition, re.IGNORECASE)]

    def check_column_count(self, names: Sequence[str]) -> None:
        """Raise UserError if this is an attribute table and `names`, its columns, exceed the limit."""
        attribute_count = len(names) - 1
        if self.table_spec.is_attribute_table and attribute_count > MAX_ATTRIBUTE_COLUMNS:
            raise UserError(
                f"{self.table_spec.name} has {attribute_count:,} attribute columns, and the limit is "
                f"{MAX_ATTRIBUTE_COLUMNS:,}: remove some columns."
            )

    def select_columns(self, names: Sequence[str]) -> list[str]:
        """Return the column `names` that must be read from a columnar source."""
        self.check_column_count(names)
        table_spec = self.table_spec
        if self.reads_all_columns or table_spec.keeps_input or table_spec == LISTS_SPEC:
            return list(names)
        selected = set(self.find_condition_columns(names))
        for role in table_spec.roles:
            selected.update(find_candidate_columns(role, names, table_spec, self.columns))
        for tier in find_label_candidates(names, table_spec, self.columns):
            selected.update(tier)
        date_column = find_date_column(names, table_spec, self.columns)
        return [name for name in names if name in selected or name == date_column]


@dataclass(frozen=True)
class RawBatch:
    """Rows with the input's own columns, before validation.

    Attributes:
        table: The rows.
        origin: The file path or the source's description, for messages and partition values.
        unread_columns: The columns of the input that `table` omits.
        delimiter: The delimiter, if the input is a delimited file. All columns are then strings.
        column_info: The assumptions that the parser made about the columns.
        malformed_rows: The lines that could not be parsed.
        dropped: The number of rows removed so far, by cause.
        float_id_columns: The id columns in which every value of the whole file is formatted like `12000.0`.
    """

    table: pa.Table
    origin: str
    _: KW_ONLY
    unread_columns: tuple[str, ...] = ()
    delimiter: str | None = None
    column_info: ColumnInfo = field(default_factory=ColumnInfo)
    malformed_rows: tuple[BadRow, ...] = ()
    dropped: Counter[str] = field(default_factory=Counter)
    float_id_columns: tuple[str, ...] = ()
