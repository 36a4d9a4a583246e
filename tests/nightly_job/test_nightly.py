"""The nightly job through its command line, on a log with one partition for each day."""

import os
import shutil
from datetime import UTC, datetime
from unittest.mock import Mock

import pandas as pd
import pytest

import sparkcf
from sparkcf.io.filesystem import LocalPath
from sparkcf.io.locking import LEASE_DIRECTORY, LOCK_FILE
from sparkcf.nightly_job import older_events, run_model
from sparkcf.report.pages import _render_page
from tests.helpers.nightly import (
    EVENTS_PER_DAY,
    ITEM_COUNT,
    LOG_DAYS,
    RENDER_FUNCTION,
    USER_COUNT,
    generate_events,
    generate_log,
)

ITEMS = {"item": list(range(ITEM_COUNT)), "shelf": [f"s{item % 3}" for item in range(ITEM_COUNT)]}


def assert_refused(shop, expected_message, day, *arguments, **settings):
    """Run the job, and assert that a gate refuses it with `expected_message` and that the live run stays."""
    live_id = shop.current_id
    outcome = shop.run_nightly(day, *arguments, **settings)
    assert (outcome.code, outcome.out, shop.current_id) == (3, "", live_id), outcome.err
    assert expected_message in outcome.err
    assert expected_message in shop.status["reason"]
    assert (shop.status["status"], shop.status["exit_code"], shop.status["current"]) == ("refused", 3, live_id)


