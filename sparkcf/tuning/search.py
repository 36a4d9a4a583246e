"""Run and record the trials of a hyperparameter search on validation splits of the training set."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

from sparkcf.config_loader import override_config
from sparkcf.data.dataset import Dataset
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.evaluation.algorithm_result import AlgorithmResult, evaluate_algorithm
from sparkcf.evaluation.comparison import generate_evaluators
from sparkcf.evaluation.evaluator import Evaluator
from sparkcf.evaluation.metrics import ERROR_METRICS, METRIC_LABELS
from sparkcf.evaluation.results import Trial
from sparkcf.kernels.hashing import SeedOffset
from sparkcf.models.registry import ALGORITHM_NAMES, load_algorithm
from sparkcf.progress import logger
from sparkcf.settings.config import Config
from sparkcf.tuning.search_space import SearchSpace, TrialSettings

# A metric depends on only one of the two components of `auto`, so trials do not train the other.
AUTO_RATING_ALGORITHM = "bayes"
AUTO_RANKING_ALGORITHM = "ranker"
SECONDS_PER_MINUTE = 60

type ValidationSplits = list[tuple[Evaluator, Context]]
"""The evaluator of each validation split, with a context that has the split's seed."""


class SearchTimeoutError(Exception):
    """Ends a search that has run for longer than `tune.minutes`."""


@dataclass(frozen=True, kw_only=True)
class HyperparameterSearch:
    """A search whose trials share the same cached validation splits.

    Attributes:
        algorithm: The algorithm that the trials fit. For `auto`, it is the component that `metric` depends on.
        metric: The key of the metric to optimize.
        space: The settings to tune.
        validation_splits: The splits that each trial is pooled over.
        config: Supplies the `tune.*` settings and the sampler's seed.
        trials: The trials so far. The first has the initial settings.
        start_time: When the `tune.minutes` timeout starts, from `time.monotonic`.
    """

    algorithm: str
    metric: str
    space: SearchSpace
    validation_splits: ValidationSplits
    config: Config
    trials: list[Trial] = field(default_factory=list)
    start_time: float = field(default_factory=time.monotonic)

    @property
    def validation_description(self) -> str:
        """The description of the events that the trials hold out."""
        evaluator, _ = self.validation_splits[0]
        return evaluator.split.description

    def run(self) -> int:
        """Run the remaining trials, and return the index of the best in `trials`. The earliest wins a tie."""
        settings = self.config.tune
        has_only_choices = bool(settings.values) and not settings.ranges
        with suppress(SearchTimeoutError):
            if settings.search == "grid" or (settings.search == "auto" and has_only_choices):
                for trial_settings in self.space.build_grid(settings.points):
                    self._run_trial(trial_settings)
            else:
                self.space.minimize_with_tpe(
                    self._run_trial,
                    initial_settings=self.trials[0].settings,
                    initial_loss=self._get_loss(self.trials[0]),
                    trial_count=settings.trials - 1,
                    seed=self.config.seed,
                )
        return min(range(len(self.trials)), key=lambda index: self._get_loss(self.trials[index]))

    def record_trial(self, settings: TrialSettings, result: AlgorithmResult) -> None:
        """Append the trial whose `settings` gave `result` on the validation splits, and log it."""
        value = result.accumulator.estimate(self.metric, self.config.evaluate.confidence)["value"]
        self.trials.append(Trial(settings, value, round(sum(result.fit_seconds), 3)))
        assignments = ", ".join(f"{key}={setting}" for key, setting in settings.items())
        logger.info("trial %d: %s %.4f with %s", len(self.trials), METRIC_LABELS[self.metric], value, assignments)

    def _run_trial(self, settings: TrialSettings) -> float:
        """Return the loss of `settings`, evaluating them unless an earlier trial has."""
        for trial in self.trials:
            if trial.settings == settings:
                return self._get_loss(trial)
        self._check_timeout()
        try:
            result = _evaluate_settings(self.algorithm, self.validation_splits, settings, _get_measure(self.metric))
        except UserError as error:
            # Values that are each valid may be invalid together, or may need too much memory.
            self.trials.append(Trial(settings, value=None, seconds=0.0))
            logger.warning("trial %d failed: %s", len(self.trials), error)
        else:
            self.record_trial(settings, result)
        return self._get_loss(self.trials[-1])

    def _check_timeout(self) -> None:
        timeout_minutes = self.config.tune.minutes
        if timeout_minutes is not None and time.monotonic() - self.start_time > SECONDS_PER_MINUTE * timeout_minutes:
            logger.info("stopping the search: tune.minutes=%g has elapsed", timeout_minutes)
            raise SearchTimeoutError

    def _get_loss(self, trial: Trial) -> float:
        """Return the trial's metric with the sign that makes lower better, or infinity if the trial failed."""
        if trial.value is None:
            return math.inf
        return trial.value if self.metric in ERROR_METRICS else -trial.value


