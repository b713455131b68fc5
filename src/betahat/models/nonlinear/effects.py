"""Average marginal effects of a non-linear model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_numbers, level_label
from betahat.data.levels import in_model_order
from betahat.errors import BetahatError, suggestion
from betahat.inference.effects.average import Effects, is_binary
from betahat.inference.effects.changes import Differentiator, constant_column, slope_of
from betahat.inference.effects.groups import GroupSums, group_codes
from betahat.models.equations.differences import first_steps
from betahat.models.nonlinear.mean_function import MeanFunction

_STEP = 1e-3
"""The relative step of a fourth-order central difference, which then has about 11 correct digits."""


def _difference(function: Callable[[Array], Array], point: Array, step: Array) -> Array:
    """The derivative of `function` along `step`, times the step's length."""
    near, far = (function(point + k * step) - function(point - k * step) for k in (1, 2))
    return np.asarray((8 * near - far) / 12)


def _slopes(mean: MeanFunction, name: str, point: Array) -> Array:
    """The exact derivative of each row's mean by a column."""
    columns = {**mean.columns, **dict(zip(mean.names, point, strict=True))}
    return np.broadcast_to(slope_of(Differentiator(columns, {}, name).number(mean.formula.right)), mean.size)


def _at_level(mean: MeanFunction, name: str, level: object, point: Array) -> Array:
    column = constant_column(mean.columns[name], level)
    return replace(mean, columns={**mean.columns, name: column}).with_slopes(point)


@np.errstate(all="ignore")
def curve_effects(
    mean: MeanFunction, point: Array, se: Array, variables: Sequence[str], by: Sequence[Categories]
) -> Effects:
    """The effects of the `variables` at the parameters `point`, within the groups that the factors `by` make.

    The effects are exact. A derivative's gradient in the parameters, which only its standard error needs, comes from
    differences on the scale of their standard errors `se`.
    """
    steps = np.diag(np.where(se > 0, _STEP * np.minimum(se, first_steps(point, 1)), first_steps(point, _STEP)))
    rows: dict[str, tuple[str, Array]] = {}
    for name in variables:
        if name not in mean.columns:
            raise BetahatError(f"The model has no variable {name!r}. {suggestion(str(name), mean.columns)}")
        column = mean.columns[name]
        if isinstance(column, Categories):
            first, *others = in_model_order(column).levels
            start = _at_level(mean, name, first, point)
            rows |= {
                f"{name}[T.{level_label(own)}]": ("level", _at_level(mean, name, own, point) - start) for own in others
            }
        elif is_binary(as_numbers(column, name)):
            rows[name] = "0/1", _at_level(mean, name, 1.0, point) - _at_level(mean, name, 0.0, point)
        else:
            slopes = partial(_slopes, mean, name)
            rows[name] = (
                "derivative",
                np.array([*(_difference(slopes, point, step) / step.sum() for step in steps), slopes(point)]),
            )
    groups, keys, counted = group_codes(by)
    weights = np.ones(mean.size) if counted is None else counted
    sums = np.array([[groups.sums(weights * row)[:, 0] for row in own] for _, own in rows.values()])
    sums = sums.reshape(len(rows), len(point) + 1, groups.count).transpose(2, 0, 1)
    found, means = GroupSums(keys, groups.sums(weights)[:, 0], sums, np.zeros(0)).means()
    return Effects(found, list(rows), [kind for kind, _ in rows.values()], means[..., -1], means[..., :-1])
