"""Charts of a hyperparameter search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sparkcf.evaluation.metrics import ERROR_METRICS, METRIC_LABELS
from sparkcf.evaluation.results import Trial, TuningResult
from sparkcf.kernels.arrays import Array
from sparkcf.report.plotting import (
    ACCENT_COLOR,
    BASELINE_COLORS,
    PALETTE,
    TEXT_COLOR,
    Chart,
    format_compact_number,
    render_chart,
    set_log_scale,
    set_row_labels,
)
from sparkcf.tuning.search_space import NumericRange

MAX_SLICE_CHARTS = 9
MAX_HEAT_MAP_SETTINGS = 3
# A numeric setting with more distinct values than this is grouped into QUANTILE_BIN_COUNT bins.
MAX_UNBINNED_VALUES = 6
QUANTILE_BIN_COUNT = 4
UNSET_BIN = -1
# Heat map cells with a higher shade, from 0 to 1, get white text.
MAX_LIGHT_SHADE = 0.6

TRIAL_COLORS = {"default": PALETTE[1], "best": ACCENT_COLOR, "other trials": BASELINE_COLORS["baseline"]}


@dataclass(frozen=True, kw_only=True)
class _CompletedTrials:
    """The trials that did not fail, in order.

    Attributes:
        trials: The trials. The first has the initial settings.
        scores: The validation metric of each trial.
        loss_sign: 1 if a lower score is better, and -1 otherwise.
        metric_label: The display name of the metric.
    """

    trials: list[Trial]
    scores: Array
    loss_sign: int
    metric_label: str

    @property
    def losses(self) -> Array:
        """The scores, with the sign that makes lower better."""
        return self.loss_sign * self.scores

    def get_setting_values(self, key: str) -> list[Any]:
        """Return each trial's value of the setting `key`."""
        return [trial.settings[key] for trial in self.trials]


def render_tuning_charts(result: TuningResult) -> Iterator[Chart]:
    """Yield the optimization history of `result`, a slice plot per setting, and heat maps of pairs of settings."""
    trials = [trial for trial in result.trials if trial.value is not None]
    label = METRIC_LABELS[result.metric]
    completed = _CompletedTrials(
        trials=trials,
        scores=np.array([trial.value for trial in trials]),
        loss_sign=1 if result.metric in ERROR_METRICS else -1,
        metric_label=label,
    )
    caption = f"Validation {label} of each trial, and the best so far."
    yield render_chart(
        "Optimization history", caption, partial(_plot_history, completed=completed), legend=TRIAL_COLORS
    )

    keys = _rank_varied_settings(completed)
    for key in keys[:MAX_SLICE_CHARTS]:
        plot = partial(_plot_slice, completed=completed, key=key)
        yield render_chart(key, f"Validation {label} of each trial.", plot, legend=TRIAL_COLORS)
    for x_key, y_key in combinations(keys[:MAX_HEAT_MAP_SETTINGS], 2):
        plot = partial(_plot_heat_map, completed=completed, x_key=x_key, y_key=y_key)
        yield render_chart(f"{x_key} × {y_key}", f"The best {label} in each cell. Darker is better.", plot)


def _rank_varied_settings(completed: _CompletedTrials) -> list[str]:
    """Return the keys of the settings that differ between trials, by decreasing explained variance."""
    keys = [key for key in completed.trials[-1].settings if len(set(map(str, completed.get_setting_values(key)))) > 1]
    return sorted(keys, key=lambda key: -_compute_explained_variance(completed, key))


def _compute_explained_variance(completed: _CompletedTrials, key: str) -> float:
    """Return the variance of the scores after each is replaced by the mean of its bin of the setting `key`."""
    bin_indices, _ = _bin_setting_values(completed.get_setting_values(key))
    groups = bin_indices - UNSET_BIN
    group_means = np.bincount(groups, completed.scores) / np.bincount(groups).clip(min=1)
    return float(np.var(group_means[groups]))


def _plot_trial_markers(axes: Axes, x_values: Array, completed: _CompletedTrials) -> None:
    """Plot each trial's score at `x_values`, and highlight the first trial and the best."""
    scores = completed.scores
    best_index = int(np.argmin(completed.losses))
    axes.plot(x_values, scores, "o", color=TRIAL_COLORS["other trials"])
    axes.plot(x_values[0], scores[0], "o", color=TRIAL_COLORS["default"], markersize=10)
    axes.plot(x_values[best_index], scores[best_index], "o", color=TRIAL_COLORS["best"], markersize=7)
    axes.set(ylabel=completed.metric_label)


