import numpy as np
import pytest
from oracles import mixed_frame

import betahat as bh
from betahat.present.numbers import digits_for, number, p_value, proportion


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (1234.56, "1235"),
        (-0.012345, "-0.01235"),
        (9.99996, "10.00"),
        (1.5e-7, "1.500e-7"),
        (2e160, "2.000e160"),
    ],
)
def test_numbers_show_four_digits_at_any_magnitude(value, text):
    assert number(value) == text


def test_digits_follow_the_precision():
    assert number(1700000000.123, digits_for(1700000000.123, 0.5)) == "1700000000.12"
    assert [proportion(0.5), proportion(0.9999937)] == ["0.5000", "0.99999370"]
    assert [p_value(0.04321), p_value(3.2e-12), p_value(0.0)] == ["0.043", "3.2e-12", "<1e-300"]


def test_decimal_points_line_up(penguins):
    lines = str(bh.lm("bill_depth_mm ~ flipper_length_mm + species * sex", penguins)).splitlines()
    rows = lines[lines.index("") + 2 :][:7]
    assert len({row.index(".", row.index("  ")) for row in rows}) == 1
    assert "left out: 11 with missing values" in lines[1]


def test_names_stay_text(rng):
    frame = mixed_frame(rng, 40).replace({"a001": "<script>alert(1)</script>", "a002": "\x1b[2J\n"})
    fit = bh.lm("y ~ a", frame)
    assert "<script>" not in fit._repr_html_()
    assert "&lt;script&gt;" in fit._repr_html_()
    assert "\x1b" not in str(fit)


def test_a_large_factor_takes_one_line_and_nothing_else_is_cut(rng):
    frame = mixed_frame(rng, 3000, (200, 2, 2))
    lines = str(bh.lm("y ~ a + x + a:z", frame)).splitlines()
    assert [line.split()[0] for line in lines[4:8]] == ["Intercept", "a", "x", "a:z"]
    assert "199 coefficients" in lines[5] and len(lines) < 15
    wide = {f"x{j}": rng.normal(size=200) for j in range(150)}
    assert "\nx149 " in str(bh.lm("x0 ~ .", wide))


def test_a_coefficient_that_is_not_estimable_has_no_test(rng):
    unit = np.arange(60) // 3
    data = {"unit": unit, "fixed": rng.normal(size=20)[unit], "x": rng.normal(size=60), "y": rng.normal(size=60)}
    fit = bh.lm("y ~ fixed + x + C(unit)", data)
    row = fit.table().loc["fixed"]
    assert np.isfinite([row.estimate, row.se]).all()
    assert np.isnan([row.statistic, row.p_value, row.lower, row.upper]).all()
    assert np.isfinite(fit.table().loc["x", "p_value"])
    assert "\nfixed †" in str(fit) and "*" not in str(fit)
