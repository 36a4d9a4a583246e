"""Partition a large catalog into overlapping groups of related items, which `ease` solves independently.

With X the positive interactions and D_u and D_i the degrees, the affinity of items is D_i^-½ Xᵀ D_u⁻¹ X D_i^-½.
Items are embedded by its truncated SVD and bisected recursively. Each partition is then extended with the other
items that have the highest affinity to it.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from sparkcf.data.distributed_matrix import ITEMS, USERS, DistributedMatrix
from sparkcf.kernels.arrays import Array, Sparse, normalize_rows
from sparkcf.kernels.block import Block
from sparkcf.kernels.svd import compute_gram_matrix, compute_truncated_svd

EMBEDDING_RANK = 48
SVD_ITERATIONS = 2
TWO_MEANS_ITERATIONS = 8


@dataclass(frozen=True)
class ItemGroup:
    """Items that are solved together. An item is a member of one group, and may be context in any other."""

    items: Array
    """The codes of the members, followed by those of the context items."""
    member_count: int

    @property
    def members(self) -> Array:
        """The codes of the members."""
        return self.items[: self.member_count]


def group_related_items(
    interactions: DistributedMatrix, items: Array, group_size: int, rng: np.random.Generator
) -> list[ItemGroup]:
    """Partition `items` into groups.

    Args:
        interactions: X, users × items.
        items: The codes of the items to partition.
        group_size: The maximum number of items in a group. At most half of that are members.
        rng: Initializes the SVD.
    """
    item_count = interactions.shape[ITEMS]
    user_scales = _compute_degree_scales(interactions.statistics.degrees[USERS])
    item_scales = _compute_degree_scales(interactions.statistics.degrees[ITEMS])
    embeddings = _embed_items(interactions, user_scales, item_scales, rng)
    partitions = _partition_items(items, embeddings, group_size // 2)

    member_codes = np.concatenate(partitions)
    group_indices = np.repeat(np.arange(len(partitions)), [len(members) for members in partitions])
    membership = sp.csr_array((item_scales[member_codes], (member_codes, group_indices)), (item_count, len(partitions)))
    cooccurrences = sp.csc_array(interactions.by_user.sum(_multiply_by_gram, membership, user_scales))

    groups = []
    for group_index, members in enumerate(partitions):
        affinities = cooccurrences[:, [group_index]].toarray()[:, 0] * item_scales
        affinities[members] = 0
        context_count = min(group_size - len(members), int((affinities > 0).sum()))
        context_items = np.argsort(-affinities, kind="stable")[:context_count]
        groups.append(ItemGroup(np.r_[members, context_items], len(members)))
    return groups


def _compute_degree_scales(degrees: Array) -> Array:
    return (np.maximum(degrees, 1) ** -0.5).astype(np.float32)


def _embed_items(
    interactions: DistributedMatrix, user_scales: Array, item_scales: Array, rng: np.random.Generator
) -> Array:
    """Return a unit vector for each item, from the truncated SVD of the affinity matrix."""

    def multiply_by_affinity(dense: Array) -> Array:
        scales = item_scales[:, None]
        return scales * interactions.by_user.sum(_multiply_by_gram, scales * dense, user_scales)

    initial = rng.standard_normal((len(item_scales), EMBEDDING_RANK), np.float32)
    # The matrix is symmetric, so one function multiplies by it and by its transpose.
    _, singular_values, vectors = compute_truncated_svd(
        multiply_by_affinity, multiply_by_affinity, initial, SVD_ITERATIONS
    )
    return normalize_rows(vectors * singular_values)


def _multiply_by_gram(interactions: Block, right: Array | Sparse, user_scales: Array) -> Array | Sparse:
    """Return a block's term of Xᵀ D_u⁻¹ X · `right`."""
    scaled = interactions.to_csr(interactions.strengths * user_scales[interactions.row_slice][interactions.rows])
    return scaled.T @ (scaled @ right)


def _partition_items(items: Array, embeddings: Array, max_size: int) -> list[Array]:
    """Bisect `items` recursively into sorted partitions of nearly equal size, none larger than `max_size`."""
    pending = [items]
    partitions = []
    while pending:
        subset = pending.pop()
        partition_count = math.ceil(len(subset) / max_size)
        if partition_count == 1:
            partitions.append(np.sort(subset))
        else:
            left_size = len(subset) * (partition_count // 2) // partition_count
            pending += [subset[indices] for indices in _bisect_points(embeddings[subset], left_size)]
    return partitions


def _bisect_points(points: Array, left_size: int) -> list[Array]:
    """Split the indices of `points` into `left_size` and the rest.

    The split along the first principal component cuts through clusters, so iterations of 2-means refine it.
    """
    centered = points - points.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(compute_gram_matrix(centered))
    projections = centered @ eigenvectors[:, -1]
    # An eigenvector's sign is arbitrary, so the largest projection is made positive.
    order = np.argsort(projections * np.sign(projections[np.abs(projections).argmax()]), kind="stable")
    for _ in range(TWO_MEANS_ITERATIONS):
        left_centroid = centered[order[:left_size]].mean(axis=0)
        order = np.argsort(-centered @ left_centroid, kind="stable")
    return np.split(order, [left_size])
