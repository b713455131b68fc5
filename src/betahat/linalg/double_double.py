"""Arithmetic beyond float64, built from float64 alone so that it is the same on every platform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array


@dataclass(slots=True)
class DoubleDouble:
    """The unevaluated sum `high + low`: about 32 digits (Dekker, 1971)."""

    high: Any
    low: Any = 0.0

    def __add__(self, other: DoubleDouble) -> DoubleDouble:
        total = exact_sum(self.high, other.high)
        return exact_sum(total.high, total.low + (self.low + other.low))

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __sub__(self, other: DoubleDouble) -> DoubleDouble:
        return self + -other

    def __mul__(self, other: DoubleDouble) -> DoubleDouble:
        (a, a_rest), (b, b_rest) = _halve(self.high), _halve(other.high)
        product = self.high * other.high
        error = ((a * b - product) + a * b_rest + a_rest * b) + a_rest * b_rest
        return exact_sum(product, error + (self.high * other.low + self.low * other.high))


def exact_sum(a: Any, b: Any) -> DoubleDouble:
    total = a + b
    from_b = total - a
    return DoubleDouble(total, (a - (total - from_b)) + (b - from_b))


def _halve(value: Any) -> tuple[Any, Any]:
    # The factor is 2²⁷ + 1, scaled down and up again so that no finite value overflows.
    small = value * 2.0**-28
    spread = 134217729.0 * small
    head = (spread - (spread - small)) * 2.0**28
    return head, value - head


def power_of_two_above(magnitude: Any) -> Any:
    return np.ldexp(1.0, np.frexp(magnitude)[1])


def leading_part(values: Array, bits: int, axis: int) -> tuple[Array, Array]:
    """`values` rounded to a grid of `bits` bits below a bound along `axis`, and that bound.

    Sums of products of such parts have no rounding error, whatever order BLAS adds them in (Ozaki et al., 2012).
    """
    head = np.abs(values)
    bound = power_of_two_above(np.maximum.reduce(head, axis, keepdims=True, initial=0))
    offset = bound * (1.5 * 2.0 ** (52 - bits))
    np.add(values, offset, out=head)
    head -= offset
    return head, bound
