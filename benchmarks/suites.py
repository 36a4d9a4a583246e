"""The benchmark cases, by suite. A case that is in two suites runs once."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchmarks.synthetic_data import ATYPICAL_DATASETS
from sparkcf.models.registry import ALGORITHM_NAMES

TRAIN = ("train",)
TRAIN_PREDICT = ("train", "predict")
TRAIN_RECOMMEND = ("train", "recommend")
TRAIN_PREDICT_RECOMMEND = ("train", "predict", "recommend")
API_JOBS = ("train", "predict", "recommend", "similar", "evaluate", "tune")
CLI_JOBS = (*API_JOBS, "nightly")
# Not a job: api_jobs.py measures the time of one training iteration.
ITERATION = ("sweep",)

ON_SPARK = {"engine": "spark"}
# Both sides of a comparison with MLlib or `implicit` have these.
PEER_SETTINGS = {"rank": 32, "iterations": 10}
RANKING_ONLY_ALGORITHMS = ("popular", "ials", "ease", "ranker")


@dataclass(frozen=True)
class Case:
    """One row of a results table."""

    name: str
    dataset: str
    """A generated dataset, a subdirectory of DATA, or "" for none."""
    interface: Literal["cli", "submit", "api", "dataframe", "peer", "command"]
    """`cli` and `submit` start a process for each job. `api` (paths) and `dataframe` run all jobs in one."""
    algorithm: str = ""
    jobs: tuple[str, ...] = field(default=TRAIN_PREDICT_RECOMMEND, kw_only=True)
    """For the interface `command`, the arguments of `sparkcf`."""
    settings: dict[str, Any] = field(default_factory=dict, kw_only=True)
    references: dict[str, list[str]] = field(default_factory=dict, kw_only=True)
    """The names of the cases to compare with, by phase. The phase `fit+predict` is the sum of the two."""
    driver_memory: str | None = field(default=None, kw_only=True)
    expected_exit_code: int = field(default=0, kw_only=True)


def _match_peer_settings(algorithm: str) -> dict[str, Any]:
    return {f"{algorithm}.{key}": value for key, value in PEER_SETTINGS.items()}


def _build_mllib_case(dataset: str) -> Case:
    return Case(f"mllib-{dataset}", dataset, "peer", "mllib", settings=PEER_SETTINGS)


def _build_mllib_references(dataset: str) -> dict[str, list[str]]:
    return {"fit": [f"mllib-{dataset}"], "recommend": [f"mllib-{dataset}"]}


def _build_als_comparison(dataset: str) -> list[Case]:
    """Return MLlib's case, and that of `als` with the default engine."""
    references = _build_mllib_references(dataset)
    als_case = Case(
        f"als-{dataset}", dataset, "cli", "als", settings=_match_peer_settings("als"), references=references
    )
    return [_build_mllib_case(dataset), als_case]


def _build_scaling_cases(algorithm: str) -> list[Case]:
    """Return the algorithm's cases on Spark at two sizes."""
    jobs = TRAIN_RECOMMEND if algorithm in RANKING_ONLY_ALGORITHMS else TRAIN_PREDICT_RECOMMEND
    small = Case(f"spark-{algorithm}-1e6", "1e6", "api", algorithm, jobs=jobs, settings=ON_SPARK)
    large = replace(small, name=f"spark-{algorithm}-1e7", dataset="1e7", references={"fit": [small.name]})
    return [small, large]


def _build_surprise_comparison(algorithm: str) -> list[Case]:
    peer = Case(f"surprise-{algorithm}", "ml-1m", "peer", f"surprise_{algorithm}")
    references = {"fit+predict": [peer.name]}
    return [peer, Case(f"{algorithm}-ml-1m", "ml-1m", "api", algorithm, jobs=TRAIN_PREDICT, references=references)]


