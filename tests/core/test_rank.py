import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import mixed_frame

import betahat as bh


@pytest.mark.parametrize("seed", range(150))
def test_planted_dependencies_are_found_and_no_others(seed):
    rng = np.random.default_rng(seed)
    n, columns, aliased = int(rng.choice([30, 200, 5000])), [], []
    for j in range(rng.integers(2, 12)):
        if j and rng.random() < 0.4:
            parts = rng.choice(j, min(j, rng.integers(1, 4)), replace=False)
            column = sum(rng.normal() * columns[k] / columns[k].std() for k in parts) + rng.normal() * rng.choice(
                [0, 1, 1e3]
            )
            if rng.random() < 0.6:
                aliased.append(f"x{j + 1}")
            else:
                column = column + rng.normal(size=n) * max(1e-7 * np.abs(column).max(), 1e-6)
        else:
            column = rng.normal(size=n) + rng.choice([0, 10, 1e4])
        columns.append(column * 10.0 ** rng.integers(-8, 8))
    weights = rng.uniform(0.1, 10, n) if seed % 2 else None
    assert bh.lm(rng.normal(size=n), np.transpose(columns), weights=weights).aliased == aliased


@pytest.mark.parametrize("n", [40, 60_000])
def test_null_space_and_estimable_functions(rng, n):
    frame = mixed_frame(rng, n)
    fit = bh.lm("y ~ x + z + t + u", frame.assign(t=0.1 * frame.x + 0.7 * frame.z))
    assert_allclose(fit.null_space["t"], [0, -0.1, -0.7, 1, 0], rtol=1e-11, atol=0)
    assert_allclose(fit.estimable_functions() @ fit.null_space, 0, atol=1e-15)
    assert_array_equal(fit.table().estimable, [True, False, False, False, True])
    assert_array_equal(fit.is_estimable("x, x + 0.1 * t, u, 7 * x - z"), [False, True, True, True])
    assert_allclose(fit.coef.dropna(), bh.lm("y ~ x + z + u", frame).coef, rtol=1e-11)
    assert "t = 0.1 x + 0.7 z" in str(fit)
    assert "x estimates x + 0.1 t" in str(fit)


def test_a_duration_is_aliased_with_its_timestamps(rng):
    start, duration = 1.7e9 + rng.uniform(0, 1e3, 500), rng.uniform(0, 60, 500)
    data = {"start": start, "end": start + duration, "duration": duration, "y": rng.normal(size=500)}
    fit = bh.lm("y ~ start + end + duration", data)
    assert_allclose(fit.null_space["duration"], [0, 1, -1, 1], atol=1e-7)
    assert fit.predict(data).notna().all()
    assert fit.predict({**data, "duration": duration + 0.01}).isna().all()


def test_a_column_that_is_constant_but_for_rounding(rng):
    x = np.where(rng.random(50) < 0.5, 0.3, 0.1 + 0.2)
    assert bh.lm("y ~ x", {"x": x, "y": rng.normal(size=50)}).aliased == ["x"]


@pytest.mark.parametrize("n", [3000, 80_000])
def test_nested_factors(rng, n):
    inner = rng.integers(120, size=n)
    frame = pd.DataFrame({"outer": inner % 10, "inner": inner, "x": rng.normal(size=n), "y": rng.normal(size=n)})
    fit = bh.lm("y ~ x + C(outer) + C(inner)", frame)
    assert fit.rank == 121
    assert fit.aliased == [f"C(inner)[T.{k}]" for k in range(111, 120)]
    assert set(np.unique(fit.null_space.round(9))) == {-1, 0, 1}
    assert_allclose(
        fit.table().loc["x"].astype(float), bh.lm("y ~ x + C(inner)", frame).table().loc["x"].astype(float), rtol=1e-9
    )


