"""What a design can estimate, before there is a response."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, unrelated_weights
from betahat.design.build import build_design
from betahat.errors import FormulaError
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.models.linear.fit import LinearFit
from betahat.present.summary import Summarised, Summary

if TYPE_CHECKING:
    import pandas as pd


class Estimability(Summarised):
    """The result of `estimability`. Its methods are those of a fit that do not depend on the response."""

    def __init__(self, fit: LinearFit) -> None:
        self._fit = fit

    @property
    def rank(self) -> int:
        """The rank of the design matrix X."""
        return self._fit.rank

    @property
    def df_resid(self) -> int:
        """The degrees of freedom that are left for the error variance."""
        return self._fit.df_resid

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on earlier ones."""
        return self._fit.aliased

    @property
    def null_space(self) -> pd.DataFrame:
        """A basis of the v with Xv = 0: a column for each aliased column of X."""
        return self._fit.null_space

    def estimable_functions(self) -> pd.DataFrame:
        """A basis of the row space of X, in reduced row echelon form. c'β is estimable when c lies in it."""
        return self._fit.estimable_functions()

    def is_estimable(self, what: Any) -> Array:
        """Whether the design determines each function in `what`: text such as "a[T.b] - a[T.c]", or a matrix."""
        return self._fit.is_estimable(what)

    def design_matrix(self) -> pd.DataFrame:
        """X, on the rows used."""
        return self._fit.design_matrix()

    def project(self, v: Any) -> Any:
        """The projection of a vector `v`, or of each column of a matrix, onto the column space of X."""
        return self._fit.project(v)

    def summary(self) -> Summary:
        """What printing shows: the rank, and what is confounded with what."""
        fit, count = self._fit, len(self._fit.estimates.names)
        size = f"{count:,} column{'s' * (count != 1)} of rank {self.rank:,}, which leaves {self.df_resid:,} residual df"
        lines = describe_confounding(fit.estimates, fit.design) or ["Every coefficient is estimable."]
        lines = [line.replace("The coefficients marked †", "These coefficients") for line in lines]
        return Summary(f"Estimability in the design {fit.formula}", [fit.design.describe_rows(), size], notes=lines)


def estimability(formula: str, data: Any, *, weights: Any = None, freq: Any = None) -> Estimability:
    """Find out which linear functions of the coefficients a design can estimate.

    Parameters
    ----------
    formula
        The terms, such as "~ a * b". A response is ignored, and need not be in the data.
    data
        The planned or observed rows, from any source that `lm` takes.
    weights, freq
        As in `lm`. They matter for `project`, and leave out the rows where they are 0.

    Examples
    --------
    >>> design = bh.estimability("~ a * b", {"a": ["p", "p", "q"], "b": ["u", "v", "u"]})
    >>> design.rank, design.aliased
    (3, ['a[T.q]:b[T.v]'])
    """
    if not isinstance(formula, str):
        raise FormulaError('estimability() takes a formula and a table, as in estimability("~ a * b", data).')
    design = build_design(formula, data, weights=weights, freq=freq, response="none")
    schema, factor, nobs = design.schema, design.factorise(), design.counts.nobs
    # Any coefficients serve. They only show non-linear functions where to take their slopes, so none is 0.
    coef = unrelated_weights(len(schema.names))
    estimates = Estimates.of(schema.names, schema.basis, factor, coef, Covariance(math.nan, nobs - factor.rank))
    solved = LeastSquares(design, factor, coef, np.zeros(factor.rank), math.nan, 0.0, nobs, None)
    return Estimability(LinearFit(estimates=estimates, nobs=nobs, df_resid=solved.df, design=design, solved=solved))
