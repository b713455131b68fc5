"""Tests and limits of what moves with a weakly instrumented coefficient, against the eigenvalue that defines them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import betahat as bh
from betahat.models.iv.anderson_rubin import AndersonRubin

COVARIANCES = [None, {}, {"kind": "HC1"}, {"cluster": "g"}]


def simulated(strength=0.25, seed=3, n=200):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 7)), columns=["z1", "z2", "z3", "w", "c", "u", "v"])
    x = strength * (frame.z1 + frame.z2) + frame.w + frame.v + 2
    return frame.assign(x=x, y=frame.w + 0.8 * frame.v + 0.6 * frame.u, g=np.arange(n) % 40)


FRAME = simulated()


def residuals(values, columns):
    return values - columns @ np.linalg.lstsq(columns, values)[0]


def smallest_root(instruments, nulls):
    """The subvector F: the tested controls join the instruments, and x's coefficient is LIML's."""
    frame = FRAME.assign(Intercept=1.0)
    pair = np.column_stack([frame.y - sum(value * frame[name] for name, value in nulls.items()), frame.x])
    controls = ["Intercept", "w", "c"]
    short = residuals(pair, frame[[name for name in controls if name not in nulls]].to_numpy())
    long = residuals(pair, frame[controls + instruments].to_numpy())
    count, df = len(instruments) + len(nulls) - 1, len(frame) - len(controls) - len(instruments)
    return (linalg.eigvalsh(short.T @ short, long.T @ long)[0] - 1) * df / count, count, df


@pytest.mark.parametrize("method", ["2sls", "liml"])
@pytest.mark.parametrize("instruments", [["z1"], ["z1", "z2", "z3"]])
def test_the_classical_test_is_the_smallest_root(instruments, method):
    fit = bh.iv(f"y ~ w + c | x ~ {' + '.join(instruments)}", FRAME, method=method)
    for nulls in ({"w": 0.5}, {"w": 40}, {"Intercept": -1}, {"w": 1, "c": 0.1}):
        test = fit.test(", ".join(f"{name} = {value}" for name, value in nulls.items()))
        assert_allclose([test.statistic, *test.df], smallest_root(instruments, nulls), 1e-8)
    row = fit.table(0.9).loc["w"]
    found = [stats.f.sf(*smallest_root(instruments, {"w": value})) for value in (0, row.lower, row.upper)]
    assert_allclose(found, [row.p_value, 0.1, 0.1], 1e-7)


def test_a_joint_test_that_fixes_the_endogenous_coefficient_is_a_regression():
    ours = bh.iv("y ~ w + c | x ~ z1 + z2", FRAME).test("x = 0.2, c = 0.1")
    expected = bh.lm("I(y - 0.2 * x) ~ w + c + z1 + z2", FRAME).test("z1 = z2 = 0, c = 0.1")
    assert_allclose([ours.statistic, *ours.df], [expected.statistic, *expected.df], 1e-7)


@pytest.mark.parametrize("options", COVARIANCES)
def test_limits_tests_and_predictions_agree_also_after_saving(options, tmp_path):
    fit = bh.iv("y ~ w + c | x ~ z1 + z2", FRAME)
    fit = fit if options is None else fit.robust(**options)
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        row = each.table().loc["w"]
        assert_allclose(row.to_numpy(float), fit.table().loc["w"].to_numpy(float))
        assert_allclose([each.test(f"w = {end!r}").p_value for end in map(float, (row.lower, row.upper))], 0.05, 1e-6)
        assert_allclose(each.anova().p_value["w"], row.p_value, 1e-7)
    predicted = fit.predict({"w": [1, np.nan], "c": 0, "x": 5}, interval="confidence")
    assert_allclose(predicted.iloc[0], fit.estimate("Intercept + w + 5 * x")[list(predicted)].iloc[0], 1e-7)
    assert predicted.iloc[1].isna().all()


@pytest.mark.parametrize("options", COVARIANCES)
def test_a_function_that_is_nearly_the_coefficient_has_nearly_its_test(options):
    fit = bh.iv("y ~ w + c | x ~ z1 + z2", FRAME)
    rows = (fit if options is None else fit.robust(**options)).estimate("x, x + 1e-4 * c")
    assert_allclose(*rows[["p_value", "lower", "upper"]].to_numpy(), atol=1e-3)


def test_units_do_not_matter():
    formula, shown = "y ~ w + c | x ~ z1 + z2", ["p_value", "lower", "upper"]
    moved = FRAME.assign(y=1e100 * FRAME.y, x=-1e-80 * FRAME.x, w=1e20 * (FRAME.w + 1e3))
    first, second = (bh.iv(formula, frame).robust().table().loc["w", shown] for frame in (FRAME, moved))
    assert_allclose(second.to_numpy(float), first.to_numpy(float) * [1, 1e80, 1e80], 1e-6)


def test_a_control_that_hardly_moves_with_the_coefficient_keeps_its_t_test():
    fit = bh.iv("y ~ w + c | x ~ z1", simulated(strength=0.55))
    table = fit.table()
    is_t = np.isclose(table.p_value, 2 * stats.t.sf(abs(table.statistic), table.df), rtol=1e-9, atol=0)
    assert list(table.index[is_t]) == ["c"]
    assert "those of Intercept, w," in " ".join(str(fit).split())


def test_an_unbounded_or_empty_set_carries_over():
    useless = bh.iv("y ~ w | x ~ z3", FRAME).table()
    assert list(useless.loc["w", ["lower", "upper"]]) == [-np.inf, np.inf]
    invalid = bh.iv("I(y + 5 * z3) ~ w | x ~ z1 + z2 + z3", FRAME).table()
    assert invalid.loc["w", ["lower", "upper"]].isna().all()


def test_a_family_and_one_side():
    fit = bh.iv("y ~ w + c | x ~ z1 + z2", FRAME)
    family, alone = fit.estimate("w = 0.7, x", adjust="bonferroni"), fit.estimate("w = 0.7, x", level=0.975)
    assert_allclose(family[["lower", "upper"]], alone[["lower", "upper"]], 1e-7)
    assert_allclose(family.p_value, np.minimum(2 * alone.p_value, 1), 1e-7)
    both, above, below = (fit.table(alternative=side).loc["w"] for side in ("two-sided", "greater", "less"))
    assert [above.p_value, above.lower, above.upper, below.p_value] == [both.p_value, both.lower, np.inf, 1]


def test_a_control_that_is_exactly_unrelated_to_x():
    frame = pd.concat([FRAME.assign(c=1.0), FRAME.assign(c=-1.0, y=FRAME.y + 0.1 * FRAME.z3 + 0.1)])
    fit = bh.iv("y ~ c | x ~ z3", frame)
    assert 0 < fit.test("c = 0").p_value < 1
    assert_allclose(fit.test("c = 0").p_value, fit.table().p_value["c"], 1e-7)


@pytest.mark.parametrize("variances", [[1, 1, 0], [1, 1, -1], [1, -1, -1]])
def test_a_covariance_that_is_not_positive_definite_rejects_whatever_its_determinant(variances):
    effects, covariances = np.array([[1, 0.1, 0.1], [0, 0, 0]]), np.array([np.diag(variances), *np.zeros((2, 3, 3))])
    assert AndersonRubin(0, 1, effects, covariances, 1, 30).test(0).statistic == np.inf
