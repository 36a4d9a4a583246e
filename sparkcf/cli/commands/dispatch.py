"""The function that runs each job."""

from collections.abc import Callable

from sparkcf.cli.arguments import Arguments
from sparkcf.cli.commands.demo import run_demo_job
from sparkcf.cli.commands.evaluation import run_evaluate_job, run_tune_job
from sparkcf.cli.commands.models import run_predict_job, run_recommend_job, run_similar_job, run_train_job
from sparkcf.cli.commands.nightly import run_nightly_job
from sparkcf.cli.commands.result import JobResult
from sparkcf.engine.context import Context

JOB_FUNCTIONS: dict[str, Callable[[Arguments, Context], JobResult]] = {
    "demo": run_demo_job,
    "train": run_train_job,
    "predict": run_predict_job,
    "recommend": run_recommend_job,
    "similar": run_similar_job,
    "evaluate": run_evaluate_job,
    "tune": run_tune_job,
    "nightly": run_nightly_job,
}
