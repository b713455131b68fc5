"""Tables of tests by term: sums of squares for least squares, and Wald tests for other models."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array, label_index
from betahat.design.layout import Layout
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.means.averaging import Margins
from betahat.inference.terms import is_sequential, term_tests
from betahat.linalg.cholesky import Cholesky
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd


def term_hypotheses(
    layout: Layout, estimates: Estimates, type: int, margins: Callable[[], Margins], factor: Cholesky | None = None
) -> list[Hypothesis]:
    """Each term's hypothesis, which comes from the design alone and so is the same under every covariance.

    Choosing it to be uncorrelated with the higher terms under an estimated sandwich, as R's car does for type 2,
    makes the hypothesis depend on the residuals, and the test reject far too often.
    """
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
    tests = _tests(hypotheses, estimates.covariance)
    lengths = np.array([*(tested.length if tested.df else np.nan for tested in hypotheses), residual[0]])
    lengths[lengths <= estimates.covariance.noise] = 0
    df = np.array([*(tested.df for tested in hypotheses), residual[1]])
    with np.errstate(all="ignore"):
        columns = {
            "df": df,
            **_denominators(tests, estimates.covariance, 1),
            "sum_sq": lengths**2,
            "mean_sq": lengths**2 / df,
            "statistic": np.array([*(test.statistic for test in tests), math.nan]),
            "p_value": np.array([*(test.p_value for test in tests), math.nan]),
            "partial_eta_sq": np.append(np.square(lengths / np.hypot(lengths, residual[0]))[:-1], math.nan),
        }
    labels = [*layout.plan.labels, "Residual"]
    return term_table(columns, labels, layout, type, "Analysis of variance", _method(estimates.covariance))


def wald_table(
    layout: Layout, estimates: Estimates, type: int, margins: Callable[[], Margins], whitener: Array | None = None
) -> pd.DataFrame:
    """A Wald test for each term: F where the covariance has finite degrees of freedom, and else χ².

    Where the estimates are not in the coordinates of least squares, `whitener` leads from those to theirs. The
    hypotheses are then those of least squares.
    """
    covariance = estimates.covariance
    if whitener is None:
        hypotheses = term_hypotheses(layout, estimates, type, margins)
    else:
        plain = term_hypotheses(layout, estimates.in_coordinates(np.linalg.inv(whitener)), type, margins)
        hypotheses = [Hypothesis.of(own.directions.T @ whitener, own.distances) for own in plain]
    tests = _tests(hypotheses, covariance)
    columns = {
        "df": np.array([test.df[0] for test in tests]),
        **_denominators(tests, covariance),
        "statistic": np.array([test.statistic for test in tests]),
        "p_value": np.array([test.p_value for test in tests]),
    }
    return term_table(columns, layout.plan.labels, layout, type, "Wald tests", _method(covariance))


def _tests(hypotheses: Sequence[Hypothesis], covariance: Covariance) -> list[Test]:
    """The clusters' own term has no clustered test. That is expected, so the table says so in place of a warning."""
    return [tested.test(covariance, quiet=covariance.clusters > 0) for tested in hypotheses]


def _denominators(tests: Sequence[Test], covariance: Covariance, blanks: int = 0) -> dict[str, Array]:
    """The column `den_df`, where each test has its own."""
    if covariance.df_rule is None:
        return {}
    dfs = [math.nan if not test.df[0] else test.df[1] if len(test.df) == 2 else math.inf for test in tests]
    return {"den_df": np.array(dfs + [math.nan] * blanks)}


def _method(covariance: Covariance) -> list[str]:
    if covariance.df_rule is not None:
        tests = "F tests, each on its own denominator df"
    else:
        tests = "Chi-square tests" if covariance.df == math.inf else f"F tests on {covariance.df:,.0f} denominator df"
    tests += "" if covariance.selection is None else ", with p-values conditional on the search"
    return [tests if covariance.label == "classical" else f"{tests}; covariance: {covariance.label}"]


def term_table(
    columns: dict[str, Array],
    labels: Sequence[str],
    layout: Layout,
    type: int,
    name: str = "Analysis of deviance",
    facts: Sequence[str] = ("Likelihood-ratio tests",),
) -> pd.DataFrame:
    """A table of tests by term that prints its `name`, its type, and why a term has no test."""
    interacting = (v for term in layout.plan.terms if len(term.variables) > 1 for v in term.variables)
    title = f"{name} of {layout.plan.response_label}, type {type}"
    if type == 3 and (held := dict.fromkeys(v.node.label for v in interacting if v.factor is None)):
        title += f", with {', '.join(held)} held at zero"
    reasons = {
        label: "no test is defined under this covariance" if df else "the other terms leave it nothing to test"
        for label, df, p_value in zip(layout.plan.labels, columns["df"], columns["p_value"], strict=False)
        if math.isnan(p_value)
    }
    return result_table(columns, label_index(tuple(labels), "term"), title, facts=facts, reasons=reasons)
