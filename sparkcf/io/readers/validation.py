"""Convert raw batches to tables with one typed column per role. Every dropped row that is not blank is counted."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.engine.context import BadRow
from sparkcf.errors import UserError
from sparkcf.io.arrow_types import FLOAT_SUFFIX, decode_dictionary, factorize, hash_ids, to_id_text
from sparkcf.io.bad_rows import MAX_BAD_ROWS
from sparkcf.io.readers.column_validation import (
    INVALID_TIME_ERROR,
    ValidatedColumn,
    validate_behaviors,
    validate_ids,
    validate_ratings,
    validate_timestamps,
)
from sparkcf.io.readers.labels import convert_labels, find_label_column
from sparkcf.io.readers.numbers import parse_numbers
from sparkcf.io.readers.partitions import parse_partition_values
from sparkcf.io.readers.ranked_lists import add_ranks
from sparkcf.io.readers.raw_batch import ColumnInfo, RawBatch, ReadOptions
from sparkcf.io.readers.schema_merging import concatenate_input_tables, concatenate_role_tables
from sparkcf.io.readers.table_specs import ID_ROLES, LISTS_SPEC, PAIRS_SPEC, find_date_column, find_roles
from sparkcf.io.readers.timestamps import combine_date_and_time, parse_times
from sparkcf.io.writers.text import to_json
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.hashing import hash_to_uniform

BAD_ROWS_KEY = "bad rows"
UNSAMPLED_ROWS_KEY = "rows of users outside input.sample"
LABEL_HINT = "If a label column is binary in only some rows, set columns.label to its name, or to '' to ignore it."
MAX_EXCERPT_LENGTH = 300
MAX_LISTED_UNUSED_COLUMNS = 20


@dataclass(frozen=True)
class ValidatedBatch:
    """Rows that passed validation.

    Attributes:
        table: A column for each role that the input has. `user` and `item` keep the input's types and are never null.
            `rating` is float32, and NaN only beside a behavior. `timestamp` is float64 seconds since 1970, and NaN
            only in pairs. `behavior` is lower-case text.
        input_table: The same rows with the input's own columns, if `TableSpec.keeps_input` is set.
        dropped: The number of rows that were read and removed, by cause.
        bad_rows: The first rows that were skipped as invalid.
        column_info: How the input's columns were mapped to roles.
    """

    table: pa.Table
    input_table: pa.Table | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    bad_rows: tuple[BadRow, ...] = ()
    column_info: ColumnInfo = field(default_factory=ColumnInfo)


def validate_batches(raw_batches: Iterable[RawBatch], options: ReadOptions) -> ValidatedBatch:
    """Validate `raw_batches` under `options`, and concatenate them."""
    return concatenate_batches([_validate_batch(raw_batch, options) for raw_batch in raw_batches], options)


def concatenate_batches(batches: list[ValidatedBatch], options: ReadOptions) -> ValidatedBatch:
    """Concatenate `batches` that were read under `options`. Raise UserError if their columns are inconsistent."""
    # The columns come from the batches with rows, if there are any.
    sources = [batch for batch in batches if len(batch.table)] or batches[:1] or [_create_empty_batch(options)]
    find_common_roles([batch.table.column_names for batch in sources])
    if set(ID_ROLES) <= set(sources[0].table.column_names):
        check_headers([batch.column_info for batch in sources])
    keeps_input = options.table_spec.keeps_input
    return ValidatedBatch(
        table=concatenate_role_tables([batch.table for batch in sources]),
        input_table=concatenate_input_tables([batch.input_table for batch in sources]) if keeps_input else None,
        dropped=sum((batch.dropped for batch in batches), Counter()),
        bad_rows=tuple(row for batch in batches for row in batch.bad_rows)[:MAX_BAD_ROWS],
        column_info=sources[0].column_info,
    )


def find_common_roles(batch_roles: list[list[str]]) -> set[str]:
    """Return the union of `batch_roles`, the roles of each batch. Raise UserError if a batch lacks one of them."""
    all_roles = set().union(*batch_roles)
    inconsistent_roles = {role for role in all_roles if any(role not in roles for roles in batch_roles)}
    # A rating is nullable beside a behavior, and JSON omits null values.
    if "behavior" in all_roles:
        inconsistent_roles.discard("rating")
    if inconsistent_roles:
        role = min(inconsistent_roles)
        hint = f" {LABEL_HINT}" if role == "behavior" else ""
        raise UserError(f"some of the input's files have a {role} column, and others have none.{hint}")
    return all_roles


def check_headers(column_infos: list[ColumnInfo]) -> None:
    """Raise UserError if `column_infos`, one per batch, disagree about the header or the label column."""
    # After the `split` command only the first file has the header, whose order need not be the default order.
    if len({info.has_default_column_order for info in column_infos}) > 1:
        raise UserError("some of the input's files have a header, and others have none: set columns.order for those.")
    label_columns = {info.label_column for info in column_infos}
    conflicts = [name for info in column_infos for name in info.unused_columns if name in label_columns]
    if conflicts:
        raise UserError(f"'{min(conflicts)}' is the label in only part of the input. {LABEL_HINT}")


def _create_empty_batch(options: ReadOptions) -> ValidatedBatch:
    table = pa.table({role: pa.array([], pa.string()) for role in options.table_spec.required_roles})
    return ValidatedBatch(table, table)


def _validate_batch(raw_batch: RawBatch, options: ReadOptions) -> ValidatedBatch:
    table_spec = options.table_spec
    malformed_rows = raw_batch.malformed_rows
    if malformed_rows and options.input.bad_rows == "stop":
        raise _build_bad_row_error(malformed_rows[0], raw_batch.column_info)
    if not raw_batch.table.column_names and not raw_batch.unread_columns:
        dropped = Counter(BAD_ROWS_KEY for _ in malformed_rows)
        return replace(_create_empty_batch(options), dropped=dropped, bad_rows=malformed_rows)

    table = add_ranks(raw_batch.table, options) if table_spec == LISTS_SPEC else raw_batch.table
    validator = _BatchValidator(_drop_blank_rows(table, raw_batch), raw_batch, options)
    role_table = validator.validate_roles()
    input_table = validator.table
    is_valid = validator.is_valid
    dropped = raw_batch.dropped + Counter({BAD_ROWS_KEY: len(malformed_rows) + int((~is_valid).sum())})
    if not is_valid.all():
        role_table = role_table.filter(is_valid)
        input_table = input_table.filter(is_valid)
    if table_spec.is_event_table and options.input.sample < 1:
        is_sampled = _sample_users(role_table["user"], options)
        role_table = role_table.filter(is_sampled)
        dropped += Counter({UNSAMPLED_ROWS_KEY: int((~is_sampled).sum())})
    return ValidatedBatch(
        table=role_table,
        input_table=input_table if table_spec.keeps_input else None,
        dropped=dropped,
        bad_rows=(*malformed_rows, *validator.bad_rows),
        column_info=_describe_columns(raw_batch, validator.roles, options),
    )


class _BatchValidator:
    """Converts the role columns of one table, and records its invalid rows.

    Attributes:
        roles: The input columns of each role, including `label`.
        is_valid: A mask of the rows without an error so far.
        bad_rows: The first rows of each error.
    """

    def __init__(self, table: pa.Table, raw_batch: RawBatch, options: ReadOptions) -> None:
        self.table = table
        self.raw_batch = raw_batch
        self.options = options
        self.is_valid = np.ones(len(table), bool)
        self.bad_rows: list[BadRow] = []
        column_names = [*table.column_names, *raw_batch.unread_columns]
        options.check_column_count(column_names)
        self.roles = find_roles(column_names, options.table_spec, options.columns, raw_batch.origin)
        label_column = find_label_column(table, column_names, options, raw_batch.origin)
        if label_column:
            self.roles["label"] = [label_column]
        self.date_column = find_date_column(column_names, options.table_spec, options.columns)

    def validate_roles(self) -> pa.Table:
        """Return all rows with one column per role, and update `is_valid` and `bad_rows`."""
        columns: dict[str, pa.ChunkedArray] = {}
        for role in self.roles:
            values, error_masks = self._validate_role(role, columns.get("behavior"))
            columns["behavior" if role == "label" else role] = values
            for error, mask in error_masks.items():
                if mask.any():
                    self._reject_rows(mask, f"its {role} {error}")
        return pa.table(columns)

    def _validate_role(self, role: str, behaviors: pa.ChunkedArray | None) -> ValidatedColumn:
        name = self.roles[role][0]
        if len(self.table.schema.get_all_field_indices(name)) > 1:
            raise UserError(f"{self.raw_batch.origin} has two columns named '{name}'.")
        columns = [self._get_column(column_name) for column_name in self.roles[role]]
        description = f"'{name}' in {self.raw_batch.origin}"
        match role:
            case "user" | "item":
                return validate_ids(columns, description, is_delimited=self.raw_batch.delimiter is not None)
            case "behavior":
                return validate_behaviors(columns[0], description)
            case "label":
                return convert_labels(columns[0], name, behaviors)
            case "timestamp":
                seconds = self._parse_timestamps(columns[0], description)
                return validate_timestamps(seconds, is_nullable=self.options.table_spec == PAIRS_SPEC)
            case _:  # A rating or a rank.
                numbers = parse_numbers(columns[0], self.options.input, description)
                return validate_ratings(numbers, is_nullable=role == "rating" and "behavior" in self.roles)

    def _parse_timestamps(self, times: pa.ChunkedArray, description: str) -> Array:
        """Parse `times`. If they are times of day, combine them with the date column and add that to `roles`."""
        if self.date_column:
            seconds = combine_date_and_time(self._get_column(self.date_column), times, self.options.input, description)
            if seconds is not None:
                self.roles["timestamp"].insert(0, self.date_column)
                return seconds
        return parse_times(times, self.options.input, description)

    def _get_column(self, name: str) -> pa.ChunkedArray:
        column = _normalize_string_type(self.table[self.table.column_names.index(name)])
        if name in self.raw_batch.float_id_columns:
            return pc.utf8_slice_codeunits(column, 0, -len(FLOAT_SUFFIX))
        return column

    def _reject_rows(self, mask: Array, cause: str) -> None:
        """Mark the rows in `mask` as invalid, or raise UserError for the first one if `input.bad_rows` is `stop`."""
        should_stop = self.options.input.bad_rows == "stop"
        row_indices = np.flatnonzero(mask & self.is_valid)[: 1 if should_stop else MAX_BAD_ROWS]
        texts = _format_rows(self.table.take(row_indices), self.raw_batch.delimiter)
        self.bad_rows += [BadRow(self.raw_batch.origin, text, cause) for text in texts]
        if should_stop:
            raise _build_bad_row_error(self.bad_rows[0], self.raw_batch.column_info)
        self.is_valid &= ~mask


def _sample_users(users: pa.ChunkedArray, options: ReadOptions) -> Array:
    """Return a mask of the rows whose user is in `input.sample`."""
    distinct_users, codes = factorize(users)
    return (hash_to_uniform(options.seed, hash_ids(distinct_users)) < options.input.sample)[codes]


def _normalize_string_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast every string, binary and null type to `string`, unless the column is not valid UTF-8."""
    column = decode_dictionary(column)
    is_string_like = any(word in str(column.type) for word in ("string", "binary", "null"))
    if is_string_like and not pa.types.is_nested(column.type):
        with suppress(pa.ArrowInvalid):
            return to_id_text(column)
    return column


