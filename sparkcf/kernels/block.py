"""Row blocks of a sparse matrix, in coordinate (`Entries`) and compressed sparse row (`Block`) format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, Sparse, concatenate_ranges, find_in_sorted
from sparkcf.kernels.entry_arrays import EntryArrays

# The bits of an int64, without its sign.
MAX_KEY_BITS = 63


@dataclass(frozen=True)
class Entries(EntryArrays):
    """Matrix entries in coordinate format and in any order: the unit of data in a shuffle.

    Attributes:
        rows: Each entry's row in the whole matrix.
        columns: Each entry's column.
        arrays: Named arrays with one element per entry.
    """

    rows: Array
    columns: Array
    arrays: Mapping[str, Array]

    def take(self, selection: Array | slice) -> Entries:
        """Return the entries at `selection`, which is an index array, a mask or a slice."""
        arrays = {name: array[selection] for name, array in self.arrays.items()}
        return Entries(self.rows[selection], self.columns[selection], arrays)

    @staticmethod
    def concatenate(batches: Sequence[Entries]) -> Entries:
        """Concatenate one or more `batches` that have the same array names."""
        arrays = {name: np.concatenate([batch.arrays[name] for batch in batches]) for name in batches[0].arrays}
        rows = np.concatenate([batch.rows for batch in batches])
        columns = np.concatenate([batch.columns for batch in batches])
        return Entries(rows, columns, arrays)

    def partition_by_row(self, bounds: Array) -> Iterator[tuple[int, Entries]]:
        """Return (p, the entries with `bounds[p] <= row < bounds[p + 1]`) for each partition p.

        Empty partitions are included, so that every block receives the names and dtypes of the arrays.
        """
        partitions = group_indices_by_range(self.rows, bounds)
        return ((partition_index, self.take(indices)) for partition_index, indices in enumerate(partitions))


@dataclass(frozen=True)
class Block(EntryArrays):
    """Consecutive rows of a matrix in compressed sparse row (CSR) format, sorted by column within each row.

    A block of events may contain a (row, column) pair several times; a block of pairs contains it once. A local row
    index counts from the block's first row.

    Attributes:
        start: The index of the block's first row in the whole matrix.
        column_count: The number of columns of the matrix.
        indptr: Local row r has the entries `indptr[r]:indptr[r + 1]`.
        columns: Each entry's column.
        arrays: Named arrays with one element per entry.
    """

    start: int
    column_count: int
    indptr: Array
    columns: Array
    arrays: Mapping[str, Array]

    @staticmethod
    def from_entries(entries: Entries, start: int, stop: int, column_count: int) -> Block:
        """Sort entries into a block. The result does not depend on their order.

        Args:
            entries: Entries with `start <= row < stop`.
            start: The block's first row.
            stop: One past the block's last row.
            column_count: The number of columns of the matrix.
        """
        keys = np.multiply(entries.rows - np.int32(start), column_count, dtype=np.int64)
        keys += entries.columns
        keys, order = sort_keys(keys)
        _break_ties(keys, order, entries.arrays)
        row_start_keys = np.arange(stop - start + 1) * column_count
        return Block(
            start=start,
            column_count=column_count,
            indptr=np.searchsorted(keys, row_start_keys),
            columns=entries.columns.take(order).astype(np.int32, copy=False),
            arrays=take_from_arrays(entries.arrays, order),
        )

    @property
    def row_count(self) -> int:
        """The number of rows, including empty ones."""
        return len(self.indptr) - 1

    @property
    def row_slice(self) -> slice:
        """The block's range of rows in the whole matrix."""
        return slice(self.start, self.start + self.row_count)

    @property
    def row_degrees(self) -> Array:
        """The number of entries in each row."""
        return np.diff(self.indptr)

    @property
    def rows(self) -> Array:
        """Each entry's local row index. It is recomputed on every access."""
        return np.repeat(np.arange(self.row_count, dtype=np.int32), self.row_degrees)

    @property
    def row_codes(self) -> Array:
        """Each entry's row in the whole matrix."""
        return self.rows + np.int32(self.start)

    def to_entries(self) -> Entries:
        """Return the entries in coordinate format."""
        return Entries(self.row_codes, self.columns, self.arrays)

    def to_csr(self, values: Array | None = None) -> Sparse:
        """Return a SciPy matrix of `values`, which has one element per entry and defaults to `self.values`."""
        if values is None:
            values = self.values
        indptr = self.indptr.astype(np.int32)
        return sp.csr_array((values, self.columns, indptr), shape=(self.row_count, self.column_count))

    def to_indicator_matrix(self) -> Sparse:
        """Return a SciPy matrix with 1 at each entry."""
        return self.to_csr(np.ones(len(self.columns), np.float32))

    def with_arrays(self, **arrays: Array) -> Block:
        """Return the same entries with `arrays` in place of all the current arrays."""
        return replace(self, arrays=arrays)

    def filter(self, mask: Array) -> Block:
        """Return the same rows with only the entries where `mask` is true."""
        entry_indices = np.flatnonzero(mask)
        return Block(
            start=self.start,
            column_count=self.column_count,
            indptr=np.searchsorted(entry_indices, self.indptr),
            columns=self.columns.take(entry_indices),
            arrays=take_from_arrays(self.arrays, entry_indices),
        )

    def take_rows(self, rows: Array) -> Block:
        """Return the rows with the local indices `rows`, in that order, as a block that starts at 0."""
        degrees = self.indptr[rows + 1] - self.indptr[rows]
        entry_indices = concatenate_ranges(self.indptr[rows], degrees)
        return Block(
            start=0,
            column_count=self.column_count,
            indptr=np.r_[0, np.cumsum(degrees)],
            columns=self.columns.take(entry_indices),
            arrays=take_from_arrays(self.arrays, entry_indices),
        )

    def sum_rows(self, values: Array) -> Array:
        """Return each row's float64 sum of `values`, which has one element per entry."""
        # The cast is for an empty block, for which bincount returns integers.
        return np.bincount(self.rows, values, self.row_count).astype(float, copy=False)

    def sum_columns(self, values: Array | None = None) -> Array:
        """Return each column's float64 sum of `values`, or its integer entry count if `values` is None."""
        dtype = int if values is None else float
        return np.bincount(self.columns, values, self.column_count).astype(dtype, copy=False)

    def mark_pair_starts(self) -> Array:
        """Return a mask of the entries that are the first of their (row, column) pair."""
        is_first = np.ones(len(self.columns), bool)
        np.not_equal(self.columns[1:], self.columns[:-1], out=is_first[1:])
        row_starts = self.indptr[:-1][self.row_degrees > 0]
        is_first[row_starts] = True
        return is_first

    def find_entries(self, rows: Array, columns: Array) -> Array:
        """Return the index of each pair's first entry, or the block's entry count if the pair is absent.

        Args:
            rows: Each pair's local row index.
            columns: Each pair's column. A column that is out of range is absent.
        """
        entry_keys = self.rows.astype(np.int64) * self.column_count + self.columns
        query_keys = rows.astype(np.int64) * self.column_count + columns
        entry_indices = find_in_sorted(entry_keys, query_keys)
        # The key of an out-of-range column could match an entry of another row.
        is_absent = (entry_indices < 0) | (columns < 0) | (columns >= self.column_count)
        entry_indices[is_absent] = len(entry_keys)
        return entry_indices


