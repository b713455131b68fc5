"""glmer against lme4 and glmmTMB, integrals on a grid, and dense formulas."""

import json

import numpy as np
import pandas as pd
import pytest
from estimators.clinic_data import clinics
from numpy.testing import assert_allclose
from scipy import special, stats

import betahat as bh
from betahat.cli import main

DATA = clinics()
# From glmer_reference.R.
LME4 = {
    "y ~ x + t + (1 | a)": [-223.0177, 0.4330564, 0.6919892, 0.1343492, 0.4187085, 1.022594, -1.470331, 0.6075141],
    "cbind(s, f) ~ x + t + (x | a)": [
        -444.4443,
        0.3456482,
        0.5750473,
        0.1135665,
        0.2840174,
        0.5660117,
        -0.570561,
        0.3845496,
    ],
    "cbind(s, f) ~ x + t + (x || a) + (1 | b)": [
        -433.2875,
        0.3864513,
        0.545468,
        0.1112542,
        0.2878533,
        0.5527781,
        -0.6049727,
        0.3904002,
    ],
    "k ~ x + t + (x | a) + (1 | b) + (1 | c)": [
        -644.5549,
        0.3784114,
        0.7490609,
        0.08281889,
        0.2062936,
        0.3022205,
        -0.2143384,
        0.3760189,
    ],
}
GLMMTMB = {
    "probit": [-439.9002, 0.2059449, 0.3319667, 0.04451887, 0.1640177, 0.1805585, 1],
    "cloglog": [-441.4214, 0.2285029, 0.3681973, 0.04917343, 0.1808477, 0.2183573, 1],
    "log": [-645.814, 0.3831356, 0.6944645, 0.05458757, 0.2675281, 0.5346014, 3.896065],
}
PROFILE = [0.3097468, 0.9509653, 0.07036904, 0.2969727, -0.5004611, 0.3775808, 0.08445916, 0.7646584]


@pytest.mark.parametrize("formula", LME4)
def test_laplace_equals_lme4(formula):
    fit = bh.glmer(formula, DATA, family="poisson" if formula[0] == "k" else "binomial", nodes=1)
    own = [table["a"].iloc[0, 0] for table in (fit.random_cov, fit.random_effects, fit.random_effects_se)]
    assert fit.loglik == pytest.approx(LME4[formula][0], abs=1e-4)
    assert_allclose([*fit.coef[1:], *fit.se[1:], *own], LME4[formula][1:], rtol=1e-4)


@pytest.mark.parametrize("link", GLMMTMB)
def test_other_links_and_theta_equal_glmmtmb(link):
    response, family = ("k", "negative_binomial") if link == "log" else ("cbind(s, f)", "binomial")
    fit = bh.glmer(f"{response} ~ x + t + (1 | a) + (1 | b)", DATA, family=family, link=link)
    ours = [fit.loglik, *fit.coef[1:], *fit.se[1:], fit.random_cov["a"].iloc[0, 0], fit.theta or 1]
    assert_allclose(ours, GLMMTMB[link], rtol=2e-4)
    assert (fit.table().df == np.inf).all()


@pytest.mark.parametrize(("family", "term"), [("binomial", "1"), ("poisson", "0 + x"), ("negative_binomial", "1")])
def test_quadrature_maximises_the_integral_on_a_grid(family, term):
    data = DATA[DATA.index % 10 < 3]
    y, grid = (data.y if family == "binomial" else data.k).to_numpy()[:, None], np.linspace(-8, 8, 401)
    fit = bh.glmer(f"{'y' if family == 'binomial' else 'k'} ~ x + ({term} | a)", data, family=family)

    def loglik(point):
        x = data.x.to_numpy()[:, None]
        eta = point[0] + point[1] * x + point[2] * grid * (1 if term == "1" else x)
        if family == "negative_binomial":
            rows = stats.nbinom.logpmf(y, point[3], point[3] / (point[3] + np.exp(eta)))
        else:
            rows = y * eta - (np.logaddexp(0, eta) if family == "binomial" else np.exp(eta) + special.gammaln(y + 1))
        return special.logsumexp(rows.reshape(36, 3, -1).sum(axis=1), axis=1, b=stats.norm.pdf(grid) * 0.04).sum()

    point = np.array([*fit.coef, np.sqrt(fit.random_cov["a"].iloc[0, 0]), *([fit.theta] if fit.theta else [])])
    steps = np.diag(1e-3 * np.maximum(np.abs(point), 1))
    gradient = np.array([loglik(point + step) - loglik(point - step) for step in steps]) / 2
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [[sum(i * j * loglik(point + i * u + j * v) for i, j in signs) / -4 for u in steps] for v in steps]
    assert fit.nodes > 1 and fit.loglik == pytest.approx(loglik(point), abs=3e-5)
    assert gradient @ np.linalg.solve(hessian, gradient) < 1e-7
    assert_allclose(fit.vcov, (steps @ np.linalg.inv(hessian) @ steps)[:2, :2], rtol=1e-3)


