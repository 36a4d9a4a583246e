"""Run one case's jobs through the Python API, in this process. Takes the case as JSON, and prints the times as JSON."""

import json
import sys
import time
from typing import Any

from pyspark.sql import DataFrame, SparkSession

import sparkcf
from sparkcf.data.ingest import ingest
from sparkcf.engine.spark.session import count_cores, get_or_create_session
from sparkcf.job_context import create_context
from sparkcf.models.training import fit_model
from sparkcf.progress import measure_seconds

SHORT_FIT_ITERATIONS = 2
LONG_FIT_ITERATIONS = 10

type CaseJson = dict[str, Any]
"""The fields of a `suites.Case`, and the paths `train` and `test`."""


def measure_iteration_seconds(case: CaseJson) -> float:
    """Return the time of one training iteration of `case`. Subtracting two fits cancels their fixed costs."""
    algorithm = case["algorithm"]
    iterations_key = "bayes.sweeps" if algorithm == "bayes" else f"{algorithm}.iterations"
    dataset = ingest(case["train"], create_context(case["settings"]))

    def measure_fit(iterations: int) -> float:
        start_time = time.perf_counter()
        fit_model(algorithm, dataset, create_context(case["settings"] | {iterations_key: iterations}))
        return time.perf_counter() - start_time

    measure_fit(1)  # Warm-up.
    short_fit_seconds = measure_fit(SHORT_FIT_ITERATIONS)
    long_fit_seconds = measure_fit(LONG_FIT_ITERATIONS)
    return (long_fit_seconds - short_fit_seconds) / (LONG_FIT_ITERATIONS - SHORT_FIT_ITERATIONS)


def create_caller_session() -> SparkSession:
    """Return a session configured as MLlib's is. A caller's DataFrame comes without sparkcf's Spark properties."""
    return (
        SparkSession.Builder()
        .master(f"local[{count_cores()}]")
        .config("spark.driver.memory", "8g")
        .config("spark.ui.enabled", value=False)
        .config("spark.sql.shuffle.partitions", count_cores())
        .getOrCreate()
    )


def run_case(case: CaseJson) -> dict[str, Any]:
    """Run the jobs of `case`, and return their times in the form of the CLI's `--json`."""
    seconds: dict[str, float] = {}
    uses_dataframes = case["interface"] == "dataframe"
    with measure_seconds(seconds, "start"):
        spark = create_caller_session() if uses_dataframes else get_or_create_session()
        # The first access imports the API, which belongs to start-up.
        train = sparkcf.train
    if case["jobs"] == ["sweep"]:
        return {"seconds": seconds | {"sweep": measure_iteration_seconds(case)}}

    def get_source(split: str) -> DataFrame | str:
        return spark.read.parquet(case[split]) if uses_dataframes else case[split]

    with measure_seconds(seconds, "fit"):
        model = train(get_source("train"), case["algorithm"], settings=case["settings"])
    for job in case["jobs"][1:]:
        with measure_seconds(seconds, job):
            if job in ("evaluate", "tune"):
                getattr(sparkcf, job)(get_source("train"), case["algorithm"], settings=case["settings"])
            elif job == "predict":
                model.predict(get_source("test")).write.parquet(job)
            else:
                getattr(model, job)().write.parquet(job)
    return {"seconds": seconds, "training": {"seconds": model.summary["training"]["seconds"]}}


if __name__ == "__main__":
    print(json.dumps(run_case(json.loads(sys.argv[1]))))
