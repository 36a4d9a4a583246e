"""`ease`, against its formulas on a dense matrix."""

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.models.neighborhood import ease
from tests.helpers.logs import to_pandas

ITEM_COUNT = 30
INTERACTIONS = np.random.default_rng(0).random((200, ITEM_COUNT)) < np.linspace(0.1, 0.4, ITEM_COUNT)
# Every user has at least one interaction.
INTERACTIONS[:, -1] |= ~INTERACTIONS.any(axis=1)


def to_events(interactions):
    users, items = np.nonzero(interactions)
    return {"user": users, "item": items}


@pytest.fixture(scope="module")
def events_path(parquet):
    return parquet(to_events(INTERACTIONS))


def fit_weights(events_path, **settings):
    """Return B as a dense array."""
    model = sparkcf.train(events_path, "ease", settings={"ease": settings})
    return model.fitted_model.scorer.weights.toarray()


def test_ease_with_plain_settings_equals_a_ridge_regression_per_item(events_path):
    interactions = INTERACTIONS.astype(float)
    expected = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for item in range(ITEM_COUNT):
        is_other = np.arange(ITEM_COUNT) != item
        design = interactions[:, is_other]
        gram = design.T @ design + 7 * np.eye(ITEM_COUNT - 1)
        expected[is_other, item] = np.linalg.solve(gram, design.T @ interactions[:, item])

    actual = fit_weights(events_path, l2=7, drop=0, xi=0, damping=0)
    assert np.allclose(actual, expected, atol=1e-5)


def test_ease_with_dropout_and_a_relaxed_diagonal_matches_the_dense_formula(events_path, monkeypatch):
    monkeypatch.setattr(ease, "ROW_BATCH_SIZE", 7)
    degrees = INTERACTIONS.sum(axis=1)
    user_weights = degrees**-0.5 / np.average(degrees**-0.5, weights=degrees)
    gram = INTERACTIONS.T @ (user_weights[:, None] * INTERACTIONS)
    penalties = 5 + 0.5 * gram.diagonal()
    inverse = np.linalg.inv(gram + np.diag(penalties))
    bounds = (1 - 0.55) / inverse.diagonal()
    # Both arguments of the maximum apply to some item.
    assert (bounds > penalties).any()
    assert (bounds < penalties).any()
    expected = -inverse * np.maximum(penalties, bounds) * (1 - np.eye(ITEM_COUNT))

    actual = fit_weights(events_path, l2=5, drop=0.5, xi=0.55, damping=0.5)
    assert np.allclose(actual, expected, atol=1e-5)


def test_ease_with_few_neighbors_keeps_the_largest_weights_of_each_row(events_path):
    unpruned = fit_weights(events_path)
    fifth_largest = np.sort(np.abs(unpruned), axis=1)[:, [-5]]
    expected = np.where(np.abs(unpruned) >= fifth_largest, unpruned, 0)
    assert np.array_equal(fit_weights(events_path, neighbours=5), expected)


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_ease_solved_in_groups_recommends_nearly_the_same_items(engine, parquet):
    rng = np.random.default_rng(1)
    item_categories = rng.permutation(240) % 12
    user_categories = np.arange(1200) % 12
    probabilities = np.where(user_categories[:, None] == item_categories, 0.3, 0.002)
    path = parquet(to_events(rng.random(probabilities.shape) < probabilities))

    exact = sparkcf.train(path, "ease")
    grouped = sparkcf.train(path, "ease", settings={"ease": {"whole_items": 2, "group_items": 80}, "engine": engine})

    assert exact.summary["training"]["groups"] == 1
    assert grouped.summary["training"]["groups"] == 6
    expected = to_pandas(exact.recommend(5))
    actual = to_pandas(grouped.recommend(5))
    assert len(pd.merge(expected, actual, on=["user", "item"])) > 0.85 * len(expected)
