"""Find the rows that a generalised linear model fits perfectly, and the coefficients that diverge to do so."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.design import Design
from betahat.inference.covariance import unit_rows
from betahat.linalg.factor import Factor
from betahat.linalg.rows import Block
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.solvers.likelihood import Likelihood, Separation

_NEARLY_FITTED = 1e-3
_ZERO = 1e-10
_WORKING_ROWS = 2000


@dataclass(frozen=True)
class Cone:
    """The directions `axes @ d` in which the likelihood never falls: those with `walls @ d >= 0`."""

    axes: Array
    walls: Array
    inside: Array

    def signs(self, functions: Array) -> Array:
        """For linear functions of d: the sign that each has throughout the cone, or NaN if it has both."""
        unit = unit_rows(functions, row_norms(functions))
        signs = np.sign(unit @ self.inside)
        if self.walls.shape == (len(self.inside),) * 2:
            along_edges = (unit * signs[:, None]) @ np.linalg.inv(self.walls)
            wrong = along_edges.min(axis=1) < -1e-8 * np.abs(along_edges).max(axis=1)
        else:
            wrong = np.array(
                [
                    np.linalg.norm(_project(self.walls, -row * sign)) > 1e-8
                    for row, sign in zip(unit, signs, strict=True)
                ],
                bool,
            )
        return np.where(wrong | (signs == 0), np.nan, signs)


def _project(walls: Array, vector: Array) -> Array:
    """The nearest point of the cone. Most walls never matter, so they are added only when they are crossed."""
    from scipy.optimize import nnls

    working, point = np.zeros(len(walls), bool), vector
    while (crossed := np.flatnonzero(~working & ((heights := walls @ point) < -1e-14))).size:
        working[crossed[np.argsort(heights[crossed])[:_WORKING_ROWS]]] = True
        point = vector + walls[working].T @ nnls(walls[working].T, -vector, maxiter=30 * int(working.sum()) + 100)[0]
    return point


def find_separation(
    design: Design, full: Factor, likelihood: Likelihood, point: Array
) -> tuple[Separation, Cone] | None:
    """`point` is far along Newton's path, so only rows that it all but fits can be separated; geometry decides which."""
    outcome, coef, rows = likelihood.outcome, likelihood.subspace.lift(point), likelihood.rows
    limit = _NEARLY_FITTED * likelihood.weight / rows.count

    def sides(block: Block) -> Array:
        y, _ = outcome.observed(block)
        return np.asarray(
            outcome.family.escapes(y) * (np.abs(outcome.rows(block, block.with_offset(block.x.times(coef)))[1]) < limit)
        )

    def present(block: Block) -> Array:
        weights = outcome.observed(block)[1]
        return np.ones(block.size) if weights is None else 1.0 * (weights > 0)

    def weigh(block: Block) -> Array:
        return np.asarray(present(block) * (sides(block) == 0))

    rest = design.factorise(np.asarray(rows.reduce(lambda block: block.x.gram(weigh(block)))), weigh, rows)
    axes = rest.null[:, full.kept[~rest.kept]]
    if not axes.shape[1]:
        return None
    axes = axes @ invert_upper(triangle_of(full.triangle @ axes))
    zero = _ZERO / np.sqrt(design.moments.weight)

    def candidates(block: Block) -> list[Array]:
        side = sides(block) * present(block)
        chosen = np.flatnonzero(side)
        signed = (block.x.take(chosen).times(axes) * side[chosen]).T
        return [signed[row_norms(signed) > zero]]

    signed = np.vstack(rows.reduce(candidates))
    unit = unit_rows(signed, row_norms(signed))
    walls = unit[np.unique((unit @ np.sqrt(np.arange(2, unit.shape[1] + 2))).round(12), return_index=True)[1]]
    inside, separated = np.zeros(axes.shape[1]), np.zeros(len(walls), bool)
    guess = (full.triangle @ axes).T @ (full.triangle @ coef)
    if len(walls) and (walls @ guess > _ZERO * np.linalg.norm(guess)).all():
        inside, separated[:] = guess, True
    while not separated.all():
        push = walls[~separated].sum(axis=0)
        direction = _project(walls, push / (np.linalg.norm(push) or 1))
        if not (new := ~separated & (walls @ direction > _ZERO)).any():
            break
        inside, separated = inside + direction, separated | new
    heights = (signed @ inside)[unit @ inside > _ZERO / 2]
    if not len(heights):
        return None
    return Separation(axes @ inside, float(heights.min()) / 2, len(heights)), Cone(axes, walls, inside)
