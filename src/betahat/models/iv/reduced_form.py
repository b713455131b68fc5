"""The reduced form: the endogenous columns X and the response y, regressed on the controls W and instruments Z.

The Cholesky factor of [W Z X] gives each of these columns coordinates in an orthonormal basis, which lists W's span
first, then what Z adds, then what X adds, and last what y adds. Every estimate and test is a short calculation on these
coordinates, and is as accurate as a QR decomposition of the data.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.design.instruments import columns_of
from betahat.inference.covariance import Covariance
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.least_squares import Moments, Solution, solve
from betahat.linalg.rows import Block, Rows


@dataclass(frozen=True)
class ReducedForm:
    """The design [W Z X] with its factor, and the least-squares fit of y on all its columns."""

    design: Design
    factor: Cholesky
    solution: Solution
    controls: int
    """The rank of W."""
    instruments: int
    """The rank that Z adds to W."""

    @staticmethod
    def of(design: Design, rows: Rows | None = None, moments: Moments | None = None) -> ReducedForm:
        """On the design's own rows, or on other `rows` of its columns with their `moments`."""
        rows, moments, layout = rows or design, moments or design.moments, design.schema.layout
        factor = design.factorise(to_dense(moments.gram), rows=rows)
        solution = solve(rows, factor, moments.cross, moments.target_square, design.removed_norm)
        controls, instruments = (
            int(factor.kept[columns_of(layout, role)].sum()) for role in ("exogenous", "instrument")
        )
        return ReducedForm(design, factor, solution, controls, instruments)

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.design.counts.nobs

    @property
    def absorbed(self) -> int:
        """The rank of the absorbed effects."""
        return 0 if self.design.absorbed is None else self.design.absorbed.rank

    def coordinates(self, columns: Array) -> Array:
        """Those of some of the design's columns and then of the response, as (rank + 1) x (columns + 1)."""
        found = np.zeros((self.factor.rank + 1, len(columns) + 1))
        found[:-1, :-1] = to_dense(self.factor.triangle)[:, columns]
        found[:, -1] = *self.solution.effects, self.solution.residual_norm
        return found

    def scores(self, basis: Array, residual: Array, classical: Covariance, with_controls: bool = True) -> Scores:
        """The scores of a regression on W and on further orthonormal columns.

        Parameters
        ----------
        basis, residual
            The coordinates, beyond W's, of those further columns and of the regression's residuals.
        """
        root, first = to_dense(self.factor.root), self.controls
        share = residual[-1] / self.solution.residual_norm if residual[-1] else 0.0
        coef = root[:, first:] @ residual[:-1] - share * self.solution.coef

        def of_block(block: Block) -> tuple[Array, Array | None]:
            values = block.x.times(coef)
            if share:
                values += share * block.target
            return block.weighted(values), block.weights

        columns = np.hstack([root[:, : first * with_controls], root[:, first:] @ basis[:-1]])
        return Scores(self.design, of_block, columns, classical, self.nobs, self.factor.growth, design=self.design)
