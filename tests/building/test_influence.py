import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

MASS = "body_mass_g ~ flipper_length_mm + bill_length_mm + species"
N = 20
SIGMA = 0.6 ** np.abs(np.subtract.outer(range(N), range(N))) * np.sqrt(np.outer(range(1, N + 1), range(1, N + 1)))
MODELS = {
    "plain": lambda d: bh.lm("y ~ x + g", d),
    "weighted": lambda d: bh.lm("y ~ x + g + offset(z)", d, weights="w"),
    "restricted": lambda d: bh.lm("y ~ x + z + g", d, weights="w", restrict="x + 2*z = 1"),
    "deficient": lambda d: bh.lm("y ~ x + z + I(x - z) + g", d),
    "origin": lambda d: bh.lm("I(y * 1e12) ~ 0 + I(x * 1e-12) + z", d),
    "known covariance": lambda d: bh.gls("y ~ x + g", d, cov=SIGMA[np.ix_(d.index, d.index)]),
    "AR1": lambda d: bh.gls("y ~ x + z", d, cov=bh.AR1(0.7, time="t")),
    "weighted AR1": lambda d: bh.gls("y ~ x + z", d, cov=bh.AR1(0.7, time="t"), weights="w"),
    "power variance": lambda d: bh.gls("y ~ x + z", d, cov=bh.PowerVariance("w", 0.8)),
    "exchangeable": lambda d: bh.gls("y ~ x + z", d, cov=bh.Exchangeable("g", 0.4), restrict="x = z"),
}


@pytest.fixture
def data(rng):
    d = pd.DataFrame(rng.normal(size=(N, 3)) + 3, columns=["x", "z", "y"])
    return d.assign(g=np.resize(list("abc"), N), w=rng.uniform(0.3, 3, N), t=np.arange(N), f=rng.integers(1, 4, N))


@pytest.mark.parametrize("name", MODELS)
def test_influence_equals_refitting_without_each_row(data, name):
    fit = MODELS[name](data)
    influence, dfbetas = fit.influence(), fit.dfbetas()
    ginv, kept = fit.ginv().to_numpy(), fit.coef.notna().to_numpy()
    spreads = np.sqrt(ginv.diagonal()[kept])
    metric = np.linalg.pinv(ginv[np.ix_(kept, kept)] / np.outer(spreads, spreads), rcond=1e-10)
    for row in data.index:
        without = MODELS[name](data.drop(index=row))
        change = (fit.coef - without.coef)[kept] / spreads
        distance, gain = change @ metric @ change, fit.rss - without.rss
        expected = [
            gain / fit.sigma2,
            gain / without.sigma2,
            distance / fit.rank / fit.sigma2,
            distance / without.sigma2,
        ]
        found = influence.loc[row, ["std_residual", "student_residual", "cooks_d", "dffits"]] ** [2, 2, 1, 2]
        assert_allclose(found, expected, rtol=1e-7, atol=1e-12)
        assert_allclose(dfbetas.loc[row][kept], change / without.sigma, rtol=1e-7, atol=1e-12)
    assert dfbetas.loc[:, ~kept].isna().all(axis=None)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "origin"])
def test_leverage_is_the_slope_of_a_fitted_value_in_its_response(data, name):
    fit = MODELS[name](data)
    slopes = [MODELS[name](data.assign(y=data.y + (data.index == i))).fitted[i] - fit.fitted[i] for i in data.index]
    assert_allclose(fit.influence().leverage, slopes, atol=1e-12)


def test_a_frequency_counts_as_repeated_rows(data):
    counted = bh.lm("y ~ x + g", data, freq="f", weights="w")
    repeated = bh.lm("y ~ x + g", data.loc[data.index.repeat(data.f)], weights="w")
    assert_allclose(counted.influence(), repeated.influence().groupby(level=0).first())
    assert_allclose(counted.dfbetas(), repeated.dfbetas().groupby(level=0).first())
    assert_allclose(counted.criteria(), repeated.criteria())
    unordered = ["durbin_watson", "breusch_godfrey"]
    assert_allclose(counted.diagnose().drop(unordered), repeated.diagnose().drop(unordered))


def test_a_row_that_fits_itself_has_no_residual(data):
    influence = bh.lm("y ~ x + g", data.assign(g=data.g.mask(data.index == 4, "alone"))).influence()
    assert influence.leverage[4] == 1
    assert influence.loc[4].iloc[1:].isna().all()
    assert influence.drop(4).notna().all(axis=None)


def test_many_rows_and_levels(rng):
    d = pd.DataFrame({"g": rng.integers(60, size=41_000), "x": rng.normal(size=41_000), "y": rng.normal(size=41_000)})
    d.loc[7, "x"] = np.nan
    leverage, used = bh.lm("y ~ x + C(g)", d).influence().leverage, d.dropna().groupby("g").x
    within = d.x.dropna() - used.transform("mean")
    pd.testing.assert_series_equal(
        leverage, 1 / used.transform("size") + within**2 / (within @ within), check_names=False
    )


