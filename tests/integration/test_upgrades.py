"""Models and nightly directories that a release wrote still open, and give the same scores.

For a new format, add its archive with `python -m tests.integration.test_upgrades`. Never rewrite a released archive.
"""

import json
import re
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.inference.persistence import FORMAT_VERSION
from sparkcf.models.registry import ALGORITHM_NAMES
from tests.helpers.logs import generate_cart_log, generate_planted_ratings, to_pandas
from tests.helpers.released import RELEASED_DIRECTORY, SMALL_MODEL_SETTINGS


def compute_scores(model, pairs):
    """Return the predictions for `pairs`, followed by the scores in their users' top-2 lists."""
    predictions = to_pandas(model.predict(pairs))
    lists = to_pandas(model.recommend(2, users=pairs))
    return np.r_[predictions["prediction"], lists["score"]]


def extract_archive(name, directory):
    with tarfile.open(RELEASED_DIRECTORY / name) as archive:
        archive.extractall(directory, filter="data")


def collect_stored_names(model_directory):
    """Return the keys of model.json, each stored kind with its field names in order, and each table's columns."""
    field_names = set()

    def record_kind(node):
        if "kind" in node and "fields" in node:
            field_names.add((node["kind"], *node["fields"]))
        return node

    header = json.loads((model_directory / "model.json").read_text(), object_hook=record_kind)
    tables = {
        (re.sub(r"part-\d+", "part", str(path.relative_to(model_directory))), *pq.read_schema(path).names)
        for path in model_directory.rglob("*.parquet")
    }
    keys = {name: list(header[name]) for name in ("history", "data")}
    settings = {name: list(values) for name, values in header["settings"].items() if isinstance(values, dict)}
    return list(header), keys, settings, set(header["training"]), field_names, tables


def train_archived_model(name, directory):
    """Train the algorithm `name` as for the archive, save it in `directory`, and return its training events."""
    events = generate_planted_ratings(60, 24).assign(timestamp=lambda frame: frame.index * 500)
    items = directory / "items"
    pd.DataFrame({"item": range(24), "kind": [*"abcd"] * 6, "price": range(24)}).to_parquet(items)
    if name == "ranker":
        events, _ = generate_cart_log(600, 100)
        items = None
    events.to_parquet(directory / "log")
    sparkcf.train(directory / "log", name, items=items, settings=SMALL_MODEL_SETTINGS).save(directory / name)
    return events


@pytest.fixture(scope="module")
def released_models(tmp_path_factory, spark):
    directory = tmp_path_factory.mktemp("released")
    extract_archive(f"format-{FORMAT_VERSION}.tar.xz", directory)
    return directory


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_model_gives_the_same_scores(spark, tmp_path, version):
    extract_archive(f"format-{version}.tar.xz", tmp_path)
    model_directories = [path.parent for path in tmp_path.glob("*/model.json")]
    assert len(model_directories) >= 21
    for directory in model_directories:
        actual = compute_scores(sparkcf.load(directory), directory.with_suffix(".parquet"))
        expected = np.loadtxt(directory.with_suffix(".txt"))
        assert actual == pytest.approx(expected, abs=1e-3), directory.name


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_new_model_has_the_stored_names_of_the_released_format(released_models, tmp_path, name):
    train_archived_model(name, tmp_path)
    assert collect_stored_names(tmp_path / name) == collect_stored_names(released_models / name)


def test_released_nightly_directory_gives_the_same_lists_and_accepts_new_runs(cli, tmp_path, monkeypatch):
    extract_archive("nightly-format-1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    runs = tmp_path / "nightly/runs"
    command = ["nightly", "--input", "events.parquet", "--output", "nightly", "--algorithm", "ials", "--top", 3]
    command += ["--set", "ials.rank=3", "--set", "nightly.retrain_days=7", "--json"]

    assert cli("recommend", "--model", runs / "2026-01-11-001/model", "--top", 3, "--output", "lists").code == 0
    expected = pd.read_parquet(runs / "2026-01-11-001/recommendations")
    pd.testing.assert_frame_equal(pd.read_parquet("lists"), expected, atol=1e-5)

    assert cli(*command, "--as-of", "2026-01-12").json["status"] == "unchanged"
    assert cli("nightly", "--output", "nightly", "--rollback", "--json").json["current"] == "2026-01-11-001"
    assert cli(*command, "--as-of", "2026-01-12", "--overwrite").json["current"] == "2026-01-12-002"

    assert cli("nightly", "--output", "nightly", "--promote", "2026-01-12-001").code == 0
    assert cli(*command, "--as-of", "2026-01-13", "--set", "nightly.keep=1").json["status"] == "published"
    record = json.loads((runs / "2026-01-13-001/run.json").read_text())
    assert record["trained"]["run"] == "2026-01-11-001"
    assert sorted(path.name for path in runs.iterdir()) == ["2026-01-12-001", "2026-01-13-001"]


def write_archive(directory):
    """Write the archive of the current format, with `directory` for temporary files."""
    with tarfile.open(RELEASED_DIRECTORY / f"format-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
        for name in ALGORITHM_NAMES:
            events = train_archived_model(name, directory)
            pairs = directory / f"{name}.parquet"
            events.sample(8, random_state=0).to_parquet(pairs)
            np.savetxt(directory / f"{name}.txt", compute_scores(sparkcf.load(directory / name), pairs))
            for suffix in ("", ".parquet", ".txt"):
                archive.add(directory / f"{name}{suffix}", f"{name}{suffix}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_archive(Path(temporary_directory))
