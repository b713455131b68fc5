"""Ridge regression, from the singular values of the triangular factor."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.source import Source
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates, Space
from betahat.inference.linear import LeastSquares
from betahat.inference.prediction import Predictor
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import length
from betahat.linalg.search import minimise_scalar
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.protocols import Description, statistic_lines
from betahat.models.linear.solver import least_squares
from betahat.present.caption import MOST_DATA_ROWS
from betahat.present.summary import Summary, number_grid
from betahat.present.table import result_table
from betahat.runtime.threads import dense_factorisation

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Shrinkage:
    """The whole path: the coefficients are `base + axes @ (effects * singular / (singular² + penalty))`."""

    singular: Array
    effects: Array
    axes: Array
    base: Array
    sizes: Array
    """The columns' standard deviations."""
    residual_norm: float
    nobs: int

    def gains(self, penalty: float) -> Array:
        return np.asarray(self.singular / (self.singular**2 + penalty))

    def coef(self, penalty: float) -> Array:
        return np.asarray(self.base + self.axes @ (self.effects * self.gains(penalty)))

    def df(self, penalty: float) -> float:
        """Of the penalised columns alone, as MASS counts it."""
        return float(self.singular @ self.gains(penalty))

    def norm(self, penalty: float) -> float:
        return math.hypot(self.residual_norm, length(self.effects * (penalty / (self.singular**2 + penalty))))

    def gcv(self, penalty: float) -> float:
        left = self.nobs - self.df(penalty)
        return self.norm(penalty) / left * self.norm(penalty) / left if left > 0 else math.inf

    def log_range(self, margin: float) -> tuple[float, float]:
        """The logarithms of the penalties at which shrinkage begins and ends, widened by a margin."""
        return 2 * math.log(self.singular.min()) - margin, 2 * math.log(self.singular.max()) + margin

    def best_penalty(self, spent: int) -> float:
        """That of least GCV, with `spent` further degrees of freedom counted."""

        size = math.hypot(self.residual_norm, length(self.effects)) or 1.0
        squares, effects = self.singular**2, np.square(self.effects / size)

        def score(log_penalty: Any) -> Any:
            penalty = np.exp(log_penalty)
            lost = penalty / (squares + penalty)
            left = self.nobs - spent - len(squares) + lost.sum(axis=-1)
            return ((self.residual_norm / size) ** 2 + (lost * lost).dot(effects)) / (left * left)

        low, high = self.log_range(12)
        grid = np.linspace(low, high, 60)
        best = int(score(grid[:, None]).argmin())
        return math.exp(minimise_scalar(score, grid[max(best - 1, 0) : best + 2].tolist(), low, high))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RidgeFit(FormulaFit):
    """A ridge regression. Its estimates are biased, so `se` is only their spread and there are no p-values."""

    penalty: float
    """The penalty that was given, or that generalised cross-validation chose."""
    _shrinkage: Shrinkage

    @property
    def gcv(self) -> float:
        """RSS / (n - df)², with df not counting the intercept, as in MASS."""
        return self._shrinkage.gcv(self.penalty)

    @property
    def effective_df(self) -> float:
        """The trace of the hat matrix."""
        return self._shrinkage.df(self.penalty) + self.design.plan.intercept

    def path(self, penalties: Sequence[float] | None = None) -> pd.DataFrame:
        """A table with the effective df, the GCV score and the coefficients at each of `penalties`, or along a grid."""
        import pandas as pd

        shrinkage, (low, high) = self._shrinkage, self._shrinkage.log_range(5)
        usual = np.exp(np.linspace(low, high, 100))
        grid = usual if penalties is None else np.array([_checked(p) for p in np.ravel(penalties).tolist()])
        rows = [[shrinkage.df(p) + self.design.plan.intercept, shrinkage.gcv(p), *shrinkage.coef(p)] for p in grid]
        frame = pd.DataFrame(rows, pd.Index(grid, name="penalty"), ["df", "gcv", *self.estimates.names])
        return result_table(frame, None, "Ridge coefficients by penalty", most_rows=MOST_DATA_ROWS)

    def plot(self, ax: Any = None) -> Figure:
        """Plot the standardised coefficients against the penalty, into `ax` or a new figure."""
        from betahat.present.plots import ridge_trace

        standardised = self.path().iloc[:, 2:] * self._shrinkage.sizes
        return ridge_trace(standardised.iloc[:, int(self.design.plan.intercept) :], self.penalty, ax)

    def require_inference(self, what: str) -> None:
        raise BetahatError(f"{what} would mislead, since ridge estimates are biased. Use lm() for inference.")

    def predictor(self, new: Any, interval: str | None, *options: Any) -> tuple[Predictor, Source | None]:
        if interval is not None:
            self.require_inference("An interval")
        return super().predictor(new, interval, *options)

    @property
    def model_name(self) -> str:
        return "Ridge regression"

    def statistics(self) -> dict[str, float]:
        return {"penalty": self.penalty, "effective_df": self.effective_df, "gcv": self.gcv}

    def summary(self, level: float = 0.95) -> Summary:
        """The printed summary. It has no intervals, so `level` has no effect."""
        columns = {"estimate": self.coef.tolist(), "se": self.se.tolist()}
        return replace(super().summary(level), grid=number_grid("term", list(self.estimates.names), columns))

    def describe(self) -> Description:
        notes = ["The estimates are shrunk towards 0, so they have no p-values or intervals."]
        if self.rank < len(self.estimates.names):
            notes.append(
                "Some columns depend on others: it is the penalty, not the data, that shares out their effects."
            )
        return Description([self.design.describe_rows()], statistic_lines(self.statistics()), notes)


