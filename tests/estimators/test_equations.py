"""m_estimate and z_estimate against the built-in fits and closed forms."""

import numpy as np
import pytest
from estimators.trial_data import trial
from numpy.testing import assert_allclose
from scipy import special, stats

import betahat as bh

DATA = trial()
X, Y, ONES = np.column_stack([np.ones(90), DATA.x]), DATA.y.to_numpy(), np.ones(90)


def regression(model, kind, rng):
    """A design, a start, the built-in fit, and each row's loss and score as functions of its linear predictor."""
    z = rng.normal(size=(200, 3))
    eta, start = z @ [0.5, -0.3, 0.2], rng.normal(0, 4, 4) if kind == "far start" else np.zeros(4)
    columns = {"units": z * [1e-9, 1, 1e9], "correlated": z[:, :1] + z * [0, 1e-3, 1e-3], "years": 2000 + 3 * z}
    x = np.column_stack([np.ones(200), columns.get(kind, z)])
    if model == "logit":
        y = 1.0 * (rng.logistic(size=200) < eta)
        fit = bh.glm(y, x, family="binomial")
        return x, start, fit, lambda e: np.logaddexp(0, e) - y * e, lambda e: y - special.expit(e)
    if model == "poisson":
        y = rng.poisson(np.exp(eta + (8 if kind == "large response" else 1)))
        return x, start, bh.glm(y, x, family="poisson"), lambda e: np.exp(e) - y * e, lambda e: y - np.exp(e)
    y = eta + rng.standard_t(4, 200)
    y = 1e8 * (y + 100) if kind == "large response" else y
    if model == "least squares":
        return x, start, bh.lm(y, x), lambda e: (y - e) ** 2, lambda e: y - e
    fit = bh.rlm(y, x)
    k = 1.345 * fit.scale
    return x, start, fit, lambda e: special.huber(k, y - e), lambda e: np.clip(y - e, -k, k)


@pytest.mark.parametrize("kind", ["plain", "units", "correlated", "years", "far start", "large response"])
@pytest.mark.parametrize("model", ["least squares", "logit", "poisson", "huber"])
def test_losses_and_scores_equal_the_built_in_fits(rng, model, kind):
    x, start, built_in, loss, score = regression(model, kind, rng)
    se = built_in.robust("HC0").se.to_numpy()
    for fit in (
        bh.m_estimate(lambda theta, _: loss(x @ theta), start, None),
        bh.z_estimate(lambda theta, _: x * score(x @ theta)[:, None], start, None),
    ):
        assert_allclose(fit.coef / se, built_in.coef / se, atol=1e-5, rtol=0)
        # A row within a difference step of Huber's corner counts in part towards the curvature.
        assert_allclose(fit.se, se, rtol=1e-4 if model == "huber" else 1e-5)


def test_names_clusters_and_the_delta_method():
    fit = bh.m_estimate(lambda t, d: (d.y - t[0] - t[1] * d.x) ** 2, {"Intercept": 0, "x": 0}, DATA)
    line = bh.lm("y ~ x", DATA)
    assert_allclose(fit.robust(cluster="s").se, line.robust("CR1", "s").se, rtol=1e-6)
    assert_allclose(fit.estimate("Intercept / x").se, line.robust("HC0").estimate("Intercept / x").se, rtol=1e-6)
    assert_allclose(fit.bootstrap(100, seed=1).se, fit.se, rtol=0.3)
    assert (fit.robust("HC0").table().df == np.inf).all()


def test_the_df_follow_from_the_kurtosis_of_the_scores():
    fit = bh.z_estimate(lambda t, _: np.column_stack([Y**3 - t[0], DATA.x - t[1]]), [0, 0], None)
    assert_allclose(fit.table().df, [2 * 90 / (stats.kurtosis(Y**3) + 2), 89])
    assert fit.robust().test("theta1 = theta2 = 0").df[1] < 89


@pytest.mark.parametrize("unit", [1, 1e9])
def test_a_stacked_ratio_equals_the_delta_method(unit):
    def psi(theta, _):
        return np.column_stack([unit * Y - theta[0], DATA.x / unit - theta[1], (theta[0] / theta[1] - theta[2]) * ONES])

    fit, ratio = bh.z_estimate(psi, [1, 1, 1], None), Y.mean() / DATA.x.mean()
    se = np.std(Y - ratio * DATA.x) / DATA.x.mean() / np.sqrt(90)
    assert_allclose(np.array([fit.coef.iloc[2], fit.se.iloc[2]]) / unit**2, [ratio, se], rtol=1e-6)


