import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import betahat as bh

MASS = "body_mass_g ~ flipper_length_mm + bill_length_mm + species"


def skewed(rng, power, n=60):
    d = pd.DataFrame({"x": rng.uniform(0, 1, n), "g": rng.choice(list("abc"), n), "w": rng.uniform(0.5, 2, n)})
    level = 1 + 2 * d.x + 0.2 * rng.normal(size=n)
    return d.assign(y=level ** (1 / power) if power else np.exp(3 * level), f=rng.integers(1, 4, n))


def test_boxcox_equals_r(penguins):
    found = bh.boxcox(MASS, penguins.dropna())
    assert_allclose(found.lmbda, 0.74860401892, atol=1e-6)  # optimize() of MASS::boxcox
    assert_allclose([found.test(0).statistic, found.test(1).statistic], [14.450110488, 1.7162257348], rtol=1e-7)


@pytest.mark.parametrize("power", [-2, 0, 0.3, 4])
@pytest.mark.parametrize(
    ("terms", "options"), [("x + g", {}), ("0 + x", {}), ("0 + g + x", {"weights": "w", "freq": "f"})]
)
def test_boxcox_maximises_the_likelihood_of_refits(rng, power, terms, options):
    d = skewed(rng, power)

    def deviance(lmbda):
        fit = bh.lm(f"t ~ {terms}", d.assign(t=special.boxcox(d.y, lmbda)), **options)
        return -2 * (fit.loglik + (lmbda - 1) * np.sum(np.log(d.y) * (d.f if options else 1)))

    found, best = bh.boxcox(f"y ~ {terms}", d, **options), optimize.minimize_scalar(deviance, (-0.1, 0.1))
    assert_allclose(found.lmbda, best.x, atol=1e-5)
    assert_allclose([deviance(end) - best.fun for end in found.interval(0.9)], stats.chi2.ppf(0.9, 1), rtol=1e-6)
    assert_allclose(found.test(1).statistic, deviance(1) - best.fun, rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("power", [-2, 0, 4])
def test_boxcox_does_not_depend_on_units(rng, unit, power):
    d, new = skewed(rng, power), {"x": [0.2, 0.9]}
    plain, scaled = bh.boxcox("y ~ x", d), bh.boxcox("y ~ x", d.assign(y=d.y * unit))
    assert_allclose(scaled.lmbda, plain.lmbda, atol=1e-6)
    assert_allclose(scaled.predict(new, "prediction") / unit, plain.predict(new, "prediction"), rtol=1e-5)


@pytest.mark.parametrize("lmbda", [0, 0.5, -1])
def test_predictions_are_back_transformed(rng, lmbda):
    d, new = skewed(rng, 2), {"x": [0.2, 0.6]}
    linear = bh.lm("t ~ x", d.assign(t=special.boxcox(d.y, lmbda)))
    found, columns = bh.boxcox("y ~ x", d, lmbda=lmbda), ["estimate", "lower", "upper"]
    assert_allclose(found.fit.coef, linear.coef)
    expected = special.inv_boxcox(linear.predict(new, "prediction")[columns], lmbda)
    assert_allclose(found.predict(new, "prediction")[columns], expected)
    assert "medians" in str(found)


def test_a_response_that_barely_varies_keeps_its_digits(rng):
    d = skewed(rng, 1).assign(y=lambda d: d.y + 1500)
    found = bh.boxcox("I(y * w / w) ~ x", d, lmbda=-200)
    scaled = bh.lm("t ~ x", d.assign(t=(d.y / 1502) ** -200))
    assert_allclose(found.predict() - 1500, 1502 * scaled.fitted ** (-1 / 200) - 1500)


@pytest.mark.parametrize(("power", "copies"), [(-1.5, 1), (-3, 1), (-1.5, 200)])
def test_boxcox_finds_the_highest_of_several_peaks(power, copies):
    y = np.tile(np.arange(2.0, 50), copies)
    found = bh.boxcox("y ~ x", {"x": np.round(1e7 * y**power), "y": y})
    assert_allclose(found.lmbda, power, atol=0.01)
    assert found.interval()[0] < found.lmbda < found.interval()[1]


def test_boxcox_keeps_its_digits_where_one_group_dwarfs_the_rest():
    groups = [np.full(15, 9.0), np.linspace(70, 110, 15), np.linspace(80, 140, 15), np.linspace(380, 470, 15)]

    def deviance(lmbda):
        rss = sum(np.var(group**lmbda / lmbda) for group in groups[1:])
        return 60 * np.log(rss) - 2 * lmbda * np.log(groups).sum()

    found = bh.boxcox("y ~ C(g)", {"y": np.ravel(groups), "g": np.arange(60) // 15})
    best = optimize.minimize_scalar(deviance, (-9, -8))
    assert_allclose([found.lmbda, found.test(-2).statistic], [best.x, deviance(-2) - best.fun], rtol=1e-5)


def test_a_likelihood_without_a_maximum_is_refused_unless_the_power_is_given():
    d = {"y": [1, 1, 1, 2, 2, 2, 50, 60, 70.0], "g": list("aaabbbccc")}
    with pytest.raises(bh.ConvergenceError, match="Give lmbda"):
        bh.boxcox("y ~ g", d)
    assert "no maximum" in str(bh.boxcox("y ~ g", d, lmbda=0))


def test_an_exact_power_is_found():
    assert_allclose(bh.boxcox("y ~ x", {"x": np.arange(1, 9), "y": np.arange(1, 9) ** 2}).lmbda, 0.5, atol=1e-7)


def test_a_log_response_predicts_medians(rng):
    fit, new = bh.lm("log(y) ~ x", skewed(rng, 0)), {"x": [0.5]}
    assert_allclose(fit.predict(new, scale="response"), np.exp(fit.predict(new)))


def test_boxcox_refuses_what_it_cannot_transform(rng):
    d = skewed(rng, 1)
    with pytest.raises(bh.DataError, match=r"positive response.*row 5"):
        bh.boxcox("y ~ x", d.assign(y=d.y.mask(d.index == 5, 0)))
    with pytest.raises(bh.DataError, match="constant"):
        bh.boxcox("y ~ x", d.assign(y=2.0))
    with pytest.raises(bh.BetahatError, match="finite number"):
        bh.boxcox("y ~ x", d).test(np.nan)


def test_ridge_equals_mass(penguins):
    # r <- lm.ridge(f, d, lambda = c(5, 50)); coef(r); r$GCV; and optimize() of the latter
    expected = [
        [349.50383883, -3563.8325578, 26.609263764, 56.898192403, -684.18024745, 167.64360969],
        [366.46757160, -2233.8394216, 22.492003740, 42.919036667, -476.50010787, 363.56252831],
    ]
    fit = bh.ridge(MASS, penguins.dropna(), penalty=5)
    assert_allclose([fit.gcv, *fit.coef], expected[0], rtol=1e-9)
    assert_allclose(fit.path([5, 50]).drop(columns="df"), expected, rtol=1e-9)
    assert_allclose(bh.ridge(MASS, penguins.dropna()).penalty, 1.9886783653, rtol=1e-4)


@pytest.mark.parametrize(("n", "p", "intercept"), [(30, 4, True), (30, 4, False), (8, 15, True)])
def test_ridge_solves_its_normal_equations(rng, n, p, intercept):
    x, y, w = rng.normal(size=(n, p)) + 5, rng.normal(size=n) + 100, rng.uniform(0.5, 2, n)
    x[:, -1] = x[:, 0] - x[:, 1]
    fit = bh.ridge(y, x, penalty=2.5, weights=w, intercept=intercept)
    squares = w @ (x - intercept * np.average(x, axis=0, weights=w)) ** 2 / n
    design, penalties = fit.design_matrix().to_numpy(), np.append([0] * intercept, 2.5 * squares)
    smoother = np.linalg.solve(design.T * w @ design + np.diag(penalties), design.T * w)
    assert_allclose(fit.coef, smoother @ y, rtol=1e-8)
    assert_allclose([fit.fitted, fit.predict(x)], [design @ smoother @ y] * 2)
    assert_allclose(fit.effective_df, np.trace(design @ smoother))
    sigma = np.sqrt(w @ fit.residuals**2 / (n - fit.effective_df))
    assert_allclose(fit.se, sigma * np.sqrt(smoother**2 @ (1 / w)))


def test_ridge_without_a_penalty_is_least_squares(penguins):
    formula = MASS + " + offset(100 * bill_depth_mm)"
    ridge, plain = bh.ridge(formula, penguins, penalty=0), bh.lm(formula, penguins)
    assert_allclose([ridge.coef, ridge.se], [plain.coef, plain.se])
    assert_allclose(ridge.residuals, plain.residuals, atol=1e-8)


def test_ridge_offers_no_inference(penguins):
    fit = bh.ridge(MASS, penguins)
    assert fit.table()[["p_value", "lower", "upper"]].isna().all(axis=None)
    for call in (fit.anova, fit.robust, fit.bootstrap, lambda: fit.predict(interval="confidence")):
        with pytest.raises(bh.BetahatError, match="biased"):
            call()
    for penalty in (-1, [1, 2]):
        with pytest.raises(bh.BetahatError, match="at least 0"):
            bh.ridge(MASS, penguins, penalty=penalty)
