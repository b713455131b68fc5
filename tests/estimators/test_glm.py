"""Generalised linear models against R, statsmodels and direct optimisation."""

from math import nan

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from estimators.trial_data import trial
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import betahat as bh
from betahat.models.glm.families import FAMILY_LINKS

DATA = trial()

# m <- glm(RESPONSE ~ x + g + offset(o), family(make.link(link)), d, weights = w, control = glm.control(1e-14)), or
# MASS::glm.nb; c(coef(m)[2], sqrt(vcov(m)[2, 2]), deviance(m), m$null.deviance, AIC(m),
#                 drop1(m)["g", "Deviance"] - deviance(m), cooks.distance(m)[1], rstandard(m)[1])
FROM_R = {
    "gaussian identity": [1.502547, 0.1813373, 31.76737, 58.2667, 140.494, 0.8633871, 0.02643456, -1.488987],
    "gaussian log": [0.8609522, 0.1039985, 31.09993, 58.24487, 138.5829, 0.7081741, 0.01921585, -1.332237],
    "gaussian inverse": [-0.4713321, 0.05813329, 30.61016, 58.46005, 137.1543, 0.7037403, 0.01406177, -1.27255],
    "binomial logit": [1.737999, 0.224088, 90.23564, 156.7099, 426.8285, 2.353056, 0.0255686, -1.470003],
    "binomial probit": [1.076395, 0.13692, 90.26814, 156.5874, 426.861, 2.320343, 0.02520455, -1.475784],
    "binomial cloglog": [1.302868, 0.1644175, 89.53249, 156.64, 426.1254, 2.265603, 0.02176707, -1.403055],
    "binomial cauchit": [1.468356, 0.2074489, 89.84253, 156.6558, 426.4354, 2.289659, 0.02628274, -1.403174],
    "binomial log": [0.9272122, 0.1139021, 89.09078, 156.5376, 425.6836, 2.128092, 0.017195, -1.335587],
    "binomial identity": [0.4104115, 0.04958039, 90.44875, 156.1562, 427.0416, 2.147309, 0.02364979, -1.494536],
    "quasibinomial logit": [1.737999, 0.2247979, 90.23564, 156.7099, nan, 2.353056, 0.02540734, -1.465361],
    "quasibinomial probit": [1.076395, 0.1373658, 90.26814, 156.5874, nan, 2.320343, 0.02504125, -1.470995],
    "quasibinomial cloglog": [1.302868, 0.1643345, 89.53249, 156.64, nan, 2.265603, 0.02178906, -1.403763],
    "quasibinomial cauchit": [1.468356, 0.2077578, 89.84253, 156.6558, nan, 2.289659, 0.02620464, -1.401088],
    "quasibinomial log": [0.9272122, 0.1135373, 89.09078, 156.5376, nan, 2.128092, 0.01730567, -1.339879],
    "quasibinomial identity": [0.4104115, 0.04977081, 90.44875, 156.1562, nan, 2.147309, 0.02346917, -1.488819],
    "poisson log": [0.9730207, 0.1025531, 256.1214, 348.8688, 788.4393, 0.5192704, 0.07544008, -2.95059],
    "poisson identity": [7.948588, 0.8624645, 260.2734, 348.8182, 792.5913, 1.441055, 0.08872353, -3.191623],
    "poisson sqrt": [1.402874, 0.1491817, 257.8922, 348.8441, 790.2102, 0.967983, 0.08489275, -3.075525],
    "quasipoisson log": [0.9730207, 0.1768309, 256.1214, 348.8688, nan, 0.5192704, 0.02537366, -1.711194],
    "quasipoisson identity": [7.948588, 1.490988, 260.2734, 348.8182, nan, 1.441055, 0.02968746, -1.8462],
    "quasipoisson sqrt": [1.402874, 0.2574388, 257.8922, 348.8441, nan, 0.967983, 0.02850715, -1.782218],
    "negative_binomial log": [
        0.95587973,
        0.14131268,
        138.13438,
        185.95515,
        756.6697,
        0.48225503,
        0.043672808,
        -2.3531788,
    ],
    "negative_binomial identity": [
        7.7273302,
        1.1988976,
        137.97939,
        182.99588,
        758.66479,
        1.0213308,
        0.046566803,
        -2.4887865,
    ],
    "negative_binomial sqrt": [
        1.3711496,
        0.20635726,
        138.03238,
        184.67098,
        757.49508,
        0.77453114,
        0.046821819,
        -2.4291135,
    ],
    "gamma inverse": [-0.4722994, 0.05726886, 9.928533, 18.26326, 182.4299, 0.2830419, 0.02194345, -1.651684],
    "gamma log": [0.8336604, 0.1006111, 9.932327, 18.19455, 182.4821, 0.3464532, 0.02804124, -1.767317],
    "gamma identity": [1.38551, 0.173036, 10.11123, 18.20069, 184.9219, 0.3958731, 0.03051142, -1.906313],
    "inverse_gaussian inverse_squared": [
        -0.51816915,
        0.066427398,
        6.4206928,
        11.01635,
        191.92751,
        0.13734784,
        0.017587784,
        -1.7013987,
    ],
    "inverse_gaussian inverse": [
        -0.47565568,
        0.058970803,
        6.303919,
        11.020858,
        189.44965,
        0.21566064,
        0.024771948,
        -1.8309041,
    ],
    "inverse_gaussian log": [0.8242584, 0.1028058, 6.263329, 10.98206, 188.5776, 0.2642026, 0.02952714, -1.957817],
    "inverse_gaussian identity": [
        1.3312334,
        0.17500569,
        6.3749903,
        10.985304,
        190.96315,
        0.27159782,
        0.028793416,
        -2.0636129,
    ],
}
RESPONSES = {"binomial": "cbind(s, f)", "poisson": "count", "negative_binomial": "count"}


