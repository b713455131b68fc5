"""Satterthwaite's and Kenward and Roger's degrees of freedom, for a covariance whose parameters were estimated.

Both rest on how the coefficients' covariance Φ moves with those estimates. References: Giesbrecht and Burns (1985,
Biometrics 41, 477-486); Kenward and Roger (1997, Biometrics 53, 983-997); Halekoh and Højsgaard (2014, JSS 59, 9).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice
from betahat.inference.covariance import Covariance, fai_cornelius_df
from betahat.linalg.triangular import triangle_of
from betahat.models.reml.likelihood import Likelihood, inverse_root
from betahat.models.reml.search import Maximum

LABELS = {"satterthwaite": "model-based, Satterthwaite's df", "kenward-roger": "Kenward-Roger"}
_LEAST_DF = 0.05
"""Below this the t quantiles leave the range of floats; the interval is as good as the whole line already."""
_WHOLE = 1e-6
"""The search leaves an error of about this size, so df this near a whole number are shown as that number."""
_EXACT_F = 1e-6  # the same error, in the comparison of two of Kenward and Roger's sums


def check_options(method: object, df: object) -> tuple[str, str]:
    """The options `method` and `df` of a model, in lower case."""
    method, df = (value.lower() if isinstance(value, str) else value for value in (method, df))
    check_choice("method", method, ("reml", "ml"))
    check_choice("df", df, LABELS)
    if (method, df) == ("ml", "kenward-roger"):
        raise BetahatError('Kenward and Roger\'s method is derived for REML. Use method="reml", or df="satterthwaite".')
    return str(method), str(df)


def tidy_df(df: Array) -> Array:
    """Degrees of freedom without the search's error, where a balanced design makes them whole."""
    whole = np.round(df)
    return np.maximum(np.where(np.abs(df - whole) < _WHOLE * np.minimum(whole, 100), whole, df), _LEAST_DF)


@dataclass(frozen=True)
class EstimatedDf:
    """The `DfRule` of both methods. To first order the estimate of Φ, which is I in these coordinates, varies as
    I + Σ zᵣ changes[r], for independent standard normal zᵣ.
    """

    changes: Array
    usual: float
    """The df of a function that has no variance."""

    def of(self, directions: Array) -> Array:
        """2 v² / Var(v), for the estimated variance v of each function."""
        spread = np.zeros(len(directions))
        for change in self.changes:
            spread += np.square(np.vecdot(directions @ change, directions))
        return tidy_df(2 / np.where(spread > 0, spread, 2 / self.usual))

    def joint(self, directions: Array) -> tuple[float, float]:
        """Kenward and Roger's scale and df, which match the first two moments of the Wald statistic to an F."""
        changes, q = directions @ self.changes @ directions.T, len(directions)
        a1, a2 = float(np.square(np.trace(changes, axis1=1, axis2=2)).sum()), float(np.square(changes).sum())
        if abs(a1 - q * a2) <= _EXACT_F * a1:
            # All q variances move in proportion, as within one error stratum, and the F test is exact.
            return 1.0, float(tidy_df(np.array(2 * q / a2)))
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        with np.errstate(all="ignore"):
            rho = np.square((1 - a2 / q) / (1 - c2 * b)) * (1 + c1 * b) / (1 - c3 * b) / q
            df = float(4 + (q + 2) / (q * rho - 1))
        if a2 < q and 2 < df < math.inf and c2 * b < 1:
            return df * (1 - a2 / q) / (df - 2), df
        axes = np.linalg.eigh(np.einsum("rij,rkj->ik", changes, changes))[1]
        return 1.0, fai_cornelius_df(self.of(axes.T @ directions))


class SamplingErrors(NamedTuple):
    """Independent sources of error in the estimated covariance, each of one standard deviation."""

    scales: Array
    """The change that each makes in log σ²."""
    moves: Array
    """The change that each makes in θ. The last source moves σ² alone."""


def sampling_errors(maximum: Maximum, kind: str, free: Array | None = None) -> SamplingErrors:
    """How the estimates of σ² and θ vary, to first order.

    Satterthwaite's method takes the observed information at the maximum, where what lies on the boundary is known.
    Kenward and Roger's takes the expected information in the parameters that are `free`, by default all.
    """
    likelihood = maximum.likelihood
    if kind == "satterthwaite":
        moves, overlap = inverse_root(maximum.hessian) @ maximum.jacobian.T, likelihood.slopes[1][:, -1, -1]
    else:
        axes, overlap = np.eye(len(likelihood.gradient)), likelihood.scale_overlap
        axes = axes if free is None else axes[free]
        moves = inverse_root(axes @ likelihood.expected_hessian() @ axes.T) @ axes
    moves = math.sqrt(2) * moves  # The deviance's Hessian is twice the information.
    scales = np.append(-moves @ overlap, math.sqrt(2 / likelihood.df))
    return SamplingErrors(scales, np.vstack([moves, np.zeros(moves.shape[1])]))


def estimated_covariance(
    likelihood: Likelihood, errors: SamplingErrors, kind: str, sigma: float, rotation: Array | None = None
) -> Covariance:
    """The coefficients' covariance with its df, given the `sampling_errors` of the same `kind`.

    It is in the coordinates of the likelihood's `whitener`, or in those that the columns of `rotation` make of them.
    """
    (scales, moves), rank = errors, likelihood.rank
    whitener, meat, grams = likelihood.whitener[:rank, :rank], None, likelihood.slopes[1][:, :rank, :rank]
    slopes = (moves @ grams.reshape(len(grams), -1)).reshape(len(scales), rank, rank)
    if rotation is not None:
        whitener, slopes = whitener @ rotation, rotation.T @ slopes @ rotation
    identity = np.eye(slopes.shape[1])
    if kind == "kenward-roger":
        squared = whitener.T @ likelihood.covariance.squared(moves[:-1])[:rank, :rank] @ whitener
        meat = identity + 2 * (squared - (slopes @ slopes).sum(axis=0))
    df = likelihood.nobs - rank
    changes = slopes + scales[:, None, None] * identity
    if len(changes) > identity.size > 0:  # Only the sum of their outer products matters, and fewer have the same.
        changes = triangle_of(changes.reshape(len(changes), -1)).reshape(-1, *identity.shape)
    return Covariance(sigma, df, LABELS[kind], meat, df_rule=EstimatedDf(changes, df))
