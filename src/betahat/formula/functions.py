"""The functions that a formula may call, and numbers that carry their own derivatives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "log": (np.log, lambda x: 1 / x),
    "log2": (np.log2, lambda x: 1 / (x * math.log(2))),
    "log10": (np.log10, lambda x: 1 / (x * math.log(10))),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "abs": (np.abs, np.sign),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 / np.cos(x) ** 2),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "asin": (np.arcsin, lambda x: 1 / np.sqrt((1 - x) * (1 + x))),
    "acos": (np.arccos, lambda x: -1 / np.sqrt((1 - x) * (1 + x))),
    "sinh": (np.sinh, np.cosh),
    "cosh": (np.cosh, np.sinh),
    "asinh": (np.arcsinh, lambda x: 1 / np.hypot(1, x)),
    "acosh": (np.arccosh, lambda x: 1 / np.sqrt((x - 1) * (x + 1))),
    "atanh": (np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
    "logit": (lambda p: np.log(p / (1 - p)), lambda p: 1 / (p * (1 - p))),
    "plogis": (lambda x: 1 / (1 + np.exp(-x)), lambda x: 0.25 / np.cosh(x / 2) ** 2),
    "floor": (np.floor, np.zeros_like),
    "ceiling": (np.ceil, np.zeros_like),
    "trunc": (np.trunc, np.zeros_like),
    "sign": (np.sign, np.zeros_like),
}
"""Each function with its derivative."""

OF_TWO: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("pmax", "maximum"), np.maximum),
    **dict.fromkeys(("pmin", "minimum"), np.minimum),
    "power": operator.pow,
}
"""The functions of two arguments."""

SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "qlogis": "logit",
    "expit": "plogis",
    "ceil": "ceiling",
}
"""Other names of functions in NumPy, SciPy and R. The parser replaces them."""


@dataclass(frozen=True, slots=True)
class Dual:
    """A value with its exact derivatives by numbered parameters. Values may be arrays."""

    value: Any
    slopes: dict[int, Any]
    linear: bool = True
    __array_ufunc__ = None  # makes `array * dual` call `__rmul__`

    def through(self, value: Any, slope: Any, linear: bool = False) -> Dual:
        """The chain rule: a function of this number that has the given value and slope."""
        return Dual(value, {i: slope * s for i, s in self.slopes.items()}, self.linear and linear)

    def __add__(self, other: Any) -> Dual:
        if not isinstance(other, Dual):
            return Dual(self.value + other, self.slopes, self.linear)
        slopes = dict(self.slopes)
        for i, slope in other.slopes.items():
            slopes[i] = slopes[i] + slope if i in slopes else slope
        return Dual(self.value + other.value, slopes, self.linear and other.linear)

    def __mul__(self, other: Any) -> Dual:
        if not isinstance(other, Dual):
            return self.through(self.value * other, other, linear=True)
        return self.through(self.value * other.value, other.value) + other.through(0.0, self.value)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dual:
        return self * -1.0

    def __sub__(self, other: Any) -> Dual:
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> Dual:
        return (-self).__add__(other)

    def __truediv__(self, other: Any) -> Dual:
        if not isinstance(other, Dual):
            return self.through(self.value / other, 1 / other, linear=True)
        ratio = self.value / other.value
        return self.through(ratio, 1 / other.value) + other.through(0.0, -ratio / other.value)

    def __rtruediv__(self, other: Any) -> Dual:
        ratio = other / self.value
        return self.through(ratio, -ratio / self.value)

    def __mod__(self, other: Any) -> Dual:
        return self.through(self.value % other, 1.0)

    def __pow__(self, other: Any) -> Dual:
        exponent = other.value if isinstance(other, Dual) else other
        power = self.through(self.value**exponent, exponent * self.value ** (exponent - 1))
        return power + (other.__rpow__(self.value) - power.value) if isinstance(other, Dual) else power

    def __rpow__(self, other: Any) -> Dual:
        power = other**self.value
        return self.through(power, np.where(power == 0, 0.0, power * np.log(other))[()])


def apply(function: str, argument: Any) -> Any:
    """One of the `FUNCTIONS` of a number, an array or a `Dual`."""
    value, slope = FUNCTIONS[function]
    if isinstance(argument, Dual):
        return argument.through(value(argument.value), slope(argument.value))
    return value(argument)
