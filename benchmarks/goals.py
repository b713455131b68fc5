"""The headline workloads, each with the ratio it aims at."""

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks import peers
from benchmarks.absorbed import ABSORBED
from benchmarks.data import formula, instrumented, names, of, panel, regression, write_csv
from benchmarks.harness import Process, Python, R, Workload
from benchmarks.mixed import MIXED


def with_se(fit):
    return fit.coef, fit.se


def slopes(p):
    """For comparison with peers that absorb the factors."""
    return lambda result: [part[names(p)] for part in result]


def least_squares(p, *more):
    text = formula(p, *more)
    return Python(lambda d: with_se(bh.lm(text, d)))


def clustered(rng, folder):
    return regression(rng, 2_000_000, 20).assign(g=rng.integers(5000, size=2_000_000))


def grouped(rng, folder):
    return regression(rng, 2_000_000, 3).assign(g=rng.integers(20_000, size=2_000_000))


def responses(rng, folder):
    many = pd.DataFrame(rng.standard_normal((500, 20_000)), columns=[f"y{j}" for j in range(20_000)])
    return pd.concat([regression(rng, 500, 10)[names(10)], many], axis=1)


def logit_scores(d):
    x, y = np.column_stack([np.ones(len(d)), d[names(10)]]), d.y.to_numpy()
    return with_se(bh.z_estimate(lambda theta, _: x * (y - 1 / (1 + np.exp(-x @ theta)))[:, None], np.zeros(11), None))


SMALL = "y ~ x1 + x2 + x3 + g"
FACTORIAL = "y ~ a * b * c + x1 + x2"
IV = "y ~ x1 + x2 | a + b | x ~ x3 + x4"
CSV = formula(10, "g")
OURS_FROM_FILE = "import sys, betahat as bh; fit = bh.lm({!r}, sys.argv[1]); print(fit); print(*fit.coef[{!r}])"

