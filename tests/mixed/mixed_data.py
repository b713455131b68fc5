"""Designs for mixed models, and the textbook formulas with the n x n covariance written out."""

import numpy as np
import pandas as pd
from scipy.linalg import block_diag


def close(found, expected, rtol=1e-6, atol=0):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=rtol, atol=atol)


def school(rows=240, seed=1):
    """Unbalanced: c within b within a, all crossed with k and m."""
    rng = np.random.default_rng(seed)
    c, k, m = rng.integers(48, size=rows), rng.integers(9, size=rows), rng.integers(5, size=rows)
    x, z, w = rng.normal(size=rows), rng.normal(size=rows), rng.uniform(0.5, 2, rows)
    y = 1 + x + rng.normal(size=rows)
    for codes in (c, c // 3, c // 6, k, m):
        level, slope = rng.normal(size=(2, 48))
        y = y + level[codes] + (0.3 * level + 0.6 * slope)[codes] * x
    f, t = np.array(list("pqr"))[rng.integers(3, size=rows)], np.array(list("uv"))[c // 6 % 2]
    return pd.DataFrame(
        {"y": y, "x": x, "z": z, "w": w, "f": f, "t": t, "a": c // 6, "b": c // 3, "c": c, "k": k, "m": m}
    )


def split_plot(seed=2, blocks=5):
    """Balanced: three varieties on the plots of each block, and four doses within each plot."""
    rng = np.random.default_rng(seed)
    block, variety, dose = np.indices((blocks, 3, 4)).reshape(3, -1)
    y = 2 * rng.normal(size=blocks)[block] + 1.5 * rng.normal(size=(blocks, 3))[block, variety] + 0.5 * dose
    names = {"variety": np.array(list("ABC"))[variety], "dose": np.array(list("0123"))[dose]}
    return pd.DataFrame({"y": y + rng.normal(size=len(y)), "block": block, **names})


def random_columns(fit, data):
    """For each grouping of a fit: Z, with each level's effects side by side."""
    found = []
    for label, effects in fit.random_effects.items():
        keys = data[label.split(":")].apply(tuple, axis=1) if ":" in label else data[label]
        member = np.array([[key == level for level in effects.index] for key in keys], float)
        values = np.column_stack([column(data, name) for name in effects.columns])
        found.append((member[:, :, None] * values[:, None]).reshape(len(data), -1))
    return found


def column(data, name):
    if "[" in name:
        return data[name.split("[")[0]] == name[-2]
    return np.ones(len(data)) if name == "Intercept" else data[name]


def random_covariance(fit):
    """G for `random_columns`."""
    pairs = zip(fit.random_effects.values(), fit.random_cov.values(), strict=True)
    return block_diag(*(np.kron(np.eye(len(effects)), own) for effects, own in pairs))


def dense_loglik(x, y, v, reml):
    precision = np.linalg.inv(v)
    information = x.T @ precision @ x
    residuals = y - x @ np.linalg.solve(information, x.T @ precision @ y)
    logs = np.linalg.slogdet(v)[1] + reml * np.linalg.slogdet(information)[1]
    return -(logs + residuals @ precision @ residuals + (len(y) - reml * x.shape[1]) * np.log(2 * np.pi)) / 2


def dense_df(x, y, covariance, parameters, reml=True, step=1e-4):
    """The gradient of the likelihood, and the coefficients' Satterthwaite df, by differences of V(parameters)."""

    def loglik(at):
        return dense_loglik(x, y, covariance(at), reml)

    def variances(at):
        return np.linalg.inv(x.T @ np.linalg.solve(covariance(at), x)).diagonal()

    def slopes(function, at, step=step):
        return np.array([function(at + h) - function(at - h) for h in step * np.eye(len(at))]) / (2 * step)

    jacobian = slopes(variances, parameters)
    spread = np.linalg.solve(-slopes(lambda at: slopes(loglik, at), parameters), jacobian)
    return slopes(loglik, parameters, step / 10), 2 * variances(parameters) ** 2 / (jacobian * spread).sum(axis=0)


def dense_kenward_roger(x, v, slopes):
    """The adjusted covariance and the coefficients' df, where `slopes` are the derivatives of V."""
    precision = np.linalg.inv(v)
    phi, scaled = np.linalg.inv(x.T @ precision @ x), precision @ x
    moved = [(precision - scaled @ phi @ scaled.T) @ slope for slope in slopes]
    w = 2 * np.linalg.inv([[np.sum(a * b.T) for a in moved] for b in moved])
    images = [slope @ scaled for slope in slopes]
    p = [scaled.T @ image for image in images]
    inner = sum(w[i, j] * (images[i].T @ precision @ images[j] - p[i] @ phi @ p[j]) for i, j in np.ndindex(*w.shape))
    jacobian = np.array([(phi @ each @ phi).diagonal() for each in p])
    return phi + 2 * phi @ inner @ phi, 2 * phi.diagonal() ** 2 / (jacobian * (w @ jacobian)).sum(axis=0)
