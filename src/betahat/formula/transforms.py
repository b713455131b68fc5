"""Transforms that learn constants from their column: center, scale, poly, bs and ns, with R's bases."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.data.quantiles import quantiles
from betahat.data.source import CHUNK_ROWS, Source
from betahat.data.table import Table
from betahat.errors import DataError
from betahat.formula.arguments import bind, constants, flag, whole_number
from betahat.formula.syntax import Node

TRANSFORMS = ("center", "scale", "poly", "bs", "ns")
MAX_DEGREE = 30
MAX_SPLINE_DF = 1000

Constants = tuple[float, ...]


@dataclass(frozen=True)
class Values:
    """The non-missing values of a transform's argument, wherever they live."""

    label: str
    source: Source
    names: Sequence[str]
    of_chunk: Callable[[Chunk], Array]

    @cached_property
    def _few(self) -> Array | None:
        small = isinstance(self.source, Table) and self.source.size <= CHUNK_ROWS
        return self.of_chunk(self.source.load(self.names).chunk(self.names)) if small else None

    def quantiles(self, probabilities: Array, outline: tuple[int, float, float]) -> Array:
        """R's type 7."""
        if self._few is None:
            return quantiles(self.source, self.names, self.of_chunk, probabilities, outline)
        return np.asarray(np.interp(probabilities * (outline[0] - 1), np.arange(outline[0]), np.sort(self._few)))

    def total(self, task: Callable[[Array], Any]) -> Any:
        if self._few is not None:
            return task(self._few)
        of_chunk = self.of_chunk
        return self.source.reduce(self.names, lambda chunk: task(of_chunk(chunk)))

    def outline(self) -> tuple[int, float, float, float]:
        """Count, mean, least and greatest value."""
        parts = self.total(lambda x: [(len(x), x.mean(), x.min(), x.max())] if len(x) else [])
        if not parts:
            raise DataError(f"{self.label} has no values to work from: all are missing. Check the column.")
        counts, means, lows, highs = np.array(parts).T
        mean = means[0] + (means - means[0]) @ (counts / counts.sum())
        return int(counts.sum()), float(mean), float(lows.min()), float(highs.max())

    def varying_outline(self) -> tuple[int, float, float, float]:
        outline = self.outline()
        if outline[2] == outline[3]:
            raise DataError(f"{self.label} needs a column that varies, and all values are equal. Drop the term.")
        return outline


@dataclass(frozen=True)
class Standardise:
    centred: bool
    scaled: bool
    width = None

    def learn(self, values: Values) -> Constants:
        count, mean, low, high = values.varying_outline() if self.scaled else values.outline()
        centre = mean if self.centred else 0.0
        if not self.scaled:
            return centre, 1.0
        unit = max(high - centre, centre - low)
        return centre, unit * math.sqrt(values.total(lambda x: np.square((x - centre) / unit).sum()) / (count - 1))

    def apply(self, x: Array, learnt: Constants) -> Array:
        return (x - learnt[0]) / learnt[1]


@dataclass(frozen=True)
class Polynomial:
    """Orthonormal polynomials by their three-term recurrence, or plain powers."""

    width: int
    raw: bool

    def learn(self, values: Values) -> Constants:
        if self.raw:
            return ()
        count, mean, low, high = values.varying_outline()
        learnt: Constants = (mean, high - low)
        previous = float(count)
        for degree in range(self.width + 1):

            def moments(x: Array, learnt: Constants = learnt) -> Array:
                square = np.square(self._monic(x, learnt)[-1])
                return np.array([square.sum(), (square * ((x - learnt[0]) / learnt[1])).sum()])

            square, first = values.total(moments).tolist()
            if square <= 1e-22 * previous:
                raise DataError(
                    f"{values.label} needs more than {self.width} distinct values, and there are {degree}. "
                    "Lower the degree."
                )
            learnt, previous = (*learnt, first / square, square), square
        return learnt

    @staticmethod
    def _monic(x: Array, learnt: Constants) -> list[Array]:
        x = (x - learnt[0]) / learnt[1]
        centres, squares = learnt[2::2], learnt[3::2]
        found = [np.ones_like(x)]
        for k, centre in enumerate(centres):
            following = (x - centre) * found[k]
            found.append(following - squares[k] / squares[k - 1] * found[k - 1] if k else following)
        return found

    def apply(self, x: Array, learnt: Constants) -> Array:
        if self.raw:
            return np.array([x**k for k in range(1, self.width + 1)])
        columns: Array = np.array(self._monic(x, learnt[:-2])[1:]) / np.sqrt(learnt[5::2])[:, None]
        return columns


