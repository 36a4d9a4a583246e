"""Residuals (ratings minus a baseline's predictions), and the constant baselines that center ratings."""

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix
from sparkcf.data.feedback import FeedbackRules
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer, Prior

# A sparse matrix cannot distinguish a residual of 0 from a missing rating, so 0 is stored as this value.
ZERO_RESIDUAL = np.float32(1e-12)


def compute_residuals(users: UserBatch, baseline: FactorizationScorer) -> Block:
    """Return the ratings of `users` minus the predictions of `baseline`. No entry is exactly 0."""
    ratings = users.ratings
    residuals = ratings.ratings - baseline.score(users, Pairs.from_block(ratings))
    return ratings.with_arrays(value=np.where(residuals == 0, ZERO_RESIDUAL, residuals).astype(np.float32))


def build_residual_matrix(dataset: Dataset, baseline: FactorizationScorer) -> DistributedMatrix:
    """Return the ratings of `dataset` minus the predictions of `baseline`, as a cached matrix."""
    blocks = dataset.events.map(_compute_block_residuals, dataset.feedback_rules, baseline)
    return dataset.ratings.with_blocks(blocks)


def _compute_block_residuals(events: Block, feedback_rules: FeedbackRules, baseline: FactorizationScorer) -> Block:
    return compute_residuals(UserBatch.from_block(events, feedback_rules), baseline)


def build_item_mean_scorer(item_means: Array) -> FactorizationScorer:
    """Return a baseline that predicts `item_means[i]` for item i, for every user."""
    zeros = np.zeros((1, 1), np.float32)
    item_biases = item_means.astype(np.float32)[:, None]
    return FactorizationScorer(0.0, zeros, item_biases, Prior(zeros[0], zeros, 1.0))


def build_zero_scorer(item_count: int) -> FactorizationScorer:
    """Return a baseline that predicts 0 for `item_count` items, so that its residuals are the ratings."""
    return build_item_mean_scorer(np.zeros(item_count))


def compute_item_means(ratings: DistributedMatrix) -> Array:
    """Return each item's mean in `ratings`, or the global mean for an item with no ratings."""
    statistics = ratings.statistics
    degrees = statistics.degrees[ITEMS]
    return np.where(degrees > 0, statistics.item_sums / np.maximum(degrees, 1), statistics.mean)


def compute_mean_square(matrix: DistributedMatrix) -> float:
    """Return the mean square of the entries of `matrix`."""
    return matrix.statistics.std**2 + matrix.statistics.mean**2
