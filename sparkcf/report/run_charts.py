"""Charts of the recent nightly runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sparkcf.report.plotting import ACCENT_COLOR, Chart, create_compact_formatter, render_chart

FAILURE_COLOR = "#c0264b"
MAX_TICK_COUNT = 4
# The title and the caption of each measure's chart.
MEASURE_LABELS = {
    "ndcg": ("NDCG", "On the validation split."),
    "events": ("Events", "In the training window."),
    "users": ("Users", "With an event in the training window."),
    "top_item_fraction": ("Item concentration", "The most frequent item's fraction of the events."),
    "top_user_fraction": ("User concentration", "The most active user's fraction of the events."),
    "pairs_overlap": ("Id overlap", "The previous run's user-item pairs that are still in the input."),
    "lists_overlap": ("List overlap", "The previous run's recommendations that are retained."),
    "allowed_items": ("Allow list", "Its items that have events."),
    "blocked_rows": ("Block list", "Its rows."),
}


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """One nightly run: its id, its scalar statistics by name, and each failed gate with the reason."""

    run_id: str
    measures: Mapping[str, float]
    failures: Sequence[tuple[str, str]]


def render_run_charts(runs: Sequence[RunSummary]) -> Iterator[Chart]:
    """Yield a chart for each measure that at least two of `runs`, which are in date order, have."""
    legend = {"a gate failed": FAILURE_COLOR} if any(run.failures for run in runs) else None
    for measure, (title, caption) in MEASURE_LABELS.items():
        if sum(measure in run.measures for run in runs) > 1:
            yield render_chart(title, caption, partial(_plot_measure, runs, measure), legend=legend, is_narrow=True)


def _plot_measure(runs: Sequence[RunSummary], measure: str, axes: Axes) -> None:
    values = {index: run.measures[measure] for index, run in enumerate(runs) if measure in run.measures}
    passed = {index: value for index, value in values.items() if not runs[index].failures}
    failed = {index: value for index, value in values.items() if runs[index].failures}
    axes.plot(list(passed), list(passed.values()), marker="o", color=ACCENT_COLOR, clip_on=False)
    axes.plot(list(failed), list(failed.values()), "X", markersize=9, color=FAILURE_COLOR, clip_on=False)
    axes.set_xlim(-0.5, len(runs) - 0.5)
    axes.set_ylim(0, 1.1 * max(values.values()) or 1)
    ticks = range(len(runs) - 1, -1, -(1 + (len(runs) - 1) // MAX_TICK_COUNT))
    # A run id is YYYY-MM-DD-NNN.
    axes.set_xticks(ticks, [runs[index].run_id[len("YYYY-") : len("YYYY-MM-DD")] for index in ticks])
    axes.yaxis.set_major_locator(MaxNLocator(MAX_TICK_COUNT))
    is_fraction = measure.endswith(("_fraction", "_overlap"))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1) if is_fraction else create_compact_formatter())
