"""What `robust()` chooses, its degrees of freedom against n x n formulas, and what one cluster alone determines."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh

WIDE = "y ~ x + a * b * c + poly(z, 4)"


def dense_test(x, clusters, functions, power):
    """The scale and df of the HTZ test, from each cluster's n-vectors. `power` is 1/2 for CR2 and 1 for HC3."""
    maker, blue = np.eye(len(x)) - x @ np.linalg.pinv(x), np.atleast_2d(functions) @ np.linalg.pinv(x)
    vectors = []
    for rows in (clusters == cluster for cluster in np.unique(clusters)):
        values, axes = np.linalg.eigh(maker[np.ix_(rows, rows)])
        axes, values = axes[:, values > 1e-9], values[values > 1e-9]
        vectors.append(blue[:, rows] @ (axes / values**power) @ axes.T @ maker[rows])
    vectors = np.linalg.solve(np.linalg.cholesky(np.einsum("gsi,gti->st", vectors, vectors)), vectors)
    products = np.einsum("gsi,hti->ghst", vectors, vectors, optimize=True)
    variance = np.einsum("ghss,ghtt", products, products) + np.einsum("ghst,ghts", products, products)
    count = len(blue)
    wishart = count * (count + 1) / variance
    return (wishart - count + 1) / wishart, wishart - count + 1


def hc3_dfs(x, functions):
    maker = np.eye(len(x)) - x @ np.linalg.pinv(x)
    weights = (functions @ np.linalg.pinv(x) / maker.diagonal()) ** 2
    return (weights @ maker.diagonal()) ** 2 / np.einsum("fi,ij,fj->f", weights, maker**2, weights)


def whitened(fit, data, weights=None):
    return fit.design_matrix().to_numpy() * (np.sqrt(data[weights].to_numpy())[:, None] if weights else 1)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("large", [False, True])
def test_the_default_is_hc3_with_its_own_degrees_of_freedom(weights, large, absorbing):
    data = trial()
    if large:
        absorbing(4)
    plain = bh.lm("y ~ exp(z) + x + C(k)", data, weights=weights)
    fit, x = plain.robust(), whitened(plain, data, weights)
    close(fit.se, plain.robust("HC3").se)
    assert (plain.robust("HC3").table().df == plain.df_resid).all()
    close(fit.table().df, hc3_dfs(x, np.eye(x.shape[1])))
    close(fit.estimate("x + C(k)[T.1]").df, hc3_dfs(x, np.eye(x.shape[1])[2:4].sum(axis=0)[None]))
    found = fit.predict(interval="confidence")
    close(found.upper - found.estimate, found.se * stats.t.ppf(0.975, hc3_dfs(x, plain.design_matrix().to_numpy())))
    close(fit.test(list(fit.coef.index[1:4])).df[1], dense_test(x, np.arange(len(x)), np.eye(x.shape[1])[1:4], 1)[1])
    close(pickle.loads(pickle.dumps(fit)).estimate("x + 1").df, fit.table().df["x"])


def test_frequencies_count_as_repeated_rows_in_hc3s_df():
    data = trial()
    fit, repeated = bh.lm("y ~ x + a", data, freq="f").robust(), bh.lm("y ~ x + a", data.loc[data.index.repeat(data.f)])
    close(fit.table().df, repeated.robust().table().df)
    close(fit.f_test.df, repeated.robust().f_test.df)


