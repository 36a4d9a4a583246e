"""Tests of the truncated and thin SVD on matrices with a known spectrum."""

import numpy as np
import pytest

from sparkcf.kernels.svd import compute_gram_matrix, compute_thin_svd, compute_truncated_svd


def generate_matrix(singular_values, shape=(60, 40)):
    rng = np.random.default_rng(0)
    left, _ = np.linalg.qr(rng.standard_normal((shape[0], len(singular_values))))
    right, _ = np.linalg.qr(rng.standard_normal((shape[1], len(singular_values))))
    return (left * singular_values @ right.T).astype(np.float32)


def factorize_matrix(matrix, rank, iterations):
    initial_vectors = np.random.default_rng(1).standard_normal((matrix.shape[1], rank))
    return compute_truncated_svd(matrix.dot, matrix.T.dot, initial_vectors, iterations)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_compute_truncated_svd_at_any_scale_finds_best_low_rank_approximation(scale):
    spectrum = scale * 0.6 ** np.arange(20)
    matrix = generate_matrix(spectrum)
    left, singular_values, right = factorize_matrix(matrix, rank=5, iterations=12)
    assert np.allclose(singular_values, spectrum[:5], rtol=1e-3, atol=0)
    assert np.allclose(left.T @ left, np.eye(5), atol=1e-4)
    assert np.allclose(right.T @ right, np.eye(5), atol=1e-4)
    assert np.linalg.norm(matrix - left * singular_values @ right.T, 2) == pytest.approx(spectrum[5], rel=1e-3)


@pytest.mark.parametrize(("spectrum", "shape"), [([3, 1], (60, 40)), ([3, 1], (2, 3)), ([0, 0], (5, 5))])
def test_compute_truncated_svd_beyond_matrix_rank_returns_zeros(spectrum, shape):
    matrix = generate_matrix(spectrum, shape)
    left, singular_values, right = factorize_matrix(matrix, rank=6, iterations=2)
    assert np.allclose(left * singular_values @ right.T, matrix, atol=1e-5)
    assert not singular_values[2:].any()
    assert np.allclose(left[:, 2:], 0, atol=1e-5)
    assert not right[:, 2:].any()


def test_compute_thin_svd_with_permuted_rows_keeps_signs():
    matrix = generate_matrix([5, 3, 2, 1], (50, 4))
    permutation = np.random.default_rng(0).permutation(50)
    left, _, _ = compute_thin_svd(matrix)
    permuted_left, _, _ = compute_thin_svd(matrix[permutation])
    assert np.allclose(permuted_left, left[permutation], atol=1e-5)


@pytest.mark.parametrize("row_count", [0, 5, 40_000])
def test_compute_gram_matrix_of_float32_has_float64_precision(row_count):
    matrix = np.random.default_rng(0).random((row_count, 3), np.float32)
    expected = matrix.T.astype(float) @ matrix.astype(float)
    assert np.allclose(compute_gram_matrix(matrix), expected, rtol=1e-12, atol=0)
