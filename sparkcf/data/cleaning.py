"""Clean events before encoding: infer the content of the rating column, and drop outlier ratings and timestamps."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np

from sparkcf.data import outliers, rating_scale
from sparkcf.data.encoding import FactorizedBatch, ScannedTable, summarize_batches
from sparkcf.data.histogram import Histogram, quantize_ratings
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.entry_arrays import TIMESTAMP_KEY, VALUE_KEY
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.feedback import EventSettings

UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True, kw_only=True)
class CleaningRules:
    """The changes to apply to each batch of events.

    Attributes:
        unrated_values: The sentinel ratings, which become NaN.
        has_strengths: Whether the rating column holds amounts, such as play counts.
        rating_range: Inclusive bounds. A row whose quantized rating is outside them is dropped.
        day_range: Inclusive bounds, in days since 1970. A row whose timestamp is outside them is dropped.
        imputes_placeholder_times: Whether a placeholder timestamp is replaced by the start of `day_range`, instead of
            being dropped.
        decisions: A summary line for each inferred rule, which names the setting that overrides it.
    """

    unrated_values: tuple[float, ...] = ()
    has_strengths: bool = False
    rating_range: tuple[float, float] = UNBOUNDED
    day_range: tuple[float, float] = UNBOUNDED
    imputes_placeholder_times: bool = False
    decisions: tuple[str, ...] = ()


def infer_cleaning_rules(events: ScannedTable, settings: EventSettings) -> CleaningRules:
    """Infer the rules from the histograms of `events`, except those that `settings` specify."""
    rules = CleaningRules()
    if events.rating_histogram.row_count:
        rules = _infer_rating_rules(events.rating_histogram, settings)
    if events.day_histogram.row_count and "times" in settings.outliers:
        rules = _add_time_rules(rules, events.day_histogram)
    return rules


def clean_events(events: ScannedTable, rules: CleaningRules) -> ScannedTable:
    """Apply `rules` to `events`, and count the dropped rows by cause."""
    histograms = ((events.rating_histogram, rules.rating_range), (events.day_histogram, rules.day_range))
    has_outliers = any(histogram.count_between(*bounds) < histogram.row_count for histogram, bounds in histograms)
    if not has_outliers and not rules.unrated_values:
        return events
    return summarize_batches(events.batches.map(_clean_batch, rules).cache())


def _infer_rating_rules(histogram: Histogram, settings: EventSettings) -> CleaningRules:
    """Return the rules for the rating column: its sentinel values, its content and its valid range."""
    decisions = []
    has_strengths = settings.values == "strengths"
    unrated_values = settings.unrated or ()
    if settings.unrated is None and not has_strengths:
        unrated_values = rating_scale.find_unrated_values(histogram)
    rated = _exclude_values(histogram, unrated_values)
    # Setting the threshold `events.liked` implies that the values are ratings.
    if settings.values == "auto" and settings.liked is None and rating_scale.has_count_distribution(rated):
        has_strengths = True
        # 0 is a valid amount, so it is not a sentinel.
        unrated_values = settings.unrated or tuple(value for value in unrated_values if value != 0)
        decisions.append(
            "the rating column holds amounts, such as play counts: every value above 0 is positive, and a larger one "
            "is stronger (events.values=ratings overrides)"
        )
    if settings.unrated is None:
        decisions += [
            f"the rating {value:g} is outside the rating scale: it marks an event with no rating "
            "(events.unrated=[] overrides)"
            for value in unrated_values
        ]
    rating_range = UNBOUNDED
    if rated.row_count and not has_strengths and "ratings" in settings.outliers:
        rating_range = rating_scale.find_rating_range(rated)
    return CleaningRules(
        unrated_values=unrated_values,
        has_strengths=has_strengths,
        rating_range=rating_range,
        decisions=tuple(decisions),
    )


def _exclude_values(histogram: Histogram, values: tuple[float, ...]) -> Histogram:
    return histogram.select(~np.isin(histogram.values, quantize_ratings(np.array(values))))


def _add_time_rules(rules: CleaningRules, days: Histogram) -> CleaningRules:
    """Return `rules` with the valid day range, and with imputation if placeholders are too frequent to drop."""
    rules = replace(rules, day_range=outliers.find_day_range(days))
    placeholder_count = outliers.count_placeholder_times(days)
    if placeholder_count <= days.tail_row_count:
        return rules
    decision = (
        f"{placeholder_count:,} events dated 1970-01-01 or earlier have an unknown time: it is imputed as "
        f"{_format_day(rules.day_range[0])} (events.outliers overrides)"
    )
    return replace(rules, imputes_placeholder_times=True, decisions=(*rules.decisions, decision))


def _clean_batch(batch: FactorizedBatch, rules: CleaningRules) -> FactorizedBatch:
    """Apply `rules` to one batch. A dropped row is counted under its first cause only."""
    entries = batch.entries
    arrays = dict(entries.arrays)
    outliers_by_cause: dict[str, Array] = {}
    if entries.has_ratings:
        arrays[VALUE_KEY] = _mask_unrated(entries.ratings, rules.unrated_values)
        ratings = quantize_ratings(arrays[VALUE_KEY])
        low, high = rules.rating_range
        cause = f"rows with a rating far outside {low:.3g} to {high:.3g} (events.outliers overrides)"
        outliers_by_cause[cause] = (ratings < low) | (ratings > high)
    if entries.has_timestamps:
        first_day, last_day = rules.day_range
        if rules.imputes_placeholder_times:
            is_placeholder = entries.timestamps // SECONDS_PER_DAY <= outliers.LAST_PLACEHOLDER_DAY
            arrays[TIMESTAMP_KEY] = np.where(is_placeholder, first_day * SECONDS_PER_DAY, entries.timestamps)
        days = arrays[TIMESTAMP_KEY] // SECONDS_PER_DAY
        cause = "rows with a time far outside the rest of the log (events.outliers overrides)"
        outliers_by_cause[cause] = (days < first_day) | (days > last_day)

    is_retained = np.ones(len(entries.rows), bool)
    dropped = batch.dropped.copy()
    for cause, is_outlier in outliers_by_cause.items():
        dropped += Counter({cause: int((is_outlier & is_retained).sum())})
        is_retained &= ~is_outlier
    return replace(batch, entries=replace(entries, arrays=arrays), dropped=dropped).select(is_retained)


def _mask_unrated(ratings: Array, unrated_values: tuple[float, ...]) -> Array:
    """Return `ratings` with each of `unrated_values` replaced by NaN."""
    return np.where(np.isin(ratings, np.array(unrated_values, np.float32)), np.float32(np.nan), ratings)


def _format_day(day: float) -> str:
    return (date(1970, 1, 1) + timedelta(day)).isoformat()
