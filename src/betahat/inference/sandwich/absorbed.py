"""What clustered covariances need of absorbed effects: their columns, as far as these cut across the clusters.

A level within one cluster is an eigenvector of that cluster's hat matrix, orthogonal to every residual, and can be
left out (Pustejovsky and Tipton, 2018). The other effects become dense orthonormal columns beside the model's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.table import Table
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.absorption import Absorption
from betahat.errors import DataError
from betahat.inference.covariance import Covariance, DfRule, StructuredDfRule, dfs_by
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.cr2 import MOST_VALUES, Leverages, leverage_adjusted
from betahat.inference.sandwich.nesting import nested_levels
from betahat.inference.sandwich.scores import FactorTerm, Scores
from betahat.inference.sandwich.single_cluster import single_cluster_directions
from betahat.linalg.absorb.within import level_values
from betahat.linalg.bordered import Operator, to_dense
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, Result, Rows, in_slices
from betahat.runtime.threads import add

_CHEAP_SEARCH = 3e8  # a speed threshold, in multiplications
_SAMPLED_ROWS = 2000
_REGULAR = 1e-8
"""A Gram matrix with a unit diagonal and no eigenvalue below this is not singular through rounding."""


def with_absorbed(scores: Scores) -> Scores:
    """The scores, with what their design has absorbed."""
    if (absorbed := scores.absorption) is None:
        return scores
    terms = []
    for t, (term, levels) in enumerate(zip(absorbed.terms.parts.absorbed, absorbed.terms.levels, strict=True)):
        first, *others = term.grouping.factors
        column = first.value if first.kind == "name" and not others else None
        terms.append(FactorTerm(levels.size, partial(absorbed.terms.codes, t), column))
    return replace(scores, absorbed=absorbed.rank, absorbed_terms=terms)


def without_transform(clustering: Clustering) -> Clustering:
    """For a pass that needs only the rows' levels."""
    rows = clustering.rows
    return replace(clustering, rows=rows.untransformed()) if isinstance(rows, AbsorbedDesign) else clustering


@dataclass
class _WideRows(Rows):
    """Blocks whose columns are made by `columns`, with the scores' u as their target and w as their weights."""

    rows: Rows
    of_block: Callable[[Block], tuple[Array, Array | None]]
    columns: Callable[[Block], Array]
    width: int

    def __post_init__(self) -> None:
        self.count = self.rows.count

    def reduce(
        self,
        task: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result] = add,
        *,
        extra: Sequence[str] = (),
        exact: bool = False,
        least: int = 0,
    ) -> Result:
        def widened(block: Block) -> Result:
            multipliers, weights = self.of_block(block)
            return task(replace(block, x=DenseMatrix(self.columns(block)), target=multipliers, weights=weights))

        return self.rows.reduce(in_slices(widened, self.width, merge), merge, extra=extra, least=least)

    def with_option(self, option: str, value: Any) -> tuple[Rows, str]:
        rows, name = self.rows.with_option(option, value)
        return replace(self, rows=rows), name

    def in_table(self) -> Table | None:
        return self.rows.in_table()


def _widened(
    scores: Scores, clustering: Clustering, columns: Callable[[Block], Array], width: int
) -> tuple[Scores, Clustering]:
    rows = _WideRows(clustering.rows, scores.of_block, columns, width)
    wide = Scores(rows, lambda block: (block.target, block.weights), np.eye(width), scores.classical, scores.nobs)
    return wide, replace(clustering, rows=rows)


