"""Find the rows that a generalised linear model fits perfectly, and the coefficients that diverge to do so."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.design import Design
from betahat.inference.covariance import unit_rows
from betahat.linalg.factor import Factor, Weigh
from betahat.linalg.matrices import resolved
from betahat.linalg.rows import Block, Rows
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
            against = -unit * signs[:, None]
            wrong = np.array([np.linalg.norm(_project(self.walls, row)) > 1e-8 for row in against], bool)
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
    """Far along Newton's path, only rows that `point` all but fits can be separated. Geometry decides which are."""
    outcome, coef, rows = likelihood.outcome, likelihood.subspace.lift(point), likelihood.rows
    limit = _NEARLY_FITTED * likelihood.weight / rows.count

    def suspects(block: Block) -> tuple[Array, Array]:
        """The side to which each row may escape, or 0; and which rows hold the fit in place."""
        y, weights = outcome.observed(block)
        scores = outcome.rows(block, block.with_offset(block.x.times(coef)))[1]
        sides, present = outcome.family.escapes(y) * (np.abs(scores) < limit), weights is None or weights > 0
        return sides * present, 1.0 * ((sides == 0) & present)

    rest = factor_under(design, rows, lambda block: suspects(block)[1])
    free = rest.null[:, full.kept[~rest.kept]]
    if not free.shape[1]:
        return None
    free = free @ invert_upper(triangle_of(full.triangle @ free))
    zero = _ZERO / np.sqrt(design.moments.weight)

    def signed_rows(block: Block) -> list[Array]:
        sides = suspects(block)[0]
        chosen = np.flatnonzero(sides)
        signed = (block.x.take(chosen).times(free) * sides[chosen]).T
        return [signed[row_norms(signed) > zero]]

    signed = np.vstack(rows.reduce(signed_rows))
    unit = unit_rows(signed, row_norms(signed))
    fingerprints = (unit @ np.sqrt(np.arange(2, unit.shape[1] + 2))).round(12)
    walls = unit[np.unique(fingerprints, return_index=True)[1]]
    inside = _deepest_direction(walls, (full.triangle @ free).T @ (full.triangle @ coef))
    heights = (signed @ inside)[unit @ inside > _ZERO / 2]
    if not len(heights):
        return None
    return Separation(free @ inside, float(heights.min()) / 2, len(heights)), Cone(free, walls, inside)


def _deepest_direction(walls: Array, guess: Array) -> Array:
    """A direction in the cone that lies strictly inside as many walls as any does."""
    if len(walls) and (walls @ guess > _ZERO * np.linalg.norm(guess)).all():
        return guess
    inside, cleared = np.zeros(len(guess)), np.zeros(len(walls), bool)
    while not cleared.all():
        push = walls[~cleared].sum(axis=0)
        direction = _project(walls, push / (np.linalg.norm(push) or 1))
        if not (new := ~cleared & (walls @ direction > _ZERO)).any():
            break
        inside, cleared = inside + direction, cleared | new
    return inside


def factor_under(design: Design, rows: Rows, weigh: Weigh) -> Factor:
    """The design's factor under other weights."""
    return design.factorise(resolved(rows.reduce(lambda block: block.x.gram(weigh(block)))), weigh, rows)
