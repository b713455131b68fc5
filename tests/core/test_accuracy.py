"""Least squares against 120-digit arithmetic, on designs built to lose digits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import exact_least_squares, exact_powers, mixed_frame

import betahat as bh


def powers(degree, order=1):
    return " + ".join(f"I(x^{k})" for k in range(1, degree + 1)[::order])


def assert_digits(fit, exact, digits):
    assert_allclose(fit.coef, exact[0], rtol=10.0**-digits)
    assert_allclose(fit.se, exact[1], rtol=10.0**-digits)
    assert_allclose(fit.rss, exact[2], rtol=10.0**-digits)


@pytest.mark.parametrize(
    ("degree", "low", "high"), [(10, -9, -3), (5, 0, 20), (2, 1.5e5, 3e6), (3, 1.7e9, 1.7e9 + 1e4), (14, 1, 2)]
)
def test_polynomials_keep_13_digits(rng, degree, low, high):
    x = rng.uniform(low, high, 80)
    y = np.sin(6 * (x - low) / (high - low)) + rng.normal(0, 0.01, 80)
    exact = exact_least_squares(exact_powers(x, degree), y)
    assert_digits(bh.lm(f"y ~ {powers(degree)}", {"x": x, "y": y}), exact, 13)
    assert_digits(bh.lm(f"y ~ poly(x, {degree}, raw=True)", {"x": x, "y": y}), exact, 13)
    backwards = bh.lm(f"y ~ {powers(degree, -1)}", {"x": x, "y": y})
    assert_allclose(backwards.coef.iloc[:0:-1], exact[0][1:], rtol=1e-13)


def test_a_long_polynomial_keeps_its_digits(rng):
    x = rng.uniform(-9, -3, 80)
    y = np.sin(x) + rng.normal(0, 0.01, 80)
    fit = bh.lm(f"y ~ {powers(10)}", {"x": np.tile(x, 1000), "y": np.tile(y, 1000)})
    assert_allclose(fit.coef, exact_least_squares(exact_powers(x, 10), y)[0], rtol=1e-12)


@pytest.mark.parametrize(("condition", "digits"), [(1e2, 13), (1e5, 13), (1e8, 13), (1e11, 11)])
@pytest.mark.parametrize("weighted", [False, True])
def test_ill_conditioned_columns_lose_only_what_22_digit_products_must(rng, condition, digits, weighted):
    left, right = (np.linalg.qr(rng.normal(size=(size, 6)))[0] for size in (50, 6))
    x = left * np.geomspace(1, 1 / condition, 6) @ right
    y, weights = x @ rng.normal(size=6) + rng.normal(0, 1e-3, 50), rng.uniform(0.1, 10, 50) if weighted else None
    assert_digits(bh.lm(y, x, weights=weights), exact_least_squares([np.ones(50), *x.T], y, weights), digits)


@pytest.mark.parametrize("noise", [1e-3, 1e-7, 1e-12])
@pytest.mark.parametrize("copies", [1, 2000])
def test_a_close_fit_keeps_its_residuals(rng, noise, copies):
    x = rng.normal(5, 1, (40, 3))
    y = 1 + x @ [1, 2, 3] + rng.normal(0, noise, 40)
    fit, exact = bh.lm(np.tile(y, copies), np.tile(x, (copies, 1))), exact_least_squares([np.ones(40), *x.T], y)
    assert_allclose(fit.coef, exact[0], rtol=1e-13)
    assert_allclose(fit.rss / copies, exact[2], rtol=1e-8 if noise < 1e-10 else 1e-11)


def test_weights_over_thirty_orders_of_magnitude(rng):
    x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    weights = np.append([1e15, 1e14], rng.uniform(1e-6, 1e-5, 28))
    assert_digits(bh.lm(y, x, weights=weights), exact_least_squares([np.ones(30), *x.T], y, weights), 9)


def test_nearly_collinear_columns_beside_a_large_factor(rng):
    frame = mixed_frame(rng, 60_000, (200, 4, 2))
    frame["near"] = frame.x + 2.0**-26 * frame.u
    frame["gap"] = (frame.near - frame.x) * 2.0**26
    hard, easy = bh.lm("y ~ x + near + a", frame), bh.lm("y ~ x + gap + a", frame)
    assert_allclose(
        hard.table().loc["near", ["estimate", "se"]].astype(float) / 2**26,
        easy.table().loc["gap", ["estimate", "se"]].astype(float),
        rtol=1e-8,
    )
    assert_allclose(hard.rss, easy.rss, rtol=1e-12)


def test_a_rare_reference_level(rng):
    frame = mixed_frame(rng, 80_000, (50, 2, 2))
    frame.loc[0, "a"] = "a"
    means = frame.groupby("a").y.mean()
    assert_allclose(bh.lm("y ~ a", frame).coef, [means.iloc[0], *(means.iloc[1:] - means.iloc[0])], rtol=1e-12)


@pytest.mark.parametrize("n", [60, 50_000])
@pytest.mark.parametrize("right", ["x * z + a", "x * a", "a / x", "0 + a + x", "0 + x + a", "x + I(x^2) + x:z + z"])
def test_units_and_origins_change_nothing(rng, n, right):
    frame = mixed_frame(rng, n).round(2)
    frame[["x", "z", "y"]] = (frame[["x", "z", "y"]] * 100).round()
    plain = bh.lm(f"y ~ {right}", frame)
    moved = bh.lm(
        f"y ~ {right}", frame.assign(x=frame.x + 1.7e12, z=frame.z * 2.0**-300, y=(frame.y + 1e13) * 2.0**400)
    )
    assert moved.rank == plain.rank
    assert_allclose(
        [moved.sigma / 2.0**400, moved.r2, moved.f_test.statistic],
        [plain.sigma, plain.r2, plain.f_test.statistic],
        rtol=1e-11,
    )
    assert_allclose(moved.residuals / 2.0**400, plain.residuals, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_response_whose_square_is_out_of_range(rng, scale):
    frame = mixed_frame(rng, 50)
    plain, scaled = bh.lm("y ~ x + a", frame), bh.lm("y ~ x + a", frame.assign(y=frame.y * scale))
    assert_allclose(scaled.table().statistic, plain.table().statistic, rtol=1e-12)
    assert_allclose([scaled.sigma / scale, scaled.r2], [plain.sigma, plain.r2], rtol=1e-12)


@pytest.mark.parametrize(
    "right",
    ["x + z + a + b", "a * b + x", "x * a + z:b", "C(a, Sum) * x + C(b, coding='helmert')", "0 + a:c + poly(x, 2):b"],
)
def test_coded_factors_equal_a_dense_qr(rng, right):
    frame = mixed_frame(rng, 40_000, (25, 4, 2))
    frame.loc[rng.random(len(frame)) < 0.02, "x"] = np.nan
    fit = bh.lm(f"y ~ {right} + offset(u)", frame, weights="w")
    used = frame.loc[fit.fitted.index]
    q, r = np.linalg.qr(fit.design_matrix().to_numpy() * np.sqrt(used[["w"]].to_numpy()))
    assert_allclose(fit.coef, np.linalg.solve(r, q.T @ ((used.y - used.u) * np.sqrt(used.w))), rtol=1e-8, atol=1e-11)
    assert_allclose(fit.se, fit.sigma * np.linalg.norm(np.linalg.inv(r), axis=1), rtol=1e-10)
    assert_allclose(fit.influence().leverage, (q * q).sum(axis=1), rtol=1e-8)
    assert_allclose(fit.rss, fit.residuals**2 @ used.w, rtol=1e-12)


def test_many_interacting_factors(rng):
    frame = pd.DataFrame(rng.integers(2, size=(20_000, 9)) == 1).add_prefix("f").assign(y=rng.normal(size=20_000))
    fit = bh.lm("y ~ .^2", frame)
    assert_allclose(fit.coef, np.linalg.lstsq(fit.design_matrix(), frame.y)[0], atol=1e-12)


@pytest.mark.parametrize("rows", [97, 1000, 7919])
def test_block_size_and_row_order_change_nothing(rng, monkeypatch, rows):
    frame = mixed_frame(rng, 20_000, (40, 4, 2))
    whole = bh.lm("y ~ x * b + a", frame, weights="w")
    for module in ("cross_products", "schema"):
        monkeypatch.setattr(f"betahat.design.{module}.block_rows", lambda *_: rows)
    parts = bh.lm("y ~ x * b + a", frame.sample(frac=1, random_state=1), weights="w")
    assert_allclose(parts.table().astype(float), whole.table().astype(float), rtol=1e-8, atol=1e-12)
    assert_allclose(parts.robust().se, whole.robust().se, rtol=1e-10)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_extreme_units_in_a_column_that_is_nearly_always_zero(rng, unit):
    rare, y = np.zeros(5000), rng.normal(size=5000)
    rare[[1, 2]] = 1
    assert_allclose(bh.lm(y, rare * unit).table().statistic, bh.lm(y, rare).table().statistic, rtol=1e-12)