@pytest.mark.parametrize(
    "terms", ["(1 | a)", "(x | a) + (1 | b)", "(1 | row) + (1 | a) + (1 | c)", "(1 | row) + (x | c)"]
)
def test_effects_and_intervals_equal_the_dense_formulas(terms, monkeypatch):
    monkeypatch.setattr("betahat.models.glmer.precision._DENSE_EFFECTS", 0)
    monkeypatch.setattr("betahat.models.glmer.precision._RUN_VALUES", 50)
    data = DATA[::2].assign(row=np.arange(180))
    fit, x = bh.glmer(f"k ~ x + {terms}", data, family="poisson", nodes=1), np.column_stack([np.ones(180), data.x])
    parts = []
    for name, cov in fit.random_cov.items():
        values, vectors = np.linalg.eigh(cov)
        scaled = x[:, : len(cov)] @ (vectors * np.sqrt(np.maximum(values, 0)))
        parts.append((pd.get_dummies(data[name]).to_numpy()[:, :, None] * scaled[:, None]).reshape(180, -1))
    z, fixed, u = np.hstack(parts), x @ fit.coef.to_numpy(), 0
    for _ in range(30):
        mean = np.exp(fixed + z @ (u := u + np.zeros(z.shape[1])))
        precision = np.eye(len(u)) + z.T * mean @ z
        u = u + np.clip(np.linalg.solve(precision, z.T @ (data.k - mean) - u), -1, 1)
    laplace = stats.poisson.logpmf(data.k, mean).sum() - u @ u / 2 - np.linalg.slogdet(precision)[1] / 2
    spread = z @ np.linalg.solve(precision, z.T)
    left = x - spread * mean @ x
    predicted = fit.predict(data, "confidence", scale="link")
    assert fit.loglik == pytest.approx(laplace, abs=1e-6)
    assert_allclose([fit.fitted, np.exp(predicted.estimate)], [mean, mean], rtol=1e-7)
    assert_allclose(predicted.se**2, np.diag(spread + left @ fit.vcov.to_numpy() @ left.T), rtol=1e-6)


def test_units_row_order_and_coding_change_nothing(rng):
    plain = bh.glmer("cbind(s, f) ~ x + t + (x | a)", DATA, family="binomial")
    other = DATA.assign(x=1.7e9 + 1e5 * DATA.x, a=[f"p{a}" for a in DATA.a], n=DATA.s + DATA.f).iloc[
        rng.permutation(360)
    ]
    fit = bh.glmer("s / n ~ x + t + I(1 - t) + (x | a)", other, family="binomial", weights="n")
    assert fit.aliased == ["I(1 - t)"] and fit.aic == pytest.approx(plain.aic, abs=1e-6)
    assert_allclose(fit.table().statistic["x"], plain.table().statistic["x"], rtol=1e-5)
    assert_allclose(fit.fitted.sort_index(), plain.fitted, rtol=1e-6)


