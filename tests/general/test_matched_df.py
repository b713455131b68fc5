"""The df of a default CR1 covariance, against CR2 itself and against n x n formulas."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh

FORMULA, WAYS = "y ~ x + z", ["k", "j"]


def few_treated(treated=4):
    rng, g = np.random.default_rng(3), np.arange(900) // 6
    errors = rng.normal(size=150)[g] + rng.normal(size=900)
    return pd.DataFrame({"g": g, "x": 1.0 * (g < treated), "z": rng.normal(size=900), "y": errors})


def width(table):
    return table.upper - table.lower


def test_a_function_of_few_among_many_clusters_has_the_interval_of_cr2():
    fit = bh.lm(FORMULA, few_treated())
    default, plain, adjusted = (fit.robust(kind, "g").table() for kind in (None, "CR1", "CR2"))
    close(default.se, plain.se)
    close(width(default)["x"], width(adjusted)["x"])
    assert default.df["x"] < adjusted.df["x"] < 4
    close(default.loc[["Intercept", "z"], ["df", "p_value"]], plain.loc[["Intercept", "z"], ["df", "p_value"]])
    close(fit.robust(cluster="g").test("x = 0").p_value, default.p_value["x"])


def test_many_even_clusters_keep_cr1_whole():
    fit = bh.lm(FORMULA, few_treated(75))
    assert str(fit.robust(cluster="g")) == str(fit.robust("CR1", "g"))


def test_two_ways_follow_the_dense_formulas():
    data = trial()
    fit = bh.lm(FORMULA, data)
    x = fit.design_matrix().to_numpy()
    moves = pd.DataFrame(np.linalg.pinv(x).T * fit.residuals.to_numpy()[:, None])
    cells = (moves.groupby([data.k, data.j]).sum() ** 2).sum().to_numpy() * 9 / 8 * 149 / 147
    first, second = (fit.robust("CR2", way).table() for way in WAYS)
    df = 1 / (1 / first.df + 1 / second.df)
    default, plain = fit.robust(cluster=WAYS).table(), fit.robust("CR1", WAYS).table()
    se = np.maximum(np.sqrt(first.se**2 + second.se**2 - cells), plain.se)
    close(width(default), 2 * stats.t.ppf(0.975, df) * se)
    close(default.se, plain.se)
    assert (plain.df == 8).all()


def test_a_joint_test_is_htz_over_the_mean_widening():
    fit = bh.lm(FORMULA, few_treated())
    default, plain, adjusted = (fit.robust(kind, "g") for kind in (None, "CR1", "CR2"))
    widening = np.trace(np.linalg.solve(plain.vcov.iloc[1:, 1:], adjusted.vcov.iloc[1:, 1:])) / 2
    found, df = default.test("x = z = 0"), adjusted.test("x = z = 0").df[1]
    close([found.statistic, found.df[1]], [plain.test("x = z = 0").statistic * df / (df + 1) / widening, df])


@pytest.mark.parametrize("model", [bh.lm, bh.rlm, bh.rq])
def test_units_row_order_source_and_saving_change_nothing(model, tmp_path):
    data = trial()
    fit = model(FORMULA, data).robust(cluster=WAYS)
    other = data.assign(x=1e150 * data.x, y=1e-100 * data.y).sample(frac=1, random_state=1)
    close(model(FORMULA, other).robust(cluster=WAYS).table().p_value, fit.table().p_value, 1e-6)
    close(model(FORMULA, pl.from_pandas(data).lazy()).robust(cluster=WAYS).table().df, fit.table().df, 1e-6)
    fit.save(tmp_path / "fit.json")
    assert bh.load(tmp_path / "fit.json").estimate("x - z").equals(fit.estimate("x - z"))


def test_absorbed_effects_and_a_large_factor_agree_with_dummy_columns(absorbing):
    data = few_treated().assign(t=np.arange(900) % 6, x=lambda d: d.x * (np.arange(900) % 6 > 2))
    expected = bh.lm(f"{FORMULA} + C(g) + C(t)", data).robust("CR2", "g").table().loc["x"]
    absorbing(4)
    for terms in ("| g + t", "+ C(g) + C(t)"):
        close(width(bh.lm(f"{FORMULA} {terms}", data).robust(cluster="g").table().loc["x"]), width(expected))


def test_an_estimate_of_ones_own_gets_few_df_from_few_clusters():
    data = few_treated()
    x = np.column_stack([np.ones(900), data.x])
    fit = bh.z_estimate(lambda b, d: x * (d.y.to_numpy() - x @ b)[:, None], [0, 0], data)
    intercept, treated = fit.robust(cluster="g").table().df
    assert intercept == 149 and treated < 4 - 1
    assert (fit.robust("CR1", "g").table().df == 149).all()


def test_a_quantile_keeps_the_df_of_its_density():
    fit = bh.rq(FORMULA, trial(), tau=0.9)
    assert (fit.robust().table().df == fit.table().df).all() and fit.table().df.max() < 15
    assert (fit.robust("HC0").table().df == 147).all()
