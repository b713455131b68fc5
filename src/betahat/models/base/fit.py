"""What every fit offers: its coefficients, and inference on functions of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from betahat.arrays import Array, label_index, series, table
from betahat.errors import BetahatError, check_probability
from betahat.inference.confounding import describe_confounding
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns, LinearFunctions, estimate_columns, standard_errors
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.multiplicity.adjust import Family
from betahat.inference.region import ConfidenceRegion, confidence_region
from betahat.inference.sandwich.robust import robust_covariance
from betahat.inference.sandwich.scores import Scores
from betahat.inference.statements import Statements, read_statements
from betahat.present.numbers import number
from betahat.present.summary import Summarised, Summary, estimate_grid

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.bootstrap import Bootstrap
    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Summarised):
    """A fitted model. It never changes: methods such as `robust` return a new fit."""

    _estimates: Estimates
    nobs: int
    """The number of rows used, each counted as often as its frequency says."""
    df_resid: int
    _notes: tuple[str, ...] = ()

    @property
    def _names(self) -> pd.Index[str]:
        return label_index(self._estimates.names, "term")

    def _coefficients(self) -> Array:
        """With NaN for aliased columns."""
        estimates = self._estimates
        return estimates.without_aliased(estimates.user.coef) if estimates.user.null.shape[1] else estimates.user.coef

    def _columns(self, level: float = 0.95, alternative: str = "two-sided") -> Columns:
        estimates = self._estimates
        return estimate_columns(
            self._coefficients(),
            estimates.user.root,
            estimates.estimable,
            estimates.covariance,
            level,
            alternative,
            norms=estimates.user.spreads,
        )

    @property
    def coef(self) -> pd.Series[float]:
        """The coefficients. An aliased column's is NaN, and the others are the solution with those set to zero."""
        return series(self._coefficients(), self._names, "estimate")

    @property
    def se(self) -> pd.Series[float]:
        """The coefficients' standard errors, under the fit's covariance."""
        user = self._estimates.user
        se = standard_errors(self._estimates.covariance, self._coefficients(), user.root, user.spreads)
        return series(se, self._names, "se", copy=False)

    @property
    def vcov(self) -> pd.DataFrame:
        """The coefficients' covariance matrix."""
        import pandas as pd

        matrix = self._estimates.covariance.matrix(self._estimates.user.root)
        unknown = ~np.isfinite(self._coefficients())
        matrix[unknown] = matrix[:, unknown] = np.nan
        return pd.DataFrame(matrix, self._names, self._names, copy=False)

    @property
    def covariance_kind(self) -> str:
        """The covariance that inference uses, in words."""
        return self._estimates.covariance.label

    @property
    def rank(self) -> int:
        """The number of parameters that are free: columns, less aliased ones, less restrictions."""
        return self.nobs - self.df_resid

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on earlier ones."""
        return [self._estimates.names[j] for j in self._estimates.aliased]

    @property
    def null_space(self) -> pd.DataFrame:
        """The changes of the coefficients that leave the fit as it is: one for each aliased column."""
        import pandas as pd

        return pd.DataFrame(self._estimates.user.null + 0.0, self._names, self._names[self._estimates.aliased].tolist())

    def estimable_functions(self) -> pd.DataFrame:
        """A basis of the linear functions that the data determine, in reduced row echelon form."""
        import pandas as pd

        functions, leading = self._estimates.estimable_functions()
        return pd.DataFrame(functions, self._names[leading], self._names)

    def _statements(self, what: Any) -> Statements:
        return read_statements(what, self._estimates.names, self._estimates.user.general_solution)

    def _functions(self, statements: Statements) -> LinearFunctions:
        return LinearFunctions(
            statements.matrix, self._estimates.user, self._estimates.covariance, statements.constants
        )

    def is_estimable(self, what: Any) -> Array:
        """For each function in `what`, whether the data determine it."""
        return self._functions(self._statements(what)).estimable

    def table(self, level: float = 0.95, alternative: str = "two-sided") -> pd.DataFrame:
        """The estimate table of the coefficients."""
        return table(self._columns(level, alternative), self._names)

    def estimate(
        self, what: Any, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None
    ) -> pd.DataFrame:
        """The estimate table of functions such as "x1 - 2*x2, x3 = 1", or of a matrix's rows.

        A non-linear function gets the delta method, and one that is not estimable gets NaN.
        """
        import pandas as pd

        statements = self._statements(what).only_equalities("estimate()")
        columns = self._functions(statements).columns(level, alternative, statements.targets, Family.of(adjust))
        return table(columns, pd.Index(statements.labels, name="function"))

    def test(self, hypothesis: Any) -> Test:
        """The joint Wald test of text such as "x1 = x2 = 0", or of `(T, t0)`."""
        statements = self._statements(hypothesis).only_equalities("test()")
        return read_hypothesis(self._estimates, statements).test(self._estimates.covariance)

    def confidence_region(self, what: Any, level: float = 0.95) -> ConfidenceRegion:
        """The ellipsoid that covers all the functions in `what` at once."""
        return confidence_region(self._estimates, self._statements(what), level)

    def _scores(self) -> Scores:
        raise NotImplementedError

    def robust(self, kind: str | None = None, cluster: Any = None, lags: int | None = None) -> Self:
        """The same fit with a sandwich covariance: "HC0" to "HC4", "CR1" to "CR3" with `cluster`, or "HAC"."""
        covariance = robust_covariance(self._scores, kind, cluster, lags)
        user = self._estimates.user
        standard_errors(covariance, self._coefficients(), user.root, user.spreads)  # for its warning
        return replace(self, _estimates=self._estimates.with_covariance(covariance))

    def _resampler(self) -> Resampler:
        raise NotImplementedError

    def bootstrap(
        self, reps: int = 999, kind: str = "pairs", cluster: Any = None, seed: int | None = None
    ) -> Bootstrap:
        """Refit on `reps` resamples: "pairs", "residual" or "wild", of rows or of whole clusters."""
        from betahat.resampling.bootstrap import bootstrap

        return bootstrap(self._resampler, self._estimates, self._coefficients(), reps, kind, cluster, seed)

    def plot_coefficients(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """The coefficients other than the intercept, with their intervals."""
        from betahat.present.plots import intervals

        shown = self.table(level)
        return intervals(shown.drop(index="Intercept", errors="ignore") if len(shown) > 1 else shown, level, ax)

    def plot(self, ax: Any = None) -> Figure:
        """The coefficients with their intervals."""
        return self.plot_coefficients(ax=ax)

    def save(self, path: Any) -> None:
        """Write the fit to a JSON file."""
        raise BetahatError(
            "This fit is defined by a Python function, which a saved file cannot hold. Save its table()."
        )

    def _title(self) -> str:
        raise NotImplementedError

    def _facts(self) -> list[str]:
        return [f"{self.nobs:,} rows"]

    def _statistics(self) -> dict[str, float]:
        """The figures that describe the whole fit, for reports and JSON."""
        return {}

    def _statistic_lines(self) -> list[str]:
        figures = [
            f"{name} = {number(value, 5)}" for name, value in self._statistics().items() if not math.isnan(value)
        ]
        return ["   ".join(figures)] if figures else []

    def _remarks(self) -> list[str]:
        return describe_confounding(self._estimates, None)

    def summary(self, level: float = 0.95) -> Summary:
        """What `print(fit)` shows."""
        check_probability("level", level)
        facts = self._facts()
        if self.covariance_kind != "classical":
            facts.append(f"Standard errors: {self.covariance_kind}")
        names = self._estimates.names
        grid = estimate_grid("term", names, self._columns(level), level) if names else None
        return Summary(self._title(), facts, grid, self._statistic_lines(), [*self._remarks(), *self._notes])
