"""Quantile, robust and non-linear regression, and M- and Z-estimates of one's own."""

import numpy as np

import betahat as bh
from calibration.designs import clustered, few_treated, regression
from calibration.harness import Scenario, misses

TITLE, ORDER = "Quantile, robust and non-linear regression; M- and Z-estimates", 65
NOTE = """
An M- or Z-estimate of your own has the textbook's sandwich, which is not corrected for leverage. It needs about 15 rows
for each parameter.
"""


def slope(fit):
    return fit.coef_columns()["p_value"][1]


def with_errors(rows, draw, skewed=False):
    return lambda rng: regression(rng, rows, skewed) | {"y": draw(rng, rows)}


def normal(rng, rows):
    return rng.normal(size=rows)


def quantile(tau):
    def judge(data):
        fit = bh.rq("y ~ x + z", data, tau=tau)
        return {
            f"`rq(tau={tau})`": slope(fit),
            "the same, two coefficients jointly": fit.test("x = z = 0").p_value,
            "a coefficient after `robust()`": slope(fit.robust()),
        }

    return judge


def robust(data):
    return {
        "`rlm`": slope(fit := bh.rlm("y ~ x + z", data)),
        "`rlm(...).robust()`": slope(fit.robust()),
        '`rlm(loss="bisquare")`': slope(bh.rlm("y ~ x + z", data, loss="bisquare")),
    }


def unequal_variances(rng):
    data = regression(rng, 60, skewed=True)
    return data | {"y": data["y"] * np.sqrt(data["x"])}


def sandwiches(data):
    return {f"`{model.__name__}(...).robust()`": slope(model("y ~ x", data).robust()) for model in (bh.rq, bh.rlm)}


def assay(rng):
    dose = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    return {"dose": dose, "y": 210 * dose / (0.065 + dose) + rng.normal(0, 11, 12)}


def saturation_curve(data):
    return bh.nls("y ~ top * dose / (half + dose)", data, start={"top": 200, "half": 0.1})


def saturation(data):
    fit = saturation_curve(data)
    wider = bh.nls("y ~ base + top * dose / (half + dose)", data, start={"base": 0, "top": 200, "half": 0.1})
    return {
        "`nls`: the half-way dose": misses(fit.table().loc["half"], 0.065),
        "the curve at one dose": misses(fit.predict({"dose": [0.3]}, "confidence").iloc[0], 210 * 0.3 / 0.365),
        "`profile_intervals`": misses(fit.profile_intervals().loc["half"], 0.065),
        "`compare`": bh.compare(fit, wider).p_value,
    }


def own_fits(data):
    x, y = np.column_stack([np.ones(len(data["y"])), data["x"]]), data["y"]
    return {
        "`z_estimate`: least squares": bh.z_estimate(lambda b, _: x * (y - x @ b)[:, None], [0, 0], data),
        "`m_estimate`: log cosh": bh.m_estimate(lambda b, _: np.log(np.cosh(y - x @ b)), [0, 0], data),
    }


def own_equations(data):
    return {label: slope(fit) for label, fit in own_fits(data).items()}


def by_cluster(data):
    fits = {"`rq`": bh.rq("y ~ x", data), "`rlm`": bh.rlm("y ~ x", data)} | own_fits(data)
    return {f"{label}, `robust(cluster=)`": slope(fit.robust(cluster="g")) for label, fit in fits.items()}


SCENARIOS = [
    Scenario("50 rows, normal errors", with_errors(50, normal), quantile(0.5)),
    Scenario("100 rows, exponential errors", with_errors(100, lambda rng, n: rng.exponential(size=n)), quantile(0.5)),
    Scenario("200 rows, normal errors", with_errors(200, normal), quantile(0.9)),
    Scenario("60 rows, a lognormal predictor that the variance rises with", unequal_variances, sandwiches),
    Scenario("30 rows, errors from t(3)", with_errors(30, lambda rng, n: rng.standard_t(3, n)), robust),
    Scenario(
        "60 rows, errors from t(3)",
        with_errors(60, lambda rng, n: rng.standard_t(3, n)),
        lambda data: {'`rlm(method="mm")`': slope(bh.rlm("y ~ x + z", data, method="mm"))},
        reps=1000,
    ),
    Scenario("a saturation curve through 12 rows", assay, saturation, reps=1000),
    Scenario("100 rows, normal errors", with_errors(100, normal), own_equations),
    Scenario("30 rows, normal errors", with_errors(30, normal), own_equations),
    Scenario("60 clusters of 3 to 8 rows", lambda rng: clustered(rng, [3, 4, 5, 8] * 15), by_cluster, reps=1000),
    Scenario("10 clusters of 4 to 45 rows", clustered, by_cluster, reps=1000),
    Scenario("4 of 40 clusters treated", few_treated, by_cluster, reps=1000),
]
