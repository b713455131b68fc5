"""Transforms that learn constants from their column: center, scale, poly, bs, ns, cut and summaries such as mean.

Each has `learn`, which makes its passes over the column, and `apply`, which needs only what was learnt.
Those that are smooth have `slope`, the derivative of `apply`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, level_label
from betahat.data.quantiles import quantiles
from betahat.data.source import Source
from betahat.errors import DataError
from betahat.formula.arguments import bind, constants, flag, whole_number
from betahat.formula.functions import Dual
from betahat.formula.names import SUMMARIES
from betahat.formula.syntax import Node

MAX_DEGREE = 30
MAX_SPLINE_DF = 1000
MAX_INTERVALS = 10_000

_VANISHED = 1e-22  # a polynomial with this share of the last one's sum of squares is rounding noise, (1e-11)²

Constants = tuple[float, ...]


@dataclass(frozen=True)
class Values:
    """The non-missing values of a transform's argument, wherever they live."""

    label: str
    source: Source
    names: Sequence[str]
    of_chunk: Callable[[Chunk], Array]

    def quantiles(self, probabilities: Array, outline: tuple[int, float, float]) -> Array:
        """R's type 7 quantiles. `outline` holds the count, the least and the greatest value."""
        return quantiles(self.source, self.names, self.of_chunk, probabilities, outline)

    def total(self, task: Callable[[Array], Any]) -> Any:
        """The sum of `task` over the chunks of values."""
        of_chunk = self.of_chunk
        return self.source.reduce(self.names, lambda chunk: task(of_chunk(chunk)))

    def between(self, low: float, high: float) -> Values:
        """The values from `low` to `high`."""
        of_chunk = self.of_chunk
        return Values(
            self.label, self.source, self.names, lambda chunk: (x := of_chunk(chunk))[(x >= low) & (x <= high)]
        )

    def spread(self, centre: float, outline: tuple[int, float, float, float]) -> float:
        """The root of the sum of squares about `centre` over n - 1, in units in which no square overflows."""
        count, _, low, high = outline
        if count < 2:
            raise DataError(f"{self.label} needs at least two values, and there is one. Check the column.")
        unit = max(high - centre, centre - low) or 1.0
        return unit * math.sqrt(self.total(lambda x: np.square((x - centre) / unit).sum()) / (count - 1))

    def outline(self) -> tuple[int, float, float, float]:
        """Count, mean, least and greatest value."""
        parts = self.total(lambda x: [(len(x), x.mean(), x.min(), x.max())] if len(x) else [])
        if not parts:
            raise DataError(f"{self.label} has no values to work from: all are missing. Check the column.")
        counts, means, lows, highs = np.array(parts).T
        mean = means[0] + (means - means[0]) @ (counts / counts.sum())
        return int(counts.sum()), float(mean), float(lows.min()), float(highs.max())

    def varying_outline(self) -> tuple[int, float, float, float]:
        """The outline of values that must not all be equal."""
        outline = self.outline()
        if outline[2] == outline[3]:
            raise DataError(f"{self.label} needs a column that varies, and all values are equal. Drop the term.")
        return outline


@dataclass(frozen=True)
class Summary:
    """One number for the whole column: its mean, sd, median, min or max."""

    name: str
    width = None

    def learn(self, values: Values) -> Constants:
        count, mean, low, high = outline = values.outline()
        if self.name == "median":
            return (float(values.quantiles(np.array([0.5]), (count, low, high))[0]),)
        return (
            values.spread(mean, outline) if self.name == "sd" else {"mean": mean, "min": low, "max": high}[self.name],
        )

    def apply(self, x: Array, learnt: Constants) -> Array:
        return np.full_like(x, learnt[0])


