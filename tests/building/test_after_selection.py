import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh

SEARCHES = [
    ("exhaustive", "aic"),
    ("exhaustive", "cp"),
    ("stepwise", "aic"),
    ("stepwise", "p_value"),
    ("forward", "adj_r2"),
    ("backward", "aicc"),
]
FORMULAS = ["y ~ x + z + u + v + g", "y ~ x * g + z + u + I(2 * z)", "y ~ 0 + z + x + h + g + g:u + h:g"]


def sample(rng, n=45):
    x, z, u, v = np.linalg.cholesky(0.4 * np.eye(4) + 0.6) @ rng.normal(size=(4, n)) + 3
    d = pd.DataFrame({"x": x, "z": z, "u": u, "v": v, "g": np.resize(list("abc"), n), "h": rng.choice(list("st"), n)})
    return d.assign(y=0.5 * x + 0.4 * z + 0.8 * (d.g == "b") + rng.normal(size=n))


def terms_of(fit):
    return {term.replace("I(2 * z)", "z") for term in fit.terms}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(("method", "criterion"), SEARCHES)
def test_the_intervals_of_moves_are_where_searching_again_gives_the_same_model(rng, formula, method, criterion):
    d, options = sample(rng), {"method": method, "criterion": criterion, "alpha": 0.2}
    best = bh.select(formula, d, **options).best
    direction = rng.normal(size=best.rank)
    direction /= np.linalg.norm(direction)
    move = best.design_matrix().to_numpy() @ best.estimates.user.root @ direction
    intervals = best.estimates.covariance.selection.moves(direction[None], np.array([-3.0]))[0]
    edges = intervals[np.abs(intervals) < 100]
    shifts = np.concatenate([edges - 1e-5, edges + 1e-5, np.linspace(-9, 9, 6)])
    expected = ((intervals[:, :1] < shifts) & (shifts < intervals[:, 1:])).any(axis=0)
    again = [terms_of(bh.select(formula, d.assign(y=d.y + s * move), **options).best) for s in shifts]
    assert [terms == terms_of(best) for terms in again] == list(expected)


def one_candidate(rng, slope, n=20):
    d = {"x": np.arange(n) / n, "y": slope * np.arange(n) / n + rng.normal(size=n)}
    return d, np.sqrt(np.expm1(2 / n) * (n - 2))


@pytest.mark.parametrize("method", ["exhaustive", "stepwise", "forward", "backward"])
def test_one_candidate_has_the_closed_form(rng, method):
    d, threshold = one_candidate(rng, 2)
    best, plain = bh.select("y ~ x", d, method=method, criterion="aic").best, bh.lm("y ~ x", d).table()
    found, t = best.table(), plain.statistic["x"]
    assert_allclose(found[["estimate", "se", "statistic"]], plain[["estimate", "se", "statistic"]])
    expected = stats.t.sf(t, 18) / stats.t.sf(threshold, 18)
    p_values = [found.p_value["x"], best.test("x = 0").p_value, best.f_test.p_value, best.anova().p_value["x"]]
    assert_allclose(p_values, expected, rtol=1e-6)
    assert_allclose(best.table(alternative="greater").p_value["x"], expected / 2, rtol=1e-6)
    assert_allclose(found.loc["Intercept", "p_value"], best.estimate("Intercept").p_value)
    for limit in found.loc["x", ["lower", "upper"]]:
        assert_allclose(best.estimate(f"x = {limit}").p_value, 0.05, rtol=1e-5)


def test_a_factors_joint_test_is_a_truncated_f(rng):
    d = sample(rng).assign(y=lambda d: (d.g == "b") + rng.normal(size=45))
    f, threshold = bh.lm("y ~ g", d).f_test.statistic, np.expm1(4 / 45) * 42 / 2
    found = bh.select("y ~ g", d, criterion="aic").best
    assert_allclose(found.anova().p_value["g"], stats.f.sf(f, 2, 42) / stats.f.sf(threshold, 2, 42), rtol=1e-6)


def test_means_and_their_contrasts_are_conditional_too(rng):
    best = bh.select(FORMULAS[0], sample(rng, 90), criterion="aic").best
    pairs, columns = best.means("g").pairs(adjust="none"), ["p_value", "lower", "upper"]
    same = best.estimate("-g[T.b], -g[T.c], g[T.b] - g[T.c]")
    assert_allclose(pairs.p_value, same.p_value, rtol=1e-6)
    assert_allclose(best.means("g").pairs(adjust="bonferroni").p_value, np.minimum(3 * same.p_value, 1), rtol=1e-6)
    wider = best.estimate("-g[T.b], -g[T.c], g[T.b] - g[T.c]", adjust="bonferroni")
    assert_allclose(wider.upper, best.estimate("-g[T.b], -g[T.c], g[T.b] - g[T.c]", 1 - 0.05 / 3).upper, rtol=1e-6)
    assert np.isfinite(best.means("g").table()[columns]).all(axis=None)


