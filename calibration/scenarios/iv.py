"""Instrumental variables, from strong instruments to useless ones."""

from functools import partial

import numpy as np
from scipy import stats

import betahat as bh
from calibration.designs import UNEQUAL_CLUSTERS
from calibration.harness import LIMIT, NOT_DEFAULT, Scenario

TITLE, ORDER = "Instrumental variables", 35
NOTE = """
The coefficient of x is 0, and the errors of the two stages have the correlation ρ. F is the expected first-stage F.
Under weak instruments, the tests and limits of that coefficient, and of what moves with it, are Anderson and Rubin's.
Where the set is two rays, the limits are ±inf and never miss. A control that is unrelated to x gets too cautious a test
from a nearly useless instrument, since the data cannot show that it is unrelated.

A sample's F can pass the bound of 20 by chance, and those samples are the ones in which the t test errs most. That
matters for a few instruments with a true F a little below 20, where ρ is large. `anderson_rubin` is not affected.
"""


def draw(rng, rows, instruments, f, rho, unequal=False, groups=None):
    """With `groups`, each row's cluster, half of the variance of the instruments and errors is the clusters'."""
    values = rng.normal(size=(instruments + 3, rows))
    if groups is not None:
        values = (values + rng.normal(size=(len(values), groups.max() + 1))[:, groups]) / np.sqrt(2)
    *z, w, u, v = values
    error = (rho * v + np.sqrt(1 - rho * rho) * u) * (np.exp(z[0] / 3) if unequal else 1)
    data = {f"z{j + 1}": column for j, column in enumerate(z)}
    data |= {"w": w, "x": np.sqrt((f - 1) / rows) * sum(z) + w + v, "y": w + error}
    return data if groups is None else data | {"g": groups}


def formula(data, absorbed=""):
    return f"y ~ w {absorbed}| x ~ {' + '.join(name for name in data if name.startswith('z'))}"


def missed(fit):
    return not any(lower <= 0 <= upper for lower, upper in fit.anderson_rubin_set())


def classical(data):
    return {"`iv`: the coefficient of x": bh.iv(formula(data), data).table().p_value["x"]}


def t_test(fit):
    return 2 * stats.t.sf(abs(fit.table().statistic["x"]), fit.df_resid)


def weak(data):
    """NaN limits stand for an empty set, which misses."""
    fit = bh.iv(formula(data), data)
    predicted = fit.predict({"w": 0, "x": 1}, interval="confidence").iloc[0]
    return {
        "`iv`: the coefficient of x": fit.table().p_value["x"],
        "`anderson_rubin_set`": missed(fit),
        NOT_DEFAULT + "its t test": t_test(fit),
        "the coefficient of a control": fit.test("w = 1").p_value,
        "that and the intercept jointly": fit.test("w = 1, Intercept = 0").p_value,
        "confidence interval of a prediction": not predicted.lower <= 0 <= predicted.upper,
    }


def unrelated_control(data):
    data = data | {"x": data["x"] - data["w"]}
    return {LIMIT + "a control that is unrelated to x": bh.iv(formula(data), data).test("w = 1").p_value}


def near_the_bound(data):
    fit = bh.iv(formula(data), data)
    return {
        LIMIT + "`iv`: the coefficient of x": fit.table().p_value["x"],
        "`anderson_rubin`": fit.anderson_rubin().p_value,
    }


def strong(data):
    fit = bh.iv(formula(data), data)
    return {
        "`iv`: the coefficient of x": fit.table().p_value["x"],
        "that of a control": fit.test("w = 1").p_value,
        "`anderson_rubin`": fit.anderson_rubin().p_value,
        "`diagnose`: `sargan`": fit.diagnose().p_value["sargan"],
        '`method="liml"`': bh.iv(formula(data), data, method="liml").table().p_value["x"],
    }


def many(data):
    two_stage, liml = (bh.iv(formula(data), data, method=method).table().p_value["x"] for method in ("2sls", "liml"))
    return {"`iv`: the coefficient of x": two_stage, '`method="liml"`': liml}


