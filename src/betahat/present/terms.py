"""The coefficients grouped by term, and the choice of those that a summary, report or plot shows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from betahat.errors import BetahatError, interaction_key, known_name, suggestion

MOST_LEVELS = 25
"""A summary folds a term with a factor that has more levels."""
_MOST_PERIODS = 120
_MOST_CELLS = 4  # times as many coefficients, in an interaction of smaller factors
_FACTOR_CALL = re.compile(r"(?<![\w.])(?:C|factor|as\.factor|relevel)\(([\w.]+)(?:,.*?)?\)(?=[\[:]|$)")
_COLON = re.compile(r":(?![^\[]*\]|[^(\[]*\))")  # between the variables of an interaction, not inside brackets
_LEVEL = re.compile(r"(.+?)\[(?:T\.)?(.*)\]", re.DOTALL)


class TermColumns(NamedTuple):
    """A term of a formula, and the positions of its coefficients."""

    label: str
    columns: range
    levels: int = 0
    """The number of levels of its largest factor; 0 where it has none."""
    periods: tuple[str, ...] = ()
    """For the `i()` term of an event study, all its periods in order."""
    references: tuple[int, ...] = ()
    """The places among `periods` of those that have no coefficient, since the others are compared with them."""


def large_terms(terms: Sequence[TermColumns], most_levels: int = MOST_LEVELS) -> dict[str, range]:
    """The terms that take one line instead of a line for each coefficient. An event study keeps its periods."""
    return {
        term.label: term.columns
        for term in terms
        if term.levels > (_MOST_PERIODS if term.periods else most_levels)
        or (term.levels and not term.periods and len(term.columns) > _MOST_CELLS * most_levels)
    }


def without_factor_calls(name: str) -> str:
    """The name with g in place of C(g) or factor(g, ...)."""
    return _FACTOR_CALL.sub(r"\1", name)


class Pattern:
    """A term, a coefficient, or a glob in which * stands for any text and ? for any character."""

    def __init__(self, text: str) -> None:
        self.text, self._key = text, interaction_key(text)
        self._pieces = [re.compile(".".join(map(re.escape, piece.split("?"))), re.DOTALL) for piece in text.split("*")]

    def _fits(self, name: str) -> bool:
        """Each piece between stars is taken at its first place, so that no pattern needs backtracking."""
        if len(self._pieces) == 1:
            return bool(self._pieces[0].fullmatch(name))
        first, *middle, last = self._pieces
        found, end = first.match(name), len(name) - len(self.text.rpartition("*")[2])
        for piece in middle:
            found = found and piece.search(name, found.end())
        return bool(found and found.end() <= end and last.fullmatch(name, end))

    def matches(self, *names: str) -> bool:
        """Whether it fits one of the `names`, as that is written or with g for C(g). b:a serves for a:b."""
        return any(
            self._fits(own) or (":" in own and interaction_key(own) == self._key)
            for name in names
            for own in {name, without_factor_calls(name)}
        )

    def singles_out(self, term: str) -> bool:
        """Whether it starts with the name of this term, and so does not match it by chance."""
        return self.text.startswith(tuple(name.partition(":")[0] for name in (term, without_factor_calls(term))))


def _patterns(option: str, given: Any, known: Mapping[str, str]) -> list[Pattern]:
    texts = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    patterns = [Pattern(str(text)) for text in texts]
    for pattern in patterns:
        if not any(pattern.matches(*names) for names in known.items()):
            hint = suggestion(pattern.text, dict.fromkeys([*known.values(), *known]))
            raise BetahatError(f"{option}={pattern.text!r} matches no term or coefficient. {hint}")
    return patterns


def chosen(terms: Mapping[str, str], keep: Any, drop: Any, hidden: Collection[str] = ()) -> list[str]:
    """The coefficients that `keep` and `drop` leave, in the order of `keep`.

    `terms` gives each coefficient's term. The `hidden` terms are left out unless `keep` names them.
    """
    if keep is None:
        names = [name for name, term in terms.items() if term not in hidden]
    else:
        names = [
            name
            for pattern in _patterns("keep", keep, terms)
            for name, term in terms.items()
            if pattern.matches(name, term) and (term not in hidden or pattern.singles_out(term))
        ]
    unwanted = [] if drop is None else _patterns("drop", drop, terms)
    return [name for name in dict.fromkeys(names) if not any(own.matches(name, terms[name]) for own in unwanted)]


def relabelled(name: str, labels: Mapping[str, str]) -> str:
    """The label of a coefficient. Those of its variables serve too: {"sex": "Sex"} makes "Sex: male"."""

    def find(text: str) -> str | None:
        key = known_name(text, labels) or known_name(without_factor_calls(text), labels)
        return None if key is None else str(labels[key])

    def piece_label(piece: str) -> str:
        if (own := find(piece)) is not None:
            return own
        parts = _LEVEL.fullmatch(piece)
        return f"{variable}: {parts[2]}" if parts and (variable := find(parts[1])) is not None else piece

    if (whole := find(name)) is not None:
        return whole
    pieces = _COLON.split(name)
    return name if (new := list(map(piece_label, pieces))) == pieces else " × ".join(new)
