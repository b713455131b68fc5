"""Quantile regression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.scores import Scores
from betahat.inference.scales import Scales
from betahat.linalg.bordered import check_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import resolved
from betahat.linalg.rows import Block, Rows, join
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import symmetric_eigen
from betahat.models.base.formula_fit import FormulaFit, target_estimates
from betahat.models.base.survey import one_kind_of_weights, with_sampling_weights
from betahat.models.grouped.fits import Fits
from betahat.models.quantile.solver import QuantileSolver

if TYPE_CHECKING:
    from betahat.resampling.draws import Resampler

_SMALL = 2000
"""A fit of at most so many rows keeps a copy of them, so that its standard errors survive a change of the data."""
_ROUNDING = 1e-11
"""A difference between fitted quantiles below this share of their size is a tie."""
_NO_DENSITY = 1e-12
"""A direction with less than this share of the largest density has none."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileFit(FormulaFit):
    """A quantile regression. Its standard errors take two more fits, so they are worked out at first use."""

    tau: float
    """The quantile that was fitted."""
    objective: float
    """The minimum of the check loss."""

    _factor: Cholesky
    _coef: Array

    def block_residuals(self, block: Block) -> Array:
        return np.asarray(block.target - block.x.times(self._coef))

    def scores(self) -> Scores:
        return _density_scores(self.design, _Problem.of(self.design, self._factor), self._coef, self.tau)[0]

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import RefitResampler

        return RefitResampler(self.design, self.estimates.user.root.shape[1], self._refit, None)

    def _refit(self, rows: Rows, plain: Cholesky) -> Estimates:
        problem = _Problem.of(rows, plain)
        point, _ = problem.solve(self.tau, problem.subspace.locate(plain, self._coef))
        return target_estimates(self.design, plain, problem.subspace.lift(point), Covariance(1, 1))

    @property
    def model_name(self) -> str:
        return f"Quantile regression (tau = {self.tau:g})"

    def scales(self) -> Scales:
        return Scales(self.design, quantiles=True)

    def statistics(self) -> dict[str, float]:
        return {"objective": self.objective}


@overload
def rq(
    formula: Any,
    data: Any,
    *,
    tau: float = 0.5,
    weights: Any = None,
    sampling_weights: Any = None,
    intercept: bool = True,
) -> QuantileFit: ...
@overload
def rq(
    formula: Any,
    data: Any,
    *,
    tau: Sequence[float] | Array,
    weights: Any = None,
    sampling_weights: Any = None,
    intercept: bool = True,
) -> Fits: ...
def rq(
    formula: Any,
    data: Any,
    *,
    tau: Any = 0.5,
    weights: Any = None,
    sampling_weights: Any = None,
    intercept: bool = True,
) -> QuantileFit | Fits:
    """Fit a conditional quantile by minimising the check loss Σ w r (τ - [r < 0]) (Koenker and Bassett, 1978).

    Parameters
    ----------
    formula, data, intercept
        As in `lm`.
    tau
        The quantile, strictly between 0 and 1. A list gives a collection of fits.
    weights
        The w that multiply each row's loss: a column's name or an array.
    sampling_weights
        A survey's weights. They give the same coefficients as `weights`, with a design-based covariance.

    Examples
    --------
    >>> rq("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1, 2, 30, 4, 5]}).coef["x"].round(3).item()
    1.0
    """
    taus, weights = _read_taus(tau), one_kind_of_weights(weights, sampling_weights)
    design = build_design(formula, data, weights=weights, intercept=intercept, load=True)
    problem = _Problem.of(design, design.factorise())
    factor, point, fits = problem.factor, None, {}
    for each in taus:
        point, residuals = problem.solve(each, point)
        coef, weighted = problem.subspace.lift(point), problem.block.weighted(residuals)
        # Only a small fit keeps its rows for the standard errors; a large one reads them again.
        kept = problem if design.count <= _SMALL else None
        covariance = partial(_local_density_covariance, design, factor, coef, each, kept)
        fits[each] = QuantileFit(
            estimates=target_estimates(design, factor, coef, covariance),
            nobs=design.count,
            df_resid=design.count - factor.rank,
            design=design,
            _factor=factor,
            _coef=coef,
            tau=each,
            objective=float(each * weighted.sum() - np.minimum(weighted, 0).sum()),
        )
    if sampling_weights is not None:
        fits = {each: with_sampling_weights(fit) for each, fit in fits.items()}
    if np.ndim(tau) == 0:
        return fits[taus[0]]
    return Fits.of(fits, "tau", f"Quantile regressions: {design.plan.formula.text}")


