"""Profile-likelihood intervals for the variances and correlations of a mixed model.

The likelihood is taken in σ and in a Cholesky factor of each covariance matrix. Turning that factor's axes makes the
quantity under study one of its entries, or a linear constraint on them, and SciPy maximises over the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from scipy import optimize, special
from scipy.linalg import block_diag

from betahat.arrays import Array, label_index
from betahat.linalg.search import root_beyond
from betahat.linalg.triangular import triangle_of
from betahat.models.mixed.effects import RandomEffects
from betahat.models.mixed.problem import Problem
from betahat.models.reml.parameters import gradient_matrix, lower_triangle, spans_of
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

_WIDEST = 1e6  # times the typical size of a standard deviation: a limit beyond that is infinite
_OFF_BOUNDARY = 0.03  # of a typical entry: a search that starts from a variance of exactly 0 cannot leave it
_PRECISION = 1e-7  # of a limit, relative to the typical size of its parameter


@dataclass
class _Surface:
    """The deviance in x: σ, and then the entries of each component's Cholesky factor in that component's `axes`.

    All are in units of the estimate of σ.
    """

    problem: Problem
    axes: list[Array]
    estimate: Array
    sizes: Array
    """A typical change in each entry."""
    squares: float
    """The least-squares residual sum of squares."""

    @staticmethod
    def of(problem: Problem, roots: Sequence[Array], axes: list[Array], squares: float) -> _Surface:
        estimate, sizes = [np.ones(1)], [np.array([problem.nobs**-0.5])]
        owners = [grouping for grouping in problem.groupings for _ in grouping.components]
        for root, own, grouping in zip(roots, axes, owners, strict=True):
            factor = triangle_of(root.T @ own).T
            factor *= np.where(factor.diagonal() < 0, -1, 1)
            rows, columns = lower_triangle(len(root))
            estimate.append(factor[rows, columns])
            sizes.append(np.sqrt((np.square(factor).sum(axis=1)[rows] + 1 / grouping.weight) / grouping.levels.size))
        return _Surface(problem, axes, np.concatenate(estimate), np.concatenate(sizes), squares)

    def deviance(self, x: Array) -> tuple[float, Array]:
        """With its gradient."""
        sigma, spans, roots = x[0], spans_of([len(own) * (len(own) + 1) // 2 for own in self.axes]), []
        for axes, span in zip(self.axes, spans, strict=True):
            factor = np.zeros_like(axes)
            factor[lower_triangle(len(axes))] = x[1:][span] / sigma
            roots.append(axes @ factor)
        theta = np.concatenate([(root @ root.T)[lower_triangle(len(root))] for root in roots])
        if (likelihood := self.problem.model.at(theta)) is None:
            return math.inf, np.zeros(len(x))
        # The ratio of the best σ² for this θ to the one in x undoes the profiling.
        ratio, df = self.squares * likelihood.residual_norm**2 / likelihood.df / sigma**2, likelihood.df
        slopes = likelihood.gradient - df * (ratio - 1) * likelihood.slopes[1][:, -1, -1]
        gradient = [
            2 * (axes.T @ gradient_matrix(slopes[span], len(axes)) @ root)[lower_triangle(len(axes))]
            for axes, root, span in zip(self.axes, roots, spans, strict=True)
        ]
        along_sigma = -2 * (df * (ratio - 1) + slopes @ theta)
        return likelihood.deviance + df * (ratio - 1 - math.log(ratio)), np.concatenate(
            [[along_sigma], *gradient]
        ) / sigma

    def profile(
        self, constrain: Callable[[float], tuple[Array, Array]], positive: Sequence[int]
    ) -> Callable[[float], float]:
        """The rise in deviance as a function of a value, for which `constrain` gives x as origin + map @ z.

        z has the places of x, and those in `positive` may not be negative.
        """
        least, low = self.deviance(self.estimate)[0], np.full(len(self.sizes), -np.inf)
        low[list(positive)], low[0] = 0, 1 / _WIDEST
        latest = self.estimate / self.sizes

        def rise(value: float) -> float:
            nonlocal latest
            origin, mapping = constrain(value)

            def objective(scaled: Array) -> tuple[float, Array]:
                deviance, gradient = self.deviance(origin + mapping @ (scaled * self.sizes))
                return deviance - least, (gradient @ mapping) * self.sizes

            start = np.where(np.abs(latest) < _OFF_BOUNDARY, _OFF_BOUNDARY, latest)
            bounds, options = optimize.Bounds(low / self.sizes, np.inf), {"ftol": 1e-11, "gtol": 1e-5}
            found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
            latest = found.x
            return float(found.fun)

        return rise

    def spread_limits(self, place: int, critical: float) -> tuple[float, float]:
        """Those of the entry at `place`, which is a standard deviation."""
        unit = np.eye(len(self.sizes))[place]
        floor, start, step = (
            (place == 0) / _WIDEST * 10,
            self.estimate[place],
            self.sizes[place] * math.sqrt(critical / 2),
        )
        lower, upper = (
            root_beyond(_beyond(rise, critical), start, sign * step, end, _PRECISION * step)
            for sign, end in ((-1, floor), (1, _WIDEST * (start + step)))
            for rise in [self.profile(lambda value: (value * unit, np.diag(1 - unit)), [])]
        )
        return lower or 0.0, math.inf if upper is None else upper

    def correlation_limits(self, first: int, size: int, slant: float, start: float, critical: float) -> Array:
        """Those of the correlation of the first axis with `slant` times it plus the second.

        The factor's entries [0, 0], [1, 0] and [1, 1] are at `first`, `first` + 1 and `first` + `size`.
        """

        def constrain(value: float) -> tuple[Array, Array]:
            mapping = np.eye(len(self.sizes))
            mapping[first + 1, [first, first + 1, first + size]] = -slant, 0, value
            mapping[first + size, first + size] = math.sqrt(max(1 - value * value, 0))
            return np.zeros(len(mapping)), mapping

        step = min(self.sizes[first] / max(self.estimate[first], self.sizes[first]) * (1 - start**2) + 1e-3, 0.5)
        limits = [
            root_beyond(
                _beyond(self.profile(constrain, [first, first + size]), critical), start, end * step, end, _PRECISION
            )
            for end in (-1.0, 1.0)
        ]
        return np.array([end if limit is None else limit for limit, end in zip(limits, (-1.0, 1.0), strict=True)])


def _beyond(rise: Callable[[float], float], critical: float) -> Callable[[float], float]:
    """The root of the rise is nearly linear in the parameter, so its crossing is found in few steps."""
    return lambda value: math.sqrt(max(rise(value), 0)) - math.sqrt(critical)


def variance_intervals(
    problem: Problem, random: RandomEffects, scale: float, norm: float, level: float, sigma: float
) -> pd.DataFrame:
    """The table of `MixedFit.variance_intervals`. `scale` is the σ that the search ended at, and `norm` the length of
    the least-squares residuals.
    """
    critical, squares = float(special.chdtri(1, 1 - level)), (norm / scale) ** 2
    roots = [root / scale for own in random.groupings for root in own.roots]
    plain = [np.eye(len(root)) for root in roots]
    starts = [1 + span.start for span in spans_of([len(root) * (len(root) + 1) // 2 for root in roots])]
    owners = [(own, part) for own in random.groupings for part in own.terms.components]
    rows: dict[str, Sequence[float]] = {}
    for place in sorted(range(len(owners)), key=lambda place: owners[place][0].terms.places):
        own, part = owners[place]
        names, label, functions = own.terms.names[part.named], own.terms.label, np.linalg.inv(part.triangle)

        def turned(chosen: list[int], place: int = place, functions: Array = functions) -> tuple[_Surface, Array]:
            axes, triangle = np.linalg.qr(functions[chosen].T, mode="complete")
            signs = np.where(triangle.diagonal() < 0, -1, 1)
            axes = axes @ block_diag(np.diag(signs), np.eye(len(axes) - len(chosen)))
            surface = _Surface.of(problem, roots, [*plain[:place], axes, *plain[place + 1 :]], squares)
            return surface, triangle[: len(chosen)] * signs[:, None]

        for j, name in enumerate(names):
            surface, triangle = turned([j])
            limits = np.array(surface.spread_limits(starts[place], critical)) * triangle[0, 0] * scale
            rows[f"var({name} | {label})"] = np.square([own.spreads[part.named][j], *limits]).tolist()
        for i, j in combinations(range(part.size), 2):
            (surface, triangle), estimate = turned([i, j]), own.correlations()[part.named, part.named][i, j]
            slant = triangle[0, 1] / triangle[1, 1]
            limits = surface.correlation_limits(starts[place], part.size, slant, np.nan_to_num(estimate), critical)
            rows[f"cor({names[i]}, {names[j]} | {label})"] = [estimate, *limits]
    limits = np.array(_Surface.of(problem, roots, plain, squares).spread_limits(0, critical)) * scale
    rows["var(Residual)"] = np.square([sigma, *limits]).tolist()
    columns = dict(zip(("estimate", "lower", "upper"), np.array(list(rows.values())).T, strict=True))
    facts = [f"{level * 100:g}% limits from the profile of the {'restricted ' * problem.reml}likelihood"]
    return result_table(columns, label_index(tuple(rows), "parameter"), "Variances and correlations", facts=facts)
