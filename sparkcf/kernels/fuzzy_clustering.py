"""The three updates of entropy-weighted multi-view fuzzy clustering, on sparse blocks.

Items i are clustered. Each has a value x_vin for every view v and user n. With memberships μ_ik, centers c_vkn,
view weights ω_vin and their prior π_v, the objective is

    F = Σ_ik μ_ik^α d_ik − β Σ_v Σ_{k<l} ‖c_vk − c_vl‖² + γ Σ ω log(ω/π)        d_ik = Σ_vn ω_vin L(x_vin − c_vkn)

The loss L is the square or, with a Gaussian kernel, 2σ²(1 − κ) with κ = exp(−square/2σ²). Where a user has no event
for an item, x = 0 and ω = π. So each sum is its value for an empty matrix, plus a correction for each entry. The view
weights are never stored: they are recomputed from μ and c.

Array shapes:
    block.arrays["views"]: x, shape (entry_count, view_count).
    centers: c, shape (user_count, view_count, cluster_count).
    membership_weights: μ^α, shape (item_count, cluster_count).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, split_range
from sparkcf.kernels.block import Block

# Elements of one batch's (entries, views, clusters) arrays, so that they stay in the L2 cache.
CELL_BATCH_SIZE = 1 << 17
# The search range of α − 1. Below the minimum, float32 rounding would determine the memberships.
MIN_FUZZINESS = 1e-5
MAX_FUZZINESS = 1.0
BISECTION_STEPS = 16
# A center with a smaller total weight is not updated.
MIN_CENTER_WEIGHT = 1e-20
# Lower bounds that keep logarithms finite.
MIN_WEIGHT_RATIO = 1e-300
MIN_DISTANCE = 1e-30


@dataclass(frozen=True)
class FuzzyObjective:
    """The hyperparameters of F, with the updates that minimize it.

    Attributes:
        prior: π, shape (view_count,).
        beta: β, the weight of the separation between centers.
        gamma: γ, the weight of the entropy term. Infinity fixes the view weights at `prior`.
        sigma: σ, the bandwidth of the Gaussian kernel, or None for the squared loss.
    """

    prior: Array
    beta: float
    gamma: float
    sigma: float | None

    def compute_distance_corrections(
        self, item_block: Block, centers: Array, membership_weights: Array
    ) -> tuple[Array, Array]:
        """Compute the terms of F that depend on the entries of a block of items.

        Args:
            item_block: A block of the item × user matrix.
            centers: c of all users.
            membership_weights: μ^α of all items.

        Returns:
            d minus `compute_empty_distances`, shape (row_count, cluster_count), and each item's Σ ω log(ω/π).
        """
        corrections = np.zeros((item_block.row_count, membership_weights.shape[1]))
        entropies = np.zeros(item_block.row_count)
        empty_cell_losses = np.einsum("v,nvk->nk", self.prior.astype(np.float32), self._compute_losses(centers))
        for rows, users, views in _iterate_entry_batches(item_block, centers):
            losses = self._compute_losses(views[..., None] - centers.take(users, axis=0))
            view_weights = self._compute_view_weights(losses, membership_weights.take(rows + item_block.start, axis=0))
            weighted_losses = np.einsum("ev,evk->ek", view_weights.astype(np.float32), losses)
            _add_to_rows(corrections, rows, weighted_losses - empty_cell_losses.take(users, axis=0))
            log_ratios = np.log(np.maximum(view_weights / self.prior, MIN_WEIGHT_RATIO))
            _add_to_rows(entropies, rows, (view_weights * log_ratios).sum(axis=1))
        return corrections, entropies

    def compute_empty_distances(self, centers: Array) -> Array:
        """Return the distance d from an item with no entries to each of the `centers`, shape (cluster_count,)."""
        return self.prior @ self._compute_losses(centers).sum(axis=0, dtype=np.float64)

    def update_centers(self, user_block: Block, centers: Array, membership_weights: Array) -> Array:
        """Return the updated rows of `centers` for a block of users.

            c = (Σ μ^α ω κ x − β Σ_{l≠k} c_l) / (Σ μ^α ω κ − β (K − 1))

        Args:
            user_block: A block of the user × item matrix.
            centers: c of all users.
            membership_weights: μ^α of all items.
        """
        old_centers = centers[user_block.row_slice]
        weighted_sums, total_weights = self._sum_center_terms(user_block, old_centers, membership_weights)
        other_cluster_count = old_centers.shape[2] - 1
        # If β (K − 1) exceeded half of the total weight, the separation term would dominate the distance term, and
        # F would have no minimum.
        beta = np.minimum(np.float32(self.beta), total_weights / (2 * max(other_cluster_count, 1)))
        weighted_sums -= beta * (old_centers.sum(axis=2, keepdims=True) - old_centers)
        denominators = total_weights - beta * other_cluster_count
        return np.divide(weighted_sums, denominators, out=old_centers.copy(), where=total_weights > MIN_CENTER_WEIGHT)

    def compute_entry_view_weights(self, user_block: Block, block_centers: Array, membership_weights: Array) -> Array:
        """Return the view weights ω of each entry, shape (entry_count, view_count).

        Args:
            user_block: A block of the user × item matrix.
            block_centers: c of the block's users only.
            membership_weights: μ^α of all items.
        """
        batches = []
        for rows, items, views in _iterate_entry_batches(user_block, block_centers):
            losses = self._compute_losses(views[..., None] - block_centers.take(rows, axis=0))
            batches.append(self._compute_view_weights(losses, membership_weights.take(items, axis=0)))
        return np.concatenate(batches)

    def compute_value(self, distances: Array, membership_weights: Array, entropy: float, centers: Array) -> float:
        """Return F.

        Args:
            distances: d, shape (item_count, cluster_count).
            membership_weights: μ^α of all items.
            entropy: Σ ω log(ω/π) over all entries.
            centers: c of all users.
        """
        total = float((membership_weights * distances).sum())
        if np.isfinite(self.gamma):
            total += self.gamma * entropy
        if self.beta:
            # Σ_{k<l} (c_k − c_l)² is K² times the variance over k.
            cluster_count = centers.shape[2]
            total -= self.beta * cluster_count**2 * float(centers.var(axis=2).sum(dtype=np.float64))
        return total

    def _sum_center_terms(
        self, user_block: Block, block_centers: Array, membership_weights: Array
    ) -> tuple[Array, Array]:
        """Return Σ_i μ^α ω κ x and Σ_i μ^α ω κ, both in the shape of `block_centers`."""
        weighted_sums = np.zeros_like(block_centers)
        total_weights = np.zeros_like(block_centers)
        for rows, items, views in _iterate_entry_batches(user_block, block_centers):
            losses = self._compute_losses(views[..., None] - block_centers.take(rows, axis=0))
            item_weights = membership_weights.take(items, axis=0)
            view_weights = self._compute_view_weights(losses, item_weights).astype(np.float32)
            terms = view_weights[..., None] * item_weights[:, None]
            if self.sigma is not None:
                terms *= self._compute_kernel_values(losses)
            _add_to_rows(total_weights, rows, terms)
            terms *= views[..., None]
            _add_to_rows(weighted_sums, rows, terms)

        # A user's empty cells have x = 0 and ω = π, so they add only to the total weights.
        cluster_weights = membership_weights.sum(axis=0, dtype=np.float64)
        empty_cell_weights = cluster_weights - user_block.to_indicator_matrix() @ membership_weights
        empty_cell_weights = empty_cell_weights.clip(0).astype(np.float32)
        prior = self.prior.astype(np.float32)[:, None]
        total_weights += (
            prior * empty_cell_weights[:, None] * self._compute_kernel_values(self._compute_losses(block_centers))
        )
        return weighted_sums, total_weights

    def _compute_losses(self, differences: Array) -> Array:
        """Return L of each of the `differences` x − c."""
        losses = np.square(differences)
        if self.sigma is not None:
            losses *= -0.5 / self.sigma**2
            np.expm1(losses, out=losses)
            losses *= -2 * self.sigma**2
        return losses

    def _compute_kernel_values(self, losses: Array) -> Array | float:
        """Return κ = 1 − L/2σ², or 1 for the squared loss."""
        if self.sigma is None:
            return 1.0
        return 1 - losses * (0.5 / self.sigma**2)

    def _compute_view_weights(self, losses: Array, item_weights: Array) -> Array:
        """Return ω ∝ π exp(−Σ_k μ^α L / γ) for each entry, where `item_weights` is μ^α of the entry's item."""
        costs = np.einsum("evk,ek->ev", losses, item_weights).astype(np.float64)
        weights = self.prior * np.exp((costs.min(axis=1, keepdims=True) - costs) / self.gamma)
        return weights / weights.sum(axis=1, keepdims=True)


