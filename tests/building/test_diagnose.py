import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
from betahat.diagnostics import normality


def auxiliary(target, columns):
    """n R² and its df."""
    columns = np.column_stack([np.ones(len(target)), columns])
    coef, _, rank, _ = np.linalg.lstsq(columns, target, rcond=1e-10)
    return [len(target) * np.var(columns @ coef) / np.var(target), rank - 1]


def with_products(x):
    first, second = np.triu_indices(x.shape[1])
    return np.column_stack([x, x[:, first] * x[:, second]])


def sample(rng, n):
    d = pd.DataFrame(rng.normal(size=(n, 3)) + 1, columns=["x", "z", "y"])
    return d.assign(y=d.y + d.x, w=rng.uniform(0.5, 2, n), g=rng.choice(list("abc"), n), dummy=1.0 * (d.z > 1))


def test_equals_r(penguins):
    fit = bh.lm("body_mass_g ~ flipper_length_mm + bill_length_mm + species", penguins.dropna())
    expected = {  # lmtest's bptest(m), bptest(m, ~ squares and products), bgtest(m), resettest(m); shapiro.test
        "breusch_pagan": [3.67819060543, 4, 0.45130591905],
        "white": [10.45161042082, 11, 0.49027923885],
        "reset": [4.8801583160127, 2, 0.0081598503282],
    }
    found = fit.diagnose()
    assert_allclose(found.loc[list(expected)], list(expected.values()), rtol=1e-8)
    assert_allclose(found.loc["breusch_godfrey"][:2], [8.7764055807076, 1])
    assert_allclose(found.loc["shapiro_wilk"], [0.99296214215, np.nan, 0.12014893815], rtol=1e-5)
    assert_allclose(found.loc["jarque_bera", ["statistic", "p_value"]], stats.jarque_bera(fit.residuals))


@pytest.mark.parametrize(
    ("n", "statistic", "p_value"),
    [(12, 1.85651140335, 0.84431869321), (30, 2.45405751612, 0.20891905925), (60, 2.555913209308, 0.026891788984)],
)
def test_durbin_watson_is_exact(penguins, n, statistic, p_value):
    # dwtest(lm(body_mass_g ~ flipper_length_mm, d[1:n, ]), alternative = "two.sided", exact = TRUE, iterations = 100)
    found = bh.lm("body_mass_g ~ flipper_length_mm", penguins.dropna()[:n]).diagnose().loc["durbin_watson"]
    assert_allclose([found.statistic, found.p_value], [statistic, p_value], rtol=1e-7)


def test_durbin_watson_approximation_joins_the_exact_distribution(rng, monkeypatch):
    fit = bh.lm("y ~ x + g + t", sample(rng, 600).assign(t=np.arange(600)), weights="w")
    exact = fit.diagnose().p_value["durbin_watson"]
    monkeypatch.setattr("betahat.diagnostics.serial_correlation.EXACT_ROWS", 0)
    assert_allclose(fit.diagnose().p_value["durbin_watson"], exact, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "n", "weights"),
    [
        ("y ~ x + z + g", 60, "w"),
        ("y ~ 0 + x + z", 60, None),
        ("y ~ x + z + I(x + z)", 60, None),
        ("y ~ x + z + w", 120_000, None),
        ("y ~ x + dummy", 120_000, None),
    ],
)
def test_variance_tests_equal_their_auxiliary_regressions(rng, formula, n, weights):
    d = sample(rng, n)
    fit = bh.lm(formula, d, weights=weights)
    squares, x = fit.residuals.to_numpy() ** 2 * (d.w.to_numpy() if weights else 1), fit.design_matrix().to_numpy()
    found = fit.diagnose()[["statistic", "df"]]
    assert_allclose(found.loc["breusch_pagan"], auxiliary(squares, x), rtol=1e-8)
    assert_allclose(found.loc["white"], auxiliary(squares, with_products(x)), rtol=1e-10)


def test_weighted_reset_is_the_f_test_of_the_powers(rng):
    d = sample(rng, 50)
    fit = bh.lm("y ~ x + g", d, weights="w")
    test = bh.compare(fit, bh.lm("y ~ x + g + I(m^2) + I(m^3)", d.assign(m=fit.fitted), weights="w"))
    assert_allclose(fit.diagnose().loc["reset"], [test.statistic, 2, test.p_value])


def test_gls_is_checked_on_its_whitened_rows(rng):
    d = sample(rng, 50)
    columns = np.column_stack([np.ones(50), d.x, d.y])
    whitened = np.vstack([columns[:1], (columns[1:] - 0.6 * columns[:-1]) / 0.8])
    rows = ["durbin_watson", "breusch_godfrey", "shapiro_wilk", "jarque_bera"]
    expected = bh.lm(whitened[:, 2], whitened[:, :2], intercept=False).diagnose().loc[rows]
    assert_allclose(bh.gls("y ~ x", d, cov=bh.AR1(0.6)).diagnose().loc[rows], expected)


