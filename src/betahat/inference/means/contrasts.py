"""Sets of contrasts among means: their labels and their weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import level_label
from betahat.errors import BetahatError, listing, suggestion
from betahat.inference.statements import finite_numbers

MAX_CONTRASTS = 5_000_000
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")
_LARGEST_WHOLE_WEIGHT = 10_000

Cell = tuple[Any, ...]
"""A level of each factor."""


class Contrasts(NamedTuple):
    """Labelled combinations of the means in one family."""

    labels: list[str]
    weights: Any
    """A row for each contrast and a column for each mean; sparse for differences."""
    pairs: tuple[Array, Array] | None = None
    """For differences, the positions of the first and of the second mean."""


def cell_label(cell: Sequence[Any]) -> str:
    """The levels of a cell, with commas between them."""
    return ", ".join(map(level_label, cell))


def _check_count(count: int) -> None:
    if count > MAX_CONTRASTS:
        raise BetahatError(
            f"{count:,} comparisons exceed the limit of {MAX_CONTRASTS:,}. Choose levels with at=, or use versus()."
        )


def _differences(cells: Sequence[Cell], first: Array, second: Array, sign: str) -> Contrasts:
    from scipy.sparse import csr_array

    labels, count = list(map(cell_label, cells)), len(first)
    entries = np.tile([1.0, -1.0], count), np.column_stack([first, second]).ravel(), 2 * np.arange(count + 1)
    names = [f"{labels[i]} {sign} {labels[j]}" for i, j in zip(first.tolist(), second.tolist(), strict=True)]
    return Contrasts(names, csr_array(entries, (count, len(cells))), (first, second))


def pairwise(cells: Sequence[Cell], sign: str) -> Contrasts:
    """Each mean against every later one. `sign` stands between the two in a label."""
    _check_count(math.comb(len(cells), 2))
    first, second = np.triu_indices(len(cells), 1)
    return _differences(cells, first, second, sign)


def consecutive(cells: Sequence[Cell], sign: str) -> Contrasts:
    """Each mean against the one before it."""
    return _differences(cells, np.arange(1, len(cells)), np.arange(len(cells) - 1), sign)


def against_control(control: Any, cells: Sequence[Cell], sign: str) -> Contrasts:
    """Each mean against the control's."""
    wanted, labels = cell_label(control if isinstance(control, tuple) else (control,)), list(map(cell_label, cells))
    if wanted not in labels:
        raise BetahatError(f"There is no level {wanted!r} to be the control. {suggestion(wanted, labels)}")
    others = np.delete(np.arange(len(labels)), labels.index(wanted))
    return _differences(cells, others, np.full(len(others), labels.index(wanted)), sign)


def interaction(cells: Sequence[Cell], sign: str) -> Contrasts:
    """The products of every factor's pairwise differences, the last factor's varying fastest."""
    from scipy.sparse import csr_array, kron

    factors = [list(dict.fromkeys(levels)) for levels in zip(*cells, strict=True)]
    if len(factors) < 2 or list(product(*factors)) != list(cells):
        raise BetahatError('Interaction contrasts need two or more crossed factors, as in means(["a", "b"]).')
    _check_count(math.prod(math.comb(len(levels), 2) for levels in factors))
    parts = [pairwise([(level,) for level in levels], sign) for levels in factors]
    labels = [":".join(f"({label})" for label in own) for own in product(*(part.labels for part in parts))]
    return Contrasts(labels, csr_array(reduce(kron, (part.weights for part in parts))))


def polynomial(cells: Sequence[Cell], sign: str) -> Contrasts:
    """Orthogonal polynomials to degree 6, in the levels where these are numbers and else in their order.

    The weights are the smallest whole numbers, as in the textbook tables, or have length 1 where those would be large.
    """
    if len(cells[0]) > 1:
        raise BetahatError("Polynomial contrasts follow the levels of one factor. Put the others in by=.")
    is_numeric = all(isinstance(level, (int, float, np.number)) and not isinstance(level, bool) for (level,) in cells)
    scores = [Fraction(str(level)) for (level,) in cells] if is_numeric else list(map(Fraction, range(len(cells))))
    found = [np.full(len(cells), Fraction(1))]
    for _ in range(min(len(set(scores)) - 1, len(_DEGREES))):
        row = found[-1] * scores
        for earlier in found[-2:]:
            row = row - earlier * ((row @ earlier) / (earlier @ earlier))
        found.append(row)
    weights = np.array([_whole_or_unit(row) for row in found[1:]]).reshape(-1, len(cells))
    return Contrasts(list(_DEGREES[: len(weights)]), weights)


def _whole_or_unit(row: Array) -> Array:
    whole = [int(weight) for weight in row * math.lcm(*(weight.denominator for weight in row))]
    common, largest = math.gcd(*whole), max(map(abs, whole))
    if largest <= _LARGEST_WHOLE_WEIGHT * common:
        return np.array([weight // common for weight in whole], np.float64)
    shares = np.array([weight / largest for weight in whole])
    return np.asarray(shares / np.linalg.norm(shares))


def written(contrasts: Mapping[str, Any], cells: Sequence[Cell], sign: str) -> Contrasts:
    """The user's own: for each name a weight for every level in order, or a dict of weights by level."""
    labels = list(map(cell_label, cells))
    return Contrasts(list(contrasts), np.array([_weights(name, given, labels) for name, given in contrasts.items()]))


def _weights(name: str, given: Any, labels: list[str]) -> Array:
    if hasattr(given, "items"):
        by_label = {cell_label(key if isinstance(key, tuple) else (key,)): weight for key, weight in given.items()}
        if unknown := [label for label in by_label if label not in labels]:
            raise BetahatError(f"The contrast {name!r} names no level {unknown[0]!r}. {suggestion(unknown[0], labels)}")
        given = [by_label.get(label, 0.0) for label in labels]
    weights = finite_numbers(given, f"The contrast {name!r}")
    if weights.shape != (len(labels),):
        raise BetahatError(
            f"The contrast {name!r} needs a weight for each of the {len(labels)} levels: {listing(labels)}."
        )
    return weights


NAMED = {
    "poly": ("Polynomial contrasts", polynomial),
    "interaction": ("Interaction contrasts", interaction),
    "consecutive": ("Consecutive differences", consecutive),
}
"""The sets that `Means.contrast` knows by name, with their titles."""