@dataclass(frozen=True)
class Intervals:
    """`cut`: the interval between successive breaks in which a value lies, named as in R."""

    breaks: Constants | int
    """The breaks, or the number of intervals of equal length."""
    labels: tuple[str, ...] | None
    right: bool
    """Whether an interval holds its right end, or else its left."""
    include_lowest: bool
    """Whether the outermost break that would lie in no interval is included."""
    width = None

    def learn(self, values: Values) -> Constants:
        if not isinstance(self.breaks, int):
            return self.breaks
        _, _, low, high = values.varying_outline()
        # As in R, the outer breaks move out by a thousandth of the range, so that both extremes lie inside.
        margin = (high - low) / 1000
        return (low - margin, *np.linspace(low, high, self.breaks + 1)[1:-1].tolist(), high + margin)

    def apply(self, x: Array, learnt: Constants) -> Categories:
        count = len(learnt) - 1
        codes = np.searchsorted(learnt, np.atleast_1d(x), "left" if self.right else "right") - 1
        if self.include_lowest:
            codes[x == learnt[0 if self.right else -1]] = 0 if self.right else count - 1
        return Categories(np.where(codes < count, codes, -1), self.labels or self._names(learnt), declared=True)

    def _names(self, breaks: Constants) -> list[str]:
        """With three significant digits, or as many more as tell the breaks apart."""
        for digits in range(3, 18):
            ends = [f"{value:.{digits}g}".replace("inf", "Inf") for value in breaks]
            if len(set(ends)) == len(ends):
                break
        names = [f"({a},{b}]" if self.right else f"[{a},{b})" for a, b in pairwise(ends)]
        if self.include_lowest:
            outer = 0 if self.right else -1
            names[outer] = f"[{names[outer][1:-1]}]"
        return names


@dataclass(frozen=True)
class Standardise:
    """`center` and `scale`: the column less its mean, over its standard deviation."""

    centred: bool
    scaled: bool
    width = None

    def learn(self, values: Values) -> Constants:
        outline = values.varying_outline() if self.scaled else values.outline()
        centre = outline[1] if self.centred else 0.0
        return centre, values.spread(centre, outline) if self.scaled else 1.0

    def apply(self, x: Array, learnt: Constants) -> Array:
        return (x - learnt[0]) / learnt[1]

    def slope(self, x: Array, learnt: Constants) -> Array:
        return np.full_like(x, 1 / learnt[1])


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
            if square <= _VANISHED * previous:
                raise DataError(
                    f"{values.label} needs more than {self.width} distinct values, and there are {degree}. "
                    "Lower the degree."
                )
            learnt, previous = (*learnt, first / square, square), square
        return learnt

    @staticmethod
    def _monic(x: Any, learnt: Constants) -> list[Any]:
        """The polynomials with leading coefficient 1, of an array or a `Dual`.

        `learnt` holds the shift and unit of x, and then each polynomial's centre and sum of squares.
        """
        x = (x - learnt[0]) / learnt[1]
        centres, squares = learnt[2::2], learnt[3::2]
        found = [x * 0 + 1]
        for k, centre in enumerate(centres):
            following = (x - centre) * found[k]
            found.append(following - squares[k] / squares[k - 1] * found[k - 1] if k else following)
        return found

    def apply(self, x: Array, learnt: Constants) -> Array:
        if self.raw:
            return np.array([x**k for k in range(1, self.width + 1)])
        columns: Array = np.array(self._monic(x, learnt[:-2])[1:]) / np.sqrt(learnt[5::2])[:, None]
        return columns

    def slope(self, x: Array, learnt: Constants) -> Array:
        if self.raw:
            return np.array([k * x ** (k - 1) for k in range(1, self.width + 1)])
        monic = self._monic(Dual(x, {0: np.ones_like(x)}), learnt[:-2])[1:]
        return np.asarray(np.array([each.slopes[0] for each in monic]) / np.sqrt(learnt[5::2])[:, None])


