"""The calibration's scenarios run, some hold their level on a few replications, and its page is whole."""

import math
import re

import pytest

from calibration.harness import ALPHA, BAND, LIMIT, NOT_DEFAULT, PAGE, families, run

FAMILIES = families()
QUICK = [scenario for family in FAMILIES.values() for scenario in family.SCENARIOS if scenario.quick]
REPS = 300


@pytest.mark.parametrize("scenario", QUICK, ids=lambda scenario: scenario.design)
def test_a_default_holds_its_level(scenario):
    margin = 2 * math.sqrt(ALPHA * (1 - ALPHA) / REPS)
    for row in run(scenario, REPS):
        assert row.label.startswith((NOT_DEFAULT, LIMIT)) or BAND[0] - margin < row.rate < BAND[1] + margin, row


@pytest.mark.parametrize("name", FAMILIES)
def test_the_page_has_every_row_and_none_outside_the_band(name):
    section = re.search(rf"<!-- {name} -->(.*?)(<!--|\Z)", PAGE.read_text("utf-8"), re.DOTALL)[1].replace("\\|", "|")
    for scenario in FAMILIES[name].SCENARIOS:
        assert f"| {scenario.design} |" in section
        assert all(f"| {row.label} |" in section for row in run(scenario, 1))
    assert "%**" not in section
