"""Resolve --allow, --block and --for against a model, and reject a filter that would not apply as written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from sparkcf.data.attributes import EntityTable
from sparkcf.data.encoding import ScannedTable
from sparkcf.data.id_map import IdMap, build_id_mismatch_error
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.inference.filter_columns import is_condition_column
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.id_collections import convert_id_collection
from sparkcf.inference.id_matching import has_user_id_form, mark_known_ids
from sparkcf.io.arrow_types import unify_id_types
from sparkcf.io.readers.table_reader import Source, collect_table, read_filter
from sparkcf.io.readers.table_specs import ALLOW_SPEC, BLOCK_SPEC, TARGET_USERS_SPEC, TableSpec
from sparkcf.io.readers.validation import ValidatedBatch, find_common_roles
from sparkcf.kernels.arrays import Array, Sparse

# A table, or a collection of ids.
type FilterSource = Source | Collection[Any]
# For each option, its distinct ids by role and how many are known: {"allow": {"items": 9, "matched_items": 8}}.
type MatchCounts = dict[str, dict[str, int]]


@dataclass(frozen=True, kw_only=True)
class Filters:
    """A job's filters, validated against one model.

    Attributes:
        allowed_items: An (items,) mask of the training log's items that may be listed.
        blocked_user_items: The `user, item` rows that `recommend` may not list. They can be many, so they stay on
            the executors.
        blocked_item_pairs: An items × items matrix of the pairs that `similar` may not list.
        target_users: The ids of the users who get a list, or None for every user.
        match_counts: How many of each filter's ids are known.
    """

    allowed_items: Array
    blocked_user_items: Shards[ValidatedBatch] | None
    blocked_item_pairs: Sparse | None
    target_users: pa.Array | None
    match_counts: MatchCounts

    def with_blocked_pairs(self, pairs: Shards[ValidatedBatch]) -> Filters:
        """Return these filters with the `user, item` rows of `pairs` blocked too, without matching or counting them."""
        if self.blocked_user_items is not None:
            pairs = pairs.union(self.blocked_user_items.move_to(pairs.executor))
        return replace(self, blocked_user_items=pairs)


def resolve_filters(
    model: FittedModel,
    context: Context,
    *,
    job: Literal["recommend", "similar"],
    allow: FilterSource | Shards[ValidatedBatch] | None = None,
    block: FilterSource | Shards[ValidatedBatch] | None = None,
    users: FilterSource | None = None,
    new_events: ScannedTable | None = None,
) -> Filters:
    """Read and validate a job's filters.

    Args:
        model: The fitted model whose ids the filters must match.
        context: The session and the settings.
        job: The job that applies the filters. `similar` ignores blocked users, so they need not match.
        allow: The only items that may be listed. It and `block` may also be cached results of `read_filter`.
        block: Items, `user, item` pairs or `item, similar_item` pairs that may not be listed.
        users: The users who get a list.
        new_events: Events since training, whose users count as known.

    Raises:
        UserError: A filter matches nothing, or has a column that may be a condition.
    """
    items = model.items
    user_id_maps = [model.users.ids]
    if new_events is not None and new_events.row_count:
        user_id_maps.append(IdMap(new_events.users))
    match_counts: MatchCounts = {}
    allowed_items = np.ones(items.count, bool)
    blocked_user_items = None
    blocked_item_pairs = None
    target_users = None

    if users is not None:
        source = convert_id_collection(users, "user", user_id_maps, context)
        target_users = pc.unique(collect_table(source, TARGET_USERS_SPEC, context).table["user"])
        match_counts["for"] = _count_matches(target_users, "user", user_id_maps)
        _validate_user_ids(target_users, user_id_maps, model, TARGET_USERS_SPEC)

    if allow is not None:
        _, allowed_ids = _read_item_filter(allow, ALLOW_SPEC, model, context)
        match_counts["allow"] = _count_matches(allowed_ids["item"], "item", [items.ids])
        allowed_items = _build_item_mask(allowed_ids["item"], items)
        if not allowed_items.any():
            raise build_id_mismatch_error(ALLOW_SPEC.name, "item", allowed_ids["item"], items.ids)

    if block is not None:
        blocked_rows, blocked_ids = _read_item_filter(block, BLOCK_SPEC, model, context)
        match_counts["block"] = _match_blocked_ids(blocked_ids, user_id_maps, items.ids)
        if "user" in blocked_ids:
            # Item ids in the user column are `item, similar_item` pairs without their header.
            if job == "recommend" or mark_known_ids(blocked_ids["user"], [items.ids]).any():
                target_id_maps = [] if target_users is None else [IdMap(target_users)]
                _validate_user_ids(blocked_ids["user"], user_id_maps + target_id_maps, model, BLOCK_SPEC)
            blocked_user_items = blocked_rows
        elif "similar_item" in blocked_ids:
            blocked_item_pairs = _build_item_pair_matrix(blocked_rows, items)
        else:
            allowed_items &= ~_build_item_mask(blocked_ids["item"], items)

    return Filters(
        allowed_items=allowed_items,
        blocked_user_items=blocked_user_items,
        blocked_item_pairs=blocked_item_pairs,
        target_users=target_users,
        match_counts=match_counts,
    )


def _read_item_filter(
    source: FilterSource | Shards[ValidatedBatch], table_spec: TableSpec, model: FittedModel, context: Context
) -> tuple[Shards[ValidatedBatch], dict[str, pa.Array]]:
    """Return the rows of an --allow or --block table, and the distinct ids of each of its roles."""
    if isinstance(source, Shards):
        batches = source
    else:
        table_source = convert_id_collection(source, "item", [model.items.ids], context)
        batches = read_filter(table_source, table_spec, context).cache()
    summaries = [summary for summary in batches.collect(_summarize_batch) if summary is not None]
    if not summaries:
        return batches, {"item": pa.array([], pa.string())}
    roles = sorted(find_common_roles([list(ids_by_role) for ids_by_role, _ in summaries]))
    extra_columns = dict.fromkeys(name for _, column_names in summaries for name in column_names)
    for column_name in extra_columns:
        if is_condition_column(column_name, batches, model, context, has_users="user" in roles):
            raise _build_condition_error(column_name, table_spec, roles)
    distinct_ids = {}
    for role in roles:
        batch_ids = unify_id_types([ids_by_role[role] for ids_by_role, _ in summaries])
        distinct_ids[role] = pc.unique(pa.chunked_array(batch_ids))
    return batches.map(_select_roles, roles), distinct_ids


def _summarize_batch(batch: ValidatedBatch) -> tuple[dict[str, pa.Array], list[str]] | None:
    """Return the distinct ids of each role and the names of the other columns, or None if there are no rows."""
    if not len(batch.table):
        return None
    assert batch.input_table is not None
    return {role: pc.unique(batch.table[role]) for role in batch.table.column_names}, batch.input_table.column_names


def _select_roles(batch: ValidatedBatch, roles: list[str]) -> ValidatedBatch:
    """Drop the extra columns, and give a batch from an empty file the `roles` of the others."""
    if len(batch.table):
        return ValidatedBatch(batch.table, column_info=batch.column_info)
    return ValidatedBatch(pa.table({role: pa.array([], pa.string()) for role in roles}))


def _build_condition_error(column_name: str, table_spec: TableSpec, roles: list[str]) -> UserError:
    message = (
        f"{table_spec.name} has the column or partition directory '{column_name}', which may limit its rows to some "
        f"users, items or times, and cannot be applied: keep only the rows that apply, and remove '{column_name}'."
    )
    if table_spec == BLOCK_SPEC and roles == ["item"]:
        message += " If it is the user, name it in columns.user."
    return UserError(message)


def _count_matches(ids: pa.Array, role: str, id_maps: Sequence[IdMap]) -> dict[str, int]:
    return {f"{role}s": len(ids), f"matched_{role}s": int(mark_known_ids(ids, id_maps).sum())}


def _match_blocked_ids(
    ids_by_role: dict[str, pa.Array], user_id_maps: Sequence[IdMap], item_ids: IdMap
) -> dict[str, int]:
    """Return the match counts of --block, or raise UserError if a nonempty item column has no known id."""
    counts: dict[str, int] = {}
    for role, ids in ids_by_role.items():
        counts |= _count_matches(ids, role, user_id_maps if role == "user" else [item_ids])
        if role != "user" and len(ids) and not counts[f"matched_{role}s"]:
            raise build_id_mismatch_error(BLOCK_SPEC.name, role, ids, item_ids)
    return counts


def _validate_user_ids(ids: pa.Array, user_id_maps: Sequence[IdMap], model: FittedModel, table_spec: TableSpec) -> None:
    """Raise UserError unless `ids` is empty, has a known id, or holds new users with ids of the known form."""
    if not len(ids) or mark_known_ids(ids, user_id_maps).any():
        return
    if not has_user_id_form(ids, user_id_maps, model):
        raise build_id_mismatch_error(table_spec.name, "user", ids, model.users.ids)


def _build_item_mask(ids: pa.Array, items: EntityTable) -> Array:
    codes = items.ids.encode(ids)
    return np.bincount(codes[codes < items.count], minlength=items.count) > 0


def _build_item_pair_matrix(batches: Shards[ValidatedBatch], items: EntityTable) -> Sparse:
    rows, columns = batches.stack(_encode_item_pairs, items.ids)
    is_known = (rows < items.count) & (columns < items.count)
    return sp.csr_array((np.ones(is_known.sum()), (rows[is_known], columns[is_known])), (items.count, items.count))


def _encode_item_pairs(batch: ValidatedBatch, item_ids: IdMap) -> tuple[Array, Array]:
    return item_ids.encode(batch.table["item"]), item_ids.encode(batch.table["similar_item"])
