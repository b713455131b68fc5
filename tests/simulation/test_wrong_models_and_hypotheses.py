import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import betahat as bh

LINE = {"x": np.arange(1.0, 11)}
CURVED = {"formula": "y ~ x + I(x^2)", "design": LINE, "coef": [3, 0.2, 0.1], "seed": 1}
ASKED = {"functions": {"gap": "g[T.b] - g[T.c] + 1 = 2", "sum": [0, 1, 1, 0]}, "hypothesis": "g[T.b] = g[T.c] = 0.2"}
SUBJECTS = {"s": np.repeat(np.arange(12), 4), "t": np.tile(np.arange(4.0), 12), "arm": np.repeat([0, 1], 24)}


def drawn(rng, n=60):
    return pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "g": np.resize(list("abc"), n)})


def rows(study):
    return study.table().set_index("parameter")


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("kind", ["ols", "robust", "HC1", "HC3", "HAC", "gls", "glm"])
def test_batched_functions_and_tests_of_a_wrong_model_equal_single_fits(rng, kind, fixed):
    def single(d):
        if kind == "glm":
            return bh.glm("y ~ x + g", d, family="poisson")
        fit = bh.lm("y ~ x + g", d)
        return fit if kind in ("ols", "gls") else fit.robust(None if kind == "robust" else kind)

    options = {"coef": [1, 0.3, 0.2, 0, 0.4], "family": "poisson" if kind == "glm" else None, "reps": 25, "seed": 1}
    estimators = {"batched": kind, "single": single}
    design = drawn(rng) if fixed else drawn
    study = bh.simulate("y ~ x + z + g", design, fit="~ x + g", estimators=estimators, **options, **ASKED)
    table = study.table().set_index(["estimator", "parameter"])
    assert {"gap", "sum", "F"} < set(table.loc["batched"].index)
    assert_allclose(table.loc["batched"], table.loc["single"], rtol=1e-6, atol=1e-9)
    assert_allclose(table.truth["batched"][["x", "gap", "sum"]], [0.3, 0.6, 0.3])


def test_the_default_sandwich_has_its_own_degrees_of_freedom(rng):
    design, single = (
        {"x": rng.lognormal(0, 1.5, 15), "z": rng.normal(size=15)},
        lambda d: bh.lm("y ~ x + z", d).robust(),
    )
    options = {"coef": [0, 0.3, 0.6], "hypothesis": "x = z = 0", "reps": 80, "seed": 1}
    study = bh.simulate(
        "y ~ x + z", design, estimators={"batched": "robust", "single": single, "named": "HC3"}, **options
    )
    rejection = study.table().set_index(["estimator", "parameter"]).rejection
    assert_allclose(rejection["batched"], rejection["single"])
    assert rejection["batched", "x"] < rejection["named", "x"]


@pytest.mark.parametrize(
    ("kind", "parameter", "fit"),
    [
        ("estimate", "x", "y ~ x"),
        ("estimate", "sigma2", "y ~ x"),
        ("t", "x", "y ~ x"),
        ("F", "x", "y ~ x"),
        ("F", None, "y ~ x"),
        ("F", None, None),
        ("estimate", "F", "y ~ x + I(x^2) + I(x^3)"),
    ],
)
def test_draws_follow_the_curve_that_is_drawn_over_them(kind, parameter, fit):
    study = bh.simulate(**CURVED, fit=fit, hypothesis="x = 1, Intercept = 1", reps=40_000)
    figure = study.plot(kind, parameter)
    (x, density), (heights, edges, _) = figure.axes[0].lines[0].get_data(), figure.axes[0].patches[0].get_data()
    plt.close(figure)
    expected = np.interp(edges[1:], x, integrate.cumulative_trapezoid(density, x, initial=0))
    assert_allclose(np.cumsum(heights * np.diff(edges)), expected, atol=0.012)


def test_the_power_of_the_joint_test_is_the_noncentral_f():
    design, options = {"g": np.repeat(list("abc"), 6)}, {"coef": [0, 1, 2], "sigma": 2, "hypothesis": "g"}
    found = rows(bh.simulate("y ~ g", design, **options, reps=100_000, seed=1)).loc["F"]
    assert_allclose(
        [found["mean"], found.rejection], [stats.ncf.mean(2, 15, 3), bh.power("~ g", design, **options)], rtol=0.02
    )
    assert found[["truth", "bias", "rmse", "coverage"]].isna().all()


def test_an_overparameterised_model_estimates_its_contrasts():
    model = {"formula": 'y ~ C(g, coding="full")', "design": {"g": list("aabbb")}, "coef": [1, 2, 5], "seed": 1}
    found = rows(bh.simulate(**model, functions={"gap": [0, -1, 1]}, reps=50_000))
    assert_allclose(found.loc["gap", ["truth", "mean", "sd"]].astype(float), [3, 3, (5 / 6) ** 0.5], rtol=0.01)
    with pytest.raises(bh.NotEstimableError):
        bh.simulate(**model, functions=[0, 1, 0], reps=5)


