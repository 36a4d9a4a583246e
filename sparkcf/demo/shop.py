"""Generate a synthetic shop, in which each user prefers one or two subcategories and one price tier."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pyarrow as pa

from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY

# The products of the two subcategories of each category. All subcategories must have the same number of products.
CATEGORIES = {
    "kitchen": ("bread tin, rolling pin, dough scraper, proving basket", "wok, cleaver, bamboo steamer, rice cooker"),
    "coffee": (
        "espresso maker, tamper, milk jug, espresso cups",
        "pour-over cone, paper filters, kettle, hand grinder",
    ),
    "outdoors": ("tent, sleeping bag, camp stove, lantern", "hiking boots, daypack, trekking poles, rain jacket"),
    "sport": ("running shoes, running socks, sports watch, water belt", "yoga mat, yoga blocks, bolster, foam roller"),
    "cycling": ("road helmet, bib shorts, bottle cage, track pump", "bike lock, pannier, bike lights, mudguards"),
    "garden": ("seed trays, trowel, watering can, cold frame", "secateurs, pruning saw, hedge shears, garden gloves"),
    "art": ("watercolours, brush set, cotton paper, easel", "sketchbook, pencil set, fineliners, charcoal"),
    "music": ("guitar strings, capo, clip tuner, guitar strap", "turntable, record brush, stylus, record crate"),
}
SUBCATEGORY_COUNT = sum(len(subcategories) for subcategories in CATEGORIES.values())
# Each product is sold as one item in each tier.
PRICE_TIERS = ("Basic", "Classic", "Deluxe")
TIER_PRICE_RATIO = 1.6
FIRST_USER_ID = 1001
FIRST_ITEM_NUMBER = 100

# The probabilities that a view is in the user's first subcategory, in the second, and in a random one.
VIEW_SOURCE_PROBABILITIES = (0.5, 0.25, 0.25)
TIER_MATCH_UTILITY = 1.2
TIER_MATCH_AFFINITY = 0.6
BASE_CART_PROBABILITY = 0.35
CART_PROBABILITY_PER_AFFINITY = 0.25
PURCHASE_PROBABILITY = 0.75
BASE_RATING = 2.5
RATING_PER_AFFINITY = 1.3
RATING_PROBABILITY = 0.7

# The stages of the purchase funnel, and the mean delay of each after the previous one.
BEHAVIORS = ("view", "cart", "buy")
MEAN_DELAY_DAYS = (0, 1, 4)
START_TIME = np.datetime64("2024-01-01", "s")
DURATION_DAYS = 180


@dataclass(frozen=True, kw_only=True)
class _Catalog:
    """The items, sorted by subcategory, product and tier. Each array has one element per item."""

    ids: Array
    names: Array
    categories: Array
    subcategories: Array
    tiers: Array
    log_popularities: Array
    rating_biases: Array


@dataclass(frozen=True, kw_only=True)
class _Preferences:
    """Each user's two preferred subcategories (users × 2), which may be equal, and preferred price tier."""

    subcategories: Array
    tiers: Array


