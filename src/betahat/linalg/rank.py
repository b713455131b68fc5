"""The rank rule: when a column counts as a combination of others.

A column is dependent when its residual on the others is no longer than the rounding in the columns that make up this
residual: ‖z_j - Σ c_k z_k‖ ≤ τ_j + Σ |c_k| τ_k, where τ is each column's `rank_tolerance`. The solver of a single fit,
the batched solver and the search over subsets all decide by it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import EPS, Array
from betahat.linalg.triangular import invert_upper, qr


def rank_tolerance(rounding: Array, norms: Array, rows: Any) -> Array:
    """How much of each column may be rounding: that of its data, and that of sums over so many rows.

    `norms` are the columns' lengths, and `rounding` their lengths before they were centred.
    """
    tolerance: Array = (10 * EPS) * rounding + (EPS * rows**0.5) * norms
    return tolerance


def leading_rank(triangle: Array) -> tuple[int, Array]:
    """How many columns come before the first dependent one, and the inverse of their triangle.

    `triangle` is R of columns that are each divided by their tolerance.
    """
    count = int(np.append(np.abs(triangle.diagonal()) > 1, False).argmin())
    inverse = invert_upper(triangle[:count, :count])
    count = int(np.append(np.abs(inverse).sum(axis=0) < 1, False).argmin())
    return count, inverse[:count, :count]


class Span(NamedTuple):
    """Orthonormal bases of the span of some columns and, if asked for, of its complement."""

    inside: Array
    outside: Array
    independent: Array
    """The places of columns that have the same span and are independent."""
    inverse: Array
    """From coordinates in `inside` to slopes on the independent columns, each times that column's tolerance."""

    @staticmethod
    def of(columns: Array, tolerances: Array, complement: bool = True) -> Span:
        scaled = columns / np.where(tolerances > 0, tolerances, np.inf)
        basis, triangle, order = qr(scaled, "full" if complement else "economic", pivoting=True)
        rank, inverse = leading_rank(triangle)
        return Span(basis[:, :rank], basis[:, rank:], order[:rank], inverse)

    def inherited(self, others: Array) -> Array:
        """What the tolerance of each of the `others` gains when this span is regressed out of it."""
        return np.asarray(np.abs(self.inverse @ (self.inside.T @ others)).sum(axis=0))
