"""Estimators defined by the user's own loss or estimating equations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.errors import BetahatError, DataError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.scores import Scores
from betahat.linalg.products import cross_product
from betahat.linalg.rows import HeldRows
from betahat.models.fit import Fit
from betahat.solvers.minimum import Objective
from betahat.solvers.root import Equations

if TYPE_CHECKING:
    from betahat.resampling.draws import Resampler

_NO_DERIVATIVE = "The {} no usable derivative at the estimate, so there is no sandwich covariance. Use bootstrap()."


@dataclass(frozen=True)
class UserFunction:
    """Calls the user's function, checks the shape of its answer, and can weigh its rows for the bootstrap."""

    function: Callable[[Array, Any], Any]
    data: Any
    name: str
    columns: int | None
    rows: Array | None = None

    def __call__(self, theta: Array) -> Array:
        answer = self.function(theta.copy(), self.data)
        try:
            values = np.asarray(answer, np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{self.name} returned a {type(answer).__name__} that is not an array of numbers."
            ) from error
        if values.ndim == 1 and self.columns == 1:
            values = values[:, None]
        elif values.ndim == 2 and self.columns is None and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim == 0 or len(values) < 2 or values.shape[1:] != ((self.columns,) if self.columns else ()):
            wanted = (
                f"n x {self.columns}: a row for each observation and a column for each parameter"
                if self.columns
                else "n: one loss for each observation"
            )
            hint = (
                "Transpose it."
                if values.ndim == 2 and len(values) == self.columns
                else "Do not sum or average over the observations."
            )
            raise DataError(f"{self.name} returned shape {values.shape}, and it must be {wanted}. {hint}")
        return values if self.rows is None else values[self.rows]

    def checked(self, start: Array) -> int:
        """The number of rows."""
        values = self(start)
        if not (finite := np.isfinite(values)).all():
            row = int(np.argwhere(~finite)[0, 0])
            raise DataError(
                f"{self.name} is NaN or infinite in row {row} at the starting values. "
                "Remove rows with missing values, or start where the function is defined."
            )
        return len(values)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EquationFit(Fit):
    iterations: int
    objective: float | None
    """The mean loss of an M-estimate."""
    _function: UserFunction
    _bounds: tuple[Array, Array] | None
    _influence: Array | None = field(default=None)
    """Each row's part in the estimate's error, in units of its standard error: k x n."""
    _at_bounds: bool = False

    def _rows(self, values: Array) -> HeldRows:
        data, table = self._function.data, Table.of({}, self.nobs)
        if isinstance(data, Mapping) or hasattr(data, "columns"):
            try:
                source = open_source(data)
            except DataError:  # the data are the user's own affair; only named clusters need them to be a table
                source = table
            table = source if isinstance(source, Table) and source.size == self.nobs else table
        return HeldRows.of(values, np.ones(self.nobs), table=table)

    def _scores(self) -> Scores:
        if self._influence is None:
            raise BetahatError(self._notes[0])
        rows, identity = self._rows(self._influence), np.eye(len(self._influence))
        return Scores(
            rows,
            lambda block: (block.target, None),
            identity,
            Covariance(1, math.inf),
            self.nobs,
            1,
            "estimating equations do not define",
        )

    def robust(self, kind: str | None = None, cluster: Any = None, lags: int | None = None) -> EquationFit:
        """The same fit with a clustered, HC1 or Newey-West sandwich. Its own covariance is HC0."""
        return super().robust("HC0" if kind is None and cluster is None and lags is None else kind, cluster, lags)

    def _resampler(self) -> Resampler:
        from betahat.resampling.draws import Resampler

        if self._at_bounds:
            raise BetahatError(self._notes[0])
        function, start, names = self._function, self._estimates.user.coef, self._estimates.names

        def refit(rows: Array) -> Array:
            resampled = UserFunction(function.function, function.data, function.name, function.columns, rows)
            if self._bounds is None:
                return Equations(resampled, None, start, names, len(rows)).solve().point
            return Objective(resampled, start, *self._bounds, names).minimise().point

        return Resampler(self._rows(np.empty((0, self.nobs))), len(names), refit)

    def _title(self) -> str:
        return "Z-estimate" if self.objective is None else "M-estimate"

    def _statistics(self) -> dict[str, float]:
        return {} if self.objective is None else {"mean_loss": self.objective}


