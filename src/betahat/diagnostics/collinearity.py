"""How nearly the columns of a design depend on each other, from its triangular factor alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array, label_index, row_norms
from betahat.design.design import Design
from betahat.design.schema import Schema
from betahat.diagnostics.centred_coding import centred_coding
from betahat.inference.covariance import Covariance, unit_rows
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import estimable_hypothesis, sort_equations
from betahat.inference.terms import vanishing
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.triangular import orthonormal_basis
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

_CONSTANT = 1e-14
"""A column whose spread is a smaller share of its length is constant to within rounding."""
_ORTHOGONAL = 1e-8
"""Unit vectors with a smaller inner product are orthogonal but for rounding."""


def _geometry(schema: Schema, factor: Cholesky) -> Estimates:
    return Estimates.of(schema.names, schema.basis, factor, np.zeros(len(schema.names)), Covariance(1, 1))


def inflation(design: Design, factor: Cholesky) -> pd.DataFrame:
    """Fox and Monette's (1992) generalised variance inflation factor of each term.

    It is 1 / ∏(1 - ρ²) over the canonical correlations ρ of the term's columns with the others, where variables are
    centred and factors sum-coded before they interact. Any absorbed effects are taken out of all columns first.
    """
    schema = design.schema
    layout, estimates, triangle = schema.layout, _geometry(schema, factor), to_dense(factor.triangle)
    constant = np.zeros((factor.rank, 0))
    if layout.constant is not None:
        constant = orthonormal_basis((triangle @ layout.constant)[:, None], complement=False)[0]
    means = design.raw_moments.totals / design.raw_moments.weight - schema.constants
    if layout.constant is not None:  # under the factor's own weights
        ones = triangle @ layout.constant
        means = ones @ triangle / row_norms(ones[None])[0] ** 2
    coding = centred_coding(layout, schema.basis.raw_columns(means))

    def centred(working: Array) -> Array:
        return schema.basis.raw_columns(working) if coding is None else working @ schema.basis.to_working(coding[0])

    columns = centred(triangle - constant @ (constant.T @ triangle))
    norms = row_norms(columns.T)
    varies = norms > _CONSTANT * row_norms(centred(triangle).T)
    columns *= varies
    is_margin = np.zeros(layout.width, bool) if coding is None else np.count_nonzero(coding[1], axis=1) > 1

    def directions(side: Array) -> Array:
        """Of the part of these columns that the others do not span."""
        if coding is None or not is_margin[side].any():
            return vanishing(estimates, side).directions
        equations = sort_equations(estimates.user, coding[1][side], np.zeros(len(side)))
        return estimable_hypothesis(estimates, equations.estimable).directions

    # For one column beside the constant, it is the ratio of the variances with and without the other columns.
    is_plain = varies & ~is_margin & estimates.estimable & (layout.constant is None or layout.constant == 0)
    factors, dfs = [], []
    with np.errstate(all="ignore"):
        ratios = np.square(norms * estimates.user.spreads)
        for span in layout.term_columns[layout.plan.intercept :]:
            if len(span) == 1 and is_plain[span.start]:
                factors.append(ratios[span.start])
                dfs.append(1)
                continue
            # The correlations are the same from the other side, which is cheaper where it has fewer columns.
            turn = (
                layout.plan.intercept and factor.rank == layout.width and len(span) + 1 < layout.width < 2 * len(span)
            )
            side = np.r_[1 : span.start, span.stop : layout.width] if turn else np.array(span)
            own = orthonormal_basis(columns[:, side], complement=False)[0]
            apart = directions(side)
            if np.abs(overlap := apart.T @ constant).max(initial=0) > _ORTHOGONAL:
                apart = apart @ orthonormal_basis(overlap)[1]
            sines = np.linalg.svd(apart.T @ own, compute_uv=False)
            factors.append(np.exp(-2 * np.log(sines).sum()) if len(sines) == own.shape[1] > 0 else np.inf)
            dfs.append(len(span) if turn else own.shape[1])
    gvif, df = np.array(factors), np.array(dfs, np.int64)
    index = label_index(tuple(layout.plan.labels), "term")
    return result_table(
        {"gvif": gvif, "df": df, "se_factor": gvif ** (0.5 / np.maximum(df, 1))},
        index,
        "Variance inflation factors",
        notes=["se_factor is how many times larger the other terms make a term's standard errors."],
        reasons=dict.fromkeys(index[np.isinf(gvif)], "confounded with other terms"),
    )


def condition_indices(schema: Schema, factor: Cholesky) -> pd.DataFrame:
    """A row for each singular value of the design with columns of unit length, not centred."""
    import pandas as pd

    columns: Array = schema.basis.raw_columns(to_dense(factor.triangle)).T
    _, singular, axes = np.linalg.svd(unit_rows(columns, row_norms(columns)).T)
    singular = np.append(singular, np.zeros(len(axes) - len(singular)))
    # All the variance of a coefficient that is not estimable comes from the exact dependencies.
    estimable, exact = _geometry(schema, factor).estimable, np.arange(len(axes)) >= factor.rank
    shares = np.square(axes / np.where(exact, 1, singular)[:, None]) * (exact[:, None] != estimable)
    with np.errstate(all="ignore"):
        values = np.column_stack([singular.max(initial=0) / singular, shares / shares.sum(axis=0)])
    frame = pd.DataFrame(values, pd.RangeIndex(1, len(axes) + 1, name="dimension"), ["condition_index", *schema.names])
    return result_table(
        frame, None, "Condition indices, with the share of each coefficient's variance in each dimension"
    )
