"""Profile-likelihood intervals for the variances and correlations of a generalised linear mixed model.

A limit is the most extreme value that the quantity takes where the deviance has risen by at most a χ² quantile, which
one constrained search finds (Neale and Miller, 1997).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from scipy import optimize, special

from betahat.arrays import Array, label_index
from betahat.models.glmer.estimation import GlmerSolution
from betahat.models.glmer.search import LARGEST_SPREAD, relative_to
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

_PRECISION = 1e-9
"""That of a limit, as a share of how far one standard error moves its quantity."""
_AT_END = 1e-5
"""A limit within this share of the end of its range is that end."""
_ON_CONTOUR = 1e-4
"""The log-likelihood at any other limit has to be this near its critical value."""


def variance_intervals(found: GlmerSolution, level: float) -> pd.DataFrame:
    """The table of `GlmerFit.variance_intervals`."""
    drop, rows = float(special.chdtri(1, 1 - level)) / 2, {}
    for place, own in sorted(enumerate(found.random.groupings), key=lambda pair: pair[1].terms.places):
        names, label = own.terms.names, own.terms.label

        def quantity(point: Array, i: int, j: int, place: int = place) -> float:
            """The variance of a named effect, or the correlation of two."""
            grouping, whole = found.random.groupings[place], found.likelihood.roots(point)[place]
            moved = replace(grouping, roots=[whole[part.named, part.named] for part in grouping.terms.components])
            return float(moved.spreads[i] ** 2 if i == j else moved.correlations()[i, j])

        for part in own.terms.components:
            members, may_vanish = range(part.named.start, part.named.stop), set()
            for j in members:
                limits = [_limit(found, partial(quantity, i=j, j=j), end, drop) for end in (0.0, math.inf)]
                rows[f"var({names[j]} | {label})"] = [own.spreads[j] ** 2, *limits]
                may_vanish |= {j} if limits[0] == 0 else set()
            for i, j in combinations(members, 2):
                limits = [-1.0, 1.0]
                if may_vanish.isdisjoint((i, j)):
                    limits = [_limit(found, partial(quantity, i=i, j=j), end, drop) for end in limits]
                rows[f"cor({names[i]}, {names[j]} | {label})"] = [own.correlations()[i, j], *limits]
    columns = dict(zip(("estimate", "lower", "upper"), np.array(list(rows.values())).T, strict=True))
    facts = [f"{level * 100:g}% limits from the profile of the likelihood"]
    return result_table(columns, label_index(tuple(rows), "parameter"), "Variances and correlations", facts=facts)


@np.errstate(all="ignore")
def _limit(found: GlmerSolution, quantity: Callable[[Array], float], end: float, drop: float) -> float:
    """The limit on the side of this `end` of the quantity's range; NaN if the search does not find it."""
    best, axes = found.maximum.point, found.maximum.axes
    if (estimate := quantity(best)) == end:
        return end
    rise = relative_to(found.likelihood, best, axes, found.maximum.nodes)[1]
    at = lru_cache(maxsize=2)(lambda *step: rise(np.array(step)))
    unit = float(np.nanmax([abs(quantity(best + step) - estimate) for step in (*axes.T, *-axes.T)]))
    # A search that starts from a variance of exactly 0 could not leave it.
    start = np.where(np.arange(len(best)) < found.likelihood.rank, 0, 0.05)
    result = optimize.minimize(
        lambda step: (estimate - quantity(best + axes @ step)) / math.copysign(unit, end - estimate),
        start,
        jac="3-point",
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda step: drop - at(*step)[0], "jac": lambda step: -at(*step)[1]},
        options={"ftol": _PRECISION, "maxiter": 200},
    )
    point, slack = best + axes @ result.x, drop - at(*result.x)[0]
    is_huge = max(np.abs(root).max() for root in found.likelihood.roots(point)) > LARGEST_SPREAD
    if slack > -_ON_CONTOUR and (abs(quantity(point) - end) < _AT_END * unit or (is_huge and end == math.inf)):
        return end
    return quantity(point) if result.success and abs(slack) < _ON_CONTOUR else math.nan
