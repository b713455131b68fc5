"""The distributions that normal theory gives a simulation's statistics. For a GLM they are the large-sample limits.

Under a wrong model the true mean leaves a residual of its own. RSS / σ² is then noncentral χ², and the t and F
statistics, which divide by it, are doubly noncentral.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from betahat.arrays import Array, row_norms
from betahat.simulation.projector import Projector
from betahat.simulation.stage import Stage

_CENTRAL = 1e-10
"""A smaller noncentrality is rounding."""
_NODES = 400


@dataclass(frozen=True)
class Law:
    """A density, with its name for a plot's legend."""

    name: str
    pdf: Any


def law_of(stage: Stage, projector: Projector, whiten: bool, parameter: str, kind: str) -> Law | None:
    """Of a row's "estimate", its "t" = (estimate - truth) / se, or its "F" = (estimate / se)²."""
    scenario, targets = stage.scenario, stage.scenario.targets
    mean, place, df = stage.mean - stage.offset, targets.names.index(parameter), projector.df
    effects, _, (lack,) = projector.least_squares((stage.whitened(mean) if whiten else mean) / scenario.sigma)
    if scenario.family is not None:
        if lack > _CENTRAL:
            return None
        roots = np.sqrt(scenario.family.rows(np.zeros(len(mean)), stage.mean[:, 0])[2])
        weighted = Projector.of(projector.basis * roots, projector.loadings, projector.tested)
        assert weighted is not None
        projector, effects, df = weighted, weighted.basis @ (mean * roots[:, None]), 0
    if place < len(projector.loadings):
        sd = scenario.sigma * row_norms(projector.loadings)[place]
        centre = scenario.sigma * (projector.loadings[place] @ effects[:, 0]) + targets.constants[0, place]
        if kind == "estimate":
            return Law("normal", stats.norm(centre, sd).pdf)
        return (
            _t((centre - targets.truth[place]) / sd, df, lack) if kind == "t" else _f(1, (centre / sd) ** 2, df, lack)
        )
    if parameter in ("sigma2", "sigma2_mle"):
        scale = scenario.sigma**2 / (df if parameter == "sigma2" else len(mean))
        return Law(f"scaled {_chi_square(df, lack).name}", _chi_square(df, lack, scale).pdf)
    assert targets.equations is not None
    gaps = projector.tested @ effects[:, 0] - targets.equations[:, -1] / scenario.sigma
    return _f(len(gaps), gaps @ np.linalg.solve(projector.tested @ projector.tested.T, gaps), df, lack)


def _chi_square(df: float, noncentrality: float, scale: float = 1) -> Law:
    if noncentrality > _CENTRAL:
        return Law("noncentral χ²", stats.ncx2(df, noncentrality, scale=scale).pdf)
    return Law("χ²", stats.chi2(df, scale=scale).pdf)


def _divided(name: str, numerator: Any, df: int, lack: float, power: float) -> Law:
    """Of a variable with the density `numerator`, over a power of an independent noncentral χ² / df."""
    divisors = (stats.ncx2(df, lack).ppf((np.arange(_NODES) + 0.5) / _NODES) / df) ** power

    def pdf(values: Array) -> Array:
        return np.asarray(numerator(np.multiply.outer(values, divisors)) @ divisors / _NODES)

    return Law(name, pdf)


def _t(shift: float, df: int, lack: float) -> Law:
    """`df` is 0 where the variance is known."""
    if not df:
        return Law("normal", stats.norm(shift).pdf)
    if lack > _CENTRAL:
        return _divided("doubly noncentral t", stats.norm(shift).pdf, df, lack, 0.5)
    return Law("noncentral t", stats.nct(df, shift).pdf) if shift**2 > _CENTRAL else Law("t", stats.t(df).pdf)


def _f(count: int, noncentrality: float, df: int, lack: float) -> Law:
    """Where the variance is known, the statistic is the χ² itself."""
    if not df:
        return _chi_square(count, noncentrality)
    if lack > _CENTRAL:
        return _divided("doubly noncentral F", _chi_square(count, noncentrality, 1 / count).pdf, df, lack, 1)
    if noncentrality > _CENTRAL:
        return Law("noncentral F", stats.ncf(count, df, noncentrality).pdf)
    return Law("F", stats.f(count, df).pdf)
