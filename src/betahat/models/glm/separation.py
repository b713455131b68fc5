"""Find the rows that a generalised linear model fits perfectly, and the coefficients that diverge to do so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from betahat.arrays import Array, row_norms, unrelated_weights
from betahat.design.design import Design
from betahat.inference.covariance import Covariance, unit_rows
from betahat.inference.estimates import Estimates
from betahat.linalg.cholesky import Cholesky, Weigh
from betahat.linalg.matrices import resolved
from betahat.linalg.panels import take_columns
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.models.glm.cone import ZERO, Cone
from betahat.models.glm.likelihood import Likelihood, Outcome, Separation

_NEARLY_FITTED = 1e-3
_APART = 1000.0  # more than any row's length in orthonormal coordinates


@dataclass(frozen=True)
class PureLevels:
    """The levels of a large factor whose responses all lie at one end of their range. Counting finds them."""

    separation: Separation
    sides: Array
    """For each column: the side to which it alone takes its level, or 0."""

    @staticmethod
    def count(outcome: Outcome, block: Block) -> Array:
        """The rows in each column and then in all, and how many more of them escape upwards than downwards."""
        y, weights = outcome.observed(block)
        present = np.ones(block.size) if weights is None else 1.0 * (weights > 0)
        rows = np.array([present, outcome.family.escapes(y) * present])
        return np.vstack([block.x.cross(rows), rows.sum(axis=1)])

    @staticmethod
    def of(design: Design, full: Cholesky, counts: Array) -> PureLevels | None:
        """The pure levels that the sum of the blocks' `count`s shows; None if there are none."""
        schema = design.schema
        eliminated, constant = schema.layout.eliminated, schema.layout.constant
        reference = (counts[-1] - counts[eliminated].sum(axis=0)) * (constant is not None)
        rows, net = np.vstack([counts[eliminated], reference]).T
        ends, sides = np.sign(net) * (np.abs(net) == rows), np.zeros(schema.layout.width)
        if not ends.any():
            return None
        sides[eliminated] = ends[:-1]
        direction = sides + ends[-1] * (0 if constant is None else constant)
        direction[eliminated] -= ends[-1]
        # An aliased coefficient stays at 0, so its level diverges through others.
        sides[Estimates.of(schema.names, schema.basis, full, 0 * sides, Covariance(1, 1)).aliased] = 0
        return PureLevels(Separation(direction, 0.5, int(rows @ np.abs(ends))), sides)


@dataclass(frozen=True)
class Divergence:
    """The likelihood never falls along `axes @ d`, for any d in the `cone`, once the pure levels have gone far enough.

    These stay out of the cone, so that its dimension does not grow with their number.
    """

    axes: Array
    cone: Cone
    sides: Array
    """As in `PureLevels`."""
    levels: Array
    """The column of each distinct row of the pure levels, in rising order."""
    heights: Array
    """How each such row moves with d, towards its level's side."""
    zero: float

    def signs(self, axes: Array, columns: Array) -> Array:
        """The sign that each of these coefficients has, or NaN. `axes` are in their basis."""
        signs = self.sides.copy()
        others = columns[signs[columns] == 0]
        signs[others] = self.cone.signs(axes[others])
        # A level's coefficient may have the other sign where d alone takes all its rows beyond it.
        own = axes[self.levels] * self.sides[self.levels, None]
        beyond = self.heights - own
        norms = row_norms(beyond)
        held = np.isin(self.levels, self.levels[norms <= self.zero + ZERO * row_norms(own)])
        walls, (levels, starts) = unit_rows(beyond, norms)[~held], np.unique(self.levels[~held], True)
        known: dict[bytes, bool] = {}
        patterns = walls.round(10) + 0.0
        for level, rows in zip(levels.tolist(), starmap(slice, pairwise([*starts.tolist(), None])), strict=True):
            if (pattern := patterns[rows].tobytes()) not in known:
                known[pattern] = self.cone.can_clear(walls[rows])
            if known[pattern]:
                signs[level] = np.nan
        return np.asarray(signs[columns])


