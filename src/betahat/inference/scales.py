"""The scales of a model: their names, and the way back from the linear predictor to the response."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import as_numbers
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.formula.evaluate import Evaluator
from betahat.formula.names import CONSTANTS, column_nodes, is_logical
from betahat.inference.functions import Columns
from betahat.inference.inverses import Elementary, Fractional, Root, Step, Undoing, undo
from betahat.linalg.rows import Block

_SAFE_EXPONENT = 350.0  # the product of two exponentials below it is finite
_MIRRORED = {"less": "greater", "greater": "less"}


class ResponseFamily(Protocol):
    """What the scales need to know of a generalised linear model's family."""

    @property
    def kind(self) -> str:
        """The distribution, such as "binomial", without any "quasi"."""

    @property
    def link_name(self) -> str:
        """The link, such as "logit"."""

    @property
    def link(self) -> Any:
        """Has the functions `inverse`, its derivative `slope`, and `bend`, the derivative of the slope's logarithm."""


@dataclass(frozen=True)
class InverseLink:
    """The step from a linear predictor to the mean."""

    family: ResponseFamily

    @property
    def is_logit(self) -> bool:
        """Whether this is the logistic function, which has quicker formulas."""
        return self.family.link_name == "logit"

    def value(self, v: Array) -> Array:
        # A model's own inverse is NaN outside the link's range, which keeps its iteration inside.
        positive = self.family.link_name in ("sqrt", "inverse_squared")
        return (
            Root(0.5 if self.family.link_name == "sqrt" else -2).value(v) if positive else self.family.link.inverse(v)
        )

    def derivatives(self, v: Array) -> tuple[Any, Any]:
        if self.is_logit:
            # One exponential serves both, which counts where marginal effects take them in every row.
            odds = np.exp(-np.abs(v))
            larger = 1 / (1 + odds)
            slope = odds * larger * larger
            return slope, np.copysign(slope * (1 - odds) * larger, -v)
        slope = self.family.link.slope(v)
        return slope, np.where(slope == 0, 0, slope * self.family.link.bend(v))

    def limit(self, v: Array, estimate: Array) -> Array:
        family = self.family
        limit = Fractional(0, 1, 1, 0).limit(v, estimate) if family.link_name == "inverse" else self.value(v)
        if family.kind == "gaussian":
            return limit
        mean, most = self.value(estimate), 1 if family.kind == "binomial" else math.inf
        # An extrapolated mean can itself lie outside the family's range, and its limits must still enclose it.
        return np.asarray(np.clip(limit, np.where(mean < 0, -np.inf, 0), np.where(mean > most, np.inf, most)))


@dataclass(frozen=True)
class Scale:
    """A scale on which results are shown, with the steps that lead to it from the linear predictor."""

    quantity: str
    """What is shown, such as "the probability of Pain"."""
    steps: tuple[Step, ...] = ()
    note: str = ""
    """A sentence about the scale, for the tables."""

    def inverse(self, linear: Array) -> Array:
        """Values of the linear predictor on this scale."""
        for step in self.steps:
            linear = step.value(linear)
        return linear

    def derivatives(self, linear: Array) -> tuple[Any, Any]:
        """The first and second derivatives of `inverse`, by the chain rule."""
        if not self.steps:
            return np.ones_like(linear), np.zeros_like(linear)
        first, second = self.steps[0].derivatives(linear)
        for before, step in zip(self.steps, self.steps[1:], strict=False):
            linear = before.value(linear)
            slope, curvature = step.derivatives(linear)
            first, second = slope * first, curvature * first * first + slope * second
        return first, second

    def from_base(self, base: Array) -> Callable[[Any], tuple[Array, Array]]:
        """A function that gives `inverse` and its derivative at `base` plus a shift, for use with many shifts."""

        def plain(shift: Any) -> tuple[Array, Array]:
            return self.inverse(base + shift), self.derivatives(base + shift)[0]

        is_logit = len(self.steps) == 1 and isinstance(link := self.steps[0], InverseLink) and link.is_logit
        if not is_logit or not np.abs(base).max(initial=0) < _SAFE_EXPONENT:
            return plain
        base_odds = np.exp(-base)

        def logistic(shift: Any) -> tuple[Array, Array]:
            """A shift that is the same in all rows, as that to another level often is, needs no exponentials."""
            if not np.abs(shift).max() < _SAFE_EXPONENT:
                return plain(shift)
            odds = base_odds * np.exp(-shift)
            mean = np.reciprocal(odds + 1)
            odds *= mean
            odds *= mean
            return mean, odds

        return logistic

    def limit(self, limit: Array, estimate: Array) -> Array:
        """A confidence limit of `estimate` on this scale. One beyond the scale's range is that range's end."""
        for step in self.steps:
            limit, estimate = step.limit(limit, estimate), step.value(estimate)
        return limit

    def applied(self, columns: Columns) -> Columns:
        """Estimates and limits are transformed, standard errors follow the delta method, and tests stay."""
        if not self.steps:
            return columns
        linear = columns["estimate"]
        with np.errstate(all="ignore"):
            first, second = self.limit(columns["lower"], linear), self.limit(columns["upper"], linear)
            return {
                **columns,
                "estimate": self.inverse(linear),
                "se": np.abs(self.derivatives(linear)[0]) * columns["se"],
                "lower": np.minimum(first, second),
                "upper": np.maximum(first, second),
            }


