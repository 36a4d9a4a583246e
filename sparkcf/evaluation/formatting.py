"""Format evaluation results as sentences and plain-text tables."""

from collections.abc import Sequence

from sparkcf.data.summary import DataSummary
from sparkcf.evaluation.confidence_intervals import COVERED_BY, UNCOVERED_BY, Estimate, compute_half_width
from sparkcf.evaluation.ground_truth import HeldOutSummary
from sparkcf.evaluation.metrics import METRIC_LABELS, PRIMARY_METRICS
from sparkcf.evaluation.paired_metrics import (
    COVERED_USERS,
    UNCOVERED_USERS,
    Metrics,
    classify_difference,
    find_incomplete_tables,
    get_paired_differences,
)

PRINTED_METRICS = (
    "rmse",
    "mae",
    "ndcg",
    "recall",
    "precision",
    "hit_rate",
    "map",
    "ndcg_new",
    "coverage",
    "fallback_share",
    "fit_seconds",
)
METRICS_PRINTED_WITH_INTERVAL = ("rmse", "ndcg")
MISSING_CELL = "-"
# A smaller fraction would be printed as 0%.
MIN_REPORTED_FRACTION = 0.005


def describe_held_out(held_out: HeldOutSummary, data_summary: DataSummary) -> list[str]:
    """Return sentences on the size of the test set, and on the fractions of it that are cold-start or excluded.

    Args:
        held_out: The description and the counts of the test set.
        data_summary: The summary of the events, which determines what the relevant pairs are called.
    """
    pair_noun = f"'{data_summary['target']}' pairs" if "target" in data_summary else "relevant pairs"
    sizes = []
    if "ratings" in held_out:
        sizes.append(f"{held_out['ratings']:,} ratings")
    if "wanted" in held_out:
        sizes.append(f"{held_out['wanted']:,} {pair_noun}")
    split_suffix = f", in the first of {held_out['splits']} splits" if held_out["splits"] > 1 else ""
    user_count = held_out["users"]
    lines = [f"Held out {held_out['description']}: {' and '.join(sizes)} of {user_count:,} users{split_suffix}."]

    pair_count = held_out.get("wanted", 0)
    for count, total, text in (
        (held_out.get("new_users"), user_count, "of these users have no training events, and are scored too"),
        (held_out.get("wanted_unknown"), pair_count, f"of the {pair_noun} have an item with no training events"),
        (held_out.get("wanted_seen"), pair_count, f"of the {pair_noun} are repeats that events.seen excludes"),
    ):
        if count and count / total >= MIN_REPORTED_FRACTION:
            lines.append(f"{count / total:.0%} {text}.")
    return lines


def describe_uncovered_users(metrics: Metrics) -> list[str]:
    """Return a sentence for each external table in `metrics` that has no list for some test users."""
    lines = []
    for name in find_incomplete_tables(metrics):
        uncovered_count = metrics[name][UNCOVERED_USERS]["value"]
        covered_count = metrics[name][COVERED_USERS]["value"]
        lines.append(
            f"{name} has no list for {uncovered_count:,} test users. They score 0 in its own metrics; paired "
            f"differences use only the {covered_count:,} users that it covers."
        )
    return lines


def format_metric_table(metrics: Metrics, top: int, confidence: float) -> str:
    """Return a table with a row for each algorithm, followed by a footnote.

    Args:
        metrics: Estimates by algorithm and then by metric key.
        top: The cutoff of the ranking metrics.
        confidence: The level of the intervals.
    """
    columns = select_present_metrics(metrics, PRINTED_METRICS)
    rows = [["", *(METRIC_LABELS[metric] for metric in columns)]]
    for name, estimates in metrics.items():
        rows.append([name, *(_format_estimate(metric, estimates.get(metric)) for metric in columns)])
    footnote = f"± is a {100 * confidence:g}% confidence interval."
    if "ndcg" in columns:
        footnote = f"Lists are the top {top}. {footnote}"
    return f"{align_columns(rows)}\n{footnote}"


def format_difference_table(metrics: Metrics) -> str:
    """Return a table of the paired differences in `metrics`, or an empty string if there are none."""
    differences = get_paired_differences(metrics)
    if not differences:
        return ""
    columns = select_present_metrics(differences, PRIMARY_METRICS)
    rows = [["paired difference", *(METRIC_LABELS[metric] for metric in columns)]]
    for label, estimates in differences.items():
        rows.append([label, *(_format_difference(metric, estimates.get(metric)) for metric in columns)])
    return align_columns(rows)


def tabulate_user_coverage(metrics: Metrics) -> list[list[str]]:
    """Return a header and rows of NDCG for the test users that each external table covers and does not cover.

    The result is empty if every table in `metrics` covers every test user.
    """
    rows = []
    for name in find_incomplete_tables(metrics):
        for label, count_key, infix in (
            ("covered", COVERED_USERS, COVERED_BY),
            ("uncovered", UNCOVERED_USERS, UNCOVERED_BY),
        ):
            user_count = metrics[name][count_key]["value"]
            cells = [_format_estimate("ndcg", estimates.get(f"ndcg{infix}{name}")) for estimates in metrics.values()]
            rows.append([f"{label} by {name}", f"{user_count:,}", *cells])
    if not rows:
        return []
    return [["NDCG of users", "users", *metrics], *rows]


def select_present_metrics(metrics: Metrics, candidates: Sequence[str]) -> list[str]:
    """Return the keys in `candidates` that at least one entry of `metrics` has."""
    return [metric for metric in candidates if any(metric in estimates for estimates in metrics.values())]


def format_metric(metric: str, value: float) -> str:
    """Format `value` as seconds, a percentage or four decimals, depending on `metric`."""
    if metric == "fit_seconds":
        return f"{value:.1f}"
    if metric.endswith(("_share", "coverage")):
        return f"{value:.1%}"
    return f"{value:.4f}"


def align_columns(rows: list[list[str]]) -> str:
    """Join `rows` into a table whose first column is left-aligned and whose others are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        padded_cells = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([label.ljust(widths[0]), *padded_cells]))
    return "\n".join(lines)


def _format_estimate(metric: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return MISSING_CELL
    text = format_metric(metric, estimate["value"])
    if metric in METRICS_PRINTED_WITH_INTERVAL:
        text += f" ±{compute_half_width(estimate):.4f}"
    return text


def _format_difference(metric: str, difference: Estimate | None) -> str:
    if difference is None:
        return MISSING_CELL
    significance = classify_difference(metric, difference)
    return f"{difference['value']:+.4f} ±{compute_half_width(difference):.4f} {significance:>7}"
