"""Format a job's `--json` object as a few lines of text."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparkcf.data.summary import DataSummary, RatingSummary
from sparkcf.inference.filters import MatchCounts

# A --block table of pairs has one of these roles, and applies to only one of the two jobs.
_IGNORED_BLOCK_ROLE = {"recommend": "similar_items", "similar": "users"}


def format_summary(report: Mapping[str, Any], text: str) -> str:
    """Return the summary of a job.

    Args:
        report: The `--json` object. Each key that is present gives its lines.
        text: The job's own lines, such as a table of metrics.
    """
    lines: list[str] = []
    if "data" in report:
        lines += _format_data(report["data"])
    lines += _collect_training_summaries(report.get("training", {}))
    if text:
        lines.append(text)
    lines += _format_match_counts(report.get("filters", {}), report["job"])
    if "rows" in report:
        lines.append(_format_row_counts(report))
    if report["job"] == "train":
        lines.append(f"Wrote the {report['algorithm']} model to {report['output']}")
    elif report["output"]:
        lines.append(f"Wrote {report['output']}")
    lines.append("Seconds: " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in report["seconds"].items()))
    return "\n".join(lines)


def _format_data(data: DataSummary) -> Iterator[str]:
    """Yield what was read, dropped and inferred."""
    yield f"Read {data['rows_read']:,} rows: {data['users']:,} users, {data['items']:,} items"
    for cause, row_count in data["dropped"].items():
        yield f"  left out: {row_count:,} {cause}"
    merged_count = data["rows_read"] - sum(data["dropped"].values()) - data["events"]
    if merged_count:
        yield f"  merged: {merged_count:,} repeated ratings"
    if "ratings" in data:
        yield _format_ratings(data["ratings"])
    for name, behavior in data.get("behaviors", {}).items():
        suffix = " (the target)" if name == data["target"] else ""
        yield f"  {name}: {behavior['events']:,} events, weight {behavior['weight']:g}{suffix}"
    for decision in data.get("decisions", ()):
        yield f"  {decision}"
    if "first_time" in data:
        yield f"  time: {data['first_time']} to {data['last_time']}"
    for role, column_names in data["attributes"].items():
        yield f"  attributes of {role}: {', '.join(column_names)}"


def _format_ratings(ratings: RatingSummary) -> str:
    line = f"  ratings: {ratings['count']:,} from {ratings['low']:g} to {ratings['high']:g}, mean {ratings['mean']:.2f}"
    if ratings["liked"] is None:
        return line
    return f"{line}; {ratings['liked']:.3g} and up is positive (events.liked overrides)"


def _collect_training_summaries(notes: Mapping[str, Any]) -> Iterator[str]:
    """Yield the `summary` lines in an algorithm's training `notes`, and in those of its sub-models."""
    yield from notes.get("summary", [])
    for value in notes.values():
        if isinstance(value, dict):
            yield from _collect_training_summaries(value)


def _format_match_counts(match_counts: MatchCounts, job: str) -> Iterator[str]:
    """Yield a line such as "--allow: 8 of 9 items matched" for each filter."""
    for option, counts in match_counts.items():
        roles = [role for role in counts if not role.startswith("matched_")]
        matches = [f"{counts[f'matched_{role}']:,} of {counts[role]:,} {role.replace('_', ' ')}" for role in roles]
        suffix = f"; these pairs do not apply to {job}" if _IGNORED_BLOCK_ROLE.get(job) in counts else ""
        yield f"--{option}: {', '.join(matches)} matched{suffix}"


def _format_row_counts(report: Mapping[str, Any]) -> str:
    """Return a line such as "900 rows for 90 users, 1.0% fallback, 0.0% fold_in"."""
    line = f"{report['rows']:,} rows"
    for role in ("users", "items"):
        if role in report:
            line += f" for {report[role]:,} {role}"
    for source in ("fallback", "fold_in"):
        if f"{source}_share" in report:
            line += f", {report[f'{source}_share']:.1%} {source}"
    return line
