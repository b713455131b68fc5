"""Responses undone, ratios, and the names of scales."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import betahat as bh

LIMITS = ["estimate", "lower", "upper"]
RESPONSES = [
    *("log(y)", "log(y + 1)", "log1p(y)", "log(y, 10)", "-log2(y)", "100 * log(y)", "log(-log(y))", "exp(y)", "2^y"),
    *("1 / y", "-1 / sqrt(y)", "y^0.5", "y^(1/3)", "I(y^-2)", "(y - 0.5)^3", "power(y, 2)", "boxcox(y, -0.4)"),
    *("boxcox(y + 1, 0)", "scale(y)", "center(log(y))", "log(y / (1 - y))", "log(y) - log(1 - y)", "y / (1 - y)"),
    *("0.5 * log((1 + y) / (1 - y))", "log((y + 0.5) / (1.5 - y))", "atan(y)", "tanh(y)", "expm1(y) / pi"),
    *("atanh(y)", "(y + 1)^2"),
]


@pytest.fixture
def trial(rng):
    g, x = np.repeat(list("abc"), 12), rng.normal(size=36)
    y = special.expit(0.4 * (g == "b") + 0.2 * x + 0.3 * rng.normal(size=36))
    return pd.DataFrame({"g": g, "x": x, "y": y, "k": rng.binomial(1, y), "n": rng.poisson(8 * y)})


@pytest.mark.parametrize("response", RESPONSES)
def test_a_response_is_undone_whole(response):
    # Nearly constant groups, whose means and standard errors are nearly the same on every scale.
    data = {"g": list("aaabbb"), "y": np.repeat([0.2, 0.7], 3) + 1e-6 * np.array([-1, 0, 1, 0, 0, 0])}
    fit = bh.lm(f"{response} ~ g", data)
    means = fit.means("g", scale="response")
    table = means.table()
    assert_allclose(table.estimate, [0.2, 0.7], rtol=1e-9)
    assert_allclose(
        table[["se", *LIMITS]].iloc[0], bh.lm("y ~ g", data).means("g").table()[["se", *LIMITS]].iloc[0], rtol=1e-4
    )
    assert_allclose(fit.predict({"g": ["a", "b"]}, "confidence", scale="response")[LIMITS], table[LIMITS])
    assert str(pickle.loads(pickle.dumps(means))).startswith("Marginal means of y\n")
    scale, at, step = fit.scales().response, fit.means("g").table().estimate.to_numpy(), 1e-6
    slopes = [scale.derivatives(at + side * step)[0] for side in (1, -1)]
    assert_allclose(scale.derivatives(at)[1], (slopes[0] - slopes[1]) / (2 * step), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    "response", ["sin(y)", "log(y / n1)", "log(abs(y))", "y + log(y)", "y * (1 - y)", "sqrt(y - x + 9)"]
)
def test_a_response_is_never_half_undone(trial, response):
    fit = bh.lm(f"{response} ~ g", trial.assign(n1=trial.n + 1))
    with pytest.raises(bh.FormulaError, match="cannot undo"):
        fit.means("g", scale="response")


def test_a_glm_undoes_its_link_and_then_its_response(trial):
    fit = bh.glm("sqrt(y) ~ g", trial, family="gamma", link="log")
    roots = np.sqrt(trial.y).groupby(trial.g).mean()
    assert_allclose(fit.means("g", scale="response").table().estimate, roots**2)
    assert_allclose(fit.predict(scale="response"), fit.fitted**2)
    assert_allclose(fit.predict(), fit.fitted)
    rates = bh.glm("I(n / y) ~ g", trial, family="quasipoisson", weights="y").means("g", scale="response")
    assert_allclose(rates.table().estimate, trial.groupby("g").n.sum() / trial.groupby("g").y.sum())


@pytest.mark.parametrize(
    ("formula", "options", "limit", "end"),
    [
        ("y ~ g", {"family": "gamma"}, "upper", np.inf),
        ("y ~ g", {"family": "inverse_gaussian"}, "upper", np.inf),
        ("y ~ g", {"family": "gamma", "link": "identity"}, "lower", 0),
        ("y ~ g", {"family": "quasipoisson", "link": "sqrt"}, "lower", 0),
        ("I(y > 0.5) ~ g", {"family": "binomial", "link": "log"}, "upper", 1),
        ("1 / y ~ g", {"family": "gaussian"}, "upper", np.inf),
        ("sqrt(y) ~ g", {"family": "gaussian"}, "lower", 0),
    ],
)
def test_a_limit_beyond_the_range_is_its_end(formula, options, limit, end):
    fit = bh.glm(formula, {"g": list("aaabbb"), "y": [0.2, 1, 6, 0.3, 3, 30]}, **options)
    for table in (
        fit.means("g", scale="response").table(),
        fit.predict({"g": ["a", "b"]}, "confidence", scale="response"),
    ):
        assert table[limit].iloc[0] == end
        assert ((table.lower < table.estimate) & (table.estimate < table.upper)).all()


@pytest.mark.parametrize("response", ["log(y)", "log10(y)", "100 * log(y) + 3", "-log2(y)", "boxcox(y, 0)"])
def test_ratios_do_not_depend_on_the_base_of_the_logarithm(trial, response):
    fit, natural = bh.lm(f"{response} ~ g + x", trial), bh.lm("log(y) ~ g + x", trial)
    for ratios, differences in [
        (fit.table(alternative="greater", ratio=True).iloc[1:], natural.table(alternative="greater").iloc[1:]),
        (fit.means("g", scale="response").pairs(), natural.means("g").pairs()),
        (
            fit.means("g", scale="response").versus("a", alternative="less"),
            natural.means("g").versus("a", alternative="less"),
        ),
    ]:
        assert_allclose(ratios[LIMITS], np.exp(differences[LIMITS]))
        assert_allclose(ratios[["statistic", "p_value"]], differences[["statistic", "p_value"]])
        assert_allclose(ratios.se, ratios.estimate * differences.se.to_numpy())
    assert list(ratios.index) == ["b / a", "c / a"]
    assert str(ratios).startswith("Geometric-mean ratios of y\n")


def test_titles_name_what_is_shown(trial):
    def title(result):
        return str(result).splitlines()[0]

    logit, probit = (bh.glm("k ~ g", trial, family="binomial", link=link) for link in ("logit", "probit"))
    assert title(logit.means("g")) == "Marginal means of the log-odds of k"
    assert title(logit.means("g").pairs()) == "Differences in the means of the log-odds of k"
    assert title(logit.means("g", scale="response")) == "Marginal means of the probability of k"
    assert title(logit.means("g", scale="response").pairs()) == title(logit.table(ratio=True)) == "Odds ratios of k"
    assert title(logit.predict(interval="confidence")) == "Predictions of the probability of k"
    assert "probability of k" in logit.means("g", scale="response").plot().axes[0].get_ylabel()
    assert "the probit of the probability of k" in title(probit.means("g", scale="response").pairs())
    assert title(bh.glm("n ~ g", trial, family="poisson").table(ratio=True)) == "Rate ratios of n"
    assert title(bh.lm("log(y / (1 - y)) ~ g", trial).table(ratio=True)) == "Odds ratios of y"
    assert title(bh.rq("log(y) ~ g", trial).table(ratio=True)) == "Quantile ratios of y"
    # Weights that do not sum to 0 make no ratio.
    assert "log-odds" in title(logit.means("g", scale="response").contrast({"sum": [1, 1, 0]}))
    for fit in (probit, bh.lm("sqrt(y) ~ g", trial), bh.nls("y ~ a + b * x", trial, start={"a": 0, "b": 0})):
        with pytest.raises(bh.BetahatError, match="log or logit link"):
            fit.table(ratio=True)


@pytest.mark.parametrize("rows", [50, 5000])
@pytest.mark.parametrize(
    ("response", "inverse"), [("log(y)", np.exp), ("y^(1/3)", lambda v: v**3), ("log1p(y)", np.expm1)]
)
def test_smearing_averages_over_the_residuals(rng, rows, response, inverse):
    x = rng.normal(size=rows)
    fit = bh.lm(f"{response} ~ x", {"x": x, "y": np.exp(3 + 0.2 * x + 0.2 * rng.standard_t(6, rows))})
    new = {"x": [-1, 0, np.nan, 2]}
    expected = inverse(fit.predict(new).to_numpy()[:, None] + fit.residuals.to_numpy()).mean(axis=1)
    assert_allclose(fit.predict(new, scale="mean"), expected, rtol=1e-9)


def test_the_smeared_mean_of_one_sample_is_its_mean_with_its_standard_error(rng):
    y = rng.lognormal(size=1500)
    fit = bh.lm("log(y) ~ 1", {"y": y})
    found = fit.predict(interval="confidence", scale="mean").iloc[0]
    assert_allclose([found.estimate, found.se], [y.mean(), y.std(ddof=1) / np.sqrt(len(y))], rtol=1e-3)
    new_row = [fit.predict(interval="prediction", scale=scale)[["lower", "upper"]] for scale in ("mean", "response")]
    assert_allclose(*new_row)


def test_a_mixed_models_mean_over_all_levels_counts_their_spread(rng):
    g = np.arange(200) % 20
    y = np.exp(rng.normal(size=20)[g] + rng.normal(0, 0.3, 200))
    assert_allclose(bh.lmer("log(y) ~ (1 | g)", {"g": g, "y": y}).predict(scale="mean", random=False), y.mean())


@pytest.mark.parametrize("scale", ["response", "mean"])
def test_a_curve_undoes_its_response_as_the_same_line_does(trial, scale):
    curve, line = bh.nls("log(y) ~ a + b * x", trial, start={"a": 0, "b": 0}), bh.lm("log(y) ~ x", trial)
    for interval in (None, "confidence", "prediction"):
        assert_allclose(
            curve.predict(trial, interval, scale=scale), line.predict(trial, interval, scale=scale), rtol=1e-6
        )


@pytest.mark.parametrize("response", ["I((y - 5)^2)", "(y - 0.3)^4", "log(y)^2", "(-y)^-2"])
def test_an_even_power_of_negative_values_is_not_undone(response):
    fit = bh.lm(f"{response} ~ g", {"g": list("aabb"), "y": [0.1, 0.4, 0.2, 0.8]})
    with pytest.raises(bh.FormulaError, match="loses its sign"):
        fit.means("g", scale="response").table()
    with pytest.raises(bh.FormulaError, match="loses its sign"):
        fit.predict(scale="mean")


def test_a_collection_has_ratios_and_marginal_effects():
    data = {"g": list("aaaabbbb"), "m": [0, 0, 1, 1] * 2, "y": [1, 4, 3, 12, 2, 8, 1, 4.0]}
    fits = bh.lm("log(y) ~ m", data, by="g")
    table = fits.table(ratio=True)
    assert_allclose(table["estimate"], [2, 3, 4, 0.5])
    assert_allclose(table[["lower", "upper"]], np.exp(fits.table()[["lower", "upper"]]))
    assert "Geometric-mean ratios" in str(table)
    assert_allclose(fits.marginal_effects().loc[[("a", "m"), ("b", "m")], "estimate"], np.log([3, 0.5]))
    with pytest.raises(bh.BetahatError, match="ratio=True needs"):
        bh.lm("cbind(log(y), y) ~ m", data).table(ratio=True)


@pytest.mark.parametrize("way", ["frame", "file", "groups"])
def test_each_of_several_responses_is_undone(way, tmp_path):
    data = pd.DataFrame({"g": list("aabbb"), "y": [1, 4, 2, 8, np.nan], "z": [1, 3, 4, 5, 9.0], "site": "s"})
    data.to_csv(path := tmp_path / "data.csv", index=False)
    formula = "cbind(log(y), scale(z), sqrt(y)) ~ g"
    fits = bh.lm(formula, path if way == "file" else data, by="site" if way == "groups" else None)
    for fit, means in zip(fits.values(), ([2, 4], [2, 6], [2.25, 4.5]), strict=True):
        assert_allclose(fit.means("g", scale="response").table()["estimate"], means)
