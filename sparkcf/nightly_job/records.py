"""The JSON files of a nightly directory: each run's run.json, and last-run.json. docs/nightly.md describes them."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Final, Literal, NotRequired, TypedDict

from sparkcf.data.summary import DataSummary
from sparkcf.evaluation.confidence_intervals import Estimate
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.redaction import redact_json
from sparkcf.settings.nightly import GateAction

type RunState = Literal["ready", "refused", "published", "backfilled", "rolled_back"]
type JobState = RunState | Literal["running", "failed", "unchanged", "promoted"]

READY: Final = "ready"
REFUSED: Final = "refused"
PUBLISHED: Final = "published"
BACKFILLED: Final = "backfilled"
ROLLED_BACK: Final = "rolled_back"
RUNNING: Final = "running"
FAILED: Final = "failed"
UNCHANGED: Final = "unchanged"
PROMOTED: Final = "promoted"


class SeenMetadata(TypedDict):
    """The `seen` object of run.json, which describes the run's seen set."""

    fingerprint: str
    rows: int
    window_start: str
    unread: list[list[str]]
    """The [start, end) ranges of date partitions that could not be read."""


class InputRecord(TypedDict):
    """The keys of run.json that describe a run's arguments and data."""

    algorithm: str
    top: int
    inputs: dict[str, str]
    """The path of each input, by the name of its option."""
    settings: dict[str, Any]
    """The settings that were overridden."""
    resolved_inputs: NotRequired[dict[str, str]]
    """The same as absolute paths, from which `--promote` builds a run that was refused before training."""
    data: NotRequired[DataSummary]
    """Absent if the run was refused before training."""
    newest: str | None
    """The time of the last event or, in a log without timestamps, the end of the last date partition."""
    daily_events: NotRequired[dict[str, list[int]]]
    """For each behavior, the event counts of the last whole days, oldest first."""
    seen: NotRequired[SeenMetadata]


class TrainingRun(TypedDict):
    """The id and the as-of time of the run that trained a model."""

    run: str
    as_of: str


class TrainingRecord(TypedDict):
    """The keys of run.json that describe the model. A run that reuses a model copies them."""

    metrics: dict[str, Estimate]
    baselines: dict[str, dict[str, Estimate]]
    validation: list[str]
    """The lines that describe the validation split."""
    trained: NotRequired[TrainingRun]
    """Absent if the run was refused before training."""


class OutputCounts(TypedDict, total=False):
    """The sizes of a run's lists. All but `similar_rows` and `allowed_items` count the recommendations."""

    rows: int
    listed_users: int
    listed_items: int
    fallback_rows: int
    fold_in_rows: int
    similar_rows: int
    allowed_items: int


class RunCounts(OutputCounts):
    """The `counts` object of run.json. A run that was refused before training has only `events`."""

    events: int


class GateFailure(TypedDict):
    """One failed check of a gate, and the action that `gates.*` sets for it."""

    gate: str
    action: GateAction
    reason: str


class RunRecord(InputRecord, TrainingRecord):
    """The content of a run.json."""

    id: str
    status: RunState
    as_of: str
    started: str
    historical: bool
    """Whether the log has been stale since the first run, so that the `stale` gate only warns."""
    gates: list[GateFailure]
    profile: NotRequired[dict[str, float]]
    """The scalar statistics that the gates compared."""
    model_settings: dict[str, Any]
    counts: RunCounts
    seconds: dict[str, float]
    paths: dict[str, str]
    published: NotRequired[str]


class JobStatus(TypedDict):
    """The content of last-run.json. `current` and `finished` are absent while the job is running."""

    status: JobState
    reason: str | None
    exit_code: int | None
    run: str | None
    started: str
    current: NotRequired[str | None]
    finished: NotRequired[str]


def has_model(run: RunRecord) -> bool:
    """Return whether `run` has a model and lists, as opposed to having been refused before training."""
    return "trained" in run


def list_refusals(failures: list[GateFailure]) -> list[GateFailure]:
    """Return those of `failures` that prevent publication."""
    return [failure for failure in failures if failure["action"] == "refuse"]


def format_time(time: datetime) -> str:
    """Return `time` in ISO 8601, to the second. The text of UTC times sorts in time order."""
    return time.isoformat(timespec="seconds")


def format_current_time() -> str:
    """Return the current UTC time in ISO 8601, to the microsecond, which orders the runs of one second."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def write_json(path: FileSystemPath, record: Mapping[str, object]) -> None:
    """Write `record` to `path`, with credentials redacted."""
    path.write_text(json.dumps(redact_json(record), indent=1, ensure_ascii=False, default=str) + "\n")
