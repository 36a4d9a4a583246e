"""Settings of the `evaluate` and `tune` jobs."""

from dataclasses import dataclass
from typing import Any, Literal

from sparkcf.settings.base import setting


@dataclass(frozen=True)
class EvaluateSettings:
    """The train/test split and the metrics."""

    split: Literal["auto", "time", "last", "random", "kfold"] = setting(
        "auto", "The split strategy without `--test`. `auto`: `time` if the events have timestamps, else `random`."
    )
    share: float = setting(
        0.2, "The test fraction: of the events in a `time` split, and of the pairs in a `random` split.", gt=0, lt=1
    )
    cutoff: str | None = setting(None, "The date or timestamp of a `time` split. Events at or after it are held out.")
    last: int = setting(1, "The number of target events per user that the `last` split holds out.", ge=1)
    folds: int = setting(5, "The number of folds of the `kfold` split.", ge=2, le=100)
    repeats: int = setting(
        1, "The number of evaluation runs, each with a different seed for the split and the models.", ge=1, le=100
    )
    measure: Literal["both", "ratings", "lists"] = setting(
        "both", "Which metrics to compute: rating errors (`ratings`), ranking metrics (`lists`) or both."
    )
    confidence: float = setting(0.95, "The confidence level of the metrics' intervals.", gt=0, lt=1)
    samples: int = setting(
        3, "The number of users whose history and lists the report shows. With 0, it has no user ids.", ge=0, le=100
    )

    def __post_init__(self) -> None:
        if self.cutoff is not None and self.split not in ("auto", "time"):
            raise ValueError(f"evaluate.cutoff requires evaluate.split=time or auto, not {self.split}")


@dataclass(frozen=True)
class TuneSettings:
    """The hyperparameter search."""

    search: Literal["auto", "grid", "optuna"] = setting(
        "auto", "Exhaustive grid search, or sampling by Optuna. `auto`: `grid` if only `tune.values` is set."
    )
    metric: Literal["auto", "rmse", "mae", "ndcg", "recall", "precision", "hit_rate", "map", "ndcg_new"] = setting(
        "auto", "The metric to optimize. `auto`: RMSE for a rating predictor on explicit ratings, else NDCG."
    )
    ranges: dict[str, Any] = setting({}, "The minimum and the maximum to search, by setting: `als.rank = [8, 64]`.")
    values: dict[str, Any] = setting({}, "The candidate values, by setting: `als.rank = [8, 16, 32]`.")
    trials: int = setting(
        25, "The number of Optuna trials, including the one with the default settings.", ge=2, le=10_000
    )
    minutes: float | None = setting(None, "The time budget in minutes. No trial starts after it has elapsed.", gt=0)
    points: int = setting(3, "The number of grid points in each of `tune.ranges`.", ge=2, le=100)

    def __post_init__(self) -> None:
        duplicate_keys = self.ranges.keys() & self.values.keys()
        if duplicate_keys:
            raise ValueError(f"{min(duplicate_keys)} is in both tune.ranges and tune.values")
