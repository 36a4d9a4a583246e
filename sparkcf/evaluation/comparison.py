"""The `evaluate` job: compare algorithms, baselines and external lists on the same held-out events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.ingest import ingest
from sparkcf.data.splitting import Split, build_test_split, generate_splits
from sparkcf.data.summary import summarize_dataset
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.evaluation.algorithm_result import AlgorithmResult, evaluate_algorithm
from sparkcf.evaluation.baselines import BASELINE_NAMES, can_recommend_history_items, select_baselines
from sparkcf.evaluation.evaluator import Evaluator
from sparkcf.evaluation.ground_truth import HeldOutSummary
from sparkcf.evaluation.paired_metrics import add_paired_differences, add_user_coverage
from sparkcf.evaluation.results import DataDistributions, EvaluationResult
from sparkcf.io.readers.table_reader import Source, read_table
from sparkcf.io.readers.table_specs import LISTS_SPEC, TEST_SPEC
from sparkcf.io.readers.timestamps import parse_time
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.models.registry import load_algorithm, validate_algorithm_name
from sparkcf.progress import logger
from sparkcf.settings.base import validate_top

SEED_MODULUS = 2**32
# 360 has many divisors, so whole and half stars fall on bin centers for the usual rating scales.
RATING_HISTOGRAM_STEPS = 360


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The inputs of `evaluate` and `tune`.

    Attributes:
        events: The event log.
        test: The held-out events, or None to split `events`.
        lists: Other systems' `user, item, rank` tables, by name.
        users: A table of user attributes.
        items: A table of item attributes.
        top: The cutoff of the ranking metrics.
    """

    events: Source
    test: Source | None
    lists: Mapping[str, Source]
    users: Source | None
    items: Source | None
    top: int

    @property
    def sources(self) -> list[Source | None]:
        """Every table that the job reads."""
        return [self.events, self.test, self.users, self.items, *self.lists.values()]


def run_evaluation(request: EvaluationRequest, algorithms: Sequence[str], context: Context) -> EvaluationResult:
    """Read the tables of `request`, and compare `algorithms`, the baselines and any external lists."""
    validate_request(request, algorithms, context)
    dataset = ingest(request.events, context, request.users, request.items)
    return compare_algorithms(dataset, algorithms, context, top=request.top, test=request.test, lists=request.lists)


def validate_request(
    request: EvaluationRequest, algorithms: Sequence[str], context: Context, *, reserved_names: Sequence[str] = ()
) -> None:
    """Raise UserError for any invalid argument that can be detected without reading a table.

    Args:
        request: The job's inputs.
        algorithms: The names of the algorithms to evaluate.
        context: Supplies the `evaluate.*` settings.
        reserved_names: Other names in the results, which an external table must not have.
    """
    settings = context.config.evaluate
    for name in algorithms:
        validate_algorithm_name(name)
    validate_top(request.top)
    for name in request.lists:
        if name in (*algorithms, *BASELINE_NAMES, *reserved_names):
            raise UserError(f"--lists uses the name '{name}', which is an algorithm in this run: choose another name.")
    if request.lists and request.test is None and settings.cutoff is None:
        raise UserError(
            "--lists requires --test or evaluate.cutoff, because the other system may have been trained on the test "
            "events of any other split. Set evaluate.cutoff to the time at which its lists were generated."
        )
    if request.lists and settings.measure == "ratings":
        raise UserError("--lists cannot be scored with evaluate.measure=ratings.")
    if settings.cutoff is not None:
        if request.test is not None:
            raise UserError(f"--test and evaluate.cutoff={settings.cutoff} both define the test set: pass only one.")
        parse_time(settings.cutoff, "evaluate.cutoff")


def validate_dataset(dataset: Dataset, algorithms: Sequence[str]) -> None:
    """Raise UserError before any training if one of `algorithms` needs ratings and `dataset` has none."""
    for name in algorithms:
        if load_algorithm(name).needs_ratings:
            dataset.require_ratings(name)


def compare_algorithms(
    dataset: Dataset,
    algorithms: Sequence[str],
    context: Context,
    top: int = 10,
    *,
    test: Source | None = None,
    lists: Mapping[str, Source] | None = None,
) -> EvaluationResult:
    """Evaluate algorithms, the baselines and any external lists on every split, and pool the results.

    Args:
        dataset: All the events, or the training events if `test` is set.
        algorithms: Algorithm names. The first is paired with every other entry.
        context: Supplies the `evaluate.*` settings and those of the algorithms.
        top: The cutoff of the ranking metrics.
        test: The held-out events, or None to split `dataset`.
        lists: Other systems' `user, item, rank` tables, by name.
    """
    validate_dataset(dataset, algorithms)
    lists = lists or {}
    results: dict[str, AlgorithmResult] = {}
    summaries: list[HeldOutSummary] = []
    for evaluator, split_context in generate_evaluators(dataset, context, top, test=test):
        summaries.append(evaluator.summarize_held_out())
        logger.info("split %d: holding out %s", len(summaries), evaluator.split.description)
        split_results = evaluate_split(evaluator, algorithms, split_context, lists, with_samples=len(summaries) == 1)
        for name, result in split_results.items():
            results[name] = results[name] + result if name in results else result
    return build_evaluation_result(
        results,
        algorithms=algorithms,
        external_names=list(lists),
        dataset=dataset,
        held_out=summaries[0] | {"splits": len(summaries)},
        top=top,
        confidence=context.config.evaluate.confidence,
    )


