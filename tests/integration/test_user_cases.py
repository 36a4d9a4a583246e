"""Failures that users have met in other recommenders, each with its correct result.

Two more are beside what they test: released models in test_upgrades.py, and executors with another Python in
cluster/test_cluster.py.
"""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark import RDD
from threadpoolctl import threadpool_info

import sparkcf
from sparkcf.engine.spark.executor import SparkExecutor
from sparkcf.job_context import create_context
from tests.helpers.logs import GROUP_COUNT, generate_planted_ratings, to_item_lists, to_pandas

SHORT_RUN_SETTINGS = {"als.iterations": 3, "ials.iterations": 3}


@pytest.fixture
def write_rows(parquet):
    """A function that writes tuples as a Parquet file whose columns are the first of `columns`."""
    return lambda rows, columns="user item rating": parquet(pd.DataFrame(rows, columns=columns.split()[: len(rows[0])]))


def predict(model, pairs):
    return to_pandas(model.predict(pairs))


def measure_peak_bytes(function):
    """Return the result of `function`, and the peak of the memory that Python and NumPy allocated for it."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ids_with_equal_java_hashes_stay_distinct(write_rows):
    def rate_items(user, parity, item_count):
        return [(user, item, 5 if (parity + item) % 2 else 1) for item in range(item_count)]

    other_ratings = [row for index in range(40) for row in rate_items(f"u{index}", index, 10)]
    model = sparkcf.train(write_rows([*other_ratings, *rate_items("Aa", 0, 8), *rate_items("BB", 1, 8)]), "als")
    actual = predict(model, write_rows([("Aa", 9), ("BB", 9)]))
    assert actual.user.tolist() == ["Aa", "BB"]
    assert actual.prediction[0] > 4 and actual.prediction[1] < 2


def test_ids_beyond_32_and_53_bits_are_returned_exactly(write_rows, tmp_path):
    ids = [1, 2**31, 2**32 + 1, 2**53, 2**53 + 1]
    path = write_rows([(value, value, 2**index) for index, value in enumerate(ids)])
    sparkcf.train(path, "als", settings=SHORT_RUN_SETTINGS).save(tmp_path / "model")
    model = sparkcf.load(tmp_path / "model")
    expected_pairs = {(user, item) for user in ids for item in ids if user != item}
    assert {(row.user, row.item) for row in model.recommend().collect()} == expected_pairs
    assert predict(model, path)[["user", "source"]].values.tolist() == [[user, "model"] for user in ids]
    assert sorted(set(to_pandas(model.similar()).item)) == ids


def test_ids_with_leading_zeros_stay_distinct(spark, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\na,007\nb,07\nc,7\n")
    actual = to_item_lists(sparkcf.train(tmp_path / "log.csv", "popular").recommend())
    assert actual == {"a": ["7", "07"], "b": ["7", "007"], "c": ["007", "07"]}


def test_id_matches_as_integer_text_or_float(parquet, write_rows, tmp_path):
    model = sparkcf.train(parquet(generate_planted_ratings()), "als", settings=SHORT_RUN_SETTINGS)
    (tmp_path / "pairs.csv").write_text("user,item\n42,3\n")
    paths = (write_rows([(42, 3)]), tmp_path / "pairs.csv", write_rows([(42.0, 3.0)]))
    rows = [predict(model, path).iloc[0] for path in paths]
    assert [(row["user"], row["source"]) for row in rows] == [(42, "model"), ("42", "model"), (42.0, "model")]
    assert len({row["prediction"] for row in rows}) == 1


def test_unknown_ids_get_a_fallback_that_evaluation_counts(parquet, write_rows):
    train_path = parquet(generate_planted_ratings())
    test_path = write_rows([(999, 1, 5.0), (1, 999, 1.0), (999, 999, 3.0), (1, 1, 4.0)])
    actual = predict(sparkcf.train(train_path, "als", settings=SHORT_RUN_SETTINGS), test_path)
    assert actual.source.tolist() == ["fallback"] * 3 + ["model"]
    assert np.isfinite(actual.prediction).all()
    metrics = sparkcf.evaluate(train_path, "als", test=test_path, settings=SHORT_RUN_SETTINGS).metrics["als"]
    assert metrics["fallback_share"]["value"] == 0.75
    assert metrics["mae"]["value"] == pytest.approx((actual.prediction - actual.rating).abs().mean())


def test_repeated_pair_keeps_its_latest_rating_and_does_not_leak(write_rows, parquet):
    rows = [("u1", "a", 5, "2024-01-02"), ("u1", "a", 2, "2024-01-01"), ("u1", "a", 5, "2024-01-02")]
    ratings = sparkcf.train(write_rows(rows, "user item rating timestamp"), "baseline").summary["data"]["ratings"]
    assert (ratings["count"], ratings["mean"]) == (1, 5)
    # A pair on both sides of a split would lower the RMSE.
    events = generate_planted_ratings()
    expected = sparkcf.evaluate(parquet(events), "baseline").metrics["baseline"]["rmse"]
    actual = sparkcf.evaluate(parquet(pd.concat([events, events])), "baseline").metrics["baseline"]["rmse"]
    assert actual == pytest.approx(expected)


def test_rated_and_freshly_bought_items_are_excluded(write_rows):
    other_ratings = [(user, item, 4) for user in ("u2", "u3") for item in "abcd"]
    model = sparkcf.train(write_rows([("u1", "a", 5), ("u1", "b", 0), *other_ratings]))
    assert sorted(to_item_lists(model.recommend())["u1"]) == ["c", "d"]
    fresh_path = write_rows([("u1", "c", "buy")], "user item behavior")
    assert to_item_lists(model.recommend(fresh=fresh_path))["u1"] == ["d"]


def test_list_length_is_top_or_the_number_of_eligible_items(write_rows):
    # User n has seen the first n of six items.
    model = sparkcf.train(write_rows([(user, item) for user in (1, 5, 6) for item in range(user)]))
    lists = to_item_lists(model.recommend(3))
    assert len(set(lists[1]) - {0}) == 3 and lists[5] == [5] and 6 not in lists
    lists = to_item_lists(model.recommend(3, block=write_rows([(5,)], "item")))
    assert len(set(lists[1]) - {0, 5}) == 3 and list(lists) == [1]


@pytest.mark.parametrize("partition_count", [1, 7])
def test_ties_do_not_depend_on_partitioning(spark, partition_count):
    rows = [(value, value) for value in np.random.default_rng(partition_count).permutation(10).tolist()]
    model = sparkcf.train(spark.createDataFrame(rows, "user int, item int").repartition(partition_count), "popular")
    expected = {user: [item for item in range(4) if item != user][:3] for user in range(10)}
    assert to_item_lists(model.recommend(3)) == expected


def test_nondeterministic_dataframe_is_computed_once(spark):
    computation_count = spark.sparkContext.accumulator(0)

    def generate_random_pairs(_):
        computation_count.add(1)
        return np.random.default_rng().integers(0, 1000, (300, 2)).tolist()

    pairs = spark.sparkContext.parallelize([0, 1], 2).flatMap(generate_random_pairs)
    events = spark.createDataFrame(pairs, "user int, item int")
    model = sparkcf.train(events, "ials", settings=SHORT_RUN_SETTINGS | {"engine": "spark"})
    assert len(model.recommend(2).toArrow()) == 2 * model.summary["data"]["users"]
    assert (computation_count.value, model.summary["data"]["events"]) == (2, 600)


@pytest.mark.parametrize(("low", "high"), [(-10, 10), (0, 1)])
@pytest.mark.parametrize("algorithm", ["als", "nmf", "nmfd", "bayes"])
def test_any_rating_scale_is_fitted(parquet, algorithm, low, high):
    events = generate_planted_ratings()
    path = parquet(events.assign(rating=low + (events.rating - 1) / 4 * (high - low)))
    actual = predict(sparkcf.train(path, algorithm), path)
    assert actual.prediction.between(low, high).all()
    assert (actual.prediction - actual.rating).abs().mean() < 0.13 * (high - low)


@pytest.mark.parametrize("algorithm", ["als", "nmfd", "userknn", "auto"])
def test_zero_is_a_rating_and_not_a_missing_cell(parquet, algorithm):
    events = generate_planted_ratings()
    events.loc[events.user == 0, "rating"] = 0.0
    model = sparkcf.train(parquet(events), algorithm)
    actual = predict(model, parquet(events[events.user == 0]))
    assert model.summary["data"]["ratings"]["count"] == len(events)
    assert (actual.source == "model").all() and actual.prediction.mean() < 2
    assert np.isfinite(to_pandas(model.recommend()).score).all()


@pytest.mark.parametrize("algorithm", ["als", "auto"])
def test_constant_ratings_still_give_personalized_lists(parquet, algorithm):
    path = parquet(generate_planted_ratings().assign(rating=1))
    model = sparkcf.train(path, algorithm)
    lists = to_pandas(model.recommend(2))
    assert (predict(model, path).prediction == 1).all()
    assert (lists.user % GROUP_COUNT == lists.item % GROUP_COUNT).mean() > 0.8


@pytest.mark.parametrize("algorithm", ["als", "ials", "svdpp"])
def test_singular_systems_give_finite_scores(write_rows, tmp_path, algorithm):
    path = write_rows([(user, user % 7, 4 + user % 2) for user in range(50)])
    sparkcf.train(path, algorithm, settings={algorithm: {"rank": 10, "reg": 0}}).save(tmp_path / "model")
    model = sparkcf.load(tmp_path / "model")
    assert (predict(model, path).source == "model").all()
    assert np.isfinite(to_pandas(model.recommend()).score).all()


def test_skewed_degrees_take_no_more_memory_than_uniform_ones(parquet):
    user_count = 200_000
    item_count = 50_000
    row_count = user_count + item_count
    rng = np.random.default_rng(0)
    uniform = {"user": np.arange(row_count) % user_count, "item": rng.permutation(row_count) % item_count}
    skewed = {
        "user": np.r_[np.arange(user_count), np.zeros(item_count, int)],
        "item": np.r_[np.zeros(user_count, int), np.arange(item_count)],
    }

    def measure_training_bytes(pairs):
        path = parquet(pairs | {"rating": rng.integers(1, 6, row_count)})
        # The heavy user must reach the solver, and not be sampled as an outlier.
        settings = {"als.iterations": 1, "events.outliers": []}
        return measure_peak_bytes(lambda: sparkcf.train(path, "als", settings=settings))[1]

    uniform_bytes = measure_training_bytes(uniform)
    assert measure_training_bytes(skewed) < 1.5 * uniform_bytes


def test_long_lineage(spark, parquet, monkeypatch):
    """More iterations add no depth to the lineage of any Spark job, and need no checkpoint or temporary file."""
    path = parquet(generate_planted_ratings(40, 20))
    lineage_depths = []
    collect = RDD.collect

    def collect_and_record_depth(rdd):
        lineage_depths.append(len(rdd.toDebugString().splitlines()))
        return collect(rdd)

    def measure_max_depth(iterations):
        lineage_depths.clear()
        settings = {"engine": "spark", "blocks": 1, "als.iterations": iterations, "als.rank": 2}
        sparkcf.train(path, "als", settings=settings)
        assert len(lineage_depths) >= 2 * iterations
        return max(lineage_depths)

    def list_temporary_files():
        return {path for path in Path(spark.sparkContext._temp_dir).rglob("*") if path.is_file()}

    monkeypatch.setattr(RDD, "collect", collect_and_record_depth)
    short_run_depth = measure_max_depth(2)
    files_before = list_temporary_files()
    assert measure_max_depth(12) <= short_run_depth < 30
    assert spark.sparkContext.getCheckpointDir() is None
    assert list_temporary_files() <= files_before


def test_recommend_for_all_users_builds_no_dense_score_matrix(parquet):
    user_count = 100_000
    items = np.random.default_rng(0).permutation(3 * user_count) % 20_000
    path = parquet({"user": np.arange(3 * user_count) % user_count, "item": items})
    model = sparkcf.train(path, "ials", settings={"ials.rank": 4, "ials.iterations": 1})
    lists, peak_bytes = measure_peak_bytes(lambda: model.recommend().toArrow())
    # All the scores would take 8 GB.
    assert peak_bytes < 300 << 20
    assert len(lists) == 10 * user_count


@pytest.mark.parametrize("engine", ["spark", "driver"])
def test_each_task_has_one_blas_thread(spark, engine):
    executor = create_context({"engine": engine}).select_executor()
    thread_counts = executor.parallelize(range(executor.parallelism)).collect(
        lambda _: {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    )
    assert thread_counts == [{1}] * executor.parallelism


def test_model_of_a_later_format_is_refused(write_rows, tmp_path):
    sparkcf.train(write_rows([(1, 1)]), "popular").save(tmp_path / "model")
    header = tmp_path / "model" / "model.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 99}))
    with pytest.raises(sparkcf.UserError, match="upgrade sparkcf"):
        sparkcf.load(tmp_path / "model")


def test_overwrite_that_overlaps_an_input_or_is_interrupted_changes_no_file(cli, tmp_path, monkeypatch):
    input_path = tmp_path / "in" / "log.csv"
    model_directory = tmp_path / "model"
    input_path.parent.mkdir()
    input_path.write_text("user,item\na,1\nb,2\n")
    train_command = ("train", "--input", input_path, "--algorithm", "popular", "--overwrite", "--output")
    assert cli(*train_command, model_directory).code == 0

    def read_all_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    expected_files = read_all_files()
    for command in (
        (*train_command, input_path),
        (*train_command, input_path.parent),
        ("recommend", "--model", model_directory, "--overwrite", "--output", model_directory),
    ):
        outcome = cli(*command)
        assert outcome.code == 2 and "overlaps" in outcome.err

    def raise_interrupt(*_args, **_kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("sparkcf.inference.persistence.write_parquet", raise_interrupt)
    assert cli(*train_command, model_directory).code == 130
    assert read_all_files() == expected_files


@pytest.mark.parametrize(
    "timestamp", [1700000000, 1700000000000, "2023-11-14T22:13:20Z", pd.Timestamp("2023-11-14 22:13:20")]
)
def test_timestamp_in_any_unit_is_the_same_instant(cli, write_rows, tmp_path, timestamp):
    path = write_rows([(1, 1, timestamp)], "user item timestamp")
    outcome = cli("train", "--input", path, "--algorithm", "popular", "--output", tmp_path / "model")
    assert "time: 2023-11-14T22:13:20+00:00 to 2023-11-14T22:13:20+00:00" in outcome.out


@pytest.mark.parametrize("has_dynamic_allocation", [True, False])
def test_barrier_mode(spark, parquet, monkeypatch, has_dynamic_allocation):
    """XGBoost uses a barrier stage of as many tasks as there are slots, and none under dynamic allocation."""
    slot_count = SparkExecutor(spark).parallelism
    barrier_task_counts = []
    create_barrier = RDD.barrier

    def create_barrier_and_record_tasks(rdd):
        barrier_task_counts.append(rdd.getNumPartitions())
        assert barrier_task_counts[-1] <= slot_count, "the stage would wait for ever"
        return create_barrier(rdd)

    # A local session cannot have dynamic allocation. The cluster test turns it on for real.
    monkeypatch.setattr("sparkcf.engine.spark.executor.has_dynamic_allocation", lambda _: has_dynamic_allocation)
    monkeypatch.setattr(RDD, "barrier", create_barrier_and_record_tasks)
    path = parquet(generate_planted_ratings(80, 40))
    settings = {"engine": "spark", "blocks": slot_count + 1, "baseline.iterations": 1}
    settings |= {"stack.members": "baseline", "stack.folds": 2, "stack.trees": 5}
    assert (predict(sparkcf.train(path, "stack", settings=settings), path).source == "model").all()
    uses_barrier = slot_count > 1 and not has_dynamic_allocation
    assert barrier_task_counts == ([slot_count] if uses_barrier else [])