@dataclass(frozen=True)
class Spline:
    """B-splines, or natural cubic splines, without the intercept's column."""

    width: int
    degree: int
    natural: bool
    knots: Constants | None
    boundary: Constants | None
    """The two outer knots, where they are not the least and greatest value."""

    def learn(self, values: Values) -> Constants:
        low, high = self.boundary or values.varying_outline()[2:]
        if self.knots is not None:
            if self.knots and not low < self.knots[0] <= self.knots[-1] < high:
                raise DataError(f"The knots of {values.label} must lie inside its range, {low:g} to {high:g}.")
            return (low, *self.knots, high)
        count = self.width - (1 if self.natural else self.degree)
        if not count:
            return low, high
        inside = values.between(low, high) if self.boundary else values
        size, _, least, greatest = inside.outline()
        inner = inside.quantiles(np.arange(1, count + 1) / (count + 1), (size, least, greatest))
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

    def slope(self, x: Array, learnt: Constants) -> Array:
        span = learnt[-1] - learnt[0]
        x = (x - learnt[0]) / span
        slopes: Array = _spline_basis(learnt, self.degree, self.natural)(np.clip(x, 0, 1) if self.natural else x, 1)
        return slopes.T / span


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


Transform = Summary | Intervals | Standardise | Polynomial | Spline


@lru_cache(maxsize=1024)
def transform_of(call: Node) -> Transform:
    """The transform that `call` asks for, its arguments checked."""
    if call.value in SUMMARIES:
        if len(call.args) > 1:
            raise call.error(f"{call.value}() takes one column.")
        bind(call, ("na.rm",))
        return Summary(call.value)
    if call.value == "cut":
        return _intervals(call)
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
    return _spline(call)


def _numbers(node: Node, example: str) -> Constants:
    values = constants(node)
    if not all(isinstance(value, float) for value in values):
        raise node.error(f"These must be numbers, as in {example}.")
    return tuple(sorted(values))


def _spline(call: Node) -> Spline:
    natural = call.value == "ns"
    given = bind(call, ("df", "knots", "Boundary.knots") if natural else ("df", "knots", "degree", "Boundary.knots"))
    degree = whole_number(given["degree"], 1, MAX_DEGREE) if "degree" in given else 3
    least, boundary = 1 if natural else degree, None
    if (node := given.get("Boundary.knots")) is not None:
        boundary = _numbers(node, "Boundary.knots=c(0, 30)")
        if len(boundary) != 2 or not 0 < boundary[1] - boundary[0] < math.inf:
            raise node.error("Give two different finite numbers, as in Boundary.knots=c(0, 30).")
    if "knots" not in given:
        df = whole_number(given["df"], least, MAX_SPLINE_DF) if "df" in given else least
        return Spline(df, degree, natural, None, boundary)
    if "df" in given:
        raise given["knots"].error("Give either df, or knots as numbers such as knots=[10, 20].")
    knots = _numbers(given["knots"], "knots=[10, 20]")
    return Spline(least + len(knots), degree, natural, knots, boundary)


def _intervals(call: Node) -> Intervals:
    given = bind(call, ("breaks", "labels", "include.lowest", "right"))
    if (node := given.get("breaks")) is None:
        raise call.error("Give the breaks, as in cut(x, c(0, 10, 20)), or the number of intervals, as in cut(x, 3).")
    breaks = whole_number(node, 2, MAX_INTERVALS) if node.kind == "number" else _numbers(node, "c(0, 10, Inf)")
    if not isinstance(breaks, int) and not 2 <= len(breaks) == len(set(breaks)):
        raise node.error("Give at least two breaks, all different.")
    count, labels = breaks if isinstance(breaks, int) else len(breaks) - 1, None
    if "labels" in given:
        labels = tuple(map(level_label, constants(given["labels"])))
        if not count == len(labels) == len(set(labels)):
            raise given["labels"].error(f"Give a different label for each of the {count} intervals.")
    return Intervals(breaks, labels, flag(given.get("right"), True), flag(given.get("include.lowest"), False))
