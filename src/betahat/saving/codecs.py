"""The kinds of value in a saved fit. Each codec writes a value as JSON, and checks it as it reads it back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from betahat.errors import BetahatError


class DamagedError(ValueError):
    """A record does not follow its layout."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise DamagedError(problem)


@dataclass
class Reading:
    """What is known so far of the record being read."""

    classes: Mapping[str, Callable[..., Any]]
    """The models' own classes by name. They lie in a higher layer, so the caller hands them in."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The length of each named axis. The first value that has an axis sets it, and all others must agree."""
    design: Any = None

    def agree(self, axes: tuple[str, ...], shape: Any) -> tuple[int, ...]:
        """`shape`, checked against the `axes`. An axis named "" may have any length."""
        require(len(shape) == len(axes) and all(type(n) is int and n >= 0 for n in shape), "an array has a wrong shape")
        # An array without values could declare any length for its other axis. The 1 is for equations' right sides.
        most = max(self.sizes.values(), default=0) + 1 if 0 in shape else math.inf
        for axis, length in zip(axes, shape, strict=True):
            agrees = length <= most and (not axis or self.sizes.setdefault(axis, length) == length)
            require(agrees, f"an array of shape {tuple(shape)} does not match the rest of the fit")
        return tuple(shape)


class Codec(Protocol):
    def write(self, value: Any) -> Any:
        """The value as JSON's numbers, text, lists and objects."""

    def read(self, saved: Any, reading: Reading) -> Any:
        """The value back from what `write` gave. It raises where `saved` is not of that form."""


class Scalar:
    """One value of the given types. JSON has no NaN or infinity, so those are written as {"float": "nan"}."""

    def __init__(self, *kinds: type) -> None:
        self._kinds = kinds

    def write(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value

    def read(self, saved: Any, reading: Reading) -> Any:
        value = float(saved["float"]) if isinstance(saved, dict) else saved
        require(type(value) in self._kinds, "a value has the wrong type")
        return value


NUMBER, COUNT, FLAG, TEXT = Scalar(int, float), Scalar(int), Scalar(bool), Scalar(str)
LEVEL = Scalar(str, int, float, bool)


class Numbers:
    """An array with named axes, whose `dtype` is float, int or bool."""

    def __init__(self, *axes: str, dtype: type = float) -> None:
        self._axes, self._dtype = axes, dtype

    def write(self, value: Any) -> Any:
        # The memory order decides BLAS's order of summation, and so the last bit of every later result.
        order = "F" if value.flags.f_contiguous and value.ndim > 1 else "C"
        values = value.ravel(order).tolist()
        if not np.isfinite(value).all():
            values = [each if math.isfinite(each) else repr(each) for each in values]
        return {"shape": list(value.shape), "order": order, "values": values}

    def read(self, saved: Any, reading: Reading) -> Any:
        shape = reading.agree(self._axes or ("",) * len(saved["shape"]), saved["shape"])
        return np.array(saved["values"], self._dtype).reshape(shape, order=saved["order"])


@dataclass(frozen=True)
class Optional:
    """A value, or None."""

    codec: Codec

    def write(self, value: Any) -> Any:
        return None if value is None else self.codec.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        return None if saved is None else self.codec.read(saved, reading)


@dataclass(frozen=True)
class Several:
    """A sequence, read back as a tuple. Its length is that of the `axis`, if one is named."""

    codec: Codec
    axis: str = ""

    def write(self, value: Any) -> Any:
        return [self.codec.write(each) for each in value]

    def read(self, saved: Any, reading: Reading) -> Any:
        require(isinstance(saved, list), "a list is missing")
        reading.agree((self.axis,), [len(saved)])
        return tuple(self.codec.read(each, reading) for each in saved)


@dataclass(frozen=True)
class Pairs:
    """A dict, written as a list of [key, value] so that its keys keep their types and order."""

    keys: Codec
    values: Codec

    def write(self, value: Any) -> Any:
        return [[self.keys.write(key), self.values.write(each)] for key, each in value.items()]

    def read(self, saved: Any, reading: Reading) -> Any:
        return {self.keys.read(key, reading): self.values.read(each, reading) for key, each in saved}


@dataclass(frozen=True)
class Scoped:
    """A value whose axes are its own, as for each of several arrays that differ in size."""

    codec: Codec

    def write(self, value: Any) -> Any:
        return self.codec.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        return self.codec.read(saved, Reading(reading.classes, dict(reading.sizes), reading.design))


@dataclass(frozen=True)
class Struct:
    """An object with fixed keys, which are the format and never change with the code."""

    build: Callable[..., Any] | str
    """What makes the value from its attributes as keywords, or the name of a model's class."""
    keys: Mapping[str, Codec]
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The attribute behind a key, where their names differ."""
    unsaved: Callable[[Any], Mapping[str, Any]] = lambda design: {}
    """Given the design, the attributes that are not in the file: the design itself, or None for what needs rows."""
    absent: Mapping[str, Any] = field(default_factory=dict)
    """The keys that a file may lack, with the values that they then have."""

    def write(self, value: Any) -> Any:
        return {key: codec.write(getattr(value, self.attributes.get(key, key))) for key, codec in self.keys.items()}

    def read(self, saved: Any, reading: Reading) -> Any:
        saved = {**self.absent, **saved}
        values = {self.attributes.get(key, key): codec.read(saved[key], reading) for key, codec in self.keys.items()}
        build = reading.classes[self.build] if isinstance(self.build, str) else self.build
        return build(**values, **self.unsaved(reading.design))


class OneOf:
    """One of several structs, told apart in the file by the key "kind"."""

    def __init__(self, **kinds: Struct) -> None:
        self._kinds = kinds

    def write(self, value: Any) -> Any:
        for kind, struct in self._kinds.items():
            if struct.build in (type(value), type(value).__name__):
                return {"kind": kind, **struct.write(value)}
        raise BetahatError(f"A saved file cannot hold this fit's {type(value).__name__}. Save its table() instead.")

    def read(self, saved: Any, reading: Reading) -> Any:
        require(isinstance(saved, dict) and saved.get("kind") in self._kinds, "it holds an unknown kind of value")
        return self._kinds[saved["kind"]].read(saved, reading)
