from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from threadpoolctl import threadpool_limits

import betahat as bh

MODELS = {
    "weighted": lambda d: bh.lm("y ~ x + g + offset(z)", d, weights="w"),
    "restricted": lambda d: bh.lm("y ~ x + z", d, restrict="x + z = 1"),
    "deficient": lambda d: bh.lm("y ~ x + z + I(x + z)", d),
    "timestamps": lambda d: bh.lm("I(y * 1e-12) ~ I(x * 1e4 + 1.7e9)", d),
    "poisson": lambda d: bh.glm("f ~ x + offset(z / 9)", d, family="poisson"),
    "quantile": lambda d: bh.rq("y ~ x", d, tau=0.37),
    "huber": lambda d: bh.rlm("y ~ x", d),
    "nls": lambda d: bh.nls("y ~ a + exp(b) * x", d, start={"a": 0, "b": 0}),
    "m_estimate": lambda d: bh.m_estimate(lambda theta, d: (d.y - theta[0]) ** 2, [0.0], d),
}


def sample(rng, n=60):
    d = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "y"])
    d = d.assign(y=1 + d.x + d.y * np.exp(d.x / 3), w=rng.uniform(0.5, 2, n), f=rng.integers(1, 4, n))
    return d.assign(g=np.resize(list("abc"), n), school=np.arange(n) // 6)


def resamples(d, reps, seed):
    """The rows behind each of the first pairs resamples."""
    generator = np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(0,))))
    return [d.iloc[np.sort(rows)] for rows in generator.integers(len(d), size=(reps, len(d)))]


@pytest.mark.parametrize("name", MODELS)
def test_pairs_draws_are_refits(rng, name):
    d = sample(rng)
    expected = [MODELS[name](rows).coef for rows in resamples(d, 5, 1)]
    assert_allclose(MODELS[name](d).bootstrap(5, seed=1).draws, expected, rtol=1e-6)


def test_pairs_draws_with_many_rows_and_levels(rng):
    d = sample(rng, 40_000).assign(g=rng.integers(50, size=40_000))
    expected = [bh.lm("y ~ x + C(g)", rows, weights="w").coef for rows in resamples(d, 3, 1)]
    assert_allclose(bh.lm("y ~ x + C(g)", d, weights="w").bootstrap(3, seed=1).draws, expected, rtol=1e-8)


@pytest.mark.parametrize("model", [bh.lm, bh.rlm])
def test_a_lost_level_is_counted_and_spoils_only_its_coefficient(rng, model):
    d = sample(rng)
    d.loc[:1, "g"] = "rare"
    with pytest.warns(bh.BetahatWarning, match="lost a factor level"):
        found = model("y ~ x + g", d).bootstrap(16, seed=3)
    drawn = resamples(d, 16, 3)
    lost = ["rare" not in set(rows.g) for rows in drawn]
    assert list(found.draws["g[T.rare]"].isna()) == lost
    assert found.failures == sum(lost) > 0
    assert_allclose(found.draws.x, [model("y ~ x + g", rows).coef["x"] for rows in drawn], rtol=1e-6)
    assert_allclose(found.se, found.draws.std())


def test_each_kind_converges_to_its_covariance(rng):
    fit = bh.lm("y ~ x + g", sample(rng, 600), weights="w")
    clustered = fit.robust("CR1", cluster="school").se / np.sqrt(100 / 99 * 599 / 596)
    assert_allclose(fit.bootstrap(20_000, "residual", seed=1).se, fit.se, rtol=0.02)
    assert_allclose(fit.bootstrap(20_000, "wild", seed=1).se, fit.robust("HC0").se, rtol=0.02)
    assert_allclose(fit.bootstrap(20_000, "wild", "school", seed=1).se, clustered, rtol=0.02)
    assert_allclose(fit.bootstrap(20_000, "pairs", "school", seed=1).se, clustered, rtol=0.03)


