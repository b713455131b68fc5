"""The profile likelihood of the Box-Cox power λ, and the search for its highest peak.

With u = log(y / geometric mean) / s, where s makes the largest |u| 1, everything depends on the *exponent* x = λ s.
-2 log L is n log RSS(x) plus a constant, where RSS(x) is that of regressing (exp(x u) - 1) / x on the design.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import EPS, Array
from betahat.design.design import Design
from betahat.errors import ConvergenceError, DataError
from betahat.inference.linear import hidden_constant
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.least_squares import solve
from betahat.linalg.matrices import resolved
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, HeldRows, MappedRows, in_slices, join
from betahat.linalg.search import minimise_downhill, root_beyond

_TERMS = 16
_REACH = 0.75
"""The distance from a centre of x within which `_TERMS` terms of the Taylor series give float64 accuracy."""
_CANCELLATION = 1e-6
"""An RSS below this share of the cross-products that it is made of has fewer than 10 digits, and is recomputed."""
_LARGEST = 60.0
"""Of |x|. Here the largest transformed value is 10²⁶ times a typical one."""
_SCAN = np.concatenate([np.arange(0.125, 6, 0.25), np.geomspace(6.125, _LARGEST, 30)])
"""Where peaks are looked for, on both sides. RSS is a sum of exponentials in x with rates up to 2, so it is smooth."""
_SAMPLE_ROWS = 1000
_MOST_PEAKS = 4
_PRECISION = 1e-12
"""Of the x at a confidence limit."""


@dataclass(frozen=True)
class _Transform:
    log_mean: float
    spread: float
    spans_constant: bool

    def logs(self, block: Block) -> Array:
        return np.asarray((np.log(block.response) - self.log_mean) / self.spread)

    def level(self, x: Any) -> Any:
        """Without a constant among the columns, the -1 in (y^λ - 1) / λ matters."""
        ratio = self.log_mean / self.spread
        return 0.0 if self.spans_constant else ratio * special.exprel(-x * ratio)

    def values(self, block: Block, x: Any) -> Array:
        u = self.logs(block)
        return np.asarray((u if np.all(x == 0) else np.expm1(x * u) / x) + self.level(x))

    def as_target(self, x: float, block: Block) -> Block:
        return replace(block, target=self.values(block, x), low=block.low and (block.low[0], np.zeros(block.size)))


class Profile:
    """-2 times the profile log-likelihood of λ, up to a constant.

    One pass regresses the terms of y^λ's Taylor series on the design, which gives the likelihood for a whole cell of λ.
    """

    def __init__(self, design: Design) -> None:
        self._design, self._factor = design, design.factorise()
        self.nobs = design.counts.nobs
        self.label = label = design.plan.response_label
        share = max(_SAMPLE_ROWS, 3 * self._factor.rank) / design.count

        def logarithms(block: Block) -> list[tuple[Any, ...]]:
            if not block.size:
                return []
            if block.response.min() <= 0:
                row = int((block.response <= 0).argmax())
                raise DataError(
                    f"Box-Cox needs a positive response, and {label} is {block.response[row]:g} in "
                    f"{block.row_name(row)}. Add a constant, as in I({label} + 1), or use glm()."
                )
            logs, sample = np.log(block.response), block if share >= 1 else block.sampled(max(share, 1.5 / block.size))
            return [(logs.sum() if block.freq is None else logs @ block.freq, logs.min(), logs.max(), sample)]

        totals, lows, highs, samples = zip(*design.reduce(logarithms), strict=True)
        self._sample = join(samples)
        self.log_mean = float(sum(totals) / self.nobs)
        if max(highs) == min(lows) or self.nobs <= self._factor.rank + 1:
            raise DataError("The response is constant, or the terms fit any transform of it exactly, so no λ is best.")
        self._spread = float(max(max(highs) - self.log_mean, self.log_mean - min(lows)))
        self.radius = _REACH / self._spread
        self.spans_constant = (
            design.schema.layout.constant is not None
            or hidden_constant(design, self._factor, design.moments) is not None
        )
        self._transform = _Transform(self.log_mean, self._spread, self.spans_constant)
        self._cells: dict[float, tuple[Array, Array]] = {}

    def _centre(self, x: float) -> float:
        """Of a cell that holds x: one that is known already, if possible. A tiny x needs the cell about 0."""
        known = (centre for centre in self._cells if abs(x - centre) <= _REACH and (not centre or abs(x) > _REACH / 16))
        return next(known, x if abs(x) > _REACH / 3 else 0.0)

    def _cell(self, centre: float) -> tuple[Array, Array]:
        """The lengths of the series' terms, and their Gram matrix once the design is regressed out."""
        if centre not in self._cells:
            factor, logs = self._factor, self._transform.logs
            rotate = factor.growth > MILD_GROWTH

            def products(block: Block) -> tuple[Array, Array]:
                u = logs(block)
                terms = np.empty((_TERMS + 2, block.size))
                terms[0], terms[1] = 1, np.expm1(centre * u)
                np.multiply(terms[1] + 1, u, out=terms[2])
                for k in range(3, len(terms)):
                    np.multiply(terms[k - 1], u, out=terms[k])
                weighted = block.weighted(terms)
                cross = np.dot(block.x.times(factor.root), weighted.T) if rotate else block.x.cross(weighted)
                return cross_product(terms, block.weights), cross

            gram, cross = self._design.reduce(in_slices(products, factor.rank if rotate else 1))
            along = cross if rotate else factor.root.T @ cross
            self._cells[centre] = np.sqrt(gram.diagonal()), gram - along.T @ along
        return self._cells[centre]

    def _refitted(self, x: float) -> tuple[float, float]:
        """The root of RSS(x) by the solver of `lm`, and how much of it may be rounding."""
        rows = MappedRows(self._design, partial(self._transform.as_target, x))
        cross, square = rows.reduce(lambda b: (b.x.cross(b.weighted(b.target)), b.weighted(b.target) @ b.target))
        solution = solve(rows, self._factor, cross, float(square))
        return solution.residual_norm, solution.noise

    @np.errstate(all="ignore")
    def _at(self, x: float) -> float:
        lengths, left = self._cell(centre := self._centre(x))
        step, orders = x - centre, np.arange(1, _TERMS + 1)
        series = step ** (orders - 1) / special.factorial(orders)
        weights = np.concatenate(
            [[self._transform.level(x)], [1 / x, *(series * step / x)] if centre else [0, *series]]
        )
        rss, size = weights @ left @ weights, np.abs(weights) @ lengths
        if rss < _CANCELLATION * size**2 < np.inf:
            rss = max(self._refitted(x)) ** 2
        value = self.nobs * float(np.log(rss))
        return value if math.isfinite(value) else math.inf

    def __call__(self, lmbda: float) -> float:
        return self._at(lmbda * self._spread)

    @np.errstate(all="ignore")
    def _likely_peaks(self) -> list[float]:
        """The x at which a sample of the rows has a peak, from the highest down."""
        block, points, factor = self._sample, np.concatenate([-_SCAN[::-1], _SCAN]), self._factor
        if block.size < self._design.count:
            factor = self._design.factorise(resolved(block.x.gram(block.weights)), rows=HeldRows([block]))
        residuals = self._transform.values(block, points[:, None])
        noise = np.square(16 * EPS) * np.vecdot(block.weighted(residuals), residuals)
        for _ in range(2):
            residuals = residuals - block.x.times(factor.solve(block.x.cross(block.weighted(residuals))))
        rss = np.nan_to_num(np.maximum(np.vecdot(block.weighted(residuals), residuals), noise), nan=np.inf)
        padded = np.concatenate([[np.inf], rss, [np.inf]])
        peaks = np.flatnonzero((rss < padded[:-2]) & (rss <= padded[2:]))
        return list(points[peaks[rss[peaks].argsort()][:_MOST_PEAKS]].tolist()) or [0.0]

    @cached_property
    def _peaks(self) -> list[tuple[float, float]]:
        """The value and x of each local peak, from the highest down."""
        found = [minimise_downhill(self._at, x, _REACH / 24, -_LARGEST, _LARGEST) for x in self._likely_peaks()]
        return sorted((self._at(x), x) for x in found)

    @cached_property
    def best(self) -> float:
        """The maximum-likelihood estimate of λ."""
        value, x = self._peaks[0]
        # A perfect fit is a sharp peak. One that stays perfect beside x is only where the digits ran out.
        if abs(x) < _LARGEST and math.isfinite(value) and not self._is_rounding(x, value):
            return x / self._spread
        raise ConvergenceError(
            "The likelihood keeps rising as λ grows without bound. Give lmbda=, or check the response for outliers."
        )

    def _is_rounding(self, x: float, value: float) -> bool:
        if value > self.nobs * math.log(_CANCELLATION * self._cell(self._centre(x))[0].max() ** 2):
            return False
        residual, noise = self._refitted(x + math.copysign(_REACH / 6, x))
        return residual < 100 * noise

    def limit(self, side: int, drop: float) -> float:
        """The outermost λ on one side (-1 or 1) at which -2 log L is `drop` above its minimum."""
        ceiling = self(self.best) + drop
        start = side * max(side * x for value, x in self._peaks if value < ceiling)
        step = side * _REACH / math.sqrt(self.nobs)
        found = root_beyond(lambda x: min(self._at(x) - ceiling, 1e300), start, step, side * _LARGEST, _PRECISION)
        return side * math.inf if found is None else found / self._spread