def test_nothing_changes_where_every_term_is_kept(rng):
    d = sample(rng)
    best, plain = bh.select("y ~ x + g", d, keep=["x", "g"]).best, bh.lm("y ~ x + g", d)
    assert_allclose(best.table().astype(float), plain.table().astype(float), rtol=1e-7)
    assert_allclose(best.robust().table().astype(float), plain.robust().table().astype(float), rtol=1e-7)
    assert_allclose(best.robust().anova().p_value, plain.robust().anova().p_value, rtol=1e-7)


@pytest.mark.parametrize("slope", [30, 1e7])
def test_a_strong_effect_keeps_nearly_its_limits(rng, slope):
    d, _ = one_candidate(rng, slope, 200)
    found, plain = bh.select("y ~ x", d).best.table(), bh.lm("y ~ x", d).table()
    assert_allclose(found.upper["x"] - found.lower["x"], plain.upper["x"] - plain.lower["x"], rtol=1e-6)
    assert found.p_value["x"] <= 100 * plain.p_value["x"]


def test_units_and_origins_change_nothing(rng):
    d = sample(rng)
    moved = d.assign(x=1.7e9 + 1e3 * d.x, z=1e-9 * d.z, y=1e12 * (d.y + 1e4))
    first, second = (bh.select(FORMULAS[1], rows, criterion="aic").best.anova().p_value for rows in (d, moved))
    assert_allclose(first, second, rtol=1e-5)


def test_true_nulls_that_aic_keeps_are_rejected_at_the_level(rng):
    x, p_values = rng.normal(size=(30, 6)) + rng.normal(size=(30, 1)), []
    for _ in range(80):
        p_values += bh.select(rng.normal(size=30), x, criterion="aic").best.table().p_value[1:2].tolist()
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_without_residual_df_there_are_no_p_values(rng):
    x = rng.normal(size=(8, 9))
    best = bh.select(3 * x[:, 4] + 0.1 * rng.normal(size=8), x, method="forward", criterion="aicc").best
    assert best.table()[["p_value", "lower", "upper"]].isna().all(axis=None)
    assert np.isnan(best.f_test.p_value)
    assert "no residual df" in " ".join(str(best).split())


@pytest.mark.parametrize("method", ["exhaustive", "stepwise"])
def test_a_saved_fit_stays_conditional(rng, tmp_path, method):
    best = bh.select(FORMULAS[1], sample(rng), method=method, criterion="aic").best
    best.save(tmp_path / "best.json")
    for again in (bh.load(tmp_path / "best.json"), pickle.loads(pickle.dumps(best))):
        assert_allclose(again.table().astype(float), best.table().astype(float), rtol=1e-9)
        assert_allclose(again.anova().p_value, best.anova().p_value, rtol=1e-9)


def test_probing_a_large_search_gives_the_same_table(rng, monkeypatch):
    x = rng.normal(size=(80, 12)) + rng.normal(size=(80, 1))
    y = x @ rng.normal(0, 0.2, 12) + rng.normal(size=80)
    exact = bh.select(y, x, criterion="aic").best.table()
    monkeypatch.setattr("betahat.selection.rivals._MOST_VALUES", 0)
    monkeypatch.setattr("betahat.selection.rivals._EXACT_TERMS", 0)
    assert_allclose(bh.select(y, x, criterion="aic").best.table().astype(float), exact.astype(float), atol=1e-3)


def test_a_prediction_has_the_conditional_limits_of_its_function():
    x, z, e = np.random.default_rng(5).normal(size=(3, 30))
    best = bh.select("y ~ x + z", {"x": x, "z": z, "y": 0.3 * x + e}).best
    found = best.predict({"x": [2, np.nan], "z": [0, 0]}, "confidence")
    expected = best.estimate("Intercept + 2 * x").iloc[0]
    np.testing.assert_allclose(found.iloc[0], expected[found.columns].astype(float), 1e-7)
    assert found.iloc[1].isna().all()
    assert (
        abs(
            expected.lower
            - bh.lm(best.formula, {"x": x, "z": z, "y": 0.3 * x + e}).estimate("Intercept + 2 * x").lower.iloc[0]
        )
        > 0.01
    )


def test_limits_say_whether_they_allow_for_the_search():
    x, z, e = np.random.default_rng(0).normal(size=(3, 30))
    data = {"x": x, "z": z, "y": x + e}
    best = bh.select("y ~ x + z", data).best
    for fit, chosen in ((best, True), (bh.lm(best.formula, data), False)):
        assert ("search" in str(fit.predict({"x": 0, "z": 0}, interval="confidence"))) == chosen
        assert ("search" in str(fit.confidence_region(["Intercept", "x"]))) == chosen
