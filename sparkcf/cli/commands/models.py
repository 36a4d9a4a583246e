"""The jobs that train one model or apply it. Each takes the command's `arguments` and the job's `context`."""

from sparkcf.cli.arguments import Arguments
from sparkcf.cli.commands.result import JobResult, compute_source_fractions
from sparkcf.data.ingest import ingest
from sparkcf.engine.context import Context
from sparkcf.inference.filters import Filters, resolve_filters
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.new_events import read_new_events
from sparkcf.inference.persistence import write_model
from sparkcf.inference.predict import predict_pairs
from sparkcf.inference.recommend import recommend_items
from sparkcf.inference.similar_items import find_similar_items
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.writers.result_table import ResultTable
from sparkcf.job_context import open_output
from sparkcf.model_loader import load_model
from sparkcf.models.training import fit_model
from sparkcf.progress import measure_seconds


def run_train_job(arguments: Arguments, context: Context) -> JobResult:
    """Train on `arguments.input`, and write the model directory."""
    seconds: dict[str, float] = {}
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        with measure_seconds(seconds, "fit"):
            dataset = ingest(arguments.input, context, arguments.users, arguments.items)
            model = fit_model(arguments.algorithm[0], dataset, context)
            del dataset  # Releases the caches that only training needs.
        with measure_seconds(seconds, "save"):
            write_model(model, directory, context)
    return JobResult(fields=model.metadata, seconds=seconds, used_algorithms=model.metadata["settings"])


def run_predict_job(arguments: Arguments, context: Context) -> JobResult:
    """Write the prediction of `arguments.model` for each pair in `arguments.input`."""
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        model, context = load_model(arguments.model, context)
        return _write_result(predict_pairs(model, arguments.input, context), directory, model)


def run_recommend_job(arguments: Arguments, context: Context) -> JobResult:
    """Write the top-N lists of `arguments.model`."""
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        model, context = load_model(arguments.model, context)
        new_events = None if arguments.fresh is None else read_new_events(model, arguments.fresh, context)
        filters = resolve_filters(
            model,
            context,
            job="recommend",
            allow=arguments.allow,
            block=arguments.block,
            users=arguments.target_users,
            new_events=new_events,
        )
        table = recommend_items(model, filters, context, top=arguments.top, new_events=new_events)
        return _write_result(table, directory, model, filters)


def run_similar_job(arguments: Arguments, context: Context) -> JobResult:
    """Write the most similar items of each item in `arguments.model`."""
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        model, context = load_model(arguments.model, context)
        filters = resolve_filters(model, context, job="similar", allow=arguments.allow, block=arguments.block)
        return _write_result(find_similar_items(model, filters, context, top=arguments.top), directory, model, filters)


def _write_result(
    table: ResultTable, directory: FileSystemPath, model: FittedModel, filters: Filters | None = None
) -> JobResult:
    """Write `table`, and report its counts of rows, lists, sources and filter matches."""
    counts = table.write(directory)
    fields: dict[str, object] = {"algorithm": model.metadata["algorithm"], "rows": counts["rows"]}
    if table.group_column:
        fields[f"{table.group_column}s"] = counts["lists"]
    if "source" in table.schema.names:
        fields |= compute_source_fractions(
            row_count=counts["rows"], fallback_count=counts["fallback"], fold_in_count=counts["fold_in"]
        )
    if filters and filters.match_counts:
        fields["filters"] = filters.match_counts
    return JobResult(fields=fields)
