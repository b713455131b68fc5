"""The random terms of a design: their groupings, levels and columns. Nothing here assumes normal errors.

The columns that are fitted are not the user's. Each grouping's are made orthonormal over the rows, so that a slope in
a timestamp costs no digits and needs no rescaling. Results are mapped back to the named effects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.design.design import Design
from betahat.design.group_levels import GroupLevels, LevelTally
from betahat.design.parts import Parts
from betahat.errors import DataError, NotIdentifiedError, listing
from betahat.formula.parts import Grouping
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.rows import Block
from betahat.linalg.triangular import triangle_of
from betahat.models.reml.parameters import spans_of, symmetric_units

MOST_EFFECTS = 40
"""For one level of a grouping. Their covariance matrix then has 820 parameters."""
_DEPENDENT = 1e-11  # the share of a column that may be left by rounding once the earlier ones are taken out


@dataclass(frozen=True)
class Component:
    """Effects that have one covariance matrix of their own: a term with `|`, or one column of a term with `||`."""

    label: str
    named: slice
    """Its place among the grouping's named effects."""
    loadings: Array
    """Orthonormal columns: its covariance Γ adds loadings Γ loadings' to that of the grouping's working effects."""
    triangle: Array
    """Takes its named effects to the coordinates that Γ is in."""

    @property
    def size(self) -> int:
        return len(self.triangle)


@dataclass(frozen=True)
class RandomGrouping:
    """All the random terms of one grouping."""

    parts: Parts
    places: tuple[int, ...]
    """Of its terms in `parts.random`."""
    levels: GroupLevels
    coefficients: Array
    """Named columns = coefficients' working columns. It is a triangle, unless some named columns are redundant."""
    weight: float
    """The mean weight of a level: its number of rows, in an unweighted fit."""

    @property
    def grouping(self) -> Grouping:
        return self.parts.random[self.places[0]].grouping

    @property
    def label(self) -> str:
        return self.grouping.label

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the effects at one level."""
        return _effect_names(self.parts, self.places)

    @cached_property
    def components(self) -> list[Component]:
        """The diagonal blocks of the covariance matrix of the named effects."""
        labels, sizes = [], []
        for place in self.places:
            term, names = self.parts.random[place], self.parts.effect_names(place)
            apart = not term.correlated and len(names) > 1
            labels += [f"{name} in {term.label}" for name in names] if apart else [term.label]
            sizes += [1] * len(names) if apart else [len(names)]
        components = []
        for label, named in zip(labels, spans_of(sizes), strict=True):
            if len(kept := _independent(own := self.coefficients[:, named])) < own.shape[1]:
                name = next(name for j, name in enumerate(self.names[named]) if j not in kept)
                raise NotIdentifiedError(
                    f"The data cannot determine the variances of {label}: its column {name!r} is 0 in every row, or "
                    "follows from the others. Remove that effect."
                )
            components.append(Component(label, named, *np.linalg.qr(own)))
        return components

    @cached_property
    def directions(self) -> Array:
        """The derivative of the working effects' covariance matrix in each of the grouping's parameters."""
        return np.concatenate([own.loadings @ symmetric_units(own.size) @ own.loadings.T for own in self.components])

    def columns(self, rows: Block | Chunk, with_levels: bool = True) -> LevelColumns:
        """The working columns of Z on some rows. New rows have the code -1 for a level that the fit has not seen.

        Without `with_levels` every row has that code, and the grouping's own columns are not read.
        """
        codes = self.levels.codes(self.parts.groups(self.grouping, rows)) if with_levels else np.full(rows.size, -1)
        if self.names == ("Intercept",):
            return LevelColumns(codes, self.levels.size)
        named, working = _named_columns(self.parts, self.places, rows), list[Array | None]()
        for j, own in enumerate(self.coefficients):
            place = int(np.flatnonzero(own)[0])
            if self.names[place] == "Intercept" and not j:
                working.append(None)
                continue
            column = named[place]
            for earlier, share in zip(working, self.coefficients[:j, place], strict=True):
                column = column - (share if earlier is None else share * earlier)
            working.append(column / own[place])
        return LevelColumns(codes, self.levels.size, working)

    def index(self) -> Any:
        """The levels, as a pandas index with the grouping's names."""
        return self.parts.labelled(self.grouping, self.levels.index)


def _effect_names(parts: Parts, places: Sequence[int]) -> tuple[str, ...]:
    return tuple(name for place in places for name in parts.effect_names(place))


