"""Transforms that learn constants from their column: center, scale, poly, bs, ns, cut and summaries such as mean.

Each has `learn`, which makes its passes over the column, and `apply`, which needs only what was learnt.
Those that are smooth have `slope`, the derivative of `apply`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, level_label
from betahat.formula.arguments import bind, constants, flag, whole_number
from betahat.formula.bases import Polynomial, Spline
from betahat.formula.names import SUMMARIES
from betahat.formula.syntax import Node
from betahat.formula.values import Constants, Values

MAX_DEGREE = 30
MAX_SPLINE_DF = 1000
MAX_INTERVALS = 10_000


@dataclass(frozen=True)
class Summary:
    """One number for the whole column: its mean, sd, median, min or max."""

    name: str
    width = None

    def learn(self, values: Values) -> Constants:
        """The number itself."""
        count, mean, low, high = outline = values.outline()
        if self.name == "median":
            return (float(values.quantiles(np.array([0.5]), (count, low, high))[0]),)
        return (
            values.spread(mean, outline) if self.name == "sd" else {"mean": mean, "min": low, "max": high}[self.name],
        )

    def apply(self, x: Array, learnt: Constants) -> Array:
        """The number, in every row."""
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
        """The breaks in rising order."""
        if not isinstance(self.breaks, int):
            return self.breaks
        _, _, low, high = values.varying_outline()
        # As in R, the outer breaks move out by a thousandth of the range, so that both extremes lie inside.
        margin = (high - low) / 1000
        return (low - margin, *np.linspace(low, high, self.breaks + 1)[1:-1].tolist(), high + margin)

    def apply(self, x: Array, learnt: Constants) -> Categories:
        """Each value's interval; missing where it lies in none."""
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
        """The centre and the scale."""
        outline = values.varying_outline() if self.scaled else values.outline()
        centre = outline[1] if self.centred else 0.0
        return centre, values.spread(centre, outline) if self.scaled else 1.0

    def apply(self, x: Array, learnt: Constants) -> Array:
        """(x - centre) / scale."""
        return (x - learnt[0]) / learnt[1]

    def slope(self, x: Array, learnt: Constants) -> Array:
        """The derivative of `apply` by x."""
        return np.full_like(x, 1 / learnt[1])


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
