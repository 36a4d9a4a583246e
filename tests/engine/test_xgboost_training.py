"""XGBoost training on shards: early stopping, determinism and edge cases."""

import numpy as np
import pytest

from sparkcf.engine import xgboost_training
from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.spark.executor import SparkExecutor
from sparkcf.engine.xgboost_training import EARLY_STOPPING_ROUNDS, TrainingExamples, train_xgboost

KEY_COUNT = 200
ROWS_PER_KEY = 8
MAX_TREES = 150
VALIDATION_FRACTION = 0.2
SEED = 0
DRIVER_EXECUTOR = DriverExecutor(1)
REGRESSION_PARAMS = {"objective": "reg:squarederror", "max_depth": 3, "eta": 0.5}
RANKING_PARAMS = {"objective": "rank:ndcg", "max_depth": 3, "eta": 0.5}

parametrize_objective = pytest.mark.parametrize(
    "params", [REGRESSION_PARAMS, RANKING_PARAMS], ids=["regression", "ranking"]
)


def generate_examples(seed=0):
    """Return examples whose label depends on feature 0. Feature 1 is noise with missing values, and 2 is noise."""
    rng = np.random.default_rng(seed)
    row_count = KEY_COUNT * ROWS_PER_KEY
    features = rng.standard_normal((row_count, 3), np.float32)
    features[rng.random(row_count) < 0.2, 1] = np.nan
    labels = features[:, 0] + rng.normal(0, 0.7, row_count) > 0.8
    return TrainingExamples(features, labels.astype(np.float32), np.repeat(np.arange(KEY_COUNT), ROWS_PER_KEY))


def shard_by_keys(executor, examples, keys_by_shard):
    """Return one shard per array in `keys_by_shard`, with the rows of those keys in that order."""
    rows_by_key = np.arange(KEY_COUNT * ROWS_PER_KEY).reshape(KEY_COUNT, ROWS_PER_KEY)
    return executor.parallelize([examples.take(rows_by_key[keys].ravel()) for keys in keys_by_shard])


def train_with_early_stopping(shards, params):
    return train_xgboost(shards, params, max_trees=MAX_TREES, seed=SEED, validation_fraction=VALIDATION_FRACTION)


@parametrize_objective
def test_train_xgboost_stops_early_and_learns_informative_feature(params):
    trees = train_with_early_stopping(DRIVER_EXECUTOR.parallelize([generate_examples()]), params)
    test_features = generate_examples(seed=1).features
    assert trees.tree_count < MAX_TREES - EARLY_STOPPING_ROUNDS
    assert trees.get_feature_importances()[0] > 0.6
    assert np.corrcoef(trees.predict(test_features), test_features[:, 0])[0, 1] > 0.7


@parametrize_objective
def test_train_xgboost_is_independent_of_row_order_and_worker_count(params, spark_executor):
    examples = generate_examples()
    test_features = generate_examples(seed=1).features
    expected = train_with_early_stopping(DRIVER_EXECUTOR.parallelize([examples]), params)

    keys = np.random.default_rng(0).permutation(KEY_COUNT)
    is_validation = examples.get_validation_mask(VALIDATION_FRACTION, SEED)[::ROWS_PER_KEY][keys]
    validation_keys = keys[is_validation]
    training_keys = keys[~is_validation]
    layouts = [
        (DRIVER_EXECUTOR, [keys[:0], keys[:70], keys[70:]]),
        (spark_executor, [keys[:70], keys[:0], keys[70:150], keys[150:]]),
        # The first worker has no validation rows.
        (spark_executor, [training_keys[:50], np.r_[validation_keys, training_keys[50:]]]),
        # The first worker has only validation rows.
        (spark_executor, [validation_keys, training_keys]),
    ]
    for executor, keys_by_shard in layouts:
        actual = train_with_early_stopping(shard_by_keys(executor, examples, keys_by_shard), params)
        assert actual.tree_count == expected.tree_count
        assert np.allclose(actual.predict(test_features), expected.predict(test_features), atol=1e-4)


def test_train_xgboost_without_barrier_support_trains_on_sample(spark_executor, monkeypatch):
    monkeypatch.setattr(SparkExecutor, "supports_barrier", False)
    monkeypatch.setattr(xgboost_training, "MAX_SINGLE_TASK_ROWS", KEY_COUNT * ROWS_PER_KEY // 2)
    examples = generate_examples()
    spark_shards = shard_by_keys(spark_executor, examples, np.split(np.arange(KEY_COUNT), [90]))
    sampled_shards = DRIVER_EXECUTOR.parallelize([examples.sample(0.5, SEED)])

    actual = train_xgboost(spark_shards, REGRESSION_PARAMS, max_trees=5, seed=SEED)
    expected = train_xgboost(sampled_shards, REGRESSION_PARAMS, max_trees=5, seed=SEED)
    assert np.allclose(actual.predict(examples.features), expected.predict(examples.features), atol=1e-4)


def test_train_xgboost_distinguishes_long_tail_from_missing_values():
    rng = np.random.default_rng(0)
    row_count = 2000
    is_missing = rng.random((row_count, 1)) < 0.5
    features = np.where(is_missing, np.nan, rng.lognormal(0, 4, (row_count, 1))).astype(np.float32)
    examples = TrainingExamples(features, is_missing[:, 0].astype(np.float32), np.arange(row_count))
    trees = train_xgboost(DRIVER_EXECUTOR.parallelize([examples]), REGRESSION_PARAMS, max_trees=20, seed=SEED)
    assert np.allclose(trees.predict(features), examples.labels, atol=0.01)


def test_train_xgboost_with_one_row_predicts_its_label():
    example = generate_examples().take(np.arange(1))
    shards = DRIVER_EXECUTOR.parallelize([example])
    trees = train_xgboost(shards, REGRESSION_PARAMS, max_trees=3, seed=SEED, validation_fraction=VALIDATION_FRACTION)
    assert np.allclose(trees.predict(example.features), example.labels, atol=0.01)
    assert trees.predict(example.features[:0]).shape == (0,)
