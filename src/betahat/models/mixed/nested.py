"""One grouping, or several that are nested: eliminated level by level, in time proportional to the levels.

The groupings go from the finest to the coarsest. A level meets only its ancestors, so what is left of Z'Σ⁻¹Z at any
stage is one small matrix for each level: over its own effects, and then those of its ancestors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.models.mixed.blocks import (
    applied,
    flat,
    left_product,
    mapped,
    paired_traces,
    product,
    shrinkage,
    transposed,
)
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.mixed.elimination import Elimination


@dataclass(frozen=True)
class _Stage:
    """One grouping's elimination. With A and B the blocks of its own rows, for itself and for its ancestors:"""

    shrink: Array
    """R = (I + AΓ)⁻¹."""
    variance: Array
    """H = ΓR: the variance of a level's effects given the data and its ancestors' effects."""
    own: Array
    """RA."""
    upward: Array
    """RB."""


class Nested(Elimination):
    """Σ for a chain of nested groupings."""

    def __init__(self, products: CrossProducts, directions: Sequence[Array], theta: Array) -> None:
        super().__init__(products, directions, theta)
        self.log_det, self._stages = 0.0, list[_Stage]()
        update = None
        for place, covariance in enumerate(self.covariances):
            rows, q = products.with_ancestors[place], len(covariance)
            rows = rows if update is None else rows + update[:q]
            shrink, log_det = shrinkage(rows[:, :q], covariance)
            shrunk = product(shrink, rows)
            self.log_det += log_det
            self._stages.append(_Stage(shrink, left_product(covariance, shrink), shrunk[:, :q], shrunk[:, q:]))
            if rows.shape[1] > q:
                lost = product(transposed(rows[:, q:]), left_product(covariance, shrunk[:, q:]))
                update = self.products.to_parents(place, -lost if update is None else update[q:, q:] - lost)

    def forward(self, sums: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        before, after, carried = [], [], None
        for place, (stage, covariance) in enumerate(zip(self._stages, self.covariances, strict=True)):
            q = len(covariance)
            before.append(sums[place] if carried is None else sums[place] - carried[:, :q])
            after.append(applied(stage.shrink, before[-1]))
            if stage.upward.shape[1]:
                passed = applied(transposed(left_product(covariance, stage.upward)), before[-1])
                carried = self.products.to_parents(place, passed if carried is None else passed + carried[:, q:])
        return before, after

    def backward(self, partial: Sequence[Array]) -> list[Array]:
        solved, effects = list(partial), partial[-1][:, :0]
        for place in reversed(range(len(solved) - 1)):
            effects = np.concatenate([mapped(self.covariances[place + 1], solved[place + 1]), effects], axis=1)
            effects = effects.take(self.products.chain[place, place + 1].second, axis=-1)
            solved[place] = solved[place] - applied(self._stages[place].upward, effects)
        return solved

    def _onward(self, place: int) -> Array:
        """Y = [-ΓRB; I], which takes a matrix M over a level and its ancestors to Y'MY over the ancestors."""
        upward = self._stages[place].upward
        identity = np.broadcast_to(np.eye(upward.shape[1])[..., None], (upward.shape[1], *upward.shape[1:]))
        return np.concatenate([-left_product(self.covariances[place], upward), identity])

    @cached_property
    def _changes(self) -> list[Array]:
        """For each stage after the first: minus the derivative of its matrices in each earlier parameter."""
        changes: list[Array] = []
        for place, stage in enumerate(self._stages[:-1]):
            passed = product(transposed(stage.upward), left_product(self.directions[place], stage.upward))
            if place:
                onward = self._onward(place)
                passed = np.concatenate([product(transposed(onward), product(changes[-1], onward)), passed])
            changes.append(self.products.to_parents(place, passed))
        return changes

    def traces(self) -> Array:
        parts = zip(self.directions, self._stages, strict=True)
        traces = np.concatenate([flat(each) @ stage.own.sum(axis=-1).ravel() for each, stage in parts])
        for stage, changes in zip(self._stages[1:], self._changes, strict=True):
            q = len(stage.own)
            traces[: len(changes)] -= flat(changes[:, :q, :q]) @ stage.variance.ravel()
        return traces

    def squared_traces(self, exact: bool) -> Array:
        """Minus the Hessian of log det Σ, whose stages depend on earlier parameters through their matrices."""
        result, second = np.zeros((self.spans[-1].stop,) * 2), np.empty(0)
        for place, (stage, each, span) in enumerate(zip(self._stages, self.directions, self.spans, strict=True)):
            result[span, span] = paired_traces(stage.own, stage.own, each, each)
            q, earlier = len(stage.own), slice(span.start)
            if place:
                changes = self._changes[place - 1][:, :q, :q]
                scaled = product(stage.variance, changes)
                result[earlier, earlier] += flat(scaled) @ flat(transposed(scaled)).T
                result[earlier, earlier] -= 2 * np.tensordot(second[:, :, :q, :q], stage.variance, 3)
                shrunk = product(product(stage.shrink, changes), transposed(stage.shrink)).sum(axis=-1)
                result[earlier, span] = flat(shrunk) @ flat(each).T
                result[span, earlier] = result[earlier, span].T
            if stage.upward.shape[1]:
                second = self.products.to_parents(place, self._second_changes(place, second))
        return result

    def _second_changes(self, place: int, second: Array) -> Array:
        """Z'Σ⁻¹ΣᵢΣ⁻¹ΣⱼΣ⁻¹Z over the ancestors once this grouping is in Σ, from the `second` before it was."""
        stage = self._stages[place]
        moved = left_product(self.directions[place], stage.upward)
        own = product(transposed(moved)[:, None], product(stage.own, moved))
        if not place:
            return own
        onward = self._onward(place)
        changed = product(self._changes[place - 1][:, : len(stage.own)], onward)
        earlier = product(transposed(onward), product(second, onward))
        earlier -= product(transposed(changed)[:, None], product(stage.variance, changed))
        both = product(transposed(product(stage.shrink, changed))[:, None], moved)
        rows = [np.concatenate(row, axis=1) for row in ([earlier, both], [transposed(both).swapaxes(0, 1), own])]
        return np.concatenate(rows)

    def conditional_variances(self, codes: Sequence[Array], columns: Sequence[Array]) -> Array:
        # A new row may name a level under another parent than its own, so each grouping's part keeps its own path.
        total, paths = np.zeros(len(codes[0])), list[tuple[Array, Array]]()
        for place, (stage, covariance) in enumerate(zip(self._stages, self.covariances, strict=True)):
            q = len(covariance)
            paths.append((codes[place], np.pad(columns[place], ((0, stage.upward.shape[1]), (0, 0)))))
            for levels, row in paths:
                image = applied(stage.variance.take(levels, axis=-1), row[None, :q])[0]
                total += sum((image * other[:q]).sum(axis=0) * (levels == others) for others, other in paths)
            if stage.upward.shape[1]:
                onward, parents = transposed(self._onward(place)), self.products.chain[place, place + 1].second
                paths = [(parents[at], applied(onward.take(at, axis=-1), row[None])[0]) for at, row in paths]
        return total
