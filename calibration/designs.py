"""Made-up designs that several families share. Each is a dict of columns, whose response `y` ignores `x` and `z`."""

import numpy as np
from scipy.signal import lfilter

UNEQUAL_CLUSTERS = (4, 5, 6, 8, 10, 12, 16, 22, 32, 45)


def regression(rng, rows, skewed=False):
    """Normal errors. `x` is normal, or lognormal if `skewed`, and `z` is normal."""
    x, z, y = rng.normal(size=(3, rows))
    return {"x": np.exp(x) if skewed else x, "z": z, "y": y}


def layout(rng, sizes=(3, 5, 8, 4, 9, 6)):
    """An unbalanced 3 x 2 layout of `a` and `b` with these cell sizes, beside a covariate."""
    cells = np.repeat(np.arange(6), sizes)
    return regression(rng, len(cells)) | {"a": np.array(list("pqr"))[cells // 2], "b": np.array(list("uv"))[cells % 2]}


def clustered(rng, sizes=UNEQUAL_CLUSTERS):
    """Clusters `g` of these sizes, which account for half of the variance of each of `x`, `z` and `y`."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, z, y = rng.normal(size=(3, len(sizes)))[:, g] + rng.normal(size=(3, len(g)))
    return {"g": g, "x": x, "z": z, "y": y}


def few_treated(rng, clusters=40):
    """Clusters of 8 rows, in the first 4 of which `x` is 1."""
    data = clustered(rng, [8] * clusters)
    return data | {"x": 1.0 * (data["g"] < 4)}


def autoregressive(rng, shape, rho):
    """Stationary AR(1) series along the last axis."""
    shocks = rng.normal(size=shape)
    shocks[..., 0] /= np.sqrt(1 - rho * rho)
    return lfilter([1], [1, -rho], shocks)


def panel(rng, units, times, rho):
    """Units `g` at times `t`, with `x`, `z` and `y` each AR(1) within a unit."""
    x, z, y = autoregressive(rng, (3, units, times), rho).reshape(3, -1)
    return {"g": np.repeat(np.arange(units), times), "t": np.tile(np.arange(times), units), "x": x, "z": z, "y": y}
