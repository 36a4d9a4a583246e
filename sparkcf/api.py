"""The Python API. It runs in the caller's Spark session, and only delegates to the packages below it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkcf.config_loader import Settings, override_config
from sparkcf.data.ingest import ingest
from sparkcf.engine.context import BadRow, Context
from sparkcf.errors import UserError
from sparkcf.evaluation.comparison import EvaluationRequest, run_evaluation
from sparkcf.evaluation.confidence_intervals import Estimate
from sparkcf.evaluation.results import EvaluationResult, Trial, TuningResult
from sparkcf.inference.filters import FilterSource, resolve_filters
from sparkcf.inference.fitted_model import FittedModel, ModelMetadata
from sparkcf.inference.new_events import read_new_events
from sparkcf.inference.persistence import write_model
from sparkcf.inference.predict import predict_pairs
from sparkcf.inference.recommend import recommend_items
from sparkcf.inference.similar_items import find_similar_items
from sparkcf.io.atomic_directory import publish_directory
from sparkcf.io.bad_rows import write_bad_rows
from sparkcf.io.filesystem import FileSystemPath, PathLike, reject_table_name, resolve_path
from sparkcf.io.readers.table_reader import Source
from sparkcf.job_context import create_context, name_sources, resolve_all_input_paths
from sparkcf.model_loader import load_model
from sparkcf.models.registry import validate_algorithm_name
from sparkcf.models.training import fit_model
from sparkcf.nightly_job.request import INPUT_OPTIONS, NightlyRequest
from sparkcf.report.output import write_evaluation
from sparkcf.settings.base import validate_top
from sparkcf.settings.nightly import parse_as_of, validate_operation
from sparkcf.tuning.tuner import run_tuning
lazy from sparkcf.nightly_job.job import run_nightly


def train(
    events: Source,
    algorithm: str = "auto",
    *,
    users: Source | None = None,
    items: Source | None = None,
    settings: Settings | None = None,
    spark: SparkSession | None = None,
) -> Model:
    """Train a model on an event log.

    Args:
        events: A table with a user and an item column, and optionally a rating, a timestamp and a behavior.
        algorithm: The algorithm's name.
        users: A table of user attributes.
        items: A table of item attributes.
        settings: Settings by dotted key, such as `{"als.rank": 64}`.
        spark: The session. Unset: that of `events`, else the active one, else a new local one.
    """
    validate_algorithm_name(algorithm)
    context = create_context(settings, spark, events)
    input_paths = resolve_all_input_paths([events, users, items], context)
    fitted_model = fit_model(algorithm, ingest(events, context, users, items), context)
    return Model(fitted_model, context, input_paths)


def load(path: PathLike, *, settings: Settings | None = None, spark: SparkSession | None = None) -> Model:
    """Load a model that `Model.save` or the `train` job wrote.

    Args:
        path: The model directory.
        settings: Settings for everything that the model then does.
        spark: The session. Unset: the active one, else a new local one.
    """
    return Model(*load_model(path, create_context(settings, spark)))


def evaluate(
    events: Source,
    algorithms: str | Sequence[str] = "auto",
    *,
    test: Source | None = None,
    lists: Mapping[str, Source] | None = None,
    users: Source | None = None,
    items: Source | None = None,
    top: int = 10,
    settings: Settings | None = None,
    spark: SparkSession | None = None,
) -> Evaluation:
    """Compare algorithms, the baselines and other systems' lists on the same held-out events.

    Args:
        events: The event log, as for `train`.
        algorithms: Algorithm names, as a sequence or separated by commas. The first is paired with all the others.
        test: The held-out events. Unset: `events` is split as the `evaluate.*` settings say.
        lists: Other systems' `user, item, rank` tables, by name.
        users: A table of user attributes.
        items: A table of item attributes.
        top: The cutoff of the ranking metrics.
        settings: Settings by dotted key.
        spark: The session, as for `train`.
    """
    names = algorithms.split(",") if isinstance(algorithms, str) else algorithms
    request = EvaluationRequest(events=events, test=test, lists=lists or {}, users=users, items=items, top=top)
    context = create_context(settings, spark, events)
    result = run_evaluation(request, [name.strip() for name in names], context)
    return Evaluation(result, context, resolve_all_input_paths(request.sources, context))


def tune(
    events: Source,
    algorithm: str = "auto",
    *,
    test: Source | None = None,
    lists: Mapping[str, Source] | None = None,
    users: Source | None = None,
    items: Source | None = None,
    top: int = 10,
    settings: Settings | None = None,
    spark: SparkSession | None = None,
) -> Tuning:
    """Search one algorithm's settings on validation data, then test the best beside the defaults.

    Args:
        events: The event log, as for `train`.
        algorithm: The algorithm's name.
        test: The held-out events, as for `evaluate`. The search never sees them.
        lists: Other systems' `user, item, rank` tables, by name.
        users: A table of user attributes.
        items: A table of item attributes.
        top: The cutoff of the ranking metrics.
        settings: Settings by dotted key. `tune.*` describes the search.
        spark: The session, as for `train`.
    """
    request = EvaluationRequest(events=events, test=test, lists=lists or {}, users=users, items=items, top=top)
    context = create_context(settings, spark, events)
    result = run_tuning(request, algorithm, context)
    return Tuning(result, context, resolve_all_input_paths(request.sources, context))


def nightly(
    events: Source | None = None,
    output: PathLike = "",
    algorithm: str = "auto",
    *,
    as_of: date | str | None = None,
    top: int = 10,
    users: Source | None = None,
    items: Source | None = None,
    target_users: Source | None = None,
    fresh: Source | None = None,
    allow: Source | None = None,
    block: Source | None = None,
    overwrite: bool = False,
    promote: str | None = None,
    rollback: bool = False,
    settings: Settings | None = None,
    spark: SparkSession | None = None,
) -> dict[str, Any]:
    """Run the [nightly job](nightly.md), and raise `GateFailedError` if a gate refuses the run.

    It returns a dict with the `status`, `run`, `current`, `algorithm`, `counts`, `metrics` and `gates` of `--json`.
    Each table is one path, `table:NAME` or a Spark DataFrame.

    Args:
        events: The event log. Not needed for `promote` and `rollback`.
        output: The directory of the runs. Required.
        algorithm: The algorithm's name.
        as_of: The end of the training window, as a date, a time or ISO 8601 text. Unset: now.
        top: The length of each list.
        users: A table of user attributes.
        items: A table of item attributes.
        target_users: The users who get a list, as for `--for`. Unset: all.
        fresh: Events after those of `events`.
        allow: The only items that may be listed.
        block: Items or pairs that may not be listed.
        overwrite: Whether to build a run even if `as_of` already has one.
        promote: The id of a run to publish. If it was refused before training, pass its DataFrames again.
        rollback: Whether to publish the previous run again.
        settings: Settings by dotted key.
        spark: The session, as for `train`.
    """
    if not output:
        raise UserError("nightly needs an output directory.")
    reject_table_name(str(output))
    validate_operation(has_input=events is not None, promote=promote, rollback=rollback)
    context = create_context(settings, spark, events)
    sources = dict(zip(INPUT_OPTIONS, (events, users, items, target_users, fresh, allow, block), strict=True))
    with name_sources(sources, str(output), context) as paths:
        request = NightlyRequest(
            output=str(output),
            paths=paths,
            algorithm=validate_algorithm_name(algorithm),
            top=validate_top(top),
            as_of=None if as_of is None else parse_as_of(as_of),
            overwrite=overwrite,
            promote=promote,
            rollback=rollback,
        )
        return run_nightly(request, context).fields


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model. A method's `settings` override those that the model was trained or loaded with."""

    fitted_model: FittedModel
    context: Context
    input_paths: tuple[FileSystemPath, ...] = ()

    def __repr__(self) -> str:
        model = self.fitted_model
        return f"<sparkcf.Model {self.algorithm}: {model.users.count} users, {model.items.count} items>"

    @property
    def algorithm(self) -> str:
        """The algorithm's name."""
        return self.fitted_model.metadata["algorithm"]

    @property
    def summary(self) -> ModelMetadata:
        """A dict with the `algorithm`, `settings`, `data` and `training` of model.json."""
        return self.fitted_model.metadata

    @property
    def bad_rows(self) -> tuple[BadRow, ...]:
        """The `file`, `row` and `cause` of each row that training skipped under `input.bad_rows = "skip"`."""
        return tuple(self.context.bad_rows)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model directory atomically.

        Args:
            path: The directory, on any Hadoop file system.
            overwrite: Whether to replace a directory that sparkcf wrote.
        """
        with publish_directory(resolve_path(self.context.spark, path), overwrite, self.input_paths) as directory:
            write_model(self.fitted_model, directory, self.context)
            write_bad_rows(self.bad_rows, directory)

    def predict(self, pairs: Source, *, settings: Settings | None = None) -> DataFrame:
        """Return every row of `pairs`, plus `prediction`, `source` and, if the model has intervals, `low` and `high`.

        Args:
            pairs: A table with a user and an item column, and optionally a timestamp.
            settings: Settings by dotted key.
        """
        return predict_pairs(self.fitted_model, pairs, self._create_call_context(settings)).to_dataframe()

    def recommend(
        self,
        top: int = 10,
        *,
        users: FilterSource | None = None,
        fresh: Source | None = None,
        allow: FilterSource | None = None,
        block: FilterSource | None = None,
        settings: Settings | None = None,
    ) -> DataFrame:
        """Return each user's top-N list, as `user, item, rank, score, source`.

        Args:
            top: The length of each list.
            users: The users who get a list, as a table or a list of ids. Unset: all.
            fresh: Events since training. They count as seen, and their users are folded in.
            allow: The only items that may be listed, as a table or a list of ids.
            block: Items that may not be listed, as a table or a list of ids, or a table of `user, item` pairs.
            settings: Settings by dotted key.
        """
        model = self.fitted_model
        context = self._create_call_context(settings)
        new_events = None if fresh is None else read_new_events(model, fresh, context)
        filters = resolve_filters(
            model, context, job="recommend", allow=allow, block=block, users=users, new_events=new_events
        )
        return recommend_items(model, filters, context, top=top, new_events=new_events).to_dataframe()

    def similar(
        self,
        top: int = 10,
        *,
        allow: FilterSource | None = None,
        block: FilterSource | None = None,
        settings: Settings | None = None,
    ) -> DataFrame:
        """Return each item's most similar items, as `item, similar_item, rank, score`.

        Args:
            top: The length of each list.
            allow: The only items that may be listed, as a table or a list of ids.
            block: Items that may not be listed, as a table or a list of ids, or a table of `item, similar_item` pairs.
            settings: Settings by dotted key.
        """
        context = self._create_call_context(settings)
        filters = resolve_filters(self.fitted_model, context, job="similar", allow=allow, block=block)
        return find_similar_items(self.fitted_model, filters, context, top=top).to_dataframe()

    def _create_call_context(self, settings: Settings | None) -> Context:
        """Return a context with `settings` applied, whose bad rows do not join those of training."""
        return Context(self.context.spark, override_config(self.context.config, settings))


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`. Printing it shows the table of metrics."""

    result: EvaluationResult
    context: Context
    input_paths: tuple[FileSystemPath, ...]

    def __repr__(self) -> str:
        return repr(self.result)

    @property
    def metrics(self) -> dict[str, dict[str, Estimate]]:
        """The `value`, `low` and `high` of each metric, by algorithm and then by metric, as in metrics.json."""
        return self.result.metrics

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write metrics.json and report.html, and best.toml for a `Tuning`.

        Args:
            path: The directory, on any Hadoop file system.
            overwrite: Whether to replace a directory that sparkcf wrote.
        """
        with publish_directory(resolve_path(self.context.spark, path), overwrite, self.input_paths) as directory:
            write_evaluation(self.result, directory)


@dataclass(frozen=True, repr=False)
class Tuning(Evaluation):
    """The result of `tune`: an `Evaluation` of the best settings beside the defaults."""

    result: TuningResult

    @property
    def best(self) -> dict[str, Any]:
        """The settings to pass to `train`: the best trial's, with those that were given."""
        return self.result.best

    @property
    def trials(self) -> list[Trial]:
        """The `settings`, validation `value` and `seconds` of each trial. The first has the starting settings."""
        return self.result.trials
