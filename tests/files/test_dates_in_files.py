"""Dates count days since 1970-01-01 and durations are in days, however a file writes them."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import betahat as bh


def days(*dates):
    return [(pd.Timestamp(date) - pd.Timestamp(0)) / pd.Timedelta(days=1) for date in dates]


def column(data):
    return bh.lm("y ~ 0 + x", data).design_matrix().x.tolist()


@pytest.fixture
def write(tmp_path):
    def write(cells, name="data.csv"):
        pd.DataFrame({"x": cells, "y": np.arange(len(cells))}).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "cells",
    [
        ["1999/10", "2000/01"],
        ["1999m10", "2000m1"],
        ["10/1999", "01/2000"],
        ["October 1999", "JAN 2000"],
        ["1999Q4", "2000Q1"],
        ["Q4 1999", "Q1 2000"],
    ],
)
def test_a_month_or_quarter_is_its_first_day(cells, write):
    assert column(write(cells)) == days("1999-10-01", "2000-01-01")


@pytest.mark.parametrize("cells", [["2009-10", "2010-11", "2011-12"], ["2019-1", "2019-2", "2020-1"]])
def test_seasons_and_terms_are_not_months(cells, write):
    assert bh.lm("y ~ x", write(cells * 2)).rank == 3


def test_times_and_durations(write):
    cells = ["6:00 AM", "12:00 am", "6:00 p.m.", "30:00:00", "-1:30", "2 days 06:00:00", "-1 days +18:00:00"]
    assert column(write(cells)) == [0.25, 0, 0.75, 1.25, -1 / 16, 2.25, -0.25]


def test_zones_are_undone(write):
    cells = ["2024-03-01T06:00:00+06:00", "2024-03-01 12:00", "2024-03-01T18:00:00.000Z"]
    assert column(write(cells)) == days("2024-03-01", "2024-03-01 12:00", "2024-03-01 18:00")


@pytest.mark.filterwarnings("ignore:The two-digit years")
@pytest.mark.parametrize("cells", [["31.01.31", "29.02.64"], ["1/31/31", "2/29/64"], ["31-Jan-31", "29-Feb-64"]])
def test_a_two_digit_year_that_may_be_past_or_future_needs_its_century(cells, write):
    path = write(cells)
    with pytest.raises(bh.DataError, match=r"may be 19.. or 20.*first_year"):
        column(path)
    assert column(bh.read(path, first_year=1930)) == days("1931-01-31", "1964-02-29")
    assert column(bh.read(path, first_year=2000)) == days("2031-01-31", "2064-02-29")


def test_recent_two_digit_years_are_read_with_a_warning(write):
    with pytest.warns(bh.BetahatWarning, match="between 1969 and this year"):
        assert column(write(["1/31/69", "2/1/24"])) == days("1969-01-31", "2024-02-01")


@pytest.mark.parametrize(("last", "first"), [("13/02/2024", "2024-02-01"), ("02/13/2024", "2024-01-02")])
def test_any_row_of_any_file_settles_day_and_month(last, first, write, tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 3000)
    assert column(write(["01/02/2024"] * 2000 + [last]))[0] == days(first)[0]
    write(["01/01/2024"], "part0.csv"), write(["01/02/2024"], "part1.csv"), write([last], "part2.csv")
    assert column(tmp_path / "part*.csv") == days("2024-01-01", first, "2024-02-13")


def test_dates_that_agree_at_first_are_still_in_doubt(write):
    with pytest.raises(bh.DataError, match="'03/04/2024', where the day may come first"):
        column(write(["01/01/2024"] * 600 + ["03/04/2024"]))


@pytest.mark.parametrize(
    ("form", "cell"), [("%Y%m%d", "20240131"), ("%d|%m|%Y %H:%M:%S.%f", "31|01|2024 00:00:00.000")]
)
def test_a_given_format(form, cell, write):
    assert column(bh.read(write([cell] * 2), date_format=form)) == days("2024-01-31") * 2


SPSS_NEW_YEAR = (pd.Timestamp("2024-01-01").toordinal() - pd.Timestamp("1582-10-14").toordinal()) * 86400


@pytest.mark.parametrize(
    ("suffix", "form", "value", "expected"),
    [
        ("dta", "%tdMonth_dd,_CCYY", 23376, "2024-01-01"),
        ("dta", "%-td", -1, "1959-12-31"),
        ("dta", "%tcCCYY.NN.DD_HH:MM", 23376.5 * 86400e3, "2024-01-01 12:00"),
        ("dta", "%tw", 64 * 52 + 2, "2024-01-15"),
        ("dta", "%tm", -1, "1959-12-01"),
        ("dta", "%tq", 64 * 4 + 1, "2024-04-01"),
        ("dta", "%th", 129, "2024-07-01"),
        ("dta", "%ty", 2024, "2024-01-01"),
        ("dta", "%tcHH:MM", 1.25 * 86400e3, 1.25),
        ("dta", "%9.0g", 23376, 23376),
        *(("sav", form, SPSS_NEW_YEAR, "2024-01-01") for form in ("MOYR8", "QYR8", "WKYR10", "EDATE10", "DATETIME20")),
        *(("sav", form, 2.5 * 86400, 2.5) for form in ("TIME11.2", "DTIME11", "MTIME8")),
        ("sav", "DOLLAR8", 86400, 86400),
        *(("xpt", form, 23376, "2024-01-01") for form in ("YYQ6", "WORDDATE18", "E8601DA10", "YYMMDDN8", "DATE9")),
        *(("xpt", form, 23376 * 86400, "2024-01-01") for form in ("DTDATE9", "E8601DZ20", "DATETIME22.3")),
        ("xpt", "HHMM5", 1.5 * 86400, 1.5),
        ("xpt", "DAYS3", 12, 12),
    ],
)
def test_the_time_formats_of_stata_spss_and_sas(suffix, form, value, expected, tmp_path):
    write = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}[suffix]
    table = pd.DataFrame({"x": [value, np.nan, value], "y": [1.0, 2, 3]})
    write(table, path := tmp_path / f"data.{suffix}", variable_format={"x": form})
    assert column(path) == (days(expected) if isinstance(expected, str) else [expected]) * 2
