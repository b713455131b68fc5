import numpy as np
import pandas as pd
import pytest
from mixed.mixed_data import (
    close,
    dense_df,
    dense_kenward_roger,
    dense_loglik,
    random_columns,
    random_covariance,
    school,
    split_plot,
)
from scipy import optimize, stats

import betahat as bh

TERMS = ["(x | b)", "(1 | a/c)", "(x || a) + (x | c)", "(x | c) + (1 | k) + (1 | m)"]


def linear_covariance(fit, data, weights):
    """The derivatives of V in σ² and in each estimated entry of the covariance matrices, and those entries."""
    slopes, values = [np.diag(1 / weights)], [fit.sigma**2]
    for z, own in zip(random_columns(fit, data), fit.random_cov.values(), strict=True):
        for i, j in zip(*np.nonzero(np.tril(own)), strict=True):
            product = z[:, i :: len(own)] @ z[:, j :: len(own)].T
            slopes.append(product if i == j else product + product.T)
            values.append(own.iloc[i, j])
    return np.array(slopes), np.array(values)


@pytest.mark.parametrize(("terms", "method"), [*((terms, "reml") for terms in TERMS), (TERMS[0], "ml")])
def test_the_fit_is_the_maximum_of_the_dense_likelihood(terms, method):
    data = school(130, seed=2)
    fit = bh.lmer(f"y ~ x + t + {terms}", data, method=method, weights="w")
    assert not fit.singular
    x, y, (slopes, values) = fit.design_matrix().to_numpy(), data.y.to_numpy(), linear_covariance(fit, data, data.w)
    v = np.tensordot(values, slopes, 1)
    close(fit.loglik, dense_loglik(x, y, v, method == "reml"), 1e-10)
    close(fit.vcov, vcov := np.linalg.inv(x.T @ np.linalg.solve(v, x)), 1e-8)
    close(fit.coef, vcov @ x.T @ np.linalg.solve(v, y), 1e-8)
    gradient, df = dense_df(x, y, lambda at: np.tensordot(at, slopes, 1), values, method == "reml")
    close(gradient, 0, atol=2e-5)
    close(fit.table().df, df, 1e-4)
    assert fit.aic == -2 * fit.loglik + 2 * (3 + len(values))


@pytest.mark.parametrize("terms", TERMS)
def test_kenward_roger_matches_its_dense_formulas(terms):
    data = school(130, seed=2)
    fit = bh.lmer(f"y ~ x + t + {terms}", data, weights="w", df="kenward-roger")
    slopes, values = linear_covariance(fit, data, data.w)
    vcov, df = dense_kenward_roger(fit.design_matrix().to_numpy(), np.tensordot(values, slopes, 1), slopes)
    close(fit.vcov, vcov)
    close(fit.table().df, df, 1e-5)


@pytest.mark.parametrize("blocks", [2, 3, 5])
@pytest.mark.parametrize("df", ["satterthwaite", "kenward-roger"])
def test_a_balanced_split_plot_gives_the_tests_of_its_strata(df, blocks):
    data = split_plot(5, blocks)
    fit = bh.lmer("y ~ variety * dose + (1 | block/variety)", data, df=df)
    assert not fit.singular
    strata = bh.lm("y ~ variety * dose + C(block) * variety", data).anova(1)
    errors = strata.loc[["variety:C(block)", "Residual", "Residual"]]
    for kind in 1, 2, 3:
        table = fit.anova(kind)
        assert table.den_df.tolist() == errors.df.tolist()
        close(table.statistic, strata.mean_sq[table.index].to_numpy() / errors.mean_sq.to_numpy())
    assert set(fit.means("variety").pairs().df) == {2 * (blocks - 1)}


def test_a_joint_test_does_not_depend_on_the_coding():
    data = school(100).assign(g=lambda d: np.array(list("pqrs"))[d.b % 4])
    first, second = (bh.lmer(f"y ~ {g} + (1 | b)", data).anova() for g in ("g", "C(g, coding='sum')"))
    close(first, second)


def test_the_hypotheses_of_anova_are_those_of_least_squares():
    data = school(100)
    fit, x = bh.lmer("y ~ x + z + (1 | b)", data), data[["x", "z"]].cov().to_numpy()
    close(fit.anova(1).statistic["x"], fit.test(([[0, x[0, 0], x[0, 1]]], [0])).statistic)


