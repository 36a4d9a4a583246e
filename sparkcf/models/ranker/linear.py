"""A listwise linear ranker: a softmax over each list of candidates, fitted by Newton's method.

    score = w · arcsinh(x / scales)        loss = Σ_lists mean over relevant items of −log softmax(score) + λ/2 ‖w‖²

Trees are step functions, which are noisy where there are few lists and shift when the sources are refitted on more
data. This model is smooth, and since arcsinh is nearly a logarithm, rescaling a feature hardly changes its ranking.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array

L2_PENALTY = 30.0
MAX_ITERATIONS = 12
# Training stops when an iteration changes the loss by at most this fraction.
RELATIVE_TOLERANCE = 1e-3


@stored("ranker_linear")
@dataclass(frozen=True)
class LinearRanker:
    """One weight for each feature."""

    scales: Array
    """The mean absolute value of each feature in training."""
    weights: Array

    @staticmethod
    def fit(examples: Shards[TrainingExamples]) -> LinearRanker:
        """Minimize the loss on `examples`, in which consecutive rows with one key are a list with a relevant item."""
        absolute_sums, row_count = examples.sum(_sum_absolute_features)
        scales = np.where(absolute_sums > 0, absolute_sums / max(row_count, 1), 1).astype(np.float32)
        best_model = LinearRanker(scales, np.zeros_like(scales))
        best_loss = np.inf
        step = np.zeros(len(scales))
        for _ in range(MAX_ITERATIONS):
            weights = best_model.weights + step
            model = replace(best_model, weights=weights.astype(np.float32))
            loss, negative_gradient, hessian = examples.sum(_compute_loss_and_derivatives, model)
            loss += L2_PENALTY / 2 * float(weights @ weights)
            if abs(best_loss - loss) <= RELATIVE_TOLERANCE * loss:
                return model
            if loss > best_loss:
                step /= 2
                continue
            best_model = model
            best_loss = loss
            step = np.linalg.solve(hessian + L2_PENALTY * np.eye(len(step)), negative_gradient - L2_PENALTY * weights)
        return best_model

    def transform(self, features: Array) -> Array:
        """Return arcsinh(`features` / scales), with 0 for a missing value."""
        return np.arcsinh(np.nan_to_num(features / self.scales, copy=False))

    def predict(self, features: Array) -> Array:
        """Return the score of each row of `features`."""
        # Unlike BLAS, einsum rounds a row independently of its position, so items with equal features stay tied.
        return np.einsum("nk,k->n", self.transform(features), self.weights)


def index_lists(keys: Array) -> tuple[Array, Array]:
    """Return each row's list index and its position in that list, both from 0. A list is a run of equal `keys`."""
    list_indices = np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)
    positions = np.arange(len(list_indices)) - np.searchsorted(list_indices, list_indices)
    return list_indices, positions


def _sum_absolute_features(examples: TrainingExamples) -> tuple[Array, int]:
    """Return the sum of each feature's absolute values, and the number of rows."""
    return np.abs(np.nan_to_num(examples.features)).sum(axis=0, dtype=float), len(examples.keys)


def _compute_loss_and_derivatives(examples: TrainingExamples, model: LinearRanker) -> tuple[float, Array, Array]:
    """Return the cross-entropy without the penalty, its negative gradient and its Hessian. Each list has weight 1."""
    list_indices, positions = index_lists(examples.keys)
    list_starts = np.flatnonzero(positions == 0)
    inputs = model.transform(examples.features)

    log_probabilities = (inputs @ model.weights).astype(float)
    log_probabilities -= np.maximum.reduceat(log_probabilities, list_starts)[list_indices]
    log_probabilities -= np.log(np.bincount(list_indices, np.exp(log_probabilities)))[list_indices]
    probabilities = np.exp(log_probabilities).astype(np.float32)
    targets = examples.labels / np.bincount(list_indices, examples.labels)[list_indices]
    loss = -float(targets @ log_probabilities)

    # Both derivatives are moments of the inputs about their expectation under each list's softmax.
    inputs -= np.add.reduceat(inputs * probabilities[:, None], list_starts)[list_indices]
    negative_gradient = targets.astype(np.float32) @ inputs
    inputs *= np.sqrt(probabilities)[:, None]
    hessian = inputs.T @ inputs
    return loss, negative_gradient.astype(float), hessian.astype(float)
