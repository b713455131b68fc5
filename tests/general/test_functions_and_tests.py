import numpy as np
import pandas as pd
import pytest
from general.general_data import close, trial
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import betahat as bh

FIT = bh.lm("y ~ x + z + a", trial())
ALIASED = bh.lm("y ~ x + z + both + w", trial().eval("both = 0.1 * x + 0.7 * z"))


def test_joint_test_matches_car():
    test = FIT.test("x = 1, z + a[T.q] = 2")
    # R: linearHypothesis(lm(y ~ x + z + a, d), c("x = 1", "z + aq = 2"))[2, 5:6]
    close([test.statistic, test.p_value], [7.3975216315, 0.00087265111282])
    close(test.critical_value(0.01), stats.f.isf(0.01, 2, 145))


@pytest.mark.parametrize(
    "hypothesis",
    [
        "x = z = 0",
        "x, z",
        ["0 == x", "2*z = x"],
        "x = 0, z = 0, x + z = 0",
        ([[0, 1, 0, 0, 0], [0, 0, 1, 0, 0]], [0, 0]),
        (np.eye(5)[1:3], 0),
        pd.DataFrame({"z": [1, 0], "x": [0, 1]}),
    ],
)
def test_one_hypothesis_in_many_forms(hypothesis):
    test = FIT.test(hypothesis)
    assert test.df == (2, 145)
    close(test.statistic, (bh.lm("y ~ a", trial()).rss - FIT.rss) / 2 / FIT.sigma2)


def test_an_equation_estimates_its_left_side_and_tests_it_against_the_right():
    row = FIT.estimate("x = 1", level=0.9, alternative="greater").iloc[0]
    t = (FIT.coef["x"] - 1) / FIT.se["x"]
    close([row.estimate, row.statistic, row.p_value], [FIT.coef["x"], t, stats.t.sf(t, 145)])
    close([row.lower, row.upper], [FIT.coef["x"] - stats.t.isf(0.1, 145) * FIT.se["x"], np.inf])


def test_names_are_read_whole():
    data = trial().rename(columns={"w": "net pay"})
    data["g"] = data.a.map({"p": "a", "q": "b - 1, c", "r": "x=2"})
    fit = bh.lm("y ~ g * x + I(x^2) + `net pay` + poly(z, 2) + C(b, Sum)", data)
    for name in fit.coef.index:
        close(fit.estimate(f"2 * {name} + 1").estimate, 2 * fit.coef[name] + 1)
    close(fit.estimate("I(x ** 2), `net pay`, poly(z,2)[1]").estimate, fit.coef[["I(x^2)", "net pay", "poly(z, 2)[1]"]])


@given(st.lists(st.sampled_from([*"xz12.e+-*/^(),=<` ", "a[T.q]", "log(", "a[", ">=", "1e308"]), max_size=12))
def test_any_text_gives_a_test_or_a_clear_error(words):
    try:
        assert FIT.test("".join(words)).df[1] == 145
    except bh.BetahatError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("x = 1, z = 1, x + z = 3", "contradict each other"),
        ("x - x = 1", "cannot hold"),
        ("xx = 0", "Did you mean 'x'"),
        ("2 x = 1", "operator is missing"),
        ("x >= 0", "takes equalities"),
        ("1 = 1", "no coefficient"),
        ("log(-x) = 0", "undefined"),
        ([1, 0], "5 coefficients"),
        ((np.eye(5)[:2], [1, 2, 3]), "3 numbers for 2 rows"),
        ((np.eye(5)[:1], "a"), "finite numbers"),
        (([[0, 0, 0, 1, 0], [0, 1]], 0), "must be numbers"),
        (np.eye(5)[:0], "no rows"),
    ],
)
def test_bad_hypotheses(hypothesis, message):
    with pytest.raises(bh.BetahatError, match=message):
        FIT.test(hypothesis)


def test_delta_method_matches_car():
    # R: deltaMethod(lm(y ~ x + z + a, d), "exp(z) / x^2")[1:2]
    close(FIT.estimate("exp(z) / x^2")[["estimate", "se"]].iloc[0], [1.2178207089, 0.2875038114])


def test_only_estimable_functions_get_numbers():
    table = ALIASED.estimate("x + 0.1*both, 7*x - z, w, x, both, x + 0.1001*both")
    reduced = bh.lm("y ~ x + z + w", trial()).estimate("x, 7*x - z, w")
    close(table[:3], reduced)
    assert table.estimate[3:].isna().all()
    assert not table.estimable[3:].any()
    with pytest.raises(bh.NotEstimableError, match="'x = 0'"):
        ALIASED.test("w = 0, x = 0")


