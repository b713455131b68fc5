"""CR2 and CR3: clustered covariances whose residuals are corrected for each cluster's leverage.

Both follow from the eigenpairs of each cluster's Q'Q, where Q is the design in orthonormal coordinates, so nothing is
built with a row and a column for each row of a cluster. `quartic.py` explains the degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import ByLevel, Levels
from betahat.errors import DataError
from betahat.inference.covariance import PROBES, Covariance, StructuredDfRule, joined_unknowns
from betahat.inference.sandwich.clusters import Clustering, enough_clusters
from betahat.inference.sandwich.quartic import Quartic, htz, quartic_sums, satterthwaite_df, standardising
from betahat.inference.sandwich.scores import BATCH_VALUES, LEVERAGE_ONE, Scores, slices
from betahat.linalg.bordered import Arrowhead, Bordered, Operator, Symmetric, to_dense
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.grouping import equal_sized_groups, grouped_grams, sort_by_code
from betahat.linalg.matrices import resolved
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block
from betahat.runtime.threads import add

QUARTIC_RANK = 20
"""The rank up to which CR2's degrees of freedom are kept as totals of rank⁴ numbers."""
MOST_VALUES = 2**27
"""The most numbers that the clusters' eigenvectors may take: 1 GB, which the work holds about twice."""
_MOST_JOINT_WORK = 5e10
"""The arithmetic beyond which a joint test's df are replaced by a lower bound."""
_TABLED_ROWS = 2000  # a speed threshold: the rows of a cluster that repay a Gram matrix from tables of its levels


class Eigenpairs(NamedTuple):
    """Those of Q'Q in a batch of clusters, with Q'e in each."""

    values: Array
    vectors: Array
    """Clusters x pairs x coordinates."""
    scores: Array

    def rest(self) -> Array:
        """1 less each eigenvalue; infinite in a direction that the cluster alone determines."""
        return np.where(self.values < 1 - LEVERAGE_ONE, 1 - self.values, np.inf)

    def factors(self) -> tuple[Array, Array]:
        """For each eigenpair: its share in the cluster's expected square, and in its projection on the design."""
        rest = self.rest()
        return self.values * np.isfinite(rest), self.values / np.sqrt(rest)


@dataclass(frozen=True)
class Leverages:
    """The coordinates that the eigenpairs are in, and how much room those take.

    A large factor that is nested in the clusters is left out, since its coordinates are eigenvectors of their own.
    """

    places: Array
    sizes: Array
    """The clusters' numbers of rows."""

    @staticmethod
    def of(scores: Scores, sizes: Array, nested: Array) -> Leverages:
        """`nested` marks the eliminated coordinates whose level lies within one cluster."""
        return Leverages(
            Bordered.of(scores.root).rest if len(nested) and nested.all() else np.arange(scores.rank), sizes
        )

    @property
    def values(self) -> int:
        """How many numbers the eigenvectors take."""
        return int(np.minimum(self.sizes, len(self.places)).sum()) * len(self.places)

    @property
    def work(self) -> float:
        """About how many multiplications it takes to find them."""
        return (float(self.sizes.sum()) * len(self.places) + 10.0 * self.values) * len(self.places)


def leverage_adjusted(scores: Scores, kind: str, clustering: Clustering, leverages: Leverages) -> Covariance:
    """CR2 (Bell and McCaffrey, 2002) with its df, or CR3, the sum of the squared jackknife changes."""
    count, places = enough_clusters(len(leverages.sizes)), leverages.places
    if leverages.values > MOST_VALUES:
        raise DataError(
            f"{kind} of {len(places):,} columns in {count:,} clusters needs {leverages.values * 16 / 1e9:,.1f} GB, and "
            f'the limit is {MOST_VALUES * 16 / 1e9:.1f} GB. Use "CR1", which works at any size.'
        )
    root = Bordered.of(scores.root).panel if len(places) < scores.rank else to_dense(scores.root)
    from_grams = count * len(places) ** 2 <= min(leverages.sizes.sum() * len(places), 2 * leverages.values)
    from_grams |= not clustering.known_count and len(places) <= QUARTIC_RANK
    from_tables = scores.is_sparse and len(places) == scores.rank and scores.growth <= MILD_GROWTH
    if from_grams and from_tables and leverages.sizes.mean() >= _TABLED_ROWS:
        batches = list(_pairs_from_tables(scores, clustering, root, count))
    else:
        batches = list((_pairs_from_grams if from_grams else _pairs_from_rows)(scores, clustering, root))
    return of_eigenpairs(scores, kind, batches, places, f"{kind}, {count:,} clusters by {clustering.label()}")


