"""The power of the F test for a planned design."""

from __future__ import annotations

import math
from typing import Any

from scipy import special

from betahat.design.build import build_design
from betahat.errors import BetahatError, check_probability
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import f_critical
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.statements import by_name, read_statements

_CERTAIN = 3e4  # standard errors from the hypothesis, beyond which the noncentral F is not computed


def power(formula: str, design: Any, *, coef: Any, sigma: float, hypothesis: Any, alpha: float = 0.05) -> float:
    """The chance that the F test of `hypothesis` rejects, when the true coefficients and error sd are as given.

    `design` holds the planned rows; it needs no response.
    """
    check_probability("alpha", alpha)
    if not 0 < sigma < math.inf:
        raise BetahatError(f"sigma={sigma!r} must be positive and finite.")
    planned = build_design(formula, design, response="none")
    schema, factor = planned.schema, planned.factorise()
    df = planned.count - factor.rank
    if df < 1:
        raise BetahatError(
            f"{planned.count} rows leave no degrees of freedom for {factor.rank} parameters. Plan more rows."
        )
    truth = by_name(coef, schema.names, "coef")
    if truth.ndim > 1:
        raise BetahatError("coef takes one value for each coefficient. For a power curve, call power() for each set.")
    estimates = Estimates.of(
        schema.names, schema.basis, factor, schema.basis.to_working(truth), Covariance(sigma, df), truth
    )
    tested = read_hypothesis(estimates, read_statements(hypothesis, schema.names, truth).only_equalities("power()"))
    noncentrality = min(tested.length / sigma, _CERTAIN) ** 2
    accepts = special.ncfdtr(tested.df, df, noncentrality, f_critical(alpha, tested.df, df))
    # The library gives NaN where the chance of accepting underflows.
    return 1.0 if math.isnan(accepts) and noncentrality > 100 else float(1 - accepts)
