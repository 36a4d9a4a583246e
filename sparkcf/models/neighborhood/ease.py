"""`ease`: a linear autoencoder over items, in closed form (Steck, 2019), with dropout and a relaxed diagonal.

With X the positive interactions, user weights w_u ∝ d_u^-damping and the Gram matrix G = Xᵀ diag(w) X:

    λ_j = l2 + drop·G_jj      P = (G + diag λ)⁻¹      m_j = max(λ_j, (1 − ξ)/P_jj)      B = I − P diag(m)

The scores are X B. Each row of B is pruned to its largest weights, since dense scoring is slow.

G is dense too. A large catalog is therefore partitioned into groups of related items (`item_groups`). Each group is
solved together with its context items, and contributes its members' rows of B.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS, MatrixStatistics
from sparkcf.kernels.arrays import Array, Sparse, split_range
from sparkcf.kernels.block import Block
from sparkcf.kernels.hashing import hash_to_uniform
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.neighborhood.item_groups import ItemGroup, group_related_items
from sparkcf.scorers.item_weights import ItemWeightScorer
from sparkcf.settings.base import setting

# One task solves a group. Above this many interactions it receives a sample of the users, which estimates G well.
MAX_INTERACTIONS = 20_000_000
# The default l2 is this multiple of the mean item degree.
L2_PER_ITEM_DEGREE = 5
# The default number of neighbors bounds interactions × neighbors, which is the cost of scoring all users, and
# items × neighbors, which is the model's size.
MAX_SCORING_COST = 1_000_000_000
MAX_WEIGHT_COUNT = 16_000_000
MIN_DEFAULT_NEIGHBORS = 50
MAX_DEFAULT_NEIGHBORS = 1000
# λ_j is at least this fraction of G_jj, which keeps G + diag λ positive definite in float32.
MIN_RELATIVE_PENALTY = 1e-4
MIN_ABSOLUTE_WEIGHT = 1e-7
ROW_BATCH_SIZE = 512


@dataclass(frozen=True)
class EaseSettings:
    """Item-to-item weights that reconstruct each of a user's positive interactions from the others."""

    l2: float | None = setting(
        None,
        f"L2 penalty on the weights. Unset: {L2_PER_ITEM_DEGREE} × the mean number of interactions per item.",
        gt=0,
        tune=(1.0, 3000.0),
    )
    drop: float = setting(
        1.0, "Dropout: an additional penalty proportional to item popularity.", ge=0, tune=(0.05, 4.0)
    )
    xi: float = setting(
        0.5, "ξ, the upper bound on an item's weight on itself. Plain EASE has 0.", ge=0, lt=1, tune=(0.0, 0.8)
    )
    damping: float = setting(
        0.4, "Each user is weighted by degree^−damping. Plain EASE has 0.", ge=0, le=1, tune=(0.0, 1.0)
    )
    neighbours: int | None = setting(
        None,
        f"Number of weights kept per item. Unset: {MIN_DEFAULT_NEIGHBORS} to {MAX_DEFAULT_NEIGHBORS}, by data size.",
        ge=1,
    )
    whole_items: int = setting(
        4096, "Maximum number of items to solve as one system, which takes 4 × items² bytes.", ge=2
    )
    group_items: int = setting(2048, "For a larger catalog, the number of items per group, context included.", ge=4)


def fit_ease(dataset: Dataset, settings: EaseSettings, training: TrainingContext) -> ItemWeightScorer:
    """Solve B for the positive interactions of `dataset`, with one task for each group of items."""
    interactions = dataset.positive_interactions
    statistics = interactions.statistics
    item_count = dataset.items.count
    active_items = np.flatnonzero(statistics.degrees[ITEMS])
    if not len(active_items):
        return ItemWeightScorer(sp.csr_array((item_count, item_count), dtype=np.float32))

    l2 = settings.l2 or float(L2_PER_ITEM_DEGREE * statistics.entry_count / len(active_items))
    neighbor_count = settings.neighbours or _choose_neighbor_count(statistics.entry_count, len(active_items))
    if len(active_items) <= max(settings.whole_items, settings.group_items):
        groups = [ItemGroup(active_items, len(active_items))]
    else:
        groups = group_related_items(interactions, active_items, settings.group_items, training.create_rng("groups"))

    user_scales = np.sqrt(_compute_user_weights(statistics, settings.damping, training.seed)).astype(np.float32)
    by_group = interactions.by_user.map(_split_by_group, groups, user_scales).shuffle(len(groups)).zip_with_index()
    solver = _GroupSolver(l2=l2, drop=settings.drop, xi=settings.xi, neighbor_count=neighbor_count)
    member_rows = sp.vstack(by_group.collect(solver.solve_group, groups, item_count), format="csr")
    weights = _scatter_rows(member_rows, np.concatenate([group.members for group in groups]), item_count)

    training.notes.update(l2=l2, neighbours=neighbor_count, groups=len(groups))
    can_recommend_history = dataset.schema.has_behaviors or not dataset.feedback_rules.seen_indices
    return ItemWeightScorer(weights, self_weight=1.0 if can_recommend_history else 0.0)


