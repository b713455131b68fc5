"""The restricted or full normal likelihood of y ~ N(Xβ, σ²Σ(θ)), with β and σ² profiled out, and its derivatives.

A model enters only through S = [Q, e]: an orthonormal basis Q of the design, and the least-squares residuals e scaled
to length 1. Σᵢ stands for ∂Σ/∂θᵢ. The formulas are those of Harville (1977, JASA 72, 320-338).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import EPS, Array
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import to_dense
from betahat.linalg.triangular import triangle_of


class RowCovariance(Protocol):
    """Σ at one value of θ, reduced to what the likelihood needs. None of it is n x n."""

    log_det: float

    @property
    def gram(self) -> Array:
        """S'Σ⁻¹S."""

    def slopes(self) -> tuple[Array, Array]:
        """The traces tr(Σ⁻¹Σᵢ), and the matrices S'Σ⁻¹ΣᵢΣ⁻¹S: the derivatives of `log_det` and of minus `gram`."""

    def curvature(self, mix: Array, exact: bool) -> Array:
        """The Hessian of `log_det` + tr(mix' `gram` mix). Unless `exact`, small and costly terms may be left out."""

    def information(self, mix: Array, exact: bool) -> Array:
        """tr(Σ⁻¹ΣᵢΣ⁻¹Σⱼ) - 2 tr(mix' S'Σ⁻¹ΣᵢΣ⁻¹ΣⱼΣ⁻¹S mix), for every i and j."""

    def squared(self, directions: Array) -> Array:
        """The sum of S'Σ⁻¹DΣ⁻¹DΣ⁻¹S over the rows d of `directions`, where D is the sum of dᵢΣᵢ."""


@dataclass(frozen=True)
class Model:
    """A family of covariances for `nobs` rows, and the likelihood to be maximised over it."""

    covariance: Callable[[Array], RowCovariance]
    """Σ(θ). It raises LinAlgError where that is not positive definite."""
    nobs: int
    reml: bool
    is_large: bool = False
    """Whether exact second derivatives cost so much that a search should begin with approximate ones."""

    def at(self, theta: Array) -> Likelihood | None:
        """The likelihood at θ, or None where it is not defined."""
        try:
            with np.errstate(all="ignore"):
                likelihood = Likelihood(self.covariance(theta), self.nobs, self.reml)
        except np.linalg.LinAlgError:
            return None
        return likelihood if math.isfinite(likelihood.deviance) else None


