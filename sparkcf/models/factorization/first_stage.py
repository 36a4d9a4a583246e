"""The ALS candidate generator of the two-stage rating models."""

from typing import Any

from sparkcf.data.dataset import Dataset
from sparkcf.models.base import TrainingContext
from sparkcf.scorers.factorization import FactorizationScorer
from sparkcf.settings.base import MAX_TOP, setting

FIRST_STAGE_RANK = 16
FIRST_STAGE_ITERATIONS = 5
MAX_CANDIDATES = 100 * MAX_TOP


def define_candidates_setting(default: int) -> Any:
    """Return the `candidates` field of a two-stage model's settings class, with this `default`."""
    return setting(default, "The number of top `als` items to rerank for each user.", ge=1, le=MAX_CANDIDATES)


def fit_first_stage(dataset: Dataset, training: TrainingContext) -> FactorizationScorer:
    """Fit a small `als` model to `dataset`, as a component of the model that `training` belongs to."""
    return training.fit("als", dataset, rank=FIRST_STAGE_RANK, iterations=FIRST_STAGE_ITERATIONS)
