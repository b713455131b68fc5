"""Every pairing of model and feature works or is refused as the manual's table says, and the odd ones are right."""

import inspect
from pathlib import Path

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
    "glm": (bh.glm, "count ~ x + a", {"family": "poisson"}),
    "glmer": (bh.glmer, "count ~ x + a + (1 | g)", {"family": "poisson"}),
    "rq": (bh.rq, "y ~ x + a", {}),
    "rlm": (bh.rlm, "y ~ x + a", {}),
    "ridge": (bh.ridge, "y ~ x + a", {}),
    "nls": (bh.nls, "y ~ k + x0 * x", {"start": {"k": 1, "x0": 1}}),
    "m_estimate": (bh.m_estimate, lambda t, d: np.square(d.y - X @ t), {}),
    "z_estimate": (bh.z_estimate, lambda t, d: X * (d.y.to_numpy() - X @ t)[:, None], {}),
}


def fitted(model, **options):
    function, first, own = MODELS[model]
    return function(first, FRAME, **own, **options) if isinstance(first, str) else function(first, [0, 0], FRAME)


def slope(fit):
    return fit.coef.index[1 if len(fit.coef) == 2 else -3]


def reloaded(fit, folder):
    fit.save(folder / "fit.json")
    return bh.load(folder / "fit.json").coef


OPTIONS = {
    "`weights=`": {"weights": "w"},
    "`sampling_weights=`": {"sampling_weights": "w"},
    "`freq=`": {"freq": "f"},
    "`restrict=`": {"restrict": "x = 1"},
    "`by=`": {"by": "c"},
}
METHODS = {
    "`estimate`": lambda fit: fit.estimate(f"exp({slope(fit)})").se,
    "`test`": lambda fit: fit.test(f"{slope(fit)} = 1").p_value,
    "`predict`": lambda fit: fit.predict(FRAME),
    "confidence intervals for it": lambda fit: fit.predict(FRAME, "confidence"),
    "prediction intervals": lambda fit: fit.predict(FRAME, "prediction"),
    "`means`, `slopes`": lambda fit: [*fit.means("a").pairs().se, *fit.slopes("x").table().se],
    "`marginal_effects`": lambda fit: fit.marginal_effects()[["estimate", "se"]],
    "`report`, `plot_coefficients`": lambda fit: [
        len(bh.report(fit).rows),
        len(fit.plot_coefficients(ax=Figure().add_subplot()).axes),
    ],
    "`anova`": lambda fit: fit.anova().p_value.iloc[:2],
    "HC0, HC1, CR1, HAC": lambda fit: [f.se for f in (fit.robust("HC1"), fit.robust(cluster="g"), fit.robust("HAC"))],
    "EWC, HAC by time, strata": lambda fit: [
        f.se
        for f in (fit.robust(time="g"), fit.robust(lags=1, time="f", group="g"), fit.robust(cluster="g", strata="c"))
    ],
    "HC2 to HC4, CR2, CR3": lambda fit: [fit.robust("HC4").se, fit.robust("CR2", "g").se, fit.robust("CR3", "g").se],
    "pairs bootstrap, of rows": lambda fit: fit.bootstrap(9, "pairs", seed=1).se,
    "pairs bootstrap, of clusters": lambda fit: fit.bootstrap(9, cluster="g", seed=1).se,
    "residual and wild bootstrap": lambda fit: [fit.bootstrap(9, kind, seed=1).se for kind in ("residual", "wild")],
    "`influence`, `vif`": lambda fit: [*fit.influence().cooks_d, *fit.vif().gvif],
    "`rss_at`, `loglik_at`": lambda fit: [fit.rss_at(fit.coef), fit.loglik_at(fit.coef, 1)],
    "`diagnose`": lambda fit: fit.diagnose().p_value,
}


def offered(feature, model, folder):
    if feature in OPTIONS and not set(OPTIONS[feature]) <= set(inspect.signature(MODELS[model][0]).parameters):
        return False
    try:
        if feature in OPTIONS:
            result = fitted(model, **OPTIONS[feature]).coef
        else:
            result = reloaded(fitted(model), folder) if feature == "`save`" else METHODS[feature](fitted(model))
    except bh.BetahatError:
        return False
    assert np.isfinite(np.asarray(result, float)).all()
    return True


def manual():
    page = (Path(__file__).parents[1] / "docs" / "models-and-features.md").read_text(encoding="utf-8")
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.startswith("|")
    )
    return {row[0]: dict(zip((name.strip("`") for name in header[1:]), row[1:], strict=True)) for row in rows}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("feature", [*OPTIONS, *METHODS, "`save`"])
def test_the_table_is_true(feature, model, tmp_path):
    assert manual()[feature][model] == ("yes" if offered(feature, model, tmp_path) else "no")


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
