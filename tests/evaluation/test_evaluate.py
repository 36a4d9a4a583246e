"""`evaluate`, through the Python API and the CLI."""

import json
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf import UserError
from sparkcf.demo.shop import generate_shop
from sparkcf.evaluation import algorithm_result
from tests.helpers.logs import compute_rmse, generate_planted_ratings, split_randomly, to_item_lists, to_pandas

FAST_SETTINGS = {"als.rank": 4, "als.iterations": 3, "ials.rank": 4, "ials.iterations": 3, "evaluate.samples": 0}
PLANTED_ITEM_COUNT = 80
# Each of these test rows has an unknown user, an unknown item, or both.
COLD_START_ROWS = pd.DataFrame({"user": [900, 900, 901, 3], "item": [0, 500, 4, 501], "rating": [5.0, 5.0, 1.0, 4.0]})


def compute_reference_metrics(item_lists, relevant_pairs, cutoff):
    """Compute the mean ranking metrics of `item_lists`, a dict by user, with a loop over the users."""
    rows = []
    for user, relevant_items in relevant_pairs.groupby("user")["item"].agg(set).items():
        listed_items = item_lists.get(user, [])[:cutoff]
        hit_ranks = [rank for rank, item in enumerate(listed_items, 1) if item in relevant_items]
        max_hit_count = min(cutoff, len(relevant_items))
        dcg = sum(1 / np.log2(rank + 1) for rank in hit_ranks)
        ideal_dcg = sum(1 / np.log2(rank + 1) for rank in range(1, max_hit_count + 1))
        rows.append(
            {
                "ndcg": dcg / ideal_dcg,
                "recall": len(hit_ranks) / len(relevant_items),
                "precision": len(hit_ranks) / cutoff,
                "hit_rate": float(len(hit_ranks) > 0),
                "map": sum(hit_count / rank for hit_count, rank in enumerate(hit_ranks, 1)) / max_hit_count,
            }
        )
    return pd.DataFrame(rows).mean().to_dict()


def group_items_by_user(lists):
    return lists.sort_values("rank").groupby("user")["item"].agg(list).to_dict()


def get_values(estimates, keys=None):
    """Return the point estimates of `keys`, or by default of every metric except the fit time."""
    return {key: estimates[key]["value"] for key in keys or estimates.keys() - {"fit_seconds"}}


@pytest.fixture(scope="module")
def rating_split(parquet):
    """The path of the training ratings, and a frame of test ratings that includes COLD_START_ROWS."""
    train, test = split_randomly(generate_planted_ratings())
    return parquet(train), pd.concat([test, COLD_START_ROWS], ignore_index=True)


@pytest.fixture(scope="module")
def shop_events():
    events, _ = generate_shop(300)
    return events.to_pandas().drop(columns="rating")


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_evaluate_metrics_match_those_of_model_outputs(parquet, rating_split, engine):
    train_path, test = rating_split
    settings = FAST_SETTINGS | {"events.liked": 4, "blocks": 2}
    model = sparkcf.train(train_path, "als", settings=settings)
    predictions = to_pandas(model.predict(parquet(test))).prediction
    relevant_pairs = test[test.rating >= 4]
    lists = to_pandas(model.recommend(5, users=parquet(relevant_pairs[["user"]].drop_duplicates())))
    expected = compute_reference_metrics(group_items_by_user(lists), relevant_pairs, 5) | {
        "rmse": compute_rmse(predictions, test.rating),
        "mae": (predictions - test.rating).abs().mean(),
        "fallback_share": len(COLD_START_ROWS) / len(test),
        "list_fallback_share": (lists.source == "fallback").mean(),
        "coverage": lists.item.nunique() / PLANTED_ITEM_COUNT,
    }

    settings["engine"] = engine
    actual = sparkcf.evaluate(train_path, "als", test=parquet(test), top=5, settings=settings).metrics

    assert get_values(actual["als"], expected) == pytest.approx(expected, abs=1e-6)
    assert list(actual) == ["als", "baseline", "popular"]
    assert "rmse" not in actual["popular"]
    for estimates in actual.values():
        assert all(estimate["low"] <= estimate["value"] <= estimate["high"] for estimate in estimates.values())
    assert actual["als"]["rmse_minus_baseline"]["high"] < 0