@pytest.mark.parametrize("terms", [*TERMS, "(1 | a) + (0 + f || a)", "(x | a) + (1 | b) + (z | c)"])
def test_effects_and_predictions_match_hendersons_equations(terms):
    data = school(130, seed=2)
    fit = bh.lmer(f"y ~ x + t + {terms}", data, weights="w")
    x, z, g = fit.design_matrix().to_numpy(), np.hstack(random_columns(fit, data)), random_covariance(fit)
    gain = g @ z.T @ np.linalg.inv(z @ g @ z.T + np.diag(fit.sigma**2 / data.w))
    effects, conditional = gain @ (data.y - x @ fit.coef), g - gain @ z @ g
    close(np.concatenate([t.to_numpy().ravel() for t in fit.random_effects.values()]), effects, atol=1e-9)
    close(
        np.concatenate([t.to_numpy().ravel() ** 2 for t in fit.random_effects_se.values()]),
        conditional.diagonal(),
        atol=1e-9,
    )
    close(fit.fitted, x @ fit.coef + z @ effects, atol=1e-9)
    close(fit.residuals + fit.fitted, data.y)
    # Shuffled columns give pairs of levels that no row had, and children under another parent.
    new = data.assign(**{name: np.roll(data[name], 1) for name in ("k", "b")})
    z_new = np.hstack(random_columns(fit, new))
    left = x - z_new @ gain @ x
    variances = np.diag(left @ fit.vcov.to_numpy() @ left.T + z_new @ conditional @ z_new.T)
    close(fit.predict(new, "confidence").estimate, x @ fit.coef + z_new @ effects, atol=1e-9)
    close(fit.predict(new, "confidence").se ** 2, variances)
    close(fit.predict(new, "prediction").se ** 2, variances + fit.sigma**2 / data.w)


def test_a_level_not_seen_has_no_effect_and_widens_a_prediction_interval():
    fit = bh.lmer("y ~ z + (x | b)", school())
    new = pd.DataFrame({"x": [2.0, 2.0, np.nan, 1.0], "z": 1.0, "b": [99, 3, 3, None]})
    plain = fit.predict(new[["z"]], "confidence", random=False)
    close(
        plain[["estimate", "se", "lower"]].iloc[0], fit.estimate("Intercept + z")[["estimate", "se", "lower"]].iloc[0]
    )
    close(fit.predict(new, "confidence").iloc[0], plain.iloc[0])
    assert fit.predict(new).isna().tolist() == [False, False, True, True]
    wide = fit.predict(new, "prediction")
    close(wide.se[0] ** 2, plain.se[0] ** 2 + [1, 2] @ fit.random_cov["b"].to_numpy() @ [1, 2] + fit.sigma**2)
    close(fit.predict(new[["x", "z"]], "prediction", random=False).iloc[1], wide.iloc[0])
    with pytest.raises(bh.DataError, match="no column 'b'"):
        fit.predict(new[["x", "z"]])


@pytest.mark.parametrize("terms", ["(x | b)", "(x | a) + (1 | c)", "(x | c) + (1 | k)"])
def test_units_origins_labels_and_row_order_change_nothing(terms):
    data, columns = school(), ["statistic", "df"]
    expected = bh.lmer(f"y ~ x + t + {terms}", data, weights="w")
    other = data.assign(
        x=1.7e9 + 3600 * data.x, y=1e-30 * (data.y + 1e4), w=1e9 * data.w, b="s" + data.b.astype(str), c=-data.c / 7
    )
    fit = bh.lmer(f"y ~ x + t + {terms}", other.sample(frac=1, random_state=1), weights="w")
    close(fit.table()[columns][1:], expected.table()[columns][1:], 1e-5)
    close([fit.icc, fit.r2_marginal], [expected.icc, expected.r2_marginal], 1e-5)
    close(fit.residuals.sort_index() * 1e30, expected.residuals, atol=1e-5)