def generate_shop(user_count: int = 1500, seed: int = 0) -> tuple[pa.Table, pa.Table]:
    """Generate the events and the item attributes of a shop.

    Args:
        user_count: The number of users.
        seed: The seed of every random draw.

    Returns:
        The events (`user, item, behavior, rating, timestamp`), in which only some purchases have a rating, and the
        items (`item, name, category, price`).
    """
    rng = np.random.default_rng(seed)
    catalog = _generate_catalog(rng)
    preferences = _generate_preferences(user_count, rng)
    users, items = _sample_viewed_pairs(catalog, preferences, rng)
    events = _generate_events(users, items, catalog=catalog, preferences=preferences, rng=rng)

    base_prices = rng.uniform(low=8, high=60, size=len(catalog.ids) // len(PRICE_TIERS))
    prices = (base_prices.repeat(len(PRICE_TIERS)) * TIER_PRICE_RATIO**catalog.tiers).round()
    return events, pa.table(
        {"item": catalog.ids, "name": catalog.names, "category": catalog.categories, "price": prices}
    )


def _generate_catalog(rng: np.random.Generator) -> _Catalog:
    product_lists = [(category, text.split(", ")) for category, texts in CATEGORIES.items() for text in texts]
    rows = [
        (f"{PRICE_TIERS[tier]} {product_name}", category, subcategory, tier)
        for subcategory, (category, product_names) in enumerate(product_lists)
        for product_name, tier in product(product_names, range(len(PRICE_TIERS)))
    ]
    names, categories, subcategories, tiers = map(np.array, zip(*rows, strict=True))
    return _Catalog(
        ids=np.char.add("sku-", (np.arange(len(rows)) + FIRST_ITEM_NUMBER).astype(str)),
        names=names,
        categories=categories,
        subcategories=subcategories,
        tiers=tiers,
        log_popularities=rng.normal(scale=0.9, size=len(rows)),
        rating_biases=rng.normal(scale=0.45, size=len(rows)),
    )


def _generate_preferences(user_count: int, rng: np.random.Generator) -> _Preferences:
    zipf_weights = rng.permutation(1 / np.arange(2, SUBCATEGORY_COUNT + 2))
    return _Preferences(
        subcategories=rng.choice(SUBCATEGORY_COUNT, (user_count, 2), p=zipf_weights / zipf_weights.sum()),
        tiers=rng.integers(len(PRICE_TIERS), size=user_count),
    )


def _sample_viewed_pairs(catalog: _Catalog, preferences: _Preferences, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the user and item indices of the distinct viewed pairs. A view draws a subcategory, then an item in it."""
    user_count, preferred_count = preferences.subcategories.shape
    view_counts = np.ceil(rng.lognormal(mean=2.7, sigma=0.8, size=user_count)).astype(int)
    users = np.repeat(np.arange(user_count), view_counts)

    view_sources = rng.choice(len(VIEW_SOURCE_PROBABILITIES), len(users), p=VIEW_SOURCE_PROBABILITIES)
    preferred_subcategories = preferences.subcategories[users, view_sources % preferred_count]
    random_subcategories = rng.integers(SUBCATEGORY_COUNT, size=len(users))
    subcategories = np.where(view_sources < preferred_count, preferred_subcategories, random_subcategories)

    # The argmax after Gumbel noise is a sample from the softmax of the utilities.
    candidates = np.arange(len(catalog.ids)).reshape(SUBCATEGORY_COUNT, -1)[subcategories]
    matches_tier = catalog.tiers[candidates] == preferences.tiers[users, None]
    utilities = catalog.log_popularities[candidates] + TIER_MATCH_UTILITY * matches_tier
    choices = (utilities + rng.gumbel(size=candidates.shape)).argmax(axis=1)
    items = candidates[np.arange(len(users)), choices]
    pairs = np.unique(np.column_stack([users, items]), axis=0)
    return pairs[:, 0], pairs[:, 1]


def _generate_events(
    users: Array, items: Array, *, catalog: _Catalog, preferences: _Preferences, rng: np.random.Generator
) -> pa.Table:
    """Simulate the purchase funnel of each viewed pair (`users[i]`, `items[i]`), and return the events by time."""
    pair_count = len(users)
    matches_subcategory = (catalog.subcategories[items, None] == preferences.subcategories[users]).any(axis=1)
    matches_tier = catalog.tiers[items] == preferences.tiers[users]
    affinities = matches_subcategory + TIER_MATCH_AFFINITY * matches_tier
    is_carted = rng.random(pair_count) < BASE_CART_PROBABILITY + CART_PROBABILITY_PER_AFFINITY * affinities
    is_bought = is_carted & (rng.random(pair_count) < PURCHASE_PROBABILITY)

    user_biases = rng.normal(scale=0.35, size=len(preferences.tiers))
    noise = rng.normal(scale=0.4, size=pair_count)
    scores = BASE_RATING + RATING_PER_AFFINITY * affinities + catalog.rating_biases[items] + user_biases[users] + noise
    ratings = np.where(rng.random(pair_count) < RATING_PROBABILITY, scores.round().clip(1, 5), np.nan)

    # `delays`, `days` and `is_reached` are stages × pairs.
    view_days = rng.uniform(0, DURATION_DAYS, pair_count)
    delays = rng.exponential(np.array(MEAN_DELAY_DAYS)[:, None], (len(BEHAVIORS), pair_count))
    days = view_days + delays.cumsum(axis=0)
    is_reached = np.array([np.ones(pair_count, bool), is_carted, is_bought])
    stages, pair_indices = np.nonzero(is_reached & (days < DURATION_DAYS))

    event_ratings = np.where(stages == BEHAVIORS.index("buy"), ratings[pair_indices], np.nan)
    seconds = (days[stages, pair_indices] * SECONDS_PER_DAY).astype(int)
    columns = {
        "user": users[pair_indices] + FIRST_USER_ID,
        "item": catalog.ids[items[pair_indices]],
        "behavior": np.array(BEHAVIORS)[stages],
        "rating": pa.array(event_ratings, from_pandas=True),
        "timestamp": START_TIME + seconds.astype("timedelta64[s]"),
    }
    return pa.table(columns).sort_by("timestamp")
