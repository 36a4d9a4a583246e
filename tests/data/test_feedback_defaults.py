"""The default interpretation of ratings, amounts, behaviors and outliers, compared with similar ordinary inputs."""

import time

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.logs import to_item_lists, to_pandas
from tests.helpers.released import SMALL_MODEL_SETTINGS

USER_COUNT = 400
ITEM_COUNT = 120
GROUP_COUNT = 4
START_TIME = 1_700_000_000
YEAR_2099_TIME = 4_070_908_800
YEAR_1_TIME = -62_135_596_800
PAIR_COLUMNS = ["user", "item"]


def generate_grouped_events():
    """Return about 12 events for each user, nearly all on items of the group `user % GROUP_COUNT`."""
    in_group = np.arange(1, USER_COUNT + 1)[:, None] % GROUP_COUNT == np.arange(ITEM_COUNT) % GROUP_COUNT
    users, items = np.nonzero(np.random.default_rng(0).random(in_group.shape) < np.where(in_group, 0.38, 0.007))
    return pd.DataFrame({"user": users + 1, "item": items})


EVENTS = generate_grouped_events()
ROW_COUNT = len(EVENTS)
STARS = np.random.default_rng(1).choice([1.0, 2, 3, 4, 5], ROW_COUNT, p=[0.03, 0.05, 0.15, 0.35, 0.42])
TIMESTAMPS = START_TIME + np.random.default_rng(2).integers(0, 50 * SECONDS_PER_DAY, ROW_COUNT)


@pytest.fixture
def train(parquet):
    """A function that trains a model on an in-memory table."""

    def train_model(events, algorithm="ease", **settings):
        return sparkcf.train(parquet(events), algorithm, settings=settings)

    return train_model


def is_in_group(lists):
    return lists.user.astype(int) % GROUP_COUNT == lists.item.astype(int) % GROUP_COUNT


def get_recommended_items(model):
    return set(to_pandas(model.recommend()).item)


def compute_in_group_fraction(model):
    """Return the fraction of the top 5 items that are in the user's group and are not from the fallback."""
    lists = to_pandas(model.recommend(5))
    lists = lists[lists.user.astype(str).isin(map(str, range(1, USER_COUNT + 1)))]
    return (is_in_group(lists) & (lists.source == "model")).mean()


def get_decisions(model):
    return " ".join(model.summary["data"].get("decisions", []))


def append_rows(events, **columns):
    return pd.concat([events, pd.DataFrame(columns)], ignore_index=True)


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_outlier_rating_on_either_engine_is_dropped_and_counted(train, engine):
    events = EVENTS.assign(rating=STARS)
    model = train(append_rows(events, user=[9999], item=[9999], rating=[10]), engine=engine)
    assert to_item_lists(model.recommend()) == to_item_lists(train(events).recommend())
    assert list(model.summary["data"]["dropped"].values()) == [1]


@pytest.mark.parametrize("outlier_rating", [10, 50, 1e9, -1, -999])
def test_outlier_rating_changes_no_prediction(train, parquet, outlier_rating):
    events = EVENTS.assign(rating=STARS)
    model = train(append_rows(events, user=[1], item=[0], rating=[outlier_rating]), "als")
    pairs = parquet(EVENTS)
    assert to_pandas(model.predict(pairs)).equals(to_pandas(train(events, "als").predict(pairs)))


@pytest.mark.parametrize(("rare_rating", "row_count"), [(6, 1), (0, 1), (10, 100)])
def test_rare_rating_that_is_kept_leaves_four_stars_positive(train, rare_rating, row_count):
    ratings = np.minimum(STARS, 4 + np.arange(ROW_COUNT) % 2)
    ratings[:row_count] = rare_rating
    summary = train(EVENTS.assign(rating=ratings), "popular").summary["data"]
    assert summary["dropped"] == {}
    assert 3 < summary["ratings"]["liked"] <= 4


@pytest.mark.parametrize(
    ("ratings", "expected_threshold"),
    [
        ([2, 3, 4, 5], 3.5),
        ([1, 5, 5, 5, 5, 5], 3.75),
        ([1, 1, 1, 5], 3),
        ([0, 0, 0, 1], 0.5),
        ([0] * 399 + [1], 1 / 400),
        ([-2], -2),
    ],
)
def test_positive_threshold_follows_the_distribution(train, ratings, expected_threshold):
    model = train(EVENTS.head(2400).assign(rating=np.resize(ratings, 2400)), "popular")
    assert model.summary["data"]["ratings"]["liked"] == pytest.approx(expected_threshold)


