"""Generalised linear mixed models."""

import zlib

import numpy as np
from scipy import special

import betahat as bh
from calibration.harness import LIMIT, Scenario, misses

TITLE, ORDER = "Generalised linear mixed models", 55
NOTE = """
The z tests take the variances as well estimated. That holds for a predictor that varies within the levels. For one that
varies only between them, it needs about 30 levels. With fewer, the summary says so and points to `bootstrap`, which has
99 resamples here.
"""


def levels(sizes, family):
    """`x` varies within the levels of `g`, and `t` only between them."""
    g = np.repeat(np.arange(len(sizes)), sizes)

    def generate(rng):
        eta = 0.8 * rng.normal(size=len(sizes))[g]
        y = rng.poisson(np.exp(0.5 + eta)) if family == "poisson" else rng.binomial(1, special.expit(eta - 0.5))
        return {"g": g, "x": rng.normal(size=len(g)), "t": g % 2, "y": y}

    return generate


def judged(family, few=False):
    def judge(data):
        p_value = bh.glmer("y ~ x + t + (1 | g)", data, family=family).coef_columns()["p_value"]
        return {"z test, within levels": p_value[1], LIMIT * few + "z test, between levels": p_value[2]}

    return judge


def resampled(data):
    fit = bh.glmer("y ~ x + t + (1 | g)", data, family="poisson")
    return {"`bootstrap`, between levels": fit.bootstrap(99, seed=zlib.crc32(data["y"].tobytes())).table().p_value["t"]}


def overdispersed(rng):
    g = np.arange(200) // 5
    mean = np.exp(1.5 + 0.6 * rng.normal(size=40)[g])
    return {"g": g, "a": np.resize(list("pqr"), 200), "y": rng.negative_binomial(3, 3 / (3 + mean))}


def with_theta(data):
    fit = bh.glmer("y ~ a + (1 | g)", data, family="negative_binomial")
    return {"`anova`": fit.anova().p_value["a"], "`variance_intervals`": misses(fit.variance_intervals().iloc[0], 0.36)}


def no_variance(rng):
    return {"g": np.arange(240) // 6, "x": rng.normal(size=240), "y": rng.poisson(2, 240)}


def variance_test(data):
    plain, mixed = bh.glm("y ~ x", data, family="poisson"), bh.glmer("y ~ x + (1 | g)", data, family="poisson")
    return {"`compare` with the `glm`": bh.compare(plain, mixed).p_value}


SCENARIOS = [
    Scenario("binary, 40 levels of 3 to 12 rows", levels(3 + np.arange(40) % 10, "binomial"), judged("binomial"), 1000),
    Scenario("counts, 40 levels of 2 to 6 rows", levels(2 + np.arange(40) % 5, "poisson"), judged("poisson"), 1000),
    Scenario("counts, 10 levels of 8 rows", levels([8] * 10, "poisson"), judged("poisson", few=True), 1000),
    Scenario("the same counts", levels([8] * 10, "poisson"), resampled, 600, slow=True),
    Scenario("negative binomial, 40 levels of 5 rows", overdispersed, with_theta, 1000),
    Scenario("counts, 40 levels that do not differ", no_variance, variance_test, 1000),
]
