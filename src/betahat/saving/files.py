"""Fits as JSON files. Reading one builds only the classes listed here, from numbers and text."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
from typing import Any

import numpy as np
from scipy.sparse import coo_array, sparray

from betahat.data.writing import atomic_write
from betahat.design.basis import Basis
from betahat.design.centring import Centring
from betahat.design.design import Design
from betahat.design.first_pass import RowCounts
from betahat.design.reader import Reader
from betahat.design.schema import Schema
from betahat.design.structure import structure_of
from betahat.errors import BetahatError, DataError
from betahat.formula.plan import plan_of
from betahat.formula.terms import parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates, Space
from betahat.inference.linear import LeastSquares
from betahat.inference.means.averaging import Margins, margins_of
from betahat.inference.restrictions import Restriction
from betahat.inference.sandwich.clusters import QUARTIC_RANK, Quartic, Spectra
from betahat.linalg.bordered import Arrowhead, Bordered
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.least_squares import Moments
from betahat.linalg.rows import Rows
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.glm.families import Family
from betahat.models.glm.fit import GlmFit
from betahat.models.glm.likelihood import Outcome, Separation
from betahat.models.gls import structures as covariances
from betahat.models.gls.gls import GlsFit
from betahat.models.gls.whitening import Whitening
from betahat.models.linear.fit import LinearFit
from betahat.models.nonlinear.nls import Curve, NonlinearFit
from betahat.models.quantile.rq import QuantileFit
from betahat.models.ridge.ridge import RidgeFit, Shrinkage
from betahat.models.robust.rlm import RobustFit

FORMAT = "betahat fit"
VERSION = 2
"""Version 2 adds types to version 1 and changes none, so one reader serves both."""

# These names, and the classes' field names, are the file format. Changing one takes a new VERSION and a migration.
_TYPES: dict[str, Any] = {
    "lm": LinearFit,
    "gls": GlsFit,
    "glm": GlmFit,
    "rq": QuantileFit,
    "rlm": RobustFit,
    "ridge": RidgeFit,
    "nls": NonlinearFit,
    "ar1": covariances.AR1,
    "exchangeable": covariances.Exchangeable,
    "group_variances": covariances.GroupVariances,
    "power_variance": covariances.PowerVariance,
    "arrowhead": Arrowhead,
    "bordered": Bordered,
    "centring": Centring,
    "counts": RowCounts,
    "covariance": Covariance,
    "estimates": Estimates,
    "factor": Cholesky,
    "family": Family,
    "least_squares": LeastSquares,
    "margins": Margins,
    "moments": Moments,
    "outcome": Outcome,
    "restriction": Restriction,
    "satterthwaite": Quartic,
    "separation": Separation,
    "shrinkage": Shrinkage,
    "space": Space,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}
_DTYPES = {"f": np.float64, "i": np.int64, "b": np.bool_}


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, np.ndarray):
        # The memory order decides BLAS's order of summation, and so the last bit of every later result.
        order: Any = "F" if value.flags.f_contiguous and value.ndim > 1 else "C"
        values = value.ravel(order).tolist()
        values = values if np.isfinite(value).all() else [v if math.isfinite(v) else repr(v) for v in values]
        return {"type": "array", "kind": value.dtype.kind, "shape": value.shape, "order": order, "values": values}
    if isinstance(value, (list, tuple)):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        return {"type": "mapping", "items": _encode(list(value.items()))}
    if isinstance(value, (Rows, Basis)):
        return {"type": "design" if isinstance(value, Rows) else "basis"}
    if isinstance(value, (Whitening, Curve)):
        return None
    if isinstance(value, Spectra):
        raise BetahatError(
            f"With more than {QUARTIC_RANK} columns, CR2's degrees of freedom need the clusters' rows, "
            'which a saved fit does not hold. Save it with "CR1" or "CR3".'
        )
    if isinstance(value, Arrowhead) and value.spread is not None and (np.diff(value.spread.indptr) > 1).any():
        return _encode(np.asarray(value))  # a level's score within each cluster may be that of a single row
    if isinstance(value, sparray):
        entries = value.tocoo()
        return {"type": "sparse", "entries": _encode([entries.data, entries.row, entries.col, entries.shape])}
    if isinstance(value, Estimates):
        value = value.with_covariance(value.covariance)
    if isinstance(value, Covariance):
        fields = {name: _encode(getattr(value, name)) for name in ("scale", "df", "label", "meat", "unknown", "noise")}
        return {"type": "covariance", **fields, "satterthwaite": _encode(value.df_rule)}
    return {
        "type": _NAMES[type(value)],
        **{field.name.lstrip("_"): _encode(getattr(value, field.name)) for field in dataclasses.fields(value)},
    }


def _decode(value: Any, design: Design | None = None) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, design) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value["type"]
    if kind == "float":
        return float(value["value"])
    if kind == "array":
        return np.array(value["values"], _DTYPES[value["kind"]]).reshape(value["shape"], order=value["order"])
    if kind == "sparse":
        values, rows, columns, shape = _decode(value["entries"])
        return coo_array((values, (rows, columns)), shape).tocsr()
    if kind == "mapping":
        return dict(_decode(value["items"], design))
    if kind in ("design", "basis") and design is not None:
        return design if kind == "design" else design.schema.basis
    if kind == "covariance":
        value = {**value, "df_rule": value["satterthwaite"], "is_sandwich": value["meat"] is not None}
    return _TYPES[kind](
        **{field.name: _decode(value[field.name.lstrip("_")], design) for field in dataclasses.fields(_TYPES[kind])}
    )


def _describe(design: Design, with_margins: bool) -> dict[str, Any]:
    reader, (formula, dot, categorical, response) = design.schema.reader, design.plan.recipe
    return {
        "formula": formula.text,
        "dot": dot,
        "categorical": sorted(categorical),
        "response": response,
        "columns": design.schema.names,
        "levels": design.schema.levels,
        "transforms": dict(reader.state),
        "centring": reader.centring,
        "weights": reader.weights,
        "freq": reader.freq,
        "required": reader.required,
        "counts": design.counts,
        "moments": design.moments,
        "margins": margins_of(design) if with_margins else None,
    }


def _rebuild(saved: dict[str, Any]) -> Design:
    plan = plan_of(parse_formula(saved["formula"]), saved["dot"], frozenset(saved["categorical"]), saved["response"])
    reader = Reader(
        structure_of(plan), saved["transforms"], saved["centring"], saved["weights"], saved["freq"], saved["required"]
    )
    design = Design(Schema(reader, saved["levels"]), None, saved["counts"], saved["moments"], None)
    if design.schema.names != saved["columns"]:
        raise ValueError("its columns are not those of its formula")
    design.remembered["margins"] = saved["margins"]
    return design


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def save(fit: Any, path: Any) -> None:
    design = fit.design
    described = _describe(design, isinstance(fit, FormulaFit))
    content = {"design": {name: _encode(value) for name, value in described.items()}, "fit": _encode(fit)}
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, "sha256": _digest(content), **content},
        allow_nan=False,
        separators=(",", ":"),
    )
    with atomic_write(path, design.source.paths if design.has_rows else ()) as file:
        file.write(text.encode())


def load(path: Any) -> Any:
    """Read a fit written by `save`. It predicts and tests as before; what needs the rows raises a DataError."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            saved = json.load(file) if file.peek(1).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" else None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise DataError(
                f"{name!r} is not a saved betahat fit. Write one with fit.save(), or with betahat fit --save."
            )
        if saved["version"] > VERSION:
            raise DataError(
                f"{name!r} has format version {saved['version']}, and this betahat reads up to {VERSION}. "
                "Upgrade betahat."
            )
        if saved["version"] < 1 or saved["sha256"] != _digest({"design": saved["design"], "fit": saved["fit"]}):
            raise ValueError("its content does not match its checksum")
        fit = _decode(saved["fit"], _rebuild({name: _decode(value) for name, value in saved["design"].items()}))
        if not isinstance(fit, (FormulaFit, NonlinearFit)):
            raise ValueError("it holds no model")
    except OSError as error:
        raise DataError(f"Cannot read {name!r}: {error.strerror}. Check the path.") from error
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DataError(
            f"{name!r} is damaged ({error}). Restore it from a copy, or fit and save the model again."
        ) from error
    return fit