def exogenous(data, **options):
    fit = bh.iv(formula(data, "| g " * ("g" in data and not options)), data)
    tests = (fit.robust(**options) if options else fit).diagnose().p_value
    return {"`diagnose`: `wu_hausman`": tests["wu_hausman"], "`sargan`": tests["sargan"]}


def robust(data, **options):
    call = ", ".join(f"{name}=" for name, value in options.items() if value)
    fit = bh.iv(formula(data), data).robust(**options)
    return {
        f"`robust({call})`: the coefficient of x": fit.table().p_value["x"],
        "that of a control": fit.test("w = 1").p_value,
    }


FEW_CLUSTERS = np.repeat(np.arange(20), 2 * UNEQUAL_CLUSTERS)

SCENARIOS = [
    Scenario("100 rows, 3 instruments, F = 60, ρ = 0.5", partial(draw, rows=100, instruments=3, f=60, rho=0.5), strong),
    Scenario(
        "100 rows, 1 instrument, F = 2, ρ = 0.95", partial(draw, rows=100, instruments=1, f=2, rho=0.95), weak, 1000
    ),
    Scenario(
        "100 rows, 1 instrument, F = 2, ρ = 0.2",
        partial(draw, rows=100, instruments=1, f=2, rho=0.2),
        unrelated_control,
    ),
    Scenario(
        "300 rows, 1 instrument, F = 105, ρ = 0.9",
        partial(draw, rows=300, instruments=1, f=105, rho=0.9),
        classical,
        1000,
    ),
    Scenario(
        "200 rows, 10 instruments, F = 3, ρ = 0.8", partial(draw, rows=200, instruments=10, f=3, rho=0.8), weak, 1000
    ),
    Scenario(
        "200 rows, 3 instruments, F = 15, ρ = 0.9",
        partial(draw, rows=200, instruments=3, f=15, rho=0.9),
        near_the_bound,
        5000,
    ),
    Scenario(
        "200 rows, 3 instruments, F = 20, ρ = 0.5",
        partial(draw, rows=200, instruments=3, f=20, rho=0.5),
        classical,
        1000,
    ),
    Scenario(
        "600 rows, 20 instruments, F = 30, ρ = 0.8", partial(draw, rows=600, instruments=20, f=30, rho=0.8), many, 1000
    ),
    Scenario(
        "600 rows, 20 instruments, F = 130, ρ = 0.8",
        partial(draw, rows=600, instruments=20, f=130, rho=0.8),
        many,
        1000,
    ),
    Scenario(
        "300 rows, 5 instruments, F = 25, ρ = 0.8", partial(draw, rows=300, instruments=5, f=25, rho=0.8), many, 1000
    ),
    Scenario(
        "60 rows, 2 instruments, F = 20, ρ = 0",
        partial(draw, rows=60, instruments=2, f=20, rho=0),
        exogenous,
        quick=True,
    ),
    Scenario(
        "50 absorbed units seen twice, 2 instruments, ρ = 0",
        partial(draw, rows=100, instruments=2, f=60, rho=0, groups=np.arange(100) // 2),
        exogenous,
        1000,
    ),
    Scenario(
        "100 rows of unequal variance, 2 instruments, F = 4, ρ = 0.8",
        partial(draw, rows=100, instruments=2, f=4, rho=0.8, unequal=True),
        robust,
        1000,
    ),
    Scenario(
        "100 rows of unequal variance, 2 instruments, F = 80, ρ = 0; after `robust()`",
        partial(draw, rows=100, instruments=2, f=80, rho=0, unequal=True),
        lambda data: robust(data) | exogenous(data, kind=None),
        1000,
    ),
    Scenario(
        "20 unequal clusters, 1 instrument, F = 20, ρ = 0.8",
        partial(draw, rows=len(FEW_CLUSTERS), instruments=1, f=20, rho=0.8, groups=FEW_CLUSTERS),
        partial(robust, cluster="g"),
        1000,
    ),
    Scenario(
        "20 unequal clusters, 2 instruments, F = 400, ρ = 0; after `robust(cluster=)`",
        partial(draw, rows=len(FEW_CLUSTERS), instruments=2, f=400, rho=0, groups=FEW_CLUSTERS),
        lambda data: robust(data, cluster="g") | exogenous(data, cluster="g"),
        1000,
    ),
]