def test_the_shortcuts_for_large_data_stay_near_the_exact_df_and_below_it(monkeypatch, absorbing):
    data = trial(600).assign(unit=np.arange(600) // 5)
    narrow, wide = bh.lm("y ~ exp(z) + x", data), bh.lm("y ~ exp(z) + C(unit)", data)
    exact = narrow.robust().predict(interval="confidence"), narrow.robust().table().df, narrow.robust().f_test
    levels = wide.robust().table().df
    monkeypatch.setattr("betahat.inference.sandwich.hc3_df._CHEAP", 0)
    close(narrow.robust().predict(interval="confidence"), exact[0])
    close(narrow.robust().table().df, exact[1], 1e-3)
    assert 0.9 < narrow.robust().f_test.df[1] / exact[2].df[1] <= 1
    absorbing(4)
    close(bh.lm("y ~ exp(z) + C(unit)", data).robust().table().df, levels, 0.1)


@pytest.mark.parametrize("formula", ["y ~ x + z + a", WIDE, "y ~ x + z + a + C(k)"])
@pytest.mark.parametrize("clusters", [12, 60])
def test_a_joint_test_under_cr2_is_htz(formula, clusters, absorbing):
    absorbing(8)
    data = trial(240)
    data["g"] = data.k if clusters == 12 or "C(k)" in formula else data.k * 5 + data.j % 5
    fit, names = bh.lm(formula, data).robust(cluster="g"), ["x", "a[T.q]", "a[T.r]"]
    rows = np.eye(len(fit.coef))[fit.coef.index.get_indexer(names)]
    scale, df = dense_test(whitened(fit, data), data.g.to_numpy(), rows, 0.5)
    wald = fit.coef[names] @ np.linalg.solve(fit.vcov.loc[names, names], fit.coef[names])
    close([fit.test(names).statistic, *fit.test(names).df], [scale * wald / 3, 3, df])
    close(fit.test("x + a[T.q] = 0, a[T.q] - a[T.r] = 0, 3*x = 0").p_value, fit.test(names).p_value)


def test_a_split_plots_whole_plot_test_has_the_df_of_its_stratum():
    cells = pd.MultiIndex.from_product([range(4), list("pqr"), list("uv")], names=["copy", "a", "b"]).to_frame(
        index=False
    )
    data = cells.assign(y=trial(24).y)
    fit = bh.lm("y ~ a * b", data).robust(cluster="copy:a")
    assert fit.covariance_kind == "CR2, 12 clusters by copy:a"
    close(fit.anova(1).statistic[:-1], fit.anova(3).statistic[:-1])
    close(fit.anova(2).statistic[:-1], fit.anova(3).statistic[:-1])
    close(fit.anova().den_df["b"], 9)


def test_the_default_is_cr2_up_to_a_hundred_clusters_of_a_model_with_leverages():
    data = trial(303).assign(g=np.arange(303) // 3)
    assert bh.lm("y ~ x", data).robust(cluster="g").covariance_kind.startswith("CR1, 101")
    data.loc[data.g == 7, "x"] = np.nan
    for source in data, pl.from_pandas(data).lazy():
        assert bh.lm("y ~ x", source).robust(cluster="g").covariance_kind.startswith("CR2, 100")
    assert bh.rq("y ~ x", data).robust(cluster="k").covariance_kind.startswith("CR1")
    assert bh.lm("y ~ x", data).robust(cluster=["k", "j"]).covariance_kind.startswith("CR1")


@pytest.mark.parametrize("kind", ["CR1", "CR2"])
def test_combinations_of_columns_are_clusters(kind):
    data = trial()
    expected = bh.lm("y ~ x", data).robust(kind, data.a + data.k.astype(str)).se
    for source in data, pl.from_pandas(data).lazy():
        close(bh.lm("y ~ x", source).robust(kind, "a:k").se, expected)
    close(
        bh.lm("y ~ x", data.assign(**{"a:k": data.j})).robust(kind, "a:k").se, bh.lm("y ~ x", data).robust(kind, "j").se
    )
    with pytest.raises(bh.DataError, match="'kk' is not a column"):
        bh.lm("y ~ x", data).robust(kind, "a:kk")


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("terms", "cluster", "counted"),
    [
        ("C(k)", "k", 2),
        ("C(k) + C(j)", "k", 10),
        ("C(k) + C(j)", ["k", "j"], 2),
        ("C(k) + C(third)", "third", 2),
        ("C(k):c", "k", 2),
        ("C(third)", "k", 4),
    ],
)
def test_cr1_does_not_count_nested_levels(terms, cluster, counted, large, absorbing):
    if large:
        absorbing(4)
    data = trial(300).assign(third=lambda d: d.k // 4)
    fit = bh.lm(f"y ~ x + {terms}", data)
    moves = pd.Series(fit.blue_weights("x") * fit.residuals)
    ways = [[cluster]] if isinstance(cluster, str) else [cluster[:1], cluster[1:], cluster]
    sums = [moves.groupby([data[name] for name in way]).sum() for way in ways]
    count, variance = min(map(len, sums)), np.dot([part @ part for part in sums], [1, 1, -1][: len(sums)])
    close(fit.robust("CR1", cluster).se["x"] ** 2, variance * count / (count - 1) * 299 / (300 - counted))


def determined_by_one_cluster(x, clusters):
    """Which coefficients are lost, in part, with the rows of some cluster."""
    lost = np.zeros(x.shape[1], bool)
    for cluster in np.unique(clusters):
        _, values, axes = np.linalg.svd(x[clusters != cluster])
        lost |= np.abs(axes[values < 1e-9]).max(axis=0, initial=0) > 1e-9
    return lost


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
@pytest.mark.parametrize(
    "terms", ["C(k)", "C(k) + C(j)", "C(j) + one", "C(j) + two", "C(k) * z", "C(stays)", "C(j) + I(z * (k != 3)) + z"]
)
def test_what_one_cluster_determines_has_no_standard_error(terms, kind, large, absorbing):
    if large:
        absorbing(4)
    data = trial(300).assign(one=lambda d: 1.0 * (d.k == 3), two=lambda d: 1.0 * (d.k < 2))
    data["stays"] = np.where(data.k < 3, data.k + 20, data.j)
    fit = bh.lm(f"y ~ x + {terms}", data).robust(kind, "k")
    lost = determined_by_one_cluster(whitened(fit, data), data.k.to_numpy())
    assert fit.table().se.isna().tolist() == lost.tolist()
    assert ("single cluster" in " ".join(str(fit).split())) == lost.any()
    assert np.isfinite(fit.anova().p_value["x"])
    if lost.any():
        with pytest.warns(bh.BetahatWarning, match="cluster alone"):
            assert np.isnan(fit.estimate(np.eye(len(lost))[lost][:1]).se).all()


@pytest.mark.parametrize("model", ["glm", "rq", "rlm", "gls", "lazy"])
def test_every_model_knows_what_one_cluster_determines(model):
    data = trial(300).assign(one=lambda d: 1.0 * (d.k == 3), w=lambda d: d.w.round(1))
    formula = "y ~ x + one"
    fit = {
        "glm": lambda: bh.glm(formula, data, family="gamma", link="log", weights="w"),
        "rq": lambda: bh.rq(formula, data, weights="w"),
        "rlm": lambda: bh.rlm(formula, data),
        "gls": lambda: bh.gls(formula, data, cov=bh.AR1(time="t", group="k")),
        "lazy": lambda: bh.lm(formula, pl.from_pandas(data).lazy()),
    }[model]()
    assert fit.robust("CR1", "k").se.isna().tolist() == [False, False, True]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("options", [{}, {"cluster": "k"}], ids=["HC3", "CR2"])
def test_a_saved_fit_keeps_its_coefficients_df_and_gives_others_the_smallest(options, large, tmp_path, absorbing):
    if large:
        absorbing(4)
    data = trial(400)
    fit = bh.lm("y ~ I(x + 1e6) + z + w + C(k * 2 + (c == 'l') * (j > 3)) + C(j)", data.assign(k=data.k)).robust(
        **({"cluster": np.arange(400) % 15} if options else {})
    )
    fit.save(tmp_path / "fit.json")
    loaded, dfs = bh.load(tmp_path / "fit.json"), fit.table().df
    close(loaded.table(), fit.table())
    close(loaded.estimate("z, 2*w, z - w").df, [dfs["z"], dfs["w"], min(dfs["z"], dfs["w"])])
    close(loaded.estimate(np.eye(len(dfs))[4:6].sum(axis=0)).df, dfs.iloc[4:6].min())
    close(loaded.test("z = w = 0").df[1], min(dfs["z"], dfs["w"]) - 1)
    found, rows = loaded.predict(data[:5], "confidence"), fit.design_matrix()[:5]
    close(found.upper - found.estimate, found.se * stats.t.ppf(0.975, np.where(rows != 0, dfs, np.inf).min(axis=1)))


def test_a_table_outlives_the_rows_and_a_test_falls_back():
    data = {name: values.to_numpy(copy=True) for name, values in trial()[["x", "y", "z"]].items()}
    fit = bh.lm("y ~ x + z", data).robust()
    before = fit.table()
    data["x"][:] = 0
    close(fit.table(), before)
    with pytest.warns(bh.BetahatWarning, match="have changed"):
        close(fit.estimate("x + z").df, before.df[1:].min())


def test_a_prediction_interval_pools_the_df_of_its_two_parts():
    fit, new = bh.lm("y ~ exp(z)", trial(40)).robust(), {"z": [2.0]}
    mean, found = fit.estimate(f"Intercept + {np.exp(2)} * exp(z)").iloc[0], fit.predict(new, "prediction").iloc[0]
    df = (mean.se**2 + fit.sigma2) ** 2 / (mean.se**4 / mean.df + fit.sigma2**2 / 38)
    assert mean.df < df < 38
    close(found.upper - found.estimate, found.se * stats.t.ppf(0.975, df))


def test_a_robust_regression_borrows_the_designs_leverages():
    data = trial(60)
    fit, line = bh.rlm("y ~ exp(z)", data, weights="w"), bh.lm("y ~ exp(z)", data, weights="w")
    close(fit.robust().table().df, line.robust().table().df)
    assert (fit.robust().se > fit.robust("HC0").se).all()


def beside_a_large_factor():
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"g": np.arange(1500) % 250, "c": rng.integers(0, 5, 1500), "x": rng.normal(size=1500)})
    data.loc[data.g == 3, "c"] = 0  # a level that one cluster alone determines
    data["w"], data["y"] = rng.uniform(1, 2, 1500), data.x + rng.normal(size=1500)
    return bh.lm("y ~ x + C(g)", data, weights="w"), data


