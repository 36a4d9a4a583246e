"""Ratings, positive pairs and seen pairs of small blocks of events."""

from typing import NamedTuple

import numpy as np
import pytest

from sparkcf.data.feedback import UNNAMED_BEHAVIORS, FeedbackRules, select_ratings
from sparkcf.data.schema import BEHAVIOR, RATING, TIMESTAMP
from sparkcf.errors import UserError
from sparkcf.kernels.block import Block, Entries
from sparkcf.settings.feedback import EventSettings

BEHAVIOR_NAMES = ("buy", "cart", "return", "view")
BUY, CART, RETURN, VIEW = range(len(BEHAVIOR_NAMES))
USER_COUNT = 6
ITEM_COUNT = 5
POSITIVE_THRESHOLD = 3.0
CART_WEIGHT = 0.5


class Event(NamedTuple):
    user: int
    item: int
    behavior: int
    rating: float
    timestamp: float


def build_events(rows, *fields):
    """Return a block of `rows`, each of which has a user, an item and one value for each of `fields`."""
    users, items, *columns = np.array(rows, float).reshape(-1, 2 + len(fields)).T
    arrays = {field.key: column.astype(field.default.dtype) for field, column in zip(fields, columns, strict=True)}
    entries = Entries(users.astype(np.int32), items.astype(np.int32), arrays)
    return Block.from_entries(entries, 0, USER_COUNT, ITEM_COUNT)


def build_rules(behaviors=BEHAVIOR_NAMES, **settings):
    return FeedbackRules.from_settings(behaviors, EventSettings(**settings))


def get_pairs(block):
    return list(zip(block.row_codes.tolist(), block.columns.tolist(), strict=True))


def get_values_by_pair(block):
    return dict(zip(get_pairs(block), block.values.tolist(), strict=True))


def generate_events(event_count, seed):
    """Return random events in timestamp order. About 15% have a rating, and no timestamp repeats."""
    rng = np.random.default_rng(seed)
    ratings = np.where(rng.random(event_count) < 0.15, rng.integers(1, 6, event_count), np.nan)
    users, items, behaviors = rng.integers(0, [5, 5, len(BEHAVIOR_NAMES)], (event_count, 3)).T
    events = map(Event, users, items, behaviors, ratings, rng.permutation(event_count), strict=True)
    return sorted(events, key=lambda event: event.timestamp)


def compute_reference_feedback(events, has_timestamps):
    """Return the strength of each positive pair, the relevant pairs and the seen pairs, one pair at a time."""
    strengths = {}
    relevant_pairs = set()
    seen_pairs = set()
    for pair in {(event.user, event.item) for event in events}:
        pair_events = [event for event in events if (event.user, event.item) == pair]
        behaviors = [event.behavior for event in pair_events]
        ratings = [event.rating for event in pair_events if not np.isnan(event.rating)]
        transactions = [behavior for behavior in behaviors if behavior in (BUY, RETURN)]
        if has_timestamps:
            is_canceled = transactions[-1:] == [RETURN]
            latest_ratings = ratings[-1:]
        else:
            is_canceled = transactions.count(RETURN) >= max(transactions.count(BUY), 1)
            latest_ratings = ratings
        has_low_rating = bool(ratings) and np.mean(latest_ratings) < POSITIVE_THRESHOLD
        weighted_count = behaviors.count(BUY) + CART_WEIGHT * behaviors.count(CART)
        if weighted_count and not is_canceled and not has_low_rating:
            strengths[pair] = np.log2(1 + weighted_count)
            if BUY in behaviors:
                relevant_pairs.add(pair)
        if BUY in behaviors or ratings or is_canceled:
            seen_pairs.add(pair)
    return strengths, relevant_pairs, seen_pairs


def test_select_ratings_repeated_pair_uses_latest_and_averages_ties():
    rows = [(0, 0, 5, 1), (0, 0, 0, 2), (0, 0, np.nan, 3), (1, 0, -1, 7), (1, 0, 4, 7), (2, 2, np.nan, 0)]
    with_timestamps = build_events(rows, RATING, TIMESTAMP)
    without_timestamps = build_events([row[:3] for row in rows], RATING)

    assert get_values_by_pair(select_ratings(with_timestamps)) == {(0, 0): 0, (1, 0): 1.5}
    assert get_values_by_pair(select_ratings(without_timestamps)) == {(0, 0): 2.5, (1, 0): 1.5}


