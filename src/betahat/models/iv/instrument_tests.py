"""Tests of an IV fit's instruments. Each is a test in some regression within the reduced form."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError
from betahat.inference.covariance import Covariance, Wald
from betahat.inference.distributions import Test
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.cr1 import cluster_sums
from betahat.inference.sandwich.hc import heteroskedastic
from betahat.inference.sandwich.robust import CLUSTER_KINDS, HC_KINDS, Request, robust_covariance
from betahat.inference.sandwich.sums import meat_of
from betahat.linalg.least_squares import length
from betahat.models.iv.anderson_rubin import AndersonRubin
from betahat.models.iv.estimation import residual_sigma
from betahat.models.iv.reduced_form import ReducedForm


def _span_and_rest(columns: Array) -> tuple[Array, Array]:
    """Orthonormal bases of the span of independent columns, and of its complement."""
    basis = np.linalg.qr(columns, "complete")[0]
    return basis[:, : columns.shape[1]], basis[:, columns.shape[1] :]


@dataclass(frozen=True)
class SavedTests:
    """What a saved fit keeps of the tests, whose robust forms take passes over the rows."""

    weak: tuple[Test, ...]
    wu_hausman: Test
    sargan: Test
    anderson_rubin: AndersonRubin | None


@dataclass(frozen=True)
class InstrumentTests:
    """The tests under one covariance. Each is worked out when it is first asked for."""

    names: tuple[str, ...]
    """The endogenous columns that are not aliased."""
    coordinates: Array
    """Of these columns, in the user's units, and of the response, beyond the controls': see `reduced_form`."""
    residual: Array
    """The same of the fit's residuals."""
    instruments: int
    df: int
    """The residual degrees of freedom of the first stages."""
    is_robust: bool = False
    form: ReducedForm | None = None
    request: Request | None = None
    """The checked arguments of `robust()`. A saved fit has neither these nor the `form`, but `saved`."""
    saved: SavedTests | None = None

    def under(self, request: Request) -> InstrumentTests:
        """The robust forms of the tests."""
        return replace(self, is_robust=True, request=request, saved=None)

    def with_results(self) -> InstrumentTests:
        """The same with every test worked out, for saving."""
        return replace(self, saved=SavedTests(self.weak, self.wu_hausman, self.sargan, self.anderson_rubin))

    def _covariance(self, basis: Array, residual: Array) -> Covariance:
        """That of the regression on the controls and on `basis` which leaves `residual`."""
        df = self.df + self.instruments - basis.shape[1]
        classical = Covariance(residual_sigma(length(residual), df), df)
        if not self.is_robust:
            return classical
        if self.form is None or self.request is None:
            raise DataError("This needs the rows of the data, and a saved fit holds none. Fit the model again.")
        scores = self.form.scores(basis, residual, classical)
        last = np.eye(1, scores.rank, scores.rank - 1)
        return robust_covariance(lambda: scores, self.request, last, self.form.design)

    def _directions(self, beyond_controls: Array) -> Array:
        """Columns in a regression's coordinates, of which a robust covariance also has the controls'."""
        controls = self.form.controls if self.is_robust and self.form else 0
        return np.vstack([np.zeros((controls, beyond_controls.shape[1])), beyond_controls])

    def _first_stage_covariance(self, values: Array) -> Covariance:
        """Of the regression, on the controls and the instruments, of the vector with these coordinates."""
        residual = values.copy()
        residual[: self.instruments] = 0
        return self._covariance(np.eye(len(values), self.instruments), residual)

    def _instruments_wald(self, values: Array, covariance: Covariance | None = None) -> Wald:
        covariance = covariance or self._first_stage_covariance(values)
        return covariance.wald_parts(self._directions(np.eye(self.instruments)), values[: self.instruments])

    @cached_property
    def weak(self) -> tuple[Test, ...]:
        """Each column's first-stage F; with several, Sanderson and Windmeijer's (2016), given the other columns."""
        if self.saved:
            return self.saved.weak
        x, count, tests = self.coordinates[:, :-1], self.instruments, []
        x = x / np.abs(x).max(axis=0, initial=0)
        for j in range(len(self.names)):
            others = np.delete(x, j, axis=1)
            wald = self._instruments_wald(x[:, j] - others @ np.linalg.lstsq(others[:count], x[:count, j])[0])
            tests.append(Test.wald(wald.scale * wald.statistic, count - others.shape[1], wald.df))
        return tuple(tests)

    @cached_property
    def _fitted_span(self) -> tuple[Array, Array]:
        """Orthonormal bases, within the instruments' coordinates, of the fitted endogenous columns and of the rest."""
        return _span_and_rest(self.coordinates[: self.instruments, :-1])

    @cached_property
    def wu_hausman(self) -> Test:
        """The test of the first stages' residuals as further regressors, needless if least squares is right."""
        if self.saved:
            return self.saved.wu_hausman
        count, (fitted, _) = self.instruments, self._fitted_span
        residuals = len(self.coordinates) - count - 1
        basis = np.zeros((len(self.coordinates), fitted.shape[1] + residuals))
        basis[:count, : fitted.shape[1]], basis[count:-1, fitted.shape[1] :] = fitted, np.eye(residuals)
        within = basis.T @ self.coordinates
        added = _span_and_rest(within[:, :-1])[1]
        if not residuals:
            return Test.f(math.nan, 0, self.df)
        covariance = self._covariance(basis, self.coordinates[:, -1] - basis @ within[:, -1])
        statistic, df = covariance.wald(self._directions(added), added.T @ within[:, -1])
        return Test.wald(statistic, residuals, df)

    @cached_property
    def sargan(self) -> Test:
        """Sargan's n R² of the residuals on the instruments, or after `robust` Hansen's J."""
        if self.saved:
            return self.saved.sargan
        assert self.form is not None
        form, count, norm = self.form, self.instruments - len(self.names), length(self.residual)
        if not count or not norm or self.df <= 0:
            return Test.chi_square(math.nan, count)
        # Absorbed effects take dimensions from the residuals, which n R² and White's covariance do not count.
        share = (form.nobs - max(form.absorbed - 1, 0)) / form.nobs
        if self.request is None:
            statistic = form.nobs * (length(self.residual[: self.instruments]) / norm) ** 2
            return replace(Test.chi_square(share * statistic, count), statistic=statistic)
        basis = np.zeros((len(self.residual), count))
        basis[: self.instruments] = self._fitted_span[1]
        classical, request = Covariance(norm / math.sqrt(form.nobs), math.inf), self.request
        scores = form.scores(basis, self.residual, replace(classical, df=self.df), with_controls=False)
        if request.kind not in (*HC_KINDS, *CLUSTER_KINDS, None):
            covariance = robust_covariance(lambda: scores, request, np.eye(1, count), form.design)
        elif request.cluster is None:
            covariance = replace(classical, meat=heteroskedastic(scores, "HC0").meat)
        else:
            sums = cluster_sums(scores, Clustering.of(scores.rows, request.cluster))
            if min(part.shape[0] for part in sums) <= count:  # J would be the number of clusters, whatever the data
                return Test.chi_square(math.nan, count)
            covariance, share = replace(classical, meat=meat_of(scores, list(zip(sums, (1, 1, -1), strict=False)))), 1
        statistic, df = covariance.wald(np.eye(count), basis.T @ self.residual)
        return Test.wald(statistic * (share if df == math.inf else 1), count, df)

    def joint_anderson_rubin(self, values: Array) -> Test:
        """The test of the instruments in the regression of y - X `values`."""
        wald = self._instruments_wald(self.coordinates @ np.append(-values, 1))
        return Test.wald(wald.scale * wald.statistic, self.instruments, wald.df)

    @cached_property
    def anderson_rubin(self) -> AndersonRubin | None:
        """The test for every value at once, where there is one endogenous column."""
        if self.saved or len(self.names) != 1:
            return self.saved.anderson_rubin if self.saved else None
        count, (x, y) = self.instruments, self.coordinates.T
        # About this centre the two residuals are uncorrelated, so the covariance's terms do not cancel.
        part = slice(count, None) if x[count:].any() else slice(None)
        size = length(x[part])
        x = x / size
        along = float(x[part] @ y[part])
        spread = length((y - along * x)[part]) or length(y) or 1.0
        y = (y - along * x) / spread
        own, of_x, of_sum = (self._first_stage_covariance(values) for values in (y, x, y + x))
        wald = self._instruments_wald(y + x, of_sum)
        loadings = self._directions(np.eye(count if self.is_robust else 1)).T
        first, last, both = (covariance.matrix(loadings) for covariance in (own, of_x, of_sum))
        covariances = np.array([first, (both - first - last) / 2, last]) * (
            math.nan if math.isnan(wald.statistic) else 1
        )
        effects = np.array([y[:count], x[:count]])
        return AndersonRubin(along / size, spread / size, effects, covariances, wald.scale, wald.df)