@pytest.mark.parametrize("ratio", [1e-2, 1e2, 1e4, 1e5])
def test_any_ratio_of_variances_gives_the_anova_estimates(rng, ratio):
    errors = rng.normal(size=(8, 5))
    y = errors - errors.mean(axis=1, keepdims=True) + (1 + ratio) * rng.normal(size=(8, 1))
    fit = bh.lmer("y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(40) // 5})
    within, between = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    close(
        [fit.sigma**2, fit.random_cov["g"].iloc[0, 0], fit.table().df.item()], [within, between - within / 5, 7], 1e-4
    )
    close(fit.icc, 1 - within / (between + 0.8 * within), 1e-4)


def test_a_variance_on_the_boundary_is_exactly_zero_and_leaves_least_squares():
    data = school().assign(y=lambda d: d.z - d.groupby("b").z.transform("mean"))
    fit = bh.lmer("y ~ x + (1 | b)", data)
    assert fit.singular
    assert fit.random_cov["b"].iloc[0, 0] == 0 == fit.random_effects_se["b"].to_numpy().max()
    close(fit.table().iloc[:, :7], bh.lm("y ~ x", data).table().iloc[:, :7])
    assert "exactly 0" in repr(fit)
    assert fit.variance_intervals().lower.iloc[0] == 0


def test_a_singular_slope_has_the_df_of_its_smaller_model():
    data = school(130, seed=2)
    fit = bh.lmer("y ~ z + (z | b)", data)
    assert fit.singular
    assert "correlation is estimated as" in repr(fit)
    z, cov = random_columns(fit, data)[0], fit.random_cov["b"].to_numpy()

    def covariance(at):
        return at[0] ** 2 * np.eye(len(z)) + z @ np.kron(np.eye(z.shape[1] // 2), np.outer(at[1:], at[1:])) @ z.T

    gradient, df = dense_df(
        fit.design_matrix().to_numpy(), data.y.to_numpy(), covariance, np.append(fit.sigma, cov[0] / cov[0, 0] ** 0.5)
    )
    close(gradient, 0, atol=2e-5)
    close(fit.table().df, df, 1e-4)


def test_the_higher_of_two_maxima_is_found():
    """One large group beside a few single rows gives the likelihood two peaks."""
    groups, peaks = np.append(np.zeros(30, int), [1] * 30 + [2, 3]), 0
    same, x, ratios = np.equal.outer(groups, groups), np.ones((62, 1)), np.append(0, np.geomspace(1e-3, 1e2, 40))
    noise = np.random.default_rng(0).normal(size=62)
    for outlier in np.linspace(2, 4.5, 6):
        y = np.append(noise[:60] - noise[:60].reshape(2, -1).mean(axis=1).repeat(30), [outlier, 0.0])
        profile = []
        for v in np.eye(62) + ratios[:, None, None] * same:
            mean = np.linalg.solve(v, y).sum() / np.linalg.solve(v, x).sum()
            profile.append(dense_loglik(x, y, v * ((y - mean) @ np.linalg.solve(v, y - mean)) / 61, True))
        peaks += profile[0] > profile[1] and (np.diff(profile) > 0).any()
        assert bh.lmer("y ~ (1 | g)", {"y": y, "g": groups}).loglik >= max(profile) - 1e-8
    assert peaks >= 2


def test_a_residual_variance_of_zero_is_a_result():
    rng = np.random.default_rng(1)
    g, x = np.arange(80) // 2, np.tile([-1, 1], 40) * rng.uniform(0.5, 2, 80)
    fit = bh.lmer("y ~ x + (x | g)", {"y": rng.normal(size=40)[g] + rng.normal(size=40)[g] * x, "x": x, "g": g})
    assert fit.singular
    assert fit.sigma == 0
    assert "residual variance is estimated as 0" in repr(fit)
    close(fit.table().df, 39, 1e-2)


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ("(1 | row)", bh.NotEstimableError, r"\(1 \| row\).*one row"),
        ("(1 | one)", bh.NotEstimableError, r"\(1 \| one\).*one level"),
        ("t + (1 | t) + (1 | c)", bh.NotEstimableError, r"of \(1 \| t\): the fixed terms"),
        ("(1 | b) + (1 | a:b)", bh.NotEstimableError, "told apart"),
        ("(t | b)", bh.NotEstimableError, r"\(t \| b\)"),
        ("(one | b)", bh.NotEstimableError, "'one'"),
        ("(1 | b) + (x | b)", bh.NotEstimableError, "0 \\+ x"),
        ("(C(c) | k)", bh.DataError, "limit is 40"),
        ("I(2 * y) + (1 | b)", bh.DataError, "exactly"),
        ("z", bh.FormulaError, "no random term"),
    ],
)
def test_what_cannot_be_estimated_is_named(terms, error, message):
    with pytest.raises(error, match=message):
        bh.lmer(f"y ~ x + {terms}", school().assign(row=np.arange(240), one=1))


def test_rows_that_the_levels_fit_exactly_are_refused():
    with pytest.raises(bh.ConvergenceError, match="fit the rows exactly"):
        bh.lmer("y ~ x + (1 | b)", school().assign(y=lambda d: d.x + np.sin(d.b)))


def test_crossed_levels_beyond_the_limit_are_refused_with_their_size(rng):
    data = {"y": rng.normal(size=33_000), "a": np.arange(33_000) // 3, "b": (np.arange(33_000) + 1) // 3 % 10_500}
    with pytest.raises(bh.DataError, match=r"b has 10,500 levels.*limit of 10,000"):
        bh.lmer("y ~ (1 | a) + (1 | b)", data)


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda d: bh.lm("y ~ x + (1 | b)", d), r"lmer\(.y ~ x \+ \(1 \| b\)"),
        (lambda d: bh.lm("y ~ x + Error(a/b)", d), r"lmer\(.y ~ x \+ \(1 \| a/b\)"),
        (lambda d: bh.lmer("y ~ x + Error(a/b)", d), r"\(1 \| a/b\)"),
        (lambda d: bh.lmer("y ~ x + (1 | b)", d, method="ml", df="kenward-roger"), "derived for REML"),
        (lambda d: bh.lmer("y ~ x + (1 | b)", d, df="residual"), "satterthwaite"),
    ],
)
def test_a_wrong_call_shows_the_right_one(call, shown):
    with pytest.raises(bh.BetahatError, match=shown):
        call(school())


