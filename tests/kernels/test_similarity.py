"""Tests of nearest-neighbor search and aggregation against plain loops."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparkcf.kernels import similarity
from sparkcf.kernels.similarity import (
    compute_inverse_norms,
    compute_neighbor_means,
    find_nearest_vectors,
    gather_neighbor_values,
    select_top_k_similar,
)
from sparkcf.kernels.top_k import TopK
from tests.helpers.blocks import generate_sparse_array


def generate_signed_array(seed, shape, density):
    signs = np.random.default_rng(seed + 1).choice(np.float32([-1, 1]), shape)
    return generate_sparse_array(seed, shape, density) * signs


@pytest.mark.parametrize(
    "density", [0.0, 0.03, 0.5, np.where(np.arange(60) < 6, 0.6, 0.03)], ids=["empty", "sparse", "dense", "mixed"]
)
@pytest.mark.parametrize("k", [4, 200])
def test_select_top_k_similar_matches_loop(density, k, monkeypatch):
    monkeypatch.setattr(similarity, "SCORE_BATCH_SIZE", 100)
    right = generate_signed_array(0, (150, 60), density)
    left = np.vstack([right[10:100], right[:2]])
    # The last two queries have out-of-range indices, which exclude nothing.
    self_indices = np.r_[np.arange(10, 100), -1, 150]
    # Powers of 2 keep the scores exact.
    scales = (2 ** (np.arange(150) % 3)).astype(np.float32)

    actual = select_top_k_similar(sp.csr_array(left), sp.csr_array(right), scales, k=k, self_indices=self_indices)

    for row, scores in enumerate(left @ right.T * scales):
        ranking = np.argsort(-scores, kind="stable")
        expected = [column for column in ranking if scores[column] > 0 and column != self_indices[row]][:k]
        padding_count = k - len(expected)
        assert actual.columns[row].tolist() == expected + [-1] * padding_count
        assert actual.scores[row].tolist() == scores[expected].tolist() + [-np.inf] * padding_count


def test_compute_inverse_norms_applies_shrinkage_and_is_finite_for_empty_row():
    matrix = sp.csr_array(np.float32([[3, 4], [0, 0]]))
    assert compute_inverse_norms(matrix, shrinkage=11.0)[0] == pytest.approx(1 / 6)
    assert np.isfinite(compute_inverse_norms(matrix, shrinkage=0.0)).all()


def test_find_nearest_vectors_excludes_self_indices():
    vectors = np.float32([[1, 0], [0.8, 0.6], [0, 1]])
    actual = find_nearest_vectors(vectors, vectors, k=3, self_indices=np.array([0, 1, -1]))
    assert actual.tolist() == [[1, 2, -1], [0, 2, -1], [2, 1, 0]]


@pytest.mark.parametrize("pair_count", [0, 700])
def test_neighbor_values_and_means_match_loop(pair_count, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_BUFFER_CELLS", 1)
    monkeypatch.setattr(similarity, "LOOKUP_BATCH_SIZE", 50)
    damping = 0.5
    rng = np.random.default_rng(0)
    dense = generate_signed_array(2, (200, 15), 0.3)
    matrix = sp.csr_array(dense)
    neighbor_table = rng.integers(-1, 15, (9, 4))
    rows = rng.integers(0, 200, pair_count)
    table_rows = rng.integers(0, 9, pair_count)
    weights = np.where(neighbor_table < 0, -np.inf, rng.random(neighbor_table.shape)).astype(np.float32)

    actual_values = np.full((pair_count, 4), np.nan)
    for pair_indices, values in gather_neighbor_values(matrix, rows, neighbor_table, table_rows):
        actual_values[pair_indices] = values
    actual_means = compute_neighbor_means(matrix, rows, TopK(neighbor_table, weights), table_rows, damping=damping)

    assert len(actual_means) == pair_count
    for pair_index, (row, table_row) in enumerate(zip(rows, table_rows, strict=True)):
        expected_values = np.array([dense[row, column] if column >= 0 else 0 for column in neighbor_table[table_row]])
        assert actual_values[pair_index].tolist() == expected_values.tolist()
        is_observed = expected_values != 0
        observed_weights = weights[table_row][is_observed]
        expected_mean = observed_weights @ expected_values[is_observed] / (observed_weights.sum() + damping)
        assert actual_means[pair_index] == pytest.approx(expected_mean, abs=1e-5)
