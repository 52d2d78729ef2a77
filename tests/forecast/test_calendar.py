import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from covary.forecast.calendar import Calendar
from covary.forecast.times import read_times


@pytest.mark.parametrize(
    "frequency",
    [
        "MS",
        "ME",
        "QE",
        "YS",
        "W",
        "D",
        "B",
        "h",
        "bh",
        "15min",
        "2MS",
        "6W",
        "45D",
        "BME",
        "BMS",
        "SMS",
        "SME",
    ],
)
@given(day=st.integers(0, 800), gap=st.integers(3, 50))
def test_the_future_is_that_of_pandas(frequency, day, gap):
    times = pd.date_range(
        pd.Timestamp("2019-01-01") + pd.Timedelta(days=day), periods=165, freq=frequency
    )
    past = read_times(times[:150].delete([gap, gap + 1]))[0]
    calendar = Calendar.of(past)
    assert_array_equal(calendar.times(np.arange(1, 16)), times[150:])
    assert_allclose(calendar.steps(read_times(times)[0]), np.arange(-149, 16))


def test_a_stray_saturday_leaves_a_weekday_calendar():
    times = pd.bdate_range("2022-01-03", periods=250).insert(0, pd.Timestamp("2022-03-05"))
    assert str(Calendar.of(read_times(times)[0])) == "1 day, 5 times a week"


def test_working_hours_keep_to_the_local_clock():
    times = pd.date_range("2023-02-06 09:00", periods=240, freq="bh", tz="America/New_York")
    calendar = Calendar.of(*read_times(times[:200]))
    assert_array_equal(calendar.times(np.arange(1, 41)), times[200:].tz_convert(None))


def test_dates_written_with_offsets_are_local_dates():
    times = pd.date_range("2018-01-01", periods=20, freq="MS", tz="Europe/Berlin")
    assert_array_equal(read_times(list(times.astype(str)))[0], times.tz_localize(None))


def test_a_daily_series_keeps_its_local_hour_over_a_clock_change():
    times = pd.date_range("2021-03-20 09:00", periods=20, freq="D", tz="Europe/London")
    calendar = Calendar.of(*read_times(times))
    assert str(calendar.times(np.array([1]))[0]).startswith("2021-04-09T09:00")


@pytest.mark.parametrize(
    "times",
    [
        ["2021-01", "2021-02", "2021-03"],
        ["Jan 2021", "Feb 2021", "Mar 2021"],
        pd.period_range("2021-01", periods=3, freq="M"),
        list(np.arange("2021-01", "2021-04", dtype="datetime64[M]")),
        pd.DataFrame({"t": pd.date_range("2021-01", periods=3, freq="MS").date}),
    ],
)
def test_times_come_in_many_forms(times):
    assert_array_equal(read_times(times)[0], np.arange("2021-01", "2021-04", dtype="datetime64[M]"))
