"""Render a run's report.html."""

from collections.abc import Sequence

from sparkcf.evaluation.results import DataDistributions
from sparkcf.evaluation.sample_lists import build_sample_lists
from sparkcf.kernels.arrays import Array
from sparkcf.nightly_job.gates.reference import MAX_TREND_RUNS, Reference, build_profile_from_record
from sparkcf.nightly_job.records import RunRecord
from sparkcf.nightly_job.run_model import RunModel
lazy from sparkcf.report.pages import render_model_page, render_runs_page
lazy from sparkcf.report.run_charts import RunSummary


def summarize_recent_runs(run: RunRecord, stored_runs: Sequence[RunRecord], reference: Reference) -> list[RunSummary]:
    """Return the runs up to `run`, from the records `stored_runs` and, for pruned runs, from `reference`."""
    summaries = {
        profile.run_id: RunSummary(run_id=profile.run_id, measures=profile.measures, failures=())
        for profile in reference.trend
    }
    for record in [*stored_runs, run]:
        if record["as_of"] <= run["as_of"]:
            summaries[record["id"]] = RunSummary(
                run_id=record["id"],
                measures=build_profile_from_record(record).measures,
                failures=[(failure["gate"], failure["reason"]) for failure in record["gates"]],
            )
    return [summaries[run_id] for run_id in sorted(summaries)][-MAX_TREND_RUNS:]


def render_untrained_report(run: RunRecord, recent_runs: Sequence[RunSummary]) -> str:
    """Return the report of `run`, which was refused before training, with charts of `recent_runs`."""
    note = f"This run was refused before training. To train and publish it anyway: --promote {run['id']}"
    return render_runs_page(f"Run {run['id']}", [note], recent_runs)


def render_report(
    run: RunRecord,
    run_model: RunModel,
    recent_runs: Sequence[RunSummary],
    *,
    distributions: DataDistributions,
    allowed_items: Array,
) -> str:
    """Return the report of a run that has a model.

    Args:
        run: The run's record.
        run_model: Its model.
        recent_runs: The result of `summarize_recent_runs`.
        distributions: The event counts and the rating histogram of the window.
        allowed_items: A mask of the items that the sample lists may hold.
    """
    context = run_model.context
    samples = build_sample_lists(
        run_model.model, context, count=context.config.evaluate.samples, top=run["top"], allowed_items=allowed_items
    )
    return render_model_page(
        f"Run {run['id']}",
        run_model.model.metadata,
        metrics={run["algorithm"]: run["metrics"], **run["baselines"]} if run["metrics"] else None,
        samples=samples,
        notes=[f"The model was trained in run {run['trained']['run']}.", *run["validation"]],
        distributions=distributions,
        by_activity=run_model.validation.by_activity if run_model.validation else None,
        runs=recent_runs,
    )
