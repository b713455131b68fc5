"""Average marginal effects of a model with a linear predictor, in one pass over its rows.

With the linear predictor η = z'θ and the function h that takes it to the scale shown, the effect of a numeric x is the
mean of h'(η) ∂η/∂x, and that of a level is the mean of h(η at that level) - h(η at the reference). The pass also sums
each effect's exact gradient in θ, from which the delta method gives its standard error under the fit's covariance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_numbers
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.effects.changes import Dependence, Grouping, Part
from betahat.inference.effects.groups import GroupSums, groups_of
from betahat.inference.effects.variables import Variable, names_in
from betahat.inference.scales import Scale
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.rows import Block
from betahat.runtime.memory import require_memory

_LEVELS_AT_ONCE = 8  # speed: their products with the design are taken together


@dataclass(frozen=True)
class LinearPredictor:
    """What a model tells of its linear predictor."""

    design: Design
    coef: Array
    """The working coefficients."""
    linear: Callable[[Block], Array]
    """The linear predictor of a block."""
    counts: Callable[[Block], Array | None]
    """How much each row of a block counts in the average; None for 1."""
    further: Callable[[Block, Variable, Any], Any] | None = None
    """Where further terms depend on a variable, as random slopes do: how much they change when it is set to a level,
    or their derivative where the level is None."""
    level_columns: Callable[[Block], Sequence[LevelColumns]] | None = None
    """The columns of absorbed effects. On a non-linear scale the gradient goes on in these."""


@dataclass(frozen=True)
class Effects:
    """For each group and each effect: its value, and its gradient in the working coefficients."""

    groups: list[tuple[Any, ...]]
    labels: list[str]
    kinds: list[str]
    """"derivative", "0/1" or "level"."""
    values: Array
    gradients: Array
    variances: Any = 0.0
    """Any variance that does not come from the coefficients, such as that from absorbed effects."""
    notes: Sequence[str] = ()


def is_binary(values: Array) -> bool:
    """Whether all values are 0 or 1. The first few usually settle it."""
    return all(((part == 0) | (part == 1)).all() for part in (values[:16], values))


class _Rows:
    """One block, with what all its effects share.

    The sums for an effect are an array with a row for each group: the effect itself, and then its gradient.
    """

    def __init__(
        self, block: Block, predictor: LinearPredictor, scale: Scale, groups: Grouping, weights: Array | None
    ) -> None:
        self.block, self.scale, self.groups, self.weights = block, scale, groups, weights
        # On the linear scale the predictor cancels from every effect, and would only cost digits.
        self.linear = predictor.linear(block) if scale.steps else np.zeros(block.size)
        self.levels = predictor.level_columns(block) if scale.steps and predictor.level_columns else ()
        self.blank = np.zeros((groups.count, 1 + len(predictor.coef) + sum(term.width for term in self.levels)))
        self._shared: tuple[Array, Array, Array] | None = None

    def _weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def _sums(self, values: Sequence[Array], along_design: Array) -> Array:
        """For k effects: the sums of their `values`, and of the design's rows times each row of `along_design`."""
        x, groups = self.block.x, self.groups
        sums = np.zeros((len(values), *self.blank.shape))
        sums[..., :1] = [groups.sums(own) for own in values]
        if self.scale.steps and groups.codes is None:
            sums[:, 0, 1:] = np.hstack(
                [x.cross(along_design).T, *(term.cross(along_design, None) for term in self.levels)]
            )
        elif self.scale.steps and groups.codes is not None:
            for own, row in zip(sums, along_design, strict=True):
                of_levels = [
                    groups.sums(row if column is None else row * column, term.codes, term.size)
                    for term in self.levels
                    for column in term.values
                ]
                own[:, 1:] = np.hstack([x.grouped(row, groups.codes, groups.count).T, *of_levels])
        return sums

    def derivative(self, part: Part, further: Any) -> Array:
        """The sums for a derivative, where `part` is that of the design and `further` that of any other effects."""
        if self._shared is None:
            first, second = map(self._weighted, self.scale.derivatives(self.linear))
            self._shared = first, second, self._sums([first], second[None])[0]
        first, second, common = self._shared
        slope = part.predictor() + further
        sums: Array = self._sums([first * slope], (second * slope)[None])[0] if np.ndim(slope) else slope * common
        part.add_cross(sums[:, 1:], first, self.groups)
        return sums

    def differences(self, observed: Part, settings: Iterator[tuple[Part, Any]]) -> Iterator[Array]:
        """The sums for each of the `settings` against the first. Each has the change in any other effects too."""
        moved = self.scale.from_base(self.linear - observed.predictor() if self.scale.steps else self.linear)

        def at(part: Part, further: Any) -> tuple[Array, Array, Array]:
            """Each row's prediction and its slope, and the sums for the columns that hold the variable."""
            mean, slope = map(self._weighted, moved(part.predictor() + further))
            part.add_cross((own := self.blank.copy())[:, 1:], slope, self.groups)
            return mean, slope, own

        first_mean, first_slope, first_own = at(*next(settings))
        while batch := [at(*setting) for setting in islice(settings, _LEVELS_AT_ONCE)]:
            means, slopes, own = zip(*batch, strict=True)
            changes = np.array(slopes)
            changes -= first_slope
            sums = self._sums([mean - first_mean for mean in means], changes)
            # The block holds these columns as they were observed, and each setting has replaced them.
            sums[..., 1 + observed.columns] = 0
            yield from sums + (own - first_own)


