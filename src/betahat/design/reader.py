"""Evaluate a plan on a chunk of raw rows: centred numeric rows, factor codes, and which rows are left out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column, as_numbers, is_missing
from betahat.data.source import Source
from betahat.design.centring import Centring
from betahat.design.checksum import fingerprint, probe_weights
from betahat.design.structure import ColumnStructure
from betahat.design.variables import evaluate_bases, evaluate_factor, evaluate_numbers, evaluate_offset, factor_column
from betahat.errors import DataError
from betahat.formula.evaluate import Evaluator, State, not_finite
from betahat.formula.factors import FactorSpec
from betahat.formula.names import CONSTANTS, column_nodes
from betahat.formula.variables import Monomial
from betahat.linalg.double_double import DoubleDouble, exact_sum


@dataclass(slots=True)
class UsableRows:
    """The usable rows of a chunk. Its factors still have the chunk's own levels."""

    values: Array
    """The monomials of the centred bases and then the targets, as `height` x n."""
    factors: list[Categories]
    responses: list[Array]
    offset: Array | None
    weights: Array | None
    """The weights times the frequencies."""
    freq: Array | None
    extra: dict[str, Column]
    positions: range | Array
    checksum: Array
    low: Array | None = None
    """In an exact pass, what rounding took from `values`."""
    missing: dict[str, int] = field(default_factory=dict)
    zero_weights: int = 0


class _Products:
    """Products of the centred bases, each computed once; in double-double arithmetic if `exact`."""

    def __init__(self, bases: list[Array], centring: Centring, exact: bool) -> None:
        self._bases, self._centring, self._exact = bases, centring, exact
        self._known: dict[Monomial, Any] = {}

    def of(self, monomial: Monomial, out: Array | None = None) -> Any:
        """The values of a monomial. Those of a plain base are written straight to `out`."""
        if monomial not in self._known:
            base, power = monomial[-1]
            shift, scale = self._centring.shifts[base], self._centring.scales[base]
            if len(monomial) > 1 or power > 1:
                lower = (*monomial[:-1], (base, power - 1)) if power > 1 else monomial[:-1]
                found = self.of(lower) * self.of(((base, 1),))
            elif self._exact:
                found = exact_sum(np.asarray(self._bases[base], np.float64) * scale, -shift * scale)
            else:
                found = np.subtract(self._bases[base], shift, out=out, dtype=np.float64)
                if scale != 1:
                    found *= scale
            self._known[monomial] = found
        return self._known[monomial]


