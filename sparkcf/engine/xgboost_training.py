"""Distributed XGBoost training on shards of NumPy arrays, with one worker per task slot of the executor."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
lazy import xgboost

from sparkcf.engine.base import Shards
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.binning import compute_bin_edges, quantize_features
from sparkcf.kernels.hashing import SeedOffset, hash_to_uniform
from sparkcf.progress import logger

BIN_COUNT = 64
# More than BIN_COUNT, so that XGBoost's own histograms keep every quantized value distinct.
XGBOOST_MAX_BIN = 4 * BIN_COUNT
BINNING_SAMPLE_ROWS = 50_000
# The number of rows to sample when barrier stages are unavailable and a single task trains.
MAX_SINGLE_TASK_ROWS = 2_000_000
EARLY_STOPPING_ROUNDS = 20
# Avoids a division by zero for trees without splits.
MIN_TOTAL_GAIN = 1e-30


@dataclass(frozen=True)
class TrainingExamples:
    """Labeled feature rows for XGBoost."""

    features: Array
    """Shape (rows, features). NaN is a missing value."""
    labels: Array
    """Shape (rows,)."""
    keys: Array
    """Shape (rows,). Rows with one key are sampled together. For ranking they are adjacent and form one query."""
    is_validation: bool | None = None
    """Whether all of these rows are validation rows, or none. If None, a hash of the key decides for each row."""

    def take(self, rows: Array) -> TrainingExamples:
        """Return the examples that `rows` selects, as indices or as a boolean mask."""
        return TrainingExamples(self.features[rows], self.labels[rows], self.keys[rows], self.is_validation)

    def sample(self, fraction: float, seed: int) -> TrainingExamples:
        """Return the rows of about `fraction` of the keys, selected by a hash of the key and `seed`."""
        if fraction >= 1:
            return self
        return self.take(hash_to_uniform(seed, self.keys) < fraction)

    def get_validation_mask(self, validation_fraction: float, seed: int) -> Array:
        """Return the mask of the rows that `train_xgboost` holds out, given this `validation_fraction` and `seed`."""
        if self.is_validation is not None:
            return np.full(len(self.keys), self.is_validation and validation_fraction > 0)
        return hash_to_uniform(seed + SeedOffset.EARLY_STOPPING, self.keys) < validation_fraction


@dataclass(frozen=True)
class BoostedTrees:
    """A trained XGBoost model."""

    booster: bytes
    """The booster in XGBoost's UBJSON format."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Omits the cached `_loaded_booster`.
        return BoostedTrees, (self.booster,)

    @cached_property
    def _loaded_booster(self) -> xgboost.Booster:
        return xgboost.Booster({"nthread": 1}, model_file=bytearray(self.booster))

    @property
    def tree_count(self) -> int:
        """The number of boosting rounds."""
        return self._loaded_booster.num_boosted_rounds()

    def predict(self, features: Array) -> Array:
        """Return the margin, before any link function, for each row of `features`, shape (rows, features)."""
        if not len(features):
            return np.zeros(0, np.float32)
        return self._loaded_booster.inplace_predict(features, predict_type="margin")

    def get_feature_importances(self) -> Array:
        """Return each feature's fraction of the total gain, shape (features,)."""
        gains = np.zeros(self._loaded_booster.num_features())
        for feature_name, gain in self._loaded_booster.get_score(importance_type="total_gain").items():
            gains[int(feature_name.removeprefix("f"))] = gain
        return gains / max(gains.sum(), MIN_TOTAL_GAIN)


class _ShardSummary(NamedTuple):
    """What the driver needs to know about one shard of examples before training."""

    sampled_features: Array
    row_count: int
    validation_row_count: int