def average_effects(
    predictor: LinearPredictor, scale: Scale, variables: Sequence[Variable], by: Sequence[str]
) -> Effects:
    """The effects of the `variables` on this `scale`, within each combination of the columns `by`."""
    if not variables:
        return Effects([], [], [], np.empty(0), np.empty(0))
    design, coef, further = predictor.design, predictor.coef, predictor.further
    schema, plan = design.schema, design.plan
    dependences = [Dependence(schema, coef, variable) for variable in variables]
    count = sum(schema.layout.sizes[own.factors[0]] - 1 if own.factors else 2 for own in variables)
    calculated = [spec.values for spec in plan.factors if spec.values.kind != "name"]
    names = [
        name
        for name in names_in([*(base.node for base in plan.bases), *plan.offsets, *calculated])
        if design.source.holds(name)
    ]
    for name in by:
        if all(spec.values.label != name for spec in plan.factors):
            names.append(design.with_option("by", name)[1])

    def of_variable(rows: _Rows, dependence: Dependence) -> tuple[list[Array], int]:
        """Its sums, and for a numeric one whether these rows are 0 or 1 (0), other numbers (1) or text (2)."""
        block, variable = rows.block, dependence.variable

        def change(level: Any) -> Any:
            return 0.0 if further is None else further(block, variable, level)

        def differences(levels: Sequence[Any]) -> list[Array]:
            settings = ((dependence.at(level, block.extra, block.codes), change(level)) for level in levels)
            return list(rows.differences(dependence.observed(block.extra, block.codes), settings))

        if variable.factors:
            levels, reference = schema.levels[variable.factors[0]], _reference(design, variable)
            return differences([levels[reference], *levels[:reference], *levels[reference + 1 :]]), 0
        column = block.extra[variable.name]
        if isinstance(column, Categories) and not column.is_boolean:
            return [rows.blank, rows.blank], 2
        slope = rows.derivative(dependence.derivative(block.extra, block.codes), change(None))
        return (
            ([slope, *differences([0, 1])], 0)
            if is_binary(as_numbers(column, variable.name))
            else ([slope, rows.blank], 1)
        )

    def of_block(block: Block) -> GroupSums | None:
        groups, keys, counted = groups_of(block, schema, by)
        if not keys or not block.size:
            return None
        own = predictor.counts(block)
        own = own if counted is None else counted if own is None else own * counted
        rows = _Rows(block, predictor, scale, groups, own)
        require_memory(
            3 * count * rows.blank.size, "The table of effects", "Name fewer variables, or use fewer groups."
        )
        sums, kinds = zip(*(of_variable(rows, dependence) for dependence in dependences), strict=True)
        totals = groups.sums(np.ones(block.size) if own is None else own)[:, 0]
        return GroupSums(keys, totals, np.stack([each for own in sums for each in own], axis=1), np.array(kinds))

    def merged(first: GroupSums | None, second: GroupSums | None) -> GroupSums | None:
        return first.merged(second) if first and second else first or second

    found = design.reduce(of_block, merged, extra=list(dict.fromkeys(names)))
    if found is None:
        raise BetahatError(
            "Every row that was fitted has a missing value in by=. Fill it in, or choose another column."
        )
    keys, means = found.means()
    shown = list(_shown(design, variables, found.kinds))
    chosen = means[:, [place for place, _, _ in shown]]
    return Effects(keys, [row[1] for row in shown], [row[2] for row in shown], chosen[..., 0], chosen[..., 1:])


def _reference(design: Design, variable: Variable) -> int:
    """The level that the formula names as the reference, or else the first."""
    place = variable.factors[0]
    return design.schema.layout.codings[place].reference if design.plan.factors[place].references else 0


def _shown(design: Design, variables: Sequence[Variable], kinds: Array) -> Iterator[tuple[int, str, str]]:
    """The place among the sums, the label and the kind of each effect that is reported."""
    place = 0
    for variable, kind in zip(variables, kinds.tolist(), strict=True):
        if variable.factors:
            labels = list(design.schema.labels[variable.factors[0]])
            del labels[_reference(design, variable)]
            yield from ((place + k, f"{variable.name}[T.{label}]", "level") for k, label in enumerate(labels))
            place += len(labels)
            continue
        if kind < 2:
            yield (place, variable.name, "derivative") if kind else (place + 1, variable.name, "0/1")
        place += 2
