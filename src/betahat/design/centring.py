"""The shifts and scales that keep large means and extreme units from costing digits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.design.structure import ColumnStructure
from betahat.design.variables import evaluate_numbers, evaluate_offset
from betahat.formula.evaluate import Evaluator, State


@dataclass(slots=True)
class Centring:
    """A base b enters the design as (b - shift) * scale, and a response as y - shift. Scales are powers of two."""

    shifts: Sequence[float]
    scales: Sequence[float]
    targets: Sequence[float]


_SAFE_BITS = 200
"""Products within 2 to this power of 1 can be squared and summed without overflow or underflow."""


def _quartiles(ordered: Array) -> list[float]:
    """The least value, the three quartiles and the greatest value of the finite ones among some sorted values."""
    finite = ordered[np.isfinite(ordered)]
    size = len(finite)
    return finite[[0, size // 4, size // 2, 3 * size // 4, -1]].tolist() if size else [0.0] * 5


@np.errstate(all="ignore")
def choose_centring(structure: ColumnStructure, state: State, sample: Chunk, whole: Chunk | None = None) -> Centring:
    """Centre near medians, which no outlier moves, and scale only where squares need it.

    The `whole` table, if at hand, shows the size of a column that the sample sees as constant.
    """
    plan, size, (places, nodes, centred) = structure.plan, sample.size, structure.measured
    count, evaluator = len(plan.bases), Evaluator(sample.columns, state)
    shifts, scales = [0.0] * (count + len(plan.responses)), [1.0] * (count + len(plan.responses))
    if size and nodes:
        ordered = np.array([evaluate_numbers(node, evaluator, size) for node in nodes], np.float64)
        if (offset := evaluate_offset(plan, evaluator, size)) is not None:
            ordered[len(nodes) - len(plan.responses) :] -= offset
        ordered.sort(axis=1)
        safe = 2.0 ** (_SAFE_BITS // max(structure.degree, 1))
        for row, place in enumerate(places):
            low, lower, middle, upper, high = _quartiles(ordered[row])
            if low == high and whole is not None and whole.size > size and nodes[row].kind == "name":
                column = evaluate_numbers(nodes[row], Evaluator(whole.columns), whole.size)
                low, high = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
            shift = shifts[place] = _round_centre(lower, middle, upper) if centred[place] else 0.0
            spread = max(high - shift, shift - low) or abs(shift) or 1.0
            if not 1 / safe < spread < safe:
                scales[place] = math.ldexp(1.0, min(-math.frexp(spread)[1], 1000))
    return Centring(shifts[:count], scales[:count], shifts[count:])


def _round_centre(lower: float, middle: float, upper: float) -> float:
    """The median, rounded to about a sixteenth of the interquartile range; 0 where that is as good.

    A round number subtracts exactly more often, and keeps a row's own value out of a saved fit.
    """
    if lower == upper:
        return middle
    if 2 * abs(middle) <= upper - lower:
        return 0.0
    return middle - math.remainder(middle, math.ldexp(1.0, max(math.frexp(upper - lower)[1] - 4, -1000)))
