"""Generalised least squares with an estimated covariance."""

import numpy as np

import betahat as bh
from calibration.designs import autoregressive, clustered, layout, panel
from calibration.harness import LIMIT, NOT_DEFAULT, Scenario, misses

TITLE, ORDER = "Generalised least squares", 40
NOTE = """
Satterthwaite's method leaves the standard errors as they are. Where there are few groups for each parameter of the
covariance, here 12 for 6, they are too small, and the summary points to `df="kenward-roger"`, which errs less.

`diagnose` takes the covariance as known. So its tests of what was estimated, such as serial correlation after `AR1`,
seldom reject.
"""


def exchangeable(data):
    fit = bh.gls("y ~ x + arm", data | {"arm": data["g"] % 2}, cov=bh.Exchangeable("g"))
    table = fit.table().p_value
    return {
        "`Exchangeable`: a coefficient between groups": table["arm"],
        "a coefficient that varies within them": table["x"],
        "`sigma2_interval`": misses(fit.sigma2_interval(), 2),
    }


def short_series(data):
    data = data | {"arm": np.array(list("pqr"))[data["g"] % 3]}
    correlation, variances = bh.AR1(time="t", group="g"), bh.GroupVariances("t")

    def between(cov, **options):
        return bh.gls("y ~ x + arm", data, cov=cov, **options).anova().p_value["arm"]

    return {
        "`AR1`, `anova`: a factor between units": between(correlation),
        f"{LIMIT}the same with `GroupVariances` by time": between([correlation, variances]),
        f'{NOT_DEFAULT}that with `df="kenward-roger"`': between([correlation, variances], df="kenward-roger"),
    }


def one_series(rng):
    return dict(zip("xy", autoregressive(rng, (2, 40), 0.6), strict=True)) | {"t": np.arange(40)}


def trend(data):
    fit = bh.gls("y ~ x + t", data, cov=bh.AR1())
    table = fit.table().p_value
    return {
        "`AR1`: a coefficient": table["x"],
        "a trend": table["t"],
        "`sigma2_interval`": misses(fit.sigma2_interval(), 1 / (1 - 0.6**2)),
        f"{LIMIT}`diagnose`: `durbin_watson`": fit.diagnose().p_value["durbin_watson"],
    }


def unequal_cells(rng):
    data = layout(rng)
    return data | {"y": data["y"] * np.select([data["a"] == "p", data["a"] == "q"], [3, 1], 0.5)}


def welch(data):
    fit = bh.gls("y ~ a + b", data, cov=bh.GroupVariances("a"))
    return {
        "`GroupVariances`, `anova`": fit.anova().p_value["a"],
        "any of `pairs`": fit.means("a").pairs().p_value.min(),
    }


def one_small_group(rng):
    group = np.repeat(list("rpq"), [6, 20, 20])
    return {"g": group, "x": rng.normal(size=46), "y": rng.normal(size=46) * np.where(group == "r", 3, 1)}


def first_row_missed(data, cov):
    """The fit to the other rows, and whether its prediction interval misses the first."""
    fit = bh.gls("y ~ x", {name: column[1:] for name, column in data.items()}, cov=cov)
    limits = fit.predict({name: column[:1] for name, column in data.items()}, "prediction").iloc[0]
    return fit, misses(limits, data["y"][0])


def small_group(data):
    return {"`GroupVariances`: prediction interval in the smallest": first_row_missed(data, bh.GroupVariances("g"))[1]}


def growing_spread(rng):
    x = rng.uniform(1, 10, 26)
    return {"x": x, "y": x * rng.normal(size=26)}


def power(data):
    fit, missed = first_row_missed(data, bh.PowerVariance("x"))
    return {
        "`PowerVariance`: a coefficient": fit.table().p_value["x"],
        "prediction interval": missed,
        "`sigma2_interval`": misses(fit.sigma2_interval(), 1),
    }


def dropout(rng):
    """Patients with a poor result at one visit are likelier to leave."""
    patient, visit = np.indices((30, 4))
    y = rng.normal(size=(30, 1)) + rng.normal(size=(30, 4)).cumsum(axis=1)
    stays = np.cumprod(np.c_[np.ones(30), rng.random((30, 3)) > np.where(y[:, :3] < 0, 0.15, 0.03)], axis=1) > 0
    return {
        "y": y[stays],
        "id": patient[stays],
        "visit": np.array(list("1234"))[visit[stays]],
        "arm": np.array(list("pq"))[patient[stays] % 2],
    }


def trial(data):
    fit = bh.gls("y ~ arm * visit", data, cov=bh.Unstructured("visit", "id"))
    return {
        "`Unstructured`: the difference at the last visit": fit.means("arm", by="visit").pairs().p_value.iloc[-1],
        "`anova`: arm by visit": fit.anova().p_value["arm:visit"],
    }


SCENARIOS = [
    Scenario("10 groups of 4 to 45 rows", clustered, exchangeable, reps=1000),
    Scenario("12 units at 5 times, with ρ = 0.6", lambda rng: panel(rng, 12, 5, 0.6), short_series, reps=5000),
    Scenario("one series of 40 rows, with ρ = 0.6", one_series, trend, reps=1000),
    Scenario("3 groups of 8 to 15 rows, the smallest with the largest variance", unequal_cells, welch, reps=1000),
    Scenario("groups of 5, 20 and 20 rows on one line", one_small_group, small_group),
    Scenario("25 rows whose spread grows tenfold", growing_spread, power, reps=1000),
    Scenario("30 patients at 4 visits, a quarter dropping out", dropout, trial, reps=1000),
]
