import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from oracles import mixed_frame

import betahat as bh

FORMULA = "y ~ x + k + flag + when + a * c"


def with_gaps(rng, n):
    frame = mixed_frame(rng, n).assign(k=rng.integers(9, size=n), flag=rng.random(n) < 0.5)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D")
    frame = frame.convert_dtypes()
    for row, name in enumerate(["y", "x", "k", "flag", "when", "a"]):
        frame.loc[3 * row, name] = None
    return frame


SOURCES = {
    "nullable": lambda frame: frame,
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype({"a": "category", "c": "category"}),
    "zoned": lambda frame: frame.assign(when=frame.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "polars": pl.from_pandas,
    "polars categories": lambda frame: pl.from_pandas(frame).cast({"a": pl.Categorical, "when": pl.Date}),
    "pyarrow": pa.Table.from_pandas,
    "lists": lambda frame: pl.from_pandas(frame).to_dict(as_series=False),
    "series": lambda frame: dict(frame.items()),
}


@pytest.mark.parametrize("n", [100, 1000])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_fit_of_statsmodels(rng, source, n):
    frame = with_gaps(rng, n)
    complete = frame.dropna().astype({"y": float, "x": float, "k": int, "flag": bool, "a": object, "c": object})
    complete["when"] = (complete.when - pd.Timestamp(0)).dt.days
    expected, fit = smf.ols(FORMULA, complete).fit(), bh.lm(FORMULA, SOURCES[source](frame))
    assert_allclose(fit.coef, expected.params[fit.coef.index], rtol=1e-7)
    assert_allclose(fit.se, expected.bse[fit.coef.index], rtol=1e-7)
    assert_allclose(
        [fit.r2, fit.adj_r2, fit.f_test.statistic, fit.loglik],
        [expected.rsquared, expected.rsquared_adj, expected.fvalue, expected.llf],
    )
    assert_array_equal(fit.residuals.index, complete.index)
    assert "6 with missing values" in str(fit)


def test_long_text_columns_are_coded_in_parts(rng):
    frame = mixed_frame(rng, 250_000).sort_values("a")
    frame.loc[frame.index[:9], "a"] = None
    assert_allclose(bh.lm("y ~ 0 + a", frame).coef, frame.groupby("a").y.mean(), rtol=1e-12)


def test_levels_keep_a_declared_order_or_sort_by_code_point():
    words, y = ["b", "Z", "a", "b", "Z", "a"], [1, 2, 3, 4, 5, 7]
    assert list(bh.lm("y ~ g", {"g": words, "y": y}).coef.index) == ["Intercept", "g[T.a]", "g[T.b]"]
    for declared in (
        pd.Categorical(words, ["q", "b", "a", "Z"], ordered=True),
        pl.Series(words, dtype=pl.Enum(["q", "b", "a", "Z"])),
    ):
        assert list(bh.lm("y ~ g", {"g": declared, "y": y}).coef.index) == ["Intercept", "g[T.a]", "g[T.Z]"]
    assert list(bh.lm("y ~ C(g)", {"g": [10, 9, 2.5] * 2, "y": y}).coef.index)[1:] == ["C(g)[T.9]", "C(g)[T.10]"]
    assert list(bh.lm("y ~ C(g, levels=['b', 'a', 'Z'])", {"g": words, "y": y}).coef.index)[1].endswith("[T.a]")


@pytest.mark.parametrize("n", [60, 70_000])
def test_a_level_seen_only_in_incomplete_rows_is_dropped(rng, n):
    frame = mixed_frame(rng, n)
    frame.loc[frame.a == "a000", "x"] = np.nan
    assert_allclose(bh.lm("y ~ x + a", frame).coef, bh.lm("y ~ x + a", frame.dropna()).coef, rtol=1e-11)


def test_narrow_types_are_computed_in_float64(rng):
    frame = (
        mixed_frame(rng, 200)
        .assign(k=rng.integers(100, 127, 200).astype(np.int8))
        .astype({"x": np.float32, "y": np.float16})
    )
    formula = "y ~ x * k + I(k * k + 1)"
    assert_allclose(
        bh.lm(formula, frame).coef, bh.lm(formula, frame.astype({"x": float, "y": float, "k": float})).coef, rtol=1e-12
    )


def test_decimals_dates_and_masked_values():
    y = np.ma.masked_array([1.0, 2, 4, 3, 99], [0, 0, 0, 0, 1])
    data = {
        "y": y,
        "x": [decimal.Decimal(k) for k in (1, 2, 3, 5, 8)],
        "day": [datetime.date(1970, 1, k) for k in (2, 3, 4, 6, 9)],
    }
    assert_allclose(
        [bh.lm(f"y ~ {name}", data).coef for name in ("x", "day")],
        [np.polyfit([1, 2, 3, 5], [1, 2, 4, 3], 1)[::-1]] * 2,
    )


def test_arrays(rng):
    x, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    expected = np.linalg.lstsq(np.column_stack([np.ones(50), x]), y)[0]
    for matrix in (x, np.asfortranarray(x), x.tolist(), pd.DataFrame(x), pl.DataFrame(x)):
        assert_allclose(bh.lm(y, matrix).coef, expected)
    with_constant = bh.lm(y[:, None], np.column_stack([x, np.full(50, 2)]))
    assert list(with_constant.coef.index) == ["x1", "x2", "x3"]
    assert_allclose([*with_constant.coef, with_constant.r2], [*expected[1:], expected[0] / 2, bh.lm(y, x).r2])
    assert_allclose(bh.lm(y, x).predict(x[:3]), expected[0] + x[:3] @ expected[1:])
    assert list(bh.lm(y, pd.DataFrame(x, columns=["y", "log(a) b"])).coef.index) == ["Intercept", "y", "log(a) b"]


def test_frequencies_equal_repeated_rows(rng):
    frame = mixed_frame(rng, 60).assign(f=rng.integers(4, size=60))
    counted, repeated = (
        bh.lm("y ~ x + a", frame, freq="f", weights="w"),
        bh.lm("y ~ x + a", frame.loc[frame.index.repeat(frame.f)], weights="w"),
    )
    assert_allclose(counted.table().astype(float), repeated.table().astype(float), rtol=1e-10)
    assert_allclose([counted.nobs, counted.aic, counted.adj_r2], [repeated.nobs, repeated.aic, repeated.adj_r2])


@pytest.mark.parametrize("n", [30, 70_000])
@pytest.mark.parametrize(
    ("formula", "change", "options", "words"),
    [
        ("y ~ x", {"x": np.inf}, {}, "'x' is infinite in row r25"),
        ("y ~ x", {"y": -np.inf}, {}, "'y' is infinite in row r25"),
        ("y ~ I(1 / x)", {"x": np.inf}, {}, "'x' is infinite in row r25"),
        ("y ~ log(w)", {"w": 0}, {}, "'log(w)' is infinite in row r25"),
        ("y ~ sqrt(w)", {"w": -1}, {}, "'sqrt(w)' is undefined in row r25"),
        ("y ~ x", {"w": -1}, {"weights": "w"}, "'w' is negative in row r25"),
        ("y ~ x", {}, {"freq": "w"}, "not a whole number"),
        ("y ~ x", {}, {"weights": "ww"}, "Did you mean 'w'?"),
        ("y ~ x", {}, {"weights": [1, 2]}, "weights has 2 values"),
        ("y ~ log(a)", {}, {}, "'a' holds text"),
        ("a ~ x", {}, {}, "'a' holds text"),
        ("y ~ I(x > 99)", {}, {}, "only one level"),
        ("y ~ C(a, ref='a9')", {}, {}, "no level 'a9'"),
        ("y ~ poly(I(1 * (x > 3)), 2)", {}, {}, "distinct values"),
    ],
)
def test_bad_data_is_refused_with_its_cause(rng, n, formula, change, options, words):
    frame = mixed_frame(rng, n).rename(index="r{}".format)
    for name, value in change.items():
        frame.loc["r25", name] = value
    with pytest.raises(bh.DataError) as caught:
        bh.lm(formula, frame, **options)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"y": [1, 2], "x": [None, np.nan]}, "no usable rows"),
        ({"y": [], "x": []}, "no usable rows"),
        ({"y": [1, 2], "x": [1, 2, 3]}, "differ in length"),
        ({"y": [1, 2, 3], "x": [1, "two", 3]}, "'two'"),
        ({"y": [1, 2], "x": [1j, 2]}, "complex"),
        (pd.DataFrame([[1, 2, 3]], columns=["y", "x", "x"]), "several columns"),
        ({"y": pd.Series([1, 2]), "x": pd.Series([1, 2], [1, 0])}, "another order"),
        (42, "Cannot read data"),
    ],
)
def test_bad_tables(data, words):
    with pytest.raises(bh.DataError, match=words):
        bh.lm("y ~ x", data)