def test_evaluate_with_unrated_text_id_pairs_treats_all_as_relevant(parquet, rating_split):
    train_path, test = rating_split
    pairs = pd.concat([test[["user", "item"]].astype(str), pd.DataFrame({"user": ["guest"], "item": ["007"]})])
    lists = to_item_lists(sparkcf.train(train_path, "popular").recommend(users=parquet(test[["user"]])))
    text_lists = {str(user): [str(item) for item in items] for user, items in lists.items()}
    expected = compute_reference_metrics(text_lists, pairs, 10)

    evaluation = sparkcf.evaluate(train_path, "popular", test=parquet(pairs))

    assert get_values(evaluation.metrics["popular"], expected) == pytest.approx(expected)
    assert "rmse" not in evaluation.metrics["baseline"]
    assert evaluation.result.held_out["wanted"] == len(pairs)
    assert evaluation.result.held_out["new_users"] == 3


def test_evaluate_with_cutoff_matches_separate_test_table(parquet, shop_events):
    is_test = shop_events.timestamp >= pd.Timestamp("2024-05-01")
    train_path = parquet(shop_events[~is_test])
    expected = sparkcf.evaluate(train_path, "ials", test=parquet(shop_events[is_test]), settings=FAST_SETTINGS).metrics

    settings = FAST_SETTINGS | {"evaluate.cutoff": "2024-05-01"}
    actual = sparkcf.evaluate(parquet(shop_events), "ials", settings=settings).metrics

    assert list(actual) == ["ials", "baseline", "popular", "history"]
    for name in actual:
        assert get_values(actual[name]) == pytest.approx(get_values(expected[name]))


def test_new_item_metrics_exclude_purchases_of_carted_items(parquet):
    """Each user has bought one item and carted another, which is the test purchase. User 0 also buys top item 99."""
    users = np.arange(20)
    purchases = pd.DataFrame({"user": users, "item": np.where(users < 10, 50 + users, 99), "behavior": "buy"})
    carts = pd.DataFrame({"user": users, "item": users, "behavior": "cart"})
    test = pd.DataFrame({"user": [*users, 0], "item": [*users, 99]})

    actual = sparkcf.evaluate(parquet(pd.concat([purchases, carts])), "popular", test=parquet(test), top=1).metrics

    expected_history = {"hit_rate": 1, "ndcg_new": 0, "recall_new": 0, "new_share": 0}
    expected_popular = {"hit_rate": 0.05, "ndcg_new": 1, "recall_new": 1, "new_share": 1}
    assert get_values(actual["history"], expected_history) == expected_history
    assert get_values(actual["popular"], expected_popular) == expected_popular


def test_evaluate_with_external_lists_scores_and_pairs_them(cli, parquet, rating_split, tmp_path):
    train_path, test = rating_split
    relevant_pairs = test[["user", "item"]]
    model = sparkcf.train(train_path, "ials", settings=FAST_SETTINGS)
    model_lists = to_pandas(model.recommend(12, users=parquet(test[["user"]])))[["user", "item", "rank"]]
    # These lists omit half of the users, start with an unknown item, are ranked from 0 and are shuffled.
    old_lists = model_lists[model_lists.user % 2 == 0]
    old_lists = old_lists.assign(item=old_lists.item.where(old_lists["rank"] > 1, 777), rank=old_lists["rank"] - 1)
    old_lists = old_lists.sample(frac=1, random_state=0)
    options = ["--input", train_path, "--test", parquet(relevant_pairs), "--output", tmp_path / "out"]
    options += ["--lists", f"same={parquet(model_lists)}", "--lists", f"old={parquet(old_lists)}"]
    for key, value in FAST_SETTINGS.items():
        options += ["--set", f"{key}={value}"]

    outcome = cli("evaluate", "--algorithm", "ials", "--json", *options)

    actual = json.loads((tmp_path / "out/metrics.json").read_text())
    assert outcome.json["metrics"] == actual
    assert list(actual) == ["ials", "same", "old", "baseline", "popular"]
    expected = compute_reference_metrics(group_items_by_user(old_lists), relevant_pairs, 10)
    assert get_values(actual["old"], expected) == pytest.approx(expected)
    assert actual["ials"]["ndcg_minus_same"] == {"value": 0, "low": 0, "high": 0}

    covered_pairs = relevant_pairs[relevant_pairs.user.isin(old_lists.user)]
    model_ndcg = compute_reference_metrics(group_items_by_user(model_lists), covered_pairs, 10)["ndcg"]
    old_ndcg = compute_reference_metrics(group_items_by_user(old_lists), covered_pairs, 10)["ndcg"]
    assert actual["ials"]["ndcg_minus_old"]["value"] == pytest.approx(model_ndcg - old_ndcg)
    assert "ials minus old" in outcome.err
    assert "ials minus old" in (tmp_path / "out/report.html").read_text()