def _checked(penalty: Any) -> float:
    if not isinstance(penalty, numbers.Real) or not 0 <= float(penalty) < math.inf:
        raise BetahatError(f"penalty={penalty!r} must be one finite number, at least 0. For several, use fit.path().")
    return float(penalty)


def _shrinkage_of(design: Design, solved: LeastSquares) -> tuple[Shrinkage, Array]:
    """The path, and the loadings of the response's mean, which is not shrunk."""
    schema, first, n = design.schema, int(design.plan.intercept), design.counts.nobs
    raw, effects = schema.basis.raw_columns(to_dense(solved.factor.triangle)), solved.effects
    if solved.ones is not None:
        effects = effects + schema.reader.centring.targets[0] * solved.ones
    sizes = row_norms(raw[first:].T) / math.sqrt(n)
    varying = sizes * math.sqrt(n) > 1e-14 * row_norms(raw.T)
    if not varying.any():
        raise BetahatError("No column varies, so there is nothing to penalise. Add a term, or use lm().")
    scaling = varying / np.where(varying, sizes, 1)
    with dense_factorisation(raw.shape[1]):
        left, singular, right = np.linalg.svd(raw[first:] * scaling, full_matrices=False)
    axes, base, mean_root = right.T * scaling[:, None], np.zeros(len(sizes)), np.zeros((len(sizes), first))
    if first:
        axes[0], base[0], mean_root[0] = -(raw[0] @ axes) / raw[0, 0], effects[0] / raw[0, 0], 1 / raw[0, 0]
    return Shrinkage(singular, left.T @ effects[first:], axes, base, sizes, solved.residual_norm, n), mean_root


def ridge(
    formula: Any, data: Any, *, penalty: float | None = None, weights: Any = None, intercept: bool = True
) -> RidgeFit:
    """Fit a ridge regression, which shrinks the coefficients towards 0 to lower their variance.

    It minimises RSS + penalty ‖b‖², where b holds the coefficients of the columns after they are centred and scaled
    to a mean square of 1. The intercept is not penalised.

    Parameters
    ----------
    formula, data
        As in `lm`.
    penalty
        A number of at least 0. By default, generalised cross-validation chooses it.
    weights
        Inverse variances: a column's name or an array.
    intercept
        Whether to add a constant column, where the design is given as an array.
    """
    design = build_design(formula, data, weights=weights, intercept=intercept)
    schema, unpenalised, n = design.schema, int(design.plan.intercept), design.counts.nobs
    solved, _ = least_squares(design, design, design.in_column_order().moments)
    shrinkage, mean_root = _shrinkage_of(design, solved)
    # With no residual df, MASS's score falls to 0 with the penalty because it does not count the intercept.
    penalty = shrinkage.best_penalty(0 if solved.df else unpenalised) if penalty is None else _checked(penalty)
    coef, root = shrinkage.coef(penalty), np.hstack([mean_root, shrinkage.axes * shrinkage.gains(penalty)])
    df = n - unpenalised - shrinkage.df(penalty)
    covariance = Covariance(shrinkage.norm(penalty) / math.sqrt(df) if df > 1e-9 else math.nan, math.nan)
    working = Space.determined(schema.basis.to_working(coef), schema.basis.to_working(root))
    shrunk = Estimates(schema.names, working, Space.determined(coef, root), covariance, schema.basis)
    return RidgeFit(estimates=shrunk, nobs=n, df_resid=solved.df, design=design, penalty=penalty, _shrinkage=shrinkage)
