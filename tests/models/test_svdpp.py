"""Tests of SVD++: its implicit factors, its fold-in, and its advantage over ALS."""

import numpy as np
import pandas as pd

import sparkcf
from sparkcf.data.distributed_matrix import DistributedMatrix
from sparkcf.engine.local import DriverExecutor
from sparkcf.models.factorization.svdpp import update_implicit_factors
from sparkcf.scorers.base import UserBatch
from tests.helpers.blocks import generate_sparse_array, to_block
from tests.helpers.logs import GROUP_COUNT, compute_rmse, generate_planted_ratings, to_pandas


def test_update_implicit_factors_repeated_converges_to_ridge_solution():
    penalty = 0.5
    dense = generate_sparse_array(0, (30, 12), 0.4)
    dense[4] = 0
    user_factors = np.random.default_rng(1).normal(size=(30, 3)).astype(np.float32)
    blocks = DriverExecutor(2).parallelize([to_block(dense[:11]), to_block(dense[11:], start=11)])
    ratings = DistributedMatrix(blocks, dense.shape, 2)

    actual = np.zeros((12, 3), np.float32)
    for _ in range(12):
        actual = update_implicit_factors(ratings, user_factors, actual, penalty)

    is_rated = dense > 0
    indicator = is_rated / np.sqrt(np.maximum(is_rated.sum(axis=1, keepdims=True), 1))
    expected = np.linalg.solve(indicator.T @ indicator + penalty * np.eye(12), indicator.T @ user_factors)
    assert np.allclose(actual, expected, atol=1e-3)


def test_fold_in_trained_users_reproduces_their_factors(parquet):
    model = sparkcf.train(parquet(generate_planted_ratings()), "svdpp", settings={"blocks": 1}).fitted_model
    (events,) = model.history.collect(lambda block: block)
    users = UserBatch.from_block(events, model.feedback_rules)
    assert np.allclose(model.scorer.fold_in(users), model.scorer.user_factors, atol=1e-3)


def test_svdpp_with_uninformative_rating_values_has_lower_rmse_than_als(parquet):
    """Forty additional users give 3.5 to six items of their group, so only the set of rated items shows the group."""
    cells = pd.MultiIndex.from_product([range(240, 280), range(80)], names=["user", "item"]).to_frame(index=False)
    is_in_group = cells.user % GROUP_COUNT == cells.item % GROUP_COUNT
    neutral_ratings = cells[is_in_group & (cells.item < 24)].assign(rating=3.5)
    train_path = parquet(pd.concat([generate_planted_ratings(), neutral_ratings]))
    test_ratings = cells.assign(rating=np.where(is_in_group, 4.3, 2.0)).query("item >= 24")
    test_path = parquet(test_ratings)

    def compute_test_rmse(algorithm):
        predictions = to_pandas(sparkcf.train(train_path, algorithm).predict(test_path))
        return compute_rmse(predictions.prediction, test_ratings.rating)

    assert compute_test_rmse("svdpp") < 0.85 * compute_test_rmse("als")
