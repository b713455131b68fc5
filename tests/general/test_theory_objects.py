import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh


@pytest.fixture
def d(rng):
    d = pd.DataFrame(rng.normal(size=(30, 3)), columns=list("xzy"))
    return d.assign(x=d.x + 50, g=np.resize(list("abc"), 30), w=rng.uniform(0.5, 2, 30), f=rng.integers(1, 4, 30))


@pytest.mark.parametrize("options", [{}, {"weights": "w", "freq": "f"}, {"restrict": "x + z = 1"}])
@pytest.mark.parametrize("terms", ["x * g + z", "0 + x + z", "x + z + I(x - z) + offset(w)"])
def test_rss_and_likelihood_anywhere(rng, d, terms, options):
    fit = bh.lm(f"y ~ {terms}", d, **({"restrict": "x + z = 1"} if "restrict" in options else options))
    points = rng.normal(size=(4, len(fit.coef)))
    errors = (d.y - d.w * ("offset" in terms)).to_numpy() - points @ fit.design_matrix().to_numpy().T
    w, f = (d.w.to_numpy(), d.f.to_numpy()) if "freq" in options else (1, np.ones(30))
    assert_allclose(fit.rss_at(points), errors**2 * w @ f)
    assert_allclose(fit.loglik_at(points, 3), stats.norm.logpdf(errors, scale=3 / np.sqrt(w)) @ f)
    assert_allclose([fit.rss_at(fit.coef), fit.loglik_at(fit.coef)], [fit.rss, fit.loglik])


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_a_gls_likelihood_is_the_multivariate_normal_density(d, method, tmp_path):
    bh.gls("y ~ x", d, cov=bh.AR1(0.6), method=method).save(tmp_path / "fit.json")
    covariance = 4 * 0.6 ** np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
    expected = stats.multivariate_normal(0.1 * d.x, covariance).logpdf(d.y)
    assert_allclose(bh.load(tmp_path / "fit.json").loglik_at({"x": 0.1}, sigma=2), expected)


def test_absorbed_effects_take_their_best_values(d):
    assert_allclose(bh.lm("y ~ x | g", d).rss_at([2]), bh.lm("I(y - 2 * x) ~ g", d).rss)


def test_bad_parameter_values(d):
    fit = bh.lm("y ~ x", d)
    with pytest.raises(bh.BetahatError, match="each of the 2"):
        fit.rss_at([1, 2, 3])
    with pytest.raises(bh.BetahatError, match="positive"):
        fit.loglik_at([1, 2], 0)


def test_a_design_without_a_response_estimates_what_its_fit_does(d):
    d = d.assign(h=np.where(d.g == "a", "s", np.resize(list("st"), 30)))
    design, fit = (
        bh.estimability("y ~ g * h + x", d.drop(columns="y"), weights="w"),
        bh.lm("y ~ g * h + x", d, weights="w"),
    )
    assert (design.rank, design.df_resid, design.aliased) == (6, 24, fit.aliased)
    assert_allclose(design.design_matrix() @ design.null_space, 0, atol=1e-10)
    assert_allclose(design.estimable_functions(), fit.estimable_functions())
    assert list(design.is_estimable("x, h[T.t], g[T.b], h[T.t] + g[T.b]:h[T.t]")) == [True, False, True, True]
    assert_allclose(design.project(d.y), fit.fitted)
    assert "no rows with g=a, h=t" in str(design)
    assert "Every coefficient is estimable" in str(bh.estimability("~ x", d))
