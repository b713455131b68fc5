"""The diagnostics that least squares and generalised linear models share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from betahat.arrays import Array, label_index
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block
from betahat.models.base.formula_fit import FormulaFit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.diagnostics.influence import Deletion


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CheckedFit(FormulaFit):
    def _deletion(self) -> Deletion:
        raise NotImplementedError

    def _weighted_factor(self) -> Cholesky:
        raise NotImplementedError

    def influence(self) -> pd.DataFrame:
        """For each row: leverage, std_residual, student_residual, cooks_d and dffits."""
        import pandas as pd

        from betahat.diagnostics.influence import COLUMNS

        return pd.DataFrame(self._deletion().influence().T, self._design.index(), label_index(COLUMNS), copy=False)

    def dfbetas(self) -> pd.DataFrame:
        """For each row: the change in each coefficient when the row is left out, in standard errors."""
        import pandas as pd

        changes = self._deletion().dfbetas(self._estimates.user.root)
        changes[self._estimates.aliased] = float("nan")
        return pd.DataFrame(changes.T, self._design.index(), self._names, copy=False)

    def vif(self) -> pd.DataFrame:
        """The generalised variance inflation factor and df of each term; infinite where it is confounded."""
        from betahat.diagnostics.collinearity import inflation

        return inflation(self._design.schema, self._weighted_factor())

    def condition_indices(self) -> pd.DataFrame:
        """Belsley's condition indices of the unit-length columns, with each coefficient's variance proportions."""
        from betahat.diagnostics.collinearity import condition_indices

        return condition_indices(self._design.schema, self._weighted_factor())

    def plot(self, ax: Any = None) -> Figure:
        """The four residual panels; `ax` is four axes, or one to be split."""
        from betahat.present.residual_plots import residual_panels

        fitted = self._design.collect(self._block_linear)
        return residual_panels(fitted, self._deletion().residuals(), self.influence(), self.rank, ax)

    def _block_linear(self, block: Block) -> Array:
        return block.with_offset(block.x.times(self._estimates.working.coef))

    def plot_added_variable(self, column: str | None = None, ax: Any = None) -> Figure:
        """The response against a column, both adjusted for all other columns; by default for each column."""
        from betahat.models.base.views import plot_added_variables

        return plot_added_variables(self, column, ax)
