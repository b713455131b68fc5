"""Convert a record of format 1 or 2 to the current format.

Those formats tag every object with a "type". Format 2 adds three types to format 1, so one converter serves both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from betahat.saving.codecs import require

Record = dict[str, Any]

_RENAMED = {
    "factor": "cholesky",
    "solved": "least_squares",
    "known_covariance": "covariance",
    "satterthwaite": "df_rule",
    "absorbed": "eliminated",
}
_KINDS = {"satterthwaite": "cluster_quartic"}

# For each type, the keys that the current format has besides, with the values that keep the fit's meaning.
_ADDED: dict[str, Callable[[Record], Record]] = {
    "design": lambda old: {
        "errors": None,
        "effect_levels": [],
        "legacy_formula": True,
        "dropped_references": [],
        "date_groupings": [],
    },
    "covariance": lambda old: {"is_sandwich": old["meat"] is not None, "clusters": 0, "selection": None},
    "satterthwaite": lambda old: {"is_ordered": False},
    "gls": lambda old: {"sigma_df": None, "over_time": None},
    "margins": lambda old: {"covariates": [[name, mean] for name, (mean, _) in old["covariates"]]},
    "outcome": lambda old: {"edge": 0.0},
    "estimates": lambda old: {"in_design": old["basis"] is not None},
}


def converted(design: Any, fit: Any) -> tuple[Record, Record]:
    """The records of the design and the fit in the current format."""
    require(isinstance(fit, dict), "it holds no model")
    return _converted({**design, "type": "design"}), {**_converted(fit), "has_sampling_weights": False}


def _converted(old: Any) -> Any:
    if isinstance(old, list):
        return list(map(_converted, old))
    if not isinstance(old, dict):
        return old
    match kind := old["type"]:
        case "float":
            return {"float": old["value"]}
        case "array":
            return {key: old[key] for key in ("shape", "order", "values")}
        case "mapping":
            return _converted(old["items"])
        case "sparse":
            return dict(zip(("values", "rows", "columns", "shape"), _converted(old["entries"]), strict=True))
    new = {_RENAMED.get(key) or key: _converted(value) for key, value in old.items() if key != "type"}
    return {"kind": _KINDS.get(kind, kind), **new, **(_ADDED[kind](new) if kind in _ADDED else {})}
