"""Several responses on the rows that are complete in all of them, from one pass: the multivariate linear model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import EPS, Array, all_between, label_index, row_norms
from betahat.data.source import Source
from betahat.design.build import make_reader, without_redundant_references
from betahat.design.cross_products import make_design
from betahat.design.design import Design
from betahat.design.planning import make_plan
from betahat.design.reader import Reader
from betahat.design.schema import Schema
from betahat.design.structure import structure_of
from betahat.errors import DataError, check_choice, listing
from betahat.formula.parts import Formula, parse_formula
from betahat.formula.plan import plan_of
from betahat.inference.anova import term_hypotheses
from betahat.inference.manova import COLUMNS, STATISTICS, multivariate_test
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import MILD_GROWTH, factorise, prior_weights
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.rows import Block, MappedRows
from betahat.linalg.triangular import factor_and_inverse
from betahat.models.grouped.solver import SAFE_LENGTHS
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd


def too_many_responses(labels: Sequence[str], design: Design) -> DataError:
    """The error for more responses than residual degrees of freedom."""
    return DataError(
        f"The {len(labels):,} responses ({listing(labels)}) have only {design.counts.nobs - design.factorise().rank:,} "
        "residual degrees of freedom, so their residual matrix is singular. Use fewer responses or terms."
    )


class JointResponses:
    """The design of a formula whose left side is `cbind(...)`, with the cross-products of all its responses."""

    def __init__(self, formula: Formula, source: Source, weights: Any, freq: Any) -> None:
        plan, sample = make_plan(formula, source, "numbers")
        design = make_design(*make_reader(plan, source, sample, weights, freq))
        self.design = without_redundant_references(design, lambda same: same)
        self.labels = [node.label for node in plan.responses]
        products = self.design.moments.several_targets
        assert products is not None
        self._products = products

    @property
    def has_gaps(self) -> bool:
        """Whether some row may have been left out that one response alone could use."""
        return any(name in self.design.counts.missing for name in self.design.plan.response_names)

    def _reader(self, place: int) -> Reader:
        """Of one response, on the same rows and with the same working columns."""
        plan, reader = self.design.plan, self.design.schema.reader
        formula = parse_formula(f"{plan.responses[place].text} ~ {plan.formula.right_text}")
        return replace(
            reader,
            structure=structure_of(plan_of(formula, plan.dot, plan.categorical, "numbers", plan.dropped)),
            centring=replace(reader.centring, targets=[reader.centring.targets[place]]),
            required=(*reader.required, *filter(self.design.source.holds, plan.response_names)),
        )

    def fit(self, place: int, restrict: Any = None) -> LinearFit:
        """One response's fit, by a pass of its own, so that it can tell later whether its rows have changed."""
        return fit_design(make_design(self._reader(place), self.design.source, self.design.schema.levels), restrict)

    def from_products(self, place: int, restrict: Any = None) -> LinearFit:
        """The same fit without that pass."""
        design, own = self.design, self._products[:, place]
        schema, square = Schema(self._reader(place), design.schema.levels), own[place - len(self.labels)]
        if schema.names != design.schema.names:
            raise DataError(f"{self.labels[place]} is both a response and a term. Leave it out on one side.")
        cross, total = own[: len(schema.names)], own[schema.layout.unit]
        moments = replace(design.moments, cross=cross, target_total=total, target_square=square, several_targets=None)
        return fit_design(Design(schema, design.source, design.counts, moments, None), restrict)

    @cached_property
    def _fits(self) -> list[LinearFit]:
        if self.design.counts.nobs - self.design.factorise().rank < len(self.labels):
            raise too_many_responses(self.labels, self.design)
        return [self.from_products(place) for place in range(len(self.labels))]

    @cached_property
    def _whitening(self) -> Array:
        """W with W'EW = I, for the residuals' sums of squares and products E."""
        solved, totals = [fit.solved for fit in self._fits], self._products[-len(self.labels) :]
        factor, effects = solved[0].factor, np.array([each.effects for each in solved])
        coef = np.array([each.coef for each in solved])
        sizes = np.hypot(np.sqrt(totals.diagonal()), row_norms(coef * factor.norms))
        if factor.is_mild and all_between(sizes, *SAFE_LENGTHS):
            _, kept, inverse = factor_and_inverse(totals - effects @ effects.T, sizes / MILD_GROWTH)
            if kept.all() and row_norms(to_dense(inverse).T * sizes).max() <= MILD_GROWTH:
                return to_dense(inverse)
        # Subtracting has cancelled too many digits, so the residuals are taken from the rows.
        shifts = np.abs(self.design.schema.reader.centring.targets) * math.sqrt(self.design.moments.weight)
        units = np.array([each.total_norm or 1.0 for each in solved])
        rounding = (np.array([each.noise for each in solved]) / EPS * MILD_GROWTH + shifts) / units
        rows = MappedRows(self.design, partial(_residuals_as_columns, coef.T, units))
        errors = factorise(rows, rows.reduce(lambda b: b.x.gram(b.weights)), lambda _: rounding, prior_weights, None)
        if errors.rank < len(units):
            involved = [label for label, row in zip(self.labels, to_dense(errors.null), strict=True) if row.any()]
            fault = "is fitted perfectly" if len(involved) == 1 else "depend on each other, given the terms"
            raise DataError(
                f"The residual matrix is singular: {listing(involved)} {fault}. "
                f"Leave out {listing([self.labels[j] for j in errors.dependent])}."
            )
        return np.asarray(to_dense(errors.root) / units[:, None])

    def manova(self, statistic: str, type: int) -> pd.DataFrame:
        """The table of `Fits.manova`."""
        check_choice("statistic", statistic, STATISTICS)
        check_choice("type", type, (1, 2, 3))
        whitening, first, layout = self._whitening, self._fits[0], self.design.schema.layout
        by_response = [
            term_hypotheses(layout, fit.estimates, type, first.margins, fit.solved.factor) for fit in self._fits
        ]
        rows = [
            multivariate_test(statistic, np.column_stack([h.step for h in own]) @ whitening, own[0].df, first.df_resid)
            for own in zip(*by_response, strict=True)
        ]
        columns = dict(zip(COLUMNS, np.reshape(rows, (-1, len(COLUMNS))).T, strict=True))
        untestable = [label for label, df in zip(layout.plan.labels, columns["df"], strict=True) if not df]
        is_bound = statistic == "roy" and any(own.df > 1 for own in by_response[0])
        return result_table(
            columns,
            label_index(tuple(layout.plan.labels), "term"),
            f"MANOVA of {listing(self.labels)}, type {type}",
            facts=[self.design.describe_rows(), f"{STATISTICS[statistic]}, with its F approximation"],
            notes=["For a term of several df, this F is an upper bound, so its p-value is too small."] * is_bound,
            reasons=dict.fromkeys(untestable, "confounded with the terms that it is adjusted for"),
        )


def _residuals_as_columns(coef: Array, units: Array, block: Block) -> Block:
    return replace(block, x=DenseMatrix((block.target - block.x.times(coef)) / units[:, None]), low=None)
