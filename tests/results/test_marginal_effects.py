"""Average marginal effects, against their definition through `predict`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import betahat as bh

SHOWN = ["estimate", "se"]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(11), 300
    frame = pd.DataFrame({"x": rng.normal(50, 2, n), "z": rng.uniform(1, 4, n), "d": rng.integers(0, 2, n)})
    frame = frame.assign(g=rng.choice(list("abc"), n), dose=rng.choice([1, 2, 4], n), flag=rng.random(n) < 0.4)
    linear = (frame.x - 50) / 4 + frame.d - (frame.g == "b") + np.log(frame.z) / 2
    frame = frame.assign(k=rng.binomial(1, 1 / (1 + np.exp(-linear))), y=np.exp(linear / 2 + rng.normal(0, 0.3, n)))
    return frame.assign(site=rng.choice(["s", "t", None], n), f=rng.integers(1, 4, n))


def by_definition(fit, data, label, scale=None):
    """The effect from predictions, and its standard error from the design matrices of the changed rows."""
    name, _, level = label.removesuffix("]").partition("[T.")
    values = sorted(data[name].unique())
    if level or len(values) == 2:
        first, second = next(v for v in values if str(v) == level) if level else 1, values[0]
        changed, step = [data.assign(**{name: value}) for value in (first, second)], 1
    else:
        changed, step = [data.assign(**{name: data[name] + sign * 1e-5}) for sign in (1, -1)], 2e-5

    def effect(move):
        space = fit.estimates.working
        moved = type(space)(space.coef + space.root @ move, space.root, space.null, space.slack)
        other = replace(fit, estimates=replace(fit.estimates, working=moved))
        return (other.predict(changed[0], scale=scale) - other.predict(changed[1], scale=scale)).mean() / step

    moves = 1e-3 * np.eye(fit.rank)
    loadings = np.array([effect(move) - effect(-move) for move in moves]) / 2e-3
    return effect(0 * moves[0]), fit.estimates.covariance.se(loadings[None])[0]


MODELS = {
    "logit": lambda d: bh.glm("k ~ x * g + log(z):d + d + flag", d, family="binomial"),
    "probit, robust": lambda d: bh.glm("k ~ poly(x, 2) + ns(z, 2) * d", d, family="binomial", link="probit").robust(
        "HC1"
    ),
    "gamma": lambda d: bh.glm("y ~ C(g, Sum) * d + I(z^2) + z + offset(-z / 90)", d, family="gamma", link="log"),
    "calculated": lambda d: bh.lm('y ~ g + I(g == "c"):z + ifelse(z > 2, z, 0) + C(dose) + x:log(dose)', d),
    "quantile": lambda d: bh.rq("y ~ scale(x) * z + g", d),
}


@pytest.mark.parametrize("model", MODELS)
def test_effects_are_average_changes_in_predictions(data, model):
    fit = MODELS[model](data)
    effects = fit.marginal_effects()
    assert {label.partition("[")[0] for label in effects.index} == set(fit.design.plan.predictor_names)
    assert_allclose(effects[SHOWN], [by_definition(fit, data, label) for label in effects.index], rtol=2e-5)


def test_a_transformed_response_keeps_its_scale_unless_asked(data):
    fit = bh.lm("log(y) ~ x + g", data)
    assert_allclose(fit.marginal_effects().astype(float), fit.table().iloc[1:].astype(float))
    effects = fit.marginal_effects(scale="response")
    assert_allclose(effects[SHOWN], [by_definition(fit, data, label, "response") for label in effects.index], rtol=1e-5)
    assert [str(each).splitlines()[0] for each in (fit.marginal_effects(), effects)] == [
        f"Average marginal effects on {quantity}" for quantity in ("log(y)", "y")
    ]


def test_a_logit_matches_statsmodels(data):
    expected = smf.logit("k ~ x + z + d", data).fit(disp=0, tol=1e-12).get_margeff(dummy=True)
    found = bh.glm("k ~ x + z + d", data, family="binomial").marginal_effects()
    assert_allclose(found[SHOWN].T, [expected.margeff, expected.margeff_se], rtol=1e-6)


def test_effects_within_groups(data):
    fit = MODELS["logit"](data)
    effects = fit.marginal_effects(["x", "g"], by=["site", "g"])
    assert list(effects.index[:4]) == [("s", "a", "x"), ("s", "a", "g[T.b]"), ("s", "a", "g[T.c]"), ("s", "b", "x")]
    assert_allclose(
        effects.loc[("t", "c", "x"), SHOWN].astype(float),
        by_definition(fit, data.query("site == 't' and g == 'c'"), "x"),
        rtol=1e-5,
    )
    within = fit.marginal_effects(by="d").estimate
    assert_allclose(
        np.average(within.unstack()[fit.marginal_effects().index], 0, data.groupby("d").size()),
        fit.marginal_effects().estimate,
    )


def test_the_source_the_blocks_and_the_coding_do_not_matter(data, absorbing, monkeypatch):
    def effects(rows, formula="k ~ x * g + log(z):d + d + flag", **options):
        return bh.glm(formula, rows, family="binomial", **options).marginal_effects(by="dose").sort_index()[SHOWN]

    expected = effects(data.loc[data.index.repeat(data.f)])
    assert_allclose(effects(data, freq="f"), expected, rtol=1e-6)
    assert_allclose(
        effects(data, "k ~ 0 + C(g, Helmert) * I(x * 1e6) + C(d):log(z) - log(z) + d + flag", freq="f").loc[(1, "x")],
        effects(data, "k ~ x * g + log(z) * d + flag", freq="f").loc[(1, "x")],
        rtol=1e-6,
    )
    absorbing(2)
    monkeypatch.setattr("betahat.design.schema.Schema.block_rows", lambda self, coded: 7)
    assert_allclose(effects(data.sort_values(["d", "dose"]), freq="f"), expected, rtol=1e-6)
    assert_allclose(
        effects(pl.DataFrame(data.drop(columns="site").to_dict("list")).lazy(), freq="f"), expected, rtol=1e-6
    )


def test_references_steps_and_what_is_not_estimable(data):
    effects = bh.lm('y ~ C(g, ref="b") + z + I(z > 2) + floor(x) + sqrt(f - 1)', data).marginal_effects()
    assert list(effects.index) == ["g[T.a]", "g[T.c]", "I(z > 2)[T.True]", "z", "x", "f"]
    assert "x: the prediction does not change" in str(
        effects
    ) and "f: the prediction or its derivative is undefined" in str(effects)
    holed = data.query("g != 'c' or dose != 4")
    effects = bh.glm("k ~ g * C(dose) + x + I(2 * z) + z", holed, family="binomial").marginal_effects()
    assert effects.estimable.to_dict() == {
        "g[T.b]": True,
        "g[T.c]": False,
        "dose[T.2]": True,
        "dose[T.4]": False,
        "x": True,
        "z": True,
    }
    assert bh.ridge("y ~ x + z", data).marginal_effects().p_value.isna().all()
    with pytest.raises(bh.BetahatError, match="no variable 'q'"):
        bh.lm("y ~ x", data).marginal_effects("q")
    with pytest.raises(bh.BetahatError, match="Add a term"):
        bh.lm("y ~ 1", data).marginal_effects()


def test_absorbed_effects_give_those_of_dummy_columns(data):
    frame = data.assign(unit=np.minimum(np.arange(len(data)) // 4, 73))
    absorbed, dummies = bh.lm("y ~ x * g + log(z) | unit", frame), bh.lm("y ~ x * g + log(z) + C(unit)", frame)
    assert_allclose(absorbed.marginal_effects()[SHOWN], dummies.marginal_effects(["x", "g", "z"])[SHOWN])
    frame.loc[0, "unit"] = -1  # alone in its level
    absorbed = bh.lm("log(y) ~ x * g + d + I(unit / 2) | unit + dose[z]", frame)
    dummies = bh.lm("log(y) ~ x * g + d + C(unit) + C(dose) / z", frame.iloc[1:])
    for by in (None, "site"):
        found, expected = (fit.marginal_effects(["x", "g", "d"], by, scale="response") for fit in (absorbed, dummies))
        assert_allclose(found[SHOWN], expected[SHOWN], rtol=1e-6)
    with pytest.raises(bh.BetahatError, match="absorbed"):
        absorbed.marginal_effects("unit")


def test_a_mixed_model_has_its_levels_effects_on_a_curved_scale(data):
    frame = data.assign(unit=np.arange(len(data)) % 23)
    frame["y"] *= np.exp((frame.unit % 3) * (frame.d + frame.z) / 5)
    fit = bh.lmer("log(y) ~ z + d + g + (z + d || unit)", frame)
    assert_allclose(fit.marginal_effects().sort_index().astype(float), fit.table().iloc[1:].sort_index().astype(float))
    effects = fit.marginal_effects(scale="response")
    assert_allclose(
        effects[SHOWN], [by_definition(fit, frame, label, "response") for label in effects.index], rtol=1e-5
    )
    assert {"SD of z (unit)", "Levels of unit", "Residual SD"} < {row[0] for row in bh.report(fit).rows}


def test_instruments_give_the_effects_of_their_coefficients(data):
    fit = bh.iv("y ~ g | z + I(z^2) ~ log(z) + x + d", data)
    assert_allclose(fit.marginal_effects("z")[SHOWN], fit.estimate(f"z + {2 * data.z.mean()} * I(z^2)")[SHOWN])


def test_effects_after_a_search_are_conditional_on_it(data):
    best = bh.select("y ~ x + z + f + dose", data.head(40), criterion="aic").best
    assert_allclose(best.marginal_effects().astype(float), best.table().iloc[1:].astype(float), rtol=1e-6)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_glm_with_absorbed_effects_has_the_effects_of_dummy_columns(data, family):
    absorbed, dummies = (
        bh.glm(f"k ~ x * d + log(z) {rest}", data, family=family) for rest in ("| g + dose", "+ g + C(dose)")
    )
    assert_allclose(absorbed.marginal_effects()[SHOWN], dummies.marginal_effects(["x", "d", "z"])[SHOWN], rtol=1e-6)


def test_a_curve_has_the_effects_of_the_same_glm(data):
    curve = bh.nls(
        'y ~ exp(a + b * z + c * d + e * (g == "b") + h * (g == "c"))', data, start=dict.fromkeys("abceh", 0)
    )
    fit = bh.glm("y ~ z + d + g", data, family="gaussian", link="log")
    assert_allclose(curve.marginal_effects(by="site")[SHOWN], fit.marginal_effects(by="site")[SHOWN], rtol=1e-5)
