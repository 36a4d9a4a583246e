"""Hold a nightly directory's lock, and write last-run.json however the job ends."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from sparkcf.errors import (
    GateFailedError,
    LockError,
    UserError,
    get_exit_code,
    translate_disk_full,
    translate_write_errors,
)
from sparkcf.io.atomic_directory import reject_overlap
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.locking import lock_directory
from sparkcf.nightly_job.records import (
    FAILED,
    REFUSED,
    RUNNING,
    JobState,
    JobStatus,
    RunRecord,
    format_current_time,
    list_refusals,
    write_json,
)
from sparkcf.nightly_job.run_store import RunStore, read_current_id
from sparkcf.redaction import redact

STATUS_FILE = "last-run.json"
MAX_REASON_LENGTH = 2000


class JobOutcome(NamedTuple):
    """What a job did, and the run that it built or selected."""

    state: JobState
    run: RunRecord


def run_with_status(
    root: FileSystemPath,
    resolve_inputs: Callable[[], Iterable[FileSystemPath]],
    operation: Callable[[RunStore], JobOutcome],
) -> tuple[JobStatus, RunRecord]:
    """Run `operation` under the directory's lock, and record in last-run.json how it ended.

    Args:
        root: The nightly output directory.
        resolve_inputs: Returns the input paths, which `root` must not overlap.
        operation: Builds, promotes or rolls back a run.

    Returns:
        The content of last-run.json, and the run that `operation` built or selected.

    Raises:
        GateFailedError: A gate refused the run.
    """
    input_paths: Iterable[FileSystemPath] = ()
    # `operation` reports a missing input itself, so that the error reaches last-run.json.
    with suppress(UserError, OSError):
        input_paths = resolve_inputs()
    reject_overlap(root.resolve(), input_paths)
    status = JobStatus(status=RUNNING, reason=None, exit_code=None, run=None, started=format_current_time())
    # The lock is held until the final status is written, so that the next job's status is written later.
    with ExitStack() as exit_stack:
        try:
            with translate_disk_full(root):
                with translate_write_errors(root):
                    root.make_dirs()
                    store = RunStore(root, exit_stack.enter_context(lock_directory(root)))
                    # A job that is killed leaves this status, and not the previous job's success.
                    write_json(root / STATUS_FILE, status)
                state, run = operation(store)
            status |= {"status": state, "exit_code": 0, "run": run["id"]}
            if state == REFUSED:
                reasons = "; ".join(failure["reason"] for failure in list_refusals(run["gates"]))
                raise GateFailedError(f"{reasons}. To publish the run anyway: --promote {run['id']}")
        except LockError:
            raise  # The status belongs to the job that holds the lock.
        except BaseException as error:
            status["status"] = REFUSED if isinstance(error, GateFailedError) else FAILED
            status["reason"] = _describe_error(error)
            status["exit_code"] = get_exit_code(error)
            with suppress(Exception):  # The first error is the one to report.
                _write_final_status(root, status)
            raise
        return _write_final_status(root, status), run


def _describe_error(error: BaseException) -> str:
    """Return the `reason` of last-run.json. An unexpected error is named by type, redacted and truncated."""
    if isinstance(error, GateFailedError | UserError):
        return str(error)
    return redact(f"{type(error).__name__}: {error}")[:MAX_REASON_LENGTH]


def _write_final_status(root: FileSystemPath, status: JobStatus) -> JobStatus:
    """Write and return `status` with the id of the live run and the finish time."""
    final_status = status | {"current": read_current_id(root), "finished": format_current_time()}
    write_json(root / STATUS_FILE, final_status)
    return final_status
