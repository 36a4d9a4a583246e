"""Fit and score one algorithm on one split. Only the metric sums outlive the call, so the model's caches are freed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sparkcf.engine.context import Context
from sparkcf.evaluation.baselines import HISTORY_BASELINE, build_history_model
from sparkcf.evaluation.confidence_intervals import ACTIVITY_BIN_EDGES, Estimate, MetricAccumulator, average_estimates
from sparkcf.evaluation.evaluator import Evaluator
from sparkcf.evaluation.metrics import METRIC_LABELS, NEW_ITEM_METRICS
from sparkcf.evaluation.sample_lists import SampleList, build_sample_lists
from sparkcf.inference.fitted_model import ModelMetadata
from sparkcf.inference.predict import Predictor
from sparkcf.inference.recommend import create_recommender
from sparkcf.kernels.arrays import Array
from sparkcf.models.training import fit_model

# An activity bin with fewer nonempty user groups is not reported.
MIN_GROUPS_PER_ACTIVITY_BIN = 10


@dataclass(frozen=True, kw_only=True)
class AlgorithmResult:
    """The scores of one algorithm or external table, on one split or added over several.

    Attributes:
        accumulator: The sums of the per-user metrics.
        coverages: The catalog coverage on each split.
        fit_seconds: The training time on each split.
        metadata: The metadata of the first split's model, or None for an external table.
        samples: The sample lists of the first split's model.
        user_mask: For an external table, whether each user code of the first split has a list in it.
    """

    accumulator: MetricAccumulator
    coverages: tuple[Estimate, ...] = ()
    fit_seconds: tuple[float, ...] = ()
    metadata: ModelMetadata | None = None
    samples: list[SampleList] = field(default_factory=list)
    user_mask: Array | None = None

    def __add__(self, other: AlgorithmResult) -> AlgorithmResult:
        return replace(
            self,
            accumulator=self.accumulator + other.accumulator,
            coverages=self.coverages + other.coverages,
            fit_seconds=self.fit_seconds + other.fit_seconds,
        )

    def estimate_metrics(self, confidence: float, *, include_new_item_metrics: bool) -> dict[str, Estimate]:
        """Return every metric that was measured, in display order.

        Args:
            confidence: The level of the intervals.
            include_new_item_metrics: Whether to include NEW_ITEM_METRICS.
        """
        estimates = {
            metric: self.accumulator.estimate(metric, confidence)
            for metric in METRIC_LABELS
            if self.accumulator.count_groups(metric) and (include_new_item_metrics or metric not in NEW_ITEM_METRICS)
        }
        if "list_fallback_share" in estimates:
            estimates.setdefault("fallback_share", estimates["list_fallback_share"])
        if self.coverages:
            estimates["coverage"] = average_estimates(self.coverages)
        if self.fit_seconds:
            median = round(float(np.median(self.fit_seconds)), 4)
            estimates["fit_seconds"] = Estimate(value=median, low=min(self.fit_seconds), high=max(self.fit_seconds))
        return {metric: estimates[metric] for metric in METRIC_LABELS if metric in estimates}

    def estimate_by_activity(self, confidence: float) -> dict[str, dict[int, Estimate]]:
        """Return RMSE and NDCG at the level `confidence`, by metric and then by the lower edge of the activity bin."""
        estimates: dict[str, dict[int, Estimate]] = {}
        for metric in ("rmse", "ndcg"):
            for bin_index, lower_edge in enumerate(ACTIVITY_BIN_EDGES):
                key = (metric, bin_index)
                if self.accumulator.count_groups(key) >= MIN_GROUPS_PER_ACTIVITY_BIN:
                    estimates.setdefault(metric, {})[lower_edge] = self.accumulator.estimate(key, confidence)
        return estimates


def evaluate_algorithm(
    name: str,
    evaluator: Evaluator,
    context: Context,
    *,
    measure: str,
    sample_count: int = 0,
    reuse_matrices: bool = False,
    other_results: Mapping[str, AlgorithmResult] | None = None,
) -> AlgorithmResult:
    """Fit one algorithm to a split's training events, and score it on the held-out events.

    Args:
        name: An algorithm's name, or `history`.
        evaluator: The split and its ground truth.
        context: The settings to fit with.
        measure: `ratings`, `lists` or `both`, as in `evaluate.measure`.
        sample_count: The number of sample lists to keep.
        reuse_matrices: Whether to reuse the matrices that earlier fits cached. The fit time then excludes them.
        other_results: Other results on this split. For each external table among them, the users that it covers are
            also scored separately, for the paired difference.
    """
    dataset = evaluator.split.train
    if not reuse_matrices:
        # A copy has none of the original's cached properties.
        dataset = replace(dataset, inherited_rules=dataset.feedback_rules)
    start_time = time.perf_counter()
    model = fit_model("popular" if name == HISTORY_BASELINE else name, dataset, context)
    fit_seconds = round(time.perf_counter() - start_time, 4)
    if name == HISTORY_BASELINE:
        model = build_history_model(model, dataset)

    result = AlgorithmResult(accumulator=MetricAccumulator(), fit_seconds=(fit_seconds,), metadata=model.metadata)
    predictor = Predictor.from_model(model, evaluator.confidence)
    if measure != "lists" and evaluator.has_ratings and predictor.scorer.predicts_ratings:
        result += AlgorithmResult(accumulator=evaluator.score_predictions(predictor))
    if measure != "ratings" and evaluator.has_relevant_items:
        user_masks = {
            other_name: other.user_mask
            for other_name, other in (other_results or {}).items()
            if other.user_mask is not None
        }
        recommender = create_recommender(model, context, top=evaluator.top)
        accumulator, coverage = evaluator.score_recommendations(recommender, user_masks)
        result += AlgorithmResult(accumulator=accumulator, coverages=(coverage,))
        result = replace(result, samples=build_sample_lists(model, context, count=sample_count, top=evaluator.top))
    return result
