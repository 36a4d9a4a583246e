"""Parse and validate user settings into a `Config`. No Spark is needed, so a typo fails before Spark starts."""

import difflib
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

# Executors import this module, and may not have pydantic.
lazy from pydantic import ConfigDict, TypeAdapter, ValidationError

from sparkcf.errors import UserError
from sparkcf.models.registry import ALGORITHM_NAMES, load_algorithm
from sparkcf.settings.config import Config
from sparkcf.settings.evaluation import TuneSettings

type Settings = Mapping[str, Any]

# The section of the keys that have no dot.
ROOT_SECTION = ""
# The settings class of each section, except the algorithms' sections.
SECTIONS: dict[str, Any] = {
    ROOT_SECTION: Config,
    **{field.name: field.type for field in fields(Config) if is_dataclass(field.type)},
}
# The minimum `difflib` similarity between an unknown key and the key that the error suggests.
MIN_SUGGESTION_SIMILARITY = 0.8


class _ResolvedKey(NamedTuple):
    """The components of a dotted key."""

    section: str
    field: Field[Any]
    table_key: str
    """The key within a dict setting, such as `cart` in `events.weights.cart`. Otherwise empty."""


def load_config(settings: Settings | None = None) -> Config:
    """Validate `settings` and apply them over the defaults.

    Args:
        settings: Values by dotted key, as nested tables, or both. A value may be text, as on a command line.

    Raises:
        UserError: A key is unknown, or a value is invalid.
    """
    overrides = dict(flatten_settings(settings or {}))
    sections = {name: _validate_section(name, values) for name, values in _group_by_section(overrides).items()}
    algorithms = {name: sections.pop(name) for name in ALGORITHM_NAMES if name in sections}
    if "tune" in sections:
        sections["tune"] = _validate_search_space(sections["tune"], overrides)
    root = sections.pop(ROOT_SECTION, Config())
    return replace(root, **sections, algorithms=algorithms, overrides=overrides)


def override_config(config: Config, settings: Settings | None) -> Config:
    """Return `config` with `settings` applied over those that it was loaded from."""
    if not settings:
        return config
    return load_config({**config.overrides, **dict(flatten_settings(settings))})


def flatten_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of the nested tables in `settings`. Each key starts with `prefix`."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def get_settings_class(section: str) -> Any:
    """Return the dataclass of `section`, which is a key of SECTIONS or an algorithm name."""
    return SECTIONS[section] if section in SECTIONS else load_algorithm(section).settings


def get_section_fields(section: str) -> dict[str, Field[Any]]:
    """Return the fields of `section` that a user can set, by name."""
    return {field.name: field for field in fields(get_settings_class(section)) if "description" in field.metadata}


def is_range(values: tuple[Any, ...]) -> bool:
    """Return whether `values` are two numbers in strictly ascending order."""
    return len(values) == 2 and all(type(value) in (int, float) for value in values) and values[0] < values[1]