@dataclass(frozen=True)
class CrossingEffects:
    """The absorbed effects that do not lie within the clusters of one way."""

    scores: Scores
    absorbed: Absorption
    clustering: Clustering
    largest: Array
    """The columns of the largest term that cross clusters."""
    others: int
    """A bound on the number of further columns: 0 where all terms are nested."""

    @staticmethod
    def of(scores: Scores, absorbed: Absorption, clustering: Clustering, way: int = 0) -> CrossingEffects:
        """This takes a pass over the rows."""
        equations = absorbed.solver.equations
        nested = nested_levels(without_transform(clustering), scores.absorbed_terms, way)
        term = equations.terms[equations.largest]
        crossing = np.flatnonzero(np.tile(~nested[equations.largest], term.height) & term.free)
        others = 0 if all(own.all() for own in nested) else equations.size
        return CrossingEffects(scores, absorbed, clustering, crossing, others)

    def leverages(self, sizes: Array) -> Leverages:
        """A bound on the coordinates, from which the cost of CR2 follows."""
        return Leverages(np.arange(self.scores.rank + len(self.largest) + self.others), sizes)

    @property
    def is_within_reach(self) -> bool:
        """Whether the columns can be made at all."""
        equations = self.absorbed.solver.equations
        fits = equations.terms[equations.largest].width * self.others <= MOST_VALUES
        return not (self.others or len(self.largest)) or (fits and not self.absorbed.no_leverage)

    def widened(self) -> tuple[Scores, Clustering]:
        """The scores of the same fit, in its own orthonormal coordinates followed by those of these effects."""
        root, terms, largest = to_dense(self.scores.root), self.absorbed.terms, self.largest
        if not self.others and not len(largest):
            return _widened(self.scores, self.clustering, lambda block: block.x.times(root), root.shape[1])
        basis = self.absorbed.basis("A clustered covariance")
        of_others = basis.root()
        of_largest = basis.links @ of_others

        def columns(block: Block) -> Array:
            first, second = basis.scaled(terms.columns(block))
            rest = second @ of_others - first @ of_largest
            return np.vstack([block.x.times(root), first[:, largest].T.toarray(), rest.T])

        return _widened(self.scores, self.clustering, columns, root.shape[1] + len(largest) + of_others.shape[1])

    def leverage_adjusted(self, kind: str, sizes: Array) -> Covariance:
        """CR2 or CR3 of the model's own coefficients."""
        if not self.is_within_reach or self.leverages(sizes).values > MOST_VALUES:
            raise DataError(
                f"{kind} needs a column for each absorbed level that is not within one cluster, and "
                f'{len(self.largest) + self.others:,} are too many for these rows. Use "CR1", which works at any size.'
            )
        (wide, clustering), rank = self.widened(), self.scores.rank
        found = leverage_adjusted(wide, kind, clustering, Leverages(np.arange(wide.rank), sizes))
        rule = found.df_rule if found.df_rule is None or wide.rank == rank else _Padded(found.df_rule, wide.rank)
        meat, unknown = to_dense(found.meat if found.meat is not None else np.eye(rank)), found.unknown
        return replace(
            found, meat=meat[:rank, :rank], unknown=None if unknown is None else unknown[:rank], df_rule=rule
        )


@dataclass(frozen=True)
class _Padded(StructuredDfRule):
    """A rule in more coordinates, for functions that have no part in the further ones."""

    rule: DfRule
    width: int

    def _padded(self, rows: Array) -> Array:
        return np.pad(rows, ((0, 0), (0, self.width - rows.shape[1])))

    def of_loadings(self, loadings: Operator) -> Array:
        return dfs_by(self.rule, self._padded(to_dense(loadings)))

    def joint(self, directions: Array) -> tuple[float, float]:
        return self.rule.joint(self._padded(directions))


def single_cluster_effects(scores: Scores, design: AbsorbedDesign, clustering: Clustering, way: int) -> Array | None:
    """As `single_cluster_directions`, where the effects may help to confine a direction to one cluster.

    That is the case of one treated cluster beside period effects. Where the effects are many, the search is among
    the columns as they are and the constant.
    """
    absorbed, root, rank = design.absorbed, to_dense(scores.root), scores.rank
    wide = None
    if scores.rows.count * (rank + absorbed.solver.equations.size) ** 2 <= _CHEAP_SEARCH:
        crossing = CrossingEffects.of(scores, absorbed, clustering, way)
        width = rank + len(crossing.largest) + crossing.others
        if crossing.is_within_reach and scores.rows.count * width**2 <= _CHEAP_SEARCH:
            wide = crossing.widened()
    if wide is None and len(root) == design.schema.layout.width and not _varies_in_two_halves(clustering, way, root):
        effects = root.T @ design.transform.effects[:-1]

        def columns(block: Block) -> Array:
            raw = block.x.times(root) + level_values(absorbed.terms.columns(block), effects)
            return np.vstack([raw, np.full(block.size, design.moments.weight**-0.5)])

        wide = _widened(scores, clustering, columns, rank + 1)
    if wide is None:
        return None
    found = single_cluster_directions(*wide, way, None, np.zeros(0, bool))
    return None if found is None else found[:rank]


def _varies_in_two_halves(clustering: Clustering, way: int, root: Array) -> bool:
    """Whether a sample of the columns has full rank in each half of the clusters, so that none is needed alone."""

    def grams(block: Block) -> Array:
        some = block.take(slice(None, None, 1 + block.size // _SAMPLED_ROWS))
        columns, is_first = np.vstack([some.x.times(root), np.ones(some.size)]), clustering.tags(some, way)[0] < 0.5
        return np.array([cross_product(columns[:, half]) for half in (is_first, ~is_first)])

    totals = without_transform(clustering).rows.reduce(grams, extra=clustering.names)
    scales = np.sqrt(totals.sum(axis=0).diagonal())
    return bool(scales.all() and np.linalg.eigvalsh(totals / scales / scales[:, None]).min() > _REGULAR)
