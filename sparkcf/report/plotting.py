"""Render Matplotlib figures as inline SVG in the report's style."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

TEXT_COLOR = "#1c2433"
MUTED_COLOR = "#667085"
GRID_COLOR = "#e7eaf0"
ACCENT_COLOR = "#2458d3"
PALETTE = (
    ACCENT_COLOR,
    "#e2711d",
    "#0f9577",
    "#9b45c9",
    "#d1335b",
    "#1d9bd1",
    "#a38a00",
    "#6b4a35",
    "#5b8c1a",
    "#24306e",
)
BASELINE_COLORS = {"baseline": "#a6aebd", "popular": "#7b8598", "history": "#475066"}

# Figure sizes, in inches.
FIGURE_WIDTH = 4.6
NARROW_FIGURE_WIDTH = 3.4
FIGURE_HEIGHT = 2.6
MIN_FIGURE_HEIGHT = 1.6
AXIS_HEIGHT = 0.6
ROW_HEIGHT = 0.3

MAX_LABEL_LENGTH = 22

_STYLE = {
    # Labels stay SVG text, so that the browser renders any writing system. A dollar sign does not start mathtext.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "sparkcf",
    "font.size": 10,
    "text.color": TEXT_COLOR,
    "axes.labelcolor": MUTED_COLOR,
    "axes.edgecolor": "#c9cfda",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 2,
    "lines.markersize": 5,
}
# None removes each of Matplotlib's default entries.
_SVG_METADATA = {"Creator": None, "Date": None, "Format": None, "Type": None}


@dataclass(frozen=True)
class Chart:
    """A rendered figure, with the text that page.html puts around it. `legend` maps each label to its color."""

    title: str
    caption: str
    svg: Markup
    legend: Mapping[str, str]


def render_chart(
    title: str,
    caption: str,
    plot: Callable[[Axes], None],
    *,
    legend: Mapping[str, str] | None = None,
    row_count: int = 0,
    is_narrow: bool = False,
) -> Chart:
    """Render a figure with one set of axes.

    Args:
        title: The chart's heading.
        caption: The sentence below the heading.
        plot: Draws on the axes.
        legend: The color of each label.
        row_count: The number of labeled rows, which sets the height. 0 gives the default height.
        is_narrow: Whether the chart is for a grid of narrow cards.
    """
    width = NARROW_FIGURE_WIDTH if is_narrow else FIGURE_WIDTH
    height = max(AXIS_HEIGHT + ROW_HEIGHT * row_count, MIN_FIGURE_HEIGHT) if row_count else FIGURE_HEIGHT
    buffer = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, so Matplotlib's fonts need not have its glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        plot(figure.add_subplot())
        figure.savefig(buffer, format="svg", transparent=True, metadata=_SVG_METADATA)
    document = buffer.getvalue()
    svg_element = document[document.index("<svg") :]
    return Chart(title, caption, Markup(svg_element), legend or {})


def render_bar_chart(title: str, caption: str, values: Mapping[str, float], value_format: str) -> Chart:
    """Render one horizontal bar for each entry of `values`.

    Args:
        title: The chart's heading.
        caption: The sentence below the heading.
        values: The length of each bar, by label.
        value_format: The format specification of the number beside each bar, such as ".2f".
    """

    def plot_bars(axes: Axes) -> None:
        bars = axes.barh(range(len(values)), list(values.values()), height=0.62, color=ACCENT_COLOR)
        axes.bar_label(bars, [format(value, value_format) for value in values.values()], padding=4)
        set_row_labels(axes, values)
        axes.margins(x=0.2)
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)

    return render_chart(title, caption, plot_bars, row_count=len(values))


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Return a color for each algorithm in `names`. Baselines are gray, so that the others stand out."""
    palette = cycle(PALETTE)
    return {name: BASELINE_COLORS.get(name) or next(palette) for name in names}


def set_row_labels(axes: Axes, labels: Iterable[str]) -> None:
    """Label y = 0, 1, ... of `axes` with `labels`, from the top down."""
    short_labels = [_truncate_label(label) for label in labels]
    axes.set_yticks(range(len(short_labels)), short_labels, color=TEXT_COLOR)
    axes.set_ylim(len(short_labels) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")


def set_log_scale(axes: Axes, axis_name: Literal["x", "y"]) -> None:
    """Make the axis `axis_name` of `axes` logarithmic, with tick labels such as 20k. Call it after plotting."""
    if axis_name == "x":
        axes.set_xscale("log")
    else:
        axes.set_yscale("log")
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    is_under_two_decades = high < 100 * low
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_under_two_decades else (1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(create_compact_formatter())


def create_compact_formatter() -> FuncFormatter:
    """Return a tick formatter that applies `format_compact_number`."""
    return FuncFormatter(lambda value, _: format_compact_number(value))


def format_compact_number(value: float) -> str:
    """Format `value` with three significant digits and a suffix of k, M or B."""
    for magnitude, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= magnitude:
            return f"{value / magnitude:.3g}{suffix}"
    return f"{value:.3g}"


def _truncate_label(label: str) -> str:
    """Collapse the whitespace of `label`, and limit it to MAX_LABEL_LENGTH characters."""
    label = " ".join(str(label).split())
    return label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"
