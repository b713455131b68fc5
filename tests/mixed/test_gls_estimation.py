"""The estimated covariances of gls, their degrees of freedom, and the ends of their ranges."""

import numpy as np
import pandas as pd
import pytest
from mixed.mixed_data import close, dense_df, dense_kenward_roger, dense_loglik, split_plot
from scipy import stats

import betahat as bh
from betahat.models.gls import search


def visits(seed=0, patients=24):
    rng = np.random.default_rng(seed)
    patient, t = np.indices((patients, 4)).reshape(2, -1)
    errors = (rng.normal(size=patients)[patient] + rng.normal(size=(patients, 4)).cumsum(axis=1).ravel()) * (
        1 + patient % 2
    )
    x, w = rng.normal(size=len(t)), rng.uniform(1, 3, len(t))
    data = pd.DataFrame(
        {"y": x + errors, "x": x, "w": w, "id": patient, "t": t, "arm": np.array(["p", "q"])[patient % 2]}
    )
    return data.assign(real=t + w / 4).sample(frac=0.85, random_state=seed)


def covariance_of(parts, data):
    """V as a function of σ and the values of cov_params that are not fixed at 1."""
    same = np.equal.outer(*[data.id.to_numpy()] * 2)

    def covariance(at):
        sigma, *at = at
        v = sigma**2 * np.eye(len(data))
        for part in parts:
            if isinstance(part, bh.AR1):
                v = (
                    sigma**2
                    * same
                    * (part.rho or at.pop(0)) ** np.abs(np.subtract.outer(*[data[part.time].to_numpy()] * 2))
                )
            elif isinstance(part, bh.Exchangeable):
                v = v + (part.rho or at.pop(0)) * (sigma**2 * same - v)
            elif isinstance(part, bh.Unstructured):
                spreads, upper = np.array([1, *at[:3]]), np.zeros((4, 4))
                upper[np.triu_indices(4, 1)], at = at[3:9], at[9:]
                v = (
                    sigma**2
                    * same
                    * ((np.eye(4) + upper + upper.T) * np.outer(spreads, spreads))[np.ix_(data.t, data.t)]
                )
            else:
                is_power = isinstance(part, bh.PowerVariance)
                spreads = data.w ** (part.power or at[0]) if is_power else np.where(data.arm == "q", at[0], 1)
                v = v * np.outer(spreads, spreads)
        return v

    return covariance


AR, EXCHANGEABLE, FREE = bh.AR1(time="t", group="id"), bh.Exchangeable("id"), bh.Unstructured("t", group="id")
ARMS, POWER = bh.GroupVariances("arm"), bh.PowerVariance("w")
STRUCTURES = [
    *([part] for part in (AR, bh.AR1(time="real", group="id"), EXCHANGEABLE, FREE, ARMS, POWER)),
    *([AR, ARMS], [EXCHANGEABLE, POWER], [FREE, ARMS], [AR, bh.PowerVariance("w", 0.5)]),
    *([bh.AR1(0.5, "t", "id"), POWER], [bh.Exchangeable("id", 0.3), ARMS]),
]


@pytest.mark.parametrize("parts", STRUCTURES, ids=str)
def test_estimates_and_df_match_the_dense_formulas(parts):
    data = visits()
    fit, adjusted = (bh.gls("y ~ x + arm", data, cov=parts, df=df) for df in ("satterthwaite", "kenward-roger"))
    x, y, covariance = fit.design_matrix().to_numpy(), data.y.to_numpy(), covariance_of(parts, data)
    at = np.array([fit.sigma, *(value for value in fit.cov_params.values() if value not in (1, 0.5, 0.3))])
    close(fit.loglik, dense_loglik(x, y, covariance(at), True), 1e-10)
    close(fit.aic, -2 * fit.loglik + 2 * (3 + len(at)))
    gradient, df = dense_df(x, y, covariance, at)
    close(gradient, 0, atol=1e-4)
    close(fit.table().df, df, 1e-4)
    slopes = [(covariance(at + step) - covariance(at - step)) / 2e-5 for step in 1e-5 * np.eye(len(at))]
    vcov, df = dense_kenward_roger(x, covariance(at), slopes)
    close(adjusted.vcov, vcov, 1e-5)
    close(adjusted.table().df, df, 1e-5)


