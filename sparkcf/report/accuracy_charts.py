"""Charts that compare the accuracy of algorithms."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sparkcf.evaluation.confidence_intervals import ACTIVITY_BIN_EDGES, Estimate
from sparkcf.evaluation.formatting import select_present_metrics
from sparkcf.evaluation.metrics import ERROR_METRICS, METRIC_LABELS, PRIMARY_METRICS
from sparkcf.evaluation.paired_metrics import Metrics
from sparkcf.report.plotting import Chart, assign_colors, render_chart, set_log_scale, set_row_labels

MAX_METRIC_CHARTS = 3
MAX_UNROTATED_LABELS = 4
# A log axis cannot show a fit time of 0.
MIN_PLOTTED_SECONDS = 0.001

METRIC_DESCRIPTIONS = {
    "rmse": "Rating prediction error.",
    "ndcg": "Ranking quality.",
    "ndcg_new": "NDCG on items new to the user.",
    "recall": "Fraction of relevant items listed.",
}

type MetricsByActivity = Mapping[str, Mapping[str, Mapping[int, Estimate]]]
"""Estimates by algorithm, then by metric, and then by the lower edge of the activity bin."""


def render_metric_charts(metrics: Metrics) -> Iterator[Chart]:
    """Yield a chart of every algorithm's confidence interval for each of the main metrics in `metrics`."""
    colors = assign_colors(metrics)
    for metric in select_present_metrics(metrics, (*PRIMARY_METRICS, "recall"))[:MAX_METRIC_CHARTS]:
        direction = "Lower" if metric in ERROR_METRICS else "Higher"
        yield render_chart(
            METRIC_LABELS[metric],
            f"{METRIC_DESCRIPTIONS[metric]} {direction} is better.",
            partial(_plot_intervals, estimates=_get_estimates(metrics, metric), colors=colors),
            row_count=len(metrics),
        )


def render_tradeoff_charts(metrics: Metrics, by_activity: MetricsByActivity) -> Iterator[Chart]:
    """Yield charts of RMSE and NDCG against the fit times in `metrics`, and against user activity in `by_activity`."""
    colors = assign_colors(metrics)
    fit_seconds = _get_estimates(metrics, "fit_seconds")
    for metric in ("rmse", "ndcg"):
        label = METRIC_LABELS[metric]
        # External lists have no fit time.
        timed = {name: estimate for name, estimate in _get_estimates(metrics, metric).items() if name in fit_seconds}
        if timed:
            yield render_chart(
                f"{label} against fit time",
                "Accuracy and training cost.",
                partial(_plot_against_fit_time, estimates=timed, fit_seconds=fit_seconds, colors=colors, label=label),
                legend={name: colors[name] for name in timed},
                is_narrow=True,
            )
        binned = {name: estimates[metric] for name, estimates in by_activity.items() if estimates.get(metric)}
        if binned:
            yield render_chart(
                f"{label} by user activity",
                "From cold-start to active users.",
                partial(_plot_by_activity, estimates=binned, colors=colors, label=label),
                legend={name: colors[name] for name in binned},
                is_narrow=True,
            )


def _get_estimates(metrics: Metrics, metric: str) -> dict[str, Estimate]:
    """Return the estimate of `metric` for each algorithm that has one."""
    return {name: estimates[metric] for name, estimates in metrics.items() if metric in estimates}


def _plot_intervals(axes: Axes, *, estimates: Mapping[str, Estimate], colors: Mapping[str, str]) -> None:
    for row, (name, estimate) in enumerate(estimates.items()):
        bounds = [estimate["low"], estimate["high"]]
        axes.plot(bounds, [row, row], color=colors[name], linewidth=6, alpha=0.3, solid_capstyle="round")
        axes.plot(estimate["value"], row, "o", color=colors[name], markersize=7)
    set_row_labels(axes, estimates)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5))


def _plot_against_fit_time(
    axes: Axes,
    *,
    estimates: Mapping[str, Estimate],
    fit_seconds: Mapping[str, Estimate],
    colors: Mapping[str, str],
    label: str,
) -> None:
    for name, estimate in estimates.items():
        seconds = max(fit_seconds[name]["value"], MIN_PLOTTED_SECONDS)
        bounds = [estimate["low"], estimate["high"]]
        axes.plot([seconds, seconds], bounds, color=colors[name], linewidth=5, alpha=0.3, solid_capstyle="round")
        axes.plot(seconds, estimate["value"], "o", color=colors[name], markersize=7)
    axes.set(xlabel="fit time (s)", ylabel=label)
    set_log_scale(axes, "x")


def _plot_by_activity(
    axes: Axes, *, estimates: Mapping[str, Mapping[int, Estimate]], colors: Mapping[str, str], label: str
) -> None:
    lower_edges = sorted({edge for by_bin in estimates.values() for edge in by_bin})
    for name, by_bin in estimates.items():
        positions = [lower_edges.index(edge) for edge in by_bin]
        values = [estimate["value"] for estimate in by_bin.values()]
        lower_bounds = [estimate["low"] for estimate in by_bin.values()]
        upper_bounds = [estimate["high"] for estimate in by_bin.values()]
        axes.fill_between(positions, lower_bounds, upper_bounds, color=colors[name], alpha=0.1, linewidth=0)
        axes.plot(positions, values, "o-", color=colors[name])
    tick_labels = [_format_activity_bin(edge) for edge in lower_edges]
    rotation = 30 if len(tick_labels) > MAX_UNROTATED_LABELS else 0
    axes.set_xticks(range(len(tick_labels)), tick_labels, size=9, rotation=rotation)
    axes.set(xlabel="training events per user", ylabel=label)


def _format_activity_bin(lower_edge: int) -> str:
    """Return the range of event counts in a bin, such as "0", "3–9" or "300+"."""
    if lower_edge == 0:
        return "0"
    next_edge = dict(pairwise(ACTIVITY_BIN_EDGES)).get(lower_edge)
    return f"{lower_edge}+" if next_edge is None else f"{lower_edge}–{next_edge - 1}"
