"""Write and read a model directory. docs/model-format.md describes its format."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkcf import __version__
from sparkcf.data.attributes import EntityTable
from sparkcf.data.distributed_matrix import sort_into_blocks
from sparkcf.data.id_map import IdMap
from sparkcf.data.schema import EventSchema
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context, compute_block_bounds
from sparkcf.errors import UserError
from sparkcf.inference.fitted_model import FittedModel, ModelMetadata
from sparkcf.io.atomic_directory import restore_backup
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.parquet import count_rows, read_ranges, write_parquet
from sparkcf.io.serialization import read_tree, write_tree
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries

# The version of the directory format.
FORMAT_VERSION = 1

_ATTRIBUTE_PREFIX = "attribute:"
_FEEDBACK_RULES_KEY = "meaning"
_METADATA_TYPES = {"algorithm": str, "settings": dict, "data": dict, "training": dict}


def write_model(model: FittedModel, directory: FileSystemPath, context: Context) -> None:
    """Write a model directory, ending with its model.json.

    Args:
        model: The fitted model.
        directory: An existing, empty directory.
        context: The session and the settings.
    """
    trees = {"scorer": model.scorer, "fallback": model.fallback, _FEEDBACK_RULES_KEY: model.feedback_rules}
    with (directory / "arrays").create_from_local() as array_directory:
        array_directory.mkdir()
        tree_headers = {key: write_tree(tree, array_directory, key) for key, tree in trees.items()}
    _write_entities(model.users, directory / "users.parquet", event_counts=model.user_event_counts)
    _write_entities(model.items, directory / "items.parquet")
    _write_history(model, directory / "history", context)
    header = {
        "format": FORMAT_VERSION,
        "sparkcf": __version__,
        **model.metadata,
        "history": model.schema.keys,
        **tree_headers,
    }
    (directory / "model.json").write_text(json.dumps(header, indent=1, ensure_ascii=False) + "\n")


def read_header(directory: FileSystemPath) -> dict[str, Any]:
    """Return the content of the model.json in `directory`.

    Raises:
        UserError: The file is missing or damaged, or its format is newer than `FORMAT_VERSION`.
    """
    restore_backup(directory)
    header_path = directory / "model.json"
    if not header_path.exists():
        cause = "has no model.json" if directory.exists() else "does not exist"
        raise UserError(f"{directory} is not a model: it {cause}.")
    damage_message = f"{directory}/model.json is damaged, or was not written by sparkcf"
    try:
        header = json.loads(header_path.read_text())
        is_newer = header["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{damage_message}: {error}") from None
    if is_newer:
        raise UserError(
            f"{directory} has model format {header['format']}, "
            f"newer than this sparkcf's {FORMAT_VERSION}: upgrade sparkcf."
        )
    for key, expected_type in _METADATA_TYPES.items():
        if not isinstance(header.get(key), expected_type):
            raise UserError(f"{damage_message}: it has no '{key}'.")
    return header


def read_model(directory: FileSystemPath, header: dict[str, Any], context: Context) -> FittedModel:
    """Read a model directory. The modules that define its stored classes must have been imported.

    Args:
        directory: The model directory.
        header: The result of `read_header`.
        context: The session and the settings.

    Raises:
        UserError: A file is missing, truncated or unreadable.
    """
    metadata = ModelMetadata(
        algorithm=header["algorithm"], settings=header["settings"], data=header["data"], training=header["training"]
    )
    try:
        with (directory / "arrays").open_local_copy() as array_directory:
            scorer = read_tree(header["scorer"], array_directory)
            fallback = read_tree(header["fallback"], array_directory)
            feedback_rules = read_tree(header[_FEEDBACK_RULES_KEY], array_directory)
        users, user_table = _read_entities(directory / "users.parquet", metadata["data"]["users"])
        items, _ = _read_entities(directory / "items.parquet", metadata["data"]["items"])
        user_event_counts = user_table["events"].to_numpy()[: users.count]
        schema = EventSchema.from_keys(header["history"])
        history, block_bounds = _read_history(
            directory / "history", context, schema=schema, user_event_counts=user_event_counts, item_count=items.count
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the model {directory} is damaged or incomplete: {error}") from None
    return FittedModel(
        scorer=scorer,
        fallback=fallback,
        feedback_rules=feedback_rules,
        users=users,
        items=items,
        history=history,
        block_bounds=block_bounds,
        user_event_counts=user_event_counts,
        schema=schema,
        metadata=metadata,
    )


def _write_entities(entities: EntityTable, path: FileSystemPath, event_counts: Array | None = None) -> None:
    """Write the code, the id and the attributes of each user or item."""
    id_count = len(entities.ids)
    columns = {"code": np.arange(id_count, dtype=np.int32), "id": entities.ids.values}
    if event_counts is not None:
        columns["events"] = np.pad(event_counts, (0, id_count - len(event_counts)))
    if entities.table is not None:
        columns |= {_ATTRIBUTE_PREFIX + name: entities.table[name] for name in entities.table.column_names}
    with path.create_from_local() as local_path:
        pq.write_table(pa.table(columns), local_path, write_page_checksum=True)


def _read_entities(path: FileSystemPath, trained_count: int) -> tuple[EntityTable, pa.Table]:
    """Return the users or items at `path`, of which the first `trained_count` have events, and the stored table."""
    with path.open_local_copy() as local_path:
        table = pq.ParquetFile(local_path, page_checksum_verification=True).read()
    if len(table) < trained_count:
        raise ValueError(f"{path.name} has {len(table):,} of {trained_count:,} rows")
    attribute_names = [name for name in table.column_names if name.startswith(_ATTRIBUTE_PREFIX)]
    attributes = {name.removeprefix(_ATTRIBUTE_PREFIX): table[name] for name in attribute_names}
    ids = IdMap(table["id"].combine_chunks())
    return EntityTable(ids, trained_count, pa.table(attributes) if attributes else None), table


def _write_history(model: FittedModel, directory: FileSystemPath, context: Context) -> None:
    field_columns = [field.stored_column for field in model.schema.fields]
    table_schema = pa.schema([("user_code", pa.int32()), ("item_code", pa.int32()), *field_columns])
    tables = model.history.map(_to_history_table, model.schema.keys, table_schema)
    write_parquet(tables, table_schema, directory, context)


def _read_history(
    directory: FileSystemPath, context: Context, *, schema: EventSchema, user_event_counts: Array, item_count: int
) -> tuple[Shards[Block], Array]:
    """Return the training events in blocks of users, and the bounds of the blocks."""
    row_count = count_rows(directory, context)
    expected_row_count = user_event_counts.sum()
    # With an incomplete history, lists would contain items that their users have already seen.
    if row_count != expected_row_count:
        raise ValueError(f"its history has {row_count:,} of {expected_row_count:,} rows")
    executor = context.select_executor(row_count=row_count)
    block_bounds = compute_block_bounds(user_event_counts, executor, context.config.blocks)
    tables = read_ranges(directory, "user_code", block_bounds, executor, context)
    entries = tables.map(_to_history_entries, schema, len(user_event_counts), item_count)
    return sort_into_blocks(entries, block_bounds, item_count).checkpoint(), block_bounds


def _to_history_table(events: Block, array_keys: tuple[str, ...], table_schema: pa.Schema) -> pa.Table:
    arrays = [events.arrays[key] for key in array_keys]
    return pa.table([events.row_codes, events.columns, *arrays], schema=table_schema)


def _to_history_entries(table: pa.Table, schema: EventSchema, user_count: int, item_count: int) -> Entries:
    user_codes = table["user_code"].to_numpy()
    item_codes = table["item_code"].to_numpy()
    if len(table) and not (_is_in_range(user_codes, user_count) and _is_in_range(item_codes, item_count)):
        raise UserError("the model is damaged: its history has a user_code or an item_code that is out of range.")
    arrays = {
        field.key: table[field.stored_column.name].to_numpy().astype(field.default.dtype, copy=False)
        for field in schema.fields
    }
    return Entries(user_codes, item_codes, arrays)


def _is_in_range(codes: Array, stop: int) -> bool:
    return bool(0 <= codes.min() <= codes.max() < stop)
