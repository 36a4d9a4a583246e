"""The sketches against exact set operations."""

import numpy as np
import pytest

from sparkcf.kernels.hashing import hash_keys
from sparkcf.kernels.sketches import BottomKSketch, build_hyperloglogs, estimate_distinct_counts


@pytest.mark.parametrize("distinct_count", [5, 5000])
def test_sum_of_sketches_is_the_sketch_of_all_rows(distinct_count):
    rng = np.random.default_rng(0)
    hashes = hash_keys(0, rng.integers(0, distinct_count, 20_000))
    times = rng.random(len(hashes))
    actual = BottomKSketch.from_rows(hashes[:700], times[:700]) + BottomKSketch.from_rows(hashes[700:], times[700:])
    assert actual == BottomKSketch.from_rows(hashes, times)
    assert actual.row_counts == [(hashes == value).sum() for value in actual.hashes]
    assert actual.last_times == [times[hashes == value].max() for value in actual.hashes]


def test_mark_retained_estimates_the_overlap_of_recent_rows():
    ids = np.arange(10_000)
    earlier = BottomKSketch.from_rows(hash_keys(0, ids), ids.astype(float))
    later = BottomKSketch.from_rows(hash_keys(0, np.arange(6000, 20_000)))
    assert earlier.mark_retained(later).mean() == pytest.approx(0.4, abs=0.08)
    assert earlier.mark_retained(later, start_time=6000).mean() == 1


def test_hyperloglogs_estimate_each_groups_distinct_count():
    expected = np.array([0, 1, 40, 700, 50_000])
    groups = np.tile(np.repeat(np.arange(len(expected)), expected), 2)
    hashes = np.tile(hash_keys(0, np.arange(expected.sum())), 2)
    assert estimate_distinct_counts(build_hyperloglogs(hashes, groups, len(expected))) == pytest.approx(expected, 0.2)
