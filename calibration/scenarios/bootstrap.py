"""The bootstrap's default tables and tests."""

import zlib
from functools import partial

import numpy as np
from scipy.special import expit

import betahat as bh
from calibration.designs import clustered, few_treated, panel, regression
from calibration.harness import NOT_DEFAULT, Scenario, misses
from calibration.scenarios.estimators import assay, saturation_curve
from calibration.scenarios.iv import draw as instrumented

TITLE, ORDER = "The bootstrap", 70
NOTE = """
The bootstraps have 399 resamples down to that of `gls`, and 199 below it. The wild test is the textbook's, on
the HC1 statistic. It comes nearest to the band's edge where a few rows of high leverage have the largest variances.
"""


def seed_of(data):
    """It follows the data, so that the replications do not share their resamples."""
    return zlib.crc32(data["y"].tobytes())


def resampled(data, kind, cluster=None):
    return bh.lm("y ~ x", data).bootstrap(399, kind, cluster, seed_of(data))


def rows(*kinds):
    return lambda data: {f'`kind="{kind}"`': resampled(data, kind).table().p_value["x"] for kind in kinds}


def skewed_errors(rng):
    return regression(rng, 25) | {"y": rng.exponential(size=25)}


def unequal_variances(rng):
    data = regression(rng, 40, skewed=True)
    return data | {"y": data["y"] * data["x"] ** 0.5}


def clusters(data):
    wild = resampled(data, "wild", "g")
    return {
        '`kind="wild"`': wild.table().p_value["x"],
        '`kind="pairs"`': resampled(data, "pairs", "g").table().p_value["x"],
        f"{NOT_DEFAULT}wild percentiles": wild.table(method="percentile").p_value["x"],
    }


def of_model(fit, *kinds, name="x", truth=0.0, cluster=None, resamples=199):
    """Judge the interval of one coefficient under each kind of resampling."""

    def judge(data):
        fitted, seed = fit(data), seed_of(data)
        tables = {kind: fitted.bootstrap(resamples, kind, cluster, seed).table() for kind in kinds}
        return {f'`kind="{kind}"`': misses(table.loc[name], truth) for kind, table in tables.items()}

    return judge


def binary(rng):
    data = regression(rng, 70)
    return data | {"y": rng.binomial(1, expit(data["x"] - 0.5))}


def counts(rng):
    data = regression(rng, 35)
    return data | {"y": rng.negative_binomial(2, 2 / (2 + np.exp(1.5 + 0.4 * data["z"])))}


def heavy_tails(rng):
    return regression(rng, 40) | {"y": rng.standard_t(3, 40)}


def arms(rng):
    data = clustered(rng)
    return data | {"x": data["g"] % 2}


def short_choices(rng):
    data = panel(rng, 100, 3, 0.0)
    return data | {"y": rng.binomial(1, expit(data["x"] + rng.normal(size=100)[data["g"]]))}


OTHER_MODELS = {
    "a logit on 70 rows": (binary, of_model(lambda d: bh.glm("y ~ x + z", d, family="binomial"), "pairs", truth=1.0)),
    "a Poisson fit to 35 overdispersed counts": (
        counts,
        of_model(lambda d: bh.glm("y ~ x + z", d, family="poisson"), "pairs"),
    ),
    "`rq` on 40 rows, errors from t(3)": (heavy_tails, of_model(lambda d: bh.rq("y ~ x + z", d), "pairs")),
    "`rlm` on 40 rows, errors from t(3)": (
        heavy_tails,
        of_model(lambda d: bh.rlm("y ~ x + z", d), "pairs", "residual", "wild"),
    ),
    "`nls`: a saturation curve through 12 rows": (
        assay,
        of_model(saturation_curve, "pairs", "residual", "wild", name="half", truth=0.065),
    ),
    "`iv` on 100 rows, 3 instruments, F = 60, ρ = 0.5": (
        partial(instrumented, rows=100, instruments=3, f=60, rho=0.5),
        of_model(lambda d: bh.iv("y ~ w | x ~ z1 + z2 + z3", d), "pairs"),
    ),
    "`lmer` on 10 groups of 4 to 45 rows, between them": (
        arms,
        of_model(lambda d: bh.lmer("y ~ x + (1 | g)", d), "parametric"),
    ),
    "absorbed effects of 20 units at 5 times, by unit": (
        lambda rng: panel(rng, 20, 5, 0.6),
        of_model(lambda d: bh.lm("y ~ x | g + t", d), "pairs", "wild", cluster="g"),
    ),
    "an absorbed logit of 100 units with 3 rows each, by unit": (
        short_choices,
        of_model(lambda d: bh.glm("y ~ x | g", d, family="binomial"), "pairs", truth=1.0, cluster="g"),
    ),
}

SCENARIOS = [
    Scenario("25 rows, exponential errors", skewed_errors, rows("pairs", "residual", "wild")),
    Scenario(
        "40 rows, a lognormal predictor that the variance rises with", unequal_variances, rows("pairs", "wild"), 4000
    ),
    Scenario("10 clusters of 4 to 45 rows", clustered, clusters),
    Scenario("40 clusters, of which 4 are treated", few_treated, clusters, reps=1000),
    Scenario(
        "`gls` on an AR(1) series of 40 rows, ρ = 0.6",
        lambda rng: panel(rng, 1, 40, 0.6),
        of_model(lambda d: bh.gls("y ~ x", d, cov=bh.AR1()), "residual", resamples=399),
    ),
    *(Scenario(design, *pair, reps=1000, slow=True) for design, pair in OTHER_MODELS.items()),
]
