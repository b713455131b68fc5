"""HAC by true distance in time, Driscoll and Kraay's form of it, and the cosine estimator."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh


def by_kernel(fit, times, lags, groups=0):
    x, times, groups = fit.design_matrix().to_numpy(), np.asarray(times), np.zeros(len(times)) + np.asarray(groups)
    moves = np.linalg.pinv(x) * fit.residuals.to_numpy()
    kernel = np.maximum(1 - np.abs(times - times[:, None]) / (lags + 1), 0) * (groups == groups[:, None])
    return moves @ kernel @ moves.T


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("lags", [0, 3, 40])
def test_weights_follow_the_distance_in_time_whatever_the_row_order(lags, large, absorbing):
    if large:
        absorbing(4)
    data = trial().sample(frac=1, random_state=0).assign(uneven=lambda d: d.t + d.w)
    for source in data, pl.from_pandas(data).lazy():
        fit = bh.lm("y ~ x + C(j)", source)
        close(fit.robust(lags=lags, time="t", group="k").vcov, by_kernel(fit, data.t, lags, data.k))
        close(fit.robust(lags=lags, time="uneven", group="k").vcov, by_kernel(fit, data.uneven, lags, data.k))
        pooled = fit.robust("HAC", lags=lags, time="t")
        close(pooled.vcov, by_kernel(fit, data.t, lags))
        assert pooled.covariance_kind.startswith("Driscoll-Kraay")
        assert (pooled.table().df == data.t.nunique() - 1).all()
    fit = bh.lm("y ~ x + C(j)", data)
    close(fit.robust(lags=lags, group="k").vcov, by_kernel(fit, data.groupby("k").cumcount(), lags, data.k))


@pytest.mark.parametrize("frequency", ["D", "W", "MS", "QS", "YS"])
def test_dates_count_in_their_own_period_from_a_column_or_the_index(frequency):
    data = trial(60).assign(date=pd.date_range("1960-01-01", periods=60, freq=frequency))
    data = data.drop(index=[5, 6, 30]).sample(frac=1, random_state=0)
    fit = bh.lm("y ~ x", data)
    expected = by_kernel(fit, data.index, 3)
    close(fit.robust(lags=3, time="date").vcov, expected)
    indexed = bh.lm("y ~ x", data.set_index("date")).robust(lags=3)
    close(indexed.vcov, expected)
    assert "in date" in indexed.covariance_kind
    assert "row order" in fit.robust(lags=3).covariance_kind


def test_default_lags_count_observations_and_given_ones_units_of_time():
    data = trial(100).assign(year=1500 + 5 * np.arange(100))
    fit = bh.lm("y ~ x", data)
    close(fit.robust("HAC", time="year").vcov, fit.robust("HAC").vcov)
    with pytest.warns(bh.BetahatWarning, match="reaches no other time"):
        fit.robust(lags=3, time="year")


def test_the_cosine_estimator_is_a_t_test_on_the_first_transforms(tmp_path):
    data = trial(125).assign(time=np.arange(125)).sample(frac=1, random_state=0)
    fit = bh.lm("y ~ x + z", data).robust(time="time")
    blue = np.linalg.pinv(x := fit.design_matrix().to_numpy())
    moves = blue * fit.residuals.to_numpy() / (1 - (x @ blue).diagonal())
    transforms = moves @ np.cos(np.pi * np.outer(data.time + 0.5, np.arange(1, 11)) / 125)
    close(fit.vcov, 2 * transforms @ transforms.T / 10)
    assert (fit.table().df == 10).all()
    close(bh.lm("y ~ x + z", data.sort_index()).robust("EWC").vcov, fit.vcov)
    wald = fit.coef[1:] @ np.linalg.solve(fit.vcov.iloc[1:, 1:], fit.coef[1:])
    fit.save(tmp_path / "fit.json")
    for each in fit, bh.load(tmp_path / "fit.json"):
        close(each.f_test.p_value, stats.f.sf(wald * 9 / 20, 2, 9))


def test_a_times_own_level_has_no_driscoll_kraay_error_and_groups_alone_are_clusters():
    fit = bh.lm("y ~ x + C(j)", trial())
    assert fit.robust(lags=1, time="j").se.notna().tolist() == [False, True] + [False] * 8
    assert fit.robust(time="t", group="k").covariance_kind == fit.robust(cluster="k").covariance_kind


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "a"}, "holds text"),
        ({"time": np.where(np.arange(150) == 7, np.nan, 1.0)}, "missing in row 7"),
        ({"time": np.ones(150), "lags": 1}, "same time"),
        ({"time": np.arange(150) % 2}, "too few"),
        ({"time": "t", "cluster": "k"}, "goes with"),
        ({"kind": "HC1", "time": "t"}, "goes with"),
        ({"lags": -1, "time": "t"}, "whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm("y ~ x", trial()).robust(**options)
