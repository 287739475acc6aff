"""Parser for date and time columns. Results are Unix seconds, and naive times are taken as UTC."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.sparse.data.arrow_strings import InvalidCellError, get_byte_lengths, match_regex
from recloop.sparse.data.parsing.column_parsers import map_distinct_values
from recloop.sparse.data.parsing.number_parser import normalize_numeric_text

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTH_NAMES)})[a-z]*\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME_OF_DAY = (
    r"(?:(?:[ t,]+|,? at )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<meridiem>[ap])?(?:\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
_AMBIGUOUS_DATE = r"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]" + _YEAR  # or month first
_DATE_FORMATS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"{_DAY}\.?[-/ ](?P<month>{_MONTH}),?[-/ ]{_YEAR}",
    rf"(?P<month>{_MONTH}) {_DAY},? {_YEAR}",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\." + _YEAR,
    _AMBIGUOUS_DATE,
)
# An optional weekday name, the date, and an optional time of day.
_DATETIME_PATTERNS = {
    date_format: rf"^(?:[a-z]{{3,9}},? )??{date_format}{_TIME_OF_DAY}"
    for date_format in _DATE_FORMATS
}
_SECONDS_PER_DAY = 86_400
# Spreadsheet serial dates count days since 1899-12-30.
_SERIAL_DATE_1970 = 25_569
_SERIAL_DATE_1990 = 32_874
_SERIAL_DATE_2050 = 54_789


def match_datetimes(text: pa.StringArray) -> NDArray[np.bool_]:
    """Return a mask of the values that have one of the supported date formats."""
    lowercase = pc.utf8_lower(text)
    masks = [match_regex(lowercase, pattern) for pattern in _DATETIME_PATTERNS.values()]
    return np.any(masks, axis=0)


def _convert_dates_to_seconds(
    year: NDArray[np.int64], month: NDArray[np.int64], day: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the Unix time of each date's midnight, or NaN for an invalid date."""
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    month_start = months.astype("datetime64[D]").astype(np.int64)
    next_month_start = (months + np.timedelta64(1, "M")).astype("datetime64[D]").astype(np.int64)
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (month_start + day <= next_month_start)
    return np.where(is_valid, (month_start + day - 1.0) * _SECONDS_PER_DAY, np.nan)


