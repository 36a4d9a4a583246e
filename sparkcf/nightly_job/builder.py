"""Build one run's directory: check the input, obtain a model, write the lists, and check them."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime

from sparkcf.data.summary import summarize_dataset
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.evaluation.comparison import compute_distributions
from sparkcf.inference.filters import Filters, resolve_filters
from sparkcf.inference.new_events import read_new_events
from sparkcf.inference.persistence import write_model
from sparkcf.io.bad_rows import write_bad_rows
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.manifest import MARKER_FILE
from sparkcf.io.readers.table_reader import read_table
from sparkcf.io.readers.table_specs import NEW_EVENTS_SPEC
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.sketches import BottomKSketch
from sparkcf.nightly_job.gates.checks import GateChecker, measure_overlaps
from sparkcf.nightly_job.gates.profile import Profile
from sparkcf.nightly_job.gates.profiling import profile_input
from sparkcf.nightly_job.gates.reference import PROFILE_FILE, Reference, extract_measures, write_reference
from sparkcf.nightly_job.inputs import RunInputs, WindowRows, read_inputs, to_absolute_path
from sparkcf.nightly_job.model_reuse import build_model_key, can_reuse_model, select_trained_user_events
from sparkcf.nightly_job.outputs import write_lists
from sparkcf.nightly_job.records import READY, RunRecord, TrainingRun, format_current_time, format_time, list_refusals
from sparkcf.nightly_job.request import NightlyRequest
from sparkcf.nightly_job.run_model import RunModel, load_run_model, train_run_model
from sparkcf.nightly_job.run_report import render_report, render_untrained_report, summarize_recent_runs
from sparkcf.nightly_job.run_store import RECORD_FILE, StoredRun
from sparkcf.nightly_job.seen_set import is_seen_set_needed, update_seen_set
from sparkcf.nightly_job.window import Window
from sparkcf.progress import measure_seconds


@dataclass(kw_only=True)
class RunBuilder:
    """Builds one run.

    Attributes:
        directory: The run's directory, whose name is the run's id.
        request: The job's arguments.
        as_of: The end of the training window.
        previous_run: The accepted run whose model and seen set may be reused, if there is one.
        reference: The accepted runs that the gates compare with.
        stored_runs: The records of the other runs, for the report.
        context: The session and the settings.
        seconds: The duration of each step so far.
    """

    directory: FileSystemPath
    request: NightlyRequest
    as_of: datetime
    previous_run: StoredRun | None
    reference: Reference
    stored_runs: list[RunRecord]
    context: Context
    seconds: dict[str, float] = field(default_factory=dict, init=False)

    def build(self) -> RunRecord:
        """Write everything in the run's directory but run.json, and return its record with the gates' failures.

        If a gate refuses the input, only the report is written, unless the run is being promoted.

        Raises:
            GateFailedError: The window or the allow list is empty.
        """
        run = self._create_record()
        window = Window.from_settings(self.as_of, self.context.config.nightly)
        with measure_seconds(self.seconds, "read"):
            inputs, rows = read_inputs(self.request, window, self.context)
        with measure_seconds(self.seconds, "profile"):
            checker = self._check_input(run, inputs, rows, window)
        if list_refusals(run["gates"]) and not self.request.promote:
            recent_runs = summarize_recent_runs(run, self.stored_runs, self.reference)
            return self._finish(run, render_untrained_report(run, recent_runs))

        run["data"] = summarize_dataset(inputs.dataset)
        seen_pairs = self._update_seen_set(run, inputs, rows, window)
        new_events = None
        if "fresh" in self.request.paths:
            new_events = read_table(self.request.paths["fresh"], NEW_EVENTS_SPEC, self.context)
        distributions = compute_distributions(inputs.dataset)

        if run_model := self._reuse_model(run, inputs):
            # The whole window is folded in, so that events that arrived late are included.
            window_events = select_trained_user_events(rows.inside, inputs.dataset)
            if new_events is not None:
                window_events = window_events.union(new_events.move_to(window_events.executor))
            new_events = window_events
        else:
            del rows  # Releases the caches before training.
            training_run = TrainingRun(run=run["id"], as_of=run["as_of"])
            run_model = train_run_model(
                inputs.dataset, self.request, self.context, training_run=training_run, seconds=self.seconds
            )
        run.update(run_model.record)  # type: ignore[typeddict-item]
        run["model_settings"] = run_model.merge_settings()

        self._save_model(run_model)
        with measure_seconds(self.seconds, "lists"):
            filters, list_sketch = self._write_lists(run, run_model, inputs, new_events, seen_pairs)
        self._check_output(run, checker, list_sketch)
        with measure_seconds(self.seconds, "report"):
            recent_runs = summarize_recent_runs(run, self.stored_runs, self.reference)
            report = render_report(
                run, run_model, recent_runs, distributions=distributions, allowed_items=filters.allowed_items
            )
        return self._finish(run, report)

    def _create_record(self) -> RunRecord:
        """Return the record of a run that has read nothing yet."""
        return RunRecord(
            id=self.directory.name,
            status=READY,
            as_of=format_time(self.as_of),
            started=format_current_time(),
            algorithm=self.request.algorithm,
            top=self.request.top,
            inputs=dict(self.request.paths),
            resolved_inputs={
                option: to_absolute_path(path, self.context) for option, path in self.request.paths.items()
            },
            # A JSON round trip makes the settings compare equal to those read from a run.json.
            settings=json.loads(json.dumps(self.context.config.overrides, default=str)),
            newest=None,
            historical=False,
            gates=[],
            counts={"events": 0},
            metrics={},
            baselines={},
            validation=[],
            model_settings={},
            seconds=self.seconds,
            paths={},
        )

    def _check_input(self, run: RunRecord, inputs: RunInputs, rows: WindowRows, window: Window) -> GateChecker:
        """Profile the input, add the results of the input gates to `run`, and return the checker."""
        profile = profile_input(rows.inside, inputs.dataset, window, run_id=run["id"], model_key=build_model_key(run))
        profile = self._add_measures(run, self.reference.link_profile(profile), inputs.filter_sizes)
        checker = GateChecker(
            profile=profile,
            reference=self.reference,
            settings=self.context.config.gates,
            window_start=window.start,
            newest_time=inputs.newest_time,
        )
        # An input that was already stale at its first run is a static dataset, not an export that has stopped.
        was_always_stale = self.previous_run is None or self.previous_run.record["historical"]
        run["historical"] = self.request.as_of is None and was_always_stale and any(checker.check_staleness())
        run["newest"] = None if inputs.newest_time is None else format_time(inputs.newest_time)
        run["counts"]["events"] = inputs.dataset.statistics.event_count
        run["gates"] += checker.check_input(is_historical=run["historical"])
        return checker

    def _check_output(self, run: RunRecord, checker: GateChecker, list_sketch: BottomKSketch) -> None:
        """Add the results of the output gates to `run`, and store the reference for the runs after it."""
        profile = replace(checker.profile, sketches=checker.profile.sketches | {"lists": list_sketch})
        is_retrained = run["trained"]["run"] == run["id"]
        # The input's `allowed_items` is kept: that of `counts` is reduced by the block list.
        measures = extract_measures(run) | profile.measures | {"top": run["top"], "is_retrained": is_retrained}
        profile = self._add_measures(run, profile, measures)
        run["gates"] += replace(checker, profile=profile).check_output(
            row_count=run["counts"]["rows"], fallback_count=run["counts"]["fallback_rows"]
        )
        failed_gates = {failure["gate"] for failure in run["gates"]}
        write_reference(self.reference.add_run(profile, failed_gates), self.directory)

    def _add_measures(self, run: RunRecord, profile: Profile, measures: dict[str, float]) -> Profile:
        """Return `profile` with `measures` and its overlaps with the latest accepted run, and copy them to `run`."""
        run["profile"] = profile.measures | measures | measure_overlaps(profile, self.reference)
        return replace(profile, measures=run["profile"])

    def _update_seen_set(
        self, run: RunRecord, inputs: RunInputs, rows: WindowRows, window: Window
    ) -> Shards[ValidatedBatch] | None:
        """Write the run's seen set if it needs one, and return the `user, item` rows that it excludes."""
        if not is_seen_set_needed(self.context):
            return None
        with measure_seconds(self.seconds, "seen"):
            seen_pairs, run["seen"] = update_seen_set(
                run_directory=self.directory,
                previous_run=self.previous_run,
                input_path=self.request.paths["input"],
                window=window,
                window_source=rows.source,
                window_events=rows.opened,
                dataset=inputs.dataset,
                context=self.context,
            )
        return seen_pairs

    def _reuse_model(self, run: RunRecord, inputs: RunInputs) -> RunModel | None:
        """Return the previous run's model, or None if a new one must be trained."""
        if self.previous_run is None or self.request.overwrite:
            return None
        if not can_reuse_model(self.previous_run.record, run, self.as_of, self.context.config.nightly.retrain_days):
            return None
        with measure_seconds(self.seconds, "load"):
            return load_run_model(self.previous_run, inputs.dataset, self.context)

    def _save_model(self, run_model: RunModel) -> None:
        """Write the model, even a reused one, so that any other run can be deleted."""
        with measure_seconds(self.seconds, "save"):
            model_directory = self.directory / "model"
            model_directory.make_dirs()
            write_model(run_model.model, model_directory, run_model.context)

    def _write_lists(
        self,
        run: RunRecord,
        run_model: RunModel,
        inputs: RunInputs,
        new_event_rows: Shards[ValidatedBatch] | None,
        seen_pairs: Shards[ValidatedBatch] | None,
    ) -> tuple[Filters, BottomKSketch]:
        """Write the lists and add their counts to `run`. Return the filters and a sample of the listed pairs."""
        model = run_model.model
        context = run_model.context
        new_events = None if new_event_rows is None else read_new_events(model, new_event_rows, context)
        filters = resolve_filters(
            model,
            context,
            job="recommend",
            allow=inputs.allow_list,
            block=inputs.block_list,
            users=self.request.paths.get("for"),
            new_events=new_events,
        )
        if seen_pairs is not None:
            filters = filters.with_blocked_pairs(seen_pairs)
        counts, sketch = write_lists(
            model, self.directory, context, filters=filters, top=self.request.top, new_events=new_events
        )
        run["counts"] = {"events": run["counts"]["events"], **counts}
        if inputs.allow_list is not None:
            run["counts"]["allowed_items"] = int(filters.allowed_items.sum())
        return filters, sketch

    def _finish(self, run: RunRecord, report: str) -> RunRecord:
        """Write `report` and the bad rows, and return `run` with the paths of its outputs."""
        (self.directory / "report.html").write_text(report)
        write_bad_rows(self.context.bad_rows, self.directory)
        for child in self.directory.list_children():
            if not child.name.startswith(".") and child.name not in (MARKER_FILE, RECORD_FILE, PROFILE_FILE):
                run["paths"][child.name] = child.text
        return run
