"""Separation, against linear programmes that know nothing of the likelihood."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

MODELS = [("binomial", link) for link in ("logit", "probit", "cloglog", "cauchit")] + [("poisson", "log")]
TERMS = ["x", "z", "x + z", "g", "g + z", "g * h", "g * z", "z + I(2 * z + 1) + g", "0 + g + x"]


def limits_by_lp(x, sides):
    """For each coefficient: 0, ±inf or NaN, by how it can move while no row's fit gets worse."""
    escapes = sides != 0
    cone = {"A_ub": -x[escapes] * sides[escapes, None], "b_ub": np.zeros(escapes.sum())}
    cone |= {"A_eq": x[~escapes], "b_eq": np.zeros((~escapes).sum()), "bounds": (-1, 1)}
    axes = np.eye(x.shape[1])
    up, down = (np.array([linprog(sign * axis, **cone).fun < -1e-7 for axis in axes]) for sign in (-1, 1))
    return np.select([up & down, up, down], [np.nan, np.inf, -np.inf], 0)


@pytest.mark.parametrize("seed", range(90))
def test_diverging_coefficients_are_those_of_the_lp(seed):
    rng, (family, link) = np.random.default_rng(seed), MODELS[seed % 5]
    n, formula = rng.choice([12, 20, 60]), f"y ~ {TERMS[seed % 9]}"
    data = pd.DataFrame({"x": rng.normal(size=n), "z": 1.0 * rng.integers(-2, 3, n)})
    data = data.assign(g=rng.permutation(np.resize(list("abcd"), n)), h=rng.permutation(np.resize(list("uv"), n)))
    eta = rng.choice([1, 3, 10]) * (data.x * rng.integers(2) + rng.normal() * data.z + rng.normal() * (data.g == "a"))
    data["y"] = rng.poisson(np.exp(np.minimum(eta - 1, 2))) if family == "poisson" else 1 * (rng.logistic(size=n) < eta)
    linear = bh.lm(formula, data)
    kept, sides = linear.coef.notna(), np.where(data.y == 0, -1, 1 * (family == "binomial"))
    fit = bh.glm(formula, data.assign(x=data.x * 1e9 ** (seed % 3 - 1)), family=family, link=link)
    wanted = limits_by_lp(linear.design_matrix().loc[:, kept].to_numpy(), sides)
    assert_array_equal(np.where(np.isfinite(fit.coef[kept]), 0, fit.coef[kept]), wanted)
    assert not fit.table().estimable[fit.separated].any()
    assert (fit.anova().deviance.dropna() >= 0).all()


@pytest.mark.parametrize("seed", range(24))
def test_rare_events_in_crossed_factors_and_slopes(seed):
    rng, formula = np.random.default_rng(seed), ["y ~ g + h", "y ~ g * x + h", "y ~ g * (x + z)"][seed % 3]
    data = pd.DataFrame({"x": rng.normal(size=90), "z": rng.normal(size=90), "y": 1 * (rng.random(90) < 0.08)})
    data = data.assign(g=rng.permutation(np.resize(list("abcde"), 90)), h=rng.choice(list("uvwxyz"), 90))
    family = ["binomial", "poisson"][seed % 2]
    fit = bh.glm(formula, data, family=family)
    wanted = limits_by_lp(fit.design_matrix().to_numpy(), np.where(data.y == 0, -1, 1 * (family == "binomial")))
    assert_array_equal(np.where(np.isfinite(fit.coef), 0, fit.coef), wanted)


PANELS = ["x + g", "g + h", "0 + g + x + h", "x * g", "s + g + x", "g + s", "x + g:h", "g * h", "x + g + C(h, sum)"]


@pytest.mark.parametrize("levels", [2, 10**6], ids=["absorbed", "dense"])
@pytest.mark.parametrize("seed", range(36))
def test_short_panels_with_rows_of_no_trials(absorbing, seed, levels):
    absorbing(levels)
    rng = np.random.default_rng(seed)
    g, x, trials = rng.permutation(np.arange(36) % 9), rng.normal(size=36), rng.choice([0, 1, 1, 1, 2], 36)
    y = rng.binomial(trials, 1 / (1 + np.exp(-x - rng.normal(0, 2, 9)[g])))
    data = {"x": x, "y": y, "f": trials - y, "g": g.astype(str), "s": (g // 3).astype(str)}
    data["h"] = rng.permutation(np.resize(list("uvuvuvuw"), 36))
    fit = bh.glm(f"cbind(y, f) ~ {PANELS[seed % 9]}", data, family="binomial")
    rows = fit.design_matrix().to_numpy()[trials > 0]
    kept = np.diff([0, *(np.linalg.matrix_rank(rows[:, : j + 1]) for j in range(rows.shape[1]))]) > 0
    wanted = limits_by_lp(rows[:, kept], (1 * (y == trials) - (y == 0))[trials > 0])
    assert_array_equal(fit.coef[kept].mask(np.isfinite, 0), wanted)
    assert fit.aliased == fit.coef.index[~kept].tolist()
    assert fit.df_resid == len(rows) - kept.sum()
    assert set(fit.aliased) <= set(fit.null_space) <= {*fit.aliased, *fit.separated}


def test_a_reference_level_of_zeros_is_named_and_the_rest_are_limits(rng):
    data = pd.DataFrame({"x": rng.normal(size=90), "g": np.resize(list("abc"), 90)})
    data["y"] = rng.poisson(3, 90) * (data.g != "a")
    with pytest.warns(bh.BetahatWarning, match="g=a has only zero counts"):
        fit = bh.glm("y ~ x + g", data, family="poisson")
    rest = bh.glm("y ~ x + g", data[data.g != "a"], family="poisson")
    assert_allclose(fit.coef, [-np.inf, rest.coef["x"], np.inf, np.inf])
    assert_allclose([fit.se["x"], fit.deviance], [rest.se["x"], rest.deviance])
    assert_allclose(fit.estimate("g[T.c] - g[T.b]").iloc[0, :2].astype(float), rest.table().iloc[2, :2].astype(float))
    assert (fit.fitted[data.g == "a"] == 0).all()
    interval = fit.profile_intervals().loc["g[T.b]"]
    assert 0 < interval.lower < interval.upper == np.inf


@pytest.mark.parametrize("kind", ["complete", "partial", "level", "one row", "overlap"])
def test_large_data(rng, kind):
    n = 160_000
    x, g = rng.normal(size=n), rng.integers(35, size=n)
    y = rng.logistic(size=n) < x
    formula, changes, separated = {
        "complete": ("y ~ x", {"y": x > 0.3}, ["Intercept", "x"]),
        "partial": ("y ~ x", {"x": x.round(), "y": np.where(x.round() == 0, y, x > 0)}, ["x"]),
        "level": ("y ~ x + C(g)", {"y": y & (g != 7)}, ["C(g)[T.7]"]),
        "one row": ("y ~ x + g", {"g": 1.0 * (np.arange(n) == 5)}, ["g"]),
        "overlap": ("y ~ x", {"y": (x > 0) ^ (np.abs(x) < 2e-4)}, []),
    }[kind]
    assert bh.glm(formula, {"x": x, "g": g, "y": y} | changes, family="binomial").separated == separated
