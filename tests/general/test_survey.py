"""Sampling weights, units and strata. `survey_reference.R` made the numbers from R's survey package."""

import numpy as np
import polars as pl
import pytest
from general.general_data import close, trial

import betahat as bh


def sample():
    """Units j are numbered anew in each stratum a. One whole unit has no x, and still counts as drawn."""
    data = trial().assign(hit=lambda d: 1 * (d.y > 8.5), w=lambda d: 1000 * d.w)
    data.loc[(data.a == "p") & (data.j == 2), "x"] = np.nan
    return data


REFERENCE = {
    "rows": [0.3439112084, 0.1100336319, 0.6984146106, 0.2133284231, 143],
    "units": [0.3617686799, 0.1229014, 0.7191480245, 0.2320825689, 11],
    "strata": [0.3373367467, 0.1096077603, 0.697486436, 0.2129715814, 141],
    "both": [0.2725453063, 0.09125649669, 0.6637866851, 0.210416282, 23],
}
OPTIONS = {"rows": {}, "units": {"cluster": "k"}, "strata": {"strata": "a"}, "both": {"cluster": "j", "strata": "a"}}


@pytest.mark.parametrize("design", OPTIONS)
@pytest.mark.parametrize("lazy", [False, True])
def test_standard_errors_and_df_are_svyglms(design, lazy):
    data = pl.from_pandas(sample()).lazy() if lazy else sample()
    linear = bh.lm("y ~ x", data, sampling_weights="w")
    logit = bh.glm("hit ~ x", data, family="binomial", sampling_weights="w")
    linear, logit = (fit.robust(**OPTIONS[design]) if OPTIONS[design] else fit for fit in (linear, logit))
    close([*linear.se, *logit.se, logit.table().df["x"]], REFERENCE[design], 1e-6)


@pytest.mark.parametrize("design", OPTIONS)
def test_a_large_factor_changes_nothing(design, absorbing):
    expected = bh.lm("y ~ x + C(t)", sample().query("t < 12"), sampling_weights="w").robust(**OPTIONS[design]).se
    absorbing(4)
    close(bh.lm("y ~ x + C(t)", sample().query("t < 12"), sampling_weights="w").robust(**OPTIONS[design]).se, expected)


@pytest.mark.parametrize("model", [bh.lm, bh.rq, lambda *a, **k: bh.glm(*a, family="gamma", link="log", **k)])
def test_the_coefficients_are_the_weighted_ones_and_the_weights_unit_does_not_matter(model, tmp_path):
    data = sample()
    fit = model("y ~ x + z", data, sampling_weights="w")
    close(fit.coef, model("y ~ x + z", data, weights="w").coef)
    close(model("y ~ x + z", data, sampling_weights=data.w * 1e-9).table(), fit.table(), 1e-6)
    assert "survey design" in str(fit)
    fit.save(tmp_path / "fit.json")
    assert bh.load(tmp_path / "fit.json").has_sampling_weights


def test_a_new_rows_error_does_not_depend_on_its_sampling_weight():
    data = trial()
    fit, new = bh.lm("y ~ x", data, sampling_weights=np.full(150, 500.0)), {"x": [2.0]}
    plain = bh.lm("y ~ x", data)
    close(fit.sigma, plain.sigma)
    close(fit.predict(new, "prediction").se, np.hypot(fit.predict(new, "confidence").se, plain.sigma))
    assert np.isnan(fit.aic)


def test_groups_and_comparisons_keep_the_design():
    data = sample().dropna()
    fits = bh.lm("y ~ x", data, sampling_weights="w", by="c")
    close(fits["l"].se, bh.lm("y ~ x", data[data.c == "l"], sampling_weights="w").se)
    large = bh.lm("y ~ x + a", data, sampling_weights="w").robust(cluster="k")
    close(bh.compare(bh.lm("y ~ x", data, sampling_weights="w"), large).p_value, large.anova().p_value["a"])


def test_bad_designs_are_explained():
    data = sample()
    with pytest.raises(bh.DataError, match="sampling_weights"):
        bh.glm("hit ~ x", data, family="binomial", weights="w")
    with pytest.raises(bh.BetahatError, match="give one of them"):
        bh.lm("y ~ x", data, weights="w", sampling_weights="w")
    fit = bh.lm("y ~ x", data, sampling_weights="w")
    with pytest.raises(bh.DataError, match="only one sampling unit"):
        fit.robust(cluster="k", strata=np.minimum(data.k, 3))
    with pytest.raises(bh.BetahatError, match="goes with"):
        fit.robust("CR2", "k", strata="a")


def test_joint_tests_on_sampling_units_are_the_adjusted_wald_tests(tmp_path):
    fit = bh.lm("y ~ x + z", sample(), sampling_weights="w").robust(cluster="j", strata="a")
    slopes, vcov = np.asarray(fit.coef)[1:], np.asarray(fit.vcov)[1:, 1:]
    fit.save(tmp_path / "fit.json")
    for own in (fit, bh.load(tmp_path / "fit.json")):
        test = own.test("x = 0, z = 0")
        close([test.statistic, *test.df], [22 / (23 * 2) * slopes @ np.linalg.solve(vcov, slopes), 2, 22])