def _drop_blank_rows(table: pa.Table, raw_batch: RawBatch) -> pa.Table:
    """Drop the rows that are null in every column except the partition columns."""
    if raw_batch.unread_columns:  # A row may have values in those.
        return table
    partition_values = parse_partition_values(raw_batch.origin)
    columns = [table[index] for index, name in enumerate(table.column_names) if name not in partition_values]
    if not columns or not all(column.null_count for column in columns):
        return table
    return table.filter(reduce(pc.or_, (column.is_valid() for column in columns)))


def _format_rows(rows: pa.Table, delimiter: str | None) -> list[str]:
    """Return each row as a delimited line or, if there is no `delimiter`, as JSON."""
    if delimiter is None:
        return [text for batch in rows.to_batches() for text in to_json(batch.to_struct_array()).to_pylist()]
    # Columns that are not text were derived from the file's own, as the rank of a list is from its score.
    text_columns = [
        column.fill_null("").to_pylist() for column in rows.columns if not pa.types.is_floating(column.type)
    ]
    return [delimiter.join(cells) for cells in zip(*text_columns, strict=True)]


def _build_bad_row_error(bad_row: BadRow, column_info: ColumnInfo) -> UserError:
    excerpt = "".join(map(_escape_unprintable, bad_row.row[:MAX_EXCERPT_LENGTH]))
    if len(bad_row.row) > MAX_EXCERPT_LENGTH:
        excerpt += "..."
    message = (
        f"{bad_row.file} has a bad row, as {bad_row.cause}: {excerpt} "
        "-- correct it, or set input.bad_rows=skip to count such rows and write them to a separate file."
    )
    if column_info.has_default_column_order:
        message += f" (The file has {column_info.message}: columns.order changes that.)"
    if bad_row.cause.endswith(INVALID_TIME_ERROR):
        message += " input.time_format sets the strptime pattern of the time column."
    return UserError(message)


