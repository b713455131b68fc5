"""Thousands of small least-squares problems from their Gram matrices, with the rank rule of a single fit.

Every array has a problem on its last axis.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array, all_between
from betahat.design.schema import Schema
from betahat.linalg.batched import GRAM_GROWTH, BatchedCholesky, term_sizes
from betahat.linalg.rank import rank_tolerance

FEW_PROBLEMS = 100
"""So many problems are cheap to fit singly, with every safeguard."""
REFINED_GROWTH = 2.0**14
"""The cancellation up to which about 12 digits are kept, once residuals have been taken from the rows."""
_SOLVE_ERROR = 1e-11
"""The relative error of a sound solution, with a margin."""
SAFE_LENGTHS = (1e-140, 1e140)
"""Between these, a length's square neither overflows nor loses digits."""
NEARLY_ALL = 1 - 1e-6
"""Columns that explain this share of the constant may span it, which only a single fit can tell."""


def suits_batch(width: int, count: int) -> bool:
    """Whether solving `count` problems of so many columns together is quicker, and fits in memory."""
    return 0 < width <= 60 and count > 2 and count * (width + 1) ** 2 <= 2**26


@dataclass
class Solved:
    """The solutions of many problems. Those that are not `sound` have to be fitted singly."""

    coef: Array
    spreads: Array
    """The standard errors over σ."""
    estimable: Array
    rank: Array
    residual_norm: Array
    explained_norm: Array
    noise: Array
    sound: Array

    @staticmethod
    def blank(width: int, count: int) -> Solved:
        """For so many problems, none of which is solved yet."""
        (coef, spreads), (residual, explained, noise) = np.full((2, width, count), np.nan), np.full((3, count), np.nan)
        estimable, rank = np.zeros((width, count), bool), np.zeros(count, np.int64)
        return Solved(coef, spreads, estimable, rank, residual, explained, noise, np.zeros(count, bool))

    def put(self, places: Array | slice | int, part: Solved) -> None:
        """Store the solutions of some of the problems."""
        for name, values in vars(part).items():
            getattr(self, name)[..., places] = values


@dataclass
class Problems:
    """The cross-products of many regressions on the columns of one schema."""

    schema: Schema
    grams: Array
    """Of [Z y], where y is the response less its shift."""
    totals: Array
    """The weighted sums of [Z y 1]."""
    rows: Array
    shifts: Array
    centres: Array | None = None
    """What has further been taken from each column of [Z y], where Z's first is the intercept."""

    def take(self, chosen: Array) -> Problems:
        """Some of the problems."""
        arrays = (values[..., chosen] for values in (self.grams, self.totals, self.rows, self.shifts))
        return Problems(self.schema, *arrays, None if self.centres is None else self.centres[:, chosen])  # type: ignore[call-arg]

    @property
    def norms(self) -> Array:
        """The lengths of the columns of [Z y]."""
        return np.asarray(np.sqrt(self.grams.diagonal().T))

    @property
    def levels(self) -> Array:
        """The constant taken from each response."""
        return self.shifts if self.centres is None else self.shifts + self.centres[-1]

    def tolerances(self) -> Array:
        """The part of each column of [Z y] that may be rounding."""
        norms, root_weight = self.norms, np.sqrt(self.totals[-1])
        rounding = self.schema.basis.rounding(norms[:-1])
        if self.centres is not None:
            rounding = rounding + np.abs(self.centres[:-1]) * root_weight
        response = EPS * (np.abs(self.levels) * root_weight + 2 * norms[-1])
        return np.concatenate([rank_tolerance(rounding, norms[:-1], self.rows), response[None]])

    def to_user(self, working: Array) -> Array:
        """Coefficients of the centred columns as those of the user's."""
        if self.centres is not None:
            working = working.copy()
            working[0] -= np.einsum("ib,i...b->...b", self.centres[:-1], working)
        return self.schema.basis.to_user(working.reshape(len(working), -1)).reshape(working.shape)


