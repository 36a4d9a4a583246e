"""Report the settings given by `--set` that have no effect on a job. A config file may serve several jobs."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from sparkcf.cli.arguments import JOBS, OPTIONS
from sparkcf.cli.request import Request, get_option_name
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.progress import logger

_TRAINING_JOBS = ("train", "evaluate", "tune", "nightly", "demo")
_EVALUATION_JOBS = ("evaluate", "tune", "nightly", "demo")
_LIST_JOBS = ("recommend", "nightly", "demo")

# The jobs that each setting affects. The first pattern that matches applies, and an unlisted key affects every job.
_JOBS_BY_PATTERN = {
    "events.seen": (*_TRAINING_JOBS, "recommend"),
    "events.*": _TRAINING_JOBS,
    "input.min_events": _TRAINING_JOBS,
    "input.max_events": _TRAINING_JOBS,
    "input.categories": _TRAINING_JOBS,
    "input.where": (*_TRAINING_JOBS, "recommend"),
    "input.sample": (*_TRAINING_JOBS, "recommend"),
    "seed": (*_TRAINING_JOBS, "recommend"),
    "explain": ("recommend", "nightly"),
    "predict.*": ("predict",),
    "recommend.active_days": _LIST_JOBS,
    "recommend.*": (*_EVALUATION_JOBS, "recommend"),
    "output.shape": (*_LIST_JOBS, "similar"),
    "output.*": (*_LIST_JOBS, "similar", "predict"),
    "evaluate.*": _EVALUATION_JOBS,
    "tune.*": ("tune",),
    "nightly.*": ("nightly",),
    "gates.*": ("nightly",),
}
# The values of evaluate.split that use each setting.
_SPLITS_BY_KEY = {
    "evaluate.share": ("auto", "time", "random"),
    "evaluate.last": ("last",),
    "evaluate.folds": ("kfold",),
}


def log_ignored_settings(request: Request, used_algorithms: Collection[str]) -> None:
    """Log one line for each `--set` key that had no effect.

    Args:
        request: The job that ran.
        used_algorithms: The algorithms that it trained, including the sub-models of other algorithms.
    """
    for key in request.override_keys:
        reason = _find_ignore_reason(key, request, used_algorithms)
        if reason:
            logger.warning("%s has no effect: %s", key, reason)


def _find_ignore_reason(key: str, request: Request, used_algorithms: Collection[str]) -> str | None:
    """Return why `key` did not affect the job, or None if it may have."""
    job = request.job
    arguments = request.arguments
    section = key.partition(".")[0]
    option = get_option_name(key)
    if option in OPTIONS:
        return None if option in JOBS[job].options else f"{job} does not take --{option}"
    if arguments.promote or arguments.rollback:
        return "--promote and --rollback use no settings"
    if section in ALGORITHM_NAMES:
        return None if section in used_algorithms else f"this job did not train {section}"
    if job not in _get_affected_jobs(key):
        return f"{job} does not use it"
    split = request.config.evaluate.split
    if key in _SPLITS_BY_KEY and split not in _SPLITS_BY_KEY[key]:
        return f"evaluate.split is {split}"
    if job in _TRAINING_JOBS:
        return None
    if key in ("input.where", "input.sample", "seed") and not arguments.fresh:
        return f"{job} uses it only with --fresh"
    tables = (arguments.input, arguments.target_users, arguments.fresh, arguments.allow, arguments.block)
    if section in ("columns", "input") and not any(tables):
        return "this job reads no input table"
    return None


def _get_affected_jobs(key: str) -> Collection[str]:
    return next((jobs for pattern, jobs in _JOBS_BY_PATTERN.items() if fnmatchcase(key, pattern)), JOBS)