def test_glm_equals_r(penguins):
    # g <- glm(sex == "male" ~ body_mass_g + bill_depth_mm, binomial); the five of row 1, by
    # hatvalues, rstandard, rstudent, cooks.distance and dffits
    fit = bh.glm("sex ~ body_mass_g + bill_depth_mm", penguins, family="binomial")
    expected = [0.014397152466, 0.83694296972, 0.83451233959, 0.00203670090578, 0.14342998543]
    assert_allclose(fit.influence().iloc[0], expected, rtol=1e-6)
    assert_allclose(fit.dfbetas().iloc[0], [-0.057976591328, 0.036975079678, 0.073594445282], rtol=1e-6)
    assert_allclose(fit.vif().gvif, 4.4132426799, rtol=1e-6)


def test_criteria(penguins):
    fit = bh.lm(MASS, penguins.dropna())
    aic, n, r = (
        4833.2034133,
        333,
        5,
    )  # R: AIC(m), and below BIC(m), adj.r.squared, sum((resid(m) / (1 - hatvalues(m)))^2)
    expected = {
        "adj_r2": 0.82216168666,
        "aic": aic,
        "aicc": aic + 2 * 6 * 7 / (n - 7),
        "bic": 4856.0522682,
        "press": 38879486.062,
        "gcv": n * fit.rss / (n - r) ** 2,
        "aic_per_obs": (aic - 2) / n,
        "sc_per_obs": (aic - 12 + r * np.log(n)) / n,
    }
    assert fit.criteria().to_dict() == pytest.approx(expected, rel=1e-10)


def test_vif_equals_car(penguins):
    vif = bh.lm(MASS, penguins.dropna()).vif()
    assert_allclose(
        vif, [[5.8257423521, 1, 2.4136574637], [4.4726657211, 1, 2.1148677786], [11.3852538558, 2, 1.8369007]]
    )


@pytest.mark.parametrize("terms", ["x * {g} + z", "x * z * {g}", "{g} * {h} * x", "{g} / x + z", "poly(x, 2) * {h}"])
def test_weighted_vif_is_a_ratio_of_determinants_of_centred_sum_coded_columns(rng, data, terms):
    data = data.assign(h=rng.choice(list("stt"), len(data)), x=data.x + 5)
    centred = data.assign(**{name: data[name] - np.average(data[name], weights=data.w) for name in "xz"})
    weights = None if "poly" in terms else "w"
    plain = bh.lm("y ~ " + terms.format(g="g", h="h"), data, weights=weights)
    fit = bh.lm("y ~ " + terms.format(g='C(g, coding="sum")', h='C(h, coding="sum")'), centred, weights=weights)
    matrix, det = fit.vcov.to_numpy()[1:, 1:], np.linalg.det
    owners = np.repeat(plain.terms, plain.vif().df)
    for term in plain.terms:
        own = owners == term
        expected = det(matrix[own][:, own]) * det(matrix[~own][:, ~own]) / det(matrix)
        assert_allclose(plain.vif().gvif[term], expected)


def test_vif_is_one_in_an_orthogonal_design(rng):
    d = pd.MultiIndex.from_product([list("abc"), list("st"), [1.7e9, 1.7e9 + 60, 1.7e9 + 600], [1, 2]])
    d = d.to_frame(index=False, name=["g", "h", "time", "dose"]).assign(y=rng.normal(size=36))
    assert_allclose(bh.lm("y ~ (g + h + time + dose)^3", d).vif().gvif, 1)


def test_vif_is_infinite_only_for_confounded_terms(data):
    vif = bh.lm("y ~ x + z + I(x + z) + g", data).vif().gvif
    assert np.isinf(vif[:3]).all()
    assert_allclose(vif["g"], bh.lm("y ~ x + z + g", data).vif().gvif["g"])


def test_condition_indices_equal_the_svd_of_unit_columns(data):
    fit = bh.lm("y ~ x + I(z + 1000) + g", data, weights="w")
    x = fit.design_matrix().to_numpy() * np.sqrt(data[["w"]].to_numpy())
    _, singular, axes = np.linalg.svd(x / np.linalg.norm(x, axis=0))
    shares = (axes / singular[:, None]) ** 2
    assert_allclose(
        fit.condition_indices(), np.column_stack([singular[0] / singular, shares / shares.sum(0)]), atol=1e-10
    )


def test_an_exact_dependency_has_an_infinite_index_and_names_its_columns(data):
    last = bh.lm("y ~ x + z + I(x + z) + w", data).condition_indices().iloc[-1]
    assert_allclose(last, [np.inf, 0, 1, 1, 1, 0], atol=1e-12)
