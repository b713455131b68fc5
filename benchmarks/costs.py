"""What awkward data and further results cost beside a plain fit. A goal of 1/3 means at most three times its time."""

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.data import formula, names, regression
from benchmarks.harness import Python, Workload

ROWS, COLUMNS = 2_000_000, 20
PLAIN = formula(COLUMNS)


def untested(call, prepare=lambda d: d):
    """The two sides do different jobs, so there is no answer to compare."""
    return Python(call, lambda result: [], prepare)


def beside_plain_fit(name, most, call, prepare=lambda d: d, rows=ROWS):
    plain = untested(lambda d: bh.lm(PLAIN, d).se)
    return Workload(
        name,
        1 / most,
        lambda rng, folder: regression(rng, rows, COLUMNS),
        untested(call, prepare),
        {"a plain fit": plain},
    )


def with_gaps(d):
    rng = np.random.default_rng(0)
    return d.assign(**{name: d[name].where(rng.random(len(d)) > 0.01) for name in names(COLUMNS)})


def with_text(dtype, *counts):
    def prepare(d):
        rng = np.random.default_rng(0)
        words = (
            np.array([f"level {k}" for k in range(count)], object)[rng.integers(count, size=len(d))] for count in counts
        )
        return d.assign(**{name: pd.Series(column, dtype=dtype) for name, column in zip("ab", words, strict=False)})

    return prepare


def with_empty_cell(d):
    a, b = np.random.default_rng(0).integers(4, size=(2, len(d)))
    return d.assign(a=pd.Categorical(a), b=pd.Categorical(np.where((a == 0) & (b == 2), 1, b)))


def fit(*more, **options):
    return lambda d: bh.lm(formula(COLUMNS, *more), d, **options).se


COSTS = [
    beside_plain_fit("missing values", 3, fit(), with_gaps),
    beside_plain_fit("weights", 3, fit(weights="w"), lambda d: d.assign(w=1 + d.x1**2)),
    beside_plain_fit("a text factor", 3, fit("a"), with_text("str", 5)),
    beside_plain_fit("a text factor of 200 levels", 3, fit("a"), with_text("str", 200)),
    beside_plain_fit("a text factor as objects", 3, fit("a"), with_text(object, 5)),
    beside_plain_fit(
        "a row-major array",
        3,
        lambda d: bh.lm(*d).se,
        lambda d: (d.y.to_numpy(), np.ascontiguousarray(d[names(COLUMNS)])),
    ),
    beside_plain_fit("an aliased column", 3, fit("t"), lambda d: d.assign(t=0.1 * d.x1 + 0.7 * d.x2)),
    beside_plain_fit("an empty cell", 3, fit("a * b"), with_empty_cell),
    beside_plain_fit("ten times the rows", 11, fit(), lambda d: pd.concat([d] * 10, ignore_index=True), ROWS // 2),
    beside_plain_fit("influence()", 20, lambda model: model.influence(), lambda d: bh.lm(PLAIN, d), ROWS // 2),
    beside_plain_fit("diagnose()", 20, lambda model: model.diagnose(), lambda d: bh.lm(PLAIN, d), ROWS // 2),
]
