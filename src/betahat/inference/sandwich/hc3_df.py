"""Satterthwaite's degrees of freedom of the HC3 variance, under independent errors of equal variance.

A function with loadings a has the HC3 variance Σ λ_i e_i², where λ_i = (a'q_i)² / (1 - h_i)², q_i is a row in
orthonormal coordinates and h_i its leverage. The mean of that is Σ λ_i (1 - h_i), and half its variance is

    Ψ(λ) = Σ_ij λ_i λ_j M_ij² = Σ λ_i² (1 - 2 h_i) + ‖Σ λ_i q_i q_i'‖²,

so nothing of size n x n is needed. The last term costs a Gram matrix for each function. Ψ(λ) is at most
Σ λ_i² (1 - h_i), and exceeds Σ λ_i² (1 - h_i)², so that bound serves where the difference cannot matter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import DfRule, StructuredDfRule, unit_rows
from betahat.inference.df import hotelling
from betahat.inference.sandwich.quartic import Quartic, htz, quartic_sums, satterthwaite_df, standardising
from betahat.inference.sandwich.scores import BATCH_VALUES, LEVERAGE_ONE, Scores, slices
from betahat.linalg.absorb.basis import LevelBasis
from betahat.linalg.bordered import Bordered, Operator, Symmetric
from betahat.linalg.grouping import grouped_sums
from betahat.linalg.panels import take_rows, unit_forms
from betahat.linalg.products import cross_product
from betahat.linalg.rotation import RotatedRows, Rotation
from betahat.linalg.rows import Block, HeldRows, Rows
from betahat.runtime.threads import add

_NEGLIGIBLE = 1e-6
"""An error in 1 / df below this moves a t quantile by about as little."""

# Amounts of arithmetic, in multiplications.
_CHEAP = 1e9
_AFFORDABLE = 2e10
_ROW_WITH_EFFECTS = 2000
_FEW_ROWS = 64
_MOST_QUARTIC_RANK = 30


@dataclass(frozen=True)
class _Rows:
    """Some rows in orthonormal coordinates, each for one of its `copies`."""

    dense: Array
    rotated: RotatedRows | None
    """Beside a large factor: the same with each row's eliminated coordinate."""
    copies: Array
    leverage: Array
    inflation: Array
    """1 / (1 - h), and 0 at leverage 1."""
    levels: tuple[Any, ...] = ()
    """Beside absorbed effects: their sparse columns, as `LevelBasis.scaled` gives them."""

    @staticmethod
    def of(scores: Scores, rotation: Rotation | None, block: Block) -> _Rows:
        rotated = rotation.of(block.x) if rotation else None
        values, weights = rotated.values if rotated else block.x.times(scores.root), scores.of_block(block)[1]
        copies = np.ones(block.size) if block.freq is None else block.freq
        if weights is not None:
            values *= np.sqrt(weights / copies)
        leverage = np.einsum("ij,ij->j", values, values)
        levels: tuple[Any, ...] = ()
        if (absorbed := scores.absorption) is not None:
            basis = absorbed.basis("HC3")
            levels = basis.scaled(absorbed.terms.columns(block))
            if weights is not None:
                levels = tuple(part.multiply(np.sqrt(weights / copies)[:, None]).tocsr() for part in levels)
            leverage += basis.squares(*levels)
        inflation = 1 / np.where(leverage < 1 - LEVERAGE_ONE, 1 - leverage, np.inf)
        return _Rows(values[1:] if rotated else values, rotated, copies, leverage, inflation, levels)

    def adjusted(self, directions: Array) -> Array:
        """a'q / (1 - h) for each direction a and each row."""
        if self.rotated is None:
            along = directions @ self.dense
        else:
            root = self.rotated.root
            along = directions[:, root.rest] @ self.dense
            along += directions[:, root.columns[self.rotated.places]] * self.rotated.values[0]
        along *= self.inflation
        return np.asarray(along)

    def adjusted_squares(self, levels: Array, crossed: Array, others: Array) -> Array:
        """Beside a large factor: q'Aq / (1 - h)² for each row, from the entries of A that such rows reach.

        These are its diagonal in the eliminated coordinates, its block of the others by those, and that of the others.
        """
        assert self.rotated is not None
        places, own = self.rotated.places, self.rotated.values[0]
        products = others @ self.dense + 2 * own * crossed.take(places, axis=1)
        squares = levels[places] * own * own + np.einsum("ij,ij->j", products, self.dense)
        return np.asarray(squares * np.square(self.inflation))

    def gram_entries(self, weights: Array) -> Array:
        """For each row of `weights`, numbers whose squares add up to those of Σ w q q'."""
        width, size = self.dense.shape
        entries = np.empty((len(weights), width, width))
        for part in slices(len(weights), width * size):
            entries[part] = (weights[part, None] * self.dense) @ self.dense.T
        if self.rotated is None:
            return entries.reshape(len(weights), -1)
        rotated, count = self.rotated, len(self.rotated.root.columns)
        values = np.vstack([rotated.values[:1], np.sqrt(2) * self.dense]) * rotated.values[0]
        by_level = [grouped_sums(rotated.places, count, weights, row) for row in values]
        return np.hstack([entries.reshape(len(weights), -1), *by_level])