def named_start(start: Any) -> tuple[tuple[str, ...], Array]:
    named = hasattr(start, "keys")
    try:
        values = np.array([start[name] for name in start.keys()] if named else start, np.float64, ndmin=1)  # noqa: SIM118
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise BetahatError(f'start={start!r} must hold a finite number for each parameter, as in {{"a": 1, "b": 0.5}}.')
    return tuple(map(str, start.keys())) if named else tuple(f"theta{j + 1}" for j in range(len(values))), values


def _fit(
    names: tuple[str, ...], point: Array, influence: Array | None, note: str, count: int, **fields: Any
) -> EquationFit:
    """`influence` is k x n: each row's part in the estimate's error."""
    if influence is None:
        estimates = Estimates.plain(names, point, np.eye(len(names)), Covariance(math.nan, math.inf, "none"))
    else:
        spreads = row_norms(influence)
        influence = influence / np.where(spreads > 0, spreads, 1)[:, None]
        estimates = Estimates.plain(
            names, point, np.diag(spreads), Covariance(1, math.inf, "sandwich", cross_product(influence))
        )
    notes = (note,) if influence is None else ()
    return EquationFit(
        _estimates=estimates, nobs=count, df_resid=count - len(names), _influence=influence, _notes=notes, **fields
    )


def z_estimate(
    psi: Callable[[Array, Any], Any],
    start: Any,
    data: Any = None,
    *,
    jacobian: Callable[[Array, Any], Any] | None = None,
) -> EquationFit:
    """Solve mean `psi(theta, data)` = 0, where `psi` gives an n x k array. A dict `start` names the parameters.

    `jacobian(theta, data)` gives the mean derivative, k x k with a row for each equation, or each row's, n x k x k.
    """
    names, values = named_start(start)
    function, size = UserFunction(psi, data, "psi", len(names)), len(names)

    def mean_jacobian(theta: Array) -> Array:
        assert jacobian is not None
        matrix = np.array(jacobian(theta.copy(), data), np.float64, ndmin=2)
        if matrix.ndim > 3 or matrix.shape[-2:] != (size, size) or not np.isfinite(matrix).all():
            raise DataError(
                f"jacobian must return finite numbers of shape {size} x {size}, or n x {size} x {size}; its shape is {matrix.shape}."
            )
        return matrix.mean(axis=0) if matrix.ndim == 3 else matrix

    with np.errstate(all="ignore"):
        count = function.checked(values)
        root = Equations(function, jacobian and mean_jacobian, values, names, count).solve()
    influence = None if root.inverse is None else (root.inverse / -count) @ root.values.T
    note = _NO_DERIVATIVE.format("equations jump, and have")
    return _fit(
        names,
        root.point,
        influence,
        note,
        count,
        iterations=root.iterations,
        objective=None,
        _function=function,
        _bounds=None,
    )


def m_estimate(loss: Callable[[Array, Any], Any], start: Any, data: Any = None, *, bounds: Any = None) -> EquationFit:
    """Minimise the mean of `loss(theta, data)`, a vector of n losses. A dict `start` names the parameters.

    `bounds` has a `(low, high)` pair for each parameter, or for some by name; None is no limit.
    """
    names, values = named_start(start)
    low, high = _read_bounds(bounds, names)
    function, values = UserFunction(loss, data, "loss", None), np.clip(values, low, high)
    with np.errstate(all="ignore"):
        count = function.checked(values)
        found = Objective(function, values, low, high, names).minimise()
    influence = None if found.inverse is None else (found.inverse / -count) @ found.scores
    note = _NO_DERIVATIVE.format("loss has kinks, and")
    if found.at_bounds:
        held = ", ".join(names[j] for j in found.at_bounds)
        note = (
            f"The estimate lies on the bound of {held}. Neither sandwich nor bootstrap standard errors are valid there."
        )
    fields = {
        "iterations": found.iterations,
        "objective": found.value,
        "_bounds": (low, high),
        "_at_bounds": bool(found.at_bounds),
    }
    return _fit(names, found.point, influence, note, count, _function=function, **fields)


def _read_bounds(bounds: Any, names: tuple[str, ...]) -> tuple[Array, Array]:
    if bounds is None or isinstance(bounds, Mapping):
        given = dict(bounds or {})
        bounds = [given.pop(name, (None, None)) for name in names] + list(given.values())
    limits = np.array(bounds, np.float64, ndmin=2)
    if limits.shape != (len(names), 2) or (limits[:, 0] >= limits[:, 1]).any():
        raise BetahatError(f"bounds must hold a pair (low, high) with low < high for each of: {', '.join(names)}.")
    return np.where(np.isnan(limits[:, 0]), -np.inf, limits[:, 0]), np.where(
        np.isnan(limits[:, 1]), np.inf, limits[:, 1]
    )
