"""`bayes`: the row sampler, prediction intervals, cold start and time biases."""

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.data.distributed_matrix import USERS
from sparkcf.kernels.arrays import append_zero_row
from sparkcf.kernels.ridge import DesignMatrix
from sparkcf.kernels.tiles import Tiles
from sparkcf.models.bayes.model import choose_iteration_count
from sparkcf.models.bayes.relaxation import RELAXATION, compute_overrelaxed_sample
from sparkcf.models.bayes.row_sampling import RowConditional, sample_rows
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.blocks import to_block
from tests.helpers.logs import GROUP_COUNT, compute_rmse, generate_planted_ratings, split_randomly, to_pandas

FAST_SETTINGS = {"bayes.rank": 4, "bayes.sweeps": 40}


def generate_gaussian_ratings(user_count=300, item_count=60):
    """Return rank-2 ratings with Gaussian noise, whose std is three times as large for the odd users."""
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((user_count, item_count)) < 0.7)
    user_factors = rng.normal(size=(user_count, 2))
    item_factors = rng.normal(size=(item_count, 2))
    means = (user_factors[users] * item_factors[items]).sum(axis=1)
    noise = rng.normal(0, 0.3 + 0.6 * (users % 2))
    return pd.DataFrame({"user": users, "item": items, "rating": means + noise})


def add_session_biases(ratings):
    """Spread each user's `ratings` over three sessions, days apart, and add a bias of std 0.8 to each session."""
    rng = np.random.default_rng(0)
    sessions = 3 * ratings.user.to_numpy() + rng.integers(0, 3, len(ratings))
    timestamps = (11_000 + 5 * (sessions % 3)) * SECONDS_PER_DAY + rng.integers(0, 500, len(ratings))
    session_biases = rng.normal(0, 0.8, sessions.max() + 1)
    return ratings.assign(timestamp=timestamps, rating=ratings.rating + session_biases[sessions])


@pytest.fixture(scope="module")
def model_and_test_path(parquet):
    train, test = split_randomly(generate_gaussian_ratings())
    return sparkcf.train(parquet(train), "bayes", settings=FAST_SETTINGS), parquet(test)


def test_sample_rows_from_the_posterior_preserves_it_with_negative_autocorrelation():
    """Many users have the same five ratings, and each starts from an exact sample of their common posterior."""
    rng = np.random.default_rng(0)
    user_count = 8000
    noise_precision = 2.0
    item_factors = rng.normal(size=(5, 2)).astype(np.float32)
    ratings = np.float32([1, 2, -1, 3, 1])
    prior_root = np.float32([[1, 0], [0.5, 0.4]])
    prior_mean = np.float32([0.3, -0.2])
    prior_precision = np.linalg.inv(prior_root @ prior_root.T)
    covariance = np.linalg.inv(noise_precision * item_factors.T @ item_factors + prior_precision)
    mean = covariance @ (noise_precision * item_factors.T @ ratings + prior_precision @ prior_mean)
    previous_rows = rng.multivariate_normal(mean, covariance, user_count).astype(np.float32)
    prior_noise = rng.standard_normal(previous_rows.shape, np.float32) @ prior_root.T
    conditional = RowConditional(
        axis=USERS,
        design=DesignMatrix.from_factors(item_factors, prior_root),
        column_biases=append_zero_row(np.zeros(5, np.float32)),
        column_scales=append_zero_row(np.ones(5, np.float32)),
        row_precisions=np.full(user_count, noise_precision, np.float32),
        prior_centers=compute_overrelaxed_sample(prior_mean, previous_rows, prior_noise),
        time_biases={},
        previous_rows=previous_rows,
        seed=1,
        is_exact=True,
    )

    rows, squared_errors, _ = sample_rows(Tiles.from_block(to_block(np.tile(ratings, (user_count, 1)))), conditional)

    covariance_root = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(covariance_root, (rows - mean).T)
    previous_whitened = np.linalg.solve(covariance_root, (previous_rows - mean).T)
    assert np.allclose(whitened.mean(axis=1), 0, atol=0.05)
    assert np.allclose(whitened @ whitened.T / user_count, np.eye(2), atol=0.06)
    assert np.allclose(whitened @ previous_whitened.T / user_count, RELAXATION * np.eye(2), atol=0.06)
    assert np.allclose(squared_errors, ((ratings - rows @ item_factors.T) ** 2).sum(axis=1), rtol=1e-3)


