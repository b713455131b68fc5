"""The hypothesis that each type of ANOVA tests for each term."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from betahat.arrays import EPS, Array, unit_vectors
from betahat.design.layout import Layout, ShiftTerms
from betahat.errors import check_choice
from betahat.formula.plan import Term
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis, Remainder, estimable_hypothesis, sort_equations
from betahat.inference.means.averaging import Averaging, Margins
from betahat.linalg.bordered import check_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.panels import take_columns
from betahat.linalg.triangular import qr

_NOISE = 1e-11
"""A column that the others explain to within this share of its length depends on them."""
_CANCELLED = 1e-13
"""A contrast of averaged codes, which are about 1, is 0 but for rounding below this."""
_MOST_CONFOUNDED = 1500
"""For speed: up to so many columns, a confounded term is tested by a QR factorisation of the others."""


@dataclass(frozen=True)
class TermTest:
    """A term is tested by what `without` adds to `given`: the model without it against the model with it."""

    label: str
    without: Hypothesis
    given: Hypothesis


def term_tests(
    layout: Layout,
    estimates: Estimates,
    type: int,
    margins: Callable[[], Margins],
    factor: Cholesky | None = None,
    brief: bool = False,
) -> Iterator[TermTest]:
    """The hypotheses that an ANOVA of this `type` tests, term by term.

    `factor` is the Cholesky factor behind `estimates`, where the model has it at hand. `brief` lets the hypothesis for
    a large factor be a `Remainder`.
    """
    check_choice("type", type, (1, 2, 3))
    terms, eliminated = layout.plan.terms, None
    factor = factor if estimates.working.fixed_below is None else None
    if factor is not None and factor.is_blocked and brief:
        eliminated = layout.eliminated_term

    @cache
    def dropping(dropped: tuple[int, ...]) -> Hypothesis:
        columns = np.array([j for t in dropped for j in layout.term_columns[t]], np.intp)
        is_confounded = layout.width <= _MOST_CONFOUNDED and not estimates.estimable[columns].all()
        if factor is not None and (eliminated in dropped or is_confounded):
            return _outside_the_rest(estimates, factor, layout.shift_terms, columns, brief=eliminated in dropped)
        return vanishing(estimates, columns)

    interactions = [(place, set(term.variables)) for place, term in enumerate(terms) if len(term.variables) > 1]
    for place, term in enumerate(terms):
        if not term.variables:
            continue
        if type == 1:
            above = tuple(range(place + 1, len(terms)))
        else:
            above = tuple(other for other, variables in interactions if set(term.variables) < variables)
        if type == 3 and (term.factors or above):
            known = margins() if estimates.aliased.size else None
            if above or not _is_additive(term, known):
                check_dense(len(layout.term_columns[place]))
                functions = _balanced_functions(layout, place, known)
                yield TermTest(term.label, _estimable_part(estimates, functions), dropping(()))
                continue
        yield TermTest(term.label, dropping((place, *above)), dropping(above))


def _is_additive(term: Term, margins: Margins | None) -> bool:
    """Whether the term is one factor's contrasts, and no other factor is nested in that one."""
    has_nested = margins is not None and any(term.factors[0] in outer for outer in margins.parents.values())
    return len(term.variables) == 1 and not term.full[0] and not has_nested


def is_sequential(layout: Layout, estimates: Estimates) -> bool:
    """Whether the fit's own coordinates are already the columns made orthonormal from left to right."""
    terms = layout.shift_terms
    in_order = estimates.working.fixed_below is None and isinstance(estimates.working.root, np.ndarray)
    return in_order and bool((terms.rows < terms.columns).all())


def _outside_the_rest(
    estimates: Estimates, factor: Cholesky, shifts: ShiftTerms, columns: Array, brief: bool
) -> Hypothesis:
    """The hypothesis of `vanishing`, found by projecting on the columns that stay.

    That is more accurate under near collinearity than working from the null vectors.
    """
    assert estimates.basis is not None
    stays = np.ones(len(factor.norms), bool)
    stays[columns] = False
    rest, coef = stays.nonzero()[0], estimates.working.coef.copy()
    if np.count_nonzero(stays[shifts.columns] > stays[shifts.rows]):  # their centring involves the dropped ones
        others = factor.triangle @ estimates.basis.uncentred_coef(unit_vectors(rest, len(coef)).T)
    else:
        others, coef[rest] = take_columns(factor.triangle, rest), 0  # so that a large mean costs no digits
    noise = (_NOISE * factor.norms + 100 * EPS * estimates.basis.rounding(factor.norms))[rest]
    basis, triangle, _ = qr(others / np.where(noise > 0, noise, 1), "economic" if brief else "full", pivoting=True)
    rank = int(np.count_nonzero(np.abs(triangle.diagonal()) > 1))
    # No more columns can depend on each other than do in the whole design.
    rank, fitted = max(rank, factor.rank - len(columns)), factor.triangle @ coef
    if brief:
        return Remainder.of_step(fitted - basis[:, :rank] @ (fitted @ basis[:, :rank]), factor.rank - rank)
    return Hypothesis(basis[:, rank:], fitted @ basis[:, rank:])


def vanishing(estimates: Estimates, columns: Array) -> Hypothesis:
    """The hypothesis that `columns` add nothing: that the fitted values lie in the span of the other columns."""
    check_dense(len(columns))
    selection = unit_vectors(columns, len(estimates.names))
    if estimates.estimable[columns].all() and not np.delete(estimates.to_working(selection), columns, axis=1).any():
        return Hypothesis.of_functions(estimates.working, selection, np.zeros(len(columns)))
    return _estimable_part(estimates, selection)


def _estimable_part(estimates: Estimates, functions: Array) -> Hypothesis:
    return estimable_hypothesis(
        estimates, sort_equations(estimates.user, functions, np.zeros(len(functions))).estimable
    )


def _balanced_functions(layout: Layout, term: int, margins: Margins | None) -> Array:
    """Type 3: the term's contrasts, averaged with equal weights over the other factors, other covariates at 0."""
    plan = layout.plan

    def numeric_part(place: int) -> tuple[object, ...]:
        piece = plan.pieces[place]
        return tuple(
            (v, j) for v, j in zip(plan.terms[piece.term].variables, piece.choice, strict=True) if v.factor is None
        )

    rows = [np.zeros((0, layout.width))]
    for own, piece in enumerate(plan.pieces):
        if piece.term != term:
            continue
        alike = [place for place in range(len(plan.pieces)) if numeric_part(place) == numeric_part(own)]
        earlier = [set(plan.pieces[place].factors) for place in alike if place < own]
        for size in range(len(piece.factors) + 1):
            for focus in combinations(piece.factors, size):
                if any(set(focus) <= factors for factors in earlier):
                    continue
                averaging = Averaging(layout, margins, focus, follow_focus=False)
                means = np.zeros((averaging.count, layout.width))
                for place in alike:
                    means[:, layout.piece_columns[place]] = averaging.columns(place)
                contrasts = means.reshape(*(layout.sizes[factor] for factor in focus), layout.width)
                for axis in range(size):
                    contrasts = np.delete(contrasts, 0, axis) - contrasts.take([0], axis)
                rows.append(np.where(np.abs(contrasts) < _CANCELLED, 0, contrasts).reshape(-1, layout.width))
    return np.vstack(rows)
