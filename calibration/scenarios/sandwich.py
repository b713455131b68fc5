"""Least squares with the covariances that `robust()` chooses."""

import numpy as np

import betahat as bh
from calibration.designs import autoregressive, clustered, few_treated, layout, panel, regression
from calibration.harness import LIMIT, NOT_DEFAULT, Scenario, known_limit

TITLE, ORDER = "Robust covariances", 20
NOTE = """
HC3 guards against a variance that is largest where the leverage is. If a few rows carry a coefficient and the variances
are in fact equal, its tests are too cautious, never too bold. The same holds in a small logit, or with a few rows to
each absorbed effect.

CR2's df are worked out for independent errors, and are too many where one cluster dwarfs the rest. A survey's
covariance is the textbook's, with no correction for leverage, and is too small where a few weights dominate.
With few units it is near the band's edge, and a joint test just beyond it.
"""


def judged(formula="y ~ x + z", joint=True, named=None, weights=None, **options):
    """Judge the coefficient of `x` under `robust(**options)`, beside the textbook kind that is `named`."""
    call = "`robust(" + ", ".join(f"{name}=" for name in options) + ")`"

    def judge(data):
        plain = bh.lm(formula, data, sampling_weights=weights)
        fit = plain.robust(**options)
        rows = {call if options or not weights else "`sampling_weights=`": fit.coef_columns()["p_value"][1]}
        if joint:
            mark = LIMIT if "strata" in options else ""
            rows[mark + "the same, two coefficients jointly"] = fit.test([[0, 1, 0], [0, 0, 1]]).p_value
        if named:
            rows[f'{NOT_DEFAULT}`"{named}"`'] = plain.robust(named, **options).coef_columns()["p_value"][1]
        return rows

    return judge


def unequal_variances(rng, rows=40):
    data = regression(rng, rows, skewed=True)
    return data | {"y": data["y"] * np.sqrt(data["x"])}


def unequal_cells(rng):
    data = layout(rng, (6, 10, 16, 8, 18, 12))
    return data | {"y": data["y"] * np.where(data["a"] == "p", 3, 1)}


def by_term(data):
    fit = bh.lm("y ~ a * b", data).robust()
    return {"`robust().anova()`": fit.anova().p_value["a"], "any of `pairs`": fit.means("a").pairs().p_value.min()}


def split_plot(rng):
    plot = np.repeat(np.arange(18), 4)
    return {
        "plot": plot,
        "a": plot % 3,
        "b": np.tile(np.arange(4), 18),
        "y": rng.normal(size=18)[plot] + rng.normal(size=72),
    }


def strata_tests(data):
    p_values = bh.lm("y ~ C(a) * C(b)", data).robust(cluster="plot").anova().p_value
    return {"`robust(cluster=).anova()`: whole plots": p_values["C(a)"], "the same, subplots": p_values["C(b)"]}


def two_ways(rng, g, h):
    shared = rng.normal(size=(3, g.max() + 1))[:, g] + rng.normal(size=(3, h.max() + 1))[:, h]
    return {"g": g, "h": h} | dict(zip("xzy", shared + rng.normal(size=(3, len(g))), strict=True))


def grid(size):
    return lambda rng: two_ways(rng, *np.divmod(np.arange(size * size), size))


def uneven_grid(rng):
    shares = np.geomspace(1, 10, 12)
    return two_ways(rng, *rng.choice(12, (2, 400), p=shares / shares.sum()))


def common_shocks(rng):
    data, (x, y) = panel(rng, 10, 60, 0.4), autoregressive(rng, (2, 60), 0.4)
    return data | {"x": data["x"] + x[data["t"]], "y": data["y"] + y[data["t"]]}


def survey(rng):
    data = clustered(rng, [6] * 30)
    return data | {"stratum": data["g"] // 3, "w": rng.uniform(1, 5, 180)}


def weighted_rows(rng, rows=150, spread=0.5):
    return regression(rng, rows) | {"w": rng.lognormal(0, spread, rows)}


SCENARIOS = [
    Scenario("30 rows, equal variances", lambda rng: regression(rng, 30), judged(named="HC1")),
    Scenario(
        "40 rows, a lognormal predictor that the variance rises with",
        unequal_variances,
        judged(named="HC3"),
        reps=8000,
        quick=True,
    ),
    Scenario(
        "40 rows, a lognormal predictor, equal variances",
        lambda rng: regression(rng, 40, skewed=True),
        known_limit(judged(joint=False)),
    ),
    Scenario("a 3 x 2 layout with 6 to 18 rows a cell; one level has 3 times the spread", unequal_cells, by_term),
    Scenario("10 clusters of 4 to 45 rows", clustered, judged(cluster="g", named="CR1"), quick=True),
    Scenario(
        "30 clusters, one of which holds half of the rows",
        lambda rng: clustered(rng, [145] + [5] * 29),
        known_limit(judged(joint=False, cluster="g")),
    ),
    Scenario("4 of 40 clusters treated", few_treated, judged("y ~ x", False, "CR1", cluster="g")),
    Scenario(
        "4 of 150 clusters treated", lambda rng: few_treated(rng, 150), judged("y ~ x + z", True, "CR1", cluster="g")
    ),
    Scenario("a split plot: 3 x 6 whole plots of 4 subplots", split_plot, strata_tests),
    Scenario(
        "120 units at two times, with `C(id)`",
        lambda rng: panel(rng, 120, 2, 0.5),
        judged("y ~ x + C(g)", False, cluster="g"),
    ),
    Scenario("10 by 10 crossed clusters", grid(10), judged(named="CR1", cluster=["g", "h"])),
    Scenario("12 by 12 crossed clusters, tenfold in size", uneven_grid, judged(named="CR1", cluster=["g", "h"])),
    Scenario("25 by 25 crossed clusters", grid(25), judged(cluster=["g", "h"])),
    Scenario("a series of 120, AR(1) with ρ = 0.6", lambda rng: panel(rng, 1, 120, 0.6), judged(time="t", named="HAC")),
    Scenario("a series of 60, AR(1) with ρ = 0.5", lambda rng: panel(rng, 1, 60, 0.5), judged(time="t")),
    Scenario("10 series of 60 with common shocks, ρ = 0.4", common_shocks, judged("y ~ x", False, "HAC", time="t")),
    Scenario(
        "15 independent series of 20, ρ = 0.6",
        lambda rng: panel(rng, 15, 20, 0.6),
        judged("y ~ x", False, "HAC", time="t", group="g"),
    ),
    Scenario("a survey of 150 with lognormal weights", weighted_rows, judged(weights="w")),
    Scenario(
        "a survey of 60, whose weights span a factor of 100",
        lambda rng: weighted_rows(rng, 60, 1),
        known_limit(judged(joint=False, weights="w")),
    ),
    Scenario("a survey of 30 units in 10 strata", survey, judged(weights="w", cluster="g", strata="stratum")),
]
