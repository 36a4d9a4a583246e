"""The nightly job: build and publish a run, promote one, or roll back."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sparkcf.config_loader import load_config
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.io.filesystem import resolve_path
from sparkcf.io.readers.table_reader import resolve_input_paths
from sparkcf.nightly_job.builder import RunBuilder
from sparkcf.nightly_job.gates.reference import load_reference
from sparkcf.nightly_job.inputs import to_absolute_path
from sparkcf.nightly_job.records import (
    BACKFILLED,
    PROMOTED,
    PUBLISHED,
    REFUSED,
    ROLLED_BACK,
    UNCHANGED,
    RunRecord,
    format_time,
    has_model,
    list_refusals,
)
from sparkcf.nightly_job.request import NightlyRequest
from sparkcf.nightly_job.run_store import RunStore, StoredRun
from sparkcf.nightly_job.status import JobOutcome, run_with_status
from sparkcf.progress import logger
from sparkcf.redaction import REDACTED


class NightlyResult(NamedTuple):
    """A finished job: its members of the `--json` object, and the run that it built or selected."""

    fields: dict[str, Any]
    run: RunRecord


def run_nightly(request: NightlyRequest, context: Context) -> NightlyResult:
    """Run the job that `request` describes, under the settings of `context`.

    Raises:
        GateFailedError: A gate refused the run.
    """
    status, run = run_with_status(
        resolve_path(context.spark, request.output),
        resolve_inputs=lambda: [path for text in request.paths.values() for path in resolve_input_paths(text, context)],
        operation=lambda store: _run_operation(store, request, context),
    )
    fields = {
        "status": status["status"],
        "run": status["run"],
        "current": status["current"],
        "algorithm": run["algorithm"],
        "counts": run["counts"],
        "metrics": run["metrics"],
        "gates": run["gates"],
    }
    return NightlyResult(fields, run)


def _run_operation(store: RunStore, request: NightlyRequest, context: Context) -> JobOutcome:
    if request.rollback:
        return JobOutcome(ROLLED_BACK, store.roll_back())
    if request.promote:
        run = store.load_run(request.promote)
        if not has_model(run):
            run = _complete_refused_run(store, run, request, context)
        return JobOutcome(PROMOTED, store.promote(run))
    return _build_and_publish(store, request, context)


def _build_and_publish(store: RunStore, request: NightlyRequest, context: Context) -> JobOutcome:
    """Build a run, and publish it unless it is refused or is a backfill.

    If `request.as_of` already has an accepted run, nothing is built without `request.overwrite`.
    """
    live_run = store.load_live_run()
    as_of = request.as_of or datetime.now(UTC).replace(microsecond=0)
    if request.as_of and not request.overwrite:
        accepted_run = _find_accepted_run(store.list_complete_runs(), as_of)
        if accepted_run is not None:
            return JobOutcome(UNCHANGED, accepted_run)
    if as_of > datetime.now(UTC):
        logger.warning("--as-of is in the future: once this run is published, every earlier date is a backfill")

    run_id = store.create_run(as_of)
    try:
        run = _build_run(store, run_id, request, context, as_of=as_of, live_run=live_run)
    except BaseException:
        with suppress(Exception):
            store.delete_run(run_id)
        raise
    for failure in run["gates"]:
        if failure["action"] == "warn":
            logger.warning("warning: %s", failure["reason"])

    if list_refusals(run["gates"]):
        run = store.save(run | {"status": REFUSED})
    elif _is_backfill(request, live_run):
        run = store.save(run | {"status": BACKFILLED})
    else:
        run = store.publish(store.save(run))
    store.prune(context.config.nightly.keep, run_id)
    return JobOutcome(run["status"], run)


def _complete_refused_run(store: RunStore, run: RunRecord, request: NightlyRequest, context: Context) -> RunRecord:
    """Train and save `run`, which was refused before training, with the arguments and settings that it recorded.

    Credentials are not recorded, so `request` and `context` supply the values that had some.
    """
    paths = _restore_credentials(run["resolved_inputs"], dict(request.paths), run["id"])
    settings = _restore_credentials(run["settings"], dict(context.config.overrides), run["id"])
    as_of = datetime.fromisoformat(run["as_of"])
    # The paths as they were typed identify the input to later runs, which may reuse the model and the seen set.
    for option, typed_path in run["inputs"].items():
        if REDACTED not in typed_path and to_absolute_path(typed_path, context) == paths[option]:
            paths[option] = typed_path
    request = replace(request, paths=paths, algorithm=run["algorithm"], top=run["top"], as_of=as_of)
    context = Context(context.spark, load_config(settings))
    live_run = None
    with suppress(UserError):  # A promotion also repairs an invalid CURRENT.
        live_run = store.load_live_run()
    logger.info("training %s, which was refused before training", run["id"])
    store.clear_outputs(run["id"])
    completed_run = _build_run(store, run["id"], request, context, as_of=as_of, live_run=live_run)
    return store.save(completed_run | {"status": REFUSED, "historical": run["historical"]})


def _restore_credentials(recorded: dict[str, Any], current: dict[str, Any], run_id: str) -> dict[str, Any]:
    """Return the `recorded` values, with each redacted one replaced by that in `current`."""
    redacted_keys = [key for key, value in recorded.items() if REDACTED in str(value)]
    for key in redacted_keys:
        if key not in current:
            raise UserError(f"the credentials in '{key}' of {run_id} were not recorded: pass it again with --promote.")
    return recorded | {key: current[key] for key in redacted_keys}


def _build_run(
    store: RunStore,
    run_id: str,
    request: NightlyRequest,
    context: Context,
    *,
    as_of: datetime,
    live_run: RunRecord | None,
) -> RunRecord:
    """Fill the directory of `run_id`, and return its record, which is not yet saved."""
    stored_runs = store.list_complete_runs()
    accepted_runs = [
        run for run in stored_runs if run["status"] in (PUBLISHED, BACKFILLED) and run["as_of"] <= format_time(as_of)
    ]
    # A backfill is compared with an earlier run, and never reuses a model that was trained on later events.
    if live_run and not _is_backfill(request, live_run):
        earlier_runs = [run for run in accepted_runs if run["as_of"] < live_run["as_of"]]
        accepted_runs = [*earlier_runs, live_run]
    elif live_run is None:
        accepted_runs = []
    previous_run = None
    if accepted_runs:
        previous_run = StoredRun(accepted_runs[-1], store.get_run_directory(accepted_runs[-1]["id"]))
    directory = store.get_run_directory(run_id)
    builder = RunBuilder(
        directory=directory,
        request=request,
        as_of=as_of,
        previous_run=previous_run,
        reference=load_reference(previous_run, accepted_runs),
        stored_runs=stored_runs,
        context=context,
    )
    run = builder.build()
    store.record_entries(run_id)
    directory.flush()
    return run


def _is_backfill(request: NightlyRequest, live_run: RunRecord | None) -> bool:
    return request.as_of is not None and live_run is not None and live_run["as_of"] > format_time(request.as_of)


def _find_accepted_run(runs: list[RunRecord], as_of: datetime) -> RunRecord | None:
    """Return the last of `runs` for exactly `as_of` that was accepted, even if it was later rolled back."""
    for run in reversed(runs):
        if run["as_of"] == format_time(as_of) and run["status"] in (PUBLISHED, BACKFILLED, ROLLED_BACK):
            return run
    return None
