"""Tests of the array helpers."""

import numpy as np
import pytest

from sparkcf.kernels.arrays import (
    compute_pair_dots,
    concatenate_ranges,
    find_in_sorted,
    split_by_weight,
    split_range,
    take_rows_or_zero,
)


def assert_covers_range(slices, count):
    assert slices
    assert [index for batch in slices for index in range(count)[batch]] == list(range(count))


@pytest.mark.parametrize("count", [0, 1, 10, 11])
@pytest.mark.parametrize("batch_size", [0, 5])
def test_split_range_covers_every_index_once(count, batch_size):
    assert_covers_range(list(split_range(count, batch_size)), count)


@pytest.mark.parametrize("count", [0, 1, 10, 11])
def test_split_by_weight_covers_every_index_once_within_budget(count):
    budget = 8
    weights = np.random.default_rng(count).choice([0, 1, 30], count)
    slices = list(split_by_weight(weights, budget))
    assert_covers_range(slices, count)
    assert all(weights[batch][1:].sum() < budget for batch in slices)


def test_concatenate_ranges_skips_empty_range():
    assert concatenate_ranges(np.array([5, 9, 1]), np.array([2, 0, 3])).tolist() == [5, 6, 1, 2, 3]


def test_take_rows_or_zero_out_of_range_returns_zeros():
    actual = take_rows_or_zero(np.array([[1, 2], [3, 4]]), np.array([1, 2, 2**31 - 1]))
    assert actual.tolist() == [[3, 4], [0, 0], [0, 0]]
    assert take_rows_or_zero(np.zeros((0, 2)), np.array([0])).tolist() == [[0, 0]]


def test_compute_pair_dots_matches_dense_product():
    rng = np.random.default_rng(0)
    left = rng.random((9, 700))
    right = rng.random((9, 700))
    rows, columns = rng.integers(0, 9, (2, 300))
    assert np.allclose(compute_pair_dots(left, rows, right, columns), (left @ right.T)[rows, columns])


@pytest.mark.parametrize("keys", [[], [3], [0, 2, 2, 5]])
def test_find_in_sorted_returns_first_index_or_minus_one(keys):
    queries = range(-1, 7)
    expected = [keys.index(query) if query in keys else -1 for query in queries]
    assert find_in_sorted(np.array(keys, np.int32), np.array(queries)).tolist() == expected