@np.errstate(all="ignore")
def solve_many(problems: Problems, again: Callable[[Array, Array], Array]) -> Solved:
    """`again(chosen, mix)` gives the Gram matrices of [Z y] mix from the rows, for the chosen problems."""
    tolerances = problems.tolerances()
    first = BatchedCholesky.of(problems.grams, None, tolerances)
    solved = _judged(problems, first, tolerances, GRAM_GROWTH)
    if len(solved.sound) - np.count_nonzero(solved.sound) <= FEW_PROBLEMS:
        return solved
    chosen = np.flatnonzero(~solved.sound & (problems.rows > 0) & np.isfinite(first.cancelled).all(axis=0))
    if len(chosen) > FEW_PROBLEMS:
        mix, tolerances = first.residuals[..., chosen], tolerances[:, chosen]
        second = BatchedCholesky.of(again(chosen, mix), mix, np.einsum("ib,ijb->jb", tolerances, np.abs(mix)))
        solved.put(chosen, _judged(problems.take(chosen), second, tolerances, REFINED_GROWTH))
    return solved


def _judged(problems: Problems, found: BatchedCholesky, tolerances: Array, limit: float) -> Solved:
    """The solutions, which are sound where every column is clearly kept or clearly dependent."""
    norms, totals, constant = problems.norms, problems.totals, problems.schema.layout.constant
    width, kept, lengths = len(norms) - 1, found.kept, found.lengths
    allowed, terms = np.einsum("ib,ijb->jb", tolerances, np.abs(found.residuals)), term_sizes(norms, found.residuals)
    accurate = (found.cancelled <= GRAM_GROWTH * lengths) & (terms <= limit * lengths) & (lengths > allowed)
    if not (all_kept := np.count_nonzero(kept) == kept.size):
        accurate = np.where(kept, accurate, lengths + 4 * EPS**0.5 * found.cancelled <= allowed)
    sound = problems.rows > 0
    if not all_between(norms[-1], *SAFE_LENGTHS):
        sound &= (norms[-1] == 0) | ((norms[-1] > SAFE_LENGTHS[0]) & (norms[-1] < SAFE_LENGTHS[1]))

    theta, root, aliased = -found.residuals[:width, width], found.root[:width, :width], ~kept[:width]
    coef = problems.to_user(theta if constant is None else theta + constant[:, None] * problems.levels)
    user_root = problems.to_user(root)
    spreads, estimable = np.sqrt(np.einsum("ijb,ijb->ib", user_root, user_root)), ~aliased
    as_expected = (spreads > 0) & (spreads < np.inf)
    if not all_kept and aliased.any():
        as_expected = np.where(aliased, (spreads == 0) & (coef == 0), as_expected)
        coef[aliased] = np.nan
        null = problems.to_user(found.residuals[:width, :width] * aliased)
        estimable = (np.abs(null) <= spreads[:, None] * (allowed + _SOLVE_ERROR * terms)[:width]).all(axis=1)
    accurate[:width] &= as_expected
    sound &= np.logical_and.reduce(accurate)

    residual, total, rank = lengths[width] * kept[width], norms[-1] ** 2, np.add.reduce(kept[:width], dtype=np.int64)
    if constant is None:
        # Columns that add up to a constant unannounced change R², and are rare: a single fit finds them.
        sound &= np.square(np.einsum("ijb,ib->jb", root, totals[:width])).sum(axis=0) < NEARLY_ALL * totals[-1]
    else:
        total = total - totals[width] ** 2 / totals[-1]
        sound &= (total * REFINED_GROWTH >= norms[-1] ** 2) | (norms[-1] <= allowed[width])
        total[total <= allowed[width] ** 2] = 0
    explained = np.sqrt(np.maximum(total - residual**2, 0)) * (rank > (constant is not None))
    return Solved(coef, spreads, estimable, rank, residual, explained, allowed[width], sound)
