"""Dates count in their series' own period."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from betahat.data.columns import Dates
from betahat.data.convert import to_column
from betahat.data.opening import open_source
from betahat.data.periods import series_period

KEPT = np.array([0, 1, 2, 4, 5, 9, 10, 11, 25, 26, 39])


@pytest.mark.parametrize("zone", [None, "Europe/London", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize(
    ("frequency", "name"),
    [
        *[("D", "day"), ("8D", "8 days"), ("W", "week"), ("2W", "2 weeks"), ("4W", "4 weeks"), ("h", "3600 seconds")],
        *[("MS", "month"), ("ME", "month"), ("BME", "month"), ("WOM-1FRI", "month"), ("4MS", "4 months")],
        *[("QS", "quarter"), ("QE-NOV", "quarter"), ("2QS", "2 quarters"), ("YS", "year"), ("BYE", "year")],
    ],
)
def test_a_skipped_period_stays_a_gap(frequency, name, zone):
    dates = pd.date_range("1999-11-01", periods=40, freq=frequency, tz=zone)[KEPT[::-1]]
    period = series_period(days := to_column(dates, "t"))
    numbers = period.numbers(days)
    assert str(period) == name
    assert list(numbers - numbers.min()) == list(KEPT[::-1])


def test_each_series_may_keep_its_own_dates():
    dates = pd.to_datetime(["2001-03-31", "2002-03-31", "2005-03-31", "2001-04-30", "2002-04-30"])
    period = series_period(days := to_column(dates, "t"), np.array([0, 0, 0, 1, 1]))
    numbers = period.numbers(days)
    assert (str(period), list(numbers - numbers[0])) == ("year", [0, 1, 4, 0, 1])


def test_every_source_tells_dates_from_numbers(tmp_path):
    frame = pd.DataFrame({"t": pd.date_range("2001-01-01", periods=5), "x": np.arange(5.0)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, pl.from_pandas(frame).lazy(), [tmp_path / "a.csv"] * 2, tmp_path / "a.parquet"):
        columns = open_source(data).load(["t", "x"]).chunk(["t", "x"]).slice(1, 3).columns
        assert isinstance(columns["t"], Dates) and not isinstance(columns["x"], Dates)
        assert type(columns["t"] + 1) is np.ndarray
