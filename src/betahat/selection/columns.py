"""The columns of a model's terms, and of its submodels, in the orthonormal coordinates of the whole model's fit."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from betahat.arrays import Array
from betahat.design.layout import Layout
from betahat.design.schema import Schema
from betahat.formula.plan import Plan
from betahat.formula.variables import multiply
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.linalg.bordered import to_dense
from betahat.linalg.rank import rank_tolerance


@lru_cache(maxsize=64)
def hierarchy(plan: Plan) -> list[frozenset[int]]:
    """The margins of each term but the intercept."""
    terms = [frozenset(term.variables) for term in plan.terms[plan.intercept :]]
    return [
        frozenset(j for j, other in enumerate(terms) if other < own) if len(own) > 1 else frozenset() for own in terms
    ]


@lru_cache(maxsize=64)
def _forms(layout: Layout) -> list[str]:
    """Which columns span what each term adds to any model that holds its margins, however that model codes it.

    They are its "centred" ones, its "raw" ones, or one for each of its "cells".
    """
    plan, shifts, first, forms = layout.plan, layout.shift_terms, int(layout.plan.intercept), []
    for place, below in enumerate(hierarchy(plan), start=first):
        term, own, margins = plan.terms[place], layout.term_columns[place], [*range(first), *(j + first for j in below)]
        covered = {j for t in (*margins, place) for j in layout.term_columns[t]}
        centred = covered.issuperset(shifts.rows[(shifts.columns >= own.start) & (shifts.columns < own.stop)].tolist())
        lower = {frozenset(plan.terms[t].variables) for t in margins}
        contrasts = [v for v in term.variables if v.factor is not None and not term.full[term.factors.index(v.factor)]]
        coded_alike = all(frozenset(term.variables) - {variable} in lower for variable in contrasts)
        forms.append("cells" if not coded_alike else "centred" if centred else "raw")
    return forms


def _working_columns(schema: Schema, solved: LeastSquares) -> tuple[Array, Array]:
    """The working columns in orthonormal coordinates, and how much of each may be rounding."""
    factor = solved.factor
    triangle = to_dense(factor.triangle).copy()
    tolerances = rank_tolerance(schema.basis.rounding(factor.norms), factor.norms, solved.rows.count)
    if len(dependent := factor.dependent):
        # An aliased column becomes exactly the combination that the fit found it to be.
        triangle[:, dependent] -= triangle @ factor.null
        tolerances[dependent] = np.maximum(tolerances[dependent], factor.null_error)
    return triangle, tolerances


def term_columns(schema: Schema, solved: LeastSquares) -> list[tuple[Array, Array]]:
    """For each term but the intercept: its columns in orthonormal coordinates, and their tolerances."""
    layout, forms, parts = schema.layout, _forms(schema.layout), []
    working = raw = _working_columns(schema, solved)
    if set(forms) - {"centred"}:
        raw = schema.basis.raw_columns(working[0]), np.abs(schema.basis.raw_columns(np.diag(working[1]))).sum(axis=0)
    for place, form in enumerate(forms, start=layout.plan.intercept):
        columns, tolerances = working if form == "centred" else raw
        if form == "cells":
            coding = _cell_coding(layout, place)
            parts.append((columns @ coding, tolerances @ np.abs(coding)))
        else:
            own = layout.term_columns[place]
            parts.append((columns[:, own.start : own.stop], tolerances[own.start : own.stop]))
    return parts


def _cell_coding(layout: Layout, term: int) -> Array:
    """Combines the whole model's raw columns into the term with a column for every cell of its factors."""
    parts = []
    for piece in (piece for piece in layout.plan.pieces if piece.term == term):
        rows, columns, weights = layout.express(dict.fromkeys(piece.factors, "full"), piece.monomial)
        parts.append(np.zeros((layout.width, math.prod(layout.sizes[factor] for factor in piece.factors))))
        np.add.at(parts[-1], (rows, columns), weights)
    return np.hstack(parts)


def submodel_basis(schema: Schema, solved: LeastSquares, submodel: Schema, estimates: Estimates) -> Array:
    """The orthonormal basis of a submodel's `estimates`, in the coordinates of `Candidates.matrix`."""
    coding = _submodel_coding(schema.layout, submodel.layout)
    if _centres(submodel).items() <= _centres(schema).items():
        # The working columns are then the same functions, and nothing has to be uncentred at the cost of digits.
        slopes = coding @ to_dense(estimates.working.root)
    else:
        slopes = schema.basis.to_working(coding @ to_dense(estimates.user.root))
    return np.pad((to_dense(solved.factor.triangle) @ slopes)[schema.plan.intercept :], ((0, 1), (0, 0)))


def _centres(schema: Schema) -> dict[tuple[str, int | None], tuple[float, float]]:
    centring, keys = schema.reader.centring, [(base.node.key, base.column) for base in schema.plan.bases]
    return dict(zip(keys, zip(centring.shifts, centring.scales, strict=True), strict=True))


def _submodel_coding(layout: Layout, submodel: Layout) -> Array:
    """Combines the whole model's columns into a submodel's, which may code and order its factors differently."""
    coding = np.zeros((layout.width, submodel.width))
    variables = {variable.node.key: variable for variable in layout.plan.variables}
    for piece, own in zip(submodel.plan.pieces, submodel.piece_columns, strict=True):
        same = [variables[variable.node.key] for variable in submodel.plan.terms[piece.term].variables]
        factors = [variable.factor for variable in same if variable.factor is not None]
        kinds = dict(zip(factors, submodel.structure.kinds(piece).values(), strict=True))
        monomial = multiply(variable.monomials[j] for variable, j in zip(same, piece.choice, strict=True))
        rows, cells, weights = layout.express(kinds, monomial)
        shape = [layout.sizes[f] if kinds[f] == "full" else len(layout.codings[f].others) for f in factors]
        np.add.at(coding, (rows, own.reshape(shape).transpose(np.argsort(factors)).ravel()[cells]), weights)
    return coding
