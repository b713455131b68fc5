"""The absorbed effects that go with a fit's coefficients, and predictions from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.source import Source
from betahat.design.absorbed import AbsorbedDesign, WithinMatrix, within_block
from betahat.design.absorbed_terms import has_levels
from betahat.design.absorption import Absorption
from betahat.design.parts import chunk_of
from betahat.design.schema import Schema
from betahat.inference.covariance import DfRule, StructuredDfRule, dfs_by
from betahat.inference.estimates import ESTIMABILITY_TOLERANCE, Estimates, Space
from betahat.inference.functions import LinearFunctions
from betahat.inference.prediction import NewError, Predictor
from betahat.linalg.absorb.rank import spanning_tree
from betahat.linalg.absorb.within import level_values
from betahat.linalg.bordered import Operator, to_dense
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.matrices import Matrix
from betahat.linalg.rows import Block

_PROBE_TOLERANCE = 1e-6
"""A random null vector of unit size moves a determined prediction by up to 1e-8, and any other by 1e-3 or more."""


@dataclass(frozen=True)
class LevelEffects:
    """The a of the linear predictor Zθ + Da, for the columns Z as they are."""

    absorbed: Absorption
    coef: Array
    relations: Array
    """p x m: for each aliased column, a v such that Zv is a sum of effects."""
    relation_effects: Array
    """m x width: those effects."""
    relation_sizes: Array
    """For each relation, the typical size of its terms in a row."""
    means: Array
    """The weighted means over the rows of each column of Z, and last of Da."""
    weight: float

    @staticmethod
    def of(design: AbsorbedDesign, space: Space) -> LevelEffects:
        """Those for the working coefficients in `space`."""
        transform, relations = design.transform, to_dense(space.null)
        coef = transform.effects[-1] - space.coef @ transform.effects[:-1]
        coef[: design.absorbed.terms.levels[0].size] += design.shift
        sizes = np.sqrt(np.abs(design.raw_moments.gram.diagonal()) / design.raw_moments.weight) @ np.abs(relations)
        shares = design.absorbed.solver.equations.column_totals() / design.moments.weight
        means, effects = np.append(transform.effects[:-1] @ shares, coef @ shares), relations.T @ transform.effects[:-1]
        return LevelEffects(design.absorbed, coef, relations, effects, sizes, means, design.moments.weight)

    def at_average(self, functions: LinearFunctions) -> LinearFunctions:
        """Functions of θ with the average effect added, as a further coefficient.

        That is the mean of the linear predictor, which is uncorrelated with θ, less the columns' means times θ.
        """
        space, covariance, means = functions.space, functions.covariance, self.means[:-1]
        root, null, slack = (to_dense(matrix) for matrix in (space.root, space.null, space.slack))
        root = np.block([[root, np.zeros((len(root), 1))], [-means @ root, np.array([self.weight**-0.5])]])
        slack = np.vstack([slack, np.abs(means) @ slack + ESTIMABILITY_TOLERANCE * self.relation_sizes])
        fixed = None if space.fixed_below is None else np.append(space.fixed_below, 0.0)
        wider = Space(np.append(space.coef, self.means[-1]), root, np.vstack([null, -means @ null]), slack, fixed)
        if not covariance.is_classical:
            own = np.zeros((root.shape[1] - 1, 0)) if covariance.unknown is None else covariance.unknown
            unknown = np.pad(own, ((0, 1), (0, 1)))
            unknown[-1, -1] = 1
            meat = None if covariance.meat is None else np.pad(to_dense(covariance.meat), (0, 1))
            rule = covariance.df_rule and _WithoutLast(covariance.df_rule)
            covariance = replace(covariance, meat=meat, unknown=unknown, df_rule=rule)
        matrix = np.pad(functions.matrix, ((0, 0), (0, 1)), constant_values=1.0)
        return LinearFunctions(matrix, wider, covariance, functions.constants)

    def determines(self, x: Matrix, columns: Sequence[LevelColumns]) -> Array:
        """Which rows have a prediction that is the same for every solution."""
        known = has_levels(columns)
        for pair in self.absorbed.pairs:
            if pair.count > 1:
                first, second = (own.take(columns[t].codes) for t, own in zip(pair.terms, pair.labels, strict=True))
                known &= first == second
        absolute = [replace(term, values=[v if v is None else np.abs(v) for v in term.values]) for term in columns]
        for null in self.absorbed.null:
            bound = _PROBE_TOLERANCE + ESTIMABILITY_TOLERANCE * level_values(absolute, np.abs(null))
            known &= np.abs(level_values(columns, null)) <= bound
        for relation, effects, size in zip(self.relations.T, self.relation_effects, self.relation_sizes, strict=True):
            sizes = x.absolute().times(np.abs(relation)) + level_values(absolute, np.abs(effects)) + size
            known &= np.abs(x.times(relation) - level_values(columns, effects)) <= ESTIMABILITY_TOLERANCE * sizes
        return known

    def by_term(self, schema: Schema, estimates: Estimates) -> dict[str, Any]:
        """The effects that go with the user's coefficients, as a Series for each term's levels and each slope."""
        import pandas as pd

        terms, named = self.absorbed.terms, schema.basis.to_working(estimates.user.coef)
        coef = self.coef.copy()
        if self.relations.size:
            scales = np.abs(self.relations).max(axis=0)
            steps = np.linalg.lstsq(self.relations / scales, estimates.working.coef - named)[0] / scales
            coef += steps @ self.relation_effects
        parts = [coef[span].reshape(-1, levels.size) for span, levels in zip(terms.spans, terms.levels, strict=True)]
        for part, centres, scales in zip(parts, terms.centres, terms.scales, strict=True):
            part[1:] *= scales[:, None]
            part[0] -= np.einsum("jl,jl->l", part[1:], centres)
        parts[0][0] += schema.constants @ named
        for pair, side in reversed(spanning_tree(self.absorbed.pairs, range(len(parts)))):
            own, other, labels = parts[pair.terms[side]][0], parts[pair.terms[1 - side]][0], pair.labels[side]
            shifts = own[::-1][places_in(labels[::-1], pair.count)]
            own -= shifts[labels]
            other += shifts[pair.labels[1 - side]]
        found = {}
        for term, levels, part in zip(terms.parts.absorbed, terms.levels, parts, strict=True):
            label, index = term.grouping.label, terms.parts.labelled(term.grouping, levels.index)
            for key, values in zip([label, *(f"{label}[{node.label}]" for node in term.slopes)], part, strict=True):
                found[key] = pd.Series(values, index, name=key)
        return found


@dataclass(frozen=True)
class _WithoutLast(StructuredDfRule):
    """A rule for loadings that have one more coordinate, of unknown variance."""

    rule: DfRule

    def of_loadings(self, loadings: Operator) -> Array:
        return dfs_by(self.rule, to_dense(loadings)[:, :-1])

    def joint(self, directions: Array) -> tuple[float, float]:
        return self.rule.joint(directions[:, :-1])


@dataclass
class AbsorbedPredictor(Predictor):
    """Adds each row's effects to the prediction. With `level`, the covariance must be the classical one."""

    design: AbsorbedDesign = field(kw_only=True)
    effects: LevelEffects = field(kw_only=True)

    def __post_init__(self) -> None:
        # `effects` decides what is estimable, since a relation among the columns holds only up to the effects.
        space = self.estimates.working
        determined = replace(space, null=np.empty((len(space.coef), 0)), slack=np.empty((len(space.coef), 0)))
        self.estimates = replace(self.estimates, working=determined)
        if self.level is not None:
            absorbed, own, scale = self.effects.absorbed, self.error, self.estimates.covariance.scale
            basis = absorbed.basis("An interval for a prediction")

            def spread(block: Block) -> Array:
                columns = absorbed.terms.columns(chunk_of(block))
                columns = [replace(term, codes=np.maximum(term.codes, 0)) for term in columns]
                of_effects = scale * np.sqrt(np.maximum(basis.quadratic(columns), 0))
                return np.asarray(np.hypot(of_effects, own.of_block(block)) if own else of_effects)

            self.error = NewError(spread, own.columns if own else ())

    @property
    def extra(self) -> Sequence[str]:
        return [*super().extra, *self.schema.plan.part_names]

    def columns_read(self, source: Source) -> list[str]:
        terms = self.effects.absorbed.terms
        for term, levels in zip(terms.parts.absorbed, terms.levels, strict=True):
            pairs = zip(term.grouping.factors, levels.is_text, strict=True)
            source.expect(text=[node.value for node, is_text in pairs if is_text and node.kind == "name"])
        return super().columns_read(source)

    def of_block(self, block: Block) -> Array:
        if isinstance(block.x, WithinMatrix):
            return super().of_block(block)
        columns = self.effects.absorbed.terms.columns(chunk_of(block))
        known = self.effects.determines(block.x, columns)
        if self.level is None:
            block = replace(block, offset=block.with_offset(level_values(columns, self.effects.coef)))
        else:
            block = within_block(block, columns, self.design.transform, self.design.shift)
        return np.where(known, super().of_block(block), math.nan)
