"""Jobs on a standalone cluster. Every job starts three JVMs, so every test checks several things."""

import json
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest

from sparkcf.engine.spark.session import zip_package
from sparkcf.engine.spark.worker_probe import REQUIRED_PACKAGES
from tests.helpers.logs import GROUP_COUNT, generate_planted_ratings
from tests.integration.cluster.conftest import REPOSITORY, SPARK_HOME, create_bare_python, to_conf_options, wait_until

# Enough users for `auto` to train its ranker.
USER_COUNT = 600
FAST_SETTINGS = {
    "svdpp.iterations": 2,
    "mfxgb.folds": 2,
    "mfxgb.trees": 8,
    "mfxgb.user_clusters": 4,
    "mfxgb.item_clusters": 4,
    "ials.iterations": 2,
    "ials.rank": 4,
    "bayes.sweeps": 4,
    "ranker.trees": 8,
    "ranker.sources": "ials",
}
FAST_ARGUMENTS = [argument for key, value in FAST_SETTINGS.items() for argument in ("--set", f"{key}={value}")]
REMOTE_JOB_CONFIG = """
input = "viewfs://test/events/events.parquet"
output = "viewfs://test/data/cluster-output"
algorithm = "ials"
engine = "spark"
blocks = 2
ials.rank = 4
ials.iterations = 8
gates.metric = "off"
"""


@pytest.fixture(scope="module")
def events_path(cluster):
    path = cluster.directory / "events.parquet"
    generate_planted_ratings(USER_COUNT).to_parquet(path, row_group_size=2000)
    return path


def compute_group_precision(recommendations_directory):
    """Return the fraction of the top 3 items that belong to their user's planted group. Every user must have a list."""
    top_rows = pd.read_parquet(recommendations_directory).query("rank <= 3")
    assert top_rows.user.nunique() == USER_COUNT
    return (top_rows.user % GROUP_COUNT == top_rows.item % GROUP_COUNT).mean()


def read_barrier_executor_ids(event_log_path):
    """Return the executors that ran the only barrier stage in a Spark event log."""
    spark_events = [json.loads(line) for line in event_log_path.read_text().splitlines()]
    stages = [event["Stage Info"] for event in spark_events if event["Event"] == "SparkListenerStageCompleted"]
    (barrier_stage_id,) = [stage["Stage ID"] for stage in stages if any(rdd["Barrier"] for rdd in stage["RDD Info"])]
    return {
        event["Task Info"]["Executor ID"]
        for event in spark_events
        if event["Event"] == "SparkListenerTaskEnd" and event["Stage ID"] == barrier_stage_id
    }


def read_nightly_recommendations(output_directory):
    (recommendations_directory,) = output_directory.glob("runs/*/recommendations")
    return pd.read_parquet(recommendations_directory).sort_values(["user", "rank"])


def wait_for_output(process, expected_text):
    """Read the standard output of `process` up to the line that contains `expected_text`."""
    output = ""
    while expected_text not in output:
        line = process.stdout.readline()
        assert line, output
        output += line


def test_mfxgb_trains_on_two_xgboost_workers_and_recommends(cluster, events_path, tmp_path):
    model_directory = tmp_path / "model"
    event_log_properties = {
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": tmp_path,
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
    }
    job_arguments = ["train", "--input", events_path, "--algorithm", "mfxgb", "--output", model_directory]
    train_outcome = cluster.submit_job(to_conf_options(event_log_properties), [*job_arguments, *FAST_ARGUMENTS])
    assert train_outcome.json["algorithm"] == "mfxgb"
    assert "INFO" not in train_outcome.err
    assert len(read_barrier_executor_ids(next(tmp_path.glob("app-*")))) == 2

    output_directory = tmp_path / "recommendations"
    recommend_outcome = cluster.submit_job([], ["recommend", "--model", model_directory, "--output", output_directory])
    assert recommend_outcome.json["rows"] == 10 * USER_COUNT
    assert compute_group_precision(output_directory) > 0.8


