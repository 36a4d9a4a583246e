"""The ranker on datasets that are large enough to train a reranker, and its components."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import sparkcf
from sparkcf.engine import xgboost_training
from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.spark.executor import SparkExecutor
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.entry_arrays import TIMESTAMP_KEY
from sparkcf.models.ranker import model as ranker_model
from sparkcf.models.ranker.cooccurrence import ItemCooccurrence
from sparkcf.models.ranker.holdout import LastEventsHoldout
from sparkcf.models.ranker.linear import LinearRanker
from sparkcf.scorers.base import Pairs
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.blocks import generate_sparse_array, to_block
from tests.helpers.logs import CATEGORY_COUNT, GROUP_COUNT, generate_cart_log, generate_planted_ratings, to_pandas

PAIR_COLUMNS = ["user", "item"]
FAST_SETTINGS = {"ranker.trees": 30, "ials.rank": 8, "ials.iterations": 2}
# Two sources and two blocks, since on Spark every step is a stage.
TWO_SOURCE_SETTINGS = FAST_SETTINGS | {"ranker.sources": "ease,popular", "blocks": 2}

EVENTS, HELD_OUT_PURCHASES = generate_cart_log()


def compute_recall(lists):
    return len(lists.merge(HELD_OUT_PURCHASES)) / len(HELD_OUT_PURCHASES)


@pytest.fixture(scope="module")
def events_path(parquet):
    return parquet(EVENTS)


@pytest.fixture(scope="module")
def model(events_path):
    return sparkcf.train(events_path, "ranker", settings=FAST_SETTINGS)


def test_ranker_on_cart_events_has_higher_recall_than_its_sources(model, events_path):
    ranker_recall = compute_recall(to_pandas(model.recommend(3)))
    ease_recall = compute_recall(to_pandas(sparkcf.train(events_path, "ease").recommend(3)))
    popular_recall = compute_recall(to_pandas(sparkcf.train(events_path, "popular").recommend(3)))

    assert model.summary["training"]["chosen"] == "ranker"
    assert ranker_recall > 1.05 * ease_recall > 5 * popular_recall


def test_recommend_lists_unconverted_carts_and_not_favorites_or_purchases(model):
    lists = to_pandas(model.recommend(3))[PAIR_COLUMNS].assign(is_listed=1)

    last_events = EVENTS.drop_duplicates(PAIR_COLUMNS, keep="last").merge(lists, how="left").fillna(0)
    listed_fractions = last_events.groupby("behavior").is_listed.mean()
    assert listed_fractions["cart"] > 0.9
    assert listed_fractions["fav"] < 0.1
    assert listed_fractions["buy"] == 0


def test_loaded_ranker_recommends_and_predicts_the_same_scores(model, parquet, tmp_path):
    expected = to_pandas(model.recommend(4))
    model.save(tmp_path / "model")

    loaded_model = sparkcf.load(tmp_path / "model")

    assert to_pandas(loaded_model.recommend(4)).equals(expected)
    repeated_pairs = pd.concat([expected, expected]).sample(frac=1, random_state=0)[[*PAIR_COLUMNS, "score"]]
    predictions = to_pandas(loaded_model.predict(parquet(repeated_pairs)))
    assert np.allclose(predictions.prediction, predictions.score, atol=1e-5)


def test_recommend_with_filters_and_large_top_returns_full_filtered_lists(model, parquet):
    allowed_items = list(range(0, 200, 3))

    lists = to_pandas(model.recommend(50, allow=parquet({"item": allowed_items}), block=parquet(HELD_OUT_PURCHASES)))

    assert lists.item.isin(allowed_items).all()
    assert lists.merge(HELD_OUT_PURCHASES).empty
    assert not lists.duplicated(PAIR_COLUMNS).any()
    assert (lists.groupby("user").size() == 50).all()


def test_recommend_for_a_new_user_ranks_the_carted_item_first(model, parquet):
    new_events = {"user": [5000] * 3, "item": [3, 13, 23], "behavior": ["buy", "cart", "buy"]}

    lists = to_pandas(model.recommend(4, users=parquet({"user": [5000]}), fresh=parquet(new_events)))

    assert lists.item[0] == 13
    assert (lists.item % CATEGORY_COUNT == 3).all()


def test_recommend_with_explain_names_related_history_items(model):
    lists = to_pandas(model.recommend(3, settings={"explain": True}))

    history = EVENTS[PAIR_COLUMNS].drop_duplicates()
    assert len(lists.merge(history, left_on=["user", "because"], right_on=PAIR_COLUMNS)) == len(lists)
    assert (lists.because % CATEGORY_COUNT == lists.item % CATEGORY_COUNT).mean() > 0.9


def test_ranker_on_a_small_dataset_is_its_first_source(parquet):
    path = parquet(EVENTS[EVENTS.user < 20])

    model = sparkcf.train(path, "ranker")

    assert model.summary["training"]["chosen"] == "ease"
    assert model.recommend().toArrow().equals(sparkcf.train(path, "ease").recommend().toArrow())


def test_ranker_with_frequent_low_ratings_does_not_treat_them_as_positive(parquet):
    """Users rate the next group's items more often than their own group's, and give them the lowest rating."""
    rng = np.random.default_rng(0)
    group_offsets = (np.arange(80) - np.arange(300)[:, None]) % GROUP_COUNT
    users, items = np.nonzero(rng.random(group_offsets.shape) < np.array([0.4, 0.7, 0, 0])[group_offsets])
    ratings = {"user": users, "item": items, "rating": np.where(group_offsets[users, items] == 0, 5.0, 1.0)}

    model = sparkcf.train(parquet(ratings), "ranker", settings=FAST_SETTINGS)

    assert "validation" in model.summary["training"]
    lists = to_pandas(model.recommend(3))
    assert (lists.user % GROUP_COUNT == lists.item % GROUP_COUNT).mean() > 0.99


@pytest.mark.parametrize(("has_disjoint_periods", "min_successor_fraction"), [(False, 0.9), (True, 0.5)])
def test_ranker_on_sequences_recommends_a_successor_of_the_last_item(
    has_disjoint_periods, min_successor_fraction, parquet
):
    """Users traverse a cycle of items, either all in one period or each in a period of their own."""
    rng = np.random.default_rng(0)
    user_count = 400
    item_count = 150
    first_items = rng.integers(item_count, size=user_count)
    users, steps = np.nonzero(rng.random((user_count, 16)) < 0.8)
    day_offsets = 100 * users if has_disjoint_periods else rng.random(len(users))
    timestamps = 10**9 + (SECONDS_PER_DAY * (steps + day_offsets)).astype(int)
    events = pd.DataFrame({"user": users, "item": (first_items[users] + steps) % item_count, "timestamp": timestamps})

    lists = to_pandas(sparkcf.train(parquet(events), "ranker", settings=FAST_SETTINGS).recommend(1))

    last_items = events.groupby("user").item.last()[lists.user].to_numpy()
    successor_fraction = ((lists.item - last_items) % item_count < 6).mean()
    # Without timestamps, the predecessors of a user's first item would score as high as the successors of the last.
    assert successor_fraction > min_successor_fraction


@pytest.fixture(scope="module")
def train_with_one_holdout(events_path):
    """A function that trains the two-source ranker with one holdout, on the named engine."""

    def train(engine):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(ranker_model, "MAX_HOLDOUT_COUNT", 1)
            return sparkcf.train(events_path, "ranker", settings=TWO_SOURCE_SETTINGS | {"engine": engine})

    return train


@pytest.fixture(scope="module")
def driver_lists(train_with_one_holdout):
    return to_pandas(train_with_one_holdout("driver").recommend(3))


def test_ranker_on_spark_gives_nearly_the_driver_lists(train_with_one_holdout, driver_lists):
    model = train_with_one_holdout("spark")

    assert model.summary["training"]["chosen"] == "ranker"
    actual = to_pandas(model.recommend(3))
    assert compute_recall(actual) == pytest.approx(compute_recall(driver_lists), abs=0.02)
    assert len(actual.merge(driver_lists, on=PAIR_COLUMNS)) > 0.95 * len(driver_lists)


def test_ranker_on_spark_without_barrier_mode_keeps_its_recall(train_with_one_holdout, driver_lists, monkeypatch):
    monkeypatch.setattr(SparkExecutor, "supports_barrier", False)
    monkeypatch.setattr(xgboost_training, "MAX_SINGLE_TASK_ROWS", 10_000)

    model = train_with_one_holdout("spark")

    assert model.summary["training"]["chosen"] == "ranker"
    assert compute_recall(to_pandas(model.recommend(3))) == pytest.approx(compute_recall(driver_lists), abs=0.02)


def test_ranker_with_blocks_that_have_no_lists_gives_the_same_validation_ndcg(parquet):
    interactions = generate_planted_ratings().query("rating > 3")[PAIR_COLUMNS]
    # A user with one interaction cannot have both a training event and a held-out event.
    single_interactions = pd.DataFrame({"user": np.arange(1000, 1800), "item": 0})
    path = parquet(pd.concat([interactions, single_interactions]))

    def compute_validation_ndcg(block_count):
        model = sparkcf.train(path, "ranker", settings=TWO_SOURCE_SETTINGS | {"blocks": block_count})
        return model.summary["training"]["validation"]

    assert compute_validation_ndcg(5) == pytest.approx(compute_validation_ndcg(1), abs=0.01)


def test_last_events_holdout_at_index_one_holds_out_the_second_last_segment():
    rng = np.random.default_rng(0)
    rows, columns = np.divmod(np.arange(500, dtype=np.int32), 100)
    timestamps = rng.permuted(columns.reshape(5, 100), axis=1).ravel().astype(float)
    events = Block.from_entries(Entries(rows, columns, {TIMESTAMP_KEY: timestamps}), 0, 5, 100)

    holdout = LastEventsHoldout(seed=0, index=1)

    assert np.array_equal(holdout.mark_held_out(events), (timestamps >= 76) & (timestamps < 88))
    assert np.array_equal(holdout.mark_training(events), timestamps < 76)


def test_cooccurrence_features_match_dense_counts_and_probabilities():
    interactions = (generate_sparse_array(0, (40, 12), 0.25) > 0).astype(np.float32)
    item_counts = interactions.sum(axis=0)
    cooccurrence_counts = interactions.T @ interactions * (1 - np.eye(12))
    cosines = cooccurrence_counts / np.sqrt(np.outer(item_counts, item_counts))
    cooccurrence = ItemCooccurrence(sp.csr_array(cosines.astype(np.float32)), np.sqrt(item_counts))
    rows, items = np.random.default_rng(1).integers([[40], [12]], size=(2, 200))

    actual = cooccurrence.extract_features(to_block(interactions), Pairs(rows, items))

    # These are pairs × history items.
    histories = interactions[rows]
    pair_counts = histories * cooccurrence_counts[:, items].T
    pair_cosines = histories * cosines[:, items].T
    match_counts = (pair_counts > 0).sum(axis=1)
    expected = [
        match_counts,
        match_counts / np.maximum(histories.sum(axis=1), 1),
        (pair_counts / item_counts).sum(axis=1),
        pair_counts.max(axis=1),
        (pair_counts / item_counts).max(axis=1),
        pair_counts.max(axis=1) / item_counts[items],
        pair_cosines.sum(axis=1),
        pair_cosines.max(axis=1),
    ]
    assert np.allclose(actual, expected, atol=1e-4)


def test_linear_ranker_on_softmax_choices_recovers_the_planted_weights():
    rng = np.random.default_rng(0)
    list_count = 6000
    list_length = 5
    expected_weights = np.array([1.0, -0.5, 0.0])
    features = rng.normal(size=(list_count, list_length, 3)).astype(np.float32) * np.float32([1, 1000, 0.01])
    scores = np.arcsinh(features / np.abs(features).mean(axis=(0, 1))) @ expected_weights
    utilities = scores + rng.gumbel(size=scores.shape)
    labels = (utilities == utilities.max(axis=1, keepdims=True)).astype(np.float32)
    examples = TrainingExamples(features.reshape(-1, 3), labels.ravel(), np.arange(list_count).repeat(list_length))
    # The third shard is empty.
    shards = [examples.take(examples.keys % 2 == remainder) for remainder in (0, 1, 2)]

    actual = LinearRanker.fit(DriverExecutor(1).parallelize(shards))

    assert np.allclose(actual.weights, expected_weights, atol=0.06)
