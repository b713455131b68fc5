"""A polyhedral cone: the directions d with `walls @ d >= 0`, for walls of unit length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import unit_rows
from betahat.linalg.nonnegative import nonnegative_least_squares
from betahat.linalg.triangular import orthonormal_basis, qr

ZERO = 1e-10
"""A unit direction within this distance of a wall lies in it."""
_WORKING_ROWS = 2000
_CLEARLY = 1e-8
"""A unit function has a sign only where its size exceeds this."""
_CROSSED = 1e-14
"""A point is beyond a wall by more than rounding if it is so far beyond."""


@dataclass(frozen=True)
class Cone:
    """The directions in which the coefficients can go to infinity: each wall is a row that must not be fitted worse."""

    walls: Array
    inside: Array
    """A direction that lies strictly inside as many walls as any does."""

    @staticmethod
    def of(walls: Array, guess: Array) -> Cone:
        """The cone with these walls. `guess` is a direction that may lie inside all of them."""
        if len(walls) and (walls @ guess > ZERO * np.linalg.norm(guess)).all():
            return Cone(walls, guess)
        inside, cleared = np.zeros(len(guess)), np.zeros(len(walls), bool)
        while not cleared.all():
            push = walls[~cleared].sum(axis=0)
            direction = _project(walls, push / (np.linalg.norm(push) or 1))
            if not (new := ~cleared & (walls @ direction > ZERO)).any():
                break
            inside, cleared = inside + direction, cleared | new
        return Cone(walls, inside)

    @property
    def cleared(self) -> Array:
        """Which walls some direction leaves. The whole cone lies in the others."""
        return np.asarray(self.walls @ self.inside > ZERO / 2)

    def signs(self, functions: Array) -> Array:
        """For linear functions of d: the sign that each has throughout the cone, or NaN if it has both."""
        unit, walls, inside = unit_rows(functions, row_norms(functions)), self.walls, self.inside
        if not (cleared := self.cleared).all():
            span = orthonormal_basis(walls[~cleared].T)[1]
            unit, walls, inside = unit @ span, walls[cleared] @ span, inside @ span
            walls = unit_rows(walls, row_norms(walls))
        signs = np.sign(unit @ inside) * (row_norms(unit) > _CLEARLY)
        span, lines = orthonormal_basis(walls.T)
        if lines.size:
            signs *= row_norms(unit @ lines) <= _CLEARLY
            unit, walls, inside = unit @ span, walls @ span, inside @ span
        if not signs.any():
            return np.full(len(signs), np.nan)
        unit *= signs[:, None]
        # A function keeps its sign if it is a positive sum of walls. As many of the outermost walls as there are
        # dimensions usually make up all the others, and then these decide.
        outermost = qr(walls.T / (walls @ inside), pivoting=True)[2][: len(inside)]
        edges = np.linalg.pinv(walls[outermost])
        further, wrong = _has_negative(walls @ edges), _has_negative(unit @ edges)
        if further.any():
            further[outermost], doubtful, wrong = True, wrong, np.zeros(len(unit), bool)
            for row in np.flatnonzero(doubtful).tolist():
                if not wrong[row] and (size := np.linalg.norm(ray := _project(walls[further], -unit[row]))) > _CLEARLY:
                    wrong |= doubtful & (unit @ ray < -_CLEARLY * size)
        return np.where(wrong | (signs == 0), np.nan, signs)

    def can_clear(self, further: Array) -> bool:
        """Whether some direction in the cone lies strictly inside all these `further` walls."""
        return bool(Cone.of(np.vstack([further, self.walls]), self.inside).cleared[: len(further)].all())


def _has_negative(rows: Array) -> Array:
    return np.asarray(rows.min(axis=1) < -_CLEARLY * np.abs(rows).max(axis=1))


def _project(walls: Array, vector: Array) -> Array:
    """The nearest point of the cone. Most walls never matter, so they are added only when they are crossed."""
    working, point = np.zeros(len(walls), bool), vector
    while (crossed := np.flatnonzero(~working & ((heights := walls @ point) < -_CROSSED))).size:
        working[crossed[np.argsort(heights[crossed])[:_WORKING_ROWS]]] = True
        point = vector + walls[working].T @ nonnegative_least_squares(walls[working].T, -vector)
    return point
