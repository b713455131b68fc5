"""Generalised linear models with absorbed effects, against dummy columns and, for separation, a linear program."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import betahat as bh


def panel(seed=0, rows=500):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"firm": rng.integers(0, 15, rows), "year": rng.integers(0, 6, rows)})
    d["x"], d["z"], d["w"] = rng.normal(size=rows) + d.firm / 10, rng.normal(50, 1, rows), rng.integers(1, 5, rows)
    eta = 0.3 * d.x - 0.2 * (d.z - 50) + np.sin(d.firm) / 2 + d.year / 10 - 0.5
    d["count"] = rng.poisson(np.exp(eta + 2) * rng.gamma(3, 1 / 3, rows))
    d["yes"], d["size"] = rng.random(rows) < 1 / (1 + np.exp(-eta)), np.exp(eta / 3) * rng.gamma(8, size=rows)
    d["won"] = rng.binomial(d.w - 1, 1 / (1 + np.exp(-eta)))
    return d.assign(lost=d.w - 1 - d.won)


MODELS = [
    ("count", {"family": "poisson"}),
    ("count", {"family": "quasipoisson", "weights": "w"}),
    ("count", {"family": "poisson", "link": "sqrt", "freq": "w"}),
    ("count", {"family": "negative_binomial"}),
    ("yes", {"family": "binomial"}),
    ("yes", {"family": "binomial", "link": "probit"}),
    ("cbind(won, lost)", {"family": "binomial", "link": "cloglog"}),
    ("size", {"family": "gamma"}),
    ("size", {"family": "gamma", "link": "log"}),
    ("size", {"family": "gaussian", "link": "log", "weights": "w"}),
    ("size", {"family": "gaussian"}),
]


@pytest.mark.parametrize(("response", "options"), MODELS)
def test_results_are_those_of_the_dummy_columns(response, options):
    d, offset = panel(), " + offset(w / 10)" * (response != "size")
    fit = bh.glm(f"{response} ~ x + z{offset} | firm + year", d, **options)
    dummies = bh.glm(f"{response} ~ x + z{offset} + C(firm) + C(year)", d, **options)
    assert_allclose([fit.coef, fit.se], [dummies.coef[["x", "z"]], dummies.se[["x", "z"]]], 1e-8)
    assert (fit.nobs, fit.df_resid) == (dummies.nobs, dummies.df_resid)
    for name in ("deviance", "null_deviance", "dispersion", "aic", "bic"):
        assert_allclose(getattr(fit, name), getattr(dummies, name), 1e-8)
    assert_allclose(fit.fitted, dummies.fitted[fit.fitted.index], 1e-8)
    assert_allclose(fit.predict(d.head(9), "confidence"), dummies.predict(d.head(9), "confidence"), 1e-7)


@pytest.mark.filterwarnings("ignore:Some robust standard errors")
def test_inference_is_that_of_the_dummy_columns(tmp_path):
    d = panel()
    fit = bh.glm("count ~ x + z | firm[w] + year", d, family="poisson")
    dummies = bh.glm("count ~ x + z + C(firm) * w + C(year)", d, family="poisson")
    assert_allclose(fit.anova().deviance[["x", "z"]], dummies.anova().deviance[["x", "z"]], 1e-8)
    for asked in ({}, {"cluster": "firm"}, {"kind": "CR1", "cluster": "firm"}):
        expected = dummies.robust(**asked).table().loc[["x", "z"], ["se", "df"]]
        assert_allclose(fit.robust(**asked).table()[["se", "df"]], expected, 1e-7, equal_nan=False)
    for limit in fit.profile_intervals().loc["x"]:
        held = bh.glm("count ~ z + offset(o) | firm[w] + year", d.assign(o=limit * d.x), family="poisson")
        assert_allclose(held.deviance - fit.deviance, 3.841458820694124, 1e-6)
    fit.save(tmp_path / "fit.json")
    saved = bh.load(tmp_path / "fit.json")
    assert str(saved) == str(fit)
    assert_allclose(saved.predict(d), dummies.fitted, 1e-8)


def rows_kept(d, columns, terms, sides):
    """Leave out singletons, and the largest set of rows that a linear program can push to their side, until none is."""
    while len(d):
        alone = np.any([d.groupby(term)[term].transform("size") == 1 for term in terms], axis=0)
        if not alone.any():
            x = np.hstack([d[columns], *(pd.get_dummies(d[term]) for term in terms)]).astype(float)
            side, n = sides[d.index].to_numpy(), len(d)
            cost, ends = np.r_[np.zeros(x.shape[1]), -np.ones(n)], [(None, None)] * x.shape[1]
            bounds = ends + [(0, abs(each)) for each in side]
            inner = np.hstack([x, np.zeros((n, n))])[side == 0]
            found = linprog(
                cost, np.hstack([-x * side[:, None], np.eye(n)]), np.zeros(n), inner, [0] * len(inner), bounds
            )
            alone = found.x[-n:] > 0.5
        if not alone.any():
            break
        d = d[~alone]
    return d.index.tolist()


def sparse_case(seed, family):
    rng, terms = np.random.default_rng(seed), ["a", "b", "c"][: 2 + seed % 2]
    size = int(rng.integers(40, 90))
    d = pd.DataFrame({term: rng.integers(0, levels, size) for term, levels in zip(terms, (12, 8, 4), strict=False)})
    d["x"], d["rare"] = rng.normal(size=size).round(1), 1.0 * (rng.random(size) < 0.08)
    if family == "poisson":
        d["y"] = rng.poisson(0.4, size) * 10.0 ** (rng.integers(0, 9, size) * (seed % 3 == 0))
    else:
        d["y"] = 1 * (rng.logistic(size=size) < d.x)
    return d, terms, 1.0 * (d.y == 1) * (family == "binomial") - (d.y == 0)


def rows_fitted(d, terms, family):
    try:
        with warnings.catch_warnings(action="ignore", category=bh.BetahatWarning):
            return bh.glm(f"y ~ x + rare | {' + '.join(terms)}", d, family=family).fitted.index.tolist()
    except bh.DataError:
        return []


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_separated_rows_are_those_of_a_linear_program(family):
    for seed in range(12):
        d, terms, sides = sparse_case(seed, family)
        assert rows_fitted(d, terms, family) == rows_kept(d, ["x", "rare"], terms, sides), seed


def test_a_column_that_separates_with_the_effects_is_named():
    d = panel()
    d["policy"] = np.sqrt(d.firm) - d.year + (d["count"] == 0) * (d.x > 0.5)
    separated = (d["count"] == 0) & (d.x > 0.5)
    with pytest.warns(bh.BetahatWarning, match="no finite estimate of policy"):
        fit = bh.glm("count ~ policy + x | firm + year", d, family="poisson")
    expected = bh.glm("count ~ x | firm + year", d[~separated], family="poisson")
    assert fit.separated == fit.aliased == ["policy"]
    assert f"left out: {separated.sum()} separated" in str(fit)
    assert_allclose([fit.coef["x"], fit.se["x"], fit.aic], [expected.coef["x"], expected.se["x"], expected.aic], 1e-8)
