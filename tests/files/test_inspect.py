"""Printing `bh.read(path)`, and `betahat inspect`, show what was decided."""

import re

import pytest

import betahat as bh
from betahat.cli import main
from betahat.data.levels import similar_levels_note

TEXT = """Visits;2024
Ort;Tag;Preis;Dauer;Dosis;y
;;€;h;mg;
Köln;31.01.2024;1,5;26:30;1;1
köln;01.02.2024;;0:15;Spur;2
Bonn;02.02.2024;2,25;1:00;3;4
Bonn;03.02.2024;NA;2:00;4;3
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data.csv").write_bytes(TEXT.encode("utf-16"))
    return tmp_path / "data.csv"


def test_the_layout_and_columns_are_shown(path, capsys):
    printed = str(bh.read(path))
    assert [re.split(r"  +", line) for line in printed.splitlines()[3:10]] == [
        ["column", "kind", "missing", "values"],
        ["Ort", "factor (3 levels)", "0", "'Köln', 'köln', 'Bonn'"],
        ["Tag", "date (%d.%m.%Y)", "0", "2024-01-31, 2024-02-01, 2024-02-02, 2024-02-03"],
        ["Preis", "number (decimal comma)", "2", "1.5, 2.25"],
        ["Dauer", "time", "0", "26:30:00, 0:15:00, 1:00:00, 2:00:00"],
        ["Dosis", "unreadable"],
        ["y", "number", "0", "1, 2, 4, 3"],
    ]
    for fact in ("4 rows", "utf-16", "';'", "header: line 2", "first row: line 4", "'Köln' and 'köln'", "'Spur'"):
        assert fact in printed
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out == printed + "\n"
    assert main(["inspect", str(path), "--missing", "Dosis=Spur"]) == 0
    assert re.search(r"Dosis +number +1 +1, 3, 4", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "separator"), [("x;y\n1,5;2,5\n", ";"), ("x y\n1 2\n", " "), ("a b,c\nd e,1\n", ",")]
)
def test_the_separator_is_found_without_a_formula(content, separator, path):
    path.write_text(content)
    assert f"separator: {separator!r}" in str(bh.read(path))


def test_a_faulty_layout_is_printed_and_fails_the_command(path):
    path.write_text("x,y\n1,2\n1,2,3\n4,5\n")
    assert "3 fields on line 3" in str(bh.read(path))
    assert main(["inspect", str(path)]) == 2


@pytest.mark.parametrize("model", [bh.lm, bh.rq, bh.ridge, lambda *given: bh.glm(*given, family="poisson")])
def test_the_summary_points_out_similar_levels(model, rng):
    data = {"g": ["St. Paul", "st paul", "Duluth"] * 20, "y": rng.poisson(30, 60)}
    assert "'St. Paul' and 'st paul'" in " ".join(str(model("y ~ g", data)).split())


def test_which_levels_are_similar():
    for pair in (["Yes", "yes."], ["non-smoker", "Non smoker"], ["Group 1", "group1"], ["Ｎｏ", "No"]):
        assert similar_levels_note("g", pair)
    assert not similar_levels_note("g", ["A+", "A-", "A", "1.5", "15", "1-5", "-1", "1", "<65", "≥65", ".", "?", 2])
