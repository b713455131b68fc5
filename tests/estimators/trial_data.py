import numpy as np
import pandas as pd
from scipy import stats


def trial():
    """90 rows without random numbers, so that R can be given the same."""
    i = np.arange(1, 91)
    x, u, v = i * 37 % 90 / 90, (i * i * 13 % 97 + 0.5) / 97, (i * 29 % 83 + 0.5) / 83
    mean = 0.25 + 0.3 * x + 0.05 * (i % 3)
    successes = stats.binom.ppf(u, 8, mean)
    return pd.DataFrame(
        {
            "x": x,
            "g": np.array(["a", "b", "c"])[i % 3],
            "w": 1.0 + i % 2,
            "o": v / 50,
            "s": successes,
            "f": 8 - successes,
            "count": stats.nbinom.ppf(u, 4, 4 / (4 + 20 * mean)),
            "size": 4 * mean * stats.gamma.ppf(u, 8) / 8,
            "y": 1 + 2 * x + (i % 3) + stats.t.ppf(u, 2) + v / 100,
        }
    )
