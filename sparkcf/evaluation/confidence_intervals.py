"""Accumulate per-user metric values, and estimate their means with confidence intervals.

Every metric except coverage is a ratio of two sums over users. The rows of one user are correlated, so the sums are
kept per group of whole users, and the interval comes from the variance between groups (the delta method). A user is in
the same group in every fold and repeat, so scoring a user again does not narrow the interval.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from scipy.special import stdtrit

from sparkcf.evaluation.metrics import ERROR_METRICS
from sparkcf.kernels.arrays import Array

USER_GROUP_COUNT = 1024

# The minimum number of training events of a user in each activity bin.
ACTIVITY_BIN_EDGES = (0, 1, 3, 10, 30, 100, 300)

# Infixes of METRIC_covered_by_NAME and METRIC_uncovered_by_NAME: a metric over the test users that have, or lack,
# a list in the external table NAME.
COVERED_BY = "_covered_by_"
UNCOVERED_BY = "_uncovered_by_"

type MetricKey = str | tuple[str, int]
"""A metric's name, or its name and the index of an activity bin."""


class Estimate(TypedDict):
    """A point estimate and the bounds of its confidence interval, as in metrics.json."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class MetricAccumulator:
    """Sums of metric values by user group. Accumulators of different blocks or splits can be added.

    Attributes:
        sums: For each key, a 2 × USER_GROUP_COUNT array: the sum of the values, and the number of rows.
    """

    sums: dict[MetricKey, Array] = field(default_factory=dict)

    def __add__(self, other: MetricAccumulator) -> MetricAccumulator:
        updated = {key: sums + self.sums.get(key, 0) for key, sums in other.sums.items()}
        return MetricAccumulator(self.sums | updated)

    def add(self, key: MetricKey, groups: Array, values: Array) -> None:
        """Add rows to the sums of one metric.

        Args:
            key: The metric.
            groups: For each row, the group of its user.
            values: For each row, the metric's value.
        """
        value_sums = np.bincount(groups, values, USER_GROUP_COUNT)
        row_counts = np.bincount(groups, minlength=USER_GROUP_COUNT)
        self.sums[key] = np.array([value_sums, row_counts], float) + self.sums.get(key, 0)

    def add_by_activity(self, metric: str, groups: Array, values: Array, event_counts: Array) -> None:
        """Add rows to the sums of `metric`, and also to those of each row's activity bin.

        Args:
            metric: The metric's name.
            groups: For each row, the group of its user.
            values: For each row, the metric's value.
            event_counts: For each row, the number of training events of its user.
        """
        self.add(metric, groups, values)
        bin_indices = np.searchsorted(ACTIVITY_BIN_EDGES, event_counts, "right") - 1
        for bin_index in np.unique(bin_indices).tolist():
            in_bin = bin_indices == bin_index
            self.add((metric, bin_index), groups[in_bin], values[in_bin])

    def find_groups(self, key: MetricKey) -> Array:
        """Return the indices of the user groups that have at least one row under `key`."""
        if key not in self.sums:
            return np.zeros(0, int)
        _, row_counts = self.sums[key]
        return np.flatnonzero(row_counts)

    def count_groups(self, key: MetricKey) -> int:
        """Return the number of user groups that have at least one row under `key`."""
        return len(self.find_groups(key))

    def count_rows(self, key: MetricKey) -> int:
        """Return the number of rows that were added under `key`."""
        _, row_counts = self.sums[key]
        return int(row_counts.sum())

    def estimate(self, key: MetricKey, confidence: float) -> Estimate:
        """Return the metric `key` with its interval at the level `confidence`."""
        value, influences = self._compute_influences(key)
        maximum = np.inf if _get_metric_name(key) in ERROR_METRICS else 1
        return _build_estimate(value, _compute_margin(influences, confidence), minimum=0, maximum=maximum)

    def estimate_difference(self, other: MetricAccumulator, key: MetricKey, confidence: float) -> Estimate:
        """Return the paired difference `self` − `other`. Pairing cancels the variance that is due to the users.

        Args:
            other: An accumulator over the same users.
            key: The metric.
            confidence: The level of the interval.
        """
        value, influences = self._compute_influences(key)
        other_value, other_influences = other._compute_influences(key)
        return _build_estimate(value - other_value, _compute_margin(influences - other_influences, confidence))

    def _compute_influences(self, key: MetricKey) -> tuple[float, Array]:
        """Return the metric, and the first-order influence on it of each nonempty group."""
        value_sums, row_counts = self.sums[key][:, self.find_groups(key)]
        mean = float(value_sums.sum() / row_counts.sum())
        influences = (value_sums - mean * row_counts) / row_counts.sum()
        if _get_metric_name(key) != "rmse":
            return mean, influences
        # The derivative of √x is 1 / (2√x). If the RMSE is 0, so is every influence.
        rmse = mean**0.5
        return rmse, influences / (2 * rmse or 1)


def estimate_coverage(list_counts: Array, group_index_sums: Array, groups: Array, confidence: float) -> Estimate:
    """Return catalog coverage: the fraction of the items that are in at least one list.

    The interval is a jackknife over user groups. Leaving out a group removes the items that only it lists.

    Args:
        list_counts: For each item, the number of lists that contain it.
        group_index_sums: For each item, the sum of the group indices of those lists. For an item that is listed
            once, this is the index of its group.
        groups: The indices of the groups that have test users.
        confidence: The level of the interval.
    """
    singleton_groups = group_index_sums[list_counts == 1].astype(int)
    singleton_fractions = np.bincount(singleton_groups, minlength=USER_GROUP_COUNT)[groups] / len(list_counts)
    margin = _compute_margin(singleton_fractions - singleton_fractions.mean(), confidence)
    return _build_estimate(float((list_counts > 0).mean()), margin, minimum=0, maximum=1)


def average_estimates(estimates: Iterable[Estimate]) -> Estimate:
    """Return the means of the values, of the lower bounds and of the upper bounds of `estimates`."""
    rows = [[estimate["value"], estimate["low"], estimate["high"]] for estimate in estimates]
    value, low, high = np.mean(rows, axis=0).tolist()
    return Estimate(value=value, low=low, high=high)


def compute_half_width(estimate: Estimate) -> float:
    """Return the larger distance from the value of `estimate` to a bound. The other bound may have been clipped."""
    return max(estimate["high"] - estimate["value"], estimate["value"] - estimate["low"])


def _get_metric_name(key: MetricKey) -> str:
    return key if isinstance(key, str) else key[0]


def _compute_margin(influences: Array, confidence: float) -> float:
    """Return the half-width of a Student's t interval, or 0 for a single group, whose variance is undefined."""
    group_count = len(influences)
    if group_count < 2:
        return 0.0
    t_quantile = stdtrit(group_count - 1, (1 + confidence) / 2)
    standard_error = np.sqrt((influences**2).sum() * group_count / (group_count - 1))
    return float(t_quantile * standard_error)


def _build_estimate(value: float, margin: float, *, minimum: float = -np.inf, maximum: float = np.inf) -> Estimate:
    """Return `value` ± `margin`, with the bounds clipped to [`minimum`, `maximum`]."""
    return Estimate(value=value, low=max(value - margin, minimum), high=min(value + margin, maximum))