def test_cr2_from_tables_of_levels_is_cr2_from_rows(monkeypatch):
    from betahat.inference.sandwich import cr2

    fit, _ = beside_a_large_factor()
    expected = fit.robust("CR2", cluster="c").table()
    monkeypatch.setattr(cr2, "_TABLED_ROWS", 1)
    monkeypatch.setattr(cr2, "_pairs_from_grams", None)
    found = fit.robust("CR2", cluster="c").table()
    assert found.se.isna()["C(g)[T.3]"] and not found.se.isna()["x"]
    np.testing.assert_allclose(found[["se", "df"]], expected[["se", "df"]], rtol=1e-8)


def test_the_bound_on_a_joint_test_of_many_levels_matches_its_formula(monkeypatch):
    from betahat.inference.sandwich import hc3_df

    fit, data = beside_a_large_factor()
    x = whitened(fit, data, "w")
    functions = np.eye(x.shape[1])[1:5]
    rest = 1 - (x @ np.linalg.pinv(x)).diagonal()
    adjusted = functions @ np.linalg.pinv(x) / rest
    standard = np.linalg.solve(np.linalg.cholesky(adjusted * rest @ adjusted.T), adjusted)
    wishart = 4 * 5 / (2 * np.square(np.square(standard).sum(axis=0)) @ rest)
    monkeypatch.setattr(hc3_df, "_CHEAP", 0)
    assert fit.robust().test(functions).df[1] == pytest.approx(wishart - 3, rel=1e-9)


def test_equal_levels_get_one_tag_in_any_batch_and_others_differ():
    from betahat.inference.sandwich.clusters import _hashed

    levels = [0, 6, -1, -2, 0.5, 2**53, 2**53 + 1, 2**70, "a", ""]
    assert len(set(_hashed(levels))) == len(levels)
    assert list(_hashed([-0.0, 6.0, float(2**53), "a"])) == list(_hashed(levels)[[0, 1, 5, 8]])
    assert list(_hashed(range(6, 7))) == [_hashed(levels)[1]]
