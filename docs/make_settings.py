"""Generate settings.md, beside this file, from the CLI's option tables and the settings classes."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import Field
from inspect import getdoc
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from sparkcf.cli.arguments import JOBS, OPTIONS
from sparkcf.config_loader import SECTIONS, get_section_fields, get_settings_class
from sparkcf.models.registry import ALGORITHM_NAMES

PAGE_PATH = Path(__file__).with_name("settings.md")

INTRODUCTION = """\
# Jobs and settings

<!-- Generated: change the settings classes or make_settings.py, then run `python docs/make_settings.py`. -->

`sparkcf JOB`, `python -m sparkcf JOB` and `./submit.sh [spark-submit options] JOB` take the same arguments.
[Output](output.md#exit-codes-and---json) has the exit codes."""

PASSING_SETTINGS = """\
## Passing settings

Every job takes `--config FILE.toml` and any number of `--set KEY=VALUE`, which override the file. An unknown key or an
invalid value is rejected before Spark starts. On the command line a list is `--set events.seen=cart,buy`, and a table
entry is `--set events.weights.cart=0.5`. In Python the same keys go in `settings={"als.rank": 64}`.

The file may also hold any argument, and a job ignores those of other jobs. `input` and `output` are also tables of
settings, so their paths can be written as `path`:

```toml
algorithm = "als"
seed = 1

[input]
path = "events.csv"
encoding = "cp1252"

[als]
rank = 64
```

An algorithm's keys also apply where it is a component of another: `ease.*` configures the `ease` inside `auto`. "Tuned"
is the default search range of [`tune`](evaluation.md#tuning)."""

TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "`true`, `false`", tuple: "list", dict: "table"}
COMPARISON_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render_page() -> str:
    """Return the text of settings.md."""
    job_rows = [
        [f"`{name}`", job.help, _format_flags(job.required), _format_flags(job.optional)] for name, job in JOBS.items()
    ]
    option_rows = [[_format_option(name, option), option.metadata["help"]] for name, option in OPTIONS.items()]
    paragraphs = [
        INTRODUCTION,
        "## Jobs",
        _format_table(["Job", "Purpose", "Required", "Optional"], job_rows),
        "Every job also takes `--overwrite` and `--json`.",
        _format_table(["Argument", "Meaning"], option_rows),
        PASSING_SETTINGS,
        "## Settings of the jobs",
        *map(_render_section, SECTIONS),
        "## Settings of the algorithms",
        *map(_render_section, ALGORITHM_NAMES),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _render_section(section: str) -> str:
    settings_class = get_settings_class(section)
    heading = f"### {section or 'general'}\n\n{getdoc(settings_class)}"
    settings = get_section_fields(section)
    base = _find_base_algorithm(section)
    if base:
        inherited = get_section_fields(base)
        settings = {name: setting for name, setting in settings.items() if setting is not inherited.get(name)}
        heading += f" It takes the keys of [{base}](#{base}), under `{section}.*`{', and these:' if settings else '.'}"
    if not settings:
        return heading
    annotations = get_type_hints(settings_class)
    columns = {
        "Key": [f"`{section}.{name}`" if section else f"`{name}`" for name in settings],
        "Default": [_format_default(setting) for setting in settings.values()],
        "Values": [_format_allowed_values(annotations[name], setting) for name, setting in settings.items()],
        "Tuned": [" to ".join(map(_format_number, setting.metadata["tune"] or ())) for setting in settings.values()],
        "Meaning": [setting.metadata["description"] for setting in settings.values()],
    }
    if not any(columns["Tuned"]):
        del columns["Tuned"]
    return f"{heading}\n\n{_format_table(list(columns), zip(*columns.values(), strict=True))}"


def _find_base_algorithm(section: str) -> str | None:
    """Return an earlier algorithm whose settings class that of `section` is or extends."""
    if section not in ALGORITHM_NAMES:
        return None
    earlier_names = ALGORITHM_NAMES[: ALGORITHM_NAMES.index(section)]
    settings_class = get_settings_class(section)
    return next((name for name in earlier_names if issubclass(settings_class, get_settings_class(name))), None)


def _format_option(name: str, option: Field[Any]) -> str:
    metavar = option.metadata["metavar"]
    return f"`--{name} {metavar}`" if metavar else f"`--{name}`"


def _format_default(setting: Field[Any]) -> str:
    if callable(setting.default_factory) or setting.default in (None, ()):
        return ""
    return f"`{json.dumps(setting.default)}`"


def _format_allowed_values(annotation: Any, setting: Field[Any]) -> str:
    bounds = [
        f"{sign} {_format_number(setting.metadata[key])}"
        for key, sign in COMPARISON_SIGNS.items()
        if key in setting.metadata
    ]
    return ", ".join([*_list_type_names(annotation), *bounds])


def _list_type_names(annotation: Any) -> list[str]:
    origin = get_origin(annotation)
    if origin is Union:
        return [name for member in get_args(annotation) if member is not NoneType for name in _list_type_names(member)]
    if origin is Literal:
        return [f"`{value}`" for value in get_args(annotation)]
    return [TYPE_NAMES[origin or annotation]]


def _format_number(value: float) -> str:
    return f"{int(value)}" if value == int(value) else f"{value:g}"


def _format_flags(names: Sequence[str]) -> str:
    return " ".join(f"`--{name}`" for name in names)


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