def test_nightly_with_dynamic_allocation_and_packed_environment_publishes(
    cluster, events_path, environment_archive, tmp_path
):
    spark_options = to_conf_options({"spark.dynamicAllocation.enabled": "true", "spark.executor.instances": 2})
    spark_options += ["--environment", environment_archive]
    job_arguments = ["nightly", "--input", events_path, "--output", tmp_path, *FAST_ARGUMENTS]
    job_arguments += ["--set", "gates.metric=off", "--set", "evaluate.samples=0"]
    outcome = cluster.submit_job(spark_options, job_arguments)

    assert outcome.json["status"] == "published"
    assert (cluster.directory / "archive-was-used").exists()
    assert "XGBoost trains in one task" in outcome.err
    current_run = (tmp_path / "CURRENT").read_text().strip()
    assert compute_group_precision(tmp_path / "runs" / current_run / "recommendations") > 0.8


def test_spark_submit_with_remote_config_survives_killed_executor(cluster, cli, events_path, tmp_path):
    """The job reads and writes through Hadoop, and its recommendations equal those of the driver engine."""
    config_path = tmp_path / "job.toml"
    config_path.write_text(REMOTE_JOB_CONFIG)
    properties = {
        "spark.hadoop.fs.viewfs.mounttable.test.link./data": tmp_path.as_uri(),
        "spark.hadoop.fs.viewfs.mounttable.test.link./events": events_path.parent.as_uri(),
        "spark.log.level": "WARN",
    }
    spark_options = cluster.build_submit_options([*to_conf_options(properties), "--py-files", zip_package(tmp_path)])
    command = [SPARK_HOME / "bin/spark-submit", *spark_options, REPOSITORY / "jobs" / "nightly.py"]
    driver = cluster.start_process([*command, "--config", "viewfs://test/data/job.toml"], stderr=subprocess.STDOUT)

    wait_for_output(driver, "training ials")
    initial_task_count = cluster.count_finished_tasks()
    wait_until(lambda: cluster.count_finished_tasks() >= initial_task_count + 5, "the first iterations")
    executor_processes = psutil.Process(cluster.worker_processes[0].pid).children()
    max(executor_processes, key=psutil.Process.create_time).kill()
    assert not list(tmp_path.glob("cluster-output/runs/*/model")), "training ended before the executor was killed"
    cluster_outcome = cluster.wait_for_process(driver)
    assert cluster_outcome.code == 0, cluster_outcome.out
    assert "Lost executor" in cluster_outcome.out

    job_arguments = ["nightly", "--config", config_path, "--input", events_path, "--output", tmp_path / "driver-output"]
    driver_outcome = cli(*job_arguments, "--set", "engine=driver")
    assert driver_outcome.code == 0, driver_outcome.err
    actual = read_nightly_recommendations(tmp_path / "cluster-output")
    expected = read_nightly_recommendations(tmp_path / "driver-output")
    np.testing.assert_allclose(actual.score, expected.score, atol=1e-4)
    assert (actual.item.to_numpy() == expected.item.to_numpy()).mean() > 0.995


def test_missing_executor_package_is_reported_with_fix(cluster, events_path, tmp_path):
    python = create_bare_python(tmp_path / "python", REQUIRED_PACKAGES.keys() - {"scipy"})
    spark_options = ["--conf", f"spark.pyspark.python={python}", "--total-executor-cores", 1]
    outcome = cluster.submit_job(spark_options, ["nightly", "--input", events_path, "--output", tmp_path / "output"])

    assert outcome.code == 2, outcome.err
    assert outcome.out == ""
    assert "Traceback" not in outcome.err
    assert "cannot import scipy" in outcome.err
    assert "--environment" in outcome.err
    assert "cannot import scipy" in json.loads((tmp_path / "output" / "last-run.json").read_text())["reason"]
