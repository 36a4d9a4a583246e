"""The `tune` job: search an algorithm's settings on validation data, and evaluate the best on the test set."""

from dataclasses import replace

from sparkcf.data.ingest import ingest
from sparkcf.engine.context import Context
from sparkcf.evaluation.algorithm_result import evaluate_algorithm
from sparkcf.evaluation.comparison import (
    EvaluationRequest,
    build_evaluation_result,
    evaluate_split,
    generate_evaluators,
    validate_dataset,
    validate_request,
)
from sparkcf.evaluation.results import TuningResult
from sparkcf.settings.config import Config
from sparkcf.tuning.search import HyperparameterSearch, apply_trial_settings, start_search
from sparkcf.tuning.search_space import TrialSettings

# These settings do not affect training, so best.toml omits them.
EVALUATION_ONLY_PREFIXES = ("tune.", "evaluate.")


def run_tuning(request: EvaluationRequest, algorithm: str, context: Context) -> TuningResult:
    """Tune one algorithm, and compare its best settings with its initial ones on the first test split.

    Args:
        request: The job's inputs.
        algorithm: The algorithm's name. The result with the initial settings is named `ALGORITHM_default`.
        context: Supplies the `tune.*` and `evaluate.*` settings, and the initial settings of the algorithm.
    """
    settings = context.config.evaluate
    default_name = f"{algorithm}_default"
    validate_request(request, [algorithm], context, reserved_names=[default_name])
    dataset = ingest(request.events, context, request.users, request.items)
    validate_dataset(dataset, [algorithm])
    test_evaluator, _ = next(generate_evaluators(dataset, context, request.top, test=request.test))

    search = start_search(algorithm, test_evaluator.split.train, context, request.top)
    # The search never sees these results. They are computed first, so that invalid test data fails before it runs.
    test_results = evaluate_split(test_evaluator, [algorithm], context, request.lists, with_samples=True)
    best_trial_index = search.run()

    default_result = test_results.pop(algorithm)
    tuned_result = default_result
    if best_trial_index > 0:
        tuned_result = evaluate_algorithm(
            algorithm,
            test_evaluator,
            apply_trial_settings(context, search.trials[best_trial_index].settings),
            measure=settings.measure,
            sample_count=settings.samples,
            other_results=test_results,
        )
    evaluation = build_evaluation_result(
        {algorithm: tuned_result, default_name: replace(default_result, samples=[]), **test_results},
        algorithms=[algorithm],
        external_names=list(request.lists),
        dataset=dataset,
        held_out=test_evaluator.summarize_held_out(),
        top=request.top,
        confidence=settings.confidence,
    )
    return TuningResult(
        **vars(evaluation),
        algorithm=algorithm,
        metric=search.metric,
        trials=search.trials,
        best_trial_index=best_trial_index,
        validation_description=search.validation_description,
        best=_build_best_settings(search, best_trial_index, context.config),
    )


def _build_best_settings(search: HyperparameterSearch, best_trial_index: int, config: Config) -> TrialSettings:
    """Return the content of best.toml: the user's training settings, updated with those of the best trial."""
    tuned = search.trials[best_trial_index].settings
    if best_trial_index == 0:
        # The defaults of a component can depend on the data and on its role, so they are not pinned.
        tuned = {key: value for key, value in tuned.items() if key.startswith(f"{search.algorithm}.")}
    overrides = {key: value for key, value in config.overrides.items() if not key.startswith(EVALUATION_ONLY_PREFIXES)}
    return overrides | tuned
