"""The directions that one cluster alone determines: those in which the fitted values change in that cluster only.

The residuals are orthogonal to such a direction within its cluster, so no clustered covariance sees its error.

Give each cluster a random number, and let C multiply each row by its cluster's. These directions are then the
eigenvectors of C that lie in the design's span. That takes a few Gram matrices, however many clusters there are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import listing
from betahat.inference.covariance import PROBES, probes_of, unit_rows
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.scores import Scores, slices
from betahat.linalg.bordered import Bordered, to_dense
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.matrices import DenseMatrix, resolved
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block

_INSIDE = 1e-10
"""The squared length of the part of a unit vector outside a subspace that rounding in Gram matrices can explain."""
_SINGULAR = 1e-9
"""Below this ratio of its eigenvalues, a meat may be singular. An iterative fit leaves its scores that inexact."""


def single_cluster_directions(
    scores: Scores, clustering: Clustering, way: int, sums: Any, nested: Array
) -> Array | None:
    """Random combinations of those directions, for `Covariance.unknown`; None if there are none.

    `sums` are the clusters' scores, as in `sums.py`, or None. `nested` marks the eliminated coordinates of a large
    factor whose level lies within one cluster. The levels that do not are left out of the search.
    """
    root = Bordered.of(scores.root)
    basis = root.panel.copy() if len(root.rows) else to_dense(root)
    basis[root.rows[~nested]] = 0
    found = None if sums is None or scores.no_leverage else _without_search(scores, sums, basis, bool(nested.all()))
    if found is None:
        found = _eigenvectors(scores, clustering, way, basis)
    if not found.shape[1] and not nested.any():
        return None
    directions = np.zeros((scores.rank, PROBES))
    if found.shape[1]:
        mixed = probes_of(np.hstack([found, np.zeros((len(found), PROBES))]))
        if nested.all():
            directions[root.rest if len(root.rows) else slice(None)] = mixed
        else:
            directions = _coordinates(scores, basis @ mixed)
    directions[root.columns[nested]] += np.random.default_rng(1).standard_normal((np.count_nonzero(nested), PROBES))
    return directions


def _without_search(scores: Scores, sums: Any, basis: Array, is_nested: bool) -> Array | None:
    """The result of `_eigenvectors` where the clusters' scores show it, and else None.

    Every cluster's score is zero in a direction that is sought, so a regular meat means that there is none. A large
    factor that `is_nested` always leaves one, its reference level, which is what the constant has outside the others.
    """
    if sums.shape[0] <= basis.shape[1]:
        return None
    if scores.is_sparse:
        gram = np.asarray(sum(cross_product((sums[part] @ basis).T) for part in slices(sums.shape[0], basis.shape[1])))
    else:
        gram = scores.outer.T @ cross_product(sums.T) @ scores.outer
    values = np.linalg.eigvalsh(gram)
    zero = _SINGULAR * values.max(initial=1)
    if not (nullity := np.count_nonzero(values <= zero)):
        return np.zeros((len(gram), 0))
    constant = None if scores.design is None else scores.design.schema.layout.constant
    if nullity > 1 or constant is None or not (scores.is_sparse and is_nested):
        return None
    levels = Bordered.of(scores.root).rows
    others, constant = np.delete(basis, levels, axis=0), np.delete(constant, levels)
    sizes = row_norms(others)
    reference = np.linalg.lstsq(unit_rows(others, sizes), constant / np.where(sizes > 0, sizes, np.inf))[0]
    length = float(np.linalg.norm(reference))
    return reference[:, None] / length if length and reference @ gram @ reference <= zero * length**2 else None


def _weights(scores: Scores, block: Block) -> Array:
    weights = scores.of_block(block)[1]
    return block.weighted(np.ones(block.size)) if weights is None else weights


def _coordinates(scores: Scores, coef: Array) -> Array:
    """The orthonormal coordinates of Z coef."""
    crossed = scores.rows.reduce(lambda block: block.x.cross(block.x.times(coef) * _weights(scores, block)))
    return np.asarray(scores.root.T @ crossed)


def _eigenvectors(scores: Scores, clustering: Clustering, way: int, basis: Array) -> Array:
    """Columns v that span the directions Z basis v which are sought."""
    rotates = scores.growth > MILD_GROWTH or 2 * basis.shape[1] < len(basis)

    def grams(block: Block) -> tuple[Any, ...]:
        x = DenseMatrix(block.x.times(basis)) if rotates else block.x
        weights, (first, second) = _weights(scores, block), clustering.tags(block, way)
        return tuple(x.gram(weights * tag) for tag in (1, first, second, first * first + second * second))

    totals = [resolved(gram) for gram in clustering.rows.reduce(grams, extra=clustering.names)]
    plain, *tagged = (to_dense(gram) if rotates else basis.T @ (gram @ basis) for gram in totals)
    whitening = np.linalg.inv(np.linalg.cholesky(plain)).T
    first, second, squares = (whitening.T @ gram @ whitening for gram in tagged)
    # The directions that C keeps within the span, and then the largest part of them that it keeps within itself.
    values, vectors = np.linalg.eigh(squares - first @ first - second @ second)
    kept = vectors[:, values <= _INSIDE]
    while kept.shape[1]:
        moved = [tags @ kept for tags in (first, second)]
        values, vectors = np.linalg.eigh(sum(cross_product((part - kept @ (kept.T @ part)).T) for part in moved))
        if values[-1] <= _INSIDE:
            break
        kept = kept @ vectors[:, values <= _INSIDE]
    return np.asarray(whitening @ kept)


def describe_single_clusters(estimates: Estimates) -> list[str]:
    """A note on the coefficients that a clustered covariance leaves without a standard error."""
    covariance, user = estimates.covariance, estimates.user
    alone = np.flatnonzero(covariance.is_unknown(user.root, user.spreads)) if covariance.clusters else ()
    if not len(alone):
        return []
    return [
        f"No clustered standard error for {listing((estimates.names[j] for j in alone), 3)}: each depends on what a "
        "single cluster determines, whose error its residuals cannot show."
    ]