@pytest.mark.parametrize("parts", [[FREE], [AR, ARMS], [FREE, POWER]], ids=str)
def test_weights_predictions_and_saving(parts, tmp_path):
    data = visits()
    fit = bh.gls("y ~ x + arm", data, cov=parts, weights=1 / data.real, method="ml")
    at = np.array([fit.sigma, *(value for value in fit.cov_params.values() if value != 1)])
    v = covariance_of(parts, data)(at) * np.sqrt(np.outer(data.real, data.real))
    close(fit.loglik, dense_loglik(fit.design_matrix().to_numpy(), data.y, v * fit.df_resid / fit.nobs, False))
    close(fit.blue_weights("x") @ data.y, fit.coef["x"])
    fit.save(tmp_path / "fit.json")
    for own in fit, bh.load(tmp_path / "fit.json"):
        wide = own.predict(data, "prediction", weights=1 / data.real)
        close(wide.se**2 - own.predict(data, "confidence").se ** 2, v.diagonal())
        full = pd.DataFrame({"id": 0, "t": range(4), "arm": "p", "w": 1.0})
        close(own.cov_matrix, covariance_of(parts, full)(at))
        assert repr(own) == repr(fit)


def test_group_variances_give_welchs_test_and_a_variances_own_interval():
    data = visits()
    fit, (p, q) = bh.gls("y ~ arm", data, cov=ARMS), (data.y[data.arm == arm] for arm in "pq")
    welch = stats.ttest_ind(q, p, equal_var=False)
    close(fit.table().loc["arm[T.q]", ["statistic", "df", "p_value"]], [welch.statistic, welch.df, welch.pvalue])
    close(fit.anova().loc["arm", ["den_df", "p_value"]], [welch.df, welch.pvalue])
    close(fit.sigma2_interval(), bh.lm("y ~ 1", data[data.arm == "p"]).sigma2_interval())


@pytest.mark.parametrize("ratio", [1e-6, 1e5])
def test_welchs_test_at_any_ratio_of_the_variances(ratio):
    data = visits().eval(f"y = y * (1 + (arm == 'q') * ({ratio} - 1))")
    fit = bh.gls("y ~ 0 + arm", data, cov=ARMS)
    close(fit.se, data.groupby("arm").y.sem(), 1e-5)
    close(fit.table().df, data.groupby("arm").size() - 1, 1e-4)


@pytest.mark.parametrize("df", ["satterthwaite", "kenward-roger"])
def test_many_variances_are_each_taken_on_their_own(monkeypatch, df):
    data = visits().assign(g=lambda d: d.id % 5)
    expected = bh.gls("y ~ C(g)", data, cov=bh.GroupVariances("g"), df=df)
    monkeypatch.setattr(search, "MANY_GROUPS", 3)
    fit = bh.gls("y ~ C(g)", data, cov=bh.GroupVariances("g"), df=df)
    close(fit.table().iloc[:, :7], expected.table().iloc[:, :7])
    close(fit.anova(), expected.anova())


def test_exchangeable_errors_give_the_strata_of_a_split_plot():
    data = split_plot().assign(plot=lambda d: d.variety + d.block.astype(str))
    table = bh.gls("y ~ variety * dose", data, cov=bh.Exchangeable("plot")).anova()
    assert table.den_df[:3].tolist() == [12, 36, 36]
    close(
        table.p_value["variety"],
        bh.lm("y ~ variety", data.groupby("plot").agg({"y": "mean", "variety": "first"})).f_test.p_value,
    )


