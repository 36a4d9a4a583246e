"""The entry point of every job: validate the command, start Spark, run the job and report its result."""

import io
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from sparkcf.cli.ignored_settings import log_ignored_settings
from sparkcf.cli.request import Request, parse_request
from sparkcf.errors import DiskFullError, GateFailedError, LockError, UserError, get_exit_code, translate_disk_full
from sparkcf.progress import logger
from sparkcf.redaction import redact, redact_json, register_credentials
lazy from sparkcf.cli.commands.dispatch import JOB_FUNCTIONS
lazy from sparkcf.cli.summary import format_summary
lazy from sparkcf.engine.context import Context
lazy from sparkcf.engine.spark.session import get_or_create_session
lazy from sparkcf.engine.spark.workers import prepare_workers

# spark-submit merges Python's two streams, so submit.sh names a file in this variable to get the --json object.
RESULT_FILE_VARIABLE = "SPARKCF_RESULT_FILE"
# Holds the process id of submit.sh, if that runs on the driver's machine.
SUBMITTER_PID_VARIABLE = "SPARKCF_SUBMITTER"
LAUNCHER_POLL_SECONDS = 0.2
INTERRUPTED_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of this process, and return the exit code."""
    start_time = time.perf_counter()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under cron's ASCII locale, a name must not fail a finished job.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=(os.getppid(),), daemon=True).start()
    for argument in sys.argv[1:] if argv is None else argv:
        register_credentials(argument)
    return run_with_error_reporting(lambda: _execute_request(parse_request(argv), start_time))


def run_with_error_reporting(function: Callable[[], int]) -> int:
    """Call `function` with logging to standard error, and return its exit code or that of an expected error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("sparkcf: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    sys.excepthook = _print_redacted_traceback
    try:
        with translate_disk_full():
            return function()
    except (UserError, GateFailedError, LockError, DiskFullError) as error:
        label = "refused" if isinstance(error, GateFailedError) else "error"
        logger.error("%s: %s", label, error)
        return get_exit_code(error)
    except KeyboardInterrupt:
        logger.error("interrupted")
        return INTERRUPTED_EXIT_CODE
    finally:
        logger.removeHandler(handler)


def _print_redacted_traceback(
    _type: type[BaseException], error: BaseException, _traceback: TracebackType | None
) -> None:
    sys.stderr.write(redact("".join(traceback.format_exception(error))))


def _exit_with_launcher(parent_pid: int) -> None:
    """End this process when spark-submit or submit.sh ends. It would otherwise go on to publish a cancelled job."""
    with suppress(ProcessLookupError):
        while os.getppid() == parent_pid:
            if SUBMITTER_PID_VARIABLE in os.environ:
                os.kill(int(os.environ[SUBMITTER_PID_VARIABLE]), 0)  # Signal 0 only checks that the process exists.
            time.sleep(LAUNCHER_POLL_SECONDS)
    os._exit(1)


def _execute_request(request: Request, start_time: float) -> int:
    """Run the job and print its result. `start_time` is the `perf_counter` reading when the process began."""
    context = Context(get_or_create_session(), request.config)
    # nightly checks the executors later, where a failure reaches its status file.
    if context.config.engine == "spark" and request.job != "nightly":
        prepare_workers(context.spark.sparkContext)
    run_job = JOB_FUNCTIONS[request.job]
    job_start_time = time.perf_counter()
    result = run_job(request.arguments, context)
    job_seconds = result.seconds or {"run": round(time.perf_counter() - job_start_time, 3)}
    log_ignored_settings(request, result.used_algorithms)

    seconds = {"start": round(job_start_time - start_time, 3), **job_seconds}
    report = redact_json({"job": request.job, "output": request.arguments.output, **result.fields, "seconds": seconds})
    summary = format_summary(report, redact(result.text))
    if not request.arguments.json:
        print(summary)
        return 0
    print(summary, file=sys.stderr)
    if RESULT_FILE_VARIABLE in os.environ:
        Path(os.environ[RESULT_FILE_VARIABLE]).write_text(json.dumps(report) + "\n")
    else:
        print(json.dumps(report))
    return 0
