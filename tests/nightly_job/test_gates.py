"""Broken and good nights under the default gates, after a published run on a log of 50 days."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import sparkcf
from benchmarks.nightly_faults import FAULTS, add_bots, rekey_users, stop_purchases
from sparkcf import GateFailedError, UserError
from sparkcf.io import locking
from sparkcf.io.filesystem import LocalPath
from sparkcf.nightly_job import run_model
from sparkcf.report import pages
from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.logs import GROUP_COUNT
from tests.helpers.nightly import RENDER_FUNCTION

# A Monday. Days are counted from it.
START = datetime(2024, 1, 1, tzinfo=UTC)
FIRST_NIGHT = 50
USER_COUNT = 1000
ITEM_COUNT = 200
EVENTS_PER_DAY = 300
RENDER_PAGE = pages._render_page


def to_seconds(day):
    return int(START.timestamp()) + day * SECONDS_PER_DAY


def generate_log(end_day, get_volume=lambda day: 1):
    """Return the events before `end_day`. `get_volume(day)` scales a day's events, of which a fifth are purchases."""
    tables = []
    for day in range(end_day):
        rng = np.random.default_rng(day)
        count = int(EVENTS_PER_DAY * get_volume(day))
        users = rng.integers(0, USER_COUNT, count)
        columns = {
            "user": users,
            "item": rng.integers(0, ITEM_COUNT // GROUP_COUNT, count) * GROUP_COUNT + users % GROUP_COUNT,
            "timestamp": to_seconds(day) + rng.integers(0, SECONDS_PER_DAY * 3 // 4, count),
            "behavior": rng.choice(["buy", "view"], count, p=[0.2, 0.8]),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


class Nights:
    """Runs `sparkcf.nightly` on one export file and one output directory."""

    def __init__(self, directory):
        self.events_path = directory / "events.parquet"
        self.output = directory / "output"

    @property
    def current_id(self):
        return (self.output / "CURRENT").read_text().strip()

    def run(self, day, events=None, settings=None, **options):
        """Run as of `day` on `events`, by default the clean log, and return the result."""
        (generate_log(day) if events is None else events).to_parquet(self.events_path, index=False)
        settings = {"ials.rank": 4, "ials.iterations": 3, **(settings or {})}
        as_of = START + timedelta(day)
        return sparkcf.nightly(self.events_path, self.output, "ials", as_of=as_of, settings=settings, **options)

    def assert_published(self, day, events=None, **options):
        result = self.run(day, events, **options)
        assert (result["status"], result["gates"], result["run"]) == ("published", [], self.current_id)

    def assert_refused(self, day, events=None, match=None, **options):
        """Assert that the run is refused and the live run stays, and return the refused run's id."""
        live_id = self.current_id
        with pytest.raises(GateFailedError, match=match):
            self.run(day, events, **options)
        assert self.current_id == live_id
        return json.loads((self.output / "last-run.json").read_text())["run"]

    def promote(self, run_id):
        return sparkcf.nightly(output=self.output, promote=run_id)

    def get_run_directory(self, run_id=None):
        return self.output / "runs" / (run_id or self.current_id)

    def read_record(self):
        return json.loads((self.get_run_directory() / "run.json").read_text())


@pytest.fixture
def new_nights(spark, tmp_path, monkeypatch):
    """An output with no run. Reports are empty, since charts would dominate the time."""
    monkeypatch.setattr(RENDER_FUNCTION, lambda **_: "")
    return Nights(tmp_path)


@pytest.fixture
def nights(new_nights):
    new_nights.assert_published(FIRST_NIGHT)
    return new_nights


@pytest.mark.parametrize("inject", FAULTS.values(), ids=lambda function: function.__name__)
def test_broken_night_is_refused_before_training_and_next_night_is_published(nights, inject, monkeypatch):
    fit_model = Mock(wraps=run_model.fit_model)
    monkeypatch.setattr(run_model, "fit_model", fit_model)
    nights.assert_refused(51, inject(generate_log(51)))
    fit_model.assert_not_called()
    nights.assert_published(52)


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        (f"timestamp >= {to_seconds(12)}", "the input starts on 2024-01-13"),
        (f"behavior == 'view' or not {to_seconds(20)} <= timestamp < {to_seconds(27)}", r"7 day\(s\) .* have 0 buy"),
        ("behavior == 'view'", "0 buy events"),
    ],
)
def test_lost_past_events_are_refused(nights, query, expected_message):
    nights.assert_refused(51, generate_log(51).query(query), expected_message, settings={"events.target": "buy"})


@pytest.mark.parametrize("name", ["Bots buy one item", "User ids are re-keyed", "The log is doubled"])
def test_broken_export_without_timestamps_is_refused(new_nights, name):
    new_nights.assert_published(50, generate_log(50).drop(columns="timestamp"))
    new_nights.assert_refused(51, FAULTS[name](generate_log(51)).drop(columns="timestamp"))
    new_nights.assert_published(52, generate_log(52).drop(columns="timestamp"))


def test_rolling_export_and_late_events_are_published(nights):
    nights.assert_published(51, generate_log(51, lambda day: 0.7 if day == 50 else day >= 1))
    nights.assert_published(52, generate_log(52, lambda day: day >= 2))


def test_promoted_odd_run_does_not_block_the_next_clean_night(nights):
    nights.promote(nights.assert_refused(51, add_bots(generate_log(51))))
    nights.assert_published(52)


def test_one_promotion_makes_a_migration_the_reference(nights):
    run_id = nights.assert_refused(51, rekey_users(generate_log(51)), "re-keyed")
    assert nights.promote(run_id)["current"] == nights.current_id == run_id
    lists = pd.read_parquet(nights.get_run_directory() / "recommendations")
    assert set(lists.user) == set(rekey_users(generate_log(51)).user)
    assert nights.read_record()["model_settings"]["ials"]["rank"] == 4
    nights.assert_published(52, rekey_users(generate_log(52)))
    nights.assert_refused(53, match="re-keyed")


@pytest.mark.parametrize("volume", [0.1, 10])
def test_one_promotion_makes_a_new_daily_volume_the_reference(nights, volume):
    def get_volume(day):
        return volume if day >= 50 else 1

    nights.promote(nights.assert_refused(51, generate_log(51, get_volume), "the last day has"))
    for day in (52, 53, 54):
        nights.assert_published(day, generate_log(day, get_volume))


def test_stopped_purchases_are_refused_until_they_return(nights):
    for day in range(51, 61):
        nights.assert_refused(day, stop_purchases(generate_log(day), to_seconds(50)), "0 buy events")
    events = generate_log(61)
    nights.assert_published(
        61, events[(events.behavior == "view") | ~events.timestamp.between(to_seconds(50), to_seconds(60))]
    )


def test_unchanged_export_without_timestamps_becomes_stale(new_nights):
    events = generate_log(50).drop(columns="timestamp")
    for day in (50, 51, 52):
        new_nights.assert_published(day, events.sample(frac=1, random_state=day))
    new_nights.assert_refused(53, events, "has not changed since 2024-02-20")
    new_nights.assert_published(54, generate_log(54).drop(columns="timestamp"))


@pytest.mark.parametrize("columns", [["item"], ["user", "item"]])
def test_empty_or_shrunken_block_list_is_refused(new_nights, parquet, columns):
    blocked = pd.DataFrame({"user": range(60), "item": range(60)})[columns]
    new_nights.assert_published(50, block=parquet(blocked.head(20)))
    new_nights.assert_refused(51, match="the block list has 0 rows, against 20", block=parquet(blocked.head(0)))
    new_nights.assert_refused(51, match="the block list has 3 rows", block=parquet(blocked.head(3)))
    new_nights.assert_published(51, block=parquet(blocked))


def test_weekday_only_shop_is_published_all_week_and_refused_if_it_stops(new_nights):
    def get_volume(day):
        return day % 7 < 5

    for day in range(53, 59):
        new_nights.assert_published(day, generate_log(day, get_volume))
    # Friday is missing, which a closed Saturday does not hide.
    new_nights.assert_refused(62, generate_log(60, get_volume), "2024-03-01 has 0")
    new_nights.assert_refused(65, generate_log(60, get_volume), "stale")


def test_slow_day_of_a_variable_shop_is_published(new_nights):
    volumes = np.random.default_rng(0).lognormal(0, 0.25, 51)
    volumes[50] = 0.35
    for day in (50, 51):
        new_nights.assert_published(day, generate_log(day, volumes.__getitem__))


@pytest.mark.parametrize("damaged_id", ["2024-02-20-001", "2024-02-21-001"])
@pytest.mark.parametrize("file_name", ["run.json", "profile.json"])
def test_empty_file_in_a_run_stops_neither_night_nor_rollback(nights, damaged_id, file_name):
    nights.assert_published(51)
    (nights.get_run_directory(damaged_id) / file_name).write_text("")
    nights.assert_published(52)
    assert sparkcf.nightly(output=nights.output, rollback=True)["current"] < "2024-02-22"


def test_current_with_byte_order_mark_is_read(nights):
    (nights.output / "CURRENT").write_text(f"{nights.current_id}\r\n", "utf-8-sig")
    nights.assert_published(51)


@pytest.mark.parametrize("pattern", ["model.json", "arrays/*.parquet", "history/*.parquet"])
def test_damaged_live_model_is_trained_again(nights, pattern):
    min((nights.get_run_directory() / "model").glob(pattern)).write_text("damaged")
    nights.assert_published(51, settings={"nightly.retrain_days": 7})
    assert nights.read_record()["trained"]["run"] == nights.current_id


@pytest.mark.parametrize("pattern", ["recommendations/part-*", "similar/part-*"])
def test_run_whose_lists_are_gone_is_neither_promoted_nor_rolled_back_to(nights, pattern):
    first_id = nights.current_id
    nights.assert_published(51)
    min(nights.get_run_directory(first_id).glob(pattern)).unlink()
    with pytest.raises(UserError, match="is missing"):
        nights.promote(first_id)
    with pytest.raises(UserError, match="no earlier published run"):
        sparkcf.nightly(output=nights.output, rollback=True)
    assert nights.current_id != first_id


def test_job_without_the_lock_leaves_the_status(nights, cli, monkeypatch):
    expected = (nights.output / "last-run.json").read_text()
    monkeypatch.setattr(locking, "FLOCK_TIMEOUT_SECONDS", 0)
    with locking.lock_directory(LocalPath(str(nights.output))):
        outcome = cli("nightly", "--input", nights.events_path, "--output", nights.output)
    assert outcome.code == 1
    assert "another run holds the lock" in outcome.err
    assert (nights.output / "last-run.json").read_text() == expected


def test_backfills_prune_no_later_run(nights):
    for day in (51, 52):
        nights.assert_published(day)
    for day in range(30, 38):
        assert nights.run(day)["status"] == "backfilled"
    expected_days = [34, 35, 36, 37, 50, 51, 52]
    actual = sorted(path.name for path in (nights.output / "runs").iterdir())
    assert actual == [f"{(START + timedelta(day)).date()}-001" for day in expected_days]


def test_reused_model_drops_an_erased_user_and_ignores_unrelated_settings(nights):
    first_id = nights.current_id
    settings = {"nightly.retrain_days": 7, "predict.interval": 0.5, "tune.trials": 3}
    nights.assert_published(51, generate_log(51).query("user != 7"), settings=settings)
    assert nights.read_record()["trained"]["run"] == first_id
    lists = pd.read_parquet(nights.get_run_directory() / "recommendations")
    assert set(lists.user) == set(range(USER_COUNT)) - {7}
    saved_model = sparkcf.load(nights.get_run_directory() / "model")
    assert 7 not in saved_model.recommend(1).toArrow()["user"].to_pylist()


def test_report_plots_recent_runs_and_marks_a_failure(nights, monkeypatch):
    monkeypatch.setattr(RENDER_FUNCTION, RENDER_PAGE)
    refused_id = nights.assert_refused(51, add_bots(generate_log(51)))
    nights.assert_published(52)
    refused_page = (nights.get_run_directory(refused_id) / "report.html").read_text()
    published_page = (nights.get_run_directory() / "report.html").read_text()
    for page in (refused_page, published_page):
        assert "Item concentration" in page
        assert f'<b>{refused_id}</b> <span class="worse">input:</span> <bdi>one item has' in page
    assert "On the validation split." in published_page


def test_dataframe_input_on_spark_gives_the_profile_of_the_file(nights, spark, tmp_path):
    expected = nights.read_record()["profile"]
    shutil.rmtree(nights.output)
    events = spark.read.parquet(str(nights.events_path)).repartition(3)
    settings = {"engine": "spark", "gates.metric": "off"}
    sparkcf.nightly(events, nights.output, "popular", as_of=(START + timedelta(50)).date(), settings=settings)
    actual = nights.read_record()["profile"]
    for measure in ("events", "users", "top_item_fraction", "copies_per_event"):
        assert actual[measure] == expected[measure]
    assert not [table for table in spark.catalog.listTables() if table.name.startswith("sparkcf_")]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "needs --input"),
        ({"events": [1]}, "path or a Spark DataFrame"),
        ({"events": "x", "as_of": "soon"}, "a date"),
    ],
)
def test_invalid_arguments_are_rejected(spark, tmp_path, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        sparkcf.nightly(output=tmp_path / "output", **options)


def test_lists_that_change_far_more_than_usual_are_refused(new_nights, parquet):
    settings = {"gates.metric": "off"}
    for day in range(50, 54):
        new_nights.assert_published(day, top=3, settings=settings)
    previous_lists = pd.read_parquet(new_nights.get_run_directory() / "recommendations")
    block_path = parquet(previous_lists[["user", "item"]])
    new_nights.assert_refused(54, match="the lists retain 0%", top=3, block=block_path, settings=settings)


def test_ndcg_that_rises_with_the_same_model_is_refused(nights):
    bot_events = add_bots(generate_log(51))
    # Only the metric is left to notice the bots, who now also have a history before the validation split.
    views = bot_events.query("user >= @USER_COUNT").assign(behavior="view", timestamp=to_seconds(1))
    settings = {"gates.input": "off", "gates.last_day": "off"}
    nights.assert_refused(51, pd.concat([bot_events, views]), "NDCG rose", settings=settings)


def test_export_that_purges_old_views_every_night_is_published(new_nights):
    for day in (50, 51, 53):
        events = generate_log(day)
        new_nights.assert_published(
            day, events[(events.behavior == "buy") | (events.timestamp >= to_seconds(day - 30))]
        )


def test_export_that_loses_its_timestamps_is_refused(nights):
    nights.assert_refused(51, generate_log(51).drop(columns="timestamp"), "has no timestamps")


def test_launch_before_a_closed_weekend_needs_one_promotion(new_nights):
    def get_volume(day):
        return (day % 7 < 5) * (10 if day >= 53 else 1)

    new_nights.assert_published(53, generate_log(53, get_volume))
    new_nights.promote(new_nights.assert_refused(54, generate_log(54, get_volume)))
    for day in (55, 56, 57):
        new_nights.assert_published(day, generate_log(day, get_volume))


def test_run_without_a_profile_gives_lower_bounds_and_no_block_size(nights, parquet):
    record = nights.read_record()
    del record["profile"]
    record["daily_events"] = {"buy": [40] * 8, "view": [150] * 8}
    (nights.get_run_directory() / "run.json").write_text(json.dumps(record))
    (nights.get_run_directory() / "profile.json").unlink()
    empty_path = parquet(pd.DataFrame({"item": [1]}).head(0))
    nights.assert_refused(51, match="the block list is empty", block=empty_path)
    nights.assert_published(51)


def test_promotion_keeps_a_static_dataset_historical(new_nights, parquet):
    events_path = parquet(generate_log(10))

    def run_now(blocked_count):
        block_path = parquet({"item": range(blocked_count)})
        return sparkcf.nightly(events_path, new_nights.output, "popular", block=block_path)

    run_now(20)
    with pytest.raises(GateFailedError, match="block list"):
        run_now(2)
    new_nights.promote(json.loads((new_nights.output / "last-run.json").read_text())["run"])
    assert run_now(2)["status"] == "published"
