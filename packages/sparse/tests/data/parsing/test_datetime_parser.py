import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloop.sparse.data.arrow_strings import InvalidCellError
from recloop.sparse.data.parsing.datetime_parser import DatetimeParser

FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.000Z",
    "%Y/%m/%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%d-%b-%Y %H:%M:%S",
    "%B %d, %Y %I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%-d/%-m/%y %-H:%M:%S",
]
DATETIMES = st.datetimes(datetime.datetime(1975, 1, 1), datetime.datetime(2060, 1, 1))


@given(st.lists(DATETIMES, min_size=1, max_size=4), st.sampled_from(FORMATS), st.integers(-11, 11))
def test_datetime_parser_with_any_format_returns_unix_seconds(times, time_format, utc_offset):
    times = [time.replace(microsecond=0, tzinfo=datetime.UTC) for time in times]
    expected = [int(time.timestamp()) for time in times]
    timezone = datetime.timezone(datetime.timedelta(hours=utc_offset))
    for cells in (
        [time.strftime(time_format) for time in times],
        [time.astimezone(timezone).strftime("%d %b %Y %H:%M:%S %z") for time in times],
        [time.astimezone(timezone) for time in times],
        [str(seconds * 1000) for seconds in expected],
        [seconds * 10**9 for seconds in expected],
    ):
        actual = DatetimeParser(day_first=True)(pa.array([*cells, None]))
        np.testing.assert_equal(actual, [*expected, np.nan])


def test_date_order_is_inferred_before_default_applies():
    march_4 = DatetimeParser()(pa.array(["20240304"]))[0]
    assert DatetimeParser()(pa.array(["3/4/2024", "3/13/2024"]))[0] == march_4
    day_first_dates = pa.array(["4/3/2024", "13/3/2024"])
    assert DatetimeParser(default_day_first=False)(day_first_dates)[0] == march_4
    assert DatetimeParser(default_day_first=True)(pa.array(["4/3/2024"]))[0] == march_4


def test_ambiguous_date_order_without_default_raises():
    with pytest.raises(InvalidCellError, match="day_first"):
        DatetimeParser()(pa.array(["4/3/2024"]))


@pytest.mark.parametrize(
    "cells", [["13/3/2024", "3/14/2024"], ["2023-02-29"], ["2024-01-01 25:00"], ["soon"]]
)
def test_datetime_parser_with_invalid_date_raises(cells):
    with pytest.raises(InvalidCellError, match="is not a date"):
        DatetimeParser()(pa.array(cells))
