"""Marginal effects, ratios, smeared means, and the joint tests and contrasts of marginal means."""

import numpy as np
from scipy.special import expit

import betahat as bh
from calibration.designs import layout, regression
from calibration.harness import Scenario, misses

TITLE, ORDER = "Marginal effects, ratios and comparisons of means", 60


def binary(rng):
    data = regression(rng, 100) | {"d": 1 * (np.arange(100) < 35)}
    return data | {"y": 1 * (rng.random(100) < expit(0.7 * data["x"] + 0.8 * data["d"] - 0.5))}


def logit(data):
    fit, untreated = bh.glm("y ~ x + z + d", data, family="binomial"), 0.7 * data["x"] - 0.5
    effects, chances = fit.marginal_effects(), expit(untreated + 0.8 * data["d"])
    return {
        "`marginal_effects`: a derivative of 0": effects.p_value["z"],
        "`marginal_effects`: a derivative's interval": misses(effects.loc["x"], 0.7 * np.mean(chances * (1 - chances))),
        "`marginal_effects`: a difference's interval": misses(
            effects.loc["d"], np.mean(expit(untreated + 0.8) - expit(untreated))
        ),
        '`estimate("exp(x)")`: its test': fit.estimate("exp(z)").p_value.iloc[0],
        "`table(ratio=True)`: an interval": misses(fit.table(ratio=True).loc["x"], np.exp(0.7)),
    }


def counts(rng):
    data = regression(rng, 40, skewed=True)
    return data | {"y": rng.poisson(2 * data["x"] ** 0.4)}


def poisson(data):
    effects = bh.glm("y ~ log(x) + z", data, family="poisson").marginal_effects()
    return {
        "`marginal_effects`: a derivative of 0": effects.p_value["z"],
        "`marginal_effects` through `log(x)`: its interval": misses(effects.loc["x"], np.mean(0.8 * data["x"] ** -0.6)),
    }


def smearing(data):
    fit = bh.lm("log(y) ~ x", data | {"y": np.exp(0.7 * data["y"])})
    mean = fit.predict({"x": 0.5}, "confidence", scale="mean").iloc[0]
    return {'`predict(scale="mean")`: its interval': misses(mean, np.exp(0.7**2 / 2))}


def comparisons(data):
    fit = bh.lm("y ~ a * b + x", data)
    letters = fit.means("a").letters()["letters"]
    return {
        "`Means.test`, within a level": fit.means("a", by="b").test().p_value["u"],
        '`contrast("poly")`': fit.means("a").contrast("poly").p_value["linear"],
        "`letters` sets some means apart": not all("a" in own for own in letters),
    }


SCENARIOS = [
    Scenario("a logit on 100 rows", binary, logit),
    Scenario("40 Poisson counts, a skewed predictor", counts, poisson),
    Scenario("40 rows, a lognormal response", lambda rng: regression(rng, 40), smearing),
    Scenario("a 3 x 2 layout with 3 to 9 rows a cell, and a covariate", layout, comparisons),
]