ALS_1E7 = Case(
    "als-1e7",
    "1e7",
    "cli",
    "als",
    settings=_match_peer_settings("als") | ON_SPARK,
    references=_build_mllib_references("1e7"),
    driver_memory="2g",
)
IALS_1E7 = Case(
    "ials-1e7",
    "1e7",
    "cli",
    "ials",
    jobs=TRAIN,
    settings=_match_peer_settings("ials") | ON_SPARK,
    references={"fit": ["mllib-implicit-1e7"]},
)
IMPLICIT_PEERS = ["mllib-implicit-1e7", "implicit-1e7"]
BAYES_ITERATION = Case(
    "sweep-bayes", "1e7", "api", "bayes", jobs=ITERATION, settings=ON_SPARK, references={"sweep": ["sweep-als"]}
)
BAYES_ML_1M = Case("bayes-ml-1m", "ml-1m", "api", "bayes", jobs=TRAIN_PREDICT, references={"fit+predict": ["myfm"]})

SUITES: dict[str, list[Case]] = {
    "als": [
        *_build_als_comparison("1e6"),
        _build_mllib_case("1e7"),
        ALS_1E7,
        replace(ALS_1E7, name="als-1e7-frame", interface="dataframe", driver_memory=None),
        replace(ALS_1E7, name="als-1e7-csv", dataset="1e7-csv", jobs=TRAIN, references={"fit": ["als-1e7"]}),
    ],
    "ials": [
        Case("mllib-implicit-1e7", "1e7", "peer", "mllib_implicit", settings=PEER_SETTINGS),
        Case("implicit-1e7", "1e7", "peer", "implicit", settings=PEER_SETTINGS),
        IALS_1E7,
        # The peers treat every rating as a positive interaction, and `ials` by default only the higher ones.
        replace(
            IALS_1E7,
            name="ials-1e7-every-rating",
            jobs=TRAIN_RECOMMEND,
            settings=IALS_1E7.settings | {"events.liked": 0},
            references={"fit": IMPLICIT_PEERS, "recommend": IMPLICIT_PEERS},
        ),
    ],
    "algorithms": [case for name in ALGORITHM_NAMES if name != "auto" for case in _build_scaling_cases(name)],
    "surprise": [case for name in ("nmf", "itemknn", "svdpp") for case in _build_surprise_comparison(name)],
    "bayes": [
        ALS_1E7,
        Case("sweep-als", "1e7", "api", "als", jobs=ITERATION, settings=ON_SPARK),
        BAYES_ITERATION,
        replace(BAYES_ITERATION, name="sweep-bayes-time", dataset="1e7-time"),
        Case(
            "bayes-1e7", "1e7", "cli", "bayes", jobs=TRAIN_PREDICT, settings=ON_SPARK, references={"fit": ["als-1e7"]}
        ),
    ],
    "myfm": [
        Case("myfm", "ml-1m", "peer", "myfm", settings={"rank": 32, "iterations": 200}),
        replace(BAYES_ML_1M, name="bayes-ml-1m-15", settings={"bayes.sweeps": 15}),
        replace(BAYES_ML_1M, name="bayes-ml-1m-30", settings={"bayes.sweeps": 30}),
        BAYES_ML_1M,
    ],
    "auto": [
        _build_mllib_case("1e7"),
        Case("auto-1e7", "1e7", "cli", "auto", references=_build_mllib_references("1e7")),
    ],
    "shop": [Case("auto-shop", "shop", "cli", "auto", jobs=TRAIN_RECOMMEND)],
    "large": [
        ALS_1E7,
        replace(ALS_1E7, name="als-1e8", dataset="1e8", references={"fit": ["als-1e7"]}, driver_memory=None),
    ],
    "shapes": [case for dataset in ATYPICAL_DATASETS for case in _build_als_comparison(dataset)],
    "interfaces": [
        Case("help", "", "command", jobs=("--help",)),
        Case(
            "refused-setting",
            "",
            "command",
            jobs=("train", "--input", "events", "--output", "model", "--set", "als.rank=0"),
            expected_exit_code=2,
        ),
        Case("demo", "", "command", jobs=("demo", "--output", "demo")),
        Case("jobs-cli", "1e5-time", "cli", "als", jobs=CLI_JOBS, settings={"tune.trials": 4}),
        Case("jobs-submit", "1e5-time", "submit", "als", jobs=CLI_JOBS, settings={"tune.trials": 4}),
        Case("jobs-api", "1e5-time", "api", "als", jobs=API_JOBS, settings={"tune.trials": 4}),
    ],
}