def of_eigenpairs(scores: Scores, kind: str, batches: list[Eigenpairs], places: Array, label: str) -> Covariance:
    """The covariance from every cluster's eigenpairs, in the coordinates `places`. The others have no variance."""
    count, width = sum(len(batch.values) for batch in batches), len(places)
    gram, lost = np.zeros((width, width)), np.zeros((scores.rank, PROBES))
    rng = np.random.default_rng(0)
    for batch in batches:
        rest, along = batch.rest(), (batch.vectors @ batch.scores[..., None])[..., 0]
        gram += cross_product(((along / (np.sqrt(rest) if kind == "CR2" else rest))[:, None] @ batch.vectors)[:, 0].T)
        alone = batch.vectors[np.isinf(rest)]
        lost[places] += alone.T @ rng.standard_normal((len(alone), PROBES))
    meat: Symmetric = gram
    if width < scores.rank:
        others, panel = np.delete(np.arange(scores.rank), places), np.zeros((scores.rank, width))
        panel[places], lost[others] = gram, rng.standard_normal((len(others), PROBES))
        meat = Arrowhead(others, np.zeros(len(others)), places, panel)
    spectra = Spectra(batches, places)
    rule = None if kind == "CR3" else spectra.quartic() if scores.rank == width <= QUARTIC_RANK else spectra
    unknown = joined_unknowns([lost] if lost.any() else [])
    return Covariance(scores.scale, count - 1, label, meat, unknown, rule, clusters=count)


@dataclass(frozen=True)
class Spectra(StructuredDfRule):
    """CR2's degrees of freedom from the clusters' eigenpairs, which are in the coordinates `places`."""

    batches: list[Eigenpairs]
    places: Array

    def of_loadings(self, loadings: Operator) -> Array:
        """Satterthwaite's df of each row; NaN for a level that lies within one cluster."""
        blocks, dfs = Bordered.of(loadings), np.full(len(loadings), np.nan)
        wanted = np.ones(len(loadings), bool)
        wanted[blocks.rows[~np.isin(blocks.columns, self.places) & (blocks.values != 0)]] = False  # without a variance
        rows, directions = np.flatnonzero(wanted), blocks.take_columns(self.places)
        count = sum(len(batch.values) for batch in self.batches)
        for part in slices(len(rows), count * len(self.places)):
            own, projected = self._pieces(directions[rows[part]], jointly=False)
            projected = projected.transpose(1, 0, 2)
            gram = projected @ projected.mT if count < len(self.places) else projected.mT @ projected
            across = np.square(gram).sum(axis=(1, 2)) - np.square(np.square(projected).sum(axis=2)).sum(axis=1)
            dfs[rows[part]] = satterthwaite_df(own.sum(axis=0), np.square(own).sum(axis=0) + np.maximum(across, 0))
        return dfs

    def _pieces(self, directions: Array, jointly: bool) -> tuple[Array, Array]:
        """For each cluster: P_gg or its diagonal, and the rows X_g for which P_gh = -X_g X_h'."""
        owns, projections = [], []
        for batch in self.batches:
            expected, projecting = (factor[..., None] for factor in batch.factors())
            along = batch.vectors @ directions.T
            owns.append((expected * along).mT @ along if jointly else (expected * along * along).sum(axis=1))
            projections.append((projecting * along).mT @ batch.vectors)
        return np.concatenate(owns), np.concatenate(projections)

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of the HTZ test."""
        directions = directions[:, self.places]
        (count, width), clusters = directions.shape, sum(len(batch.values) for batch in self.batches)
        mean = np.zeros((count, count))
        for batch in self.batches:
            mean += cross_product((batch.vectors @ directions.T).reshape(-1, count).T, batch.factors()[0].ravel())
        standard = standardising(mean) @ directions
        if (
            clusters * count * width > MOST_VALUES
            or clusters * count**2 * width * min(clusters, width) > _MOST_JOINT_WORK
        ):
            return htz(count, sum(Spectra([batch], self.places)._variance_bound(standard) for batch in self.batches))
        own, projected = self._pieces(standard, jointly=True)
        within = projected @ projected.mT
        return htz(count, _total_variance(own, own) + _across(projected) - _total_variance(within, within))

    def _variance_bound(self, standard: Array) -> float:
        """The total variance if each cluster's residuals varied as freely as its errors do."""
        own, projected = self._pieces(standard, jointly=True)
        return _total_variance(own, own + projected @ projected.mT)

    def quartic(self) -> Quartic:
        """The same degrees of freedom from totals over the clusters."""

        def sums() -> Iterator[tuple[Array, Array, Array]]:
            for batch in self.batches:
                for part in slices(len(batch.values), len(self.places) ** 2):
                    vectors = batch.vectors[part]
                    yield quartic_sums(*((vectors.mT * factor[part, None]) @ vectors for factor in batch.factors()))

        return Quartic.of_sums(*reduce(add, sums()))


