"""Made-up data that R can rebuild exactly, and textbook formulas on dense matrices.

In the comments, R's `d` is `trial()`, with text as factors; `one_cell` and `three_cells` lack the cells so named.
"""

import numpy as np
import pandas as pd
from scipy.special import ndtri


def trial(rows=150, without=()):
    """An unbalanced 3 x 3 x 2 layout with covariates, weights, clusters and gappy times."""
    i = np.arange(1, rows + 1)

    def uniform(k):
        return (i * i * np.sqrt(k)) % 1

    def factor(levels, k):
        return np.array(list(levels))[(uniform(k) * len(levels)).astype(int)]

    data = pd.DataFrame({"a": factor("pqr", 2), "b": factor("uvw", 3), "c": factor("lm", 5)})
    data = data.assign(x=1 + 4 * uniform(6), z=ndtri(uniform(7)), w=0.5 + 2 * uniform(10))
    data = data.assign(k=(12 * uniform(11)).astype(int), j=(9 * uniform(13)).astype(int), f=1 + i % 3)
    step = data.groupby("k").cumcount()
    data["t"] = step + 2 * (step > 3)
    noise = ndtri(uniform(14)) * (0.5 + data.w / 2) + np.sin(3 * data.k)
    data["y"] = 5 + data.x + (data.a == "q") + (data.b == "w") * (data.z + (data.c == "m")) + noise
    for cell in without:
        data = data[~data.eval(cell)]
    return data.reset_index(drop=True)


def close(actual, expected, rtol=1e-8, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=rtol, atol=atol)


def dense_gls(x, y, covariance):
    """The coefficients and their covariance matrix."""
    precision = np.linalg.inv(covariance)
    unscaled = np.linalg.inv(x.T @ precision @ x)
    coef = unscaled @ x.T @ precision @ y
    residuals = y - x @ coef
    return coef, unscaled * (residuals @ precision @ residuals) / (len(y) - x.shape[1])