def _plot_history(axes: Axes, *, completed: _CompletedTrials) -> None:
    trial_numbers = np.arange(len(completed.trials)) + 1
    running_best = completed.loss_sign * np.minimum.accumulate(completed.losses)
    axes.step(trial_numbers, running_best, where="post", color=ACCENT_COLOR, linewidth=1.5)
    _plot_trial_markers(axes, trial_numbers, completed)
    axes.set(xlabel="trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _plot_slice(axes: Axes, *, completed: _CompletedTrials, key: str) -> None:
    """Plot the scores against the setting `key`."""
    values = completed.get_setting_values(key)
    if _is_numeric(values):
        x_values = np.array(values, float)
        _plot_trial_markers(axes, x_values, completed)
        if NumericRange(np.nanmin(x_values), np.nanmax(x_values)).is_log_scale:
            set_log_scale(axes, "x")
    else:
        bin_indices, labels = _bin_setting_values(values)
        _plot_trial_markers(axes, bin_indices, completed)
        axes.set_xticks(range(len(labels)), labels)
        axes.margins(x=0.2)


def _plot_heat_map(axes: Axes, *, completed: _CompletedTrials, x_key: str, y_key: str) -> None:
    """Plot the best score for each pair of bins of the settings `x_key` and `y_key`."""
    columns, column_labels = _bin_setting_values(completed.get_setting_values(x_key))
    rows, row_labels = _bin_setting_values(completed.get_setting_values(y_key))
    has_cell = (rows != UNSET_BIN) & (columns != UNSET_BIN)
    min_losses = np.full((len(row_labels), len(column_labels)), np.nan)
    np.fmin.at(min_losses, (rows[has_cell], columns[has_cell]), completed.losses[has_cell])

    # Shades follow the rank of the loss, so that one outlier does not compress the color scale.
    is_filled: Array = ~np.isnan(min_losses)
    ranks = np.searchsorted(np.sort(min_losses[is_filled]), min_losses)
    shades = np.where(is_filled, 1 - ranks / max(int(is_filled.sum()), 1), np.nan)
    x_edges = np.arange(len(column_labels) + 1) - 0.5
    y_edges = np.arange(len(row_labels) + 1) - 0.5
    axes.pcolormesh(x_edges, y_edges, shades, cmap="Blues", vmin=-0.1, vmax=1.2, edgecolors="white", linewidth=1.5)
    for row, column in np.argwhere(is_filled).tolist():
        score = completed.loss_sign * min_losses[row, column]
        color = "white" if shades[row, column] > MAX_LIGHT_SHADE else TEXT_COLOR
        axes.text(column, row, f"{score:.4f}", ha="center", va="center", color=color, size=8)

    set_row_labels(axes, row_labels)
    axes.set_xticks(range(len(column_labels)), column_labels, color=TEXT_COLOR)
    axes.tick_params(labelsize=8)
    axes.set(xlabel=x_key, ylabel=y_key)
    axes.grid(visible=False)


def _bin_setting_values(values: Sequence[Any]) -> tuple[Array, list[str]]:
    """Return the bin index of each of `values`, which is UNSET_BIN for an unset number, and the label of each bin."""
    if not _is_numeric(values):
        labels, bin_indices = np.unique([str(value) for value in values], return_inverse=True)
        return bin_indices, labels.tolist()
    numbers = np.array(values, float)
    distinct = np.unique(numbers[~np.isnan(numbers)])
    bin_count = len(distinct) if len(distinct) <= MAX_UNBINNED_VALUES else QUANTILE_BIN_COUNT
    bins = np.array_split(distinct, bin_count)
    bin_indices = np.searchsorted([members[0] for members in bins], numbers, "right") - 1
    range_labels = [_format_range(members[0], members[-1]) for members in bins]
    return np.where(np.isnan(numbers), UNSET_BIN, bin_indices), range_labels


def _format_range(low: float, high: float) -> str:
    low_text = format_compact_number(low)
    high_text = format_compact_number(high)
    return low_text if low_text == high_text else f"{low_text}–{high_text}"


def _is_numeric(values: Sequence[Any]) -> bool:
    """Return whether each of `values` is a number or None. Booleans are categorical."""
    return all(value is None or type(value) in (int, float) for value in values)