class Likelihood:
    """The profiled deviance, -2 log-likelihood up to a constant, at one θ."""

    def __init__(self, covariance: RowCovariance, nobs: int, reml: bool) -> None:
        self.covariance, self.nobs, self.reml = covariance, nobs, reml
        self.factor = np.linalg.cholesky(covariance.gram)
        """The lower Cholesky factor of S'Σ⁻¹S."""
        self.rank = len(self.factor) - 1
        self.df = nobs - self.rank if reml else nobs
        """The divisor of the residual sum of squares in the estimate of σ²."""
        self._weights = np.append(np.full(self.rank, float(reml)), self.df)
        self.deviance = covariance.log_det + 2 * float(self._weights @ np.log(self.factor.diagonal()))

    @cached_property
    def whitener(self) -> Array:
        """The upper triangle J with J'S'Σ⁻¹SJ = I. The last column of SJ is the generalised residual, scaled."""
        return np.asarray(lapack.dtrtri(self.factor, lower=1)[0].T)

    @property
    def residual_norm(self) -> float:
        """The root of r'Σ⁻¹r, in units of the length of the least-squares residuals."""
        return float(self.factor[-1, -1])

    @property
    def residual_mix(self) -> Array:
        """The combination of the columns of S that gives the generalised residuals. Its last entry is 1."""
        return np.asarray(self.whitener[:, -1] * self.residual_norm)

    @property
    def rounding(self) -> float:
        """How far rounding may move the deviance. Small pivots of the Gram matrix come from cancellation."""
        pivots = np.square(self.factor.diagonal())
        return 16 * EPS * (abs(self.deviance) + float(self._weights @ (max(1.0, pivots.max()) / pivots)))

    @cached_property
    def slopes(self) -> tuple[Array, Array]:
        """As `RowCovariance.slopes`, with the matrices in the coordinates of `whitener`."""
        traces, grams = self.covariance.slopes()
        return traces, self.whitener.T @ grams @ self.whitener

    @cached_property
    def gradient(self) -> Array:
        """The deviance's first derivatives."""
        traces, grams = self.slopes
        return np.asarray(traces - grams.diagonal(axis1=1, axis2=2) @ self._weights)

    def hessian(self, exact: bool = True) -> Array:
        """The deviance's second derivatives. Unless `exact`, terms that fade with many groups are left out."""
        grams, rank = self.slopes[1], self.rank
        restricted = self.reml and exact
        mix = (self.whitener * np.sqrt(self._weights))[:, 0 if restricted else rank :]
        along = grams[:, rank] * np.sqrt(np.append(np.full(rank, 2.0 * self.df), self.df))
        hessian = self.covariance.curvature(mix, exact) - along @ along.T
        return np.asarray(hessian - self._design_products() if restricted else hessian)

    def _design_products(self) -> Array:
        flat = self.slopes[1][:, :-1, :-1].reshape(len(self.gradient), -1)
        return np.asarray(flat @ flat.T)

    @property
    def scale_overlap(self) -> Array:
        """For each parameter, how much of a change in it acts as a change of log σ²."""
        traces, grams = self.slopes
        return np.asarray((traces - self.reml * np.trace(grams[:, :-1, :-1], axis1=1, axis2=2)) / self.df)

    def expected_hessian(self, exact: bool = True) -> Array:
        """Twice the Fisher information for θ, with σ² unknown."""
        restricted = self.reml and exact
        information = self.covariance.information(self.whitener[:, : self.rank * restricted], exact)
        information = information - self.df * np.outer(self.scale_overlap, self.scale_overlap)
        return np.asarray(information + self._design_products() if restricted else information)

    def undetermined(self, with_scale: bool = True, free: Array | None = None) -> Array:
        """The parameters that can change, together with σ² and each other, and leave the restricted likelihood alone.

        They are those in the null space of the information, whose rank is the same at almost every θ. Without
        `with_scale`, σ² is taken as known, and so are the parameters that are not `free`.
        """
        restricted = self if self.reml else Likelihood(self.covariance, self.nobs, True)
        sizes = np.sqrt(self.covariance.information(self.whitener[:, :0], True).diagonal())
        sizes = np.where(sizes > 0, sizes, 1.0)
        information, overlap = restricted.expected_hessian(), restricted.scale_overlap
        if not with_scale:
            information = information + restricted.df * np.outer(overlap, overlap)
        places = np.arange(len(sizes)) if free is None else np.flatnonzero(free)
        values, vectors = np.linalg.eigh((information / np.outer(sizes, sizes))[np.ix_(places, places)])
        return np.asarray(places[np.square(vectors[:, values < NO_INFORMATION]).sum(axis=1) > _INVOLVED])


NO_INFORMATION = 1e-11
"""The share of a parameter's information that may be rounding left from sums over many groups."""
_INVOLVED = 1e-8  # the squared entry of a null vector that is more than its rounding


def inverse_root(information: Array) -> Array:
    """Rows R with R'R the inverse of a symmetric matrix, leaving out the directions in which it has no information."""
    sizes = np.sqrt(np.abs(information.diagonal()))
    sizes[sizes == 0] = 1
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    kept = values > NO_INFORMATION
    return np.asarray((vectors[:, kept] / np.sqrt(values[kept])).T / sizes)


def normal_loglik(likelihood: Likelihood, residual_norm: float, volume: float) -> float:
    """The log-likelihood with its constants, given the length of the least-squares residuals.

    Under REML it includes the design's `log_volume`, as in lme4 and nlme.
    """
    constant = likelihood.df * (1 + math.log(2 * math.pi / likelihood.df) + 2 * math.log(residual_norm))
    return -(likelihood.deviance + constant) / 2 - likelihood.reml * volume


def log_volume(estimates: Estimates) -> float:
    """Half the logarithm of det X'WX, over the columns that are not aliased."""
    root = np.delete(to_dense(estimates.user.root), estimates.aliased, axis=0)
    return -float(np.log(np.abs(triangle_of(root).diagonal())).sum()) if root.size else 0.0