def generate_amounts(distribution):
    rng = np.random.default_rng(3)
    return {
        "pareto": np.minimum(np.ceil(rng.pareto(0.6, ROW_COUNT)), 400_000),
        "log_uniform": np.round(400_000 ** rng.random(ROW_COUNT)),
        "uniform": rng.integers(1, 400_000, ROW_COUNT),
        "geometric": rng.geometric(0.6, ROW_COUNT),
        "hours": rng.lognormal(1, 1.5, ROW_COUNT),
    }[distribution]


@pytest.mark.parametrize("distribution", ["pareto", "log_uniform", "uniform", "geometric", "hours"])
def test_amounts_make_every_pair_positive(train, distribution):
    model = train(EVENTS.assign(rating=generate_amounts(distribution)))
    assert compute_in_group_fraction(model) > 0.98
    assert "events.values" in get_decisions(model)
    assert model.summary["data"]["dropped"] == {}


@pytest.mark.parametrize("algorithm", ["auto", "ials", "itemknn", "mvfc"])
def test_amounts_in_a_headerless_file_give_the_same_lists_after_loading(spark, tmp_path, algorithm):
    EVENTS.assign(rating=generate_amounts("pareto")).to_csv(tmp_path / "plays.csv", header=False, index=False)
    model = sparkcf.train(tmp_path / "plays.csv", algorithm, settings={"ranker.trees": 10, "mvfc.clusters": 4})
    model.save(tmp_path / "model")
    lists = to_pandas(sparkcf.load(tmp_path / "model").recommend(5, fresh=tmp_path / "plays.csv"))
    assert lists.equals(to_pandas(model.recommend(5)))
    assert is_in_group(lists).mean() > 0.9


def test_amounts_of_zero_are_not_positive_and_the_setting_overrides(train):
    events = EVENTS.assign(rating=generate_amounts("pareto"))
    unplayed = append_rows(events, user=np.arange(1, USER_COUNT + 1), item=500, rating=0)
    assert 500 not in get_recommended_items(train(unplayed, "popular"))
    assert train(events, **{"events.values": "ratings"}).summary["data"]["ratings"]["liked"] > 10


@pytest.mark.parametrize(
    ("low", "high", "mean", "std"),
    [(0, 100, 70, 20), (0, 100, 50, 30), (0, 100, 15, 25), (0, 10, 5, 4), (0, 10, 2, 3), (-10, 10, 0, 5), (0, 5, 2, 2)],
)
def test_ordinary_scale_with_true_zeros_stays_ratings(train, low, high, mean, std):
    ratings = np.random.default_rng(4).normal(mean, std, ROW_COUNT).round().clip(low, high)
    summary = train(EVENTS.assign(rating=ratings), "popular").summary["data"]
    assert "decisions" not in summary
    assert summary["ratings"]["count"] == ROW_COUNT
    assert summary["ratings"]["liked"] > low


def generate_partly_rated_events(sentinel):
    return EVENTS.assign(rating=np.where(np.random.default_rng(5).random(ROW_COUNT) < 0.57, sentinel, STARS))


@pytest.mark.parametrize("sentinel", [0, -1, 99])
def test_unrated_sentinel_is_a_seen_event_with_no_rating(train, parquet, sentinel):
    events = generate_partly_rated_events(sentinel)
    model = train(events, "als")
    assert to_pandas(model.predict(parquet(EVENTS))).prediction.mean() == pytest.approx(STARS.mean(), abs=0.1)
    assert to_pandas(model.recommend()).merge(EVENTS).empty
    assert f"rating {sentinel} " in get_decisions(model)
    assert "events.unrated" in get_decisions(model)
    assert compute_in_group_fraction(train(events)) > 0.98


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_unrated_events_and_outlier_users_work_with_every_algorithm(parquet, algorithm):
    events = generate_partly_rated_events(0).query("user <= 120")
    events = append_rows(events, user=0, item=np.arange(600), rating=1.0)
    model = sparkcf.train(parquet(events), algorithm, settings=SMALL_MODEL_SETTINGS | {"stack.members": "als,baseline"})
    lists = to_pandas(model.recommend(3))
    assert lists.groupby("user").size().tolist() == [3] * 121
    assert lists[lists.user > 0].merge(events[PAIR_COLUMNS]).empty
    assert np.isfinite(lists.score).all()


