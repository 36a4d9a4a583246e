"""`tune`, through the Python API and the CLI."""

import json
import tomllib
from unittest.mock import Mock

import numpy as np
import pytest

import sparkcf
from sparkcf import UserError
from sparkcf.config_loader import load_config
from sparkcf.tuning import tuner
from tests.helpers.logs import (
    compute_rmse,
    generate_planted_ratings,
    generate_random_ratings,
    split_randomly,
    to_pandas,
)

# This penalty shrinks the factors to zero, so any search should improve on it.
OVERREGULARIZED_SETTINGS = {"als.rank": 4, "als.iterations": 3, "als.reg_base": 300.0, "evaluate.measure": "ratings"}


@pytest.fixture(scope="module")
def rating_split():
    return split_randomly(generate_planted_ratings())


@pytest.fixture(scope="module")
def train_path(parquet, rating_split):
    return parquet(rating_split[0])


@pytest.fixture(scope="module")
def held_out_path(parquet, rating_split):
    return parquet(rating_split[1])


def get_trial_outcomes(tuning):
    return [(trial.settings, trial.value) for trial in tuning.trials]


def test_tune_with_grid_writes_config_that_train_reproduces(cli, train_path, held_out_path, tmp_path):
    config_path = tmp_path / "grid.toml"
    config_path.write_text("[als]\niterations = 3\n[tune.values]\nals.rank = [2, 4]\n")
    output_directory = tmp_path / "out"
    options = ["--input", train_path, "--test", held_out_path, "--algorithm", "als", "--config", config_path]
    options += ["--set", "tune.values.als.reg_base=1,300", "--output", output_directory]

    trials = cli("tune", *options, "--json").json["trials"]

    assert [tuple(trial["settings"].values()) for trial in trials] == [(32, 8), (2, 1), (2, 300), (4, 1), (4, 300)]
    best_settings = min(trials, key=lambda trial: trial["value"])["settings"]
    assert best_settings != trials[0]["settings"]
    best_path = output_directory / "best.toml"
    expected_als = {"iterations": 3, "rank": best_settings["als.rank"], "reg_base": best_settings["als.reg_base"]}
    assert tomllib.loads(best_path.read_text()) == {"algorithm": "als", "als": expected_als}

    assert cli("train", "--input", train_path, "--config", best_path, "--output", tmp_path / "model").code == 0
    predictions = to_pandas(sparkcf.load(tmp_path / "model").predict(held_out_path))
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert list(metrics) == ["als", "als_default", "baseline", "popular"]
    assert metrics["als"]["rmse"]["value"] == pytest.approx(compute_rmse(predictions.prediction, predictions.rating))
    assert metrics["als"]["rmse"] != metrics["als_default"]["rmse"]
    page = (output_directory / "report.html").read_text()
    assert "als.rank × als.reg_base" in page or "als.reg_base × als.rank" in page


def test_tune_with_optuna_improves_within_ranges_and_ignores_test_table(parquet, train_path, held_out_path):
    ranges = {"als.reg_base": [0.5, 100], "als.rank": [2, 6]}
    settings = OVERREGULARIZED_SETTINGS | {"tune.trials": 7, "tune.ranges": ranges}

    tuning = sparkcf.tune(train_path, "als", test=held_out_path, settings=settings)
    other_tuning = sparkcf.tune(train_path, "als", test=parquet(generate_random_ratings()), settings=settings)

    assert len(tuning.trials) == 7
    assert tuning.trials[0].settings == {"als.reg_base": 300, "als.rank": 4}
    assert all(0.5 <= trial.settings["als.reg_base"] <= 100 for trial in tuning.trials[1:])
    assert {trial.settings["als.rank"] for trial in tuning.trials} <= {2, 3, 4, 5, 6}
    assert tuning.metrics["als"]["rmse_minus_als_default"]["high"] < -0.2
    assert get_trial_outcomes(other_tuning) == get_trial_outcomes(tuning)


