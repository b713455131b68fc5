"""`lag`, `diff` and `i`, against columns made with pandas."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

RNG = np.random.default_rng(8)
PANEL = pd.DataFrame([(unit, t) for unit in range(12) for t in range(1, 9)], columns=["unit", "t"])
PANEL = PANEL.assign(x=RNG.uniform(1, 2, 96), y=RNG.normal(size=96), treat=PANEL.unit % 2, g=RNG.choice(list("pq"), 96))
PANEL = PANEL.sample(80, random_state=1)
PANEL["month"] = [pd.Timestamp(2000, 11, 30) + pd.offsets.MonthEnd(t) for t in PANEL.t]


def earlier(column, k, frame=PANEL):
    by_time = frame.set_index(["unit", "t"])[column]
    return by_time.reindex(pd.MultiIndex.from_arrays([frame.unit, frame.t - k])).to_numpy()


@pytest.mark.parametrize("time", ["t", "month", "'t'", "t + 0.1"])
@pytest.mark.parametrize("k", [1, 2, -1])
def test_lags_follow_the_values_of_time(time, k):
    fit = bh.lm(f"diff(y, time={time}, group=unit) ~ log(lag(x, {k}, time={time}, group=unit))", PANEL)
    expected = bh.lm("change ~ log(before)", PANEL.assign(change=PANEL.y - earlier("y", 1), before=earlier("x", k)))
    assert_allclose(fit.coef, expected.coef)
    assert fit.fitted.index.equals(expected.fitted.index)


def test_without_time_lags_follow_row_order():
    fit = bh.lm("y ~ lag(x) + lag(diff(x, group=unit:g), group=g) + lag(g, 2)", PANEL)
    change = PANEL.groupby(["unit", "g"]).x.diff()
    made = PANEL.assign(a=PANEL.x.shift(), b=change.groupby(PANEL.g).shift(), c=PANEL.g.shift(2))
    assert_allclose(fit.coef, bh.lm("y ~ a + b + c", made).coef)
    assert fit.coef.index[-1] == "lag(g, 2)[T.q]"


def test_a_row_needs_only_its_lag():
    fit = bh.lm("y ~ lag(x)", {"x": [1.0, 2, np.nan, 4, 7], "y": [0.0, 1, 3, 2, 5]})
    assert list(fit.fitted.index) == [1, 2, 4]
    assert "lag(x): 2" in str(fit)


def test_lags_from_any_source_for_new_rows_and_by_group(tmp_path):
    lag = "lag(x, time=month, group=unit)"
    fit = bh.lm(formula := f"diff(y, time=t, group=unit) ~ scale({lag}) + g", PANEL)
    PANEL.to_csv(tmp_path / "panel.csv", index=False)
    for data in (tmp_path / "panel.csv", dd.from_pandas(PANEL.reset_index(drop=True), npartitions=4)):
        assert_allclose(bh.lm(formula, data).coef, fit.coef)
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert_allclose(loaded.predict(PANEL.drop(columns="y")).dropna(), fit.fitted)
    assert loaded.predict(PANEL[PANEL.t % 3 == 0]).isna().all()  # three months apart is still a gap
    assert_allclose(loaded.means("g", at={lag: 1.5}).table().estimate, fit.predict({lag: 1.5, "g": ["p", "q"]}))
    groups = bh.lm(f"y ~ {lag}", PANEL, by="g")
    assert_allclose(groups["q"].coef, bh.lm("y ~ a", PANEL.assign(a=earlier("x", 1)).query("g == 'q'")).coef)


@pytest.mark.parametrize(
    ("term", "words"),
    [("lag(x, time=t)", "group="), ("lag(x, time=g)", "holds text"), ("lag(log(y))", "'log.y.' is undefined in row")],
)
def test_lags_that_have_no_meaning_are_refused(term, words):
    with pytest.raises(bh.DataError, match=words):
        bh.lm(f"x ~ {term}", PANEL)


@pytest.mark.parametrize(
    ("term", "periods", "times"),
    [
        ("i(t, treat, ref=5)", [1, 2, 3, 4, 6, 7, 8], "treat"),
        ("i(t, treat == 1, c(1, 5))", [2, 3, 4, 6, 7, 8], "treat == 1"),
        ("i(t, x)", range(1, 9), "x"),
        ("i(t, ref=5)", [1, 2, 3, 4, 6, 7, 8], ""),
        ("i(t)", range(2, 9), ""),
    ],
)
def test_indicators(term, periods, times):
    fit = bh.lm(f"y ~ {term}", PANEL)
    made = {f"t[{t}]:{times}".rstrip(":"): 1.0 * (PANEL.t == t) * PANEL.eval(times or "1") for t in periods}
    pd.testing.assert_frame_equal(fit.design_matrix().iloc[:, 1:], pd.DataFrame(made))
    assert fit.terms == [term]
    assert fit.anova(3).df.iloc[0] == len(periods)
    assert_allclose(fit.test(f"{term} = 0").statistic, fit.f_test.statistic)


def test_dates_are_written_in_quotes():
    fit, expected = (
        bh.lm(f"y ~ i({time}, treat, ref={ref})", PANEL) for time, ref in [("month", "'2001-02-28'"), ("t", 3)]
    )
    assert_allclose(fit.coef, expected.coef)
    assert fit.coef.index[1] == "month[2000-12-31]:treat"
    assert_allclose(fit.predict(PANEL.head(2)), expected.fitted[:2])
    dated = "I(month >= '2001-02-01') + I(month == '2001-04-30'):x + C(month, ref='2001-02-28'):treat + treat"
    assert_allclose(
        bh.lm(f"y ~ {dated}", PANEL).coef, bh.lm("y ~ I(t >= 3) + I(t == 5):x + C(t, ref=3):treat + treat", PANEL).coef
    )


def test_indicators_with_a_reference_do_not_span_the_constant():
    fit = bh.lm("I(y + 100) ~ 0 + i(t, ref=5) + x", PANEL)
    assert len(fit.coef) == 8
    assert_allclose(fit.coef, np.linalg.lstsq(fit.design_matrix(), PANEL.y + 100)[0])


@pytest.mark.parametrize("model", [bh.lm, bh.rlm])
def test_a_redundant_column_is_the_references(model, tmp_path):
    fit = model("y ~ C(unit) + C(t) + C(t, ref=5):treat", PANEL)
    expected = model("y ~ C(unit) + C(t) + i(t, treat, ref=5)", PANEL)
    assert_allclose(fit.table()[["estimate", "p_value"]], expected.table()[["estimate", "p_value"]])
    assert fit.coef.index[-2] == "C(t, ref=5)[7]:treat"
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(PANEL), fit.fitted)


def test_the_reference_keeps_a_column_that_is_needed():
    assert "C(t, ref=5)[5]:treat" in bh.lm("y ~ C(t, ref=5):treat", PANEL).coef
    assert bh.lm("y ~ x + I(2 * x) + C(t, ref=5):treat", PANEL).aliased == ["I(2 * x)"]
