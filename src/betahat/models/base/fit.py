"""What every fit offers: its coefficients, and inference on functions of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from betahat.arrays import Array, label_index, series
from betahat.errors import NotOfferedError, check_probability
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns, LinearFunctions, estimate_columns, standard_errors
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.multiplicity.adjust import Adjustment
from betahat.inference.region import ConfidenceRegion, confidence_region
from betahat.inference.sandwich.single_cluster import describe_single_clusters
from betahat.inference.scales import RATIO_NOTE, Scales, require_ratio
from betahat.inference.statements import Statements, read_statements
from betahat.inference.tables import effects_title, function_table
from betahat.linalg.bordered import to_dense
from betahat.models.base.protocols import Description, HasScores, Resamplable, statistic_lines
from betahat.present.caption import MOST_TABLE_ROWS, covariance_facts
from betahat.present.summary import Summarised, Summary, estimate_grid
from betahat.present.table import result_table
from betahat.present.terms import TermColumns, large_terms
from betahat.present.text import shortened

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.results import Bootstrap

# The methods that only some models have, and what a model needs for them.
_OPTIONAL_METHODS = {
    **dict.fromkeys(("predict", "plot_fit"), "a formula"),
    **dict.fromkeys(("means", "slopes", "anova", "design_matrix", "marginal_effects"), "a linear predictor"),
    **dict.fromkeys(
        ("influence", "dfbetas", "vif", "condition_indices", "plot_added_variable"),
        "a fit by weighted least squares, such as lm() or glm() with the same terms",
    ),
    **dict.fromkeys(
        ("diagnose", "criteria", "rss_at", "loglik_at"), "a least-squares fit, such as lm() with the same terms"
    ),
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
    has_sampling_weights: bool = False
    """Whether the weights are a survey's, which say how many people each row stands for and nothing of its variance."""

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
            asked=False,
        )

    @property
    def coef(self) -> pd.Series[float]:
        """The coefficients. An aliased column's is NaN, and the others are the solution with those set to zero."""
        return series(self.coef_array(), self.coef_index, "estimate")

    @property
    def se(self) -> pd.Series[float]:
        """The coefficients' standard errors, under the fit's covariance."""
        user = self.estimates.user
        se = standard_errors(self.estimates.covariance, self.coef_array(), user.root, user.spreads, asked=False)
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

    def scales(self) -> Scales | None:
        """The scales of the linear predictor and of the response, where the model has such a predictor."""
        return None

    def term_columns(self) -> list[TermColumns]:
        """Which coefficients belong to each term."""
        return [TermColumns(name, range(j, j + 1)) for j, name in enumerate(self.estimates.names)]

    def table_notes(self, level: float) -> list[str]:
        """The remarks under the coefficients, in `table()` and the summary, at this confidence level."""
        return list(self.notes)

    def table(self, level: float = 0.95, alternative: str = "two-sided", ratio: bool = False) -> pd.DataFrame:
        """The estimate table of the coefficients.

        Parameters
        ----------
        level
            The confidence level of the intervals.
        alternative
            "two-sided", "less" or "greater".
        ratio
            Whether to show exp of the estimates and limits: odds, rate or geometric-mean ratios. This needs a log or
            logit link, or a response such as log(y).
        """
        scales, notes = self.scales(), self.table_notes(level)
        kind = require_ratio(scales) if ratio else None
        columns = self.coef_columns(level, kind.side(alternative) if kind else alternative)
        infinite = [self.estimates.names[j] for j in np.flatnonzero(np.isinf(columns["estimate"]))]
        if kind:
            columns, notes = kind.applied(columns), [*notes, RATIO_NOTE]
            notes += ["The Intercept is the baseline, not a ratio."] if "Intercept" in self.estimates.names else []
        return result_table(
            columns,
            self.coef_index,
            kind.title if kind else effects_title("Coefficients", scales),
            reasons=dict.fromkeys(infinite, "the coefficient is infinite, since some rows are fitted perfectly"),
            facts=covariance_facts(self.covariance_kind),
            notes=notes,
            level=level,
            alternative=alternative,
            folds=large_terms(self.term_columns()) if len(self.estimates.names) > MOST_TABLE_ROWS else {},
        )

    def estimate(
        self, what: Any, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None
    ) -> pd.DataFrame:
        """The estimate table of functions of the coefficients. One that is not estimable gets NaN.

        A monotone function of one linear function, such as exp(x), gets that function's test and its limits,
        transformed. Any other non-linear function gets the delta method.

        Parameters
        ----------
        what
            Text such as "x1 - 2*x2, x3 = 1", a list or dict of texts, or a matrix. A term's name stands for each of
            its coefficients.
        level, alternative
            As for `table`.
        adjust
            A multiplicity adjustment for the rows as one family, such as "holm".

        Examples
        --------
        >>> fit.estimate("x1 - x2, exp(x3)")
        """
        statements = self.statements(what).only_equalities("estimate()")
        return function_table(self.estimates, statements, self.scales(), level, alternative, Adjustment.of(adjust))

    def test(self, hypothesis: Any) -> Test:
        """The joint Wald test of a hypothesis: F where the model uses t, and chi-square where it uses z.

        Parameters
        ----------
        hypothesis
            Text such as "x1 = x2 = 0", a term's name for all of its coefficients, or `(T, t0)` for T β = t0.
        """
        self.require_inference("A test")
        statements = self.statements(hypothesis).only_equalities("test()")
        linear = statements.untransformed(self.estimates.user.general_solution)
        return read_hypothesis(self.estimates, linear).test(self.estimates.covariance)

    def confidence_region(self, what: Any, level: float = 0.95) -> ConfidenceRegion:
        """The joint confidence ellipsoid of several linear functions of the coefficients.

        Parameters
        ----------
        what
            The functions, written as for `estimate`.
        level
            The probability that the region covers all of them at once.
        """
        self.require_inference("A confidence region")
        return confidence_region(self.estimates, self.statements(what), level)

    def robust(
        self,
        kind: str | None = None,
        cluster: Any = None,
        lags: int | None = None,
        *,
        time: Any = None,
        group: Any = None,
        strata: Any = None,
    ) -> Self:
        """The same fit with a sandwich covariance, which its tables, tests, means and intervals then use.

        Parameters
        ----------
        kind
            "HC0" to "HC4", "CR1" to "CR3", "HAC", "EWC" or "survey", each as in the textbook. By default it is one
            whose tests hold their level: HC3 with Satterthwaite's df; with `cluster`, CR2 for up to 100 clusters and
            else CR1; with `time`, the equal-weighted cosine estimator; and after `sampling_weights`, the survey's.
        cluster
            A column's name, "a:b" for the combinations of two, or an array. A list of two clusters in both ways.
        lags
            For HAC: the greatest distance in time at which errors count as correlated.
        time
            A column of numbers or dates. Dates count in the series' own period. HAC by default uses a frame's time
            index, and else the rows' order.
        group
            Independent series within the data. Without it, the rows of one time are summed (Driscoll and Kraay).
        strata
            A survey's strata. `cluster` then names its sampling units.

        Examples
        --------
        >>> fit = bh.lm("body_mass_g ~ flipper_length_mm + sex", "examples/penguins.csv")
        >>> fit.robust(cluster="island:year").covariance_kind
        'CR2, 9 clusters by island:year'
        """
        self.require_inference("A robust covariance")
        if not isinstance(self, HasScores):
            self.refuse("robust()", "estimating equations")
        from betahat.inference.sandwich.robust import Request, robust_covariance

        request, user = Request(kind, cluster, lags, time, group, strata), self.estimates.user
        design = getattr(self, "design", None)
        covariance = robust_covariance(self.scores, request, user.root, design, self.has_sampling_weights)
        standard_errors(covariance, self.coef_array(), user.root, user.spreads, asked=False)  # for its warning
        return replace(self, estimates=self.estimates.with_covariance(covariance))

    def bootstrap(
        self, reps: int = 999, kind: str = "pairs", cluster: Any = None, seed: int | None = None
    ) -> Bootstrap:
        """Fit the model again on resampled data, for standard errors, intervals and tests.

        Parameters
        ----------
        reps
            The number of resamples.
        kind
            "pairs" draws rows, "residual" draws residuals, and "wild" flips their signs.
        cluster
            A column or an array. Whole clusters are then drawn or flipped.
        seed
            Decides the resamples. By default they differ each time.

        Examples
        --------
        >>> fit.bootstrap(1999, kind="wild", cluster="school", seed=1).table()
        """
        from betahat.resampling.bootstrap import bootstrap
        from betahat.resampling.results import Original

        self.require_inference("The bootstrap")
        if not isinstance(self, Resamplable):
            self.refuse("bootstrap()", "a model that can be fitted again on resampled rows")
        sandwich = partial(_default_sandwich, self, cluster)
        original = Original(self.estimates, self.coef_array(), sandwich, large_terms(self.term_columns()))
        return bootstrap(self.resampler, original, reps, kind, cluster, seed)

    def plot_coefficients(
        self,
        level: float = 0.95,
        ax: Axes | None = None,
        *,
        keep: str | Sequence[str] | None = None,
        drop: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        ratio: bool = False,
    ) -> Figure:
        """Draw the coefficients with their intervals. An `i()` term runs along its periods, as an event study.

        Parameters
        ----------
        level
            The confidence level of the intervals.
        ax
            Matplotlib axes to draw on.
        keep, drop
            Terms, coefficients or globs. The intercept and large factors are left out unless `keep` names them.
        labels
            New names for coefficients and variables.
        ratio
            Whether to draw the ratios of `table(ratio=True)`, on a logarithmic axis.
        """
        from betahat.present.coefficient_plots import EffectAxis, coefficients_plot

        scales = self.scales()
        if ratio:
            quantity = (kind := require_ratio(scales)).name.lower().removesuffix("s") + f" of {kind.of}"
        else:
            quantity = "estimate" if scales is None else f"effect on {scales.linear.quantity}"
        table, axis = self.table(level, ratio=ratio), EffectAxis(quantity, level, ratio)
        return coefficients_plot(table, self.term_columns(), axis, keep, drop, labels, ax)

    def plot(self, ax: Any = None) -> Figure:
        """Plot the coefficients with their intervals, into `ax` or a new figure."""
        return self.plot_coefficients(ax=ax)

    def save(self, path: Any) -> None:
        """Write the fit to the JSON file `path`, without any rows of the data. `betahat.load` reads it."""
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
        facts, names, scales = list(described.facts), self.estimates.names, self.scales()
        if scales is not None and scales.linear.note:
            facts.append(f"Coefficients are effects on {scales.linear.quantity}")
        facts += covariance_facts(self.covariance_kind)
        folds = large_terms(self.term_columns())
        grid = estimate_grid("term", names, self.coef_columns(level), level, folds) if names else None
        notes = [*described.notes, *describe_single_clusters(self.estimates), *self.table_notes(level)]
        return Summary(title, facts, grid, described.statistics, notes, described.tables)


def _default_sandwich(fit: Fit, cluster: Any) -> Covariance:
    return fit.robust(cluster=cluster).estimates.covariance