def test_tune_with_changed_held_out_ratings_runs_same_trials(parquet, monkeypatch):
    events = generate_planted_ratings().sample(frac=1, random_state=0)
    events["timestamp"] = 10**9 + np.arange(len(events))
    is_held_out = events.timestamp >= events.timestamp.quantile(0.81)
    corrupted_events = events.assign(rating=events.rating.mask(is_held_out, 1))
    ingest = Mock(wraps=tuner.ingest)
    monkeypatch.setattr(tuner, "ingest", ingest)
    settings = OVERREGULARIZED_SETTINGS | {"tune.search": "grid", "tune.ranges.als.reg_base": "1,100"}

    original = sparkcf.tune(parquet(events), "als", settings=settings)
    corrupted = sparkcf.tune(parquet(corrupted_events), "als", settings=settings)

    assert [trial.settings["als.reg_base"] for trial in original.trials] == [300, 1, 10, 100]
    assert get_trial_outcomes(corrupted) == get_trial_outcomes(original)
    assert original.metrics["als"]["rmse"]["value"] < corrupted.metrics["als"]["rmse"]["value"]
    assert ingest.call_count == 2, "each search must read its events only once"


def test_tune_with_default_ranges_keeps_user_overrides(train_path):
    tuning = sparkcf.tune(train_path, "als", settings={"als.rank": 3, "als.iterations": 2, "tune.trials": 3})
    assert list(tuning.trials[-1].settings) == ["als.reg", "als.reg_base"]
    assert tuning.best["als.rank"] == 3


def test_tune_without_better_trial_keeps_initial_settings(train_path):
    settings = {"ials.iterations": 3, "ials.rank": 4, "tune.values.ials.rank": [1]}
    tuning = sparkcf.tune(train_path, "ials", settings=settings | {"evaluate.split": "kfold", "evaluate.folds": 2})
    assert tuning.result.metric == "ndcg"
    assert tuning.trials[0].value > tuning.trials[1].value
    assert tuning.result.best_trial_index == 0
    assert tuning.best["ials.rank"] == 4


@pytest.mark.parametrize(("metric", "expected_component"), [("rmse", "bayes"), ("ndcg", "ranker")])
def test_tune_auto_varies_only_component_that_affects_metric(train_path, held_out_path, metric, expected_component):
    settings = {"tune.metric": metric, "tune.trials": 2, "bayes.sweeps": 8, "ials.iterations": 2}
    tuning = sparkcf.tune(train_path, test=held_out_path, settings=settings)
    tuned_components = {key.split(".")[0] for key in tuning.trials[1].settings}
    assert tuned_components & {"bayes", "ranker"} == {expected_component}
    assert tuned_components <= tuning.result.model_metadata["auto"]["settings"].keys()


def test_tune_after_timeout_starts_no_trial(train_path):
    assert len(sparkcf.tune(train_path, "baseline", settings={"tune.minutes": 1e-9}).trials) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune.ranges.als.rnak": "1,2"}, "Did you mean 'als.rank'"),
        ({"tune.ranges.als.rank": "64,8"}, "the lower first"),
        ({"tune.ranges.als.rank": [8, 16, 32]}, "two numbers"),
        ({"tune.ranges.als.rank": "[0, 8]"}, "bad value for 'als.rank'"),
        ({"tune.values.als.rank": "8,many"}, "bad value for 'als.rank'"),
        ({"tune.values.als.rank": []}, "is empty"),
        ({"tune.values.events.liked": [3, 4]}, "only an algorithm's own settings"),
        ({"tune.values.als.rank": [3], "tune.ranges.als.rank": [3, 4]}, "in both"),
    ],
)
def test_load_config_with_invalid_search_space_raises(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(settings)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("baseline", {"tune.values.als.rank": [2, 4]}, "als.rank cannot change the RMSE of baseline"),
        ("baseline", {"baseline.shrinkage": 3}, "no setting left"),
        ("popular", {"tune.metric": "rmse"}, "popular has no RMSE"),
        ("als", {"tune.search": "grid", "tune.points": 11, "als.iterations": 1}, "1,331 trials"),
    ],
)
def test_tune_with_unusable_search_raises(train_path, algorithm, settings, message):
    with pytest.raises(UserError, match=message):
        sparkcf.tune(train_path, algorithm, settings=settings)
