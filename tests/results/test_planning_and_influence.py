"""Sample sizes, and the rows that `influence` points out."""

import numpy as np
import pytest

import betahat as bh


def test_sample_size_is_the_first_number_of_copies_with_the_power():
    # R: ceiling(power.t.test(delta = 0.25, power = 0.9, sig.level = 0.01, strict = TRUE)$n)
    assert (
        bh.sample_size("y ~ g", {"g": ["a", "b"]}, coef=[0, 0.25], sigma=1, hypothesis="g", power=0.9, alpha=0.01)
        == 478
    )
    design, plan = {"g": list("aabbcc"), "x": [0, 1, 1, 3, 2, 2]}, {"sigma": 2, "hypothesis": "g"}
    for effect in (0.3, 1, 4, 40):
        plan["coef"] = {"g[T.c]": effect}
        copies = bh.sample_size("y ~ g + x", design, **plan)
        powers = [
            bh.power("y ~ g + x", {name: own * k for name, own in design.items()}, **plan) if k else 0
            for k in (copies - 1, copies)
        ]
        assert powers[0] < 0.8 <= powers[1]
    with pytest.raises(bh.BetahatError, match="hypothesis is true"):
        bh.sample_size("y ~ g + x", design, **plan | {"coef": {"x": 1}})


def test_influence_names_its_unusual_rows(rng):
    x, y = np.linspace(0, 1, 200), rng.uniform(size=200)
    assert "No row is unusual" in str(bh.lm("y ~ x", {"x": x, "y": y}).influence())
    x[90], y[90], y[120] = 9, -3, 6
    notes = " ".join(str(bh.lm("y ~ x + I(x == 1)", {"x": x, "y": y}).influence()).split())
    assert "row 120 (" in notes.partition("Outlying")[2].partition("Influential")[0]
    assert "cooks_d above 0.5: row 90 (" in notes and "rows 199 (1.00), 90 (" in notes
    assert notes.endswith("no other measure: 199.")
