"""Non-linear least squares against R, and from poor starts against MINPACK started at the truth."""

import numpy as np
import pytest
from estimators.trial_data import trial
from numpy import linspace
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import least_squares

import betahat as bh

# Made-up data on curves like those of NIST's hard problems: formula, x, truth, noise, start.
HARD = {
    "saturation": ("a * (1 - exp(-b * x))", linspace(77, 760, 14), [239, 5.5e-4], 0.1, [1, 1]),
    "oxygen": ("a * (1 - exp(-b * x))", np.array([1.0, 2, 3, 5, 7, 10]), [214, 0.55], 17, [1, 1]),
    "enzyme": (
        "a * (x**2 + x * b) / (x**2 + x * c + d)",
        1 / np.array([0.25, 0.5, 1, 2, 4, 6, 8, 10, 12, 14, 16]),
        [0.19, 0.19, 0.12, 0.14],
        0.003,
        [25, 39, 41.5, 39],
    ),
    "thermistor": ("a * exp(b / (x + c))", linspace(50, 125, 16), [5.6e-3, 6181, 345], 2.6, [2, 4e5, 25e3]),
    "two decays": (
        "a + b * exp(-x * d) + c * exp(-x * e)",
        linspace(0, 320, 33),
        [0.375, 1.94, -1.46, 0.0129, 0.0221],
        0.0014,
        [50, 150, -100, 1, 2],
    ),
    "growth": ("a / (1 + exp(b - c * x))**(1 / d)", linspace(1, 15, 15), [700, 5.3, 0.76, 1.28], 28, [100, 10, 1, 1]),
    "power": ("a * (b + x)**(-1 / c)", linspace(7.4, 12.3, 154), [-2523, 46.7, 0.93], 0.002, [-2000, 50, 0.8]),
    "zero dose": ("a + b / (1 + exp((log(x) - c) * d))", linspace(0, 10, 20), [1, 5, 1, 2], 0.1, [1, 1, 1, 1]),
    "timestamps": ("a * exp(-b * (x - 1.7e9)) + c", 1.7e9 + linspace(0, 1e5, 30), [5, 3e-5, 3], 0.1, [0, 0, 0]),
    "steep start": ("a * exp(b * x)", linspace(0, 10, 30), [2, 0.3], 0.5, [1, 5]),
}


@pytest.mark.parametrize("name", HARD)
def test_poor_starts_reach_the_minimum(name):
    formula, x, truth, noise, start = HARD[name]

    def curve(values):
        with np.errstate(divide="ignore"):
            return eval(formula, {"x": x, "exp": np.exp, "log": np.log, **dict(zip("abcde", values, strict=False))})

    y = curve(truth) + np.random.default_rng(0).normal(0, noise, len(x))
    best = least_squares(lambda b: curve(b) - y, truth, method="lm", x_scale=np.abs(truth), xtol=1e-15, ftol=1e-15)
    fit = bh.nls(f"y ~ {formula}", {"x": x, "y": y}, start=dict(zip("abcde", start, strict=False)))
    assert fit.rss == pytest.approx(2 * best.cost, rel=1e-7)


def test_a_poor_start_does_not_end_beyond_a_pole():
    data = {"x": [0.02, 0.06, 0.11, 0.22, 0.56, 1.1], "y": [61, 102, 131, 155, 196, 203]}
    poor, good = (bh.nls("y ~ a * x / (b + x)", data, start={"a": a, "b": b}) for a, b in ((1, 1), (200, 0.1)))
    assert_allclose(poor.coef, good.coef, rtol=1e-7)


def test_equals_r():
    # m <- nls(size ~ a * exp(b * x), d, list(a = 1, b = 1), weights = w)
    # c(coef(summary(m))[, 1:2], sigma(m), AIC(m))
    fit = bh.nls("size ~ a * exp(b * x)", trial(), start={"a": 1, "b": 1}, weights="w")
    wanted = [1.1294123, 0.87079748, 0.080963704, 0.10404416, 0.6005347, 136.40648]
    assert_allclose([*fit.coef, *fit.se, fit.sigma, fit.aic], wanted, rtol=1e-6)


def test_runs_of_rows_change_nothing(monkeypatch):
    formula, options = 'size ~ a * exp(b * x) + c * (g == "b")', {"start": dict.fromkeys("abc", 1), "weights": "w"}
    whole = bh.nls(formula, trial(), **options)
    monkeypatch.setattr("betahat.models.nonlinear.mean_function._RUN_ROWS", 44)
    in_runs = bh.nls(formula, trial(), **options)
    assert_allclose([in_runs.coef, in_runs.se], [whole.coef, whole.se], rtol=1e-8)


def test_a_straight_line_equals_lm():
    data = trial().assign(x=lambda d: d.x.mask(d.index == 4))
    fit, line = bh.nls("y ~ a + b * x", data, start={"a": 0, "b": 0}, weights="w"), bh.lm("y ~ x", data, weights="w")
    assert_allclose(fit.predict(data, "prediction"), line.predict(data, "prediction"))
    assert_allclose(fit.residuals, line.residuals)
    for options in ({}, {"cluster": "g"}, {"kind": "HAC"}):
        assert_allclose(fit.robust(**options).se, line.robust(**options).se)
    for kind in ("pairs", "wild"):
        assert_allclose(fit.bootstrap(300, kind, seed=1).se, line.robust("HC0").se, rtol=0.2)


