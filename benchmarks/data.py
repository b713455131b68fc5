"""Made-up data for the workloads: correlated normal predictors with non-zero means."""

import numpy as np
import pandas as pd


def names(p):
    return [f"x{j}" for j in range(1, p + 1)]


def formula(p, *more, response="y"):
    return f"{response} ~ {' + '.join([*names(p), *more])}"


def regression(rng, n, p, errors="normal", signal=1.0, **factors):
    """`factors` gives the number of levels of each; `errors` is "normal", "t", "binomial", "poisson" or "positive"."""
    shared = rng.standard_normal(n)
    columns = {name: 0.6 * shared + 0.8 * rng.standard_normal(n) + rng.uniform(1, 5) for name in names(p)}
    linear = np.zeros(n)
    for column in columns.values():
        linear += signal * rng.normal() / np.sqrt(p) * (column - column.mean())
    for name, levels in factors.items():
        codes = rng.permutation(np.arange(n) % levels)
        columns[name] = pd.Categorical.from_codes(codes, [f"{name}{level:05d}" for level in range(levels)])
        linear += rng.normal(0, 0.3, levels)[codes]
    if errors == "binomial":
        y = 1.0 * (rng.random(n) < 1 / (1 + np.exp(-linear)))
    elif errors == "poisson":
        y = 1.0 * rng.poisson(np.exp(0.5 + 0.3 * linear))
    elif errors == "positive":
        y = (12 + linear + rng.standard_normal(n)) ** 2
    else:
        y = 2 + linear + (rng.standard_t(3, n) if errors == "t" else rng.standard_normal(n))
    return pd.DataFrame({"y": y, **columns})


def of(n, p, **options):
    return lambda rng, folder: regression(rng, n, p, **options)


def panel(rng, groups, length, p, rho=0.6):
    """Equally long series with AR(1) errors, one after another."""
    frame = regression(rng, groups * length, p)
    errors = rng.standard_normal((groups, length))
    for t in range(1, length):
        errors[:, t] = rho * errors[:, t - 1] + np.sqrt(1 - rho**2) * errors[:, t]
    return frame.assign(
        y=1 + frame.x1 + errors.ravel(), g=np.repeat(np.arange(groups), length), t=np.tile(np.arange(length), groups)
    )


def instrumented(rng, n, **factors):
    """`x` is endogenous, `x1` and `x2` are controls, and `x3` and `x4` are instruments."""
    frame, shared = regression(rng, n, 4, **factors), rng.standard_normal(n)
    x = 0.5 * frame.x3 + 0.3 * frame.x4 + 0.2 * frame.x1 + shared
    effects = sum(rng.normal(size=levels)[frame[name].cat.codes] for name, levels in factors.items())
    return frame.assign(x=x + 0.5 * effects, y=x + frame.x1 - frame.x2 + effects + shared + rng.standard_normal(n))


def write_csv(rng, path, n, p):
    """A CSV file with a text factor, written a part at a time. Every part has the same true coefficients."""
    import polars as pl

    slopes = rng.normal(size=p)
    with open(path, "wb") as file:
        for start in range(0, n, 1_000_000):
            frame = regression(rng, min(1_000_000, n - start), p, g=8)
            frame["y"] = frame[names(p)] @ slopes + frame.g.cat.codes + rng.standard_normal(len(frame))
            columns = {name: frame[name].to_numpy() for name in ["y", *names(p)]}
            part = pl.DataFrame(columns).with_columns(g=pl.Series(frame.g.astype(str).tolist()))
            part.write_csv(file, include_header=start == 0, float_precision=5)
    return path
