"""Tests of k-means clustering."""

import numpy as np
import pytest

from sparkcf.kernels import kmeans
from sparkcf.kernels.kmeans import assign_clusters, fit_kmeans


@pytest.mark.parametrize("offset", [0, 1e4])
def test_assign_clusters_at_any_offset_matches_brute_force(offset):
    rng = np.random.default_rng(0)
    points = (offset + rng.standard_normal((9000, 3))).astype(np.float32)
    centers = (offset + rng.standard_normal((7, 3))).astype(np.float32)
    distances = ((points[:, None].astype(float) - centers) ** 2).sum(axis=2)
    labels = assign_clusters(points, centers)
    assert np.allclose(distances[np.arange(len(points)), labels], distances.min(axis=1), atol=1e-4)
    assert assign_clusters(points[:0], centers).shape == (0,)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_points", [200, 50_000])
def test_fit_kmeans_with_or_without_subsampling_recovers_centers_deterministically(seed, max_points, monkeypatch):
    monkeypatch.setattr(kmeans, "MAX_POINTS", max_points)
    true_centers = 10 * np.eye(5)[np.arange(600) % 5]
    points = (true_centers + np.random.default_rng(seed).normal(0, 0.1, true_centers.shape)).astype(np.float32)
    centers = fit_kmeans(points, 5, np.random.default_rng(seed))
    assert np.allclose(centers[assign_clusters(points, centers)], true_centers, atol=0.1)
    assert np.array_equal(centers, fit_kmeans(points, 5, np.random.default_rng(seed)))


def test_fit_kmeans_at_convergence_returns_cluster_means():
    points = np.random.default_rng(0).random((200, 2), np.float32)
    centers = fit_kmeans(points, 6, np.random.default_rng(0), iterations=100)
    labels = assign_clusters(points, centers)
    expected = [points[labels == label].mean(axis=0) for label in range(6)]
    assert np.allclose(centers, expected, atol=1e-5)


@pytest.mark.parametrize("copy_count", [1, 20])
def test_fit_kmeans_with_fewer_distinct_points_than_clusters_reproduces_points(copy_count):
    points = np.tile(np.array([[0, 0], [1, 2]], np.float32), (copy_count, 1))
    centers = fit_kmeans(points, 5, np.random.default_rng(0))
    assert np.isfinite(centers).all()
    assert np.array_equal(centers[assign_clusters(points, centers)], points)
