"""The functions that a formula may call, and which names in an expression stand for columns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from betahat.errors import FormulaError
from betahat.formula.arguments import TRUTH, bind
from betahat.formula.functions import FUNCTIONS, OF_TWO
from betahat.formula.syntax import COMPARISONS, Node, name_node

CONSTANTS = {"pi": math.pi, "np.pi": math.pi, "numpy.pi": math.pi, **TRUTH}
"""Names that have a value where no column has the name."""
FACTOR_CALLS = ("C", "factor", "as.factor", "relevel")
"""Calls that make a factor of their first argument, and say how it is coded."""
SUMMARIES = ("mean", "sd", "median", "min", "max")
"""Calls whose value is one number, learnt from the whole column."""
TRANSFORMS = ("center", "scale", "poly", "bs", "ns", "cut", *SUMMARIES)
"""Calls that learn constants from their first argument."""
LAGS = ("lag", "diff")
"""Calls that read other rows. Each is worked out once, as a further column that has the call as its name."""
CHOICES = ("ifelse", "where")
MISSING_TESTS = ("is.na", "isnan")

_OTHER_CALLS = ("I", "offset", "cbind", "boxcox", "round", "as.numeric", "as.integer", "interaction", "i")
KNOWN_CALLS = (*_OTHER_CALLS, *FUNCTIONS, *OF_TWO, *TRANSFORMS, *FACTOR_CALLS, *LAGS, *CHOICES, *MISSING_TESTS)

_ELSEWHERE = {
    **dict.fromkeys(("lead", "f"), "Write a lead as lag(x, -1)."),
    **dict.fromkeys(("l", "L", "shift"), "Write a lag as lag(x, 1, time=, group=)."),
    **dict.fromkeys(("d", "D"), "Write a difference as diff(x, 1, time=, group=)."),
    **dict.fromkeys(("s", "te", "cr", "cs", "rcs", "lo"), "For a smooth curve use a spline, such as ns(x, df=4)."),
    **dict.fromkeys(("standardize", "standardise", "zscore"), "Use scale(x)."),
    **dict.fromkeys(("as.character", "ordered", "as.ordered"), "Use C(x) to make a factor."),
    **dict.fromkeys(("as.double", "float", "int"), "Use as.numeric(x) or as.integer(x)."),
    **dict.fromkeys(("quantile", "qcut", "ntile"), "Give the break points as numbers, as in cut(x, c(0, 10, 20))."),
    "as.Date": 'Write a date in quotes, as in I(day >= "2020-03-01").',
    "ln": "The natural logarithm is log(x).",
    "std": "The standard deviation, with divisor n - 1, is sd(x).",
    "var": "The variance is sd(x)^2.",
    "centre": "Use center(x).",
    "if_else": "Use ifelse(condition, a, b).",
    "pow": "Write a power as I(x^2).",
    "square": "Write a square as I(x^2).",
    "cluster": "Give clusters after the fit, as in fit.robust(cluster='g').",
    "Error": "Error strata are random terms, as in lmer('y ~ x + (1 | block/plot)', data).",
}
"""Functions of other software, with what does their job here."""


def unknown_function(call: Node) -> FormulaError:
    """Short function names differ by a letter and mean other things, so only a slip of the fingers gets a guess."""
    name = call.value
    slips = [known for known in KNOWN_CALLS if len(known) > 1 and _is_slip(name.lower(), known.lower())]
    hint = _ELSEWHERE.get(name) or (f"Did you mean {slips[0]!r}?" if slips else "")
    return call.error(
        f"There is no function {name!r}. "
        + (hint or "Compute it as a column of the data. The manual's page on formulas lists the functions there are.")
    )


def _is_slip(typed: str, known: str) -> bool:
    """Whether letters after the first were swapped, or one was lost or doubled."""
    lost = (known[:i] + known[i + 1 :] for i in range(1, len(known)))
    doubled = (known[: i + 1] + known[i:] for i in range(len(known)))
    return (typed[0] == known[0] and sorted(typed) == sorted(known)) or typed in (*lost, *doubled)


def data_arguments(node: Node) -> tuple[Node, ...]:
    """The operands or arguments that are computed from the data, as opposed to options such as a degree."""
    if node.kind != "call":
        return node.args
    if node.value not in (*KNOWN_CALLS, "c"):
        raise unknown_function(node)
    if node.calls("min", "max") and len(node.args) > 1:
        raise node.error(f"{node.value}(x) is one number for the whole column. Row by row, use p{node.value}(a, b).")
    if node.calls("poly"):
        options = (place for place, argument in enumerate(node.args) if place and argument.kind == "number")
        return node.args[: next(options, None)]
    return node.args[: 1 if node.calls(*FACTOR_CALLS, *TRANSFORMS, *LAGS) else 2 if node.calls("i") else None]


def series_arguments(call: Node) -> tuple[Node | None, tuple[Node, ...]]:
    """The `time` of a lag or difference, and the columns whose combinations are its `group`."""

    def column(node: Node) -> Node:
        return name_node(node.value) if node.kind == "text" else node

    given = bind(call, ("k", "time", "group"))
    group = given.get("group")
    is_several = group is not None and (group.calls("c") or (group.kind == "chain" and set(group.value) == {":"}))
    groups = () if group is None else group.args if is_several else (group,)
    return column(given["time"]) if "time" in given else None, tuple(map(column, groups))


def named_columns(node: Node) -> Iterator[Node]:
    """Every name in an expression that stands for a column of the data."""
    if node.kind == "name":
        yield node
    children = data_arguments(node)
    if node.calls(*LAGS):
        time, groups = series_arguments(node)
        children += groups if time is None else (time, *groups)
    for child in children:
        yield from named_columns(child)


def column_nodes(node: Node) -> Iterator[Node]:
    """The columns that an expression reads in the row for which it is evaluated.

    A lag counts as a column of its own, and a summary such as `mean(x)` reads none.
    """
    if node.kind == "name":
        yield node
    elif node.calls(*LAGS):
        yield name_node(node.label)
    elif (children := data_arguments(node)) and not node.calls(*SUMMARIES):
        for child in children:
            yield from column_nodes(child)


def lag_calls(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The calls of `lag` and `diff` in these expressions, inner ones first."""
    found = (inner for node in nodes for inner in node.walk() if inner.calls(*LAGS))
    return tuple({call.label: call for call in found}.values())


def is_logical(node: Node) -> bool:
    """Whether an expression gives truth values."""
    if node.kind == "chain":
        return node.value[0] in (*COMPARISONS, "&", "|", "%in%")
    return (node.kind == "prefix" and node.value == "!") or node.calls(*MISSING_TESTS)
