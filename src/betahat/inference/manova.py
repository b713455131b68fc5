"""The four tests of multivariate analysis of variance, with their usual F approximations.

Each is a function of the eigenvalues λ of E⁻¹H, where H and E hold the responses' sums of squares and products for the
hypothesis and for the residuals. See Rencher and Christensen (2012), Methods of Multivariate Analysis, section 6.1.
"""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array
from betahat.inference.distributions import f_tail

STATISTICS = {
    "pillai": "Pillai's trace",
    "wilks": "Wilks's lambda",
    "hotelling": "Hotelling and Lawley's trace",
    "roy": "Roy's largest root",
}
COLUMNS = ("value", "statistic", "df", "den_df", "p_value")


def multivariate_test(statistic: str, steps: Array, q: int, df: int) -> tuple[float, ...]:
    """The `COLUMNS` for a hypothesis on `q` degrees of freedom, where the residuals have `df`.

    `steps` has a column for each of p responses, transformed so that E is the identity and H is steps' steps.
    """
    p = steps.shape[1]
    s, most = min(p, q), max(p, q)
    if not q:
        return math.nan, math.nan, 0, math.nan, math.nan
    roots = np.linalg.svd(steps, compute_uv=False)[:s] ** 2
    if statistic == "pillai":
        value, k, den_df = (roots / (1 + roots)).sum(), p * q, s * (df - p + s) * 1.0
        ratio = value / (1 / (1 + roots)).sum()
    elif statistic == "wilks":
        # Rao's (1951) approximation, which is exact where p or q is at most 2.
        t = math.sqrt((p * p * q * q - 4) / (p * p + q * q - 5)) if p * p + q * q > 5 else 1
        value, k, den_df = math.exp(-np.log1p(roots).sum()), p * q, (df - (p - q + 1) / 2) * t - (p * q - 2) / 2
        ratio = math.expm1(np.log1p(roots).sum() / t)
    elif statistic == "hotelling":
        value, k, den_df = roots.sum(), p * q, s * (df - p - 1) + 2
        ratio = value / s
    else:
        value, k, den_df = roots[0], most, df - most + q
        ratio = value
    f = ratio * den_df / k if den_df > 0 else math.nan
    return value, f, k, den_df, float(f_tail(f, k, den_df))
