"""Convert numeric times to seconds since 1970: epoch times, spreadsheet serial dates, and dates such as 20260131."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.readers.time_formats import parse_with_format
from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.tables import InputSettings

SECONDS_PER_HOUR = 3600
SECONDS_PER_MINUTE = 60
UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The magnitudes from which an epoch time is in milliseconds, microseconds and nanoseconds.
UNIT_THRESHOLDS = (1e11, 1e14, 1e17)
# The spreadsheet serial number of 1970-01-01.
SPREADSHEET_EPOCH_DAY = 25_569

# The digit counts of yyyyMM, yyyyMMdd, and so on to nanoseconds.
COMPACT_DIGIT_COUNTS = (6, 8, 10, 12, 14, 15, 16, 17, 18, 20, 23)
MONTH_DIGIT_COUNT = len("yyyyMM")
SECOND_DIGIT_COUNT = len("yyyyMMddHHmmss")
COMPACT_YEARS = range(1900, 2100)

# Compact dates whose field order is unknown, with the range in which they are implausible as epoch times.
AMBIGUOUS_FORMATS = (
    ("%y%m%d", 1e5, 1e6),
    ("%d%m%Y", 1e6, 3.2e7),
    ("%m%d%Y", 1e6, 1.3e7),
    ("%y%m%d%H", 1e7, 1e8),
    ("%y%m%d%H%M", 2.1e9, 1e10),
    ("%y%m%d%H%M%S", 1e11, 4e11),
)
MAX_PLAUSIBLE_SECONDS = 70 * 365 * SECONDS_PER_DAY
MIN_DISTINCT_DATES = 3
SAMPLE_SIZE = 1000


def convert_numeric_times(numbers: Array, column: pa.ChunkedArray, settings: InputSettings, description: str) -> Array:
    """Return seconds since 1970: NaN for a missing value, and infinity for an invalid compact date.

    Args:
        numbers: The values as float64.
        column: The source of `numbers`, which has the digits that a float64 loses.
        settings: The input settings. If `time_unit` is unset, compact dates are tried first, and then epoch times.
        description: The column's description, for error messages.
    """
    if settings.time_unit == "days":
        return np.round((numbers - SPREADSHEET_EPOCH_DAY) * SECONDS_PER_DAY)
    if settings.time_unit:
        return numbers / UNITS_PER_SECOND[settings.time_unit]
    seconds = _try_parse_compact_dates(numbers, column)
    return _convert_epoch_times(numbers, description) if seconds is None else seconds


def compute_finite_range(numbers: Array) -> tuple[float, float]:
    """Return the minimum and the maximum of the finite `numbers`, or zeros if there are none."""
    finite_numbers = numbers[np.isfinite(numbers)]
    return (finite_numbers.min(), finite_numbers.max()) if len(finite_numbers) else (0, 0)


def compute_midnights(year: Array, month: Array, day: Array) -> Array:
    """Return the seconds since 1970 at the start of each `year`, `month` and `day`, or infinity for an invalid date."""
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype(np.int64).astype("timedelta64[D]")
    is_valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(is_valid, days.astype(np.int64) * float(SECONDS_PER_DAY), np.inf)


def to_float_array(column: pa.ChunkedArray) -> Array:
    """Cast `column` to float64, with nulls as NaN."""
    return column.cast(pa.float64(), safe=False).to_numpy()


def _try_parse_compact_dates(numbers: Array, column: pa.ChunkedArray) -> Array | None:
    """Return the seconds if at least half of `numbers` are compact dates of one length, and otherwise None."""
    minimum, maximum = compute_finite_range(numbers)
    for digit_count in COMPACT_DIGIT_COUNTS:
        start, stop = _compute_compact_range(digit_count)
        if maximum >= start and minimum < stop:
            seconds = _parse_compact_dates(numbers, column, digit_count)
            # One 0 or 20260230 must be a bad row, and not turn the dates around it into epoch times.
            if np.isfinite(seconds).sum() >= np.isinf(seconds).sum():
                return seconds
    return None


def _convert_epoch_times(numbers: Array, description: str) -> Array:
    """Convert each number to seconds by the unit that its magnitude implies. Raise UserError if they may be dates."""
    minimum, maximum = compute_finite_range(numbers)
    for time_format, start, stop in AMBIGUOUS_FORMATS:
        if minimum >= start and maximum < stop:
            _reject_ambiguous_dates(numbers, time_format, description)
    if max(-minimum, maximum) < UNIT_THRESHOLDS[0]:
        return numbers
    return numbers / 1000.0 ** np.searchsorted(UNIT_THRESHOLDS, abs(numbers))


def _compute_compact_range(digit_count: int) -> tuple[float, float]:
    """Return the half-open range of the `digit_count`-digit numbers that start with one of `COMPACT_YEARS`."""
    year_scale = 10.0 ** (digit_count - len("yyyy"))
    return COMPACT_YEARS.start * year_scale, COMPACT_YEARS.stop * year_scale


def _parse_compact_dates(numbers: Array, column: pa.ChunkedArray, digit_count: int) -> Array:
    """Parse the first `digit_count` digits of yyyyMMddHHmmssSSS. Return infinity for any other number."""
    start, stop = _compute_compact_range(digit_count)
    is_in_range = (numbers >= start) & (numbers < stop)
    # Scaled to yyyyMMddHHmmss.SSS, so that the fractional part is the fraction of a second.
    scaled = numbers[is_in_range] * 10.0 ** (SECOND_DIGIT_COUNT - digit_count)
    fraction = scaled % 1
    if digit_count > SECOND_DIGIT_COUNT:
        # A float64 rounds the digits after the seconds, so they are read from the original integer or text.
        matches = pc.extract_regex(column.filter(is_in_range).cast(pa.string()), r"^\d{14}(?P<fraction>\d+)$")
        fraction_digits = to_float_array(pc.struct_field(matches, "fraction"))
        exact_fraction = fraction_digits / 10.0 ** (digit_count - SECOND_DIGIT_COUNT)
        fraction = np.where(np.isnan(exact_fraction), fraction, exact_fraction)
    date, time_of_day = np.divmod(np.round(scaled - fraction), 1_000_000)
    day = date % 100
    if digit_count == MONTH_DIGIT_COUNT:
        day += 1
    hour = time_of_day // 10_000
    minute = time_of_day // 100 % 100
    second = time_of_day % 100
    midnights = compute_midnights(date // 10_000, date // 100 % 100, day)
    parsed = midnights + hour * SECONDS_PER_HOUR + minute * SECONDS_PER_MINUTE + second + fraction
    seconds = np.where(np.isnan(numbers), np.nan, np.inf)
    seconds[is_in_range] = np.where((hour <= 24) & (minute < 60) & (second <= 60), parsed, np.inf)
    return seconds


def _reject_ambiguous_dates(numbers: Array, time_format: str, description: str) -> None:
    """Raise UserError if a sample of `numbers` are all dates in `time_format`, such as 240113."""
    sample = numbers[:: max(len(numbers) // SAMPLE_SIZE, 1)]
    sample = np.unique(sample[np.isfinite(sample)]).astype(np.int64)
    seconds = parse_with_format(pa.chunked_array([sample]), time_format)
    is_plausible = (seconds > 0) & (seconds < MAX_PLAUSIBLE_SECONDS)
    if is_plausible.all() and len(np.unique(seconds // SECONDS_PER_DAY)) >= MIN_DISTINCT_DATES:
        raise UserError(
            f"{description} has {sample[0]}, which may be a date or a time since 1970: "
            f"set input.time_format to a pattern such as {time_format}, or set input.time_unit."
        )
