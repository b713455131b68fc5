"""Monotone functions of the coefficients, and terms as hypotheses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import mixed_frame
from scipy import special

import betahat as bh

LIMITS, TEST = ["estimate", "lower", "upper"], ["statistic", "df", "p_value"]


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(5)
    x, z, weak, e = rng.normal(size=(4, 40))
    return bh.lm("y ~ x + z + weak", {"x": x, "z": z, "weak": -weak, "y": 1 + x - z / 2 + 0.1 * weak + e})


@pytest.mark.parametrize(
    ("text", "linear", "function"),
    [
        ("exp(x)", "x", np.exp),
        ("100 * (exp(10 * x) - 1)", "x", lambda t: 100 * np.expm1(10 * t)),
        ("exp(-weak)", "-weak", np.exp),
        ("1 - exp(weak - 1)", "1 - weak", lambda t: 1 - np.exp(-t)),
        ("exp(x) / exp(z)", "x - z", np.exp),
        ("exp(x + 2*z) / (1 + exp(x + 2*z))", "x + 2*z", special.expit),
        ("1 / (1 + exp(-(Intercept + x)))", "Intercept + x", special.expit),
        ("log(2) / x", "-x", lambda t: -np.log(2) / t),
        ("weak^3", "weak", lambda t: t**3),
        ("sqrt(x)", "x", np.sqrt),
    ],
)
def test_a_monotone_function_has_the_limits_and_test_of_its_argument(fit, text, linear, function):
    found, inner = fit.estimate(text).iloc[0], fit.estimate(linear).iloc[0]
    assert_allclose(found[LIMITS].astype(float), function(inner[LIMITS].astype(float)))
    assert_allclose(found[TEST].astype(float), inner[TEST].astype(float))
    slope = (function(inner.estimate + 1e-6) - function(inner.estimate - 1e-6)) / 2e-6
    assert_allclose(found.se, slope * inner.se, rtol=1e-6)
    assert_allclose(fit.test(text).p_value, found.p_value)
    # A limit is the value that the test just rejects.
    assert_allclose(fit.estimate(f"{text} = {found.upper:.17g}").p_value, 0.05, rtol=1e-7)
    assert_allclose(fit.test(f"{found.lower:.17g} = {text}").p_value, 0.05, rtol=1e-7)


def test_limits_at_the_end_of_a_domain_and_across_a_pole(fit):
    assert fit.table().loc["weak", "lower"] < 0 < fit.coef["weak"]
    assert fit.estimate("sqrt(weak), log(weak), 1 / weak").lower.tolist() == [0, -np.inf, -np.inf]
    assert fit.estimate("1 / weak").upper.iloc[0] == np.inf
    assert fit.estimate("exp(x)", alternative="less").lower.iloc[0] == 0
    assert_allclose(fit.estimate("exp(x) / (1 + exp(x))", alternative="greater").upper, 1)
    assert_allclose(fit.estimate("1 / x = -2, 1 / x = 1e-3").p_value, fit.estimate("x = -0.5, x = 1000").p_value)
    assert "against 1 " in str(fit.estimate("exp(x)"))
    for impossible in ("exp(x) = 0", "exp(x) = -1", "1 / x = 0", "tanh(x) = 2"):
        with pytest.raises(bh.FormulaError, match="cannot hold"):
            fit.estimate(impossible)


@pytest.mark.parametrize("text", ["x^2", "x / z", "exp(x) + exp(z)", "sin(x)", "abs(x)", "x * exp(-x)"])
def test_other_functions_keep_the_delta_method(fit, text):
    found = fit.estimate(text).iloc[0]
    assert_allclose(
        [found.upper - found.estimate, found.statistic], [found.estimate - found.lower, found.estimate / found.se]
    )


def test_a_terms_name_stands_for_its_coefficients(rng):
    frame = mixed_frame(rng, 200).replace({"a001": "odd]:level"})
    fit = bh.lm('y ~ a + C(b, coding="poly") + poly(x, 2) + z', frame)
    anova = fit.anova()
    for text, term in [("a", "a"), ("a = 0", "a"), ("b", 'C(b, coding="poly")'), ("0 = poly(x,2)", "poly(x, 2)")]:
        assert_allclose(fit.test(text).statistic, anova.loc[term, "statistic"])
    joint = bh.compare(bh.lm("y ~ poly(x, 2)", frame), fit).statistic
    assert_allclose([fit.test(text).statistic for text in ("a, b, z", "a = b = z = 0")], joint)
    own = [name for name in fit.coef.index if name.startswith("a[")]
    assert list(fit.estimate("exp(a)").index) == [f"exp({name})" for name in own]
    assert_allclose(fit.estimate("a - z").estimate, fit.coef[own] - fit.coef["z"])
    crossed = bh.lm("y ~ a * C(b)", frame)
    assert_allclose(crossed.test("a:b").statistic, crossed.anova().loc["a:C(b)", "statistic"])
    for text in ("a = b", "a - b"):
        with pytest.raises(bh.FormulaError, match="term"):
            fit.test(text)