def test_many_levels_take_shorter_differences_to_the_same_errors(rng, monkeypatch):
    g, x = np.arange(4000) // 4, rng.normal(size=4000)
    data = {"g": g, "x": x, "y": rng.poisson(np.exp(x / 2 + rng.normal(size=1000)[g]))}
    quick = bh.glmer("y ~ x + (1 | g)", data, family="poisson", nodes=1)
    monkeypatch.setattr("betahat.models.glmer.search._MANY_LEVELS", 10**6)
    assert_allclose(quick.se, bh.glmer("y ~ x + (1 | g)", data, family="poisson", nodes=1).se, rtol=3e-6)


@pytest.mark.parametrize("terms", ["(1 | g)", "(x | g)", "(x || g)"])
def test_a_variance_of_zero_is_exact_and_gives_the_glm(terms):
    data = {"g": np.arange(40) // 4, "x": np.tile([0, 0, 1, 1], 10), "y": np.tile([1, 4, 2, 7], 10)}
    fit, plain = bh.glmer(f"y ~ x + {terms}", data, family="poisson"), bh.glm("y ~ x", data, family="poisson")
    assert fit.singular and not fit.random_cov["g"].any(axis=None) and "exactly 0" in str(fit)
    assert_allclose([*fit.coef, *fit.se, fit.loglik], [*plain.coef, *plain.se, plain.loglik], rtol=1e-6)
    assert bh.compare(plain, fit).statistic == 0


def test_counts_without_overdispersion_give_the_poisson_fit():
    with pytest.warns(bh.BetahatWarning, match="theta is infinite"):
        fit = bh.glmer("s ~ x + offset(log(s + f)) + (1 | a)", DATA, family="negative_binomial")
    poisson = bh.glmer(fit.formula, DATA, family="poisson")
    assert fit.theta == np.inf
    assert_allclose([*fit.coef, *fit.se, fit.loglik], [*poisson.coef, *poisson.se, poisson.loglik], rtol=1e-5)


def test_separated_rows_are_left_out():
    data = DATA.assign(h=np.where(DATA.index % 7 == 0, "rare", "usual"), k=lambda d: d.k * (d.h == "usual"))
    with pytest.warns(bh.BetahatWarning, match="h=rare has only zero counts"):
        fit = bh.glmer("k ~ x + h + (1 | a)", data, family="poisson")
    rest = bh.glmer("k ~ x + (1 | a)", data[data.h == "usual"], family="poisson")
    assert fit.separated == ["Intercept", "h[T.usual]"] and (fit.fitted[data.h == "rare"] == 0).all()
    assert_allclose([fit.coef["x"], fit.se["x"], fit.loglik], [rest.coef["x"], rest.se["x"], rest.loglik], rtol=1e-6)
    with pytest.warns(bh.BetahatWarning, match="Complete separation"):
        whole = bh.glmer("I(x > 0) ~ x + (1 | a)", DATA, family="binomial")
    assert whole.coef["x"] == np.inf and whole.loglik == pytest.approx(0)


def test_tests_of_fixed_and_random_terms():
    small, large = (bh.glmer(f"y ~ {terms} + (1 | a)", DATA, family="binomial") for terms in ("x", "x + t"))
    assert_allclose(large.anova().statistic, (large.coef / large.se)[1:] ** 2)
    assert bh.compare(small, large).statistic == pytest.approx(2 * (large.loglik - small.loglik), abs=1e-4)
    crossed = bh.glmer("y ~ x + (1 | a) + (1 | b)", DATA, family="binomial")
    ratio = 2 * (crossed.loglik - bh.glmer(small.formula, DATA, family="binomial", nodes=1).loglik)
    assert bh.compare(crossed, small).p_value == pytest.approx(stats.chi2.sf(ratio, 1) / 2, rel=1e-5)


def test_predictions_means_and_saving(tmp_path):
    fit = bh.glmer("cbind(s, f) ~ x + C(t) + (x | a) + (1 | c)", DATA, family="binomial")
    fit.save(tmp_path / "fit.json")
    new, loaded = {"x": [0, 0], "t": [0, 0], "a": [3, 99], "c": [0, 99]}, bh.load(tmp_path / "fit.json")
    effects = fit.random_effects["a"].loc[3, "Intercept"] + fit.random_effects["c"].loc[0, "Intercept"]
    for each in (fit, loaded):
        assert_allclose(each.predict(new), special.expit(fit.coef["Intercept"] + np.array([effects, 0])))
        assert_allclose(
            each.predict({"x": 0, "t": 0}, "confidence", scale="link", random=False).se, fit.se["Intercept"]
        )
        assert_allclose(each.means("t").pairs().se, fit.se["C(t)[T.1]"])
    assert str(loaded) == str(fit) and "nested in c" in str(fit)
    assert_allclose(loaded.random_effects_se["a"], fit.random_effects_se["a"])
    assert len(fit.plot().axes) >= 4 and len(fit.plot_random_effects().axes) == 3


def test_the_command_and_other_sources(tmp_path, capsys):
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    fit = bh.glmer("k ~ x + (1 | a)", DATA, family="negative_binomial", nodes=3, theta=4)
    main(["fit", fit.formula, str(path), "--family", "negative_binomial", "--nodes", "3", "--theta", "4", "--json"])
    assert json.loads(capsys.readouterr().out)["loglik"] == pytest.approx(fit.loglik, rel=1e-10)
    parts = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=3)
    assert_allclose(bh.glmer(fit.formula, parts, family=fit.family, nodes=3, theta=4).fitted, fit.fitted, rtol=1e-7)