def test_gls_resamples_its_whitened_residuals(rng):
    fit = bh.gls("y ~ x", sample(rng), cov=bh.AR1(0.7))
    assert_allclose(fit.bootstrap(20_000, "residual", seed=1).se, fit.se, rtol=0.02)
    with pytest.raises(bh.BetahatError, match="correlated"):
        fit.bootstrap()


@pytest.mark.parametrize("name", ["huber", "nls"])
@pytest.mark.parametrize("kind", ["residual", "wild"])
def test_other_models_resample_their_errors(rng, name, kind):
    fit = MODELS[name](sample(rng, 200))
    expected = fit.se if kind == "residual" else fit.robust("HC0").se
    assert_allclose(fit.bootstrap(150, kind, seed=1).se, expected, rtol=0.2)


def test_skewed_residuals_do_not_shift_a_robust_fit(rng):
    fit = bh.rlm("y ~ 1", {"y": rng.lognormal(size=300)})
    assert abs(fit.bootstrap(100, "residual", seed=1).draws.Intercept.mean() - fit.coef.iloc[0]) < 0.4 * fit.se.iloc[0]


@pytest.mark.parametrize(("kind", "cluster"), [("pairs", None), ("residual", None), ("wild", "school")])
def test_a_frequency_counts_as_repeated_rows(rng, kind, cluster):
    d = sample(rng)
    fits = bh.lm("y ~ x", d, freq="f", weights="w"), bh.lm("y ~ x", d.loc[d.index.repeat(d.f)], weights="w")
    assert_allclose(*(fit.bootstrap(20, kind, cluster, seed=1).draws for fit in fits))


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_equal_scipy(rng, method):
    y = rng.lognormal(size=25)
    found = bh.lm("y ~ 1", {"y": y}).bootstrap(100_000, seed=1).table(0.9, method)
    expected = stats.bootstrap((y,), np.mean, n_resamples=100_000, confidence_level=0.9, method=method, rng=rng)
    assert_allclose(found[["lower", "upper"]].iloc[0], expected.confidence_interval, rtol=0.005)


@pytest.mark.parametrize("method", ["percentile", "bca", "expanded"])
def test_p_value_is_the_level_at_which_the_interval_reaches_zero(rng, method):
    found = bh.lm("y ~ x + z", sample(rng)).bootstrap(20_000, seed=1)
    row = found.table(1 - found.table(method=method).p_value["z"], method).loc["z"]
    assert min(abs(row.lower), abs(row.upper)) < 0.002 * row.se


@pytest.mark.parametrize("hypothesis", ["x = 0.8", "x = 1, z = 0"])
def test_wild_cluster_test_equals_refitting_under_every_pattern_of_signs(rng, hypothesis):
    d = sample(rng, 36)

    def statistic(y):
        return bh.lm("y ~ x + z", d.assign(y=y), weights="w").robust("CR1", cluster="school").test(hypothesis).statistic

    null = bh.lm("y ~ x + z", d, weights="w", restrict=hypothesis)
    every = [statistic(null.fitted + null.residuals * np.repeat(signs, 6)) for signs in product([1, -1], repeat=6)]
    test = bh.lm("y ~ x + z", d, weights="w").bootstrap(999, "wild", "school", seed=1).test(hypothesis)
    assert_allclose([test.statistic, test.p_value], [every[0], np.mean(np.array(every) >= every[0] * (1 - 1e-9))])
    assert_allclose(test.critical_value(0.1), np.quantile(every, 0.9))


