"""The field factory for settings classes, and the limits that several of them share."""

from dataclasses import field
from numbers import Integral
from typing import Any

from sparkcf.errors import UserError

MAX_RANK = 1024
MAX_TOP = 10_000
SECONDS_PER_DAY = 86_400


def setting[T](default: T, description: str, *, tune: tuple[Any, ...] | None = None, **limits: float) -> T:
    """Declare a field of a settings dataclass, as `dataclasses.field` does.

    Args:
        default: The default value. A dict is copied for each instance.
        description: The text that the settings reference publishes.
        tune: The minimum and the maximum that the `tune` job searches by default.
        **limits: Pydantic constraints: `ge`, `gt`, `le`, `lt`, `min_length` and `max_length`.
    """
    metadata = {"description": description, "tune": tune, **limits}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def validate_top(top: object) -> int:
    """Return the list length `top` as an int, or raise UserError if it is not an integer from 1 to MAX_TOP."""
    if not isinstance(top, Integral) or not 1 <= int(top) <= MAX_TOP:
        raise UserError(f"top must be a whole number from 1 to {MAX_TOP:,}, not {top}.")
    return int(top)
