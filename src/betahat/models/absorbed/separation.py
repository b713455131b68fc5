"""The rows that a generalised linear model with absorbed effects fits perfectly, with an infinite linear predictor.

Rows are separated if some combination of the columns and the effects is 0 on every other row, and on them points to
the side of their response (Correia, Guimarães and Zylkin, 2019). Counting finds the levels that do so alone. Any other
combination is what Newton's steps go on repeating once the rest has converged, and a projection then proves it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.absorb.singletons import partner_sums, without_singletons
from betahat.linalg.absorb.within import less_effects, level_values
from betahat.linalg.crosstab import LevelColumns
from betahat.models.absorbed.newton import ACCURACY, Newton
from betahat.models.absorbed.problem import Problem
from betahat.models.glm.families import Family

_ZERO = 1e-8
"""The share of a combination's largest value that the projection's rounding can leave on any row."""
_CLEAR = 1e-5
"""The share from which a row is taken as separated. One with less is found in a later round."""
_SETTLED = 0.02
"""A step suggests separation once no row moves the wrong way by more than this share of the longest move."""
_ATTEMPTS = 4


def alone_or_pure(terms: Sequence[LevelColumns], sides: Array, freq: Array | None, kept: Array) -> tuple[Array, int]:
    """Leave out rows that are alone in a level, or in one whose rows all escape to one side, until there are none.

    Gives the rows that are still `kept`, and how many went for being alone.
    """
    copies, alone = kept * (1.0 if freq is None else freq), 0
    while True:
        counts = [term.sums(copies) for term in terms]
        if any((count == 1).any() for count in counts):
            left = without_singletons(counts, partner_sums(terms, copies))
            alone += round(counts[0].sum() - left[0].sum())
            gone = [(after == 0) & (before > 0) for before, after in zip(counts, left, strict=True)]
        elif sides.any():
            net = copies * sides
            gone = [(np.abs(term.sums(net)) == count) & (count > 0) for term, count in zip(terms, counts, strict=True)]
        else:
            gone = []
        if not any(marks.any() for marks in gone):
            return copies > 0, alone
        for term, marks in zip(terms, gone, strict=True):
            if marks.any():
                copies[marks[term.codes]] = 0


def _free_part(problem: Problem, combination: Array, suspects: Array) -> Array:
    """The combination less its fit on the rows that are not `suspects`, so that it is 0 on those."""
    weights, columns = 1.0 - suspects, np.vstack([problem.x, combination])
    raw = np.append(problem.raw_lengths(weights), np.abs(combination).max() * np.sqrt(weights.sum()))
    found = problem.transformed(columns, weights, problem.solver(weights), raw)
    columns = less_effects(problem.terms, columns, found.effects)
    own = replace(found, gram=found.gram[:-1, :-1], sizes=found.sizes[:-1])
    factor, free = problem.factor(columns[:-1], weights, own), columns[-1]
    for _ in range(2):
        free = free - factor.solve(columns[:-1] @ (weights * free)) @ columns[:-1]
    return np.asarray(free)


def _proven(problem: Problem, step: Array) -> Array | None:
    """The rows that a Newton step shows to be separated, if any."""
    toward = step * problem.sides
    longest = float(toward.max())
    if longest <= 0 or (wrong := float((np.abs(step) - np.maximum(toward, 0)).max())) > _SETTLED * longest:
        return None
    suspects = toward > max(3 * wrong, _ZERO * longest)
    for _ in range(_ATTEMPTS):
        free = _free_part(problem, step, suspects)
        toward = free * problem.sides
        if toward.max() <= _CLEAR * longest or np.abs(free[~suspects]).max(initial=0) > _ZERO * longest:
            return None
        if not (against := toward < -_ZERO * longest).any():
            return np.asarray(toward > _CLEAR * longest)
        suspects &= ~against
    return None


def maximise_or_separate(newton: Newton) -> Array | None:
    """Take `newton` to its maximum, or give some rows that are separated."""
    problem = newton.problem
    if not problem.sides.any():
        return newton.maximise()
    try:
        if (rows := newton.maximise(partial(_proven, problem))) is not None:
            return rows
    except ConvergenceError:
        if (rows := _by_pattern(problem)) is None:
            raise
        return rows
    # The solver cannot see a step for rows whose scores are lost in its error.
    unseen = (problem.sides != 0) & (np.abs(newton.scores) <= ACCURACY / 10 * newton.information.sum())
    if not unseen.any():
        return None
    rng = np.random.default_rng(0)
    spreads = problem.x.std(axis=1)
    random = level_values(problem.terms, rng.standard_normal(len(newton.effects)))
    random += rng.standard_normal(len(spreads)) / np.where(spreads > 0, spreads, 1) @ problem.x
    is_determined = np.abs(_free_part(problem, random, unseen)).max() <= _ZERO * np.abs(random).max()
    return None if is_determined else _by_pattern(problem)


def _by_pattern(problem: Problem) -> Array | None:
    """Separation depends only on which responses are at an end of their range, and that pattern is well scaled."""
    is_two_sided = bool((problem.sides > 0).any())
    family = Family.of("binomial" if is_two_sided else "poisson", None)
    y = (1 + problem.sides) / (2 if is_two_sided else 1)
    pattern = replace(problem, family=family, y=y, weights=None, offset=None)
    return Newton(pattern).maximise(partial(_proven, pattern))
