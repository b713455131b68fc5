"""Named contrasts, joint tests and letters, and tables of very many pairs."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import betahat as bh
from betahat.inference.means.comparisons import compact_letters
from betahat.inference.multiplicity.maxima import studentised_range


@pytest.fixture
def layout(rng):
    frame = pd.DataFrame(itertools.product([0, 10, 20, 30], "uvw", range(4)), columns=["dose", "b", "copy"])
    frame = frame.drop(index=[0, 1, 17, 30]).assign(x=lambda d: rng.normal(size=len(d)))
    return frame.assign(y=frame.dose / 10 + (frame.b == "v") + frame.x + rng.normal(size=len(frame)))


def test_named_contrasts_are_the_textbook_weights(layout):
    fit = bh.lm("y ~ C(dose) * b + x", layout)
    means = fit.means("dose", by="b")
    trends = {"linear": [-3, -1, 1, 3], "quadratic": [1, -1, -1, 1], "cubic": [-1, 3, -3, 1]}
    pd.testing.assert_frame_equal(means.contrast("poly"), means.contrast(trends))
    steps = {"10 - 0": [-1, 1, 0, 0], "20 - 10": [0, -1, 1, 0], "30 - 20": [0, 0, -1, 1]}
    pd.testing.assert_frame_equal(means.contrast("consecutive", "holm"), means.contrast(steps, "holm"))
    crossed = fit.means(["dose", "b"]).contrast("interaction")
    assert len(crossed) == 18 and list(crossed.index[:2]) == ["(0 - 10):(u - v)", "(0 - 10):(u - w)"]
    assert_allclose(
        crossed.loc["(0 - 20):(u - w)"].astype(float),
        fit.table().loc["dose[T.20]:b[T.w]".replace("dose", "C(dose)")].astype(float),
    )
    for chosen, name in [(fit.means("dose"), "interaction"), (fit.means(["dose", "b"]), "poly"), (means, "pol")]:
        with pytest.raises(bh.BetahatError, match=r"crossed|one factor|Did you mean 'poly'"):
            chosen.contrast(name)


@pytest.mark.parametrize("doses", [[0, 1, 2, 4], [0.001, 0.0317, 1.23, 55.5]])
def test_trends_follow_numeric_levels(doses):
    dose = np.repeat(doses, 2)
    trends = bh.lm("y ~ C(dose)", {"dose": dose, "y": 3 * dose + np.tile([-1, 1], 4)}).means("dose").contrast("poly")
    assert trends.estimate["linear"] > 0
    assert_allclose(trends.estimate.iloc[1:], 0, atol=1e-10)


def test_simple_effects_are_joint_tests(layout):
    for fit in (bh.lm("y ~ C(dose) * b + x", layout), bh.lm("y ~ C(dose) * b + x", layout).robust("HC3")):
        expected = fit.test("b")  # at the reference dose
        found = fit.means("b", by="dose").test()
        assert_allclose(found.loc[0], [*expected.df, expected.statistic, expected.p_value])
    assert_allclose(fit.means("b").test().statistic, fit.anova(3).loc["b", "statistic"])
    counts = bh.glm("I(y > 2) ~ b + x", layout, family="binomial")
    assert_allclose(
        counts.means("b").test().iloc[0], [2, np.inf, counts.test("b").statistic / 2, counts.test("b").p_value]
    )


def test_a_joint_test_keeps_to_what_is_estimable(layout):
    fit = bh.lm("y ~ C(dose) * b", layout.query("dose != 10 or b != 'u'").query("dose != 20 or b == 'u'"))
    found = fit.means("b", by="dose").test()
    assert found.df.tolist() == [2, 1, 0, 2]
    assert_allclose(found.statistic[10], fit.means("b", by="dose").pairs().statistic[10, "v - w"] ** 2)
    assert np.isnan(found.p_value[20]) and "20: the data determine no difference" in str(found)
    assert fit.means("b", by="dose").letters().letters[10, "u"] == ""
    assert bh.lm("y ~ b + x", layout).slopes("x", by="b").test().df.iloc[0] == 0


def test_letters_agree_with_the_pairs(layout):
    means = bh.lm("y ~ C(dose) + b + x", layout).means("dose")
    for alpha in (0.001, 0.05, 0.5):
        table = means.letters(alpha)
        shared = [bool(set(a) & set(b)) for a, b in itertools.combinations(table.letters, 2)]
        assert shared == (means.pairs().p_value >= alpha).tolist()
        assert table.letters[table.estimate.idxmin()] == "a" and list(table.index) == [0, 10, 20, 30]


@given(st.integers(1, 9), st.randoms())
def test_letters_show_any_pattern_of_differences(count, random):
    upper = np.triu([[random.random() < 0.4 for _ in range(count)] for _ in range(count)], 1)
    letters = compact_letters(upper | upper.T, np.array(random.sample(range(count), count)))
    assert [[not set(a) & set(b) for a in letters] for b in letters] == (upper | upper.T).tolist()


def test_many_pairs_take_little_memory_and_give_the_same_answers(rng, monkeypatch):
    g, x = np.arange(1200) % 300, rng.normal(size=1200)
    fit = bh.lm("y ~ x + C(g)", {"g": g, "x": x, "y": x + g / 100 + rng.normal(size=1200)})
    tracemalloc.start()
    pairs = fit.means("g").pairs()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert_allclose(
        pairs.loc["7 - 250", ["estimate", "se"]].astype(float),
        fit.estimate("g[T.7] - g[T.250]")[["estimate", "se"]].iloc[0],
    )
    for model, adjust in itertools.product((fit, fit.robust("HC1")), ("tukey", "scheffe")):
        means = model.means("g", at={"g": range(12), "x": 1e4})
        whole = means.pairs(adjust)
        with monkeypatch.context() as patch:
            patch.setattr("betahat.inference.means.comparisons._BLOCK_VALUES", 2000)
            pd.testing.assert_frame_equal(means.pairs(adjust), whole, rtol=1e-9)


@pytest.mark.parametrize("df", [3, 900])
def test_the_interpolated_tail_of_tukeys_range_is_the_integral(rng, df):
    t = np.append(rng.exponential(3, 21_000), [0, 80, 1e6, np.inf, np.nan])
    maximum = studentised_range(200)
    assert_allclose(maximum.tail(t, df)[-300:], maximum.tail(t[-300:], df), rtol=1e-8)
