"""Settings of the `recommend` and `predict` jobs."""

from dataclasses import dataclass

from sparkcf.settings.base import setting


@dataclass(frozen=True)
class RecommendSettings:
    """Filters for recommendation lists. All apply before truncation to the top N."""

    active_days: float | None = setting(
        None, "Recommend only to users with an event within this number of days before the latest event.", gt=0
    )
    category: str | None = setting(None, "The column of the items table whose categories `per_category` limits.")
    per_category: int | None = setting(None, "The maximum number of items of one category in a list.", ge=1)

    def __post_init__(self) -> None:
        if (self.category is None) != (self.per_category is None):
            raise ValueError("recommend.category and recommend.per_category must be set together")


@dataclass(frozen=True)
class PredictSettings:
    """Rating prediction."""

    interval: float = setting(0.8, "The nominal coverage of the prediction interval from `low` to `high`.", gt=0, lt=1)
