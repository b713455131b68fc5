"""The null distribution of a residual statistic given the design, by simulation (Dufour and others, 2004).

Under independent normal errors the residuals' direction depends on the design alone. So residuals of standard normal
draws give the exact distribution of any statistic that ignores their scale.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.runtime.random_streams import stream

ENOUGH_TO_COUNT = 999
"""From so many draws a p-value is their share beyond the statistic; fewer are smoothed by a gamma distribution."""
_FEW_ROWS = 50
_CROWDED = 0.25
"""The χ² laws ignore a shift of about r^1.5 / n standard deviations, which is harmless up to here."""
_BATCH_VALUES = 2**20
_TIE = 1e-9
"""Statistics within this share of each other are equal."""


def draws_needed(rows: int, rank: int) -> int:
    """How many draws to make; 0 where the rows are so many for the columns that the large-sample laws hold."""
    if rows <= _FEW_ROWS:
        return 2 * ENOUGH_TO_COUNT + 1
    return 0 if rank**1.5 < _CROWDED * rows else int(np.clip(_BATCH_VALUES // rows, 100, ENOUGH_TO_COUNT))


def simulated(
    statistics: Mapping[str, Callable[[Array], Array]], residuals_of: Callable[[Array], Array], rows: int, reps: int
) -> dict[str, Array]:
    """Each statistic's sorted values on `reps` x `rows` residuals. The seed is fixed, so that results repeat."""
    step, parts = max(1, _BATCH_VALUES // rows), []
    for start in range(0, reps, step):
        residuals = residuals_of(stream(0, start).standard_normal((min(step, reps - start), rows)))
        parts.append([statistic(residuals) for statistic in statistics.values()])
    return dict(zip(statistics, np.sort(np.concatenate(parts, axis=1)), strict=True))


def p_value(statistic: float, draws: Array) -> float:
    """The chance of a statistic at least as large."""
    if len(draws) >= ENOUGH_TO_COUNT or draws.std() <= _TIE * draws.mean():
        # Some designs fix a statistic, which then ties with every draw to within rounding.
        return float((np.count_nonzero(draws >= statistic * (1 - _TIE)) + 1) / (len(draws) + 1))
    scale = draws.var(ddof=1) / draws.mean()
    return float(special.gammaincc(draws.mean() / scale, statistic / scale))


def holds_its_level(draws: Array, critical: float) -> bool:
    """Whether the 5% test that rejects above `critical` has an actual size between 2.5% and 7.5%."""
    return 0.025 <= p_value(critical, draws) <= 0.075
