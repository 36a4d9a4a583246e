"""A layout of a sparse block for batched BLAS: dense tiles of rows with similar degrees, padded to equal width."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sparkcf.kernels.arrays import Array, append_zero_row, split_range
from sparkcf.kernels.block import Block, take_from_arrays
from sparkcf.kernels.entry_arrays import EntryArrays

# The ratio between consecutive tile widths, which keeps the padding under 10% of the entries.
WIDTH_GROWTH_FACTOR = 1.12
MIN_PADDED_DEGREE = 8
# Entries per tile, so that the factors gathered for one tile fit the L2 cache.
TILE_ENTRIES = 6144
# A row counts as at least this many entries, because it needs a linear system whatever its degree.
MIN_ROW_COST = 8


@dataclass(frozen=True)
class Tile(EntryArrays):
    """Rows of a block, padded to the same number of entries.

    Attributes:
        rows: The local row indices in the block.
        row_degrees: The number of entries in each row, without padding.
        columns: Shape (row_count, width). Padding has the column `column_count`, so an array that is indexed by
            `columns` needs a last row of zeros: see `append_zero_row`.
        arrays: The block's named arrays, shape (row_count, width, ...), with zeros as padding.
    """

    rows: Array
    row_degrees: Array
    columns: Array
    arrays: Mapping[str, Array]


@dataclass(frozen=True)
class Tiles:
    """A block as tiles.

    Attributes:
        row_slice: The block's range of rows in the whole matrix.
        tiles: Each non-empty row is in exactly one of these.
    """

    row_slice: slice
    tiles: list[Tile]

    @staticmethod
    def from_block(block: Block) -> Tiles:
        """Group the rows of `block` by degree, and pad them."""
        column_dtype = np.min_scalar_type(block.column_count)
        padded_columns = np.append(block.columns, np.int32(block.column_count)).astype(column_dtype)
        padded_arrays = {name: append_zero_row(array) for name, array in block.arrays.items()}
        tiles = [
            Tile(rows, degrees, padded_columns.take(entry_indices), take_from_arrays(padded_arrays, entry_indices))
            for rows, degrees, entry_indices in group_rows_by_degree(block.indptr, TILE_ENTRIES)
        ]
        return Tiles(block.row_slice, tiles)

    @property
    def row_count(self) -> int:
        """The number of rows in the block, including empty ones."""
        return self.row_slice.stop - self.row_slice.start

    def mark_empty_rows(self) -> Array:
        """Return a mask of the block's rows that have no entries."""
        is_empty = np.ones(self.row_count, bool)
        for tile in self.tiles:
            is_empty[tile.rows] = False
        return is_empty

    def map_tiles(self, kernel: Callable[[Tile], Array], output_size: int) -> Array:
        """Apply a kernel to each tile, and return the results in row order. Empty rows get zeros.

        Args:
            kernel: Returns an array of shape (len(tile.rows), output_size).
            output_size: The number of outputs per row.
        """
        outputs = np.zeros((self.row_count, output_size), np.float32)
        for tile in self.tiles:
            outputs[tile.rows] = kernel(tile)
        return outputs


def group_rows_by_degree(indptr: Array, max_entries: int) -> Iterator[tuple[Array, Array, Array]]:
    """Group the non-empty rows of a CSR matrix by padded width.

    A row's width depends only on its degree, so the partitioning into blocks does not change any result.

    Args:
        indptr: The row pointers of the matrix.
        max_entries: The maximum number of entries in a group, with padding. A wider row forms its own group.

    Yields:
        The rows of a group, their degrees, and their entry indices, shape (row_count, width). Padding has the index
        `indptr[-1]`, which is one past the last entry.
    """
    degrees = np.diff(indptr)
    widths = _compute_padded_widths(degrees)
    order = np.argsort(widths, kind="stable")
    unique_widths, group_starts = np.unique(widths[order], return_index=True)
    # Without rows there are no widths, but np.split still returns one array.
    for width, rows in zip(unique_widths, np.split(order, group_starts[1:]), strict=False):
        if width == 0:
            continue
        offsets = np.arange(width)
        for batch in split_range(len(rows), max_entries // max(width, MIN_ROW_COST)):
            batch_rows = rows[batch]
            batch_degrees = degrees[batch_rows]
            entry_indices = np.where(offsets < batch_degrees[:, None], indptr[batch_rows, None] + offsets, indptr[-1])
            yield batch_rows, batch_degrees, entry_indices


def _compute_padded_widths(degrees: Array) -> Array:
    """Round each degree of at least `MIN_PADDED_DEGREE` up to a power of `WIDTH_GROWTH_FACTOR`."""
    exponents = np.ceil(np.log(np.maximum(degrees, 1)) / np.log(WIDTH_GROWTH_FACTOR))
    widths = np.maximum(degrees, np.ceil(WIDTH_GROWTH_FACTOR**exponents)).astype(int)
    return np.where(degrees < MIN_PADDED_DEGREE, degrees, widths)