def _read_taus(tau: Any) -> list[float]:
    try:
        taus = list(dict.fromkeys(np.asarray(tau, np.float64).ravel().tolist()))
    except (TypeError, ValueError):
        taus = []
    if not taus or not all(0 < each < 1 for each in taus):
        raise BetahatError(f"tau={tau!r} must lie strictly between 0 and 1: the median is 0.5.")
    return taus


@dataclass(frozen=True)
class _Problem:
    """A design's rows in memory, ready for any τ."""

    block: Block
    factor: Cholesky
    subspace: Subspace
    solver: QuantileSolver

    @staticmethod
    def of(rows: Rows, factor: Cholesky) -> _Problem:
        block, subspace = join(rows.reduce(lambda block: [block], least=2 * rows.count)), Subspace.of(factor)
        if block.weights is not None:  # the user's own array may change before the errors are asked for
            block = replace(block, weights=block.weights.copy())
        return _Problem(block, factor, subspace, QuantileSolver(block.x, factor, block.target, block.weights))

    def solve(self, tau: float, start: Array | None) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            return self.solver.solve(tau, start)


def hall_sheather(tau: float, count: int) -> float:
    """Hall and Sheather's (1988) bandwidth in τ for a 5% test, halved until τ ± h lies between 0 and 1."""
    z = special.ndtri(tau)
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    width = float((special.ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z * z + 1) / count) ** (1 / 3))
    while not width < tau < 1 - width:
        width /= 2
    return width


def _density_scores(design: Design, problem: _Problem, coef: Array, tau: float) -> tuple[Scores, Array | None]:
    """Each row's density is from how far its fitted quantile rises between two nearby τ (Hendricks and Koenker, 1992).

    Also gives a projection onto the directions in which no row has any density.
    """
    block, factor, subspace, width = problem.block, problem.factor, problem.subspace, hall_sheather(tau, design.count)
    check_dense(factor.rank)
    (_, below), (_, above) = (problem.solve(tau + side * width, subspace.locate(factor, coef)) for side in (-1, 1))
    rise, sizes = below - above, np.maximum(np.abs(block.target - below), np.abs(block.target - above))
    rising = rise > _ROUNDING * (sizes + np.abs(rise).max())
    # Densities are relative to the mean one, whose inverse is the scale.
    mean_rise = float(rise.dot(rising)) / (np.count_nonzero(rising) or math.nan)
    densities = block.weighted(np.divide(mean_rise, rise, out=np.zeros(len(rise)), where=rising))
    axes, scale = subspace.spread(subspace.locate(factor, factor.root)), mean_rise / (2 * width)
    values, vectors = symmetric_eigen(axes.T @ resolved(problem.solver.x.gram(densities)) @ axes)
    flat = values <= _NO_DENSITY * values.max(initial=0)
    inverse = (vectors / np.where(flat, np.inf, values)).dot(vectors.T)
    unknown = vectors[:, flat] @ vectors[:, flat].T if np.count_nonzero(flat) else None
    noise = _ROUNDING * float(sizes.sum()) / len(sizes)

    def of_block(block: Block) -> tuple[Array, Array | None]:
        return scale * block.weighted(tau - (block.target - block.x.times(coef) < -noise)), block.weights

    classical, no_leverage = Covariance(scale, design.count - factor.rank), "a quantile fit does not have"
    scores = Scores(design, of_block, factor.root, classical, design.count, factor.growth, no_leverage, inverse)
    # The density rests on the 2hn rows between the two fits, so the variance's relative variance is 2 / (hn).
    return replace(scores, bread_df=max(width * design.count, 1)), unknown


def _local_density_covariance(
    design: Design, factor: Cholesky, coef: Array, tau: float, problem: _Problem | None
) -> Covariance:
    problem = problem or _Problem.of(design, factor)
    (scores, unknown), weights = _density_scores(design, problem, coef, tau), problem.block.weights
    assert scores.inverse_jacobian is not None
    if weights is None:
        meat = scores.inverse_jacobian.dot(scores.inverse_jacobian)
    else:
        meat = scores.meat(resolved(scores.parts(problem.block)[0].gram(weights * weights)))
    df = min(scores.classical.df, scores.bread_df)
    return Covariance(scores.scale, df, "local density", tau * (1 - tau) * meat, unknown, is_sandwich=True)
