"""A sparse users × items matrix whose entries stay in blocks on the executors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkcf.engine.base import Shards
from sparkcf.engine.context import compute_block_bounds
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.entry_arrays import VALUE_KEY
from sparkcf.kernels.tiles import Tiles

# The axes of the matrix, and the indices of every (users, items) tuple.
USERS = 0
ITEMS = 1


@dataclass(frozen=True, kw_only=True)
class MatrixStatistics:
    """Statistics of the stored entries of a matrix. All are 0 if it has none.

    Attributes:
        degrees: The number of entries of each user and of each item, indexed by USERS and ITEMS.
        item_sums: The sum of the values of each item.
        entry_count: The total number of entries.
        mean: The mean of the values.
        std: The population standard deviation of the values.
        minimum: The smallest value.
        maximum: The largest value.
    """

    degrees: tuple[Array, Array]
    item_sums: Array
    entry_count: int
    mean: float
    std: float
    minimum: float
    maximum: float


@dataclass(frozen=True, kw_only=True)
class _BlockTotals:
    """One block's contribution to `MatrixStatistics`. The extremes keep the dtype of the values."""

    user_degrees: Array
    item_degrees: Array
    item_sums: Array
    sum_of_squares: float
    minimum: float
    maximum: float


@dataclass(frozen=True)
class DistributedMatrix:
    """A sparse matrix in row blocks. Its other layouts are built at their first use, and cached.

    Attributes:
        by_user: Blocks of users, with one entry and one value for each pair.
        shape: The number of users and of items.
        block_count: The number of blocks of `by_item`. If None, it is derived from the size.
    """

    by_user: Shards[Block]
    shape: tuple[int, int]
    block_count: int | None = None

    @cached_property
    def statistics(self) -> MatrixStatistics:
        """The degrees, moments and extremes, computed in one pass."""
        return _compute_statistics(self.by_user, self.shape[ITEMS])

    @cached_property
    def by_item(self) -> Shards[Block]:
        """The transpose: blocks whose rows are items and whose columns are users."""
        return self._transpose(self.by_user).cache()

    def get_blocks(self, axis: int) -> Shards[Block]:
        """Return the blocks whose rows are `axis`: USERS or ITEMS."""
        return self.by_user if axis == USERS else self.by_item

    @cached_property
    def tiles(self) -> tuple[Shards[Tiles], Shards[Tiles]]:
        """The values in the layout of the row solver, by user and by item."""
        return self.build_tiles(self.by_user.map(_select_values))

    def build_tiles(self, blocks: Shards[Block]) -> tuple[Shards[Tiles], Shards[Tiles]]:
        """Return cached tiles by user and by item for `blocks`, which are `by_user` with different arrays."""
        user_tiles = blocks.map(Tiles.from_block).cache()
        item_tiles = self._transpose(blocks).map(Tiles.from_block).cache()
        return user_tiles, item_tiles

    def multiply(self, dense: Array) -> Array:
        """Return the (users, k) product of this matrix and `dense`, which has shape (items, k)."""
        return self.by_user.stack(_multiply_block, dense)

    def multiply_transposed(self, dense: Array) -> Array:
        """Return the (items, k) product of this matrix's transpose and `dense`, which has shape (users, k)."""
        return self.by_item.stack(_multiply_block, dense)

    def with_blocks(self, by_user: Shards[Block]) -> DistributedMatrix:
        """Return a matrix of the same shape that caches `by_user`, which was mapped from this matrix's blocks."""
        return DistributedMatrix(by_user.cache(), self.shape, self.block_count)

    def _transpose(self, blocks: Shards[Block]) -> Shards[Block]:
        """Shuffle user blocks into item blocks of about equal size."""
        bounds = compute_block_bounds(self.statistics.degrees[ITEMS], self.by_user.executor, self.block_count)
        return shuffle_into_blocks(blocks.map(_transpose_entries), bounds, self.shape[USERS])


def shuffle_into_blocks(entries: Shards[Entries], bounds: Array, column_count: int) -> Shards[Block]:
    """Repartition entries by row, and sort each partition into a block.

    Args:
        entries: Entries in any order and any partitioning.
        bounds: Shape (blocks + 1,). Block i has the rows from `bounds[i]` to before `bounds[i + 1]`.
        column_count: The number of columns of the matrix.
    """
    block_count = len(bounds) - 1
    partitions = entries.map(Entries.partition_by_row, bounds).shuffle(block_count).map(Entries.concatenate)
    return sort_into_blocks(partitions, bounds, column_count)


def sort_into_blocks(entries: Shards[Entries], bounds: Array, column_count: int) -> Shards[Block]:
    """Sort each shard of entries into a block, with no shuffle.

    Args:
        entries: Shard i has the entries of the rows from `bounds[i]` to before `bounds[i + 1]`.
        bounds: Shape (blocks + 1,).
        column_count: The number of columns of the matrix.
    """
    return entries.zip_with_index().map(_build_block, bounds, column_count)


def _build_block(indexed_entries: tuple[int, Entries], bounds: Array, column_count: int) -> Block:
    block_index, entries = indexed_entries
    return Block.from_entries(entries, int(bounds[block_index]), int(bounds[block_index + 1]), column_count)


def _transpose_entries(block: Block) -> Entries:
    return Entries(rows=block.columns, columns=block.row_codes, arrays=block.arrays)


def _select_values(block: Block) -> Block:
    return block.with_arrays(**{VALUE_KEY: block.values})


def _multiply_block(block: Block, dense: Array) -> Array:
    return block.to_csr() @ dense


def _compute_statistics(blocks: Shards[Block], item_count: int) -> MatrixStatistics:
    user_degrees = []
    item_degrees = np.zeros(item_count, int)
    item_sums = np.zeros(item_count)
    sum_of_squares = 0.0
    minimum = np.inf
    maximum = -np.inf
    for totals in blocks.stream(_compute_block_totals):
        user_degrees.append(totals.user_degrees)
        item_degrees += totals.item_degrees
        item_sums += totals.item_sums
        sum_of_squares += totals.sum_of_squares
        minimum = min(minimum, totals.minimum)
        maximum = max(maximum, totals.maximum)
    count = int(item_degrees.sum())
    # Converted through text, so that a float32 0.1 is reported as 0.1.
    minimum = float(str(minimum)) if count else 0.0
    maximum = float(str(maximum)) if count else 0.0
    mean = float(np.clip(item_sums.sum() / max(count, 1), minimum, maximum))
    std = float(np.sqrt(max(sum_of_squares / count - mean**2, 0))) if maximum > minimum else 0.0
    return MatrixStatistics(
        degrees=(np.concatenate(user_degrees), item_degrees),
        item_sums=item_sums,
        entry_count=count,
        mean=mean,
        std=std,
        minimum=minimum,
        maximum=maximum,
    )


def _compute_block_totals(block: Block) -> _BlockTotals:
    values = block.values.astype(np.float64)
    return _BlockTotals(
        user_degrees=block.row_degrees,
        item_degrees=block.sum_columns(),
        item_sums=block.sum_columns(values),
        sum_of_squares=float(values @ values),
        minimum=block.values.min(initial=np.inf),
        maximum=block.values.max(initial=-np.inf),
    )
