"""Fit a whole batch of simulated responses at once. Responses are n x replications.

A design's arrays are matrices, or have a leading axis of replications where the design is drawn anew for each.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.inference.distributions import t_critical
from betahat.inference.linear import chi_square_limits
from betahat.inference.sandwich.hc import leverage_divisor
from betahat.inference.sandwich.newey_west import default_lags
from betahat.inference.sandwich.scores import LEVERAGE_ONE
from betahat.linalg.batched import apply, cholesky_batch, row_products, symmetric
from betahat.models.glm.families import Family
from betahat.simulation.tally import Draws

_NOT_ESTIMABLE = "the design does not determine every coefficient"
_NO_MAXIMUM = "no finite estimate: separation, a mean at the end of its range, or a coefficient that is not estimable"
_MOST_STEPS = 50


def by_replication(values: Any) -> Any:
    """A vector, or one for each replication, as columns."""
    return values[:, None] if values.ndim == 1 else values.T


@dataclass(frozen=True)
class Projector:
    basis: Any
    """r x n, with orthonormal rows."""
    root: Any
    """p x r: from coordinates in the basis to coefficients. A row is NaN where its coefficient is not estimable."""
    _sandwiches: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(columns: Array, to_user: Array) -> Projector:
        """From r x n columns of full rank; a replication's that are not get NaN."""
        basis, triangle = np.linalg.qr(columns.mT)
        pivots, norms = np.abs(triangle.diagonal(0, -2, -1)), np.linalg.norm(columns, axis=-1)
        deficient = (pivots <= 1e-10 * norms).any(axis=-1)[..., None, None]
        root = to_user @ np.linalg.inv(np.where(deficient, np.eye(triangle.shape[-1]), triangle))
        return Projector(np.ascontiguousarray(basis.mT), np.where(deficient, np.nan, root))

    @property
    def df(self) -> int:
        return int(self.basis.shape[-1] - self.basis.shape[-2])

    def least_squares(self, y: Array) -> tuple[Array, Array, Array]:
        """Coefficients, residuals and their sums of squares."""
        effects = apply(self.basis, y)
        residuals = apply(self.basis.mT, -effects)
        residuals += y
        return apply(self.root, effects), residuals, np.einsum("ij,ij->j", residuals, residuals)

    @cached_property
    def _weights(self) -> Any:
        """p x n: from responses to coefficients."""
        return self.root @ self.basis

    def _sandwich(self, kind: str) -> Array:
        """p x n: from squared residuals to variances."""
        squares, (rank, size) = np.square(self._weights), self.basis.shape[-2:]
        if kind not in ("HC2", "HC3", "HC4"):
            return np.asarray(squares / (self.df / size if kind == "HC1" else 1))
        leverage = np.square(self.basis).sum(axis=-2, keepdims=True)
        on_exact_rows = (squares * (leverage >= 1 - LEVERAGE_ONE)).sum(axis=-1, keepdims=True)
        unknown = on_exact_rows > 1e-14 * squares.sum(axis=-1, keepdims=True)
        return np.where(unknown, np.nan, squares / leverage_divisor(kind, leverage, size / rank))

    def variances(self, kind: str, residuals: Array, rss: Array) -> Array:
        """The coefficients' estimated variances: "ols", "HC0" to "HC4", or "HAC"."""
        if kind == "ols":
            return np.asarray(by_replication(np.square(self.root).sum(axis=-1)) * (rss / self.df))
        weights, size = self._weights, self.basis.shape[-1]
        if kind not in self._sandwiches:
            self._sandwiches[kind] = self._sandwich(kind)
        variances = apply(self._sandwiches[kind], residuals * residuals)
        lags = default_lags(size) if kind == "HAC" else 0
        for lag in range(1, lags + 1):
            covariances = apply(weights[..., lag:] * weights[..., :-lag], residuals[lag:] * residuals[:-lag])
            variances += 2 * (1 - lag / (lags + 1)) * covariances
        return np.asarray(variances)