def test_unrated_sentinel_also_applies_to_test_and_fresh_events(train, parquet, tmp_path):
    events = generate_partly_rated_events(0)
    evaluation = sparkcf.evaluate(parquet(events[::2]), "baseline", test=parquet(events[1::2]))
    assert evaluation.metrics["baseline"]["rmse"]["value"] < 1.2
    train(events, "als").save(tmp_path / "model")
    fresh = parquet({"user": [9999] * 20, "item": range(20), "rating": [0] * 20})
    lists = to_pandas(sparkcf.load(tmp_path / "model").recommend(fresh=fresh)).query("user == 9999")
    assert lists.score.min() > 3.5
    assert lists.item.min() >= 20
    assert train(events, "als", **{"events.unrated": []}).summary["data"]["ratings"]["mean"] < 2


@pytest.mark.parametrize("name", ["return", "Refund", "order_cancelled", "cancel", "dislike", "not_interested"])
def test_item_returned_by_every_buyer_is_not_recommended(train, name):
    buyers = np.arange(1, 301)
    events = append_rows(EVENTS.assign(behavior="purchase"), user=buyers, item=500, behavior="purchase")
    model = train(append_rows(events, user=buyers, item=500, behavior=name))
    assert 500 not in get_recommended_items(model)
    assert model.summary["data"]["behaviors"][name.lower()]["weight"] == 0
    assert "events.cancels" in get_decisions(model)


@pytest.mark.parametrize(
    ("name", "settings", "is_positive"),
    [
        ("remove_from_cart", {}, False),
        ("unfavorite", {}, False),
        ("return", {"events.cancels": []}, False),
        ("return", {"events.weights": {"return": 0.5}}, True),
        ("return_visit", {}, True),
        ("add_to_cart", {}, True),
    ],
)
def test_behavior_is_positive_unless_its_name_is_negative(train, name, settings, is_positive):
    events = append_rows(EVENTS.assign(behavior="purchase"), user=np.arange(1, 301), item=500, behavior=name)
    assert (500 in get_recommended_items(train(events, **settings))) == is_positive


@pytest.mark.parametrize("column", ["label", "clicked"])
def test_zeros_of_a_label_column_are_not_positive(train, column):
    events = append_rows(EVENTS.assign(**{column: 1}), user=np.arange(1, 301), item=500, **{column: 0})
    model = train(events)
    assert 500 not in get_recommended_items(model)
    assert compute_in_group_fraction(model) > 0.98
    assert f"not positive: {column}=0" in get_decisions(model)


def test_purchase_with_a_zero_label_stays_a_purchase(train):
    model = train(EVENTS.assign(event="purchase", clicked=np.arange(ROW_COUNT) % 2))
    assert model.summary["data"]["behaviors"] == {"purchase": {"events": ROW_COUNT, "weight": 1}}


def test_fresh_return_is_not_positive_for_a_model_with_no_behaviors(train, parquet):
    fresh = parquet({"user": [9999] * 3, "item": [0, 4, 1], "behavior": ["return", "return", "buy"]})
    lists = to_item_lists(train(EVENTS).recommend(5, fresh=fresh))
    assert {item % GROUP_COUNT for item in lists[9999]} == {1}


@pytest.mark.parametrize("events", [EVENTS, EVENTS.assign(behavior="buy")], ids=["no behaviors", "only purchases"])
def test_fresh_dislike_excludes_the_item_for_a_model_trained_without_dislikes(train, parquet, events):
    model = train(events)
    top_item, *expected = to_item_lists(model.recommend(4))[1]
    fresh = parquet({"user": [1], "item": [top_item], "behavior": ["dislike"]})
    assert to_item_lists(model.recommend(3, fresh=fresh))[1] == expected


def test_fresh_events_with_no_known_item_raise(train, parquet):
    with pytest.raises(sparkcf.UserError, match="none of the 120 items"):
        train(EVENTS).recommend(fresh=parquet(EVENTS.assign(item="sku-" + EVENTS.item.astype(str))))


