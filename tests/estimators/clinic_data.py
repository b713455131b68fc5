"""Made-up counts for glmer. Run this file to write them as CSV for glmer_reference.R."""

import numpy as np
import pandas as pd
from scipy import special


def clinics():
    """360 rows: 36 patients `a` in 9 clinics `c`, crossed with 8 raters `b`."""
    rng = np.random.default_rng(5)
    a, b, x = np.arange(360) // 10, rng.integers(8, size=360), rng.normal(size=360)
    levels, slopes, raters, centres = rng.normal(size=(4, 36))
    treated = a % 2
    eta = 0.4 * x + 0.5 * treated + 0.6 * levels[a] + 0.4 * slopes[a] * x + 0.4 * raters[b] + 0.6 * centres[a // 4]
    successes = rng.binomial(trials := rng.integers(1, 6, 360), special.expit(eta))
    counts = rng.poisson(np.exp(eta) * rng.gamma(4, 1 / 4, 360))
    columns = {"a": a, "b": b, "c": a // 4, "x": x, "t": treated, "s": successes, "f": trials - successes, "k": counts}
    return pd.DataFrame(columns).assign(y=1 * (rng.logistic(size=360) < eta))


if __name__ == "__main__":
    print(clinics().to_csv(index=False), end="")
