"""Least squares and generalised linear models with absorbed effects."""

import numpy as np

import betahat as bh
from calibration.harness import NOT_DEFAULT, Scenario, misses

TITLE, ORDER = "Absorbed effects", 30
NOTE = """
In the binomial designs, the tests and limits are [corrected](panels.md#few-rows-to-each-effect) for the bias of the
estimates.
"""


def panel(rng, units, periods, rho=0.0):
    """x is correlated with the units' effects, and both x and the errors are AR(1) within a unit."""
    x, errors = rng.normal(size=(2, units, periods))
    for t in range(1, periods):
        x[:, t], errors[:, t] = (rho * v[:, t - 1] + np.sqrt(1 - rho**2) * v[:, t] for v in (x, errors))
    unit, period = np.indices((units, periods)).reshape(2, -1)
    effects = rng.normal(size=units)[unit] / 2 + rng.normal(size=periods)[period] / 2
    return {"unit": unit, "period": period, "x": x.ravel() + effects, "effects": effects, "y": effects + errors.ravel()}


def in_sets(rng):
    """Ten connected sets, where counting one redundant level would misstate the df by half."""
    data = panel(rng, 30, 2)
    return data | {"period": data["period"] + 2 * (data["unit"] % 10)}


def classical(data):
    fit = bh.lm("y ~ x | unit + period", data)
    limits = fit.predict({name: data[name][:1] for name in ("x", "unit", "period")}, "confidence").iloc[0]
    return {
        "`lm`: a coefficient": fit.table().p_value["x"],
        "confidence interval of a prediction": misses(limits, data["effects"][0]),
    }


def unequal_variances(rng):
    data = panel(rng, 40, 4)
    return data | {"y": data["effects"] + (data["y"] - data["effects"]) * (0.5 + np.abs(data["x"]))}


def event(units, treated):
    def generate(rng):
        data = panel(rng, units, 6, 0.7)
        return data | {"treat": 1.0 * (data["unit"] < treated)}

    return generate


def event_study(data):
    fit = bh.lm("y ~ i(period, treat, ref=3) | unit + period", data).robust(cluster="unit")
    leads = "period[0]:treat = period[1]:treat = period[2]:treat = 0"
    return {
        "`robust(cluster=)`: one period's effect": fit.table().p_value["period[5]:treat"],
        "`robust(cluster=)`: `test` of the three earlier periods": fit.test(leads).p_value,
    }


def clustered(formula, label="", **options):
    def judge(data):
        fit = (bh.glm if options else bh.lm)(formula, data, **options).robust(cluster="unit")
        return {f"{label}`robust(cluster=)`": fit.table().p_value["x"]}

    return judge


def counts(rng, dispersed=False):
    data = panel(rng, 40, 5, 0.5)
    return data | {"y": rng.poisson(np.exp(data["y" if dispersed else "effects"] - 0.5))}


def skewed(rng):
    data = panel(rng, 40, 4)
    mean = np.exp(data["effects"] + 1.5)
    return data | {"y": rng.negative_binomial(2, 2 / (2 + mean)), "amount": rng.gamma(3, mean / 3)}


def with_own_variance(data):
    counted = bh.glm("y ~ x | unit + period", data, family="negative_binomial")
    measured = bh.glm("amount ~ x | unit + period", data, family="gamma", link="log")
    return {
        "`glm`: negative binomial": counted.table().p_value["x"],
        "its `anova`": counted.anova().p_value["x"],
        "`glm`: gamma": measured.table().p_value["x"],
    }


def choices(units, periods, link="logit"):
    """x has an effect, and z has none."""
    effect = 1.0 if link == "logit" else 0.6

    def generate(rng):
        data = panel(rng, units, periods)
        errors = (rng.logistic if link == "logit" else rng.normal)(size=units * periods)
        return data | {"y": 1 * (errors < data["effects"] + effect * data["x"]), "z": rng.normal(size=len(errors))}

    def judge(data):
        fit = bh.glm("y ~ x + z | unit + period", data, family="binomial", link=link)
        table, robust = fit.table(), fit.robust(cluster="unit").table()
        return {
            "`glm`: a coefficient of 0": table.p_value["z"],
            "the interval of a real effect": misses(table.loc["x"], effect),
            "the same after `robust(cluster=)`": misses(robust.loc["x"], effect),
            "its `profile_intervals`": misses(fit.profile_intervals().loc["x"], effect),
            "`anova`": fit.anova().p_value["z"],
            f"{NOT_DEFAULT}estimate ± 1.96 se": bool(abs(fit.coef["x"] - effect) > 1.96 * fit.se["x"]),
        }

    return Scenario(f"a {link} of {units:,} units with {periods} rows each", generate, judge, 1000)


def poisson(data):
    return {"`glm`: poisson": bh.glm("y ~ x | unit + period", data, family="poisson").table().p_value["x"]}


SCENARIOS = [
    Scenario("30 units seen twice, in 10 connected sets", in_sets, classical, 1000),
    Scenario(
        "40 units, 4 periods, a variance that grows with x",
        unequal_variances,
        lambda data: {"`robust()`": bh.lm("y ~ x | unit + period", data).robust().table().p_value["x"]},
        1000,
    ),
    Scenario("an event study: 20 units, 6 treated, AR(1) errors", event(20, 6), event_study, 1000),
    Scenario(
        "150 units with their own trends, 5 periods, AR(1) errors",
        lambda rng: panel(rng, 150, 5, 0.7),
        clustered("y ~ x | unit[period] + period"),
        1000,
    ),
    Scenario("40 units, 5 periods, small Poisson counts", counts, poisson, 1000),
    Scenario(
        "40 units, 5 periods, overdispersed and correlated counts",
        lambda rng: counts(rng, True),
        clustered("y ~ x | unit + period", "`glm`: poisson, ", family="poisson"),
        1000,
    ),
    Scenario("40 units, 4 periods, skewed responses", skewed, with_own_variance, 1000),
    choices(100, 3),
    choices(1000, 2),
    choices(30, 20),
    choices(200, 5, "probit"),
]