def compute_memberships(distances: Array, alpha: float) -> Array:
    """Return the memberships μ ∝ d^(−1/(α − 1)), which sum to 1 for each item.

    Args:
        distances: d, shape (item_count, cluster_count).
        alpha: The fuzziness exponent α. With 1, each item belongs only to its nearest center, as in k-means.
    """
    if alpha == 1:
        return np.eye(distances.shape[1])[distances.argmin(axis=1)]
    log_distances = np.log(np.maximum(distances, MIN_DISTANCE))
    unnormalized = np.exp((log_distances.min(axis=1, keepdims=True) - log_distances) / (alpha - 1))
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)


def find_fuzziness_exponent(distances: Array, sharpness: float) -> float:
    """Return the greatest α at which the mean of each item's highest membership is at least `sharpness`.

    The search bisects log(α − 1), and rounds α − 1 to two significant digits.

    Args:
        distances: d, shape (item_count, cluster_count).
        sharpness: The target membership, between 1 / cluster_count and 1.
    """
    low, high = np.log([MIN_FUZZINESS, MAX_FUZZINESS])
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        top_memberships = compute_memberships(distances, 1 + np.exp(middle)).max(axis=1)
        if top_memberships.mean() >= sharpness:
            low = middle
        else:
            high = middle
    return 1 + float(f"{np.exp(low):.2g}")


def _iterate_entry_batches(block: Block, centers: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield (local rows, columns, view values) for each batch of entries."""
    rows = block.rows
    views = block.arrays["views"]
    _, view_count, cluster_count = centers.shape
    for batch in split_range(len(rows), CELL_BATCH_SIZE // (view_count * cluster_count)):
        yield rows[batch], block.columns[batch], views[batch]


def _add_to_rows(totals: Array, sorted_rows: Array, values: Array) -> None:
    """Compute `np.add.at(totals, sorted_rows, values)` as a sparse product."""
    entry_count = len(sorted_rows)
    if not entry_count:
        return
    row_starts = np.flatnonzero(np.diff(sorted_rows, prepend=-1))
    indptr = np.r_[row_starts, entry_count]
    indicator = sp.csr_array((np.ones(entry_count, totals.dtype), np.arange(entry_count), indptr))
    row_sums = indicator @ values.reshape(entry_count, -1)
    totals[sorted_rows[row_starts]] += row_sums.reshape(-1, *totals.shape[1:])
