"""What every registered algorithm must do."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.models.training import fit_model
from tests.helpers.logs import (
    GROUP_COUNT,
    PAIR,
    compute_rmse,
    generate_planted_ratings,
    generate_random_ratings,
    split_randomly,
    to_item_lists,
    to_pandas,
)

TRAIN, TEST = split_randomly(generate_planted_ratings())
USER_COUNT = TRAIN.user.nunique()
ITEM_COUNT = TRAIN.item.nunique()

# For the tests that compare two runs: on Spark, every iteration is a stage.
SHORT_RUN_SETTINGS = {"iterations": 2, "sweeps": 4, "folds": 2, "trees": 10}
# Each sub-model that these omit is tested under its own name.
FEWER_SUBMODELS = {
    "auto": {"ranker.sources": "ease"},
    "stack": {"stack.members": "als,itemknn", "als.iterations": 2},
}
NON_PERSONALIZED = {"popular", "baseline"}
# Their random draws give identical items different scores.
ALGORITHMS_WITHOUT_TIES = {"bayes", "elmcf"}
# The RMS difference between runs that differ only in rounding, relative to the scores' standard deviation.
ROUNDING_TOLERANCE = 1e-3
# In these, rounding can change a tree's split or a choice of neighbor.
MULTI_STAGE_TOLERANCES = dict.fromkeys(
    ["auto", "mfxgb", "stack", "ranker", "bcf", "mcbcf", "elmcf", "mvfc", "mvkfc"], 0.05
)

every_algorithm = pytest.mark.parametrize("name", ALGORITHM_NAMES)


@pytest.fixture(scope="module")
def train_path(parquet):
    return parquet(TRAIN)


@pytest.fixture(scope="module")
def held_out_path(parquet):
    return parquet(TEST)


@pytest.fixture(scope="module")
def get_model(train_path):
    """A function that returns an algorithm trained on TRAIN with default settings, once for all tests."""
    return cache(lambda name: sparkcf.train(train_path, name))


def predict_scores(model, path):
    return to_pandas(model.predict(path)).prediction.to_numpy()


def is_rating_model(model):
    return model.fitted_model.scorer.get_prediction_scorer().predicts_ratings


def compute_in_group_fraction(left_ids, right_ids):
    return (left_ids % GROUP_COUNT == right_ids % GROUP_COUNT).mean()


def get_short_run_settings(model):
    """Return settings that shorten the training of `model`'s algorithm and of its sub-models."""
    sections = {name: values for name, values in model.summary["settings"].items() if name in ALGORITHM_NAMES}
    settings = {
        f"{name}.{key}": SHORT_RUN_SETTINGS[key]
        for name, values in sections.items()
        for key in values
        if key in SHORT_RUN_SETTINGS
    }
    return settings | FEWER_SUBMODELS.get(model.algorithm, {})


@every_algorithm
def test_held_out_ratings_change_no_prediction(name, get_model, parquet, monkeypatch):
    """Evaluate two logs that differ only after the cutoff, and compare the models that the evaluations fit."""
    fitted_models = []

    def fit_and_record(algorithm, dataset, context):
        fitted_model = fit_model(algorithm, dataset, context)
        if algorithm == name:
            fitted_models.append(sparkcf.Model(fitted_model, context))
        return fitted_model

    monkeypatch.setattr("sparkcf.evaluation.algorithm_result.fit_model", fit_and_record)
    settings = get_short_run_settings(get_model(name)) | {"evaluate.cutoff": "2024-01-02", "evaluate.samples": 0}
    training_events = TRAIN.query("user < 60").assign(timestamp="2024-01-01")
    held_out = TEST.query("user < 60").assign(timestamp="2024-01-02")
    for ratings in (held_out.rating, 1.0):
        sparkcf.evaluate(
            parquet(pd.concat([training_events, held_out.assign(rating=ratings)])), name, settings=settings
        )
    first, second = (predict_scores(model, parquet(held_out[PAIR])) for model in fitted_models)
    assert np.array_equal(first, second)


@every_algorithm
def test_predict_ignores_the_ratings_of_its_pairs(name, get_model, held_out_path, parquet):
    reversed_path = parquet(TEST.assign(rating=6 - TEST.rating))
    assert np.array_equal(
        predict_scores(get_model(name), held_out_path), predict_scores(get_model(name), reversed_path)
    )


