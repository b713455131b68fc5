"""What a mixed model does with its rows in memory: draw new responses, and whiten them for a robust covariance."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from betahat.arrays import Array, places_in
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.bordered import to_dense
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.grouping import equal_sized_groups
from betahat.linalg.rows import HeldRows
from betahat.models.mixed.effects import RandomEffects
from betahat.models.mixed.problem import Problem
from betahat.models.mixed.terms import RandomGrouping, filled
from betahat.resampling.draws import ParametricResampler


def _all_columns(design: Design, grouping: RandomGrouping) -> LevelColumns:
    parts = design.reduce(lambda block: [grouping.columns(block)])
    codes, values = np.concatenate([part.codes for part in parts]), np.hstack([filled(part) for part in parts])
    return LevelColumns(codes, grouping.levels.size, list(values))


class MixedRows:
    """The rows of a fit, with the covariance that it estimated for them."""

    def __init__(self, design: Design, estimates: Estimates, random: RandomEffects, sigma: float) -> None:
        self._design = design.loaded()
        self._estimates, self._random, self._sigma = estimates, random, sigma
        self._columns = [_all_columns(self._design, own.terms) for own in random.groupings]
        self._roots = np.sqrt(self._design.collect(lambda block: block.weighted(np.ones(block.size))))

    def errors(self, rng: np.random.Generator, reps: int) -> Array:
        """Draws of Zb + e from the fitted model, as reps x n. With Xβ and any offset, they are new responses."""
        errors = rng.standard_normal((reps, len(self._roots))) * (self._sigma / self._roots)
        for own, columns in zip(self._random.groupings, self._columns, strict=True):
            effects = own.working_root @ rng.standard_normal((reps, own.working_root.shape[1], columns.size))
            errors += columns.times(effects.reshape(reps, -1))
        return errors

    @cached_property
    def _basis(self) -> Array:
        """The weighted design in the coordinates of the estimates, where Σ⁻¹ makes its columns orthonormal."""
        return np.asarray(self._design.times(to_dense(self._estimates.working.root)) * self._roots)

    def resampler(self, problem: Problem, whitener: Array) -> ParametricResampler:
        """Refits from the cross-products, of which only those with the response change."""
        back = np.linalg.inv(whitener)
        problem.maximise(problem.independent())  # This works out the tables of Z that all refits share.
        basis, user = back.T @ self._basis, self._estimates.user

        def refit(rng: np.random.Generator) -> Array:
            errors = self.errors(rng, 1)[0] * self._roots
            residuals = errors - (along := basis @ errors) @ basis
            norm = float(np.hypot.reduce(residuals))
            sums = [
                np.concatenate([own[:-1], columns.cross([residuals / norm], self._roots).reshape(1, *own.shape[1:])])
                for own, columns in zip(problem.products.sums, self._columns, strict=True)
            ]
            shift = along - norm * problem.refit(sums).likelihood.residual_mix[:-1]
            return np.asarray(user.coef + user.root @ (back @ shift))

        return ParametricResampler(self._design, len(user.coef), refit)

    def scores(self) -> Scores:
        """Those of least squares on the whitened rows. Whitening mixes only rows that share a level."""
        design, coef, rank = self._design, self._estimates.working.coef, len(self._basis)
        residuals = design.collect(lambda block: block.response - block.with_offset(block.x.times(coef)))
        whitened = self._whitened(np.vstack([self._basis, residuals * self._roots]))
        rows = HeldRows.of(whitened[:-1], whitened[-1], design.positions(), design.in_table())
        classical = Covariance(self._sigma, design.count - rank)
        return Scores(rows, lambda block: (block.target, None), np.eye(rank), classical, design.count)

    def _whitened(self, values: Array) -> Array:
        """T v for a T with TΣT' = I, where Σ = I + FF'.

        T is the product of (I + GG')^(-1/2) over the groupings, where G is that grouping's part of F as whitened so
        far. Every vector on the way is v + Fc, so only the sparse F'F and the coefficients c are worked on.
        """
        parts = []
        for own, columns in zip(self._random.groupings, self._columns, strict=True):
            scaled = (own.working_root.T / self._sigma) @ filled(columns) * self._roots
            parts.append(LevelColumns(columns.codes, columns.size, list(scaled)).matrix())
        factor = sparse.hstack(parts, format="csr")
        gram, sums = factor.T @ factor, factor.T @ values.T
        coef, later = np.zeros_like(sums), sparse.eye_array(factor.shape[1], format="csc")
        for part in parts:
            own, later = later[:, : part.shape[1]], later[:, part.shape[1] :]
            image = gram @ own
            # (I + GG')^(-1/2) = I - G f(G'G) G', with f(s) = 1 / (1 + s + √(1 + s)).
            step = own @ _function_of(own.T @ image, lambda s: 1 / (1 + s + np.sqrt(1 + s)))
            coef -= step @ (own.T @ sums + image.T @ coef)
            later = (later - step @ (image.T @ later)).tocsc()
        return np.asarray(values + (factor @ coef).T)


def _function_of(matrix: Any, function: Callable[[Array], Array]) -> Any:
    """A function of a sparse symmetric matrix, through the eigenvalues of its diagonal blocks."""
    count, blocks = sparse.csgraph.connected_components(matrix, directed=False)
    entries, found = matrix.tocoo(), []
    for _, members in equal_sized_groups(blocks, count, 1):
        size, places = members.shape[1], places_in(members.ravel(), len(blocks))
        own = (places[entries.row] >= 0) & (entries.data != 0)
        dense = np.zeros((members.size, size))
        dense[places[entries.row[own]], places[entries.col[own]] % size] = entries.data[own]
        values, vectors = np.linalg.eigh(dense.reshape(-1, size, size))
        result = (vectors * function(np.maximum(values, 0))[:, None]) @ vectors.mT
        found.append((result.ravel(), members.repeat(size), np.tile(members, size).ravel()))
    data, rows, columns = map(np.concatenate, zip(*found, strict=True))
    return sparse.csr_array((data, (rows, columns)), matrix.shape)


def check_clusters(design: Design, random: RandomEffects, cluster: Any) -> tuple[Any, Design]:
    """The clusters of a robust covariance: those given, if no level is split among them, or the outermost grouping.

    With them comes the design in memory, holding their columns.
    """
    if cluster is None:
        for own in random.groupings:
            factors = own.terms.grouping.factors
            holds_all = all(other is own or own.terms.label in other.within for other in random.groupings)
            if holds_all and all(node.kind == "name" for node in factors):
                return ":".join(node.value for node in factors), design.loaded()
        raise BetahatError(
            "No grouping holds all the others, so the rows do not fall into independent clusters by themselves. "
            "Give cluster= if some column does divide them so, or use bootstrap()."
        )
    clustering = Clustering.of(design, cluster)
    if len(clustering.ways) > 1:
        raise BetahatError("A mixed model is clustered in one way only. Give one cluster= that holds every grouping.")
    codes = clustering.codes()[0]
    for terms in (own.terms for own in random.groupings):
        levels, home = _all_columns(design, terms).codes, np.empty(terms.levels.size, codes.dtype)
        home[levels] = codes
        if (home[levels] != codes).any():
            raise DataError(
                f"A level of {terms.label} has rows in several clusters of {clustering.label()}, so the clusters are "
                "not independent. Cluster by a column that every grouping is nested in."
            )
    return cluster, design if design.in_table() else design.loaded(
        [n for n in clustering.names if design.source.holds(n)]
    )