@pytest.mark.parametrize(("family", "link"), [(f, link) for f, links in FAMILY_LINKS.items() for link in links])
def test_every_family_and_link_equals_r(family, link):
    response = RESPONSES.get(family.removeprefix("quasi"), "size")
    fit = bh.glm(f"{response} ~ x + g + offset(o)", DATA, family=family, link=link, weights="w")
    first = fit.influence().iloc[0]
    ours = [fit.coef["x"], fit.se["x"], fit.deviance, fit.null_deviance, fit.aic, fit.anova().deviance["g"]]
    assert_allclose([*ours, first.cooks_d, first.std_residual], FROM_R[f"{family} {link}"], rtol=2e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit", "log", "identity"])
def test_profile_interval_ends_raise_the_deviance_by_the_critical_value(link):
    fit = bh.glm("cbind(s, f) ~ x + g", DATA, family="binomial", link=link)
    for end in fit.profile_intervals(0.9).loc["x"]:
        held = bh.glm("cbind(s, f) ~ g + offset(held)", DATA.assign(held=end * DATA.x), family="binomial", link=link)
        assert held.deviance - fit.deviance == pytest.approx(stats.chi2.ppf(0.9, 1), rel=1e-6)


@pytest.mark.parametrize(("family", "response"), [("gaussian", "y"), ("quasipoisson", "count")])
def test_an_estimated_dispersion_gives_f_tests_and_t_profiles(family, response):
    small, large = (bh.glm(f"{response} ~ {terms}", DATA[:12], family=family) for terms in ("x", "x + g"))
    ratio = (small.deviance - large.deviance) / 2 / large.dispersion
    assert_allclose([large.anova().p_value["g"], bh.compare(small, large).p_value], stats.f.sf(ratio, 2, 8))
    if family == "gaussian":
        assert_allclose(large.profile_intervals(), large.table()[["lower", "upper"]], rtol=1e-6)


def test_an_estimated_theta_gives_t_tests():
    estimated, given = (bh.glm("count ~ x", DATA, family="negative_binomial", theta=theta) for theta in (None, 4))
    assert (estimated.table().df == 88).all() and (given.table().df == np.inf).all()
    assert_allclose(estimated.table().p_value, 2 * stats.t.sf(np.abs(estimated.coef / estimated.se), 88))
    with pytest.raises(bh.BetahatError, match="differ in theta"):
        bh.compare(bh.glm("count ~ 1", DATA, family="negative_binomial", theta=2), given)


def test_residuals_predictions_and_sandwich_equal_statsmodels():
    fit = bh.glm("count ~ x + g", DATA, family="poisson")
    model = sm.GLM(DATA["count"], fit.design_matrix(), sm.families.Poisson())
    theirs = model.fit(tol=1e-14)
    assert_allclose(fit.deviance_residuals, theirs.resid_deviance, atol=1e-9)
    assert_allclose(fit.pearson_residuals, theirs.resid_pearson, atol=1e-9)
    assert_allclose(fit.residuals, theirs.resid_response, atol=1e-9)
    assert_allclose(fit.predict(DATA, scale="link"), np.log(theirs.mu))
    assert_allclose(fit.predict(DATA, interval="confidence").se, theirs.get_prediction().se, rtol=1e-6)
    assert_allclose(fit.robust("HC0").se, model.fit(tol=1e-14, cov_type="HC0").bse, rtol=1e-6)
    cell_means = bh.glm("count ~ g", DATA, family="poisson").means("g", scale="response").table().estimate
    assert_allclose(cell_means, DATA.groupby("g")["count"].mean())


def test_forms_of_a_binomial_response_agree():
    grouped = bh.glm("cbind(s, f) ~ x", DATA, family="binomial")
    long = pd.concat([DATA.assign(y="yes", n=DATA.s), DATA.assign(y="no", n=DATA.f)])
    for fit in (
        bh.glm("s / 8 ~ x", DATA, family="binomial", weights=np.full(90, 8)),
        bh.glm("y ~ x", long, family="binomial", freq="n"),
        bh.glm('I(y == "yes") ~ x', long, family="binomial", weights="n"),
    ):
        assert_allclose([fit.coef, fit.se], [grouped.coef, grouped.se], rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize(("family", "link"), [("gaussian", "log"), ("gamma", None), ("inverse_gaussian", "log")])
def test_units_change_no_test(family, link, unit):
    plain, scaled = (
        bh.glm("size ~ x + I(x^2)", data, family=family, link=link).table().statistic
        for data in (DATA, DATA.assign(x=DATA.x * unit, size=DATA["size"] / unit))
    )
    assert_allclose(scaled[1:], plain[1:], rtol=1e-7)


def test_a_column_of_ones_counts_as_the_intercept():
    own = bh.glm(DATA["count"], np.column_stack([np.ones(90), DATA.x]), family="poisson")
    assert own.null_deviance == pytest.approx(bh.glm("count ~ 1", DATA, family="poisson").deviance)


def test_firth_maximises_the_penalised_likelihood():
    x = np.column_stack([np.ones(12), np.arange(12.0)])
    y = 1.0 * (x[:, 1] > 4)

    def penalised(coef):
        p = special.expit(x @ coef)
        return -stats.bernoulli.logpmf(y, p).sum() - np.linalg.slogdet(x.T * (p * (1 - p)) @ x)[1] / 2

    best = optimize.minimize(penalised, [0, 0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14}).x
    assert_allclose(bh.glm(y, x, family="binomial", firth=True).coef, best, rtol=1e-6)


def test_negative_binomial_without_overdispersion_is_the_poisson_fit():
    with pytest.warns(bh.BetahatWarning, match="theta is infinite"):
        fit = bh.glm("s ~ x", DATA, family="negative_binomial")
    poisson = bh.glm("s ~ x", DATA, family="poisson")
    assert fit.theta == np.inf
    assert_allclose([*fit.coef, fit.loglik], [*poisson.coef, poisson.loglik])


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_warm_start_changes_nothing(rng, family, on_cluster):
    data = pd.DataFrame({"x": rng.normal(size=160_000), "z": np.sort(rng.random(160_000))})
    data["y"] = rng.poisson(np.exp(data.x / 2)) if family == "poisson" else 1 * (rng.logistic(size=len(data)) < data.x)
    model = sm.Poisson if family == "poisson" else sm.Logit
    theirs = model(data.y, sm.add_constant(data[["x", "z"]])).fit(disp=0, tol=1e-12)
    if on_cluster:
        data = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=3)
    fit = bh.glm("y ~ x + z", data, family=family)
    assert_allclose([fit.coef, fit.se], [theirs.params, theirs.bse], rtol=2e-8)
    assert fit.iterations <= 4


def test_an_outlier_that_the_warm_start_misses_does_no_harm(rng):
    x, y = rng.standard_cauchy(200_000) ** 3, rng.gamma(20, size=200_000)
    fit = bh.glm(y, x, family="gamma", link="log")
    scores = np.array([np.ones(len(x)), x]) * (y / fit.fitted.to_numpy() - 1)
    assert_allclose(scores.sum(axis=1) * fit.se, 0, atol=1e-8)


@pytest.mark.parametrize("outlier", [100, 2000])
@pytest.mark.parametrize("family", ["negative_binomial", "gamma"])
def test_a_mean_too_large_for_floats_at_the_maximum(rng, family, outlier):
    x = np.append(rng.normal(size=40_000), outlier)
    mean = np.exp(1 + np.append(x[:-1], 0))
    y = rng.negative_binomial(2, 2 / (2 + mean)) if family == "negative_binomial" else rng.gamma(2, mean / 2)
    fit = bh.glm(y, x, family=family, link="log")

    def loglik(coef, theta):
        eta = coef[0] + coef[1] * x
        if family == "gamma":
            return -np.sum(y * np.exp(-eta) + eta)
        constants = special.gammaln(y + theta) - special.gammaln(theta) - special.gammaln(y + 1) + theta * np.log(theta)
        return np.sum(constants + y * eta - (y + theta) * np.logaddexp(np.log(theta), eta))

    start = [*fit.coef, fit.theta or 1]
    best = optimize.minimize(lambda p: -loglik(p[:2], p[2]), start, method="Nelder-Mead", options={"fatol": 1e-9})
    assert loglik(start[:2], start[2]) == pytest.approx(-best.fun, rel=1e-12)
    assert family == "gamma" or fit.loglik == pytest.approx(-best.fun, rel=1e-12)


def test_bootstrap_is_near_the_sandwich():
    fit = bh.glm("count ~ x", DATA, family="poisson")
    assert_allclose(fit.bootstrap(400, seed=1).se, fit.robust("HC1").se, rtol=0.15)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("count ~ x", {"family": "binomial"}, "between 0 and 1"),
        ("-count ~ x", {"family": "poisson"}, "at least 0"),
        ("s - 1 ~ x", {"family": "gamma"}, "positive"),
        ("cbind(s, -f) ~ x", {"family": "binomial"}, "both counts"),
        ("g ~ x", {"family": "binomial"}, "two levels"),
        ("s ~ x", {"family": "tweedie"}, "not known"),
        ("s ~ x", {"family": "poisson", "link": "logit"}, "not known"),
        ("size ~ x", {"family": "gamma", "firth": True}, "firth=True needs"),
        ("s ~ x", {"family": "poisson", "theta": 2}, "theta"),
    ],
)
def test_bad_input_is_explained(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.glm(formula, DATA, **options)


def test_deviance_tests_allow_for_an_estimated_theta():
    smaller, fit = (bh.glm(formula, DATA, family="negative_binomial") for formula in ("count ~ x", "count ~ x + g"))
    row, share = fit.anova().loc["g"], fit.df_resid / fit.nobs
    assert_allclose(row.p_value, stats.f.sf(share * row.deviance / row.df, row.df, fit.df_resid))
    found, ratio = bh.compare(smaller, fit), 2 * (fit.loglik - smaller.loglik)
    assert_allclose([found.statistic, found.p_value], [ratio, stats.f.sf(share * ratio / row.df, row.df, fit.df_resid)])
