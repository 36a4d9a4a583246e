"""A model directory loads as it was saved, other tools can read it, and damage to it is detected."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.errors import UserError
from sparkcf.inference.persistence import FORMAT_VERSION
from tests.helpers.logs import generate_planted_ratings

ITEM_ID_OFFSET = 2**62


@pytest.fixture(scope="module")
def events():
    """Events with every optional field, non-ASCII user ids and item ids that float64 cannot represent."""
    ratings = generate_planted_ratings(users=30, items=20)
    behaviors = np.random.default_rng(0).choice(["buy", "view"], len(ratings))
    return ratings.assign(
        user="ü" + ratings.user.astype(str),
        item=ratings.item + ITEM_ID_OFFSET,
        rating=ratings.rating.where(behaviors == "buy"),
        timestamp=10**9 + ratings.index,
        behavior=behaviors,
    )


@pytest.fixture(scope="module")
def model(parquet, events):
    items = {"item": [ITEM_ID_OFFSET, 5], "tags": [["a", "b"], []], "price": [1.5, None]}
    settings = {"blocks": 3, "als.rank": 2, "als.iterations": 2}
    return sparkcf.train(parquet(events), "als", items=parquet(items), settings=settings)


@pytest.fixture(scope="module")
def saved_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "model"
    model.save(directory)
    return directory


@pytest.fixture
def copied_directory(saved_directory, tmp_path):
    return shutil.copytree(saved_directory, tmp_path / "model")


def update_header(directory, mutate):
    header = json.loads((directory / "model.json").read_text())
    mutate(header)
    (directory / "model.json").write_text(json.dumps(header))


def truncate_table(path):
    pq.write_table(pq.read_table(path)[:3], path)


def get_first_history_file(directory):
    return min((directory / "history").glob("*.parquet"))


def fill_history_column(directory, column_name, code):
    path = get_first_history_file(directory)
    table = pq.read_table(path)
    codes = pa.array([code] * len(table), pa.int32())
    pq.write_table(table.set_column(table.schema.get_field_index(column_name), column_name, codes), path)


def corrupt_pages(path):
    """Overwrite the first data page of a Parquet file, and keep its footer readable."""
    path.write_bytes(b"PAR1" + b"\xff" * 60 + path.read_bytes()[64:])


@pytest.mark.parametrize("block_count", [1, 64])
def test_load_with_any_block_count_restores_model(model, saved_directory, block_count):
    loaded = sparkcf.load(saved_directory, settings={"blocks": block_count})
    assert loaded.summary == json.loads(json.dumps(model.summary))
    assert loaded.fitted_model.feedback_rules == model.fitted_model.feedback_rules
    assert loaded.fitted_model.users == model.fitted_model.users
    assert loaded.fitted_model.items == model.fitted_model.items
    actual = loaded.recommend(3).toArrow()
    expected = model.recommend(3).toArrow()
    assert actual.drop_columns("score").equals(expected.drop_columns("score"))
    assert np.allclose(actual["score"], expected["score"])


def test_load_with_shuffled_history_gives_same_lists(saved_directory, copied_directory):
    history_directory = copied_directory / "history"
    history = pd.read_parquet(history_directory).sample(frac=1, random_state=0)
    shutil.rmtree(history_directory)
    history_directory.mkdir()
    for file_index in range(3):
        history[file_index::3].to_parquet(history_directory / f"{file_index}.parquet", index=False)
    actual = sparkcf.load(copied_directory, settings={"blocks": 3}).recommend(3).toArrow()
    expected = sparkcf.load(saved_directory, settings={"blocks": 3}).recommend(3).toArrow()
    assert actual.equals(expected)


def test_saved_tables_read_with_pandas_rebuild_events(events, saved_directory):
    history = pd.read_parquet(saved_directory / "history")
    header = json.loads((saved_directory / "model.json").read_text())
    user_ids = pd.read_parquet(saved_directory / "users.parquet").set_index("code").id
    item_ids = pd.read_parquet(saved_directory / "items.parquet").set_index("code").id
    behaviors = np.array(header["meaning"]["fields"]["behaviors"])
    columns = {
        "user": user_ids[history.user_code].to_numpy(),
        "item": item_ids[history.item_code].to_numpy(),
        "rating": history.rating,
        "timestamp": history.time,
        "behavior": behaviors[history.behavior_code],
    }
    actual = pd.DataFrame(columns).sort_values("timestamp", ignore_index=True)
    pd.testing.assert_frame_equal(actual, events, check_dtype=False, check_exact=True)


CORRUPTIONS = {
    "truncated header": lambda directory: (directory / "model.json").write_text('{"format": 1, "algo'),
    "foreign header": lambda directory: (directory / "model.json").write_text("[]"),
    "no settings": lambda directory: update_header(directory, lambda header: header.pop("settings")),
    "no scorer": lambda directory: update_header(directory, lambda header: header.pop("scorer")),
    "no history key": lambda directory: update_header(directory, lambda header: header.pop("history")),
    "unknown field": lambda directory: update_header(
        directory, lambda header: header["scorer"]["fields"].update(novel=1)
    ),
    "no array": lambda directory: (directory / "arrays/scorer.items.parquet").unlink(),
    "truncated array": lambda directory: truncate_table(directory / "arrays/scorer.items.parquet"),
    "no users": lambda directory: (directory / "users.parquet").unlink(),
    "truncated items": lambda directory: truncate_table(directory / "items.parquet"),
    "no history": lambda directory: shutil.rmtree(directory / "history"),
    "incomplete history": lambda directory: get_first_history_file(directory).unlink(),
    "unreadable history": lambda directory: corrupt_pages(get_first_history_file(directory)),
    "user code out of range": lambda directory: fill_history_column(directory, "user_code", 9999),
    "item code out of range": lambda directory: fill_history_column(directory, "item_code", 99),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_load_of_damaged_model_raises(copied_directory, corruption):
    CORRUPTIONS[corruption](copied_directory)
    with pytest.raises(UserError, match="is damaged"):
        sparkcf.load(copied_directory)


def test_load_of_newer_format_asks_for_upgrade(copied_directory):
    (copied_directory / "model.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match=r"newer.*upgrade"):
        sparkcf.load(copied_directory)


@pytest.mark.parametrize(("name", "message"), [("history", "has no model.json"), ("nothing", "does not exist")])
def test_load_of_path_without_model_raises(saved_directory, name, message):
    with pytest.raises(UserError, match=message):
        sparkcf.load(saved_directory / name)
