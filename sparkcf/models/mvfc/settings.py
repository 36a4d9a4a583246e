"""The settings of `mvfc` and `mvkfc`."""

from dataclasses import dataclass
from typing import Literal

from sparkcf.settings.base import setting


@dataclass(frozen=True)
class MvfcSettings:
    """Item neighbors, searched for within fuzzy clusters that weight each behavior."""

    clustering: Literal["multiview", "fcm", "kmeans"] = setting(
        "multiview", "`fcm` and `kmeans` are the paper's baselines: one view, no view weights and no separation term."
    )
    clusters: int | None = setting(
        None, "K, the number of clusters. Unset: chosen from the number of items.", ge=1, le=1000, tune=(5, 100)
    )
    searched: int = setting(5, "Number of nearest clusters to search for an item's neighbors.", ge=1, tune=(1, 8))
    neighbours: int = setting(100, "Number of neighbors per item.", ge=1, le=10_000, tune=(10, 400))
    iterations: int = setting(6, "Maximum number of clustering iterations.", ge=1, le=10_000)
    tolerance: float = setting(1e-5, "ε: stop when the relative change of the objective is less than this.", ge=0)
    alpha: float | None = setting(
        None, "α, the fuzziness exponent; 1 gives hard clusters. Unset: chosen from the data.", ge=1
    )
    beta: float = setting(1e-3, "β, the weight of the term that separates the centers.", ge=0, tune=(1e-5, 0.1))
    gamma: float = setting(
        100.0, "γ, the entropy penalty, which keeps the view weights near their prior.", gt=0, tune=(3.0, 1000.0)
    )
    scaled: bool = setting(
        True, "Normalize users and items, and make γ and σ relative to the scale of the values. The paper does neither."
    )
    start: Literal["svd", "random"] = setting(
        "svd", "Initialize the clusters by k-means on an SVD or, as the paper does, at random."
    )
    prior: Literal["learned", "equal"] = setting("learned", "Prior weights of the views. The paper's are equal.")
    views: tuple[str, ...] = setting(
        (),
        "Behavior names, or `rating` and `promptness`. Unset: all; for `fcm` and `kmeans`, the target or the rating.",
    )
    release: str | None = setting(
        None,
        "Column of the items table with release years or dates. Unset: `year` if it exists, else the time of the "
        "item's first rating.",
    )
    shrinkage: float = setting(
        5.0, "Number of common users at which the similarity of two items is halved.", ge=0, tune=(0.3, 100.0)
    )
    preference: Literal["sum", "mean"] = setting(
        "sum", "Score by the weighted sum over the neighbors or, as the paper does, by their weighted mean."
    )
    own: float | None = setting(
        None,
        "Weight of a user's own preference for an item in its score. Unset: grows with the mean history length.",
        ge=0,
        tune=(0.05, 5.0),
    )
    most_users: int = setting(100_000, "Maximum number of users for clustering. The most active are used.", ge=1)
    allow_collapse: bool = setting(False, "Train even if the clusters collapse. For experiments only.")


@dataclass(frozen=True)
class MvkfcSettings(MvfcSettings):
    """As `mvfc`, with distances induced by a Gaussian kernel."""

    sigma: float = setting(3.0, "σ, the kernel bandwidth.", ge=1e-3, le=1e6, tune=(0.5, 10.0))
