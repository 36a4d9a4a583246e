"""Merge a command line with its config file, and validate both. Only a remote config file starts Spark."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pydantic

from sparkcf.cli.arguments import JOBS, OPTIONS, Arguments, build_parser
from sparkcf.errors import UserError
from sparkcf.io.filesystem import reject_table_name, resolve_path
from sparkcf.models.registry import validate_algorithm_name
from sparkcf.settings.config import Config
from sparkcf.settings.nightly import parse_as_of, validate_operation
lazy from sparkcf.config_loader import flatten_settings, load_config
lazy from sparkcf.engine.spark.session import get_or_create_session

# Leaves room for the longest nightly.window_days, and rejects sentinel dates such as 9999-12-31.


@dataclass(frozen=True, kw_only=True)
class Request:
    """A validated command: the job's name, its arguments and settings, and the keys that `--set` gave."""

    job: str
    arguments: Arguments
    config: Config
    override_keys: tuple[str, ...]


def parse_request(argv: Sequence[str] | None = None) -> Request:
    """Parse and validate `argv`, by default the arguments of this process."""
    return build_request(vars(build_parser().parse_args(argv)))


def build_request(options: Mapping[str, Any]) -> Request:
    """Validate `options`, the result of argparse. An option overrides `--set`, which overrides the config file."""
    job = options["job"]
    overrides = dict(map(_parse_override, options["set"]))
    file_settings = _read_config_file(options["config"]) if options["config"] else {}
    values, settings = _separate_arguments(file_settings | overrides)
    values |= {option: options[option] for option in JOBS[job].options if options[option] is not None}
    # One file may serve several jobs, so an argument of another job is no error.
    arguments = _validate_arguments({option: values[option] for option in JOBS[job].options if option in values})
    _check_job_arguments(job, arguments)
    return Request(job=job, arguments=arguments, config=load_config(settings), override_keys=tuple(overrides))


def get_option_name(key: str) -> str:
    """Return the option that the config `key` would name.

    In TOML, `input` cannot be both a path and the table of `input.encoding`, so `input.path` means `input`.
    """
    return "lists" if key.startswith("lists.") else key.removesuffix(".path").replace("_", "-")


def is_remote(path: str | None) -> bool:
    """Return whether `path` has a URI scheme other than `file:`."""
    return re.match(r"(?!file:)[a-zA-Z][\w+.-]*:/", path or "") is not None


def to_local_path(path: str) -> Path:
    """Return `path` without any `file:` scheme, and with `~` expanded."""
    return Path(re.sub(r"^file:(//)?", "", path)).expanduser()


def _parse_override(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise UserError(f"--set takes KEY=VALUE, not '{text}'.")
    return key.strip(), value.strip()


def _read_config_file(path: str) -> dict[str, Any]:
    """Return the content of a local or remote TOML file, by dotted key."""
    try:
        if is_remote(path):
            with resolve_path(get_or_create_session(), path).open_local_copy() as local_path:
                text = local_path.read_text("utf-8-sig")
        else:
            text = to_local_path(path).read_text("utf-8-sig")
        return dict(flatten_settings(tomllib.loads(text)))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read the config file {path}: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def _separate_arguments(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split config entries into argument values by option name, and settings by dotted key."""
    values: dict[str, Any] = {}
    settings = {}
    for key, value in entries.items():
        option = get_option_name(key)
        if key.startswith("lists."):
            values.setdefault("lists", []).append(f"{key.removeprefix('lists.')}={value}")
        elif option in OPTIONS:
            values[option] = value
        else:
            settings[key] = value
    return values, settings


def _validate_arguments(values: Mapping[str, Any]) -> Arguments:
    """Convert `values`, by option name, to the types of `Arguments`."""
    parsers = {"algorithm": _parse_algorithms, "as-of": parse_as_of, "lists": _parse_named_paths}
    field_values = {}
    for option, value in values.items():
        if not str(value).strip():
            raise UserError(f"--{option} is empty.")
        # A TOML date or number may be a path, so pydantic gets text, as on the command line.
        field_values[OPTIONS[option].name] = parsers.get(option, str)(value)
    try:
        return pydantic.TypeAdapter(Arguments).validate_python(field_values)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"bad value for --{detail['loc'][0]}: {detail['msg']} (got {detail['input']!r}).") from None


def _parse_algorithms(value: Any) -> list[str]:
    names = value if isinstance(value, list) else str(value).split(",")
    return [validate_algorithm_name(str(name).strip().lower()) for name in names]


def _parse_named_paths(value: Any) -> list[tuple[str, str]]:
    paths_by_name = {}
    for text in value if isinstance(value, list) else [value]:
        name, _, path = str(text).partition("=")
        if not name or not path or name in paths_by_name:
            raise UserError(f"--lists takes NAME=PATH, with a different name each time, not '{text}'.")
        paths_by_name[name] = path
    return list(paths_by_name.items())


def _check_job_arguments(job: str, arguments: Arguments) -> None:
    """Raise UserError if `job` lacks a required argument, or has arguments that conflict."""
    missing = [f"--{option}" for option in JOBS[job].required if getattr(arguments, OPTIONS[option].name) is None]
    if missing:
        raise UserError(f"{job} needs {' and '.join(missing)}.")
    reject_table_name(arguments.output or "")
    if job != "evaluate" and len(arguments.algorithm) != 1:
        raise UserError(f"{job} takes one algorithm, not '{','.join(arguments.algorithm)}'.")
    if job == "nightly":
        validate_operation(has_input=bool(arguments.input), promote=arguments.promote, rollback=arguments.rollback)