def start_search(algorithm: str, dataset: Dataset, context: Context, top: int) -> HyperparameterSearch:
    """Split off the validation data, and run the first trial with the initial settings.

    That trial reveals the algorithm's components, which determine the default search space, and whether it predicts
    ratings, which determines the default metric.

    Args:
        algorithm: The algorithm to tune.
        dataset: The training set, without the test events.
        context: Supplies the `tune.*` and `evaluate.*` settings, and the initial settings of the algorithm.
        top: The cutoff of the ranking metrics.
    """
    config = context.config
    validation_splits = _build_validation_splits(dataset, context, top)
    measure = _select_initial_measure(algorithm, dataset, config)
    for evaluator, _ in validation_splits:
        evaluator.require_ground_truth(measure)
    if algorithm == "auto":
        tunes_ratings = dataset.has_ratings and measure != "lists"
        algorithm = AUTO_RATING_ALGORITHM if tunes_ratings else AUTO_RANKING_ALGORITHM

    initial_result = _evaluate_settings(algorithm, validation_splits, {}, measure)
    metric = _select_metric(config.tune.metric, algorithm, initial_result)
    assert initial_result.metadata is not None
    components = {
        name: values for name, values in initial_result.metadata["settings"].items() if name in ALGORITHM_NAMES
    }
    initial_settings = {f"{name}.{key}": value for name, values in components.items() for key, value in values.items()}

    space = SearchSpace.from_config(config, components)
    for key in space.keys:
        if key not in initial_settings:
            raise UserError(
                f"{key} cannot change the {METRIC_LABELS[metric]} of {algorithm}, which uses {', '.join(components)}."
            )
    if not space.keys:
        raise UserError(f"{algorithm} has no setting left to tune: add one to tune.ranges or tune.values.")

    search = HyperparameterSearch(
        algorithm=algorithm, metric=metric, space=space, validation_splits=validation_splits, config=config
    )
    search.record_trial({key: initial_settings[key] for key in space.keys}, initial_result)
    return search


def apply_trial_settings(context: Context, settings: TrialSettings) -> Context:
    """Return `context` with the algorithm settings in `settings`. Its other settings, such as a repeat's seed, stay."""
    trial_config = override_config(context.config, settings)
    config = replace(context.config, algorithms=trial_config.algorithms, overrides=trial_config.overrides)
    return replace(context, config=config)


def _build_validation_splits(dataset: Dataset, context: Context, top: int) -> ValidationSplits:
    # The training set ends at `evaluate.cutoff`, so the same cutoff would hold out nothing.
    config = replace(context.config, evaluate=replace(context.config.evaluate, cutoff=None))
    context = replace(context, config=config)
    return list(generate_evaluators(dataset, context, top, split_seed_offset=SeedOffset.TUNING_SPLIT))


def _select_initial_measure(algorithm: str, dataset: Dataset, config: Config) -> str:
    """Return the `evaluate.measure` of the first trial. Implicit feedback is tuned on lists where possible."""
    if config.tune.metric != "auto":
        return _get_measure(config.tune.metric)
    is_implicit = dataset.schema.has_behaviors or dataset.cleaning_rules.has_strengths
    if config.evaluate.measure == "both" and is_implicit and not load_algorithm(algorithm).needs_ratings:
        return "lists"
    return config.evaluate.measure


def _select_metric(metric: str, algorithm: str, initial_result: AlgorithmResult) -> str:
    """Resolve a `metric` of `auto`, and raise UserError if the first trial did not measure the metric."""
    if metric == "auto":
        metric = "rmse" if initial_result.accumulator.count_groups("rmse") else "ndcg"
    if not initial_result.accumulator.count_groups(metric):
        raise UserError(f"{algorithm} has no {METRIC_LABELS[metric]} on this dataset: choose another tune.metric.")
    return metric


def _get_measure(metric: str) -> str:
    """Return the `evaluate.measure` that computes `metric`."""
    return "ratings" if metric in ERROR_METRICS else "lists"


def _evaluate_settings(
    algorithm: str, validation_splits: ValidationSplits, settings: TrialSettings, measure: str
) -> AlgorithmResult:
    """Fit `algorithm` with `settings` on each validation split, and pool the results."""
    results = (
        evaluate_algorithm(
            algorithm, evaluator, apply_trial_settings(context, settings), measure=measure, reuse_matrices=True
        )
        for evaluator, context in validation_splits
    )
    return reduce(add, results)
