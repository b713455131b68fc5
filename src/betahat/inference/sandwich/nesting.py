"""The model's factors whose every level lies within one cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from betahat.arrays import Array
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.scores import FactorTerm, Scores
from betahat.linalg.grouping import cell_codes
from betahat.linalg.rotation import Rotation
from betahat.linalg.rows import Block

_EMPTY, _MIXED = -1.0, -2.0


@dataclass(frozen=True)
class _Owners:
    """For each level, the tag of the one cluster that its rows lie in; or `_EMPTY`, or `_MIXED`. Mergeable."""

    tags: Array

    @staticmethod
    def of(codes: Array, count: int, tags: Array) -> _Owners:
        owners = np.full(count, _EMPTY)
        owners[codes] = tags
        owners[codes[owners[codes] != tags]] = _MIXED
        return _Owners(owners)

    def __add__(self, other: _Owners) -> _Owners:
        mine, theirs = self.tags, other.tags
        agreed = np.where((theirs == _EMPTY) | (theirs == mine), mine, _MIXED)
        return _Owners(np.where(mine == _EMPTY, theirs, agreed))


@dataclass(frozen=True)
class Nesting:
    """How a model's factors lie in the clusters."""

    levels: int
    """The dimension that the levels of the nested factors span, less one for the constant; 0 if there are none."""
    eliminated: list[Array]
    """For each way, which of a large factor's eliminated coordinates belong to a level within one cluster."""

    @staticmethod
    def of(scores: Scores, clustering: Clustering, count: int, column: str | None = None) -> Nesting:
        """`clustering` is on rows that carry the model's factors, and has at least `count` clusters in each way.

        `column` names the data's column that holds the clusters, if one does.
        """
        terms = [term for term in factor_terms(scores) if term.cells >= count]
        rotation, ways = Rotation.by(scores.root), range(len(clustering.ways))
        every = terms if rotation is None else [*terms, _eliminated_levels(rotation)]
        if not every:
            return Nesting(0, [np.zeros(0, bool) for _ in ways])
        if column is not None and [term.column for term in every] == [column]:
            # A panel clustered by its units needs no pass to tell.
            return Nesting(every[0].cells - 1, [np.zeros(0, bool)])

        def owners(block: Block) -> tuple[_Owners, ...]:
            tags, codes = [clustering.identities(block, way) for way in ways], [term.codes(block) for term in every]
            return tuple(
                _Owners.of(own, term.cells, tag) for term, own in zip(every, codes, strict=True) for tag in tags
            )

        found = iter(clustering.rows.reduce(owners, extra=clustering.names, least=max(term.cells for term in every)))
        by_term = [[next(found).tags for _ in ways] for _ in every]
        nested = [
            (term, int(np.count_nonzero(tags[0] != _EMPTY)))
            for term, tags in zip(terms, by_term, strict=False)
            if any((way != _MIXED).all() for way in tags)
        ]
        eliminated = [np.zeros(0, bool) if rotation is None else by_term[-1][way][:-1] != _MIXED for way in ways]
        return Nesting(max(_span(clustering, nested) - 1, 0), eliminated)


def nested_levels(clustering: Clustering, terms: Sequence[FactorTerm], way: int) -> list[Array]:
    """For each term, which of its levels lie within one cluster."""

    def owners(block: Block) -> tuple[_Owners, ...]:
        tags = clustering.identities(block, way)
        return tuple(_Owners.of(term.codes(block), term.cells, tags) for term in terms)

    found = clustering.rows.reduce(owners, extra=clustering.names, least=max(term.cells for term in terms))
    return [own.tags != _MIXED for own in found]


def factor_terms(scores: Scores) -> list[FactorTerm]:
    """The model's terms that hold only factors, absorbed ones included."""
    terms = list(scores.absorbed_terms)
    if scores.design is not None:
        layout = scores.design.schema.layout
        for term in layout.plan.terms:
            if term.factors and len(term.factors) == len(term.variables) and term.role != "instrument":
                cells = int(np.prod([layout.sizes[factor] for factor in term.factors]))
                terms.append(FactorTerm(cells, partial(_cells, term.factors, layout.sizes)))
    return terms


def _cells(factors: Sequence[int], sizes: Sequence[int], block: Block) -> Array:
    return cell_codes(factors, block.codes, sizes)


def _eliminated_levels(rotation: Rotation) -> FactorTerm:
    """Each row's eliminated coordinate. Rows without one, such as the reference level's, share a last cell."""
    count, locating = len(rotation.root.rows), np.ascontiguousarray(rotation.with_places[:, :2])

    def codes(block: Block) -> Array:
        places, values = block.x.times(locating)
        return np.where(values != 0, places, count).astype(np.intp)

    return FactorTerm(count + 1, codes)


def _span(clustering: Clustering, nested: list[tuple[FactorTerm, int]]) -> int:
    """The rank of the indicators of these terms, each given with its number of occupied cells.

    Two terms share one dimension for each of their connected sets. Taking off those along the spanning tree that
    shares the most is exact for two terms and for a hierarchy, and otherwise an upper bound.
    """
    total = sum(occupied for _, occupied in nested)
    if len(nested) < 2:
        return total
    from scipy.sparse import bmat, coo_array
    from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

    pairs = list(combinations(range(len(nested)), 2))

    def tables(block: Block) -> tuple[object, ...]:
        codes, ones = [term.codes(block) for term, _ in nested], np.ones(block.size)
        shapes = [(nested[a][0].cells, nested[b][0].cells) for a, b in pairs]
        return tuple(
            coo_array((ones, (codes[a], codes[b])), s).tocsr() for (a, b), s in zip(pairs, shapes, strict=True)
        )

    shared = np.zeros((len(nested), len(nested)))
    for (a, b), table in zip(pairs, clustering.rows.reduce(tables, extra=clustering.names), strict=True):
        empty = sum(term.cells - occupied for term, occupied in (nested[a], nested[b]))
        graph = bmat([[None, table], [table.T, None]])  # type: ignore[attr-defined]
        shared[a, b] = connected_components(graph, directed=False)[0] - empty
    return total + round(float(minimum_spanning_tree(-shared).sum()))