def get_modification_times(shop):
    paths = [shop.output_directory / "CURRENT", *shop.output_directory.glob("runs/**/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_run_with_rules_writes_every_output(shop, parquet, monkeypatch):
    monkeypatch.setattr(RENDER_FUNCTION, _render_page)
    arguments = ["--top", 5, "--items", parquet(ITEMS)]
    arguments += ["--allow", parquet({"item": range(100)}), "--block", parquet({"item": [0, 1]})]
    settings = {"recommend__category": "shelf", "recommend__per_category": 2, "gates__metric": "refuse"}
    result = shop.run_nightly(11, *arguments, **settings).json
    assert result["status"] == shop.status["status"] == "published"
    assert set(result["seconds"]) == {"start", "run"}
    assert result["run"] == shop.current_id == shop.status["run"] == "2024-01-11-001"

    record = shop.read_record()
    assert set(record["paths"]) == {"model", "recommendations", "similar", "fallback", "report.html"}
    assert record["counts"]["events"] == 10 * EVENTS_PER_DAY
    assert record["counts"]["rows"] == len(shop.read_table("recommendations")) == 5 * USER_COUNT
    assert record["metrics"]["ndcg"]["low"] > record["baselines"]["popular"]["ndcg"]["high"]

    page = (shop.get_run_directory() / "report.html").read_text()
    assert "Item popularity" in page
    assert "NDCG by user activity" in page
    assert sparkcf.load(shop.get_run_directory() / "model").algorithm == "ials"
    for table_name, column in (("recommendations", "item"), ("similar", "similar_item"), ("fallback", "item")):
        assert shop.read_table(table_name)[column].between(2, 99).all()
    anonymous_list = shop.read_table("fallback")
    assert list(anonymous_list["rank"]) == [1, 2, 3, 4, 5]
    assert (anonymous_list.item % 3).value_counts().max() == 2


@pytest.mark.parametrize("output_format", ["csv", "json"])
def test_run_in_text_format_writes_lists_with_or_without_item_similarity(shop, output_format):
    result = shop.run_nightly(11, "--algorithm", "popular", output__format=output_format).json
    assert result["counts"]["similar_rows"] == 0
    assert shop.run_nightly(12, output__format=output_format, output__shape="lists").json["users"] == USER_COUNT
    assert list((shop.get_run_directory() / "fallback").glob(f"*.{output_format}*"))


@pytest.mark.parametrize(
    "layout", ["dt={:%Y-%m-%d}", "shop=a/ds={:%Y%m%d}/hour=1", "year={0:%Y}/month={0.month}/day={0.day}", "{:%Y/%m/%d}"]
)
def test_corrupt_partition_fails_run_only_inside_window(shop, layout):
    shutil.rmtree(shop.log_directory)
    for day in LOG_DAYS:
        path = shop.log_directory / layout.format(datetime(2024, 1, day)) / "part-0.parquet"
        path.parent.mkdir(parents=True)
        if 6 <= day <= 10:
            generate_events(day).drop(columns="timestamp").to_parquet(path)
        else:
            path.write_bytes(b"PAR1 corrupt")
    (shop.log_directory / "_SUCCESS").write_text("done")
    for arguments in ([], ["--overwrite", "--input", shop.log_directory / "*"]):
        assert shop.run_nightly(11, *arguments, nightly__window_days=5).json["counts"]["events"] == 5 * EVENTS_PER_DAY
    assert "2024-01-10" <= shop.read_record()["newest"] < "2024-01-12"
    assert shop.run_nightly(12, nightly__window_days=5).code == 2
    assert "part-0.parquet" in shop.status["reason"]


def test_table_with_corrupt_older_partition_is_bisected_from_its_first_partition(shop, spark, monkeypatch):
    select_partitions = Mock(wraps=older_events.select_partitions)
    monkeypatch.setattr(older_events, "select_partitions", select_partitions)
    columns = "user long, item long, timestamp long, behavior string, dt string"
    spark.sql(f"create table nightly_log ({columns}) using parquet partitioned by (dt) location '{shop.log_directory}'")
    try:
        spark.catalog.recoverPartitions("nightly_log")
        shop.corrupt_partition(1)
        result = shop.run_nightly(8, "--input", "table:nightly_log", nightly__window_days=5).json
    finally:
        spark.sql("drop table nightly_log")
    assert result["counts"]["events"] == 5 * EVENTS_PER_DAY
    assert shop.read_record()["seen"]["unread"] == [["2024-01-01T00:00:00+00:00", "2024-01-02T00:00:00+00:00"]]
    # The two days before the window are read together, and then separately.
    assert select_partitions.call_count == 3


def test_rows_outside_window_do_not_change_lists(shop, parquet):
    events = generate_log(LOG_DAYS).drop(columns="behavior")
    events["rating"] = events.timestamp % 5 + 1.0
    start = datetime(2024, 1, 3, tzinfo=UTC).timestamp()
    end = datetime(2024, 1, 11, tzinfo=UTC).timestamp()
    events.iloc[0, events.columns.get_loc("timestamp")] = int(end)

    def recommend(table):
        arguments = ["--overwrite", "--input", parquet(table)]
        assert shop.run_nightly(11, *arguments, nightly__window_days=8, events__seen="[]").code == 0
        return shop.read_table("recommendations")

    actual = recommend(events)
    expected = recommend(events[(events.timestamp >= start) & (events.timestamp < end)])
    pd.testing.assert_frame_equal(actual, expected)


def test_retry_changes_nothing_and_backfill_keeps_live_run(shop):
    shop.run_nightly(12)
    expected_times = get_modification_times(shop)
    assert shop.run_nightly(12).json["status"] == "unchanged"
    assert get_modification_times(shop) == expected_times

    # The backfill is far smaller than the live run, and trains its own model although the live one is recent.
    assert shop.run_nightly(4, nightly__retrain_days=30).json["status"] == "backfilled"
    assert shop.current_id == "2024-01-12-001"
    assert shop.read_record("2024-01-04-001")["trained"]["run"] == "2024-01-04-001"
    assert shop.run_nightly(4).json["status"] == "unchanged"
    assert shop.run_nightly(12, "--overwrite").json["run"] == shop.current_id == "2024-01-12-002"


def test_refused_run_can_be_promoted_and_rolled_back(shop):
    assert shop.run_command("--rollback").code == 2
    for day in (10, 11):
        shop.run_nightly(day)
    assert_refused(shop, "the input is stale", 20)
    assert shop.run_command("--promote", "../2024-01-20-001").code == 2
    assert "2024-01-20-001 (refused)" in shop.status["reason"]
    assert shop.run_command("--promote", "2024-01-20-001").json["current"] == shop.current_id == "2024-01-20-001"
    for expected_id in ("2024-01-11-001", "2024-01-10-001"):
        assert shop.run_command("--rollback").json["current"] == shop.current_id == expected_id
    assert shop.run_command("--rollback").code == 2
    assert shop.run_nightly(11).json["status"] == "unchanged"
    assert shop.current_id == "2024-01-10-001"


def test_input_gates_refuse_empty_or_shrunken_inputs(shop, parquet):
    shop.run_nightly(11, "--allow", parquet(ITEMS))
    assert_refused(shop, "the input is empty", 12, "--input", parquet(generate_events(1).head(0)))
    assert_refused(shop, "the input is empty", 25, nightly__window_days=3)
    assert_refused(shop, "the input has 1,200 events, against 6,000", 12, nightly__window_days=2)
    assert_refused(shop, "the allow list has 50", 12, "--allow", parquet({"item": range(50)}), gates__coverage="off")


def test_empty_allow_list_is_refused_before_training(shop, parquet, monkeypatch):
    shop.run_nightly(11)
    fit_model = Mock(wraps=run_model.fit_model)
    monkeypatch.setattr(run_model, "fit_model", fit_model)
    assert_refused(shop, "is empty", 12, "--allow", parquet(pd.DataFrame(ITEMS).head(0)))
    fit_model.assert_not_called()


def test_allow_list_is_read_once(shop, parquet, monkeypatch):
    allow_path = parquet({"item": range(100)})
    fit_model = run_model.fit_model

    def delete_allow_list_and_fit(*arguments):
        os.remove(allow_path)
        return fit_model(*arguments)

    monkeypatch.setattr(run_model, "fit_model", delete_allow_list_and_fit)
    assert shop.run_nightly(11, "--allow", allow_path).json["counts"]["allowed_items"] == 100


def test_last_day_gate_with_missing_behavior_follows_its_action(shop):
    shop.run_nightly(11)
    shop.write_partition(11, generate_events(11).query("behavior == 'view'"))
    assert_refused(shop, "the last day has 0 buy events", 12)
    outcome = shop.run_nightly(12, gates__last_day="warn")
    assert [failure["gate"] for failure in outcome.json["gates"]] == ["last_day"]
    assert "warning: the last day" in outcome.err
    assert shop.run_nightly(12, "--overwrite", gates__last_day="off").json["gates"] == []


def test_output_gates_refuse_degraded_lists(shop, parquet):
    for day in (11, 12):
        assert shop.run_nightly(day, gates__metric="refuse").json["gates"] == []
    assert_refused(shop, "20 users have a list, against 400", 13, "--for", parquet({"user": range(20)}))
    assert_refused(shop, "have the source fallback", 13, "--for", parquet({"user": range(200, 1000)}))
    assert_refused(shop, "different items", 13, "--algorithm", "popular")
    for day in range(1, 13):
        shop.write_partition(day, generate_events(day, has_preferences=False))
    assert_refused(shop, "NDCG fell", 13, gates__metric="refuse", gates__overlap="off")


def test_stale_gate_warns_for_historical_log_and_refuses_stopped_log(shop):
    for _ in range(2):
        assert [failure["action"] for failure in shop.run_nightly(None).json["gates"]] == ["warn"]
    shutil.rmtree(shop.output_directory)
    shop.run_nightly(15)
    assert_refused(shop, "the input is stale", None)


def test_live_model_is_reused_until_it_is_old_or_settings_change(shop):
    shop.run_nightly(11, nightly__retrain_days=2)
    top_item = shop.read_table("recommendations").query("user == 0").item.iloc[0]
    purchases = generate_events(11).head(2).assign(user=[0, 999], item=top_item, behavior="buy")
    shop.write_partition(11, pd.concat([generate_events(11), purchases]))
    shop.write_partition(12, pd.concat([generate_events(12), generate_events(12).head(1).assign(user=1000)]))
    shop.run_nightly(12, nightly__retrain_days=2, nightly__keep=1)
    lists = shop.read_table("recommendations")
    assert shop.read_record()["trained"]["run"] == "2024-01-11-001"
    assert set(lists[lists.source == "fold_in"].user) == {0, 999, *generate_events(11).user}
    assert top_item not in set(lists[lists.user == 0].item)
    assert 1000 not in set(lists.user)
    for day, settings in ((13, {}), (14, {"ials__rank": 3})):
        shop.run_nightly(day, nightly__retrain_days=2, **settings)
        assert shop.read_record()["trained"]["run"] == shop.current_id


def test_reused_model_lists_no_user_below_min_events(shop):
    for day in (11, 12):
        shop.run_nightly(day, nightly__retrain_days=7, input__min_events=15)
    assert shop.read_record()["trained"]["run"] == "2024-01-11-001"
    event_counts = generate_log(range(1, 12)).user.value_counts()
    expected_users = set(event_counts[event_counts >= 15].index)
    assert expected_users != set(event_counts.index)
    assert set(shop.read_table("recommendations").user) == expected_users


def test_skipped_rows_are_written_with_run(shop):
    bad_row = "1,2,soon,buy"
    shutil.rmtree(shop.log_directory)
    for day in (9, 10):
        directory = shop.get_partition_directory(day)
        directory.mkdir(parents=True)
        (directory / "log.csv").write_text(f"{generate_events(day).to_csv(index=False)}{bad_row}\n")
    assert shop.run_nightly(11).code == 2
    assert "soon" in shop.status["reason"]
    assert shop.run_nightly(11, input__bad_rows="skip").json["counts"]["events"] == 2 * EVENTS_PER_DAY
    (bad_rows_path,) = shop.get_run_directory().glob("_bad_rows*")
    assert bad_rows_path.read_text().count(bad_row) == 2


@pytest.mark.parametrize("directory_names", [["_delta_log"], ["data", "metadata"]])
def test_delta_or_iceberg_directory_is_not_read_as_files(shop, tmp_path, directory_names):
    for name in directory_names:
        shutil.copytree(shop.log_directory, tmp_path / "table" / name)
    outcome = shop.run_nightly(11, "--input", tmp_path / "table")
    assert outcome.code == 2
    assert "table:NAME" in outcome.err


def test_pruning_keeps_live_run_rollback_run_and_foreign_directory(shop):
    (shop.output_directory / "runs" / "notes").mkdir(parents=True)
    for day in (10, 11, 12, 20, 21, 22):
        shop.run_nightly(day, nightly__keep=2)
    assert shop.run_ids == ["2024-01-11-001", "2024-01-12-001", "2024-01-21-001", "2024-01-22-001", "notes"]


def test_failures_are_recorded_in_status(shop, monkeypatch):
    shop.run_nightly(11)
    assert shop.run_nightly(12, "--input", "nowhere").code == 2
    assert (shop.status["status"], shop.status["exit_code"]) == ("failed", 2)
    assert "nowhere" in shop.status["reason"]

    monkeypatch.setattr("sparkcf.nightly_job.outputs.find_similar_items", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        shop.run_nightly(12)
    assert (shop.status["exit_code"], shop.status["reason"]) == (1, "ZeroDivisionError: division by zero")
    assert shop.run_ids == [shop.current_id] == ["2024-01-11-001"]


def test_run_that_lost_its_lock_does_not_commit(shop, monkeypatch):
    def delete_lock_file(*_, **__):
        (shop.output_directory / LOCK_FILE).unlink()
        return ""

    shop.run_nightly(11)
    monkeypatch.setattr(RENDER_FUNCTION, delete_lock_file)
    assert shop.run_nightly(12).code == 1
    assert shop.current_id == "2024-01-11-001"


def test_invalid_output_is_rejected_before_input_is_read(shop):
    # Unlike permissions, a file in place of the directory also stops the superuser.
    shop.output_directory.mkdir()
    (shop.output_directory / "runs").write_text("a file")
    expected_messages = {
        shop.output_directory: "cannot write to",
        shop.output_directory / "runs" / "under": "cannot write to",
        shop.log_directory / "lists": "overlaps the input",
    }
    for output, expected_message in expected_messages.items():
        outcome = shop.run_nightly(11, "--output", output)
        assert outcome.code == 2
        assert expected_message in outcome.err
        assert len(outcome.err.splitlines()) == 1
    assert not (shop.log_directory / "lists").exists()


def test_crash_at_any_file_operation_leaves_complete_run_live(shop, monkeypatch, tmp_path):
    """A copy of the directory from before each operation is what a kill at that point would leave."""
    for day in (9, 10):
        shop.run_nightly(day)
    snapshots = []

    def wrap_with_snapshot(operation):
        def run_after_snapshot(*arguments, **options):
            snapshots.append(shutil.copytree(shop.output_directory, tmp_path / f"crash-{len(snapshots)}"))
            return operation(*arguments, **options)

        return run_after_snapshot

    with monkeypatch.context() as patch:
        for method_name in ("replace", "delete"):
            patch.setattr(LocalPath, method_name, wrap_with_snapshot(getattr(LocalPath, method_name)))
        assert shop.run_nightly(11, nightly__keep=1).code == 0
    expected_lists = shop.read_table("recommendations")

    states = set()
    for snapshot in snapshots:
        shop.output_directory = snapshot
        states.add((shop.current_id, shop.status["status"]))
        assert len(shop.read_table("recommendations")) == shop.read_record()["counts"]["rows"]
        assert shop.run_nightly(11).code == 0
        pd.testing.assert_frame_equal(shop.read_table("recommendations"), expected_lists)
        assert shop.run_command("--rollback").json["current"] == "2024-01-10-001"
    assert {("2024-01-10-001", "running"), ("2024-01-11-001", "running")} <= states


def test_run_on_hadoop_file_system_reuses_model_and_rolls_back(shop, remote):
    remote_url, remote_directory = remote
    for day in (1, 2, 3, 4):
        partition = shop.get_partition_directory(day)
        shutil.copytree(partition, remote_directory / "nightly-log" / partition.name)
    shop.output_directory = remote_directory / "nightly"
    output = ("--output", f"{remote_url}/nightly")
    for day in (3, 4):
        result = shop.run_nightly(day, *output, "--input", f"{remote_url}/nightly-log", nightly__retrain_days=7).json
        assert result["run"] == shop.current_id
        assert result["rows"] == len(shop.read_table("recommendations"))
    assert shop.read_record()["trained"]["run"] == "2024-01-03-001"
    assert shop.run_command(*output, "--rollback").json["current"] == "2024-01-03-001"
    assert sorted(os.listdir(shop.output_directory)) == [LEASE_DIRECTORY, "CURRENT", "last-run.json", "runs"]


def test_table_partition_in_another_date_notation_is_not_pruned(shop, spark, tmp_path):
    table = spark.createDataFrame(generate_events(10).assign(dt="10-01-2024")).coalesce(1)
    table.write.partitionBy("dt").option("path", str(tmp_path / "table")).saveAsTable("day_first_log")
    try:
        outcome = shop.run_nightly(11, "--input", "table:day_first_log", nightly__window_days=5, events__seen="[]")
    finally:
        spark.sql("drop table day_first_log")
    assert outcome.json["counts"]["events"] == EVENTS_PER_DAY
