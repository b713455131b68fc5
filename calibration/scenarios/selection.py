"""Inference after a search, Box-Cox and MANOVA."""

import numpy as np

import betahat as bh
from calibration.designs import layout
from calibration.harness import NOT_DEFAULT, Scenario, misses

TITLE, ORDER = "Selection, Box-Cox and MANOVA", 80
NOTE = (
    "After `select`, the rate is among data sets in which the search keeps a term that has no effect, and the first "
    "such term is tested."
)
NULLS = [f"x{j}" for j in range(2, 7)]
FORMULA = f"y ~ x1 + {' + '.join(NULLS)} + g"


def candidates(rng):
    """Only x1 has an effect, and so strong a one that it is always kept."""
    x = rng.normal(size=(6, 40)) + 0.7 * rng.normal(size=40)
    data = {f"x{j}": column for j, column in enumerate(x, 1)}
    return data | {"g": np.resize(list("abc"), 40), "y": 2 * x[0] + rng.normal(size=40)}


def keeping_a_null(tested, **options):
    """Draws until the search keeps one of the `tested` terms."""

    def generate(rng):
        while True:
            data = candidates(rng)
            if set(tested) & set(bh.select(FORMULA, data, **options).best.terms):
                return data

    return generate


def coefficient(**options):
    def judge(data):
        best = bh.select(FORMULA, data, **options).best
        name = next(term for term in best.terms if term in NULLS)
        table, new = best.estimate([name, "x1"]), dict.fromkeys(NULLS, 0) | {"x1": 0, "g": "a"}
        return {
            "`select(...).best`: a coefficient": table.p_value[name],
            "the interval of a real effect": misses(table.loc["x1"], 2),
            "confidence interval of a prediction": misses(best.predict(new | {name: 1}, "confidence").iloc[0]),
            f"{NOT_DEFAULT}`lm` of the chosen terms": bh.lm(best.formula, data).table().p_value[name],
        }

    return judge


def factor(data):
    best = bh.select(FORMULA, data, criterion="aic").best
    return {
        "`select(...).best`: the test of a factor": best.test("g").p_value,
        "a difference of its levels": best.estimate("g[T.b]").p_value.iloc[0],
    }


def lognormal(rng):
    x = rng.normal(size=40)
    return {"x": x, "y": np.exp(x + 0.5 * rng.normal(size=40))}


def correlated_responses(rng):
    data = layout(rng)
    u, v = rng.normal(size=(2, len(data["y"])))
    return dict(data) | {"u": data["y"] + u, "v": v - u}


def after(name, reps=1000, **options):
    design = f"40 rows, 7 correlated terms, {name}"
    return Scenario(design, keeping_a_null(NULLS, **options), coefficient(**options), reps=reps)


SCENARIOS = [
    after("every subset by AIC", criterion="aic"),
    after("stepwise by AIC", method="stepwise", criterion="aic"),
    after("forward by p-value", method="forward", criterion="p_value", alpha=0.15),
    Scenario("the same rows, every subset by AIC", keeping_a_null(["g"], criterion="aic"), factor, reps=1000),
    Scenario(
        "40 lognormal rows",
        lognormal,
        lambda data: {"`boxcox`: the test of λ": bh.boxcox("y ~ x", data).test(0).p_value},
        reps=1000,
    ),
    Scenario(
        "three responses on an unbalanced 3 x 2 layout",
        correlated_responses,
        lambda data: {"`manova`": bh.lm("cbind(y, u, v) ~ a * b", data).manova().p_value["a"]},
        reps=1000,
    ),
]
