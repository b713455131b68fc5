"""The design in a saved fit: its formula and all that was learnt from the rows, without the rows."""

from __future__ import annotations

from typing import Any

from betahat.arrays import Array
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.centring import Centring
from betahat.design.design import Design
from betahat.design.first_pass import RowCounts
from betahat.design.parts import Parts
from betahat.design.reader import Reader
from betahat.design.schema import Schema
from betahat.design.structure import structure_of
from betahat.formula.parts import parse_formula
from betahat.formula.plan import plan_of
from betahat.inference.means.averaging import Margins, margins_of
from betahat.linalg.least_squares import Moments
from betahat.saving.absorbed import read_absorbed, write_absorbed
from betahat.saving.codecs import (
    COUNT,
    FLAG,
    LEVEL,
    NUMBER,
    TEXT,
    Codec,
    Numbers,
    Optional,
    Pairs,
    Reading,
    Several,
    Struct,
    require,
)
from betahat.saving.matrices import Symmetric

_LEVELS = Several(Several(LEVEL))
_KEYS: dict[str, Codec] = {
    "formula": TEXT,
    "dot": Several(TEXT),
    "categorical": Several(TEXT),
    "response": TEXT,
    "legacy_formula": FLAG,
    "dropped_references": Several(Several(COUNT)),
    "columns": Several(TEXT, "columns"),
    "levels": _LEVELS,
    "effect_levels": Several(_LEVELS),
    "date_groupings": Several(TEXT),
    "transforms": Pairs(TEXT, Several(NUMBER)),
    "centring": Struct(Centring, dict.fromkeys(("shifts", "scales", "targets"), Several(NUMBER))),
    "weights": Optional(TEXT),
    "freq": Optional(TEXT),
    "required": Several(TEXT),
    "counts": Struct(
        RowCounts,
        {
            **dict.fromkeys(("given", "used", "nobs", "zero_weights"), COUNT),
            "log_weights": NUMBER,
            "missing": Pairs(TEXT, COUNT),
        },
    ),
    "moments": Struct(
        Moments,
        {
            "gram": Symmetric("columns"),
            **dict.fromkeys(("totals", "cross"), Numbers("columns")),
            **dict.fromkeys(("weight", "target_total", "target_square"), NUMBER),
        },
    ),
    "errors": Optional(Numbers()),
    "margins": Optional(
        Struct(
            Margins,
            {
                "covariates": Pairs(TEXT, NUMBER),
                "cells": Pairs(Several(COUNT), Numbers()),
                "parents": Pairs(COUNT, Several(COUNT)),
            },
        )
    ),
}


def write_design(design: Design, with_margins: bool, errors: Array | None = None) -> dict[str, Any]:
    """The design's record. The margins, which marginal means need, take a pass over the rows.

    `errors` are the points and probabilities that smearing averages over.
    """
    reader, (formula, dot, categorical, response) = design.schema.reader, design.plan.recipe
    values = {
        "formula": formula.text,
        "dot": dot,
        "categorical": sorted(categorical),
        "response": response,
        "legacy_formula": formula.legacy,
        "dropped_references": sorted(design.plan.dropped),
        "columns": design.schema.names,
        "levels": design.schema.levels,
        "effect_levels": design.parts.levels,
        "date_groupings": reader.date_groupings,
        "transforms": reader.state,
        "centring": reader.centring,
        "weights": reader.weights,
        "freq": reader.freq,
        "required": reader.required,
        "counts": design.counts,
        "moments": design.raw_moments,
        "errors": errors,
        "margins": margins_of(design) if with_margins else None,
    }
    record = {key: codec.write(values[key]) for key, codec in _KEYS.items()}
    if isinstance(design, AbsorbedDesign):
        record["absorbed"] = write_absorbed(design) | {"moments": _KEYS["moments"].write(design.moments)}
    return record


def read_design(record: Any, reading: Reading) -> Design:
    """The design that `write_design` described. Every size in the record is checked against the formula's."""
    saved = {key: codec.read(record[key], reading) for key, codec in _KEYS.items()}
    formula, dropped = parse_formula(saved["formula"], saved["legacy_formula"]), frozenset(saved["dropped_references"])
    plan = plan_of(formula, saved["dot"], frozenset(saved["categorical"]), saved["response"], dropped)
    state, centring, margins = saved["transforms"], saved["centring"], saved["margins"]
    require({call.key for call in plan.transforms} <= set(state), "a transform has no constants")
    require(len(centring.shifts) == len(centring.scales) == len(plan.bases), "its centres do not match its formula")
    require(len(centring.targets) == len(plan.responses), "its centres do not match its formula")
    options, dates = (saved["weights"], saved["freq"], saved["required"]), saved["date_groupings"]
    reader = Reader(structure_of(plan), state, centring, *options, date_groupings=dates)
    require(len(saved["levels"]) == len(reader.factor_specs), "its levels do not match its formula")
    schema = Schema(reader, saved["levels"])
    require(schema.names == saved["columns"], "its columns are not those of its formula")
    for cross, cells in margins.cells.items() if margins else ():
        require(list(cells.shape) == [schema.layout.sizes[f] for f in cross], "its cells do not match its levels")
    parts = Parts(plan, state, saved["effect_levels"], dates)
    design = Design(schema, None, saved["counts"], saved["moments"], None, parts)
    design.remembered["margins"] = margins
    if plan.absorbed:
        moments = _KEYS["moments"].read(record["absorbed"]["moments"], reading)
        design = read_absorbed(record["absorbed"], reading, design, moments)
    errors = design.remembered["errors"] = saved["errors"]
    require(errors is None or (errors.ndim == 2 == len(errors) and errors.size), "its errors have no distribution")
    return design
