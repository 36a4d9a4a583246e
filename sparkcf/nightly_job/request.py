"""The arguments of a nightly job, from the command line or from Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

INPUT_OPTIONS = ("input", "users", "items", "for", "fresh", "allow", "block")


@dataclass(frozen=True, kw_only=True)
class NightlyRequest:
    """The arguments of a nightly job.

    Attributes:
        output: `--output`, the directory of the runs.
        paths: The path or `table:NAME` of each input that is set, by its name in `INPUT_OPTIONS`.
        algorithm: `--algorithm`.
        top: `--top`, the length of each list.
        as_of: `--as-of`, the end of the training window, or None for the current time.
        overwrite: `--overwrite`, whether to train a new run even if `as_of` already has one.
        promote: `--promote`, the id of a run to publish instead of building one.
        rollback: `--rollback`, whether to publish the previous run again instead of building one.
    """

    output: str
    paths: Mapping[str, str]
    algorithm: str
    top: int
    as_of: datetime | None
    overwrite: bool
    promote: str | None
    rollback: bool
