"""Generalised linear models."""

import numpy as np
from scipy.special import expit

import betahat as bh
from calibration.designs import clustered, layout, regression
from calibration.harness import LIMIT, Scenario, misses

TITLE, ORDER = "Generalised linear models", 50
NOTE = """
The negative binomial's θ is estimated by maximum likelihood, which understates the dispersion where there are few rows
for each coefficient. `anova` and `compare` allow for that, and the coefficients' t tests do not.

A logit with a coefficient for every few rows is biased. Its summary says so, and points to
[absorbing](panels.md#few-rows-to-each-effect) the factor, which corrects the tests.
"""

RESPONSES = {
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta - 1.5)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "quasipoisson": lambda rng, eta: rng.negative_binomial(np.exp(eta + 1) / 2, 1 / 3),
    "negative_binomial": lambda rng, eta: rng.negative_binomial(2, 2 / (2 + np.exp(eta + 0.5))),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
    "inverse_gaussian": lambda rng, eta: rng.wald(np.exp(eta), 20),
}


def of_family(family, times=1):
    def generate(rng):
        data = layout(rng, times * np.array([3, 5, 8, 4, 9, 6]))
        return data | {"y": RESPONSES[family](rng, 1 + 0.4 * data["z"])}

    def judge(data):
        link = "log" if family in ("gamma", "inverse_gaussian") else None
        fit = bh.glm("y ~ x + z + a", data, family=family, link=link)
        rows = {"a coefficient": fit.coef_columns()["p_value"][1], "`anova`": fit.anova().p_value["a"]}
        if family == "negative_binomial":
            rows["`compare`"] = bh.compare(bh.glm("y ~ x + z", data, family=family), fit).p_value
        return rows

    return Scenario(f"`{family}`, {35 * times} rows in unequal groups", generate, judge)


def few_counts(rng):
    return regression(rng, 20, skewed=True) | {"y": rng.poisson(2, 20)}


def profile(data):
    limits = bh.glm("y ~ x", data, family="poisson").profile_intervals().loc["x"]
    return {"`profile_intervals`": not limits["lower"] <= 0 <= limits["upper"]}


def binary(rng):
    data = regression(rng, 80)
    return data | {"y": rng.binomial(1, expit(data["z"] - 0.5))}


def logits(data):
    fit = bh.glm("y ~ x + z", data, family="binomial")
    return {
        "the interval of a real effect": misses(fit.table().loc["z"], 1),
        "confidence interval of a prediction": misses(fit.predict({"x": 0, "z": 1}, "confidence").iloc[0], expit(0.5)),
        "`firth=True`": bh.glm("y ~ x + z", data, family="binomial", firth=True).table().p_value["x"],
        '`link="probit"`': bh.glm("y ~ x + z", data, family="binomial", link="probit").table().p_value["x"],
    }


def overdispersed(rng):
    return regression(rng, 60) | {"y": rng.negative_binomial(2, 0.3, 60)}


def binary_clusters(rng):
    data = clustered(rng, [5, 10, 15, 30] * 4)
    return data | {"y": 1 * (data["y"] > 0), "w": rng.lognormal(8, 0.5, 240), "free": rng.binomial(1, 0.3, 240)}


def robust_logits(data):
    return {
        "logit, `robust(cluster=)`": bh.glm("y ~ x", data, family="binomial").robust(cluster="g").table().p_value["x"],
        "logit of independent rows, `sampling_weights=`": (
            bh.glm("free ~ x", data, family="binomial", sampling_weights="w").table().p_value["x"]
        ),
    }


def short_units(rng):
    g, x = np.arange(300) // 3, rng.normal(size=300)
    return {"g": g, "x": x, "y": rng.binomial(1, expit(rng.normal(size=100)[g]))}


def with_dummies(data):
    return {f"{LIMIT}a coefficient": bh.glm("y ~ x + C(g)", data, family="binomial").table().p_value["x"]}


SCENARIOS = [
    of_family("binomial", 2),
    of_family("poisson"),
    of_family("quasipoisson"),
    of_family("negative_binomial", 2),
    of_family("negative_binomial", 1),
    of_family("gamma"),
    of_family("inverse_gaussian"),
    Scenario("a logit on 80 rows", binary, logits),
    Scenario("a logit of 100 units with 3 rows each, with `C(id)`", short_units, with_dummies, 1000),
    Scenario("20 Poisson counts of mean 2, a skewed predictor", few_counts, profile, reps=1000),
    Scenario(
        "60 overdispersed counts",
        overdispersed,
        lambda data: {"Poisson, `robust()`": bh.glm("y ~ x", data, family="poisson").robust().table().p_value["x"]},
    ),
    Scenario("240 binary rows in 16 unequal clusters", binary_clusters, robust_logits),
]
