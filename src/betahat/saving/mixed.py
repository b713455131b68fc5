"""Mixed models in a saved fit: the levels with their predicted effects, and the sums within each level."""

from __future__ import annotations

from typing import Any

from betahat.saving.absorbed import GroupLevelsCodec
from betahat.saving.codecs import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    Codec,
    Numbers,
    Pairs,
    Reading,
    Scoped,
    Several,
    Struct,
    require,
)

_GROUPING = Struct(
    "GroupingEffects",
    {
        "terms": Struct(
            "RandomGrouping",
            {
                "places": Several(COUNT),
                "levels": GroupLevelsCodec(),
                "coefficients": Numbers("working", "named"),
                "weight": NUMBER,
            },
            unsaved=lambda design: {"parts": design.parts},
        ),
        "roots": Several(Scoped(Numbers("component", "component"))),
        "effects": Numbers("working", "levels"),
        "within": Several(TEXT),
    },
)


class _RandomEffects:
    """The random part of a fit, with every size checked against the formula's random terms."""

    _layout = Struct("RandomEffects", {"groupings": Several(Scoped(_GROUPING))})

    def write(self, value: Any) -> Any:
        return self._layout.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        random = self._layout.read(saved, reading)
        places = sorted(place for own in random.groupings for place in own.terms.places)
        require(places == list(range(len(reading.design.parts.random))), "its random terms do not match its formula")
        for own in random.groupings:
            terms = own.terms
            sizes = (terms.coefficients.shape[1], own.effects.shape[1], terms.levels.index.nlevels)
            require(sizes == (len(terms.names), terms.levels.size, len(terms.grouping.factors)), _MISMATCH)
            require([len(root) for root in own.roots] == [part.size for part in terms.components], _MISMATCH)
        reading.agree(("theta",), [random.parameter_count])
        for place, own in enumerate(random.groupings):
            reading.agree((f"effects {place}", f"levels {place}"), own.effects.shape)
        reading.agree(("groupings",), [len(random.groupings)])
        return random


_MISMATCH = "its random effects do not match their levels"
RANDOM_EFFECTS = _RandomEffects()


class _CrossProducts:
    """Read after `RANDOM_EFFECTS`, which sets the axes of each grouping."""

    _link = Struct(
        "Link", {"first": Numbers("pairs", dtype=int), "second": Numbers("pairs", dtype=int), "values": Numbers()}
    )
    _layout = Struct(
        "CrossProducts",
        {
            "grams": Several(Numbers(), "groupings"),
            "sums": Several(Numbers(), "groupings"),
            "links": Pairs(Several(COUNT), Scoped(_link)),
        },
    )

    def write(self, value: Any) -> Any:
        return self._layout.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        products, sizes = self._layout.read(saved, reading), reading.sizes
        shapes = [(sizes[f"effects {t}"], sizes[f"levels {t}"]) for t in range(sizes["groupings"])]
        for (q, levels), grams, sums in zip(shapes, products.grams, products.sums, strict=True):
            require((grams.shape, sums.shape) == ((q, q, levels), (sizes["free"] + 1, q, levels)), _MISMATCH)
        require(
            list(products.links) == [(t, u) for t in range(len(shapes)) for u in range(t + 1, len(shapes))], _MISMATCH
        )
        for (t, u), link in products.links.items():
            require(link.values.shape == (shapes[t][0], shapes[u][0], len(link.first)), _MISMATCH)
            for codes, (_, levels) in ((link.first, shapes[t]), (link.second, shapes[u])):
                require(((codes >= 0) & (codes < levels)).all(), "a position is out of range")
            require((link.first[1:] >= link.first[:-1]).all(), _MISMATCH)
        return products


LMER_KEYS: dict[str, Codec] = {
    "method": TEXT,
    "random": RANDOM_EFFECTS,
    "products": _CrossProducts(),
    "theta": Numbers("theta"),
    "whitener": Numbers("free", "free"),
    "sampling_errors": Struct("SamplingErrors", {"scales": Numbers("sources"), "moves": Numbers("sources", "theta")}),
    "residual_vanishes": FLAG,
    **dict.fromkeys(("loglik", "scale", "least_squares_norm", "gain", "fixed_variance"), NUMBER),
}


class _ConditionalVariances:
    """Read after `RANDOM_EFFECTS`: for each grouping, a covariance matrix at each level."""

    _layout = Several(Numbers(), "groupings")

    def write(self, value: Any) -> Any:
        return self._layout.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        variances, sizes = self._layout.read(saved, reading), reading.sizes
        for t, own in enumerate(variances):
            require(own.shape == (sizes[f"effects {t}"], sizes[f"effects {t}"], sizes[f"levels {t}"]), _MISMATCH)
        return variances


GLMER_KEYS: dict[str, Codec] = {
    "random": RANDOM_EFFECTS,
    "variances": _ConditionalVariances(),
    "loglik": NUMBER,
    "nodes": COUNT,
    "iterations": COUNT,
}
