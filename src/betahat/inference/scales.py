"""The way back from a model's linear scale to that of its response."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.errors import FormulaError, listing
from betahat.formula.arguments import bind, constant
from betahat.formula.evaluate import CONSTANTS, Evaluator, column_nodes
from betahat.formula.functions import Dual
from betahat.formula.syntax import Node
from betahat.inference.functions import Columns


@dataclass(frozen=True)
class Scale:
    """The inverse of a link or transform, and its derivative."""

    inverse: Callable[[Array], Array]
    slope: Callable[[Array], Array]

    def applied(self, columns: Columns) -> Columns:
        """Estimates and limits are transformed, standard errors follow the delta method, and tests stay."""
        with np.errstate(all="ignore"):
            slope = self.slope(columns["estimate"])
            lower, upper = self.inverse(columns["lower"]), self.inverse(columns["upper"])
            return {
                **columns,
                "estimate": self.inverse(columns["estimate"]),
                "se": np.abs(slope) * columns["se"],
                "lower": np.where(slope < 0, upper, lower),
                "upper": np.where(slope < 0, lower, upper),
            }

    def then(self, other: Scale | None) -> Scale:
        if other is None:
            return self
        return Scale(lambda v: other.inverse(self.inverse(v)), lambda v: other.slope(self.inverse(v)) * self.slope(v))


_INVERSES = {
    "log": Scale(np.exp, np.exp),
    "log1p": Scale(np.expm1, np.exp),
    "log2": Scale(np.exp2, lambda v: np.log(2) * np.exp2(v)),
    "log10": Scale(lambda v: 10.0**v, lambda v: np.log(10) * 10.0**v),
    "sqrt": Scale(lambda v: np.square(np.maximum(v, 0)), lambda v: 2 * np.maximum(v, 0)),
}


def response_scale(response: Node) -> Scale | None:
    """The way back from a response such as log(y + 1) to y; None where it is a plain column."""
    scale = _undoing(response)
    if scale is None and _bare(response).kind != "name":
        raise response.error(f'scale="response" undoes {listing(_INVERSES)} and boxcox(y, lmbda), and not this.')
    return scale


def _bare(node: Node) -> Node:
    return _bare(node.args[0]) if node.calls("I") else node


def _undoing(node: Node) -> Scale | None:
    """As far inwards as there is an inverse: log(y / x) goes back to the ratio."""
    node = _bare(node)
    if node.calls(*_INVERSES) and len(node.args) == 1 and not node.keywords:
        return _INVERSES[node.value].then(_undoing(node.args[0]))
    if node.calls("boxcox"):
        return _box_cox(constant(bind(node, ("lmbda",))["lmbda"])).then(_undoing(node.args[0]))
    return _affine(node) if node.kind in ("chain", "prefix") else None


def _box_cox(power: float) -> Scale:
    def inverse(v: Array) -> Array:
        """Past the end of the transform's range, the response is 0 or infinite."""
        return np.asarray(np.exp(np.log1p(np.maximum(power * v, -1)) / power if power else v))

    return Scale(inverse, lambda v: inverse(v) ** (1 - power))


def _affine(node: Node) -> Scale | None:
    """The inverse of a + b y, where the expression is of that form in one column."""
    names = {column.value for column in column_nodes(node)} - CONSTANTS.keys()
    if len(names) != 1:
        return None
    try:
        with np.errstate(all="ignore"):
            line = Evaluator({names.pop(): Dual(np.float64(0), {0: 1.0})}).number(node)
    except FormulaError:  # a comparison or a learnt transform, which have no derivative
        return None
    if not line.linear:
        return None
    return Scale(lambda v: (v - line.value) / line.slopes[0], lambda v: np.full_like(v, 1 / line.slopes[0]))