def test_a_restricted_fit_is_checked_as_its_reparameterisation(rng):
    d = sample(rng, 50)
    expected = bh.lm("y ~ I(x + z) + g", d).diagnose().iloc[2:]
    assert_allclose(bh.lm("y ~ x + z + g", d, restrict="x = z").diagnose().iloc[2:], expected)


def test_units_and_origins_change_nothing(rng):
    d = sample(rng, 80)
    moved = d.assign(y=1e-12 * (d.y + 1e3), x=1.7e9 + 1e4 * d.x, z=1e12 * d.z, w=1e-20 * d.w)
    assert_allclose(*(bh.lm("y ~ x + z", rows, weights="w").diagnose() for rows in (d, moved)), rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "rows", "test", "reason"),
    [
        ("y ~ 1", 30, "breusch_pagan", "no terms"),
        ("y ~ 1", 30, "reset", "constant"),
        ("y ~ g", 30, "reset", "already fit"),
        ("y ~ x + z", 6, "white", "as many columns"),
        ("I(2 * x) ~ x", 30, "jarque_bera", "no residual"),
        ("y ~ x", 5001, "shapiro_wilk", "5,000 rows"),
    ],
)
def test_a_test_that_does_not_apply_says_why(rng, formula, rows, test, reason):
    found = bh.lm(formula, sample(rng, rows)).diagnose()
    assert found.loc[test].isna().all()
    assert reason in found.attrs["reasons"][test]
    assert reason in " ".join(str(found).split())


def test_a_failed_check_prints_its_remedy(rng):
    d = sample(rng, 300)
    assert "fit.robust()" in str(bh.lm("I(y * exp(x)) ~ x", d).diagnose())


def blocks(count, size):
    return {"block": np.repeat(np.arange(count), size), "treatment": np.tile(np.arange(size), count)}


def null_residuals(fit, rng, reps):
    basis = np.linalg.qr(fit.design_matrix().to_numpy())[0]
    errors = rng.normal(size=(reps, len(basis)))
    return errors - errors @ basis @ basis.T, basis


@pytest.mark.parametrize(("count", "size"), [(10, 4), (2, 50), (4, 100), (170, 4)])
def test_p_values_follow_the_null_distributions_given_the_design(rng, count, size):
    n = count * size
    fit = bh.lm("y ~ C(block) + treatment", blocks(count, size) | {"y": rng.normal(size=n)})
    (errors, basis), found = null_residuals(fit, rng, 4000), fit.diagnose()
    lags = np.column_stack([np.zeros(4000), errors[:, :-1]])
    lags -= lags @ basis @ basis.T
    godfrey = n * np.sum(lags * errors, axis=1) ** 2 / np.sum(lags**2, axis=1) / np.sum(errors**2, axis=1)
    squares = errors**2 - np.mean(errors**2, axis=1, keepdims=True)
    pagan = n * np.sum((squares @ basis) ** 2, axis=1) / np.sum(squares**2, axis=1)
    for name, draws in {"breusch_godfrey": godfrey, "breusch_pagan": pagan}.items():
        simulated = name == "breusch_godfrey" or name in str(found.attrs["notes"])
        expected = np.mean(draws >= found.statistic[name]) if simulated else stats.chi2.sf(*found.loc[name][:2])
        assert_allclose(found.p_value[name], expected, atol=0.04)
    assert ("breusch_pagan" in str(found.attrs["notes"])) or count < 100


def test_a_statistic_that_the_design_fixes_rejects_nothing(rng):
    found = bh.lm("y ~ C(block) + treatment", blocks(20, 2) | {"y": rng.normal(size=40)}).diagnose()
    assert_allclose(found.loc["breusch_pagan", ["statistic", "p_value"]], [40, 1])


def test_strong_autocorrelation_gets_a_tiny_p_value(rng):
    found = bh.lm("y ~ x", {"x": rng.normal(size=45), "y": np.sin(np.arange(45) / 4)}).diagnose()
    assert 0 < found.p_value["breusch_godfrey"] < 1e-10


@pytest.mark.parametrize("n", [3, 5, 9, 12, 200])
def test_shapiro_wilk_in_batches_equals_scipy(rng, n):
    samples = rng.standard_t(6, size=(100, n))
    expected, gaps = stats.shapiro(samples, axis=1), normality.shapiro_wilk_gap(samples)
    assert_allclose(1 - gaps, expected.statistic, rtol=1e-7)
    assert list(gaps > normality.shapiro_wilk_critical(n)) == list(expected.pvalue < 0.05)
