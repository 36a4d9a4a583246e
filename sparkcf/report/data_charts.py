"""Charts of the dataset: item popularity, user activity, ratings and behaviors."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from sparkcf.data.summary import DataSummary, RatingSummary
from sparkcf.evaluation.results import DataDistributions
from sparkcf.kernels.arrays import Array
from sparkcf.report.plotting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    Chart,
    create_compact_formatter,
    render_bar_chart,
    render_chart,
    set_log_scale,
)

CURVE_POINT_COUNT = 200
MAX_BEHAVIOR_BARS = 12
MAX_RATING_BARS = 24


def render_data_charts(data_summary: DataSummary, distributions: DataDistributions | None) -> Iterator[Chart]:
    """Yield the charts of the report's data section.

    Args:
        data_summary: The summary of the dataset.
        distributions: Its event counts and rating histogram, or None to omit their charts.
    """
    if distributions is not None:
        yield _render_popularity_chart(distributions.item_event_counts)
        yield _render_activity_chart(distributions.user_event_counts)
        if distributions.rating_histogram is not None:
            yield _render_rating_chart(data_summary["ratings"], distributions.rating_histogram)
    if data_summary.get("behaviors"):
        yield from _render_behavior_charts(data_summary)


def _render_popularity_chart(item_event_counts: Array) -> Chart:
    descending_counts = np.sort(item_event_counts)[::-1]
    top_decile_size = math.ceil(len(descending_counts) / 10)
    top_decile_fraction = descending_counts[:top_decile_size].sum() / descending_counts.sum()
    caption = f"The top 10% of the items have {top_decile_fraction:.0%} of the events."
    return render_chart("Item popularity", caption, partial(_plot_lorenz_curve, descending_counts=descending_counts))


def _render_activity_chart(user_event_counts: Array) -> Chart:
    descending_counts = np.sort(user_event_counts)[::-1]
    caption = f"The median is {np.median(descending_counts):g}, and the maximum is {descending_counts[0]:,}."
    return render_chart("Events per user", caption, partial(_plot_user_activity, descending_counts=descending_counts))


def _render_rating_chart(ratings: RatingSummary, histogram: tuple[Array, Array]) -> Chart:
    caption = f"The mean is {ratings['mean']:.2f}."
    positive_threshold = ratings["liked"]
    if positive_threshold is not None:
        caption += f" Ratings of {positive_threshold:.3g} and above are positive."
    bin_centers, counts = histogram
    return render_chart("Ratings", caption, partial(_plot_rating_histogram, bin_centers=bin_centers, counts=counts))


def _render_behavior_charts(data_summary: DataSummary) -> Iterator[Chart]:
    behaviors = data_summary["behaviors"]
    names = sorted(behaviors, key=lambda name: -behaviors[name]["events"])[:MAX_BEHAVIOR_BARS]
    event_counts = {name: behaviors[name]["events"] for name in names}
    weights = {name: behaviors[name]["weight"] for name in names}
    caption = f"Events per behavior. The target is {data_summary['target']}."
    yield render_bar_chart("Behaviors", caption, event_counts, value_format=",")
    caption = "The weight of one event, relative to the target."
    yield render_bar_chart("Behavior weights", caption, weights, value_format=".2f")


def _plot_lorenz_curve(axes: Axes, *, descending_counts: Array) -> None:
    """Plot the cumulative fraction of events against the fraction of items, with the diagonal of equal popularity."""
    item_count = len(descending_counts)
    # The curve is steepest at the most popular items, so the points are log-spaced.
    ranks = np.unique(np.r_[0, np.geomspace(1, item_count, CURVE_POINT_COUNT).round().astype(int)])
    item_fractions = ranks / item_count
    event_fractions = np.r_[0, np.cumsum(descending_counts)][ranks] / descending_counts.sum()
    axes.fill_between(item_fractions, event_fractions, color=ACCENT_COLOR, alpha=0.12, linewidth=0)
    axes.plot(item_fractions, event_fractions, color=ACCENT_COLOR)
    axes.plot([0, 1], [0, 1], ":", color=MUTED_COLOR, linewidth=1)
    axes.set(xlabel="items, most popular first", ylabel="cumulative events", xlim=(0, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))


def _plot_user_activity(axes: Axes, *, descending_counts: Array) -> None:
    user_fractions = np.linspace(0, 1, CURVE_POINT_COUNT)
    ranks = (user_fractions * (len(descending_counts) - 1)).astype(int)
    axes.plot(user_fractions, descending_counts[ranks], color=ACCENT_COLOR)
    axes.set(xlabel="users, most active first", ylabel="events")
    axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    set_log_scale(axes, "y")


def _plot_rating_histogram(axes: Axes, *, bin_centers: Array, counts: Array) -> None:
    if len(bin_centers) > MAX_RATING_BARS:
        counts, edges = np.histogram(bin_centers, MAX_RATING_BARS, weights=counts)
        bin_centers = (edges[1:] + edges[:-1]) / 2
    spacing = np.diff(bin_centers).min() if len(bin_centers) > 1 else 1
    axes.bar(bin_centers, counts, width=0.8 * spacing, color=ACCENT_COLOR)
    axes.set(xlabel="rating", ylabel="count")
    axes.grid(visible=False, axis="x")
    axes.yaxis.set_major_formatter(create_compact_formatter())
