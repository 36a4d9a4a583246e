"""Validation under `events.seen`, a changed `events.seen` after training, and the pairing of external lists."""

import json
import tarfile
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.logs import generate_cart_log, to_pandas
from tests.helpers.released import RELEASED_DIRECTORY
from tests.models.test_ranker import FAST_SETTINGS, PAIR_COLUMNS

ALLOW_REPEATS = {"events.seen": []}
EXCLUDE_PURCHASES = {"events.seen": ["buy"]}
FIRST_TIMESTAMP = 1_600_000_000


class EvaluationPaths(NamedTuple):
    train: str
    test: str
    lists: str


def generate_baskets(user_count, basket_counts=(1, 2, 3), repeat_fraction=0.6, days_between_users=0):
    """Return purchase events, and each user's next basket. A basket mixes recurring items with one category."""
    rng = np.random.default_rng(0)
    baskets = []
    for user in range(user_count):
        recurring_items = rng.choice(400, 8, replace=False)
        days = np.sort(rng.uniform(0, 30, rng.choice(basket_counts) + 1)) + user * days_between_users
        for day in days:
            category_items = 20 * rng.integers(20) + rng.choice(20, 8, replace=False)
            repeated_items = recurring_items[rng.random(8) < repeat_fraction]
            items = rng.permutation(np.union1d(repeated_items, category_items))
            timestamps = FIRST_TIMESTAMP + int(day * SECONDS_PER_DAY) + np.arange(len(items))
            basket = {"user": user, "item": items, "timestamp": timestamps, "is_next": day == days[-1]}
            baskets.append(pd.DataFrame(basket))
    events = pd.concat(baskets, ignore_index=True)
    is_next = events.pop("is_next")
    return events[~is_next], events.loc[is_next, PAIR_COLUMNS]


def compute_recall(model, relevant):
    return len(to_pandas(model.recommend()).merge(relevant)) / len(relevant)


@pytest.mark.parametrize("variant", ["timestamps", "no timestamps", "one timestamp", "ratings", "small"])
def test_auto_with_repeats_has_the_recall_of_ease(parquet, variant):
    events, relevant = generate_baskets(60 if variant == "small" else 250, days_between_users=10)
    algorithm = "auto"
    if variant == "no timestamps":
        events = events[PAIR_COLUMNS]
    elif variant == "one timestamp":
        events = events.assign(timestamp=FIRST_TIMESTAMP)
    elif variant == "ratings":
        events = events.assign(rating=np.where(events.index % 10, 5.0, 1.0))
        # `auto` would also fit a rating model, which lists do not use.
        algorithm = "ranker"
    path = parquet(events)

    model = sparkcf.train(path, algorithm, settings=FAST_SETTINGS | ALLOW_REPEATS)

    ease = sparkcf.train(path, "ease", settings=ALLOW_REPEATS)
    assert compute_recall(model, relevant) > 0.95 * compute_recall(ease, relevant)


def test_ranker_on_a_small_dataset_with_repeats_selects_the_better_source(parquet):
    events, _ = generate_baskets(60, basket_counts=(2, 3))

    model = sparkcf.train(parquet(events), "ranker", settings=ALLOW_REPEATS | {"ranker.sources": "popular,ease"})

    assert model.summary["training"]["chosen"] == "ease"


def test_random_holdout_with_seen_views_holds_them_out_with_the_purchase(parquet):
    cart_events, _ = generate_cart_log(400)
    purchases = cart_events.query("behavior == 'buy'")
    events = pd.concat([purchases, purchases.assign(behavior="view")])

    model = sparkcf.train(parquet(events), "ranker", settings=FAST_SETTINGS | {"events.seen": ["view", "buy"]})

    # If the views stayed in training, no held-out item could be a candidate, and there would be no validation list.
    assert "ranker" in model.summary["training"]["validation"]


