"""A covariance's df rule reaches every test, interval and region."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh
from betahat.inference.covariance import fai_cornelius_df


@dataclass(frozen=True)
class Planted:
    def of(self, directions):
        return np.full(len(directions), 7.0)

    def joint(self, directions):
        return 0.8, 5.0


@pytest.mark.parametrize("inflation", [None, 1.5])
def test_a_models_own_rule_serves_one_function_and_several(inflation):
    plain = bh.lm("y ~ x + a", trial())
    meat = None if inflation is None else inflation * np.eye(4)
    covariance = replace(plain.estimates.covariance, df_rule=Planted(), meat=meat)
    fit = replace(plain, estimates=plain.estimates.with_covariance(covariance))
    assert not covariance.is_classical
    assert not covariance.is_sandwich
    assert (fit.table().df == 7).all()
    assert fit.test("x = 0").df == (1, 7)
    found = fit.predict(trial()[:3], "confidence")
    close(found.upper - found.estimate, found.se * stats.t.ppf(0.975, 7))
    names = ["a[T.q]", "a[T.r]"]
    expected = 0.8 * plain.test(names).statistic / (inflation or 1)
    close([fit.test(names).statistic, *fit.test(names).df], [expected, 2, 5])
    close(fit.anova().p_value["a"], stats.f.sf(expected, 2, 5))
    close(fit.f_test.df, (3, 5))
    close(fit.confidence_region(names).radius ** 2, 2 * stats.f.ppf(0.95, 2, 5) / 0.8)


def test_fai_and_cornelius_match_the_mean_of_the_squared_ts():
    df = fai_cornelius_df(np.array([4.0, 12.0]))
    close(stats.f.mean(2, df), (stats.t.var(4) + stats.t.var(12)) / 2)
    assert fai_cornelius_df(np.array([1.5, 12.0])) == 1.5
    assert fai_cornelius_df(np.array([np.inf, np.inf])) == np.inf
