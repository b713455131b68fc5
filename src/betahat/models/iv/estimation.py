"""The k-class estimator (Theil, 1961), which solves (X - κ M X)'(y - Xβ) = 0 for the residual maker M of [W Z].

Two-stage least squares has κ = 1. For LIML (Anderson and Rubin, 1949), κ is the least ratio, over all β, of the
residual sums of squares of y - Xβ on W and on [W Z].
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.design.instruments import columns_of
from betahat.errors import NotEstimableError, listing
from betahat.formula.parts import IV_FORM
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import length
from betahat.models.iv.reduced_form import ReducedForm

_UNEXPLAINED = 1000 * EPS
"""A part of a column this small, against the terms that cancel in it, is rounding error."""


@dataclass(frozen=True)
class KClass:
    """A k-class estimate, for the structural columns [W X] in the working basis."""

    kappa: float
    coef: Array
    root: Array
    """The coefficients' errors are `root` Q'e, where the orthonormal Q spans W and X - κ M X."""
    meat: Array | None
    """The classical covariance over σ² is root meat root'. None stands for the identity."""
    basis: Array
    """The coordinates, beyond W's, of Q's last columns."""
    residual: Array
    """The coordinates, beyond W's, of y - Xβ."""


def k_class(form: ReducedForm, kept: Array, method: str) -> KClass:
    """The estimate by "2sls" or "liml". `kept` marks the structural columns that are not aliased."""
    layout, first, count = form.design.schema.layout, form.controls, form.instruments
    width = len(columns_of(layout, "exogenous"))
    endogenous, places = columns_of(layout, "endogenous")[kept[width:]], width + np.flatnonzero(kept[width:])
    coordinates = form.coordinates(endogenous)
    along_controls, both = coordinates[:first], coordinates[first:]
    x, y = both[:, :-1], both[:, -1]
    _check_identified(form, endogenous, x[:count])
    kappa = _least_variance_ratio(both, count, form.solution.noise) if method == "liml" else 1.0
    basis, triangle = np.linalg.qr(np.vstack([x[:count], (1 - kappa) * x[count:]]))
    jacobian = triangle if kappa == 1 else basis.T @ x
    try:
        inverse = np.linalg.inv(jacobian)
    except np.linalg.LinAlgError:
        raise NotEstimableError('The LIML estimate is infinite for these data. Use method="2sls".') from None
    slopes = inverse @ (basis.T @ y)
    residual = y - x @ slopes
    if length(residual) <= form.solution.noise + 4 * EPS * np.abs(slopes) @ form.factor.norms[endogenous]:
        residual = np.zeros(len(y))

    of_controls = to_dense(form.factor.root)[:width, :first]
    coef, root = np.zeros(len(kept)), np.zeros((len(kept), first + len(places)))
    coef[:width], coef[places] = of_controls @ (along_controls @ np.append(-slopes, 1)), slopes
    root[:width, :first], root[places, first:] = of_controls, inverse
    root[:width, first:] = -of_controls @ (along_controls[:, :-1] @ inverse)
    meat = None
    if kappa != 1:
        meat, own = np.eye(root.shape[1]), np.linalg.solve(triangle.T, jacobian.T)
        meat[first:, first:] = (own + own.T) / 2
    return KClass(kappa, coef, root, meat, basis, residual)


def _least_variance_ratio(both: Array, instruments: int, noise: float) -> float:
    """1 / (1 - r²), for the smallest canonical correlation r of [X y] with the instruments, given W."""
    if instruments < both.shape[1]:
        return 1.0
    basis, triangle = np.linalg.qr(both)
    if abs(triangle[-1, -1]) <= noise:  # a perfect fit, which every κ gives
        return 1.0
    smallest = np.linalg.svd(basis[:instruments], compute_uv=False)[-1]
    rest = (1 - smallest) * (1 + smallest)
    # Where the instruments explain X and y wholly, κ is infinite and multiplies nothing.
    return float(1 / rest) if rest > _UNEXPLAINED else 1.0


def _check_identified(form: ReducedForm, endogenous: Array, explained: Array) -> None:
    """The rank condition: the instruments must explain a part of each column that they explain of no earlier one."""
    design, names = form.design, [form.design.schema.names[j] for j in endogenous]
    pivots = np.zeros(len(names))
    pivots[: min(explained.shape)] = np.abs(np.linalg.qr(explained).R.diagonal())
    # Rounding in a column reaches the instruments' coordinates through the rows of the root.
    before = to_dense(form.factor.root)[:, : form.controls + form.instruments]
    growth = max(row_norms(before.T * form.factor.norms).max(initial=1), 1)
    lost = np.flatnonzero(pivots <= _UNEXPLAINED * growth * form.factor.norms[endogenous])
    if not len(lost):
        return
    columns, count = columns_of(design.schema.layout, "instrument"), form.instruments
    useless = [design.schema.names[j] for j in columns[~form.factor.kept[columns]]]
    if count < len(names):
        others = "the controls or the absorbed effects" if design.absorbed else "the controls"
        cause = (
            f"the {len(names)} endogenous column{'s' * (len(names) > 1)} ({listing(names)}) "
            f"need{'s' * (len(names) == 1)} as many instruments, and there {'is' if count == 1 else 'are'} {count}"
        )
        if useless:
            cause += f", since {listing(useless)} add{'s' * (len(useless) == 1)} nothing to {others} and the rest"
    else:
        cause = "the instruments explain nothing of it" + " that they do not explain of the others" * bool(lost[0])
    raise NotEstimableError(
        f"The coefficient of {names[lost[0]]!r} is not identified: {cause}. Add an instrument, "
        f"or move what is exogenous before the endogenous part: {IV_FORM}."
    )


def residual_sigma(norm: float, df: float) -> float:
    """The root of RSS / df, from the residuals' length; NaN without degrees of freedom."""
    return norm / math.sqrt(df) if df > 0 else math.nan
