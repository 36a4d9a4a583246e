"""Tests of `Block` and `Entries` against plain lists of entries."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from sparkcf.kernels.block import Block, Entries, compute_balanced_bounds, group_indices_by_range, sort_keys
from sparkcf.kernels.entry_arrays import TIMESTAMP_KEY, VALUE_KEY

START = 10
STOP = 40
ROW_COUNT = STOP - START
COLUMN_COUNT = 12
ENTRY_COUNT = 200


class Entry(NamedTuple):
    row: int
    column: int
    value: float
    timestamp: float


def generate_entries(seed, entry_count=ENTRY_COUNT):
    """Return entries with repeated pairs, and with none in the first and the last row."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(START + 1, STOP - 1, entry_count).astype(np.int32)
    columns = rng.integers(0, COLUMN_COUNT, entry_count).astype(np.int32)
    values = rng.integers(1, 4, entry_count).astype(np.float32)
    timestamps = rng.integers(0, 3, entry_count).astype(float)
    return Entries(rows, columns, {VALUE_KEY: values, TIMESTAMP_KEY: timestamps})


def build_block(entries):
    return Block.from_entries(entries, START, STOP, COLUMN_COUNT)


def to_list(entries):
    arrays = [entries.rows, entries.columns, entries.values, entries.timestamps]
    return list(map(Entry, *(array.tolist() for array in arrays), strict=True))


@pytest.fixture(params=range(5))
def entries(request):
    return generate_entries(seed=request.param)


@pytest.fixture
def block(entries):
    return build_block(entries)


def test_from_entries_in_any_order_returns_sorted_block(entries):
    shuffled = entries.take(np.random.default_rng(0).permutation(ENTRY_COUNT))
    expected = sorted(to_list(entries))
    assert to_list(build_block(entries).to_entries()) == expected
    assert to_list(build_block(shuffled).to_entries()) == expected


def test_sums_and_to_csr_match_dense_matrix(entries, block):
    dense = np.zeros((ROW_COUNT, COLUMN_COUNT))
    for entry in to_list(entries):
        dense[entry.row - START, entry.column] += entry.value
    assert np.array_equal(block.to_csr().toarray(), dense)
    assert np.array_equal(block.sum_rows(block.values), dense.sum(axis=1))
    assert np.array_equal(block.sum_columns(block.values), dense.sum(axis=0))
    assert block.sum_columns().tolist() == [entries.columns.tolist().count(column) for column in range(COLUMN_COUNT)]


def test_filter_matches_loop(block):
    expected = [entry for entry in to_list(block.to_entries()) if entry.value > 2]
    assert to_list(block.filter(block.values > 2).to_entries()) == expected


def test_take_rows_with_repeated_and_empty_rows_matches_loop(block):
    rows = [29, 3, 3, 0, 7]
    expected = [
        entry._replace(row=new_row)
        for new_row, row in enumerate(rows)
        for entry in to_list(block.to_entries())
        if entry.row == START + row
    ]
    assert to_list(block.take_rows(np.array(rows)).to_entries()) == expected


def test_mark_pair_starts_matches_loop(block):
    pairs = [(entry.row, entry.column) for entry in to_list(block.to_entries())]
    assert block.mark_pair_starts().tolist() == [pairs.index(pair) == index for index, pair in enumerate(pairs)]


def test_find_entries_out_of_range_column_does_not_match_adjacent_row(block):
    pairs = list(zip(block.rows.tolist(), block.columns.tolist(), strict=True))
    query_columns = [*range(-1, COLUMN_COUNT + 2), 2**31 - 1]
    queries = [(row, column) for row in range(ROW_COUNT) for column in query_columns]
    rows, columns = np.array(queries, np.int32).T
    expected = [pairs.index(query) if query in pairs else ENTRY_COUNT for query in queries]
    assert block.find_entries(rows, columns).tolist() == expected


@pytest.mark.parametrize("row_count", [0, 3])
def test_block_without_entries_keeps_shapes_and_dtypes(row_count):
    block = Block.from_entries(generate_entries(0, entry_count=0), 5, 5 + row_count, COLUMN_COUNT)
    assert block.to_csr().shape == (row_count, COLUMN_COUNT)
    assert block.row_degrees.tolist() == [0] * row_count
    assert block.sum_rows(block.values).dtype == float
    assert block.sum_columns(block.values).dtype == float
    assert block.filter(block.mark_pair_starts()).take_rows(np.arange(row_count)).row_count == row_count


def test_block_with_keys_beyond_32_bits_sorts_and_finds_entries():
    max_code = 2**31 - 2
    start = max_code - 4999
    rows = np.array([max_code, start, max_code], np.int32)
    columns = np.array([max_code, 0, 7], np.int32)
    block = Block.from_entries(Entries(rows, columns, {}), start, max_code + 1, max_code + 1)
    assert block.row_codes.tolist() == [start, max_code, max_code]
    assert block.columns.tolist() == [0, 7, max_code]
    assert block.find_entries(np.array([4999], np.int32), np.array([max_code], np.int32)).tolist() == [2]


@pytest.mark.parametrize("key_limit", [5, 2**40, 2**55, 2**56, 2**63 - 1])
def test_sort_keys_of_any_magnitude_is_stable(key_limit):
    keys = np.random.default_rng(0).choice([0, 1, key_limit // 2, key_limit - 1], 255)
    sorted_keys, order = sort_keys(keys.copy())
    assert order.tolist() == sorted(range(len(keys)), key=lambda index: keys[index])
    assert sorted_keys.tolist() == sorted(keys.tolist())


def test_partition_by_row_includes_empty_partitions():
    entries = generate_entries(0)
    bounds = np.array([0, 0, 20, 20, 35, 40])
    partitions = dict(entries.partition_by_row(bounds))
    assert list(partitions) == list(range(5))
    for partition, (start, stop) in zip(partitions.values(), pairwise(bounds), strict=True):
        assert to_list(partition) == [entry for entry in to_list(entries) if start <= entry.row < stop]
    assert sorted(to_list(Entries.concatenate(list(partitions.values())))) == sorted(to_list(entries))


def test_group_indices_by_range_with_maximum_block_count_does_not_overflow():
    groups = group_indices_by_range(np.array([65535, 0]), np.arange(65537))
    assert groups[0].tolist() == [1]
    assert groups[65535].tolist() == [0]


@pytest.mark.parametrize("costs", [[], [5], [1] * 100, [1, 1, 10**12, 1], [2**31 - 1] * 9])
@pytest.mark.parametrize("range_count", [1, 4, 7])
def test_compute_balanced_bounds_covers_rows_evenly(costs, range_count):
    bounds = compute_balanced_bounds(np.array(costs, np.int64), range_count).tolist()
    assert len(bounds) == range_count + 1
    assert bounds[0] == 0
    assert bounds[-1] == len(costs)
    assert bounds == sorted(bounds)
    for start, stop in pairwise(bounds):
        assert sum(costs[start:stop]) <= sum(costs) / range_count + max(costs, default=0)
