"""The diagnostics that least squares and generalised linear models share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, label_index, row_norms
from betahat.errors import BetahatError, known_name, suggestion
from betahat.linalg.panels import take_rows
from betahat.present.caption import MOST_DATA_ROWS
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.design.design import Design
    from betahat.diagnostics.influence import Deletion
    from betahat.inference.estimates import Estimates
    from betahat.inference.scales import Scales
    from betahat.linalg.cholesky import Cholesky
    from betahat.linalg.rows import Block


class Diagnostics(ABC):
    """Gives influence measures, collinearity measures and residual plots to a fit by weighted least squares."""

    design: Design
    estimates: Estimates

    if TYPE_CHECKING:

        def scales(self) -> Scales: ...

    @abstractmethod
    def deletion(self) -> Deletion:
        """The weights and residuals from which the effect of leaving out each row follows."""

    @abstractmethod
    def weighted_cholesky(self) -> Cholesky:
        """The Cholesky factor of the design under the fit's working weights."""

    def influence(self) -> pd.DataFrame:
        """What leaving out each row would change: leverage, std_residual, student_residual, cooks_d and dffits.

        Printed, the table names its outliers, its influential rows and those of high leverage.
        """
        from betahat.diagnostics.unusual_rows import influence_table

        return influence_table(self.deletion(), self.design.index())

    def dfbetas(self) -> pd.DataFrame:
        """For each row: the change in each coefficient when the row is left out, in standard errors."""
        import pandas as pd

        changes = self.deletion().dfbetas(self.estimates.user.root)
        changes[self.estimates.aliased] = float("nan")
        frame = pd.DataFrame(changes.T, self.design.index(), label_index(self.estimates.names, "term"), copy=False)
        title = "Change in each coefficient when a row is left out, in standard errors"
        notes = ["A blank is an aliased coefficient, or a row of leverage 1."] if np.isnan(changes).any() else []
        return result_table(frame, None, title, notes=notes, most_rows=MOST_DATA_ROWS)

    def vif(self) -> pd.DataFrame:
        """The generalised variance inflation factor and df of each term; infinite where it is confounded."""
        from betahat.diagnostics.collinearity import inflation

        return inflation(self.design, self.weighted_cholesky())

    def condition_indices(self) -> pd.DataFrame:
        """Belsley's condition indices of the unit-length columns, with each coefficient's variance proportions."""
        from betahat.diagnostics.collinearity import condition_indices

        return condition_indices(self.design.schema, self.weighted_cholesky())

    def plot(self, ax: Any = None) -> Figure:
        """The four residual panels; `ax` is four axes, or one to be split."""
        from betahat.present.residual_plots import residual_panels

        coef, deletion = self.estimates.working.coef, self.deletion()
        fitted = self.design.collect(lambda block: block.with_offset(block.x.times(coef)))
        scale = scales.linear.quantity if (scales := self.scales()).family else ""
        return residual_panels(fitted, deletion.residuals(), self.influence(), deletion.rank, ax, scale)

    def plot_added_variable(self, column: str | None = None, ax: Any = None) -> Figure:
        """Plot the response against a column, both adjusted for all other columns. The slope is that coefficient.

        Parameters
        ----------
        column
            A coefficient's name. By default each of the first 12 columns gets a panel.
        ax
            The matplotlib axes to draw into. By default a new figure is made.
        """
        from betahat.present.canvas import MOST_PANELS
        from betahat.present.residual_plots import added_variables

        # A column's residual on the others is its BLUE weights, rescaled, so no further regression is needed.
        estimates, deletion = self.estimates, self.deletion()
        norms = row_norms(estimates.user.root)
        free = estimates.estimable & (norms > 0)
        usable = [name for name, is_free in zip(estimates.names, free, strict=True) if is_free and name != "Intercept"]
        if not usable:
            raise BetahatError("No coefficient besides the intercept is estimable on its own. Use plot() instead.")
        column = None if column is None else known_name(str(column), usable) or column
        if column is not None and column not in usable:
            raise BetahatError(f"There is no estimable coefficient {column!r}. {suggestion(column, usable)}")
        chosen = [estimates.names.index(name) for name in (usable[:MOST_PANELS] if column is None else [column])]
        directions = (
            deletion.root
            @ (take_rows(estimates.user.root, np.array(chosen)) / norms[chosen, None] / norms[chosen, None]).T
        )

        def adjusted(block: Block) -> Array:
            weights, _, residuals = deletion.of_block(block)
            return np.vstack([block.x.times(directions) * (1 if weights is None else np.sqrt(weights)), residuals])

        *columns, residuals = deletion.rows.collect(adjusted)
        slopes = estimates.user.coef[chosen].tolist()
        found = {
            estimates.names[j]: (x, residuals + slope * x, slope)
            for j, x, slope in zip(chosen, columns, slopes, strict=True)
        }
        return added_variables(found, self.scales().linear.quantity.removeprefix("the "), self.design.index(), ax)
