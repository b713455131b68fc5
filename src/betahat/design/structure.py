"""What follows from a plan alone: the numeric rows to compute, the groups of codes, and what may be centred."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product

from betahat.formula.plan import Piece, Plan, Role
from betahat.formula.syntax import Node
from betahat.formula.variables import Monomial
from betahat.linalg.grouping import Group, group_pairs

_MOST_EXPANSIONS = 100_000  # a plan whose shifted products have more lower-order parts is not centred

Route = tuple[int, dict[int, str]]
"""A piece, by position, and how it is asked to supply each factor: "full", "contrast" or "absent"."""


class ColumnStructure:
    """How a plan's columns are made: each is one numeric row times the indicators or contrasts of some factors.

    A block's `values` have `height` rows: first the `monomials`, among them the constant at `unit`, then the targets.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        own = [piece.monomial for piece in plan.pieces]
        # Without factors the rows are the design's columns as they stand.
        self.monomials = list(dict.fromkeys(own)) if plan.factors else own
        if () not in self.monomials:
            self.monomials = [*self.monomials, ()]
        self.row_of = {monomial: row for row, monomial in enumerate(self.monomials)}
        self.unit = self.row_of[()]
        self.height = len(self.monomials) + len(plan.responses)
        self._providers: dict[Monomial, list[int]] = {}
        for place, piece in enumerate(plan.pieces):
            self._providers.setdefault(piece.monomial, []).append(place)
        self.spans_constant = bool(self.routes({}, ()))
        self.centred = self._centred()
        self.degree = max((sum(power for _, power in monomial) for monomial in own), default=0)
        self.has_powers = any(power > 1 for monomial in own for _, power in monomial)

    def __reduce__(self) -> tuple[object, ...]:
        return structure_of, (self.plan,)

    def routes(self, wanted: dict[int, str], monomial: Monomial, role: Role = "exogenous") -> list[Route] | None:
        """Pieces whose columns add up to the `wanted` factor columns times `monomial`, if the model spans them.

        Absorbed effects span the constant, which then takes no piece. Only exogenous pieces and those of the same
        `role` count, so that centring changes neither the regressors' span nor the instruments'.
        """
        needed = {factor for factor, kind in wanted.items() if kind != "absent"}
        if self.plan.absorbed and not needed and not monomial:
            return []
        for place in self._providers.get(monomial, ()):
            piece = self.plan.pieces[place]
            if (
                piece.role in ("exogenous", role)
                and needed <= set(piece.factors)
                and all(
                    full or wanted.get(factor) == "contrast"
                    for factor, full in zip(piece.factors, piece.full, strict=True)
                )
            ):
                return [(place, wanted)]
        factor = next((factor for factor, kind in wanted.items() if kind == "full"), None)
        if factor is None:
            return None
        with_contrasts = self.routes({**wanted, factor: "contrast"}, monomial, role)
        without = None if with_contrasts is None else self.routes({**wanted, factor: "absent"}, monomial, role)
        return None if with_contrasts is None or without is None else with_contrasts + without

    @staticmethod
    def kinds(piece: Piece) -> dict[int, str]:
        """For each of a piece's factors, whether it is coded "full" or by "contrast"."""
        return {factor: "full" if full else "contrast" for factor, full in zip(piece.factors, piece.full, strict=True)}

    def _centred(self) -> list[bool]:
        """A base may be shifted by a constant if that leaves the span of the columns as it is."""
        pieces = self.plan.pieces
        if sum(math.prod(power + 1 for _, power in piece.monomial) for piece in pieces) > _MOST_EXPANSIONS:
            return [False] * len(self.plan.bases)
        centred = [base.column is None for base in self.plan.bases]
        for piece in pieces:
            for base, _ in piece.monomial:
                lower = tuple((b, k - (b == base)) for b, k in piece.monomial if k - (b == base))
                centred[base] = centred[base] and self.routes(self.kinds(piece), lower, piece.role) is not None
        return centred

    @cached_property
    def measured(self) -> tuple[list[int], list[Node], list[bool]]:
        """Among the bases and then the responses: those whose size matters, their nodes, and which may be shifted.

        The columns of a spline or an orthogonal polynomial are well scaled as they are.
        """
        bases, responses = self.plan.bases, self.plan.responses
        places = [place for place, base in enumerate(bases) if base.column is None]
        nodes = [*(bases[place].node for place in places), *responses]
        places += range(len(bases), len(bases) + len(responses))
        return places, nodes, self.centred + [self.spans_constant or bool(self.plan.absorbed)] * len(responses)

    def expansions(self, monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
        """The lower-order parts of a product of shifted bases: what stays, the powers of the shifts, the binomial."""
        choices = [range(power + 1) if self.centred[base] else (0,) for base, power in monomial]
        for taken in product(*choices):
            if any(taken):
                pairs = list(zip(monomial, taken, strict=True))
                yield (
                    tuple((base, power - k) for (base, power), k in pairs if k < power),
                    tuple((base, k) for (base, _), k in pairs if k),
                    math.prod(math.comb(power, k) for (_, power), k in pairs),
                )

    @cached_property
    def homes(self) -> list[tuple[int, ...]]:
        """For each piece, the largest cross of factors with its monomial that holds its own factors."""
        crosses: dict[Monomial, list[tuple[int, ...]]] = {}
        homes: list[tuple[int, ...]] = []
        for piece in reversed(self.plan.pieces):
            known = crosses.setdefault(piece.monomial, [])
            home = next((cross for cross in known if set(piece.factors) <= set(cross)), None)
            if home is None and piece.factors:
                known.append(piece.factors)
            homes.append(home if home and piece.factors else piece.factors)
        return homes[::-1]

    @cached_property
    def groups(self) -> list[Group]:
        """Each cross of factors with the numeric rows that are summed within its cells. The first has no factors."""
        rows: dict[tuple[int, ...], dict[int, None]] = {(): dict.fromkeys(range(self.height))}
        for piece, home in zip(self.plan.pieces, self.homes, strict=True):
            rows.setdefault(home, {})[self.row_of[piece.monomial]] = None
        return [Group(factors, tuple(numeric)) for factors, numeric in rows.items()]

    def table_cells(self, sizes: Sequence[int]) -> int:
        """The size of the largest table in the cross-products."""
        return max(math.prod(sizes[factor] for factor in factors) for _, _, factors in group_pairs(self.groups))

    @cached_property
    def sums_per_row(self) -> int:
        """How many grouped sums the cross-products take when factors stay codes."""
        coded = sum(len(group.rows) for group in self.groups[1:])
        return coded * self.height + coded * (coded - 1) // 2


@lru_cache(maxsize=256)
def structure_of(plan: Plan) -> ColumnStructure:
    """The structure of a plan's columns, made once for each plan."""
    return ColumnStructure(plan)
