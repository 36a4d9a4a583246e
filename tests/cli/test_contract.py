"""What every job guarantees its caller: exit codes, streams, and what it will and will not replace."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from sparkcf.cli.arguments import JOBS
from sparkcf.cli.request import parse_request
from sparkcf.engine.spark.session import get_or_create_session
from sparkcf.errors import UserError
from tests.helpers.logs import generate_planted_ratings


@pytest.fixture(scope="module")
def events_path(parquet):
    return parquet(generate_planted_ratings())


@pytest.fixture
def train(cli, events_path, tmp_path):
    """A function that trains `als` into tmp_path / "model", with any further arguments."""
    command = ("train", "--input", events_path, "--algorithm", "als", "--output", tmp_path / "model")
    return lambda *arguments: cli(*command, *arguments)


def run_in_new_process(*argv, **variables):
    command = [sys.executable, "-m", "sparkcf", *argv]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--set", "als.rnak=8"], "Did you mean 'als.rank'"),
        (["--set", "als.rank=0"], "bad value for 'als.rank'"),
        (["--set", "als.rank"], "KEY=VALUE"),
        (["--set", "overwrite=maybe"], "bad value for --overwrite"),
        (["--algorithm", "magic"], "unknown algorithm"),
        (["--algorithm", "als,ials"], "one algorithm"),
        (["--config", "nowhere.toml"], "cannot read the config file"),
        (["--input", "nowhere.parquet"], "nowhere.parquet does not exist"),
        (["--input", " "], "--input is empty"),
    ],
)
def test_user_error_exits_with_2_and_writes_nothing(train, tmp_path, arguments, expected_message):
    outcome = train(*arguments, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert expected_message in outcome.err and "Traceback" not in outcome.err
    assert not list(tmp_path.iterdir())


def test_json_is_one_object_with_the_durations(cli, train, events_path, tmp_path):
    assert set(train("--json").json["seconds"]) == {"start", "fit", "save"}
    for job, arguments in (("predict", ["--input", events_path]), ("recommend", []), ("similar", ["--top", 3])):
        result = cli(job, "--model", tmp_path / "model", "--output", tmp_path / job, *arguments, "--json").json
        assert set(result["seconds"]) == {"start", "run"}
        assert result["rows"] == len(pd.read_parquet(tmp_path / job))


def test_overwrite_replaces_only_our_output_and_never_an_input(cli, train, events_path, tmp_path):
    model_directory = tmp_path / "model"
    foreign_directory = tmp_path / "foreign"
    assert train().code == 0
    expected_header = (model_directory / "model.json").read_text()
    assert "--overwrite" in train().err
    foreign_directory.mkdir()
    (foreign_directory / "notes").write_text("keep")
    for output in (model_directory, model_directory / "lists", tmp_path, foreign_directory):
        assert cli("recommend", "--model", model_directory, "--output", output, "--overwrite").code == 2
    assert train("--output", events_path, "--overwrite").code == 2
    assert train("--input", "nowhere", "--overwrite").code == 2
    assert (model_directory / "model.json").read_text() == expected_header
    assert (foreign_directory / "notes").read_text() == "keep"
    assert train("--overwrite", "--set", "als.rank=3", "--json").json["settings"]["als"]["rank"] == 3


def test_command_line_overrides_a_local_or_remote_config_file(cli, events_path, remote, tmp_path):
    remote_uri, remote_directory = remote
    text = f'input = "{events_path}"\noutput = "unused"\nalgorithm = "als"\njson = true\n'
    text += "[als]\nrank = 3\niterations = 2\n"
    for directory, path in ((tmp_path, tmp_path / "job.toml"), (remote_directory, f"{remote_uri}/job.toml")):
        (directory / "job.toml").write_text(text)
        outcome = cli("train", "--config", path, "--output", tmp_path / "model", "--overwrite", "--set", "als.rank=5")
        settings = outcome.json["settings"]["als"]
        assert (settings["rank"], settings["iterations"]) == (5, 2)
    assert "cannot read the config file" in cli("train", "--config", f"{remote_uri}/nowhere.toml").err


def test_settings_are_validated_before_java_is_required(events_path, tmp_path):
    command = ("train", "--input", events_path, "--output", tmp_path / "model")
    for arguments, expected_message in (((), "Java 17 is"), (("--set", "seed=x"), "bad value for 'seed'")):
        process = run_in_new_process(*command, *arguments, JAVA_HOME=str(tmp_path))
        assert process.returncode == 2
        assert expected_message in process.stderr and len(process.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_imports_no_numerical_library():
    process = run_in_new_process("train", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--algorithm" in process.stdout and "argparse" in imported_modules
    assert not imported_modules & {"numpy", "pyspark", "pyarrow", "pydantic"}


def test_new_process_prints_no_library_warning(events_path, tmp_path):
    command = ("evaluate", "--input", events_path, "--output", tmp_path / "evaluation", "--algorithm", "als,ease")
    process = run_in_new_process(*command, "--set", "input.where=rating > 0")
    assert process.returncode == 0, process.stderr
    assert [line for line in process.stderr.splitlines() if not line.startswith("sparkcf: ")] == []


def test_spark_connect_is_refused(events_path, tmp_path):
    command = ("train", "--input", events_path, "--output", "unused")
    process = run_in_new_process(*command, JAVA_HOME=str(tmp_path), SPARK_CONNECT_MODE_ENABLED="1")
    assert process.returncode == 2 and "Spark Connect" in process.stderr
    with pytest.raises(UserError, match="Spark Connect"):
        get_or_create_session(type("SparkSession", (), {"__module__": "pyspark.sql.connect.session"})())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "needs --input, --promote or --rollback"),
        (["--rollback", "--promote", "x"], "not both"),
        (["--input", "log", "--as-of", "31/01/2026"], "--as-of takes a date"),
        (["--input", "log", "--top", "0"], "bad value for --top"),
        (["--input", "log", "--top", "ten"], "bad value for --top"),
    ],
)
def test_nightly_with_invalid_arguments_is_refused(arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_request(["nightly", "--output", "root", *arguments])


def test_example_nightly_config_is_valid(pytestconfig):
    request = parse_request(["nightly", "--config", str(pytestconfig.rootpath / "conf" / "nightly.toml")])
    assert request.arguments.input == "hdfs:///shop/events"
    assert request.config.nightly.window_days == 90


def test_every_job_has_an_entry_point(pytestconfig):
    assert {path.stem for path in (pytestconfig.rootpath / "jobs").glob("*.py")} == set(JOBS)
