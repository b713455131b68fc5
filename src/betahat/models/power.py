"""The power of the F test for a planned design."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special

from betahat.design.build import build_design
from betahat.errors import BetahatError, check_probability
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import f_critical
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.statements import by_name, read_statements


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
    truth = np.ravel(by_name(coef, schema.names, "coef"))
    estimates = Estimates.of(
        schema.names, schema.basis, factor, schema.basis.to_working(truth), Covariance(sigma, df), truth
    )
    tested = read_hypothesis(estimates, read_statements(hypothesis, schema.names, truth).only_equalities("power()"))
    noncentrality = min((tested.length / sigma) ** 2, 1e9)
    accepts = special.ncfdtr(tested.df, df, noncentrality, f_critical(alpha, tested.df, df))
    # The library gives NaN where the chance of accepting underflows.
    return 1.0 if math.isnan(accepts) and noncentrality > 100 else float(1 - accepts)
