"""The metric formulas, on examples that are worked out by hand."""

import numpy as np
import pytest

from sparkcf.evaluation import metrics

# Four lists with N = 3: [hit, miss, hit] of 4 relevant items, an empty list, [miss, hit] of 1, and [miss] of 0.
LISTS = metrics.LabeledLists(
    list_indices=np.array([0, 0, 0, 2, 2, 3]),
    positions=np.array([0, 1, 2, 0, 1, 0]),
    is_relevant=np.array([True, False, True, False, True, False]),
    relevant_counts=np.array([4, 2, 1, 0]),
    cutoff=3,
)
SECOND_DISCOUNT = 1 / np.log2(3)


@pytest.mark.parametrize(
    ("compute_metric", "expected"),
    [
        (metrics.compute_list_ndcg, [1.5 / (1.5 + SECOND_DISCOUNT), 0, SECOND_DISCOUNT, 0]),
        (metrics.compute_recall, [2 / 4, 0, 1, 0]),
        (metrics.compute_precision, [2 / 3, 0, 1 / 3, 0]),
        (metrics.compute_hit_rate, [1, 0, 1, 0]),
        (metrics.compute_average_precision, [(1 + 2 / 3) / 3, 0, 1 / 2, 0]),
    ],
)
def test_ranking_metric_matches_worked_example(compute_metric, expected):
    np.testing.assert_allclose(compute_metric(LISTS), expected)


def test_error_metrics_match_worked_example():
    predictions = np.array([3.5, 2.0])
    ratings = np.array([3.0, 4.0])
    assert metrics.compute_squared_error(predictions, ratings).tolist() == [0.25, 4]
    assert metrics.compute_absolute_error(predictions, ratings).tolist() == [0.5, 2]
