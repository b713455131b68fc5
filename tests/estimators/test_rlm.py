"""Robust regression against MASS and planted outliers."""

import numpy as np
import pytest
from estimators.trial_data import trial
from numpy.testing import assert_allclose

import betahat as bh


# m <- rlm(y ~ x + g, d, weights = w, psi = psi.LOSS, acc = 1e-13); c(coef(summary(m))["x", 1:2], m$s)
@pytest.mark.parametrize("unit", [1, 1e-12, 1e12])
@pytest.mark.parametrize(
    ("loss", "wanted"),
    [("huber", [2.5075991, 0.39801459, 1.3203409]), ("bisquare", [2.5016955, 0.41095746, 1.3116531])],
)
def test_m_estimates_equal_mass_in_any_unit(loss, wanted, unit):
    fit = bh.rlm("y ~ x + g", trial().assign(y=lambda d: d.y * unit), loss=loss, weights="w")
    assert_allclose(np.array([fit.coef["x"], fit.se["x"], fit.scale]) / unit, wanted, rtol=1e-7)


def test_mm_is_near_mass():
    # rlm(y ~ x + g, d, method = "MM"), whose S-estimate stops at a relative change of 1e-5 in the scale.
    fit = bh.rlm("y ~ x + g", trial(), method="mm")
    assert_allclose([fit.coef["x"], fit.se["x"], fit.scale], [2.458389, 0.41892091, 1.0795332], rtol=1e-3)


@pytest.mark.parametrize(("n", "p", "far"), [(100, 1, 10), (200, 5, 100), (400, 10, 1e6), (40_000, 3, 100)])
def test_mm_survives_30_percent_bad_leverage_points(rng, n, p, far):
    x, bad = rng.normal(size=(n, p)), int(0.3 * n)
    y = x.sum(axis=1) + rng.normal(0, 0.2, n)
    x[:bad, 0], y[:bad] = rng.normal(far, 1, bad), rng.normal(-30, 1, bad)
    fit = bh.rlm(y, x, method="mm")
    assert_allclose(fit.coef[1:], 1, atol=0.1)
    assert (fit.robustness_weights[:bad] == 0).all()
    assert bh.rlm(y, x).coef["x1"] < 0


@pytest.mark.parametrize("options", [{}, {"loss": "bisquare"}, {"method": "mm"}])
def test_most_rows_on_the_fit_give_scale_zero(options):
    fit = bh.rlm("y ~ 1", {"y": [3.0, 0, 3, 3, 1, 3]}, **options)
    assert fit.scale == 0
    assert fit.coef.iloc[0] == pytest.approx(3)
    assert "exactly on the fit" in str(fit)


@pytest.mark.parametrize("options", [{}, {"loss": "bisquare"}, {"method": "mm"}])
def test_ties_make_nothing_significant(rng, options):
    data = {"x": rng.normal(size=40), "y": np.where(np.arange(40) % 5, 7.0, rng.integers(20, size=40))}
    fit = bh.rlm("y ~ x", data, **options)
    assert fit.scale == 0 and fit.coef["x"] == 0
    assert fit.table().p_value.isna().all() and fit.robust("HC0").se.isna().all() and fit.anova().p_value.isna().all()


def test_a_perfect_fit_has_no_error():
    fit = bh.rlm("y ~ x + z", {"x": [1, 2, 3, 5, 8], "z": [3, 1, 4, 1, 5], "y": [0.3, 0.6, 0.9, 1.5, 2.4]})
    assert_allclose(fit.table().p_value, [np.nan, 0, np.nan])


@pytest.mark.parametrize("spread", [5, 9])
@pytest.mark.parametrize("loss", ["huber", "bisquare"])
def test_values_of_many_magnitudes_solve_the_equations(loss, spread):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(0, spread, 150)
        fit = bh.rlm("y ~ x", {"x": x, "y": x * rng.lognormal(0, 0.3, 150)}, loss=loss)
        refit = bh.lm("y ~ x", {"x": x, "y": fit.fitted + fit.residuals}, weights=fit.robustness_weights + 1e-300)
        assert_allclose(fit.coef / [fit.scale, 1], refit.coef / [fit.scale, 1], atol=1e-3)
        assert fit.scale == pytest.approx(np.median(np.abs(fit.residuals)) / 0.6745, rel=1e-3)


def test_an_aliased_column_changes_nothing():
    plain, aliased = (bh.rlm(f"y ~ {terms} + g", trial()) for terms in ("x", "x + I(2 * x)"))
    assert_allclose(aliased.robust("HC0").se.dropna(), plain.robust("HC0").se)
    assert_allclose(aliased.predict(trial()), plain.fitted)


def test_bootstraps_are_near_the_formula():
    fit = bh.rlm("y ~ x", trial())
    for kind in ("pairs", "residual", "wild"):
        assert_allclose(fit.bootstrap(200, kind, seed=1).se, fit.se, rtol=0.25)


def test_bad_input():
    with pytest.raises(bh.BetahatError, match="bounded loss"):
        bh.rlm("y ~ x", trial(), loss="huber", method="mm")
    with pytest.raises(bh.DataError, match="cannot show outliers"):
        bh.rlm("y ~ x", trial()[:2])
