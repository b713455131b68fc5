"""What leaving out one row would change, for every row at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.absorption import Absorption
from betahat.design.design import Design
from betahat.inference.covariance import unit_rows
from betahat.inference.linear import LeastSquares
from betahat.inference.sandwich.scores import LEVERAGE_ONE
from betahat.linalg.bordered import Operator, to_dense
from betahat.linalg.matrices import QuadraticForm
from betahat.linalg.rows import Block, HeldRows, Rows

COLUMNS = ("leverage", "std_residual", "student_residual", "cooks_d", "dffits")
_PERFECT = 1e-14
"""Where leaving out a row leaves a smaller share of the RSS, the rest fit perfectly."""


class _RowParts(NamedTuple):
    weights: Array | None
    leverage: Array
    rest: Array
    """1 - leverage; NaN where that is 0."""
    residuals: Array
    pearson: Array
    sigma_without: Array


@dataclass(frozen=True)
class Deletion:
    """With frequencies, it is one copy of a row that is left out."""

    rows: Rows
    of_block: Callable[[Block], tuple[Array | None, Array, Array]]
    """Per row: the weight, the weighted (or deviance) residual, and the Pearson residual."""
    root: Operator
    residual_norm: float
    df: int
    scale: float
    fixed_scale: bool = False
    leverage: Array | None = None
    """The diagonal of the hat matrix, where that is not what the deletion formulas use."""
    absorbed: Absorption | None = None
    """Effects that were taken out of the rows, and add to their leverages."""

    @property
    def rank(self) -> int:
        """The number of parameters."""
        return int(self.root.shape[1]) + (self.absorbed.rank if self.absorbed else 0)

    @staticmethod
    def of_least_squares(solved: LeastSquares) -> Deletion:
        """For a fit of independent rows."""

        def of_block(block: Block) -> tuple[Array | None, Array, Array]:
            weights, residuals = block.weights_per_copy(), solved.residuals(block)
            residuals = residuals if weights is None else residuals * np.sqrt(weights)
            return weights, residuals, residuals

        return Deletion(solved.rows, of_block, solved.root, solved.residual_norm, solved.df, solved.sigma)

    @staticmethod
    def of_correlated(
        solved: LeastSquares, design: Design, precision_times: Callable[[Array], Array], precisions: Array
    ) -> Deletion:
        """Leaving out a correlated row is leaving out its innovation given all the others."""
        values = design.collect(
            lambda block: np.vstack([block.x.times(solved.root), solved.residuals(block)]), width=solved.rank
        )
        innovations = precision_times(values)
        leverage = np.einsum("ij,ij->j", values[:-1], innovations[:-1])
        innovations /= np.sqrt(precisions)
        rows = HeldRows.of(innovations[:-1], innovations[-1])

        def of_block(block: Block) -> tuple[None, Array, Array]:
            return None, block.target, block.target

        norm, identity = solved.residual_norm, np.eye(solved.rank)
        return Deletion(rows, of_block, identity, norm, solved.df, solved.sigma, leverage=leverage)

    def residuals(self) -> Array:
        """The weighted residuals, or those of the deviance."""
        return self.rows.collect(lambda block: self.of_block(block)[1])

    def _parts(self, block: Block, squares: Array) -> _RowParts:
        """`squares` are the leverages before weighting."""
        weights, residuals, pearson = self.of_block(block)
        if self.absorbed is not None:
            squares = squares + self.absorbed.leverage("Leaving out rows")(block)
        leverage = squares if weights is None else squares * weights
        rest = 1 - leverage
        if rest.min(initial=1) <= LEVERAGE_ONE:
            leverage[rest <= LEVERAGE_ONE], rest[rest <= LEVERAGE_ONE] = 1, np.nan
        left = 1 - np.square(residuals / self.residual_norm) / rest
        left[left < _PERFECT] = 0
        without = np.sqrt(left) * (self.residual_norm / math.sqrt(self.df - 1) if self.df > 1 else math.nan)
        return _RowParts(weights, leverage, rest, residuals, pearson, without)

    def influence(self) -> Array:
        """`COLUMNS` as rows."""
        form, rank = QuadraticForm(self.root), self.rank

        def of_block(block: Block) -> Array:
            _, leverage, rest, residuals, pearson, without = self._parts(block, block.x.quadratic(form))
            odds, spread = leverage / rest, np.sqrt(rest)
            student = residuals / (spread * without)
            dffits = student * np.sqrt(odds)
            if pearson is not residuals:
                likelihood = np.copysign(np.hypot(residuals, np.sqrt(odds) * pearson), residuals)
                student = likelihood if self.fixed_scale else likelihood / without
            cooks = np.square(pearson / self.scale) * odds / (rest * rank)
            return np.array([leverage, residuals / (self.scale * spread), student, cooks, dffits])

        found = self.rows.collect(of_block)
        if self.leverage is not None:
            found[0] = self.leverage
        return found

    def dfbetas(self, user_root: Operator) -> Array:
        """Coefficients x rows: the change from leaving out the row, in standard errors."""
        directions = unit_rows(to_dense(user_root), row_norms(user_root))

        def of_block(block: Block) -> Array:
            rotated = block.x.times(self.root)
            weights, _, rest, residuals, _, without = self._parts(block, np.einsum("ij,ij->j", rotated, rotated))
            changes: Array = directions @ rotated
            changes *= residuals / (rest * without) * (1 if weights is None else np.sqrt(weights))
            return changes

        return self.rows.collect(of_block, width=len(directions))

    def press(self) -> float:
        """The sum of squared errors in predicting each row from the others."""
        form = QuadraticForm(self.root)

        def of_block(block: Block) -> float:
            parts = self._parts(block, block.x.quadratic(form))
            squares = np.square(parts.residuals / parts.rest)
            return float(squares.sum() if block.freq is None else squares @ block.freq)

        return self.rows.reduce(of_block)
