"""The engine really draws and fits, so it can check the theory that the rest of betahat rests on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh

LINE = {"x": np.arange(1.0, 11)}
REPS = 100_000


@pytest.fixture(scope="module")
def normal():
    return bh.simulate("y ~ x", LINE, coef=[0, 0.4], sigma=2, reps=REPS, seed=1)


def rows(study):
    return study.table().set_index(["estimator", "parameter"])


def test_coefficients_and_variance_are_unbiased_and_the_mle_is_not(normal):
    table = rows(normal).loc["ols"]
    assert (abs(table.bias - [0, 0, 0, -4 * 2 / 10]) < 3.5 * table.bias_mcse).all()


def test_rss_is_chi_square_and_independent_of_the_coefficients(normal):
    draws = normal.draws
    assert stats.kstest(draws.sigma2 * 8 / 4, stats.chi2(8).cdf).pvalue > 0.01
    assert stats.kstest(draws.x, stats.norm(0.4, 2 / np.sqrt(82.5)).cdf).pvalue > 0.01
    deciles = (draws[["x", "sigma2"]].rank(pct=True).to_numpy() * 9.9999).astype(int)
    assert stats.chi2_contingency(stats.contingency.crosstab(*deciles.T).count).pvalue > 0.01


def test_under_skewed_errors_they_are_not_independent():
    draws = bh.simulate("y ~ 1", LINE, coef=[0], errors="skewed", reps=10_000, seed=1).draws
    assert draws.Intercept.corr(draws.sigma2) > 0.5


def test_intervals_cover(normal):
    table = rows(normal).iloc[:3]
    assert (abs(table.coverage - 0.95) < 3.5 * table.coverage_mcse).all()


def test_tests_hold_their_size_and_reach_their_power(normal):
    power = bh.power("y ~ x", LINE, coef=[0, 0.4], sigma=2, hypothesis="x = 0")
    table = rows(normal).iloc[:2]
    assert (abs(table.rejection - [0.05, power]) < 3.5 * table.rejection_mcse).all()


def test_gls_beats_ols_under_correlated_errors(rng):
    x = np.column_stack([np.ones(40), rng.normal(size=40)])
    sigma = 0.8 ** np.abs(np.subtract.outer(range(40), range(40)))
    options = {"coef": [1, 1], "estimators": ["ols", "gls"], "reps": 40_000, "seed": 2}
    table = rows(bh.simulate("y ~ x", {"x": x[:, 1]}, errors=("ar1", 0.8), **options))
    weights = np.linalg.pinv(x)
    variances = [(weights @ sigma @ weights.T)[1, 1], np.linalg.inv(x.T @ np.linalg.solve(sigma, x))[1, 1]]
    assert_allclose(table.sd.xs("x", level=1), np.sqrt(variances), rtol=0.015)
    assert table.sd["gls", "x"] < 0.7 * table.sd["ols", "x"]
    assert_allclose(table.coverage["gls"][:3], 0.95, atol=0.004)
    assert table.coverage["ols", "Intercept"] < 0.6


def test_hc3_restores_coverage_under_heteroskedasticity():
    design, errors = {"x": np.linspace(0, 1, 200)}, ("heteroskedastic", 1)
    table = rows(
        bh.simulate("y ~ x", design, coef=[1, 1], errors=errors, estimators=["ols", "HC3"], reps=20_000, seed=3)
    )
    assert table.coverage["ols", "x"] < 0.89
    assert abs(table.coverage["HC3", "x"] - 0.95) < 0.007


def test_huber_beats_least_squares_under_heavy_tails():
    design = {"x": np.linspace(0, 1, 50)}
    table = rows(
        bh.simulate("y ~ x", design, coef=[1, 1], errors=("t", 2), estimators=["ols", "huber"], reps=150, seed=4)
    )
    assert table.rmse["huber", "x"] < 0.8 * table.rmse["ols", "x"]
