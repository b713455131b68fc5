import numpy as np
import pandas as pd
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh


def dense_cr2(x, y, clusters, functions):
    """Bell and McCaffrey's standard errors and degrees of freedom, from the n x n residual maker."""
    maker = np.eye(len(y)) - x @ np.linalg.pinv(x)
    found = []
    for blue in functions @ np.linalg.pinv(x):
        columns = []
        for rows in (clusters == cluster for cluster in np.unique(clusters)):
            values, vectors = np.linalg.eigh(maker[np.ix_(rows, rows)])
            kept = values > 1e-9
            columns.append(
                maker[:, rows] @ (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T @ blue[rows]
            )
        spectrum = np.linalg.svd(columns, compute_uv=False) ** 2
        found.append([np.linalg.norm(np.array(columns) @ y), spectrum.sum() ** 2 / (spectrum @ spectrum)])
    return np.array(found)


def test_heteroskedastic_kinds_match_sandwich():
    fit = bh.lm("y ~ x + a + offset(z)", trial(), weights="w")
    # R: m <- lm(y ~ x + a + offset(z), d, weights=w); sapply(0:4, function(k) sqrt(vcovHC(m, paste0("HC", k))[2, 2]))
    expected = [0.11796993239, 0.11957503927, 0.12026787992, 0.12261702029, 0.12148633306]
    close([fit.robust(f"HC{k}").se["x"] for k in range(5)], expected)
    # R: sqrt(diag(NeweyWest(m, lag=4, prewhite=FALSE)))
    close(fit.robust("HAC").se, [0.39831105782, 0.11952504516, 0.38342453388, 0.35079250681])
    # R: sqrt(diag(vcovCL(m, ~k, type="HC1")))
    close(fit.robust("CR1", cluster="k").se, [0.32382675429, 0.089270424621, 0.36797473187, 0.27226209466])


def test_cr2_and_cr3_match_sandwich():
    fit = bh.lm("y ~ x + a", trial())
    # R: sqrt(diag(vcovCL(lm(y ~ x + a, d), ~k, type="HC2")))
    close(fit.robust("CR2", cluster="k").se, [0.27241380307, 0.10516817214, 0.20031511562, 0.22724898498])
    # R: sqrt(diag(vcovCL(lm(y ~ x + a, d), ~k, type="HC3")))
    close(fit.robust("CR3", cluster="k").se, [0.28704088159, 0.11195150377, 0.21464039159, 0.24148413404])


@pytest.mark.parametrize("formula", ["y ~ x + a", "y ~ x + a * b * c + poly(z, 4)"], ids=["narrow", "wide"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_cr2_has_satterthwaites_degrees_of_freedom(formula, weights):
    data = trial(240)
    fit = bh.lm(formula, data, weights=weights).robust("CR2", cluster="k")
    root = np.sqrt(data.w.to_numpy()) if weights else np.ones(len(data))
    x = fit.design_matrix().to_numpy() * root[:, None]
    table = fit.table()
    close(table[["se", "df"]], dense_cr2(x, data.y * root, data.k, np.eye(x.shape[1])))
    close(table.p_value, 2 * stats.t.sf(table.statistic.abs(), table.df))
    close(fit.test("x = 0").df, (1, table.df["x"]))


def test_cr2_for_two_groups_of_single_rows_is_welchs_standard_error():
    data = trial(20)
    fit = bh.lm("y ~ c", data).robust("CR2", cluster=np.arange(20))
    welch = stats.ttest_ind(data.y[data.c == "m"], data.y[data.c == "l"], equal_var=False)
    close(fit.table().statistic.iloc[1], welch.statistic)
    close(fit.table().df.iloc[0], (data.c == "l").sum() - 1)


def test_cr2_with_the_clusters_as_a_term_keeps_the_slope():
    data = trial()
    fit = bh.lm("y ~ x + C(k)", data).robust("CR2", cluster="k")
    x = fit.design_matrix().to_numpy()
    close(fit.estimate("x")[["se", "df"]], dense_cr2(x, data.y, data.k, np.eye(x.shape[1])[1:2]))


@pytest.mark.parametrize("weights", [None, "w"])
def test_cr3_is_the_jackknife_of_clusters(weights):
    data = trial()
    fit = bh.lm("y ~ x + a", data, weights=weights)
    moves = np.array([bh.lm("y ~ x + a", data[data.k != k], weights=weights).coef - fit.coef for k in range(12)])
    robust = fit.robust("CR3", cluster="k")
    close(robust.vcov, moves.T @ moves)
    assert (robust.table().df == 11).all()


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3", "HC4", "CR1", "CR2", "CR3"])
def test_frequencies_aliased_columns_and_timestamps_change_nothing(kind):
    data = trial()
    cluster = "k" if kind.startswith("CR") else None
    expected = bh.lm("y ~ x + a", data.loc[data.index.repeat(data.f)]).robust(kind, cluster)
    moved = data.assign(x=data.x + 1e7, twice=2.0 * (data.a == "q"), y=data.y * 1e-12)
    fit = bh.lm("y ~ x + a + twice", moved, freq="f").robust(kind, cluster)
    columns = ["statistic", "df"]
    close(fit.estimate("x, a[T.q] + 2*twice")[columns], expected.estimate("x, a[T.q]")[columns], 1e-7)


def test_many_blocks_and_coded_factors_match_dense_formulas(rng):
    n = 42_000
    data = pd.DataFrame({"g": rng.integers(0, 32, n).astype(str), "x": rng.normal(5, 1, n)})
    data = data.assign(k=rng.integers(0, 60, n), j=rng.integers(0, 45, n), y=rng.normal(size=n) * data.x)
    data.loc[::97, "x"] = np.nan
    fit = bh.lm("y ~ x + g", data)
    data = data.dropna()
    n, x = len(data), fit.design_matrix().to_numpy()
    bread = np.linalg.inv(x.T @ x)
    moves = x @ bread * fit.residuals.to_numpy()[:, None]

    def clustered(*ways):
        sums = pd.DataFrame(moves).groupby([data[way].to_numpy() for way in ways]).sum().to_numpy()
        return (sums**2).sum(axis=0)

    leverage = ((x @ bread) * x).sum(axis=1)
    close(fit.robust().se ** 2, (1 - leverage) ** -2 @ moves**2)
    two_way = fit.robust(cluster=["k", "j"]).table()
    close(two_way.se**2, (clustered("k") + clustered("j") - clustered("k", "j")) * 45 / 44 * (n - 1) / (n - 33))
    assert (two_way.df == 44).all()
    lagged = sum(2 * (1 - lag / 8) * (moves[lag:] * moves[:-lag]).sum(axis=0) for lag in range(1, 8))
    close(fit.robust("HAC", lags=7).se ** 2, (moves**2).sum(axis=0) + lagged)


@pytest.mark.parametrize("kind", ["HC2", "HC3", "HC4"])
def test_a_row_of_leverage_one_gives_nan_only_where_it_counts(kind):
    data = trial()
    data.loc[0, "a"] = "z"
    with pytest.warns(bh.BetahatWarning, match="leverage 1"):
        fit = bh.lm("y ~ x + a", data).robust(kind)
    with pytest.warns(bh.BetahatWarning):
        assert fit.se.isna().tolist() == [False, False, False, False, True]
    with pytest.warns(bh.BetahatWarning):
        assert np.isnan(fit.test("a[T.z] = x = 0").p_value)
    with pytest.warns(bh.BetahatWarning):
        assert fit.predict(data[:2], "confidence").se.isna().tolist() == [True, False]


def test_all_inference_uses_the_chosen_covariance():
    plain = bh.lm("y ~ x + a", trial())
    fit = plain.robust("CR1", cluster="k")
    names = ["a[T.q]", "a[T.r]"]
    wald = fit.coef[names] @ np.linalg.solve(fit.vcov.loc[names, names], fit.coef[names]) / 2
    for test in fit.test(names), bh.compare(bh.lm("y ~ x", trial()), fit):
        close([test.statistic, *test.df], [wald, 2, 11])
    close([fit.anova(type).statistic["a"] for type in (1, 2, 3)], wald)
    close(fit.means("a").versus("p").se, fit.se[names])
    close(fit.predict({"x": 0, "a": "p"}, "confidence").lower, fit.table().lower["Intercept"])
    close(fit.f_test.statistic, fit.test(["x", *names]).statistic)
    assert plain.covariance_kind == "classical"


def test_more_restrictions_than_clusters_cannot_be_tested():
    fit = bh.lm("y ~ x + z + w", trial()).robust(cluster="a")
    with pytest.warns(bh.BetahatWarning):
        assert np.isnan(fit.test("x = z = w = 0").statistic)
    with pytest.raises(bh.BetahatError, match="no region"):
        fit.confidence_region("x, z, w")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "HC9"}, "not known"),
        ({"kind": "CR2"}, "needs cluster="),
        ({"kind": "HC1", "cluster": "k"}, "goes with"),
        ({"kind": "CR2", "cluster": ["k", "j"]}, "one cluster column"),
        ({"cluster": ["k", "j", "a"]}, "one or two"),
        ({"cluster": np.ones(150)}, "one cluster"),
        ({"cluster": np.where(np.arange(150) == 7, np.nan, np.arange(150))}, "missing in row 7"),
        ({"lags": 2.5}, "whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm("y ~ x", trial()).robust(**options)


def test_each_prediction_under_cr2_has_its_own_degrees_of_freedom():
    data = trial()
    fit = bh.lm("y ~ x + a", data).robust("CR2", cluster="k")
    x = fit.design_matrix().to_numpy()
    se, df = dense_cr2(x, data.y, data.k, x[:6]).T
    found = fit.predict(data[:6], "confidence")
    assert np.ptp(df) > 0.5
    close(found.upper - found.estimate, se * stats.t.ppf(0.975, df))


def test_a_robust_glm_with_a_known_dispersion_tests_by_z():
    data = trial().assign(hit=lambda d: 1 * (d.y > d.y.median()))
    table = bh.glm("hit ~ x", data, family="binomial").robust("HC1").table()
    assert np.isinf(table.df).all()
    close(table.p_value, 2 * stats.norm.sf(table.statistic.abs()))
