"""The settings that `tune` varies, and the two ways to sample them: a grid, and Optuna's TPE."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

# Executors may import this module, and do not have Optuna.
lazy import optuna

from sparkcf.config_loader import get_section_fields, is_range
from sparkcf.errors import UserError
from sparkcf.settings.config import Config

MAX_GRID_TRIALS = 1000
# A positive range with at least this ratio of `high` to `low` is searched on a log scale.
MIN_LOG_SCALE_RATIO = 5
# TPE samples a third of its trials at random before it fits its model, within these limits.
MIN_STARTUP_TRIALS = 3
MAX_STARTUP_TRIALS = 10

type TrialSettings = dict[str, Any]
"""A value for each tuned setting, by dotted key."""


class NumericRange(NamedTuple):
    """The inclusive bounds of a numeric setting."""

    low: float
    high: float

    @property
    def is_integer(self) -> bool:
        """Whether only integers are tried."""
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def is_log_scale(self) -> bool:
        """Whether values are spaced by ratio instead of by difference."""
        return 0 < MIN_LOG_SCALE_RATIO * self.low <= self.high

    def contains(self, value: float | None) -> bool:
        """Return whether `value` is set and is within the bounds."""
        return value is not None and self.low <= value <= self.high

    def round_value(self, value: float) -> float:
        """Round `value` to an integer, or to three significant digits within the bounds, to keep best.toml readable."""
        if self.is_integer:
            return round(value)
        return min(max(float(f"{value:.3g}"), self.low), self.high)

    def build_grid(self, point_count: int) -> tuple[float, ...]:
        """Return `point_count` evenly spaced values, less any that are duplicates after rounding."""
        if self.is_log_scale:
            values = np.geomspace(self.low, self.high, point_count).tolist()
        else:
            values = np.linspace(self.low, self.high, point_count).tolist()
        return tuple(dict.fromkeys(self.round_value(value) for value in values))

    def to_distribution(self) -> optuna.distributions.BaseDistribution:
        """Return the equivalent Optuna distribution."""
        if self.is_integer:
            return optuna.distributions.IntDistribution(int(self.low), int(self.high), log=self.is_log_scale)
        return optuna.distributions.FloatDistribution(self.low, self.high, log=self.is_log_scale)


@dataclass(frozen=True)
class SearchSpace:
    """The settings to tune.

    Attributes:
        ranges: The bounds of each numeric setting, by dotted key.
        choices: The candidate values of each other setting, by dotted key.
    """

    ranges: dict[str, NumericRange]
    choices: dict[str, tuple[Any, ...]]

    @staticmethod
    def from_config(config: Config, algorithms: Iterable[str]) -> SearchSpace:
        """Return the space that `tune.ranges` and `tune.values` define, or the default one if both are empty.

        Args:
            config: The job's settings. A setting that the user overrides is left out of the default space.
            algorithms: The algorithms whose settings make up the default space.
        """
        if config.tune.ranges or config.tune.values:
            user_ranges = {key: NumericRange(*bounds) for key, bounds in config.tune.ranges.items()}
            return SearchSpace(user_ranges, config.tune.values)

        ranges = {}
        choices = {}
        for algorithm in algorithms:
            for name, setting in get_section_fields(algorithm).items():
                key = f"{algorithm}.{name}"
                candidates = setting.metadata["tune"]
                if not candidates or key in config.overrides:
                    continue
                if is_range(candidates):
                    ranges[key] = NumericRange(*candidates)
                else:
                    choices[key] = candidates
        return SearchSpace(ranges, choices)

    @property
    def keys(self) -> list[str]:
        """The dotted keys of all the tuned settings."""
        return [*self.ranges, *self.choices]

    def build_grid(self, point_count: int) -> list[TrialSettings]:
        """Return every combination of the choices and of `point_count` values from each range."""
        axes = {key: bounds.build_grid(point_count) for key, bounds in self.ranges.items()} | self.choices
        trial_count = math.prod(len(values) for values in axes.values())
        if trial_count > MAX_GRID_TRIALS:
            raise UserError(
                f"a grid over {', '.join(axes)} has {trial_count:,} trials, and the maximum is {MAX_GRID_TRIALS:,}: "
                "remove entries from tune.values or tune.ranges, or set tune.search=optuna."
            )
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]

    def minimize_with_tpe(
        self,
        objective: Callable[[TrialSettings], float],
        *,
        initial_settings: TrialSettings,
        initial_loss: float,
        trial_count: int,
        seed: int,
    ) -> None:
        """Call `objective` with settings that Optuna's tree-structured Parzen estimator (TPE) suggests.

        Args:
            objective: Returns the loss of one trial. It must record the results, since nothing is returned here.
            initial_settings: The settings of a trial that has already run.
            initial_loss: The loss of that trial.
            trial_count: The number of further trials.
            seed: The sampler's seed.
        """
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        startup_trial_count = int(np.clip(trial_count // 3, MIN_STARTUP_TRIALS, MAX_STARTUP_TRIALS))
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_trial_count))
        distributions = self._build_distributions()

        initial_params = self._encode_params(initial_settings)
        initial_distributions = {key: distributions[key] for key in initial_params}
        study.add_trial(
            optuna.create_trial(params=initial_params, distributions=initial_distributions, value=initial_loss)
        )
        for _ in range(trial_count):
            trial = study.ask(distributions)
            study.tell(trial, objective(self._decode_params(trial.params)))

    def _build_distributions(self) -> dict[str, optuna.distributions.BaseDistribution]:
        # Optuna accepts only scalar choices, so it samples an index into each tuple of choices.
        distributions: dict[str, optuna.distributions.BaseDistribution] = {
            key: optuna.distributions.CategoricalDistribution(range(len(values)))
            for key, values in self.choices.items()
        }
        return distributions | {key: bounds.to_distribution() for key, bounds in self.ranges.items()}

    def _encode_params(self, settings: TrialSettings) -> dict[str, Any]:
        """Convert `settings` to Optuna parameters, omitting any value that is outside the space."""
        params = {key: values.index(settings[key]) for key, values in self.choices.items() if settings[key] in values}
        return params | {key: settings[key] for key, bounds in self.ranges.items() if bounds.contains(settings[key])}

    def _decode_params(self, params: dict[str, Any]) -> TrialSettings:
        settings = {key: bounds.round_value(params[key]) for key, bounds in self.ranges.items()}
        return settings | {key: values[params[key]] for key, values in self.choices.items()}
