"""The ranges of covariance parameters, and the local coordinates in which a search moves through them.

A point is a list of blocks, whose `values` end to end are θ. Local coordinates are scaled so that a step of 1 is a
large change, whatever the units of the data, and they leave out what is held at the boundary.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from betahat.arrays import Array

_RUNNING_AWAY = 0.2
"""Near a maximum, Newton's steps become tiny. A step that stays this long is heading for the boundary."""


@cache
def lower_triangle(size: int) -> tuple[Array, Array]:
    """The rows and columns of a symmetric matrix's distinct entries, in the order in which θ lists them."""
    columns, rows = np.triu_indices(size)
    return rows, columns


@cache
def symmetric_units(size: int) -> Array:
    """The derivative of a symmetric matrix in each of its distinct entries."""
    rows, columns = lower_triangle(size)
    units = np.zeros((len(rows), size, size))
    units[np.arange(len(rows)), rows, columns] = units[np.arange(len(rows)), columns, rows] = 1
    return units


def symmetric(values: Array, size: int) -> Array:
    """The symmetric matrix with these distinct entries."""
    matrix, (rows, columns) = np.empty((size, size)), lower_triangle(size)
    matrix[rows, columns] = matrix[columns, rows] = values
    return matrix


def gradient_matrix(gradient: Array, size: int) -> Array:
    """The symmetric G with df = tr(G dΓ), from the gradient of f in the distinct entries of Γ."""
    matrix = symmetric(gradient, size)
    return np.asarray((matrix + np.diag(matrix.diagonal())) / 2)


@dataclass(frozen=True)
class SemiDefinite:
    """A covariance matrix Γ = V diag(spreads²) V', which may be singular. θ holds its distinct entries.

    The local coordinates are the entries of the Cholesky factor of V'ΓV. Taking them anew at every point, with the
    largest variance first, avoids the false maxima that a fixed Cholesky factor has where a pivot vanishes.
    """

    axes: Array
    spreads: Array
    """In falling order, and exactly 0 on the boundary."""
    unit: float
    """A variance that is just large enough to matter."""
    held: bool = False
    """Whether the largest variance is held, because only its ratios to the others matter."""

    @staticmethod
    def of(matrix: Array, unit: float, held: bool = False) -> SemiDefinite:
        """From a symmetric matrix, whose negative eigenvalues become 0."""
        variances, axes = np.linalg.eigh(matrix)
        return SemiDefinite(axes[:, ::-1], np.sqrt(np.maximum(variances[::-1], 0)), unit, held)

    @property
    def size(self) -> int:
        return len(self.spreads)

    @cached_property
    def rank(self) -> int:
        return int(np.count_nonzero(self.spreads))

    @property
    def matrix(self) -> Array:
        root = self.axes * self.spreads
        return np.asarray(root @ root.T)

    @cached_property
    def values(self) -> Array:
        return np.asarray(self.matrix[lower_triangle(self.size)])

    @cached_property
    def _free(self) -> tuple[Array, Array, Array]:
        """The row, column and scale of each entry of the Cholesky factor that may move."""
        stop = self.rank * (2 * self.size - self.rank + 1) // 2
        rows, columns = (places[int(self.held) : stop] for places in lower_triangle(self.size))
        return rows, columns, np.sqrt(self.spreads[rows] ** 2 + self.unit)

    @property
    def freedom(self) -> int:
        """The number of local coordinates."""
        return len(self._free[0])

    def chart(self, gradient: Array) -> tuple[Array, Array]:
        """The Jacobian of θ in the local coordinates, and what their curvature adds to a function's Hessian."""
        (rows, columns, scales), (first, second) = self._free, lower_triangle(self.size)
        moving, fixed = self.axes[:, rows] * scales, self.axes[:, columns] * self.spreads[columns]
        jacobian = moving[first] * fixed[second] + moving[second] * fixed[first]
        return jacobian, 2 * (moving.T @ gradient_matrix(gradient, self.size) @ moving) * (columns[:, None] == columns)

    def moved(self, step: Array) -> SemiDefinite:
        """After a step in the local coordinates."""
        rows, columns, scales = self._free
        factor = np.diag(self.spreads)
        factor[rows, columns] += step * scales
        if self.size == 1:
            return SemiDefinite(self.axes, np.abs(factor[0]), self.unit, self.held)
        turn, spreads, _ = np.linalg.svd(factor)
        spreads[self.rank :] = 0
        return SemiDefinite(self.axes @ turn, spreads, self.unit, self.held)

    def settled(self, step: Array, may_hold: bool) -> SemiDefinite:
        """Given a Newton step that gains almost nothing: with the variances that it takes towards 0 set to 0.

        If it would still increase the largest variance much, σ² is vanishing beside it, and that variance is held.
        """
        rows, columns, scales = self._free
        own = rows[rows == columns]
        changes = (step * scales)[rows == columns] / self.spreads[own]
        if len(vanishing := own[(changes < -_RUNNING_AWAY) & (self.spreads[own] ** 2 < self.unit)]):
            return replace(self, spreads=np.where(np.arange(self.size) < vanishing[0], self.spreads, 0.0))
        growing = may_hold and self.rank and changes[0] > _RUNNING_AWAY and self.spreads[0] ** 2 > self.unit
        return replace(self, held=True) if growing else self

    def release(self, gradient: Array, hessian: Array, share: float) -> tuple[SemiDefinite, float]:
        """`share` of a Newton step away from the boundary, and the fall in deviance that the whole step promises."""
        if self.rank == self.size:
            return self, 0.0
        null = self.axes[:, self.rank :]
        slopes, turn = np.linalg.eigh(null.T @ gradient_matrix(gradient, self.size) @ null)
        if slopes[0] >= 0:
            return self, 0.0
        axes, spreads = np.hstack([self.axes[:, : self.rank], null @ turn]), self.spreads.copy()
        direction = np.outer(axes[:, self.rank], axes[:, self.rank])[lower_triangle(self.size)]
        variance = -slopes[0] / max(abs(direction @ hessian @ direction), -slopes[0] / self.unit)
        spreads[self.rank] = np.sqrt(share * variance)
        order = np.argsort(-spreads, kind="stable")
        return replace(self, axes=axes[:, order], spreads=spreads[order]), float(-slopes[0] * variance / 2)

    def towards(self, values: Array) -> SemiDefinite:
        """The matrix with these entries, kept inside the range: no variance falls below a share of what it was."""
        variances, axes = np.linalg.eigh(symmetric(values, self.size))
        before = np.square((axes.T @ self.axes) * self.spreads).sum(axis=1) if self.rank else self.unit
        spreads = np.sqrt(np.maximum(variances, before / 20))
        order = np.argsort(-spreads)
        return replace(self, axes=axes[:, order], spreads=spreads[order])