def _total_variance(left: Array, right: Array) -> float:
    """Σ_g tr(left_g) tr(right_g) + tr(left_g right_g), for symmetric matrices."""
    return float(np.trace(left, axis1=1, axis2=2) @ np.trace(right, axis1=1, axis2=2) + np.vdot(left, right))


def _across(projected: Array) -> float:
    """Σ_gh tr(P)² + tr(P P) for P = X_g X_h', over all pairs. It goes by clusters or by coordinates, the fewer."""
    clusters, count, width = projected.shape
    total = 0.0
    if clusters <= width:
        for own in projected:
            products = projected @ own.T
            total += np.square(np.trace(products, axis1=1, axis2=2)).sum() + np.vdot(products, products.mT)
        return float(total)
    for function in range(count):
        products = (projected[:, function].T @ projected.reshape(clusters, -1)).reshape(width, count, width)
        total += np.vdot(products, products + products.transpose(2, 1, 0))
    return float(total)


def _whitened(scores: Scores, block: Block, root: Array) -> Array:
    """Orthonormal columns, and last the residuals that go with them."""
    multipliers, weights = scores.scaled(block)
    rows = np.vstack([block.x.times(root), multipliers])
    if weights is not None:
        sizes = np.sqrt(weights)
        rows[:-1] *= sizes
        rows[-1] = np.where(sizes > 0, rows[-1] / sizes, 0)
    return rows


def _pairs_from_grams(scores: Scores, clustering: Clustering, root: Array) -> Iterator[Eigenpairs]:
    """In one pass that keeps no rows."""
    width = root.shape[1]

    def grams(block: Block) -> ByLevel:
        factor, total = clustering.factor(block).compact(), None
        for part in slices(block.size, width + 2, 4 * BATCH_VALUES) or [slice(0, 0)]:
            some = block if part == slice(0, block.size) else block.take(part)
            rows = _whitened(scores, some, root)
            found = grouped_grams(factor.codes[part], len(factor.levels), rows)
            total = found if total is None else total + found
        return ByLevel(Levels(factor.levels), np.asarray(total))

    totals = np.moveaxis(clustering.rows.reduce(grams, extra=clustering.names).sums, -1, 0)
    for part in slices(len(totals), width * width):
        values, vectors = np.linalg.eigh(totals[part, :width, :width])
        yield Eigenpairs(np.clip(values, 0, 1), vectors.mT, totals[part, :width, width].copy())


def _pairs_from_tables(scores: Scores, clustering: Clustering, root: Array, count: int) -> Iterator[Eigenpairs]:
    """Beside a large factor: each cluster's Z'WZ needs no dummy columns, and is rotated once, after the pass."""
    width = len(root)

    def grams(block: Block) -> ByLevel:
        factor, (multipliers, weights) = clustering.factor(block).compact(), scores.scaled(block)
        order, ends = sort_by_code(factor.codes, len(factor.levels)), np.cumsum(np.bincount(factor.codes))
        totals = np.empty((len(ends), width + 1, width))
        for total, rows in zip(totals, np.split(order, ends), strict=False):
            x = block.x.take(rows)
            total[:-1] = to_dense(resolved(x.gram(None if weights is None else weights[rows])))
            total[-1] = x.cross(multipliers[rows] if weights is None else multipliers[rows] * (weights[rows] > 0))
        return ByLevel(Levels(factor.levels), np.moveaxis(totals, 0, -1))

    totals = clustering.rows.reduce(grams, extra=clustering.names, least=_TABLED_ROWS * count).sums
    for part in slices(totals.shape[-1], width * width):
        rotated = np.ascontiguousarray(np.moveaxis(totals[..., part], -1, 0)) @ root
        values, vectors = np.linalg.eigh(root.T @ rotated[:, :-1])
        yield Eigenpairs(np.clip(values, 0, 1), vectors.mT, rotated[:, -1].copy())


def _pairs_from_rows(scores: Scores, clustering: Clustering, root: Array) -> Iterator[Eigenpairs]:
    """A cluster with fewer rows than there are coordinates has only that many pairs."""
    codes, count = clustering.codes()
    by_row = np.concatenate(scores.rows.reduce(lambda block: [_whitened(scores, block, root).T]))
    for _, rows in equal_sized_groups(codes, count, root.shape[1] + 1):
        stacked = by_row[rows]
        x, residuals = stacked[..., :-1], stacked[..., -1:]
        if rows.shape[1] < root.shape[1]:
            _, singular, vectors = np.linalg.svd(x, full_matrices=False)
            values = singular**2
        else:
            values, vectors = np.linalg.eigh(x.mT @ x)
            vectors = vectors.mT
        yield Eigenpairs(np.clip(values, 0, 1), vectors, (x.mT @ residuals)[..., 0])