@pytest.mark.parametrize("text", ["both^2", "w + both^2", "w / x", "both * both * w"])
def test_a_non_linear_function_of_an_aliased_coefficient_is_not_estimable(text):
    assert np.isnan(ALIASED.estimate(text).estimate.item())


def test_a_non_linear_function_of_estimable_ones_is():
    close(ALIASED.estimate("w / (x + 0.1*both)"), bh.lm("y ~ x + z + w", trial()).estimate("w / x"))


@pytest.mark.parametrize("seed", range(10))
def test_estimable_functions_are_the_row_space(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20, 4)) @ rng.integers(-2, 3, (4, 7)) * 10.0 ** rng.integers(-9, 10, 7)
    fit = bh.lm(rng.normal(size=20), x, intercept=False)
    assert fit.is_estimable(rng.normal(size=(5, 20)) @ x).all()
    assert fit.is_estimable(fit.estimable_functions()).all()
    assert not fit.is_estimable(fit.null_space.T).any()
    close(fit.predict(x), fit.fitted)


def test_the_summary_says_what_is_confounded():
    assert "both = 0.1 x + 0.7 z" in str(ALIASED)
    assert "x estimates x + 0.1 both" in str(ALIASED)
    assert "no rows with a=q, b=v" in str(bh.lm("y ~ a * b", trial(without=["a == 'q' and b == 'v'"])))


def test_the_theorys_objects():
    data = trial().eval("twice = 2 * x")
    fit = bh.lm("y ~ x + twice + a", data, weights="w")
    x = fit.design_matrix().to_numpy()
    gram = x.T @ (x * data.w.to_numpy()[:, None])
    close(gram @ fit.ginv().to_numpy() @ gram, gram, atol=1e-9)
    close(fit.project(data.y), fit.fitted)
    weights = fit.blue_weights("x + 2*twice")
    close(weights @ x, [0, 1, 2, 0, 0], atol=1e-12)
    close(fit.sigma2 * (weights**2 / data.w).sum(), fit.se["x"] ** 2)


@pytest.mark.parametrize("fit", [FIT, FIT.robust("CR2", cluster="k")])
def test_a_region_holds_the_points_that_the_f_test_accepts(fit, rng):
    region = fit.confidence_region("x, z", 0.9)
    points = region.center + rng.normal(size=(40, 2)) * 0.25
    inside = [region.contains(point) for point in points]
    assert inside == [fit.test((np.eye(5)[1:3], point)).p_value > 0.1 for point in points]
    assert 0 < sum(inside) < 40
    assert region.contains(fit.coef)
    with pytest.raises(bh.BetahatError, match="each of: x, z"):
        region.contains({"x": 1})


def test_compare_matches_anova():
    small = bh.lm("y ~ offset(x) + I(a == 'q')", trial())
    # R: anova(lm(y ~ offset(x) + I(a == "q"), d), lm(y ~ x + z + a, d))[2, 5:6]
    close([bh.compare(FIT, small).statistic, bh.compare(small, FIT).p_value], [0.75817632472, 0.5193319192])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda data: bh.lm("y ~ w", data), "not nested"),
        (lambda data: bh.lm("y ~ x + offset(w)", data), "not nested"),
        (lambda data: bh.lm("y ~ x", data[1:]), "different rows"),
        (lambda data: bh.lm("log(y) ~ x", data), "response"),
        (lambda data: bh.lm("y ~ x", data, weights="w"), "weights"),
        (lambda data: bh.lm("y ~ a + z + x", data), "same model"),
        (lambda data: bh.lm("y ~ x", data).robust(), "on the larger"),
        (lambda data: data, "two fits of one kind"),
    ],
)
def test_compare_refuses(other, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.compare(FIT, other(trial()))


def test_power_is_the_noncentral_f():
    def power(effect, **options):
        design = {"g": np.repeat(["a", "b"], [10, 15])}
        return bh.power("y ~ g", design, coef={"g[T.b]": effect}, sigma=2, hypothesis="g[T.b] = 0", **options)

    close(power(1.5, alpha=0.01), stats.ncf.sf(stats.f.isf(0.01, 1, 23), 1, 23, 1.5**2 / 4 / (1 / 10 + 1 / 15)))
    close([power(0), power(1e3), power(1e200)], [0.05, 1, 1])


def test_power_respects_estimability():
    with pytest.raises(bh.NotEstimableError):
        bh.power("y ~ x + I(2 * x)", trial(), coef=[0, 1, 1], sigma=1, hypothesis="x = 0")