@dataclass(frozen=True)
class Ratio:
    """How a difference on a logarithmic linear scale becomes a ratio: exp(`factor` × difference)."""

    name: str
    """Such as "Odds ratios"."""
    of: str
    factor: float = 1.0

    @property
    def title(self) -> str:
        """Such as "Odds ratios of y"."""
        return f"{self.name} of {self.of}"

    def side(self, alternative: str) -> str:
        """The alternative on the linear scale that is this `alternative` for the ratio."""
        return _MIRRORED.get(alternative, alternative) if self.factor < 0 else alternative

    def applied(self, columns: Columns) -> Columns:
        """An estimate table of differences as one of ratios, each tested against 1."""
        ratios = Scale("", (Fractional(self.factor, 0), Elementary("exp"))).applied(columns)
        return ratios | {"statistic": math.copysign(1, self.factor) * columns["statistic"]}


RATIO_NOTE = "Tests are against 1. They and the limits come from the log scale, and se from the delta method."


@dataclass(frozen=True)
class Scales:
    """The scales of a fit with a linear predictor.

    Parameters
    ----------
    design
        Holds the response and the constants that its transforms have learnt.
    family
        That of a generalised linear model.
    quantiles
        Whether the model is of a quantile, which a monotone transform carries over unchanged.
    """

    design: Design
    family: ResponseFamily | None = None
    quantiles: bool = False

    @property
    def _link(self) -> str:
        return "identity" if self.family is None else self.family.link_name

    @property
    def _is_binomial(self) -> bool:
        return self.family is not None and self.family.kind == "binomial"

    @cached_property
    def _response(self) -> str:
        """The response in words; for a binomial one, what counts as a success."""
        plan, levels = self.design.schema.plan, self.design.schema.levels
        if plan.response_factor is not None and len(levels[-1]) == 2 and not isinstance(levels[-1][1], bool):
            return f"{plan.response_label} = {self.design.schema.labels[-1][1]}"
        return plan.responses[0].label if self._is_binomial and plan.responses else plan.response_label

    @cached_property
    def _undoing(self) -> Undoing | None:
        """None where the response is a proportion or a factor, which has nothing to undo."""
        responses = self.design.schema.plan.responses
        return None if self._is_binomial or not responses else undo(responses[0], self.design.schema.reader.state)

    @property
    def _mean(self) -> str:
        return f"the probability of {self._response}" if self._is_binomial else self._response

    @property
    def linear(self) -> Scale:
        """The scale of the linear predictor, and so of the coefficients."""
        link = self._link
        if link == "identity":
            return Scale(self._mean)
        name = "log-odds" if link == "logit" else link.replace("_", " ")
        of = self._response if link == "logit" else self._mean if self._is_binomial else f"the mean of {self._response}"
        return Scale(f"the {name} of {of}", note=f"On the scale of the {link} link")

    @property
    def fitted(self) -> Scale:
        """The scale of the fitted values: the link is undone, and the response is as the formula writes it."""
        if self.family is None:
            return self.linear
        note = "" if self._link == "identity" else f"Back-transformed from the {self._link} scale"
        return Scale(self._mean, (InverseLink(self.family),), note)

    @property
    def response(self) -> Scale:
        """The scale of the data's own column. It is an error where the response cannot be undone whole."""
        undoing, fitted = self._undoing, self.fitted
        if undoing is None:
            return fitted
        inner = undoing.inner
        if inner.kind != "name" and not is_logical(inner):
            columns = {node.value for node in column_nodes(inner)} - CONSTANTS.keys()
            # The response of a GLM may be a rate, such as I(claims / years).
            if self.family is None or undoing.steps or len(columns) < 2:
                raise inner.error(
                    'scale="response" undoes a response that is a monotone function of one column, and cannot undo '
                    'this. Make it a column of the data, or keep to scale="link".'
                )
        if not undoing.steps:
            return fitted
        origin = self._response if self._link == "identity" else self.linear.quantity
        note = f"Back-transformed from {origin}"
        if self.is_transformed and not self.quantiles:
            geometric = self._link == "identity" and undoing.logged == inner.label and not undoing.odds
            note += ", which gives " + ("geometric means" if geometric else "medians if the errors are symmetric")
        if undoing.even_bases:
            self._require_positive_bases(undoing)
            note += "; an even power is undone by its positive root"
        return Scale(inner.label, (*fitted.steps, *undoing.steps), note)

    def _require_positive_bases(self, undoing: Undoing) -> None:
        """An even power loses the sign, so its root gives back the data only if nothing negative was raised to it."""
        design, name = self.design, undoing.inner.value
        if not design.has_rows or undoing.inner.kind != "name":
            return

        def negatives(block: Block) -> Array:
            evaluator = Evaluator({name: as_numbers(block.extra[name], name)}, design.schema.reader.state)
            return np.array([np.count_nonzero(evaluator.number(base) < 0) for base in undoing.even_bases])

        if "negative_bases" not in design.remembered:
            design.remembered["negative_bases"] = design.reduce(negatives, extra=[name])
        for base, count in zip(undoing.even_bases, design.remembered["negative_bases"], strict=True):
            if count:
                raise base.error(
                    f"This is negative in {count:,} of the rows, and an even power loses its sign, so the response "
                    'cannot be undone. Shift or negate it so that it is positive, or keep to scale="link".'
                )

    @property
    def is_transformed(self) -> bool:
        """Whether the formula applies a non-linear function to the response's column."""
        undoing = self._undoing
        return undoing is not None and not all(isinstance(step, Fractional) and not step.c for step in undoing.steps)

    @property
    def has_additive_errors(self) -> bool:
        """Whether the response is the linear predictor plus an error that does not depend on it."""
        return self.family is None or (self.family.kind, self._link) == ("gaussian", "identity")

    def named(self, scale: str | None) -> Scale:
        """The scale that the option `scale=` names; None for that of the fitted values."""
        if scale is None:
            return self.fitted
        if scale == "response":
            return self.response
        linear = self.linear
        return replace(linear, note=f'{linear.note}; scale="response" undoes it') if linear.note else linear

    @property
    def ratio(self) -> Ratio | None:
        """What differences on the linear scale are as ratios, where that scale is logarithmic."""
        if self._link == "logit":
            return Ratio("Odds ratios", self._response)
        if self._link == "log" and self.family is not None:
            names = {"binomial": "Risk ratios", "poisson": "Rate ratios", "negative_binomial": "Rate ratios"}
            return Ratio(names.get(self.family.kind, "Mean ratios"), self._response)
        undoing = self._undoing
        if self._link != "identity" or undoing is None or not undoing.logged:
            return None
        name = "Odds ratios" if undoing.odds else "Quantile ratios" if self.quantiles else "Geometric-mean ratios"
        return Ratio(name, undoing.logged, undoing.log_factor)


def require_ratio(scales: Scales | None) -> Ratio:
    """The fit's kind of ratio, or the error that says why its coefficients are not ratios."""
    if scales is None or scales.ratio is None:
        found = ", in a model that is linear in its coefficients"
        if scales is not None:
            found = f", and these coefficients are effects on {scales.linear.quantity}"
        raise BetahatError(
            f'ratio=True needs a log or logit link, or a response such as log(y){found}. Use estimate("exp(x)").'
        )
    return scales.ratio
