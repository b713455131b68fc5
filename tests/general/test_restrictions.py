import daqp
import numpy as np
import pytest
from general.general_data import close, trial

import betahat as bh
from betahat.linalg.nonnegative import nonnegative_least_squares


def test_an_equality_is_the_substituted_model():
    data = trial()
    fit = bh.lm("y ~ x + z + a", data, weights="w", restrict="x + z = 1")
    substituted = bh.lm("y ~ I(x - z) + a + offset(z)", data, weights="w")
    close([fit.df_resid, fit.rss, fit.aic], [substituted.df_resid, substituted.rss, substituted.aic])
    for kind, cluster in [("HC3", None), ("CR1", "k"), ("CR2", "k")]:
        close(fit.robust(kind, cluster).table().drop("z"), substituted.robust(kind, cluster).table())
    close(fit.predict(data[:3], "prediction"), substituted.predict(data[:3], "prediction"))
    close(fit.means("a").pairs(), substituted.means("a").pairs())
    close(fit.estimate("x + z")[["estimate", "se"]], [[1, 0]])


def test_comparing_with_the_free_fit_tests_the_restriction():
    free, held = (bh.lm("y ~ x + z + a", trial(), restrict=text) for text in (None, "x = 1, z = a[T.q]"))
    close(bh.compare(free, held).p_value, free.test("x = 1, z = a[T.q]").p_value)
    assert held.coef["x"] == 1


def test_side_conditions_identify_and_change_no_fitted_value():
    data = trial()
    means = data.groupby("a").y.mean()
    fit = bh.lm('y ~ C(a, coding="full")', data, restrict="a[p] + a[q] + a[r] = 0")
    close(fit.coef, [means.mean(), *(means - means.mean())])
    close(fit.se[:3], bh.lm('y ~ C(a, coding="sum")', data).se)
    close(fit.fitted, means[data.a])
    assert (fit.df_resid, fit.aliased, fit.table().estimable.all()) == (147, [], True)


def test_only_the_estimable_part_of_the_span_adds_degrees_of_freedom():
    fit = bh.lm('y ~ C(a, coding="full")', trial(), restrict="a[p] = 0, a[q] = 0, a[p] + a[q] = 0")
    assert fit.df_resid == 148
    close(fit.rss, bh.lm('y ~ I(a == "r")', trial()).rss)


def test_a_side_condition_leaves_the_rest_not_estimable():
    fit = bh.lm('y ~ C(a, coding="full") + C(c, coding="full")', trial(), restrict="a[p] + a[q] + a[r] = 0")
    assert fit.is_estimable("a[p], Intercept, c[l], Intercept + c[l]").tolist() == [True, False, False, True]


@pytest.mark.parametrize("seed", range(30))
def test_inequalities_match_daqp(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(30, 5)) + rng.normal(size=(30, 1)), rng.normal(size=30)
    count = rng.integers(2, 10)
    matrix = rng.integers(-2, 3, (count, 5)).astype(float)
    matrix[~matrix.any(axis=1), 0] = 1
    equal = np.arange(count) < seed % 2
    upper = matrix @ rng.normal(size=5) + rng.uniform(0, 1, count) * ~equal
    sense = np.where(equal, 5, 0).astype(np.intc)
    expected, _, status, _ = daqp.solve(x.T @ x, -x.T @ y, matrix, upper, np.where(equal, upper, -1e30), sense)
    assert status == 1
    units = 10.0 ** rng.integers(-9, 10, 5)
    lefts = [" + ".join(f"({weight}) * x{j + 1}" for j, weight in enumerate(row)) for row in matrix * units]
    text = [f"{left} {'=' if same else '<='} {side}" for left, same, side in zip(lefts, equal, upper, strict=True)]
    fit = bh.lm(y, x * units, intercept=False, restrict=text)
    close(fit.coef * units, expected, 1e-7, 1e-9)
    assert len(fit.active) == (np.abs(matrix @ expected - upper) < 1e-8)[~equal].sum()


def test_degenerate_bounds_reach_the_minimum(rng):
    """SciPy 1.17's nnls misses a few of these. Rotating a problem leaves its minimum as it is."""
    for _ in range(600):
        columns = np.hstack([np.eye(12), rng.integers(-1, 2, (12, 14)) * (rng.random((12, 14)) < 0.25)])
        goal, rotation = columns @ (rng.random(26) < 0.2), np.linalg.qr(rng.normal(size=(12, 12)))[0]
        coef = nonnegative_least_squares(rotation @ columns, rotation @ goal)
        assert coef.min() >= -1e-12
        assert np.abs(columns @ coef - goal).max() < 1e-9


def test_a_boundary_has_no_standard_errors():
    fit = bh.lm("y ~ x + z", trial(), restrict="0 <= x <= 0.5, z >= -9")
    assert (fit.active, fit.coef["x"]) == (["x <= 0.5"], 0.5)
    assert fit.se.isna().all()
    assert "boundary" in str(fit)
    for call in fit.anova, fit.robust, fit.bootstrap, lambda: fit.test("z = 0"):
        with pytest.raises(bh.BetahatError, match="boundary"):
            call()


def test_a_slack_inequality_changes_nothing():
    close(bh.lm("y ~ x", trial(), restrict="x >= 0").table(), bh.lm("y ~ x", trial()).table())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1, z = 2, x = 3", "each other: 'x = 1', 'x = 3'"),
        ("x >= 2, z >= 0, x <= 1", "hold: 'x >= 2', 'x <= 1'"),
        ("x = 1, x >= 2", "'x >= 2', given 'x = 1'"),
        ("x * z = 1", "must be linear"),
        ("w >= 0", "cannot be bounded"),
    ],
)
def test_bad_restrictions_are_named(text, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm("y ~ x + z + w + I(2 * w)", trial(), restrict=text)


def test_hypotheses_that_the_restrictions_settle():
    fit = bh.lm("y ~ x + z", trial(), restrict="x = 1")
    assert fit.test("x = 1, z = 0").df == (1, 148)
    with pytest.raises(bh.BetahatError, match="by construction"):
        fit.test("x = 1")
    with pytest.raises(bh.BetahatError, match="contradicts the fit's restrictions"):
        fit.test("x = 2")
