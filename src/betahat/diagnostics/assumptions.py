"""Tests of the assumptions behind least squares, and what to do when one fails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.diagnostics import normality, null_draws
from betahat.diagnostics.normality import SHAPIRO_ROWS
from betahat.diagnostics.serial_correlation import EXACT_ROWS, SerialCorrelation
from betahat.diagnostics.variance_tests import VarianceTests
from betahat.errors import listing
from betahat.inference.distributions import Test
from betahat.inference.linear import LeastSquares
from betahat.linalg.cholesky import UNRESOLVED
from betahat.linalg.least_squares import length
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block
from betahat.linalg.triangular import cholesky_skipping, solve_upper_transposed
from betahat.present.caption import Caption
from betahat.present.frame import ResultTable
from betahat.present.summary import Summary, number_grid

Result = Test | tuple[float, float, float] | str
"""A test, its row of the table, or why it does not apply."""
_FEWEST_BEYOND = 20
"""A simulated p-value from fewer draws beyond the statistic has too large a relative error."""
_EQUAL = 1e-10
"""Standardised residuals within this range differ by rounding alone."""
_ORDER = 'Use fit.robust("EWC") or gls(cov=AR1()); if the rows are merely sorted, look for a missing term.'
_SHAPE = "Intervals for single rows suffer most. Try boxcox(), rlm() or fit.bootstrap()."
ADVICE = {
    "breusch_pagan": "the error variance changes with the terms. Use fit.robust(), weights= or gls().",
    "white": "the error variance changes with squares or products of the terms. Use fit.robust().",
    "durbin_watson": f"neighbouring errors are correlated. {_ORDER}",
    "breusch_godfrey": f"each error depends on the one before. {_ORDER}",
    "reset": "the mean is not linear in the terms. Add poly(), ns() or an interaction, or try boxcox().",
    "shapiro_wilk": f"the errors are not normal. {_SHAPE}",
    "jarque_bera": f"the errors are skewed or heavy-tailed. {_SHAPE}",
}
_CONSTANT = 1e-12
"""Fitted values that vary by a smaller share of their size are constant but for rounding."""


class Diagnosis(ResultTable):
    """A table of tests that prints with what each failed one means. `attrs["reasons"]` says why a row is NaN."""

    def summary(self, rows: int | None = None) -> Summary:
        """What `print` shows: the tests, and the advice for those that reject."""
        failed = [f"{name}: {ADVICE[str(name)]}" for name in self.index[self["p_value"] < 0.05]]
        reasons: dict[str, list[str]] = {}
        for name, reason in self.attrs.get("reasons", {}).items():
            reasons.setdefault(reason, []).append(name)
        passed = ["No test rejects at the 5% level."] if self["p_value"].notna().any() else []
        skipped = [f"Not applicable ({', '.join(names)}): {reason}." for reason, names in reasons.items()]
        grid = number_grid("test", list(self.index), {str(name): column.tolist() for name, column in self.items()})
        return Summary(
            self.caption.title,
            grid=grid,
            statistics=failed or passed,
            notes=[*self.attrs.get("notes", ()), *skipped],
        )


def diagnose(solved: LeastSquares, design: Design, whitened: Callable[[Array], Array]) -> Diagnosis:
    """`whitened` takes values on the design's rows to the rows of `solved`."""
    results: dict[str, Result]
    notes = []
    if solved.df < 2 or not solved.residual_norm:
        results = dict.fromkeys(ADVICE, "the fit leaves no residual variation to test")
    else:
        checks = _Checks(solved, design, whitened)
        results = checks.all()
        notes = checks.simulate_p_values(results)
    rows = [_as_row(result) for result in results.values()]
    diagnosis = Diagnosis(rows, pd.Index(list(results), name="test"), ["statistic", "df", "p_value"], dtype=float)
    diagnosis.attrs["reasons"] = {name: result for name, result in results.items() if isinstance(result, str)}
    diagnosis.attrs["notes"] = notes
    diagnosis.caption = Caption("Checks of the model's assumptions", notes=notes, reasons=diagnosis.attrs["reasons"])
    return diagnosis


