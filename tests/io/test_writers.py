"""Every id survives every input format and output format unchanged."""

import csv
import json
from itertools import product

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.io.readers.table_reader import collect_table
from sparkcf.io.readers.table_specs import EVENTS_SPEC
from sparkcf.job_context import create_context
from tests.helpers.logs import generate_planted_ratings, to_item_lists

ID_CHARACTERS = [*"abZ019 ,;|:'\"\\/=+-@#%{}[]<>\t\n\r.éßж中あא😀\u0301\u200b\xa0"]
# Strings that a reader could parse as another type, trim or unescape.
AMBIGUOUS_IDS = ["007", "7", "7.0", "1e3", "NULL", "NaN", "true", "2024-01-01", "=1+1", "'=1", "-5", " a", "a ", "\\N"]
OUTPUT_FORMATS = ["parquet", "csv", "json"]


def generate_ids(rng, random_count):
    """Return AMBIGUOUS_IDS and up to `random_count` random ids, without duplicates."""
    random_ids = ["".join(rng.choice(ID_CHARACTERS, rng.integers(1, 9))) for _ in range(random_count)]
    return list(dict.fromkeys([*AMBIGUOUS_IDS, *random_ids]))


def create_sources(events, directory, spark):
    """Return `events` as a Parquet file, a CSV file, a JSON Lines file and a Spark DataFrame."""
    parquet_path = directory / "events.parquet"
    csv_path = directory / "events.csv"
    json_path = directory / "events.jsonl"
    events.to_parquet(parquet_path)
    events.to_csv(csv_path, index=False, quoting=csv.QUOTE_NONNUMERIC)
    events.to_json(json_path, orient="records", lines=True)
    return [parquet_path, csv_path, json_path, spark.createDataFrame(events)]


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_json_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def to_pairs(rows):
    return {(row["user"], row["item"]) for row in rows}


@pytest.fixture(scope="module")
def model_directory(parquet, tmp_path_factory):
    """A saved popularity model, some of whose ids look like spreadsheet formulas."""
    events = {"user": ["=cmd|'/c'!A1", "-5", "-5", "ann", "ann", "ann"], "item": ["+1", "+1", "@x", "+1", "@x", "z"]}
    directory = tmp_path_factory.mktemp("writers") / "model"
    sparkcf.train(parquet(events), "popular").save(directory)
    return directory


def test_train_on_any_input_format_gives_same_recommendations(spark, tmp_path):
    item_lists_by_source = []
    for source in create_sources(generate_planted_ratings(), tmp_path, spark):
        model = sparkcf.train(source, "auto", settings={"bayes.sweeps": 4})
        item_lists = to_item_lists(model.recommend())
        item_lists_by_source.append({int(user): [int(item) for item in items] for user, items in item_lists.items()})
    expected = item_lists_by_source[0]
    assert len(expected) == 240
    for actual in item_lists_by_source[1:]:
        assert actual == expected


@pytest.mark.parametrize("seed", range(3))
def test_ids_round_trip_through_all_input_and_output_formats(cli, spark, tmp_path, seed):
    rng = np.random.default_rng(seed)
    ids = generate_ids(rng, 40)
    events = pd.DataFrame({"user": ids, "item": rng.permutation(ids)})
    unseen_pairs = set(product(ids, ids)) - to_pairs(events.to_dict("records"))

    for source in create_sources(events, tmp_path, spark):
        model = sparkcf.train(source, "popular")
        assert to_pairs(model.recommend(len(ids)).toArrow().to_pylist()) == unseen_pairs

    model.save(tmp_path / "model")
    for file_format in OUTPUT_FORMATS:
        output_directory = tmp_path / file_format
        options = ("--top", len(ids), "--set", f"output.format={file_format}")
        assert cli("recommend", "--model", tmp_path / "model", "--output", output_directory, *options).code == 0
        table = collect_table(output_directory, EVENTS_SPEC, create_context(None)).table
        assert to_pairs(table.to_pylist()) == unseen_pairs

    json_rows = [row for path in (tmp_path / "json").glob("part-*") for row in read_json_rows(path)]
    assert to_pairs(json_rows) == unseen_pairs


@pytest.mark.parametrize("file_system", ["local", "remote"])
def test_csv_output_escapes_formulas(cli, model_directory, remote, file_system):
    remote_uri, remote_directory = remote
    backing_directory = remote_directory / file_system
    output = backing_directory if file_system == "local" else f"{remote_uri}/{file_system}"
    assert cli("recommend", "--model", model_directory, "--output", output, "--set", "output.format=csv").code == 0
    rows = [row for path in backing_directory.glob("*.csv") for row in read_csv_rows(path)]
    actual = {(row["user"], row["item"], row["rank"]) for row in rows}
    assert actual == {("'=cmd|'/c'!A1", "'@x", "1"), ("'=cmd|'/c'!A1", "z", "2"), ("-5", "z", "1")}


@pytest.mark.parametrize("file_format", OUTPUT_FORMATS)
def test_lists_output_shape_writes_one_row_per_user(cli, model_directory, tmp_path, file_format):
    options = ("--set", "output.shape=lists", "--set", f"output.format={file_format}")
    assert cli("recommend", "--model", model_directory, "--output", tmp_path / "lists", *options).code == 0
    (path,) = (tmp_path / "lists").glob("part-*")
    if file_format == "parquet":
        rows = pq.read_table(path).to_pylist()
    elif file_format == "json":
        rows = read_json_rows(path)
    else:
        rows = [row | {"items": json.loads(row["items"])} for row in read_csv_rows(path)]
    assert [row["items"] for row in rows] == [["z"], ["@x", "z"]]
    assert list(rows[0]) == ["user", "items", "scores", "sources"]


def test_predict_treats_missing_timestamp_like_future_timestamp(parquet):
    events = generate_planted_ratings()
    events["timestamp"] = events.index * 500
    model = sparkcf.train(parquet(events), "bayes", settings={"bayes.sweeps": 4})
    pairs = {"user": [1, 1], "item": [2, 2], "timestamp": [None, 2e9]}
    without_timestamp, with_future_timestamp = model.predict(parquet(pairs)).toArrow()["prediction"].to_pylist()
    assert without_timestamp == with_future_timestamp
