"""The nodes of a broad learning system (Chen and Liu, 2018), and the normal equations of its output weights.

    Z = relu(X · feature_layer)        H = relu(Z · enhancement_layer)        A = [Z | H]

Both layers are random and fixed. The output weights W are the ridge solution of A W = Y.
"""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from sparkcf.kernels.arrays import Array, split_range

ROW_BATCH_SIZE = 1024
# Lower bounds that keep the equations solvable without regularization: absolute, and relative to the trace of AᵀA.
MIN_RIDGE = 1e-6
MIN_RELATIVE_RIDGE = 1e-13


def create_random_layer(input_count: int, node_count: int, rng: np.random.Generator) -> Array:
    """Draw uniform weights, scaled to preserve the variance of the inputs, and biases.

    Args:
        input_count: The number of inputs of each node.
        node_count: The number of nodes.
        rng: The source of randomness.

    Returns:
        An array of shape (input_count + 1, node_count), whose last row holds the biases.
    """
    layer = rng.uniform(-1, 1, (node_count, input_count + 1)).T.astype(np.float32)
    layer[:-1] *= np.sqrt(3 / input_count)
    return np.ascontiguousarray(layer)


def compute_nodes(inputs: Array, feature_layer: Array, enhancement_layer: Array) -> Iterator[tuple[slice, Array]]:
    """Yield (row slice, those rows of A = [Z | H]) for each batch of rows.

    Args:
        inputs: X, shape (row_count, input_count).
        feature_layer: The weights and biases of the feature nodes Z, from `create_random_layer`.
        enhancement_layer: The weights and biases of the enhancement nodes H.
    """
    for batch in split_range(len(inputs), ROW_BATCH_SIZE):
        feature_nodes = _apply_relu_layer(inputs[batch], feature_layer)
        yield batch, np.hstack([feature_nodes, _apply_relu_layer(feature_nodes, enhancement_layer)])


def compute_normal_equations(
    inputs: Array, labels: Array, feature_layer: Array, enhancement_layer: Array, first_node: int
) -> tuple[Array, Array]:
    """Return the rows of AᵀA and of AᵀY from `first_node` on, in float64.

    Args:
        inputs: X, shape (row_count, input_count).
        labels: Y, shape (row_count, output_count).
        feature_layer: The weights and biases of the feature nodes Z.
        enhancement_layer: The weights and biases of the enhancement nodes H.
        first_node: 0 for the whole system, or the index of the first added node for an incremental update.
    """
    node_count = feature_layer.shape[1] + enhancement_layer.shape[1]
    gram = np.zeros((node_count - first_node, node_count))
    moments = np.zeros((node_count - first_node, labels.shape[1]))
    for batch, nodes in compute_nodes(inputs, feature_layer, enhancement_layer):
        # Many nodes of few inputs are nearly linearly dependent, so float32 sums would be too imprecise.
        old_nodes = nodes[:, :first_node].astype(np.float64)
        new_nodes = nodes[:, first_node:].astype(np.float64)
        gram[:, :first_node] += new_nodes.T @ old_nodes
        gram[:, first_node:] += new_nodes.T @ new_nodes
        moments += new_nodes.T @ labels[batch]
    return gram, moments


def solve_output_weights(gram: Array, moments: Array, ridge: float) -> tuple[Array, Array]:
    """Solve (AᵀA + ridge·I) W = AᵀY by Cholesky factorization.

    Args:
        gram: AᵀA, shape (node_count, node_count).
        moments: AᵀY, shape (node_count, output_count).
        ridge: The L2 penalty on W.

    Returns:
        W, and for each node the reduction in penalized squared error from adding it to the preceding nodes.
    """
    penalty = max(ridge, MIN_RIDGE, MIN_RELATIVE_RIDGE * gram.trace())
    lower = scipy.linalg.cholesky(gram + penalty * np.eye(len(gram)), lower=True)
    whitened_moments = scipy.linalg.solve_triangular(lower, moments, lower=True)
    weights = scipy.linalg.solve_triangular(lower.T, whitened_moments)
    return weights, (whitened_moments**2).sum(axis=1)


def _apply_relu_layer(inputs: Array, layer: Array) -> Array:
    activations = inputs @ layer[:-1]
    activations += layer[-1]
    return np.maximum(activations, 0, out=activations)
