import numpy as np
import pandas as pd
import pytest
from general.general_data import close, dense_gls, trial
from scipy.signal import lfilter

import betahat as bh

# The slope, its se, the covariance's last parameter, loglik, aic and bic. In R:
# s <- function(...) { m <- gls(y ~ x + a, d, ...); c(coef(m)[2], sqrt(vcov(m)[2, 2]),
#     tail(coef(m$modelStruct[[1]], FALSE), 1), logLik(m), AIC(m), BIC(m)) }
NLME = [
    # R: s(corAR1(form=~1 | k), method="REML")
    (
        bh.AR1(group="k"),
        "reml",
        [0.97278710167, 0.094317922984, 0.26870899893, -256.0297703, 524.0595406, 541.96118033],
    ),
    # R: s(corAR1(0.2, form=~t | k), method="ML")
    (
        bh.AR1(time="t", group="k"),
        "ml",
        [0.97799511205, 0.095031676576, 0.26469387799, -253.14302356, 518.28604712, 536.34985888],
    ),
    # R: s(corCAR1(form=~I(t + w / 4) | k), method="REML")
    (
        bh.AR1(time="real", group="k"),
        "reml",
        [0.96938962905, 0.094376638149, 0.26820181642, -256.74600159, 525.49200317, 543.3936429],
    ),
    # R: s(corCompSymm(form=~1 | k), method="REML")
    (
        bh.Exchangeable("k"),
        "reml",
        [1.0015196194, 0.090565451119, 0.20660292603, -252.75854494, 517.51708989, 535.41872962],
    ),
    # R: s(corCompSymm(form=~1 | k), method="ML")
    (
        bh.Exchangeable("k"),
        "ml",
        [1.0012220204, 0.090776081524, 0.19158903668, -249.51423197, 511.02846395, 529.09227571],
    ),
    # R: s(weights=varPower(form=~w), method="REML")
    (
        bh.PowerVariance("w"),
        "reml",
        [1.0029355282, 0.095140157948, 0.44657508527, -255.83521748, 523.67043496, 541.5720747],
    ),
    # R: s(weights=varPower(form=~w), method="ML")
    (
        bh.PowerVariance("w"),
        "ml",
        [1.0036387782, 0.095048834057, 0.45800364371, -251.99065377, 515.98130755, 534.04511931],
    ),
    # R: s(weights=varIdent(form=~1 | c), method="REML")
    (
        bh.GroupVariances("c"),
        "reml",
        [0.98446199228, 0.09855140036, 0.93282293405, -260.2874878, 532.5749756, 550.47661533],
    ),
    # R: s(weights=varIdent(form=~1 | c), method="ML")
    (
        bh.GroupVariances("c"),
        "ml",
        [0.98434323371, 0.098540296569, 0.93076365356, -256.67360235, 525.34720469, 543.41101646],
    ),
]


@pytest.mark.parametrize(("cov", "method", "expected"), NLME)
def test_estimated_covariances_match_nlme(cov, method, expected):
    fit = bh.gls("y ~ x + a", trial().eval("real = t + w / 4"), cov=cov, method=method)
    close([fit.coef["x"], fit.se["x"], [*fit.cov_params.values()][-1]], expected[:3], 1e-4)  # nlme stops near there
    close([fit.loglik, fit.aic, fit.bic], expected[3:])


def test_anova_matches_nlme():
    fit = bh.gls("y ~ x + a * b", trial(), cov=bh.Exchangeable("k", 0.3))
    # R: anova(gls(y ~ x + a * b, d, corCompSymm(0.3, form=~1 | k, fixed=TRUE)))[-1, 2]
    close(fit.anova(1).statistic[:-1], [121.58093812, 7.3131774117, 0.84241819843, 1.0263367568])


def known_structures(data):
    same, gaps = np.equal.outer(*[data.k.to_numpy()] * 2), np.abs(np.subtract.outer(*[data.t.to_numpy()] * 2))
    return [
        (bh.AR1(-0.6, "t", "k"), same * (-0.6) ** gaps),
        (bh.AR1(0, "t", "k"), np.eye(len(data))),
        (bh.Exchangeable("k", 0.4), 0.4 * same + 0.6 * np.eye(len(data))),
        (bh.PowerVariance("w", 1.5), np.diag(data.w**3)),
    ]


@pytest.mark.parametrize("case", range(4))
def test_known_structures_match_their_matrices_on_shuffled_incomplete_rows(case):
    data = trial().sample(frac=1, random_state=1)
    data.loc[[3, 50], "x"] = np.nan
    structure, matrix = known_structures(data)[case]
    used = data.x.notna().to_numpy()
    for cov in structure, matrix:
        fit = bh.gls("y ~ x + a", data, cov=cov)
        x = fit.design_matrix().to_numpy()
        coef, vcov = dense_gls(x, data.y[used], matrix[np.ix_(used, used)])
        close(fit.coef, coef)
        close(fit.vcov, vcov)
        close(fit.fitted, x @ coef)
        close(fit.blue_weights("x") @ data.y[used], coef[1])


def test_a_row_left_out_keeps_its_step_in_time():
    data = trial().assign(row=np.arange(150))
    data.loc[[3, 50], "y"] = np.nan
    close(*(bh.gls("y ~ x", data, cov=bh.AR1(0.7, time)).table() for time in (None, "row")))


