"""Items that a user has seen before `nightly.window_days` stay excluded."""

import math
import shutil
from itertools import product

import pandas as pd
import pytest

from tests.helpers.nightly import ITEM_COUNT, LOG_DAYS, generate_events, generate_log

NEW_USER = 999


def run_with_full_lists(shop, day, *arguments, **settings):
    """Run with lists as long as the catalog, so that a pair is absent only if it is excluded."""
    settings = {"nightly__window_days": 3, "gates__fallback": "off", **settings}
    outcome = shop.run_nightly(day, "--top", ITEM_COUNT, *arguments, **settings)
    assert outcome.code == 0, outcome.err
    return outcome


def get_pairs(table):
    return set(zip(table.user, table.item, strict=True))


def read_excluded_pairs(shop, run_id=None):
    lists = shop.read_table("recommendations", run_id)
    return set(product(set(lists.user), set(lists.item))) - get_pairs(lists)


def read_excluded_items(shop, user):
    return {item for excluded_user, item in read_excluded_pairs(shop) if excluded_user == user}


def assert_excludes(shop, days, behavior="buy", run_id=None):
    """Assert that the lists exclude exactly the pairs that have an event of `behavior` on one of `days`."""
    events = generate_log(days)
    listed_users = set(shop.read_table("recommendations", run_id).user)
    expected = get_pairs(events[events.user.isin(listed_users) & (events.behavior == behavior)])
    assert read_excluded_pairs(shop, run_id) == expected


@pytest.mark.parametrize("settings", [{}, {"nightly__retrain_days": 7}, {"engine": "spark", "blocks": 2}])
def test_seen_set_is_carried_over_without_opening_older_partitions(shop, settings):
    # Only exclusions are asserted, so the algorithm that runs the fewest Spark jobs is enough.
    arguments = ("--algorithm", "popular") if "engine" in settings else ()
    run_with_full_lists(shop, 8, *arguments, **settings)
    assert_excludes(shop, range(1, 8))
    for day in range(1, 7):
        shop.corrupt_partition(day)
    assert "cannot" not in run_with_full_lists(shop, 10, *arguments, **settings).err
    assert_excludes(shop, range(1, 10))


def test_seen_set_covers_gap_and_backfill(shop):
    run_with_full_lists(shop, 5)
    run_with_full_lists(shop, 13)
    assert_excludes(shop, range(1, 13))
    for day in (9, 4):
        run_id = run_with_full_lists(shop, day).json["run"]
        assert_excludes(shop, range(1, day), run_id=run_id)


def test_seen_set_is_rebuilt_when_unusable(shop):
    run_with_full_lists(shop, 7, events__seen="[]")
    assert not read_excluded_pairs(shop)
    assert "seen" not in shop.read_record()["paths"]
    run_with_full_lists(shop, 8, events__seen="view")
    assert_excludes(shop, range(1, 8), behavior="view")
    run_with_full_lists(shop, 9)
    assert_excludes(shop, range(1, 9))
    (shop.get_run_directory() / "seen" / "part-00000.parquet").write_text("corrupt")
    assert "rebuilt" in run_with_full_lists(shop, 10).err
    assert_excludes(shop, range(1, 10))


def test_unreadable_partition_is_reported_and_retried(shop):
    shop.corrupt_partition(2)
    assert "dt=2024-01-02" in run_with_full_lists(shop, 8).err
    assert shop.read_record()["seen"]["unread"] == [["2024-01-02T00:00:00+00:00", "2024-01-03T00:00:00+00:00"]]
    assert_excludes(shop, [1, *range(3, 8)])
    shop.write_partition(2, generate_events(2))
    run_with_full_lists(shop, 9)
    assert_excludes(shop, range(1, 9))


def test_unpartitioned_log_keeps_older_purchases_excluded(shop, parquet):
    run_with_full_lists(shop, 9, "--input", parquet(generate_log(LOG_DAYS)))
    assert_excludes(shop, range(1, 9))


def test_older_rating_and_return_exclude_until_bought_again(shop):
    for day in range(1, 10):
        shop.write_partition(day, generate_events(day).assign(rating=math.nan))

    def append_events(day, items, behaviors, ratings=math.nan):
        events = generate_events(day)
        added = events.head(len(items)).assign(user=NEW_USER, item=items, behavior=behaviors, rating=ratings)
        shop.write_partition(day, pd.concat([events, added]))

    append_events(1, [1, 2, 3, 4], ["return", "return", "view", "view"], ratings=[None, None, 4.0, None])
    append_events(7, [5], ["view"])
    append_events(8, [2], ["buy"])
    run_with_full_lists(shop, 8, events__cancels="return")
    assert read_excluded_items(shop, NEW_USER) == {1, 2, 3}
    for day, expected in ((8, {1, 2, 3, 4, 5}), (9, {1, 3, 4, 5})):
        run_with_full_lists(shop, day, "--overwrite", events__cancels="return", events__seen="view")
        assert read_excluded_items(shop, NEW_USER) == expected


def test_seen_set_is_carried_over_on_hadoop_file_system(shop, remote):
    remote_url, remote_directory = remote
    shop.output_directory = remote_directory / "seen-set"
    # Only exclusions are asserted, and `popular` has the fewest files to copy through Hadoop.
    arguments = ("--output", f"{remote_url}/seen-set", "--algorithm", "popular")
    run_with_full_lists(shop, 8, *arguments, nightly__keep=1)
    shutil.rmtree(shop.get_partition_directory(1))
    for day in (9, 10):
        run_with_full_lists(shop, day, *arguments, nightly__keep=1)
    assert_excludes(shop, range(1, 10))
    assert len(shop.run_ids) == 2
    assert shop.status["exit_code"] == 0
