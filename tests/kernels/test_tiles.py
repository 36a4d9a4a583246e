"""Tests of the padded tile layout."""

import numpy as np
import pytest

from sparkcf.kernels.arrays import append_zero_row
from sparkcf.kernels.tiles import Tiles, group_rows_by_degree
from tests.helpers.blocks import generate_sparse_array, to_block


# Padding has the column `column_count`, which at 256 and 65536 needs a wider dtype than the last real column.
@pytest.mark.parametrize("column_count", [1, 255, 256, 65536])
def test_map_tiles_with_product_kernel_matches_dense_product(column_count):
    dense = generate_sparse_array(column_count, (40, column_count), density=np.linspace(0, 1, 40)[:, None] ** 6)
    factors = np.random.default_rng(0).integers(0, 4, (column_count, 2)).astype(np.float32)
    padded_factors = append_zero_row(factors)

    def multiply_tile(tile):
        return (padded_factors[tile.columns] * tile.values[..., None]).sum(axis=1)

    tiles = Tiles.from_block(to_block(dense, start=7))
    assert np.array_equal(tiles.map_tiles(multiply_tile, output_size=2), dense @ factors)
    assert tiles.row_slice == slice(7, 47)


def test_group_rows_by_degree_covers_every_entry_once_with_bounded_padding():
    max_entries = 1000
    degrees = np.random.default_rng(0).permutation(np.r_[np.arange(300), [0, 1, 1, 100_000]])
    indptr = np.r_[0, np.cumsum(degrees)]
    grouped_rows = []
    for rows, group_degrees, entry_indices in group_rows_by_degree(indptr, max_entries):
        assert np.array_equal(group_degrees, degrees[rows])
        assert entry_indices.size <= max_entries or len(rows) == 1
        for row, row_indices in zip(rows, entry_indices, strict=True):
            degree = degrees[row]
            assert np.array_equal(row_indices[:degree], np.arange(indptr[row], indptr[row + 1]))
            assert (row_indices[degree:] == indptr[-1]).all()
            assert len(row_indices) <= 1.13 * degree + 1
        grouped_rows.extend(rows.tolist())
    assert sorted(grouped_rows) == np.flatnonzero(degrees).tolist()


@pytest.mark.parametrize("row_count", [0, 3])
def test_map_tiles_on_empty_rows_returns_zeros(row_count):
    tiles = Tiles.from_block(to_block(np.zeros((row_count, 4))))
    actual = tiles.map_tiles(lambda tile: np.ones((len(tile.rows), 2)), output_size=2)
    assert actual.tolist() == [[0, 0]] * row_count
