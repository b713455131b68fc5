"""The within transformation: columns less their least-squares fit on the absorbed effects (Frisch, Waugh, Lovell)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.bordered import Symmetric, to_dense
from betahat.linalg.cholesky import MILD_GROWTH, Cholesky, Weigh, factorise, prior_weights
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Rows
from betahat.linalg.triangular import factor_and_inverse

TOLERANCE = 1e-9
"""The relative error asked of a transformed column. The coefficients' error is about its square."""
_ACCEPTED = 3e-9
"""Where rounding has stopped the solver with more than this, another pass goes on from the transformed rows."""
_MOST_PASSES = 8


def level_sums(terms: Sequence[LevelColumns], values: Sequence[Array] | Array, weights: Array | None) -> Array:
    """D'Wv for k x n values, over all terms: k x width."""
    weighted = values if weights is None else [row * weights for row in values]
    return np.hstack([term.cross(weighted) for term in terms])


def column_products(terms: Sequence[LevelColumns], values: Array, weights: Array | None) -> tuple[Array, Array]:
    """V'WV and D'WV on a block of rows, which is all that the transformation needs of them."""
    return cross_product(values, weights), level_sums(terms, values, weights)


def level_values(terms: Sequence[LevelColumns], effects: Array) -> Array:
    """Da: the sum of each row's effects, for a full vector or for k of them."""
    total, start = terms[0].times(effects[..., : terms[0].width]), terms[0].width
    for term in terms[1:]:
        total += term.times(effects[..., start : start + term.width])
        start += term.width
    return total


def less_effects(terms: Sequence[LevelColumns], values: Array, effects: Array) -> Array:
    """v - Da, as a new array. The largest term goes first: where it takes nearly all of v, that difference is exact."""
    starts = np.cumsum([0, *(term.width for term in terms)])
    for t in sorted(range(len(terms)), key=lambda t: -terms[t].width):
        fitted = terms[t].times(effects[..., starts[t] : starts[t + 1]])
        values = np.subtract(values, fitted, out=fitted)
    return values


@dataclass(frozen=True)
class Within:
    """The transformation of k columns V, which become V - D effects'."""

    effects: Array
    gram: Array
    """Of the transformed columns."""
    sizes: Array
    """For each column, the length whose last bits are uncertain, from its data's rounding and the solver's error."""
    absorbed: Array
    """Which columns the effects leave nothing of."""


def within(
    solver: LevelSolver, products: tuple[Array, Array], again: Callable[[Array], tuple[Array, Array]], raw: Array
) -> Within:
    """From the columns' `column_products`, and their lengths `raw` before any centring.

    The transformed Gram matrix is V'WV less what the effects explain. Where that difference cancels, `again(effects)`
    takes the products of the transformed rows, and what the effects explain of those corrects them.
    """
    (gram, sums), effects, spent = products, np.zeros(products[1].shape), np.zeros(len(raw))
    for attempt in range(_MOST_PASSES):
        squares = gram.diagonal()
        found = solver.solve(sums, 0.0 if attempt else TOLERANCE, squares)
        effects += found.effects
        gram, spent = gram - found.explained, spent + found.sizes
        lengths, before = np.sqrt(np.maximum(gram.diagonal(), 0)), np.sqrt(squares + found.sizes**2)
        errors = found.errors + solver.rounding * found.sizes
        # A length measured on the rows is an upper bound, whatever the solver's error.
        absorbed = np.sqrt(squares) <= 10 * EPS * (raw + spent)
        left = np.flatnonzero(~absorbed)
        if attempt:
            is_settled = (before <= 2 * lengths)[left].all()
        else:
            is_settled = _is_mild(gram[np.ix_(left, left)], before[left])
        if is_settled and (found.errors <= _ACCEPTED * lengths)[left].all():
            gram[absorbed] = gram[:, absorbed] = 0
            return Within(effects, gram, raw + spent + errors * bool(attempt) / (10 * EPS), absorbed)
        gram, sums = again(effects)
    raise ConvergenceError(
        "The absorbed effects could not be taken out of the columns to 8 digits. "
        "Look for weights of very different sizes, or absorb fewer or coarser terms."
    )


def factor_within(rows: Rows, gram: Symmetric, sizes: Array, weigh: Weigh = prior_weights) -> Cholesky:
    """The Cholesky factor of transformed columns, whose rounding is that of their `Within.sizes`."""
    factor = factorise(rows, gram, lambda _: sizes, weigh, None)
    if factor.rank == len(sizes):
        return factor
    # What rounding leaves of an absorbed combination is no part of any relation.
    null = to_dense(factor.null)
    is_noise = np.abs(null) <= row_norms(factor.root)[:, None] * factor.null_tolerance
    null = np.where(is_noise & factor.kept[:, None], 0.0, null)
    return replace(factor, null=null, null_error=factor.null_tolerance)


def _is_mild(gram: Array, sizes: Array) -> bool:
    """Whether each column keeps enough of its size, after the effects and the earlier columns, for one pass to do."""
    if not len(gram):
        return True
    if not (gram.diagonal() > 0).all():
        return False
    _, kept, inverse = factor_and_inverse(gram, sizes / MILD_GROWTH)
    return bool(kept.all() and np.linalg.norm(inverse.T @ np.diag(sizes), axis=1).max() <= MILD_GROWTH)
