"""The settings of `bcf` and `mcbcf`."""

from dataclasses import dataclass
from typing import Literal

from sparkcf.models.factorization.first_stage import define_candidates_setting
from sparkcf.models.neighborhood.neighbor_pool import NeighborPoolSettings
from sparkcf.settings.base import MAX_RANK, setting


@dataclass(frozen=True)
class BcfSettings(NeighborPoolSettings):
    """A broad learning system on the ratings of neighbors."""

    user_neighbours: int = setting(5, "k, the number of nearest users in each input.", ge=1, le=200, tune=(3, 30))
    item_neighbours: int = setting(5, "l, the number of nearest items in each input.", ge=1, le=200, tune=(3, 30))
    mapped_groups: int = setting(25, "Number of groups of mapped nodes.", ge=1, le=100, tune=(5, 35))
    mapped_size: int = setting(10, "Number of nodes per mapped group.", ge=1, le=50)
    enhanced_groups: int = setting(25, "Number of groups of enhancement nodes.", ge=0, le=100, tune=(5, 35))
    enhanced_size: int = setting(15, "Number of nodes per enhancement group.", ge=1, le=50)
    ridge: float = setting(1000.0, "L2 penalty on the output weights.", ge=0, tune=(1.0, 10_000.0))
    residuals: bool = setting(
        True, "Subtract the biases from the neighbors' ratings, and add the pair's own prediction to the input."
    )
    folds: int = setting(5, "Number of folds for out-of-fold training inputs. 1: in-sample inputs.", ge=1, le=20)
    training_rows: int = setting(200_000, "Approximate maximum number of ratings to fit the output weights to.", ge=1)
    prediction: Literal["expected", "likeliest"] = setting(
        "expected", "Predict the expected rating level, or the level with the largest output."
    )
    candidates: int = define_candidates_setting(30)


@dataclass(frozen=True)
class McbcfSettings(BcfSettings):
    """A broad learning system on the completed ratings of neighbors."""

    completion: Literal["als", "ialm"] = setting(
        "als", "Matrix completion method: the regularized `als` model, or exact completion by IALM."
    )
    most_rank: int = setting(256, "Maximum rank of the IALM solution.", ge=1, le=MAX_RANK)
    iterations: int = setting(100, "Maximum number of IALM iterations.", ge=1, le=10_000)
    tolerance: float = setting(1e-4, "Relative residual at which IALM stops.", ge=0)
