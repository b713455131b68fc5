"""Absorbed GLMs with few rows to each effect, against the conditional likelihood by enumeration."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import betahat as bh
from betahat.models.absorbed import glm as absorbed_glm

FORMULA = "y ~ x + z | unit"


def panel(units=80, sizes=(2, 3, 5), seed=0, errors="logistic"):
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(units), np.resize(sizes, units))
    effects = rng.normal(size=units)[unit] / 2
    d = pd.DataFrame({"unit": unit, "x": rng.normal(size=len(unit)) + effects, "z": rng.normal(50, 2, len(unit))})
    return d.assign(y=1 * (getattr(rng, errors)(size=len(d)) < effects + d.x), t=d.groupby("unit").cumcount())


def conditional_logit(d):
    """The estimates and their covariance, from every way of placing each unit's successes."""
    units = []
    for _, rows in d.groupby("unit"):
        x = rows[["x", "z"]].to_numpy()
        units.append(np.array([x[list(c)].sum(axis=0) for c in combinations(range(len(x)), rows.y.sum())]) - rows.y @ x)

    def score(beta):
        return sum(special.softmax(sums @ beta) @ sums for sums in units)

    beta = optimize.root(score, [0.0, 0.0], tol=1e-12).x
    return beta, np.linalg.inv(optimize.approx_fprime(beta, score))


def centres(table):
    return (table.lower + table.upper) / 2


@pytest.mark.parametrize("sizes", [(2,), (2, 3, 5)])
def test_a_logit_is_tested_as_the_conditional_logit(sizes):
    d = panel(160, sizes)
    fit, (beta, covariance) = bh.glm(FORMULA, d, family="binomial"), conditional_logit(d)
    table = fit.table()
    assert_allclose(centres(table), beta, 1e-6)
    assert_allclose(table.statistic, beta / np.sqrt(covariance.diagonal()), 1e-6)
    assert_allclose(fit.test("x = z = 0").statistic, beta @ np.linalg.solve(covariance, beta), 1e-6)
    assert_allclose([table.estimate, table.se], [fit.coef, fit.se])
    assert "corrected" in str(fit) and "corrected" in str(table)


def test_two_rows_double_the_estimates_and_the_deviance():
    d = panel(160, (2,))
    fit = bh.glm(FORMULA, d, family="binomial")
    assert_allclose(fit.coef, 2 * centres(fit.table()), 1e-6)
    assert_allclose(fit.anova().statistic[:2], fit.anova().deviance[:2] / 2)


@pytest.mark.parametrize(("link", "errors"), [("logit", "logistic"), ("probit", "normal")])
def test_a_planted_effect_is_covered_in_a_large_short_panel(link, errors):
    fit = bh.glm(f"{FORMULA} + t", panel(3000, (4, 6), 1, errors), family="binomial", link=link)
    assert fit.coef["x"] - 1 > 5 * fit.se["x"]
    for each in (fit, fit.robust(cluster="unit")):
        assert each.table(0.99).lower["x"] < 1 < each.table(0.99).upper["x"]


def test_the_profile_and_the_bootstrap_give_about_the_conditional_logits_limits():
    d = panel(600)
    fit, (beta, covariance) = bh.glm(FORMULA, d, family="binomial"), conditional_logit(d)
    se, drawn = np.sqrt(covariance.diagonal()), fit.bootstrap(799, cluster="unit", seed=1)
    assert fit.coef["x"] - beta[0] > 3 * se[0]
    for limits in (fit.profile_intervals(), drawn.table()):
        assert_allclose([(limits.lower - beta) / se, (beta - limits.upper) / se], -1.96, atol=0.5)
    assert_allclose(drawn.table().estimate, fit.coef)
    assert "corrected" in str(drawn) and "corrected" not in str(drawn.table(method="percentile"))


def test_trials_and_sampling_weights_are_corrected_too():
    d = panel(3000, (8,), 2)
    d["w"] = 1000.0 * (1 + d.unit % 3)
    d["won"] = np.random.default_rng(1).binomial(2, special.expit(d.x + np.sin(d.unit)))
    for fit in (
        bh.glm(FORMULA, d, family="binomial", sampling_weights="w"),
        bh.glm("cbind(won, 2 - won) ~ x + z | unit", d, family="binomial"),
    ):
        row = fit.table(0.99).loc["x"]
        assert row.lower < 1 < row.upper < row.estimate


def test_every_route_gives_the_same_test(tmp_path, monkeypatch):
    d = panel().assign(g=lambda d: np.where(d.z > 50, "high", "low"))
    fit = bh.glm("y ~ x + g | unit + t", d, family="binomial")
    row = fit.table().loc["g[T.low]"]
    assert_allclose(fit.test("g").p_value, row.p_value)
    assert_allclose(fit.estimate("exp(g[T.low])")[["lower", "upper"]].iloc[0], np.exp([row.lower, row.upper]))
    assert_allclose(fit.means("g").pairs().p_value, row.p_value)
    assert_allclose(fit.confidence_region("x, g[T.low]").center, centres(fit.table()))
    fit.save(tmp_path / "fit.json")
    assert str(bh.load(tmp_path / "fit.json")) == str(fit)
    monkeypatch.setattr(absorbed_glm, "_CORRECTED_AT_ONCE", 0)
    other = bh.glm("y ~ x + g | t + unit", d.assign(x=1e6 * d.x).sample(frac=1, random_state=0), family="binomial")
    assert_allclose(other.table().p_value, fit.table().p_value, 1e-5)


def test_long_levels_keep_the_usual_tests():
    d = panel(10, (200,))
    fit, dummies = (bh.glm(formula, d, family="binomial") for formula in (FORMULA, "y ~ x + z + C(unit)"))
    assert_allclose(fit.table().p_value, dummies.table().p_value[["x", "z"]], 1e-6)
    assert "corrected" not in str(fit)


def test_a_negative_binomial_is_tested_with_pearsons_dispersion():
    d = panel(60, (4,))
    d["y"] = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(2 + np.sin(d.unit))))
    fit = bh.glm(FORMULA, d, family="negative_binomial")
    dispersion = (fit.pearson_residuals**2).sum() / fit.df_resid
    assert dispersion > 1.1
    assert_allclose(fit.table().statistic, fit.coef / fit.se / np.sqrt(dispersion), 1e-6)
    assert_allclose(fit.anova().statistic[:2], fit.anova().deviance[:2] / dispersion, 1e-6)


@pytest.mark.filterwarnings("ignore:Separation")
def test_short_levels_as_dummy_columns_point_to_absorbing_them():
    assert "Absorb the factor" in " ".join(str(bh.glm("y ~ x + C(unit)", panel(), family="binomial")).split())
