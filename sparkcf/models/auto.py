"""`auto`: the default model for each task.

Rating prediction and top-k recommendation need different models: ranking by predicted rating gives worse lists than
ranking by popularity.
"""

from dataclasses import dataclass

from sparkcf.data.dataset import Dataset
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.scorers.base import Scorer
from sparkcf.scorers.composite import CompositeScorer


@dataclass(frozen=True)
class AutoSettings:
    """A rating model for `predict`, and a ranking model for `recommend` and `similar`."""


def fit(dataset: Dataset, settings: AutoSettings, training: TrainingContext) -> Scorer:
    """Fit `ranker` and, if there are ratings, `bayes`. Constant ratings get `baseline` instead of `bayes`.

    Args:
        dataset: The training events.
        settings: Unused: each component takes its own settings.
        training: Fits the components.
    """
    ranking_scorer = training.fit("ranker", dataset)
    if not dataset.has_ratings:
        return ranking_scorer
    rating_algorithm = "bayes" if dataset.ratings.statistics.std else "baseline"
    return CompositeScorer(training.fit(rating_algorithm, dataset), ranking_scorer)


AUTO = Algorithm(AutoSettings, fit)
