"""The bootstrap's default tables and tests."""

import betahat as bh
from calibration.designs import clustered, regression
from calibration.harness import LIMIT, NOT_DEFAULT, Scenario

TITLE, ORDER = "The bootstrap", 70
NOTE = (
    "Each bootstrap has 399 resamples. The wild test is the textbook's, on the HC1 statistic, which is a bit liberal "
    "where a few rows of high leverage also have the largest variances. There `robust()` or pairs do better."
)


def resampled(data, kind, cluster=None):
    # The seed follows the data, so that the replications do not share their resamples.
    return bh.lm("y ~ x", data).bootstrap(399, kind, cluster, seed=int(abs(data["y"][0]) * 1e9))


def rows(*kinds):
    return lambda data: {f'`kind="{kind}"`': resampled(data, kind).table().p_value["x"] for kind in kinds}


def skewed_errors(rng):
    return regression(rng, 25) | {"y": rng.exponential(size=25)}


def unequal_variances(rng):
    data = regression(rng, 40, skewed=True)
    return data | {"y": data["y"] * data["x"] ** 0.5}


def leverage(data):
    return rows("pairs")(data) | {f"{LIMIT}{label}": p_value for label, p_value in rows("wild")(data).items()}


def clusters(data):
    wild = resampled(data, "wild", "g")
    return {
        '`kind="wild"`': wild.table().p_value["x"],
        '`kind="pairs"`': resampled(data, "pairs", "g").table().p_value["x"],
        f"{NOT_DEFAULT}wild percentiles": wild.table(method="percentile").p_value["x"],
    }


def few_treated(rng):
    data = clustered(rng, [8] * 40)
    return data | {"x": 1.0 * (data["g"] < 4)}


SCENARIOS = [
    Scenario("25 rows, exponential errors", skewed_errors, rows("pairs", "residual", "wild")),
    Scenario("40 rows, a lognormal predictor that the variance rises with", unequal_variances, leverage),
    Scenario("10 clusters of 4 to 45 rows", clustered, clusters),
    Scenario("40 clusters, of which 4 are treated", few_treated, clusters, reps=1000),
]