@pytest.mark.parametrize("event_count", [0, 1, 90])
@pytest.mark.parametrize("has_timestamps", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_feedback_rules_on_random_events_match_reference_loop(event_count, has_timestamps, seed):
    events = generate_events(event_count, seed)
    if has_timestamps:
        block = build_events(events, BEHAVIOR, RATING, TIMESTAMP)
    else:
        block = build_events([event[:-1] for event in events], BEHAVIOR, RATING)
    settings = EventSettings(cancels=("return",), liked=POSITIVE_THRESHOLD, weights={"cart": CART_WEIGHT, "view": 0.0})
    rules = FeedbackRules.from_settings(BEHAVIOR_NAMES, settings).with_learned_weights(np.ones(4), np.ones(4), settings)

    expected_strengths, expected_relevant, expected_seen = compute_reference_feedback(events, has_timestamps)
    assert get_values_by_pair(rules.select_positive(block)) == pytest.approx(expected_strengths)
    assert set(get_pairs(rules.select_relevant(block))) == expected_relevant
    assert set(get_pairs(rules.select_seen(block))) == expected_seen


def test_feedback_rules_rating_below_threshold_is_seen_and_not_positive():
    events = build_events([(0, 0, 3.1), (0, 1, 3.0), (5, 4, 0)], RATING)
    rules = build_rules(UNNAMED_BEHAVIORS, liked=3.1)

    assert get_values_by_pair(rules.select_positive(events)) == {(0, 0): 1}
    assert get_pairs(rules.select_seen(events)) == get_pairs(events)


@pytest.mark.parametrize(("seen", "expected_items"), [(None, [0]), ((), []), ((" Cart", "VIEW"), [1, 2])])
def test_select_seen_with_seen_setting_returns_named_behaviors(seen, expected_items):
    events = build_events([(0, 0, BUY), (0, 1, CART), (0, 2, VIEW)], BEHAVIOR)
    assert build_rules(seen=seen).select_seen(events).columns.tolist() == expected_items


def test_count_behaviors_beyond_uint16_saturates_and_keeps_latest_timestamp():
    events = build_events([(0, 0, VIEW, timestamp) for timestamp in range(70_000)], BEHAVIOR, TIMESTAMP)
    actual = build_rules().count_behaviors(events)

    assert actual.behavior_counts.tolist() == [[0, 0, 0, 65535]]
    assert actual.timestamps.tolist() == [69_999]


def test_with_learned_weights_higher_conversion_rate_gives_higher_weight():
    actual = build_rules(("buy", "cart", "fav", "view")).with_learned_weights(
        pair_counts=np.array([10, 998, 998, 10**6]),
        conversion_counts=np.array([10, 249, 39, 0]),
        settings=EventSettings(),
    )
    assert actual.weights == (1, 0.5, 0.2, 0.05)


def test_from_settings_cancellation_absent_from_input_is_appended():
    assert build_rules(("buy", "view"), cancels=("refund",)).behaviors == ("buy", "view", "refund")


@pytest.mark.parametrize(
    ("behaviors", "settings", "message"),
    [
        (("click", "view"), {}, "events.target to one of: click, view"),
        (("buy", "order"), {}, "events.target"),
        (BEHAVIOR_NAMES, {"target": "sale"}, "events.target names 'sale'"),
        (BEHAVIOR_NAMES, {"cancels": ("retrun",)}, "events.cancels names 'retrun'"),
        (BEHAVIOR_NAMES, {"cancels": ("buy",)}, "names the target"),
        (BEHAVIOR_NAMES, {"weights": {"fav": 1}}, "events.weights names 'fav'"),
        (UNNAMED_BEHAVIORS, {"seen": ("buy",)}, "no behavior column"),
    ],
)
def test_from_settings_ambiguous_or_unknown_behavior_raises(behaviors, settings, message):
    with pytest.raises(UserError, match=message):
        build_rules(behaviors, **settings)
