"""Run one peer library. Takes the case as JSON, and prints the seconds of each phase as JSON.

As for sparkcf, `fit` lasts from the first read to the fitted model, and excludes start-up. Predictions are written
to the directory `predict`.

This script runs in an older Python without sparkcf, so it uses no recent syntax. Each function imports its own
libraries, since that interpreter need not have all the peers.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

# The fields of a `suites.Case`, and the paths `train` and `test`.
CaseJson = dict[str, Any]
# A peer's function yields the name of each phase when it ends.
Phases = Iterator[str]

LIST_LENGTH = 10
MLLIB_REGULARIZATION = 0.08
# myFM discards the first 1/20 of its samples.
MYFM_BURN_IN_DIVISOR = 20


def run_mllib(case: CaseJson, implicit_prefs: bool = False) -> Phases:
    """Run `case` with MLlib's ALS, on explicit ratings or with `implicit_prefs`."""
    from pyspark.ml.feature import StringIndexer
    from pyspark.ml.recommendation import ALS
    from pyspark.sql import SparkSession

    core_count = _count_cores()
    properties: Any = {
        "spark.driver.memory": "8g",
        "spark.ui.enabled": False,
        "spark.sql.shuffle.partitions": core_count,
    }
    spark = SparkSession.Builder().master(f"local[{core_count}]").config(map=properties).getOrCreate()
    yield "start"

    train = spark.read.parquet(case["train"])
    test = spark.read.parquet(case["test"])
    id_columns = ["user", "item"]
    if dict(train.dtypes)["user"] == "string":
        # ALS accepts only integer ids. Its recommendations are not mapped back to the strings.
        id_columns = ["user_code", "item_code"]
        indexer = StringIndexer(inputCols=["user", "item"], outputCols=id_columns, handleInvalid="skip").fit(train)
        train = indexer.transform(train)
        test = indexer.transform(test)
    als = ALS(
        rank=case["settings"]["rank"],
        maxIter=case["settings"]["iterations"],
        regParam=MLLIB_REGULARIZATION,
        userCol=id_columns[0],
        itemCol=id_columns[1],
        implicitPrefs=implicit_prefs,
        coldStartStrategy="drop",
        seed=0,
    )
    model = als.setNumBlocks(core_count).fit(train)
    yield "fit"

    model.recommendForAllUsers(LIST_LENGTH).write.parquet("recommend")
    yield "recommend"

    if not implicit_prefs:
        model.transform(test).select("rating", "prediction").write.parquet("predict")
        yield "predict"


def run_implicit(case: CaseJson) -> Phases:
    """Run `case` with the ALS of the `implicit` library."""
    import numpy as np
    from implicit.cpu.als import AlternatingLeastSquares

    yield "start"

    interactions, _, _ = _read_encoded(case)
    model = AlternatingLeastSquares(case["settings"]["rank"], iterations=case["settings"]["iterations"], random_state=0)
    model.fit(interactions, show_progress=False)
    yield "fit"

    model.recommend(np.arange(interactions.shape[0]), interactions, N=LIST_LENGTH)
    yield "recommend"


def run_surprise(case: CaseJson, class_name: str, **options: Any) -> Phases:
    """Run `case` with Surprise's algorithm `class_name`, constructed with `options`."""
    import pandas as pd
    import surprise

    yield "start"

    train = pd.read_parquet(case["train"], columns=["user", "item", "rating"])
    reader = surprise.Reader(rating_scale=(train.rating.min(), train.rating.max()))
    trainset = surprise.Dataset.load_from_df(train, reader).build_full_trainset()
    model = getattr(surprise, class_name)(**options).fit(trainset)
    yield "fit"

    test = pd.read_parquet(case["test"])
    _write_predictions(test, [model.predict(user, item).est for user, item in zip(test.user, test.item, strict=True)])
    yield "predict"


def run_myfm(case: CaseJson) -> Phases:
    """Run `case` with myFM, a Gibbs-sampled factorization machine.

    A user's features are their id and the set of items that they rated, and an item's are the converse.
    """
    import myfm
    import numpy as np
    from scipy import sparse

    yield "start"

    interactions, train, test = _read_encoded(case)
    features = {}
    for column, matrix in (("user", interactions), ("item", interactions.T.tocsr())):
        norms = np.sqrt(np.diff(matrix.indptr).clip(1))
        features[column] = sparse.hstack([sparse.identity(len(norms)), matrix.multiply(1 / norms[:, None])], "csr")

    def build_relations(rows: Any) -> list[Any]:
        return [myfm.RelationBlock(rows[column].to_numpy(), table) for column, table in features.items()]

    user_count, item_count = interactions.shape
    iterations = case["settings"]["iterations"]
    ratings = train.rating.to_numpy(float)
    model = myfm.MyFMRegressor(case["settings"]["rank"])
    model.fit(
        None,
        ratings,
        build_relations(train),
        n_iter=iterations,
        n_kept_samples=iterations - iterations // MYFM_BURN_IN_DIVISOR,
        group_shapes=[user_count, item_count, item_count, user_count],
    )
    yield "fit"

    _write_predictions(test, model.predict(None, build_relations(test)).clip(ratings.min(), ratings.max()))
    yield "predict"


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _read_encoded(case: CaseJson) -> tuple[Any, Any, Any]:
    """Return the binary training matrix, and the train and test rows with its row and column indices as ids."""
    import numpy as np
    import pandas as pd
    from scipy import sparse

    rows = pd.concat({split: pd.read_parquet(case[split]) for split in ("train", "test")})
    rows = rows.assign(user=pd.factorize(rows.user)[0], item=pd.factorize(rows.item)[0])
    train = rows.loc["train"]
    shape = (rows.user.max() + 1, rows.item.max() + 1)
    interactions = sparse.csr_matrix((np.ones(len(train), np.float32), (train.user, train.item)), shape)
    return interactions, train, rows.loc["test"]


def _write_predictions(test: Any, predictions: Any) -> None:
    Path("predict").mkdir()
    test.assign(prediction=predictions).to_parquet("predict/part.parquet")


PEERS: dict[str, Callable[[CaseJson], Phases]] = {
    "mllib": run_mllib,
    "mllib_implicit": partial(run_mllib, implicit_prefs=True),
    "implicit": run_implicit,
    "myfm": run_myfm,
    "surprise_nmf": partial(run_surprise, class_name="NMF", random_state=0),
    "surprise_svdpp": partial(run_surprise, class_name="SVDpp", random_state=0, cache_ratings=True),
    # Item neighbors on baseline residuals, as in `itemknn`.
    "surprise_itemknn": partial(
        run_surprise,
        class_name="KNNBaseline",
        sim_options={"name": "pearson_baseline", "user_based": False},
        verbose=False,
    ),
}


def run_case(case: CaseJson) -> dict[str, Any]:
    """Run the peer that `case` names, and return the seconds of each phase."""
    if case["algorithm"].startswith(("mllib", "implicit")):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # These libraries run their own thread on each core.
    seconds = {}
    start_time = time.perf_counter()
    for phase in PEERS[case["algorithm"]](case):
        end_time = time.perf_counter()
        seconds[phase] = end_time - start_time
        start_time = end_time
    return {"seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(run_case(json.loads(sys.argv[1]))))