def test_an_exact_curve_is_recovered():
    x = linspace(0, 3, 10)
    fit = bh.nls("y ~ a * exp(b * x)", {"x": x, "y": 2 * np.exp(-x)}, start={"a": 1, "b": 0})
    assert_allclose([*fit.coef, fit.sigma], [2, -1, 0], atol=1e-13)


@pytest.mark.parametrize(
    "curve", ["a / (1 + (m / x)^h)", "a * (x / m)^h / (1 + (x / m)^h)", "a / (1 + exp(h * (log(m) - log(x))))"]
)
def test_infinite_intermediate_values_do_no_harm(curve):
    data, start = {"x": [0, 0.2, 1, 2, 5, 20, 90], "y": [0.4, 9, 26, 33, 52, 71, 90]}, {"a": 80, "m": 2, "h": 0.7}
    fit = bh.nls(f"y ~ {curve}", data, start=start)
    near = bh.nls("y ~ a * x^h / (m^h + x^h)", {**data, "x": [1e-40, *data["x"][1:]]}, start=start)
    assert_allclose([fit.coef, fit.se], [near.coef, near.se], rtol=1e-7)
    assert_allclose(fit.predict({"x": [0]}, "confidence"), 0, atol=1e-12)


ASSAY = {"x": [0.02, 0.06, 0.11, 0.22, 0.56, 1.1], "y": [61, 102, 131, 155, 196, 203], "w": [1, 2, 1, 3, 1, 2]}


def test_profile_limits_raise_the_sum_of_squares_by_t_squared():
    fit = bh.nls("y ~ a * x / (b + x)", ASSAY, start={"a": 200, "b": 0.1}, weights="w")
    for name, other in ("ab", "ba"):
        for limit in fit.profile_intervals(0.9).loc[name]:
            held = bh.nls(fit.formula, {**ASSAY, name: [limit] * 6}, start={other: fit.coef[other]}, weights="w")
            assert (held.rss - fit.rss) / fit.sigma**2 == pytest.approx(stats.t.ppf(0.95, 4) ** 2, rel=1e-6)


def test_a_profile_that_levels_off_has_an_infinite_limit():
    data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.3, 1.7, 3.2, 3.6, 4.9, 5.2]}
    limits = bh.nls("y ~ a * x / (b + x)", data, start={"a": 20, "b": 20}).profile_intervals()
    assert (limits.lower > 0).all() and (limits.upper == np.inf).all()


@pytest.mark.parametrize("terms", [("0 + x", "a * x"), ("x", "a + b * x")])
def test_profiles_and_f_tests_of_linear_models_equal_lm(terms):
    line, large = bh.lm(f"y ~ {terms[0]}", ASSAY), bh.lm("y ~ x + w", ASSAY)
    fit = bh.nls(f"y ~ {terms[1]}", ASSAY, start=dict.fromkeys("ab"[: line.rank], 1))
    wide = bh.nls("y ~ a + b * x + c * w", ASSAY, start=dict.fromkeys("abc", 1))
    assert_allclose(fit.profile_intervals(), line.table()[["lower", "upper"]], rtol=1e-6)
    ours, theirs = bh.compare(wide, fit), bh.compare(line, large)
    assert ours.df == theirs.df and ours.p_value == pytest.approx(theirs.p_value)


def test_comparisons_that_make_no_sense_are_refused():
    curve = bh.nls("y ~ a * x / (b + x)", ASSAY, start={"a": 200, "b": 0.1})
    for formula, names, options, message in [
        ("y ~ a + b * x", "ab", {}, "equally many"),
        ("y ~ a * x", "a", {"weights": "w"}, "differ in their rows"),
        ("y ~ a + b * x + c * w", "abc", {}, "not nested"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.compare(curve, bh.nls(formula, ASSAY, start=dict.fromkeys(names, 1), **options))


def test_plot_fit_draws_a_curve_for_each_level():
    fit = bh.nls('size ~ (a + c * (g == "b")) * exp(b * x) + k * w', trial(), start=dict.fromkeys("abck", 1))
    lines = [
        line for line in fit.plot_fit("x").axes[0].lines if line.get_linewidth() > 1.5 and len(line.get_xdata()) > 99
    ]
    grid, drawn = lines[1].get_data()
    assert len(lines) == 3
    assert_allclose(drawn, fit.predict({"x": grid, "g": ["b"] * len(grid), "w": np.full(len(grid), 1.5)}))


def test_no_finite_minimum_is_an_error():
    x = linspace(1, 10, 20)
    with pytest.raises(bh.ConvergenceError):
        bh.nls("y ~ a * (1 - exp(-b * x))", {"x": x, "y": 2 * x}, start={"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a * b * x", "a, b can change together"),
        ("y ~ a * x", "does not use"),
        ("y ~ a * x + b + k", "neither a column nor in start"),
        ("y ~ a * log(x - b)", "undefined in row"),
    ],
)
def test_bad_models_are_explained(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.nls(formula, trial(), start={"a": 1, "b": 1})


def test_responses_of_zero_are_an_exact_fit():
    x, z = np.random.default_rng(1).normal(size=(2, 30))
    fit = bh.nls("y ~ a + b * x + c * z", {"x": x, "z": z, "y": np.zeros(30)}, start={"a": 0, "b": 1, "c": 0})
    assert fit.sigma == 0 and (fit.robust("CR1", np.arange(30) % 5).se == 0).all()
