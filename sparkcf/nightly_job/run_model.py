"""Obtain a run's model: validate and train a new one, or load that of the previous run."""

from dataclasses import dataclass
from typing import Any

from sparkcf.data.dataset import Dataset
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.evaluation.comparison import compare_algorithms
from sparkcf.evaluation.results import EvaluationResult
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.model_loader import load_model
from sparkcf.models.training import fit_model
from sparkcf.nightly_job.model_reuse import drop_absent_users
from sparkcf.nightly_job.records import TrainingRecord, TrainingRun
from sparkcf.nightly_job.request import NightlyRequest
from sparkcf.nightly_job.run_store import StoredRun
from sparkcf.progress import logger, measure_seconds


@dataclass(frozen=True, kw_only=True)
class RunModel:
    """A run's model.

    Attributes:
        model: The fitted model.
        context: The job's context, with the model's `columns.*` settings if it was loaded.
        record: Its description for run.json.
        validation: Its validation result, if this run computed one.
    """

    model: FittedModel
    context: Context
    record: TrainingRecord
    validation: EvaluationResult | None

    def merge_settings(self) -> dict[str, Any]:
        """Return the settings of every model that the run fitted. Those of the final model take precedence."""
        settings: dict[str, Any] = {}
        if self.validation:
            for metadata in reversed(self.validation.model_metadata.values()):
                settings |= metadata["settings"]
        return settings | self.model.metadata["settings"]


def train_run_model(
    dataset: Dataset, request: NightlyRequest, context: Context, *, training_run: TrainingRun, seconds: dict[str, float]
) -> RunModel:
    """Validate the algorithm on a split of the dataset, and then fit it on all of it.

    Args:
        dataset: The events in the window.
        request: The algorithm and the list length.
        context: The session and the settings.
        training_run: The new run.
        seconds: Receives the durations `validate` and `fit`.
    """
    with measure_seconds(seconds, "validate"):
        validation = _validate_algorithm(dataset, request, context)
    with measure_seconds(seconds, "fit"):
        model = fit_model(request.algorithm, dataset, context)
    metrics = validation.metrics if validation else {}
    record = TrainingRecord(
        metrics=metrics.get(request.algorithm, {}),
        baselines={name: estimates for name, estimates in metrics.items() if name != request.algorithm},
        validation=validation.describe_split() if validation else [],
        trained=training_run,
    )
    return RunModel(model=model, context=context, record=record, validation=validation)


def load_run_model(run: StoredRun, dataset: Dataset, context: Context) -> RunModel | None:
    """Return the model of `run` for the users of `dataset`, in `context`'s session, or None if it is damaged."""
    try:
        model, context = load_model(run.directory / "model", context)
        model = drop_absent_users(model, dataset)
    except (UserError, OSError) as error:
        logger.warning("warning: training a new model, as that of %s cannot be reused: %s", run.record["id"], error)
        return None
    logger.info("reusing the model of %s", run.record["id"])
    record = TrainingRecord(
        trained=run.record["trained"],
        metrics=run.record["metrics"],
        baselines=run.record["baselines"],
        validation=run.record["validation"],
    )
    return RunModel(model=model, context=context, record=record, validation=None)


def _validate_algorithm(dataset: Dataset, request: NightlyRequest, context: Context) -> EvaluationResult | None:
    """Compare the algorithm with the baselines under `evaluate.*`. Return None if that is off or fails."""
    if context.config.gates.metric == "off":
        return None
    try:
        return compare_algorithms(dataset, [request.algorithm], context, request.top)
    except UserError as error:  # An error that also stops the final fit is raised there.
        logger.warning("no validation: %s", error)
        return None