def test_a_likelihood_that_is_undefined_in_places():
    size = DATA["size"].to_numpy()
    fit = bh.m_estimate(lambda t, _: -stats.gamma.logpdf(size, t[0], scale=t[1]), [50, 50], None)
    assert_allclose(fit.coef, stats.gamma.fit(size, floc=0)[::2], rtol=1e-6)


def test_a_start_on_a_saddle_or_in_a_tail():
    assert bh.m_estimate(lambda t, _: (Y - t[0] ** 2) ** 2, [0], None).coef.iloc[0] ** 2 == pytest.approx(Y.mean())
    root = bh.z_estimate(lambda t, _: (Y - t[0]) / (4 + (Y - t[0]) ** 2), [40], None).coef.iloc[0]
    assert root == pytest.approx(bh.m_estimate(lambda t, _: np.log(4 + (Y - t[0]) ** 2), [3], None).coef.iloc[0])


def test_exact_fits():
    for fit in (
        bh.m_estimate(lambda t, _: (X @ ([1, 2] - t)) ** 2, [0, 0], None),
        bh.z_estimate(lambda t, _: X * (X @ [1, 2] - X @ t)[:, None], [0, 0], None),
    ):
        assert_allclose([fit.coef, fit.se], [[1, 2], [0, 0]], atol=1e-9)


def test_rounding_in_an_exact_fit_is_not_significant():
    for seed in range(10):
        x = np.column_stack([np.ones(30), np.random.default_rng(seed).normal(size=(30, 2))])
        y = x @ [0.3, 1.7, 0]
        for fit in (
            bh.z_estimate(lambda t, _, x=x, y=y: x * (y - x @ t)[:, None], [0, 0, 0]),
            bh.m_estimate(lambda t, _, x=x, y=y: (y - x @ t) ** 2, [0, 0, 0]),
        ):
            assert not fit.table().p_value.iloc[2] < 0.05


@pytest.mark.parametrize("tau", [0.5, 0.15])
def test_the_check_loss_is_minimised_and_gets_no_errors(tau):
    fit = bh.m_estimate(lambda t, _: (Y - X @ t) * (tau - (X @ t > Y)), [100, -50], None)
    assert 90 * fit.objective == pytest.approx(bh.rq("y ~ x", DATA, tau=tau).objective, rel=1e-9)
    assert fit.se.isna().all()
    assert "bootstrap" in str(fit)


@pytest.mark.parametrize("values", [Y[:89], Y.round()])
def test_a_step_equation_gives_the_median(values):
    fit = bh.z_estimate(lambda t, _: 0.5 - (values <= t[0]), [100], None)
    assert fit.coef.iloc[0] == pytest.approx(np.median(values))
    assert fit.se.isna().all()


@pytest.mark.parametrize("n", [13, 101, 3001])
def test_stacked_quartiles_give_their_range(rng, n):
    y = 30 + rng.standard_t(3, n)

    def psi(theta, _):
        return np.column_stack(
            [0.25 - (y <= theta[0]), 0.75 - (y <= theta[1]), np.full(n, theta[1] - theta[0] - theta[2])]
        )

    low, high = np.quantile(y, [0.25, 0.75], method="inverted_cdf")
    assert_allclose(bh.z_estimate(psi, [0, 1, 1], None).coef, [low, high, high - low], rtol=1e-9)


def test_a_minimum_is_found_beside_a_pole_beyond_which_the_loss_falls_without_end():
    for seed in range(60):
        y = np.random.default_rng(seed).lognormal(size=12)

        def loss(theta, _, y=y):
            return special.gammaln(theta[0]) + theta[0] * np.log(theta[1]) - (theta[0] - 1) * np.log(y) + y / theta[1]

        assert_allclose(bh.m_estimate(loss, [1, 1], None).coef, stats.gamma.fit(y, floc=0)[::2], rtol=1e-6)


def test_tiny_separated_samples_never_get_a_root():
    for seed in range(21):
        x = np.column_stack([np.ones(12), np.random.default_rng(seed).normal(size=(12, 3))])
        y = 1.0 * (x[:, 1] > x[:, 2])
        with pytest.raises(bh.ConvergenceError):
            bh.z_estimate(lambda t, _, x=x, y=y: x * (y - special.expit(x @ t))[:, None], np.zeros(4), None)


