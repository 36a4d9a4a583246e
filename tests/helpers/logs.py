"""Generated event logs with a known structure, and conversions of results for assertions."""

import numpy as np
import pandas as pd

GROUP_COUNT = 4
CATEGORY_COUNT = 10
PAIR = ["user", "item"]


def generate_planted_ratings(users=240, items=80, seed=0):
    """Return ratings from 1 to 5. User u rates the items of group u % GROUP_COUNT more often, and higher."""
    rng = np.random.default_rng(seed)
    in_group = np.arange(users)[:, None] % GROUP_COUNT == np.arange(items) % GROUP_COUNT
    user_ids, item_ids = np.nonzero(rng.random(in_group.shape) < np.where(in_group, 0.65, 0.22))
    user_biases = rng.normal(0, 0.2, users)
    item_biases = rng.normal(0, 0.3, items)
    scores = np.where(in_group[user_ids, item_ids], 4.3, 2.0) + user_biases[user_ids] + item_biases[item_ids]
    ratings = np.clip(np.round(scores + rng.normal(0, 0.4, len(user_ids))), 1, 5)
    return pd.DataFrame({"user": user_ids, "item": item_ids, "rating": ratings})


def generate_random_ratings(seed=0):
    """Return the pairs of `generate_planted_ratings` with uniformly random ratings."""
    events = generate_planted_ratings(seed=seed)
    return events.assign(rating=np.random.default_rng(seed + 1).integers(1, 6, len(events)).astype(float))


def generate_cart_log(users=900, items=200):
    """Return training events, and held-out purchases whose carts are among those events.

    User u mostly interacts with the category u % CATEGORY_COUNT. Carts usually convert, and favorites rarely do.
    """
    rng = np.random.default_rng(0)
    in_category = np.arange(users)[:, None] % CATEGORY_COUNT == np.arange(items) % CATEGORY_COUNT
    user_ids, item_ids = np.nonzero(rng.random(in_category.shape) < np.where(in_category, 0.4, 0.015))
    # An empty behavior is a purchase with no earlier event.
    pairs = pd.DataFrame(
        {"user": user_ids, "item": item_ids, "behavior": rng.choice(["cart", "fav", ""], len(user_ids))}
    )
    conversion_rates = pairs.behavior.map({"cart": 0.9, "fav": 0.02, "": 1})
    purchases = pairs[rng.random(len(pairs)) < conversion_rates].assign(behavior="buy")
    is_held_out = rng.random(len(purchases)) < 0.2
    return pd.concat([pairs[pairs.behavior != ""], purchases[~is_held_out]]), purchases[is_held_out][PAIR]


def split_randomly(events, test_fraction=0.2, seed=0):
    """Return the training rows and the test rows of `events`."""
    is_held_out = np.random.default_rng(seed).random(len(events)) < test_fraction
    return events[~is_held_out].reset_index(drop=True), events[is_held_out].reset_index(drop=True)


def compute_rmse(predicted, actual):
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(actual)) ** 2)))


def to_pandas(dataframe):
    """Collect a Spark DataFrame."""
    return dataframe.toArrow().to_pandas()


def to_item_lists(recommendations):
    """Return each user's items in rank order, from a Spark DataFrame of recommendations."""
    return to_pandas(recommendations).sort_values(["user", "rank"]).groupby("user")["item"].agg(list).to_dict()
