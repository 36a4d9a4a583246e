"""Convert times in common text notations to seconds since 1970, without a format.

Arrow's cast parses ISO 8601. The other notations use regular expressions, because `pyarrow.compute.strptime` rejects
fractional seconds, 24:00, leap seconds, `Sept` and one-digit UTC offsets, and reads `14.11.23` with `%Y` as year 23.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import factorize, to_numpy_mask
from sparkcf.io.readers.numbers import is_missing_marker, normalize_text, parse_numbers, try_cast
from sparkcf.io.readers.numeric_times import (
    SECONDS_PER_HOUR,
    SECONDS_PER_MINUTE,
    UNITS_PER_SECOND,
    compute_finite_range,
    compute_midnights,
    convert_numeric_times,
    to_float_array,
)
from sparkcf.kernels.arrays import Array
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.tables import InputSettings

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Two-digit years from this one on are in the 20th century.
PIVOT_YEAR = 70
# The spreadsheet serial numbers of 1982 to 2064.
MIN_SPREADSHEET_DAY = 30_000
MAX_SPREADSHEET_DAY = 60_000

NUMBER_PATTERN = r"^-?\d+([.,]\d+)?(e[-+]?\d+)?$"
MONTH_NAME_PATTERN = rf"(?P<month>{'|'.join(MONTH_NAMES)})[a-z]*\.?"
YEAR_PATTERN = r"(?:(?P<year>\d{4})|(?P<short_year>\d\d))"
# An optional time of day, then an optional UTC offset.
TIME_PATTERN = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?:[:.]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?P<meridiem>[ap]m)?)?"
    r" ?(?:z|utc|gmt)? ?(?:(?P<offset_sign>[-+])(?P<offset_hour>\d\d?):?(?P<offset_minute>\d\d)?)?"
)
# The only date notation in which either the day or the month may be first.
AMBIGUOUS_DATE_PATTERN = r"(?P<day>\d\d?)[-/](?P<month>\d\d?)(?:[-/](?P<year>\d{4})|/(?P<short_year>\d\d))"
DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{YEAR_PATTERN}",
    rf"(?:[a-z]+,? )?(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /]?{MONTH_NAME_PATTERN}[- /,]*{YEAR_PATTERN}",
    rf"(?:[a-z]+,? )?{MONTH_NAME_PATTERN} (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{{4}})",
    AMBIGUOUS_DATE_PATTERN,
)
# Substitutions that reduce other notations to those of DATE_PATTERNS and TIME_PATTERN.
NOTATION_REWRITES = (
    # Apache's access log: [27/Jan/2024:15:21:26 -0700]
    (r"^\[?(\d\d/[a-z]{3}/\d{4}):([^\]]*)\]?$", r"\1 \2"),
    # C's ctime, with the year last: Sat Jan 27 15:21:26 -0700 2024
    (r"^((?:[a-z]+,? )?[a-z]+) +(\d\d?) (\d\d?:.*) (\d{4})$", r"\1 \2 \4 \3"),
    # A zone name after its offset, as in Go, JavaScript and Java: +0000 UTC
    (r"(:[\d.,]+ ?(?:gmt|utc)?(?:[-+]\d\d:?\d\d|z))(?: [a-z]{3,5}| [-+]\d+| \(.*\)|\[.*\])(?: m=.*)?$", r"\1"),
)
# In hours. Abbreviations that denote several zones, such as CST and IST, are absent.
ZONE_OFFSETS = {"pst": -8, "pdt": -7, "mst": -7, "mdt": -6, "cdt": -5, "est": -5, "edt": -4, "cet": 1, "cest": 2}


def parse_text_times(column: pa.ChunkedArray, settings: InputSettings, description: str) -> Array:
    """Return seconds since 1970: NaN for a missing value, and infinity for a value that is not a time.

    Args:
        column: Text, in any mix of notations.
        settings: The input settings, for `date_order`, `time_unit` and `decimal`.
        description: The column's description, for error messages.
    """
    for zone in (None, "UTC"):
        timestamps = try_cast(column, pa.timestamp("us", zone))
        if timestamps is not None:
            return to_float_array(timestamps.cast(pa.int64())) / UNITS_PER_SECOND["us"]
    numbers = try_cast(column, pa.float64())
    if numbers is not None:
        return _convert_numeric_text(numbers.to_numpy(), column, settings, description)

    distinct_texts, codes = factorize(column.fill_null(""))
    texts = normalize_text(distinct_texts)
    seconds = np.where(to_numpy_mask(is_missing_marker(texts)), np.nan, np.inf)
    is_numeric = to_numpy_mask(pc.match_substring_regex(texts, NUMBER_PATTERN))
    numeric_texts = pa.chunked_array([texts.filter(is_numeric)])
    numeric_values = parse_numbers(numeric_texts, settings, description)
    seconds[is_numeric] = _convert_numeric_text(numeric_values, numeric_texts, settings, description)

    texts = _normalize_notation(texts)
    for date_pattern in DATE_PATTERNS:
        unparsed_indices = np.flatnonzero(np.isinf(seconds))
        matches = pc.extract_regex(texts.take(unparsed_indices), f"^{date_pattern}{TIME_PATTERN}$")
        matched_indices = unparsed_indices[to_numpy_mask(matches.is_valid())]
        if not len(matched_indices):
            continue
        matches = matches.drop_null()
        day = _parse_field(matches, "day")
        month = _parse_month(matches)
        error_prefix = f"{description} has '{texts[matched_indices[0]]}'"
        if date_pattern == AMBIGUOUS_DATE_PATTERN and _is_month_first(day, month, settings, error_prefix):
            midnights = compute_midnights(_parse_year(matches), month=day, day=month)
        else:
            midnights = compute_midnights(_parse_year(matches), month, day)
        seconds[matched_indices] = _add_time_of_day(midnights, matches)
    return seconds[codes]


def _convert_numeric_text(numbers: Array, texts: pa.ChunkedArray, settings: InputSettings, description: str) -> Array:
    """Convert numbers that were parsed from `texts`, unless they may be spreadsheet serial dates."""
    minimum, maximum = compute_finite_range(numbers)
    if not settings.time_unit and minimum > MIN_SPREADSHEET_DAY and maximum < MAX_SPREADSHEET_DAY:
        raise UserError(
            f"{description} has {minimum:g}, which may be a spreadsheet serial date: set input.time_unit to days or s."
        )
    return convert_numeric_times(numbers, texts, settings, description)


def _normalize_notation(texts: pa.Array) -> pa.Array:
    for pattern, replacement in NOTATION_REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    for zone, offset in ZONE_OFFSETS.items():
        if pc.any(pc.ends_with(texts, f" {zone}")).as_py():
            texts = pc.replace_substring(texts, f" {zone}", f" {offset:+03d}00")
    return texts


def _parse_field(matches: pa.StructArray, name: str) -> Array:
    """Return the group `name` as floats, with 0 where it is empty or the pattern lacks it."""
    if matches.type.get_field_index(name) < 0:
        return np.zeros(len(matches))
    texts = pc.replace_substring(matches.field(name), ",", ".")
    return pc.utf8_lpad(texts, 1, "0").cast(pa.float64()).to_numpy()


def _match_field(matches: pa.StructArray, name: str, text: str) -> Array:
    return to_numpy_mask(pc.equal(matches.field(name), text))


def _parse_month(matches: pa.StructArray) -> Array:
    texts = matches.field("month")
    if texts[0].as_py() in MONTH_NAMES:
        return pc.index_in(texts, pa.array(MONTH_NAMES)).to_numpy() + 1.0
    return _parse_field(matches, "month")


def _parse_year(matches: pa.StructArray) -> Array:
    short_year = _parse_field(matches, "short_year")
    expanded_year = short_year + np.where(short_year < PIVOT_YEAR, 2000, 1900)
    return np.where(_match_field(matches, "year", ""), expanded_year, _parse_field(matches, "year"))


def _add_time_of_day(midnights: Array, matches: pa.StructArray) -> Array:
    """Add the time of day to `midnights`, and subtract the UTC offset. An invalid time gives infinity."""
    hour = _parse_field(matches, "hour")
    minute = _parse_field(matches, "minute")
    second = _parse_field(matches, "second")
    is_24_hour = _match_field(matches, "meridiem", "") | (hour > 12)
    hour = np.where(is_24_hour, hour, hour % 12 + np.where(_match_field(matches, "meridiem", "pm"), 12, 0))
    offset = _parse_field(matches, "offset_hour") * SECONDS_PER_HOUR
    offset += _parse_field(matches, "offset_minute") * SECONDS_PER_MINUTE
    offset *= np.where(_match_field(matches, "offset_sign", "-"), -1, 1)
    seconds = midnights + hour * SECONDS_PER_HOUR + minute * SECONDS_PER_MINUTE + second - offset
    is_end_of_day = (hour == 24) & (minute == 0) & (second == 0)
    is_valid = ((hour < 24) | is_end_of_day) & (minute < 60) & (second < 61) & (abs(offset) < SECONDS_PER_DAY)
    return np.where(is_valid, seconds, np.inf)


def _is_month_first(first_fields: Array, second_fields: Array, settings: InputSettings, error_prefix: str) -> bool:
    """Return whether the month precedes the day, from `input.date_order` or from the field that exceeds 12."""
    if settings.date_order:
        return settings.date_order == "month-first"
    is_day_first = first_fields.max() > 12
    is_month_first = second_fields.max() > 12
    if is_day_first == is_month_first and (first_fields != second_fields).any():
        raise UserError(
            f"{error_prefix}, and its dates do not show whether the day or the month is first: set input.date_order."
        )
    return bool(is_month_first)
