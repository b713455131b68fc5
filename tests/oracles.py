"""Independent answers, and made-up data, for the tests of least squares."""

import mpmath
import numpy as np
import pandas as pd


def exact_least_squares(columns, y, weights=None):
    """Coefficients, standard errors and the RSS in 120-digit arithmetic. Columns may hold mpmath numbers."""
    with mpmath.workdps(120):
        columns = [[mpmath.mpf(value) for value in column] for column in [*columns, y]]
        weights = [1] * len(y) if weights is None else [mpmath.mpf(weight) for weight in weights]
        weighted = [[w * value for w, value in zip(weights, column, strict=True)] for column in columns]
        products = mpmath.matrix([[mpmath.fdot(a, b) for b in columns] for a in weighted])
        size = len(columns) - 1
        inverse = products[:size, :size] ** -1
        coef = inverse * products[:size, size]
        rss = products[size, size] - (products[size, :size] * coef)[0]
        se = [mpmath.sqrt(abs(rss) / (len(y) - size) * inverse[j, j]) for j in range(size)]
        return np.array([float(value) for value in coef]), np.array([float(value) for value in se]), float(rss)


def exact_powers(x, degree):
    with mpmath.workdps(120):
        return [[mpmath.mpf(value) ** k for value in x] for k in range(degree + 1)]


def mixed_frame(rng, n, levels=(3, 4, 2)):
    frame = pd.DataFrame({name: rng.normal(centre, 1, n) for name, centre in zip("xzu", (3, -2, 0), strict=True)})
    for name, count in zip("abc", levels, strict=True):
        frame[name] = rng.choice([f"{name}{level:03d}" for level in range(count)], n)
    effects = frame.a.str[1:].astype(int) % 3
    return frame.assign(w=rng.uniform(0.5, 2, n), y=1 + frame.x - frame.z + effects + rng.normal(size=n))