@every_algorithm
def test_random_ratings_are_predicted_no_better_than_by_the_mean(name, parquet):
    train, test = split_randomly(generate_random_ratings())
    model = sparkcf.train(parquet(train), name)
    scores = predict_scores(model, parquet(test))
    standard_error = scores.std() * test.rating.std() / np.sqrt(len(test))
    assert np.cov(scores, test.rating)[0, 1] <= 3 * standard_error + 1e-9
    if is_rating_model(model):
        mean_rmse = compute_rmse(train.rating.mean(), test.rating)
        assert 0.99 * mean_rmse < compute_rmse(scores, test.rating) < 1.25 * mean_rmse


@every_algorithm
def test_planted_groups_are_recovered(name, get_model, held_out_path):
    model = get_model(name)
    lists = to_pandas(model.recommend(3))
    if is_rating_model(model):
        max_ratio = 1.0 if name in NON_PERSONALIZED else 0.7
        mean_rmse = compute_rmse(TRAIN.rating.mean(), TEST.rating)
        assert compute_rmse(predict_scores(model, held_out_path), TEST.rating) < max_ratio * mean_rmse
    if name in NON_PERSONALIZED:
        statistic = "mean" if is_rating_model(model) else lambda ratings: (ratings >= 4).sum()
        item_quality = TRAIN.groupby("item").rating.agg(statistic)
        assert item_quality[lists.item].mean() > item_quality.quantile(0.75)
    else:
        assert compute_in_group_fraction(lists.user, lists.item) > 0.8


