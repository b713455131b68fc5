"""Tests and their reference distributions, through `scipy.special`: `scipy.stats` is slow to import and to call."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from betahat.errors import check_choice, check_probability
from betahat.runtime.threads import in_threads, spans

ALTERNATIVES = ("two-sided", "less", "greater")


def t_tail(t: Any, df: Any) -> Any:
    """P(T > t); `df` may be infinite."""
    if isinstance(df, np.ndarray) and df.size > 10_000:
        return np.concatenate(in_threads(lambda span: special.stdtr(df[span], -t[span]), spans(len(df))))
    return special.stdtr(df, -t) if isinstance(df, np.ndarray) or df != math.inf else special.ndtr(-t)


def t_critical(tail: float, df: Any) -> Any:
    """The t that leaves `tail` above it."""
    if not isinstance(df, np.ndarray):
        return _t_critical(tail, df)
    if len(df) <= 64:
        return np.array([_t_critical(tail, each) for each in df.tolist()])
    distinct = np.unique(df)
    return -special.stdtrit(distinct, tail)[distinct.searchsorted(df)]


@lru_cache(maxsize=256)
def _t_critical(tail: float, df: float) -> float:
    return float(-(special.ndtri(tail) if df == math.inf else special.stdtrit(df, tail)))


def f_tail(f: Any, k: Any, df: Any) -> Any:
    """P(F > f); with infinite `df`, that of a chi-square divided by k."""
    return special.chdtrc(k, k * f) if np.all(np.isinf(df)) else special.fdtrc(k, df, f)


def f_critical(tail: float, k: float, df: Any) -> Any:
    """The value that F(k, df) exceeds with probability `tail`; with infinite `df`, that of χ²(k) / k."""
    if np.all(np.isinf(df)):
        return special.chdtri(k, tail) / k
    return df / k * special.betainccinv(k / 2, df / 2, tail) / special.betaincinv(df / 2, k / 2, tail)


@dataclass(frozen=True)
class Test:
    """The result of an F test or a chi-square test.

    Attributes
    ----------
    statistic
        The value of F or χ².
    df
        The numerator's and denominator's degrees of freedom for F, and one number for χ².
    p_value
        The probability under the null hypothesis of a statistic at least as extreme.
    alternative
        "greater", "less" or "two-sided": the tail that counts as extreme.
    """

    __test__ = False  # not for pytest to collect

    statistic: float
    df: tuple[float, ...]
    p_value: float
    alternative: str = "greater"

    @staticmethod
    def f(statistic: float, k: float, df: float) -> Test:
        """The F test of `statistic` on `k` and `df` degrees of freedom."""
        return Test(float(statistic), (k, _tidy(df)), float(f_tail(statistic, k, df)))

    @staticmethod
    def chi_square(statistic: float, k: float, alternative: str = "greater") -> Test:
        """The chi-square test of `statistic` on `k` degrees of freedom."""
        check_choice("alternative", alternative, ALTERNATIVES)
        below, above = (special.chdtr(k, statistic), special.chdtrc(k, statistic)) if k > 0 else (math.nan, math.nan)
        p_value = {"less": below, "greater": above, "two-sided": 2 * np.minimum(below, above)}[alternative]
        return Test(float(statistic), (k,), float(p_value), alternative)

    @staticmethod
    def wald(statistic: float, k: int, df: float) -> Test:
        """The test of a Wald statistic on k functions: statistic / k as F(k, df), or χ²(k) where `df` is infinite."""
        return Test.chi_square(statistic, k) if df == math.inf else Test.f(statistic / k if k else math.nan, k, df)

    def critical_value(self, alpha: float = 0.05) -> Any:
        """The statistic beyond which the test rejects at level `alpha`; `(lower, upper)` for a two-sided test."""
        check_probability("alpha", alpha)
        if len(self.df) == 2:
            return float(f_critical(alpha, *self.df))
        tail = alpha / 2 if self.alternative == "two-sided" else alpha
        lower, upper = float(2 * special.gammaincinv(self.df[0] / 2, tail)), float(special.chdtri(self.df[0], tail))
        return {"less": lower, "greater": upper, "two-sided": (lower, upper)}[self.alternative]

    def __repr__(self) -> str:
        degrees = ", ".join(f"{df:.0f}" if df % 1 == 0 else f"{df:.4g}" for df in self.df)
        p_value = "p < 1e-300" if self.p_value < 1e-300 else f"p = {self.p_value:.3g}"
        return f"{'F' if len(self.df) == 2 else 'chi2'}({degrees}) = {self.statistic:.5g}, {p_value}"


def _tidy(df: float) -> float:
    return int(df) if math.isfinite(df) and df % 1 == 0 else float(df)
