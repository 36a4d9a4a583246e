"""Concatenate tables whose columns or types differ, as those of JSON files do."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import find_common_type, unify_id_types
from sparkcf.io.readers.table_specs import ID_ROLES
from sparkcf.io.writers.text import to_json


def concatenate_role_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate validated `tables`, in which only the id columns can differ in type."""
    for role in ID_ROLES:
        if role in tables[0].column_names:
            index = tables[0].column_names.index(role)
            columns = unify_id_types([table[role] for table in tables])
            tables = [table.set_column(index, role, column) for table, column in zip(tables, columns, strict=True)]
    return pa.concat_tables(tables, promote_options="default")


def concatenate_input_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables` with arbitrary columns under their unified schema."""
    schema = unify_schemas([table.schema for table in tables])
    return pa.concat_tables(cast_to_schema(table, schema) for table in tables)


def collect_column_types(schemas: Iterable[pa.Schema]) -> dict[str, set[pa.DataType]]:
    """Return the types that each column has in `schemas`, in the order of the columns' first occurrence."""
    column_types: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        for field in schema:
            column_types.setdefault(field.name, set()).add(field.type)
    return column_types


def unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return a schema with every column of `schemas`, in a type that holds all its values."""
    for schema in schemas:
        if len(set(schema.names)) < len(schema):
            raise UserError(f"the input has two columns named '{max(schema.names, key=schema.names.count)}'.")
    return pa.schema({name: find_common_type(dtypes) for name, dtypes in collect_column_types(schemas).items()})


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to a `schema` from `unify_schemas`. Columns that it lacks are null."""
    columns = {
        name: _cast_to_string(column) if schema.field(name).type == pa.string() else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    try:
        return pa.concat_tables([schema.empty_table(), pa.table(columns)], promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"the input's files do not have the same column types: {error}") from None


def _cast_to_string(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Cast scalars to strings, and serialize nested values as JSON."""
    if not pa.types.is_nested(column.type):
        return column.cast(pa.string())
    values = column.combine_chunks()
    return pc.if_else(values.is_valid(), to_json(values), None)