def test_an_aliased_margin_leaves_the_others_as_if_it_were_dropped(rng):
    frame = mixed_frame(rng, 200)
    fit = bh.lm("y ~ a + twin + x + x:twin", frame.assign(twin=frame.a, x=frame.x + 100))
    kept = fit.design_matrix().drop(columns=fit.aliased)
    assert fit.aliased == ["twin[T.a001]", "twin[T.a002]"]
    assert_allclose(fit.coef.dropna(), np.linalg.lstsq(kept, frame.y)[0], rtol=1e-9)


def test_aliasing_runs_left_to_right_whatever_the_centring(rng):
    frame = mixed_frame(rng, 100)
    frame["level"] = frame.a.map({"a000": 5.0, "a001": 7.0, "a002": 11.0})
    fit = bh.lm("y ~ 0 + level + a", frame)
    assert fit.aliased == ["a[a002]"]
    assert_allclose(fit.coef.dropna(), np.linalg.lstsq(fit.design_matrix().iloc[:, :3], frame.y)[0], rtol=1e-10)


def test_an_empty_cell_is_named_and_never_predicted(rng):
    frame = mixed_frame(rng, 300).query("not (a == 'a000' and b == 'b002')")
    fit = bh.lm("y ~ a * b", frame)
    assert "no rows with a=a000, b=b002" in str(fit)
    assert_array_equal(fit.predict({"a": "a000", "b": ["b001", "b002"]}).isna(), [False, True])


def test_fewer_rows_than_columns(rng):
    x, y = rng.normal(size=(6, 40)), rng.normal(size=6)
    fit = bh.lm(y, x)
    assert (fit.rank, fit.df_resid, len(fit.aliased)) == (6, 0, 35)
    assert_allclose(fit.predict(x), y, atol=1e-12)
    assert fit.table()[["se", "p_value", "lower"]].isna().all(axis=None)
    assert np.isnan([fit.sigma, fit.adj_r2, fit.f_test.p_value, fit.predict(x[0] + 1)[0]]).all()
    assert "only 6 rows for 41 columns" in str(fit)


def test_one_row():
    fit = bh.lm("y ~ x", {"x": [2.0], "y": [3.0]})
    assert_array_equal(fit.coef, [3, np.nan])
    assert "no variance" in str(fit)


@pytest.mark.parametrize("n", [20, 50_000])
def test_a_perfect_fit(rng, n):
    x = rng.normal(size=(n, 2))
    fit = bh.lm(0.3 + 0.1 * x[:, 0], x)
    assert (fit.rss, fit.r2) == (0, 1)
    assert_array_equal(fit.table().p_value, [0, 0, np.nan])
    assert "perfect" in str(fit)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e300])
def test_a_constant_response(rng, value):
    fit = bh.lm(np.full(30, value), rng.normal(size=30))
    assert_array_equal(fit.coef, [value, 0])
    assert np.isnan([fit.r2, fit.f_test.statistic, fit.table().p_value["x1"]]).all()
    assert "constant" in str(fit)


def test_r2_is_centred_exactly_when_the_columns_span_the_constant(rng):
    shares, y = rng.dirichlet([1, 1, 1], 50), rng.normal(3, 1, 50)
    assert_allclose(bh.lm(y, shares, intercept=False).r2, bh.lm(y, shares[:, :2]).r2, rtol=1e-10)
    stamps = bh.lm(y, 1.7e9 + np.arange(50), intercept=False)
    assert_allclose(stamps.r2, 1 - stamps.rss / (y @ y), rtol=1e-12)


def test_models_without_terms(rng):
    y = rng.normal(size=20)
    mean, nothing = bh.lm("y ~ 1", {"y": y}), bh.lm("y ~ 0", {"y": y})
    assert_allclose([mean.coef.iloc[0], mean.sigma, mean.r2], [y.mean(), y.std(ddof=1), 0])
    assert_allclose([nothing.rss, nothing.df_resid], [y @ y, 20])
    assert "sigma" in str(nothing)
    assert np.isnan(mean.f_test.p_value)
