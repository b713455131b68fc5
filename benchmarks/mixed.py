"""The workloads of mixed models and repeated measures, with their data and peers."""

import importlib

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.data import formula, names, regression
from benchmarks.harness import Python, R, Workload


def with_effects(rng, frame, name, columns):
    """Add correlated random effects of the grouping `name`: an intercept, and a slope in each of `columns`."""
    codes, values = frame[name].cat.codes.to_numpy(), np.c_[np.ones(len(frame)), frame[columns] - frame[columns].mean()]
    effects = rng.normal(size=(codes.max() + 1, 1)) * 0.3 + rng.normal(size=(codes.max() + 1, values.shape[1])) * 0.5
    return frame.assign(y=frame.y + (effects[codes] * values).sum(axis=1))


def unbalanced(rng, n, p, **factors):
    frame = regression(rng, n, p)
    return frame.assign(**{name: pd.Categorical(rng.integers(levels, size=n)) for name, levels in factors.items()})


def slopes(n, p, levels):
    return lambda rng, folder: with_effects(rng, unbalanced(rng, n, p, a=levels), "a", ["x1"])


def nested(rng, folder):
    frame = unbalanced(rng, 500_000, 5, b=25_000)
    frame["a"] = pd.Categorical(frame.b.cat.codes // 25)
    return with_effects(rng, with_effects(rng, frame, "a", []), "b", [])


def crossed(n, first, second):
    def make(rng, folder):
        return with_effects(rng, with_effects(rng, unbalanced(rng, n, 5, a=first, b=second), "a", []), "b", [])

    return make


def maximal(rng, folder):
    a, b = (pd.Categorical(codes) for codes in np.indices((60, 40)).reshape(2, -1))
    return with_effects(rng, with_effects(rng, regression(rng, 2400, 3).assign(a=a, b=b), "a", names(3)), "b", names(3))


def trial(rng, folder):
    patient, visit = np.indices((1177, 8)).reshape(2, -1)
    errors = rng.normal(size=(1177, 1)) + rng.normal(size=(1177, 8)).cumsum(axis=1) / 2
    frame = pd.DataFrame({"base": rng.normal(size=1177)[patient], "y": errors.ravel() + 0.1 * visit * (patient % 2)})
    factors = {"id": patient, "visit": visit, "arm": patient % 2}
    return frame.assign(**{name: pd.Categorical(codes) for name, codes in factors.items()}).sample(8000, random_state=1)


def estimates(table):
    return table["estimate"], table["se"]


def package(name, text, read, prepare=lambda frame: frame):
    """A Python package with lme4's interface."""
    return Python(lambda given: read(importlib.import_module(name), text, given), prepare=prepare)


def mixedlm(module, text, frame):
    fit = module.lmer(text, frame)
    return fit.beta, np.sqrt(np.diag(fit.vcov()))


def lme_python(module, text, frame):
    fit = module.lmer(text, data=frame, reml=True)
    return fit.coefficients, fit.std_errors


def mixedlm_rs(module, text, frame):
    fit = module.mixedlm(text, frame, groups=frame["a"], re_formula="~x1").fit()
    return fit.fe_params, fit.bse_fe


def gpboost(module, text, given):
    model = module.GPModel(group_data=given[0], likelihood="gaussian")
    model.fit(y=given[2], X=given[1])
    return model.get_coef(std_err=True).to_numpy()


def as_polars(frame):
    import polars as pl

    return pl.DataFrame({name: (c.astype(str) if c.dtype == "category" else c).to_numpy() for name, c in frame.items()})


def as_arrays(frame):
    return np.c_[frame.a.cat.codes, frame.b.cat.codes], np.c_[np.ones(len(frame)), frame[names(5)]], frame.y.to_numpy()


def workload(name, goal, data, text, **peers):
    peers = {"mixedlm": package("mixedlm", text, mixedlm), **peers}
    return Workload(name, goal, data, Python(lambda d: bh.lmer(text, d).table(), estimates), peers, 5e-3)


SLOPES, TWO = formula(5, "(1 + x1 | a)"), formula(5, "(1 | a)", "(1 | b)")
ADJUSTED = formula(3, "(1 + x1 | a)")
MIXED = [
    workload(
        "mixed-slopes",
        3,
        slopes(500_000, 5, 25_000),
        SLOPES,
        **{"mixedlm-rs": package("mixedlm_rs", formula(5), mixedlm_rs)},
    ),
    workload("mixed-nested", 5, nested, TWO, **{"lme-python": package("lme_python", TWO, lme_python, as_polars)}),
    workload(
        "mixed-crossed", 2, crossed(100_000, 4000, 1000), TWO, gpboost=package("gpboost", TWO, gpboost, as_arrays)
    ),
    workload("mixed-maximal", 2, maximal, formula(3, "(1 + x1 + x2 + x3 | a)", "(1 + x1 + x2 + x3 | b)")),
    Workload(
        "kenward-roger",
        20,
        slopes(3000, 3, 150),
        Python(lambda d: bh.lmer(ADJUSTED, d, df="kenward-roger").table(), lambda t: (*estimates(t), t["df"])),
        {
            "R lmerTest, pbkrtest": R(
                f'coef(summary(lmer({ADJUSTED}, d), ddf = "Kenward-Roger"))[, 1:3]', "lmerTest pbkrtest"
            )
        },
        1e-3,
    ),
    Workload(
        "unstructured",
        5,
        trial,
        Python(
            lambda d: bh.gls("y ~ base + arm * visit", d, cov=bh.Unstructured("visit", "id")).table(),
            lambda t: (*estimates(t), t["df"]),
        ),
        {"R mmrm": R("coef(summary(mmrm(y ~ base + arm * visit + us(visit | id), d)))[, 1:3]", "mmrm")},
        5e-3,
    ),
]
