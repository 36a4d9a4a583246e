"""Tests of batched ridge regression against the normal equations of each row."""

from typing import NamedTuple

import numpy as np
import pytest

from sparkcf.kernels.ridge import DesignMatrix, compute_whitening_matrix, refine_ridge_solution, solve_ridge
from sparkcf.kernels.tiles import Tiles
from tests.helpers.blocks import generate_sparse_array, to_block

ROW_COUNT = 6
RANK = 5


class RidgeProblem(NamedTuple):
    design: np.ndarray
    targets: np.ndarray
    penalties: np.ndarray
    solutions: np.ndarray


def solve_normal_equations(design, targets, precision):
    design = design.astype(float)
    return np.linalg.solve(design.T @ design + precision, design.T @ targets)


def generate_problem(entry_count):
    rng = np.random.default_rng(entry_count)
    design = rng.standard_normal((ROW_COUNT, entry_count, RANK), np.float32)
    targets = rng.random((ROW_COUNT, entry_count), np.float32)
    penalties = rng.uniform(0.5, 3, ROW_COUNT)
    solutions = [
        solve_normal_equations(design[row], targets[row], penalties[row] * np.eye(RANK)) for row in range(ROW_COUNT)
    ]
    return RidgeProblem(design, targets, penalties, np.array(solutions))


@pytest.mark.parametrize("entry_count", [1, 4, 5, 60])
def test_solve_ridge_primal_and_dual_match_normal_equations(entry_count):
    design, targets, penalties, expected = generate_problem(entry_count)
    assert np.allclose(solve_ridge(design, targets, penalties), expected, atol=1e-4)


@pytest.mark.parametrize("entry_count", [1, 4, 60])
def test_refine_ridge_solution_converges_to_fixed_point_at_solution(entry_count):
    design, targets, penalties, expected = generate_problem(entry_count)
    gram_diagonal = (design**2).sum(axis=1)
    zeros = np.zeros((ROW_COUNT, RANK), np.float32)
    from_zeros = refine_ridge_solution(
        design, targets, penalties, warm_start=zeros, gram_diagonal=gram_diagonal, steps=10
    )
    assert np.allclose(from_zeros, expected, atol=1e-3)
    from_solution = refine_ridge_solution(
        design, targets, penalties, warm_start=expected.astype(np.float32), gram_diagonal=gram_diagonal
    )
    assert np.allclose(from_solution, expected, atol=1e-4)


def test_solvers_on_singular_system_without_penalty_return_minimum_norm_solution():
    design = np.ones((2, 3, 3), np.float32)
    design[1] = 0
    targets = np.full((2, 3), 6, np.float32)
    zeros = np.zeros((2, 3), np.float32)
    expected = [[2, 2, 2], [0, 0, 0]]
    assert np.allclose(solve_ridge(design, targets, 0.0), expected, atol=0.01)
    refined = refine_ridge_solution(design, targets, 0.0, warm_start=zeros, gram_diagonal=zeros)
    assert np.allclose(refined, expected, atol=0.01)


def test_design_matrix_with_full_precision_matrix_matches_normal_equations():
    penalty = 2.0
    rng = np.random.default_rng(0)
    dense = generate_sparse_array(0, (30, 50), density=np.linspace(0, 1, 30)[:, None])
    fixed_factors = rng.standard_normal((50, 4), np.float32)
    random_matrix = rng.standard_normal((4, 4))
    precision = random_matrix @ random_matrix.T + np.eye(4)
    covariance_root = compute_whitening_matrix(precision)
    assert np.allclose(covariance_root @ covariance_root.T, np.linalg.inv(precision), atol=1e-5)

    def build_problem(tile, _design):
        return tile.values, penalty

    design = DesignMatrix.from_factors(fixed_factors, covariance_root)
    tiles = Tiles.from_block(to_block(dense))
    expected = [solve_normal_equations(fixed_factors[row > 0], row[row > 0], penalty * precision) for row in dense]
    assert np.allclose(design.solve(tiles, build_problem), expected, atol=1e-4)

    refined = np.zeros((30, 4), np.float32)
    for _ in range(8):
        refined = design.solve(tiles, build_problem, warm_start=refined)
    assert np.allclose(refined, expected, atol=1e-3)
