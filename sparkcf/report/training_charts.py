"""Charts of the diagnostics that algorithms record in the `training` object of model.json."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sparkcf.report.plotting import ACCENT_COLOR, Chart, render_bar_chart, render_chart

MAX_FEATURE_BARS = 12
MAX_POINTS_WITH_MARKERS = 30
# Any other key whose value is a dict holds the diagnostics of a component algorithm.
DICT_DIAGNOSTIC_KEYS = ("contributions", "view_weights", "seconds")

type Diagnostics = Mapping[str, Any]


def walk_components(name: str, diagnostics: Diagnostics) -> Iterator[tuple[str, Diagnostics]]:
    """Yield `name` with its `diagnostics`, and then each nested component under a path such as "auto › ranker"."""
    yield name, diagnostics
    for key, value in diagnostics.items():
        if isinstance(value, dict) and key not in DICT_DIAGNOSTIC_KEYS:
            yield from walk_components(f"{name} › {key}", value)


def render_training_charts(name: str, diagnostics: Diagnostics) -> Iterator[Chart]:
    """Yield a chart for each plottable entry in the `diagnostics` of the component `name`, ignoring nested ones."""
    curve = diagnostics.get("curve", ())
    if len(curve) > 1:
        quantity = diagnostics.get("curve_of", "training RMSE")
        caption = f"{quantity[:1].upper()}{quantity[1:]}."
        yield render_chart(f"Convergence of {name}", caption, partial(_plot_learning_curve, values=curve))
    if cluster_sizes := diagnostics.get("cluster_sizes"):
        caption = f"Items in each of {len(cluster_sizes)} clusters, largest first."
        yield render_chart(f"Clusters of {name}", caption, partial(_plot_cluster_sizes, sizes=cluster_sizes))
    if view_weights := diagnostics.get("view_weights"):
        caption = "The weight of each view in the clustering."
        yield render_bar_chart(f"View weights of {name}", caption, view_weights, value_format=".2f")
    if importances := diagnostics.get("contributions"):
        features = sorted(importances, key=lambda feature: -importances[feature])[:MAX_FEATURE_BARS]
        top_importances = {feature: importances[feature] for feature in features}
        caption = "Each feature's fraction of the total gain."
        yield render_bar_chart(f"Feature importance of {name}", caption, top_importances, value_format=".0%")


def _plot_learning_curve(axes: Axes, *, values: Sequence[float]) -> None:
    line_format = "o-" if len(values) <= MAX_POINTS_WITH_MARKERS else "-"
    axes.plot(np.arange(len(values)) + 1, values, line_format, color=ACCENT_COLOR, markersize=4)
    axes.set(xlabel="iteration")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _plot_cluster_sizes(axes: Axes, *, sizes: Sequence[int]) -> None:
    axes.bar(np.arange(len(sizes)) + 1, sorted(sizes, reverse=True), color=ACCENT_COLOR)
    axes.set(xlabel="cluster", ylabel="items")
    axes.grid(visible=False, axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
