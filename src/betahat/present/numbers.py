"""Numbers as text, with sensible digits at any magnitude."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

_MOST_DECIMALS = 8


def number(value: float, digits: int = 4) -> str:
    """`digits` significant digits; scientific notation only where plain notation would be long."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "inf" if value > 0 else "-inf"
    if value == 0:
        return "0"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    power = int(exponent)
    if -4 <= power < max(10, digits):
        return f"{value:.{max(digits - 1 - power, 0)}f}"
    return f"{mantissa}e{power}"


def decimals_for(value: float, digits: int) -> int:
    """`digits` decimals; or, for a value that they would hide, enough to show two of its digits."""
    return 1 - math.floor(math.log10(abs(value))) if 0 < abs(value) < 10.0**-digits else digits


def fixed(value: float, decimals: int) -> str:
    """So many decimals, as in a journal's table. Scientific notation where that would be long."""
    if not math.isfinite(value) or abs(value) >= 1e12:
        return number(value)
    if decimals > _MOST_DECIMALS and 0 < abs(value) < 1e-4:
        return number(value, min(max(decimals + 1 + math.floor(math.log10(abs(value))), 2), 15))
    return f"{value:z.{min(decimals, 15)}f}"


def digits_for(estimate: float, se: float) -> int:
    """Enough digits of an estimate to show two of its standard error."""
    if not (math.isfinite(estimate) and estimate and 0 < se < math.inf):
        return 4
    return min(max(4, math.floor(math.log10(abs(estimate))) - math.floor(math.log10(se)) + 2), 15)


def t_statistic(value: float) -> str:
    """A t or z statistic, to two decimals. NaN is left blank."""
    return "" if math.isnan(value) else f"{value:z.2f}" if abs(value) < 1e5 else number(value, 3)


def degrees_of_freedom(value: float) -> str:
    """A whole number as it is, and any other to one decimal."""
    return f"{value:.0f}" if not math.isfinite(value) or abs(value - round(value)) < 1e-6 else f"{value:.1f}"


def p_value(value: float) -> str:
    """Three decimals, or two digits and a power of ten below 0.001."""
    if value < 1e-300:
        return "<1e-300"
    return f"{value:.1e}".replace("e-0", "e-") if value < 1e-3 else f"{value:.3f}" if value <= 1 else "NaN"


def proportion(value: float) -> str:
    """Four decimals, or as many more as it takes to tell the value from 1."""
    return number(value, 4 if not 0.999 < value < 1 else min(2 - math.floor(math.log10(1 - value)), 15))


def on_decimal_point(texts: Sequence[str]) -> list[str]:
    """Padded to one width, with their decimal points in line. Words line up on the right."""
    splits = [match.end() if (match := re.match(r"[<(\[-]*(\d[\d,]*|NaN|inf)", text)) else 0 for text in texts]
    left = max(splits, default=0)
    right = max((len(text) - split for text, split in zip(texts, splits, strict=True) if split), default=0)
    width = max([left + right, *map(len, texts)])
    return [
        (text + " " * (right + split - len(text)) * bool(split)).rjust(width)
        for text, split in zip(texts, splits, strict=True)
    ]
