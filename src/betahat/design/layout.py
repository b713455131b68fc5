"""The design's columns once the levels are known: their names, their places, and how to build them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.contrasts import Coding, Entries
from betahat.design.structure import ColumnStructure
from betahat.errors import DataError
from betahat.formula.plan import Role
from betahat.formula.variables import Monomial
from betahat.linalg.grouping import group_starts
from betahat.linalg.matrices import Indicators
from betahat.linalg.rows import as_array


@dataclass(frozen=True)
class ShiftTerms:
    """The entries of the change of basis that centring makes, as functions of the shifts s.

    Entry i adds `weights[i]` times the monomial `powers[which[i]]` of s, times column `rows[i]`, to `columns[i]`.
    """

    rows: Array
    columns: Array
    weights: Array
    which: Array
    powers: list[Monomial]
    first_order: Array
    """1 for the entries that are linear in the shifts, and 0 for the others."""
    flat: Array
    """Each entry's place in the flattened square matrix."""


class Layout:
    """A plan's columns for given levels. The *augmented* design has, after them, the constant and the targets.

    Parameters
    ----------
    labels
        For each factor, its levels as they are written.
    """

    def __init__(self, structure: ColumnStructure, labels: tuple[tuple[str, ...], ...]) -> None:
        self.structure = structure
        self.plan = plan = structure.plan
        self.labels = labels
        self.codings = [
            Coding(spec, levels, plan.formula.legacy) for spec, levels in zip(plan.factors, labels, strict=True)
        ]
        self.sizes = [len(levels) for levels in labels]
        self.width = plan.check_size(self.sizes)
        names: list[str] = []
        self.term_columns: list[range] = []
        grids = []
        for term in plan.terms:
            kinds = dict(zip(term.factors, zip(term.full, term.by_level, strict=True), strict=True))
            parts = []
            for variable in term.variables:
                factor = variable.factor
                suffixes = variable.suffixes if factor is None else self.codings[factor].suffixes(*kinds[factor])
                parts.append([variable.node.label + suffix for suffix in suffixes])
            start = len(names)
            names += [
                ":".join(words[-1 - i] for i in term.written_order) or term.label for words in product(*reversed(parts))
            ]
            self.term_columns.append(range(start, len(names)))
            grids.append(np.arange(start, len(names)).reshape([len(part) for part in parts], order="F"))
        self.names = tuple(names)
        if len(set(names)) < len(names):
            twice = Counter(names).most_common(1)[0][0]
            raise DataError(f"Two columns of the design would both be named {twice!r}. Rename one in the data.")
        self.piece_columns: list[Array] = []
        self.column_rows = np.empty(self.width, np.intp)
        """For each column, the numeric row that it is made of."""
        for piece in plan.pieces:
            variables = plan.terms[piece.term].variables
            where = tuple(j if v.factor is None else slice(None) for v, j in zip(variables, piece.choice, strict=True))
            self.piece_columns.append(np.ravel(grids[piece.term][where]))
            self.column_rows[self.piece_columns[-1]] = structure.row_of[piece.monomial]
        self.eliminated_term = plan.eliminated_term(self.sizes)
        self.eliminated = None if self.eliminated_term is None else as_array(self.term_columns[self.eliminated_term])
        """The columns of a large factor: see `linalg.bordered`."""
        # The augmented design is Z, then the constant unless that is column 0, then the targets.
        self.unit = 0 if plan.intercept else self.width
        tail = [*([] if plan.intercept else [structure.unit]), *range(len(structure.monomials), structure.height)]
        self.augmented_rows = np.array([*self.column_rows, *tail], np.intp)
        self._factor_pieces = [
            (piece, _as_slice(columns))
            for piece, columns in zip(plan.pieces, self.piece_columns, strict=True)
            if piece.factors
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return layout_of, (self.structure, self.labels)

    def augmented(self, values: Array, codes: Sequence[Array]) -> Array:
        """The augmented design as a dense array, from a block's numeric rows and factor codes."""
        if not self.codings:
            return values
        dense = values.take(self.augmented_rows, axis=0)
        for piece, columns in self._factor_pieces:
            cells = self.codings[piece.factors[0]].columns(codes[piece.factors[0]], piece.full[0])
            for factor, full in zip(piece.factors[1:], piece.full[1:], strict=True):
                further = self.codings[factor].columns(codes[factor], full)
                cells = (cells[:, None] * further).reshape(len(cells) * len(further), values.shape[1])
            dense[columns] *= cells
        return dense

    @cached_property
    def augmented_coding(self) -> Any:
        """The sparse matrix that makes the augmented design of the indicator columns."""
        from scipy.sparse import csr_array

        structure = self.structure
        starts = group_starts(structure.groups, self.sizes)
        places = {group.factors: place for place, group in enumerate(structure.groups)}
        tail = np.arange(self.width, len(self.augmented_rows))
        parts = [(self.augmented_rows[tail], tail, np.ones(len(tail)))]
        for piece, home, columns in zip(self.plan.pieces, structure.homes, self.piece_columns, strict=True):
            full = dict(zip(piece.factors, piece.full, strict=True))
            codings = [self.codings[f].entries(full[f]) if f in full else self.codings[f].ones() for f in home]
            cells, group = Entries.kronecker(codings), structure.groups[places[home]]
            start = starts[places[home]] + group.rows.index(structure.row_of[piece.monomial]) * cells.shape[0]
            parts.append((start + cells.rows, columns[cells.columns], cells.values))
        rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
        return csr_array((values, (rows, columns)), (starts[-1], len(self.augmented_rows)))

    @cached_property
    def indicators(self) -> Indicators:
        """What a `CodedMatrix` needs to act as this design without its dummy columns."""
        coding = self.augmented_coding[:, : self.width]
        return Indicators(self.structure.groups, self.sizes, coding, self.column_rows, self.eliminated)

    def express(
        self, wanted: dict[int, str], monomial: Monomial, role: Role = "exogenous"
    ) -> tuple[Array, Array, Array]:
        """Factor columns times a monomial as combinations of design columns: (design column, wanted column, weight)."""
        parts = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
        for place, kinds in self.structure.routes(wanted, monomial, role) or ():
            piece = self.plan.pieces[place]
            supplied = self.structure.kinds(piece)
            steps = [
                self._step(self.codings[f], wanted.get(f, "absent"), kinds.get(f, "absent"), supplied.get(f, "absent"))
                for f in sorted({*wanted, *supplied})
            ]
            entries = Entries.kronecker(steps)
            parts.append((self.piece_columns[place][entries.rows], entries.columns, entries.values))
        rows, columns, weights = map(np.concatenate, zip(*parts, strict=True))
        return rows, columns, weights

    @staticmethod
    def _step(coding: Coding, wanted: str, part: str, supplied: str) -> Entries:
        """For one factor: the `part` of the `wanted` columns, in terms of the `supplied` ones."""
        outer = None if part == supplied else coding.ones() if part == "absent" else coding.entries(False)
        if part == wanted:
            size = len(coding.others) if part == "contrast" else coding.size
            return outer or Entries.selection(np.arange(size), size)
        inner = coding.decomposition[:1] if part == "absent" else coding.decomposition[1:]
        return Entries.of(inner if outer is None else outer.dense() @ inner)

    @cached_property
    def whole(self) -> Array:
        """Which columns hold only whole numbers, whatever the data."""
        whole = np.zeros(self.width, bool)
        for piece, columns in zip(self.plan.pieces, self.piece_columns, strict=True):
            whole[columns] = not piece.monomial and all(self.codings[f].kind != "poly" for f in piece.factors)
        return whole

    @cached_property
    def constant(self) -> Array | None:
        """The coefficients that give a column of ones, where the terms guarantee that there are such."""
        if not self.structure.spans_constant:
            return None
        rows, _, weights = self.express({}, ())
        return np.bincount(rows, weights, self.width)

    @cached_property
    def shift_terms(self) -> ShiftTerms:
        """How centring changes each column: the binomial expansion of its product of shifted bases."""
        powers: dict[Monomial, int] = {}
        parts = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp))]
        known: dict[tuple[object, ...], tuple[Array, Array, Array]] = {}
        for piece, own in zip(self.plan.pieces, self.piece_columns, strict=True):
            for lower, taken, binomial in self.structure.expansions(piece.monomial):
                key = (piece.factors, piece.full, lower, piece.role)
                if key not in known:
                    known[key] = self.express(self.structure.kinds(piece), lower, piece.role)
                rows, columns, weights = known[key]
                which = np.full(len(rows), powers.setdefault(taken, len(powers)))
                parts.append((rows, own[columns], weights * binomial, which))
        rows, columns, weights, which = map(np.concatenate, zip(*parts, strict=True))
        simple = np.array([len(taken) == 1 and taken[0][1] == 1 for taken in powers], np.float64)
        return ShiftTerms(rows, columns, weights, which, list(powers), simple[which], rows * self.width + columns)


def _as_slice(columns: Array) -> slice | Array:
    consecutive = (np.diff(columns) == 1).all()
    return slice(int(columns[0]), int(columns[-1]) + 1) if consecutive else columns


@lru_cache(maxsize=64)
def layout_of(structure: ColumnStructure, labels: tuple[tuple[str, ...], ...]) -> Layout:
    """The layout, made once for the same structure and levels."""
    return Layout(structure, labels)