@pytest.mark.parametrize("held", [2**23, 0])
@pytest.mark.parametrize("cluster", [None, "school", "g6"])
def test_wild_table_agrees_with_the_test_at_zero_and_at_its_limits(rng, monkeypatch, cluster, held):
    monkeypatch.setattr("betahat.resampling.wild_test._HELD_VALUES", held)
    d = sample(rng, 72).assign(g6=np.arange(72) // 10)
    found = bh.lm("y ~ x + z + g", d, weights="w").bootstrap(499, "wild", cluster, seed=1)
    table = found.table(0.9)
    for name, row in table.loc[["x", "z"]].iterrows():
        assert row.p_value == found.test(f"{name} = 0").p_value
        assert (row.p_value > 0.1) == (row.lower < 0 < row.upper)
        for limit, outwards in ((row.lower, -1e-6), (row.upper, 1e-6)):
            inside, outside = (found.test(f"{name} = {limit + sign * outwards}").p_value for sign in (-1, 1))
            assert inside > 0.1 >= outside


def test_too_few_clusters_to_reject_give_unbounded_limits(rng):
    row = bh.lm("y ~ x", sample(rng, 30)).bootstrap(kind="wild", cluster="school").table().loc["x"]
    assert (row.lower, row.upper) == (-np.inf, np.inf)
    assert row.p_value >= 2 / 32


def test_a_resample_without_an_extreme_row_has_the_rank_that_lm_gives_it(rng):
    d = sample(rng)
    d.loc[0, "x"] = 1e8
    expected = [bh.lm("y ~ x", rows).coef for rows in resamples(d, 8, 1)]
    assert_allclose(bh.lm("y ~ x", d).bootstrap(8, seed=1).draws, expected, rtol=1e-7)


def test_expanded_limits_of_resampled_residuals_are_nearly_the_exact_ones(rng):
    fit = bh.lm("y ~ x + z", sample(rng, 12))
    found = fit.bootstrap(40_000, "residual", seed=1).table()
    assert_allclose(found.upper - found.lower, fit.table().upper - fit.table().lower, rtol=0.04)


def test_wild_cluster_test_holds_its_size(rng):
    school, p_values = np.arange(75) // 5, []
    for seed in range(300):
        x, y = rng.normal(size=(2, 15))[:, school] + rng.normal(size=(2, 75))
        p_values.append(bh.lm(y, x).bootstrap(99, "wild", school, seed).test("x1 = 0").p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_draws_depend_on_the_seed_alone(rng):
    fit = bh.lm("y ~ x", sample(rng))
    with threadpool_limits(1):
        alone = fit.bootstrap(9000, seed=1).draws
    assert alone.equals(fit.bootstrap(9000, seed=1).draws)
    assert not alone.equals(fit.bootstrap(9000, seed=2).draws)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: MODELS["poisson"](d).bootstrap(kind="wild"), 'Use "pairs"'),
        (lambda d: bh.lm("y ~ x", d).bootstrap(kind="residual", cluster="school"), "between clusters"),
        (lambda d: bh.lm("y ~ x", d).bootstrap(cluster=np.ones(60)), "cluster"),
        (lambda d: bh.lm("y ~ x", d, restrict="x <= 0").bootstrap(), "boundary"),
        (lambda d: bh.lm("y ~ x", d).bootstrap().test("x = 0"), "wild"),
        (lambda d: bh.lm("y ~ x", d[:2]).bootstrap(), "nothing to resample"),
        (lambda d: bh.lm("y ~ x", d).bootstrap(1), "at least 2"),
    ],
)
def test_invalid_requests(rng, call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(sample(rng))


@pytest.mark.parametrize("formula", ["y ~ x + C(g)", "y ~ x | g"])
def test_wild_draws_from_cluster_sums_are_those_from_the_rows(formula, monkeypatch):
    from betahat.resampling import linear

    rng = np.random.default_rng(3)
    data = {"g": np.arange(400) % 50, "c": rng.integers(0, 9, 400), "w": rng.uniform(1, 2, 400)}
    fit = bh.lm(formula, data | {"x": rng.normal(size=400), "y": rng.normal(size=400)}, weights="w")
    found = fit.bootstrap(50, kind="wild", cluster="c", seed=1).draws
    monkeypatch.setattr(linear, "_CLUSTER_VALUES", 0)
    np.testing.assert_allclose(found, fit.bootstrap(50, kind="wild", cluster="c", seed=1).draws, atol=1e-12)