@pytest.mark.parametrize("n", [30, 70_000])
def test_editing_the_data_never_changes_a_fit(rng, n):
    frame = mixed_frame(rng, n)
    fit = bh.lm("y ~ x + a", frame)
    residuals = fit.residuals
    frame.loc[:, "x"] = 0.0
    coef, table = fit.coef, fit.table()
    coef.iloc[0] = table.iloc[0, 0] = 99.0
    assert_array_equal(fit.residuals, residuals)
    assert fit.coef.iloc[0] != 99

    x, y = rng.normal(size=(n, 2)), rng.normal(size=n)
    fit = bh.lm(y, x)
    summary = str(fit)
    y[[3, 4]] = y[[4, 3]]
    assert str(fit) == summary
    with pytest.raises(bh.DataError, match="changed in place"):
        fit.robust()
    with pytest.raises(AttributeError):
        fit.nobs = 3


def test_numbers_read_as_text_get_a_warning(rng):
    with pytest.warns(bh.BetahatWarning, match="all except 'oops' are numbers"):
        bh.lm("y ~ x", {"x": ["oops", *map(str, range(29))] * 2, "y": rng.normal(size=60)})


def test_swapped_arguments(rng):
    with pytest.raises(bh.FormulaError, match="formula comes first"):
        bh.lm(mixed_frame(rng, 9), "y ~ x")


def test_polars_categoricals_that_share_their_codes(rng):
    words = {name: rng.choice([f"{name}{k}" for k in range(4)] + [None], 5000).tolist() for name in "ab"}
    plain = pl.DataFrame({"y": rng.normal(size=5000), **words})
    coded = plain.cast({"a": pl.Categorical, "b": pl.Categorical})
    pd.testing.assert_frame_equal(*(bh.lm("y ~ a + b", rows).table() for rows in (plain, coded)))
