"""The power of the F test for a planned design, and the size that a given power needs."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from scipy import special

from betahat.design.build import build_design
from betahat.errors import BetahatError, check_probability
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import f_critical
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.statements import by_name, read_statements

_MOST_ROWS = 10**12
_CERTAIN = 3e4  # standard errors from the hypothesis, beyond which the noncentral F is not computed


@dataclass(frozen=True)
class _PlannedTest:
    """The F test of a hypothesis on one copy of a planned design."""

    rows: int
    rank: int
    df: int
    """Of the hypothesis."""
    distance: float
    """The root of the noncentrality."""
    alpha: float

    @staticmethod
    def of(formula: str, design: Any, coef: Any, sigma: float, hypothesis: Any, alpha: float) -> _PlannedTest:
        check_probability("alpha", alpha)
        if not 0 < sigma < math.inf:
            raise BetahatError(f"sigma={sigma!r} must be positive and finite.")
        planned = build_design(formula, design, response="none")
        schema, factor = planned.schema, planned.factorise()
        truth = by_name(coef, schema.names, "coef")
        if truth.ndim > 1:
            raise BetahatError("coef takes one value for each coefficient. For a curve, call this once for each set.")
        working = schema.basis.to_working(truth)
        estimates = Estimates.of(schema.names, schema.basis, factor, working, Covariance(sigma, math.inf), truth)
        statements = read_statements(hypothesis, schema.names, truth).only_equalities("A planned test")
        tested = read_hypothesis(estimates, statements.untransformed(truth))
        return _PlannedTest(planned.count, factor.rank, tested.df, tested.length / sigma, alpha)

    def power(self, copies: int) -> float:
        """With so many copies of the design; 0 where they leave no degrees of freedom."""
        if (df := copies * self.rows - self.rank) < 1:
            return 0.0
        noncentrality = min(self.distance * math.sqrt(copies), _CERTAIN) ** 2
        accepts = special.ncfdtr(self.df, df, noncentrality, f_critical(self.alpha, self.df, df))
        # The library gives NaN where the chance of accepting underflows.
        return 1.0 if math.isnan(accepts) and noncentrality > 100 else float(1 - accepts)


def power(formula: str, design: Any, *, coef: Any, sigma: float, hypothesis: Any, alpha: float = 0.05) -> float:
    """The chance that the F test of a hypothesis rejects, from the noncentral F distribution.

    Parameters
    ----------
    formula, design
        The model and the planned rows, which need no response.
    coef
        The true coefficients: in order, or by name with 0 for those left out.
    sigma
        The true standard deviation of the errors.
    hypothesis
        As for `fit.test`.
    alpha
        The test's significance level.
    """
    test = _PlannedTest.of(formula, design, coef, sigma, hypothesis, alpha)
    if test.rows <= test.rank:
        raise BetahatError(f"{test.rows} rows leave no degrees of freedom for {test.rank} parameters. Plan more rows.")
    return test.power(1)


def sample_size(
    formula: str, design: Any, *, coef: Any, sigma: float, hypothesis: Any, power: float = 0.8, alpha: float = 0.05
) -> int:
    """The fewest copies of a design with which the F test of a hypothesis has the given power.

    Parameters
    ----------
    formula, design, coef, sigma, hypothesis, alpha
        As for `betahat.power`. `design` is one replicate, such as a row for each arm.
    power
        The chance of rejecting that is wanted.

    Examples
    --------
    >>> bh.sample_size("y ~ arm", {"arm": ["a", "b"]}, coef=[0, 0.5], sigma=1, hypothesis="arm")
    64
    """
    check_probability("power", power)
    test = _PlannedTest.of(formula, design, coef, sigma, hypothesis, alpha)
    enough = 1
    while not test.power(enough) >= power:
        if (enough := 2 * enough) * test.rows > _MOST_ROWS:
            raise BetahatError(
                f"The hypothesis is true at these coefficients, or so nearly that {_MOST_ROWS:,} rows would not give "
                "this power. Give coef the effect that the study should detect."
            )
    return enough // 2 + 1 + bisect_left(range(enough // 2 + 1, enough), True, key=lambda k: test.power(k) >= power)
