import numpy as np
import pandas as pd
import pytest
from general.general_data import close, trial
from scipy import stats

import betahat as bh
from betahat.inference.multiplicity.maxima import largest_t


@pytest.fixture(scope="module")
def fit():
    return bh.lm("y ~ a * b + x", trial())


@pytest.fixture(scope="module")
def holed():
    return bh.lm("y ~ a * b", trial(without=["a == 'q' and b == 'v'"]))


def test_three_way_means_match_emmeans():
    fit = bh.lm("y ~ a * b * c + log(x)", trial(), weights="w")
    # R: m <- lm(y ~ a * b * c + log(x), d, weights=w); summary(emmeans(m, "a"))$emmean
    close(fit.means("a").table().estimate, [8.4188339077, 9.2440806698, 8.3263503666])
    # R: summary(emmeans(m, "a", by="c", weights="proportional"))$SE
    expected = [0.27431624694, 0.33889470786, 0.31639534703, 0.27724521373, 0.31187297926, 0.34804783337]
    close(fit.means("a", by="c", weights="proportional").table().se, expected)
    # R: summary(emmeans(m, "a", at=list(x=c(1, 4), b=c("u", "w"))))$emmean
    close(fit.means("a", at={"x": [1, 4], "b": ["u", "w"]}).table().estimate, [7.442014515, 7.9660131552, 7.5821088606])


def test_a_comparison_follows_its_covariate():
    fit = bh.lm("y ~ a + x * I(x > 3)", trial())
    new = pd.DataFrame({"a": ["p", "p", "q", "q", "r", "r"], "x": [2, 4] * 3})
    close(fit.means(["a", "x"], at={"x": [2, 4]}).table().estimate, fit.predict(new))
    close(fit.means("a", at={"x": [2, 4]}).table().estimate, fit.predict(new).groupby(new.a).mean())
    close(fit.slopes("x", "x", at={"x": [2, 4]}).table().estimate, fit.coef[["x", "x:I(x > 3)[T.True]"]].cumsum())


@pytest.mark.parametrize("response", ["log(y + 9)", "sqrt(y)", "log10(y / 100)", "log(log(2 * y))", "I(3 - y)"])
def test_the_response_scale_goes_back_to_the_column(response):
    data = pd.DataFrame({"a": list("ppqq"), "y": [2.0, 2.0, 7.0, 7.0]})
    close(bh.lm(f"{response} ~ a", data).means("a", scale="response").table().estimate, [2, 7])


def test_back_transformed_means_match_emmeans():
    table = bh.lm("log(y + 9) ~ a + x", trial()).means("a", scale="response").table()
    # R: summary(emmeans(lm(log(y + 9) ~ a + x, d), "a", type="response"))[2, c(2, 3, 5, 6)]
    expected = [8.861806348, 0.21305375319, 8.4456627702, 9.2878764891]
    close(table.loc["q", ["estimate", "se", "lower", "upper"]], expected)
    with pytest.raises(bh.FormulaError, match="undoes"):
        bh.lm("sin(y) ~ a", trial()).means("a", scale="response")


def test_slopes_are_derivatives():
    fit = bh.lm("y ~ a * log(x)", trial())
    exact = fit.estimate("log(x) / 2, (log(x) + a[T.q]:log(x)) / 2, (log(x) + a[T.r]:log(x)) / 2")
    close(fit.slopes("x", by="a", at={"x": 2}).table(), exact, 1e-7)


def test_an_empty_cell_takes_its_means_with_it(holed):
    table = holed.means("a").table()
    assert table.estimable.tolist() == [True, False, True]
    assert table.loc["q", ["estimate", "se", "p_value", "lower"]].isna().all()
    assert holed.means("a", at={"b": ["u", "w"]}).table().estimable.all()