@dataclass(slots=True)
class Reader:
    """Evaluates a plan on chunks of raw rows. It knows the centres and learnt constants, but not yet the levels."""

    structure: ColumnStructure
    state: State
    centring: Centring
    weights: str | None = None
    freq: str | None = None
    required: tuple[str, ...] = ()
    """Further columns in which a missing value leaves the row out."""
    responds: bool = True
    """False for new rows, which have no response."""
    date_groupings: tuple[str, ...] = ()
    """The columns of dates among the absorbed and random terms' groupings. Their levels are held as days."""

    @property
    def factor_specs(self) -> list[FactorSpec]:
        """The plan's factors, and last the response if that is one."""
        plan = self.structure.plan
        return [*plan.factors, plan.response_factor] if plan.response_factor and self.responds else plan.factors

    def columns_used(self, available: Any) -> list[str]:
        """The raw columns that decide whether a row is usable."""
        plan = self.structure.plan
        names = [*(plan.response_names if self.responds else ()), *plan.predictor_names, *self.required]
        distinct = dict.fromkeys([*names, self.weights, self.freq])
        return [name for name in distinct if name is not None and (name not in CONSTANTS or name in available)]

    def columns_read(self, source: Source) -> list[str]:
        """The columns used, and the factors that the source holds ready."""
        ready = [name for spec in self.factor_specs if source.holds(name := factor_column(spec))]
        return self.columns_used(source.names) + ready

    def read(self, chunk: Chunk, extra: Sequence[str] = (), exact: bool = False, trusted: bool = False) -> UsableRows:
        """The usable rows of a chunk. Call it with floating-point warnings off.

        Parameters
        ----------
        extra
            Raw columns to carry along.
        exact
            Whether to keep what rounding takes from the values.
        trusted
            Whether all rows are known to be usable and unchanged, so that they need no checksum.
        """
        plan, size, columns = self.structure.plan, chunk.size, chunk.columns
        evaluator = Evaluator(columns, self.state)
        for name in plan.calculated_names:
            column = columns.get(name)
            if isinstance(column, np.ndarray) and (infinite := np.isinf(column)).any():
                raise not_finite(repr(name), column, chunk.row_name, int(infinite.argmax()))
        bases = evaluate_bases(plan, evaluator, size)
        responses = [evaluate_numbers(node, evaluator, size) for node in plan.responses] if self.responds else []
        offset = evaluate_offset(plan, evaluator, size)
        values, low = self._fill(bases, responses, offset, size, exact)
        factors = [evaluate_factor(spec, evaluator) for spec in self.factor_specs]
        weights, freq = self._option(self.weights, chunk), self._option(self.freq, chunk)
        if freq is not None:
            if (fractional := freq > np.floor(freq)).any():
                raise DataError(
                    f"The frequency is not a whole number in {chunk.row_name(int(fractional.argmax()))}. "
                    "Frequencies count repeated rows; for inverse variances use weights=."
                )
            weights = freq if weights is None else weights * freq
        probe = probe_weights(chunk.start - chunk.origin, size)
        extras = {name: columns[name] for name in extra}
        positions = range(chunk.start, chunk.start + size)
        checksum = np.zeros(0) if trusted else fingerprint(values, weights, offset, probe)
        frame = UsableRows(values, factors, responses, offset, weights, freq, extras, positions, checksum, low)
        if trusted or not size:
            return frame
        # The checksum is finite exactly when every number is, so complete rows cost no search for gaps.
        is_complete = (
            np.isfinite(checksum).all()
            and (weights is None or weights.min() > 0)
            and all(factor.codes.min() >= 0 for factor in factors)
            and not any(is_missing(columns[name]).any() for name in self.required)
        )
        return frame if is_complete else self._usable(frame, chunk, bases, probe)

    def numbers(self, chunk: Chunk) -> tuple[Array, Array | None]:
        """Just the numeric rows and the offset, unchecked."""
        plan, evaluator = self.structure.plan, Evaluator(chunk.columns, self.state)
        values, _ = self._fill(evaluate_bases(plan, evaluator, chunk.size), [], None, chunk.size, False)
        return values, evaluate_offset(plan, evaluator, chunk.size)

    def bad_rows(self, chunk: Chunk) -> Array:
        """Which rows `read` would refuse."""
        evaluator, columns = (
            Evaluator(chunk.columns, self.state),
            [chunk.columns[name] for name in self.columns_used(chunk.columns)],
        )
        with np.errstate(all="ignore"):
            values, offset = self.numbers(chunk)
            gaps = self._gaps(chunk)
            computed = [
                *values,
                *(evaluate_numbers(node, evaluator, chunk.size) for node in self.structure.plan.responses),
            ]
        undefined = ~np.isfinite([*computed, *([] if offset is None else [offset])]).all(axis=0)
        bad = undefined & ~np.any(list(gaps.values()), axis=0)
        bad |= np.any([np.isinf(column) for column in columns if isinstance(column, np.ndarray)], axis=0)
        for name in (self.weights, self.freq):
            if name is not None:
                bad |= as_numbers(chunk.columns[name], name) < 0
        return np.asarray(bad)

    def _gaps(self, chunk: Chunk) -> dict[str, Array]:
        """For each column used, the rows that are left out for want of its value."""
        plan, names = self.structure.plan, self.columns_used(chunk.columns)
        gaps = {name: is_missing(chunk.columns[name]) for name in names}
        if plan.has_choices:
            nodes = [*plan.predictor_nodes, *((*plan.responses, *plan.instrument_nodes) if self.responds else ())]
            instruments = {name.value for node in plan.instrument_nodes for name in column_nodes(node)}
            always = {self.weights, self.freq, *plan.part_names, *(set(self.required) - instruments)}
            needed = {name: np.full(chunk.size, name in always) for name in names}
            evaluator = Evaluator(chunk.columns, self.state)
            for node in [*nodes, *(spec.values for spec in self.factor_specs)]:
                for name, rows in evaluator.gaps(node):
                    needed[name] |= rows
            gaps = {name: rows & needed[name] for name, rows in gaps.items()}
        return gaps

    def _option(self, name: str | None, chunk: Chunk) -> Array | None:
        if name is None:
            return None
        values = as_numbers(chunk.columns[name], name)
        if (bad := (values < 0) | (values == np.inf)).any():
            row = int(bad.argmax())
            raise DataError(
                f"{name.strip('<>')!r} is {'negative' if values[row] < 0 else 'infinite'} in {chunk.row_name(row)}. "
                "Weights and frequencies must be finite and at least 0; use 0 to leave a row out."
            )
        return values

    def _fill(
        self, bases: list[Array], responses: list[Array], offset: Array | None, size: int, exact: bool
    ) -> tuple[Array, Array | None]:
        """The `values` of some rows, and if `exact` their `low` parts."""
        monomials, centring = self.structure.monomials, self.centring
        values = np.empty((self.structure.height, size))
        low = np.zeros_like(values) if exact else None
        products = _Products(bases, centring, exact)
        for row, monomial in enumerate(monomials):
            out = values[row]
            found: Any = products.of(monomial, out) if monomial else 1.0
            if low is not None and monomial:
                values[row], low[row] = found.high, found.low
            elif found is not out:
                values[row] = found
        if not responses:
            values[len(monomials) :] = 0
        for row, (response, shift) in enumerate(zip(responses, centring.targets, strict=False), start=len(monomials)):
            if low is not None:
                target = exact_sum(np.asarray(response, np.float64), -shift)
                target = target if offset is None else target - DoubleDouble(offset)
                values[row], low[row] = target.high, target.low
            else:
                np.subtract(response if offset is None else response - offset, shift, out=values[row], dtype=np.float64)
        return values, low

    def _usable(self, frame: UsableRows, chunk: Chunk, bases: list[Array], probe: Array) -> UsableRows:
        """The frame without its incomplete rows and those of weight zero. Any other gap in it is an error."""
        usable = np.ones(chunk.size, bool)
        missing = {}
        for name, gaps in self._gaps(chunk).items():
            if count := int(np.count_nonzero(gaps)):
                missing[name.strip("<>")] = count
                usable &= ~gaps
        complete = int(np.count_nonzero(usable))
        if frame.weights is not None:
            usable &= frame.weights > 0
        rows = np.flatnonzero(usable)
        values = frame.values.take(rows, axis=1)
        weights, freq, offset = (None if v is None else v[rows] for v in (frame.weights, frame.freq, frame.offset))
        factors = [factor[rows] for factor in frame.factors]
        checksum = fingerprint(values, weights, offset, probe[rows])
        if not math.isfinite(checksum.sum()) or any(factor.codes.min(initial=0) < 0 for factor in factors):
            raise self._culprit(frame, chunk, bases, usable)
        return UsableRows(
            values,
            factors,
            [response[rows] for response in frame.responses],
            offset,
            weights,
            freq,
            {name: column[rows] for name, column in frame.extra.items()},
            rows + chunk.start,
            checksum,
            None if frame.low is None else frame.low.take(rows, axis=1),
            missing,
            complete - len(rows),
        )

    def _culprit(self, frame: UsableRows, chunk: Chunk, bases: list[Array], usable: Array) -> DataError:
        """The error that names the first expression that is not finite in a usable row."""
        plan = self.structure.plan
        suspects = [(base.node.label, values) for base, values in zip(plan.bases, bases, strict=True)]
        suspects += [(node.label, values) for node, values in zip(plan.responses, frame.responses, strict=False)]
        suspects += [
            (s.label, np.where(f.codes < 0, np.nan, 0)) for s, f in zip(self.factor_specs, frame.factors, strict=True)
        ]
        if frame.offset is not None:
            suspects.append((" + ".join(f"offset({node.label})" for node in plan.offsets), frame.offset))
        for label, values in suspects:
            if (bad := usable & ~np.isfinite(values)).any():
                return not_finite(repr(label), values, chunk.row_name, int(bad.argmax()))
        return overflow_error()


def overflow_error() -> DataError:
    """The error for finite values whose products are not."""
    return DataError(
        "Some values are so far from the rest that their products overflow. "
        "Look for a placeholder such as 1e300, and set it to missing."
    )
