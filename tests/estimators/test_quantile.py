"""Quantile regression against a linear programme and quantreg."""

import numpy as np
import pandas as pd
import pytest
from estimators.trial_data import trial
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.optimize import linprog

import betahat as bh

TERMS = ["1", "x", "z", "z + g", "g * z", "x + h", "0 + x + z", "g + h", "x + z + I(x + z)"]


def check_against_lp(rng, n, terms, tau, kind, weighted):
    data = pd.DataFrame({"x": rng.normal(size=n), "z": 1.0 * rng.integers(3, size=n)})
    data = data.assign(g=rng.permutation(np.resize(list("aaabbc"), n)), h=rng.integers(35, size=n).astype(str))
    errors = rng.standard_t(rng.choice([1, 3, 30]), n)
    y = [data.x + errors, np.round(data.z + errors), np.maximum(errors.round(), 0), data.x + errors * (errors > 1)][
        kind
    ]
    w = 10 ** rng.uniform(-2, 2, n) if weighted else np.ones(n)
    fit = bh.rq(f"y ~ {terms}", data.assign(y=y), tau=tau, weights=w if weighted else None)
    # Any feasible point of the dual bounds the loss from below, so rows that are alike or far off may move together.
    residuals, rows = fit.residuals.to_numpy()[:, None], np.column_stack([fit.design_matrix(), y])
    far = np.abs(residuals) > np.sort(np.abs(residuals), axis=None)[min(n - 1, 1500)] + 1e-9
    lots = np.unique(np.where(far, 1e9 * np.sign(residuals), rows), return_inverse=True, axis=0)[1]
    sums = sparse.csr_array((w, (lots.ravel(), np.arange(n)))) @ rows
    dual = linprog(-sums[:, -1], A_eq=sums[:, :-1].T, b_eq=np.zeros(rows.shape[1] - 1), bounds=(tau - 1, tau))
    assert fit.objective == pytest.approx(-dual.fun, rel=1e-8, abs=1e-9)
    assert fit.objective == pytest.approx(w @ (fit.residuals * (tau - (fit.residuals < 0))), rel=1e-8, abs=1e-9)


@pytest.mark.parametrize("seed", range(72))
def test_objective_equals_the_lp(seed):
    rng = np.random.default_rng(seed)
    n, tau = rng.choice([8, 30, 100, 1000]), rng.choice([0.5, 0.25, 0.9, 0.001, 0.999])
    check_against_lp(rng, n, TERMS[seed % 9], tau, seed % 4, seed % 5 == 0)


@pytest.mark.parametrize(
    ("terms", "tau", "kind", "weighted"), [("x + z", 0.5, 0, False), ("x + h", 0.98, 0, True), ("z + g", 0.3, 1, False)]
)
def test_large_problems_equal_the_lp(rng, terms, tau, kind, weighted):
    check_against_lp(rng, 42_000, terms, tau, kind, weighted)


@pytest.mark.parametrize("seed", range(16))
def test_many_levels_with_and_without_ties_equal_the_lp(seed):
    rng = np.random.default_rng(seed)
    terms, tau = ["g + h", "h", "h * z", "x + h"][seed // 4], rng.choice([0.5, 0.1, 0.95])
    check_against_lp(rng, 2500, terms, tau, seed % 4, seed % 3 == 0)


@pytest.mark.parametrize(("tau", "counts"), [(0.5, False), (0.2, False), (0.5, True)])
def test_a_large_factor_equals_the_sparse_lp(rng, tau, counts):
    x, g = rng.normal(size=2400), np.arange(2400) % 600
    y = rng.poisson(np.exp(1 + x / 2)) if counts else x + g % 7 + rng.standard_t(2, 2400)
    columns = sparse.vstack([x[None], sparse.csr_array((np.ones(2400), (g, np.arange(2400))))])
    dual = linprog(-y, A_eq=columns, b_eq=np.zeros(601), bounds=(tau - 1, tau))
    fit = bh.rq("y ~ x + C(g)", {"x": x, "y": y, "g": g}, tau=tau)
    assert_allclose([fit.objective, fit.residuals @ (tau - (fit.residuals < 0))], -dual.fun, rtol=1e-9)


# coef(summary(rq(y ~ x + size, tau, d, weights = w), se = "nid"))[, 1:2]
FROM_R = {
    0.1: [-1.2479914, -1.3413927, 2.4040405, 0.30316055, 0.45927189, 0.23194345],
    0.5: [-0.93108198, -1.1259261, 2.5283593, 0.28189663, 0.43791109, 0.17625275],
    0.77: [0.097747912, -0.78992472, 2.1315356, 0.25571203, 0.38547264, 0.1500318],
}


@pytest.mark.parametrize("unit", [1, 1e-12, 1e12])
def test_coefficients_and_errors_equal_quantreg_in_any_unit(unit):
    fits = bh.rq("y ~ x + size", trial().assign(y=lambda d: d.y * unit), tau=list(FROM_R), weights="w")
    for tau, wanted in FROM_R.items():
        assert_allclose(np.append(fits[tau].coef, fits[tau].se) / unit, wanted, rtol=1e-6)


def test_the_df_are_half_of_the_rows_that_give_the_density():
    # quantreg::bandwidth.rq(0.77, 90)
    assert_allclose(bh.rq("y ~ x", trial(), tau=0.77).table().df, 90 * 0.1413154, rtol=1e-6)


def test_means_of_a_one_way_fit_are_the_groups_quantiles():
    data = trial()
    wanted = data.groupby("g").y.apply(np.quantile, 0.25, method="inverted_cdf")
    assert_allclose(bh.rq("y ~ g", data, tau=0.25).means("g").table().estimate, wanted)


def test_sandwich_and_bootstrap_are_near_the_asymptotic_error(rng):
    fit = bh.rq("y ~ 1", {"y": rng.permutation(stats.norm.ppf((np.arange(1500) + 0.5) / 1500))})
    errors = [fit.se, fit.robust().se, fit.bootstrap(300, seed=1).se]
    assert_allclose(errors, np.sqrt(np.pi / 2 / 1500), rtol=0.15)


def test_a_model_without_columns():
    assert bh.rq("y ~ 0", {"y": [1.0, -2, 3]}).objective == 3


@pytest.mark.parametrize("tau", [0, 1, 50, [], "median", np.nan])
def test_bad_tau(tau):
    with pytest.raises(bh.BetahatError, match="strictly between"):
        bh.rq("y ~ x", trial(), tau=tau)
