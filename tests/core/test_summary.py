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
