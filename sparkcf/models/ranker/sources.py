"""The algorithms that propose candidates: how the ranker fits them, and what it assumes about their scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparkcf.data.dataset import Dataset
from sparkcf.models.base import TrainingContext
from sparkcf.scorers.base import Scorer


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """The properties of an algorithm as a source of candidates."""

    default_settings: Mapping[str, int] = field(default_factory=dict)
    """Replace the algorithm's own defaults, but not the user's overrides."""
    is_monotone: bool = True
    """Whether the trees are constrained so that a better score from this source never lowers a candidate's score."""
    has_cosine_weights: bool = False
    """Whether its item weights are the cosines of each item's `neighbours` nearest items.

    The co-occurrence features then reuse them instead of repeating the search.
    """


# Any other algorithm has the defaults of `SourceSpec`.
SOURCE_SPECS = {
    # As a source, ials needs fewer iterations than as a model.
    "ials": SourceSpec(default_settings={"iterations": 6}),
    "itemknn": SourceSpec(has_cosine_weights=True),
    "popular": SourceSpec(is_monotone=False),
}


def get_source_spec(name: str) -> SourceSpec:
    """Return the properties of the algorithm `name` as a source."""
    return SOURCE_SPECS.get(name, SourceSpec())


def fit_source(name: str, dataset: Dataset, neighbor_count: int, training: TrainingContext) -> Scorer:
    """Fit one source on the positive interactions of a dataset.

    Args:
        name: The algorithm's name.
        dataset: The training events. Their ratings are hidden, so that the source ranks instead of predicting them.
        neighbor_count: The neighbors per item that the co-occurrence features need.
        training: Receives the source's settings, notes and timing.
    """
    spec = get_source_spec(name)
    defaults = dict(spec.default_settings)
    if spec.has_cosine_weights:
        defaults["neighbours"] = neighbor_count
    return training.fit(name, dataset.without_ratings(), **defaults)
