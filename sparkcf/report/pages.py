"""Render report.html from the template page.html. The page has no script and loads no external resource."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from sparkcf import __version__
from sparkcf.data.summary import DataSummary
from sparkcf.evaluation.confidence_intervals import compute_half_width
from sparkcf.evaluation.formatting import format_metric, select_present_metrics, tabulate_user_coverage
from sparkcf.evaluation.metrics import ACCURACY_METRICS, ERROR_METRICS, METRIC_LABELS
from sparkcf.evaluation.paired_metrics import Metrics, classify_difference, get_paired_differences
from sparkcf.evaluation.results import DataDistributions, EvaluationResult, TuningResult
from sparkcf.evaluation.sample_lists import SampleList
from sparkcf.inference.fitted_model import ModelMetadata
from sparkcf.report.accuracy_charts import MetricsByActivity, render_metric_charts, render_tradeoff_charts
from sparkcf.report.data_charts import render_data_charts
from sparkcf.report.plotting import assign_colors
from sparkcf.report.run_charts import RunSummary, render_run_charts
from sparkcf.report.training_charts import Diagnostics, render_training_charts, walk_components
from sparkcf.report.tuning_charts import render_tuning_charts
from sparkcf.settings.base import SECONDS_PER_DAY

TABLE_METRICS = tuple(metric for metric in METRIC_LABELS if metric != "list_fallback_share")
ISO_DATE_LENGTH = len("YYYY-MM-DD")


def render_evaluation_page(result: EvaluationResult) -> str:
    """Return the HTML report of the `result` of `evaluate` or `tune`."""
    tuning = result if isinstance(result, TuningResult) else None
    footnote = f"Lists are the top {result.top}. Bars and ± show {100 * result.confidence:g}% confidence intervals."
    return _render_page(
        title=f"Tuning {tuning.algorithm}" if tuning else "Evaluation",
        notes=[*result.describe_split(), footnote],
        data_summary=result.data,
        distributions=result.distributions,
        metrics=result.metrics,
        by_activity=result.by_activity,
        model_metadata=result.model_metadata,
        samples=result.samples,
        tuning=tuning,
    )


def render_model_page(
    title: str,
    metadata: ModelMetadata,
    metrics: Metrics | None = None,
    samples: Sequence[SampleList] = (),
    notes: Sequence[str] = (),
    distributions: DataDistributions | None = None,
    by_activity: MetricsByActivity | None = None,
    runs: Sequence[RunSummary] = (),
) -> str:
    """Return the HTML report of one fitted model.

    Args:
        title: The page's heading.
        metadata: The model's metadata.
        metrics: The validation metrics of the model and of the baselines, by algorithm and then by metric key.
        samples: The model's sample lists.
        notes: Sentences to show below the heading.
        distributions: The event counts and the rating histogram of the training set.
        by_activity: The validation RMSE and NDCG by algorithm, metric and activity bin.
        runs: The recent nightly runs, in date order.
    """
    algorithm = metadata["algorithm"]
    return _render_page(
        title=title,
        notes=notes,
        data_summary=metadata["data"],
        distributions=distributions,
        metrics=metrics or {},
        by_activity=by_activity or {},
        model_metadata={algorithm: metadata},
        samples={algorithm: samples} if samples else {},
        runs=runs,
    )


def render_runs_page(title: str, notes: Sequence[str], runs: Sequence[RunSummary]) -> str:
    """Return the HTML report of a nightly run with no model: the heading `title`, `notes` and the recent `runs`."""
    return _render_page(
        title=title,
        notes=notes,
        data_summary=None,
        distributions=None,
        metrics={},
        by_activity={},
        model_metadata={},
        samples={},
        runs=runs,
    )


def _render_page(
    *,
    title: str,
    notes: Sequence[str],
    data_summary: DataSummary | None,
    distributions: DataDistributions | None,
    metrics: Metrics,
    by_activity: MetricsByActivity,
    model_metadata: Mapping[str, ModelMetadata],
    samples: Mapping[str, Sequence[SampleList]],
    tuning: TuningResult | None = None,
    runs: Sequence[RunSummary] = (),
) -> str:
    """Fill in the template. page.html refers to the keyword arguments of `render` by name."""
    accuracy_columns = select_present_metrics(metrics, ACCURACY_METRICS)
    components = _collect_components(model_metadata)
    return _load_template().render(
        title=title,
        version=__version__,
        notes=notes,
        header_statistics=list(_format_header_statistics(data_summary)) if data_summary else [],
        runs=runs,
        run_charts=list(render_run_charts(runs)),
        metrics=metrics,
        metric_columns=select_present_metrics(metrics, TABLE_METRICS),
        accuracy_columns=accuracy_columns,
        best_values={metric: _find_best_value(metrics, metric) for metric in accuracy_columns},
        colors=assign_colors(metrics),
        metric_charts=list(render_metric_charts(metrics)),
        tradeoff_charts=list(render_tradeoff_charts(metrics, by_activity)),
        differences=get_paired_differences(metrics),
        user_coverage=tabulate_user_coverage(metrics),
        tuning=tuning,
        tuning_charts=list(render_tuning_charts(tuning)) if tuning else [],
        samples=samples,
        data_summary=data_summary,
        data_charts=list(render_data_charts(data_summary, distributions)) if data_summary else [],
        training_messages=[(name, line) for name, diagnostics in components for line in diagnostics.get("summary", ())],
        training_charts=[
            chart for name, diagnostics in components for chart in render_training_charts(name, diagnostics)
        ],
        settings={name: _format_algorithm_settings(metadata["settings"]) for name, metadata in model_metadata.items()},
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template_globals = {
        "metric_labels": METRIC_LABELS,
        "format_metric": format_metric,
        "compute_half_width": compute_half_width,
        "classify_difference": classify_difference,
    }
    return environment.from_string(files("sparkcf.report").joinpath("page.html").read_text("utf-8"), template_globals)


def _collect_components(model_metadata: Mapping[str, ModelMetadata]) -> list[tuple[str, Diagnostics]]:
    """Return the name and the training diagnostics of each model and of each of its components."""
    components: list[tuple[str, Diagnostics]] = []
    for name, metadata in model_metadata.items():
        # The diagnostics of `baseline` are shown only if it is the subject of the report.
        if name != "baseline" or len(model_metadata) == 1:
            components.extend(walk_components(name, metadata["training"]))
    return components


def _format_header_statistics(data_summary: DataSummary) -> Iterator[tuple[str, str]]:
    """Yield the value and the label of each statistic in the page's header."""
    yield f"{data_summary['users']:,}", "users"
    yield f"{data_summary['items']:,}", "items"
    yield f"{data_summary['events']:,}", "events"
    if "behaviors" in data_summary and "ratings" in data_summary:
        yield f"{data_summary['ratings']['count']:,}", "ratings"
    if "first_time" in data_summary:
        day_count = (data_summary["last_second"] - data_summary["first_second"]) / SECONDS_PER_DAY
        first_date = data_summary["first_time"][:ISO_DATE_LENGTH]
        last_date = data_summary["last_time"][:ISO_DATE_LENGTH]
        yield f"{day_count:,.0f} days", f"{first_date} to {last_date}"


def _find_best_value(metrics: Metrics, metric: str) -> float:
    values = [estimates[metric]["value"] for estimates in metrics.values() if metric in estimates]
    return min(values) if metric in ERROR_METRICS else max(values)


def _format_algorithm_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return a "section.key = value" line for each nested setting. Top-level ones, such as the seed, are omitted."""
    return [
        f"{section}.{key} = {value}"
        for section, values in settings.items()
        if isinstance(values, dict)
        for key, value in values.items()
    ]
