"""Estimate the parameters of an error covariance by REML or ML, with the coefficients and σ profiled out.

`basis` is always an orthonormal basis of the design followed by the least-squares residuals, as rows.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, level_label
from betahat.errors import ConvergenceError, warn
from betahat.linalg.grouping import grouped_grams
from betahat.linalg.search import minimise_scalar
from betahat.models.gls.structures import Curve
from betahat.models.gls.whitening import Scaling, Whitening

_GRID = (-3.0, -1.5, -0.5, 0.0, 0.5, 1.5, 3.0)
_MOST_STEPS = 10_000


def best_on_curve(curve: Curve, basis: Array, reml: bool) -> Whitening:
    count = basis.shape[1] - (len(basis) - 1 if reml else 0)
    summary = curve.at(0).summarise(basis)

    @cache
    def deviance(x: float) -> float:
        whitening = curve.at(x)
        try:
            logs = 2 * np.log(np.linalg.cholesky(whitening.gram(summary)).diagonal())
        except np.linalg.LinAlgError:
            return math.inf
        return float(count * logs[-1] + whitening.log_det + (logs[:-1].sum() if reml else 0))

    rounding = 1e-10 + 1e-13 * count
    if all(abs(deviance(x) - deviance(0.0)) < rounding for x in (0.5, 1.5)):
        raise ConvergenceError(
            f"The likelihood does not depend on {curve.name}, as when the groups are also a term of the model. "
            f"Remove that term, or give {curve.name}."
        )
    low, high = curve.ends
    best = minimise_scalar(deviance, [x for x in _GRID if x >= low], low, high)
    # An end at 0 is independence, which is a model like any other.
    end = low if best < 0 else high
    if abs(end - best) < 1e-3 or deviance(end) <= deviance(best) + 10 * rounding:
        raise ConvergenceError(
            f"The likelihood keeps rising as {curve.name} nears {curve.at(end).params[curve.name]:.4g}, the end of "
            f"its range. Give {curve.name}, or change the terms: add a trend, or take differences."
        )
    if low == 0 and best < 1e-6:
        warn(
            f"{curve.name} is estimated as 0, since it cannot be negative where the gaps in time are fractional or all "
            "even. If neighbouring rows may be negatively correlated, count time in whole steps: 1, 2, 3."
        )
    return (curve.reported or curve.at)(best)


def best_group_variances(groups: Categories, basis: Array, reml: bool) -> Scaling:
    """Each variance is its group's residual sum of squares over its share of the degrees of freedom."""
    labels, rank = [level_label(level) for level in groups.levels], len(basis) - 1
    grams, sizes = np.moveaxis(grouped_grams(groups.codes, len(labels), basis), -1, 0), np.bincount(groups.codes)
    variances = np.ones(len(labels))
    for _ in range(_MOST_STEPS):
        total = np.tensordot(1 / variances, grams, 1)
        inverse = np.linalg.inv(total[:rank, :rank])
        residual = np.append(-inverse @ total[:rank, rank], 1)
        shares = sizes - (np.tensordot(grams[:, :rank, :rank], inverse, 2) / variances if reml else 0)
        new = (grams @ residual @ residual) / np.maximum(shares, 1e-12)
        if (vanishing := (shares < 1e-9) | (new <= 1e-13 * new.max())).any():
            raise ConvergenceError(
                f"The variance of group {labels[int(vanishing.argmax())]!r} cannot be estimated: "
                "the model fits its rows exactly. Pool it with another group, or leave it out."
            )
        new /= new[0]
        if np.abs(new / variances - 1).max() < 1e-11:
            spreads = np.sqrt(new)
            return Scaling(spreads[groups.codes], dict(zip(labels, spreads.tolist(), strict=True)))
        variances = new
    raise ConvergenceError("The group variances did not converge, as when one tends to 0. Pool small groups.")
