"""Cluster-robust covariances: CR1 in one or two ways, and CR2 and CR3 with their leverage corrections."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_categories, concatenate
from betahat.data.levels import ByLevel, Levels
from betahat.data.source import per_row_options
from betahat.errors import BetahatError, DataError
from betahat.inference.covariance import Covariance, DfRule, fai_cornelius_df
from betahat.inference.sandwich.scores import LEVERAGE_ONE, Scores
from betahat.linalg.bordered import Bordered, Symmetric
from betahat.linalg.cells import Cells
from betahat.linalg.grouping import equal_sized_groups, grouped_grams, grouped_sums
from betahat.linalg.products import cross_product
from betahat.linalg.rotation import rotated_products
from betahat.linalg.rows import Block, Rows

CLUSTER_KINDS = ("CR1", "CR2", "CR3")
QUARTIC_RANK = 20
"""The rank up to which CR2's degrees of freedom are kept as totals of rank⁴ numbers."""


@dataclass(frozen=True)
class Clustering:
    """The cluster columns of some rows, checked as each block is read."""

    rows: Rows
    names: list[str]
    known_count: int
    """The number of clusters where the data are in memory, and else 0."""

    @staticmethod
    def of(rows: Rows, cluster: Any) -> Clustering:
        ways = per_row_options(cluster)
        if not 1 <= len(ways) <= 2:
            raise BetahatError(f"cluster= takes one or two columns, not {len(ways)}.")
        names = []
        for number, way in enumerate(ways):
            rows, name = rows.with_option("cluster" if not number else "second cluster", way)
            names.append(name)
        table = rows.in_table()
        if table is None:
            return Clustering(rows, names, 0)
        # Codes worked out once for all rows let the blocks' sums be added directly.
        coded = [as_categories(table.column(name)) for name in names]
        for number, column in enumerate(coded):
            rows, names[number] = rows.with_option(names[number].strip("<>"), column)
        return Clustering(rows, names, max(len(column.levels) for column in coded))

    def label(self) -> str:
        return " and ".join(name.strip("<>") for name in self.names)

    def factor(self, block: Block, way: int = 0) -> Categories:
        factor = as_categories(block.extra[self.names[way]])
        if factor.codes.min(initial=0) < 0:
            name, row = self.names[way].strip("<>"), block.row_name(int(factor.codes.argmin()))
            raise DataError(
                f"The cluster {name!r} is missing in {row}, which was fitted. "
                "Fill it in, or drop such rows and fit again."
            )
        return Categories(factor.codes.astype(np.intp, copy=False), factor.levels)

    def codes(self) -> tuple[Array, int]:
        """The first way's cluster of every row used, numbered from 0, and how many there are."""
        parts = self.rows.reduce(lambda block: [self.factor(block)], extra=self.names)
        joined = concatenate(parts).compact()
        return joined.codes, _enough(len(joined.levels))


def _enough(count: int) -> int:
    if count < 2:
        raise DataError("All rows are in one cluster, so no variance can be estimated. Cluster by a finer column.")
    return count


def cluster_covariance(scores: Scores, kind: str, cluster: Any) -> Covariance:
    clustering = Clustering.of(scores.rows, cluster)
    meat: Symmetric
    if kind == "CR1":
        if isinstance(scores.root, Bordered) and scores.inverse_jacobian is None:
            meat, count = _sparse_meat(scores, scores.root, clustering)
        else:
            meat, count = _plain_meat(scores, clustering)
        meat = meat * (count / (count - 1) * (scores.nobs - 1) / max(scores.nobs - scores.rank, 1))
        return Covariance(scores.scale, count - 1, f"CR1, {count:,} clusters by {clustering.label()}", meat)
    if len(clustering.names) > 1:
        raise BetahatError(f'{kind} takes one cluster column. For two, use "CR1".')
    spectra, projected = _spectra(scores, clustering)
    rest = 1 - spectra.values
    lost = rest <= LEVERAGE_ONE
    rest[lost] = np.inf
    stretched = projected / (np.sqrt(rest) if kind == "CR2" else rest)
    meat = cross_product(grouped_sums(spectra.clusters, spectra.count, spectra.vectors.T, stretched))
    unknown = cross_product(spectra.vectors[lost].T) if lost.any() else None
    label = f"{kind}, {spectra.count:,} clusters by {clustering.label()}"
    degrees: DfRule | None = None
    if kind == "CR2":
        degrees = spectra.quartic() if scores.rank <= QUARTIC_RANK else spectra
    return Covariance(scores.scale, spectra.count - 1, label, meat, unknown, degrees)


