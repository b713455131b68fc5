"""What every fit offers: its coefficients, and inference on functions of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from betahat.arrays import Array, label_index, series, table
from betahat.errors import NotOfferedError, check_probability
from betahat.inference.confounding import describe_confounding
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns, LinearFunctions, estimate_columns, standard_errors
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.multiplicity.adjust import Family
from betahat.inference.region import ConfidenceRegion, confidence_region
from betahat.inference.sandwich.robust import robust_covariance
from betahat.inference.statements import Statements, read_statements
from betahat.linalg.bordered import to_dense
from betahat.models.base.protocols import Description, HasScores, Resamplable, statistic_lines
from betahat.present.summary import Summarised, Summary, estimate_grid, shortened

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.bootstrap import Bootstrap

# The methods that only some models have, and what a model needs for them.
_OPTIONAL_METHODS = {
    **dict.fromkeys(("predict", "plot_fit"), "a formula"),
    **dict.fromkeys(("means", "slopes", "anova", "design_matrix", "marginal_effects"), "a linear predictor"),
    **dict.fromkeys(
        ("influence", "dfbetas", "vif", "condition_indices", "plot_added_variable"),
        "a fit by weighted least squares, such as lm() or glm() with the same terms",
    ),
    **dict.fromkeys(("diagnose", "criteria"), "a least-squares fit, such as lm() with the same terms"),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Summarised):
    """A fitted model. It never changes: methods such as `robust` return a new fit.

    A model supplies `estimates` and `model_name`. It gains further methods by joining the protocols of
    `betahat.models.base.protocols`.
    """

    estimates: Estimates
    """The coefficients with their covariance and null space, in the form that inference works on."""
    nobs: int
    """The number of rows used, each counted as often as its frequency says."""
    df_resid: int
    """The residual degrees of freedom: `nobs` less `rank`."""
    notes: tuple[str, ...] = ()
    """Remarks on how the fit came about, which its summary prints."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _OPTIONAL_METHODS:
                self.refuse(f"{name}()", _OPTIONAL_METHODS[name])
            return object.__getattribute__(self, name)

    def refuse(self, what: str, needs: str) -> NoReturn:
        """Raise the error for a feature that this model does not have."""
        raise NotOfferedError(f"{self.model_name}: {what} is not available, since it needs {needs}.")

    def require_inference(self, what: str) -> None:
        """Raise where no test is valid for this fit, as for a biased estimator. `what` names the test."""

    @property
    def coef_index(self) -> pd.Index[str]:
        """The coefficients' names."""
        return label_index(self.estimates.names, "term")

    def coef_array(self) -> Array:
        """The coefficients as an array, with NaN for aliased columns."""
        estimates = self.estimates
        return estimates.without_aliased(estimates.user.coef) if estimates.user.null.shape[1] else estimates.user.coef

    def coef_columns(self, level: float = 0.95, alternative: str = "two-sided") -> Columns:
        """The columns of `table()`, as arrays. The summary, reports and the command all read these."""
        estimates = self.estimates
        return estimate_columns(
            self.coef_array(),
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
        return series(self.coef_array(), self.coef_index, "estimate")

    @property
    def se(self) -> pd.Series[float]:
        """The coefficients' standard errors, under the fit's covariance."""
        user = self.estimates.user
        se = standard_errors(self.estimates.covariance, self.coef_array(), user.root, user.spreads)
        return series(se, self.coef_index, "se", copy=False)

    @property
    def vcov(self) -> pd.DataFrame:
        """The coefficients' covariance matrix."""
        import pandas as pd

        matrix = self.estimates.covariance.matrix(self.estimates.user.root)
        unknown = ~np.isfinite(self.coef_array())
        matrix[unknown] = matrix[:, unknown] = np.nan
        return pd.DataFrame(matrix, self.coef_index, self.coef_index, copy=False)

    @property
    def covariance_kind(self) -> str:
        """The covariance that inference uses, in words."""
        return self.estimates.covariance.label

    @property
    def rank(self) -> int:
        """The number of parameters that are free: columns, less aliased ones, less restrictions."""
        return self.nobs - self.df_resid

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on earlier ones."""
        return [self.estimates.names[j] for j in self.estimates.aliased]

    @property
    def null_space(self) -> pd.DataFrame:
        """The changes of the coefficients that leave the fit as it is: one for each aliased column."""
        import pandas as pd

        return pd.DataFrame(
            to_dense(self.estimates.user.null) + 0.0, self.coef_index, self.coef_index[self.estimates.aliased].tolist()
        )

    def estimable_functions(self) -> pd.DataFrame:
        """A basis of the linear functions that the data determine, in reduced row echelon form."""
        import pandas as pd

        functions, leading = self.estimates.estimable_functions()
        return pd.DataFrame(functions, self.coef_index[leading], self.coef_index)

    def statements(self, what: Any) -> Statements:
        """Read functions or hypotheses about this fit's coefficients."""
        return read_statements(what, self.estimates.names, self.estimates.user.general_solution)

    def _functions(self, statements: Statements) -> LinearFunctions:
        return LinearFunctions(statements.matrix, self.estimates.user, self.estimates.covariance, statements.constants)

    def is_estimable(self, what: Any) -> Array:
        """For each function in `what`, whether the data determine it."""
        return self._functions(self.statements(what)).estimable

    def table(self, level: float = 0.95, alternative: str = "two-sided") -> pd.DataFrame:
        """The estimate table of the coefficients."""
        return table(self.coef_columns(level, alternative), self.coef_index)

    def estimate(
        self, what: Any, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None
    ) -> pd.DataFrame:
        """The estimate table of functions such as "x1 - 2*x2, x3 = 1", or of a matrix's rows.

        A non-linear function gets the delta method, and one that is not estimable gets NaN.
        """
        import pandas as pd

        statements = self.statements(what).only_equalities("estimate()")
        columns = self._functions(statements).columns(level, alternative, statements.targets, Family.of(adjust))
        return table(columns, pd.Index(statements.labels, name="function"))

    def test(self, hypothesis: Any) -> Test:
        """The joint Wald test of text such as "x1 = x2 = 0", or of `(T, t0)`."""
        self.require_inference("A test")
        statements = self.statements(hypothesis).only_equalities("test()")
        return read_hypothesis(self.estimates, statements).test(self.estimates.covariance)

    def confidence_region(self, what: Any, level: float = 0.95) -> ConfidenceRegion:
        """The ellipsoid that covers all the functions in `what` at once."""
        self.require_inference("A confidence region")
        return confidence_region(self.estimates, self.statements(what), level)

    def robust(self, kind: str | None = None, cluster: Any = None, lags: int | None = None) -> Self:
        """The same fit with a sandwich covariance: "HC0" to "HC4", "CR1" to "CR3" with `cluster`, or "HAC"."""
        self.require_inference("A robust covariance")
        if not isinstance(self, HasScores):
            self.refuse("robust()", "estimating equations")
        covariance = robust_covariance(self.scores, kind, cluster, lags)
        user = self.estimates.user
        standard_errors(covariance, self.coef_array(), user.root, user.spreads)  # for its warning
        return replace(self, estimates=self.estimates.with_covariance(covariance))

    def bootstrap(
        self, reps: int = 999, kind: str = "pairs", cluster: Any = None, seed: int | None = None
    ) -> Bootstrap:
        """Refit on `reps` resamples: "pairs", "residual" or "wild", of rows or of whole clusters."""
        from betahat.resampling.bootstrap import bootstrap

        self.require_inference("The bootstrap")
        if not isinstance(self, Resamplable):
            self.refuse("bootstrap()", "a model that can be fitted again on resampled rows")
        return bootstrap(self.resampler, self.estimates, self.coef_array(), reps, kind, cluster, seed)

    def plot_coefficients(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """The coefficients other than the intercept, with their intervals."""
        from betahat.present.plots import intervals

        shown = self.table(level)
        return intervals(shown.drop(index="Intercept", errors="ignore") if len(shown) > 1 else shown, level, ax)

    def plot(self, ax: Any = None) -> Figure:
        """The coefficients with their intervals."""
        return self.plot_coefficients(ax=ax)

    def save(self, path: Any) -> None:
        """Write the fit to a JSON file that holds no rows of the data. `betahat.load` reads it."""
        from betahat.saving.files import write_fit

        write_fit(self, path)

    @property
    def model_name(self) -> str:
        """The kind of model in words, such as "Linear model"."""
        raise NotImplementedError

    def statistics(self) -> dict[str, float]:
        """The figures that describe the whole fit, by name, as reports and the command's JSON show them."""
        return {}

    def describe(self) -> Description:
        """What the summary says besides the coefficients."""
        confounding = describe_confounding(self.estimates, None)
        return Description([f"{self.nobs:,} rows"], statistic_lines(self.statistics()), confounding)

    def summary(self, level: float = 0.95) -> Summary:
        """What `print(fit)` shows, with intervals at this confidence `level`."""
        check_probability("level", level)
        formula, described = " ".join(getattr(self, "formula", "").split()), self.describe()
        title = f"{self.model_name}: {shortened(formula, 300)}" if formula else self.model_name
        if self.covariance_kind != "classical":
            described.facts.append(f"Standard errors: {self.covariance_kind}")
        names = self.estimates.names
        grid = estimate_grid("term", names, self.coef_columns(level), level) if names else None
        return Summary(title, described.facts, grid, described.statistics, [*described.notes, *self.notes])
