"""Every rule applies before truncation to N: a list equals a greedy selection from the full ranking."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import sparkcf
from tests.helpers.logs import generate_planted_ratings, to_item_lists, to_pandas

USER_COUNT = 240
ITEM_COUNT = 80
RARE_SHELF_ITEMS = (78, 79)


def get_tags(item):
    """Return no, one or two tags."""
    if item % 11 == 0:
        return []
    return [f"c{item % 5}", "sale"] if item % 7 == 0 else [f"c{item % 5}"]


def select_greedily(ranking, list_length, max_per_tag):
    selected = []
    tag_counts = Counter()
    for item in ranking:
        if max_per_tag is None or all(tag_counts[tag] < max_per_tag for tag in get_tags(item)):
            selected.append(item)
            tag_counts.update(get_tags(item))
    return selected[:list_length]


@pytest.fixture(scope="module", params=["ials", "als", "popular"])
def model(request, parquet):
    items = {
        "item": range(ITEM_COUNT),
        "tags": [get_tags(item) for item in range(ITEM_COUNT)],
        "shelf": ["b" if item in RARE_SHELF_ITEMS else "a" for item in range(ITEM_COUNT)],
    }
    events_path = parquet(generate_planted_ratings())
    return sparkcf.train(events_path, request.param, items=parquet(items), settings={"blocks": 3})


@pytest.fixture(scope="module")
def target_users(parquet):
    """Every third user, including some that the model lacks."""
    return parquet({"user": range(0, USER_COUNT + 10, 3)})


@pytest.fixture(scope="module")
def target_rankings(model, target_users):
    return to_item_lists(model.recommend(ITEM_COUNT, users=target_users))


@pytest.mark.parametrize(("list_length", "max_per_tag"), [(10, None), (3, 1), (12, 2), (60, 1)])
def test_recommend_with_rules_matches_greedy_selection(
    model, parquet, target_users, target_rankings, list_length, max_per_tag
):
    rng = np.random.default_rng(list_length)
    allowed_items = set(rng.choice(ITEM_COUNT, 45, replace=False).tolist())
    block = pd.DataFrame({"user": rng.integers(0, 260, 3000), "item": rng.integers(0, 90, 3000)})
    blocked_pairs = set(zip(block.user, block.item, strict=True))
    settings = {"recommend.category": "tags", "recommend.per_category": max_per_tag} if max_per_tag else {}
    expected = {}
    for user, ranking in target_rankings.items():
        eligible_items = [item for item in ranking if item in allowed_items and (user, item) not in blocked_pairs]
        expected[user] = select_greedily(eligible_items, list_length, max_per_tag)

    allow = parquet({"item": [*allowed_items, 5000]})
    actual = model.recommend(list_length, users=target_users, allow=allow, block=parquet(block), settings=settings)
    assert to_item_lists(actual) == expected
    for _, user_rows in to_pandas(actual).groupby("user"):
        assert list(user_rows["rank"]) == list(range(1, len(user_rows) + 1))
        assert user_rows.score.is_monotonic_decreasing


def test_category_cap_with_rare_category_searches_whole_ranking(model):
    actual = to_item_lists(model.recommend(2, settings={"recommend.category": "shelf", "recommend.per_category": 1}))
    for user, ranking in to_item_lists(model.recommend(ITEM_COUNT)).items():
        best_item_by_shelf = {}
        for item in ranking:
            best_item_by_shelf.setdefault(item in RARE_SHELF_ITEMS, item)
        assert actual[user] == list(best_item_by_shelf.values())


def test_recommend_with_blocked_items_fills_lists_with_others(model, parquet):
    actual = to_pandas(model.recommend(5, block=parquet({"item": range(0, ITEM_COUNT, 2)})))
    assert (actual.item % 2 == 1).all()
    assert len(actual) == USER_COUNT * 5


def test_recommend_with_invalid_rule_names_cause(model, parquet):
    with pytest.raises(sparkcf.UserError, match="--allow table has no item id in common"):
        model.recommend(allow=parquet({"item": ["sku-1"]}))
    with pytest.raises(sparkcf.UserError, match="no item attribute 'brand': it has tags, shelf"):
        model.recommend(settings={"recommend.category": "brand", "recommend.per_category": 1})
