"""The checks of a linear model's assumptions, where those hold."""

import numpy as np

import betahat as bh
from calibration.designs import regression
from calibration.harness import Scenario

TITLE, ORDER = "Checks of the assumptions", 75


def checks(formula):
    def judge(data):
        return {f"`{name}`": p_value for name, p_value in bh.lm(formula, data).diagnose().p_value.dropna().items()}

    return judge


def blocks(rng):
    return {"block": np.repeat(np.arange(8), 4), "a": np.tile(list("pqrs"), 8), "y": rng.normal(size=32)}


SCENARIOS = [
    Scenario("4 treatments in 8 blocks", blocks, checks("y ~ a + C(block)"), reps=1000),
    Scenario("80 rows, a skewed predictor", lambda rng: regression(rng, 80, skewed=True), checks("y ~ x + z")),
]
