"""The Box-Cox transformation of a regression's response."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.design.build import build_design, rebuild_design
from betahat.errors import BetahatError, ConvergenceError, check_probability
from betahat.inference.distributions import Test
from betahat.inference.inverses import Fractional, box_cox_steps
from betahat.inference.scales import Scale
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.numbers import number
from betahat.present.summary import Summarised, Summary
from betahat.selection.boxcox_profile import Profile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIE = 1e-6
"""For each row, how far rounding may put -2 log L below its minimum."""
_SAFE_LOG_POWERS = (-14, 300)  # below, y^λ - 1 loses half its digits; above, its square overflows


@dataclass(frozen=True, eq=False, repr=False)
class BoxCox(Summarised):
    """The result of `boxcox`."""

    lmbda: float
    """The estimate of λ, or the one given."""
    fit: LinearFit
    """The regression of (y^λ - 1) / λ, or of log y at λ = 0. Its inference takes λ as known."""
    _profile: Profile
    _unit: float
    """What the response was divided by."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The profile-likelihood interval of λ at this `level`. It spans every peak that is high enough."""
        check_probability("level", level)
        drop = float(special.chdtri(1, 1 - level))
        return self._profile.limit(-1, drop), self._profile.limit(1, drop)

    def test(self, value: float) -> Test:
        """The likelihood-ratio test of λ = `value`. The value 0 is the logarithm, and 1 is no transform."""
        _check_power("value", value)
        statistic = self._profile(value) - self._profile(self._profile.best)
        if statistic < -_TIE * self._profile.nobs:
            raise ConvergenceError(
                f"The likelihood is higher at λ = {value:g} than at the peak found, so there is no estimate to test "
                "against. Check the response for outliers."
            )
        return Test.chi_square(max(statistic, 0), 1)

    def predict(self, new: Any = None, interval: str | None = None, level: float = 0.95, weights: Any = None) -> Any:
        """Predict the response on its original scale. The predictions are medians, not means.

        Parameters
        ----------
        new, interval, level, weights
            As in a fit's `predict`. The limits are transformed back too.
        """
        steps = (*box_cox_steps(self.lmbda), Fractional(self._unit, 0))
        scale = Scale(self._profile.label, steps, "Back-transformed from the Box-Cox scale, which gives medians")
        predictor, source = self.fit.predictor(new, interval, level, weights, None)
        return self.fit.predictions(replace(predictor, scale=scale), source, interval)

    def save(self, path: Any) -> None:
        """Write `fit`, the regression on the transformed scale, to the JSON file `path`."""
        self.fit.save(path)

    def summary(self) -> Summary:
        """What printing shows: the estimate, its interval, and the tests of the logarithm and of no transform."""
        try:
            low, high = self.interval()
            facts = [f"lambda = {number(self._profile.best)}, 95% interval {number(low)} to {number(high)}"]
            facts += [f"Against the logarithm (0): {self.test(0)}", f"Against no transform (1): {self.test(1)}"]
        except ConvergenceError:
            facts = [f"lambda = {number(self.lmbda)} as given; the likelihood has no maximum"]
        formula = self.fit.formula.replace(repr(self.lmbda), f"{self.lmbda:.5g}")
        notes = [f"Fitted: {formula}", "predict() gives medians on the original scale, not means."]
        return Summary(f"Box-Cox transformation of {self._profile.label}", facts, notes=notes)

    def plot(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """Plot the profile log-likelihood of λ, with its interval at `level`, into `ax` or a new figure."""
        from betahat.present.plots import profile_plot

        low, high = limits = self.interval(level)
        reach = 2 * min(max(high - self._profile.best, self._profile.best - low), 5 * self._profile.radius)
        points = np.linspace(self._profile.best - reach, self._profile.best + reach, 201)
        values = np.array([self._profile(self._profile.best) - self._profile(point) for point in points]) / 2
        return profile_plot(points, values, self._profile.best, limits, -special.chdtri(1, 1 - level) / 2, level, ax)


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
    """Find the power of a positive response that makes the linear model most likely (Box and Cox, 1964).

    Parameters
    ----------
    formula, data, weights, freq, intercept
        As in `lm`. The formula may have no offset.
    lmbda
        The power to fit with. By default it is the maximum-likelihood estimate.

    Returns
    -------
    BoxCox
        The power with its interval and tests, and the regression of (y^λ - 1) / λ as `.fit`.

    Examples
    --------
    >>> found = boxcox("y ~ x", {"x": [1, 2, 3, 4, 5, 6], "y": [1.1, 3.9, 9.2, 15.8, 25.3, 35.9]})
    >>> round(found.lmbda, 1)
    0.5
    """
    design = build_design(formula, data, weights=weights, freq=freq, intercept=intercept)
    plan = design.plan
    if plan.offsets:
        raise BetahatError("An offset has no meaning before the response's scale is chosen. Make it an ordinary term.")
    if lmbda is not None:
        _check_power("lmbda", lmbda)
    profile = Profile(design)
    power, response, unit = profile.best if lmbda is None else float(lmbda), plan.response_text, 1.0
    notes = ["λ was estimated; these standard errors take it as known."] if lmbda is None else []
    if profile.spans_constant and not _SAFE_LOG_POWERS[0] < power * profile.log_mean < _SAFE_LOG_POWERS[1]:
        unit = _round_unit(profile.log_mean, power)
        response = f"({response}) / {unit!r}"
        notes.append(f"The response is divided by {unit!r} first: in its own units, its power would lose its digits.")
    fit = fit_design(rebuild_design(design, plan.formula_text(response=f"boxcox({response}, {power!r})")))
    return BoxCox(power, replace(fit, notes=tuple(notes)), profile, unit)
