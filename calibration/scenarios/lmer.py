"""Linear mixed models."""

import numpy as np

import betahat as bh
from calibration.designs import clustered
from calibration.harness import NOT_DEFAULT, Scenario, misses

TITLE, ORDER = "Linear mixed models", 45


def split_plot(rng):
    block, variety, dose = np.indices((4, 3, 4)).reshape(3, -1)
    y = rng.normal(size=4)[block] + rng.normal(size=(4, 3))[block, variety] + rng.normal(size=48)
    kept = rng.permutation(48)[:43]
    names = {"variety": np.array(list("ABC"))[variety], "dose": np.array(list("0123"))[dose]}
    return {name: column[kept] for name, column in {"y": y, "block": block, **names}.items()}


def strata(data):
    fit = bh.lmer("y ~ variety * dose + (1 | block/variety)", data)
    table = fit.anova().p_value
    return {
        "`lmer`, `anova`: the whole-plot factor": table["variety"],
        "`anova`: the subplot factor": table["dose"],
        "`anova`: their interaction": table["variety:dose"],
        "any of `pairs` of whole-plot means": fit.means("variety").pairs().p_value.min(),
        f"{NOT_DEFAULT}`lm` on the same terms: the whole-plot factor": bh.lm("y ~ variety * dose", data)
        .anova()
        .p_value["variety"],
    }


def unequal(rng):
    data = clustered(rng, (1, 4, 5, 6, 8, 10, 12, 16, 22, 32, 45))
    return data | {"arm": data["g"] % 2}


def levels(data):
    fitted, new = ({name: column[rows] for name, column in data.items()} for rows in (slice(2, None), slice(2)))
    fit = bh.lmer("y ~ x + arm + (1 | g)", fitted)
    table, limits = fit.table().p_value, fit.predict(new, "prediction")
    return {
        "`lmer`: a coefficient that varies within groups": table["x"],
        "a coefficient between groups": table["arm"],
        "prediction interval, in a new group": misses(limits.iloc[0], new["y"][0]),
        "prediction interval, in a group that was fitted": misses(limits.iloc[1], new["y"][1]),
        "`robust()`: a coefficient between groups": fit.robust().table().p_value["arm"],
    }


def growth(rng, slope=0.5):
    g, t = np.indices((12, 5)).reshape(2, -1)
    y = rng.normal(size=12)[g] + slope * rng.normal(size=12)[g] * t + rng.normal(size=60)
    kept = rng.permutation(60)[:52]
    return {"y": y[kept], "g": g[kept], "t": t[kept], "arm": np.array(list("pqr"))[g[kept] % 3]}


def slopes(data):
    plain, adjusted = (bh.lmer("y ~ arm * t + (t | g)", data, df=df) for df in ("satterthwaite", "kenward-roger"))
    return {
        "`lmer`: a slope": plain.table().p_value["t"],
        "`anova`: do the slopes differ?": plain.anova().p_value["arm:t"],
        'the same with `df="kenward-roger"`': adjusted.anova().p_value["arm:t"],
    }


def added_slope(data):
    fits = (bh.lmer(f"y ~ t + ({effects} | g)", data) for effects in "1t")
    return {"`compare`: a random slope": bh.compare(*fits).p_value}


def crossed(rng):
    subject, item = np.indices((12, 10)).reshape(2, -1)
    y = rng.normal(size=12)[subject] + 0.7 * rng.normal(size=10)[item] + rng.exponential(size=120)
    kept = rng.permutation(120)[:100]
    return {"y": y[kept], "subject": subject[kept], "item": item[kept], "kind": item[kept] % 2}


def variances(data):
    limits = bh.lmer("y ~ x + (1 | g)", data).variance_intervals()
    return {"`variance_intervals`: the groups'": misses(limits.iloc[0], 1), "the residual": misses(limits.iloc[1], 1)}


SCENARIOS = [
    Scenario("a split plot in 4 blocks, with 5 of 48 rows lost", split_plot, strata, reps=1000),
    Scenario("10 groups of 3 to 45 rows", unequal, levels, reps=1000),
    Scenario("12 subjects with random slopes, 8 of 60 visits missed", growth, slopes, reps=1000),
    Scenario("the same, with equal slopes", lambda rng: growth(rng, 0), added_slope, reps=1000),
    Scenario(
        "12 subjects crossed with 10 items, exponential errors",
        crossed,
        lambda d: {
            "`lmer`: a coefficient between items": bh.lmer("y ~ kind + (1 | subject) + (1 | item)", d)
            .table()
            .p_value["kind"]
        },
        reps=1000,
    ),
    Scenario("10 groups of 4 to 45 rows", clustered, variances, reps=500),
]
