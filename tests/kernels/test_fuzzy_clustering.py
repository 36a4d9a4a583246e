"""Tests of the sparse fuzzy clustering updates against the dense formulas."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest

from sparkcf.kernels import fuzzy_clustering
from sparkcf.kernels.fuzzy_clustering import FuzzyObjective, compute_memberships, find_fuzziness_exponent
from tests.helpers.blocks import to_block

USER_COUNT = 14
ITEM_COUNT = 20
VIEW_COUNT = 2
CLUSTER_COUNT = 3
ALPHA = 1.5
PRIOR = np.array([0.7, 0.3])


class DenseResult(NamedTuple):
    view_weights: np.ndarray
    distances: np.ndarray
    entropies: np.ndarray
    updated_centers: np.ndarray
    objective: float


def to_view_block(views, start=0):
    """Return the rows from `start` on of the dense (rows, columns, views) array as a block."""
    block = to_block(views.any(axis=2)[start:], start)
    return block.with_arrays(views=views[block.row_codes, block.columns])


def evaluate_dense_formulas(fuzzy, views, centers, membership_weights):
    """Evaluate the module's formulas on all cells. The axes are n (users), i (items), v (views) and k (clusters)."""
    squares = (views[..., None].astype(float) - centers[:, None]) ** 2
    if fuzzy.sigma is None:
        kappa = np.ones_like(squares)
        losses = squares
    else:
        kappa = np.exp(-squares / (2 * fuzzy.sigma**2))
        losses = 2 * fuzzy.sigma**2 * (1 - kappa)

    costs = np.einsum("nivk,ik->niv", losses, membership_weights)
    omega = PRIOR * np.exp(-(costs - costs.min(axis=2, keepdims=True)) / fuzzy.gamma) + 1e-200
    omega[~views.any(axis=2)] = PRIOR
    omega /= omega.sum(axis=2, keepdims=True)
    distances = np.einsum("niv,nivk->ik", omega, losses)
    entropies = (omega * np.log(omega / PRIOR)).sum(axis=(0, 2))

    terms = omega[..., None] * membership_weights[:, None] * kappa
    other_center_sums = centers.sum(axis=2, keepdims=True) - centers
    numerators = (terms * views[..., None]).sum(axis=1) - fuzzy.beta * other_center_sums
    denominators = terms.sum(axis=1) - fuzzy.beta * (CLUSTER_COUNT - 1)
    separation = sum(
        ((centers[..., first] - centers[..., second]) ** 2).sum()
        for first, second in combinations(range(CLUSTER_COUNT), 2)
    )
    return DenseResult(
        view_weights=omega,
        distances=distances,
        entropies=entropies,
        updated_centers=numerators / denominators,
        objective=(membership_weights * distances).sum() - fuzzy.beta * separation + fuzzy.gamma * entropies.sum(),
    )


@pytest.mark.parametrize("sigma", [None, 0.4])
@pytest.mark.parametrize("beta", [0.0, 0.01])
@pytest.mark.parametrize("gamma", [0.05, 1e-6])
def test_updates_and_objective_match_dense_formulas(sigma, beta, gamma, monkeypatch):
    monkeypatch.setattr(fuzzy_clustering, "CELL_BATCH_SIZE", 40)
    rng = np.random.default_rng(0)
    shape = (USER_COUNT, ITEM_COUNT, VIEW_COUNT)
    views = rng.random(shape, np.float32) * (rng.random(shape) < 0.3)
    views[5] = 0
    views[:, 7] = 0
    centers = rng.random((USER_COUNT, VIEW_COUNT, CLUSTER_COUNT), np.float32) / 2
    membership_weights = (rng.dirichlet(np.ones(CLUSTER_COUNT), ITEM_COUNT) ** ALPHA).astype(np.float32)
    fuzzy = FuzzyObjective(PRIOR, beta, gamma, sigma)
    expected = evaluate_dense_formulas(fuzzy, views, centers, membership_weights)

    item_block = to_view_block(views.transpose(1, 0, 2), start=3)
    corrections, entropies = fuzzy.compute_distance_corrections(item_block, centers, membership_weights)
    assert np.allclose(corrections + fuzzy.compute_empty_distances(centers), expected.distances[3:], atol=1e-5)
    assert np.allclose(entropies, expected.entropies[3:], atol=1e-4)

    updated_centers = fuzzy.update_centers(to_view_block(views, start=2), centers, membership_weights)
    assert np.allclose(updated_centers, expected.updated_centers[2:], atol=1e-5)

    view_weights = fuzzy.compute_entry_view_weights(to_view_block(views), centers, membership_weights)
    assert np.allclose(view_weights, expected.view_weights[views.any(axis=2)], atol=1e-5)

    objective = fuzzy.compute_value(expected.distances, membership_weights, expected.entropies.sum(), centers)
    assert objective == pytest.approx(expected.objective)


def test_center_update_with_empty_cluster_and_huge_beta_stays_bounded():
    rng = np.random.default_rng(0)
    block = to_view_block(rng.random((4, 6, VIEW_COUNT), np.float32))
    centers = rng.random((4, VIEW_COUNT, CLUSTER_COUNT), np.float32)
    # The items alternate between clusters 0 and 1, so cluster 2 is empty.
    membership_weights = np.eye(CLUSTER_COUNT, dtype=np.float32)[np.arange(6) % 2]
    actual = FuzzyObjective(PRIOR, beta=1e9, gamma=1.0, sigma=None).update_centers(block, centers, membership_weights)
    assert np.abs(actual).max() <= 2
    assert np.array_equal(actual[..., 2], centers[..., 2])


def test_compute_memberships_matches_known_values():
    distances = np.array([[1.0, 2, 4], [0, 3, 0]])
    assert np.allclose(compute_memberships(distances, alpha=2), [[4 / 7, 2 / 7, 1 / 7], [0.5, 0, 0.5]])
    assert np.allclose(compute_memberships(distances, alpha=1.00001), [[1, 0, 0], [0.5, 0, 0.5]])
    assert compute_memberships(distances, alpha=1).tolist() == [[1, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("distance_range", [0.01, 1])
def test_find_fuzziness_exponent_reaches_target_sharpness(distance_range):
    distances = 1 + distance_range * np.random.default_rng(0).random((300, 5))
    alpha = find_fuzziness_exponent(distances, sharpness=0.8)
    top_memberships = compute_memberships(distances, alpha).max(axis=1)
    assert top_memberships.mean() == pytest.approx(0.8, abs=0.02)
