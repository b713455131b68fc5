"""Find the rows that a generalised linear model fits perfectly, and the coefficients that diverge to do so."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms, unrelated_weights
from betahat.design.design import Design
from betahat.inference.covariance import unit_rows
from betahat.linalg.factor import Factor, Weigh
from betahat.linalg.matrices import resolved
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.solvers.cone import ZERO, Cone
from betahat.solvers.likelihood import Likelihood, Separation

_NEARLY_FITTED = 1e-3


@dataclass(frozen=True)
class Divergence:
    """The likelihood never falls along `axes @ d`, for any d in the `cone`."""

    axes: Array
    cone: Cone


def find_separation(
    design: Design, full: Factor, likelihood: Likelihood, point: Array
) -> tuple[Separation, Divergence] | None:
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
    zero = ZERO / np.sqrt(design.moments.weight)

    probes = free @ unrelated_weights(2 * free.shape[1]).reshape(-1, 2)

    def kinds_of_row(block: Block) -> list[tuple[Array, Array]]:
        """Each distinct suspect along `free`, turned to the side that it escapes to, and how often it occurs."""
        sides = suspects(block)[0]
        marks = block.x.times(probes) * sides
        chosen = np.flatnonzero(np.abs(marks).max(axis=0) > zero)
        _, first, counts = np.unique(marks[0, chosen] + 1j * marks[1, chosen], True, return_counts=True)
        return [((block.x.take(chosen[first]).times(free) * sides[chosen[first]]).T, counts)]

    signed, counts = map(np.concatenate, zip(*rows.reduce(kinds_of_row), strict=True))
    norms = row_norms(signed)
    fingerprints = (signed @ np.sqrt(np.arange(2, signed.shape[1] + 2)) / norms).round(12)
    _, first, wall = np.unique(fingerprints, True, True)
    cone = Cone.of(unit_rows(signed[first], norms[first]), (full.triangle @ free).T @ (full.triangle @ coef))
    if not (separated := cone.cleared[wall]).any():
        return None
    margin = float((signed @ cone.inside)[separated].min()) / 2
    return Separation(free @ cone.inside, margin, int(counts[separated].sum())), Divergence(free, cone)


def factor_under(design: Design, rows: Rows, weigh: Weigh) -> Factor:
    """The design's factor under other weights."""
    return design.factorise(resolved(rows.reduce(lambda block: block.x.gram(weigh(block)))), weigh, rows)