def _with_reason(draws: Draws, reason: str) -> Draws:
    if not math.isfinite(draws.estimate.sum()):
        draws.reasons = Counter({reason: int(np.count_nonzero(~np.isfinite(draws.estimate).all(axis=0)))})
    return draws


def linear_draws(
    projector: Projector, fitted: tuple[Array, Array, Array], kind: str, truth: Array, variance: float | None
) -> list[Draws]:
    """For the coefficients and, where the errors have a true `variance`, for sigma2 and sigma2_mle."""
    (coef, residuals, rss), df = fitted, projector.df
    se = np.sqrt(projector.variances(kind, residuals, rss))
    coefficients = _with_reason(Draws.judged(coef, se, truth, t_critical(0.025, df)), _NOT_ESTIMABLE)
    if variance is None:
        return [coefficients]
    low, high = chi_square_limits(df, 0.95)
    unknown = np.broadcast_to(np.nan, (2, len(rss)))
    covered = np.array([(rss >= low * variance) & (rss <= high * variance), unknown[0]])
    return [coefficients, Draws(rss / np.array([[df], [len(residuals)]]), unknown, covered, unknown)]


def glm_draws(projector: Projector, family: Family, y: Array, mean: Array, offset: Any, truth: Array) -> Draws:
    """The search starts from the true linear predictor, `mean`, which is sure to be in the link's range."""
    start = np.broadcast_to(apply(projector.basis, mean - offset), (projector.basis.shape[-2], y.shape[1]))
    points, roots = _maximise(projector.basis, family, y, np.broadcast_to(offset, y.shape), start)
    variances = sum(np.square(apply(projector.root, roots[:, j])) for j in range(len(roots)))
    draws = Draws.judged(apply(projector.root, points), np.sqrt(variances), truth, t_critical(0.025, math.inf))
    return _with_reason(draws, _NO_MAXIMUM)


def _maximise(basis: Array, family: Family, y: Array, offset: Array, point: Array) -> tuple[Array, Array]:
    """The estimates' coordinates and the roots of their covariances; NaN where the likelihood has no maximum.

    Fisher scoring with step halving, on the replications that have not converged yet.
    """
    rank, reps = basis.shape[-2], y.shape[1]
    products = row_products(basis) if basis.ndim == 2 else None

    def inverse_root(own: Array, information: Array) -> Array:
        if products is None:
            grams = np.moveaxis((own * information.T[:, None]) @ own.mT, 0, -1)
        else:
            grams = symmetric(products @ information, rank)
        _, root, kept = cholesky_batch(grams, 1e-7 * np.sqrt(np.abs(grams[range(rank), range(rank)])))
        return np.asarray(np.where(kept.all(axis=0), root, np.nan))

    def solved(root: Array, cross: Array) -> Array:
        return np.asarray(np.einsum("ijb,jb->ib", root, np.einsum("ijb,ib->jb", root, cross)))

    found, roots = np.full((rank, reps), np.nan), np.full((rank, rank, reps), np.nan)
    active: Array = np.arange(reps)
    step: Array = np.zeros(point.shape)
    best: Array = np.full(reps, np.inf)
    for _ in range(_MOST_STEPS):
        own = basis if products is not None else basis[active]
        half_deviance, score, information = family.rows(y, apply(own.mT, point) + offset)
        deviance, root = half_deviance.sum(axis=0), inverse_root(own, information)
        better = deviance <= best * (1 + 1e-12) + 1e-12
        point = np.where(better, point, point - step)
        step, best = np.where(better, solved(root, apply(own, score)), step / 2), np.where(better, deviance, best)
        point = point + step
        # Under separation the steps never shrink, so those replications run out of iterations.
        done = better & (np.square(step).sum(axis=0) < 1e-16 * len(y))
        found[:, active[done]], roots[..., active[done]] = point[:, done], root[..., done]
        going = ~done & np.isfinite(step).all(axis=0)
        if not going.any():
            break
        if not going.all():
            active, point, step, best, y, offset = (v[..., going] for v in (active, point, step, best, y, offset))
    return found, roots
