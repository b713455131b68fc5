"""Absorbed effects in a saved fit: each level's label and effect, and what decides which predictions are determined."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.data.columns import Categories
from betahat.data.combinations import Combinations
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.absorbed_terms import AbsorbedTerms
from betahat.design.absorption import Absorption
from betahat.design.design import Design
from betahat.design.group_levels import GroupLevels
from betahat.inference.level_effects import LevelEffects
from betahat.linalg.absorb.rank import ConnectedSets
from betahat.linalg.absorb.within import Within
from betahat.saving.codecs import (
    COUNT,
    LEVEL,
    NUMBER,
    TEXT,
    Codec,
    Numbers,
    Pairs,
    Reading,
    Several,
    Struct,
    require,
)


class _Shaped(Numbers):
    """An array whose shape its reader checks. It may be empty along one axis and long along the other."""

    def read(self, saved: Any, reading: Reading) -> Any:
        return np.array(saved["values"], self._dtype).reshape(saved["shape"], order=saved["order"])


class GroupLevelsCodec:
    """For each crossed factor its labels, and if there are several, its code in each combination."""

    def write(self, value: GroupLevels) -> Any:
        if value.index.nlevels == 1:
            return [{"labels": value.index.tolist()}]
        index = value.index.remove_unused_levels()
        return [{"labels": v.tolist(), "codes": c.tolist()} for v, c in zip(index.levels, index.codes, strict=True)]

    def read(self, saved: Any, reading: Reading) -> GroupLevels:
        labels = [list(Several(LEVEL).read(factor["labels"], reading)) for factor in saved]
        require(all(len(set(own)) == len(own) > 0 for own in labels), "a level occurs twice")
        if len(saved) == 1:
            return GroupLevels(labels[0])
        factors = [Categories(np.array(f["codes"], np.intp), own) for f, own in zip(saved, labels, strict=True)]
        for factor in factors:
            is_sound = factor.codes.shape == factors[0].codes.shape and factor.codes.min() >= 0
            require(is_sound and factor.codes.max() < len(factor.levels), "a position is out of range")
        return GroupLevels(Combinations(factors))


_KEYS: dict[str, Codec] = {
    "levels": Several(GroupLevelsCodec()),
    "centres": Several(_Shaped()),
    "scales": Several(_Shaped()),
    "left_out": Pairs(TEXT, COUNT),
    "rank": COUNT,
    "absorbers": Pairs(COUNT, TEXT),
    "connected_sets": Several(
        Struct(ConnectedSets, {"terms": Several(COUNT), "labels": Several(Numbers(dtype=int)), "count": COUNT})
    ),
    "null": _Shaped(),
    "total_norm": NUMBER,
    "sizes": Numbers(),
    "absorbed": Numbers(dtype=bool),
}


def write_absorbed(design: AbsorbedDesign) -> dict[str, Any]:
    """What a design with absorbed effects has beyond any other. The tables of the levels' pairs are not saved."""
    absorbed, terms = design.absorbed, design.absorbed.terms
    values = {
        "levels": terms.levels,
        "centres": terms.centres,
        "scales": terms.scales,
        "left_out": terms.left_out,
        "rank": absorbed.rank,
        "absorbers": absorbed.absorbers,
        "connected_sets": absorbed.pairs,
        "null": absorbed.null,
        "total_norm": design.total_norm,
        "sizes": design.transform.sizes,
        "absorbed": design.transform.absorbed,
    }
    return {key: codec.write(values[key]) for key, codec in _KEYS.items()}


def read_absorbed(record: Any, reading: Reading, whole: Design, moments: Any) -> AbsorbedDesign:
    """The design that `write_absorbed` described. `moments` are those of its transformed columns."""
    saved = {key: codec.read(record[key], reading) for key, codec in _KEYS.items()}
    terms = AbsorbedTerms(whole.parts, saved["levels"], saved["centres"], saved["scales"], left_out=saved["left_out"])
    for term, levels, centres in zip(whole.parts.absorbed, terms.levels, terms.centres, strict=True):
        agrees = levels.index.nlevels == len(term.grouping.factors) and centres.shape == (len(term.slopes), levels.size)
        require(agrees, "its absorbed levels do not match its formula")
    require([own.shape for own in terms.scales] == [own.shape[:1] for own in terms.centres], "a slope has no scale")
    for pair in saved["connected_sets"]:
        for t, labels in zip(pair.terms, pair.labels, strict=True):
            agrees = labels.shape == (terms.levels[t].size,) and labels.min() >= 0 and labels.max() == pair.count - 1
            require(agrees and pair.count <= len(labels), "its connected sets do not match its levels")
    reading.agree(("absorbed",), [terms.spans[-1].stop])
    require(saved["null"].shape[1:] == (terms.spans[-1].stop,), "its null vectors do not match its levels")
    absorbed = Absorption(terms, saved["rank"], saved["absorbers"], saved["connected_sets"], saved_null=saved["null"])
    transform = Within(np.zeros((len(saved["sizes"]), 0)), moments.gram, saved["sizes"], saved["absorbed"])
    design = AbsorbedDesign(whole, absorbed, whole.counts, moments, transform)
    design.total_norm, design.remembered = saved["total_norm"], whole.remembered
    return design


LEVEL_EFFECTS = Struct(
    LevelEffects,
    {
        "coef": Numbers("absorbed"),
        "relations": Numbers("columns", "relations"),
        "relation_effects": Numbers("relations", "absorbed"),
        "relation_sizes": Numbers("relations"),
        "means": Numbers(),
        "weight": NUMBER,
    },
    unsaved=lambda design: {"absorbed": design.absorbed},
)
