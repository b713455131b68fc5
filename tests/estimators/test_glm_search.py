"""The search for a GLM's maximum: several peaks, the edge of a link's range, and values of many magnitudes."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

DEVIANCES = {
    ("gamma", "identity"): lambda y, eta: 2 * ((y - eta) / eta - np.log(y / eta)),
    ("inverse_gaussian", "identity"): lambda y, eta: np.where(eta > 0, (y - eta) ** 2 / (y * eta**2), np.nan),
    ("inverse_gaussian", "log"): lambda y, eta: (y * np.exp(-eta) - 1) ** 2 / y,
    ("gaussian", "log"): lambda y, eta: (y - np.exp(eta)) ** 2,
}


@pytest.mark.parametrize(("family", "link"), DEVIANCES)
def test_no_line_on_a_grid_beats_the_fit(family, link):
    ends = np.geomspace(1e-3, 40, 120) if link == "identity" else np.linspace(-12, 6, 120)
    for seed in range(25):
        rng = np.random.default_rng(seed)
        x, y = rng.standard_t(3, 10), rng.lognormal(0, 1.4, 10)
        share = (x - x.min()) / np.ptp(x)
        with np.errstate(all="ignore"):
            grid = DEVIANCES[family, link](y, ends[:, None, None] * share + ends[:, None] * (1 - share)).sum(axis=2)
        assert bh.glm(y, x, family=family, link=link).deviance <= np.nanmin(grid) * (1 + 1e-9)


def test_the_higher_of_two_peaks_in_theta():
    # The large counts vary less than Poisson counts, which makes theta = inf a local maximum.
    y, g = np.array([10_000, 10_001, 9_999] + [0, 0, 0, 1, 0, 25, 0, 2, 40, 0] * 3), np.repeat([0, 1], [3, 30])
    means = np.where(g, y[3:].mean(), 10_000)
    best = optimize.minimize_scalar(lambda t: -stats.nbinom.logpmf(y, t, t / (t + means)).sum(), bounds=(0.01, 10))
    fit = bh.glm(y, g, family="negative_binomial")
    assert_allclose([fit.theta, fit.loglik], [best.x, -best.fun], rtol=1e-4)


def test_a_negative_likelihood_ratio_is_an_error(rng):
    data = {"x": rng.normal(size=20), "y": rng.gamma(3, size=20)}
    small, large = (bh.glm(formula, data, family="gamma") for formula in ("y ~ 1", "y ~ x"))
    with pytest.raises(bh.ConvergenceError, match="local maximum"):
        bh.compare(small, replace(large, deviance=small.deviance + 0.01))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("family", "link"), [("poisson", "identity"), ("poisson", "sqrt"), ("binomial", "log"), ("binomial", "identity")]
)
def test_bounded_links_do_as_well_as_a_constrained_optimiser(family, link, seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(25), rng.random((25, 2)).round(seed % 3)])
    y = rng.poisson(4 * x[:, 1] ** 2) if family == "poisson" else 1 * (rng.random(25) < 1.4 * x[:, 1] - 0.1)
    low, high = (-50, 0) if link == "log" else (0, 1 if family == "binomial" else 50)

    def loss(coef):
        eta = np.clip(x @ coef, low + 1e-14, high - 1e-14)
        mean = {"identity": eta, "sqrt": eta**2, "log": np.exp(eta)}[link]
        return -(stats.poisson if family == "poisson" else stats.bernoulli).logpmf(y, mean).sum()

    inside, start = optimize.LinearConstraint(x, low, high), [-0.5 if link == "log" else 0.5, 0, 0]
    best = optimize.minimize(loss, start, method="SLSQP", constraints=inside, options={"ftol": 1e-11})
    fit = bh.glm(y, x[:, 1:], family=family, link=link)
    reached = (stats.poisson if family == "poisson" else stats.bernoulli).logpmf(y, fit.fitted).sum()
    assert fit.loglik == pytest.approx(reached, abs=1e-9) and -reached <= best.fun + 1e-7
    assert (fit.anova().deviance >= 0).all()


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_only_what_the_edge_pins_loses_its_error(family, link, tmp_path):
    data = {"g": list("aaaabbbbcccc"), "y": [2, 9, 1, 4, 12, 3, 7, 20, 0, 0, 0, 0]}
    with pytest.warns(bh.BetahatWarning, match="edge of the .* link's range: the fitted mean of 4 rows"):
        fit = bh.glm("y ~ g", data, family=family, link=link)
    rest = bh.glm("y ~ g", {name: values[:8] for name, values in data.items()}, family=family, link=link)
    assert_allclose([fit.coef, fit.se], [[*rest.coef, -rest.coef.iloc[0]], [*rest.se, np.nan]], rtol=1e-6)
    assert fit.rank == 3 and (fit.fitted[8:] == 0).all() and fit.loglik == pytest.approx(rest.loglik)
    assert fit.means("g").table().se.isna().tolist() == [False, False, True]
    assert np.isfinite(fit.profile_intervals()).all(axis=None)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").se, fit.se)


@pytest.mark.parametrize("large", [1, 1e9])
def test_an_edge_among_counts_of_any_size(large):
    fit = bh.glm(
        "y ~ g", {"g": list("aabbcc"), "y": [3 * large, 5 * large, 0, 0, 0, 0]}, family="poisson", link="identity"
    )
    assert_allclose(fit.fitted, [4 * large, 4 * large, 0, 0, 0, 0])
    x = np.geomspace(1e-3, 10 * large, 30)
    line = bh.glm("y ~ x", {"x": x, "y": np.floor(x)}, family="poisson", link="identity")
    assert_allclose(line.fitted, (x - x[0]) * np.floor(x).sum() / (x - x[0]).sum())


def test_an_edge_beside_a_large_factor(absorbing, rng):
    absorbing(2)
    g = np.arange(200) % 10
    y = (1 + rng.poisson(3, 200)) * (g != 4)
    fit = bh.glm("y ~ 0 + C(g)", {"g": g, "y": y}, family="poisson", link="identity")
    means = np.bincount(g, y) / 20
    assert_allclose([fit.coef, fit.se], [means, np.where(means, np.sqrt(means / 20), np.nan)], atol=1e-9)
    contrasts = bh.glm("y ~ C(g)", {"g": g, "y": y}, family="poisson", link="identity")
    assert contrasts.anova().deviance.iloc[0] == pytest.approx(contrasts.null_deviance - fit.deviance)


def test_the_profile_of_a_pinned_mean_starts_at_the_edge():
    fit = bh.glm("y ~ 0 + g", {"g": list("aabb"), "y": [3, 5, 0, 0]}, family="poisson", link="identity")
    assert_allclose(fit.profile_intervals().iloc[1], [0, stats.chi2.ppf(0.95, 1) / 4], atol=1e-6)


def test_a_start_in_range_is_found_without_an_intercept_and_with_an_offset(rng):
    x, o = rng.random(30), rng.normal(0, 3, 30)
    data = {"x": x + 0.1, "o": o, "y": rng.gamma(2, size=30) * (100 * x + 1)}
    fit = bh.glm("y ~ 0 + x + offset(o)", data, family="gamma")
    assert fit.fitted.min() > 0 and data["x"] @ fit.residuals == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("large", [1e6, 1e10, 1e14])
@pytest.mark.parametrize(
    ("family", "options"),
    [("poisson", {}), ("negative_binomial", {}), ("negative_binomial", {"theta": 3.0}), ("inverse_gaussian", {})],
)
def test_means_of_very_different_sizes(family, options, large):
    y = np.array([1, 2, 4, 3 * large, 5 * large, 9 * large])
    fit = bh.glm("y ~ g", {"g": list("aaabbb"), "y": y}, family=family, link="log", **options)
    assert_allclose(fit.coef, np.log([7 / 3, 17 * large / 7]), rtol=1e-6)


def test_a_narrow_peak_of_a_gaussian_model_with_the_log_link():
    """The least RSS that SciPy's `least_squares` reached from 60 random starts. The broad peak has 45.758."""
    data = {
        "x": [-1.888, -0.044, 1.779, -1.503, 0.599, -0.592, 1.587, -0.444, -0.607, 1.707, 1.319],
        "g": [1, 1, 0, 1, 0, 1, 1, 0, 1, 0, 0],
        "y": [0.177, 5.2, 5.556, 0.096, 3.859, 0.022, 0.42, 0.012, 0.827, 0.031, 0.052],
    }
    assert_allclose(bh.glm("y ~ x + g", data, family="gaussian", link="log").deviance, 42.659687, rtol=1e-7)
