"""`elmcf`: a regression for each item by an extreme learning machine (ELM; Chen and Li).

1. Impute the missing ratings, giving the filled matrix F (`imputer`).
2. Item i's ELM predicts column i from the other columns. Its hidden layer is H_i = tanh(F_{−i} A + b), with random
   input weights A and biases b.
3. Its output weights β_i are the ridge solution of H_i β = r_i − anchor_i, over the users who rated i.

All ELMs share A and b, so F is projected once and the item's own column is then subtracted:

    r̂_ui = anchor_ui + tanh(F_u A − F_ui a_i + b) · β_i

The anchor is the imputed value or the item's mean. The penalty shrinks an item with few ratings toward it.
conf/papers/elmcf.toml gives the published method.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix
from sparkcf.data.feedback import FeedbackRules
from sparkcf.engine.base import identity
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, append_zero_row, split_range
from sparkcf.kernels.block import Block
from sparkcf.kernels.ridge import MIN_PENALTY, solve_ridge
from sparkcf.kernels.tiles import Tiles
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.elmcf.imputer import Imputer
from sparkcf.models.factorization.first_stage import define_candidates_setting, fit_first_stage
from sparkcf.models.neighborhood.neighbor_pool import NeighborPool, NeighborPoolSettings
from sparkcf.models.neighborhood.residuals import build_residual_matrix, build_zero_scorer, compute_item_means
from sparkcf.models.neighborhood.search import MAX_NEIGHBORS
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.two_stage import RerankingScorer
from sparkcf.settings.base import setting

# Training on whole filled columns is quadratic, so above this many cells it uses evenly spaced users.
MAX_FILLED_CELLS = 10_000_000
# The scale of F A is at least this fraction of the standard deviation that independent ratings would give it.
MIN_RELATIVE_PROJECTION_STD = 0.05
# The size of the Gram matrices that the driver receives at a time.
GRAM_BATCH_BYTES = 16 << 20
FLOAT32_BYTES = 4
PAIR_BATCH_SIZE = 2048


@dataclass(frozen=True)
class ElmcfSettings(NeighborPoolSettings):
    """An extreme learning machine (ELM) for each item, on imputed ratings."""

    hidden_units: int = setting(80, "Number of hidden units per ELM.", ge=1, le=1024, tune=(20, 200))
    ridge: float = setting(1000.0, "L2 penalty on each ELM's output weights.", ge=0, tune=(10.0, 5000.0))
    fill: Literal["als", "knn"] = setting("als", "Impute missing ratings by `als`, or from the nearest users.")
    neighbours: int = setting(30, "Number of nearest users for `knn` imputation.", ge=1, le=MAX_NEIGHBORS)
    anchor: Literal["fill", "mean"] = setting(
        "fill", "An ELM predicts the residual from the imputed value, or from the item's mean."
    )
    targets: Literal["observed", "filled"] = setting(
        "observed", "Train on an item's observed ratings, or on its whole filled column."
    )
    candidates: int = define_candidates_setting(50)


@stored("extreme_machines")
@dataclass(frozen=True)
class ElmScorer(RerankingScorer):
    """The ELMs of all items."""

    imputer: Imputer = field(metadata={"stored_name": "fill"})
    input_weights: Array = field(metadata={"stored_name": "projection"})
    """A, as items × hidden units."""
    hidden_biases: Array = field(metadata={"stored_name": "bias"})
    """b."""
    item_means: Array | None = field(metadata={"stored_name": "means"})
    """The anchors, or None if the anchor is the imputed value."""
    output_weights: Array = field(metadata={"stored_name": "weights"})
    """β, as items × hidden units."""

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of `pairs`, whose rows index `users`."""
        preactivations, imputed, filled = self.imputer.project(users, pairs, self.input_weights)
        preactivations += self.hidden_biases
        scores = imputed if self.item_means is None else self.item_means[pairs.items]
        for batch in split_range(len(pairs), PAIR_BATCH_SIZE):
            items = pairs.items[batch]
            hidden = _compute_hidden_layer(
                preactivations.take(pairs.rows[batch], axis=0), filled[batch], self.input_weights.take(items, axis=0)
            )
            scores[batch] += np.einsum("nk,nk->n", hidden, self.output_weights.take(items, axis=0))
        return scores


def _compute_hidden_layer(preactivations: Array, filled: Array, item_input_weights: Array) -> Array:
    """Overwrite `preactivations`, F_u A + b, with tanh(F_u A + b − F_ui a_i), and return it."""
    preactivations -= filled[..., None] * item_input_weights
    return np.tanh(preactivations, out=preactivations)


def fit_elmcf(dataset: Dataset, settings: ElmcfSettings, training: TrainingContext) -> ElmScorer:
    """Run steps 1 to 3 on the ratings of `dataset`."""
    ratings = dataset.ratings
    item_count = dataset.items.count
    if settings.fill == "als":
        first_stage = training.fit("als", dataset)
        imputer = Imputer(first_stage)
    else:
        first_stage = fit_first_stage(dataset, training)
        imputer = _fit_knn_imputer(dataset, settings, training)
    item_means = compute_item_means(ratings).astype(np.float32) if settings.anchor == "mean" else None
    user_stride = None
    if settings.targets == "filled":
        user_stride = math.ceil(dataset.users.count * item_count / MAX_FILLED_CELLS)

    rng = training.create_rng("machines")
    input_weights = rng.standard_normal((item_count, settings.hidden_units), np.float32)
    blocks = dataset.events.map(
        _build_training_block,
        feedback_rules=dataset.feedback_rules,
        imputer=imputer,
        input_weights=input_weights,
        item_means=item_means,
        user_stride=user_stride,
    ).cache()
    projected = blocks.stack(lambda block: block.projected)
    # F A is scaled and centered over the users, so that no hidden unit is saturated or linear.
    min_std = MIN_RELATIVE_PROJECTION_STD * ratings.statistics.std * item_count**0.5
    std = max(float(projected.std(axis=0).mean()), min_std)
    input_weights = input_weights / std
    projected = projected / std
    hidden_biases = (rng.uniform(-1, 1, settings.hidden_units) - projected.mean(axis=0, dtype=float)).astype(np.float32)

    cells = replace(ratings, by_user=blocks.map(lambda block: block.cells))
    return ElmScorer(
        first_stage=first_stage,
        candidate_count=settings.candidates,
        imputer=imputer,
        input_weights=input_weights,
        hidden_biases=hidden_biases,
        item_means=item_means,
        output_weights=_solve_output_weights(cells, projected + hidden_biases, input_weights, settings.ridge),
    )