def test_a_contrast_can_be_estimable_although_its_means_are_not():
    data = trial(without=["b == 'v' and c == 'l'"])
    fit = bh.lm("y ~ a + b * c", data)
    assert not fit.means("a").table().estimable.any()
    close(fit.means("a").versus("p").estimate, fit.coef[["a[T.q]", "a[T.r]"]])


@pytest.mark.parametrize(("levels", "rows"), [(3, 5), (4, 30), (12, 200), (50, 300)])
def test_tukey_matches_scipy(rng, levels, rows):
    group = np.arange(rows) % levels
    data = {"g": group, "y": rng.normal(size=rows) + group / levels * 2}
    table = bh.lm("y ~ C(g)", data).means("g").pairs(level=0.9).iloc[:: levels**2 // 9]
    studentised = stats.studentized_range(levels, rows - levels)
    close(table.p_value, studentised.sf(np.sqrt(2) * table.statistic.abs()), 1e-7, 1e-10)
    close(studentised.cdf(np.sqrt(2) * ((table.upper - table.estimate) / table.se).iloc[0]), 0.9)


def test_tukey_counts_only_estimable_means(holed):
    table = holed.means(["a", "b"]).pairs()
    assert table.estimable.sum() == 28
    # R: m <- lm(y ~ a * b, subset(d, a != "q" | b != "v")); summary(pairs(emmeans(m, ~ b * a)), infer=TRUE)[2,
    #    c("p.value", "lower.CL")]
    close(table.loc["p, u - p, w", ["p_value", "lower"]], [0.99999188268, -1.9118835199], 1e-6)
    # R: na.omit(summary(pairs(emmeans(m, ~ a | b)))$p.value)
    expected = [0.45120234036, 0.77683281109, 0.90178893126, 0.67175079545, 0.52440798431, 0.99990181448, 0.57799454461]
    close(holed.means("a", by="b").pairs().p_value.dropna(), expected, 1e-6)


def test_adjustments_match_emmeans(fit):
    means = fit.means("a", by="b")
    # R: p <- pairs(emmeans(lm(y ~ a * b + x, d), ~ a | b)); summary(p, adjust="scheffe")$p.value[1:3]
    close(means.pairs("scheffe").p_value["u"], [0.76943955512, 0.97354938452, 0.67037824087])
    # R: confint(p, adjust="scheffe")$lower.CL[1:3]
    close(means.pairs("scheffe").lower["u"], [-1.3761821475, -1.0466076675, -0.73998912482])
    # R: summary(p, adjust="holm")$p.value[4:6]
    close(means.pairs("holm").p_value["v"], [0.034450954818, 0.48528017908, 0.00702199588])
    # R: summary(p, adjust="fdr")$p.value[4:6]
    close(means.pairs("fdr").p_value["v"], [0.025838216114, 0.48528017908, 0.00702199588])
    # R: confint(p, adjust="sidak")$upper.CL[7:9]
    close(means.pairs("sidak").upper["w"], [0.37629985098, 1.083457547, 2.1323731987])
    # R: confint(p, adjust="bonferroni")$upper.CL[7:9]
    close(means.pairs("bonferroni").upper["w"], [0.37962096994, 1.0865398804, 2.135937054])


def test_scheffe_uses_the_rank_of_the_functions(fit):
    table = fit.estimate("x, a[T.q], x + a[T.q]", adjust="scheffe")
    close(table.p_value, stats.f.sf(table.statistic**2 / 2, 2, fit.df_resid))
    close((table.upper - table.estimate) / table.se, np.sqrt(2 * stats.f.isf(0.05, 2, fit.df_resid)))


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_dunnett_matches_scipy(rng, alternative):
    samples = [rng.normal(mean, 1, size) for mean, size in [(0, 9), (0.9, 4), (-1, 12), (0.3, 6)]]
    data = {"g": np.repeat(list("abcd"), [9, 4, 12, 6]), "y": np.concatenate(samples)}
    table = bh.lm("y ~ g", data).means("g").versus("a", alternative=alternative)
    expected = stats.dunnett(*samples[1:], control=samples[0], alternative=alternative, rng=rng)
    close(table.statistic, expected.statistic)
    close(table.p_value, expected.pvalue, 0, 5e-4)  # scipy's integral is a random estimate


def test_dunnett_has_the_tabulated_critical_value():
    # Three treatments, a control and 20 degrees of freedom: 2.54 two-sided, and 2.19 one-sided.
    means = bh.lm("y ~ C(g)", {"g": np.arange(24) % 4, "y": np.sin(np.arange(24))}).means("g")
    for table, expected in [(means.versus(0), 2.54), (means.versus(0, alternative="greater"), 2.19)]:
        close((table.estimate - table.lower) / table.se, expected, 0, 5e-3)


def test_dunnett_under_any_correlation_is_right_and_repeatable():
    fit = bh.lm("y ~ C(j) + x + a", trial().query("j < 5")).robust("CR1", "k")
    table = fit.means("j").versus(0)
    assert table.equals(fit.means("j").versus(0))
    covariance = fit.vcov.iloc[1:5, 1:5].to_numpy()
    close(table.se**2, covariance.diagonal())
    joint = stats.multivariate_t(shape=covariance / np.outer(table.se, table.se), df=11, seed=1)
    inside = [joint.cdf([t] * 4, lower_limit=[-t] * 4, maxpts=50_000) for t in table.statistic.abs()]
    close(table.p_value, 1 - np.array(inside), 0, 1e-3)


@pytest.mark.parametrize("sides", [1, 2])
def test_largest_t_under_several_common_factors_matches_plain_simulation(rng, sides):
    loadings = rng.normal(0.5, 0.6, (12, 15)) * np.geomspace(1, 0.2, 15)
    loadings /= np.linalg.norm(loadings, axis=1)[:, None]
    statistics = loadings @ rng.standard_normal((15, 1_000_000))
    largest, points = (np.abs(statistics) if sides == 2 else statistics).max(axis=0), np.linspace(0.1, 3.7, 10)
    found = largest_t(loadings @ loadings.T, sides).tail(points, np.inf)
    close(found, [np.mean(largest > point) for point in points], 0, 2e-3)


def test_named_contrasts(fit):
    means = fit.means("a")
    table = means.contrast({"list": [1, -0.5, -0.5], "dict": {"p": 1, "q": -0.5, "r": -0.5}})
    close(table.estimate, means.table().estimate @ [1, -0.5, -0.5])
    assert means.pairs().index.tolist() == ["p - q", "p - r", "q - r"]


def test_frequencies_count_as_repeated_rows():
    data = trial()
    repeated = data.loc[data.index.repeat(data.f)]
    fits = bh.lm("y ~ a * x + b", data, freq="f"), bh.lm("y ~ a * x + b", repeated)
    close(*(fit.means("a", weights="proportional").table() for fit in fits))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.means("aa"), "Did you mean 'a'"),
        (lambda fit: fit.means("a", by="a"), "twice"),
        (lambda fit: fit.means("a", at={"b": "k"}), "no level 'k'"),
        (lambda fit: fit.means("a", at=[1]), "by name"),
        (lambda fit: fit.means("a", at={"x": []}), "no value"),
        (lambda fit: fit.means("a").versus("k"), "no level 'k'"),
        (lambda fit: fit.means("a").versus("p", adjust="tukey"), "all pairs"),
        (lambda fit: fit.means("a").pairs(alternative="less"), "two-sided"),
        (lambda fit: fit.means("a").contrast({"k": [1, -1]}), "each of the 3 levels"),
        (lambda fit: fit.means("a").contrast({"k": ["p", "q", "r"]}), "finite numbers"),
        (lambda fit: fit.slopes("a"), "not a numeric variable"),
    ],
)
def test_bad_requests(fit, call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(fit)