def test_another_parametrisation_of_the_true_model_is_unbiased():
    found = rows(bh.simulate("y ~ x", LINE, coef=[3, 2], fit="y ~ I(x - 5)", reps=10, seed=1))
    assert_allclose(found.truth[:2], [13, 2])


def test_a_smaller_model_as_the_estimator_has_not_failed():
    study = bh.simulate(**CURVED, estimators={"line": lambda d: bh.lm("y ~ x", d)}, reps=20)
    assert list(rows(study).index) == ["Intercept", "x", "sigma2", "sigma2_mle"]
    assert study.failures.empty
    assert_allclose(study.draws, bh.simulate(**CURVED, fit="y ~ x", reps=20).draws)


def test_integrated_squared_error_of_a_fitted_line():
    estimators = {"batched": "ols", "fit": lambda d: bh.lm("y ~ x", d)}
    study = bh.simulate(**CURVED, fit="y ~ x", estimators=estimators, reps=10)
    draws = study.draws.loc["batched"]
    gaps = [np.polynomial.Polynomial([a - 3, b - 0.2, -0.1]) for a, b in zip(draws.Intercept, draws.x, strict=True)]
    assert_allclose(study.losses(over=(0, 12)).ise, np.mean([(gap**2).integ()(12) for gap in gaps]))
    with pytest.raises(bh.BetahatError, match="one numeric variable"):
        bh.simulate("y ~ x + z", drawn, coef=[1, 1, 1], reps=3, seed=1).losses(over=(0, 1))
    with pytest.raises(bh.BetahatError, match="truth names none"):
        bh.study(lambda rng: 1.0, {"same": float}, truth={"mu": 1}, reps=3, seed=1).losses(over=(0, 1))


def test_random_effects_have_their_covariance():
    seen, covariance = [], np.array([[2, -0.5], [-0.5, 0.6]])
    keep = {"keep": lambda d: seen.append(d.y.to_numpy().reshape(-1, 3)) or {"t": 0}}
    design = {"s": np.repeat(np.arange(20_000), 3), "t": np.tile([0.0, 1, 2], 20_000)}
    bh.simulate("y ~ t + (t | s)", design, coef=[1, 2], random_cov={"s": covariance}, estimators=keep, reps=1, seed=1)
    z = np.array([[1, 0], [1, 1], [1, 2]])
    assert_allclose(np.cov(seen[0].T), z @ covariance @ z.T + np.eye(3), atol=0.08)


def test_a_design_with_subjects_has_the_power_of_their_means():
    model = {
        "formula": "y ~ arm + t + (1 | s)",
        "design": SUBJECTS,
        "coef": [0, 1.5, 0],
        "random_cov": {"s": 1},
        "seed": 1,
    }
    known = bh.simulate(**model, estimators=["gls", "ols"], reps=20_000).table().set_index(["estimator", "parameter"])
    assert_allclose(known.sd[:, "arm"], (1.25 / 3) ** 0.5, rtol=0.02)
    assert known.coverage["ols", "arm"] < 0.85 < 0.94 < known.coverage["gls", "arm"]
    estimators = {"mixed": "lmer", "means": lambda d: bh.lm("y ~ arm", d.groupby("s").mean())}
    study = bh.simulate(**model | {"random_cov": {"s": 9}}, estimators=estimators, hypothesis="arm = 0", reps=8)
    assert_allclose(study.draws.F["mixed"], study.draws.F["means"], rtol=1e-5)
    assert rows(study).truth["var(Intercept | s)"] == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "log(y) ~ x"}, "same response"),
        ({"functions": "exp(x)"}, "linear functions"),
        ({"functions": "x"}, "Label the functions"),
        ({"hypothesis": "x >= 0"}, "equalities"),
        ({"random_cov": {"s": 1}}, "random terms"),
        ({"formula": "y ~ x + (x | s)"}, r'\{"s": \[1, 1\]\}'),
        ({"formula": "y ~ x + (x | s)", "random_cov": {"s": 1}}, "each of Intercept"),
        ({"formula": "y ~ x + (x | s)", "random_cov": {"s": [[1, 2], [2, 1]]}}, "no covariance"),
        ({"estimators": "lmer"}, "not known"),
        ({"estimators": lambda d: {"slope": 1}}, "gives none of"),
    ],
)
def test_bad_input(options, message):
    design = LINE | {"s": np.arange(10) // 2}
    with pytest.raises(bh.BetahatError, match=message):
        bh.simulate(**{"formula": "y ~ x", "design": design, "coef": [1, 2], "reps": 5, "seed": 1} | options)