def train_xgboost(
    examples: Shards[TrainingExamples],
    params: dict[str, Any],
    max_trees: int,
    seed: int,
    validation_fraction: float = 0.0,
) -> BoostedTrees:
    """Train gradient-boosted trees on the executor that holds `examples`.

    Features are first quantized to fixed bin edges, and XGBoost never subsamples rows, so neither the row order nor
    the number of workers changes the trees. Every split lies on a bin edge, so prediction needs no quantization.

    Args:
        examples: The training and validation rows.
        params: XGBoost's parameters, including `objective`.
        max_trees: The maximum number of boosting rounds.
        seed: The seed for XGBoost, for sampling and for the validation split.
        validation_fraction: The fraction of the keys to hold out for early stopping. Early stopping is disabled if
            this is 0, or if the training set or the validation set would be empty.
    """
    executor = examples.executor
    examples = examples.cache()
    row_count = examples.sum(lambda shard: len(shard.labels))
    if not executor.supports_barrier:
        sample_fraction = min(1.0, MAX_SINGLE_TASK_ROWS / row_count)
        logger.info(
            "dynamic allocation disables barrier stages: XGBoost trains in one task, on %.0f%% of the rows",
            sample_fraction * 100,
        )
        examples = examples.map(TrainingExamples.sample, sample_fraction, seed)
        row_count = int(row_count * sample_fraction)

    summaries = examples.collect(_summarize_shard, BINNING_SAMPLE_ROWS / row_count, validation_fraction, seed)
    bin_edges = compute_bin_edges(np.concatenate([summary.sampled_features for summary in summaries]), BIN_COUNT)
    nonempty_indices = [index for index, summary in enumerate(summaries) if summary.row_count]
    validation_row_count = sum(summary.validation_row_count for summary in summaries)
    if not 0 < validation_row_count < row_count:
        validation_fraction = 0.0

    train_on_worker = partial(
        _train_on_worker,
        params={**params, "tree_method": "hist", "max_bin": XGBOOST_MAX_BIN, "seed": seed, "verbosity": 0},
        max_trees=max_trees,
        validation_fraction=validation_fraction,
        seed=seed,
    )
    quantized_examples = examples.map(_quantize_examples, bin_edges)
    return BoostedTrees(executor.run_collective(quantized_examples, train_on_worker, nonempty_indices))


def _summarize_shard(
    shard: TrainingExamples, sample_fraction: float, validation_fraction: float, seed: int
) -> _ShardSummary:
    return _ShardSummary(
        sampled_features=shard.sample(sample_fraction, seed).features,
        row_count=len(shard.labels),
        validation_row_count=int(shard.get_validation_mask(validation_fraction, seed).sum()),
    )


def _quantize_examples(shard: TrainingExamples, bin_edges: list[Array]) -> TrainingExamples:
    return replace(shard, features=quantize_features(shard.features, bin_edges))


def _train_on_worker(
    shards: list[TrainingExamples],
    thread_count: int,
    *,
    params: dict[str, Any],
    max_trees: int,
    validation_fraction: float,
    seed: int,
) -> bytes:
    """Train on this worker's `shards`, as one member of the collective, and return the serialized booster."""

    def select_rows(*, is_validation: bool) -> list[TrainingExamples]:
        return [shard.take(shard.get_validation_mask(validation_fraction, seed) == is_validation) for shard in shards]

    training_matrix = _build_dmatrix(select_rows(is_validation=False), params, thread_count)
    validation_sets = []
    callbacks = []
    if validation_fraction:
        validation_matrix = _build_dmatrix(select_rows(is_validation=True), params, thread_count, training_matrix)
        validation_sets.append((validation_matrix, "validation"))
        callbacks.append(xgboost.callback.EarlyStopping(rounds=EARLY_STOPPING_ROUNDS, save_best=True))
    booster = xgboost.train(
        params={**params, "nthread": thread_count},
        dtrain=training_matrix,
        num_boost_round=max_trees,
        evals=validation_sets,
        callbacks=callbacks,
        verbose_eval=False,
    )
    return bytes(booster.save_raw("ubj"))


def _build_dmatrix(
    shards: list[TrainingExamples], params: dict[str, Any], thread_count: int, reference: xgboost.DMatrix | None = None
) -> xgboost.DMatrix:
    """Concatenate `shards` into one XGBoost matrix, which reuses the bins of `reference` if there is one."""
    features = np.concatenate([shard.features for shard in shards])
    labels = np.concatenate([shard.labels for shard in shards])
    query_ids = None
    if params["objective"].startswith("rank:"):
        keys = np.concatenate([shard.keys for shard in shards])
        starts_query = np.diff(keys, prepend=keys[:1]) != 0
        query_ids = np.cumsum(starts_query)
    return xgboost.QuantileDMatrix(
        data=features, label=labels, qid=query_ids, ref=reference, max_bin=params["max_bin"], nthread=thread_count
    )
