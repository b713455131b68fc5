"""Every function and method beside its fastest peer, through each interface, at three sizes and on awkward shapes."""

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks import peers
from benchmarks.data import formula, names, panel, regression
from benchmarks.harness import Process, Python, R, Workload

SIZES = (100, 10_000, 1_000_000)
UNFELT = 0.005
"""No one feels so many seconds, so a call on a few hundred rows may take that much longer than its peer."""
BASE = formula(4, "a")
RQ_METHOD = "if (nrow(d) > 1e5) 'pfn' else if (nrow(d) > 1e3) 'fn' else 'br'"
CROSSED = "y ~ x1 + x2 + a * b"
FIXED = formula(4, "g", "a")
UNADJUSTED = "vcov = 'iid', ssc = ssc(K.adj = FALSE)"
CLUSTERED = "cluster = ~h"


def with_se(fit):
    return fit.coef, fit.se


def without_aliased(found):
    return [part.dropna() for part in found]


def frames(change=lambda d, rng: d, p=4, **options):
    """A maker of data for any number of rows, with factors a and b and a cluster g."""

    def make(rng, n):
        frame = regression(rng, n, p, a=4, b=3, **options)
        return change(frame.assign(g=rng.permutation(np.arange(n) % max(10, n // 200))), rng)

    return make


def sized(name, n, data, ours, theirs, tolerance):
    return Workload(f"{name}, {n:,}", 1, data, ours, theirs, tolerance, UNFELT if n < 1000 else 0.0)


def job(name, make, ours, theirs, tolerance=1e-6, sizes=SIZES):
    ours = ours if isinstance(ours, (Python, Process)) else Python(ours)
    return [sized(name, n, lambda rng, folder, n=n: make(rng, n), ours, theirs, tolerance) for n in sizes]


def r_lm(text, options=""):
    return R(f"coef(summary(lm({text}, d{options})))[, 1:2]", "splines")


def shape(name, text, change=lambda d, rng: d, r_options="", tolerance=1e-6, **options):
    theirs = {"R lm": r_lm(text, r_options)}
    if "(" not in text and not options and name != "rank deficiency":  # fixest misses the dependency at 10,000 rows
        theirs["R fixest"] = R(
            f"m <- feols({text}, d, vcov = 'iid', notes = FALSE); c(coef(m), fixest::se(m))",
            "fixest",
            "setFixest_nthreads(0)",
        )
    return job(
        f"lm: {name}",
        frames(change),
        Python(lambda d: with_se(bh.lm(text, d, **options)), without_aliased),
        theirs,
        tolerance,
    )


def method(name, call, code, libraries="", text=BASE, tolerance=1e-6, sizes=SIZES, family=None, errors="normal"):
    """The fit is made beforehand on both sides. Each call gets a fit that has remembered nothing."""

    def fitted(d):
        return bh.glm(text, d, family=family) if family else bh.lm(text, d), d

    def fresh(given):
        given[0].design.remembered.clear()
        return call(*given)

    setup = f"m <- glm({text}, {family}, d)" if family else f"m <- lm({text}, d)"
    return job(
        name,
        frames(errors=errors),
        Python(fresh, prepare=fitted),
        {f"R {libraries or 'stats'}": R(code, libraries, setup)},
        tolerance,
        sizes,
    )


def glm(name, family, r_family, errors, change=lambda d, rng: d, text=BASE, link=None):
    theirs = {
        "R glm": R(f"coef(summary(glm({text}, {r_family}, d)))[, 1:2]"),
        "R fixest": R(
            f"m <- feglm({text}, d, {r_family}, vcov = 'iid', notes = FALSE); c(coef(m), fixest::se(m))",
            "fixest",
            "setFixest_nthreads(0)",
        ),
    }
    return job(
        f"glm: {name}",
        frames(change, errors=errors),
        lambda d: with_se(bh.glm(text, d, family=family, link=link)),
        theirs,
        0.05,
    )


def with_levels(d, rng):
    """A factor with a level for every 50 rows."""
    codes = rng.permutation(np.arange(len(d)) % max(10, len(d) // 50))
    return d.assign(g=pd.Categorical(codes), h=codes // 2)


def with_failing_levels(d, rng):
    d = with_levels(d, rng)
    return d.assign(y=1.0 * (rng.random(len(d)) < 0.5) * (d.g.cat.codes % 10 != 3))


def with_two_large_factors(d, rng):
    count = round(len(d) ** 0.5)
    return d.assign(**{name: pd.Categorical(rng.integers(k * count, size=len(d))) for name, k in (("g", 5), ("a", 1))})


def absorbing(name, fit, function, options, tolerance=1e-5, change=with_levels):
    return job(
        name,
        frames(change, errors="poisson"),
        Python(lambda d: with_se(fit(d)), lambda found: [part[names(4)] for part in found]),
        {"R fixest": peers.fixest(function, f"{formula(4)} | g + a, d, {options}")},
        tolerance,
    )


def from_file(suffix, ours, theirs, tolerance=1e-6):
    def make(rng, folder, n):
        frame, path = frames()(rng, n).round(5).astype({"a": str, "b": str}), folder / f"data.{suffix}"
        frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path)
        return path

    name = "command" if isinstance(ours, Process) else suffix
    return [
        sized(f"lm: {name}", n, lambda rng, folder, n=n: make(rng, folder, n), ours, theirs, tolerance) for n in SIZES
    ]


def polars_ds_on_file(reader):
    def call(path):
        import polars as pl

        return peers.polars_ds(4).call(getattr(pl, reader)(path, columns=["y", *names(4)]))

    return Python(call, peers.polars_ds(4).read)


def curve(d, rng):
    return d.assign(x1=d.x1.abs() + 0.1, y=5 * (d.x1.abs() + 0.1) / (2.1 + d.x1.abs()) + rng.normal(0, 0.3, len(d)))


def huber_loss(d):
    x, y = np.column_stack([np.ones(len(d)), d[names(4)]]), d.y.to_numpy()
    return with_se(bh.m_estimate(lambda theta, _: np.sqrt(1 + np.square(y - x @ theta)), np.zeros(5), None))


def huber_scores(solve):
    def call(d):
        x, y = np.column_stack([np.ones(len(d)), d[names(4)]]), d.y.to_numpy()
        return solve(lambda theta: x * ((r := y - x @ theta) / np.sqrt(1 + r * r))[:, None])

    return Python(call)


def by_delicatessen(psi):
    from delicatessen import MEstimator

    fit = MEstimator(lambda theta: psi(theta).T, init=[0.0] * 5)
    fit.estimate()
    return fit.theta, np.sqrt(np.diag(fit.variance))


def panels(rng, n):
    return panel(rng, n // 10, 10, 4).assign(h=lambda d: pd.Categorical(d.g % 3), v=lambda d: 1.0 + d.t)


def gls(name, cov, r_cov):
    theirs = {"R nlme": R(f"m <- gls({formula(4)}, d, {r_cov}); c(coef(m), se(m))", "nlme")}
    return job(
        f"gls: {name}", panels, lambda d: with_se(bh.gls(formula(4), d, cov=cov)), theirs, 1e-3, (100, 10_000, 200_000)
    )


def exhaustive(p):
    theirs = {"R leaps": R(f"summary(regsubsets({formula(p)}, d, nvmax = {p}))$rss", "leaps")}
    return job(f"select: {p} columns", frames(p=p), lambda d: bh.select(formula(p), d).table().rss[1:], theirs)


NUMERIC = {"polars-ds": peers.polars_ds(4), "R lm": r_lm(formula(4))}
SWEEP = [
    *job("lm: pandas", frames(), lambda d: with_se(bh.lm(formula(4), d)), NUMERIC),
    *job("lm: polars", frames(), Python(lambda d: with_se(bh.lm(formula(4), d)), prepare=peers.as_polars), NUMERIC),
    *job(
        "lm: arrays",
        frames(),
        Python(lambda d: with_se(bh.lm(*d)), prepare=lambda d: (d.y.to_numpy(), np.ascontiguousarray(d[names(4)]))),
        NUMERIC,
    ),
    *from_file(
        "csv",
        Python(lambda path: with_se(bh.lm(formula(4), path))),
        {"polars + polars-ds": polars_ds_on_file("read_csv")},
    ),
    *from_file(
        "parquet",
        Python(lambda path: with_se(bh.lm(formula(4), path))),
        {"polars + polars-ds": polars_ds_on_file("read_parquet")},
    ),
    *from_file(
        "csv",
        Process(["-m", "betahat", "fit", BASE], lambda output: peers.printed_coefficient(output, "x1")),
        {"pandas + statsmodels": peers.statsmodels_from_csv(BASE)},
        1e-3,
    ),
    *shape("interactions", "y ~ x1 * a + x2 * x3 + a * b"),
    *shape("splines", "y ~ ns(x1, df = 5) + bs(x2, df = 6) + poly(x3, 3)"),
    *shape("powers", "y ~ x1 + I(x1^2) + I(x1^3) + log(x2^2)"),
    *shape("weights", BASE, lambda d, rng: d.assign(w=rng.uniform(1, 9, len(d))), ", weights = w", weights="w"),
    *shape("missing values", BASE, lambda d, rng: d.assign(x1=d.x1.where(rng.random(len(d)) > 0.2))),
    *shape("ill conditioning", BASE, lambda d, rng: d.assign(x2=d.x1 + 1e-3 * d.x2), tolerance=1e-4),
    *shape("a close fit", BASE, lambda d, rng: d.assign(y=d.x1 + d.x2 + 1e-4 * d.y), tolerance=1e-4),
    *shape("rank deficiency", BASE, lambda d, rng: d.assign(x4=d.x1 + d.x2 / 4)),
    *job(
        "lm: 96 cells",
        frames(lambda d, rng: d.assign(k=pd.Categorical(rng.integers(8, size=len(d))))),
        Python(lambda d: (fit := bh.lm("y ~ k * a * b", d), with_se(fit)), lambda found: found[0].sigma),
        {"R lm": R("summary(lm(y ~ k * a * b, d))$sigma")},
    ),
    *absorbing("lm: many levels", lambda d: bh.lm(FIXED, d), "feols", "vcov = 'iid'"),
    *absorbing("lm: many levels, clustered", lambda d: bh.lm(FIXED, d).robust("CR1", "h"), "feols", CLUSTERED),
    *absorbing("lm: many levels, HC1", lambda d: bh.lm(FIXED, d).robust("HC1"), "feols", "vcov = 'hetero'"),
    *absorbing(
        "lm: two large factors",
        lambda d: bh.lm(f"{formula(4)} | g + a", d),
        "feols",
        "vcov = 'iid'",
        1e-4,
        with_two_large_factors,
    ),
    *absorbing("glm: many levels", lambda d: bh.glm(FIXED, d, family="poisson"), "fepois", UNADJUSTED, 1e-3),
    *absorbing(
        "glm: many levels, some separated",
        lambda d: bh.glm(FIXED, d, family="binomial"),
        "feglm",
        f"binomial(), notes = FALSE, {UNADJUSTED}",
        1e-3,
        with_failing_levels,
    ),
    *job(
        "lm: by",
        frames(lambda d, rng: d.assign(g=np.arange(len(d)) // 20, x1=d.x1 + np.arange(len(d)) // 20)),
        Python(lambda d: bh.lm("y ~ x1 + x2", d, by="g").table(), lambda table: [table.estimate, table.se]),
        {
            "R data.table": R(
                "d[, { m <- .lm.fit(cbind(1, x1, x2), y); list(m$coefficients,"
                " sqrt(diag(chol2inv(m$qr)) * sum(m$residuals^2) / 17)) },"
                " keyby = g][, 2:3]",
                "data.table",
                "setDT(d)",
            )
        },
    ),
    *job(
        "lm: restrict",
        frames(),
        Python(lambda d: bh.lm(formula(4), d, restrict="x1 + x2 = 1").coef, lambda coef: coef[["x1", "x3"]]),
        {"R lm": R("coef(summary(lm(y - x2 ~ I(x1 - x2) + x3 + x4, d)))[2:3, 1]")},
    ),
    *method("predict", lambda m, d: m.predict(d), "predict(m, d)"),
    *method(
        "predict: intervals",
        lambda m, d: m.predict(d, "prediction")["upper"],
        "predict(m, d, interval = 'prediction')[, 3]",
    ),
    *method("estimate", lambda m, d: m.estimate("x1 / x2").se, "deltaMethod(m, 'x1 / x2')$SE", "car"),
    *method(
        "test", lambda m, d: m.test("x1 = x2, x3 = 0").statistic, "linearHypothesis(m, c('x1 = x2', 'x3'))$F[2]", "car"
    ),
    *method("anova: type 1", lambda m, d: m.anova(1).sum_sq, "anova(m)[, 2]", text=CROSSED),
    *method("anova: type 2", lambda m, d: m.anova().sum_sq, "Anova(m)[, 1]", "car", CROSSED),
    *method(
        "anova: type 3",
        lambda m, d: m.anova(3).sum_sq.iloc[[0, 1, 4]],
        "Anova(m, type = 3)[c(2, 3, 6), 1]",
        "car",
        CROSSED,
    ),
    *method(
        "means: Tukey", lambda m, d: m.means("a").pairs().se, "summary(pairs(emmeans(m, ~a)))$SE", "emmeans", CROSSED
    ),
    *method(
        "means: Dunnett",
        lambda m, d: m.means("a").versus("a00000").se,
        "summary(contrast(emmeans(m, ~a), 'trt.vs.ctrl'))$SE",
        "emmeans",
        CROSSED,
    ),
    *method(
        "slopes",
        lambda m, d: m.slopes("x1", "a").table().se,
        "summary(emtrends(m, ~a, 'x1'))$SE",
        "emmeans",
        "y ~ x1 * a",
    ),
    *method("robust: HC3", lambda m, d: m.robust("HC3").se, "sqrt(diag(vcovHC(m)))", "sandwich"),
    *method(
        "robust: HAC",
        lambda m, d: m.robust(lags=4).se,
        "sqrt(diag(NeweyWest(m, lag = 4, prewhite = FALSE)))",
        "sandwich",
    ),
    *method("robust: CR1", lambda m, d: m.robust("CR1", "g").se, "sqrt(diag(vcovCL(m, d$g)))", "sandwich"),
    *method(
        "robust: CR2",
        lambda m, d: m.robust("CR2", "g").se,
        "sqrt(diag(vcovCL(m, d$g, 'HC2')))",
        "sandwich",
        sizes=SIZES[:2],
    ),
    *method(
        "influence",
        lambda m, d: m.influence().cooks_d,
        "i <- lm.influence(m, FALSE); list(rstandard(m, i), rstudent(m, i), dffits(m, i)); cooks.distance(m, i)",
    ),
    *method("dfbetas", lambda m, d: m.dfbetas().x1, "dfbetas(m)[, 2]"),
    *method("vif", lambda m, d: m.vif().gvif, "vif(m)[, 1]", "car"),
    *method(
        "diagnose",
        lambda m, d: m.diagnose().statistic.iloc[[0, 2, 3, 4]],
        "sapply(list(bptest(m), dwtest(m, exact = nrow(d) <= 500), bgtest(m), resettest(m)), function(t) t$statistic)",
        "lmtest",
        sizes=SIZES[:2],
    ),
    *method(
        "bootstrap: pairs",
        lambda m, d: m.bootstrap(399, seed=1).se,
        "sqrt(diag(vcovBS(m, R = 399)))",
        "sandwich",
        tolerance=0.15,
        sizes=SIZES[:2],
    ),
    *method(
        "bootstrap: wild",
        lambda m, d: m.bootstrap(399, "wild", "g", 1).se,
        "sqrt(diag(vcovBS(m, d$g, 399, type = 'wild')))",
        "sandwich",
        tolerance=0.15,
        sizes=SIZES[:2],
    ),
    *gls("AR(1)", bh.AR1(time="t", group="g"), "corAR1(form = ~t | g)"),
    *gls("exchangeable", bh.Exchangeable("g"), "corCompSymm(form = ~1 | g)"),
    *gls("group variances", bh.GroupVariances("h"), "weights = varIdent(form = ~1 | h)"),
    *gls("power variance", bh.PowerVariance("v"), "weights = varPower(form = ~v)"),
    *exhaustive(15),
    *exhaustive(20),
    *job(
        "select: stepwise",
        frames(),
        lambda d: bh.select(CROSSED, d, method="backward", criterion="aic").best.aic,
        {"R step": R(f"AIC(step(lm({CROSSED}, d), trace = 0))")},
    ),
    *job(
        "manova",
        frames(),
        lambda d: bh.lm("cbind(y, x1, x2) ~ x3 + a + b", d).manova(type=1).statistic,
        {"R manova": R("summary(manova(cbind(y, x1, x2) ~ x3 + a + b, d))$stats[1:3, 3]")},
    ),
    *job(
        "boxcox",
        frames(errors="positive"),
        lambda d: bh.boxcox(BASE, d).lmbda,
        {"R car": R(f"powerTransform({BASE}, d)$lambda", "car")},
        1e-3,
    ),
    *job(
        "ridge",
        frames(),
        lambda d: bh.ridge(BASE, d, penalty=3).coef,
        {"R MASS": R(f"coef(lm.ridge({BASE}, d, lambda = 3))", "MASS")},
    ),
    *glm("logit", "binomial", "binomial()", "binomial"),
    *glm(
        "rare events",
        "binomial",
        "binomial()",
        "binomial",
        lambda d, rng: d.assign(y=d.y * (rng.random(len(d)) < 2 / len(d) ** 0.4)),
        formula(4),
    ),
    *job(
        "glm: a separated level",
        frames(lambda d, rng: d.assign(y=d.y * (d.a.cat.codes != 2)), errors="binomial"),
        Python(lambda d: with_se(bh.glm(BASE, d, family="binomial")), lambda found: [v[names(4)] for v in found]),
        {"R glm": R(f"coef(summary(glm({BASE}, binomial, d)))[2:5, 1:2]")},
        1e-3,
    ),
    *glm("probit", "binomial", "binomial('probit')", "binomial", link="probit"),
    *glm("Poisson", "poisson", "poisson()", "poisson", text=CROSSED),
    *glm("gamma", "gamma", "Gamma('log')", "positive", link="log"),
    *job(
        "glm: negative binomial",
        frames(lambda d, rng: d.assign(y=1.0 * rng.negative_binomial(2, 2 / (3 + d.y))), errors="poisson"),
        lambda d: bh.glm(BASE, d, family="negative_binomial").coef,
        {
            "R MASS": R(f"coef(summary(glm.nb({BASE}, d)))[, 1]", "MASS"),
            "R fixest": R(f"coef(fenegbin({BASE}, d))", "fixest"),
        },
        1e-2,
    ),
    *method(
        "glm: anova",
        lambda m, d: m.anova().deviance[:-1],
        "Anova(m)[, 1]",
        "car",
        family="binomial",
        errors="binomial",
        tolerance=1e-4,
    ),
    *method(
        "glm: profile",
        lambda m, d: m.profile_intervals().lower,
        "suppressMessages(confint(m))[, 1]",
        family="binomial",
        errors="binomial",
        tolerance=0.01,
        sizes=SIZES[:2],
    ),
    *job(
        "rq",
        frames(errors="t"),
        lambda d: bh.rq(BASE, d, tau=0.83).coef,
        {
            "R quantreg": R(
                f"coef(rq({BASE}, 0.83, d, method = {RQ_METHOD}))",
                "quantreg",
            )
        },
        1e-2,
    ),
    *job(
        "rq: nine quantiles",
        frames(errors="t"),
        lambda d: bh.rq(formula(4), d, tau=np.arange(1, 10) / 10.1).coef,
        {"R quantreg": R(f"coef(rq({formula(4)}, 1:9 / 10.1, d, method = {RQ_METHOD}))", "quantreg")},
        1e-2,
        SIZES[:2],
    ),
    *job(
        "rq: many levels",
        frames(with_levels, errors="t"),
        Python(lambda d: bh.rq(FIXED, d, tau=0.43).coef, lambda coef: coef[names(4)]),
        {"R quantreg": R(f"coef(rq({FIXED}, 0.43, d, method = if (nrow(d) > 1e3) 'sfn' else 'br'))[2:5]", "quantreg")},
        1e-2,
        SIZES[:2],
    ),
    *job(
        "rq: standard errors",
        frames(errors="t"),
        lambda d: bh.rq(formula(4), d, tau=0.3).se,
        {
            "R quantreg": R(
                f"coef(summary(rq({formula(4)}, 0.3, d, method = {RQ_METHOD}), se = 'nid'))[, 2]",
                "quantreg",
            )
        },
        1e-2,
    ),
    *job(
        "rlm: Huber",
        frames(errors="t"),
        lambda d: with_se(bh.rlm(BASE, d)),
        {"R MASS": R(f"coef(summary(rlm({BASE}, d)))[, 1:2]", "MASS")},
        1e-2,
    ),
    *job(
        "rlm: MM",
        frames(errors="t"),
        lambda d: bh.rlm(formula(4), d, method="mm").coef,
        {"R MASS": R(f"coef(summary(rlm({formula(4)}, d, method = 'MM')))[, 1]", "MASS")},
        0.02,
        SIZES[:2],
    ),
    *job(
        "nls",
        frames(curve),
        lambda d: with_se(bh.nls("y ~ k * x1 / (h + x1)", d, start={"k": 3, "h": 1})),
        {"R nls": R("coef(summary(nls(y ~ k * x1 / (h + x1), d, list(k = 3, h = 1))))[, 1:2]")},
        1e-3,
    ),
    *job(
        "z_estimate",
        frames(),
        huber_scores(lambda psi: with_se(bh.z_estimate(lambda theta, _: psi(theta), np.zeros(5), None))),
        {"delicatessen": huber_scores(by_delicatessen)},
        1e-3,
    ),
    *job(
        "m_estimate",
        frames(),
        Python(huber_loss, lambda found: found[0]),
        {
            "R optim": R(
                "optim(rep(0, 5), function(b) mean(sqrt(1 + (d$y - X %*% b)^2)),"
                " method = 'BFGS', hessian = TRUE, control = list(reltol = 1e-12))$par",
                setup="X <- cbind(1, as.matrix(d[2:5]))",
            )
        },
        1e-2,
    ),
    *job(
        "simulate: F under a wrong model",
        frames(),
        Python(
            lambda d: bh.simulate(
                "y ~ x1 + x2", d, coef=[1, 0, 1], fit="y ~ x1", hypothesis="x1 = 0", reps=500, seed=1
            ).table(),
            lambda table: table["mean"].iloc[-1],
        ),
        {
            "R loop": R(
                "mean(replicate(500, {m <- .lm.fit(X, 1 + d$x2 + rnorm(nrow(X)));"
                " m$effects[2]^2 / sum(m$residuals^2) * (nrow(X) - 2)}))",
                setup="X <- cbind(1, d$x1)",
            )
        },
        0.25,
        SIZES[:2],
    ),
    *job(
        "simulate: logit",
        frames(),
        Python(
            lambda d: bh.simulate("y ~ x1", d, coef=[-1, 0.4], family="binomial", reps=200, seed=1).table(),
            lambda table: table["mean"],
        ),
        {
            "R loop": R(
                "rowMeans(replicate(200, glm.fit(X, rbinom(nrow(X), 1, mu), family = binomial())$coefficients))",
                setup="X <- cbind(1, d$x1); mu <- plogis(X %*% c(-1, 0.4))",
            )
        },
        0.15,
        SIZES[:2],
    ),
]
