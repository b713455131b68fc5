"""Confidence intervals for the means of a generalised linear mixed model, with the levels' effects."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.inference.distributions import t_critical
from betahat.inference.prediction import COLUMNS
from betahat.linalg.bordered import to_dense
from betahat.linalg.rows import Block
from betahat.models.glmer.precision import Precision
from betahat.models.mixed.prediction import EffectsPredictor
from betahat.models.mixed.terms import filled, seen_only


@dataclass(frozen=True)
class Posterior:
    """The normal approximation to the standardised effects u given the data."""

    precision: Precision
    pull: Array
    """How far the modes of u fall when the coefficients rise along each column of their root."""


@dataclass(kw_only=True)
class GlmerPredictor(EffectsPredictor):
    """The variance of a linear predictor's error counts that of the coefficients and that of the effects."""

    posterior: Posterior

    @property
    def needs_dense(self) -> bool:
        return False

    def of_block(self, block: Block) -> Array:
        from scipy.sparse import csr_array

        estimate, values, places, size = self.linear(block), [], [], 0
        for own in self.random.groupings:
            columns, q = seen_only(own.terms.columns(block)), own.working_root.shape[1]
            values.append(own.working_root.T @ np.nan_to_num(filled(columns)))
            places.append(size + q * columns.codes + np.arange(q)[:, None])
            size += q * columns.size
        entries = np.vstack(values).T
        starts = entries.shape[1] * np.arange(block.size + 1)
        rows = csr_array((entries.ravel(), np.vstack(places).T.ravel(), starts), (block.size, size))
        loadings = block.x.times(to_dense(self.estimates.working.root)).T - rows @ self.posterior.pull
        variance = np.square(loadings).sum(axis=1) + self.posterior.precision.forms(rows)
        se = np.where(np.isfinite(estimate), np.sqrt(variance), np.nan)
        assert self.level is not None
        margin = se * t_critical((1 - self.level) / 2, math.inf)
        found = dict(zip(COLUMNS, (estimate, se, estimate - margin, estimate + margin), strict=True))
        return np.array(list((self.scale.applied(found) if self.scale else found).values()))
