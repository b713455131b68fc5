"""Tables of tests by term: sums of squares for least squares, and Wald tests for other models."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array, label_index, table
from betahat.design.layout import Layout
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.means.averaging import Margins
from betahat.inference.terms import is_sequential, term_tests
from betahat.linalg.cholesky import Cholesky
from betahat.runtime.threads import blas_threads_for

if TYPE_CHECKING:
    import pandas as pd


def term_hypotheses(
    layout: Layout, estimates: Estimates, type: int, margins: Callable[[], Margins], factor: Cholesky | None = None
) -> list[Hypothesis]:
    """Each term's hypothesis, which comes from the design alone and so is the same under every covariance.

    Choosing it to be uncorrelated with the higher terms under an estimated sandwich, as R's car does for type 2,
    makes the hypothesis depend on the residuals, and the test reject far too often.
    """
    with blas_threads_for(layout.width):
        tests = term_tests(layout, estimates, type, margins, factor, brief=estimates.covariance.is_classical)
        return [term.without.beyond(term.given) for term in tests]


def sums_of_squares(
    layout: Layout,
    estimates: Estimates,
    type: int,
    margins: Callable[[], Margins],
    effects: Array,
    factor: Cholesky,
    residual: tuple[float, int],
) -> pd.DataFrame:
    """`residual` is the root of the residual sum of squares and its df; `effects` go with `factor`."""
    if type == 1 and is_sequential(layout, estimates) and layout.plan.intercept:
        ends, axes = np.cumsum(factor.kept), np.eye(len(effects))
        spans = [slice(ends[columns.start - 1], ends[columns.stop - 1]) for columns in layout.term_columns[1:]]
        hypotheses = [Hypothesis(axes[:, span], effects[span]) for span in spans]
    else:
        hypotheses = term_hypotheses(layout, estimates, type, margins, factor)
    tests = [tested.test(estimates.covariance) for tested in hypotheses]
    lengths = np.array([*(tested.length if tested.df else np.nan for tested in hypotheses), residual[0]])
    lengths[lengths <= estimates.covariance.noise] = 0
    df = np.array([*(tested.df for tested in hypotheses), residual[1]])
    with np.errstate(all="ignore"):
        columns = {
            "df": df,
            "sum_sq": lengths**2,
            "mean_sq": lengths**2 / df,
            "statistic": np.array([*(test.statistic for test in tests), math.nan]),
            "p_value": np.array([*(test.p_value for test in tests), math.nan]),
            "partial_eta_sq": np.append(np.square(lengths / np.hypot(lengths, residual[0]))[:-1], math.nan),
        }
    return term_table(columns, [*layout.plan.labels, "Residual"], layout, type)


def wald_table(layout: Layout, estimates: Estimates, type: int, margins: Callable[[], Margins]) -> pd.DataFrame:
    tests = [tested.test(estimates.covariance) for tested in term_hypotheses(layout, estimates, type, margins)]
    columns = {
        "df": np.array([test.df[0] for test in tests]),
        "statistic": np.array([test.statistic for test in tests]),
        "p_value": np.array([test.p_value for test in tests]),
    }
    return term_table(columns, layout.plan.labels, layout, type)


def term_table(columns: dict[str, Array], labels: Sequence[str], layout: Layout, type: int) -> pd.DataFrame:
    """A note goes in the name of the columns' index, which pandas prints above the table."""
    result = table(columns, label_index(tuple(labels), "term"))
    interacting = (v for term in layout.plan.terms if len(term.variables) > 1 for v in term.variables)
    if type == 3 and (held := dict.fromkeys(v.node.label for v in interacting if v.factor is None)):
        result.columns.name = result.attrs["note"] = f"type 3, with {', '.join(held)} held at zero"
    return result