def _plain_meat(scores: Scores, clustering: Clustering) -> tuple[Array, int]:
    """V₁, or V₁ + V₂ - V₁₂, and the smaller number of clusters."""
    ways = len(clustering.names)

    def sums(block: Block) -> tuple[Any, ...]:
        """For each way its clusters' scores, then for each which clusters occur, then the cells of two ways."""
        x, multipliers, _ = scores.parts(block)
        factors = [clustering.factor(block, way) for way in range(ways)]
        levels = [Levels(factor.levels) for factor in factors]
        grouped = [x.grouped(multipliers, factor.codes, len(factor.levels)) for factor in factors]
        seen = [1.0 * factor.seen() for factor in factors]
        cells = [Cells.of(factors, lambda codes, count: x.grouped(multipliers, codes, count).T)] if ways == 2 else []
        return *map(ByLevel, levels, grouped), *map(ByLevel, levels, seen), *cells

    totals = clustering.rows.reduce(sums, extra=clustering.names, least=4 * clustering.known_count)
    gram = np.asarray(sum(cross_product(part.sums) for part in totals[:ways]))
    if ways == 2:
        gram -= cross_product(totals[-1].total().T)
    return scores.meat(gram), _enough(min(int(np.count_nonzero(part.sums)) for part in totals[ways : 2 * ways]))


def _sparse_meat(scores: Scores, root: Bordered, clustering: Clustering) -> tuple[Symmetric, int]:
    """As `_plain_meat`, for a design with a large factor, of whose levels each cluster has few."""
    from scipy.sparse import vstack

    ways = len(clustering.names)

    def sums(block: Block) -> tuple[Cells, ...]:
        factors = [clustering.factor(block, way) for way in range(ways)]
        crosses = [factors] if ways == 1 else [factors[:1], factors[1:], factors]
        return tuple(Cells.of(cross, partial(block.x.sparsely_grouped, scores.scaled(block)[0])) for cross in crosses)

    totals = [cells.total() for cells in clustering.rows.reduce(sums, extra=clustering.names)]
    counts = [total.shape[0] for total in totals]
    signs = np.repeat([1.0, 1.0, -1.0][: len(counts)], counts)
    return rotated_products(root, vstack(totals, "csr"), signs), _enough(min(counts[:ways]))


@dataclass(frozen=True)
class Spectra:
    """The eigenpairs of each cluster's Q'Q, from which CR2's degrees of freedom follow (Bell and McCaffrey, 2002)."""

    vectors: Array
    values: Array
    clusters: Array
    count: int

    def _factors(self) -> tuple[Array, Array]:
        """Per eigenpair: its share in a cluster's expected square, and in its projection on the design."""
        alive = 1 - self.values > LEVERAGE_ONE
        return self.values * alive, self.values / np.sqrt(np.where(alive, 1 - self.values, np.inf))

    def of(self, directions: Array) -> Array:
        expected, projecting = self._factors()
        dfs = np.empty(len(directions))
        for i, direction in enumerate(directions):
            along = self.vectors @ direction
            own = np.bincount(self.clusters, expected * along * along, self.count)
            projections = grouped_sums(self.clusters, self.count, self.vectors.T, projecting * along)
            across = np.square(cross_product(projections)).sum() - np.square(np.square(projections).sum(axis=0)).sum()
            with np.errstate(all="ignore"):
                dfs[i] = own.sum() ** 2 / (own @ own + across)
        return dfs

    def joint(self, directions: Array) -> tuple[float, float]:
        return 1.0, fai_cornelius_df(self.of(directions))

    def quartic(self) -> Quartic:
        """The same degrees of freedom from totals over the clusters, which hold nothing of single rows."""
        rank = self.vectors.shape[1]
        expected, projecting = self._factors()
        total, form = np.zeros(rank * rank), np.zeros((rank * rank, rank * rank))
        crossed = np.zeros_like(form)
        for _, rows in equal_sized_groups(self.clusters, self.count, rank * rank):
            vectors = self.vectors[rows]
            own, once, twice = (
                ((vectors.mT * factor[rows][:, None]) @ vectors).reshape(len(rows), -1).T
                for factor in (expected, projecting, projecting**2)
            )
            total += own.sum(axis=1)
            form += cross_product(own) - cross_product(twice)
            crossed += cross_product(once)
        crossed = crossed.reshape((rank,) * 4).transpose(0, 2, 1, 3).reshape(form.shape)
        return Quartic(total, form + crossed.T @ crossed)


