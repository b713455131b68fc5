"""The marginal likelihood of a generalised linear mixed model, with its exact gradient.

The linear predictor is η = Xβ + Au, where u is standard normal and A = ZΛ. Λ has one triangular root of a covariance
matrix for all levels of a grouping. The integral over u is taken around its mode given the data: by Laplace's
approximation, or for one scalar term by adaptive Gauss-Hermite quadrature (Pinheiro and Bates, 1995), of which
Laplace's is the case of one node.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.matrices import Matrix, resolved
from betahat.models.glm.families import Family
from betahat.models.glm.responses import Totals
from betahat.models.glmer.precision import Precision, factoriser
from betahat.models.mixed.blocks import mapped
from betahat.models.reml.parameters import spans_of

_MODE_PRECISION = 1e-7
"""The change in any linear predictor at which the modes have settled. That last step is still taken, to first order."""
_DIFFERENCE_STEP = 3e-5
"""The relative step of a central difference, which then has about 9 correct digits."""
_SUM_ROUNDING = 1e-12
"""The share of the deviance by which rounding can raise it."""
_MOST_STEPS = 200


@dataclass(frozen=True)
class RandomColumns:
    """One grouping's part of Z."""

    codes: Array
    count: int
    """The number of levels."""
    columns: Array
    """q x n, each with a mean square of 1."""
    sizes: Sequence[int]
    """Those of the diagonal blocks of the effects' covariance matrix."""

    @cached_property
    def free(self) -> Array:
        """q x q: which entries of the covariance's root are parameters."""
        return np.asarray(block_diag(*map(np.tri, self.sizes)), bool)


@dataclass(frozen=True)
class Mode:
    """The most probable effects given the data, with each row's η, score and observed information there."""

    effects: Array
    eta: Array
    score: Array
    information: Array
    precision: Precision
    loadings: Array
    """The entries of A, as k x n."""
    height: float
    """Half the deviance, plus half the effects' sum of squares."""
    last_move: Array
    """The last step's change in η, which `information` and `precision` have not followed."""


