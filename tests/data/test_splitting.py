"""Which events each split strategy holds out."""

import numpy as np
import pandas as pd
import pytest

from sparkcf import UserError
from sparkcf.data.ingest import ingest
from sparkcf.data.splitting import generate_splits
from sparkcf.job_context import create_context

UNTIMED_COLUMNS = ["user", "item", "behavior"]
COLUMNS = [*UNTIMED_COLUMNS, "timestamp"]
EVENT_COUNT = 3000
START_TIME = 10**9


def generate_events(seed=0):
    """Return events in which pairs repeat, and timestamps do not."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.zipf(1.4, EVENT_COUNT) % 150,
            "item": rng.zipf(1.2, EVENT_COUNT) % 400,
            "behavior": rng.choice(["view", "buy"], EVENT_COUNT),
            "timestamp": START_TIME + rng.permutation(EVENT_COUNT),
        }
    )


def build_splits(path, *, cutoff=None, seed=0, block_count=3, engine="driver", **evaluate_settings):
    context = create_context({"evaluate": evaluate_settings, "blocks": block_count, "engine": engine})
    return list(generate_splits(ingest(path, context), context.config.evaluate, seed, cutoff))


def build_split(path, **options):
    (split,) = build_splits(path, **options)
    return split


def decode_rows(split, blocks):
    """Return the events in `blocks` as sorted tuples of COLUMNS."""
    user_codes, item_codes, behavior_indices, timestamps = blocks.stack(
        lambda block: (block.row_codes, block.columns, block.behaviors, block.timestamps)
    )
    users = split.users.decode(user_codes).to_pylist()
    items = split.items.decode(item_codes).to_pylist()
    behaviors = np.array(split.feedback_rules.behaviors)[behavior_indices].tolist()
    return sorted(zip(users, items, behaviors, timestamps, strict=True))


def get_training_rows(split):
    return decode_rows(split, split.history)


def get_held_out_rows(split):
    return decode_rows(split, split.held_out)


def to_sorted_rows(events):
    return sorted(events[COLUMNS].itertuples(index=False, name=None))


@pytest.mark.parametrize("seed", range(3))
def test_random_split_with_repeated_pairs_never_divides_a_pair(parquet, seed):
    events = generate_events(seed)
    split = build_split(parquet(events), seed=seed, split="random", share=0.3)

    training_rows = get_training_rows(split)
    held_out_rows = get_held_out_rows(split)
    assert sorted(training_rows + held_out_rows) == to_sorted_rows(events)
    training_pairs = {row[:2] for row in training_rows}
    held_out_pairs = {row[:2] for row in held_out_rows}
    assert training_pairs.isdisjoint(held_out_pairs)
    assert len(held_out_pairs) / len(training_pairs | held_out_pairs) == pytest.approx(0.3, abs=0.05)


def test_random_split_depends_on_seed_but_not_on_row_order_blocks_or_engine(parquet):
    events = generate_events()
    expected = build_split(parquet(events), split="random")

    actual = build_split(parquet(events.iloc[::-1]), split="random", block_count=2, engine="spark")
    assert get_training_rows(actual) == get_training_rows(expected)
    assert get_held_out_rows(actual) == get_held_out_rows(expected)
    reseeded = build_split(parquet(events), split="random", seed=1)
    assert get_held_out_rows(reseeded) != get_held_out_rows(expected)


def test_kfold_split_holds_out_every_event_once(parquet):
    events = generate_events()
    folds = build_splits(parquet(events), split="kfold", folds=4)

    assert len(folds) == 4
    assert sorted(row for fold in folds for row in get_held_out_rows(fold)) == to_sorted_rows(events)


def test_auto_split_is_temporal_only_with_distinct_timestamps(parquet):
    events = generate_events()

    assert get_held_out_rows(build_split(parquet(events))) == to_sorted_rows(events.nlargest(600, "timestamp"))
    assert "at random" in build_split(parquet(events[UNTIMED_COLUMNS])).description
    assert "at random" in build_split(parquet(events.assign(timestamp=START_TIME))).description


def test_time_split_with_tied_timestamps_keeps_ties_together(parquet):
    is_late = np.arange(EVENT_COUNT) > 2900
    events = generate_events().assign(timestamp=START_TIME + is_late)
    assert get_held_out_rows(build_split(parquet(events))) == to_sorted_rows(events[is_late])


@pytest.mark.parametrize("count", [1, 3])
def test_last_split_holds_out_events_from_nth_last_purchase(parquet, count):
    events = generate_events()
    expected = []
    for _, user_events in events.groupby("user"):
        purchase_times = sorted(user_events.timestamp[user_events.behavior == "buy"])
        if len(purchase_times) >= count and purchase_times[-count] > user_events.timestamp.min():
            expected += to_sorted_rows(user_events[user_events.timestamp >= purchase_times[-count]])

    assert get_held_out_rows(build_split(parquet(events), split="last", last=count)) == sorted(expected)


def test_last_split_view_tied_with_held_out_purchase_is_held_out(parquet):
    timestamps = [START_TIME, START_TIME + 5, START_TIME + 5]
    events = pd.DataFrame({"user": 1, "item": [1, 2, 2], "behavior": ["buy", "view", "buy"], "timestamp": timestamps})
    assert get_held_out_rows(build_split(parquet(events), split="last")) == to_sorted_rows(events[1:])


def test_time_split_training_set_equals_ingest_of_earlier_events(parquet):
    events = generate_events()
    cutoff = START_TIME + 400
    split = build_split(parquet(events), cutoff=cutoff)

    expected = ingest(parquet(events[events.timestamp < cutoff]), create_context({}))
    assert split.train.shape == expected.shape < (events.user.nunique(), events.item.nunique())
    assert split.train.users.ids == expected.users.ids
    assert split.train.items.ids == expected.items.ids
    assert split.train.feedback_rules == expected.feedback_rules
    assert get_held_out_rows(split) == to_sorted_rows(events[events.timestamp >= cutoff])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (UNTIMED_COLUMNS, {"split": "time"}, "no timestamp column"),
        (UNTIMED_COLUMNS, {"split": "last"}, "no timestamp column"),
        (COLUMNS, {"cutoff": 2e9}, "leaves the test set empty. The timestamps range from 2001-09-09"),
        (COLUMNS, {"cutoff": 5.0}, "leaves the training set empty"),
    ],
)
def test_generate_splits_without_timestamps_or_with_empty_set_raises(parquet, columns, options, message):
    with pytest.raises(UserError, match=message):
        build_splits(parquet(generate_events()[columns]), **options)