@dataclass(frozen=True)
class Quartic:
    """df = (total · aa')² / (aa' · form · aa'), with aa' flattened."""

    total: Array
    form: Array

    def of(self, directions: Array) -> Array:
        dfs = []
        for part in np.array_split(directions, 1 + len(directions) // 4096):
            outer = (part[:, :, None] * part[:, None]).reshape(len(part), len(self.total))
            with np.errstate(all="ignore"):
                dfs.append((outer @ self.total) ** 2 / np.einsum("ij,ij->i", outer @ self.form, outer))
        return np.concatenate(dfs)

    def joint(self, directions: Array) -> tuple[float, float]:
        return 1.0, fai_cornelius_df(self.of(directions))


class _Eigenpairs(NamedTuple):
    """Those of Q'Q in a batch of clusters, with Q'e in each."""

    clusters: Array
    values: Array
    vectors: Array
    """Clusters x pairs x rank."""
    scores: Array


def _spectra(scores: Scores, clustering: Clustering) -> tuple[Spectra, Array]:
    """The clusters' eigenpairs, and each cluster's score along its eigenvectors."""
    streams = not clustering.known_count and scores.rank <= QUARTIC_RANK
    batches = list((_pairs_from_grams if streams else _pairs_from_rows)(scores, clustering))
    spectra = Spectra(
        np.concatenate([batch.vectors.reshape(batch.values.size, scores.rank) for batch in batches]),
        np.clip(np.concatenate([batch.values.ravel() for batch in batches]), 0, 1),
        np.concatenate([np.repeat(batch.clusters, batch.values.shape[1]) for batch in batches]),
        sum(len(batch.clusters) for batch in batches),
    )
    return spectra, np.concatenate([(batch.vectors @ batch.scores[..., None]).ravel() for batch in batches])


def _whitened(scores: Scores, block: Block) -> Array:
    """Orthonormal columns, and last the residuals that go with them."""
    x, multipliers, weights = scores.parts(block)
    rows = np.vstack([x.times(scores.outer), multipliers])
    if weights is not None:
        root = np.sqrt(weights)
        rows[:-1] *= root
        rows[-1] = np.where(root > 0, rows[-1] / root, 0)
    return rows


def _pairs_from_grams(scores: Scores, clustering: Clustering) -> Iterator[_Eigenpairs]:
    """In one pass that keeps no rows."""

    def grams(block: Block) -> ByLevel:
        factor = clustering.factor(block)
        rows = np.vstack([_whitened(scores, block), np.ones(block.size)])
        return ByLevel(Levels(factor.levels), grouped_grams(factor.codes, len(factor.levels), rows))

    rank = scores.rank
    totals = np.moveaxis(clustering.rows.reduce(grams, extra=clustering.names).sums, -1, 0)
    totals = totals[totals[:, -1, -1] > 0]
    values, vectors = np.linalg.eigh(totals[:, :rank, :rank])
    yield _Eigenpairs(np.arange(_enough(len(totals))), values, vectors.mT, totals[:, :rank, rank])


def _pairs_from_rows(scores: Scores, clustering: Clustering) -> Iterator[_Eigenpairs]:
    """A cluster with fewer rows than the rank has only that many pairs."""
    codes, count = clustering.codes()
    by_row = np.concatenate(scores.rows.reduce(lambda block: [_whitened(scores, block).T]))
    for clusters, rows in equal_sized_groups(codes, count, scores.rank + 1):
        stacked = by_row[rows]
        x, residuals = stacked[..., :-1], stacked[..., -1:]
        if rows.shape[1] < scores.rank:
            _, singular, vectors = np.linalg.svd(x, full_matrices=False)
            values = singular**2
        else:
            values, vectors = np.linalg.eigh(x.mT @ x)
            vectors = vectors.mT
        yield _Eigenpairs(clusters, values, vectors, (x.mT @ residuals)[..., 0])
