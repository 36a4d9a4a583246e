"""Which users get a list, and how events since training change it."""

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.logs import GROUP_COUNT, generate_planted_ratings, to_item_lists, to_pandas

USER_COUNT = 240
START_TIME = 1_700_000_000
NEW_USER = 900
NEW_ITEM = 5000
SMALL_RANKS = {"ials.rank": 4, "als.rank": 4}


def generate_events(*, has_timestamps=False, has_behaviors=False, has_ratings=False):
    """Return the planted ratings with the requested optional columns, and with some pairs repeated."""
    rng = np.random.default_rng(3)
    events = generate_planted_ratings()
    events = pd.concat([events, events.sample(300, random_state=0).assign(rating=3.0)], ignore_index=True)
    if has_timestamps:
        events["timestamp"] = START_TIME + rng.integers(0, 30 * SECONDS_PER_DAY, len(events))
    if has_behaviors:
        events["behavior"] = rng.choice(["buy", "view"], len(events))
    return events if has_ratings else events.drop(columns="rating")


@pytest.fixture(scope="module")
def model(parquet):
    return sparkcf.train(parquet(generate_planted_ratings()), "ials", settings=SMALL_RANKS)


@pytest.mark.parametrize("has_ratings", [False, True])
@pytest.mark.parametrize("has_behaviors", [False, True])
@pytest.mark.parametrize("has_timestamps", [False, True])
def test_fresh_log_with_training_events_ignores_them(parquet, has_timestamps, has_behaviors, has_ratings):
    events = generate_events(has_timestamps=has_timestamps, has_behaviors=has_behaviors, has_ratings=has_ratings)
    model = sparkcf.train(parquet(events), "ials", settings={**SMALL_RANKS, "blocks": 3})
    original = to_pandas(model.recommend(5))
    pd.testing.assert_frame_equal(to_pandas(model.recommend(5, fresh=parquet(events))), original)

    top_item = original[original.user == 7].item.iloc[0]
    new_event = events.head(1).assign(user=7, item=top_item)
    if has_behaviors:
        new_event = new_event.assign(behavior="buy")
    expected = to_pandas(model.recommend(5, fresh=parquet(new_event)))
    actual = to_pandas(model.recommend(5, fresh=parquet(pd.concat([events, new_event]))))
    pd.testing.assert_frame_equal(actual, expected)
    assert set(actual[actual.source == "fold_in"].user) == {7}
    assert top_item not in set(actual[actual.user == 7].item)


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_new_user_is_folded_in_unless_all_items_are_new(model, parquet, engine):
    cold_user = NEW_USER + 1
    fresh = {"user": [NEW_USER] * 8 + [cold_user], "item": [*range(2, 34, GROUP_COUNT), NEW_ITEM], "rating": [5.0] * 9}
    actual = to_pandas(model.recommend(5, fresh=parquet(fresh), settings={"engine": engine}))
    new_user_rows = actual[actual.user == NEW_USER]
    assert set(new_user_rows.source) == {"fold_in"}
    assert set(new_user_rows.item % GROUP_COUNT) == {2}
    assert new_user_rows.item.min() >= 34
    assert list(actual[actual.user == cold_user].source) == ["fallback"] * 5
    assert set(actual[actual.user < NEW_USER].source) == {"model"}


@pytest.mark.parametrize("algorithm", ["als", "ials"])
@pytest.mark.parametrize(("has_timestamps", "has_behaviors"), [(False, False), (False, True), (True, False)])
def test_fresh_rating_replaces_old_rating(parquet, algorithm, has_timestamps, has_behaviors):
    events = generate_events(has_timestamps=has_timestamps, has_behaviors=has_behaviors, has_ratings=True)
    events = events.drop_duplicates(["user", "item"])
    model = sparkcf.train(parquet(events), algorithm, settings=SMALL_RANKS)
    inverted = events[events.user == 0].drop(columns="timestamp", errors="ignore")
    inverted = inverted.assign(rating=np.where(inverted.rating > 3, 1.0, 5.0))
    lists = to_pandas(model.recommend(5, fresh=parquet(pd.concat([inverted, inverted.assign(user=NEW_USER)]))))
    actual = lists[lists.user == 0]
    expected = lists[lists.user == NEW_USER]
    assert list(actual.item) == list(expected.item)
    assert list(actual.item) != to_item_lists(model.recommend(5))[0]
    # For ials, an old event whose rating was replaced still counts as a behavior.
    if not has_behaviors or algorithm == "als":
        np.testing.assert_allclose(actual.score, expected.score, rtol=1e-4)


