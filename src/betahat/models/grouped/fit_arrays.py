"""The results of many least-squares fits with the same columns, without the fits themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.schema import Schema
from betahat.errors import BetahatError
from betahat.inference.functions import Columns, tested_columns
from betahat.inference.linear import normal_loglik
from betahat.linalg.least_squares import length
from betahat.linalg.rows import Block
from betahat.models.grouped.solver import Solved
from betahat.models.linear.fit import LinearFit
from betahat.runtime.progress import progress

_SAME_FIT = 1e-7
"""A fit made again differs from the batched one by less than this share of the response's spread."""
_SAME_COEFFICIENT = 1e-9
"""And by less than this share of a coefficient, which matters for a large intercept."""


@dataclass(frozen=True)
class Options:
    """The arguments of `lm` that every fit of a collection shares."""

    weights: Any
    freq: Any
    restrict: Any
    not_in_dot: tuple[str, ...] = ()


def row_counts(block: Block) -> Array:
    """What each row adds to the number of rows, to nobs, and to the sum of the weights' logarithms."""
    ones, own = np.ones(block.size), block.weights_per_copy()
    copies = ones if block.freq is None else block.freq
    return np.array([ones, copies, copies * np.log(1.0 if own is None else own)])


@dataclass
class FitArrays:
    """Each array has a fit on its last axis. `reasons` says, by place, why a fit could not be made."""

    names: tuple[str, ...]
    solved: Solved
    nobs: Array
    log_weights: Array
    centred: Array
    at_boundary: Array
    reasons: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def of(schema: Schema, solved: Solved, counts: Array) -> FitArrays:
        """`counts` are each problem's sums of `row_counts`."""
        nobs, nothing = np.rint(counts[1]).astype(np.int64), np.zeros(counts.shape[1], bool)
        return FitArrays(schema.names, solved, nobs, counts[2], nothing | (schema.layout.constant is not None), nothing)

    @staticmethod
    def blank(schema: Schema, count: int) -> FitArrays:
        """For so many fits, none of which is made yet."""
        return FitArrays.of(schema, Solved.blank(len(schema.names), count), np.zeros((3, count)))

    @staticmethod
    def joined(parts: list[FitArrays]) -> FitArrays:
        """Equally long parts, end to end."""
        if any(part.names != parts[0].names for part in parts):
            raise BetahatError("The responses' missing values leave them different factor levels. Fit each on its own.")

        def arrays(owners: list[Any]) -> dict[str, Any]:
            names = [name for name, value in vars(owners[0]).items() if isinstance(value, np.ndarray)]
            return {name: np.concatenate([getattr(owner, name) for owner in owners], axis=-1) for name in names}

        size, solved = len(parts[0].nobs), Solved(**arrays([part.solved for part in parts]))
        reasons = {i * size + place: reason for i, part in enumerate(parts) for place, reason in part.reasons.items()}
        return FitArrays(parts[0].names, solved, reasons=reasons, **arrays(parts))

    def put_many(self, places: Array | slice, solved: Solved, counts: Array) -> None:
        """Store the batched solver's results at these places."""
        self.solved.put(places, solved)
        self.nobs[places], self.log_weights[places] = counts[1].round(), counts[2]

    def completed(self, fit: Callable[[int], LinearFit]) -> FitArrays:
        """Fit singly whatever the batched solver could not vouch for."""
        if not (places := (~self.solved.sound).nonzero()[0].tolist()):
            return self
        with progress("Fitting") as report:
            for done, place in enumerate(places):
                try:
                    self._put(place, fit(place))
                except BetahatError as error:
                    self.solved.put(slice(place, place + 1), Solved.blank(len(self.names), 1))
                    self.nobs[place], self.reasons[place] = 0, str(error)
                report(done / len(places), "")
        return self

    def _put(self, place: int, fit: LinearFit) -> None:
        single, estimates = fit.solved, fit.estimates
        explained: Any = length(single.explained())
        if single.restriction is not None and single.total_norm:
            # Negative where the restricted fit is worse than the mean alone.
            explained = np.copysign(np.sqrt(abs(single.r2)), single.r2) * single.total_norm
        scalars: Any = single.rank, single.residual_norm, explained, single.noise, True
        self.solved.put(place, Solved(fit.coef_array(), estimates.user.spreads, estimates.estimable, *scalars))
        self.nobs[place], self.log_weights[place] = fit.nobs, fit.design.counts.log_weights
        self.centred[place], self.at_boundary[place] = single.centred, bool(fit.active)

    def agrees(self, place: int, fit: LinearFit) -> bool:
        """Whether a fit made later from the rows equals the one here. If not, the rows have changed."""
        solved, coef = self.solved, self.solved.coef[:, place]
        slack = (
            _SAME_FIT * (solved.residual_norm[place] + abs(solved.explained_norm[place])) + 100 * solved.noise[place]
        )
        moved = np.abs(fit.coef_array() - coef) > slack * solved.spreads[:, place] + _SAME_COEFFICIENT * np.abs(coef)
        same_error = abs(fit.solved.residual_norm - solved.residual_norm[place]) <= slack
        return bool(fit.nobs == self.nobs[place] and same_error and not moved.any())

    @cached_property
    def _sigma(self) -> tuple[Array, Array]:
        df = self.nobs - self.solved.rank
        return df, self.solved.residual_norm / np.sqrt(np.where(df > 0, df, np.nan))

    def standard_errors(self) -> Array:
        """Coefficients x fits."""
        return np.asarray(self.solved.spreads * np.where(self.at_boundary, np.nan, self._sigma[1]))

    def columns(self, level: float, alternative: str) -> Columns:
        """The columns of all the estimate tables, end to end."""
        solved, dfs = self.solved, np.where(self.nobs > 0, self._sigma[0], np.nan).repeat(len(self.names))
        parts = solved.coef, self.standard_errors(), solved.spreads * solved.noise, solved.estimable
        coef, se, noise, estimable = (part.T.ravel() for part in parts)
        return tested_columns(coef, se, dfs, noise, estimable, level, alternative)

    @np.errstate(all="ignore")
    def stats(self) -> Columns:
        """The columns of `Fits.stats`."""
        solved, n, (df, sigma) = self.solved, self.nobs, self._sigma
        scale = np.hypot(solved.explained_norm, solved.residual_norm)
        explained = solved.explained_norm / scale * np.abs(solved.explained_norm / scale)
        r2 = explained / (explained + np.square(solved.residual_norm / scale))
        loglik, count = normal_loglik(solved.residual_norm, n, self.log_weights), solved.rank + 1
        return {
            "nobs": n,
            "rank": solved.rank,
            "df_resid": df,
            "sigma": sigma,
            "rss": solved.residual_norm**2,
            "r2": r2,
            "adj_r2": np.where(df > 0, 1 - (1 - r2) * (n - self.centred) / df, np.nan),
            "loglik": loglik,
            "aic": 2 * count - 2 * loglik,
            "bic": np.log(n) * count - 2 * loglik,
        }