def test_aliased_columns_offsets_and_missing_values():
    data = school().eval("twice = 2 * x")
    data.loc[[3, 9], "b"] = np.nan
    fit, plain = bh.lmer("y ~ x + twice + offset(z) + (1 | b)", data), bh.lmer("y - z ~ x + (1 | b)", data.dropna())
    assert (fit.nobs, fit.aliased) == (238, ["twice"])
    close(fit.estimate("x + 2*twice").iloc[0, :7], plain.table().loc["x"].iloc[:7])
    close([fit.loglik, *fit.residuals], [plain.loglik, *plain.residuals])
    assert np.isnan(fit.estimate("x").estimate.item())
    assert bh.lmer("y ~ 0 + (1 | b)", data).random_cov["b"].iloc[0, 0] > 1


def test_a_large_fixed_factor(absorbing):
    data, formula = school(), "y ~ x + C(k) + (1 | b)"
    expected = bh.lmer(formula, data)
    absorbing(4)
    fit = bh.lmer(formula, data)
    close(fit.table().iloc[:, :7], expected.table().iloc[:, :7])
    close(fit.anova(), expected.anova())
    close(fit.predict(data, "prediction"), expected.predict(data, "prediction"))


def test_compare():
    data = school()
    plain, level, apart, slope = (
        (bh.lmer if "|" in terms else bh.lm)(f"y ~ z + {terms}", data)
        for terms in ("1", "(1 | m)", "(x || m)", "(x | m)")
    )
    ratio = 2 * (slope.loglik - level.loglik)
    close(bh.compare(slope, level).p_value, stats.chi2.sf(ratio, [1, 2]).mean())
    close(stats.chi2.sf(bh.compare(slope, level).critical_value(), [1, 2]).mean(), 0.05)
    close(bh.compare(level, apart).p_value, stats.chi2.sf(2 * (apart.loglik - level.loglik), 1) / 2)
    close(bh.compare(apart, slope).p_value, stats.chi2.sf(2 * (slope.loglik - apart.loglik), 1))
    restricted = dense_loglik(plain.design_matrix().to_numpy(), data.y, plain.sigma2 * np.eye(240), True)
    close(bh.compare(plain, level).statistic, 2 * (level.loglik - restricted))
    larger = bh.lmer("y ~ z + f + (x | m)", data)
    found, expected = bh.compare(slope, larger), larger.test("f[T.q] = f[T.r] = 0")
    close([found.statistic, *found.df], [expected.statistic, *expected.df])
    for other, message in (
        (larger, "both their fixed and their random"),
        (level, "same model"),
        (bh.lmer("y ~ z + (1 | k)", data), "not nested"),
        (bh.lmer("y ~ z + (x | m)", data, method="ml"), "same method"),
    ):
        with pytest.raises(bh.BetahatError, match=message):
            bh.compare(level, other)


def test_variance_intervals_end_where_the_dense_profile_has_fallen_enough():
    data = school(70)
    fit = bh.lmer("y ~ x + (x | a)", data.eval("x = x + 3"))
    table, x, z = (
        fit.variance_intervals(0.9),
        fit.design_matrix().to_numpy(),
        random_columns(fit, data.eval("x = x + 3"))[0],
    )

    def deviance(free, place, value):
        first, second, correlation, residual = np.insert(free, place, value)
        both = correlation * np.sqrt(first * second)
        v = z @ np.kron(np.eye(8), [[first, both], [both, second]]) @ z.T + residual * np.eye(70)
        return 2 * (fit.loglik - dense_loglik(x, data.y.to_numpy(), v, True))

    bounds = np.array([(1e-9, np.inf), (1e-9, np.inf), (-1, 1), (1e-3, np.inf)])
    for place in range(4):
        for limit in table.iloc[place, 1:]:
            start, own = np.delete(table.estimate.to_numpy(), place), np.delete(bounds, place, axis=0)
            rise = optimize.minimize(deviance, start, (place, limit), bounds=own).fun
            assert rise < 2.7056 if limit in (0, -1, 1) else abs(rise - 2.7055) < 2e-3


