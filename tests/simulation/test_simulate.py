import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from threadpoolctl import threadpool_limits

import betahat as bh

LINE = {"x": np.arange(1.0, 11)}
FORMULA = "y ~ x + g + offset(o)"


def drawn(rng, n=40):
    return pd.DataFrame({"x": rng.normal(size=n), "g": np.resize(list("abc"), n), "o": rng.uniform(0, 0.3, n)})


def assert_same_fits(study):
    columns = study.draws.loc["single"].dropna(axis=1, how="all").columns
    for values in (study.draws[columns], study.draws_se[columns]):
        assert_allclose(values.loc["batched"], values.loc["single"], rtol=1e-6, atol=1e-9)
    table = study.table().set_index(["estimator", "parameter"])
    assert_allclose(table.loc["batched"].loc[columns], table.loc["single"].loc[columns], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("kind", ["ols", "HC0", "HC1", "HC2", "HC3", "HC4", "HAC"])
def test_batched_least_squares_equals_lm_on_the_same_draws(rng, kind, fixed):
    def single(d):
        return bh.lm(FORMULA, d) if kind == "ols" else bh.lm(FORMULA, d).robust(kind)

    options = {"coef": [1, 0.3, 0, -1], "sigma": 2, "errors": "heteroskedastic", "reps": 15, "seed": 1}
    design = drawn(rng) if fixed else drawn
    assert_same_fits(bh.simulate(FORMULA, design, estimators={"batched": kind, "single": single}, **options))


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(("family", "link"), [("binomial", None), ("binomial", "probit"), ("poisson", None)])
def test_batched_glm_equals_glm_on_the_same_draws(rng, family, link, fixed):
    estimators = {"batched": "glm", "single": lambda d: bh.glm(FORMULA, d, family=family, link=link)}
    design = drawn(rng, 120) if fixed else lambda rng: drawn(rng, 120)
    options = {"coef": [0.1, 0.5, 0, -0.4], "family": family, "link": link, "reps": 15, "seed": 1}
    assert_same_fits(bh.simulate(FORMULA, design, estimators=estimators, **options))


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("cov", [bh.AR1(0.6), bh.Exchangeable("g", 0.3), np.diag(np.arange(1.0, 41)) + 0.5])
def test_batched_gls_equals_gls_on_the_same_draws(rng, cov, fixed):
    estimators = {"batched": "gls", "single": lambda d: bh.gls("y ~ x", d, cov=cov)}
    design = drawn(rng) if fixed else drawn
    assert_same_fits(bh.simulate("y ~ x", design, coef=[1, 2], errors=cov, estimators=estimators, reps=10, seed=1))


@pytest.mark.parametrize(
    ("name", "family", "single"),
    [
        ("huber", None, lambda d: bh.rlm("y ~ x", d)),
        ("mm", None, lambda d: bh.rlm("y ~ x", d, method="mm")),
        ("quantile", None, lambda d: bh.rq("y ~ x", d)),
        ("firth", "binomial", lambda d: bh.glm("y ~ x", d, family="binomial", firth=True)),
    ],
)
def test_named_estimators(name, family, single):
    estimators = {"batched": name, "single": single}
    assert_same_fits(bh.simulate("y ~ x", drawn, coef=[0, 1], family=family, estimators=estimators, reps=3, seed=1))


def test_separation_is_counted_as_glm_finds_it():
    estimators = {"batched": "glm", "single": lambda d: bh.glm("y ~ x", d, family="binomial")}
    with pytest.warns(bh.BetahatWarning, match="separation"):
        study = bh.simulate("y ~ x", LINE, coef=[-4, 0.8], family="binomial", estimators=estimators, reps=60, seed=1)
    assert_same_fits(study)
    assert 10 < study.table().failures[1] < 50


def test_a_drawn_design_that_loses_a_level_keeps_the_other_coefficients():
    def design(rng):
        return {"x": rng.normal(size=12), "g": ["a", "b", *rng.choice(list("abc"), 10, p=[0.45, 0.45, 0.1])]}

    estimators = {"batched": "ols", "single": lambda d: bh.lm("y ~ x + g", d)}
    with pytest.warns(bh.BetahatWarning, match="does not determine"):
        study = bh.simulate("y ~ x + g", design, coef=[1, 2, 3, 4], estimators=estimators, reps=30, seed=1)
    assert_same_fits(study)
    assert list(study.table().query("failures > 0").parameter) == ["g[T.c]"] * 2


@pytest.mark.parametrize(
    ("errors", "law"),
    [
        ("normal", stats.norm()),
        (("t", 4), stats.t(4, scale=0.5**0.5)),
        (("skewed", 1), stats.gamma(4, -2, 0.5)),
        (lambda rng, n: rng.uniform(-1, 1, n), stats.uniform(-1, 2)),
    ],
)
def test_errors_have_their_stated_distribution(errors, law):
    seen = []
    keep = {"keep": lambda d: seen.extend(d.y) or {"Intercept": 0}}
    bh.simulate("y ~ 1", {"x": np.zeros(5000)}, coef=[3], sigma=2, errors=errors, estimators=keep, reps=2, seed=1)
    assert stats.kstest((np.array(seen) - 3) / 2, law.cdf).pvalue > 0.01


def test_table_summarises_the_draws_across_batches():
    study = bh.simulate("y ~ x", LINE, coef={"x": 2, "Intercept": 1e6}, reps=40_000, seed=1)
    table, errors = study.table().set_index("parameter"), study.draws - [1e6, 2, 1, 1]
    assert_allclose([table.bias, table.sd, table.rmse], [errors.mean(), errors.std(), (errors**2).mean() ** 0.5])
    assert_allclose(table.mean_se, study.draws_se.mean())
    assert_allclose(table.rmse_mcse, (errors**2).sem() / (2 * table.rmse))
    assert_allclose(study.losses().distance, np.hypot(errors.Intercept, errors.x).mean())


def test_draws_depend_on_the_seed_alone(monkeypatch):
    def run(seed):
        return bh.simulate("y ~ x", LINE, coef=[3, 2], reps=50_000, seed=seed)

    first = run(1)
    assert not first.table().equals(run(2).table())
    monkeypatch.setattr("betahat.simulation.runner._KEPT_VALUES", 1)
    with threadpool_limits(1):
        again = run(1)
    assert again.table().equals(first.table())
    assert again.draws.equals(first.draws)


def test_ten_million_replications_take_bounded_memory():
    tracemalloc.start()
    try:
        with threadpool_limits(2):
            table = bh.simulate("y ~ x", LINE, coef=[3, 2], reps=10_000_000, seed=1).table()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400e6
    assert abs(table.bias[2]) < 3.5 * table.bias_mcse[2] < 1e-3


@pytest.mark.parametrize(
    ("kind", "parameter", "law"),
    [
        ("estimate", "x", stats.norm(0.2, 82.5**-0.5)),
        ("estimate", "sigma2", stats.chi2(8, scale=1 / 8)),
        ("t", "x", stats.t(8)),
        ("F", "x", stats.ncf(1, 8, 0.04 * 82.5)),
    ],
)
def test_plots_show_the_theoretical_density(kind, parameter, law):
    figure = bh.simulate("y ~ x", LINE, coef=[3, 0.2], reps=2000, seed=1).plot(kind, parameter)
    x, density = figure.axes[0].lines[0].get_data()
    plt.close(figure)
    assert_allclose(density, law.pdf(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef": [1]}, "coef"),
        ({"sigma": -1}, "positive"),
        ({"reps": 1e5}, "whole number"),
        ({"seed": -1}, "seed"),
        ({"errors": "cauchy"}, "skewed"),
        ({"errors": ("ar1", 1)}, "between -1 and 1"),
        ({"errors": bh.AR1()}, "needs its parameter"),
        ({"errors": lambda rng, n: [1.0]}, "must return n = 10"),
        ({"family": "poisson", "sigma": 2}, "Leave out sigma"),
        ({"estimators": ["glm"]}, "'glm' is not known"),
        ({"estimators": [lambda d: 1, lambda d: 2]}, "same name"),
        ({"formula": "log(y) ~ x"}, "plain name"),
        ({"design": {"x": [1, 2]}}, "no degrees of freedom"),
        ({"design": {"x": [1, 2, 3, 4, np.nan]}}, "incomplete"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.simulate(**{"formula": "y ~ x", "design": LINE, "coef": [1, 2], "reps": 5, "seed": 1} | options)