@dataclass(frozen=True)
class Spline:
    """B-splines, or natural cubic splines, without the intercept's column."""

    width: int
    degree: int
    natural: bool
    knots: Constants | None

    def learn(self, values: Values) -> Constants:
        size, _, low, high = values.varying_outline()
        if self.knots is not None:
            if self.knots and not low < self.knots[0] <= self.knots[-1] < high:
                raise DataError(f"The knots of {values.label} must lie inside its range, {low:g} to {high:g}.")
            return (low, *self.knots, high)
        count = self.width - (1 if self.natural else self.degree)
        if not count:
            return low, high
        inner = values.quantiles(np.arange(1, count + 1) / (count + 1), (size, low, high))
        # Ties can put a quantile on the boundary; as in R, it moves an eighth of the way to its neighbour.
        for edge in (low, high):
            on_edge = inner == edge
            if on_edge.all():
                raise DataError(f"{values.label} has too many values equal to {edge:g} to place knots. Give knots=.")
            gaps = inner[~on_edge] - edge
            inner[on_edge] += gaps[np.abs(gaps).argmin()] / 8
        return (low, *inner.tolist(), high)

    def apply(self, x: Array, learnt: Constants) -> Array:
        spline = _spline_basis(learnt, self.degree, self.natural)
        x = (x - learnt[0]) / (learnt[-1] - learnt[0])
        inside = np.clip(x, 0, 1) if self.natural else x
        columns: Array = spline(inside)
        if (beyond := np.abs(x - inside) > 0).any():
            columns[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], 1)
        return columns.T


@lru_cache(maxsize=64)
def _spline_basis(knots: Constants, degree: int, natural: bool) -> Any:
    """The basis as one vector-valued spline on [0, 1]."""
    from scipy.interpolate import BSpline

    padded = np.pad((np.array(knots) - knots[0]) / (knots[-1] - knots[0]), degree, mode="edge")
    weights = np.eye(len(padded) - degree - 1)[:, 1:]
    if natural:
        curvature = BSpline(padded, weights, degree)([0.0, 1.0], 2)
        weights = weights @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return BSpline(padded, weights, degree)


Transform = Standardise | Polynomial | Spline


@lru_cache(maxsize=1024)
def transform_of(call: Node) -> Transform:
    """The transform that `call` asks for, its arguments checked."""
    if call.value == "center":
        bind(call, ())
        return Standardise(True, False)
    if call.value == "scale":
        given = bind(call, ("center", "scale"))
        return Standardise(flag(given.get("center"), True), flag(given.get("scale"), True))
    if call.value == "poly":
        given = bind(call, ("degree", "raw"))
        degree = whole_number(given["degree"], 1, MAX_DEGREE) if "degree" in given else 1
        return Polynomial(degree, flag(given.get("raw"), False))
    natural = call.value == "ns"
    given = bind(call, ("df", "knots") if natural else ("df", "knots", "degree"))
    degree = whole_number(given["degree"], 1, MAX_DEGREE) if "degree" in given else 3
    least = 1 if natural else degree
    if "knots" not in given:
        df = whole_number(given["df"], least, MAX_SPLINE_DF) if "df" in given else least
        return Spline(df, degree, natural, None)
    knots = constants(given["knots"])
    if "df" in given or not all(isinstance(knot, float) for knot in knots):
        raise given["knots"].error("Give either df, or knots as numbers such as knots=[10, 20].")
    return Spline(least + len(knots), degree, natural, tuple(sorted(knots)))
