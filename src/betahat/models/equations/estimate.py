"""Estimators defined by the user's own loss or estimating equations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.errors import BetahatError, DataError, listing
from betahat.inference.covariance import Covariance, unit_rows
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.products import cross_product
from betahat.linalg.rows import HeldRows
from betahat.models.base.fit import Fit
from betahat.models.equations.differences import nudged
from betahat.models.equations.minimum import minimise
from betahat.models.equations.objective import Objective
from betahat.models.equations.parameters import named_start, read_bounds
from betahat.models.equations.root import RootFinder
from betahat.models.equations.sandwich_df import SandwichDf

if TYPE_CHECKING:
    from betahat.resampling.draws import Resampler

_ROUNDING = 1e-14
"""Scores are rounding if a change of the parameters by this share changes them by more than their size."""
_NO_DERIVATIVE = "The {} no usable derivative at the estimate, so there is no sandwich covariance. Use bootstrap()."


@dataclass(frozen=True)
class UserFunction:
    """Calls the user's function, checks the shape of its answer, and can pick its `rows` for the bootstrap."""

    function: Callable[[Array, Any], Any]
    data: Any
    name: str
    columns: int | None
    shape: tuple[int, ...] | None = None
    rows: Array | None = None

    def __call__(self, theta: Array) -> Array:
        values = self._conformed(self.function(theta.copy(), self.data))
        return values if self.rows is None else values[self.rows]

    def _conformed(self, answer: Any) -> Array:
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
            raise self._wrong_shape(values.shape)
        if self.shape is not None and self.shape != values.shape:
            raise DataError(
                f"{self.name} returned {self.shape[0]:,} rows at first and {len(values):,} later. "
                "Return a row for every observation, with 0 for those that should not count."
            )
        return values

    def _wrong_shape(self, shape: tuple[int, ...]) -> DataError:
        wanted = "n: one loss for each observation"
        if self.columns:
            wanted = f"n x {self.columns}: a row for each observation and a column for each parameter"
        remedy = "Do not sum or average over the observations."
        if len(shape) == 2 and shape[0] > 1:
            remedy = "Transpose it." if shape[0] == self.columns else "Check its columns, and the length of start."
        return DataError(f"{self.name} returned shape {shape}, and it must be {wanted}. {remedy}")

    def checked(self, start: Array) -> tuple[UserFunction, Array]:
        """The function held to the number of rows that it gives at `start`, and its values there."""
        if not callable(self.function):
            raise BetahatError(f"{self.name} must be a function of (theta, data), as in lambda theta, data: ...")
        values = self(start)
        if not (finite := np.isfinite(values)).all():
            row = int(np.argwhere(~finite)[0, 0])
            raise DataError(
                f"{self.name} is NaN or infinite in row {row} at the starting values. "
                "Remove rows with missing values, or start where the function is defined."
            )
        return UserFunction(self.function, self.data, self.name, self.columns, values.shape), values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EquationFit(Fit):
    """An M- or Z-estimate with its sandwich covariance A⁻¹BA⁻ᵀ / n."""

    iterations: int
    """The number of steps that the search took."""
    objective: float | None
    """The mean loss of an M-estimate."""
    _function: UserFunction
    _bounds: tuple[Array, Array] | None
    _influence: Array | None = None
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

    def scores(self) -> Scores:
        if self._influence is None:
            raise BetahatError(self.notes[0])
        # In orthonormal coordinates, the rows' own spread stands for the leverage that a design would give.
        squares, axes = np.linalg.eigh(self._influence @ self._influence.T)
        lengths = np.sqrt(np.maximum(squares, EPS * (squares[-1] or 1.0)))
        return Scores(
            self._rows((axes / lengths).T @ self._influence),
            lambda block: (block.target, None),
            np.eye(len(axes)),
            Covariance(1, math.inf),
            self.nobs,
            no_leverage="estimating equations do not define",
            inverse_jacobian=axes * lengths,
        )

    def robust(self, kind: str | None = None, cluster: Any = None, lags: int | None = None, **options: Any) -> Self:
        """The same fit with another sandwich covariance. With nothing named, it keeps its own.

        Parameters
        ----------
        kind, cluster, lags
            As in `Fit.robust`.
        **options
            `time`, `group` and `strata`, as in `Fit.robust`.
        """
        if self.covariance_kind == "sandwich" and all(
            value is None for value in (kind, cluster, lags, *options.values())
        ):
            return self
        return super().robust(kind, cluster, lags, **options)

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import Resampler

        if self._at_bounds:
            raise BetahatError(self.notes[0])
        function, start, names = self._function, self.estimates.user.coef, self.estimates.names

        def refit(rows: Array) -> Array:
            resampled = replace(function, rows=rows)
            if self._bounds is None:
                return RootFinder(resampled, None, start, names, resampled(start)).solve().point
            return minimise(Objective(resampled, start, *self._bounds), names).point

        return Resampler(self._rows(np.empty((0, self.nobs))), len(names), refit)

    def save(self, path: Any) -> None:
        """Raise an error and leave `path` alone, since a file cannot hold the Python function that defines the fit."""
        raise BetahatError(
            "This fit is defined by a Python function, which a saved file cannot hold. Save its table()."
        )

    @property
    def model_name(self) -> str:
        return "Z-estimate" if self.objective is None else "M-estimate"

    def statistics(self) -> dict[str, float]:
        return {} if self.objective is None else {"mean_loss": self.objective}


