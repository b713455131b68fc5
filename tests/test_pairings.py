"""Every pairing of model and feature works or is refused as the manual's tables say, and its answer is checked."""

import re
from functools import cache, partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from oracles import mixed_frame

import betahat as bh

FRAME = mixed_frame(np.random.default_rng(3), 160).assign(g=np.arange(160) // 8, f=1 + np.arange(160) % 3)
FRAME["count"] = np.random.default_rng(4).poisson(np.exp(0.3 * FRAME.x))
FRAME["near"], FRAME["nearer"] = FRAME.x + FRAME.z, 3 * FRAME.x + FRAME.u
X = np.column_stack([np.ones(160), FRAME.x])

MODELS = {
    "lm": (bh.lm, "y ~ x + a", {}),
    "absorbed lm": (bh.lm, "y ~ x + a | g", {}),
    "absorbed glm": (bh.glm, "count ~ x + a | g", {"family": "poisson"}),
    "gls": (bh.gls, "y ~ x + a", {"cov": bh.Exchangeable("g", 0.3)}),
    "lmer": (bh.lmer, "y ~ x + a + (1 | g)", {}),
    "iv": (bh.iv, "y ~ a | x ~ near + nearer", {}),
    "absorbed iv": (bh.iv, "y ~ a | g | x ~ near + nearer", {}),
    "glm": (bh.glm, "count ~ x + a", {"family": "poisson"}),
    "glmer": (bh.glmer, "count ~ x + a + (1 | g)", {"family": "poisson"}),
    "rq": (bh.rq, "y ~ x + a", {}),
    "rlm": (bh.rlm, "y ~ x + a", {}),
    "ridge": (bh.ridge, "y ~ x + a", {}),
    "nls": (bh.nls, "y ~ k + x0 * x", {"start": {"k": 1, "x0": 1}}),
    "m_estimate": (bh.m_estimate, lambda t, d: np.square(d.y - X @ t), {}),
    "z_estimate": (bh.z_estimate, lambda t, d: X * (d.y.to_numpy() - X @ t)[:, None], {}),
}


close = partial(assert_allclose, rtol=1e-5, atol=1e-9, equal_nan=False)


def fitted(model, data=FRAME, response=None, **options):
    function, first, own = MODELS[model]
    if not isinstance(first, str):
        return function(first, [0, 0], data, **options)
    return function(re.sub("^y", response or "y", first), data, **own, **options)


@cache
def plain(model):
    return fitted(model)


def slope(fit):
    return "x" if "x" in fit.coef else fit.coef.index[1]


def finite(*results):
    assert all(np.isfinite(np.asarray(result, float)).all() for result in results)


def same(fit, expected):
    close([fit.coef, fit.se], [expected.coef, expected.se])


# Each check takes a model's name. It raises a BetahatError where the model refuses the feature.
CHECKS = {}


def feature(name):
    return lambda check: CHECKS.setdefault(name, check)


@feature("`weights=`")
def weights(model):
    """A row of weight 0 counts for nothing, and other weights matter."""
    kept = FRAME.index % 7 > 0
    fit = fitted(model, FRAME.assign(w=FRAME.w * kept), weights="w")
    same(fit, fitted(model, FRAME[kept], weights="w"))
    assert not np.allclose(fit.coef, fitted(model, FRAME[kept]).coef)


@feature("`sampling_weights=`")
def sampling_weights(model):
    fit = fitted(model, sampling_weights="w")
    close(fit.coef, fitted(model, weights="w").coef)
    same(fit, fitted(model, FRAME.assign(w=1000 * FRAME.w), sampling_weights="w"))


@feature("`freq=`")
def freq(model):
    same(fitted(model, freq="f"), fitted(model, FRAME.loc[FRAME.index.repeat(FRAME.f)]))


@feature("`restrict=`")
def restrict(model):
    fit = fitted(model, restrict="x = 1")
    close([fit.coef["x"], fit.se["x"]], [1, 0])


@feature("`by=`")
def by(model):
    level = FRAME.c[0]
    same(fitted(model, by="c")[level], fitted(model, FRAME[FRAME.c == level]))


@feature("`estimate`")
def estimate(model):
    fit = plain(model)
    name = slope(fit)
    close(fit.estimate(f"exp({name})")[["estimate", "se"]].iloc[0], np.exp(fit.coef[name]) * np.r_[1, fit.se[name]])


@feature("`test`")
def wald_test(model):
    fit = plain(model)
    name = slope(fit)
    close(fit.test(f"{name} = 1").statistic, ((fit.coef[name] - 1) / fit.se[name]) ** 2)


@feature("`anova`")
def anova(model):
    fit = plain(model)
    table = fit.anova()
    assert table.df["a"] == FRAME.a.nunique() - 1
    # A GLM's is the likelihood ratio, which is only near Wald's statistic.
    close(table.statistic["x"], fit.test("x").statistic, rtol=0.1 if model.endswith("glm") else 1e-5)


@feature("`means`, `slopes`")
def means(model):
    fit = plain(model)
    found = fit.means("a").versus(min(FRAME.a), adjust=None)
    close([found.estimate, found.se], [fit.coef.filter(like="a["), fit.se.filter(like="a[")])
    close(fit.slopes("x").table().estimate, fit.coef["x"])


@feature("`marginal_effects`")
def marginal_effects(model):
    fit = plain(model)
    found = fit.marginal_effects()
    above, below = (fit.predict(FRAME.assign(x=FRAME.x + step))[fit.fitted.index] for step in (1e-4, -1e-4))
    close(found.estimate["x"], (above - below).mean() / 2e-4)
    finite(found.se)


@feature("`ratio=True`")
def ratio(model):
    fit = fitted(model, response="log(w)")
    close(fit.table(ratio=True).estimate, np.exp(fit.coef))


@feature("`predict`")
def predict(model):
    fit = plain(model)
    close(fit.predict(FRAME)[fit.fitted.index], fit.fitted)


@feature("confidence intervals")
def confidence_intervals(model):
    found = plain(model).predict(FRAME, "confidence")
    close(found.estimate, plain(model).predict(FRAME))
    assert ((found.lower < found.estimate) & (found.estimate < found.upper)).all()


@feature("prediction intervals")
def prediction_intervals(model):
    fit = plain(model)
    close(fit.predict(FRAME, "prediction").se, np.hypot(fit.predict(FRAME, "confidence").se, fit.sigma))


@feature('`scale="mean"`')
def smearing(model):
    fit = fitted(model, response="log(w)")
    close(
        fit.predict(FRAME, scale="mean"),
        fit.predict(FRAME) if "glm" in model else np.exp(fit.fitted) * np.exp(fit.residuals).mean(),
    )


@feature("`plot_fit`")
def plot_fit(model):
    ax = Figure().add_subplot()
    plain(model).plot_fit("x", ax=ax)
    assert ax.get_xlabel() == "x"
    finite(ax.lines[0].get_ydata())


def sandwiches(*requests):
    def check(model):
        fit = plain(model)
        for request in requests:
            found, name = fit.robust(**request), slope(fit)
            close(found.coef, fit.coef)
            # The errors are independent and of equal variance, so every sandwich estimates the same thing.
            assert 0.4 < found.se[name] / fit.se[name] < 2.5
            finite(found.table()[["se", "p_value"]])

    return check


def bootstraps(*requests):
    def check(model):
        fit = plain(model)
        for request in requests:
            found, name = fit.bootstrap(12, **request, seed=1), slope(fit)
            assert 0.3 < found.se[name] / fit.se[name] < 3
            finite(found.se)

    return check


CHECKS |= {
    "`robust()`": sandwiches({}),
    "CR1": sandwiches({"cluster": "g"}, {"kind": "CR1", "cluster": "g"}),
    "CR2, CR3": sandwiches({"kind": "CR2", "cluster": "g"}, {"kind": "CR3", "cluster": "g"}),
    "HC0, HC1": sandwiches({"kind": "HC0"}, {"kind": "HC1"}),
    "HC2 to HC4": sandwiches({"kind": "HC2"}, {"kind": "HC3"}, {"kind": "HC4"}),
    "HAC, EWC": sandwiches({"kind": "HAC"}, {"time": "g"}, {"lags": 1, "time": "f", "group": "g"}),
    "`strata=`": sandwiches({"cluster": "g", "strata": "c"}),
    "rows": bootstraps({"kind": "pairs"}),
    "clusters": bootstraps({"kind": "pairs", "cluster": "g"}),
    "residual, wild": bootstraps({"kind": "residual"}, {"kind": "wild"}),
    "parametric": bootstraps({"kind": "parametric"}),
}


@feature("`influence`, `vif`")
def influence(model):
    fit = plain(model)
    found = fit.influence()
    close(found.leverage.sum(), fit.rank, rtol=0.05 if model == "gls" else 1e-5)
    finite(found.cooks_d)
    assert (fit.vif().gvif >= 1).all()


@feature("`diagnose`")
def diagnose(model):
    assert plain(model).diagnose().p_value.between(0, 1).all()


@feature("`rss_at`, `loglik_at`")
def likelihood(model):
    fit = plain(model)
    close(fit.rss_at(fit.coef), fit.rss)
    assert fit.loglik_at(fit.coef, 1) > fit.loglik_at(fit.coef + 0.1, 1)


@feature("`save`")
def save(model):
    plain(model).save("fit.json")
    loaded = bh.load("fit.json")
    same(loaded, plain(model))
    close(loaded.predict(FRAME), plain(model).predict(FRAME))
    assert str(loaded) == str(plain(model))


def manual():
    """The page's answer for each feature and model."""
    page = (Path(__file__).parents[1] / "docs" / "models-and-features.md").read_text(encoding="utf-8")
    answers = {}
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for model, *cells in rows:
            answers |= {(name, model.replace("`", "")): cell for name, cell in zip(header[1:], cells, strict=True)}
    return answers


def offered(name, model):
    try:
        CHECKS[name](model)
    except bh.BetahatError:
        return False
    return True


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", CHECKS)
def test_the_tables_are_true(name, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert manual()[name, model] == ("yes" if offered(name, model) else "\N{EN DASH}")


def test_the_tables_have_no_other_cells():
    assert set(manual()) == {(name, model) for name in CHECKS for model in MODELS}


@pytest.mark.parametrize("model", MODELS)
def test_every_model_reports_and_plots(model):
    fit = plain(model)
    assert f"{fit.coef[slope(fit)]:.3f}" in bh.report(fit).to_csv()
    ax = Figure().add_subplot()
    fit.plot_coefficients(ax=ax)
    assert slope(fit) in [label.get_text() for label in ax.get_yticklabels()]
    assert any(panel.has_data() for panel in fit.plot(ax=Figure().add_subplot()).axes)


@pytest.mark.parametrize("model", [name for name, (_, first, _) in MODELS.items() if isinstance(first, str)])
def test_every_formula_model_takes_files_and_dask_frames(model, tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    for data in (tmp_path / "data.csv", dd.from_pandas(FRAME, npartitions=3)):
        same(fitted(model, data), plain(model))


def test_weights_with_gls_equal_the_full_covariance():
    same_group = FRAME.g.to_numpy()[:, None] == FRAME.g.to_numpy()
    covariance = (0.3 * same_group + 0.7 * np.eye(160)) / np.sqrt(np.outer(FRAME.w, FRAME.w))
    fit, expected = (
        bh.gls("y ~ x", FRAME, cov=bh.Exchangeable("g", 0.3), weights="w"),
        sm.GLS(FRAME.y, X, covariance).fit(),
    )
    assert_allclose([fit.coef, fit.se], [expected.params, expected.bse], rtol=1e-10)


@pytest.mark.parametrize(("kind", "options"), [("HC3", {}), ("cluster", {"groups": FRAME.g})])
def test_restrictions_with_a_robust_covariance_equal_the_substituted_model(kind, options):
    fit = bh.lm("y ~ x + z", FRAME, restrict="x + z = 1", weights="w")
    fit = fit.robust("CR1", "g") if options else fit.robust(kind)
    expected = sm.WLS(FRAME.y - FRAME.z, sm.add_constant(FRAME.x - FRAME.z), FRAME.w).fit(
        cov_type=kind, cov_kwds=options
    )
    assert_allclose(fit.se, expected.bse.iloc[[0, 1, 1]], rtol=1e-10)


def test_means_after_a_glm_are_the_cell_means_and_survive_saving(tmp_path):
    fit, cells = bh.glm("count ~ a", FRAME, family="poisson"), FRAME.groupby("a")["count"]
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        means = each.means("a", scale="response").table()
        assert_allclose([means.estimate, means.se], [cells.mean(), np.sqrt(cells.mean() / cells.size())], rtol=1e-9)


def test_the_bootstrap_after_rq_is_that_of_the_median():
    y = FRAME.y.to_numpy()[:159]
    medians = np.median(np.random.default_rng(0).choice(y, (4000, 159)), axis=1)
    found = bh.rq("y ~ 1", {"y": y}).bootstrap(1000, seed=1)
    assert np.isclose(found.draws.to_numpy(), y).any(axis=1).all()
    assert_allclose(found.se, medians.std(), rtol=0.1)


def test_groups_in_a_file(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    expected = [np.polyfit(rows.x, rows.y, 1)[::-1] for _, rows in FRAME.groupby("g")]
    assert_allclose(bh.lm("y ~ x", tmp_path / "data.csv", by="g").coef, expected, rtol=1e-9)


def test_weights_with_an_estimated_correlation_equal_scaled_rows():
    roots = np.sqrt(FRAME.w)
    fit = bh.gls("y ~ x", FRAME, cov=bh.AR1(group="g"), weights="w", method="ml")
    scaled = FRAME.assign(y=FRAME.y * roots, x=FRAME.x * roots, one=roots)
    expected = bh.gls("y ~ 0 + one + x", scaled, cov=bh.AR1(group="g"), method="ml")
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-6)
    assert_allclose(fit.loglik, expected.loglik + np.log(roots).sum())
    assert_allclose(fit.influence(), expected.influence(), rtol=1e-5, atol=1e-8)
    order = ["durbin_watson", "breusch_godfrey", "jarque_bera"]
    assert_allclose(fit.diagnose().loc[order], expected.diagnose().loc[order], rtol=1e-5)