@dataclass(frozen=True)
class Intervals:
    """Parameters that each lie in an interval, on scales where 1 is a large change."""

    values: Array
    low: Array
    high: Array
    pinned: Array
    """Which are held where they are: being known, or because the likelihood is flat from there to their end."""

    held = False

    @staticmethod
    def of(values: Sequence[float] | Array, low: float | Array, high: float | Array) -> Intervals:
        """With none pinned."""
        array = np.clip(np.asarray(values, np.float64), low, high)
        return Intervals(array, np.full(len(array), low), np.full(len(array), high), np.zeros(len(array), bool))

    @property
    def size(self) -> int:
        return len(self.values)

    def pinning(self, place: int) -> Intervals:
        """With the parameter at `place` held where it is."""
        return replace(self, pinned=self.pinned | (np.arange(self.size) == place))

    @property
    def at_end(self) -> Array:
        """Which are at an end of their interval."""
        return np.asarray((self.values <= self.low) | (self.values >= self.high))

    @cached_property
    def free(self) -> Array:
        """Which may move."""
        return np.asarray(~self.at_end & ~self.pinned)

    @property
    def freedom(self) -> int:
        """The number of local coordinates."""
        return int(np.count_nonzero(self.free))

    def chart(self, gradient: Array) -> tuple[Array, Array]:
        """As `SemiDefinite.chart`."""
        return np.eye(self.size)[:, self.free], np.zeros((self.freedom, self.freedom))

    def moved(self, step: Array) -> Intervals:
        """After a step in the free parameters, stopped at the ends."""
        values = self.values.copy()
        values[self.free] += step
        return replace(self, values=np.clip(values, self.low, self.high))

    def settled(self, step: Array, may_hold: bool) -> Intervals:
        """Given a Newton step that gains almost nothing: with those pinned that it would still move far."""
        pinned = self.pinned.copy()
        pinned[self.free] = np.abs(step) > _RUNNING_AWAY
        return self if (pinned == self.pinned).all() else replace(self, pinned=pinned)

    def release(self, gradient: Array, hessian: Array, share: float) -> tuple[Intervals, float]:
        """As `SemiDefinite.release`."""
        inward = ((self.values <= self.low) & (gradient < 0)) | ((self.values >= self.high) & (gradient > 0))
        step = np.zeros(self.size)
        step[inward] = -gradient[inward] / np.maximum(np.abs(hessian.diagonal()), np.abs(gradient))[inward]
        return replace(self, values=self.values + share * step), float(-gradient @ step / 2)


Block = SemiDefinite | Intervals


def theta_of(point: Sequence[Block]) -> Array:
    """The vector of covariance parameters at a point."""
    return np.concatenate([block.values for block in point])


def spans_of(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of these sizes."""
    spans, start = [], 0
    for size in sizes:
        spans.append(slice(start, start := start + size))
    return spans
