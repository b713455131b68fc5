"""Estimate and test contrasts among means, in memory that is proportional to the table."""

from __future__ import annotations

import string
from functools import partial

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import BetahatError
from betahat.inference.distributions import Test
from betahat.inference.functions import Columns, LinearFunctions, refined_columns, standard_errors, tested_columns
from betahat.inference.hypothesis import Hypothesis, sort_equations
from betahat.inference.means.contrasts import Contrasts
from betahat.inference.multiplicity.adjust import Adjustment, adjusted

MOST_IN_DUNNETT = 12_000
_BLOCK_VALUES = 2**20
_CANCELLATION = 1e-3  # a difference's variance below this share of its two means' has lost three digits in the sum
_ROUNDING = 1e-9  # a relative eigenvalue of the weights' cross-products that is 0 but for rounding
_LETTERS = string.ascii_letters


def contrast_columns(
    means: LinearFunctions, contrasts: Contrasts, level: float, alternative: str, family: Adjustment | None
) -> Columns:
    """The estimate table of the contrasts, which are worked out a block at a time."""
    weights, covariance = contrasts.weights, means.covariance
    count, step = weights.shape[0], max(1, _BLOCK_VALUES // max(means.matrix.shape[1], 1))
    values, se, norms, df = np.empty((4, count))
    estimable, left = np.ones(count, bool), np.arange(count)
    is_plain = covariance.is_classical and covariance.unknown is None and means.estimable.all()
    if contrasts.pairs is not None and count > step and is_plain:
        values[:], df[:] = weights @ means.values, covariance.df
        norms[:] = _distances(means.loadings, *contrasts.pairs)
        se[:], left = covariance.scale * norms, np.flatnonzero(np.isnan(norms))
    for start in range(0, len(left), step):
        rows = left[start : start + step]
        part = means.combined(weights[rows])
        values[rows], estimable[rows], norms[rows] = part.values, part.estimable, row_norms(part.loadings)
        se[rows], df[rows] = (
            standard_errors(covariance, part.values, part.loadings, norms[rows]),
            covariance.dfs(part.loadings),
        )

    def loadings(counted: Array) -> Array:
        """Those of the counted contrasts; for Scheffé's rank, of fewer functions that span the same space."""
        own = weights[np.flatnonzero(counted)]
        if family is not None and family.method == "scheffe" and own.shape[0] > own.shape[1]:
            own = own / abs(own).sum(axis=1).reshape(-1, 1)
            sizes, axes = np.linalg.eigh(own.T @ own @ np.eye(own.shape[1]))
            own = axes[:, sizes > _ROUNDING * sizes[-1]].T
        elif own.shape[0] > MOST_IN_DUNNETT:
            raise BetahatError(f'Dunnett\'s adjustment takes at most {MOST_IN_DUNNETT:,} contrasts. Use adjust="holm".')
        return means.combined(own).loadings

    adjust = None if family is None else partial(adjusted, family, loadings=loadings, covariance=covariance)
    dfs = covariance.df if covariance.df_rule is None else df
    columns = tested_columns(values, se, dfs, covariance.noise * norms, estimable, level, alternative, adjust=adjust)
    return refined_columns(columns, lambda: means.combined(weights).loadings, covariance, 0, level, alternative, adjust)


def _distances(points: Array, first: Array, second: Array) -> Array:
    """The distances between pairs of rows, from their cross-products. NaN where that would lose digits."""
    centred = points - points.mean(axis=0)
    unit = np.abs(centred).max(initial=0) or 1.0
    products = (centred / unit) @ (centred / unit).T
    sizes = products.diagonal()[first] + products.diagonal()[second]
    squares = sizes - 2 * products[first, second]
    # Means that are the same function but for rounding are left to the exact route too.
    exact = (squares > _CANCELLATION * sizes) & (squares > (_ROUNDING * np.abs(points).max(initial=0) / unit) ** 2)
    return np.asarray(unit * np.sqrt(np.where(exact, squares, np.nan)))


def equality_test(means: LinearFunctions, differences: Contrasts) -> tuple[Test, int]:
    """The test that the estimable part of the differences is 0, and that part's dimension."""
    functions, space = means.combined(differences.weights), means.space
    matrix, sides = functions.matrix, -np.broadcast_to(functions.constants, len(functions.matrix))
    if not functions.estimable.all():
        equations = sort_equations(space, matrix, sides).estimable
        matrix, sides = equations[:, :-1], equations[:, -1]
    sizes = np.abs(matrix) @ np.abs(space.coef) + np.abs(sides)
    hypothesis = Hypothesis.of(space.loadings(matrix), matrix @ space.coef - sides, sizes)
    return hypothesis.test(means.covariance), hypothesis.df


def compact_letters(differs: Array, order: Array) -> list[str]:
    """Letters such that two means share one exactly when they do not differ (Piepho, 2004).

    `differs` is the square matrix of the tests' verdicts. The first letter goes to the first mean in `order`, and a
    mean that is not in `order` gets none.
    """
    alike = ~differs[np.ix_(order, order)]
    needed, groups = alike.copy(), []
    for first in range(len(order)):
        while needed[first].any():
            others = np.flatnonzero(needed[first])
            members = sorted({first, int(others[-1])})
            # The group grows until no further mean is like all of its members.
            candidates = alike[members].all(axis=0)
            for place in np.flatnonzero(candidates):
                if candidates[place]:
                    candidates &= alike[place]
            needed[np.ix_(candidates, candidates)] = False
            groups.append(candidates)
            if len(groups) > len(_LETTERS):
                raise BetahatError(
                    f"The means need more than {len(_LETTERS)} letters. Use pairs(), or choose levels with at=."
                )
    letters = [""] * len(differs)
    for letter, group in zip(_LETTERS, sorted(groups, key=lambda group: (~group).tolist()), strict=False):
        for row in order[group]:
            letters[row] += letter
    return letters
