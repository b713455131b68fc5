"""A linear mixed model reduced to its cross-products, and the search for its covariance parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import ConvergenceError, DataError, NotIdentifiedError, listing
from betahat.linalg.crosstab import CrossTabs
from betahat.linalg.rows import Block
from betahat.models.mixed.apart import Apart
from betahat.models.mixed.blocks import flat
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.mixed.crossed import Crossed
from betahat.models.mixed.elimination import Elimination, Independent
from betahat.models.mixed.nested import Nested
from betahat.models.mixed.terms import RandomGrouping
from betahat.models.reml.likelihood import NO_INFORMATION, Likelihood, Model
from betahat.models.reml.parameters import Block as Parameters
from betahat.models.reml.parameters import SemiDefinite, theta_of
from betahat.models.reml.search import Maximum, SearchError, highest, score
from betahat.runtime.memory import require_memory

MOST_CROSSED_EFFECTS = 10_000
"""Outside the largest of crossed groupings. They are factored as one dense matrix."""
_FEW_LEVELS = 10
"""With fewer levels, several effects for each can give the likelihood several maxima. Unequal levels can with more."""
_EXACT_FIT = 1e7  # a search that fails with the variances so far above σ² was on its way to σ = 0
_NO_RESIDUAL = 1e-4  # effective residual df: with fewer, σ² has vanished beside the other variances
_WITHIN_REACH = 20.0  # of the best deviance: in a large model, a start further away is not searched from
# Speed thresholds: the effects from which exact Hessians are put off to the last step.
_MANY_EFFECTS, _MANY_CROSSED_EFFECTS = 2000, 100


@dataclass(frozen=True)
class Problem:
    """The `groupings` are in the order of the `products`."""

    groupings: Sequence[RandomGrouping]
    products: CrossProducts
    nobs: int
    reml: bool

    @staticmethod
    def of(
        design: Design, groupings: Sequence[RandomGrouping], root: Array, coef: Array, norm: float, reml: bool
    ) -> Problem:
        """One pass over the rows. S is the design times `root`, and the residuals of `coef`, whose length is `norm`."""
        effects, width = sum(len(own.coefficients) * own.levels.size for own in groupings), len(root) + 1
        what = f"A model with {effects:,} random effects and {len(root):,} fixed columns"
        require_memory(6 * effects * width, what, "Make a factor of many levels a random term, or pool its levels.")

        def of_block(block: Block) -> tuple[CrossTabs, tuple[Array, ...]]:
            columns = [grouping.columns(block) for grouping in groupings]
            residuals, weights = (block.target - block.x.times(coef)) / norm, block.weighted(np.ones(block.size))
            sums = tuple(np.empty((width, len(own.values), own.size)) for own in columns)
            for own, out in zip(columns, sums, strict=True):
                for j, values in enumerate(own.values):
                    both = weights if values is None else block.weighted(values)
                    out[:-1, j], out[-1, j] = block.x.grouped(both, own.codes, own.size), own.sums(both * residuals)
            return CrossTabs.of(columns, block.weights), sums

        # Every block makes sums for all levels, so it needs several rows a level to keep the time linear.
        tables, sums = design.reduce(of_block, least=min(4 * max(own.levels.size for own in groupings), 2**25 // width))
        basis = np.zeros((width, root.shape[1] + 1))
        basis[:-1, :-1], basis[-1, -1] = root, 1
        products, order = CrossProducts.of(tables, [(basis.T @ flat(own)).reshape(-1, *own.shape[1:]) for own in sums])
        return Problem([groupings[t] for t in order], products, design.count, reml)

    @cached_property
    def directions(self) -> list[Array]:
        return [grouping.directions for grouping in self.groupings]

    def covariance(self, theta: Array) -> Elimination:
        """Σ at θ."""
        kind = Nested if self.products.is_nested else Apart if self.products.parts else Crossed
        return kind(self.products, self.directions, theta)

    @cached_property
    def model(self) -> Model:
        effects = [grams[0].size for grams in self.products.grams]
        crossed = 0 if self.products.is_nested else sum(effects[1:])
        is_large = sum(effects) > _MANY_EFFECTS or crossed > _MANY_CROSSED_EFFECTS
        return Model(self.covariance, self.nobs, self.reml, is_large)

    def independent(self) -> Likelihood:
        """The likelihood where every variance is 0."""
        return Likelihood(Independent(self.products, self.directions), self.nobs, self.reml)

    def check_size(self) -> None:
        """Refuse crossed groupings whose dense matrix is beyond the limit, or beyond memory."""
        if self.products.is_nested:
            return
        counts = [own.other_effects[-1].stop for _, own in self.products.parts or [([], self.products)]]
        count, (first, *others) = max(counts), self.groupings
        sizes = listing(f"{own.label} has {own.levels.size:,} levels" for own in others)
        what = f"A model with {count:,} crossed effects beside those of {first.label} ({sizes})"
        remedy = "Pool levels, fit a sample of them, or absorb a factor with lm('y ~ x | a + b')."
        if count > MOST_CROSSED_EFFECTS:
            raise DataError(f"{what} is beyond the limit of {MOST_CROSSED_EFFECTS:,}. {remedy}")
        require_memory((len(self.directions[0]) + 5) * np.square(counts).sum(), what, remedy)

    def check_determined(self, independent: Likelihood, with_residual: bool = True) -> None:
        """Raise where the design leaves some variance undetermined, and say why.

        `with_residual` is False for a model that has no residual variance to tell the others from.
        """
        if not len(lost := independent.undetermined(with_residual)):
            return
        owners = [(g, c) for g in self.groupings for c in g.components for _ in range(c.size * (c.size + 1) // 2)]
        labels, grouping = list(dict.fromkeys(owners[i][1].label for i in lost)), owners[lost[0]][0]
        name, sums = grouping.label, self.products.sums[[own is grouping for own in self.groupings].index(True)]
        is_fixed = np.square(sums[:-1]).sum() > (1 - math.sqrt(NO_INFORMATION)) * grouping.weight * sums[0].size
        if is_fixed:
            why = f"the fixed terms already fit every level of {name}. Keep {name} as either fixed or random"
        elif grouping.levels.size == self.nobs:
            why = f"each level of {name} has one row, so its variance is the residual variance. Remove the term"
        elif len({owners[i][0].label for i in lost}) > 1:
            why = "their effects cannot be told apart, as when two groupings divide the rows alike. Remove one"
        else:
            why = (
                f"the rows within the levels of {name} are too few or too alike to tell its variances from each other, "
                "from the residual variance or from the fixed terms. Remove an effect from it, or write || for |"
            )
        raise NotIdentifiedError(f"The data cannot determine the variance of {' and '.join(labels)}: {why}.")

    def origin(self) -> list[SemiDefinite]:
        """The point at which every variance is 0."""
        return [
            SemiDefinite(np.eye(own.size), np.zeros(own.size), 1 / grouping.weight)
            for grouping in self.groupings
            for own in grouping.components
        ]

    def maximise(self, independent: Likelihood) -> Maximum:
        """The highest maximum of the likelihood."""
        reach = _WITHIN_REACH if self.model.is_large else math.inf
        try:
            best = highest(self.model, score(self.model, self.origin(), independent), self._other_starts, reach)
        except SearchError as error:
            if any(isinstance(b, SemiDefinite) and b.spreads[0] ** 2 > _EXACT_FIT * b.unit for b in error.point):
                raise ConvergenceError(
                    "The fixed and random terms together fit the rows exactly, or all but exactly, so the residual "
                    "variance is 0 and the likelihood has no maximum. Remove a random term, or average the rows "
                    "within each level."
                ) from None
            raise
        likelihood, point = best.likelihood, best.point
        left = likelihood.df * (1 - theta_of(point) @ likelihood.scale_overlap)
        if left > _NO_RESIDUAL or any(block.held for block in point):
            return best
        place = next(place for place, block in enumerate(point) if block.freedom)
        held: Any = point[place]
        return highest(self.model, ([*point[:place], replace(held, held=True), *point[place + 1 :]], likelihood))

    def _other_starts(self, point: Sequence[Any]) -> Iterator[list[Parameters]]:
        """Points far from a maximum, in the matrices that may have another: singular ones, or those of few levels."""
        is_singular, has_few = any(block.rank < block.size for block in point), []
        for grouping, grams in zip(self.groupings, self.products.grams, strict=True):
            sizes = np.trace(grams)
            # The number of equal levels that carry as much information. Very unequal ones can disagree.
            effective = sizes.sum() ** 2 / (sizes @ sizes)
            is_unequal = effective < len(sizes) / 2 or sizes.min() < sizes.mean() / 3
            most = 4 * _FEW_LEVELS if is_unequal else _FEW_LEVELS * (len(grams) > 1)
            has_few += [is_singular or effective < most] * len(grouping.components)
        inside = [SemiDefinite.of(b.matrix + b.unit / 10 * np.eye(b.size), b.unit) for b in point]
        for place in np.flatnonzero(has_few).tolist():
            for block in _far_from(point[place], self.nobs / self.groupings[0].levels.size):
                yield [*inside[:place], block, *inside[place + 1 :]]

    def refit(self, sums: Sequence[Array]) -> Maximum:
        """The maximum for another response, whose `sums` take the place of Z'WS."""
        problem = replace(self, products=self.products.with_sums(sums))
        return problem.maximise(problem.independent())


def _far_from(block: SemiDefinite, rows: float) -> Iterator[SemiDefinite]:
    """Covariance matrices unlike this one: small, large, and nearly singular along its axes and between them."""
    small, large = block.unit / 30, 10 * (block.spreads[0] ** 2 + block.unit * rows)
    identity = np.eye(block.size)
    if block.rank:
        yield SemiDefinite.of(small * identity, block.unit)
    yield SemiDefinite.of(large * identity, block.unit)
    first = block.axes[:, 0]
    for axis in block.axes.T[1:]:
        for direction in (axis, (first + axis) / math.sqrt(2), (first - axis) / math.sqrt(2)):
            yield SemiDefinite.of(small * identity + large / 10 * np.outer(direction, direction), block.unit)
