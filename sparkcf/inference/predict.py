"""The `predict` job: a score for every row of a table of (user, item) pairs.

Rows are shuffled to the block that holds their user's history, scored there, and shuffled back into the input's order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.id_map import UNKNOWN, IdMap, build_id_mismatch_error
from sparkcf.data.schema import TIMESTAMP
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.inference.fitted_model import FALLBACK, MODEL, SOURCES, FittedModel
from sparkcf.io.readers.schema_merging import cast_to_schema, unify_schemas
from sparkcf.io.readers.table_reader import Source, read_table
from sparkcf.io.readers.table_specs import PAIRS_SPEC
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.io.writers.result_table import ResultTable
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries, group_indices_by_range
from sparkcf.progress import logger
from sparkcf.scorers.base import Pairs, Scorer, UserBatch
from sparkcf.scorers.fallback import Fallback
from sparkcf.scorers.two_stage import compute_in_batches

# If the input has more rows than this and no known user, or no known item, its ids differ from the training log's.
MAX_ROWS_WITHOUT_MATCH = 100


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """Scores pairs with a scorer, uses the fallback where that fails, and clips to the rating scale.

    Attributes:
        scorer: The model's scorer for predictions.
        fallback: Scores the pairs that `scorer` cannot.
        feedback_rules: The model's feedback rules.
        trained_shape: The numbers of users and items that have training events.
        shape_with_attributes: The same numbers, including the ids that have only attributes.
        interval_level: The coverage probability of the prediction intervals.
    """

    scorer: Scorer
    fallback: Fallback
    feedback_rules: FeedbackRules
    trained_shape: tuple[int, int]
    shape_with_attributes: tuple[int, int]
    interval_level: float

    @staticmethod
    def from_model(model: FittedModel, level: float) -> Predictor:
        """Return the predictor of `model`, whose intervals have the coverage probability `level`."""
        return Predictor(
            scorer=model.scorer.get_prediction_scorer(),
            fallback=model.fallback,
            feedback_rules=model.feedback_rules,
            trained_shape=(model.users.count, model.items.count),
            shape_with_attributes=(len(model.users.ids), len(model.items.ids)),
            interval_level=level,
        )

    def __call__(self, history: Block, entries: Entries) -> dict[str, Array]:
        """Score pairs.

        Args:
            history: The training events of a block of users.
            entries: The user and item codes of the pairs. Each user is in `history` or has no training events.

        Returns:
            The (pairs,) arrays `prediction`, `low` and `high` if the scorer has intervals, and `source`, which holds
            indices into `SOURCES`.
        """
        users, rows = self._build_user_batch(history, entries.rows)
        pairs = Pairs(rows, entries.columns, entries.timestamps if entries.has_timestamps else None)

        user_count, item_count = self.shape_with_attributes if self.scorer.supports_cold_start else self.trained_shape
        is_known = (entries.rows < user_count) & (entries.columns < item_count)
        is_scorable = is_known | self.scorer.supports_cold_start
        scores = np.full(len(pairs), np.nan, np.float32)
        scores[is_scorable] = compute_in_batches(self.scorer.score, users, pairs.take(is_scorable))
        is_missing = ~np.isfinite(scores)
        scores[is_missing] = self._get_fallback_scorer().score(users, pairs.take(is_missing))

        columns = {"prediction": scores.astype(np.float64)}
        if interval := self.scorer.predict_interval(users, pairs, scores, self.interval_level):
            columns["low"] = interval[0].astype(np.float64)
            columns["high"] = interval[1].astype(np.float64)
        if self.scorer.predicts_ratings and self.fallback.rating_range:
            columns = {name: values.clip(*self.fallback.rating_range) for name, values in columns.items()}
        columns["source"] = np.where(is_known & ~is_missing, MODEL, FALLBACK).astype(np.int8)
        return columns

    def _build_user_batch(self, history: Block, user_codes: Array) -> tuple[UserBatch, Array]:
        """Return the users of `history` plus an empty row for each cold user, and the row of each of `user_codes`."""
        is_cold = user_codes >= self.trained_shape[0]
        cold_codes, cold_indices = np.unique(user_codes[is_cold], return_inverse=True)
        rows = user_codes - np.int32(history.start)
        rows[is_cold] = history.row_count + cold_indices
        events = Block(
            start=0,
            column_count=history.column_count,
            indptr=np.pad(history.indptr, (0, len(cold_codes)), "edge"),
            columns=history.columns,
            arrays=history.arrays,
        )
        codes = np.r_[np.arange(history.row_slice.start, history.row_slice.stop), cold_codes].astype(np.int32)
        users = UserBatch(
            codes=codes, has_new_events=np.zeros(len(codes), bool), events=events, feedback_rules=self.feedback_rules
        )
        return users, rows

    def _get_fallback_scorer(self) -> Scorer:
        if self.scorer.predicts_ratings and self.fallback.biases:
            return self.fallback.biases
        return self.fallback.popularity


@dataclass(frozen=True, kw_only=True)
class _EncodedBatch:
    """One shard of the input: its pairs as codes, its original columns, and its first validated row."""

    entries: Entries
    input_table: pa.Table
    first_row: pa.Table


@dataclass(frozen=True, kw_only=True)
class _BatchSummary:
    """What the driver needs to validate one shard. `first_row` is keyed by role, and empty for an empty shard."""

    row_count: int
    matched_row_counts: dict[str, int]
    input_schema: pa.Schema
    first_row: dict[str, object]


@dataclass(frozen=True, kw_only=True)
class _ShuffleRecord:
    """The rows at `row_indices` of the input shard `shard_index`, whose users are in one block of the history."""

    shard_index: int
    row_indices: Array
    entries: Entries
    input_table: pa.Table


def predict_pairs(model: FittedModel, pairs: Source, context: Context) -> ResultTable:
    """Return the rows of `pairs` in their original order, with the prediction columns appended.

    Args:
        model: The fitted model.
        pairs: A table with user and item columns, and optionally a timestamp column.
        context: The session and the settings.
    """
    batches = read_table(pairs, PAIRS_SPEC, context).map(_encode_batch, model.users.ids, model.items.ids).cache()
    summaries = batches.collect(_summarize_batch)
    nonempty_summaries = [summary for summary in summaries if summary.row_count]
    row_count = sum(summary.row_count for summary in summaries)
    if row_count > MAX_ROWS_WITHOUT_MATCH:
        _validate_ids(nonempty_summaries, model)
    if len({TIMESTAMP.role in summary.first_row for summary in nonempty_summaries}) > 1:
        raise UserError("some files of pairs have a timestamp column, and others have none.")
    input_schema = unify_schemas([summary.input_schema for summary in nonempty_summaries or summaries[:1]])
    _log_renamed_columns(input_schema.names)

    executor = context.select_executor(row_count=max(row_count, int(model.user_event_counts.sum())))
    indexed_batches = batches.move_to(executor).zip_with_index()
    records = indexed_batches.map(_partition_by_user, model.block_bounds, input_schema).shuffle(model.history.count)
    predictor = Predictor.from_model(model, context.config.predict.interval)
    scored_rows = records.zip(model.history.move_to(executor)).map(_score_records, predictor).shuffle(batches.count)
    tables = scored_rows.map(_restore_row_order).cache()
    return ResultTable(tables, tables.collect(lambda table: table.schema)[0], context)


def _encode_batch(batch: ValidatedBatch, user_ids: IdMap, item_ids: IdMap) -> _EncodedBatch:
    table = batch.table
    arrays = {}
    if TIMESTAMP.role in table.column_names:
        # A pair with no timestamp is treated as a future event.
        arrays[TIMESTAMP.key] = np.nan_to_num(table[TIMESTAMP.role].to_numpy(), nan=np.inf)
    entries = Entries(user_ids.encode(table["user"]), item_ids.encode(table["item"]), arrays)
    assert batch.input_table is not None
    return _EncodedBatch(entries=entries, input_table=batch.input_table, first_row=table.slice(0, 1))


def _summarize_batch(batch: _EncodedBatch) -> _BatchSummary:
    codes = {"user": batch.entries.rows, "item": batch.entries.columns}
    return _BatchSummary(
        row_count=len(batch.entries.rows),
        matched_row_counts={role: int((role_codes != UNKNOWN).sum()) for role, role_codes in codes.items()},
        input_schema=batch.input_table.schema.remove_metadata(),
        first_row=batch.first_row.to_pylist()[0] if len(batch.first_row) else {},
    )


def _validate_ids(summaries: list[_BatchSummary], model: FittedModel) -> None:
    """Raise UserError if the nonempty shards in `summaries` have no known user, or no known item."""
    for role, known_ids in (("user", model.users.ids), ("item", model.items.ids)):
        if not any(summary.matched_row_counts[role] for summary in summaries):
            example_ids = pa.array([str(summaries[0].first_row[role])])
            raise build_id_mismatch_error("the table of pairs", role, example_ids, known_ids)


def _log_renamed_columns(input_names: list[str]) -> None:
    for name in input_names:
        if name.lower() in ("prediction", "source"):
            new_name = _make_unique_name(name, input_names)
            logger.info("the input already has a column named '%s': it is kept as '%s'", name, new_name)


def _make_unique_name(name: str, input_names: list[str]) -> str:
    """Prefix `name` with `input_` until it differs, ignoring case, from all `input_names`."""
    used_names = {input_name.lower() for input_name in input_names}
    while name.lower() in used_names:
        name = f"input_{name}"
    return name


def _partition_by_user(
    indexed_batch: tuple[int, _EncodedBatch], block_bounds: Array, input_schema: pa.Schema
) -> Iterator[tuple[int, _ShuffleRecord]]:
    """Yield the index of each block of the history, with the rows of the batch that are scored there."""
    shard_index, batch = indexed_batch
    user_codes = batch.entries.rows
    input_table = cast_to_schema(batch.input_table, input_schema) if len(user_codes) else input_schema.empty_table()
    # Users with no history can be scored in any block, so their rows are distributed over all blocks.
    user_count = block_bounds[-1]
    routing_codes = np.where(user_codes < user_count, user_codes, np.arange(len(user_codes)) % user_count)
    for block_index, row_indices in enumerate(group_indices_by_range(routing_codes, block_bounds)):
        record = _ShuffleRecord(
            shard_index=shard_index,
            row_indices=row_indices,
            entries=batch.entries.take(row_indices),
            input_table=input_table.take(row_indices),
        )
        yield block_index, record


def _score_records(
    shard: tuple[list[_ShuffleRecord], Block], predictor: Predictor
) -> Iterator[tuple[int, tuple[Array, pa.Table]]]:
    """Score one block's records, and yield for each its input shard's index, its row indices and its output rows."""
    records, history = shard
    # An empty file may lack the timestamps of the others, so its entries cannot be concatenated with theirs.
    entries = [record.entries for record in records if len(record.row_indices)] or [records[0].entries]
    columns = predictor(history, Entries.concatenate(entries))
    predictions = pa.table(columns | {"source": pa.array(SOURCES).take(columns["source"])})
    start = 0
    for record in records:
        stop = start + len(record.row_indices)
        table = _append_columns(record.input_table, predictions.take(np.arange(start, stop)))
        yield record.shard_index, (record.row_indices, table)
        start = stop


def _append_columns(input_table: pa.Table, predictions: pa.Table) -> pa.Table:
    """Return the columns of both tables, renaming those of `input_table` whose names `predictions` uses."""
    input_names = input_table.column_names
    names = [
        _make_unique_name(name, input_names) if name.lower() in predictions.column_names else name
        for name in input_names
    ]
    return pa.table([*input_table.columns, *predictions.columns], [*names, *predictions.column_names])


def _restore_row_order(scored_rows: list[tuple[Array, pa.Table]]) -> pa.Table:
    row_indices, tables = zip(*scored_rows, strict=True)
    return pa.concat_tables(tables).take(np.argsort(np.concatenate(row_indices), kind="stable"))