def _named_columns(parts: Parts, places: Sequence[int], rows: Block | Chunk) -> Array:
    columns = [parts.effects(place, rows) for place in places]
    return columns[0] if len(columns) == 1 else np.vstack(columns)


def _independent(matrix: Array) -> list[int]:
    """The columns that do not follow from earlier ones."""
    kept: list[int] = []
    for j, column in enumerate(matrix.T):
        if len(kept) < len(matrix):
            left = triangle_of(matrix[:, [*kept, j]])[-1, -1]
            kept += [j] * bool(abs(left) > _DEPENDENT * np.abs(column).max())
    return kept


@dataclass(frozen=True)
class _Triangle:
    """The R of a QR decomposition, which merges across blocks of rows."""

    matrix: Array

    @staticmethod
    def of(columns: Array, weights: Array | None) -> _Triangle:
        return _Triangle(triangle_of((columns if weights is None else columns * np.sqrt(weights)).T))

    def __add__(self, other: _Triangle) -> _Triangle:
        return _Triangle(triangle_of(np.vstack([self.matrix, other.matrix])))

    def coefficients(self, weight: float) -> Array:
        """The columns in terms of an orthonormal basis whose mean squares are 1, in row echelon form."""
        kept = _independent(self.matrix)
        basis, triangle = np.linalg.qr(self.matrix[:, kept])
        coefficients = (basis * np.sign(triangle.diagonal())).T @ self.matrix / np.sqrt(weight)
        return np.where(np.arange(self.matrix.shape[1]) >= np.array(kept, np.intp)[:, None], coefficients, 0.0)


def places_by_grouping(parts: Parts) -> list[tuple[int, ...]]:
    """For each grouping, in the formula's order: the places of its terms."""
    places: dict[frozenset[str], list[int]] = {}
    for place, term in enumerate(parts.random):
        places.setdefault(term.grouping.key, []).append(place)
    return [tuple(own) for own in places.values()]


def random_groupings(design: Design) -> list[RandomGrouping]:
    """The groupings of a design's random terms, in the formula's order. Finding their levels takes one pass."""
    parts, every = design.parts, places_by_grouping(design.parts)
    for places in every:
        _check_effects(parts, places)

    def of_block(block: Block) -> tuple[tuple[LevelTally, _Triangle | None], ...]:
        found = []
        for places in every:
            tally = LevelTally.of(parts.groups(parts.random[places[0]].grouping, block), weights=block.weights)
            plain = _effect_names(parts, places) == ("Intercept",)
            found.append((tally, None if plain else _Triangle.of(_named_columns(parts, places, block), block.weights)))
        return tuple(found)

    groupings = []
    for places, (tally, triangle) in zip(every, design.reduce(of_block), strict=True):
        levels, weight = tally.total()[0], design.moments.weight
        coefficients = np.ones((1, 1)) if triangle is None else triangle.coefficients(weight)
        grouping = RandomGrouping(parts, places, levels, coefficients, weight / levels.size)
        if levels.size == 1:
            raise NotIdentifiedError(
                f"The data cannot determine the variance of {parts.random[places[0]].label}: {grouping.label} has only "
                "one level. Remove the term."
            )
        groupings.append(grouping)
    return groupings


def _check_effects(parts: Parts, places: Sequence[int]) -> None:
    names, terms = _effect_names(parts, places), [parts.random[place] for place in places]
    labels, grouping = listing(term.label for term in terms), terms[0].grouping.label
    if len(names) > MOST_EFFECTS:
        raise DataError(
            f"{labels} gives each level of {grouping} {len(names):,} effects, and the limit is {MOST_EFFECTS}. "
            f"For a factor f of many levels, write (1 | {grouping}) + (1 | {grouping}:f)."
        )
    if not all(parts.effect_names(place) for place in places):
        raise DataError(f"{labels} holds a term without any effect. Write (1 | {grouping}) for a random intercept.")
    if repeated := [name for j, name in enumerate(names) if name in names[:j]]:
        raise NotIdentifiedError(
            f"The data cannot determine the variances of {labels}: each has the effect {repeated[0]!r}. Keep it in "
            f"one of them. A term has an intercept unless it starts with 0, as in (0 + x | {grouping})."
        )


def filled(columns: LevelColumns) -> Array:
    """The columns of one grouping as a q x n array."""
    return np.array([np.ones(len(columns.codes)) if values is None else values for values in columns.values])


def seen_only(columns: LevelColumns) -> LevelColumns:
    """The columns with 0 in the rows whose level the fit has not seen."""
    seen = columns.codes >= 0
    return columns if seen.all() else replace(columns, codes=columns.codes * seen, values=list(filled(columns) * seen))
