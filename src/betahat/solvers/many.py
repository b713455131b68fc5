"""Thousands of small least-squares problems from their Gram matrices, with the rank rule of a single fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array
from betahat.design.schema import Schema
from betahat.linalg.batched import cholesky_batch, invert_upper_batch

FEW_PROBLEMS = 100
"""So many problems are cheap to fit singly, with every safeguard."""
GRAM_GROWTH = 32.0
REFINED_GROWTH = 2.0**14


@dataclass
class Solved:
    """Arrays with a problem on the last axis. Those that are not `sound` have to be fitted singly."""

    coef: Array
    spreads: Array
    estimable: Array
    rank: Array
    residual_norm: Array
    explained_norm: Array
    noise: Array
    sound: Array

    @staticmethod
    def blank(width: int, count: int) -> Solved:
        coef, spreads = np.full((2, width, count), np.nan)
        return Solved(
            coef,
            spreads,
            np.zeros((width, count), bool),
            np.zeros(count, np.int64),
            *np.full((3, count), np.nan),
            np.zeros(count, bool),
        )

    def put(self, places: Array | slice, part: Solved) -> None:
        for name, values in vars(part).items():
            getattr(self, name)[..., places] = values


def _times(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ijb,jkb->ikb", left, right))


def _lengths(columns: Array, axis: int = 0) -> Array:
    return np.asarray(np.sqrt(np.square(columns).sum(axis=axis)))


@dataclass
class _Factored:
    """Of the augmented columns [Z y] after the change of basis `mix`. All coefficients are for the original columns."""

    root: Array
    kept: Array
    residuals: Array
    """Column j: the combination that gives column j's residual on the earlier kept ones."""
    left: Array
    """The lengths of these residuals."""
    spread: Array
    """The size of the terms that cancel in each, in the basis that the Gram matrix was taken in."""

    @staticmethod
    def of(grams: Array, mix: Array | None, floors: Array) -> _Factored:
        size = len(grams)
        squares = grams[range(size), range(size)]
        triangle, kept = cholesky_batch(grams, np.maximum(floors, np.sqrt(squares) * 2.0**-15))
        above = triangle * np.triu(np.ones((size, size)), 1)[..., None]
        root = invert_upper_batch(triangle)
        residuals = np.eye(size)[..., None] - _times(root, above)
        left = np.sqrt(np.maximum(squares - np.square(above).sum(axis=0), 0))
        spread = np.sqrt(np.einsum("ib,ijb,ijb->jb", squares, residuals, residuals))
        if mix is not None:
            root, residuals = _times(mix, root), _times(mix, residuals)
        return _Factored(root, kept, residuals, left, spread)


def solve_many(
    schema: Schema, grams: Array, totals: Array, rows: Array, shifts: Array, again: Callable[[Array, Array], Array]
) -> Solved:
    """`grams` are those of [Z y], and `totals` the weighted sums of [Z y 1]; y is each response less its shift.

    `again(chosen, mix)` gives the Gram matrices of [Z y] mix from the rows, for the chosen problems.
    """
    size = len(grams)
    norms = np.sqrt(grams[range(size), range(size)])
    rounding = schema.basis.rounding(norms[:-1])
    tolerance = EPS * np.vstack(
        [10 * rounding + np.sqrt(rows) * norms[:-1], np.abs(shifts) * np.sqrt(totals[-1]) + 2 * norms[-1]]
    )
    first = _Factored.of(grams, None, tolerance)
    solved = _judged(schema, first, norms, tolerance, totals, shifts, GRAM_GROWTH)
    chosen = np.flatnonzero(~solved.sound & (rows > 0) & np.isfinite(first.spread).all(axis=0))
    if len(chosen) > FEW_PROBLEMS:
        mix, tolerance = first.residuals[..., chosen], tolerance[:, chosen]
        second = _Factored.of(again(chosen, mix), mix, np.einsum("ib,ijb->jb", tolerance, np.abs(mix)))
        solved.put(
            chosen,
            _judged(schema, second, norms[:, chosen], tolerance, totals[:, chosen], shifts[chosen], REFINED_GROWTH),
        )
    return solved


def _judged(
    schema: Schema, found: _Factored, norms: Array, tolerance: Array, totals: Array, shifts: Array, limit: float
) -> Solved:
    width, constant, kept = len(norms) - 1, schema.layout.constant, found.kept
    allowed = np.einsum("ib,ijb->jb", tolerance, np.abs(found.residuals))
    cancelling = np.sqrt(np.einsum("ib,ijb,ijb->jb", norms * norms, found.residuals, found.residuals))
    accurate = (found.spread <= GRAM_GROWTH * found.left) & (cancelling <= limit * found.left) & (found.left > allowed)
    dependent = np.hypot(found.left, 4 * EPS**0.5 * found.spread) <= allowed
    sound = np.where(kept, accurate, dependent).all(axis=0) & (
        (norms[-1] == 0) | ((norms[-1] > 1e-140) & (norms[-1] < 1e140))
    )

    def to_user(working: Array) -> Array:
        return schema.basis.to_user(working.reshape(width, -1)).reshape(working.shape)

    theta, root, aliased = -found.residuals[:width, width], found.root[:width, :width], ~kept[:width]
    coef, user_root = to_user(theta if constant is None else theta + constant[:, None] * shifts), to_user(root)
    spreads, estimable = _lengths(user_root, 1), ~aliased
    if aliased.any():
        null = to_user(found.residuals[:width, :width] * aliased)
        estimable = (np.abs(null) <= spreads[:, None] * (allowed[:width] + 1e-11 * cancelling[:width])).all(axis=1)
        sound &= ~(aliased & ((spreads > 0) | (coef != 0))).any(axis=0)
    residual = np.where(kept[width], found.left[width], 0)
    total = norms[-1] ** 2
    if constant is None:
        # Columns that add up to a constant unannounced change R², and are rare: a single fit finds them.
        sound &= np.square(np.einsum("ijb,ib->jb", root, totals[:width])).sum(axis=0) < (1 - 1e-6) * totals[-1]
    else:
        total = total - totals[width] ** 2 / totals[-1]
        sound &= (total * limit**2 >= 16 * norms[-1] ** 2) | (norms[-1] == 0)
    rank = kept[:width].sum(axis=0)
    explained = np.where(rank > (constant is not None), np.sqrt(np.maximum(total - residual**2, 0)), 0)
    sound &= np.isfinite(spreads).all(axis=0) & (aliased | (spreads > 0)).all(axis=0)
    return Solved(np.where(aliased, np.nan, coef), spreads, estimable, rank, residual, explained, allowed[width], sound)
