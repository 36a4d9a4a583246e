"""Outputs keep their permissions, other programs' files and the secrecy of credentials, also when a job fails."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.cli import submit
from sparkcf.engine.spark.internals import get_hadoop_configuration
from sparkcf.errors import UserError
from sparkcf.inference import persistence
from tests.helpers.logs import generate_planted_ratings
from tests.helpers.nightly import create_shop

SECRET = "hunter2"


@pytest.fixture(scope="module")
def events_path(parquet):
    return parquet(generate_planted_ratings())


@pytest.fixture
def run_train(cli, events_path):
    def run(output, *arguments):
        command = ("train", "--input", events_path, "--algorithm", "popular", "--overwrite")
        return cli(*command, "--output", output, *arguments)

    return run


@pytest.fixture(params=["local", "hadoop"])
def output(request, remote, tmp_path):
    """The value for `--output`, and the local directory behind it."""
    if request.param == "local":
        return tmp_path / "output", tmp_path / "output"
    remote_url, remote_directory = remote
    return f"{remote_url}/{tmp_path.name}/output", remote_directory / tmp_path.name / "output"


@pytest.fixture
def shop(cli, tmp_path, monkeypatch):
    return create_shop(cli, tmp_path, monkeypatch)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_user_error(outcome, expected_message):
    assert outcome.code == 2, outcome.err
    assert expected_message in outcome.err


def test_table_output_is_rejected(cli, run_train, events_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_user_error(run_train("table:recs"), "names a table")
    assert_user_error(cli("nightly", "--input", events_path, "--output", "table:recs"), "names a table")
    for result in (sparkcf.train(events_path, "popular"), sparkcf.evaluate(events_path, "popular")):
        with pytest.raises(UserError, match="names a table"):
            result.save("table:recs")
    assert not os.listdir(tmp_path)


def test_overwrite_keeps_mode_and_group(run_train, output, monkeypatch):
    url, directory = output
    directory.mkdir(parents=True)
    group_id = 1 if os.getuid() == 0 else os.getgroups()[-1]
    os.chown(directory, -1, group_id)
    staging_modes = []
    write_parquet = persistence.write_parquet

    def record_staging_mode(tables, schema, history_directory, context):
        staging_modes.append(get_mode(directory.with_name(history_directory.parent.name)))
        write_parquet(tables, schema, history_directory, context)

    monkeypatch.setattr(persistence, "write_parquet", record_staging_mode)
    for mode in (0o700, 0o550, 0o775):
        directory.chmod(mode)
        assert run_train(url).code == 0
        assert (get_mode(directory), directory.stat().st_gid) == (mode, group_id)
    assert staging_modes == [0o700, 0o750, 0o775]
    assert os.listdir(directory.parent) == ["output"]


def test_nightly_run_has_mode_of_output_directory(shop):
    shop.output_directory.mkdir(mode=0o700)
    assert shop.run_nightly(11).code == 0
    assert get_mode(shop.output_directory / "runs") == get_mode(shop.get_run_directory()) == 0o700


@pytest.mark.parametrize("has_top_level_marker", [False, True])
def test_overwrite_with_nested_foreign_file_is_rejected(run_train, output, has_top_level_marker):
    url, directory = output
    assert run_train(url).code == 0
    if has_top_level_marker:
        (directory / "_SPARKCF").write_text(json.dumps(os.listdir(directory)))
    for name in ("arrays/notes.txt", "arrays/scorer.backup.parquet", "history/mine.parquet", "notes.crc"):
        path = create_file(directory / name)
        assert_user_error(run_train(url), name)
        path.unlink()
    assert run_train(url).code == 0


def test_overwrite_deletes_only_own_files_in_sibling_directories(run_train, tmp_path):
    model_directory = tmp_path / "model"
    assert run_train(model_directory).code == 0
    staging_directory = shutil.copytree(model_directory, tmp_path / ".model.sparkcf-new-0123456789ab")
    backup_directory = shutil.copytree(model_directory, tmp_path / ".model.sparkcf-old")
    staged_foreign_file = create_file(staging_directory / "arrays/notes.txt")
    foreign_files = [staged_foreign_file, create_file(tmp_path / ".model.sparkcf-new-x/a.txt")]
    assert run_train(model_directory).code == 0
    assert list(read_files(staging_directory)) == [staged_foreign_file]
    assert not backup_directory.exists()

    foreign_files.append(create_file(backup_directory / "thesis.txt"))
    assert run_train(model_directory).code == 2
    shutil.rmtree(model_directory)
    assert run_train(model_directory).code == 0
    assert all(path.exists() for path in foreign_files)


def test_nightly_deletes_only_own_files(shop, run_train):
    runs_directory = shop.output_directory / "runs"
    names = ["2023-03-01-001/thesis.txt", "2023-03-02-001/report.html", "2023-03-03-001/run.json", "2023-03-04-001"]
    foreign_files = [create_file(runs_directory / name) for name in names]
    run_train(runs_directory / "2023-03-05-001")
    foreign_files += read_files(runs_directory / "2023-03-05-001")
    assert shop.run_nightly(8).code == 0
    pruned_directory = shop.get_run_directory()
    for run_id, missing_files in (("2023-04-01-001", ["run.json"]), ("2023-04-02-001", ["run.json", "_SPARKCF"])):
        shutil.copytree(pruned_directory, runs_directory / run_id, ignore=shutil.ignore_patterns(*missing_files))
    added_file = create_file(pruned_directory / "recommendations/part-00099.parquet")
    for day in (9, 10, 11):
        assert shop.run_nightly(day, nightly__keep=1).code == 0
    assert all(path.exists() for path in foreign_files)
    assert list(read_files(pruned_directory)) == [added_file]
    assert not {"2023-04-01-001", "2023-04-02-001", "2024-01-09-001"} & set(shop.run_ids)


@pytest.mark.parametrize(
    "url",
    [
        f"nosuch://alice:{SECRET}@127.0.0.1/log",
        f"nosuch://alice:a@{SECRET}@127.0.0.1/log",
        f"nosuch://alice:{SECRET}/x+{SECRET}@127.0.0.1/log",
        f"viewfs://alice:{SECRET}/{SECRET}@nowhere/log",
        f"viewfs://test/data/log?sv=1&sig={SECRET}",
        f"nosuch://127.0.0.1/log?access_token={SECRET}",
    ],
)
def test_credentials_are_redacted_in_errors(shop, url):
    outcome = shop.run_nightly(11, "--input", url)
    assert outcome.code in (2, 3)
    assert "***" in outcome.err
    assert SECRET not in outcome.err + json.dumps(shop.status)
    with pytest.raises(UserError) as error_info:
        sparkcf.train(url)
    assert SECRET not in str(error_info.value)


@pytest.mark.parametrize("url", ["nosuch://container@account.example/log", "nosuch://127.0.0.1:8020/home/a@b/key=1"])
def test_url_without_credentials_is_not_redacted(shop, url):
    assert url in shop.run_nightly(11, "--input", url).err


def test_credentials_are_redacted_in_run_and_model_is_reused(shop, remote, spark):
    _, remote_directory = remote
    for log_name in ("first", "second"):
        shutil.copytree(shop.log_directory, remote_directory / f"credentials-{log_name}")
    training_run_ids = []
    for day, log_name in ((3, "first"), (4, "first"), (5, "second")):
        authority = f"alice:{SECRET}{day}@test"
        mount_key = f"fs.viewfs.mounttable.{authority}.link./data"
        get_hadoop_configuration(spark.sparkContext).set(mount_key, remote_directory.as_uri())
        url = f"viewfs://{authority}/data/credentials-{log_name}"
        outcome = shop.run_nightly(day, "--input", url, nightly__retrain_days=7)
        assert outcome.code == 0
        assert SECRET not in outcome.out + outcome.err
        training_run_ids.append(shop.read_record()["trained"]["run"])
    assert training_run_ids == ["2024-01-03-001", "2024-01-03-001", "2024-01-05-001"]
    assert not any(SECRET.encode() in content for content in read_files(shop.output_directory).values())


def test_credentials_are_redacted_in_traceback_and_relay(capfd, monkeypatch):
    statement = f"raise RuntimeError('nosuch://alice:{SECRET}@127.0.0.1/log')"
    program = f"from sparkcf.cli import main; main.run_with_error_reporting(lambda: exec({statement!r}))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 1
    command = [sys.executable, "-c", statement]
    monkeypatch.setattr(submit, "build_submit_command", lambda *_: (command, dict(os.environ)))
    monkeypatch.setattr(submit.signal, "signal", lambda *_: None)
    assert submit.submit_job(None, []) == 1
    stderr = capfd.readouterr().err
    assert stderr.count("RuntimeError: nosuch://alice:***@") == 2
    assert SECRET not in stderr


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_full_disk_is_reported_and_keeps_output(run_train, shop, tmp_path, monkeypatch, engine):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model_directory = tmp_path / "models" / "model"
    assert run_train(model_directory).code == 0
    assert shop.run_nightly(11).code == 0
    expected_files = read_files(model_directory.parent)
    monkeypatch.setattr("sparkcf.io.parquet._write_part_file", fail_write)
    outcomes = [
        run_train(model_directory, "--set", f"engine={engine}"),
        shop.run_nightly(12, "--algorithm", "popular", engine=engine),
    ]
    for outcome in outcomes:
        assert outcome.code == 1
        assert "No space left on device" in outcome.err
        assert "Traceback" not in outcome.err
    assert read_files(model_directory.parent) == expected_files
    assert shop.run_ids == [shop.current_id] == ["2024-01-11-001"]
    assert "the disk is full" in shop.status["reason"]


@pytest.mark.parametrize("content", [b"", b"[", b"null", b"[[]]", b"\xff"])
def test_damaged_marker_is_reported_and_keeps_output(run_train, tmp_path, content):
    run_train(tmp_path)
    (tmp_path / "_SPARKCF").write_bytes(content)
    assert_user_error(run_train(tmp_path), "_SPARKCF is empty or damaged")
    assert len(pq.read_table(tmp_path / "history")) == len(generate_planted_ratings())


def test_symlink_loop_is_reported(run_train, shop, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(link)
    for outcome in (run_train(link), run_train(link / "model"), shop.run_nightly(11, "--output", link)):
        assert_user_error(outcome, "symbolic link loop")


@pytest.mark.parametrize("as_of", ["0001-01-01", "0001-01-01T00:00+01:00", "0200-01-01", "9999-12-31"])
def test_out_of_range_as_of_is_rejected(shop, as_of):
    assert_user_error(shop.run_nightly(None, "--as-of", as_of, nightly__window_days=100_000), "--as-of must be")
    assert not shop.output_directory.exists()
