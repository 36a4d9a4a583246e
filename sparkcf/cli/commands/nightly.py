"""The `nightly` command: build a run, or change the live run with `--promote` or `--rollback`."""

from sparkcf.cli.arguments import OPTIONS, Arguments
from sparkcf.cli.commands.result import JobResult, compute_source_fractions
from sparkcf.engine.context import Context
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.nightly_job.job import run_nightly
from sparkcf.nightly_job.records import BACKFILLED, PROMOTED, PUBLISHED, ROLLED_BACK, UNCHANGED
from sparkcf.nightly_job.request import INPUT_OPTIONS, NightlyRequest

_MESSAGE_TEMPLATES = {
    PUBLISHED: "Published {run}.",
    BACKFILLED: "Backfilled {run}. The live run is still {current}.",
    UNCHANGED: "Nothing to do: {run} is this date's run, and --overwrite would build another. {current} is live.",
    PROMOTED: "Promoted {run}.",
    ROLLED_BACK: "Rolled back to {run}.",
}


def run_nightly_job(arguments: Arguments, context: Context) -> JobResult:
    """Build, promote or roll back a run in `arguments.output`, with the settings in `context`."""
    paths = {option: getattr(arguments, OPTIONS[option].name) for option in INPUT_OPTIONS}
    request = NightlyRequest(
        output=arguments.output,
        paths={option: path for option, path in paths.items() if path},
        algorithm=arguments.algorithm[0],
        top=arguments.top,
        as_of=arguments.as_of,
        overwrite=arguments.overwrite,
        promote=arguments.promote,
        rollback=arguments.rollback,
    )
    fields, run = run_nightly(request, context)
    state = fields["status"]
    if state in (PUBLISHED, BACKFILLED):
        counts = run["counts"]
        fields |= {"data": run["data"], "rows": counts["rows"], "users": counts["listed_users"]}
        fields |= compute_source_fractions(
            row_count=counts["rows"], fallback_count=counts["fallback_rows"], fold_in_count=counts["fold_in_rows"]
        )
    # If no run was built, it is unknown which algorithms the settings would have used.
    used_algorithms = ALGORITHM_NAMES if state == UNCHANGED else run.get("model_settings", {})
    return JobResult(fields=fields, text=_MESSAGE_TEMPLATES[state].format(**fields), used_algorithms=used_algorithms)