@pytest.mark.parametrize(("settings", "expected_coverage"), [({}, 0.8), ({"predict.interval": 0.5}, 0.5)])
def test_intervals_on_test_ratings_have_the_requested_coverage(settings, expected_coverage, model_and_test_path):
    model, test_path = model_and_test_path

    actual = to_pandas(model.predict(test_path, settings=settings))

    assert actual.prediction.between(actual.low, actual.high).all()
    assert actual.rating.between(actual.low, actual.high).mean() == pytest.approx(expected_coverage, abs=0.05)


def test_intervals_of_noisy_and_unknown_users_are_wider(model_and_test_path, parquet):
    model, test_path = model_and_test_path

    known = to_pandas(model.predict(test_path))
    unknown = to_pandas(model.predict(parquet({"user": [999], "item": [0]})))

    low_noise_width, high_noise_width = (known.high - known.low).groupby(known.user % 2).mean()
    assert high_noise_width > 1.5 * low_noise_width
    assert (unknown.high - unknown.low)[0] > high_noise_width


@pytest.mark.parametrize("column", ["user", "item"])
def test_predict_for_an_id_with_only_attributes_uses_them(column, parquet):
    ratings = generate_planted_ratings()
    ids = np.arange(ratings[column].max() + 1)
    is_cold = ratings[column].isin(ids[-8:])
    attributes_path = parquet({column: ids, "group": [f"group {group}" for group in ids % GROUP_COUNT]})
    train_path = parquet(ratings[~is_cold])
    test_path = parquet(ratings[is_cold].sample(100, random_state=0))
    model = sparkcf.train(train_path, "bayes", settings=FAST_SETTINGS, **{f"{column}s": attributes_path})
    model_without_attributes = sparkcf.train(train_path, "bayes", settings=FAST_SETTINGS)

    actual = to_pandas(model.predict(test_path))
    baseline = to_pandas(model_without_attributes.predict(test_path))

    assert set(actual.source) == {"model"}
    assert set(baseline.source) == {"fallback"}
    assert compute_rmse(actual.prediction, actual.rating) < 0.6 * compute_rmse(baseline.prediction, baseline.rating)


def test_time_biases_with_session_effects_lower_rmse_only_within_sessions(parquet):
    train, test = split_randomly(add_session_biases(generate_gaussian_ratings()))
    train_path = parquet(train)
    model = sparkcf.train(train_path, "bayes", settings=FAST_SETTINGS)
    model_without_time = sparkcf.train(train_path, "bayes", settings=FAST_SETTINGS | {"bayes.time_cells": 0})

    def compute_test_rmse(model, pairs):
        return compute_rmse(to_pandas(model.predict(parquet(pairs))).prediction, test.rating)

    baseline_rmse = compute_test_rmse(model_without_time, test)
    assert compute_test_rmse(model, test) < 0.82 * baseline_rmse
    # A pair with no timestamp, or from a later day, belongs to no session.
    for pairs in (test.drop(columns="timestamp"), test.assign(timestamp=test.timestamp + 400 * SECONDS_PER_DAY)):
        assert compute_test_rmse(model, pairs) == pytest.approx(baseline_rmse, rel=0.06)


def test_time_biases_over_budget_drop_the_finest_levels(parquet):
    ratings = add_session_biases(generate_gaussian_ratings(user_count=40))
    user_day_count = len(ratings.groupby(["user", ratings.timestamp // SECONDS_PER_DAY]))

    model = sparkcf.train(parquet(ratings), "bayes", settings={"bayes.sweeps": 2, "bayes.time_cells": user_day_count})

    actual = [(level.bin_seconds, len(level.keys)) for level in model.fitted_model.scorer.time_biases]
    assert actual == [(SECONDS_PER_DAY, user_day_count)]


def test_default_iteration_count_decreases_with_the_rating_count():
    iteration_counts = [choose_iteration_count(10**exponent) for exponent in range(3, 10)]

    assert iteration_counts == sorted(iteration_counts, reverse=True)
    assert choose_iteration_count(10**5) == 150
    assert 35 <= choose_iteration_count(10**7) <= 45
    assert iteration_counts[-1] >= 20


def test_bayes_with_sweeps_unset_runs_the_default_iteration_count(parquet):
    model = sparkcf.train(parquet(generate_planted_ratings(20, 12)), "bayes", settings={"bayes.rank": 2})

    notes = model.summary["training"]
    assert notes["sweeps"] == len(notes["curve"]) == 150
