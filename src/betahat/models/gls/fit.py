"""The result of `gls`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, label_index
from betahat.data.source import Source
from betahat.errors import DataError, check_probability, listing
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares, chi_square_limits
from betahat.inference.prediction import NewError
from betahat.models.base.protocols import Description
from betahat.models.gls.new_rows import Varying, structured_error
from betahat.models.gls.over_time import OverTime, over_time
from betahat.models.gls.sigma import LogVarianceErrors
from betahat.models.gls.structures import Combined, Structure, Unstructured, parts_of
from betahat.models.gls.whitening import Scaling, Whitening
from betahat.models.linear.fit import LinearFit
from betahat.models.reml.df import LABELS
from betahat.models.reml.likelihood import log_volume
from betahat.present.grid import Grid
from betahat.present.numbers import number
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler

_MOST_SAVED_TIMES = 100
_MOST_TIMES = 5000
_MOST_SHOWN_VISITS = 12
_MANY_PARAMETERS, _DF_FOR_EACH = 3, 4
"""With so many covariance parameters and fewer df for each, standard errors that take them as known are too small."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlsFit(LinearFit):
    """A fit by generalised least squares. Sums of squares, R² and `diagnose` are those of the whitened rows."""

    method: str
    """Whether the covariance was estimated by "reml" or by "ml"."""
    cov: Structure | Combined | None
    """The structure given, or None for a known matrix."""
    _params: dict[str, float]
    _estimated: int
    _loglik: float
    _whitening: Whitening | None
    _unit_variances: bool
    _sigma_df: float | None = None
    _sigma_power: float = 1.0
    """Where the covariance was estimated, the estimate of σ² varies as a χ² on those df to this power."""
    _log_variance_errors: LogVarianceErrors | None = None
    _over_time: OverTime | None = None
    """In a saved fit, what `cov_matrix` needs of the rows."""

    @property
    def cov_params(self) -> dict[str, float]:
        """The covariance's parameters, such as "rho" or "power"."""
        return dict(self._params)

    @property
    def cov_matrix(self) -> pd.DataFrame:
        """σ²Σ for one group, over every level of `time` in order.

        A variance structure on another column than `time` is at its reference: the first group, or the value 1.
        """
        known = self._over_time or over_time(self.cov, self._params, self.design, _MOST_TIMES)
        if known is None:
            self.refuse("cov_matrix", f"a correlation within groups, over at most {_MOST_TIMES:,} times")
        columns = dict(zip(known.labels, self.sigma2 * known.matrix, strict=True))
        return result_table(columns, label_index(tuple(known.labels), known.name), "Covariance of a group's errors")

    def save(self, path: Any) -> None:
        """Write the fit to the JSON file `path`, without any rows of the data. `betahat.load` reads it."""
        known = self._over_time
        # The times of a single series would be its rows, so `cov_matrix` is kept only for groups.
        if self.design.has_rows and getattr(self.cov and parts_of(self.cov)[0], "group", None):
            known = over_time(self.cov, self._params, self.design, _MOST_SAVED_TIMES)
        LinearFit.save(replace(self, _over_time=known), path)

    def sigma2_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The interval of σ² at this `level`, which allows for the covariance's estimated parameters."""
        if self._sigma_df is None:
            return super().sigma2_interval(level)
        check_probability("level", level)
        with np.errstate(over="ignore", divide="ignore"):
            high, low = (self._sigma_df / np.array(chi_square_limits(self._sigma_df, level))) ** self._sigma_power
        return self.sigma2 * float(low), self.sigma2 * float(high)

    def test_sigma2(self, value: float, alternative: str = "two-sided") -> Test:
        """The χ² test of σ² = `value` against the `alternative`, which agrees with `sigma2_interval`."""
        test = super().test_sigma2(value, alternative)
        if self._sigma_df is None:
            return test
        with np.errstate(over="ignore"):
            ratio = float(np.power(self.sigma2 / value, 1 / self._sigma_power))
        return Test.chi_square(self._sigma_df * ratio, self._sigma_df, alternative)

    @property
    def loglik(self) -> float:
        """Under REML the restricted likelihood, as in nlme: comparable only between fits with the same terms."""
        return self._loglik

    @property
    def _log_weights(self) -> float:
        """Recovered from the likelihood, since a saved fit does not hold the errors' covariance."""
        return 2 * (self._loglik - profiled_loglik(self.solved, self.estimates, 0, self.method))

    @property
    def parameter_count(self) -> int:
        return self.rank + 1 + self._estimated

    @property
    def bic(self) -> float:
        """As in nlme, REML counts n - r observations."""
        count = max(self.df_resid, 1) if self.method == "reml" else self.nobs
        return -2 * self.loglik + math.log(count) * self.parameter_count

    def _transform(self) -> Whitening:
        self.design.source  # noqa: B018 (raises for a saved fit)
        assert self._whitening is not None
        return self._whitening

    def precision_times(self, values: Array) -> Array:
        return self._transform().transposed(self._transform().apply(values))

    def _whitened(self, values: Array) -> Array:
        return self._transform().apply(values)

    def deletion(self) -> Deletion:
        from betahat.diagnostics.influence import Deletion

        whitening = self._transform()
        if isinstance(whitening, Scaling):
            return super().deletion()
        return Deletion.of_correlated(self.solved, self.design, self.precision_times, whitening.precisions())

    def resampler(self) -> Resampler:
        resampler = super().resampler()
        if not isinstance(self._transform(), Scaling):
            resampler.dependent_rows = True
        return resampler

    def _varying(self) -> list[Varying]:
        """The parts of the structure that make the rows' variances differ."""
        parts = parts_of(self.cov) if self.cov else ()
        return [part for part in parts if isinstance(part, Varying)]

    def common_sigma(self) -> float | None:
        return super().common_sigma() if self._unit_variances and not self._varying() else None

    def new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        """A new row's error is taken to be independent of the fitted rows'."""
        parts = self._varying()
        if not parts and weights is None and not self._unit_variances:
            raise DataError(
                "A prediction interval needs the new rows' variances on the scale of cov. "
                "Give their inverses as weights=."
            )
        plain, source = super().new_error(source, weights)
        usual = 2 * self._sigma_power**2 / (self._sigma_df or math.nan)
        return structured_error(plain, parts, self._params, self._log_variance_errors, usual), source

    @property
    def model_name(self) -> str:
        return "Generalised least squares"

    def describe(self) -> Description:
        described, errors = super().describe(), "known covariance matrix"
        if self.cov is not None:
            parts = [part for part in parts_of(self.cov) if part is not None]
            names = " with ".join(f"{type(part).__name__}({', '.join(part.columns)})" for part in parts)
            shown = self._params
            if isinstance(parts[0], Unstructured):
                known = self._over_time or over_time(parts[0], self._params, self.design, _MOST_TIMES)
                assert known is not None
                shown = dict(list(shown.items())[len(known.labels) * (len(known.labels) + 1) // 2 :])
                described.tables.append(_visit_grid(known, self.sigma))
            values = listing(f"{name} = {number(value)}" for name, value in shown.items())
            errors = (
                f"{names}{', ' * bool(values)}{values} ({f'by {self.method.upper()}' if self._estimated else 'given'})"
            )
        described.facts.append(f"Errors: {errors}")
        if self._estimated >= _MANY_PARAMETERS and self.covariance_kind == LABELS["satterthwaite"]:
            dfs = self.coef_columns()["df"]
            if (fewest := dfs.min(initial=math.inf, where=dfs > 0)) < _DF_FOR_EACH * self._estimated:
                described.notes.append(
                    f"With {self._estimated} covariance parameters and as few as {fewest:.0f} df, the tests can reject "
                    'too often. df="kenward-roger" allows for the error in those parameters.'
                )
        return described


def profiled_loglik(solved: LeastSquares, estimates: Estimates, log_det: float, method: str) -> float:
    """The log-likelihood from least squares on the whitened rows, given log det Σ.

    The restricted one is that of n - r rows, less half the logarithm of det X'Σ⁻¹X.
    """
    if method == "ml" or not solved.residual_norm:
        return solved.loglik(-log_det)
    constant = solved.df * (math.log(2 * math.pi) + 1 + 2 * math.log(solved.sigma))
    return -log_volume(estimates) - (log_det + constant) / 2


def _visit_grid(known: OverTime, sigma: float) -> Grid:
    """Each visit's standard deviation, and its correlations with the earlier ones."""
    spreads = np.sqrt(known.matrix.diagonal())
    columns = {"sd": [number(sigma * spread) for spread in spreads]}
    if len(spreads) <= _MOST_SHOWN_VISITS:
        rows = enumerate(known.matrix / np.outer(spreads, spreads))
        columns["correlations"] = [" ".join(f"{value:5.2f}" for value in row[:j]) for j, row in rows]
    return Grid(known.name, known.labels, columns, words=("correlations",))
