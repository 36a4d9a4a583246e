"""Truncated SVD of a linear operator, and thin SVD of a tall dense matrix."""

from collections.abc import Callable

import numpy as np

from sparkcf.kernels.arrays import Array, split_range

GRAM_BATCH_SIZE = 16384
# An eigenvalue of the Gram matrix counts as 0 below this fraction of the largest, which is at least the minimum.
RELATIVE_EIGENVALUE_TOLERANCE = 1e-10
MIN_LARGEST_EIGENVALUE = 1e-30

type LinearOperator = Callable[[Array], Array]


def compute_truncated_svd(
    multiply: LinearOperator, multiply_transposed: LinearOperator, initial_vectors: Array, iterations: int
) -> tuple[Array, Array, Array]:
    """Return U, s and V with A ≈ U diag(s) Vᵀ, by subspace iteration. Components beyond the rank of A are zero.

    Args:
        multiply: Returns A X for a dense X.
        multiply_transposed: Returns Aᵀ X for a dense X.
        initial_vectors: Random numbers, or the V of a similar matrix. Its shape, (A's column count, rank), sets the
            rank of the result.
        iterations: The number of iterations, at least 1.
    """
    right = initial_vectors.astype(np.float32)
    for _ in range(iterations):
        left, _, _ = compute_thin_svd(multiply(right))
        right, singular_values, rotation = compute_thin_svd(multiply_transposed(left))
    return left @ rotation, singular_values, right


def compute_thin_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return U, s and V with `matrix` = U diag(s) Vᵀ, from the eigendecomposition of its small Gram matrix."""
    eigenvalues, right = np.linalg.eigh(compute_gram_matrix(matrix))
    eigenvalues = eigenvalues[::-1]
    right = right[:, ::-1]
    # An eigenvector's sign is arbitrary. Making its largest element positive prevents rounding from flipping it.
    largest_elements = right[np.abs(right).argmax(axis=0), np.arange(len(eigenvalues))]
    right = right * np.where(largest_elements < 0, -1, 1)

    is_nonzero = eigenvalues > max(eigenvalues[0], MIN_LARGEST_EIGENVALUE) * RELATIVE_EIGENVALUE_TOLERANCE
    singular_values = np.sqrt(np.where(is_nonzero, eigenvalues, 0))
    inverse_values = np.divide(1, singular_values, out=np.zeros_like(singular_values), where=is_nonzero)
    left = matrix @ (right * inverse_values).astype(np.float32)
    return left, singular_values.astype(np.float32), right.astype(np.float32)


def compute_gram_matrix(matrix: Array) -> Array:
    """Return `matrix.T @ matrix` in float64, converting only one batch of rows at a time."""
    gram = np.zeros((matrix.shape[1], matrix.shape[1]))
    for batch in split_range(len(matrix), GRAM_BATCH_SIZE):
        rows = matrix[batch].astype(np.float64)
        gram += rows.T @ rows
    return gram
