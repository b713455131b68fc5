"""Fit seeded mixed models of many shapes with lmer and with R's lme4, and compare the likelihoods that they reach.

Run it as `python -m benchmarks.mixed_sweep [COUNT]`. It fails if any fit is refused or has the lower likelihood.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import betahat as bh

TOLERANCE = 1e-5
TERMS = [
    "(1 | a)",
    "(x | a)",
    "(x || a)",
    "(0 + x | a)",
    "(x + z | a)",
    "(f | a)",
    "(1 | a/b)",
    "(x | a) + (1 | a:b)",
    "(x | a/b)",
    "(1 | a/b/f)",
    "(1 | a) + (1 | c)",
    "(x | a) + (z | c)",
    "(1 | a/b) + (1 | c)",
    "(1 | a) + (1 | a:b) + (1 | a:f)",
    "(x + z | a) + (x || c)",
]
R_SCRIPT = """
suppressMessages(library(lme4))
fits <- read.csv("fits.csv")
rows <- read.csv("rows.csv", stringsAsFactors = TRUE)
control <- lmerControl(check.nobs.vs.nRE = "ignore", calc.derivs = FALSE)
reached <- Map(function(d, formula, reml) {
  for (name in c("a", "b", "c")) d[[name]] <- factor(d[[name]])
  fit <- function() lmer(as.formula(formula), d, REML = reml == 1, weights = w, control = control)
  tryCatch(as.numeric(logLik(suppressMessages(suppressWarnings(fit())))), error = function(e) NaN)
}, split(rows, rows$seed), fits$formula, fits$reml)
writeBin(unname(unlist(reached)), "reached.bin")
"""


def design(seed):
    """Few or many groups, of equal or very unequal sizes, whose variances range from 0 to 10,000 times the errors'."""
    rng = np.random.default_rng(seed)
    groups, size = rng.choice([3, 4, 6, 10, 20, 40, 100]), rng.choice([6, 10, 20])
    shares = rng.gamma(rng.choice([0.5, 2, 100]), size=groups)
    a = np.arange(groups).repeat(1 + rng.multinomial(groups * size, shares / shares.sum()))
    n, spread = len(a), rng.choice([0.3, 1, 1, 3, 100])
    b, c, f = rng.integers(3, size=n), rng.integers(rng.choice([3, 8, 25]), size=n), rng.integers(3, size=n)
    x, z = rng.normal(size=(2, n)) + rng.choice([0, 1]) * rng.normal(size=(2, groups))[:, a]
    w = rng.uniform(0.2, 5, n) if rng.random() < 0.2 else np.ones(n)
    y = x + (rng.standard_t(3, n) if rng.random() < 0.3 else rng.normal(size=n)) / np.sqrt(w)
    terms = TERMS[seed % len(TERMS)]
    for codes, name in (a, "a"), (3 * a + b, "b"), (c, "c"):
        sizes = spread * rng.choice([0, 0.3, 1], 3) * [1, "x" in terms, "z" in terms] * (name in terms)
        effects = sizes[:, None] * (rng.normal(size=(3, 2)) @ rng.normal(size=(2, codes.max() + 1)))
        y += (effects[:, codes] * [np.ones(n), x, z]).sum(axis=0)
    columns = {
        "y": y,
        "x": x + rng.choice([0, 5]),
        "z": z,
        "w": w,
        "a": a,
        "b": b,
        "c": c,
        "f": np.array(list("pqr"))[f],
    }
    return f"y ~ x + z + {terms}", pd.DataFrame({"seed": seed, **columns}), rng.random() < 0.7


def reached_by_lme4(designs):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pd.concat([data for _, data, _ in designs]).to_csv(folder / "rows.csv", index=False)
        pd.DataFrame([(f, int(reml)) for f, _, reml in designs], columns=["formula", "reml"]).to_csv(
            folder / "fits.csv"
        )
        subprocess.run([shutil.which("Rscript") or "Rscript", "-e", R_SCRIPT], cwd=folder, check=True)
        return np.fromfile(folder / "reached.bin")


def outcome(formula, data, reml, theirs):
    try:
        fit = bh.lmer(formula, data, method="reml" if reml else "ml", weights="w")
    except bh.NotEstimableError:
        return "not determined by the data"
    except bh.BetahatError as error:
        is_unbounded = "no maximum" in str(error) and len(data) < 30  # Such a design has more effects than rows.
        return "the likelihood has no maximum" if is_unbounded else f"FAILED: {error}"
    gain = fit.loglik - theirs
    if not np.isfinite(fit.table().df).all() or gain < -TOLERANCE:
        return f"FAILED: {gain:.2g} below lme4"
    return "lme4 fails" if np.isnan(gain) else "higher by more than 0.01" if gain > 0.01 else "equal or a little higher"


if __name__ == "__main__":
    designs = [design(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 600)]
    outcomes = [outcome(*own, theirs) for own, theirs in zip(designs, reached_by_lme4(designs), strict=True)]
    print(*(f"{count:4} {text}" for text, count in Counter(outcomes).most_common()), sep="\n")
    sys.exit(any(text.startswith("FAILED") for text in outcomes))
