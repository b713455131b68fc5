"""Value labels of Stata, SPSS and SAS: levels of a factor, points of a scale, or codes for missing answers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.data.columns import Categories, Label, level_label
from betahat.data.files.options import option

_NO_ANSWER = re.compile(
    r"\b(refus\w*|missing|(don.?t|do not|does not|doesn.?t) know|unknown|no (answer|response)|inapplicable|"
    r"not (applicable|asked|ascertained|stated|answered|in universe)|prefer not|declined?|skipped)\b|"
    r"^(n/?a|dk|iap|niu)$|keine angabe|wei(ß|ss) nicht|ne sait pas|no sabe",
    re.IGNORECASE,
)
_NINES = re.compile(r"9+[6-9]")


def missing_codes(labels: Mapping[float, str], values: Sequence[float]) -> list[float]:
    """The labelled codes that stand for no answer, and not for an amount, given a column's distinct `values`.

    The scale is the unlabelled values, or else the two lowest codes from 0 up. It grows outwards over the other codes
    up to one that is far from it, or that looks like a code by convention: 99, a 9 or a negative number after a gap.
    """
    found = {code for code, label in labels.items() if _NO_ANSWER.search(label.strip())}
    codes = sorted(labels.keys() - found)
    scale = sorted(value for value in values if value not in labels)
    is_measured = len(scale) > len(codes)
    if len(scale) < 2:
        scale = sorted({*scale, *[code for code in codes if code >= 0][:2]})
    if len(scale) < 2:
        return sorted(found)
    low, high = scale[0], scale[-1]
    step = float(np.diff(sorted({*scale, *(code for code in codes if low < code < high)})).max())
    for code in [*(code for code in codes if code > high), *(code for code in reversed(codes) if code < low)]:
        gap = max(code - high, low - code)
        is_negative = code < 0 <= low
        by_convention = ((is_negative or code in (8, 9)) and gap > step) or (is_negative and is_measured)
        if code != 0 and (by_convention or _NINES.fullmatch(level_label(code)) or gap > max(high - low, 2 * step)):
            found.add(code)
        else:
            low, high, step = min(low, code), max(high, code), max(step, gap)
    return sorted(found)


def objection(name: str, code: float, labels: Mapping[float, str], codes: Sequence[float]) -> str:
    """The error for fitting one of the missing `codes` as a number."""
    return (
        f"{name!r} has the code {level_label(code)}, labelled {labels[code]!r}, which would be fitted as a number. "
        f"Count such codes as missing with {option('missing', {name: list(map(level_label, codes))})}. "
        f"To fit them as they are, use {option('labels', False)}."
    )


def labelled(factor: Categories, name: str, labels: Mapping[Any, str], missing: Sequence[float]) -> Categories:
    """A factor of codes as one of their labels, in the order of the codes. Codes that share a label stay apart."""
    codes: list[Any] = sorted({*labels, *factor.levels})
    uses = Counter(labels.values())
    levels: list[str] = []
    for code in codes:
        text = labels.get(code) or level_label(code)
        if uses[text] > (code in labels):
            text = f"{text} ({level_label(code)})"
        reason = objection(name, code, labels, missing) if code in missing else ""
        levels.append(text if isinstance(code, str) else Label.of(text, code, reason))
    places = {code: place for place, code in enumerate(codes)}
    return Categories(np.array([*map(places.get, factor.levels), -1])[factor.codes], levels, declared=True)