@every_algorithm
def test_saved_and_moved_model_gives_the_same_results(name, get_model, held_out_path, tmp_path):
    model = get_model(name)
    model.save(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    loaded = sparkcf.load(tmp_path / "moved")
    assert loaded.predict(held_out_path).toArrow().equals(model.predict(held_out_path).toArrow())
    assert loaded.recommend().toArrow().equals(model.recommend().toArrow())
    assert {path.suffix for path in (tmp_path / "moved").rglob("*.*")} == {".json", ".parquet"}


@every_algorithm
def test_executor_blocks_and_row_order_change_only_rounding(
    name, get_model, train_path, held_out_path, parquet, monkeypatch
):
    monkeypatch.setattr("sparkcf.models.ranker.model.MAX_HOLDOUT_COUNT", 2)
    settings = get_short_run_settings(get_model(name))
    driver_settings = settings | {"engine": "driver", "blocks": 3}
    shuffled_path = parquet(TRAIN.sample(frac=1, random_state=1), row_group_size=700)
    driver_model = sparkcf.train(train_path, name, settings=driver_settings)
    expected_lists = to_pandas(driver_model.recommend())
    assert to_pandas(sparkcf.train(shuffled_path, name, settings=driver_settings).recommend()).equals(expected_lists)

    spark_model = sparkcf.train(shuffled_path, name, settings=settings | {"engine": "spark", "blocks": 2})
    assert spark_model.fitted_model.history.executor.name == "spark"
    if name == "ranker":
        assert spark_model.summary["training"]["chosen"] == "ranker"
    expected_scores = predict_scores(driver_model, held_out_path)
    tolerance = MULTI_STAGE_TOLERANCES.get(name, ROUNDING_TOLERANCE)
    assert (
        compute_rmse(predict_scores(spark_model, held_out_path), expected_scores) <= tolerance * expected_scores.std()
    )
    min_overlap = 0.9 if name in MULTI_STAGE_TOLERANCES else 0.99
    assert len(expected_lists.merge(to_pandas(spark_model.recommend()), on=PAIR)) >= min_overlap * 10 * USER_COUNT


@every_algorithm
def test_unknown_ids_get_a_marked_fallback(name, get_model, parquet):
    model = get_model(name)
    predictions = to_pandas(model.predict(parquet({"user": [0, 999, 0, 999], "item": [0, 0, 999, 999]})))
    assert predictions.source.tolist() == ["model", "fallback", "fallback", "fallback"]
    assert np.isfinite(predictions.prediction).all()
    if is_rating_model(model):
        assert predictions.prediction.between(1, 5).all()
    assert to_pandas(model.recommend(5, users=parquet({"user": [999]}))).source.tolist() == ["fallback"] * 5


@every_algorithm
@pytest.mark.parametrize("top", [5, 1000])
def test_list_has_top_or_all_eligible_items_in_score_order(name, top, get_model):
    lists = to_pandas(get_model(name).recommend(top))
    assert lists.groupby("user").size().equals(np.minimum(top, ITEM_COUNT - TRAIN.groupby("user").size()))
    assert not lists.duplicated(PAIR).any()
    assert lists.merge(TRAIN, on=PAIR).empty
    assert (lists["rank"] == lists.groupby("user").cumcount() + 1).all()
    assert np.isfinite(lists.score).all()
    assert (lists.groupby("user").score.diff().dropna() <= 0).all()


@every_algorithm
def test_filters_apply_before_the_cutoff(name, get_model, parquet):
    allowed_items = set(range(0, ITEM_COUNT, 5))
    allow_path = parquet({"item": sorted(allowed_items)})
    lists = to_item_lists(get_model(name).recommend(6, allow=allow_path, block=parquet(TEST[PAIR])))
    excluded_items = pd.concat([TRAIN, TEST]).groupby("user").item.agg(set)
    for user in range(USER_COUNT):
        eligible_items = allowed_items - excluded_items[user]
        assert set(lists[user]) <= eligible_items
        assert len(lists[user]) == min(6, len(eligible_items))


@every_algorithm
def test_new_user_is_folded_in(name, get_model, parquet):
    history = generate_planted_ratings(seed=5).query("user < 20")
    new_events = history.assign(user=history.user + 1000)
    lists = to_pandas(get_model(name).recommend(3, users=parquet(new_events[["user"]]), fresh=parquet(new_events)))
    assert len(lists) == 60
    assert lists.merge(new_events, on=PAIR).empty
    assert set(lists.source) == {"fold_in"}
    if name not in NON_PERSONALIZED:
        assert compute_in_group_fraction(lists.user, lists.item) > 0.7


@every_algorithm
def test_equal_scores_are_ordered_by_id(name, parquet):
    """Items 10 to 19 have identical ratings, and user 6 has seen none of them."""
    identical_ratings = [(user, item, 5.0) for user in range(6) for item in range(10, 20)]
    other_ratings = [(user, 1, 2.0 + user % 3) for user in range(7)]
    events = pd.DataFrame([*identical_ratings, *other_ratings], columns=["user", "item", "rating"])
    scores = []
    for block_count in (1, 7):
        settings = {"blocks": block_count, **FEWER_SUBMODELS.get(name, {})}
        model = sparkcf.train(parquet(events.sample(frac=1, random_state=block_count)), name, settings=settings)
        lists = to_pandas(model.recommend())
        assert sorted(lists.item) == list(range(10, 20))
        # Scores are clipped to the rating scale after ranking, so only those below its top are true ties.
        unclipped = lists[lists.score != 5]
        assert (
            unclipped.item.tolist() == unclipped.sort_values(["score", "item"], ascending=[False, True]).item.tolist()
        )
        if name not in ALGORITHMS_WITHOUT_TIES:
            assert len(unclipped) == 10 and unclipped.score.nunique() < 10
        scores.append(lists.score)
    assert np.allclose(*scores, atol=1e-3)


@every_algorithm
@pytest.mark.parametrize("rows", [[(1, 1, 4.0)], [(1, 1, 4.0), (2, 2, 1.0)], [(1, 1, 0.0), (1, 2, 0.0), (2, 1, 3.0)]])
def test_smallest_logs_train(name, rows, parquet):
    events = pd.DataFrame(rows, columns=["user", "item", "rating"])
    model = sparkcf.train(parquet(events), name, settings={"bayes.sweeps": 10})
    assert np.isfinite(predict_scores(model, parquet(events))).all()
    assert len(to_pandas(model.recommend())) == events.user.nunique() * events.item.nunique() - len(events)


@pytest.mark.parametrize("name", sorted(set(ALGORITHM_NAMES) - NON_PERSONALIZED))
def test_similar_items_and_explanations_are_in_the_same_group(name, get_model):
    similar = to_pandas(get_model(name).similar(3))
    assert len(similar) == 3 * ITEM_COUNT
    assert (similar.item != similar.similar_item).all()
    assert compute_in_group_fraction(similar.item, similar.similar_item) > 0.8
    lists = to_pandas(get_model(name).recommend(2, settings={"explain": True}))
    assert len(lists.merge(TRAIN, left_on=["user", "because"], right_on=PAIR)) == len(lists)
    assert compute_in_group_fraction(lists.because, lists.item) > 0.8