def test_evaluate_with_folds_and_repeats_pools_them(parquet):
    path = parquet(generate_planted_ratings())
    settings = {"evaluate.measure": "ratings", "evaluate.split": "kfold", "evaluate.folds": 3}

    single = sparkcf.evaluate(path, "baseline", settings=settings | {"evaluate": {"repeats": 1}})
    repeated = sparkcf.evaluate(path, "baseline", settings=settings | {"evaluate": {"repeats": 2}})

    assert single.result.held_out["splits"] == 3
    assert repeated.result.held_out["splits"] == 6
    single_rmse = single.metrics["baseline"]["rmse"]
    repeated_rmse = repeated.metrics["baseline"]["rmse"]
    assert single_rmse["value"] != repeated_rmse["value"]
    assert single_rmse["low"] < repeated_rmse["value"] < single_rmse["high"]
    assert repeated_rmse["high"] - repeated_rmse["low"] > 0.85 * (single_rmse["high"] - single_rmse["low"])
    assert "ndcg" not in single.metrics["baseline"]


def test_evaluate_with_dataframes_matches_files(spark, parquet, rating_split):
    train_path, test = rating_split
    test_path = parquet(test)
    expected = sparkcf.evaluate(train_path, "baseline", test=test_path)

    actual = sparkcf.evaluate(spark.read.parquet(train_path), ["baseline"], test=spark.read.parquet(test_path))

    assert get_values(actual.metrics["baseline"]) == pytest.approx(get_values(expected.metrics["baseline"]))
    with pytest.raises(UserError, match="overlaps"):
        actual.save(test_path, overwrite=True)


@pytest.fixture(scope="module")
def table_paths(parquet, rating_split, shop_events):
    train_path, test = rating_split
    return {
        "train": train_path,
        "test": parquet(test),
        "duplicates": parquet({"user": [1, 1], "item": [2, 2], "rank": [1, 2]}),
        "unknown_users": parquet({"user": ["a"], "item": [1], "rank": [1]}),
        "shop": parquet(shop_events),
        "views": parquet(shop_events[shop_events.behavior == "view"]),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input {train} --lists old={duplicates}", "--lists requires --test or evaluate.cutoff"),
        ("--input {train} --test {test} --lists popular={duplicates}", "the name 'popular'"),
        ("--input {train} --test {test} --lists old={duplicates}", "duplicate (user, item) pair"),
        ("--input {train} --test {test} --lists old={unknown_users}", "'old' has no user id in common"),
        ("--input {train} --test {unknown_users}", "no user"),
        ("--input {train} --test {test} --set evaluate.cutoff=2024-01-01", "both define the test set"),
        ("--input {train} --set evaluate.cutoff=soon", "evaluate.cutoff"),
        ("--input {shop} --test {views}", "no 'buy' event"),
        ("--input {shop} --algorithm popular,als", "als learns from ratings"),
    ],
)
def test_evaluate_with_invalid_input_fails_before_training(cli, table_paths, tmp_path, monkeypatch, arguments, message):
    fit_model = Mock(wraps=algorithm_result.fit_model)
    monkeypatch.setattr(algorithm_result, "fit_model", fit_model)
    options = [argument.format(**table_paths) for argument in arguments.split()]

    outcome = cli("evaluate", "--algorithm", "baseline", "--output", tmp_path / "out", *options)

    assert outcome.code == 2, outcome.err
    assert message in outcome.err
    fit_model.assert_not_called()
    assert not list(tmp_path.iterdir())
