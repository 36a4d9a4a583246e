"""The jobs that compare algorithms or settings on held-out events."""

from dataclasses import asdict, replace

from sparkcf.cli.arguments import Arguments
from sparkcf.cli.commands.result import JobResult
from sparkcf.engine.context import Context
from sparkcf.evaluation.comparison import EvaluationRequest, run_evaluation
from sparkcf.evaluation.results import EvaluationResult
from sparkcf.job_context import open_output
from sparkcf.report.output import write_evaluation
from sparkcf.tuning.tuner import run_tuning


def run_evaluate_job(arguments: Arguments, context: Context) -> JobResult:
    """Compare the algorithms in `arguments`, split as the settings of `context` say, and write the report."""
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        evaluation = run_evaluation(_build_evaluation_request(arguments), arguments.algorithm, context)
        write_evaluation(evaluation, directory)
    return to_job_result(evaluation)


def run_tune_job(arguments: Arguments, context: Context) -> JobResult:
    """Tune the algorithm in `arguments` as the settings of `context` say, and write the report and best.toml."""
    with open_output(arguments.output, arguments.overwrite, arguments.input_paths, context) as directory:
        tuning = run_tuning(_build_evaluation_request(arguments), arguments.algorithm[0], context)
        write_evaluation(tuning, directory)
    result = to_job_result(tuning)
    search_fields = {
        "algorithm": tuning.algorithm,
        "metric": tuning.metric,
        "best": tuning.best,
        "trials": [asdict(trial) for trial in tuning.trials],
    }
    return replace(result, fields={**result.fields, **search_fields})


def to_job_result(evaluation: EvaluationResult) -> JobResult:
    """Return the metrics of `evaluation` for `--json`, and its printed table for the summary."""
    return JobResult(
        fields={"data": evaluation.data, "held_out": evaluation.held_out, "metrics": evaluation.metrics},
        text=f"\n{evaluation}\n",
        used_algorithms={name for metadata in evaluation.model_metadata.values() for name in metadata["settings"]},
    )


def _build_evaluation_request(arguments: Arguments) -> EvaluationRequest:
    return EvaluationRequest(
        events=arguments.input,
        test=arguments.test,
        lists=dict(arguments.lists),
        users=arguments.users,
        items=arguments.items,
        top=arguments.top,
    )
