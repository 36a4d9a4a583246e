"""`popular`: ranks items by their number of positive interactions, with time decay if there are timestamps."""

from dataclasses import dataclass

from sparkcf.data.dataset import Dataset
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.scorers.fallback import PopularityScorer
from sparkcf.settings.base import setting


@dataclass(frozen=True)
class PopularSettings:
    """The items with the most positive interactions."""

    half_life_days: float | None = setting(
        None,
        "The age in days at which an interaction has half its weight. Unset: a quarter of the events' time span.",
        gt=0,
        tune=(1.0, 1000.0),
    )


def fit(dataset: Dataset, settings: PopularSettings, training: TrainingContext) -> PopularityScorer:
    """Compute the popularity of each item of `dataset`, with the half-life in `settings`. `training` is unused."""
    return PopularityScorer.fit(dataset, settings.half_life_days)


POPULAR = Algorithm(PopularSettings, fit)
