"""Tests of random access to sparse matrices."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparkcf.kernels import sparse_lookup
from sparkcf.kernels.sparse_lookup import contains_entries, lookup_cells
from tests.helpers.blocks import generate_sparse_array


@pytest.mark.parametrize("buffer_cells", [1, 70, 10_000])
def test_lookup_cells_with_unsorted_indices_matches_dense_matrix(buffer_cells, monkeypatch):
    monkeypatch.setattr(sparse_lookup, "MAX_BUFFER_CELLS", buffer_cells)
    left = generate_sparse_array(0, (25, 12), 0.15)
    right = generate_sparse_array(1, (12, 20), 0.2)
    product = sp.csr_array(left) @ sp.csr_array(right)
    assert not product.has_sorted_indices
    rows, columns = np.random.default_rng(2).integers([[25], [20]], size=(2, 900))
    assert np.array_equal(lookup_cells(product, rows, columns), (left @ right)[rows, columns])


def test_lookup_cells_integer_beyond_float32_precision_is_exact():
    matrix = sp.csr_array(np.array([[0, 2**24 + 1]], np.int32))
    assert lookup_cells(matrix, np.array([0, 0]), np.array([1, 0])).tolist() == [2**24 + 1, 0]


@pytest.mark.parametrize("row_count", [0, 3])
def test_lookup_cells_without_queries_returns_empty_array(row_count):
    matrix = sp.csr_array((row_count, 4), dtype=np.float32)
    no_indices = np.zeros(0, np.int32)
    assert lookup_cells(matrix, no_indices, no_indices).shape == (0,)


def test_contains_entries_padding_column_is_absent():
    matrix = sp.csr_array(np.array([[0, 2, 3], [4, 0, 0]], np.float32))
    columns = np.array([[-1, 0, 2], [-1, 0, 2]])
    assert contains_entries(matrix, columns).tolist() == [[False, False, True], [False, True, False]]
    assert not contains_entries(sp.csr_array(matrix.shape), columns).any()