def convert_numeric_timestamps(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert numeric timestamps to Unix seconds.

    The magnitude selects the unit: s, ms, us, ns, YYYYMMDD or a spreadsheet serial date.
    """
    magnitude = np.abs(values)
    unit_exponent = (magnitude >= 1e11) * 1 + (magnitude >= 1e14) + (magnitude >= 1e17)
    seconds = values / 1000.0**unit_exponent
    is_serial = (values >= _SERIAL_DATE_1990) & (values < _SERIAL_DATE_2050)
    seconds[is_serial] = np.round((values[is_serial] - _SERIAL_DATE_1970) * _SECONDS_PER_DAY)
    is_compact = (values >= 19_00_01_01) & (values <= 21_00_12_31)
    if is_compact.any():
        digits = values[is_compact].astype(np.int64)
        dates = _convert_dates_to_seconds(digits // 10_000, digits // 100 % 100, digits % 100)
        seconds[is_compact] = np.where(np.isnan(dates), seconds[is_compact], dates)
    return np.floor(np.where(np.isinf(seconds), np.nan, seconds))


def _parse_group(groups: pa.StructArray, name: str) -> NDArray[np.int64]:
    """Return a regex group as integers. A month name becomes 1 to 12, and an empty group 0."""
    text = pc.replace_substring(pc.struct_field(groups, name), ",", ".")
    months = pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), pa.array(("", *_MONTH_NAMES)))
    digits = pc.if_else(months.is_valid(), months.cast(pa.string()), text)
    return digits.cast(pa.float64()).to_numpy().astype(np.int64)


def _parse_time_of_day(groups: pa.StructArray) -> NDArray[np.float64]:
    """Return the seconds since midnight UTC, or NaN for an invalid time."""
    hour, minute, second = (_parse_group(groups, name) for name in ("hour", "minute", "second"))
    meridiem = np.array(pc.struct_field(groups, "meridiem").to_pylist())
    is_valid = (hour <= np.where(meridiem == "", 24, 12)) & (minute < 60) & (second <= 60)
    hour = np.where(meridiem == "", hour, hour % 12 + 12 * (meridiem == "p"))
    sign = np.array(pc.struct_field(groups, "sign").to_pylist())
    offset = (_parse_group(groups, "zone_hours") * 60 + _parse_group(groups, "zone_minutes")) * 60
    utc_offset = np.where(sign == "-", -offset, offset)
    return np.where(is_valid, hour * 3600 + minute * 60 + second - utc_offset, np.nan)


def infer_date_order(text: pa.StringArray) -> tuple[bool, bool | None]:
    """Inspect the dates like 3/4/2024 in `text`.

    Returns:
        Whether the order affects any date, and `day_first`, which is None if no field exceeds 12.
    """
    groups = pc.extract_regex(pc.utf8_lower(text), _DATETIME_PATTERNS[_AMBIGUOUS_DATE]).drop_null()
    first = _parse_group(groups, "day")
    second = _parse_group(groups, "month")
    is_order_dependent = bool((first != second).any())
    if (first > 12).any():
        return is_order_dependent, True
    if (second > 12).any():
        return is_order_dependent, False
    return is_order_dependent, None


class DatetimeParser:
    """Parses one column of one file as Unix seconds, with NaN for missing values.

    Args:
        day_first: Whether the day precedes the month in dates like 3/4/2024. If None, the first
            such dates determine it.
        default_day_first: The order to assume if those dates are ambiguous.
    """

    def __init__(
        self, day_first: bool | None = None, default_day_first: bool | None = None
    ) -> None:
        self._day_first = day_first
        self._default_day_first = default_day_first

    def __call__(self, column: pa.Array) -> NDArray[np.float64]:
        if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
            timezone = getattr(column.type, "tz", None)
            microseconds = column.cast(pa.timestamp("us", timezone), safe=False).cast(pa.int64())
            return np.floor(microseconds.to_numpy(zero_copy_only=False) / 1e6)
        for data_type in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                converted = column.cast(data_type, safe=False)
            except pa.ArrowException:
                continue
            if data_type == pa.float64():
                return convert_numeric_timestamps(converted.to_numpy(zero_copy_only=False))
            return self(converted)
        return map_distinct_values(column, self._parse_text)

    def _parse_text(self, cells: pa.StringArray) -> NDArray[np.float64]:
        text = normalize_numeric_text(pc.replace_substring_regex(cells, r"[\s\x{202f}]+", " "))
        seconds = np.full(len(text), np.nan)
        is_numeric = match_regex(text, r"^-?\d+(\.\d+)?$")
        timestamps = text.filter(is_numeric).cast(pa.float64()).to_numpy()
        seconds[is_numeric] = convert_numeric_timestamps(timestamps)
        for date_format, pattern in _DATETIME_PATTERNS.items():
            groups = pc.extract_regex(text, pattern)
            is_match = groups.is_valid().to_numpy(zero_copy_only=False)
            if not is_match.any():
                continue
            groups = groups.drop_null()
            year, month, day = (_parse_group(groups, name) for name in ("year", "month", "day"))
            if date_format == _AMBIGUOUS_DATE and not self._resolve_day_first(text, is_match):
                month, day = day, month
            year += np.where(year < 100, np.where(year < 69, 2000, 1900), 0)  # as strptime's %y
            midnight = _convert_dates_to_seconds(year, month, day)
            seconds[is_match] = midnight + _parse_time_of_day(groups)
        is_invalid = np.isnan(seconds) & (get_byte_lengths(text) > 0)
        if is_invalid.any():
            index = int(is_invalid.argmax())
            message = f"{cells[index].as_py()!r} is not a date or a time in this column's format"
            raise InvalidCellError(index, message)
        return seconds

    def _resolve_day_first(self, text: pa.StringArray, is_match: NDArray[np.bool_]) -> bool:
        if self._day_first is None:
            is_order_dependent, day_first = infer_date_order(text)
            self._day_first = self._default_day_first if day_first is None else day_first
            if is_order_dependent and self._day_first is None:
                index = int(is_match.argmax())
                raise InvalidCellError(
                    index,
                    f"{text[index].as_py()!r} has an ambiguous order of day and month; "
                    "set data.day_first to true or false",
                )
        return bool(self._day_first)


def parse_sort_keys(column: pa.Array, datetime_parser: DatetimeParser) -> NDArray[np.float64]:
    """Return numbers unconverted, since they may count steps or days, and parse others as times."""
    with contextlib.suppress(pa.ArrowException):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return datetime_parser(column)