def test_complete_unstructured_data_give_hotellings_test(rng):
    y = rng.normal(size=(9, 4)).cumsum(axis=1) * [1, 10, 1e3, 1e-2]
    fit = bh.gls("y ~ 0 + C(t)", {"y": y.ravel(), "t": np.arange(36) % 4, "id": np.arange(36) // 4}, cov=FREE)
    close(fit.cov_matrix, np.cov(y.T), 1e-5)
    test, squared = (
        fit.test((np.eye(4), np.zeros(4))),
        9 * y.mean(axis=0) @ np.linalg.solve(np.cov(y.T), y.mean(axis=0)),
    )
    close([test.statistic, *test.df], [squared * 5 / 32, 4, 5], 1e-5)


def test_cov_matrix_with_a_variance_for_each_time():
    data = visits()
    for part, powers in (AR, np.abs(np.subtract.outer(range(4), range(4)))), (EXCHANGEABLE, 1 - np.eye(4)):
        fit = bh.gls("y ~ x", data, cov=[bh.GroupVariances("t"), part])
        rho, *spreads = fit.cov_params.values()
        close(fit.cov_matrix, fit.sigma2 * rho**powers * np.outer(spreads, spreads))
    assert bh.gls("y ~ x", data, cov=[FREE, bh.GroupVariances("t")]).cov == FREE


@pytest.mark.parametrize("method", ["reml", "ml"])
def test_the_highest_peak_in_rho_is_found(method):
    """Short series with mostly even gaps have a peak on either side of 0, and often one at the end."""
    grid, several = np.tanh(np.linspace(-3.5, 3.5, 141)), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        t = np.cumsum(rng.choice([1, 2, 2, 2, 4], 12))
        data = pd.DataFrame(
            {"t": t, "x": rng.normal(size=12), "y": rng.normal(size=12).cumsum() * (-1.0) ** (t * seed)}
        )
        fit, profile = bh.gls("y ~ x", data, cov=bh.AR1(time="t"), method=method), []
        x, y = fit.design_matrix().to_numpy(), data.y.to_numpy()
        for v in grid[:, None, None] ** np.abs(np.subtract.outer(t, t)):
            whitened = np.linalg.solve(np.linalg.cholesky(v), np.column_stack([x, y]))
            rss = np.linalg.lstsq(whitened[:, :2], whitened[:, 2])[1].item()
            profile.append(dense_loglik(x, y, v * rss / (12 - 2 * (method == "reml")), method == "reml"))
        several += np.count_nonzero(np.diff(np.sign(np.diff(profile))) < 0) > 1
        assert fit.loglik >= max(profile) - 1e-7
    assert several >= 3


def test_a_parameter_at_the_end_of_its_range_is_a_result():
    data = visits()
    curved = {"y": np.linspace(0, 1, 20) ** 2, "x": np.sin(np.arange(20))}
    for fit, name, end in (
        (bh.gls("y ~ x", curved, cov=bh.AR1()), "rho", 1),
        (bh.gls("y ~ x", data.assign(y=data.x + np.sin(data.id)), cov=EXCHANGEABLE), "rho", 1),
        (
            bh.gls("y ~ 1", data.assign(y=data.y - data.groupby("id").y.transform("mean")), cov=EXCHANGEABLE),
            "rho",
            -1 / 3,
        ),
        (bh.gls("y ~ arm", data.assign(y=data.y.where(data.arm == "p", 5)), cov=ARMS), "q", 0),
    ):
        close(fit.cov_params[name], end, atol=1e-5)
        assert "end of its range" in " ".join(repr(fit).split())
        assert np.isfinite(fit.table().iloc[:, :7]).all(axis=None)


def test_errors_that_are_exactly_zero_do_not_shrink_the_others():
    data, columns = visits(), ["estimate", "se", "df"]
    constant = bh.gls(
        "y ~ 0 + C(k)", data.assign(k=data.id % 3, y=data.y.where(data.id % 3 > 0, 5)), cov=bh.GroupVariances("k")
    )
    close(
        constant.table()[columns][1:], data.groupby(data.id % 3).y.agg(["mean", "sem", lambda y: len(y) - 1])[1:], 1e-5
    )
    level = data.assign(y=np.sin(data.id))
    close(
        bh.gls("y ~ arm", level, cov=EXCHANGEABLE).table()[columns],
        bh.lm("y ~ arm", level.drop_duplicates("id")).table()[columns],
        1e-5,
    )
    plots = split_plot().assign(plot=np.arange(60) // 4, y=lambda d: d.y - d.groupby("plot").y.transform("mean"))
    found, expected = bh.gls("y ~ dose", plots, cov=bh.Exchangeable("plot")), bh.lm("y ~ dose + C(plot)", plots)
    close(found.table()[columns][1:4], expected.table()[columns][1:4], 1e-5)


def test_dates_count_in_their_own_period():
    data = visits().assign(
        y=lambda d: d.y * (-1) ** d.t, month=lambda d: pd.date_range("2020-01-01", periods=4, freq="MS")[d.t]
    )
    fit = bh.gls("y ~ x", data, cov=bh.AR1(time="month", group="id"))
    close(fit.cov_params["rho"], bh.gls("y ~ x", data, cov=AR).cov_params["rho"])
    assert fit.cov_params["rho"] < 0
    assert fit.cov_matrix.index[1] == "2020-02-01"


@pytest.mark.parametrize(
    ("change", "cov", "error", "message"),
    [
        (lambda d: d[d.t != 3 * (d.id % 2)], FREE, bh.NotEstimableError, "covariance of visits 0 and 3"),
        (lambda d: d[d.id < 4], FREE, (bh.ConvergenceError), "singular|cannot determine"),
        (lambda d: d.assign(t=d.t // 2), FREE, bh.DataError, "repeated in group"),
        (lambda d: d, bh.Unstructured("real", "id"), bh.DataError, "at most 50"),
        (lambda d: d, [AR, EXCHANGEABLE], bh.BetahatError, "one correlation"),
        (lambda d: d.assign(w=d.t + 1), [FREE, POWER], bh.NotEstimableError, "power"),
    ],
)
def test_what_cannot_be_estimated_is_named(change, cov, error, message):
    with pytest.raises(error, match=message):
        bh.gls("y ~ x", change(visits()), cov=cov)


def test_a_design_beyond_memory_is_refused(monkeypatch, rng):
    monkeypatch.setattr("betahat.runtime.memory.memory_limit", lambda: 2**28)
    with pytest.raises(bh.DataError, match=r"gls\(\) on 20,000 rows and 1,000 columns.*lmer"):
        bh.gls("y ~ C(g)", {"y": rng.normal(size=20_000), "g": np.arange(20_000) % 1000}, cov=bh.AR1())


def test_few_units_for_many_parameters_point_to_kenward_and_roger():
    def summary(units, **options):
        unit, time = np.divmod(np.arange(5 * units), 5)
        data = {"g": unit, "t": time, "arm": unit % 2, "y": np.random.default_rng(0).normal(size=5 * units)}
        return str(bh.gls("y ~ arm", data, cov=[bh.AR1(time="t", group="g"), bh.GroupVariances("t")], **options))

    assert "too often" in " ".join(summary(6).split())
    assert "often" not in summary(6, df="kenward-roger") + summary(60)


def test_the_interval_of_a_sum_of_two_variances_has_their_skewness():
    # In a balanced layout σ² is MSB / m + MSW (m - 1) / m, a sum of independent χ², whose profile has a closed form.
    rng = np.random.default_rng(3)
    y = rng.normal(size=(30, 1)) + rng.normal(size=(30, 6))
    fit = bh.gls("y ~ 1", {"y": y.ravel(), "g": np.arange(180) // 6}, cov=bh.Exchangeable("g"))
    parts, dfs = np.array([y.mean(axis=1).var(ddof=1), y.var(axis=1).mean()]), np.array([29, 150])
    shares = parts / parts.sum()
    satterthwaite = 1 / (shares**2 / dfs).sum()
    power = 1 / (4 * satterthwaite**2 * (shares**3 / dfs**2).sum() - 3)
    df = satterthwaite * power**2
    close(fit.sigma2_interval(0.9), parts.sum() * (df / stats.chi2.ppf([0.95, 0.05], df)) ** power, 1e-4)
    close([fit.test_sigma2(limit).p_value for limit in fit.sigma2_interval(0.9)], [0.1, 0.1])


def test_an_extrapolated_variance_has_an_interval_that_covers_it():
    missed = 0
    for rng in np.random.default_rng(0).spawn(150):
        x = rng.uniform(100, 1000, 40)
        low, high = bh.gls("y ~ 1", {"x": x, "y": x * rng.normal(size=40)}, cov=bh.PowerVariance("x")).sigma2_interval()
        missed += not low < 1 < high
    assert 2 <= missed <= 15


def test_a_series_near_a_random_walk_has_an_interval_of_its_variance(tmp_path):
    for rng in np.random.default_rng(0).spawn(40):
        fit = bh.gls("y ~ 1", {"y": rng.normal(size=30).cumsum()}, cov=bh.AR1())
        low, high = fit.sigma2_interval()
        assert 0 <= low < fit.sigma2 < high
    fit.save(tmp_path / "fit.json")
    assert bh.load(tmp_path / "fit.json").sigma2_interval() == (low, high)


@pytest.mark.parametrize("many", [500, 1])
def test_a_groups_prediction_interval_is_that_of_its_own_rows(many, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "MANY_GROUPS", many)
    data = visits().sort_values("arm").iloc[:45]
    fit = bh.gls("y ~ arm", data, cov=ARMS)
    fit.save(tmp_path / "fit.json")
    for arm in "pq":
        alone = bh.lm("y ~ 1", data[data.arm == arm]).predict({"arm": [arm]}, "prediction")
        for own in fit, bh.load(tmp_path / "fit.json"):
            close(own.predict({"arm": [arm]}, "prediction"), alone)


def test_a_small_groups_variance_sets_the_df_of_a_prediction_whose_mean_is_well_known(rng):
    group = np.repeat(["p", "q"], [2000, 4])
    fit = bh.gls("y ~ 1", {"arm": group, "y": rng.normal(size=2004)}, cov=ARMS)
    row = fit.predict({"arm": ["q"]}, "prediction").iloc[0]
    close((row.upper - row.estimate) / row.se, stats.t.isf(0.025, 4), 0.01)


@pytest.mark.parametrize("parts", [bh.PowerVariance("w"), bh.Unstructured("t", "id")], ids=["power", "visits"])
def test_a_prediction_interval_does_not_depend_on_the_reference_variance(parts):
    data = visits()
    moved = data.assign(w=1000 * data.w, t=3 - data.t)
    close(*(bh.gls("y ~ x", own, cov=parts).predict(own, "prediction") for own in (data, moved)), 1e-5)
