"""Quantile regression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, overload

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.data.threads import blas_threads_for
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.scores import Scores
from betahat.linalg.factor import Factor
from betahat.linalg.rows import Block, Rows
from betahat.linalg.subspace import Subspace
from betahat.models.collection import Fits
from betahat.models.formula_fit import TargetFit, target_estimates
from betahat.solvers.quantile import QuantileSolver


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileFit(TargetFit):
    """The standard errors take two more fits, so they are worked out at first use."""

    tau: float
    objective: float
    """The minimum of the check loss."""

    _resamples_errors: ClassVar[bool] = False

    def _scores(self) -> Scores:
        return _density_scores(self._design, self._factor, self._coef, self.tau)[0]

    def _refit(self, rows: Rows, plain: Factor) -> Estimates:
        block, subspace = rows.joined(), Subspace.of(plain)
        point, _ = QuantileSolver(block.x, subspace, block.target, block.weights).solve(
            self.tau, subspace.locate(plain, self._coef)
        )
        return target_estimates(self._design, plain, subspace.lift(point), Covariance(1, 1))

    def _kind(self) -> str:
        return f"Quantile regression (tau = {self.tau:g})"

    def _statistics(self) -> dict[str, float]:
        return {"objective": self.objective}


@overload
def rq(formula: Any, data: Any, *, tau: float = 0.5, weights: Any = None, intercept: bool = True) -> QuantileFit: ...
@overload
def rq(
    formula: Any, data: Any, *, tau: Sequence[float] | Array, weights: Any = None, intercept: bool = True
) -> Fits: ...
def rq(formula: Any, data: Any, *, tau: Any = 0.5, weights: Any = None, intercept: bool = True) -> QuantileFit | Fits:
    """Fit the `tau` quantile of the response by minimising the check loss exactly. A list of `tau` gives a collection."""
    taus = list(dict.fromkeys(np.ravel(np.asarray(tau, np.float64)).tolist()))
    if not taus or not all(0 < each < 1 for each in taus):
        raise BetahatError(f"tau={tau!r} must lie strictly between 0 and 1: the median is 0.5.")
    design = build_design(formula, data, weights=weights, intercept=intercept, load=True)
    factor, block, fits = design.factorise(), design.joined(), {}
    subspace = Subspace.of(factor)
    solver, point = QuantileSolver(block.x, subspace, block.target, block.weights), None
    for each in taus:
        with blas_threads_for(max(factor.rank, 25 * (block.size > 2000))), np.errstate(all="ignore"):
            point, residuals = solver.solve(each, point)
        coef, weighted = subspace.lift(point), block.weighted(residuals)
        objective = float(each * weighted.sum() - np.minimum(weighted, 0).sum())
        estimates = target_estimates(
            design, factor, coef, partial(_local_density_covariance, design, factor, coef, each)
        )
        nobs = design.count
        fits[each] = QuantileFit(
            _estimates=estimates,
            nobs=nobs,
            df_resid=nobs - factor.rank,
            _design=design,
            _factor=factor,
            _coef=coef,
            tau=each,
            objective=objective,
        )
    return (
        fits[taus[0]]
        if np.ndim(tau) == 0
        else Fits.of(fits, "tau", f"Quantile regressions: {design.plan.formula.text}")
    )


def hall_sheather(tau: float, count: int) -> float:
    z = special.ndtri(tau)
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    width = float((special.ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z * z + 1) / count) ** (1 / 3))
    while not width < tau < 1 - width:
        width /= 2
    return width


def _density_scores(design: Design, factor: Factor, coef: Array, tau: float) -> tuple[Scores, Array | None]:
    """Each row's density is from how far its fitted quantile rises between two nearby τ (Hendricks and Koenker, 1992).

    Also gives a projection onto the directions in which no row has any density.
    """
    block, subspace, width = design.joined(), Subspace.of(factor), hall_sheather(tau, design.count)
    solver, start = QuantileSolver(block.x, subspace, block.target, block.weights), subspace.locate(factor, coef)
    with blas_threads_for(max(factor.rank, 25 * (block.size > 2000))), np.errstate(all="ignore"):
        (_, below), (_, above) = (solver.solve(tau + side * width, start) for side in (-1, 1))
    rise = below - above
    real = (
        rise
        > 1e-11 * np.maximum(np.abs(block.target - below), np.abs(block.target - above)) + 1e-11 * np.abs(rise).max()
    )
    scale = float(rise[real].mean()) / (2 * width) if real.any() else math.nan
    densities = block.weighted(np.where(real, 2 * width * scale / np.where(real, rise, 1), 0))
    axes = subspace.spread(subspace.locate(factor, factor.root))
    values, vectors = np.linalg.eigh(axes.T @ np.asarray(solver.exact.x.gram(densities)) @ axes)
    flat = values <= 1e-12 * values.max(initial=0)
    inverse, noise = (
        (vectors[:, ~flat] / values[~flat]) @ vectors[:, ~flat].T,
        1e-11 * float(np.abs(block.target).mean()),
    )

    def of_block(block: Block) -> tuple[Array, None]:
        return scale * block.weighted(tau - (block.target - block.x.times(coef) < -noise)), None

    classical = Covariance(scale, design.count - factor.rank)
    unknown = vectors[:, flat] @ vectors[:, flat].T if flat.any() else None
    return Scores(
        design, of_block, factor.root, classical, design.count, factor.growth, "a quantile fit does not have", inverse
    ), unknown


def _local_density_covariance(design: Design, factor: Factor, coef: Array, tau: float) -> Covariance:
    scores, unknown = _density_scores(design, factor, coef, tau)
    assert scores.inverse_jacobian is not None
    if design.schema.reader.weights is None:
        meat = scores.inverse_jacobian @ scores.inverse_jacobian
    else:
        meat = scores.meat(
            np.asarray(design.reduce(lambda block: scores.parts(block)[0].gram(block.weighted(block.weighted(1)))))
        )
    return replace(scores.classical, label="local density", meat=tau * (1 - tau) * meat, unknown=unknown)
