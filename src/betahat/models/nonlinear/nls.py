"""Non-linear least squares, with exact derivatives from the formula."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.opening import open_source
from betahat.design.build import build_design
from betahat.errors import (
    BetahatError,
    DataError,
    FormulaError,
    suggestion,
)
from betahat.formula.evaluate import not_finite
from betahat.formula.names import CONSTANTS
from betahat.formula.parts import Formula, parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.least_squares import length
from betahat.linalg.rows import Block
from betahat.models.equations.parameters import named_start
from betahat.models.nonlinear.fit import NonlinearFit, curve_variables
from betahat.models.nonlinear.mean_function import MeanFunction

_ROUNDING = 1e-13
"""The share of the response's length by which rounding can move an exact fit."""


def nls(formula: str, data: Any, *, start: Mapping[str, float], weights: Any = None) -> NonlinearFit:
    """Fit a curve by least squares.

    Parameters
    ----------
    formula
        The response, and arithmetic in columns and parameters, as in "y ~ a * x / (b + x)".
    data
        As in `lm`.
    start
        A first value for each parameter, by name.
    weights
        Inverse variances: a column's name or an array.

    Examples
    --------
    >>> assay = {"dose": [0.02, 0.06, 0.11, 0.22, 0.56, 1.1], "rate": [61, 102, 131, 155, 196, 203]}
    >>> nls("rate ~ top * dose / (half + dose)", assay, start={"top": 1, "half": 1}).coef.round(3).tolist()
    [212.396, 0.064]
    """
    if not isinstance(formula, str) or not hasattr(start, "keys") or (parsed := parse_formula(formula)).left is None:
        raise BetahatError('nls() takes a formula such as "y ~ a * exp(b * x)", and start={"a": 1, "b": 0.1}.')
    if parsed.further_text:
        raise FormulaError(
            "nls() takes no absorbed effects or instruments, so its formula has no bar. Write a parameter for each "
            "effect into the curve. For the logical 'or', use parentheses, as in a * (x < 0 | x > 1)."
        )
    names, point = named_start(start)
    source = open_source(data, [name for name in parsed.names if name not in names and name not in CONSTANTS])
    variables = curve_variables(parsed, names, source.names)
    _check_names(parsed, names, variables, source.names)
    design = build_design(f"{parsed.left.text} ~ 0", source, weights=weights, required=variables, load=True)
    if (df := design.count - len(names)) <= 0:
        raise DataError(
            f"{design.count} rows are too few for {len(names)} parameters. Add rows, or simplify the curve."
        )
    block = design.joined()
    # The fit keeps its own copy, since these columns are not among those that the design watches for changes.
    columns = {name: column[np.arange(design.count)] for name, column in design.columns(variables).items()}
    curve = MeanFunction(parsed, names, columns, design.count)
    _check_defined(curve, point, block)
    found = curve.residuals(block.response, block.weights).minimise(point)
    covariance = Covariance(found.residual_norm / math.sqrt(df), df, noise=_ROUNDING * length(block.response))
    return NonlinearFit(
        estimates=Estimates.plain(names, found.point, found.root, covariance),
        nobs=design.count,
        df_resid=df,
        formula=formula,
        iterations=found.iterations,
        _residual_norm=found.residual_norm,
        design=design,
        _curve=curve,
    )


def _check_names(formula: Formula, parameters: Sequence[str], variables: list[str], columns: Sequence[str]) -> None:
    if unused := [name for name in parameters if all(node.value != name for node in formula.predictor_nodes)]:
        raise FormulaError(f"start names {unused[0]!r}, which the right side of the formula does not use. Remove it.")
    for node in formula.predictor_nodes:
        if node.value in variables and node.value not in columns:
            hint = suggestion(node.value, [*columns, *parameters])
            raise node.error(f"{node.value!r} is neither a column nor in start. {hint}")


def _check_defined(curve: MeanFunction, start: Array, block: Block) -> None:
    for name, column in curve.columns.items():
        if isinstance(column, np.ndarray) and (infinite := np.isinf(column)).any():
            raise not_finite(repr(name), column, block.row_name, int(infinite.argmax()))
    if not (finite := np.isfinite(curve.values(start))).all():
        raise DataError(
            f"The curve is undefined in {block.row_name(int(finite.argmin()))} "
            "at the starting values. Start where it is defined."
        )
