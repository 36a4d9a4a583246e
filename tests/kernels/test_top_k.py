"""Tests of top-k selection against a full sort of each row."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparkcf.kernels import top_k
from sparkcf.kernels.top_k import (
    select_top_k,
    select_top_k_of_product,
    select_top_k_of_shared_scores,
    select_top_k_of_sparse,
    to_sparse_matrix,
)

parametrize_k = pytest.mark.parametrize("k", [1, 3, 40, 500])
parametrize_allowed_fraction = pytest.mark.parametrize("allowed_fraction", [None, 0.5, 0.0])


def assert_top_k(actual, scores, k, is_ineligible=False):
    """Assert that `actual` is the top `k` of the dense `scores`, without the cells in the mask `is_ineligible`."""
    scores = np.where(is_ineligible | np.isnan(scores), -np.inf, scores)
    assert actual.columns.shape == actual.scores.shape == (len(scores), k)
    for row, row_scores in enumerate(scores.tolist()):
        expected = sorted((-score, column) for column, score in enumerate(row_scores) if score > -np.inf)[:k]
        padding_count = k - len(expected)
        assert actual.columns[row].tolist() == [column for _, column in expected] + [-1] * padding_count
        assert actual.scores[row].tolist() == [-negated for negated, _ in expected] + [-np.inf] * padding_count


def generate_filters(rng, shape, allowed_fraction):
    """Return `excluded`, `allowed`, and a dense mask of the cells that either of them makes ineligible."""
    row_count, column_count = shape
    is_excluded = rng.random(shape) < np.linspace(0, 1, row_count)[:, None]
    rows, columns = np.nonzero(is_excluded)
    # Pairs are repeated, as they are in purchase events.
    repeats = 1 + np.arange(len(rows)) % 3
    indptr = np.searchsorted(np.repeat(rows, repeats), np.arange(row_count + 1))
    excluded = sp.csr_array((np.ones(repeats.sum(), np.float32), np.repeat(columns, repeats), indptr), shape)
    if allowed_fraction is None:
        return excluded, None, is_excluded
    allowed = rng.random(column_count) < allowed_fraction
    return excluded, allowed, is_excluded | ~allowed


@parametrize_k
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_select_top_k_with_special_float_values_matches_sort(k, dtype):
    values = [0.0, -0.0, -1e-60, 1.5, -1.5, 1e-45, -1e-45, 3e38, -3e38, np.inf, -np.inf, np.nan, -np.nan]
    scores = np.random.default_rng(k).choice(values, (20, 60)).astype(dtype)
    assert_top_k(select_top_k(np.arange(60), scores, k), scores.astype(np.float32), k)


def test_select_top_k_with_ties_orders_by_column_not_position():
    actual = select_top_k(np.array([[2**31 - 1, 5, -1, 7]]), np.array([[1, 1, -np.inf, 1]], np.float32), k=4)
    assert actual.columns.tolist() == [[5, 7, 2**31 - 1, -1]]


@parametrize_k
@parametrize_allowed_fraction
@pytest.mark.parametrize("column_count", [1, 203])
def test_select_top_k_of_product_matches_sort(k, allowed_fraction, column_count, monkeypatch):
    monkeypatch.setattr(top_k, "SCORE_BATCH_SIZE", 1000)
    rng = np.random.default_rng(k)
    # Products of small integers are exact, and are often tied.
    left = rng.integers(-2, 3, (70, 3)).astype(np.float32)
    right = rng.integers(-2, 3, (column_count, 3)).astype(np.float32)
    scores = left @ right.T
    excluded, allowed, is_ineligible = generate_filters(rng, scores.shape, allowed_fraction)
    assert_top_k(select_top_k_of_product(left, right, k, excluded=excluded, allowed=allowed), scores, k, is_ineligible)
    assert_top_k(select_top_k_of_product(left, right, k), scores, k)


@parametrize_k
@parametrize_allowed_fraction
def test_select_top_k_of_sparse_matches_sort_and_preserves_input(k, allowed_fraction):
    rng = np.random.default_rng(k)
    is_stored = rng.random((50, 90)) < rng.choice([0, 0.05, 0.5, 1], (50, 1))
    values = rng.integers(-2, 3, is_stored.shape).astype(np.float32)
    scores = sp.csr_array((values[is_stored], np.nonzero(is_stored)), is_stored.shape)
    excluded, allowed, is_ineligible = generate_filters(rng, scores.shape, allowed_fraction)
    assert_top_k(select_top_k_of_sparse(scores, k, excluded, allowed), values, k, is_ineligible | ~is_stored)
    assert_top_k(select_top_k_of_sparse(scores, k), values, k, ~is_stored)
    assert np.array_equal(scores.data, values[is_stored])


@parametrize_k
@parametrize_allowed_fraction
def test_select_top_k_of_shared_scores_matches_sort(k, allowed_fraction):
    row_count = 30
    rng = np.random.default_rng(k)
    scores = rng.choice([0.0, -0.0, 1, 2, -1, -np.inf, np.nan], 90).astype(np.float32)
    excluded, allowed, is_ineligible = generate_filters(rng, (row_count, len(scores)), allowed_fraction)
    actual = select_top_k_of_shared_scores(scores, row_count, k, excluded=excluded, allowed=allowed)
    assert_top_k(actual, np.tile(scores, (row_count, 1)), k, is_ineligible)


def test_selection_without_rows_keeps_shapes():
    empty = sp.csr_array((0, 4), dtype=np.float32)
    results = [
        select_top_k_of_product(np.zeros((0, 2), np.float32), np.ones((4, 2), np.float32), k=3, excluded=empty),
        select_top_k_of_sparse(empty, k=3, excluded=empty),
        select_top_k_of_shared_scores(np.ones(4), row_count=0, k=3, excluded=empty),
    ]
    for top in results:
        assert top.columns.shape == (0, 3)
        assert to_sparse_matrix(top, column_count=4).shape == (0, 4)


def test_to_sparse_matrix_and_to_pairs_omit_padding():
    matrix = sp.csr_array(np.array([[0, 2, 3], [4, 0, 0]], np.float32))
    top = select_top_k_of_sparse(matrix, k=3)
    assert np.array_equal(to_sparse_matrix(top, column_count=3).toarray(), matrix.toarray())
    rows, columns = top.to_pairs()
    assert rows.tolist() == [0, 0, 1]
    assert columns.tolist() == [2, 1, 0]
