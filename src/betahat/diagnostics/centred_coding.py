"""The same model with its variables centred, and its factors sum-coded, before they interact."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from betahat.arrays import Array
from betahat.design.layout import Layout
from betahat.formula.variables import Monomial, Variable, multiply

_Margin = tuple[dict[int, str], Monomial, Array, Array]
"""What is left of a piece without one variable (factor columns times a monomial), the piece's columns as those
columns x the variable's own, and the centres of the latter."""


def centred_coding(layout: Layout, means: Array) -> tuple[Array, Array] | None:
    """T and its inverse, where X T is the centred design; None where nothing interacts.

    `means` are those of X's columns. A variable is centred only where the model holds the margins that make this a
    mere change of basis; absorbed effects hold the constant.
    """
    from scipy.sparse import coo_array, eye_array

    interacting = dict.fromkeys(v for term in layout.plan.terms if len(term.variables) > 1 for v in term.variables)
    if not interacting or (layout.constant is None and not layout.plan.absorbed):
        return None
    coding = inverse = identity = eye_array(layout.width, format="csr")
    for variable in interacting:
        margins = list(_margins(layout, variable, means))
        if not margins or any(layout.structure.routes(kinds, monomial) is None for kinds, monomial, _, _ in margins):
            continue
        shift = 0 * identity
        for kinds, monomial, own, centres in margins:
            rows, wanted, weights = layout.express(kinds, monomial)
            places = rows.repeat(len(centres)), own[wanted].ravel()
            shift = shift + coo_array((np.outer(weights, centres).ravel(), places), shift.shape)
        # A margin's own columns are not shifted again, so the square of `shift` is 0.
        if not (shift @ shift).count_nonzero():
            coding, inverse = (identity - shift) @ coding, inverse @ (identity + shift)
    return coding.toarray(), inverse.toarray()


def _margins(layout: Layout, variable: Variable, means: Array) -> Iterator[_Margin]:
    """For each piece that holds the variable. A factor with a column for every level is left as it is."""
    plan = layout.plan
    for piece, own in zip(plan.pieces, layout.piece_columns, strict=True):
        chosen = dict(zip(plan.terms[piece.term].variables, piece.choice, strict=True))
        if variable not in chosen:
            continue
        kinds = layout.structure.kinds(piece)
        if variable.factor is None:
            rest = multiply(other.monomials[j] for other, j in chosen.items() if other is not variable)
            yield kinds, rest, own[:, None], np.array([_mean(layout, variable.monomials[chosen[variable]], means)])
        elif kinds.pop(variable.factor) == "contrast":
            omitted = plan.terms[piece.term].omitted
            sizes = [layout.sizes[factor] - count for factor, count in zip(piece.factors, omitted, strict=True)]
            axis, entries = piece.factors.index(variable.factor), layout.codings[variable.factor].entries(False)
            cells = np.moveaxis(own.reshape(sizes), axis, -1).reshape(math.prod(sizes) // sizes[axis], sizes[axis])
            yield kinds, piece.monomial, cells, np.bincount(entries.columns, entries.values) / entries.shape[0]


def _mean(layout: Layout, monomial: Monomial, means: Array) -> float:
    """The weighted mean of a numeric column; 0 where the model does not span it, so that it is not known."""
    if not layout.structure.routes({}, monomial):
        return 0.0
    rows, _, weights = layout.express({}, monomial)
    return float(means[rows] @ weights)
