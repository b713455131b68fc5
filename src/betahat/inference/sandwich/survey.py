"""The design-based covariance of a survey: sampling units drawn with replacement within strata (Binder, 1983)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, as_categories, is_missing
from betahat.errors import BetahatError, DataError, listing
from betahat.inference.covariance import Covariance
from betahat.inference.df import Wishart
from betahat.inference.sandwich.clusters import Clustering, combinations, enough_clusters
from betahat.inference.sandwich.hc import heteroskedastic
from betahat.inference.sandwich.scores import Scores
from betahat.inference.sandwich.sums import cell_sums, meat_of
from betahat.linalg.bordered import to_dense
from betahat.linalg.cells import Cells
from betahat.linalg.grouping import membership
from betahat.linalg.rows import Block

EVERY_ROW = "survey design, each row a sampling unit"


def independent_rows(scores: Scores) -> Covariance:
    """Every row is a sampling unit: n/(n - 1) times HC0, where n counts the rows that the fit left out too."""
    drawn = scores.nobs
    if (design := scores.design) is not None:
        drawn += (
            design.counts.given - design.counts.used - design.counts.missing.get(design.schema.reader.weights or "", 0)
        )
    plain = heteroskedastic(scores, "HC0")
    assert plain.meat is not None
    meat = plain.meat * (drawn / max(drawn - 1, 1))
    return Covariance(scores.scale, scores.nobs - 1, EVERY_ROW, meat)


def stratified(scores: Scores, units: Clustering | None, strata: Clustering | None) -> tuple[Covariance, Any]:
    """Σ_h n_h/(n_h - 1) Σ_j (s_hj - s̄_h)(s_hj - s̄_h)', over the units j of each stratum h, and the sums s.

    Without `units` each row is one. The fitted rows are a domain of the sample: a unit whose rows were all left out
    counts in n_h, with a score of zero. `strata` has to be on the rows of `units`.
    """
    both = [way for way in (strata, units) if way is not None]
    rows, names = both[0].rows, [name for way in both for name in way.names]

    def stratum_of(block: Block) -> Categories:
        if units is None and block.freq is not None:
            raise BetahatError("strata= without cluster= takes each row as a sampling unit, so it cannot take freq=.")
        return Categories(np.zeros(block.size, np.intp), [0]) if strata is None else strata.factor(block)

    def sums(block: Block) -> Cells:
        return cell_sums(scores, block, [[stratum_of(block), *([units.factor(block)] if units else [])]])[0]

    cells = rows.reduce(sums, extra=names).settled()
    total, stratum = cells.total(), cells.ways[0][0].compact()
    drawn = _units_drawn(scores, units, strata)
    sizes = np.array([drawn[level] for level in stratum.levels], np.float64)
    if strata is not None and (lonely := [level for level in stratum.levels if drawn[level] < 2]):
        raise DataError(
            f"{len(lonely):,} of the strata in {strata.label()} ({listing(lonely, 5)}) hold only one sampling unit, "
            "so no variance can be estimated there. Merge each with a similar stratum."
        )
    count = enough_clusters(total.shape[0] if units else scores.nobs)
    factors = sizes / (sizes - 1)
    means = (membership(stratum.codes, len(sizes)).tocsr() @ total, -factors / sizes)
    if units is not None:
        meat = meat_of(scores, [(total, factors[stratum.codes]), means])
    else:
        inflation = dict(zip(stratum.levels, np.sqrt(factors).tolist(), strict=True))

        def inflated(block: Block) -> tuple[Array, Array | None]:
            (multipliers, weights), own = scores.of_block(block), stratum_of(block)
            return multipliers * np.array([inflation.get(level, 0) for level in own.levels])[own.codes], weights

        squares = heteroskedastic(replace(scores, rows=rows, of_block=inflated), "HC0", names).meat
        assert squares is not None
        meat = to_dense(squares) + to_dense(meat_of(scores, [means]))
    label = f"survey design, {count:,} units by {units.label()}" if units else EVERY_ROW
    if strata is not None:
        label += f" in {len(sizes):,} strata by {strata.label()}"
    df = count - len(sizes)
    if units is None:
        return Covariance(scores.scale, df, label, meat), total
    # Joint tests are then the adjusted Wald tests of Korn and Graubard (1990).
    return Covariance(scores.scale, df, label, meat, df_rule=Wishart(df), clusters=count), total


def _units_drawn(scores: Scores, units: Clustering | None, strata: Clustering | None) -> dict[Any, int]:
    """For each stratum, its number of units among all the rows given that have a weight."""
    both = [way for way in (strata, units) if way is not None]
    source = both[0].rows.in_table() or getattr(both[0].rows, "source")  # noqa: B009
    weights = None if scores.design is None else scores.design.schema.reader.weights
    weights = weights if weights is not None and source.holds(weights) else None

    def counts(chunk: Chunk) -> Cells:
        factors = [
            combinations([as_categories(chunk.columns[name]) for name in way.ways[0]])
            if way is not None
            else Categories(np.zeros(chunk.size, np.intp), [0])
            for way in (strata, *([units] if units else []))
        ]
        sampled = np.all([factor.codes >= 0 for factor in factors], axis=0)
        if weights is not None:
            sampled &= ~is_missing(chunk.columns[weights])
        return Cells.of(
            [factor[sampled] for factor in factors], lambda codes, count: np.bincount(codes, minlength=count)[:, None]
        )

    names = [name for way in both for name in way.names] + ([weights] if weights else [])
    found = source.reduce(list(dict.fromkeys(names)), counts).settled()
    stratum = found.ways[0][0]
    drawn = np.bincount(stratum.codes, None if units else found.total()[:, 0], len(stratum.levels))
    return dict(zip(stratum.levels, drawn.astype(np.int64).tolist(), strict=True))
