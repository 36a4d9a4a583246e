"""Infer the content and the scale of a rating column from its histogram. No single extreme value affects the result."""

import numpy as np

from sparkcf.data.histogram import Histogram, quantize_ratings

# In ascending order of width. A value inside the narrowest scale that fits the ratings is never an outlier.
CONVENTIONAL_SCALES = ((0, 1), (-1, 1), (0, 5), (0, 10), (-10, 10), (0, 100))
MISSING_VALUE_CODES = (-9999, -999, -99, 99, 999, 9999)
# With fewer levels, as in 0/1 or -1/0/1, every value is part of the scale.
MIN_SCALE_LEVELS = 3
# A column of amounts can have a few negative ones, such as refunds.
MAX_NEGATIVE_FRACTION = 0.05
# A star scale has at most this width, and at most this many levels.
MAX_STAR_SCALE = 10
# Integers that exceed both of these limits are amounts, whatever their distribution.
MAX_SCALE_VALUE = 1000
MAX_SCALE_LEVELS = 100
# Among small counts, each of 1 and 2 is more than this many times as frequent as the next.
MIN_COUNT_DECAY = 1.25
# The default positive threshold is at most this fraction of the highest rating, so that 4 of 5 is positive.
MAX_THRESHOLD_FRACTION = 0.75


def find_unrated_values(histogram: Histogram) -> tuple[float, ...]:
    """Return the sentinel values in `histogram`, which are outside the scale and mean "consumed, but not rated"."""
    unrated_values = []
    for value in (*MISSING_VALUE_CODES, -1, 0):
        is_value = histogram.values == quantize_ratings(np.array([value]))
        row_count = histogram.select(is_value).row_count
        others = histogram.select(~is_value)
        is_frequent = row_count > histogram.tail_row_count > 0
        if is_frequent and len(others.values) >= MIN_SCALE_LEVELS and _is_sentinel(value, row_count, others):
            unrated_values.append(float(value))
            histogram = others
    return tuple(unrated_values)


def _is_sentinel(value: int, row_count: int, others: Histogram) -> bool:
    """Return whether `value`, which `row_count` rows have, is not a level of the scale of `others`."""
    low, high = others.get_trimmed_range()
    if value == -1:
        return (low >= 0 and high >= 5) or (low > 0 and high >= 3)
    if value == 0:
        # A true zero continues the distribution of the lowest fifth of the scale; a sentinel is far more frequent.
        return low >= 0.5 and high >= 3 and row_count > 2 * others.count_between(0, max(high / 5, 1))
    return max(value - high, low - value) > high - low


def has_count_distribution(histogram: Histogram) -> bool:
    """Return whether `histogram` is of amounts, such as play counts or seconds watched, rather than ratings.

    Ratings use the upper part of a bounded scale. Amounts are non-negative, and have a long right tail.
    """
    if not histogram.tail_row_count:
        return False
    if histogram.get_quantile(MAX_NEGATIVE_FRACTION) < 0 or histogram.values[-1] <= 1:
        return False
    histogram = histogram.select(histogram.values > 0)
    low, high = histogram.get_trimmed_range()
    if high <= 1:
        return False
    level_count = len(histogram.values)
    are_integers = bool((histogram.values % 1 == 0).all())
    is_right_skewed = histogram.get_quantile(0.5) - low <= (high - low) / 5
    if high > MAX_STAR_SCALE and level_count > MAX_STAR_SCALE:
        is_percentage = histogram.values[-1] == 100
        exceeds_any_scale = are_integers and high > MAX_SCALE_VALUE and level_count > MAX_SCALE_LEVELS
        return exceeds_any_scale or (is_right_skewed and not is_percentage)
    return are_integers and _has_geometric_decay(histogram, high)


def _has_geometric_decay(histogram: Histogram, high: float) -> bool:
    """Return whether the frequency falls from 1 to 2 to 3, and few values reach `high`, as with small counts."""
    ones = histogram.count_between(1, 1)
    twos = histogram.count_between(2, 2)
    threes = histogram.count_between(3, 3)
    is_decaying = ones > MIN_COUNT_DECAY * twos > MIN_COUNT_DECAY**2 * threes > 0
    has_thin_tail = histogram.count_between(high, np.inf) < min(ones / 10, threes + 1)
    return is_decaying and has_thin_tail


def find_rating_range(histogram: Histogram) -> tuple[float, float]:
    """Return the lowest and the highest quantized rating in `histogram` that is not an outlier."""
    low, high = histogram.get_trimmed_range()
    max_gap = (high - low) / 4
    scale_low, scale_high = _find_enclosing_scale(low, high)
    in_scale = histogram.values[(histogram.values >= scale_low) & (histogram.values <= scale_high)]
    return histogram.extend_range(in_scale[0], in_scale[-1], max_gap, max_gap)


def _find_enclosing_scale(low: float, high: float) -> tuple[float, float]:
    """Return the narrowest conventional scale that contains `low` and `high`, or those bounds if none does."""
    for scale_low, scale_high in CONVENTIONAL_SCALES:
        if scale_low <= low and high <= scale_high:
            return scale_low, scale_high
    return low, high


def compute_positive_threshold(mean: float, histogram: Histogram) -> float:
    """Return the default of `events.liked` for ratings with this `mean` and `histogram`.

    It is the mean rating, but on a star scale at least the midpoint, and never so high that 4 of 5 is negative.
    """
    if len(histogram.values) == 1:
        return min(mean, MAX_THRESHOLD_FRACTION * mean)
    low, high = histogram.get_trimmed_range()
    if low == high:  # Such as 0/1 labels with very few ones.
        high = float(histogram.values[-1])
    midpoint = (histogram.get_quantile(0.05) + histogram.get_quantile(0.95)) / 2
    threshold = max(mean, midpoint) if high - low <= MAX_STAR_SCALE else mean
    return min(threshold, MAX_THRESHOLD_FRACTION * high if high > 0 else high)
