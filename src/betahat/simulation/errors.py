"""The errors of a simulated regression."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError, check_choice
from betahat.models.gls.structures import AR1, Structure
from betahat.models.gls.whitening import KnownMatrix, Scaling, Whitening, square_matrix

DEFAULTS = {"normal": 0.0, "t": 5.0, "skewed": 2.0, "heteroskedastic": 0.5, "ar1": 0.5}
_RANGES = {
    "normal": (0, 0, "no number; its standard deviation is sigma="),
    "t": (0, math.inf, "its degrees of freedom, above 0"),
    "skewed": (0, math.inf, "its skewness, above 0"),
    "heteroskedastic": (-math.inf, math.inf, "the slope of the logarithm of its standard deviation"),
    "ar1": (-1, 1, "its correlation, between -1 and 1"),
}


@dataclass(frozen=True)
class Errors:
    """Independent draws of mean 0 and variance 1, which `covariance` then correlates or scales."""

    kind: str
    value: float = 0.0
    structure: Any = None
    function: Callable[..., Any] | None = None

    @staticmethod
    def of(given: Any) -> Errors:
        """Read the argument `errors` of `simulate`."""
        if callable(given):
            return Errors("user-drawn", function=given)
        named = isinstance(given, str) or (isinstance(given, tuple | list) and given and isinstance(given[0], str))
        if not named and (isinstance(given, Structure) or np.ndim(given) == 2):
            return Errors("correlated", structure=given)
        kind, *rest = given if named and not isinstance(given, str) else [given]
        kind = kind.lower() if named else type(given).__name__
        check_choice("errors", kind, DEFAULTS)
        value = rest[0] if rest else DEFAULTS[kind]
        low, high, meaning = _RANGES[kind]
        if rest and (len(rest) > 1 or not isinstance(value, numbers.Real) or not low < float(value) < high):
            raise BetahatError(f"errors={given!r} is not valid: {kind!r} takes {meaning}.")
        return Errors(kind, float(value), AR1(float(value)) if kind == "ar1" else None)

    @property
    def independent(self) -> bool:
        """Whether the errors are also of equal variance."""
        return self.structure is None and self.kind != "heteroskedastic"

    def draw(self, rng: np.random.Generator, size: int, reps: int) -> Array:
        """size x reps."""
        if self.function is not None:
            drawn = [np.asarray(self.function(rng, size), np.float64) for _ in range(reps)]
            if any(errors.shape != (size,) for errors in drawn):
                raise BetahatError(
                    f"errors(rng, n) must return n = {size} numbers; it returned the shape {drawn[0].shape}."
                )
            if not np.isfinite(drawn).all():
                raise BetahatError("errors(rng, n) returned a missing or infinite value. Return finite numbers.")
            return np.array(drawn).T
        if self.kind == "t":
            # With 2 df or fewer there is no variance to standardise by.
            return rng.standard_t(self.value, (size, reps)) * (math.sqrt(1 - 2 / self.value) if self.value > 2 else 1)
        if self.kind == "skewed":
            shape = 4 / self.value**2
            return (rng.standard_gamma(shape, (size, reps)) - shape) / math.sqrt(shape)
        return rng.standard_normal((size, reps))

    def spreads(self, columns: Array) -> Array:
        """Heteroskedastic errors' sd: exp(value z), z the first column that varies, scaled to a mean variance of 1."""
        varying = np.ptp(columns, axis=-1).reshape(-1, columns.shape[-2]).any(axis=0)
        column = columns[..., int(varying.argmax()), :]
        sd = np.where(np.ptp(column, axis=-1, keepdims=True), column.std(axis=-1, keepdims=True), np.inf)
        standardised = (column - column.mean(axis=-1, keepdims=True)) / sd
        spreads = np.exp(self.value * standardised)
        return np.asarray(spreads / np.sqrt(np.square(spreads).mean(axis=-1, keepdims=True)))

    def covariance(self, design: Design, columns: Array) -> Whitening | None:
        """That of the errors on this design, whose `columns` are given; None where they are `independent`."""
        if self.structure is None:
            return None if self.independent else Scaling(self.spreads(columns), {})
        if not isinstance(self.structure, Structure):
            return KnownMatrix(square_matrix(self.structure, design.count, "errors"))
        given = design.columns(self.structure.columns)
        bound = self.structure.bind(given, np.arange(design.count), given)
        if not isinstance(bound, Whitening):
            raise BetahatError(
                f"To draw errors, {type(self.structure).__name__} needs its parameter, as in AR1(rho=0.5)."
            )
        return bound
