"""The Box-Cox transformation of a regression's response."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.design.build import build_design, rebuild_design
from betahat.design.design import Design
from betahat.errors import BetahatError, ConvergenceError, DataError, check_probability
from betahat.inference.distributions import Test
from betahat.inference.linear import hidden_constant
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block
from betahat.linalg.search import minimise_scalar, root_beyond
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.numbers import number
from betahat.present.summary import Summarised, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TERMS = 16
_REACH = 0.75  # of λ log(y / geometric mean) about a centre, where `_TERMS` terms give float64 accuracy
_MOST_CELLS = 40
_SAFE_LOG_POWERS = (-14, 300)  # below, y^λ - 1 loses half its digits; above, its square overflows


class Profile:
    """-2 times the profile log-likelihood of λ, up to a constant.

    One pass regresses the terms of y^λ's Taylor series on the design, which gives the likelihood for a whole cell of λ.
    """

    def __init__(self, design: Design) -> None:
        self.design, self._factor = design, design.factorise()
        self.nobs = design.counts.nobs
        self.label = label = design.plan.response_label

        def logarithms(block: Block) -> list[tuple[Any, ...]]:
            if not block.size:
                return []
            if block.response.min() <= 0:
                row = int((block.response <= 0).argmax())
                raise DataError(
                    f"Box-Cox needs a positive response, and {label} is {block.response[row]:g} in "
                    f"{block.row_name(row)}. Add a constant, as in I({label} + 1), or use glm()."
                )
            logs = np.log(block.response)
            return [(logs.sum() if block.freq is None else logs @ block.freq, logs.min(), logs.max())]

        totals, lows, highs = np.array(design.reduce(logarithms)).T
        self.log_mean = float(totals.sum() / self.nobs)
        if highs.max() == lows.min() or self.nobs <= self._factor.rank + 1:
            raise DataError("The response is constant, or the terms fit any transform of it exactly, so no λ is best.")
        self._spread = float(max(highs.max() - self.log_mean, self.log_mean - lows.min()))
        self.radius = _REACH / self._spread
        self.spans_constant = (
            design.schema.layout.constant is not None
            or hidden_constant(design, self._factor, design.moments) is not None
        )
        self._cells: dict[int, tuple[Array, Array]] = {}

    def _cell(self, cell: int) -> tuple[Array, Array]:
        """The Gram matrix of the series' terms, before and after the design is regressed out."""
        if cell not in self._cells:
            centre, log_mean, spread, factor = 2 * _REACH * cell, self.log_mean, self._spread, self._factor
            rotate = factor.growth > MILD_GROWTH

            def products(block: Block) -> tuple[Array, Array]:
                u = (np.log(block.response) - log_mean) / spread
                terms = np.empty((_TERMS + 2, block.size))
                terms[0], terms[1] = 1, np.expm1(centre * u)
                np.multiply(terms[1] + 1, u, out=terms[2])
                for k in range(3, len(terms)):
                    np.multiply(terms[k - 1], u, out=terms[k])
                weighted = block.weighted(terms)
                cross = np.dot(block.x.times(factor.root), weighted.T) if rotate else block.x.cross(weighted)
                return cross_product(terms, block.weights), cross

            gram, cross = self.design.reduce(products)
            along = cross if rotate else factor.root.T @ cross
            self._cells[cell] = gram, gram - along.T @ along
        return self._cells[cell]

    @np.errstate(all="ignore")
    def __call__(self, lmbda: float) -> float:
        cell = round(lmbda / (2 * self.radius))
        gram, left = self._cell(cell)
        x = lmbda * self._spread
        step, orders = x - 2 * _REACH * cell, np.arange(1, _TERMS + 1)
        series = step ** (orders - 1) / special.factorial(orders)
        # Without a constant among the columns, the -1 in (y^λ - 1) / λ matters.
        level = 0.0 if self.spans_constant else self.log_mean / self._spread * special.exprel(-lmbda * self.log_mean)
        weights = np.concatenate([[level], [1 / x, *(series * step / x)] if cell else [0, *series]])
        value = self.nobs * float(np.log(max(weights @ left @ weights, 1e-15 * (weights @ gram @ weights))))
        return value if math.isfinite(value) else math.inf

    def minimum(self) -> float:
        """Walk from cell to cell until the minimum lies inside one."""
        visited, cell = set(), 0
        while abs(cell) <= _MOST_CELLS:
            centre, inside = 2 * self.radius * cell, self.radius * (1 - 1e-9)
            grid = centre + inside * np.linspace(-0.75, 0.75, 7)
            best = minimise_scalar(self, grid.tolist(), centre - inside, centre + inside)
            visited.add(cell)
            cell += 1 if best > centre else -1
            if abs(best - centre) < inside * (1 - 1e-5) or cell in visited:
                return best
        raise ConvergenceError(
            "The likelihood keeps rising as λ grows without bound. Give lmbda=, or check the response for outliers."
        )

    def limit(self, best: float, side: int, drop: float) -> float:
        floor = self(best) + drop
        end = side * (2 * _MOST_CELLS + 1) * self.radius
        step = side * self.radius / math.sqrt(self.nobs)
        found = root_beyond(lambda x: min(self(x) - floor, 1e300), best, step, end, 1e-12 * self.radius)
        return side * math.inf if found is None else found


