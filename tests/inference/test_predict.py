"""`predict` returns the input's rows and columns in their order, with a score for each row."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.errors import UserError
from tests.helpers.logs import generate_planted_ratings, to_pandas

USER_COUNT = 240
ITEM_COUNT = 80
PAIR = {"user": [3], "item": [1]}


@pytest.fixture(scope="module")
def model(parquet):
    settings = {"blocks": 5, "als.rank": 4, "als.iterations": 2}
    return sparkcf.train(parquet(generate_planted_ratings()), "als", settings=settings)


def write_files(directory, *tables):
    for index, table in enumerate(tables):
        pq.write_table(pa.table(table), directory / f"{index}.parquet")
    return directory


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_predict_keeps_rows_and_columns_and_scores_each_pair(model, parquet, engine):
    rng = np.random.default_rng(0)
    users = rng.integers(0, USER_COUNT + 20, 500).astype(np.int16)
    items = rng.integers(0, ITEM_COUNT + 10, 500)
    pairs = pd.DataFrame({"note": [None, "é"] * 250, "item": items.astype(str), "user": users, "n": np.arange(500)})
    actual = to_pandas(model.predict(parquet(pairs, row_group_size=70), settings={"engine": engine}))
    assert actual.columns.tolist() == [*pairs.columns, "prediction", "source"]
    assert actual[pairs.columns].equals(pairs)

    is_known = (users < USER_COUNT) & (items < ITEM_COUNT)
    assert np.array_equal(actual.source, np.where(is_known, "model", "fallback"))
    scorer = model.fitted_model.scorer
    # The last column of a factor matrix is the bias.
    user_factors = scorer.user_factors[users[is_known]]
    item_factors = scorer.item_factors[items[is_known]]
    dot_products = (user_factors[:, :-1] * item_factors[:, :-1]).sum(axis=1)
    expected = scorer.mean + user_factors[:, -1] + item_factors[:, -1] + dot_products
    assert np.allclose(actual.prediction[is_known], expected.clip(1, 5), atol=1e-5)
    is_cold = (users >= USER_COUNT) & (items >= ITEM_COUNT)
    assert np.allclose(actual.prediction[is_cold], generate_planted_ratings().rating.mean())


def test_predict_on_empty_input_returns_empty_table(model, parquet):
    actual = model.predict(parquet(generate_planted_ratings()[:0])).toArrow()
    assert len(actual) == 0
    assert actual.column_names == ["user", "item", "rating", "prediction", "source"]


def test_predict_on_own_output_keeps_every_column(model, parquet):
    table = pa.table({"user": [1], "item": [2], "Source": ["web"]})
    for _ in range(3):
        table = model.predict(parquet(table)).toArrow()
    assert len({name.lower() for name in table.column_names}) == table.num_columns == 9
    assert table["input_Source"].to_pylist() == ["web"]


@pytest.mark.parametrize("role", ["user", "item"])
def test_predict_on_many_rows_without_known_id_raises(model, parquet, role):
    pairs = pd.DataFrame({"user": [1] * 101, "item": 1}).assign(**{role: "x1"})
    with pytest.raises(UserError, match=f"no {role} id in common.*'x1'"):
        model.predict(parquet(pairs))
    assert set(to_pandas(model.predict(parquet(pairs[:100]))).source) == {"fallback"}


def test_predict_on_files_with_different_columns_keeps_all(model, tmp_path):
    directory = write_files(tmp_path, PAIR | {"a": [1]}, {"item": [2], "user": [0], "b": ["x"]})
    actual = model.predict(directory).toArrow().select(["user", "item", "a", "b"])
    assert actual.to_pydict() == {"user": [3, 0], "item": [1, 2], "a": [1, None], "b": [None, "x"]}


def test_predict_on_column_with_mixed_types_casts_it_to_text(model, tmp_path):
    directory = write_files(tmp_path, PAIR | {"a": [1]}, PAIR | {"a": ["x"]})
    assert model.predict(directory).toArrow()["a"].to_pylist() == ["1", "x"]


def test_predict_with_timestamp_in_only_some_files_raises(model, tmp_path):
    directory = write_files(tmp_path, PAIR, PAIR | {"timestamp": [5]})
    with pytest.raises(UserError, match="timestamp"):
        model.predict(directory).toArrow()