def _fit_knn_imputer(dataset: Dataset, settings: ElmcfSettings, training: TrainingContext) -> Imputer:
    baseline = training.fit("baseline", dataset)
    raw_ratings = build_residual_matrix(dataset, build_zero_scorer(dataset.items.count))
    pool = NeighborPool.from_residuals(raw_ratings, settings.select_pool_users(dataset.ratings))
    return Imputer(baseline, pool, settings.neighbours)


class _TrainingBlock(NamedTuple):
    """The training data of one block of users."""

    projected: Array
    """F A, as users × hidden units."""
    cells: Block
    """The cells to train on. The values are F_ui, and the array `target` is F_ui − anchor_ui."""


def _build_training_block(
    events: Block,
    *,
    feedback_rules: FeedbackRules,
    imputer: Imputer,
    input_weights: Array,
    item_means: Array | None,
    user_stride: int | None,
) -> _TrainingBlock:
    """Select the observed cells or, with a `user_stride`, all cells of the users whose code is a multiple of it."""
    users = UserBatch.from_block(events, feedback_rules)
    cells = users.ratings
    if user_stride:
        degrees = np.where(users.codes % user_stride == 0, cells.column_count, 0)
        columns = np.tile(np.arange(cells.column_count, dtype=np.int32), np.count_nonzero(degrees))
        cells = replace(cells, indptr=np.r_[0, np.cumsum(degrees)], columns=columns, arrays={})
    projected, imputed, filled = imputer.project(users, Pairs.from_block(cells), input_weights)
    anchors = imputed if item_means is None else item_means[cells.columns]
    return _TrainingBlock(projected, cells.with_arrays(value=filled, target=filled - anchors))


class _NormalEquations(NamedTuple):
    """Some items' equations, before the penalty is added."""

    items: Array
    grams: Array | None
    """Each item's HᵀH, or None if the executor has already solved the equations."""
    vectors: Array
    """Each item's Hᵀr, or its β if `grams` is None."""


def _solve_output_weights(cells: DistributedMatrix, preactivations: Array, input_weights: Array, ridge: float) -> Array:
    """Step 3: the executors build each item's normal equations, and the driver solves them in batches."""
    unit_count = input_weights.shape[1]
    sends_gram = cells.statistics.degrees[ITEMS] >= unit_count
    batch_indices = np.cumsum(sends_gram) * FLOAT32_BYTES * unit_count**2 // GRAM_BATCH_BYTES
    batches = cells.by_item.map(
        _build_normal_equations,
        preactivations=append_zero_row(preactivations),
        input_weights=input_weights,
        ridge=ridge,
        batch_indices=batch_indices,
    ).shuffle(int(batch_indices[-1]) + 1)

    output_weights = np.zeros(input_weights.shape, np.float32)
    penalty = max(ridge, MIN_PENALTY) * np.eye(unit_count)
    for batch in batches.stream(identity):
        for items, grams, vectors in batch:
            if grams is None:
                output_weights[items] = vectors
            else:
                output_weights[items] = np.linalg.solve(grams + penalty, vectors[..., None])[..., 0]
    return output_weights


def _build_normal_equations(
    by_item: Block, *, preactivations: Array, input_weights: Array, ridge: float, batch_indices: Array
) -> Iterator[tuple[int, _NormalEquations]]:
    """Yield a block's equations, each with the index of the driver's batch that solves it.

    For an item with fewer ratings than hidden units, HᵀH is larger than H, so it is solved here instead.
    """
    for tile in Tiles.from_block(by_item).tiles:
        items = tile.rows + by_item.start
        # Items × ratings × hidden units.
        hidden = _compute_hidden_layer(
            preactivations.take(tile.columns, axis=0), tile.values, input_weights[items, None]
        )
        targets = tile.arrays["target"]
        sends_gram = tile.row_degrees >= hidden.shape[2]
        if not sends_gram.all():
            solutions = solve_ridge(hidden[~sends_gram], targets[~sends_gram], ridge)
            yield int(batch_indices[items[0]]), _NormalEquations(items[~sends_gram], None, solutions)
        for batch_index in np.unique(batch_indices[items[sends_gram]]):
            in_batch = sends_gram & (batch_indices[items] == batch_index)
            batch_hidden = hidden if in_batch.all() else hidden[in_batch]  # Avoids a copy in the usual case.
            grams = batch_hidden.transpose(0, 2, 1) @ batch_hidden
            moments = (targets[in_batch, None] @ batch_hidden)[:, 0]
            yield int(batch_index), _NormalEquations(items[in_batch], grams, moments)


ELMCF = Algorithm(ElmcfSettings, fit_elmcf, needs_ratings=True)
