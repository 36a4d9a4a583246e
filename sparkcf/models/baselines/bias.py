"""`baseline`: r̂_ui = μ + b_u + b_i, with each bias shrunk toward 0. It is ALS with rank 0."""

import math
from dataclasses import dataclass

from sparkcf.data.dataset import Dataset
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.als import create_ridge_prior, run_als
from sparkcf.scorers.base import Scorer
from sparkcf.scorers.fallback import PopularityScorer
from sparkcf.settings.base import setting


@dataclass(frozen=True)
class BaselineSettings:
    """The mean rating plus a bias for each user and item."""

    shrinkage: float = setting(
        4.0, "The L2 penalty on a bias, equivalent to this many additional average ratings.", ge=0, tune=(0.5, 50.0)
    )
    iterations: int = setting(4, "The number of ALS iterations.", ge=1, le=1000)


def fit(dataset: Dataset, settings: BaselineSettings, training: TrainingContext) -> Scorer:
    """Fit the user and item biases.

    Args:
        dataset: The training data. Without ratings, the result is popularity with no time decay.
        settings: The hyperparameters.
        training: Provides the random seed, and receives the training curve.
    """
    if not dataset.has_ratings:
        # In a binary matrix, an item's bias is the fraction of users who have a positive interaction with it.
        return PopularityScorer.fit(dataset, half_life_days=math.inf)
    prior = create_ridge_prior(
        rank=0, base_penalty=settings.shrinkage, per_rating_penalty=0.0, bias_penalty=settings.shrinkage, rating_std=1.0
    )
    return run_als(dataset.ratings, prior, training, iterations=settings.iterations, progress_label="baseline")


BASELINE = Algorithm(BaselineSettings, fit)