def test_fresh_rating_with_older_timestamp_changes_nothing(parquet):
    events = generate_events(has_timestamps=True, has_ratings=True)
    model = sparkcf.train(parquet(events), "als", settings=SMALL_RANKS)
    older_events = events[events.user == 0].assign(rating=1.0, timestamp=START_TIME - SECONDS_PER_DAY)
    pd.testing.assert_frame_equal(to_pandas(model.recommend(fresh=parquet(older_events))), to_pandas(model.recommend()))


def test_fresh_event_without_rating_counts_as_seen(model, parquet):
    top_items = to_item_lists(model.recommend(3))[0]
    actual = to_item_lists(model.recommend(3, fresh=parquet({"user": [0] * 3, "item": top_items})))[0]
    assert not set(actual) & set(top_items)


def test_empty_fresh_log_changes_nothing(model, parquet):
    fresh = parquet(generate_planted_ratings().head(0))
    assert to_item_lists(model.recommend(fresh=fresh)) == to_item_lists(model.recommend())


def test_unknown_fresh_behavior_is_ignored_unless_it_names_target(parquet, caplog):
    model = sparkcf.train(parquet(generate_events(has_behaviors=True)), "ials", settings=SMALL_RANKS)
    top_items = to_item_lists(model.recommend(3))[0]

    def recommend_after(*behaviors):
        fresh = {"user": [0] * 3, "item": top_items, "behavior": list(behaviors)}
        return set(to_item_lists(model.recommend(80, fresh=parquet(fresh)))[0])

    assert recommend_after("buy", "view", "share") & set(top_items) == set(top_items[1:])
    assert "no weight for share" in caplog.text
    with pytest.raises(sparkcf.UserError, match="has purchase, and the model knows buy, view"):
        recommend_after("purchase", "view", "view")


def test_recommend_for_users_lists_only_them_known_or_not(model, parquet):
    actual = to_pandas(model.recommend(4, users=parquet({"user": [5, 777, 5, 3]})))
    expected_sources = {3: ["model"] * 4, 5: ["model"] * 4, 777: ["fallback"] * 4}
    assert actual.groupby("user").source.agg(list).to_dict() == expected_sources
    assert list(actual[actual.user == 5].item) == to_item_lists(model.recommend(4))[5]


def test_active_days_selects_recently_active_users(parquet):
    events = generate_planted_ratings()
    events["timestamp"] = START_TIME + events.user % 10 * SECONDS_PER_DAY
    model = sparkcf.train(parquet(events), "popular")
    settings = {"recommend.active_days": 2}
    expected_users = {user for user in range(USER_COUNT) if user % 10 >= 7}
    assert set(to_item_lists(model.recommend(settings=settings))) == expected_users

    # An event on an item that the model lacks is activity too. The old events in a fresh log are not.
    new_event = {"user": [0], "item": [NEW_ITEM], "rating": [5.0], "timestamp": [START_TIME + 11 * SECONDS_PER_DAY]}
    fresh = parquet(pd.concat([events, pd.DataFrame(new_event)]))
    assert set(to_item_lists(model.recommend(fresh=fresh, settings=settings))) == {0, *range(9, USER_COUNT, 10)}


def test_active_days_without_timestamps_raises(model):
    with pytest.raises(sparkcf.UserError, match="needs a timestamp column"):
        model.recommend(settings={"recommend.active_days": 2})
