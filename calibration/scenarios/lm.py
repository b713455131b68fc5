"""Least squares with its classical covariance."""

import numpy as np

import betahat as bh
from calibration.designs import layout, regression
from calibration.harness import Scenario, misses

TITLE, ORDER = "Least squares, ANOVA and means", 10


def small(data):
    fit = bh.lm("y ~ x + z", {name: column[1:] for name, column in data.items()})
    new = {name: data[name][0] for name in "xz"}
    return {
        "`lm`: a coefficient": fit.table().p_value["x"],
        "`f_test`": fit.f_test.p_value,
        "`confidence_region`": not fit.confidence_region("x, z").contains([0, 0]),
        "confidence interval of a prediction": misses(fit.predict(new, "confidence").iloc[0]),
        "prediction interval": misses(fit.predict(new, "prediction").iloc[0], data["y"][0]),
        "`sigma2_interval`": misses(fit.sigma2_interval(), 1),
    }


def skewed_errors(rng):
    return regression(rng, 20) | {"y": rng.exponential(size=20)}


def weighted(rng):
    data, weights = regression(rng, 15), rng.lognormal(size=15)
    return data | {"w": weights, "y": data["x"] + data["y"] / np.sqrt(weights)}


def restricted(data):
    fit = bh.lm("y ~ x + z", data, weights="w", restrict="x + z = 1")
    return {"`lm(weights=, restrict=)`": fit.table().p_value["z"]}


def unbalanced(data):
    fit = bh.lm("y ~ a * b + x", data)
    means = fit.means("a")
    return {
        "`anova`, type 2": fit.anova().p_value["a"],
        "`anova`, type 3": fit.anova(3).p_value["a"],
        "a marginal mean": misses(means.table().iloc[0]),
        "any of `pairs` (Tukey)": means.pairs().p_value.min(),
        "any of `versus` (Dunnett)": means.versus("p").p_value.min(),
    }


SCENARIOS = [
    Scenario("12 rows, a skewed predictor", lambda rng: regression(rng, 13, skewed=True), small),
    Scenario(
        "20 rows, exponential errors",
        skewed_errors,
        lambda data: {"`lm`: a coefficient": bh.lm("y ~ x + z", data).table().p_value["x"]},
        quick=True,
    ),
    Scenario("15 rows of known, unequal variances", weighted, restricted),
    Scenario("a 3 x 2 layout with 3 to 9 rows a cell, and a covariate", layout, unbalanced),
]