def _escape_unprintable(character: str) -> str:
    return character if character.isprintable() or character == "\t" else ascii(character)[1:-1]


def _describe_columns(raw_batch: RawBatch, roles: dict[str, list[str]], options: ReadOptions) -> ColumnInfo:
    """Extend the parser's `ColumnInfo` with the columns that are renamed, converted or unused."""
    used_names = {name for names in roles.values() for name in names}
    mappings = []
    for role, names in roles.items():
        if names != [role] or role == "label":
            separator = " with " if role == "timestamp" else " or "
            mappings.append(f"{separator.join(names)} is the {role}")
    for name in raw_batch.float_id_columns:
        if name in used_names and len(raw_batch.table):
            mappings.append(f"{name} is read without its {FLOAT_SUFFIX} suffix")
    clauses = [raw_batch.column_info.message, ", ".join(mappings)]

    unused_names = []
    if options.table_spec.is_event_table:
        input_names = (*raw_batch.table.column_names, *raw_batch.unread_columns)
        unused_names = [name for name in input_names if name not in used_names]
    if unused_names:
        clauses.append(f"not used: {', '.join(unused_names[:MAX_LISTED_UNUSED_COLUMNS])}")
    return replace(
        raw_batch.column_info,
        message="; ".join(clause for clause in clauses if clause),
        label_column=roles["label"][0] if "label" in roles else None,
        unused_columns=tuple(unused_names),
    )
