"""Tests of quantile binning."""

import numpy as np
import pytest

from sparkcf.kernels.binning import compute_bin_edges, quantize_features

CONTINUOUS_COLUMN = 0
SPARSE_COLUMN = 2


def generate_features(seed, row_count=5000):
    """Return five columns: continuous, special float values, 99% zeros, partly discrete, and all missing."""
    rng = np.random.default_rng(seed)
    special = rng.choice([0.0, -0.0, 1, np.nan, np.inf, -np.inf], row_count)
    sparse = rng.exponential(size=row_count) * (rng.random(row_count) < 0.01)
    mixed = np.where(rng.random(row_count) < 0.8, rng.integers(-3, 4, row_count), rng.normal(0, 3, row_count))
    continuous = rng.lognormal(0, 3, row_count)
    missing = np.full(row_count, np.nan)
    return np.column_stack([continuous, special, sparse, mixed, missing]).astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_bins", [4, 16, 64])
def test_compute_bin_edges_in_any_row_order_returns_same_finite_sample_values(seed, max_bins):
    sample = generate_features(seed)
    bin_edges = compute_bin_edges(sample, max_bins)
    reversed_bin_edges = compute_bin_edges(sample[::-1], max_bins)
    for column, edges, reversed_edges in zip(sample.T, bin_edges, reversed_bin_edges, strict=True):
        finite_values = np.sort(column[np.isfinite(column)])
        assert len(edges) <= max_bins
        assert (np.diff(edges) > 0).all()
        assert np.isin(edges, finite_values).all()
        assert np.array_equal(edges[:1], finite_values[:1])
        assert np.array_equal(edges[-1:], finite_values[-1:])
        assert edges.tobytes() == reversed_edges.tobytes()


def test_compute_bin_edges_continuous_column_gives_equal_bin_counts():
    sample = generate_features(0)[:, [CONTINUOUS_COLUMN]]
    _, counts = np.unique(quantize_features(sample, compute_bin_edges(sample, 16)), return_counts=True)
    assert np.ptp(counts[:-1]) <= 2
    assert len(counts) == 16


def test_compute_bin_edges_sparse_column_resolves_nonzero_values():
    sample = generate_features(0)[:, [SPARSE_COLUMN]]
    quantized = quantize_features(sample, compute_bin_edges(sample, 16))
    assert np.array_equal(quantized == 0, sample == 0)
    assert len(np.unique(quantized)) > 12


def test_quantize_features_matches_loop():
    features = generate_features(1, row_count=300)
    bin_edges = compute_bin_edges(generate_features(0, row_count=40), 8)

    def quantize_value(value, edges):
        if np.isnan(value) or not len(edges):
            return np.nan
        return max((edge for edge in edges if edge <= value), default=edges[0])

    expected = [list(map(quantize_value, row, bin_edges, strict=True)) for row in features]
    assert np.array_equal(quantize_features(features, bin_edges), expected, equal_nan=True)
    assert quantize_features(features[:0], bin_edges).shape == (0, 5)
