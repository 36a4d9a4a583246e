"""The results of `evaluate` and `tune`."""

from dataclasses import dataclass, field
from typing import Any

from sparkcf.data.summary import DataSummary
from sparkcf.evaluation.confidence_intervals import Estimate
from sparkcf.evaluation.formatting import (
    align_columns,
    describe_held_out,
    describe_uncovered_users,
    format_difference_table,
    format_metric_table,
    tabulate_user_coverage,
)
from sparkcf.evaluation.ground_truth import HeldOutSummary
from sparkcf.evaluation.metrics import METRIC_LABELS
from sparkcf.evaluation.sample_lists import SampleList
from sparkcf.inference.fitted_model import ModelMetadata
from sparkcf.kernels.arrays import Array


@dataclass(frozen=True)
class DataDistributions:
    """The distributions that the report plots.

    Attributes:
        user_event_counts: The number of events of each user.
        item_event_counts: The number of events of each item.
        rating_histogram: The centers and the counts of the nonempty rating bins, or None if there are no ratings.
    """

    user_event_counts: Array
    item_event_counts: Array
    rating_histogram: tuple[Array, Array] | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class EvaluationResult:
    """The metrics of several algorithms on the same test set. Its `repr` is the text that `evaluate` prints.

    Attributes:
        metrics: The content of metrics.json: estimates by algorithm and then by metric key.
        data: The summary of all the events that were read, as in model.json.
        held_out: The description and the size of the test set.
        top: The cutoff of the ranking metrics.
        distributions: The distributions of all the events that were read.
        confidence: The level of the intervals.
        model_metadata: The metadata of each algorithm's model on the first split.
        by_activity: RMSE and NDCG by algorithm, then by metric, and then by the lower edge of the activity bin.
        samples: The sample lists of each algorithm that has any.
    """

    metrics: dict[str, dict[str, Estimate]]
    data: DataSummary
    held_out: HeldOutSummary
    top: int
    distributions: DataDistributions
    confidence: float
    model_metadata: dict[str, ModelMetadata] = field(default_factory=dict)
    by_activity: dict[str, dict[str, dict[int, Estimate]]] = field(default_factory=dict)
    samples: dict[str, list[SampleList]] = field(default_factory=dict)

    def __repr__(self) -> str:
        sections = [
            "\n".join(self.describe_split()),
            format_metric_table(self.metrics, self.top, self.confidence),
            format_difference_table(self.metrics),
            align_columns(tabulate_user_coverage(self.metrics)),
        ]
        return "\n\n".join(section for section in sections if section)

    def describe_split(self) -> list[str]:
        """Return sentences on the test set, its cold-start users and items, and the users that external lists lack."""
        return [*describe_held_out(self.held_out, self.data), *describe_uncovered_users(self.metrics)]


@dataclass(frozen=True)
class Trial:
    """One evaluation of a hyperparameter search. The field names are JSON keys.

    Attributes:
        settings: The values of the tuned settings, by dotted key.
        value: The metric on the validation splits, or None if the algorithm rejected the settings.
        seconds: The training time, summed over the validation splits.
    """

    settings: dict[str, Any]
    value: float | None
    seconds: float


@dataclass(frozen=True, repr=False, kw_only=True)
class TuningResult(EvaluationResult):
    """A search on validation data, and the test metrics of the best settings and of the initial ones.

    Attributes:
        algorithm: The algorithm that was tuned.
        metric: The key of the metric that was optimized.
        trials: Every trial, in order. The first has the initial settings.
        best_trial_index: The index of the best trial in `trials`.
        validation_description: The description of the validation set.
        best: The settings to pass to `train`: the user's overrides, updated with those of the best trial.
    """

    algorithm: str
    metric: str
    trials: list[Trial]
    best_trial_index: int
    validation_description: str
    best: dict[str, Any]

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self.describe_search()), super().__repr__()])

    def describe_search(self) -> list[str]:
        """Return sentences on the size of the search and on what the best trial changed."""
        initial_trial = self.trials[0]
        best_trial = self.trials[self.best_trial_index]
        outcome = "no other settings did better"
        if self.best_trial_index > 0:
            changes = [
                f"{key} = {value}"
                for key, value in best_trial.settings.items()
                if value != initial_trial.settings.get(key)
            ]
            outcome = f"{best_trial.value:.4f} with {', '.join(changes)}"
        return [
            f"{len(self.trials)} trials of {self.algorithm} on the training set, "
            f"holding out {self.validation_description} for validation.",
            f"Validation {METRIC_LABELS[self.metric]}: {initial_trial.value:.4f} by default, and {outcome}.",
        ]