def test_variance_intervals_equal_lme4():
    fit = bh.glmer("k ~ x + t + (x | a) + (1 | b)", DATA, family="poisson")
    assert_allclose(fit.variance_intervals()[["lower", "upper"]].to_numpy().ravel(), PROFILE, rtol=2e-4)


def test_a_variance_that_may_be_zero_has_the_lower_limit_zero():
    data = DATA.assign(g=DATA.index % 7)
    fit, plain = (
        bh.glmer("y ~ x + (1 | g)", data, family="binomial"),
        bh.glmer("y ~ x + (1 | a)", data, family="binomial"),
    )
    assert fit.variance_intervals().lower.item() == 0 < fit.variance_intervals().upper.item() < 1
    assert plain.icc == pytest.approx(1 / (1 + np.pi**2 / 3 / plain.random_cov["a"].iloc[0, 0]))


def test_the_parametric_bootstrap_is_near_the_hessian():
    fit = bh.glmer("cbind(s, f) ~ x + t + (1 | a)", DATA, family="binomial", nodes=1)
    assert_allclose(fit.bootstrap(50, seed=1).se, fit.se, rtol=0.3)


def test_the_bootstrap_widens_the_interval_between_few_levels():
    rng, g = np.random.default_rng(2), np.arange(48) // 8
    data = {"g": g, "t": g % 2, "y": rng.poisson(np.exp(2 + rng.normal(size=6)[g]))}
    fit = bh.glmer("y ~ t + (1 | g)", data, family="poisson", nodes=1)
    found = fit.bootstrap(199, seed=1)
    row = found.table().loc["t"]
    # With normal responses the exact limits would be t(4) √(6/4) = 3.4 standard errors away.
    assert 2.7 < (row.upper - row.estimate) / fit.se["t"] < 4.5
    assert_allclose(np.abs(found.table(1 - row.p_value).loc["t", ["lower", "upper"]]).min(), 0, atol=1e-9)
    assert "bootstrap()" in str(fit)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "no random term"),
        ("y ~ C(c) + (1 | c)", {}, "either fixed or random"),
        ("y ~ x + (1 | a) + (1 | a:c)", {}, "cannot be told from"),
        ("y ~ x + (1 | x)", {}, "too few binary rows"),
        ("y ~ x + (t | a)", {}, "too few or too alike"),
        ("I(a %% 3 == 0) ~ x + (1 | a)", {}, "grows without bound"),
        ("y ~ x + (x | a)", {"nodes": 5}, "one scalar random term"),
        ("y ~ x + (1 | a)", {"nodes": 0}, "at least 1"),
        ("y ~ x + (1 | a)", {"link": "log"}, "not known"),
        ("k ~ x + (1 | a)", {"family": "quasipoisson"}, "level for each row"),
    ],
)
def test_bad_models_are_explained(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.glmer(formula, DATA, **{"family": "binomial", **options})
