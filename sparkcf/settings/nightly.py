"""Settings of the `nightly` job and its gates."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from sparkcf.errors import UserError
from sparkcf.settings.base import setting

AS_OF_YEARS = range(1900, 3000)

# Not a `type` statement: the settings reference reads the values from the resolved annotation.
GateAction = Literal["refuse", "warn", "off"]


@dataclass(frozen=True)
class NightlySettings:
    """The training window, the retraining interval and the retention of nightly runs."""

    window_days: int | None = setting(
        None,
        "The length of the training window in days, which ends at the as-of time. Items seen before the window stay "
        "excluded. Unset: all events.",
        ge=1,
        le=100_000,
    )
    partition: str | None = setting(
        None, "The input's date partition key. Unset: date, dt, day or ds, with an optional prefix event, log or p."
    )
    retrain_days: int = setting(
        0,
        "The model age in days that triggers retraining. Until then, new events are folded into the published model. "
        "0 retrains in every run.",
        ge=0,
    )
    keep: int = setting(
        7, "The number of runs to retain, by date. The published run and its predecessor are always retained.", ge=1
    )


@dataclass(frozen=True)
class GateSettings:
    """The checks that a nightly run must pass before it is published. Each gate's value is its action on failure."""

    stale: GateAction = setting("refuse", "Checks the age of the input.")
    input: GateAction = setting("refuse", "Checks the input's size, past days, duplicates and concentration.")
    last_day: GateAction = setting("refuse", "Checks the volume of the new days.")
    overlap: GateAction = setting("refuse", "Checks the overlap of ids and lists with the previous run's.")
    allow: GateAction = setting("refuse", "Checks the size of the allow list.")
    block: GateAction = setting("refuse", "Checks the size of the block list.")
    metric: GateAction = setting("refuse", "Checks the validation NDCG. `off` also skips the validation fit.")
    coverage: GateAction = setting("refuse", "Checks the number of users and items in the lists.")
    fallback: GateAction = setting("refuse", "Checks the fraction of fallback rows.")

    stale_days: float = setting(2.0, "The maximum age of the input, in days on which the shop is usually open.", gt=0)
    least_share: float = setting(
        0.5,
        "The minimum ratio of a count to its reference. Its inverse, or the square of that, limits an increase.",
        gt=0,
        le=1,
    )
    max_change: float = setting(0.25, "The maximum relative change of past days' counts, and fall in NDCG.", gt=0)
    most_fallback: float = setting(0.5, "The maximum fraction of rows whose `source` is `fallback`.", ge=0, le=1)


def parse_as_of(value: object) -> datetime:
    """Return the UTC time of `value`, a date or a time as an object or as ISO 8601 text, or raise UserError."""
    # pydantic would read 20260131 as seconds since 1970.
    try:
        as_of = datetime.fromisoformat(str(value))
    except ValueError:
        raise UserError(f"--as-of takes a date such as 2026-01-31, not '{value}'.") from None
    if as_of.year not in AS_OF_YEARS:
        raise UserError(f"--as-of must be in the years {AS_OF_YEARS[0]} to {AS_OF_YEARS[-1]}, not '{value}'.")
    return as_of.astimezone(UTC) if as_of.tzinfo else as_of.replace(tzinfo=UTC)


def validate_operation(*, has_input: bool, promote: str | None, rollback: bool) -> None:
    """Raise UserError unless a job either has an input, or exactly one of `promote` and `rollback`."""
    if promote and rollback:
        raise UserError("nightly takes --promote or --rollback, not both.")
    if not (has_input or promote or rollback):
        raise UserError("nightly needs --input, --promote or --rollback.")
