"""Multiplicative updates of the non-negative factors P = A B, with the factors Q of the other axis fixed.

A is the loadings, with one row per matrix row, and B is the square mixing matrix. The loss of a row with targets t,
factors p and bias b is Σ (t − b − p·q)² + penalty·‖p‖². Its gradient in P is proportional to M − N, where the
denominator M and the numerator N are both non-negative:

    A ← A ∘ (N Bᵀ) / (M Bᵀ)        B ← B ∘ (Aᵀ N) / (Aᵀ M)

M and N depend only on the row's QᵀQ and Qᵀt, so the cost of further updates is independent of the row's degree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkcf.kernels.arrays import Array, multiply_batched, split_by_weight
from sparkcf.kernels.tiles import Tile, Tiles

# A multiplicative update cannot change a loading of exactly 0.
MIN_LOADING = np.float32(1e-4)
# Prevents 0/0.
EPSILON = np.float32(1e-20)
# The total number of elements in the Gram matrices of one batch of rows.
GRAM_BATCH_SIZE = 1 << 18


@dataclass(frozen=True, kw_only=True)
class MultiplicativeUpdateRule:
    """The quantities that are fixed while the rows of one axis are updated.

    Attributes:
        design: [Q | 1] with a last row of zeros for tile padding, shape (column_count + 1, rank + 1).
        column_offsets: Subtracted from the ratings in each column, with a last 0 for tile padding.
        rating_scale: The targets are t = (rating − column offset) / `rating_scale`.
        mixing: B, shape (rank, rank).
        base_penalty: The L2 penalty on the factors of every row.
        per_rating_penalty: Added to a row's penalty for each of its ratings.
        bias_penalty: The L2 penalty on a bias, or None to fix the biases at 0.
        update_count: The number of consecutive updates of each row of A.
    """

    design: Array
    column_offsets: Array
    rating_scale: float
    mixing: Array
    base_penalty: float
    per_rating_penalty: float
    bias_penalty: float | None
    update_count: int


class _RowStatistics(NamedTuple):
    """The local indices of a batch of rows, and each row's XᵀX, Xᵀt and tᵀt, with X = [Q | 1] at its entries."""

    rows: Array
    grams: Array
    moments: Array
    squared_targets: Array


def update_rows(tiles: Tiles, loadings: Array, rule: MultiplicativeUpdateRule) -> tuple[Array, Array, Array]:
    """Update one block's rows of A, and their biases.

    Args:
        tiles: The block's ratings.
        loadings: The current A of all blocks.
        rule: The fixed factors and the hyperparameters.

    Returns:
        Three arrays, each of which is concatenated over the blocks. The new rows of [A | b], shape
        (row_count, rank + 1), with zeros for rows that have no ratings. The block's terms of AᵀN and AᵀM, shape
        (1, 2, rank, rank). The block's squared error in units of the targets, shape (1,).
    """
    rank = len(rule.mixing)
    block_loadings = loadings[tiles.row_slice]
    updated_rows = np.zeros((len(block_loadings), rank + 1), np.float32)
    mixing_terms = np.zeros((1, 2, rank, rank))
    squared_error = np.zeros(1)
    if not tiles.tiles:
        return updated_rows, mixing_terms, squared_error

    gram_sizes = np.array([len(tile.rows) for tile in tiles.tiles]) * (rank + 1) ** 2
    for batch in split_by_weight(gram_sizes, GRAM_BATCH_SIZE):
        statistics = _compute_row_statistics(tiles.tiles[batch], rule)
        batch_loadings = _update_loadings(block_loadings[statistics.rows], statistics, rule)
        factors = batch_loadings @ rule.mixing
        biases, numerator, denominator = _split_gradient(factors, statistics, rule)
        updated_rows[statistics.rows] = np.column_stack([batch_loadings, biases])
        mixing_terms[0, 0] += batch_loadings.T @ numerator
        mixing_terms[0, 1] += batch_loadings.T @ denominator
        squared_error += _compute_squared_error(np.column_stack([factors, biases]), statistics)
    return updated_rows, mixing_terms, squared_error


def update_mixing(mixing: Array, mixing_terms: Array) -> Array:
    """Return B ∘ (AᵀN) / (AᵀM), where B is `mixing` and `mixing_terms` is from `update_rows`, for all blocks."""
    numerator, denominator = mixing_terms.sum(axis=0)
    ratios = np.where(denominator > 0, numerator / np.maximum(denominator, EPSILON), 1)
    return (mixing * ratios).astype(np.float32)


def _compute_row_statistics(tiles: Sequence[Tile], rule: MultiplicativeUpdateRule) -> _RowStatistics:
    grams = []
    moments = []
    squared_targets = []
    for tile in tiles:
        design = rule.design.take(tile.columns, axis=0)
        targets = (tile.ratings - rule.column_offsets.take(tile.columns)) / np.float32(rule.rating_scale)
        grams.append(design.transpose(0, 2, 1) @ design)
        moments.append((targets[:, None] @ design)[:, 0])
        squared_targets.append((targets**2).sum(axis=1))
    return _RowStatistics(
        rows=np.concatenate([tile.rows for tile in tiles]),
        grams=np.concatenate(grams),
        moments=np.concatenate(moments),
        squared_targets=np.concatenate(squared_targets),
    )


def _update_loadings(loadings: Array, statistics: _RowStatistics, rule: MultiplicativeUpdateRule) -> Array:
    """Apply A ← A ∘ (N Bᵀ) / (M Bᵀ), `rule.update_count` times."""
    for _ in range(rule.update_count):
        _, numerator, denominator = _split_gradient(loadings @ rule.mixing, statistics, rule)
        loadings = loadings * (numerator @ rule.mixing.T) / (denominator @ rule.mixing.T + EPSILON)
        loadings = np.maximum(loadings, MIN_LOADING)
    return loadings


def _split_gradient(
    factors: Array, statistics: _RowStatistics, rule: MultiplicativeUpdateRule
) -> tuple[Array, Array, Array]:
    """Return the optimal biases for `factors`, and the N and M of the gradient at those biases."""
    # The design's last column is all ones, so the last row of XᵀX is [Σ q | degree], and Xᵀt ends with Σ t.
    degrees = statistics.grams[:, -1, -1]
    fixed_factor_sums = statistics.grams[:, -1, :-1]
    if rule.bias_penalty is None:
        biases = np.zeros(len(factors), np.float32)
    else:
        residual_sums = statistics.moments[:, -1] - np.einsum("nk,nk->n", factors, fixed_factor_sums)
        biases = residual_sums / (degrees + rule.bias_penalty)

    penalties = rule.base_penalty + rule.per_rating_penalty * degrees
    target_term = statistics.moments[:, :-1] - biases[:, None] * fixed_factor_sums
    model_term = multiply_batched(statistics.grams[:, :-1, :-1], factors) + penalties[:, None] * factors
    # Centered targets can make Qᵀ(t − b) negative. Its negative elements move from N to M.
    return biases, np.maximum(target_term, 0), model_term - np.minimum(target_term, 0)


def _compute_squared_error(coefficients: Array, statistics: _RowStatistics) -> float:
    """Return Σ ‖t − X w‖² = Σ tᵀt + wᵀ(XᵀX w − 2 Xᵀt) over the rows w = [p | b] of `coefficients`."""
    model_terms = coefficients * (multiply_batched(statistics.grams, coefficients) - 2 * statistics.moments)
    return statistics.squared_targets.sum(dtype=float) + model_terms.sum(dtype=float)
