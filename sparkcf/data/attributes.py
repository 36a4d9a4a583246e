"""The users or the items of a dataset, their attribute table, and its encoding as features."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from sparkcf.data.id_map import UNKNOWN, IdMap, build_id_mismatch_error
from sparkcf.errors import UserError
from sparkcf.io.arrow_types import DISPLAY_NAME_COLUMNS, is_display_name, is_list
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse

MAX_INDICATORS = 512
MAX_TREE_INDICATORS = 48
REGRESSION_BIN_COUNT = 10


@dataclass(frozen=True)
class EntityTable:
    """The users or the items, with their attributes.

    Attributes:
        ids: The ids that have events, followed by those that have only attributes.
        count: The number of ids that have events.
        table: The attribute columns as they were read, with one row for each of `ids`.
    """

    ids: IdMap
    count: int
    table: pa.Table | None = None

    def with_attributes(self, ids: pa.Array, table: pa.Table, role: str) -> EntityTable:
        """Return a copy with `table` as its attributes. New ids are appended, and ids with no row get nulls.

        Args:
            ids: The distinct id of each row of `table`.
            table: The attribute columns.
            role: `user` or `item`, for error messages.
        """
        table_name = f"the {role}s table"
        all_ids = self.ids.extend(ids, table_name)
        codes = all_ids.encode(ids)
        if not (codes < self.count).any():
            raise build_id_mismatch_error(table_name, role, ids, self.ids)
        row_indices = np.full(len(all_ids), -1)
        row_indices[codes] = np.arange(len(ids))
        return EntityTable(all_ids, self.count, table.take(pa.array(row_indices, mask=row_indices < 0)))

    def select(self, has_events: Array) -> tuple[EntityTable, Array]:
        """Renumber the ids for a subset of the events. An id with no events is retained only if it has attributes.

        Args:
            has_events: A mask of shape (count,).

        Returns:
            The new table, and the new code of each old code: shape (count,), UNKNOWN where `has_events` is false.
        """
        has_only_attributes = np.zeros(len(self.ids), bool)
        if self.table is not None:
            for column in self.table.columns:
                has_only_attributes |= column.is_valid().to_numpy()
        has_only_attributes[: self.count] &= ~has_events
        old_codes = np.r_[np.flatnonzero(has_events), np.flatnonzero(has_only_attributes)]
        table = None if self.table is None else self.table.take(old_codes)
        new_codes = np.where(has_events, np.cumsum(has_events) - 1, UNKNOWN).astype(np.int32)
        return EntityTable(IdMap(self.ids.values.take(old_codes)), int(has_events.sum()), table), new_codes

    @cached_property
    def attributes(self) -> Attributes:
        """`table` encoded as features."""
        return Attributes.from_table(self.table, len(self.ids))

    @cached_property
    def labels(self) -> pa.Array | None:
        """The display name of each id: the first near-unique text column, preferring one called `name` or `title`."""
        if self.table is None:
            return None
        preferred_first = sorted(
            self.table.column_names, key=lambda name: not name.lower().endswith(DISPLAY_NAME_COLUMNS)
        )
        for name in preferred_first:
            if is_display_name(self.table[name]):
                return self.table[name].combine_chunks()
        return None

    def get_category_matrix(self, name: str) -> Sparse:
        """Return the (ids, categories) indicator matrix of the column `name`, ignoring case if no name is equal."""
        column_names = [] if self.table is None else self.table.column_names
        matches = [name] if name in column_names else [other for other in column_names if other.lower() == name.lower()]
        if self.table is None or not matches:
            hint = f"it has {', '.join(column_names)}" if column_names else "train with --items"
            raise UserError(f"the model has no item attribute '{name}': {hint}.")
        return _encode_categories(self.table[matches[0]].combine_chunks())


@stored("attributes")
@dataclass(frozen=True)
class Attributes:
    """An attribute table encoded as features, with one row for each id.

    Attributes:
        numeric_values: Shape (ids, numeric columns), with NaN for a missing value.
        indicators: Shape (ids, categories): one column for each category or list element, the most frequent first.
    """

    numeric_values: Array = field(metadata={"stored_name": "numbers"})
    indicators: Sparse = field(metadata={"stored_name": "flags"})

    @staticmethod
    def from_table(table: pa.Table | None, row_count: int) -> Attributes:
        """Encode the columns of `table`, which has `row_count` rows, in the order of their names.

        Dates count as numbers. Near-unique text and categories with only one member are omitted.
        """
        numeric_columns = [np.zeros((row_count, 0), np.float32)]
        indicator_blocks = [sp.csr_array((row_count, 0), dtype=np.float32)]
        if table is not None:
            for name in sorted(table.column_names, key=str.lower):
                column = table[name].combine_chunks()
                if pa.types.is_temporal(column.type):
                    column = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
                if _is_numeric(column.type):
                    values = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
                    numeric_columns.append(np.where(np.isfinite(values), values, np.nan)[:, None])
                elif not is_display_name(column):
                    indicator_blocks.append(_encode_categories(column))
        indicators = sp.hstack(indicator_blocks, format="csc")
        member_counts = np.diff(indicators.indptr)
        indicator_count = min(MAX_INDICATORS, int((member_counts > 1).sum()))
        top_columns = np.argsort(-member_counts, kind="stable")[:indicator_count]
        return Attributes(np.hstack(numeric_columns), sp.csr_array(indicators[:, top_columns]))

    def to_tree_features(self, codes: Array) -> Array:
        """Return a dense float32 row for each of `codes`. The row of an unknown code is all NaN."""
        clipped_codes = np.minimum(codes, len(self.numeric_values) - 1)
        features = np.hstack(
            [self.numeric_values[clipped_codes], self._tree_indicators[clipped_codes]], dtype=np.float32
        )
        features[codes != clipped_codes] = np.nan
        return features

    def to_regression_features(self) -> Sparse:
        """Return `indicators` and the one-hot decile of each numeric column, so a linear model can fit a curve."""
        feature_blocks = [self.indicators]
        quantile_levels = np.arange(1, REGRESSION_BIN_COUNT) / REGRESSION_BIN_COUNT
        for column in self.numeric_values.T:
            rows = np.flatnonzero(~np.isnan(column))
            if len(rows):
                bin_edges = np.unique(np.quantile(column[rows], quantile_levels))
                bins = np.searchsorted(bin_edges, column[rows])
                feature_blocks.append(_build_indicator_matrix(rows, bins, (len(column), len(bin_edges) + 1)))
        return sp.csr_array(sp.hstack(feature_blocks))

    @cached_property
    def _tree_indicators(self) -> Array:
        """The most frequent `indicators`, as a dense array."""
        return self.indicators[:, :MAX_TREE_INDICATORS].astype(np.uint8).toarray()


def _is_numeric(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)


def _encode_categories(column: pa.Array) -> Sparse:
    """Multi-hot encode a column of values or of lists, ignoring case. The categories are in sorted order."""
    if is_list(column.type):
        values = pc.list_flatten(column)
        rows = pc.list_parent_indices(column).to_numpy()
    else:
        values = column
        rows = np.arange(len(column))
    values = pc.utf8_lower(values.cast(pa.string()))
    categories = pc.unique(values).drop_null().sort()
    category_indices = pc.index_in(values, categories).fill_null(-1).to_numpy()
    is_valid = category_indices >= 0
    # A list can repeat an element.
    return _build_indicator_matrix(rows[is_valid], category_indices[is_valid], (len(column), len(categories))).minimum(
        1
    )


def _build_indicator_matrix(rows: Array, columns: Array, shape: tuple[int, int]) -> Sparse:
    return sp.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
