"""The keys of metrics.json that relate two entries: paired differences, and the users that external lists cover."""

from collections.abc import Mapping, Sequence

from sparkcf.evaluation.algorithm_result import AlgorithmResult
from sparkcf.evaluation.confidence_intervals import COVERED_BY, UNCOVERED_BY, Estimate, compute_half_width
from sparkcf.evaluation.metrics import ACCURACY_METRICS, ERROR_METRICS, METRIC_LABELS

# The infix of METRIC_minus_NAME, a paired difference.
MINUS = "_minus_"
COVERED_USERS = "covered_users"
UNCOVERED_USERS = "uncovered_users"

type Metrics = Mapping[str, Mapping[str, Estimate]]
"""The content of metrics.json: estimates by the name of an algorithm or external table, and then by metric key."""


def add_paired_differences(
    metrics: Mapping[str, dict[str, Estimate]],
    results: Mapping[str, AlgorithmResult],
    *,
    algorithms: Sequence[str],
    external_names: Sequence[str],
    confidence: float,
) -> None:
    """Add METRIC_minus_NAME for each accuracy metric that both entries of a pair have.

    Args:
        metrics: The estimates of each entry of `results`. Modified in place.
        results: The result of each algorithm, external table and baseline. The first is that of `algorithms[0]`.
        algorithms: The first is paired with every other entry, and the others only with the external tables.
        external_names: The names of the external tables.
        confidence: The level of the intervals.
    """
    for name in algorithms:
        accumulator = results[name].accumulator
        reference_names = list(results)[1:] if name == algorithms[0] else external_names
        for reference in reference_names:
            # A missing list is no evidence about ranking quality, so external lists are paired on their own users.
            suffix = COVERED_BY + reference if reference in external_names else ""
            for metric in ACCURACY_METRICS:
                key = metric + suffix
                if metric in metrics[name] and metric in metrics[reference] and accumulator.count_groups(key):
                    difference = accumulator.estimate_difference(results[reference].accumulator, key, confidence)
                    metrics[name][f"{metric}{MINUS}{reference}"] = difference


def add_user_coverage(
    metrics: Mapping[str, dict[str, Estimate]],
    results: Mapping[str, AlgorithmResult],
    *,
    external_name: str,
    split_count: int,
    confidence: float,
) -> None:
    """Add the numbers of test users that an external table covers and does not cover, and each entry's NDCG on both.

    Args:
        metrics: The estimates of each entry of `results`. Modified in place.
        results: The result of each algorithm, external table and baseline.
        external_name: The name of the external table.
        split_count: The number of splits that `results` were added over.
        confidence: The level of the intervals.
    """
    for count_key, infix in ((COVERED_USERS, COVERED_BY), (UNCOVERED_USERS, UNCOVERED_BY)):
        ndcg_key = f"ndcg{infix}{external_name}"
        # Every split repeats the same --test table or cutoff.
        user_count = results[external_name].accumulator.count_rows(ndcg_key) // split_count
        metrics[external_name][count_key] = Estimate(value=user_count, low=user_count, high=user_count)
        for name, result in results.items():
            if result.accumulator.count_groups(ndcg_key):
                metrics[name][ndcg_key] = result.accumulator.estimate(ndcg_key, confidence)


def get_paired_differences(metrics: Metrics) -> dict[str, dict[str, Estimate]]:
    """Return the paired differences in `metrics`, by the label "A minus B" and then by metric."""
    differences: dict[str, dict[str, Estimate]] = {}
    for name, estimates in metrics.items():
        for key, estimate in estimates.items():
            metric, _, reference = key.partition(MINUS)
            if reference and metric in METRIC_LABELS:
                differences.setdefault(f"{name} minus {reference}", {})[metric] = estimate
    return differences


def find_incomplete_tables(metrics: Metrics) -> list[str]:
    """Return the names of the external tables in `metrics` that have no list for some test users."""
    return [
        name
        for name, estimates in metrics.items()
        if UNCOVERED_USERS in estimates and estimates[UNCOVERED_USERS]["value"]
    ]


def classify_difference(metric: str, difference: Estimate) -> str:
    """Return `better` or `worse` if the paired `difference` in `metric` is significant, and `unclear` otherwise."""
    contains_zero = difference["low"] <= 0 <= difference["high"]
    # An interval of zero width comes from a single user.
    if contains_zero or not compute_half_width(difference):
        return "unclear"
    is_lower_better = metric in ERROR_METRICS
    is_lower = difference["value"] < 0
    return "better" if is_lower == is_lower_better else "worse"