@pytest.mark.parametrize("behaviors", [["watch"], ["watch"] * 9 + ["dislike"]])
def test_only_positive_behavior_is_the_target(train, behaviors):
    model = train(EVENTS.assign(behavior=np.resize(behaviors, ROW_COUNT)))
    assert model.summary["data"]["target"] == "watch"
    assert compute_in_group_fraction(model) > 0.98
    assert to_pandas(model.recommend()).merge(EVENTS).empty


@pytest.mark.parametrize("guest_id", ["NA", "NULL", "0"])
def test_guest_id_is_reported_and_gets_a_fallback_list(cli, tmp_path, guest_id):
    # The guest events concentrate on ten items, which would otherwise co-occur with every item.
    guest_items = np.r_[np.arange(ITEM_COUNT), np.arange(ROW_COUNT * 3 // 2) % 10]
    append_rows(EVENTS, user=guest_id, item=guest_items).to_csv(tmp_path / "log.csv", index=False)
    outcome = cli("train", "--input", tmp_path / "log.csv", "--algorithm", "ials", "--output", tmp_path / "model")
    assert f"{guest_id} ({len(guest_items):,} events)" in outcome.out
    assert "events.outliers" in outcome.out
    lists = to_pandas(sparkcf.load(tmp_path / "model").recommend(5))
    assert lists[lists.user == guest_id].source.tolist() == ["fallback"] * 5
    lists = lists[lists.user != guest_id]
    assert is_in_group(lists).mean() > 0.98


def test_crawler_adds_few_items_to_the_model_and_keeps_its_seen_items(train):
    events = append_rows(EVENTS, user=9999, item=np.arange(60, 20_060))
    model = train(events)
    assert model.summary["data"]["outlier_users"] == ["9999"]
    assert model.summary["training"]["groups"] == 1
    crawler_list = to_item_lists(model.recommend())[9999]
    assert len(crawler_list) == 10
    assert max(crawler_list) < 60
    assert "outlier_users" not in train(events, "popular", **{"events.outliers": []}).summary["data"]


def test_heavy_tail_of_activity_has_no_outlier_user(train):
    rng = np.random.default_rng(6)
    users = np.repeat(np.arange(3000), np.ceil(rng.lognormal(2, 1.3, 3000)).astype(int))
    model = train({"user": users, "item": rng.integers(0, 5000, len(users))}, "popular")
    assert "outlier_users" not in model.summary["data"]


@pytest.mark.parametrize("outlier_time", [YEAR_2099_TIME, START_TIME + 400 * SECONDS_PER_DAY, 0, -1, YEAR_1_TIME])
def test_outlier_time_is_dropped_and_counted(train, outlier_time):
    events = EVENTS.assign(timestamp=TIMESTAMPS)
    settings = {"recommend.active_days": 3}
    model = train(append_rows(events, user=[1], item=[0], timestamp=[outlier_time]), "popular", **settings)
    expected = to_pandas(train(events, "popular", **settings).recommend())
    assert to_pandas(model.recommend()).equals(expected)
    assert 100 < expected.user.nunique() < USER_COUNT
    assert list(model.summary["data"]["dropped"].values()) == [1]


def test_future_timestamp_in_training_or_fresh_events_is_dropped(train, parquet):
    now = int(time.time())
    events = EVENTS.assign(timestamp=TIMESTAMPS - TIMESTAMPS.max() + now)
    settings = {"recommend.active_days": 3}
    model = train(append_rows(events, user=[1], item=[0], timestamp=[now + 7 * SECONDS_PER_DAY]), **settings)
    expected = to_item_lists(train(events, **settings).recommend())
    assert to_item_lists(model.recommend()) == expected
    fresh = parquet({"user": [1], "item": [0], "ts": [YEAR_2099_TIME]})
    assert to_item_lists(model.recommend(fresh=fresh)) == expected


def test_sparse_old_events_are_kept_and_frequent_unknown_times_are_imputed(train):
    events = append_rows(
        EVENTS.assign(timestamp=TIMESTAMPS), user=[1], item=[0], timestamp=[START_TIME - 700 * SECONDS_PER_DAY]
    )
    assert train(events, "popular").summary["data"]["dropped"] == {}
    summary = train(EVENTS.assign(timestamp=np.where(np.arange(ROW_COUNT) % 10, TIMESTAMPS, 0)), "popular").summary
    assert summary["data"]["events"] == ROW_COUNT
    assert summary["data"]["first_second"] == START_TIME // SECONDS_PER_DAY * SECONDS_PER_DAY
