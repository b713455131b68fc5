"""What a saved IV fit holds beyond any other: the reduced form's coordinates, and the tests of its instruments."""

from __future__ import annotations

from typing import Any

from betahat.inference.distributions import Test
from betahat.saving.codecs import COUNT, FLAG, NUMBER, TEXT, Codec, Numbers, Optional, Several, Struct

_TEST = Struct(Test, {"statistic": NUMBER, "df": Several(NUMBER), "p_value": NUMBER})

_ANDERSON_RUBIN = Struct(
    "AndersonRubin",
    {
        **dict.fromkeys(("centre", "unit", "scale", "df"), NUMBER),
        "effects": Numbers("", "instruments"),
        "covariances": Numbers("", "variances", "variances"),
    },
)

_RESULTS = Struct(
    "SavedTests",
    {
        "weak": Several(_TEST, "endogenous"),
        "wu_hausman": _TEST,
        "sargan": _TEST,
        "anderson_rubin": Optional(_ANDERSON_RUBIN),
    },
)


class _WithResults(Struct):
    """The tests are worked out at first use, so writing asks for them all."""

    def write(self, value: Any) -> Any:
        return super().write(value.with_results())


IV_KEYS: dict[str, Codec] = {
    "method": TEXT,
    "kappa": NUMBER,
    "instruments": Several(TEXT, "instruments"),
    "instrument_tests": _WithResults(
        "InstrumentTests",
        {
            "names": Several(TEXT, "endogenous"),
            "coordinates": Numbers("beyond controls", ""),
            "residual": Numbers("beyond controls"),
            "instruments": COUNT,
            "df": COUNT,
            "is_robust": FLAG,
            "results": _RESULTS,
        },
        {"results": "saved"},
    ),
    "coef": Numbers("columns"),
    "basis": Numbers("beyond controls", "endogenous"),
    "total_norm": NUMBER,
}
