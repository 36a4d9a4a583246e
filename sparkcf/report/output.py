"""Write the output directory of `evaluate` and `tune`."""

import json
import re
from typing import Any

import numpy as np

from sparkcf.evaluation.results import EvaluationResult, TuningResult
from sparkcf.io.filesystem import FileSystemPath

# The pages need Matplotlib and Jinja, which are slow to import and which executors do not have.
lazy from sparkcf.report.pages import render_evaluation_page

BARE_TOML_KEY = re.compile(r"[\w-]+", re.ASCII)


def write_evaluation(result: EvaluationResult, directory: FileSystemPath) -> None:
    """Write metrics.json and report.html for `result` into `directory`, and best.toml if it is a `TuningResult`."""
    (directory / "metrics.json").write_text(json.dumps(result.metrics, indent=2, allow_nan=False) + "\n")
    (directory / "report.html").write_text(render_evaluation_page(result))
    if isinstance(result, TuningResult):
        (directory / "best.toml").write_text(_format_best_settings(result))


def _format_best_settings(result: TuningResult) -> str:
    """Return a TOML file for `train --config`. TOML has no null, so unset values are omitted."""
    lines = [f'algorithm = "{result.algorithm}"']
    for key, value in result.best.items():
        if value is not None:
            lines.append(f"{_format_toml_key(key)} = {_format_toml_value(value)}")
    return "\n".join(lines) + "\n"


def _format_toml_key(dotted_key: str) -> str:
    """Quote each segment of `dotted_key` that is not a valid bare key."""
    segments = dotted_key.split(".")
    return ".".join(
        segment if BARE_TOML_KEY.fullmatch(segment) else _format_toml_value(segment) for segment in segments
    )


def _format_toml_value(value: Any) -> str:
    """Format `value` as JSON, whose numbers, strings and arrays are also valid TOML."""
    return json.dumps(value, ensure_ascii=False, default=lambda numpy_value: np.asarray(numpy_value).tolist())
