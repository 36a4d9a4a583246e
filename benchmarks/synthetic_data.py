"""The generated datasets. As a script, writes one: synthetic_data.py NAME DIRECTORY SCALE [SOURCE_DIRECTORY]."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

type Array = npt.NDArray[Any]

# Timestamps cover the year before this date.
END_DATE = "2025-01-01"
SECONDS_PER_YEAR = 365 * 86_400
TEST_FRACTION = 0.02
ROW_GROUP_SIZE = 500_000

# A rating is the mean, plus two biases, a low-rank signal whose factors decay in scale, and noise.
MEAN_RATING = 3.4
BIAS_STD = 0.4
SIGNAL_RANK = 10
SIGNAL_STD = 0.4
SIGNAL_DECAY = 0.85
NOISE_STD = 0.65
MIN_ID_COUNT = 20

SHOP_USER_COUNT = 2e6
SHOP_CATEGORY_COUNT = 500
ITEMS_PER_CATEGORY = 200
# In funnel order.
BEHAVIORS = ["view", "fav", "cart", "buy"]
PREFERRED_CATEGORY_PROBABILITY = 0.75
NEW_ITEM_PROBABILITY = 0.72
MEAN_SECONDS_BETWEEN_EVENTS = 20_000


@dataclass(frozen=True)
class RatingsSpec:
    """The shape of a ratings dataset. User activity and item popularity are log-normal, with the two sigmas."""

    row_count: int
    user_count: int
    item_count: int
    user_sigma: float = 1.0
    item_sigma: float = 1.6
    has_string_ids: bool = False


STANDARD_DATASETS = {
    "1e5": RatingsSpec(10**5, 1_000, 1_000),
    "1e6": RatingsSpec(10**6, 7_000, 3_500),
    "1e7": RatingsSpec(10**7, 70_000, 11_000),
    "1e8": RatingsSpec(10**8, 700_000, 35_000),
}
ATYPICAL_DATASETS = {
    "strings": RatingsSpec(3 * 10**6, 40_000, 10_000, has_string_ids=True),
    "wide": RatingsSpec(3 * 10**6, 2_000, 300_000),
    "tall": RatingsSpec(3 * 10**6, 600_000, 500),
    "skewed": RatingsSpec(3 * 10**6, 100_000, 30_000, user_sigma=2.2, item_sigma=2.8),
}
# Each is its source dataset as CSV, or with timestamps.
DERIVED_DATASETS = {"1e7-csv": "1e7", "1e7-time": "1e7", "1e5-time": "1e5"}
DATASET_NAMES = {*STANDARD_DATASETS, *ATYPICAL_DATASETS, *DERIVED_DATASETS, "shop"}


def generate_ratings(spec: RatingsSpec, scale: float, rng: np.random.Generator) -> pa.Table:
    """Return integer ratings from 1 to 5 for `scale` × the rows of `spec`, deduplicated and in random order."""
    user_count = max(int(spec.user_count * scale**0.5), MIN_ID_COUNT)
    item_count = max(int(spec.item_count * scale**0.5), MIN_ID_COUNT)
    draw_count = int(spec.row_count * scale)
    users = _sample_indices(rng.lognormal(0, spec.user_sigma, user_count), draw_count, rng)
    items = _sample_indices(rng.lognormal(0, spec.item_sigma, item_count), draw_count, rng)
    pair_keys = np.unique(users * item_count + items)
    rng.shuffle(pair_keys)
    users, items = np.divmod(pair_keys, item_count)

    def draw_normal(count: int) -> Array:
        return rng.standard_normal(count, np.float32)

    ratings = MEAN_RATING + BIAS_STD * (draw_normal(user_count)[users] + draw_normal(item_count)[items])
    ratings += NOISE_STD * draw_normal(len(pair_keys))
    for factor in range(SIGNAL_RANK):
        ratings += SIGNAL_STD * SIGNAL_DECAY**factor * draw_normal(user_count)[users] * draw_normal(item_count)[items]
    if spec.has_string_ids:
        users = _generate_string_ids("customer-", user_count, rng).take(users)
        items = _generate_string_ids("sku-", item_count, rng).take(items)
    return pa.table({"user": users, "item": items, "rating": ratings.round().clip(1, 5)})


def generate_shop_events(scale: float, rng: np.random.Generator) -> pa.Table:
    """Return behavior events. At `scale` 1: 10 million, from 2 million users (median 2) on 100,000 items."""
    user_count = int(SHOP_USER_COUNT * scale)
    category_count = max(int(SHOP_CATEGORY_COUNT * scale**0.5), 2)
    event_counts = np.ceil(rng.lognormal(0.55, 1.38, user_count)).astype(int)
    first_events = np.cumsum(event_counts) - event_counts
    users = np.repeat(np.arange(user_count), event_counts)
    event_count = len(users)
    is_preferred_category = rng.random(event_count) < PREFERRED_CATEGORY_PROBABILITY
    is_new_item = rng.random(event_count) < NEW_ITEM_PROBABILITY
    is_new_item[first_events] = True

    category_popularity = rng.lognormal(0, 1, category_count)
    preferred_categories = _sample_indices(category_popularity, user_count, rng)
    random_categories = _sample_indices(category_popularity, event_count, rng)
    categories = np.where(is_preferred_category, preferred_categories[users], random_categories)
    zipf_weights = 1 / np.arange(2, ITEMS_PER_CATEGORY + 2)
    items = categories * ITEMS_PER_CATEGORY + _sample_indices(zipf_weights, event_count, rng)

    # An event either views a new item, or moves the last viewed item one or two steps down the funnel.
    event_indices = np.arange(event_count)
    last_views = np.maximum.accumulate(np.where(is_new_item, event_indices, 0))
    funnel_steps = np.minimum(event_indices - last_views + rng.integers(2, size=event_count), len(BEHAVIORS) - 1)
    behavior_indices = np.where(is_new_item, 0, funnel_steps)

    elapsed = np.cumsum(rng.exponential(MEAN_SECONDS_BETWEEN_EVENTS, event_count)).astype(int)
    start_times = rng.integers(SECONDS_PER_YEAR, size=user_count)
    seconds = (start_times[users] + elapsed - elapsed[first_events][users]) % SECONDS_PER_YEAR
    columns = {
        "user": _generate_string_ids("visitor-", user_count, rng).take(users),
        "item": _generate_string_ids("sku-", category_count * ITEMS_PER_CATEGORY, rng).take(items[last_views]),
        "behavior": pa.array(BEHAVIORS).take(behavior_indices),
        "timestamp": _to_timestamps(seconds),
    }
    return pa.table(columns).sort_by("timestamp")


def write_dataset(name: str, directory: Path, scale: float, source_directory: Path | None) -> None:
    """Write a dataset's `train` file and, for ratings, its `test` file.

    Args:
        name: One of DATASET_NAMES.
        directory: The output directory.
        scale: The factor on the number of rows.
        source_directory: For a derived dataset, the directory of its source.
    """
    rng = np.random.default_rng(0)
    if source_directory:
        splits = {split: pq.read_table(source_directory / f"{split}.parquet") for split in ("train", "test")}
    elif name == "shop":
        splits = {"train": generate_shop_events(scale, rng)}
    else:
        ratings = generate_ratings((STANDARD_DATASETS | ATYPICAL_DATASETS)[name], scale, rng)
        test_size = int(len(ratings) * TEST_FRACTION)
        splits = {"train": ratings[test_size:], "test": ratings[:test_size]}

    directory.mkdir(parents=True, exist_ok=True)
    for split, table in splits.items():
        if name.endswith("-time"):
            timestamps = _to_timestamps(rng.integers(SECONDS_PER_YEAR, size=len(table)))
            table = table.append_column("timestamp", pa.array(timestamps))
        if name.endswith("-csv") and split == "train":
            pyarrow.csv.write_csv(table, directory / "train.csv")
        else:
            pq.write_table(table, directory / f"{split}.parquet", row_group_size=ROW_GROUP_SIZE)


def _sample_indices(weights: Array, count: int, rng: np.random.Generator) -> Array:
    return rng.choice(len(weights), count, p=weights / weights.sum())


def _generate_string_ids(prefix: str, count: int, rng: np.random.Generator) -> pa.Array:
    numbers = pa.array(rng.choice(10**15, count, replace=False)).cast(pa.string())
    return pc.binary_join_element_wise(prefix, numbers, "")


def _to_timestamps(seconds: Array) -> Array:
    """Convert offsets into the year before END_DATE to seconds since 1970."""
    return np.datetime64(END_DATE, "s").astype(int) - SECONDS_PER_YEAR + seconds


if __name__ == "__main__":
    write_dataset(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]) if sys.argv[4:] else None)
