"""Row reduction that tells zeros from rounding noise, whatever the units of the columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array

TYPED_PRECISION = 1e-10
"""The relative error allowed in numbers that a user writes into a hypothesis."""


@dataclass(frozen=True)
class Echelon:
    rows: Array
    """Reduced row echelon form. The rows past `len(pivots)` are zero in every column that may hold a pivot."""
    noise: Array
    pivots: list[int]


def echelon(matrix: Array, noise: Array | None = None, columns: int | None = None) -> Echelon:
    """Reduce `matrix`, with pivots among its first `columns`. An entry within its `noise` of zero is zero."""
    columns = matrix.shape[1] if columns is None else columns
    noise = TYPED_PRECISION * np.abs(matrix) if noise is None else noise
    if not len(matrix):
        return Echelon(matrix, noise, [])
    rows = np.where(np.abs(matrix) <= noise, 0.0, matrix)
    sizes = np.abs(rows[:, :columns]).max(axis=1, initial=0)
    sizes[sizes == 0] = 1
    rows, noise = rows / sizes[:, None], noise / sizes[:, None]
    pivots: list[int] = []
    for column in rows[:, :columns].any(axis=0).nonzero()[0].tolist():
        top = len(pivots)
        if top == len(rows):
            break
        best = top + int(np.abs(rows[top:, column]).argmax())
        pivot = rows[best, column]
        if pivot == 0:
            continue
        if best != top:
            rows[[top, best]], noise[[top, best]] = rows[[best, top]], noise[[best, top]]
        rows[top] /= pivot
        noise[top] /= abs(pivot)
        others = rows[:, column].nonzero()[0]
        if len(others) > 1:
            others = others[others != top]
            multiples = rows[others, column, None]
            of_product = np.maximum(np.abs(multiples) * noise[top], noise[others, column, None] * np.abs(rows[top]))
            inherited = np.maximum(noise[others], of_product)
            reduced = rows[others] - multiples * rows[top]
            reduced[np.abs(reduced) <= inherited] = 0
            rows[others], noise[others] = reduced, inherited
        pivots.append(column)
    return Echelon(rows, noise, pivots)