def take_from_arrays(arrays: Mapping[str, Array], entry_indices: Array) -> dict[str, Array]:
    """Return the elements at `entry_indices` of each of the named `arrays`."""
    return {name: array.take(entry_indices, axis=0) for name, array in arrays.items()}


def sort_keys(keys: Array) -> tuple[Array, Array]:
    """Sort the non-negative int64 `keys`, which may be overwritten.

    Returns:
        The sorted keys, and the stable permutation that sorts them.
    """
    index_bits = len(keys).bit_length()
    key_bits = int(keys.max(initial=0)).bit_length()
    if key_bits + index_bits > MAX_KEY_BITS:
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    # Sorting values is several times faster than argsort, so each key stores its index in its low bits.
    packed = np.left_shift(keys, index_bits, out=keys)
    packed |= np.arange(len(keys))
    packed.sort()
    order = packed & ((1 << index_bits) - 1)
    packed >>= index_bits
    return packed, order


def _break_ties(sorted_keys: Array, order: Array, arrays: Mapping[str, Array]) -> None:
    """Update `order` in place, so that entries with equal keys are sorted by their values in `arrays`."""
    equals_next = sorted_keys[1:] == sorted_keys[:-1]
    if not arrays or not equals_next.any():
        return
    tied = np.flatnonzero(np.r_[equals_next, False] | np.r_[False, equals_next])
    tie_breakers = [arrays[name][order[tied]] for name in sorted(arrays)]
    order[tied] = order[tied][np.lexsort((*tie_breakers, sorted_keys[tied]))]


def group_indices_by_range(codes: Array, bounds: Array) -> list[Array]:
    """For each range p, return the ascending indices of the `codes` with `bounds[p] <= code < bounds[p + 1]`."""
    range_count = len(bounds) - 1
    range_indices = np.repeat(np.arange(range_count, dtype=np.uint16), np.diff(bounds)).take(codes)
    order = np.argsort(range_indices, kind="stable")
    offsets = np.r_[0, np.cumsum(np.bincount(range_indices, minlength=range_count))]
    return [order[start:stop] for start, stop in pairwise(offsets)]


def compute_balanced_bounds(costs: Array, range_count: int) -> Array:
    """Return the `range_count + 1` bounds that split the rows into ranges with about equal sums of `costs`."""
    cumulative_costs = np.cumsum(costs, dtype=np.float64)
    target_costs = costs.sum() * np.arange(1, range_count) / range_count
    inner_bounds = np.searchsorted(cumulative_costs, target_costs, "right")
    return np.r_[0, inner_bounds, len(costs)]