def _as_row(result: Result) -> tuple[float, float, float]:
    if isinstance(result, Test):
        return result.statistic, result.df[0], result.p_value
    return (math.nan, math.nan, math.nan) if isinstance(result, str) else result


class _Addition(NamedTuple):
    """Columns that might be added to the model."""

    squares: Array
    gram: Array
    """After the model's own columns have been regressed out."""
    cross: Array
    """With the residuals."""

    def explained(self) -> tuple[float, int]:
        """The residuals' sum of squares that they would account for, and the rank they would add."""
        triangle, kept = cholesky_skipping(self.gram, np.sqrt(self.squares) / UNRESOLVED)
        effects = solve_upper_transposed(triangle[:, kept], self.cross[kept])
        return float(effects @ effects), len(effects)


class _Checks:
    """`errors` are the whitened residuals, in units of sigma."""

    def __init__(self, solved: LeastSquares, design: Design, whitened: Callable[[Array], Array]) -> None:
        self.solved, self.design, self.whitened = solved, design.loaded(), whitened
        own = solved.rows is design
        self.rows = self.design if own else solved.rows
        reader = design.schema.reader
        self.plain = own and reader.weights is None

        def per_row(block: Block) -> Array:
            residuals = solved.residuals(block)
            # Under GLS the weights are part of the whitening.
            weights = block.weights_per_copy() if own else None
            further = [values for values in (weights, block.freq) if values is not None]
            return np.array([residuals, block.with_offset(block.target - residuals), *further])

        self.errors, self.fitted, *further = self.design.collect(per_row)
        self.freq = further.pop() if reader.freq is not None else None
        self.spreads = np.sqrt(further.pop()) if further else None
        self.residual_size = length(self.errors) / math.sqrt(len(self.errors))
        self.errors = self._standardised(self.errors[None])[0] / solved.sigma
        self.variance = VarianceTests(self.design, solved.factor if self.plain else None, self.errors**2, self.freq)
        self.serial = SerialCorrelation(self.rows, solved.root)

    def _standardised(self, values: Array) -> Array:
        return self.whitened(values) if self.spreads is None else values * self.spreads

    def _counted(self, values: Array) -> Array:
        return values if self.freq is None else values * self.freq

    def _coordinates(self, values: Array) -> Array:
        """The fitted part of k x n standardised values, in the fit's orthonormal basis."""
        return np.asarray(
            self.solved.root.T @ self.rows.cross(values if self.spreads is None else values * self.spreads)
        )

    def _residuals_of(self, values: Array) -> Array:
        fitted = self.rows.times(self.solved.root @ self._coordinates(values))
        return np.asarray(values - (fitted if self.spreads is None else fitted * self.spreads))

    def _additions(self) -> tuple[_Addition, _Addition]:
        """The lagged residuals, and the powers of the fitted values, which share a pass over the rows."""
        columns = np.empty((3, len(self.errors)))
        columns[0, 0], columns[0, 1:] = 0, self.errors[:-1]
        fitted = self.fitted - self.fitted.mean() if self.solved.centred else self.fitted.copy()
        size = max(fitted.max(), -fitted.min())
        fitted *= 1 / size if size > _CONSTANT * (abs(self.fitted[0]) + self.residual_size) else 0
        np.multiply(fitted, fitted, out=columns[1])
        np.multiply(fitted, columns[1], out=columns[2])
        if not self.plain:
            columns[1:] = self._standardised(columns[1:])
        counted = self._counted(columns)
        along = self._coordinates(counted)
        gram, cross = cross_product(columns, self.freq), counted @ self.errors
        left = gram - along.T @ along
        lag, powers = (_Addition(gram.diagonal()[own], left[own, own], cross[own]) for own in (slice(1), slice(1, 3)))
        return lag, powers

    def all(self) -> dict[str, Result]:
        lag, powers = self._additions()
        unordered = "" if self.freq is None else "rows with frequencies have no order"
        return {
            "breusch_pagan": self.variance.breusch_pagan(),
            "white": self.variance.white(),
            "durbin_watson": unordered or self.durbin_watson(),
            "breusch_godfrey": unordered or self.breusch_godfrey(lag),
            "reset": self.reset(powers),
            "shapiro_wilk": self.shapiro_wilk(),
            "jarque_bera": self.jarque_bera(),
        }

    def simulate_p_values(self, results: dict[str, Result]) -> list[str]:
        """Replace p-values in `results` where the design is too small or crowded for their laws; give notes on it."""
        n = len(self.errors)
        if self.freq is not None or not (reps := null_draws.draws_needed(n, self.solved.rank)):
            return []
        applicable = [name for name, result in results.items() if not isinstance(result, str)]
        statistics: dict[str, Callable[[Array], Array]] = {
            "breusch_pagan": self.variance.statistic_of("breusch_pagan"),
            "shapiro_wilk": normality.shapiro_wilk_gap,
            "jarque_bera": normality.jarque_bera,
        }
        if n <= EXACT_ROWS:
            statistics["breusch_godfrey"] = self._breusch_godfrey_of
            statistics |= {"white": self.variance.statistic_of("white")} if "white" in applicable else {}
        statistics = {name: statistics[name] for name in applicable if name in statistics}
        replaced = []
        for name, draws in null_draws.simulated(statistics, self._residuals_of, n, reps).items():
            result = results[name]
            statistic, df, _ = _as_row(result)
            p_value = null_draws.p_value(1 - statistic if name == "shapiro_wilk" else statistic, draws)
            if name == "breusch_godfrey":
                if p_value * reps < _FEWEST_BEYOND:
                    continue
            elif null_draws.holds_its_level(
                draws, result.critical_value() if isinstance(result, Test) else normality.shapiro_wilk_critical(n)
            ):
                continue
            else:
                replaced.append(name)
            results[name] = statistic, df, p_value
        note = f"{listing(replaced)}: the textbook p-value fails in this design, so {reps:,} simulated fits give it."
        return [note] if replaced else []

    def durbin_watson(self) -> tuple[float, float, float]:
        steps = np.diff(self.errors)
        statistic = float(steps @ steps / (self.errors @ self.errors))
        return statistic, math.nan, self.serial.durbin_watson(statistic)

    def breusch_godfrey(self, lag: _Addition) -> Result:
        explained, count = lag.explained()
        if not count:
            return "the lagged residuals are a linear function of the terms"
        # The statistic is n ρ² / κ, for the autocorrelation ρ and the share κ of the lags that the terms leave over.
        p_value = self.serial.autocorrelation(float(lag.cross[0]) / self.solved.df)
        return self.solved.nobs * explained / self.solved.df, 1, p_value

    def _breusch_godfrey_of(self, residuals: Array) -> Array:
        lags = np.pad(residuals[:, :-1], ((0, 0), (1, 0)))
        left = np.vecdot(lags, lags) - np.square(self._coordinates(lags)).sum(axis=0)
        return np.asarray(self.solved.nobs * np.vecdot(lags, residuals) ** 2 / (left * np.vecdot(residuals, residuals)))

    def reset(self, powers: _Addition) -> Test | str:
        if not powers.squares.any():
            return "the fitted values are constant"
        explained, count = powers.explained()
        if not count:
            return "the terms already fit any curve through the fitted values"
        if (df := self.solved.df - count) < 1:
            return "too few rows are left to test a curve"
        return Test.f(explained / count / (max(self.solved.df - explained, 1e-300) / df), count, df)

    def shapiro_wilk(self) -> tuple[float, float, float] | str:
        if not 3 <= self.solved.nobs <= SHAPIRO_ROWS:
            return f"its p-value is known for 3 to {SHAPIRO_ROWS:,} rows; see jarque_bera"
        if np.ptp(self.errors) < _EQUAL:
            return "all residuals are equal"
        from scipy.stats import shapiro

        result = shapiro(self.errors if self.freq is None else np.repeat(self.errors, self.freq.astype(np.intp)))
        return result.statistic, math.nan, result.pvalue

    def jarque_bera(self) -> Test | str:
        if np.ptp(self.errors) < _EQUAL:
            return "all residuals are equal"
        return Test.chi_square(normality.jarque_bera(self.errors[None], self.freq)[0], 2)