def test_a_given_jacobian_is_used_and_checked():
    fit = bh.z_estimate(lambda t, _: X * (Y - X @ t)[:, None], [0, 0], None, jacobian=lambda t, _: -X.T @ X / 90)
    assert_allclose(fit.se, bh.lm("y ~ x", DATA).robust("HC0").se)
    with pytest.warns(bh.BetahatWarning, match="not the derivative"):
        bh.z_estimate(lambda t, _: Y - t[0], [0], None, jacobian=lambda t, _: [[-90.0]])
    median = bh.z_estimate(lambda t, _: 0.5 - (t[0] >= Y), [0], None, jacobian=lambda t, _: [[-0.25]])
    assert median.se.iloc[0] == pytest.approx(2 / np.sqrt(90))


def test_bounds():
    def fit(high):
        return bh.m_estimate(lambda t, _: (Y - X @ t) ** 2, {"a": 0, "b": 0}, None, bounds={"b": (0, high)})

    assert_allclose(fit(None).se, bh.lm("y ~ x", DATA).robust("HC0").se, rtol=1e-6)
    assert_allclose(fit(1).coef, [np.mean(Y - DATA.x), 1], rtol=1e-6)
    assert fit(1).se.isna().all()
    with pytest.raises(bh.BetahatError, match="bound of b"):
        fit(1).bootstrap(10)


@pytest.mark.parametrize(
    ("estimate", "function", "message"),
    [
        (bh.m_estimate, lambda t: (Y - t[0] - t[1] - t[2] * DATA.x) ** 2, "a, b can change"),
        (bh.m_estimate, lambda t: (Y - t[0] - t[1] * t[2] * DATA.x) ** 2, "b, c can change"),
        (bh.m_estimate, lambda t: np.abs(Y - t[0] - t[1] - t[2] * DATA.x), "a, b can change"),
        (bh.m_estimate, lambda t: (Y - X @ t[:2]) ** 2, "c has no effect"),
        (bh.z_estimate, lambda t: X[:, [0, 0, 1]] * (Y - X[:, [0, 0, 1]] @ t)[:, None], "a, b can change"),
    ],
)
def test_parameters_that_are_not_identified_are_named(estimate, function, message):
    with pytest.raises(bh.NotEstimableError, match=message):
        estimate(lambda t, _: function(t), {"a": 1, "b": 1, "c": 2}, None)


@pytest.mark.parametrize("kind", ["complete", "level", "reference level"])
def test_separation_has_no_finite_solution(kind):
    high = DATA.x.to_numpy() > 0.8
    x = X if kind == "complete" else np.column_stack([X, high if kind == "level" else ~high])
    y = 1.0 * (high if kind == "complete" else high | (DATA.s > 3).to_numpy())
    with pytest.raises(bh.ConvergenceError):
        bh.m_estimate(lambda t, _: np.logaddexp(0, x @ t) - y * (x @ t), np.zeros(x.shape[1]), None)
    with pytest.raises(bh.ConvergenceError):
        bh.z_estimate(lambda t, _: x * (y - special.expit(x @ t))[:, None], np.zeros(x.shape[1]), None)


@pytest.mark.parametrize(
    ("estimate", "function", "message"),
    [
        (bh.m_estimate, lambda t: t[0] * Y, "without end"),
        (bh.m_estimate, lambda t: np.exp(t[0]) * Y**2, "no finite minimum"),
        (bh.m_estimate, lambda t: 1.0 * ((t[0] < Y) != (Y > 3)), "jumps"),
        (bh.z_estimate, lambda t: np.exp(t[0]) * Y**2, "no finite"),
        (bh.z_estimate, lambda t: t[0] ** 2 + Y**2, "no finite"),
        (bh.m_estimate, lambda t: np.mean((Y - t[0]) ** 2), "Do not sum"),
        (bh.z_estimate, lambda t: X - t[0], "n x 1"),
        (bh.z_estimate, lambda t: Y[t[0] < Y] - t[0], "rows at first"),
        (bh.m_estimate, lambda t: np.log(Y - t[0]), "NaN or infinite in row"),
    ],
)
def test_hopeless_functions_are_explained(estimate, function, message):
    with pytest.raises(bh.BetahatError, match=message):
        estimate(lambda t, _: function(t), [1], None)
