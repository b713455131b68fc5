"""The fit of `lm` and `gls`: normal theory, ANOVA, the theory's objects and diagnostics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, row_norms, series
from betahat.data.convert import is_instance
from betahat.data.source import Source
from betahat.design.design import Design
from betahat.errors import BetahatError, listing
from betahat.inference.anova import sums_of_squares
from betahat.inference.confounding import describe_confounding
from betahat.inference.distributions import Test
from betahat.inference.hypothesis import require_estimable
from betahat.inference.linear import LeastSquares, normal_loglik
from betahat.inference.prediction import NewError, weighted_error
from betahat.inference.sandwich.scores import Scores
from betahat.inference.statements import by_name, finite_numbers
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block
from betahat.models.base.diagnostics import Diagnostics
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.information import InformationCriteria
from betahat.models.base.protocols import Description
from betahat.present.numbers import number, proportion

if TYPE_CHECKING:
    import pandas as pd

    from betahat.diagnostics.assumptions import Diagnosis
    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler

_MOST_IN_ROBUST_TEST = 500


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFit(InformationCriteria, Diagnostics, FormulaFit):
    """A least-squares fit."""

    solved: LeastSquares
    """The solved least-squares problem, from which the sums of squares follow."""

    @property
    def sigma(self) -> float:
        """The root of `sigma2`."""
        return self.solved.sigma / math.sqrt(self._weight_unit)

    @property
    def _weight_unit(self) -> float:
        """Sampling weights say nothing of a row's variance, so they count relative to their mean."""
        return self.design.moments.weight / self.nobs if self.has_sampling_weights else 1.0

    @property
    def sigma2(self) -> float:
        """The unbiased estimate of the error variance, RSS / (n - r)."""
        return self.sigma * self.sigma

    @property
    def sigma2_mle(self) -> float:
        """RSS / n."""
        return self.rss / (self.nobs * self._weight_unit)

    @property
    def rss(self) -> float:
        """The residual sum of squares."""
        return self.solved.residual_norm * self.solved.residual_norm

    @property
    def tss(self) -> float:
        """The total sum of squares: about the mean where the columns span the constant, and else about 0."""
        return self.solved.total_norm * self.solved.total_norm

    @property
    def ess(self) -> float:
        """The explained sum of squares, `tss - rss`."""
        return self.r2 * self.tss if self.tss else 0.0

    @property
    def r2(self) -> float:
        """`ess / tss`; NaN for a constant response."""
        return self.solved.r2

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the number of coefficients: 1 - (1 - R²)(n - 1)/(n - r), with n for n - 1 if uncentred."""
        return self.solved.adj_r2

    @property
    def multiple_r(self) -> float:
        """The root of R²."""
        return math.sqrt(self.r2) if self.r2 >= 0 else math.nan

    @property
    def f_test(self) -> Test:
        """The test of all terms together."""
        return self.solved.overall_test(self.estimates.covariance)

    @property
    def loglik(self) -> float:
        """The maximum of the normal log-likelihood. It is NaN with sampling weights."""
        return math.nan if self.has_sampling_weights else self.solved.loglik(self.design.counts.log_weights)

    @property
    def parameter_count(self) -> int:
        return self.rank + 1

    @property
    def active(self) -> list[str]:
        """The inequality restrictions that bind."""
        return list(self.solved.restriction.active) if self.solved.restriction else []

    def rss_at(self, coef: Any) -> Any:
        """The residual sum of squares at other coefficients, with the fit's weights. It needs no rows.

        Parameters
        ----------
        coef
            A value for each coefficient, or a dict by name with 0 for the rest. A matrix gives a result for each row.
        """
        solved, estimates = self.solved, self.estimates
        if is_instance(coef, "pandas", "Series"):
            coef = coef.fillna(dict.fromkeys(self.aliased, 0))
        changes = by_name(coef, estimates.names, "coef") - estimates.user.coef
        # ‖y - Xb‖² is the least RSS plus the squared distance between the fitted values.
        gaps = (solved.factor.triangle @ self.design.schema.basis.to_working(np.atleast_2d(changes).T)).T
        gaps = gaps if solved.restriction is None else gaps + solved.restriction.step
        rss = np.hypot(row_norms(gaps), solved.unrestricted_norm) ** 2
        return rss if changes.ndim == 2 else float(rss[0])

    def loglik_at(self, coef: Any, sigma: Any = None) -> Any:
        """The normal log-likelihood at other parameter values. After `gls`, the covariance parameters stay as fitted.

        Parameters
        ----------
        coef
            As for `rss_at`.
        sigma
            The errors' standard deviation, or an array of them. By default the most likely one given `coef`.
        """
        rss, n = self.rss_at(coef), self.nobs
        if sigma is None:
            found = normal_loglik(np.sqrt(rss), n, self._log_weights)
        elif (sigma := finite_numbers(sigma, "sigma")).min(initial=1) <= 0:
            raise BetahatError("sigma must be positive: it is the errors' standard deviation.")
        else:
            found = (self._log_weights - n * math.log(2 * math.pi) - rss / sigma / sigma) / 2 - n * np.log(sigma)
        return found if np.ndim(found) else float(found)

    @property
    def _log_weights(self) -> float:
        """log det W, where the errors have the covariance σ² W⁻¹."""
        return self.design.counts.log_weights

    def sigma2_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval of σ² at this `level`, from RSS / σ² ~ χ²(n - r). It assumes normal errors."""
        self._require_chi_square("sigma2_interval()")
        return self.solved.sigma2_interval(level)

    def test_sigma2(self, value: float, alternative: str = "two-sided") -> Test:
        """The χ² test of the error variance σ². It assumes normal errors.

        Parameters
        ----------
        value
            The variance under the null hypothesis.
        alternative
            "two-sided", "less" or "greater".
        """
        self._require_chi_square("test_sigma2()")
        return self.solved.test_sigma2(value, alternative)

    def _require_chi_square(self, what: str) -> None:
        if self.has_sampling_weights:
            self.refuse(what, "a chi-square sum of squares, which sampling weights do not give")

    def criteria(self) -> pd.Series[float]:
        """adj_r2, aic, aicc, bic, press, gcv, aic_per_obs and sc_per_obs."""
        from betahat.diagnostics.criteria import criteria

        return criteria(self.solved, self.loglik, self.aic, self.bic, self.parameter_count, self.deletion)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """The analysis of variance: each term's sum of squares and F test.

        Parameters
        ----------
        type
            1 tests each term after the terms before it. 2 tests it after all terms that do not contain it. 3 tests
            its contrasts of equally weighted cell means, with covariates at zero.
        """
        solved, layout = self.solved, self.design.schema.layout
        self.require_inference("An ANOVA table")
        residual = (solved.residual_norm, solved.df)
        return sums_of_squares(layout, self.estimates, type, self.margins, solved.effects, solved.factor, residual)

    def diagnose(self) -> Diagnosis:
        """Tests of constant variance, independence, linearity and normality. Printed, it says what to do."""
        from betahat.diagnostics.assumptions import diagnose

        return diagnose(self.solved, self.design, self._whitened)

    def require_inference(self, what: str) -> None:
        if self.active:
            raise BetahatError(
                f"{what} is not valid on the boundary of {listing(self.active)}. "
                "Restate that as an equality, or drop it."
            )

    def ginv(self) -> pd.DataFrame:
        """A symmetric, reflexive generalised inverse of X'WX that is 0 for aliased columns, or its restricted form."""
        import pandas as pd

        root = to_dense(self.estimates.user.root)
        return pd.DataFrame(root @ root.T, self.coef_index, self.coef_index)

    def precision_times(self, values: Array) -> Array:
        """W v, for k x n values on the rows used."""
        if self.design.schema.reader.weights is None and self.design.schema.reader.freq is None:
            return values
        return np.asarray(values * self.design.collect(lambda block: block.weighted(np.ones(block.size))))

    def project(self, v: Any) -> Any:
        """Project `v` onto the space of fitted values. It is a vector, or a matrix, with a row for each row fitted."""
        import pandas as pd

        design = self.design.loaded()
        projected = self._projected(design, design.per_row(v, "v"))
        if np.ndim(v) == 2:
            return pd.DataFrame(projected.T, design.index(), getattr(v, "columns", None))
        return series(projected[0], design.index(), "projection")

    def _projected(self, design: Design, values: Array) -> Array:
        root = self.estimates.working.root
        return design.times(root @ (root.T @ design.cross(self.precision_times(values))))

    def blue_weights(self, what: Any) -> Any:
        """The weights a for which a'y is the best linear unbiased estimate of a function of the coefficients.

        Parameters
        ----------
        what
            The function, written as for `estimate`. One function gives a Series, and several a column for each.
        """
        import pandas as pd

        statements = self.statements(what)
        loadings = require_estimable(self.estimates, statements).loadings
        weights = self.precision_times(self.design.times(self.estimates.working.root @ loadings.T))
        if len(weights) == 1:
            return self.per_row(weights[0], str(statements.labels[0]))
        return pd.DataFrame(weights.T, self.design.index(), statements.labels)

    def block_residuals(self, block: Block) -> Array:
        return self.solved.residuals(block)

    def scores(self) -> Scores:
        return self.solved.scores()

    def weighted_cholesky(self) -> Cholesky:
        return self.solved.factor

    def _whitened(self, values: Array) -> Array:
        """k x n values on the rows used, transformed as the blocks of `solved.rows` are."""
        return values

    def deletion(self) -> Deletion:
        from betahat.diagnostics.influence import Deletion

        return Deletion.of_least_squares(self.solved)

    def resampler(self) -> Resampler:
        from betahat.resampling.linear import LinearResampler

        self._require_resampling()
        return LinearResampler(self.solved, self.estimates)

    def _require_resampling(self) -> None:
        if self.solved.restriction and self.solved.restriction.has_bounds:
            raise BetahatError(
                "Resamples may cross the inequalities, where the bootstrap is not valid. Drop those that do not bind."
            )

    def common_sigma(self) -> float | None:
        return self.sigma if self.design.schema.reader.weights is None else None

    def new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        own = None if self.has_sampling_weights else self.design.schema.reader.weights
        return weighted_error(self.sigma, own, source, weights)

    @property
    def model_name(self) -> str:
        return "Linear model"

    def describe(self) -> Description:
        facts, restriction = [self.design.describe_rows()], self.solved.restriction
        if restriction:
            facts.append(f"Restricted to: {listing(restriction.labels)}")
        return Description(facts, self._statistic_lines(), self._remarks())

    def statistics(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("sigma", "r2", "adj_r2", "loglik", "aic", "bic")}

    def _statistic_lines(self) -> list[str]:
        words = [f"sigma = {number(self.sigma)} on {self.df_resid:,} df"]
        if not math.isnan(self.r2):
            kind = "R2" if self.solved.centred else "uncentred R2"
            words.append(f"{kind} = {proportion(self.r2)} (adjusted {proportion(self.adj_r2)})")
        covariance = self.estimates.covariance
        if not covariance.is_classical and self.rank > _MOST_IN_ROBUST_TEST:
            return ["   ".join(words)]  # the test of so many columns at once is slow, and seldom defined
        overall = self.solved.overall_test(covariance, quiet=True)
        return ["   ".join(words), *([] if math.isnan(overall.statistic) else [f"All terms: {overall}"])]

    def _remarks(self) -> list[str]:
        remarks = describe_confounding(self.estimates, self.design, self.solved.restriction is not None)
        if self.active:
            remarks.append(
                f"The estimate lies on the boundary of {listing(self.active)}. Neither textbook nor bootstrap "
                "standard errors are valid there, so none are given."
            )
        if self.df_resid == 0:
            remarks.append("There are as many parameters as rows: the fit is exact, and no variance can be estimated.")
        elif self.solved.total_norm == 0:
            remarks.append("The response is constant, so there is nothing to explain.")
        elif self.sigma == 0:
            remarks.append("The fit is perfect to within rounding: the response is a linear function of the terms.")
        return remarks