def _choose_neighbor_count(interaction_count: int, item_count: int) -> int:
    limit = min(MAX_SCORING_COST / interaction_count, MAX_WEIGHT_COUNT / item_count)
    return int(np.clip(limit, MIN_DEFAULT_NEIGHBORS, MAX_DEFAULT_NEIGHBORS))


def _compute_user_weights(statistics: MatrixStatistics, damping: float, seed: int) -> Array:
    """Return w, with mean 1 over the interactions. Users outside the sample get 0."""
    degrees = statistics.degrees[USERS]
    weights = np.maximum(degrees, 1) ** -damping
    weights *= statistics.entry_count / (weights @ degrees)
    sample_fraction = MAX_INTERACTIONS / statistics.entry_count
    if sample_fraction < 1:
        is_sampled = hash_to_uniform(seed, np.arange(len(degrees))) < sample_fraction
        weights *= is_sampled / sample_fraction
    return weights


def _split_by_group(interactions: Block, groups: list[ItemGroup], user_scales: Array) -> Iterator[tuple[int, Sparse]]:
    """Yield each group's index and its columns of diag(√w) X, without the empty rows."""
    scales = user_scales[interactions.row_slice][interactions.rows]
    by_item = interactions.with_arrays(value=interactions.strengths * scales).filter(scales > 0).to_csr().tocsc()
    for group_index, group in enumerate(groups):
        submatrix = by_item[:, group.items].tocsr()
        yield group_index, submatrix[np.diff(submatrix.indptr) > 0]


def _scatter_rows(rows: Sparse, row_codes: Array, row_count: int) -> Sparse:
    """Return a matrix of `row_count` rows whose row `row_codes[j]` is `rows[j]`. The others are empty."""
    ones = np.ones(len(row_codes), np.float32)
    permutation = sp.csr_array((ones, (row_codes, np.arange(len(row_codes)))), (row_count, len(row_codes)))
    matrix = permutation @ rows
    matrix.sort_indices()
    return matrix


@dataclass(frozen=True, kw_only=True)
class _GroupSolver:
    """The closed-form solution for one group, with every hyperparameter resolved."""

    l2: float
    drop: float
    xi: float
    neighbor_count: int

    def solve_group(self, shard: tuple[int, list[Sparse]], groups: list[ItemGroup], item_count: int) -> Sparse:
        """Return the members' pruned rows of B, with a zero diagonal, as members × `item_count`.

        `shard` holds an index into `groups`, and that group's submatrices from `_split_by_group`.
        """
        group_index, submatrices = shard
        group = groups[group_index]
        inverse, penalties = self._invert_gram(sp.vstack(submatrices, format="csr"))
        column_scales = -np.maximum(penalties, (1 - self.xi) / inverse.diagonal())
        batches = [
            self._prune_rows(_get_off_diagonal_rows(inverse, batch) * column_scales)
            for batch in split_range(group.member_count, ROW_BATCH_SIZE)
        ]
        rows = sp.vstack(batches, format="csr")
        item_codes = group.items[rows.indices].astype(np.int32)
        return sp.csr_array((rows.data, item_codes, rows.indptr), (group.member_count, item_count))

    def _invert_gram(self, interactions: Sparse) -> tuple[Array, Array]:
        """Return P, of which only the lower triangle is valid, and λ."""
        item_count = interactions.shape[1]
        transposed = interactions.T.tocsr()
        gram = np.empty((item_count, item_count), np.float32)
        for batch in split_range(item_count, ROW_BATCH_SIZE):
            (transposed[batch] @ interactions).toarray(out=gram[batch])
        penalties = np.maximum(self.l2 + self.drop * gram.diagonal(), MIN_RELATIVE_PENALTY * gram.diagonal())
        gram[np.diag_indices(item_count)] += penalties
        # LAPACK works in place on the transpose, and fills one triangle: the lower one of `gram`.
        cholesky_factor, _ = lapack.spotrf(gram.T, overwrite_a=True, clean=False)
        inverse, _ = lapack.spotri(cholesky_factor, overwrite_c=True)
        return inverse.T, penalties

    def _prune_rows(self, rows: Array) -> Sparse:
        """Keep the `neighbor_count` weights of largest magnitude in each row."""
        magnitudes = np.abs(rows)
        thresholds: Array | int = 0
        if self.neighbor_count < rows.shape[1]:
            thresholds = np.partition(magnitudes, -self.neighbor_count, axis=1)[:, -self.neighbor_count, None]
        is_kept = magnitudes >= np.maximum(thresholds, MIN_ABSOLUTE_WEIGHT)
        return sp.csr_array(np.where(is_kept, rows, np.float32(0)))


def _get_off_diagonal_rows(lower: Array, rows: slice) -> Array:
    """Return `rows` of the symmetric matrix whose lower triangle is in `lower`, with 0 on the diagonal."""
    diagonal_block = np.tril(lower[rows, rows], -1)
    return np.hstack([lower[rows, : rows.start], diagonal_block + diagonal_block.T, lower[rows.stop :, rows].T])


EASE = Algorithm(EaseSettings, fit_ease)
