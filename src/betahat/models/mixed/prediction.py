"""Predictions from a mixed model, with the levels' effects or without, and their intervals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.source import Source
from betahat.design.parts import chunk_of
from betahat.design.schema import Schema
from betahat.formula.names import CONSTANTS, column_nodes
from betahat.inference.distributions import t_critical
from betahat.inference.prediction import COLUMNS, Predictor
from betahat.linalg.rows import Block
from betahat.models.mixed.blocks import mapped
from betahat.models.mixed.effects import RandomEffects
from betahat.models.mixed.elimination import Elimination
from betahat.models.mixed.terms import filled, seen_only
from betahat.models.reml.df import SamplingErrors, tidy_df


def random_columns(schema: Schema, with_groups: bool = True) -> list[str]:
    """The columns that the random terms read."""
    nodes = [n for term in schema.plan.random for n in (term.effects, *(term.grouping.factors if with_groups else ()))]
    names = (name.value for node in nodes for name in column_nodes(node))
    return [name for name in dict.fromkeys(names) if name in schema.reader.required or name not in CONSTANTS]


@dataclass(kw_only=True)
class EffectsPredictor(Predictor):
    """Adds the levels' predicted effects to the linear predictor, if it is `conditional`. It gives no intervals."""

    random: RandomEffects
    conditional: bool = True

    @property
    def extra(self) -> Sequence[str]:
        return [
            *super().extra,
            *(random_columns(self.schema, self.conditional) if self.conditional or self.error else ()),
        ]

    def columns_read(self, source: Source) -> list[str]:
        """A file's column of labels such as 007 stays text where the fit's levels are text."""
        names = super().columns_read(source)
        for own in self.random.groupings if self.conditional else ():
            factors = zip(own.terms.grouping.factors, own.terms.levels.is_text, strict=True)
            source.expect(text=[node.value for node, is_text in factors if is_text and node.kind == "name"])
        return names

    def linear(self, block: Block) -> Array:
        """The linear predictor: NaN where it is not estimable, or where a column of a random term is missing."""
        space = self.estimates.working
        estimate = block.with_offset(block.x.times(space.coef))
        if space.null.shape[1]:
            estimate[~space.determines(block.x)] = np.nan
        if self.conditional:
            estimate = estimate + self.random.linear(chunk := chunk_of(block))
            for terms in (own.terms for own in self.random.groupings):
                estimate[terms.parts.groups(terms.grouping, chunk).codes < 0] = np.nan
        return estimate

    def of_block(self, block: Block) -> Array:
        estimate = self.linear(block)
        return (self.scale.inverse(estimate) if self.scale else estimate)[None]


@dataclass(kw_only=True)
class MixedPredictor(EffectsPredictor):
    """With intervals, from the variance of the prediction error (Henderson, 1975, Biometrics 31, 423-447)."""

    covariance: Elimination
    whitener: Array
    sigma: float
    sampling_errors: SamplingErrors

    @property
    def needs_dense(self) -> bool:
        return False

    def of_block(self, block: Block) -> Array:
        estimate = self.linear(block)
        loadings, (scales, moves) = block.x.times(self.estimates.working.root), self.sampling_errors
        # The variance besides that of the coefficients, over σ², and how each sampling error moves it through θ.
        rest, changes = np.zeros(block.size), np.zeros((len(moves), block.size))
        groupings, covariance = [own.terms for own in self.random.groupings], self.covariance
        if self.conditional:
            every = [own.columns(chunk_of(block)) for own in groupings]
            seen = [seen_only(columns) for columns in every]
            values = [np.nan_to_num(filled(columns)) for columns in seen]
            rest += covariance.conditional_variances([columns.codes for columns in seen], values)
            for columns, matrix, scores in zip(seen, covariance.covariances, covariance.scores, strict=True):
                loadings = loadings - self.whitener.T @ columns.times(
                    mapped(matrix, scores[:-1]).reshape(len(loadings), columns.width)
                )
            unseen = [filled(columns) * (columns.codes < 0) for columns in every]
        elif self.error:
            unseen = [filled(own.columns(block, with_levels=False)) for own in groupings]
        if self.error:
            rest += np.square(self.error.of_block(block) / self.sigma)
            rest += _forms(covariance.covariances, unseen)
            changes += [_forms(covariance.matrices(move), unseen) for move in moves]
        loadings = np.nan_to_num(loadings.T)
        fixed = np.square(self.estimates.covariance.se(loadings) / self.sigma)
        # The two estimated variances are taken to err together, which gives the fewest df and is exact for one stratum.
        error = fixed * np.sqrt(2 / self.estimates.covariance.dfs(loadings))
        error += np.linalg.norm(changes + np.outer(scales, rest), axis=0)
        total = np.where(np.isfinite(estimate), fixed + rest, np.nan)
        df: Any = tidy_df(np.where(error > 0, 2 * np.square(total / error), 1))
        assert self.level is not None
        se = self.sigma * np.sqrt(total)
        margin = se * t_critical((1 - self.level) / 2, df)
        columns_ = dict(zip(COLUMNS, (estimate, se, estimate - margin, estimate + margin), strict=True))
        return np.array(list((self.scale.applied(columns_) if self.scale else columns_).values()))


def _forms(matrices: Sequence[Array], columns: Sequence[Array]) -> Array:
    """For each row, the sum over the groupings of z'Γz."""
    return np.asarray(sum((m @ z * z).sum(axis=0) for m, z in zip(matrices, columns, strict=True)))
