"""Tests of NDCG against a plain loop."""

import math

import numpy as np
import pytest

from sparkcf.kernels.ranking_metrics import compute_ndcg


def compute_reference_ndcg(ranked_items, relevant_items, cutoff):
    if not relevant_items:
        return 0.0
    dcg = 0.0
    for rank, item in enumerate(ranked_items[:cutoff], start=1):
        if item in relevant_items:
            dcg += 1 / math.log2(rank + 1)
    ideal_dcg = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(relevant_items), cutoff) + 1))
    return dcg / ideal_dcg


@pytest.mark.parametrize("cutoff", [1, 5, 30])
def test_compute_ndcg_with_shuffled_entries_matches_loop(cutoff):
    rng = np.random.default_rng(cutoff)
    # Every combination of list length and relevant count. The last lists are empty.
    cases = [
        (rng.permutation(15)[:length].tolist(), set(rng.permutation(15)[:relevant_count].tolist()))
        for length in (15, 8, 5, 1, 0)
        for relevant_count in (0, 1, 4, 9, 15)
    ]
    entries = [
        (list_index, position, item in relevant_items)
        for list_index, (ranked_items, relevant_items) in enumerate(cases)
        for position, item in enumerate(ranked_items)
    ]
    list_indices, positions, is_relevant = rng.permutation(entries).T

    actual = compute_ndcg(
        list_indices=list_indices,
        positions=positions,
        is_relevant=is_relevant.astype(bool),
        relevant_counts=np.array([len(relevant_items) for _, relevant_items in cases]),
        cutoff=cutoff,
    )
    expected = [compute_reference_ndcg(ranked_items, relevant_items, cutoff) for ranked_items, relevant_items in cases]
    assert actual.tolist() == pytest.approx(expected)


def test_compute_ndcg_without_listed_items_returns_zeros():
    no_indices = np.zeros(0, int)
    actual = compute_ndcg(no_indices, no_indices, np.zeros(0, bool), relevant_counts=np.array([0, 3]), cutoff=10)
    assert actual.tolist() == [0, 0]
