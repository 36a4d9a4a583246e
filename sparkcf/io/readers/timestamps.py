"""Convert a time column of any type to seconds since 1970. A time without a zone is in UTC."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import is_number, is_text
from sparkcf.io.readers.numbers import normalize_text
from sparkcf.io.readers.numeric_times import UNITS_PER_SECOND, convert_numeric_times, to_float_array
from sparkcf.io.readers.text_times import parse_text_times
from sparkcf.io.readers.time_formats import parse_with_format
from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.tables import InputSettings

# The start of the year 1 and the end of the year 9999.
MIN_SECONDS = -62_135_596_800
MAX_SECONDS = 253_402_300_799
MICROSECOND_DECIMALS = 6

# A time of day such as 10:11 or 10 am.
TIME_OF_DAY_PATTERN = r"^\d\d?(:\d\d| ?[ap]m)"
# A number that is neither a recent epoch time nor yyyyMMdd: up to seven digits, as in 101112, or HHmmssSSS.
SHORT_NUMBER_PATTERN = r"^(\d{1,7}|[0-2]\d{8})(\.\d+)?$"
HHMMSS_PATTERN = r"^([01]\d|2[0-3])[0-5]\d[0-5]\d$"
MIN_VALID_HHMMSS_FRACTION = 0.9
SAMPLE_ROW_COUNT = 1000


def parse_times(column: pa.ChunkedArray, settings: InputSettings, description: str) -> Array:
    """Return float64 seconds since 1970: NaN for a missing value, and infinity for a value that is not a time.

    Args:
        column: Timestamps, dates, numbers or text.
        settings: The input settings.
        description: The column's description, for error messages.
    """
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(column.type):
        seconds = to_float_array(column.cast(pa.int64())) / UNITS_PER_SECOND[column.type.unit]
    elif settings.time_format and (is_text(column.type) or is_number(column.type)):
        seconds = parse_with_format(column, settings.time_format)
    elif is_text(column.type):
        seconds = parse_text_times(column, settings, description)
    elif is_number(column.type) or pa.types.is_null(column.type):
        seconds = convert_numeric_times(to_float_array(column), column, settings, description)
    else:
        raise UserError(f"{description} is of type {column.type!s:.60}, and must be a time, a date or a number.")
    # Round to the microsecond, so that an instant is the same float in every input unit.
    whole_seconds = np.floor(np.where(np.isinf(seconds), 0, seconds))
    rounded = whole_seconds + np.round(seconds - whole_seconds, MICROSECOND_DECIMALS)
    return np.where((seconds < MIN_SECONDS) | (seconds > MAX_SECONDS), np.inf, rounded)


def parse_time(text: str, setting_name: str) -> float:
    """Return `text`, the value of the setting or flag `setting_name`, in seconds since 1970."""
    seconds = np.inf
    with suppress(UserError):  # Its advice is about `input.*`, which does not apply here.
        seconds = parse_times(pa.chunked_array([[str(text)]]), InputSettings(), setting_name)[0]
    if not np.isfinite(seconds):
        raise UserError(f"{setting_name} takes a date or a time such as 2026-01-31, not '{text}'.")
    return float(seconds)


def combine_date_and_time(
    dates: pa.ChunkedArray, times: pa.ChunkedArray, settings: InputSettings, description: str
) -> Array | None:
    """Return seconds since 1970 as `parse_times` does, or None if `times` does not hold times of day.

    `times` holds times of day if most of its first values are clock times such as `10:11`, or short numbers.

    Args:
        dates: The date column. A value that has its own time of day is used alone.
        times: The time column, such as `10:11:12` or `101112`.
        settings: The input settings. `time_format` applies to the date and the time, joined by a space.
        description: The time column's description, for error messages.
    """
    if not (is_text(times.type) or is_number(times.type) or pa.types.is_time(times.type)):
        return None
    sample = normalize_text(times.drop_null().slice(0, SAMPLE_ROW_COUNT).cast(pa.string()).combine_chunks())
    has_times_of_day = _compute_match_fraction(sample, TIME_OF_DAY_PATTERN) > 0.5
    has_short_numbers = _compute_match_fraction(sample, SHORT_NUMBER_PATTERN) > 0.5 and not settings.time_unit
    if not has_times_of_day and not has_short_numbers:
        return None
    time_texts = pc.utf8_trim_whitespace(times.cast(pa.string()))
    if settings.time_format and re.search("%[HIT]", settings.time_format):
        if has_short_numbers and (directives := re.search(" ((?:%[HMS])+)$", settings.time_format)):
            # A number has lost its leading zeros. Each directive has two characters, and stands for two digits.
            time_texts = pc.utf8_lpad(time_texts, len(directives[1]), "0")
        return parse_times(pc.binary_join_element_wise(dates.cast(pa.string()), time_texts, " "), settings, description)
    if has_short_numbers:
        time_texts = _pad_to_hhmmss(time_texts, f"{description} has '{sample[0]}'")
    offsets = parse_times(pc.binary_join_element_wise("1970-01-01", time_texts, " "), InputSettings(), description)
    date_seconds = parse_times(dates, settings, description)
    has_own_time = np.nan_to_num(date_seconds, posinf=0) % SECONDS_PER_DAY != 0
    return np.where(has_own_time, date_seconds, date_seconds + offsets)


def _pad_to_hhmmss(time_texts: pa.ChunkedArray, error_prefix: str) -> pa.ChunkedArray:
    """Restore the leading zeros of numeric times of day. Raise UserError if they may be something else."""
    time_texts = pc.replace_substring_regex(time_texts, r"\.0$", "")
    # Without a value of five digits, HHMMSS is indistinguishable from HHMM or a duration.
    has_hours = _compute_match_fraction(time_texts, r"^\d{5,6}$") > 0
    time_texts = pc.utf8_lpad(time_texts, len("HHMMSS"), "0")
    if not has_hours or _compute_match_fraction(time_texts, HHMMSS_PATTERN) < MIN_VALID_HHMMSS_FRACTION:
        raise UserError(
            f"{error_prefix} beside a date column, which may be a time of day, a duration or seconds since 1970: "
            "set columns.timestamp to the column to use, or input.time_format to a pattern for both."
        )
    return time_texts


def _compute_match_fraction(texts: pa.Array | pa.ChunkedArray, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0.0
