"""Helpers that build blocks and random sparse test matrices."""

import numpy as np

from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.entry_arrays import VALUE_KEY


def to_block(dense, start=0):
    """Return the nonzero cells of the matrix `dense` as a block whose first row is `start`."""
    dense = np.asarray(dense, np.float32)
    row_count, column_count = dense.shape
    rows, columns = np.nonzero(dense)
    entries = Entries((rows + start).astype(np.int32), columns.astype(np.int32), {VALUE_KEY: dense[rows, columns]})
    return Block.from_entries(entries, start, start + row_count, column_count)


def generate_sparse_array(seed, shape, density):
    """Return a dense float32 array in which a random cell is an integer from 1 to 5, or else 0.

    Args:
        seed: The random seed.
        shape: The shape of the array.
        density: The probability that a cell is nonzero: a scalar, or an array that broadcasts to `shape`.
    """
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 6, shape)
    is_nonzero = rng.random(shape) < density
    return np.where(is_nonzero, values, 0).astype(np.float32)
