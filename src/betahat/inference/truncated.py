"""Tests and limits that are conditional on the search that chose the model (Lee, Sun, Sun and Taylor, 2016).

Move the data along the direction of the tested function, holding all else fixed. The search still chooses the same
model on some intervals of that line. Given the selection, the t statistic is Student's, truncated to those intervals.
A joint test is the same with F, along the ray from the hypothesis through the estimate (Loftus and Taylor, 2015).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import Adjust, Covariance
from betahat.inference.distributions import f_tail
from betahat.inference.inversion import accepted_range
from betahat.inference.multiplicity.adjust import adjusted_p_values

_UNDERFLOW = 1e-280
"""A tail below this is taken from its asymptotic series, in logarithms."""


def conditional_columns(
    columns: dict[str, Array],
    loadings: Array,
    covariance: Covariance,
    nulls: Any,
    level: float,
    alternative: str,
    adjust: Adjust | None,
) -> dict[str, Array]:
    """The estimate table `columns` with its p-values and limits made conditional on the covariance's `selection`.

    A multiplicity adjustment is applied to the t statistics that have the conditional p-values.
    """
    selection, rows = covariance.selection, np.flatnonzero(np.isfinite(columns["statistic"]))
    assert selection is not None
    found = {name: columns[name].copy() for name in ("p_value", "lower", "upper")}
    if not selection.df:
        return columns | {name: np.full(len(values), np.nan) for name, values in found.items()}
    if not len(rows) or not selection.sigma:
        return columns
    norms, distances = row_norms(loadings[rows]), (columns["estimate"] - nulls)[rows]
    se = columns["se"][rows] if covariance.is_sandwich else selection.sigma * norms
    dfs = columns["df"] if covariance.is_sandwich else np.full(len(columns["df"]), float(selection.df))
    moves = selection.moves(loadings[rows] / norms[:, None], -distances / norms) * (norms / se)[:, None, None]

    def p_values(t: Array) -> Array:
        return _p_values(t, moves, dfs[rows], alternative)

    found["p_value"][rows], alphas = p_values((distances / se)[:, None])[:, 0], np.full(len(dfs), 1 - level)
    if adjust is not None:
        df = dfs if covariance.is_sandwich else selection.df
        found["p_value"], alphas = adjusted_p_values(found["p_value"], df, alternative, level, adjust)
    below, above = accepted_range(p_values, distances / se, alphas[rows])
    if alternative != "less":
        found["lower"][rows] = columns["estimate"][rows] - below * se
    if alternative != "greater":
        found["upper"][rows] = columns["estimate"][rows] + above * se
    return columns | found


def conditional_p_value(step: Array, count: int, wald: float, df: float, covariance: Covariance) -> float:
    """Of `count` restrictions that hold after the estimates move by `-step`, whose scaled Wald statistic is `wald`."""
    selection, length = covariance.selection, float(row_norms(step[None])[0])
    assert selection is not None
    if not selection.df:
        return math.nan
    if not length or not selection.sigma:
        return float(f_tail(wald / count, count, df))
    sigma, df = (length / math.sqrt(wald), df) if covariance.is_sandwich else (selection.sigma, selection.df)
    radius = length / sigma
    moves = selection.moves(step[None] / length, np.array([-length])) / sigma
    if count == 1:
        return float(_p_values(np.array([[radius]]), moves, np.array([df]), "two-sided")[0, 0])
    lower, upper = np.maximum(radius + moves[0].T, 0)
    return math.exp(_log_mass(np.maximum(lower, radius), upper, count, df) - _log_mass(lower, upper, count, df))


def _p_values(t: Array, moves: Array, dfs: Array, alternative: str) -> Array:
    """For k x m statistics, each of which can change by k x intervals x 2 `moves` and still be selected."""
    t, dfs = t[:, :, None], dfs[:, None, None]
    lower, upper = t + moves[:, None, :, 0], t + moves[:, None, :, 1]

    def log_mass(lower: Array, upper: Array) -> Array:
        # The negative part of each interval is mirrored.
        inner, outer = np.concatenate([lower, -upper], axis=-1), np.concatenate([upper, -lower], axis=-1)
        return _log_mass(np.maximum(inner, 0), np.maximum(outer, 0), 1, dfs)

    if alternative == "two-sided":
        beyond = np.logaddexp(log_mass(np.maximum(lower, abs(t)), upper), log_mass(lower, np.minimum(upper, -abs(t))))
    elif alternative == "greater":
        beyond = log_mass(np.maximum(lower, t), upper)
    else:
        beyond = log_mass(lower, np.minimum(upper, t))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.minimum(np.exp(beyond - log_mass(lower, upper)), 1))


@np.errstate(all="ignore")
def _log_mass(lower: Array, upper: Array, count: int, df: Any) -> Array:
    """The log of the chance that √(count F) lies in one of the intervals along the last axis. Some may be empty."""
    filled, masses = lower < upper, np.full(lower.shape, -np.inf)
    inner, outer = _log_tail(np.array([lower[filled], upper[filled]]), count, np.broadcast_to(df, lower.shape)[filled])
    masses[filled] = inner + np.log(-np.expm1(np.minimum(outer - inner, 0)))
    return np.asarray(np.logaddexp.reduce(masses, axis=-1))


def _log_tail(radius: Array, count: int, df: Array) -> Array:
    """log P(count F > radius²)."""
    tail = special.fdtrc(count, df, radius**2 / count)
    a, b, x = df / 2, count / 2, df / (df + radius**2)
    series = a * np.log(x) + b * np.log1p(-x) - np.log(a) - special.betaln(a, b) - np.log1p(-x * (a + b) / (a + 1))
    return np.asarray(np.where(tail > _UNDERFLOW, np.log(tail), series))
