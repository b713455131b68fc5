"""Tests and limits about corrected estimates, for a fit whose own are too biased to centre them on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.inference.covariance import Adjust, Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns, tested_columns
from betahat.inference.hypothesis import Hypothesis
from betahat.linalg.bordered import Operator


@dataclass(frozen=True)
class Corrected:
    """The corrected estimates, in the fit's orthonormal coordinates."""

    bias: Array
    """The fit's estimates less the corrected ones."""
    meat: Array
    """Their covariance under the model, as `Covariance.meat`."""
    shrinkage: float
    """How far they move when the fit's estimates move by 1, which carries a sandwich covariance over to them."""


@dataclass(frozen=True)
class BiasCorrection:
    """A `Pivot`. Functions may have further coordinates, such as the average absorbed effect, which it leaves alone."""

    known: Corrected | Callable[[], Corrected]
    """A function where it is dear, to be called at first use."""

    @cached_property
    def found(self) -> Corrected:
        """The corrected estimates."""
        return self.known if isinstance(self.known, Corrected) else self.known()

    def _in_coordinates(self, covariance: Covariance, width: int) -> tuple[Array, Covariance]:
        """The bias, and the covariance of the corrected estimates."""
        found, meat = self.found, np.eye(width)
        rank, plain = len(found.bias), replace(covariance, pivot=None)
        meat[:rank, :rank] = found.meat
        own = replace(plain, scale=plain.scale * found.shrinkage) if plain.is_sandwich else replace(plain, meat=meat)
        return np.pad(found.bias, (0, width - rank)), own

    def columns(
        self,
        columns: Columns,
        loadings: Operator,
        covariance: Covariance,
        nulls: Any,
        level: float,
        alternative: str,
        adjust: Adjust | None,
    ) -> Columns:
        """The table keeps its estimates and standard errors."""
        bias, own = self._in_coordinates(covariance, loadings.shape[1])
        values, se = columns["estimate"] - loadings @ bias, own.se(loadings)
        found = tested_columns(
            values, se, columns["df"], np.zeros(len(se)), columns["estimable"], level, alternative, nulls, adjust
        )
        return found | {name: columns[name] for name in ("estimate", "se")}

    def test(self, directions: Array, distances: Array, covariance: Covariance) -> Test:
        """Wald's test of the corrected estimates."""
        bias, own = self._in_coordinates(covariance, len(directions))
        return Hypothesis(directions, distances - bias @ directions).test(own, quiet=True)

    def applied(self, estimates: Estimates) -> Estimates:
        """The corrected estimates themselves."""
        bias, own = self._in_coordinates(estimates.covariance, len(self.found.bias))
        working, user = (
            replace(space, coef=space.coef - space.root @ bias) for space in (estimates.working, estimates.user)
        )
        return replace(estimates, working=working, user=user, known_covariance=own)
