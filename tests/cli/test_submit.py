"""The spark-submit command that submit.sh builds, and what happens when submit.sh is killed."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from sparkcf.cli.submit import build_submit_command
from sparkcf.engine.spark.session import LOCAL_JVM_OPTIONS, get_local_heap_size
from sparkcf.errors import UserError
from tests.helpers.logs import generate_planted_ratings

REPOSITORY = Path(__file__).parents[2]
TRAIN_JOB = ["train", "--input", "log", "--output", "model"]


@pytest.fixture
def build_command(tmp_path, monkeypatch):
    """A function that returns the last value of each spark-submit option and property, and the environment."""
    for name in ("PYSPARK_PYTHON", "SPARK_DRIVER_MEMORY", "MASTER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))

    def build(*options, job=TRAIN_JOB):
        command, environment = build_submit_command(REPOSITORY / "jobs", [*map(str, options), *map(str, job)], tmp_path)
        values = dict(value.split("=", 1) if name == "--conf" else (name, value) for name, value in pairwise(command))
        return values, environment

    return build


def test_local_mode_gets_the_heap_and_options_of_an_embedded_session(build_command):
    options, environment = build_command("--driver-memory=2g")
    assert options["--driver-memory"] == "2g"
    assert environment["SPARK_DRIVER_MEMORY"] == get_local_heap_size()
    assert LOCAL_JVM_OPTIONS in environment["SPARK_SUBMIT_OPTS"]
    assert environment["PYSPARK_PYTHON"] == sys.executable


@pytest.mark.parametrize("master_source", ["option", "property", "defaults", "file"])
def test_yarn_gets_no_local_path_or_option(build_command, tmp_path, master_source):
    properties_file = tmp_path / ("spark-defaults.conf" if master_source == "defaults" else "custom.conf")
    properties_file.write_text("#\nspark.master  yarn \n")
    master_options = {
        "option": ["--master", "yarn"],
        "property": ["--conf", "spark.master=yarn"],
        "defaults": [],
        "file": ["--properties-file", properties_file],
    }
    options, environment = build_command(*master_options[master_source], "--py-files", "custom.zip")
    assert not {"PYSPARK_PYTHON", "SPARK_DRIVER_MEMORY"} & environment.keys()
    assert not environment["PYTHONPATH"]
    assert LOCAL_JVM_OPTIONS not in environment["SPARK_SUBMIT_OPTS"]
    assert options["--py-files"] == f"custom.zip,{tmp_path}/sparkcf.zip"


def test_cluster_mode_ships_the_config_and_the_environment(build_command, tmp_path):
    for name in ("job.toml", "env.tar.gz"):
        (tmp_path / name).touch()
    spark_options = ("--master", "yarn", "--deploy-mode", "cluster", "--environment", tmp_path / "env.tar.gz")
    options, _ = build_command(*spark_options, job=[*TRAIN_JOB, "--config", tmp_path / "job.toml"])
    assert (options["--files"], options["--config"]) == (str(tmp_path / "job.toml"), "job.toml")
    assert options["--archives"] == f"{tmp_path}/env.tar.gz#environment"
    assert options["spark.pyspark.python"] == "./environment/bin/python"
    assert not {"--environment", "spark.pyspark.driver.python"} & options.keys()


def test_invalid_job_is_refused_before_spark_submit_starts(build_command):
    with pytest.raises(UserError, match="unknown setting"):
        build_command(job=[*TRAIN_JOB, "--set", "als.rnak=1"])
    with pytest.raises(UserError, match="Spark Connect"):
        build_command("--remote", "local")
    with pytest.raises(UserError, match="does not exist"):
        build_command("--master", "yarn", "--environment", "nowhere.tar.gz")


def start_nightly(*arguments):
    command = [REPOSITORY / "submit.sh", "--driver-memory", "600m", "nightly", "--algorithm", "als", "--json"]
    return subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def filter_running(processes):
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_killed_submit_ends_its_driver_and_the_next_run_succeeds(parquet, tmp_path):
    arguments = ("--input", parquet(generate_planted_ratings()), "--output", tmp_path, "--set", "gates.metric=off")
    with start_nightly(*arguments, "--set", "als.iterations=10000", "--set", "engine=spark") as first_run:
        assert any("training als" in line for line in first_run.stderr)
        (jvm,) = psutil.Process(first_run.pid).children()
        (driver,) = (child for child in filter_running(jvm.children()) if child.cmdline()[1].endswith("nightly.py"))
        assert "-Xmx600m" in jvm.cmdline() and "-XX:TieredStopAtLevel=1" in jvm.cmdline()
        first_run.kill()
    _, remaining = psutil.wait_procs([jvm, driver], timeout=60)
    assert not filter_running(remaining)
    assert json.loads((tmp_path / "last-run.json").read_text())["status"] == "running"

    with start_nightly(*arguments) as second_run:
        stdout, stderr = second_run.communicate()
    assert second_run.returncode == 0, stderr
    assert json.loads(stdout)["run"] == (tmp_path / "CURRENT").read_text().strip()
    assert "Published" in stderr and "WARN" not in stderr and "INFO" not in stderr
