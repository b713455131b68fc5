"""Parquet, Feather, spreadsheets, and the files of Stata, SPSS and SAS."""

import datetime as dt
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from pyarrow import feather

import betahat as bh

FORMULA = "y ~ g + x + day"


@pytest.fixture
def table(rng):
    table = pd.DataFrame(
        {
            "g": rng.choice(["low", "mid", "high"], 60),
            "x": rng.normal(size=60) * 1e-11,
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, 60), "D"),
            "y": rng.normal(size=60),
        }
    )
    table.loc[4, "x"], table.loc[9, "g"] = np.nan, None
    return table


def assert_same(fit, expected):
    assert fit.nobs == expected.nobs
    pd.testing.assert_frame_equal(fit.table(), expected.table(), rtol=1e-10, atol=0)


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for place, row in enumerate(rows):
                sheet.write_row(place, 0, row)
    return path


WRITERS = {
    "parquet": lambda table, path: table.to_parquet(path),
    "feather": lambda table, path: table.to_feather(path, chunksize=25),
    "xlsx": lambda table, path: table.to_excel(path, engine="xlsxwriter", startrow=3, startcol=1),
    "dta": lambda table, path: table.to_stata(path, write_index=False),
    "sav": lambda table, path: pyreadstat.write_sav(table, path),
    "xpt": lambda table, path: pyreadstat.write_xport(table, path),
    "xls": lambda table, path: table.to_csv(path, sep="\t"),  # as many web sites export
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_format_gives_the_frames_result(suffix, table, tmp_path):
    WRITERS[suffix](table.rename(columns={"x": "X"}), path := tmp_path / f"data.{suffix}")
    fit = bh.lm(FORMULA, path)
    assert_same(fit, bh.lm(FORMULA, table))
    assert_same(pickle.loads(pickle.dumps(fit)).robust(cluster="day"), fit.robust(cluster="day"))


@pytest.mark.parametrize("suffix", ["parquet", "feather", "xlsx", "dta", "sav"])
def test_a_damaged_file_is_an_error(suffix, table, tmp_path):
    WRITERS[suffix](table, path := tmp_path / f"data.{suffix}")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(bh.DataError, match=f"Cannot read data.{suffix}"):
        bh.lm(FORMULA, path)


@pytest.mark.parametrize("suffix", ["parquet", "dta", "sav"])
def test_batches_give_the_same(suffix, table, tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", 0)
    monkeypatch.setattr("betahat.data.streaming._BATCH_VALUES", 1)
    monkeypatch.setattr("betahat.data.streaming._LEAST_BATCH_ROWS", 10)
    WRITERS[suffix](table, path := tmp_path / f"data.{suffix}")
    assert_same(bh.lm(FORMULA, path).robust(), bh.lm(FORMULA, table).robust())


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize("ordered", [False, True])
def test_categories_and_periods_of_pandas_survive(suffix, ordered, table, tmp_path):
    table["x"], table["day"] = pd.Categorical(np.arange(60) % 3), table.day.dt.to_period("M")
    table["g"] = pd.Categorical(table.g, ["mid", "low", "high"], ordered)
    WRITERS[suffix](table, path := tmp_path / f"data.{suffix}")
    assert_same(bh.lm(FORMULA, path), bh.lm(FORMULA, table))


@pytest.mark.parametrize(("suffix", "write"), [("dta", pyreadstat.write_dta), ("sav", pyreadstat.write_sav)])
def test_value_labels_are_levels_in_the_order_of_their_codes(suffix, write, table, tmp_path):
    labels = {1: "low", 2: "mid", 3: "high"}
    coded = table.assign(g=table.g.map({label: code for code, label in labels.items()}), age=np.arange(60.0))
    write(coded, path := tmp_path / f"data.{suffix}", variable_value_labels={"g": labels, "age": {99: "refused"}})
    assert_same(bh.lm(FORMULA, path), bh.lm(FORMULA, table.assign(g=pd.Categorical(table.g, list(labels.values())))))
    with pytest.warns(bh.BetahatWarning, match="99 = 'refused'"):
        assert bh.lm("y ~ age", path).rank == 2


def test_the_sheet_is_found_by_its_columns(tmp_path):
    rows = [["A title"], [], ["x", "y"], [1, 2], [], [2, 4], [3, 7], [], ["Source: a survey"]]
    path = workbook(tmp_path / "one.xlsx", notes=[["About x"]], data=rows)
    assert bh.lm("y ~ x", path).coef["x"] == pytest.approx(2.5)
    path = workbook(tmp_path / "two.xlsx", old=[["x", "y"], [1, 1], [2, 0], [3, 2]], new=rows)
    with pytest.raises(bh.DataError, match="sheet='old'"):
        bh.lm("y ~ x", path)
    for sheet in ("new", 2):
        assert bh.lm("y ~ x", bh.read(path, sheet=sheet, header_line=3)).coef["x"] == pytest.approx(2.5)


def test_a_stray_word_in_a_sheet_is_named(tmp_path):
    path = workbook(tmp_path / "data.xlsx", data=[["x", "y"], [1, 2], [2, 3], ["two", 4], [3, 7]])
    with pytest.raises(bh.DataError, match=r"row 4 of data\.xlsx has 'two'"):
        bh.lm("y ~ x", path)


def test_decimal_commas_in_text_cells_leave_true_numbers_alone(tmp_path):
    rows = [["a", "b", "c", "y"], ["1,5", "1.200", 1.234, 1], ["2,25", "300", 2.345, 2]]
    columns = bh.lm("y ~ 0 + a + b + c", workbook(tmp_path / "data.xlsx", data=rows)).design_matrix()
    assert columns.to_dict("list") == {"a": [1.5, 2.25], "b": [1200, 300], "c": [1.234, 2.345]}


@pytest.mark.parametrize("suffix", WRITERS)
def test_missing_and_text_hold_for_every_format(suffix, table, tmp_path):
    table["k"] = np.arange(60.0) % 3
    WRITERS[suffix](table.fillna({"x": -99, "g": "refused"}), path := tmp_path / f"data.{suffix}")
    fit, expected = (
        bh.lm("y ~ g + x + k", bh.read(path, missing=[-99, "refused"], text="k")),
        bh.lm("y ~ g + x + C(k)", table),
    )
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-9)
    with pytest.raises(bh.DataError, match="text='kk' is not a column"):
        bh.lm("y ~ k", bh.read(path, text="kk"))


def test_typed_cells_keep_their_values_beside_text_cells(tmp_path):
    rows = [
        ["x", "day", "y"],
        [1.125, dt.date(2024, 3, 4), 1],
        ["2,5", "13/04/2024", 2],
        [1e-12 / 3, dt.date(1950, 1, 1), 3],
    ]
    columns = bh.lm("y ~ 0 + x + day", workbook(tmp_path / "data.xlsx", data=rows)).design_matrix()
    assert columns.x.tolist() == pytest.approx([1.125, 2.5, 1e-12 / 3], rel=1e-15, abs=0)
    assert columns.day.tolist() == [19786, 19826, -7305]


@pytest.mark.parametrize("form", ["h:mm", "[h]:mm:ss"])
def test_a_sheets_durations_are_days(form, tmp_path):
    days = [0.25, 0.75, 1.25, 3.5]
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", *days], book.add_format({"num_format": form}))
        sheet.write_column(0, 1, ["y", 1, 2, 4, 3])
    assert bh.lm("y ~ x", path).design_matrix().x.tolist() == days


def test_a_sheets_units_and_summaries_are_not_fitted(tmp_path):
    rows = [["id", "x", "y"], ["", "mg", "s"], [1, 1, 2], [2, 2, 4], [3, 3, 7], [], ["Max", 3, 7], ["St. dev.", 1, 2.5]]
    with pytest.raises(bh.DataError, match="skip_footer=2"):
        bh.lm("y ~ x", path := workbook(tmp_path / "data.xlsx", data=rows))
    assert bh.lm("y ~ x", bh.read(path, skip_footer=2)).coef["x"] == pytest.approx(2.5)


@pytest.mark.parametrize("suffix", ["parquet", "feather", "dta", "csv"])
def test_a_stored_index_is_left_out_of_the_dot(suffix, table, tmp_path):
    table, path = table[["x", "y"]].rename_axis("index").iloc[[3, 1, 8, 2, 7, 0]], tmp_path / f"data.{suffix}"
    name = "Unnamed: 0" if suffix == "csv" else "index"
    if suffix == "feather":
        feather.write_feather(table, path)
    else:
        {"parquet": table.to_parquet, "dta": table.to_stata, "csv": table.rename_axis(name).to_csv}[suffix](path)
    assert bh.lm("y ~ .", path).terms == ["x"]
    assert bh.lm(f"y ~ `{name}`", path).design_matrix().iloc[:, 1].tolist() == [3, 1, 8, 2, 7, 0]


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_a_partitioned_folder_has_its_keys_as_columns(pattern, table, tmp_path):
    table = table.assign(g=table.g.replace("low", "a/b c"), year=2020 + np.arange(60) % 3)
    pl.from_pandas(table).write_parquet(tmp_path / "seed=1", partition_by=["year", "g"])
    (tmp_path / "seed=1" / "_SUCCESS").touch()
    fit, expected = bh.lm("y ~ .", tmp_path / "seed=1" / pattern), bh.lm("y ~ .", table)
    pd.testing.assert_series_equal(fit.coef, expected.coef[fit.coef.index], rtol=1e-8)
    assert (fit.nobs, fit.rank) == (expected.nobs, expected.rank)


def test_a_sas_file_with_its_catalogue():
    fit = bh.lm("y ~ 0 + arm + visit + seen + waited", Path(__file__).parent / "sas" / "trial.sas7bdat")
    columns, rows = fit.design_matrix(), np.array([0, 1, 2, 4, 5, 6, 7])
    assert list(columns)[:3] == ["arm[placebo]", "arm[low]", "arm[high]"]
    np.testing.assert_allclose(columns.iloc[:, 3:].T, [19723 + 31 * rows, 19723.5 + rows, rows * 10 / 24])


def test_a_float32_code_is_found_in_its_own_precision(tmp_path):
    table = pd.DataFrame({"x": np.float32([1, 2, 9.99, 4, 5]), "y": [1.0, 3, 2, 5, 4]})
    table.to_parquet(tmp_path / "data.parquet")
    table.to_stata(tmp_path / "data.dta", write_index=False)
    for name in ("data.parquet", "data.dta"):
        assert bh.lm("y ~ x", bh.read(tmp_path / name, missing=9.99)).residuals.index.tolist() == [0, 1, 3, 4]


def test_long_identifiers_in_a_sheet_stay_apart(tmp_path):
    rows = [["k", "y"], *([key, k] for k, key in enumerate([12, str(10**17), str(10**17 + 1)] * 2))]
    assert bh.lm("y ~ C(k)", workbook(tmp_path / "data.xlsx", data=rows)).rank == 3