@pytest.mark.parametrize("unit", [0.1, 2, 86_400])
def test_the_unit_of_time_and_of_the_response_change_nothing(unit):
    data = trial()
    expected = bh.gls("y ~ x", data, cov=bh.AR1(time="t", group="k"))
    fit = bh.gls("y ~ x", data.assign(t=data.t * unit, y=data.y * 1e12), cov=bh.AR1(time="t", group="k"))
    close(fit.table().statistic, expected.table().statistic, 1e-6)
    close(fit.cov_params["rho"] ** unit, expected.cov_params["rho"], 1e-6)


@pytest.mark.parametrize("rho", [-0.9, 0.5, 0.999])
def test_a_long_series_gives_back_its_correlation(rng, rho):
    n = 60_000
    x = rng.normal(size=n)
    data = pd.DataFrame({"x": x, "y": 2 * x + lfilter([1], [1, -rho], rng.normal(size=n)), "t": np.arange(n)})
    fit = bh.gls("y ~ x", data.sample(frac=0.9, random_state=1), cov=bh.AR1(time="t"))
    found = fit.cov_params["rho"]
    assert abs(found - rho) < 4 * np.sqrt((1 - rho**2) / n)
    for other in found + np.array([-1e-3, 1e-3]) * (1 - rho**2):
        assert bh.gls("y ~ x", data.loc[fit.fitted.index], cov=bh.AR1(other, "t")).loglik < fit.loglik


def test_aliased_columns_and_restrictions():
    data = trial().eval("twice = 2 * x")
    cov = bh.Exchangeable("k")
    aliased, plain = (bh.gls(formula, data, cov=cov) for formula in ("y ~ x + twice", "y ~ x"))
    close([aliased.loglik, aliased.estimate("x + 2*twice").se.item()], [plain.loglik, plain.se["x"]], 1e-6)
    assert np.isnan(aliased.estimate("x").estimate.item())
    restricted = bh.gls("y ~ x + z", data, cov=cov, restrict="x + z = 1")
    close(restricted.table().loc["x"], bh.gls("y - z ~ I(x - z)", data, cov=cov).table().iloc[1], 1e-6)


def test_prediction_intervals_use_the_new_rows_variance():
    data = trial()
    new = pd.DataFrame({"x": [1.0, 2.0], "w": [0.5, 3.0], "c": ["l", "m"]})
    weighted = bh.lm("y ~ x", data, weights=data.w**-2).predict(new, "prediction", weights=new.w**-2)
    close(bh.gls("y ~ x", data, cov=bh.PowerVariance("w", 1)).predict(new, "prediction"), weighted)
    fit = bh.gls("y ~ x", data, cov=bh.GroupVariances("c"))
    own = fit.predict(new, "prediction").se ** 2 - fit.predict(new, "confidence").se ** 2
    close(own, fit.sigma2 * np.square([*fit.cov_params.values()]))


def test_compare_uses_the_larger_fits_covariance():
    small, large = (bh.gls(formula, trial(), cov=bh.Exchangeable("k")) for formula in ("y ~ x", "y ~ x + a"))
    close(bh.compare(small, large).p_value, large.test("a[T.q] = a[T.r] = 0").p_value)
    with pytest.raises(bh.BetahatError, match="different error covariances"):
        bh.compare(bh.gls("y ~ x", trial(), cov=bh.AR1(0.5)), large)


@pytest.mark.parametrize(
    ("formula", "cov", "message"),
    [
        ("y ~ x", np.eye(3), "150 x 150"),
        ("y ~ x", np.eye(150) + np.eye(150, k=1) / 9, "not symmetric"),
        ("y ~ x", np.ones((150, 150)), "not positive definite"),
        ("y ~ x", "ar1", "must be a matrix"),
        ("y ~ x", bh.AR1(time="f", group="k"), "repeated in group"),
        ("y ~ x", bh.AR1(1.0), "between -1 and 1"),
        ("y ~ x", bh.AR1(-0.5, "w"), "fractional"),
        ("y ~ x", bh.AR1(group="w"), "No group has two rows"),
        ("y ~ x", bh.Exchangeable("k", -0.5), "must lie between"),
        ("y ~ C(k)", bh.Exchangeable("k"), "does not depend on rho"),
        ("y ~ x", bh.PowerVariance("k"), "is 0 in row"),
        ("y ~ x", bh.PowerVariance("x", 1000), "beyond the range"),
        ("y ~ x", bh.GroupVariances("kk"), "kk"),
    ],
)
def test_bad_covariances(formula, cov, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.gls(formula, trial(), cov=cov)


def test_a_negative_correlation_needs_whole_steps():
    data = trial()
    data = data.assign(y=data.z.diff(), quarter=np.arange(150) / 4)
    assert bh.gls("y ~ x", data, cov=bh.AR1()).cov_params["rho"] < -0.3
    with pytest.warns(bh.BetahatWarning, match="whole steps"):
        close(bh.gls("y ~ x", data, cov=bh.AR1(time="quarter")).cov_params["rho"], 0, atol=1e-9)


def test_a_column_in_the_place_of_rho():
    with pytest.raises(bh.BetahatError, match="by keyword"):
        bh.AR1("t")


def test_ols_is_blue(rng):
    x = np.column_stack([np.ones(12), rng.normal(size=12) * 1e9])
    assert bh.ols_is_blue(np.column_stack([x, 2 * x]), np.eye(12) + 0.3)
    assert not bh.ols_is_blue(x[:, 1], np.eye(12) + 0.3)
    assert not bh.ols_is_blue(x, np.diag(np.arange(1, 13)) * 1e-200)
    groups = np.repeat(np.eye(3), 4, axis=0)
    assert bh.ols_is_blue(groups, np.diag(groups @ [1, 5, 9]))