def _group_by_section(overrides: Settings) -> dict[str, dict[str, Any]]:
    """Return the values by section and field name, with text parsed and the entries of dict settings merged."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in overrides.items():
        section, field, table_key = _resolve_key(key)
        values = sections[section]
        if table_key:
            values[field.name] = {**values.get(field.name, {}), table_key: value}
        elif isinstance(value, str):
            # `field.type` may be an unevaluated annotation.
            annotation = get_type_hints(get_settings_class(section))[field.name]
            values[field.name] = _parse_text(key, value, annotation)
        else:
            values[field.name] = value
    return sections


def _resolve_key(key: str) -> _ResolvedKey:
    """Split the dotted `key`, or raise UserError if it names no setting."""
    section, name, *table_keys = key.split(".", 2) if "." in key else (ROOT_SECTION, key)
    if section not in SECTIONS and section not in ALGORITHM_NAMES:
        candidates = [f"{other}.{name}" for other in (*SECTIONS, *ALGORITHM_NAMES) if other != ROOT_SECTION]
        raise _build_unknown_key_error(key, candidates, list_candidates=False)
    section_fields = get_section_fields(section)
    field = section_fields.get(name)
    if field is None or (table_keys and get_origin(field.type) is not dict):
        candidates = [f"{section}.{field_name}".lstrip(".") for field_name in section_fields]
        raise _build_unknown_key_error(key, candidates, list_candidates=True)
    return _ResolvedKey(section, field, "".join(table_keys))


def _build_unknown_key_error(key: str, candidates: Sequence[str], *, list_candidates: bool) -> UserError:
    """Suggest the candidate closest to `key`. If none is close, name them all where `list_candidates` is true."""
    message = f"unknown setting '{key}'."
    close_matches = difflib.get_close_matches(key, candidates, n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
    if close_matches:
        message += f" Did you mean '{close_matches[0]}'?"
    elif list_candidates and candidates:
        message += f" Known: {', '.join(candidates)}."
    return UserError(message)


def _parse_text(key: str, text: str, annotation: Any) -> Any:
    """Parse lists, tables and quoted strings. Numbers are left to pydantic, so a string setting can be `007`."""
    container_types = {get_origin(annotation), *map(get_origin, get_args(annotation))}
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"' and text.count('"') == 2
    is_container_literal = bool(container_types & {tuple, dict}) and text.startswith(("[", "{"))
    value = _parse_toml_value(key, text) if is_quoted or is_container_literal else text
    if isinstance(value, str) and tuple in container_types:
        return [element.strip() for element in value.split(",") if element.strip()]
    return value


def _parse_toml_value(key: str, text: str) -> Any:
    """Parse `text` as a TOML value. For a list that is not valid TOML, return the text between the brackets."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith("[") and text.endswith("]"):
            return text[1:-1]  # The shell has removed the quotes inside the list.
        raise UserError(f"bad value for '{key}': {text} ({error})") from None


@cache
def _get_type_adapter(section: str) -> TypeAdapter[Any]:
    """Return the validator of a 1-tuple of the section's dataclass."""
    # Pydantic accepts `config` for a standard dataclass only through an enclosing type.
    tuple_type: Any = tuple[get_settings_class(section)]  # type: ignore[misc]
    return TypeAdapter(tuple_type, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def _validate_section(section: str, values: dict[str, Any]) -> Any:
    """Return the section's dataclass with `values`, or raise UserError for the first invalid one."""
    try:
        return _get_type_adapter(section).validate_python((values,))[0]
    except ValidationError as error:
        details = error.errors()[0]
        key = section
        reason = details["msg"].removeprefix("Value error, ")
        # The location is (tuple index, field name, ...). An error from `__post_init__` has no field name.
        if len(details["loc"]) > 1:
            key = f"{section}.{details['loc'][1]}".lstrip(".")
            reason += f" (got {details['input']!r})"
        raise UserError(f"bad value for '{key}': {reason}.") from None


def _validate_search_space(tune: TuneSettings, overrides: Settings) -> TuneSettings:
    """Return `tune` with `ranges` and `values` as tuples of validated values, by dotted key."""
    ranges = {}
    for key, raw_values in flatten_settings(tune.ranges):
        ranges[key] = _validate_candidates(f"tune.ranges.{key}", key, raw_values, overrides)
        if not is_range(ranges[key]):
            raise UserError(
                f"tune.ranges.{key} takes two numbers, the lower first, not {raw_values}. tune.values takes any list."
            )
    values = {}
    for key, raw_values in flatten_settings(tune.values):
        values[key] = _validate_candidates(f"tune.values.{key}", key, raw_values, overrides)
        if not values[key]:
            raise UserError(f"tune.values.{key} is empty.")
    return replace(tune, ranges=ranges, values=values)


def _validate_candidates(tune_key: str, key: str, raw_values: Any, overrides: Settings) -> tuple[Any, ...]:
    """Validate each of `raw_values` as the setting `key`, together with the other overrides of its algorithm."""
    section, field, table_key = _resolve_key(key)
    if section not in ALGORITHM_NAMES or table_key:
        raise UserError(f"{tune_key}: only an algorithm's own settings, such as als.rank, can be tuned.")
    candidates = _parse_text(tune_key, raw_values, tuple[str, ...]) if isinstance(raw_values, str) else raw_values
    if not isinstance(candidates, Iterable):
        candidates = [candidates]
    algorithm_overrides = {name: value for name, value in overrides.items() if name.startswith(f"{section}.")}
    configs = (load_config(algorithm_overrides | {key: candidate}) for candidate in candidates)
    return tuple(getattr(config.algorithms[section], field.name) for config in configs)
