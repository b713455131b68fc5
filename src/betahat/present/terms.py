"""The coefficients grouped by term, and the choice of those that a summary, report or plot shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_LEVELS = 25
"""A summary folds a term with a factor that has more levels."""
_MOST_CELLS = 4  # times as many coefficients, in an interaction of smaller factors


class TermColumns(NamedTuple):
    """A term of a formula, and the positions of its coefficients."""

    label: str
    columns: range
    levels: int = 0
    """The number of levels of its largest factor; 0 where it has none."""
    periods: tuple[Any, ...] = ()
    """For an event study's term, the period of each coefficient."""
    references: tuple[Any, ...] = ()
    """For such a term, the periods that the others are compared with."""


def large_terms(terms: Sequence[TermColumns], most_levels: int = MOST_LEVELS) -> dict[str, range]:
    """The terms that take one line instead of a line for each coefficient. An event study's never does."""
    return {
        term.label: term.columns
        for term in terms
        if not term.periods
        and (term.levels > most_levels or (term.levels and len(term.columns) > _MOST_CELLS * most_levels))
    }