def suspects_at(likelihood: Likelihood, coef: Array) -> Callable[[Block], Array]:
    """Far along Newton's path, only rows that `coef` all but fits can be separated. Gives their sides, or 0."""
    outcome, limit = likelihood.outcome, _NEARLY_FITTED * likelihood.weight / likelihood.rows.count

    def sides(block: Block) -> Array:
        scores = outcome.rows(block, block.with_offset(block.x.times(coef)))[1]
        return np.asarray(outcome.family.escapes(outcome.observed(block)[0]) * (np.abs(scores) < limit))

    return sides


def factor_without(design: Design, likelihood: Likelihood, sides: Callable[[Block], Array], weighted: bool) -> Cholesky:
    """The factor of the rows that have no side."""

    def weigh(block: Block) -> Array:
        weights = likelihood.outcome.observed(block)[1]
        return np.asarray((sides(block) == 0) * (1.0 if weights is None else weights if weighted else np.sign(weights)))

    return factor_under(design, likelihood.rows, weigh)


def find_separation(
    design: Design,
    likelihood: Likelihood,
    full: Cholesky,
    rest: Cholesky,
    suspects: Callable[[Block], Array],
    pure: Array,
    guess: Array,
) -> tuple[Separation, Divergence] | None:
    """Geometry decides which `suspects` are separated.

    `rest` is the factor of the other rows, `pure` has the `PureLevels.sides`, and `guess` is a likely direction.
    """
    levels = np.flatnonzero(pure)
    free = take_columns(rest.null, np.flatnonzero((full.kept & (pure == 0))[~rest.kept]))
    if not free.shape[1] and not len(levels):
        return None
    if len(levels):
        free[levels] -= (full.triangle.T @ (full.triangle @ free))[levels] / np.square(full.norms[levels, None])
    free = free @ invert_upper(triangle_of(full.triangle @ free))
    zero = ZERO / np.sqrt(design.moments.weight)
    numbers = (pure != 0) * np.arange(1.0, len(pure) + 1)
    probes = np.column_stack([free @ unrelated_weights(2 * free.shape[1]).reshape(-1, 2), numbers])

    def kinds_of_row(block: Block) -> list[tuple[Array, Array, Array]]:
        """Each distinct suspect along `free`, turned to its side; how often it occurs; and its pure level, or -1."""
        weights = likelihood.outcome.observed(block)[1]
        sides = suspects(block) * (weights is None or weights > 0)
        marks = block.x.times(probes) * sides
        marks *= np.abs(marks) > zero
        chosen = np.flatnonzero(marks.any(axis=0))
        keys = marks[0, chosen] + 1j * (marks[1, chosen] + _APART * marks[2, chosen])
        _, first, counts = np.unique(keys, True, return_counts=True)
        rows = chosen[first]
        return [((block.x.take(rows).times(free) * sides[rows]).T, counts, np.abs(marks[2, rows]).astype(np.intp) - 1)]

    kinds, counts, level = map(np.concatenate, zip(*likelihood.rows.reduce(kinds_of_row), strict=True))
    signed, in_levels = kinds[level < 0], level.argsort(kind="stable")[np.count_nonzero(level < 0) :]
    norms = row_norms(signed)
    fingerprints = (signed @ unrelated_weights(signed.shape[1]) / norms).round(12)
    _, first, wall = np.unique(fingerprints, True, True)
    cone = Cone.of(unit_rows(signed[first], norms[first]), (full.triangle @ free).T @ (full.triangle @ guess))
    separated = level >= 0
    separated[level < 0] = cone.cleared[wall]
    if not separated.any():
        return None
    heights = kinds @ cone.inside
    margin = float(heights[separated & (level < 0)].min(initial=1)) / 2
    direction = free @ cone.inside + 2 * (margin + np.abs(heights).max()) * pure
    divergence = Divergence(free, cone, pure, level[in_levels], kinds[in_levels], zero)
    return Separation(direction, margin, int(counts[separated].sum())), divergence


def factor_under(design: Design, rows: Rows, weigh: Weigh) -> Cholesky:
    """The design's factor under other weights."""
    return design.factorise(resolved(rows.reduce(lambda block: block.x.gram(weigh(block)))), weigh, rows)