@pytest.mark.parametrize(
    ("training_settings", "request_settings"), [({}, ALLOW_REPEATS), (ALLOW_REPEATS, EXCLUDE_PURCHASES)]
)
def test_recommend_with_another_seen_setting_follows_it(parquet, tmp_path, training_settings, request_settings):
    events, _ = generate_baskets(400, basket_counts=(3, 4))
    events = events.assign(behavior="buy")
    trained_model = sparkcf.train(parquet(events), settings=FAST_SETTINGS | training_settings)
    assert trained_model.summary["training"]["ranker"]["chosen"] == "ranker"
    trained_model.save(tmp_path / "model")
    model = sparkcf.load(tmp_path / "model", settings=request_settings)
    new_events = events[events.user == 0].assign(user=9000)

    lists = to_pandas(model.recommend(fresh=parquet(new_events), settings={"explain": True}))

    assert lists.groupby("user").size().tolist() == [10] * 401
    assert set(lists.source) == {"model", "fold_in"}
    purchased_pairs = pd.concat([events, new_events])[PAIR_COLUMNS].drop_duplicates()
    repeat_fraction = len(lists.merge(purchased_pairs)) / len(lists)
    if request_settings == ALLOW_REPEATS:
        assert repeat_fraction > 0.1
    else:
        assert repeat_fraction == 0
    pairs_path = parquet(lists[PAIR_COLUMNS].head(50))
    assert to_pandas(model.predict(pairs_path)).equals(to_pandas(trained_model.predict(pairs_path)))


def test_released_ranker_with_repeats_allowed_lists_seen_items(spark, tmp_path):
    with tarfile.open(RELEASED_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, [entry for entry in archive if entry.name.startswith("ranker")], filter="data")
    model = sparkcf.load(tmp_path / "ranker")
    default_lists = to_pandas(model.recommend(24))

    lists = to_pandas(model.recommend(24, settings=ALLOW_REPEATS))

    assert len(lists.merge(default_lists, on=PAIR_COLUMNS)) < len(lists)


@pytest.fixture(scope="module")
def paths(parquet):
    """The events of 150 users, a test table with 50 more users, and the lists of `ease` for the 150 known users."""
    events, relevant = generate_baskets(200)
    train_path = parquet(events[events.user < 150])
    lists = to_pandas(sparkcf.train(train_path, "ease").recommend())
    return EvaluationPaths(train=train_path, test=parquet(relevant), lists=parquet(lists))


def test_evaluate_against_own_lists_without_new_users_gives_zero_difference(cli, paths, tmp_path):
    options = ["--lists", f"own={paths.lists}", "--set", "evaluate.repeats=2", "--output", tmp_path / "out", "--json"]

    outcome = cli("evaluate", "--input", paths.train, "--test", paths.test, "--algorithm", "ease", *options)

    metrics = outcome.json["metrics"]
    assert metrics == json.loads((tmp_path / "out/metrics.json").read_text())
    for metric in ("ndcg", "recall", "precision", "hit_rate", "map"):
        assert metrics["ease"][f"{metric}_minus_own"] == pytest.approx({"value": 0, "low": 0, "high": 0})
    assert metrics["own"]["covered_users"]["value"] == 150
    assert metrics["own"]["uncovered_users"]["value"] == 50
    covered_ndcg = metrics["ease"]["ndcg_covered_by_own"]["value"]
    uncovered_ndcg = metrics["ease"]["ndcg_uncovered_by_own"]["value"]
    assert metrics["ease"]["ndcg"]["value"] == pytest.approx(0.75 * covered_ndcg + 0.25 * uncovered_ndcg)
    for text in (outcome.err, (tmp_path / "out/report.html").read_text()):
        assert "own has no list for 50 test users" in text
        assert "uncovered by own" in text


def test_tune_with_external_lists_pairs_the_tuned_model_on_covered_users(paths):
    settings = {"evaluate.split": "random", "ease.neighbours": 1, "tune.values": {"ease.neighbours": [200]}}

    result = sparkcf.tune(paths.train, "ease", test=paths.test, lists={"own": paths.lists}, settings=settings)

    assert result.best["ease.neighbours"] == 200
    metrics = result.metrics
    expected = metrics["ease"]["ndcg_covered_by_own"]["value"] - metrics["own"]["ndcg_covered_by_own"]["value"]
    assert metrics["ease"]["ndcg_minus_own"]["value"] == pytest.approx(expected)


def test_evaluate_with_no_covered_test_user_gives_no_difference(parquet, paths, tmp_path):
    test_path = parquet(pd.read_parquet(paths.test).query("user >= 100"))
    lists_path = parquet(pd.read_parquet(paths.lists).query("user < 100"))

    result = sparkcf.evaluate(paths.train, "ease", test=test_path, lists={"own": lists_path})

    assert "ndcg_minus_own" not in result.metrics["ease"]
    result.save(tmp_path / "out")
    assert "own has no list for 100 test users" in (tmp_path / "out/report.html").read_text()