@dataclass(frozen=True, eq=False, repr=False)
class BoxCox(Summarised):
    lmbda: float
    fit: LinearFit
    """The regression of (y^λ - 1) / λ, or of log y at λ = 0. Its inference takes λ as known."""
    _best: float
    _profile: Profile
    _unit: float
    """What the response was divided by."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The profile-likelihood interval of λ."""
        check_probability("level", level)
        drop = float(special.chdtri(1, 1 - level))
        return self._profile.limit(self._best, -1, drop), self._profile.limit(self._best, 1, drop)

    def test(self, value: float) -> Test:
        """The likelihood-ratio test of λ = value: 0 is the logarithm, and 1 no transform."""
        _check_power("value", value)
        return Test.chi_square(max(self._profile(value) - self._profile(self._best), 0), 1)

    def predict(self, new: Any = None, interval: str | None = None, level: float = 0.95, weights: Any = None) -> Any:
        """The median response on its original scale, not the mean; with `interval`, a table."""
        found = self.fit.predict(new, interval, level, weights)
        with np.errstate(all="ignore"):
            # Past the end of the transform's range, the response is 0 or infinite.
            medians = np.exp(np.log1p(np.maximum(self.lmbda * found, -1)) / self.lmbda if self.lmbda else found)
            if interval is not None:
                medians["se"] = found["se"] * medians["estimate"] ** (1 - self.lmbda)
            return medians * self._unit

    def save(self, path: Any) -> None:
        """Write `fit`, the regression on the transformed scale."""
        self.fit.save(path)

    def summary(self) -> Summary:
        low, high = self.interval()
        facts = [f"lambda = {number(self._best)}, 95% interval {number(low)} to {number(high)}"]
        facts += [f"Against the logarithm (0): {self.test(0)}", f"Against no transform (1): {self.test(1)}"]
        notes = [f"Fitted: {self.fit.formula}", "predict() gives medians on the original scale, not means."]
        return Summary(f"Box-Cox transformation of {self._profile.label}", facts, notes=notes)

    def plot(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """The profile log-likelihood, with the interval."""
        from betahat.present.plots import profile_plot

        low, high = limits = self.interval(level)
        reach = 2 * min(max(high - self._best, self._best - low), 5 * self._profile.radius)
        points = np.linspace(self._best - reach, self._best + reach, 201)
        values = np.array([self._profile(self._best) - self._profile(point) for point in points]) / 2
        return profile_plot(points, values, self._best, limits, -special.chdtri(1, 1 - level) / 2, level, ax)


def _check_power(option: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise BetahatError(f"{option}={value!r} must be a finite number: the power of the response, or 0 for its log.")


def _round_unit(log_mean: float, power: float) -> float:
    """The geometric mean, to as few digits as leave the power of their ratio near 1."""
    roundings = [float(f"{math.exp(log_mean):.{digits}g}") for digits in range(1, 18)]
    return next((unit for unit in roundings if abs(power * (math.log(unit) - log_mean)) < 1), roundings[-1])


def boxcox(
    formula: Any,
    data: Any,
    *,
    lmbda: float | None = None,
    weights: Any = None,
    freq: Any = None,
    intercept: bool = True,
) -> BoxCox:
    """Find the power of a positive response that makes the linear model most likely, and refit with it or `lmbda`."""
    design = build_design(formula, data, weights=weights, freq=freq, intercept=intercept)
    plan = design.plan
    if plan.offsets:
        raise BetahatError("An offset has no meaning before the response's scale is chosen. Make it an ordinary term.")
    if lmbda is not None:
        _check_power("lmbda", lmbda)
    profile = Profile(design)
    best = profile.minimum()
    power, response, unit = best if lmbda is None else float(lmbda), plan.response_text, 1.0
    notes = ["λ was estimated; these standard errors take it as known."] if lmbda is None else []
    if profile.spans_constant and not _SAFE_LOG_POWERS[0] < power * profile.log_mean < _SAFE_LOG_POWERS[1]:
        unit = _round_unit(profile.log_mean, power)
        response = f"({response}) / {unit!r}"
        notes.append(f"The response is divided by {unit!r} first: in its own units, its power would lose its digits.")
    fit = fit_design(rebuild_design(design, plan.formula_text(response=f"boxcox({response}, {power!r})")))
    return BoxCox(power, replace(fit, notes=tuple(notes)), best, profile, unit)
