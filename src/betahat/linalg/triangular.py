"""Cholesky and QR decompositions of matrices that may be singular."""

from __future__ import annotations

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from betahat.arrays import Array
from betahat.linalg.bordered import Arrowhead, Bordered, Operator, Symmetric, check_dense
from betahat.runtime.threads import dense_factorisation, fold, in_threads

# Speed thresholds.
_WORKSPACE = 64  # columns of workspace that let LAPACK use its blocked algorithms
_RUN_WORK = 2**27  # multiplications that are worth a thread
_STRIP = 192  # columns of a triangle that are multiplied at once

# Tolerances.
PIVOT_TOLERANCE = 1e-7
"""A pivot this small, against its column's length, is the rounding in a Gram matrix: its square is about 2⁻⁴⁶."""
_DEPENDENT = 1e-9
"""A QR pivot this small, for columns whose largest entry is 1, shows a column that the others span."""


def cholesky_skipping(gram: Array, floors: Array) -> tuple[Array, Array]:
    """Cholesky from left to right that skips a column whose pivot is at most its floor.

    Gives R (kept x all columns), and which are kept. A skipped column holds its part along the earlier kept ones.
    """
    with dense_factorisation(len(gram)):
        return _cholesky_skipping(gram, floors)


def _up_to_bad_pivot(gram: Array, floors: Array) -> tuple[Array, Array, int]:
    """The factor, which pivots exceed their floors, and the place of the first that does not."""
    factor, failed = lapack.dpotrf(gram.T, clean=1)
    good = factor.diagonal() > floors
    if failed:
        good[failed - 1] = False
    first = int(good.argmin())
    return factor, good, len(good) if good[first] else first