@dataclass(frozen=True)
class HC3Df(StructuredDfRule):
    """The rule that passes over the rows of the data."""

    scores: Callable[[], Scores]
    held: Rows | None = None
    """The same rows in memory, for use within another pass."""

    def _reduce(self, scores: Scores, task: Callable[[_Rows], Any], height: int) -> Any:
        """The sum of `task` over batches of rows, which may hold `height` numbers for each."""
        rotation = Rotation.by(scores.root)

        def batches(block: Block) -> Iterator[Any]:
            parts = slices(block.size, height + scores.dense_rank, BATCH_VALUES // 4)
            for some in map(block.take, parts) if len(parts) > 1 else [block]:
                yield task(_Rows.of(scores, rotation, some))

        return (self.held or scores.rows).reduce(lambda block: reduce(add, batches(block)))

    @staticmethod
    def _work(scores: Scores, count: float) -> float:
        """Of the exact Ψ for `count` functions."""
        width = scores.dense_rank
        work = scores.rows.count * (width + 1) * (width + (10 if width == scores.rank else 100))
        if (absorbed := scores.absorption) is not None:
            equations = absorbed.solver.equations
            work += _ROW_WITH_EFFECTS * scores.rows.count + 20 * equations.schur_cost[0] + equations.size**3 // 5
        return count * work

    def _psi(self, scores: Scores, weights: Callable[[_Rows, slice], Array], count: int) -> tuple[Array, Array]:
        """The mean and Ψ for `count` rows of λ, some of which `weights` gives."""
        means, psis = [], []
        basis = scores.absorption.basis("HC3") if scores.absorption else None
        size = (scores.dense_rank + 1) * (scores.rank + scores.absorbed) + (basis.links.nnz if basis else 0)
        for part in slices(count, size, 2 * BATCH_VALUES):

            def sums(rows: _Rows, part: slice = part) -> tuple[Any, ...]:
                own = weights(rows, part)
                counted = own * rows.copies
                return (
                    counted @ (1 - rows.leverage),
                    (counted * own) @ (1 - 2 * rows.leverage),
                    rows.gram_entries(counted),
                    tuple(
                        LevelBasis.products(rows.levels[0], rows.levels[1], rows.dense, each)
                        for each in counted
                        if rows.levels
                    ),
                )

            mean, diagonal, entries, of_effects = self._reduce(scores, sums, part.stop - part.start)
            if basis is not None:
                diagonal += [basis.square_of(products) for products in of_effects]
            means.append(mean)
            psis.append(diagonal + np.einsum("ij,ij->i", entries, entries))
        return np.concatenate(means), np.concatenate(psis)

    def _exact(self, scores: Scores, directions: Array) -> Array:
        moments = self._psi(scores, lambda rows, part: np.square(rows.adjusted(directions[part])), len(directions))
        return satterthwaite_df(*moments)

    def _of_directions(self, scores: Scores, directions: Array) -> Array:
        if self.held or self._work(scores, len(directions)) <= _CHEAP:
            return self._exact(scores, directions)

        def sums(rows: _Rows) -> tuple[Array, Array]:
            own, rest = np.square(rows.adjusted(directions)), 1 - rows.leverage
            mean = own @ (rows.copies * rest)
            return mean, np.square(own, out=own) @ np.column_stack([rows.copies * rest, rows.copies * rest * rest])

        mean, bounds = self._reduce(scores, sums, len(directions))
        dfs = satterthwaite_df(mean, bounds[:, 0])
        doubt = 1 / dfs - 1 / satterthwaite_df(mean, bounds[:, 1])
        doubtful = np.argsort(-doubt)[: np.count_nonzero(doubt > _NEGLIGIBLE)]
        if len(doubtful := doubtful[: int(_AFFORDABLE / self._work(scores, 1))]):
            dfs[doubtful] = self._exact(scores, directions[doubtful])
        return dfs

    def of_loadings(self, loadings: Operator) -> Array:
        """Satterthwaite's df of each row: exact where that is affordable, and else erring low."""
        scores, blocks = self.scores(), Bordered.of(loadings)
        dfs, rows = np.full(len(loadings), np.nan), np.arange(len(loadings))
        is_cheap = self._work(scores, len(rows)) <= _CHEAP and len(rows) * scores.rank <= 4 * BATCH_VALUES
        if not (self.held or is_cheap):
            rows = np.delete(rows, blocks.rows)
            # Passes for so many functions would cost far more than the fit did.
            if len(rows) > 4 * scores.dense_rank and scores.rows.count * len(rows) * scores.dense_rank > _AFFORDABLE:
                rows = rows[:0]
            if len(rows) < len(loadings):
                dfs = self._rough(scores).of_loadings(loadings)
        for part in slices(len(rows), scores.rank, 8 * BATCH_VALUES):
            directions = take_rows(loadings, rows[part])
            dfs[rows[part]] = self._of_directions(scores, unit_rows(directions, row_norms(directions)))
        return dfs

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of the HTZ test."""
        scores, count = self.scores(), len(directions)

        # Many functions of a large factor's levels cost less through the few coordinates that each row has.
        by_level = count > scores.dense_rank

        def expected(rows: _Rows) -> Symmetric:
            if by_level and rows.rotated is not None:
                return rows.rotated.gram(rows.copies * rows.inflation)
            return cross_product(rows.adjusted(directions), rows.copies * np.maximum(1 - rows.leverage, 0))

        height = scores.dense_rank if by_level else count
        mean = self._reduce(scores, expected, height)
        standard = standardising(directions @ (mean @ directions.T) if by_level else mean) @ directions
        first, second = np.triu_indices(count)
        if self._work(scores, len(first)) > _CHEAP:
            entries: tuple[Array, ...] = ()
            if by_level:
                root = Bordered.of(scores.root)
                own, others = standard[:, root.columns], standard[:, root.rest]
                entries = np.square(own).sum(axis=0), others.T @ own, others.T @ others

            def bound(rows: _Rows) -> float:
                lengths = rows.adjusted_squares(*entries) if entries else np.square(rows.adjusted(standard)).sum(axis=0)
                return 2 * float(np.square(lengths) @ (rows.copies * (1 - rows.leverage)))

            return htz(count, self._reduce(scores, bound, height))

        def products(rows: _Rows, part: slice) -> Array:
            adjusted = rows.adjusted(standard)
            return np.asarray(adjusted[first[part]] * adjusted[second[part]])

        # With c the adjusted rows, Var d[s, t] = 2 Ψ(c_s c_t), and each pair s < t stands for two.
        return htz(count, float(self._psi(scores, products, len(first))[1] @ np.where(first == second, 2, 4)))

    def for_rows(self, count: float) -> DfRule:
        """A rule that needs no pass of its own, unless the `count` rows are few enough to be one block."""
        scores = self.scores()
        size, rank = scores.rows.count, scores.rank
        if size * scores.dense_rank <= BATCH_VALUES and self._work(scores, count) <= _CHEAP:
            return replace(self, held=HeldRows(scores.rows.reduce(lambda block: [block])))
        if count <= _FEW_ROWS:
            return self
        if scores.dense_rank < scores.parameters or rank > _MOST_QUARTIC_RANK or size * rank**4 > _AFFORDABLE / 2:
            return self._rough(scores)

        def sums(rows: _Rows) -> tuple[Array, Array, Array]:
            outer = rows.dense.T[:, :, None] * (rows.dense * rows.inflation).T[:, None]
            return quartic_sums(outer, outer, rows.copies)

        return Quartic.of_sums(*self._reduce(scores, sums, rank * rank))

    def _rough(self, scores: Scores) -> RoughDf:
        def sums(rows: _Rows) -> tuple[Any, ...]:
            counted, levels = rows.copies * rows.inflation, np.zeros(scores.rank)
            cubed = counted * np.square(rows.inflation)
            spread = cross_product(rows.dense, cubed * np.einsum("ij,ij->j", rows.dense, rows.dense))
            if (rotated := rows.rotated) is None:
                return cross_product(rows.dense, counted), spread, levels
            columns = rotated.root.columns
            levels[columns] = np.bincount(rotated.places, cubed * np.square(np.square(rotated.values[0])), len(columns))
            return rotated.gram(counted), spread, levels

        places = np.arange(scores.rank) if scores.dense_rank == scores.rank else Bordered.of(scores.root).rest
        mean, spread, levels = self._reduce(scores, sums, 0)
        return RoughDf(mean, spread, levels, places)


@dataclass(frozen=True)
class RoughDf(StructuredDfRule):
    """An approximation for very many functions, such as a large factor's levels or the predictions of many rows.

    It bounds Ψ as above, and bounds (a'q_i)² by the leverage, apart for a row's own level and for the other columns.
    So it is exact for the mean of a cell, and otherwise errs low.
    """

    mean: Symmetric
    spread: Array
    """Σ h q q' / (1 - h)³ over the coordinates `places`."""
    levels: Array
    """Σ q⁴ / (1 - h)³ for each eliminated coordinate, and 0 for the others."""
    places: Array

    def of_loadings(self, loadings: Operator) -> Array:
        """The approximate df of each row."""
        blocks, norms = Bordered.of(loadings), row_norms(loadings)
        others, own = unit_rows(blocks.take_columns(self.places), norms), np.flatnonzero(self.levels[blocks.rest])
        psi = np.vecdot(others, others) * np.vecdot(others @ self.spread, others)
        psi += unit_rows(blocks.panel[:, own], norms) ** 4 @ self.levels[blocks.rest[own]]
        psi[blocks.rows] += (
            unit_rows(blocks.values[:, None], norms[blocks.rows])[:, 0] ** 4 * self.levels[blocks.columns]
        )
        return satterthwaite_df(unit_forms(loadings, norms, self.mean), psi)

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of Hotelling's test on the smallest of the directions' df."""
        return hotelling(float(self.of(directions).min()), len(directions))
