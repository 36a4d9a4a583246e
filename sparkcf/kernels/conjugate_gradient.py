"""The conjugate gradient method, for a batch of symmetric positive definite systems A x = b."""

from collections.abc import Callable

import numpy as np

from sparkcf.kernels.arrays import Array

# Prevents 0/0 in a system that has already converged.
EPSILON = np.float32(1e-20)

type CurvatureAndProduct = tuple[Array, Callable[[], Array]]
"""For a search direction d: the curvature dᵀA d, and a function that returns the product A d.

The product is deferred because the last step does not need it. For A = XᵀX, the curvature costs half as much.
"""


def solve_conjugate_gradient(
    *,
    initial_solution: Array,
    residual: Array,
    apply_system: Callable[[Array], CurvatureAndProduct],
    dot: Callable[[Array, Array], Array],
    steps: int,
    inverse_diagonal: Array | float = 1.0,
) -> Array:
    """Return x after a fixed number of preconditioned conjugate gradient steps.

    Args:
        initial_solution: The starting value x₀ of every system.
        residual: b − A x₀. It is overwritten.
        apply_system: Applies A to the search directions, which have the shape of `initial_solution`.
        dot: Returns the inner product of two vectors for each system, in a shape that broadcasts against them.
            It determines whether the systems are the rows or the columns of the arrays.
        steps: The number of steps.
        inverse_diagonal: The Jacobi preconditioner, an estimate of 1 / diag(A). The default is no preconditioning.
    """
    solution = initial_solution
    direction = residual * inverse_diagonal
    squared_norm = dot(residual, direction)
    for step in range(1, steps + 1):
        curvature, compute_product = apply_system(direction)
        step_size = squared_norm / (curvature + EPSILON)
        solution = solution + step_size * direction
        if step == steps:
            break
        residual -= step_size * compute_product()
        preconditioned_residual = residual * inverse_diagonal
        previous_squared_norm = squared_norm
        squared_norm = dot(residual, preconditioned_residual)
        direction = preconditioned_residual + squared_norm / (previous_squared_norm + EPSILON) * direction
    return solution
