"""The protocols through which a model joins what all fits share. A fit joins one by defining its methods."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from betahat.present.numbers import number

if TYPE_CHECKING:
    from betahat.inference.distributions import Test
    from betahat.inference.sandwich.scores import Scores
    from betahat.present.grid import Grid
    from betahat.resampling.draws import Resampler


@runtime_checkable
class HasScores(Protocol):
    """A fit with estimating equations. It gets every robust covariance through `robust()`."""

    def scores(self) -> Scores:
        """Each row's contribution to the estimating equations, and the bread of the sandwich."""


@runtime_checkable
class Resamplable(Protocol):
    """A fit that can be made again on resampled data. It gets `bootstrap()`."""

    def resampler(self) -> Resampler:
        """What fits the model on resampled rows or errors."""


@runtime_checkable
class Comparable(Protocol):
    """A fit with its own test of nested models, which `betahat.compare` then uses."""

    def compare(self, other: Any) -> Test:
        """Test this fit against another of its class. Either may be the larger."""


@dataclass
class Description:
    """What a summary says of a fit besides its title and its coefficients. Each entry is one line."""

    facts: list[str]
    """Above the coefficients: the rows used, the groups, the error structure."""
    statistics: list[str] = field(default_factory=list)
    """Below them: how well the model fits."""
    notes: list[str] = field(default_factory=list)
    """Last: whatever needs the reader's care."""
    tables: list[Grid] = field(default_factory=list)
    """Straight after the coefficients: further estimates, such as the variances of random terms."""


def statistic_lines(statistics: Mapping[str, float]) -> list[str]:
    """The figures that are defined, as "name = value" on one line."""
    figures = [f"{name} = {number(value, 5)}" for name, value in statistics.items() if not math.isnan(value)]
    return ["   ".join(figures)] if figures else []
