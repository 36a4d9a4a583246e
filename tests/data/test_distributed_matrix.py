"""`DistributedMatrix` against dense NumPy arrays."""

from itertools import pairwise

import numpy as np
import pytest

from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.engine.local import DriverExecutor
from tests.helpers.blocks import generate_sparse_array, to_block

# Some users and some items have no entries.
DENSE = generate_sparse_array(0, (30, 12), np.outer(np.arange(30) % 3, np.arange(12) % 4) / 7)
# Two of the blocks have no rows.
BLOCK_BOUNDS = (0, 0, 7, 7, 30)


def build_matrix(dense, block_count=None):
    blocks = [to_block(dense[start:stop], start) for start, stop in pairwise(BLOCK_BOUNDS)]
    return DistributedMatrix(DriverExecutor(2).parallelize(blocks), dense.shape, block_count)


def sum_tile_rows(tiles):
    return tiles.map_tiles(lambda tile: tile.values.sum(axis=1)[:, None], 1)


def test_statistics_of_sparse_matrix_match_numpy():
    actual = build_matrix(DENSE).statistics

    is_stored = DENSE != 0
    values = DENSE[is_stored].astype(float)
    assert np.array_equal(actual.degrees[USERS], is_stored.sum(axis=1))
    assert np.array_equal(actual.degrees[ITEMS], is_stored.sum(axis=0))
    assert np.array_equal(actual.item_sums, DENSE.sum(axis=0))
    assert actual.entry_count == len(values)
    assert (actual.minimum, actual.maximum) == (1, 5)
    assert actual.mean == pytest.approx(values.mean())
    assert actual.std == pytest.approx(values.std())


@pytest.mark.parametrize("value", [0.0, 0.1, -3.0], ids=["empty", "inexact", "negative"])
def test_statistics_of_constant_or_empty_matrix_have_zero_std(value):
    actual = build_matrix(value * (DENSE != 0)).statistics
    assert actual.minimum == actual.mean == actual.maximum == value
    assert actual.std == 0


@pytest.mark.parametrize("block_count", [None, 3, 40])
@pytest.mark.parametrize("dense", [DENSE, np.zeros_like(DENSE)], ids=["sparse", "empty"])
def test_transpose_products_and_tiles_for_any_block_count_match_numpy(dense, block_count):
    matrix = build_matrix(dense, block_count)

    assert np.array_equal(matrix.by_item.stack(lambda block: block.to_csr().toarray()), dense.T)
    assert np.array_equal(matrix.multiply(DENSE.T), dense @ DENSE.T)
    assert np.array_equal(matrix.multiply_transposed(DENSE), dense.T @ DENSE)
    for axis in (USERS, ITEMS):
        row_sums = matrix.tiles[axis].stack(sum_tile_rows)
        assert np.array_equal(row_sums[:, 0], dense.sum(axis=1 - axis))
