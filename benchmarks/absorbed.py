"""The headline workloads with absorbed effects."""

import importlib

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks import peers
from benchmarks.data import regression
from benchmarks.harness import Python, Workload

MODEL = "y ~ x1 + x2 + x3 | a + b + c"


def with_effects(rng, poisson=False, **codes):
    """Three regressors, the first of which is correlated with the effects of these integer columns."""
    size = len(codes["a"])
    frame = regression(rng, size, 3)
    effects = sum(rng.normal(0, 0.6, own.max() + 1)[own] for own in codes.values())
    frame["x1"] += 0.3 * effects
    linear = 0.2 * frame.x1 - 0.1 * frame.x2 + 0.1 * frame.x3 + effects
    return frame.assign(y=1.0 * rng.poisson(np.exp(linear)) if poisson else linear + rng.normal(size=size), **codes)


def mixing(rng, folder, rows=2_000_000):
    sizes = {"a": rows // 10, "b": rows // 100, "c": 10}
    return with_effects(rng, **{name: rng.integers(size, size=rows) for name, size in sizes.items()})


def few_movers(rng, folder, workers=200_000, firms=20_000, years=10):
    """Each year one worker in twenty moves to one of the 60 nearest firms."""
    steps = rng.choice(np.r_[-30:0, 1:31], (workers, years)) * (rng.random((workers, years)) < 0.05)
    steps[:, 0] = rng.integers(firms, size=workers)
    worker, year = np.indices(steps.shape).reshape(2, -1)
    return with_effects(rng, a=worker, b=steps.cumsum(axis=1).ravel() % firms, c=year)


def trade(rng, folder, countries=200, years=25):
    exporter, importer, year = np.indices((countries, countries, years)).reshape(3, -1)
    pair = exporter * countries + importer
    return with_effects(rng, True, a=exporter * years + year, b=importer * years + year, c=pair)


def least_squares(frame: pd.DataFrame):
    fit = bh.lm(MODEL, frame)
    return fit.coef, fit.se


def gravity(frame: pd.DataFrame):
    fit = bh.glm(MODEL, frame, family="poisson").robust(cluster="c")
    return fit.coef, fit.se


def pyfixest_lsmr(frame):
    """Its default demeaner does not converge where few workers move."""
    package = importlib.import_module("pyfixest")
    fit = package.feols(MODEL, frame, vcov="iid", copy_data=False, store_data=False, demeaner=package.LsmrDemeaner())
    return fit.coef(), fit.se()


# The peers count one redundant level for each further term, and betahat one for each connected set.
ABSORBED = [
    Workload(
        "absorb-easy",
        2,
        mixing,
        Python(least_squares),
        {"R fixest": peers.fixest("feols", f'{MODEL}, d, vcov = "iid"'), "pyfixest": peers.pyfixest(MODEL)},
        1e-5,
    ),
    Workload("absorb-hard", 4, few_movers, Python(least_squares), {"pyfixest": Python(pyfixest_lsmr)}, 1e-3),
    Workload(
        "gravity", 2, trade, Python(gravity), {"R fixest": peers.fixest("fepois", f"{MODEL}, d, cluster = ~c")}, 1e-3
    ),
]
