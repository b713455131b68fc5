"""CR1: the clustered covariance of Liang and Zeger (1986) with Stata's small-sample factor, in one or two ways."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.data.levels import ByLevel, Levels
from betahat.inference.covariance import Covariance, joined_unknowns
from betahat.inference.sandwich.clusters import Clustering, enough_clusters
from betahat.inference.sandwich.nesting import Nesting
from betahat.inference.sandwich.scores import Scores
from betahat.inference.sandwich.single_cluster import single_cluster_directions
from betahat.inference.sandwich.sums import cell_sums, meat_of
from betahat.linalg.rows import Block


def cluster_sums(scores: Scores, clustering: Clustering) -> list[Any]:
    """The scores summed within the clusters of each way, and then within the cells of two ways."""
    ways = range(len(clustering.ways))

    def sums(block: Block) -> tuple[Any, ...]:
        factors = [clustering.factor(block, way) for way in ways]
        both = [factors] if len(factors) == 2 else []
        if scores.is_sparse or not clustering.known_count:
            return cell_sums(scores, block, [*([factor] for factor in factors), *both])
        x, multipliers, _ = scores.parts(block)
        # A last row tells which clusters occur.
        totals = (np.vstack([x.grouped(multipliers, f.codes, len(f.levels)), f.seen()]) for f in factors)
        by_way = map(ByLevel, (Levels(factor.levels) for factor in factors), totals)
        return *by_way, *(cell_sums(scores, block, both) if both else ())

    least = 0 if scores.is_sparse else 4 * clustering.known_count
    return [
        part.sums[:-1, part.sums[-1] > 0].T if isinstance(part, ByLevel) else part.total()
        for part in clustering.rows.reduce(sums, extra=clustering.names, least=least)
    ]


def small_sample_factor(scores: Scores, count: int, nesting: Nesting) -> float:
    """G/(G - 1) (n - 1)/(n - r), for G = `count` clusters.

    A factor nested in the clusters takes no residual variation from their sums, so its levels, but one, are not
    counted in r.
    """
    parameters = max(scores.parameters - nesting.levels, 1)
    return count / (count - 1) * (scores.nobs - 1) / max(scores.nobs - parameters, 1)


def cr1(scores: Scores, clustering: Clustering, sums: list[Any], nesting: Nesting) -> Covariance:
    """V₁, or V₁ + V₂ - V₁₂ (Cameron, Gelbach and Miller, 2011), times the factor of the fewer clusters."""
    ways = range(len(clustering.ways))
    count = enough_clusters(min(sums[way].shape[0] for way in ways))
    factor = small_sample_factor(scores, count, nesting)
    meat = meat_of(scores, list(zip(sums, (factor, factor, -factor), strict=False)))
    unknown = None
    if scores.design is not None:
        unknown = joined_unknowns(
            single_cluster_directions(scores, clustering, way, sums[way], nesting.eliminated[way]) for way in ways
        )
    label = f"CR1, {count:,} clusters by {clustering.label()}"
    return Covariance(scores.scale, count - 1, label, meat, unknown, clusters=count)