class MarginalLikelihood:
    """Minus the log-likelihood, as a function of one vector. Call its methods with floating-point warnings off.

    That vector holds a step along each of the `axes` of the coefficients, from those in `offset`; the free entries of
    each root; and last 1 / √θ, if `finds_theta`. Any values are allowed: a variance of 0 is an ordinary point.
    """

    def __init__(
        self,
        family: Family,
        response: tuple[Array, Array | None],
        totals: Totals,
        fixed: tuple[Matrix, Array, Array],
        groupings: Sequence[RandomColumns],
        finds_theta: bool,
    ) -> None:
        """`response` holds y and the weights, and `fixed` the design, its `axes` and the `offset`."""
        self.family, self.totals, self.groupings, self.finds_theta = family, totals, groupings, finds_theta
        (self.y, self.weights), (self.x, self.axes, self.offset) = response, fixed
        self.rank = self.axes.shape[1]
        self.spans = _spans([int(grouping.free.sum()) for grouping in groupings], self.rank)
        """Where each root lies in the vector."""
        self.size = self.spans[-1].stop + finds_theta
        self._rows = _spans([len(grouping.columns) for grouping in groupings])
        self._effects = _spans([len(grouping.columns) * grouping.count for grouping in groupings])
        self._places = np.vstack(
            [
                span.start + len(grouping.columns) * grouping.codes + np.arange(len(grouping.columns))[:, None]
                for grouping, span in zip(groupings, self._effects, strict=True)
            ]
        )
        self._factorise = factoriser(self._places, self._effects[0].stop, self._effects[-1].stop)
        self.mode: Mode | None = None
        """At the last point evaluated. The next search for the modes starts from it."""

    def roots(self, point: Array) -> list[Array]:
        """Each grouping's Λ."""
        roots = [np.zeros(grouping.free.shape) for grouping in self.groupings]
        for root, grouping, span in zip(roots, self.groupings, self.spans, strict=True):
            root[grouping.free] = point[span]
        return roots

    def family_at(self, point: Array) -> Family:
        """The family, with the θ of this point."""
        return replace(self.family, theta=float(1 / np.square(point[-1]))) if self.finds_theta else self.family

    def rows(self, family: Family, eta: Array) -> tuple[Array, Array, Array]:
        """Each row's weighted half deviance, score and observed information."""
        half_deviance, score, information = family.rows(self.y, eta, observed=True)
        if self.weights is None:
            return half_deviance, score, information
        return half_deviance * self.weights, score * self.weights, information * self.weights

    def _times(self, loadings: Array, effects: Array) -> Array:
        """A u."""
        terms: Array = loadings * effects.take(self._places)
        return np.asarray(terms[0] if len(terms) == 1 else terms.sum(axis=0))

    def _cross(self, loadings: Array, values: Array) -> Array:
        """A'v."""
        return np.bincount(self._places.ravel(), (loadings * values).ravel(), self._effects[-1].stop)

    def find_mode(self, point: Array) -> Mode:
        """Newton's method with step halving, from where the last mode predicts this one."""
        family, fixed = self.family_at(point), self.offset + self.x.times(self.axes @ point[: self.rank])
        parts = [mapped(root.T, own.columns) for root, own in zip(self.roots(point), self.groupings, strict=True)]
        loadings = parts[0] if len(parts) == 1 else np.vstack(parts)
        # A failed start falls back on effects of 0.
        base, step, height = np.zeros(self._effects[-1].stop), np.zeros(self._effects[-1].stop), math.inf
        if (last := self.mode) is not None:
            score = last.score - last.information * (fixed + self._times(loadings, last.effects) - last.eta)
            step = last.effects + last.precision.solve(self._cross(loadings, score) - last.effects)
            height = 2 * last.height + len(step)
        for _ in range(_MOST_STEPS):
            eta = fixed + self._times(loadings, effects := base + step)
            half_deviance, score, information = self.rows(family, eta)
            if not (reached := float(half_deviance.sum() + effects @ effects / 2)) <= height + _SUM_ROUNDING * (
                1 + height
            ):
                step, height, last = step / 2 if last is None else base, height if last is None else math.inf, None
                continue
            precision, slopes = self._factorise(loadings, information), self._cross(loadings, score) - effects
            base, step, height, last = effects, precision.solve(slopes), reached, None
            move = self._times(loadings, step)
            if max(move.max(initial=0), -move.min(initial=0)) < _MODE_PRECISION:
                height, score = height - float(step @ slopes) / 2, score - information * move
                self.mode = Mode(base + step, eta + move, score, information, precision, loadings, height, move)
                return self.mode
            if not math.isfinite(precision.log_det + height):
                break
        raise ConvergenceError("The random effects could not be estimated. Simplify the random terms.")

    def value(self, point: Array, nodes: int) -> float:
        """Minus the log-likelihood, by quadrature with so many nodes."""
        return self._evaluate(point, nodes, False)[0]

    def with_gradient(self, point: Array, nodes: int) -> tuple[float, Array]:
        """`value`, and its gradient."""
        value, gradient = self._evaluate(point, nodes, True)
        if self.finds_theta:
            mode, step = self.mode, np.zeros(self.size)
            step[-1] = 3 * _DIFFERENCE_STEP * max(abs(point[-1]), (1 + self.totals.total / self.totals.weight) ** -0.5)
            rise = self.value(point + step, nodes) - self.value(point - step, nodes)
            gradient, self.mode = np.append(gradient, rise / (2 * step[-1])), mode
        return value, gradient

    def _evaluate(self, point: Array, nodes: int, with_gradient: bool) -> tuple[float, Array]:
        """Laplace's value is the mode's height plus half of log det M. The gradient follows the mode as it moves."""
        family, mode = self.family_at(point), self.find_mode(point)
        loadings, own = mode.loadings, mode.effects.take(self._places)
        solved = mode.precision.solve_rows(loadings)
        bend = (
            self._information_slope(family, mode) * np.einsum("ij,ij->j", loadings, solved) / 2
        )  # of ½ log det M in η
        value = mode.height + mode.precision.log_det / 2 - self.totals.loglik(family, 0, 0)
        pull: Any = 0.0
        if nodes == 1:
            score, moment = mode.score, mode.score * own
        else:
            gain, score, moment, pull, share = self._quadrature(family, mode, nodes)
            value, bend, solved = value - gain, bend * share, solved * share
        value += float(bend @ mode.last_move)
        if not with_gradient:
            return value, np.empty(0)
        response = mode.precision.solve(self._cross(loadings, bend) + pull)  # to a change in the modes' equations
        by_eta = bend - mode.information * self._times(loadings, response)
        by_loading = by_eta * own - moment + mode.score * response.take(self._places) + mode.information * solved
        by_root = [
            np.dot(g.columns, by_loading[rows].T)[g.free] for g, rows in zip(self.groupings, self._rows, strict=True)
        ]
        return value, np.concatenate([self.x.cross(by_eta - score) @ self.axes, *by_root])

    def _information_slope(self, family: Family, mode: Mode) -> Array:
        """The derivative of each row's observed information in η."""
        if not family.canonical:
            ahead, behind = (self.rows(family, mode.eta + side * _DIFFERENCE_STEP)[2] for side in (1, -1))
            return np.asarray((ahead - behind) / (2 * _DIFFERENCE_STEP))
        if family.kind != "binomial":
            return mode.information
        mean = self.y - (mode.score if self.weights is None else mode.score / self.weights)
        return np.asarray(mode.information * (1 - 2 * mean))

    def _quadrature(self, family: Family, mode: Mode, nodes: int) -> tuple[float, Array, Array, Array, Array]:
        """What more nodes change, for one scalar term. They lie at û + τx, where τ² is the variance at the mode û.

        Gives the gain in log-likelihood over Laplace's; the posterior means of each row's score, and of its score times
        u; the value's derivative in each û; and for each row the share of log τ's derivative that the nodes leave.
        """
        codes, loading, count = self._places[0], mode.loadings[0], len(mode.effects)
        spread = np.sqrt(mode.precision.solve(np.ones(count)))
        reach, lowest = loading * spread.take(codes), self.rows(family, mode.eta)[0]
        total, pull, turn = np.zeros((3, count))
        mean_score, moment = np.zeros((2, len(codes)))
        for node, weight in zip(*special.roots_hermitenorm(nodes), strict=True):
            effects, (half_deviance, score, _) = (
                mode.effects + node * spread,
                self.rows(family, mode.eta + node * reach),
            )
            rise = np.bincount(codes, half_deviance - lowest, count) + (effects**2 - mode.effects**2) / 2
            mass = np.nan_to_num(np.exp(np.log(weight / math.sqrt(2 * math.pi)) + node * node / 2 - rise))
            score = np.where((by_row := mass.take(codes)) > 0, by_row * score, 0)
            slope = mass * effects - np.bincount(codes, loading * score, count)
            total, pull, turn = total + mass, pull + slope, turn + node * slope
            mean_score, moment = mean_score + score, moment + node * score
        by_row = total.take(codes)
        moment = (mode.effects.take(codes) * mean_score + spread.take(codes) * moment) / by_row
        return (
            float(np.log(total).sum()),
            mean_score / by_row,
            moment,
            pull / total,
            (1 - spread * turn / total).take(codes),
        )

    def overlap(self, mode: Mode) -> Array:
        """A'WX, along the `axes`."""
        parts = []
        for grouping, rows in zip(self.groupings, self._rows, strict=True):
            sums = [
                self.x.grouped(mode.information * row, grouping.codes, grouping.count) for row in mode.loadings[rows]
            ]
            parts.append(np.stack(sums, axis=-1).reshape(len(self.axes), grouping.count * len(sums)))
        return np.asarray(np.hstack(parts).T @ self.axes)

    def fixed_information(self, mode: Mode) -> Array:
        """X'WX less what the effects take from it, along the `axes`: nearly the Hessian in the coefficients."""
        whole, overlap = self.axes.T @ (resolved(self.x.gram(mode.information)) @ self.axes), self.overlap(mode)
        return np.asarray(whole - overlap.T @ mode.precision.solve(overlap))

    def effects(self, mode: Mode) -> list[tuple[Array, Array]]:
        """For each grouping: the modes of u, q x levels, and their covariances given the data, q x q x levels."""
        found = []
        for grouping, rows, span in zip(self.groupings, self._rows, self._effects, strict=True):
            q = len(grouping.columns)
            covariances = np.tile(np.eye(q)[..., None], grouping.count)
            for j, k in product(range(q), repeat=2):
                covariances[j, k, grouping.codes] = mode.precision.inverse_at(rows.start + j, rows.start + k)
            found.append((mode.effects[span].reshape(-1, q).T, covariances))
        return found


def _spans(sizes: Sequence[int], start: int = 0) -> list[slice]:
    return spans_of([start, *sizes])[1:]