def _fit(
    names: tuple[str, ...], point: Array, influence: Array | None, note: str, count: int, **fields: Any
) -> EquationFit:
    """`influence` is k x n: each row's part in the estimate's error. The `note` tells why there is none."""
    if influence is None:
        root, covariance = np.eye(len(names)), Covariance(math.nan, math.inf, "none")
    else:
        spreads = row_norms(influence)
        influence = unit_rows(influence, spreads)
        root, rule = np.diag(spreads), SandwichDf(influence)
        covariance = Covariance(1, count - 1, "sandwich", cross_product(influence), df_rule=rule)
    return EquationFit(
        estimates=Estimates.plain(names, point, root, covariance),
        nobs=count,
        df_resid=count - len(names),
        _influence=influence,
        notes=(note,) if influence is None else (),
        **fields,
    )


def z_estimate(
    psi: Callable[[Array, Any], Any],
    start: Any,
    data: Any = None,
    *,
    jacobian: Callable[[Array, Any], Any] | None = None,
) -> EquationFit:
    """Solve the estimating equations mean `psi(theta, data)` = 0, with the sandwich covariance.

    Parameters
    ----------
    psi
        A function of a float array and `data`. It gives an n x k array: a row for each observation and a column for
        each parameter.
    start
        The first values, as a list, or as a dict that names the parameters.
    data
        Anything. It is handed to `psi` untouched.
    jacobian
        A function like `psi` that gives the mean derivative, k x k with a row for each equation, or each
        observation's, n x k x k. Without it, derivatives are central differences.

    Examples
    --------
    >>> z_estimate(lambda theta, y: y - theta[0], {"mean": 0}, np.array([1.0, 2, 6])).coef.round(3).tolist()
    [3.0]
    """
    names, values = named_start(start)
    mean_jacobian = None if jacobian is None else partial(_mean_jacobian, jacobian, data)
    with np.errstate(all="ignore"):
        function, first = UserFunction(psi, data, "psi", len(names)).checked(values)
        root, count = RootFinder(function, mean_jacobian, values, names, first).solve(), len(first)
        influence = None if root.inverse is None else _influence(function, root.point, root.inverse / -count)
    note = _NO_DERIVATIVE.format("equations jump, and have")
    fields = {"iterations": root.iterations, "objective": None, "_function": function, "_bounds": None}
    return _fit(names, root.point, influence, note, count, **fields)


def _influence(function: UserFunction, point: Array, gain: Array) -> Array:
    """Each row's part in the estimate's error. Where the fit is exact it is mere rounding, and is taken as 0."""
    influence = gain.dot(function(point).T)
    rounding = gain.dot(function(nudged(point, _ROUNDING)).T)
    rounding -= influence
    # A nudge that moves a row across a jump of ψ shows in few rows, and rounding in most.
    some = slice(None, None, 1 + influence.shape[1] // 1000)
    is_exact = (row_norms(influence) <= row_norms(rounding)) & (np.median(np.abs(rounding[:, some]), axis=1) > 0)
    influence[is_exact] = 0
    return np.asarray(influence)


def _mean_jacobian(jacobian: Callable[[Array, Any], Any], data: Any, theta: Array) -> Array:
    matrix, k = np.array(jacobian(theta.copy(), data), np.float64, ndmin=2), len(theta)
    if matrix.ndim > 3 or matrix.shape[-2:] != (k, k):
        raise DataError(f"jacobian returned shape {matrix.shape}, and it must be {k} x {k}, or n x {k} x {k}.")
    if not np.isfinite(matrix).all():
        raise DataError(f"jacobian is NaN or infinite at theta = {theta}. Correct it, or leave it out.")
    return matrix.mean(axis=0) if matrix.ndim == 3 else matrix


def m_estimate(loss: Callable[[Array, Any], Any], start: Any, data: Any = None, *, bounds: Any = None) -> EquationFit:
    """Minimise the mean of `loss(theta, data)`, with the sandwich covariance.

    Parameters
    ----------
    loss
        A function of a float array and `data`. It gives n losses, one for each observation.
    start
        The first values, as a list, or as a dict that names the parameters.
    data
        Anything. It is handed to `loss` untouched.
    bounds
        A `(low, high)` pair for each parameter, or a dict of pairs for some. None is no limit.

    Examples
    --------
    >>> m_estimate(lambda theta, y: (y - theta[0]) ** 2, {"mean": 0}, np.array([1.0, 2, 6])).coef.round(3).tolist()
    [3.0]
    """
    names, values = named_start(start)
    low, high = read_bounds(bounds, names)
    values = np.clip(values, low, high)
    with np.errstate(all="ignore"):
        function, first = UserFunction(loss, data, "loss", None).checked(values)
        found = minimise(Objective(function, values, low, high), names)
    note = _NO_DERIVATIVE.format("loss has kinks, and")
    if held := [names[j] for j in np.flatnonzero((found.point == low) | (found.point == high))]:
        note = (
            f"The estimate lies on the bound of {listing(held)}. "
            "Neither sandwich nor bootstrap standard errors are valid there."
        )
    fields = {"iterations": found.iterations, "objective": found.value, "_function": function, "_bounds": (low, high)}
    return _fit(names, found.point, found.influence, note, len(first), _at_bounds=bool(held), **fields)