def _cholesky_skipping(gram: Array, floors: Array) -> tuple[Array, Array]:
    size = len(gram)
    if not size:
        return gram, np.zeros(0, bool)
    factor, kept, bad = _up_to_bad_pivot(gram, floors)
    if bad == size:
        return factor, kept
    if size == 1 or not (gram.diagonal() > floors * floors).any():
        return np.zeros((0, size)), np.zeros(size, bool)
    # Cutting at the first bad pivot is quickest for a few of them; halving bounds the work for many.
    half = max(bad, size // 2)
    first, kept_first = _cholesky_skipping(gram[:half, :half], floors[:half])
    across, rest = gram[:half, half:][kept_first], gram[half:, half:]
    if len(first):
        across = blas.dtrsm(1.0, first[:, kept_first], across, trans_a=1)
        rest = rest - np.dot(across.T, across)
    second, kept_second = _cholesky_skipping(rest, floors[half:])
    factor = np.zeros((len(first) + len(second), size))
    factor[: len(first), :half], factor[: len(first), half:], factor[len(first) :, half:] = first, across, second
    return factor, np.concatenate([kept_first, kept_second])


def factor_and_inverse(gram: Symmetric, floors: Array) -> tuple[Operator, Array, Operator]:
    """As `cholesky_skipping`, and then the inverse, all columns x kept. Eliminated columns are taken first."""
    if isinstance(gram, Arrowhead):
        return _bordered_factors(gram, floors)
    return _dense_factors(gram, floors)


def _dense_factors(gram: Array, floors: Array) -> tuple[Array, Array, Array]:
    triangle, kept = cholesky_skipping(gram, floors)
    if len(triangle) == len(floors):
        return triangle, kept, invert_upper(triangle)
    inverse = np.zeros(triangle.shape[::-1])
    inverse[kept] = invert_upper(triangle[:, kept])
    return triangle, kept, inverse


def _runs(panel: Array) -> list[slice]:
    """Runs of the rows, each worth a thread."""
    step = max(_RUN_WORK // (panel.shape[1] ** 2 + 1), 500)
    return [slice(start, start + step) for start in range(0, max(len(panel), 1), step)]


def _eliminated(gram: Arrowhead, floors: Array) -> tuple[Array, Array, Array]:
    """The eliminated columns with a pivot, these pivots, and their rows of R above the rest's Gram matrix."""
    filled = gram.weights > floors[gram.eliminated] ** 2
    eliminated, pivots = gram.eliminated[filled], np.sqrt(gram.weights[filled])
    rows = np.empty((len(eliminated) + len(gram.rest), len(gram.rest)))
    across = rows[: len(eliminated)]

    def products(run: slice) -> Array:
        part = gram.panel.take(eliminated[run], axis=0, out=across[run], mode="clip")
        part /= pivots[run, None]
        return np.asarray(np.dot(part.T, part))

    np.subtract(gram.panel[gram.rest], fold(products, _runs(across)), out=rows[len(eliminated) :])
    return eliminated, pivots, rows


def _bordered_factors(gram: Arrowhead, floors: Array) -> tuple[Bordered, Array, Bordered]:
    (eliminated, pivots, rows), kept = _eliminated(gram, floors), np.zeros(len(gram), bool)
    across, reduced = rows[: len(eliminated)], rows[len(eliminated) :]
    triangle, kept[gram.rest], inverse = _dense_factors(reduced, floors[gram.rest])
    panel = np.zeros((len(gram), len(triangle)))
    panel[gram.rest] = inverse
    heights = kept[gram.rest].nonzero()[0] + 1

    def fill(run: slice) -> None:
        part = np.empty((len(pivots[run]), len(triangle)))
        # Strips of columns leave out most of the zeros below the diagonal.
        for start in range(0, len(triangle), _STRIP):
            strip = slice(start, start + _STRIP)
            height = heights[strip][-1]
            np.matmul(across[run, :height], inverse[:height, strip], out=part[:, strip])
        part *= -1 / pivots[run, None]
        panel[eliminated[run]] = part

    in_threads(fill, _runs(across))
    first, rank, kept[eliminated] = np.arange(len(eliminated)), len(eliminated) + len(triangle), True
    reduced[: len(triangle)] = triangle
    factor = Bordered((rank, len(gram)), first, eliminated, pivots, gram.rest, rows[:rank])
    root = Bordered((len(gram), rank), eliminated, first, 1 / pivots, np.arange(len(eliminated), rank), panel)
    return factor, kept, root


def solve_definite(matrix: Symmetric, right: Array, tolerance: float = PIVOT_TOLERANCE) -> tuple[Array, bool]:
    """Solve a symmetric system, and tell whether it was positive definite. Unknowns without a pivot get 0."""
    floors = tolerance * np.sqrt(np.abs(matrix.diagonal()))
    if isinstance(matrix, Arrowhead):
        eliminated, pivots, rows = _eliminated(matrix, floors)
        across, reduced = rows[: len(eliminated)], rows[len(eliminated) :]
        solution, along = np.zeros_like(right), right[eliminated] / pivots
        rest, definite = _solve_dense(reduced, right[matrix.rest] - along.dot(across), floors[matrix.rest])
        solution[matrix.rest], solution[eliminated] = rest, (along - across.dot(rest)) / pivots
        return solution, definite and len(eliminated) == len(matrix.eliminated)
    return _solve_dense(matrix, right, floors)


def _solve_dense(matrix: Array, right: Array, floors: Array) -> tuple[Array, bool]:
    triangle, kept = cholesky_skipping(matrix, floors)
    if len(triangle) == len(kept) > 0:
        return lapack.dpotrs(triangle, right)[0], True
    solution = np.zeros_like(right)
    if len(triangle):
        solution[kept] = lapack.dpotrs(triangle[:, kept], right[kept])[0]
    return solution, not len(kept)


def invert_upper(triangle: Array) -> Array:
    """The inverse of an upper triangular matrix."""
    with dense_factorisation(len(triangle)):
        inverse: Array = lapack.dtrtri(triangle)[0] if len(triangle) else triangle
    return inverse


def symmetric_eigen(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, in rising order, and eigenvectors. Unlike `numpy.linalg.eigh`, it lets NaN pass through."""
    with dense_factorisation(len(matrix)):
        values, vectors, _ = lapack.dsyevd(matrix) if len(matrix) else (np.empty(0), matrix, 0)
    return values, vectors


def solve_upper_transposed(triangle: Array, right: Array) -> Array:
    """The solution x of triangle' x = right."""
    solution: Array = blas.dtrsv(triangle, right, trans=1) if len(right) else right
    return solution


def qr(columns: Array, mode: str = "economic", pivoting: bool = False) -> tuple[Array, ...]:
    """`scipy.linalg.qr`, refused where Q would be beyond the limit for dense matrices."""
    size = len(columns) if mode == "full" else min(columns.shape)
    check_dense(size)
    with dense_factorisation(size):
        return tuple(scipy.linalg.qr(columns, mode=mode, pivoting=pivoting, check_finite=False))


def triangle_of(columns: Array) -> Array:
    """The R of a QR decomposition, with no more rows than columns."""
    if not columns.size:
        return np.zeros((0, columns.shape[1]))
    with dense_factorisation(columns.shape[1]):
        packed: Array = lapack.dgeqrf(columns, lwork=_WORKSPACE * columns.shape[1])[0]
    return np.triu(packed[: columns.shape[1]])


def residual_square(columns: Array) -> float:
    """The squared length of the last column's residual on the others, which must be independent and fewer than rows."""
    last = columns.shape[1] - 1
    return float(lapack.dgeqrf(columns)[0][last, last]) ** 2


def orthonormal_basis(columns: Array, tolerance: float = _DEPENDENT, complement: bool = True) -> tuple[Array, Array]:
    """An orthonormal basis of the span of `columns`, and of its `complement`."""
    if not columns.size:
        return np.zeros((len(columns), 0)), np.eye(len(columns), len(columns) if complement else 0)
    sizes = np.abs(columns).max(axis=0)
    basis, triangle, _ = qr(
        columns / np.where(sizes > 0, sizes, 1), "full" if complement else "economic", pivoting=True
    )
    rank = int((np.abs(triangle.diagonal()) > tolerance).sum())
    return basis[:, :rank], basis[:, rank:]
