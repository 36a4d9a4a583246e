"""Format measurements as rows of a Markdown table."""

import math
from collections.abc import Mapping

from benchmarks.runner import Measurement
from benchmarks.suites import Case

HEADER = "| Case | Seconds | RMSE | Python MB | JVM MB | Compared |\n| --- | --- | ---: | ---: | ---: | --- |"


def format_row(case: Case, results: Mapping[str, Measurement]) -> str:
    """Return the row of `case`. `results` holds its measurement and those of its references, by case name."""
    measurement = results[case.name]
    if "error" in measurement:
        return f"| `{case.name}` | failed: {measurement['error'].splitlines()[0]} | | | | |"
    seconds = _format_seconds(measurement["seconds"])
    if len(measurement.get("parts", ())) > 1:
        seconds += f" (in the fit: {_format_seconds(measurement['parts'])})"
    rmse = f"{measurement['rmse']:.4f}" if "rmse" in measurement else ""
    peak_mb = measurement["peak_mb"]
    memory = [f"{peak_mb[process_type]:,}" if process_type in peak_mb else "" for process_type in ("python", "java")]
    comparisons = [
        _format_comparison(phase, measurement, results[reference_name], reference_name)
        for phase, reference_names in case.references.items()
        for reference_name in reference_names
        if reference_name in results and "seconds" in results[reference_name]
    ]
    cells = [f"`{case.name}`", seconds, rmse, *memory, "; ".join(comparisons)]
    return f"| {' | '.join(cells)} |"


def _format_seconds(seconds_by_phase: Mapping[str, float]) -> str:
    return ", ".join(
        f"{phase} {seconds:.2f}" if seconds < 2 else f"{phase} {seconds:.1f}"
        for phase, seconds in seconds_by_phase.items()
    )


def _format_comparison(phase: str, measurement: Measurement, reference: Measurement, reference_name: str) -> str:
    """Describe the ratio of the times of `phase`, which may be a sum such as "fit+predict"."""
    seconds = sum(measurement["seconds"][name] for name in phase.split("+"))
    reference_seconds = sum(reference["seconds"][name] for name in phase.split("+"))
    if seconds < reference_seconds:
        comparison = f"{phase} {reference_seconds / seconds:.1f}x faster than `{reference_name}`"
    else:
        comparison = f"{phase} {seconds / reference_seconds:.1f}x the time of `{reference_name}`"
    if phase.startswith("fit") and measurement.get("rmse", 0) > reference.get("rmse", math.inf):
        comparison += " (at a higher RMSE)"
    return comparison
