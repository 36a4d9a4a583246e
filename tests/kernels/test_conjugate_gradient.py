"""Tests of the conjugate gradient method against a direct solver."""

from unittest.mock import Mock

import numpy as np
import pytest

from sparkcf.kernels.conjugate_gradient import solve_conjugate_gradient

SYSTEM = np.array([[9.0, 1, 2], [1, 4, 0], [2, 0, 1]])
RIGHT_HAND_SIDES = np.array([[1.0, 0, -2], [2, 0, 5], [3, 0, 1]])


def compute_column_dots(left, right):
    return (left * right).sum(axis=0)


@pytest.mark.parametrize("inverse_diagonal", [1.0, 1 / np.diag(SYSTEM)[:, None]])
def test_solve_conjugate_gradient_with_one_step_per_unknown_is_exact_and_skips_last_product(inverse_diagonal):
    multiply = Mock(side_effect=lambda direction: SYSTEM @ direction)

    def apply_system(direction):
        return compute_column_dots(direction, SYSTEM @ direction), lambda: multiply(direction)

    actual = solve_conjugate_gradient(
        initial_solution=np.zeros_like(RIGHT_HAND_SIDES),
        residual=RIGHT_HAND_SIDES.copy(),
        apply_system=apply_system,
        dot=compute_column_dots,
        steps=3,
        inverse_diagonal=inverse_diagonal,
    )
    assert np.allclose(actual, np.linalg.solve(SYSTEM, RIGHT_HAND_SIDES))
    assert multiply.call_count == 2
