"""The definition of an algorithm, and the context in which it is trained."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.progress import measure_seconds
from sparkcf.scorers.base import Scorer
from sparkcf.settings.config import Config


@dataclass(frozen=True)
class Algorithm:
    """An entry of the registry.

    Args:
        settings: The frozen dataclass of the algorithm's settings.
        fit: Takes a dataset, an instance of `settings` and a training context, and returns the fitted scorer.
        needs_ratings: Whether `fit` requires explicit ratings.
    """

    settings: type
    fit: Callable[[Dataset, Any, TrainingContext], Scorer]
    needs_ratings: bool = False


@dataclass(frozen=True)
class TrainingContext:
    """The configuration of one training run, and the metadata that the run records."""

    config: Config
    load_algorithm: Callable[[str], Algorithm]
    """Looks up, by name, the algorithms that are trained as components."""
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values for model.json and the summary. `curve` is the training error or objective after each iteration."""
    used_settings: dict[str, Any] = field(default_factory=dict)
    """The settings of every algorithm that was trained, by name."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The wall time of each algorithm and phase."""

    @property
    def seed(self) -> int:
        """The job's random seed."""
        return self.config.seed

    @property
    def without_notes(self) -> TrainingContext:
        """A context for a fit on a fold, whose notes would otherwise overwrite those of the final fit."""
        return replace(self, notes={})

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator seeded by the job's seed and `purpose`, so that draws for one never shift another's."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def get_settings(self, name: str, **defaults: Any) -> Any:
        """Return the settings of the algorithm `name`. `defaults` replace its own, but not the user's overrides."""
        settings = self.config.algorithms.get(name) or self.load_algorithm(name).settings()
        changes = {key: value for key, value in defaults.items() if f"{name}.{key}" not in self.config.overrides}
        return replace(settings, **changes)

    def fit(self, name: str, dataset: Dataset, **defaults: Any) -> Any:
        """Train an algorithm as a component, record its settings, time and notes under its name, and return its scorer.

        Args:
            name: The algorithm's name in the registry.
            dataset: The training events.
            **defaults: Settings that replace the algorithm's defaults, but not the user's overrides.
        """
        settings = self.get_settings(name, **defaults)
        self.used_settings[name] = asdict(settings)
        component_training = replace(self, notes={})
        with measure_seconds(self.seconds, name):
            scorer = self.load_algorithm(name).fit(dataset, settings, component_training)
        if component_training.notes:
            self.notes[name] = component_training.notes
        return scorer
