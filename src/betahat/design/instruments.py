"""The designs within that of an IV formula, whose columns are the controls W, instruments Z and endogenous X."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.data.table import Table
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.build import rebuild_design
from betahat.design.centring import Centring
from betahat.design.design import Design
from betahat.design.layout import Layout
from betahat.design.schema import Schema
from betahat.design.structure import structure_of
from betahat.formula.plan import Role, plan_of
from betahat.formula.syntax import Node, quote
from betahat.linalg.absorb.within import Within
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import Moments


def columns_of(layout: Layout, *roles: Role) -> Array:
    """The places of the columns that have one of these roles."""
    pairs = zip(layout.plan.terms, layout.term_columns, strict=True)
    return np.array([j for term, columns in pairs if term.role in roles for j in columns], np.intp)


def structural_design(joint: Design) -> Design:
    """The design [W X] of the structural equation, on the same rows and in the same working basis. It takes no pass."""
    reader, kept = joint.schema.reader, columns_of(joint.schema.layout, "exogenous", "endogenous")
    plan = plan_of(*joint.plan.recipe, joint.plan.dropped)
    structure, bases = structure_of(plan), len(plan.bases)
    centring = Centring(reader.centring.shifts[:bases], reader.centring.scales[:bases], reader.centring.targets)
    others = [
        name for name in joint.plan.predictor_names if joint.source.holds(name) and name not in plan.predictor_names
    ]
    own = replace(reader, structure=structure, centring=centring, required=(*reader.required, *others))
    schema = Schema(own, joint.schema.levels[: len(plan.factors)])
    # A checksum has a sum for each monomial, and then those of the response, the weights and the offset.
    sums = [reader.structure.row_of[monomial] for monomial in structure.monomials]
    checksum = joint.checksum and joint.checksum.take(sums, len(reader.structure.monomials))
    design = Design(schema, joint.source, joint.counts, _of_columns(joint.raw_moments, kept), checksum, joint.parts)
    if not isinstance(joint, AbsorbedDesign):
        return design
    rows, whole = np.append(kept, -1), joint.transform
    transform = Within(whole.effects[rows], whole.gram[np.ix_(rows, rows)], whole.sizes[rows], whole.absorbed[rows])
    absorbers = {place: joint.absorbed.absorbers[j] for place, j in enumerate(kept) if j in joint.absorbed.absorbers}
    within = AbsorbedDesign(
        design, replace(joint.absorbed, absorbers=absorbers), joint.counts, _of_columns(joint.moments, kept), transform
    )
    within.total_norm = joint.total_norm
    return within


def _of_columns(moments: Moments, kept: Array) -> Moments:
    gram = to_dense(moments.gram)[np.ix_(kept, kept)]
    return replace(moments, gram=gram, totals=moments.totals[kept], cross=moments.cross[kept])


def first_stage_design(joint: Design, name: str) -> Design:
    """The design [W Z] with the endogenous column `name` as its response. Any effects are not yet absorbed."""
    plan, column = joint.plan, joint.schema.names.index(name)
    if (response := _column_text(joint.schema.layout, column)) is None:
        # No formula can spell one column of a spline or of a contrast, so its values join the data.
        raw, values = joint.loaded().uncentred(unscaled=True), np.full(joint.counts.given, np.nan)
        chosen = np.eye(1, raw.schema.layout.width, column)[0]
        for positions, part in raw.reduce(lambda block: [(block.positions, block.x.times(chosen))]):
            values[np.asarray(positions)] = part
        table = raw.source.load(()).joined(Table.of({name: values}, len(values)), [name])
        joint, response = joint.with_source(table), quote(name)
    terms = [*plan.term_texts("instrument"), *plan.term_texts("exogenous")]
    right = " + ".join(terms if plan.intercept or plan.absorbed else ["0", *terms])
    absorbed = " + ".join(term.text for term in plan.absorbed)
    return rebuild_design(joint, f"{response} ~ {right}{' | ' * bool(absorbed)}{absorbed}")


def _column_text(layout: Layout, column: int) -> str | None:
    """An expression for a column that is a product of numeric variables and indicators."""
    place = next(place for place, columns in enumerate(layout.term_columns) if column in columns)
    term, position, factors = layout.plan.terms[place], column - layout.term_columns[place].start, []
    for variable in term.variables:
        if variable.factor is None:
            if variable.suffixes != ("",):
                return None
            factors.append(_operand(variable.node))
            continue
        coding, is_full = layout.codings[variable.factor], term.full[term.factors.index(variable.factor)]
        if coding.kind != "treatment" and not is_full:
            return None
        levels = np.arange(coding.size) if is_full else coding.others
        position, own = divmod(position, len(levels))
        label = coding.labels[levels[own]].replace("\\", "\\\\").replace('"', '\\"')
        factors.append(f'({_operand(layout.plan.factors[variable.factor].values)} == "{label}")')
    if len(factors) > 1:
        return f"I({' * '.join(factors)})"
    return "I" * bool(term.factors) + factors[0]


def _operand(node: Node) -> str:
    return node.text if node.kind in ("name", "call") else f"({node.text})"