def generate_evaluators(
    dataset: Dataset, context: Context, top: int, *, test: Source | None = None, split_seed_offset: int = 0
) -> Iterator[tuple[Evaluator, Context]]:
    """Yield an evaluator for each fold of each repeat, with a context that has the repeat's seed.

    Args:
        dataset: All the events, or the training events if `test` is set.
        context: Supplies the seed and the `evaluate.*` settings.
        top: The cutoff of the ranking metrics.
        test: The held-out events, or None to split `dataset`.
        split_seed_offset: Added to the seed of the split, but not to that of the models.
    """
    config = context.config
    settings = config.evaluate
    test_split = None if test is None else build_test_split(dataset, read_table(test, TEST_SPEC, context))
    cutoff_time = None if settings.cutoff is None else parse_time(settings.cutoff, "evaluate.cutoff")
    for repeat in range(settings.repeats):
        seed = (config.seed + repeat) % SEED_MODULUS
        splits: Iterable[Split]
        if test_split is None:
            splits = generate_splits(dataset, settings, seed + split_seed_offset, cutoff_time)
        else:
            splits = [test_split]
        for split in splits:
            yield Evaluator(split, top, settings.confidence), replace(context, config=replace(config, seed=seed))


def evaluate_split(
    evaluator: Evaluator,
    algorithms: Sequence[str],
    context: Context,
    lists: Mapping[str, Source],
    *,
    with_samples: bool,
) -> dict[str, AlgorithmResult]:
    """Return the results of the algorithms, the external lists and the baselines on one split, in that order.

    Args:
        evaluator: The split and its ground truth.
        algorithms: Algorithm names.
        context: The settings to fit with.
        lists: Other systems' `user, item, rank` tables, by name.
        with_samples: Whether to build sample lists for `algorithms`.
    """
    settings = context.config.evaluate
    evaluator.require_ground_truth("lists" if lists else settings.measure)

    # External lists are scored first, so that an invalid table fails before any training.
    external_results = {}
    for name, source in lists.items():
        accumulator, coverage, user_mask = evaluator.score_external_lists(name, read_table(source, LISTS_SPEC, context))
        external_results[name] = AlgorithmResult(accumulator=accumulator, coverages=(coverage,), user_mask=user_mask)

    fitted_results = {}
    for name in dict.fromkeys([*algorithms, *select_baselines(evaluator.split.train)]):
        fitted_results[name] = evaluate_algorithm(
            name,
            evaluator,
            context,
            measure=settings.measure,
            sample_count=settings.samples if with_samples and name in algorithms else 0,
            other_results=external_results,
        )
    return {name: fitted_results[name] for name in algorithms} | external_results | fitted_results


def build_evaluation_result(
    results: Mapping[str, AlgorithmResult],
    *,
    algorithms: Sequence[str],
    external_names: Sequence[str],
    dataset: Dataset,
    held_out: HeldOutSummary,
    top: int,
    confidence: float,
) -> EvaluationResult:
    """Estimate the metrics and the paired differences from the sums in `results`.

    Args:
        results: The result of each algorithm, external table and baseline. The first is that of `algorithms[0]`.
        algorithms: The names that the user asked for.
        external_names: The names of the external tables.
        dataset: The events that were read.
        held_out: The description of the test set.
        top: The cutoff of the ranking metrics.
        confidence: The level of the intervals.
    """
    include_new_item_metrics = can_recommend_history_items(dataset)
    metrics = {
        name: result.estimate_metrics(confidence, include_new_item_metrics=include_new_item_metrics)
        for name, result in results.items()
    }
    add_paired_differences(
        metrics, results, algorithms=algorithms, external_names=external_names, confidence=confidence
    )
    for name in external_names:
        add_user_coverage(metrics, results, external_name=name, split_count=held_out["splits"], confidence=confidence)
    return EvaluationResult(
        metrics=metrics,
        data=summarize_dataset(dataset),
        held_out=held_out,
        top=top,
        distributions=compute_distributions(dataset),
        confidence=confidence,
        model_metadata={name: result.metadata for name, result in results.items() if result.metadata},
        by_activity={name: result.estimate_by_activity(confidence) for name, result in results.items()},
        samples={name: result.samples for name, result in results.items() if result.samples},
    )


def compute_distributions(dataset: Dataset) -> DataDistributions:
    """Return the event counts and the rating histogram of `dataset`, for the report's charts."""
    user_event_counts, item_event_counts = dataset.statistics.degrees
    if not dataset.has_ratings:
        return DataDistributions(user_event_counts, item_event_counts)
    statistics = dataset.ratings.statistics
    bin_centers = np.linspace(statistics.minimum, statistics.maximum, RATING_HISTOGRAM_STEPS + 1)
    inner_edges = (bin_centers[1:] + bin_centers[:-1]) / 2
    counts = dataset.ratings.by_user.sum(_count_ratings_by_bin, inner_edges)
    return DataDistributions(user_event_counts, item_event_counts, (bin_centers[counts > 0], counts[counts > 0]))


def _count_ratings_by_bin(block: Block, inner_edges: Array) -> Array:
    return np.bincount(np.searchsorted(inner_edges, block.ratings), minlength=len(inner_edges) + 1)