@pytest.mark.parametrize("terms", ["(x | a) + (1 | c)", "(1 | a) + (1 | c) + (1 | a:f)"])
def test_robust_errors_are_those_of_the_whitened_rows(terms):
    data = school(130, seed=2)
    fit = bh.lmer(f"y ~ x + t + {terms}", data, weights="w")
    z = np.hstack(random_columns(fit, data))
    factor = np.linalg.cholesky(z @ random_covariance(fit) @ z.T + np.diag(fit.sigma**2 / data.w))
    whitened = bh.lm(np.linalg.solve(factor, data.y), np.linalg.solve(factor, fit.design_matrix()), intercept=False)
    for kind in None, "CR1":
        close(fit.robust(kind, "a").table().iloc[:, :7], whitened.robust(kind, data.a.to_numpy()).table().iloc[:, :7])
    close(fit.robust().se, fit.robust(cluster="a").se)
    with pytest.raises(bh.DataError, match="several clusters"):
        fit.robust(cluster="c")
    with pytest.raises(bh.BetahatError, match="correlated within groups"):
        fit.robust("HC3")


def test_the_parametric_bootstrap_refits_drawn_responses():
    data = school()
    fit = bh.lmer("y ~ x + t + (1 | b) + (1 | k)", data, weights="w")
    rows, mean = fit.rows(), fit.predict(random=False)
    drawn = data.assign(y=mean + rows.errors(np.random.default_rng(5), 1)[0])
    refitted = bh.lmer(fit.formula, drawn, weights="w").coef
    close(fit.resampler().simulated(np.random.default_rng(5), 1)[0], refitted)
    z = np.hstack(random_columns(fit, data))
    expected = z @ random_covariance(fit) @ z.T + np.diag(fit.sigma**2 / data.w)
    close(np.cov(rows.errors(np.random.default_rng(0), 20_000).T), expected, atol=0.06 * expected.max())
    boot = fit.bootstrap(40, seed=1)
    close(boot.se, fit.se, 0.35)
    close(boot.table().df, fit.table().df)
    with pytest.raises(bh.BetahatError, match="parametric"):
        fit.bootstrap(kind="pairs")


@pytest.mark.parametrize("terms", ["(x | a/c)", "(f || b) + (1 | k)"])
def test_files_dask_and_saved_fits_give_the_frames_results(terms, tmp_path, monkeypatch):
    import dask.dataframe as dd

    data, formula = school().assign(b=lambda d: "0" + d.b.astype(str) + "x"), f"y ~ x + t + {terms}"
    expected = bh.lmer(formula, data)
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr("betahat.data.streaming._BATCH_VALUES", 300)
    expected.save(tmp_path / "fit.json")
    for fit in bh.lmer(formula, path), bh.lmer(formula, dd.from_pandas(data, 3)), bh.load(tmp_path / "fit.json"):
        close(fit.table().iloc[:, :7], expected.table().iloc[:, :7])
        close(fit.anova(), expected.anova())
        close(fit.predict(path, "prediction"), expected.predict(data, "prediction"))
        for label, table in expected.random_effects_se.items():
            pd.testing.assert_frame_equal(fit.random_effects_se[label], table, check_index_type=False)
        assert repr(fit) == repr(expected)


def test_the_summary_counts_the_levels_and_tells_nested_from_crossed():
    fit = bh.lmer("y ~ x + (1 | a) + (x | c) + (1 | k)", school())
    text = " ".join(repr(fit).split())
    assert "a (8 levels); c (48 levels, nested in a); k (9 levels, crossed with a and c)" in text
    assert "Residual" in text
    assert "SD of x (c)" in str(bh.report([fit]))


def test_plots():
    import matplotlib.pyplot as plt

    fit = bh.lmer("y ~ x + (x | a) + (1 | a:c)", school())
    assert [len(figure.axes) for figure in (fit.plot(), fit.plot_random_effects())] == [5, 3]
    drawn = fit.plot_random_effects("a").axes[0].collections[-1].get_offsets()[:, 0]
    close(drawn, np.sort(fit.random_effects["a"].Intercept))
    assert fit.plot_fit("x").axes
    plt.close("all")
