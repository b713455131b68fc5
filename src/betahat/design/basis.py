"""The map between the user's columns X and the centred, scaled columns Z that are fitted in their place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import mul
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.layout import Layout
from betahat.linalg.double_double import DoubleDouble

_DENSE_WIDTH = 150  # speed: up to so many columns, M is an array and not a sparse matrix


class Basis:
    """Z = X M, so Z's coefficients θ are β = M θ. Both span the same space.

    Beside absorbed effects, which span the constant, each column of Z differs from that of X M by a constant.
    """

    def __init__(self, layout: Layout, shifts: Sequence[float], scales: Sequence[float]) -> None:
        self._layout = layout
        self._terms = terms = layout.shift_terms
        self._shifts = [shift * scale for shift, scale in zip(shifts, scales, strict=True)]
        self._values = self._entries(-1)
        self.scales: Array | None = None
        if any(scale != 1 for scale in scales):
            of_rows = [math.prod(scales[b] ** k for b, k in monomial) for monomial in layout.structure.monomials]
            self.scales = np.array(of_rows)[layout.column_rows]
        self._map = self._matrix(self._values) if len(terms.rows) else None

    def _entries(self, sign: int) -> Array:
        """The entries of M, for `sign` -1, or of its inverse, beside the diagonal and before any scaling."""
        shifts = sign * np.array(self._shifts, np.float64)
        products = [math.prod(shifts[base] ** power for base, power in taken) for taken in self._terms.powers]
        entries: Array = self._terms.weights * np.array(products)[self._terms.which]
        return entries

    def _matrix(self, values: Array) -> Any:
        """The identity plus these entries."""
        width, terms = self._layout.width, self._terms
        if width <= _DENSE_WIDTH:
            return np.bincount(terms.flat, values, width * width).reshape(width, width) + np.eye(width)
        from scipy.sparse import csr_array, eye_array

        return csr_array((values, (terms.rows, terms.columns)), (width, width)) + eye_array(width, format="csr")

    def _scaled(self, coef: Array) -> Array:
        return coef if self.scales is None else (coef.T * self.scales).T

    def to_user(self, coef: Array) -> Array:
        """M coef: working coefficients, or the columns of a root, in terms of the user's columns."""
        return self._scaled(coef if self._map is None else self._map.dot(coef))

    def magnitudes(self, coef: Array) -> Array:
        """|M| |coef|: the size of the terms that `to_user` adds up."""
        return self._scaled(np.abs(coef) if self._map is None else abs(self._map) @ np.abs(coef))

    def to_user_exactly(self, parts: Sequence[Array]) -> Array:
        """M times the sum of `parts`, rounded once. Large shifts make the terms cancel."""
        terms, one = self._terms, DoubleDouble(1.0)
        products = [
            reduce(mul, (DoubleDouble(-self._shifts[base]) for base, power in taken for _ in range(power)), one)
            for taken in terms.powers
        ]
        addends = np.transpose(parts).tolist()
        highs = list(map(math.fsum, addends))
        exact = [DoubleDouble(high, math.fsum([*own, -high])) for own, high in zip(addends, highs, strict=True)]
        entries = (values.tolist() for values in (terms.rows, terms.columns, terms.weights, terms.which))
        for row, column, weight, which in zip(*entries, strict=True):
            term = (products[which] if weight == 1 else products[which] * DoubleDouble(weight)) * exact[column]
            addends[row] += term.high, term.low
        return self._scaled(np.array([math.fsum(own) for own in addends]))

    def functions_to_working(self, functions: Array) -> Array:
        """L M: linear functions of β as functions of θ."""
        scaled = functions if self.scales is None else functions * self.scales
        return scaled if self._map is None else scaled @ self._map

    @cached_property
    def _inverse(self) -> Any:
        return self._matrix(self._entries(1))

    def uncentred_columns(self, working: Array) -> Array:
        """As `raw_columns`, for the columns that are scaled but not centred."""
        return working if self._map is None else working @ self._inverse

    def raw_columns(self, working: Array) -> Array:
        """Rows of Z, or of any matrix that is linear in Z's columns, as the same rows of X."""
        raw = self.uncentred_columns(working)
        return raw if self.scales is None else raw / self.scales

    def to_working(self, coef: Array) -> Array:
        """The θ whose fitted values are those of β = coef."""
        return self.uncentred_coef(coef if self.scales is None else (coef.T / self.scales).T)

    def uncentred_coef(self, coef: Array) -> Array:
        """As `to_working`, for coefficients of the columns that are scaled but not centred."""
        return coef if self._map is None else self._inverse @ coef

    def rounding(self, norms: Array) -> Array:
        """For columns of Z with these norms: the size whose last bits the data's own rounding can change."""
        terms = self._terms
        weights = np.abs(self._values * terms.first_order)
        if norms.ndim > 1:
            return np.asarray(self._matrix(weights).T.dot(norms))
        return norms + np.bincount(terms.columns, weights * norms[terms.rows], len(norms))