GOALS = [
    Workload(
        "ols-tall",
        5,
        of(2_000_000, 20),
        least_squares(20),
        {"polars-ds": peers.polars_ds(20), "pyfixest": peers.pyfixest(formula(20))},
    ),
    Workload("ols-wide", 3, of(50_000, 500), least_squares(500), {"polars-ds": peers.polars_ds(500)}),
    Workload(
        "ols-small",
        1,
        of(100, 3, g=4),
        Python(lambda d: bh.lm(SMALL, d).table(), lambda table: [table.estimate, table.se]),
        {"R lm": R(f"coef(summary(lm({SMALL}, d)))[, 1:2]")},
    ),
    Workload(
        "ols-factors",
        8,
        of(2_000_000, 5, a=50, b=1000),
        Python(least_squares(5, "a", "b").call, slopes(5)),
        {"R fixest": peers.fixest("feols", f'{formula(5)} | a + b, d, vcov = "iid"')},
    ),
    Workload(
        "cluster",
        15,
        clustered,
        Python(lambda d: with_se(bh.lm(formula(20), d).robust(cluster="g"))),
        {
            "pyfixest": peers.pyfixest(formula(20), {"CRV1": "g"}),
            "R fixest": peers.fixest("feols", f"{formula(20)}, d, cluster = ~g"),
        },
    ),
    *ABSORBED,
    Workload(
        "iv",
        4,
        lambda rng, folder: instrumented(rng, 2_000_000, a=20_000, b=50),
        Python(
            lambda d: bh.iv(IV, d).robust(cluster="a").table(),
            lambda table: [table.estimate[["x", "x1", "x2"]], table.se[["x", "x1", "x2"]]],
        ),
        {"R fixest": peers.fixest("feols", f"{IV}, d, cluster = ~a")},
        1e-5,
    ),
    Workload(
        "hc3",
        2.5,
        of(1_000_000, 20),
        Python(lambda d: with_se(bh.lm(formula(20), d).robust("HC3"))),
        {"polars-ds": peers.polars_ds(20, "hc3")},
    ),
    Workload(
        "anova",
        120,
        of(200_000, 2, a=6, b=5, c=4),
        Python(lambda d: bh.lm(FACTORIAL, d).anova().sum_sq),
        {"R car": R(f"Anova(lm({FACTORIAL}, d))[, 1]", "car")},
    ),
    Workload(
        "gls-ar1",
        50,
        lambda rng, folder: panel(rng, 5000, 20, 5),
        Python(lambda d: with_se(bh.gls(formula(5), d, cov=bh.AR1(time="t", group="g")))),
        {"R nlme": R(f"m <- gls({formula(5)}, d, corAR1(form = ~t | g)); c(coef(m), se(m))", "nlme")},
        1e-4,
    ),
    Workload(
        "stepwise",
        400,
        of(20_000, 40, signal=0.06),
        Python(
            lambda d: bh.select(formula(40), d, method="stepwise", criterion="aic").best,
            lambda fit: fit.aic,
        ),
        {"R step": R(f"m <- lm({formula(40)}, d); AIC(step(m, formula(m), trace = 0))")},
    ),
    Workload(
        "subsets",
        100,
        of(2000, 36, signal=0.1),
        Python(lambda d: bh.select(formula(36), d).table().rss[1:]),
        {"R leaps": R(f"summary(regsubsets({formula(36)}, d, nvmax = 36, really.big = TRUE))$rss", "leaps")},
    ),
    Workload(
        "boxcox",
        30,
        of(500_000, 10, errors="positive"),
        Python(
            lambda d: (lambda found: (found.lmbda, found.interval(), found.fit.se))(bh.boxcox(formula(10), d)),
            lambda r: r[0],
        ),
        {"R car": R(f"powerTransform({formula(10)}, d)$lambda", "car")},
        1e-3,
    ),
    Workload(
        "logit",
        5,
        of(1_000_000, 20, errors="binomial"),
        Python(lambda d: with_se(bh.glm(formula(20), d, family="binomial")), lambda result: result[0]),
        {"scikit-learn": peers.sklearn_logit(20)},
        1e-4,
    ),
    Workload(
        "marginal-effects",
        10,
        of(200_000, 8, errors="binomial", g=5),
        Python(
            lambda d: bh.glm(formula(8, "g"), d, family="binomial").marginal_effects(),
            lambda table: table.loc[names(8), ["estimate", "se"]],
        ),
        {"statsmodels": peers.statsmodels_effects(formula(8, "g"), names(8))},
    ),
    Workload(
        "poisson-factors",
        7,
        of(1_000_000, 5, errors="poisson", a=50, b=300),
        Python(lambda d: with_se(bh.glm(formula(5, "a", "b"), d, family="poisson")), slopes(5)),
        {"R fixest": peers.fixest("fepois", f'{formula(5)} | a + b, d, vcov = "iid"')},
        1e-3,
    ),
    *MIXED,
    Workload(
        "mixed-logit",
        2,
        of(100_000, 5, errors="binomial", a=5000),
        Python(lambda d: with_se(bh.glmer(formula(5, "(1 | a)"), d, family="binomial", nodes=1))),
        {"gpboost": peers.gpboost_logit(5, "a")},
        1e-2,
    ),
    Workload(
        "quantile",
        6,
        of(500_000, 10, errors="t"),
        Python(lambda d: bh.rq(formula(10), d).coef),
        {"R quantreg": R(f'coef(rq({formula(10)}, 0.5, d, method = "pfn"))', "quantreg")},
        1e-4,
    ),
    Workload(
        "huber",
        10,
        of(500_000, 10, errors="t"),
        Python(lambda d: with_se(bh.rlm(formula(10), d))),
        {"R MASS": R(f"coef(summary(rlm({formula(10)}, d)))[, 1:2]", "MASS")},
        1e-3,
    ),
    Workload(
        "z-estimate",
        4,
        of(100_000, 10, errors="binomial"),
        Python(logit_scores),
        {"delicatessen": peers.delicatessen(10)},
        1e-4,
    ),
    Workload(
        "groups",
        4,
        grouped,
        Python(lambda d: bh.lm(formula(3), d, by="g").table(), lambda table: [table.estimate, table.se]),
        {
            "R data.table": R(
                "d[, { m <- .lm.fit(cbind(1, x1, x2, x3), y); list(m$coefficients,"
                " sqrt(diag(chol2inv(m$qr)) * sum(m$residuals^2) / (.N - 4))) }, keyby = g][, 2:3]",
                "data.table",
                "setDT(d); setDTthreads(0); d$g <- as.integer(d$g)",
            )
        },
    ),
    Workload(
        "responses",
        3,
        responses,
        Python(
            lambda given: bh.lm(*given).table(),
            lambda table: [table.estimate, table.se],
            lambda d: (d.iloc[:, 10:].to_numpy(), d.iloc[:, :10].to_numpy()),
        ),
        {
            "R lm": R(
                "m <- lm(Y ~ X);"
                " c(coef(m), sqrt(outer(diag(chol2inv(m$qr$qr)), colSums(m$residuals^2) / m$df.residual)))",
                setup="X <- as.matrix(d[1:10]); Y <- as.matrix(d[-(1:10)])",
            )
        },
    ),
    Workload(
        "simulate",
        40,
        lambda rng, folder: pd.DataFrame({"x": np.arange(1.0, 11)}),
        Python(
            lambda d: bh.simulate("y ~ x", d, coef=[3, 2], reps=100_000, seed=1).table(),
            lambda table: table["mean"][:3],
        ),
        {
            "R loop": R(
                "X <- cbind(1, d$x); mu <- drop(X %*% c(3, 2)); out <- matrix(0, 3, 1e5); for (i in 1:1e5) {"
                " m <- .lm.fit(X, mu + rnorm(10)); out[, i] <- c(m$coefficients, sum(m$residuals^2) / 8) };"
                " rowMeans(out)"
            )
        },
        0.01,
    ),
    Workload(
        "bootstrap",
        40,
        of(20_000, 10),
        Python(lambda d: bh.lm(formula(10), d).bootstrap(999, seed=1).se),
        {"R sandwich": R(f"sqrt(diag(vcovBS(lm({formula(10)}, d), R = 999)))", "sandwich")},
        0.08,
    ),
    Workload(
        "csv",
        2,
        lambda rng, folder: write_csv(rng, folder / "large.csv", 5_000_000, 10),
        Process(["-c", OURS_FROM_FILE.format(CSV, names(10))]),
        {"polars + polars-ds": peers.polars_ds_from_csv(10)},
    ),
    Workload(
        "csv-command",
        2,
        lambda rng, folder: write_csv(rng, folder / "large.csv", 5_000_000, 10),
        Process(
            ["-m", "betahat", "fit", CSV], lambda output: [peers.printed_coefficient(output, x) for x in names(10)]
        ),
        {"polars + polars-ds": peers.polars_ds_from_csv(10)},
        1e-3,
    ),
    Workload(
        "cold-start",
        2,
        lambda rng, folder: write_csv(rng, folder / "small.csv", 100, 3),
        Process(
            ["-c", f"import sys, betahat as bh; print(bh.lm({SMALL!r}, sys.argv[1]))"],
            lambda output: peers.printed_coefficient(output, "x1"),
        ),
        {"pandas + statsmodels": peers.statsmodels_from_csv(SMALL)},
        1e-3,
    ),
    Workload(
        "dask-lm",
        2,
        of(2_000_000, 20),
        peers.on_cluster(lambda d: bh.lm(formula(20), d).coef),
        {"dask-glm": peers.dask_glm(20, "Normal")},
        1e-4,
    ),
    Workload(
        "dask-logit",
        2,
        of(2_000_000, 20, errors="binomial"),
        peers.on_cluster(lambda d: bh.glm(formula(20), d, family="binomial").coef),
        {"dask-glm": peers.dask_glm(20, "Logistic")},
        1e-4,
    ),
]
