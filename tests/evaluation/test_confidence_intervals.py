"""Confidence intervals, compared with SciPy's t-tests, a simulation and an explicit jackknife."""

import numpy as np
import pytest
from scipy import stats

from sparkcf.evaluation.confidence_intervals import USER_GROUP_COUNT, MetricAccumulator, estimate_coverage


def build_accumulator(metric, users, values):
    accumulator = MetricAccumulator()
    accumulator.add(metric, users % USER_GROUP_COUNT, values)
    return accumulator


def get_bounds(estimate):
    return estimate["low"], estimate["high"]


def test_estimate_with_one_row_per_user_matches_t_tests():
    rng = np.random.default_rng(0)
    users = np.arange(40)
    values = rng.uniform(0.2, 0.8, len(users))
    other_values = values + rng.normal(0.01, 0.02, len(users))
    accumulator = build_accumulator("ndcg", users, values)

    mean = accumulator.estimate("ndcg", 0.9)
    difference = accumulator.estimate_difference(build_accumulator("ndcg", users, other_values), "ndcg", 0.9)

    assert get_bounds(mean) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(0.9))
    assert get_bounds(difference) == pytest.approx(stats.ttest_rel(values, other_values).confidence_interval(0.9))


@pytest.mark.parametrize("user_count", [200, 3000])
def test_estimate_with_correlated_errors_has_nominal_coverage(user_count):
    rng = np.random.default_rng(1)
    simulation_count = 300
    true_rmse = np.hypot(0.8, 0.6)
    covered_count = 0
    for _ in range(simulation_count):
        users = np.repeat(np.arange(user_count), rng.integers(1, 20, user_count))
        errors = rng.normal(0, 0.8, user_count)[users] + rng.normal(0, 0.6, len(users))
        estimate = build_accumulator("rmse", users, errors**2).estimate("rmse", 0.9)
        covered_count += estimate["low"] <= true_rmse <= estimate["high"]
    assert 0.84 < covered_count / simulation_count < 0.95


def test_estimate_with_repeated_users_is_unchanged():
    accumulator = build_accumulator("recall", np.arange(50), np.random.default_rng(2).random(50))
    actual = (accumulator + accumulator).estimate("recall", 0.95)
    assert actual == pytest.approx(accumulator.estimate("recall", 0.95))


def test_estimate_coverage_matches_jackknife():
    rng = np.random.default_rng(3)
    user_count = 60
    item_count = 300
    list_length = 5
    lists = np.array([rng.choice(item_count, list_length, replace=False) for _ in range(user_count)])
    users = np.arange(user_count)
    list_counts = np.bincount(lists.ravel(), minlength=item_count)
    group_index_sums = np.bincount(lists.ravel(), np.repeat(users, list_length), item_count)

    actual = estimate_coverage(list_counts, group_index_sums, users, 0.95)

    leave_one_out = np.array([len(np.unique(np.delete(lists, user, axis=0))) / item_count for user in users])
    expected_margin = stats.t.ppf(0.975, user_count - 1) * np.sqrt((user_count - 1) * leave_one_out.var())
    assert actual["value"] == len(np.unique(lists)) / item_count
    assert actual["high"] - actual["value"] == pytest.approx(expected_margin, rel=0.02)
