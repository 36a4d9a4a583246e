"""Convert another system's recommendation lists to rows with a user, an item and a rank."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.io.arrow_types import is_list
from sparkcf.io.readers.numbers import parse_numbers
from sparkcf.io.readers.raw_batch import ReadOptions
from sparkcf.io.readers.table_specs import LISTS_SPEC, find_candidate_columns, normalize_column_name

ITEM_ARRAY_NAMES = ("items", "item")
SCORE_NAMES = ("score", "prediction", "rating")


def add_ranks(table: pa.Table, options: ReadOptions) -> pa.Table:
    """Return the lists with one row per item and a rank column, in which a lower value is better.

    Args:
        table: Rows with a rank or a score, or one row per user with an ordered array, as MLlib writes.
        options: The read options.
    """
    names = table.column_names
    array_names = [name for name in names if is_list(table[name].type)]
    user_name = _find_role_column("user", names, options)
    if array_names and user_name:
        array_name = _find_named_column(array_names, ITEM_ARRAY_NAMES) or array_names[0]
        return _explode_lists(table, user_name, array_name, options)
    score_name = _find_named_column(names, SCORE_NAMES)
    if score_name and not _find_role_column("rank", names, options):
        scores = parse_numbers(table[score_name], options.input, f"'{score_name}' in {LISTS_SPEC.name}")
        return table.append_column("rank", [-scores])
    return table


def _explode_lists(table: pa.Table, user_name: str, array_name: str, options: ReadOptions) -> pa.Table:
    lists = table[array_name].combine_chunks()
    items = pc.list_flatten(lists)
    row_indices = pc.list_parent_indices(lists).to_numpy()
    if pa.types.is_struct(items.type):
        item_name = _find_role_column("item", [field.name for field in items.type], options)
        items = items.field(item_name or 0)
    list_starts = np.searchsorted(row_indices, row_indices)
    ranks = np.arange(len(row_indices)) - list_starts + 1
    return pa.table({user_name: table[user_name].take(row_indices), "item": items, "rank": ranks})


def _find_role_column(role: str, names: Sequence[str], options: ReadOptions) -> str | None:
    candidates = find_candidate_columns(role, names, LISTS_SPEC, options.columns)
    return candidates[0] if candidates else None


def _find_named_column(names: Sequence[str], aliases: Sequence[str]) -> str | None:
    return next((name for name in names if normalize_column_name(name) in aliases), None)
