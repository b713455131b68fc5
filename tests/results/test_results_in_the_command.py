"""Ratios, effects, letters, reports and the page, through the command."""

import json
import re

import docx
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, penguins):
    monkeypatch.chdir(tmp_path)
    penguins.to_csv("p.csv", index=False)

    def run(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_further_results_are_the_librarys(run, penguins):
    formula = "log(body_mass_g) ~ species * sex + bill_depth_mm"
    options = [
        "--ratio",
        "--effects",
        "bill_depth_mm | sex",
        "--means",
        "species | sex",
        "--scale",
        "response",
        "--letters",
    ]
    found, fit = json.loads(run("fit", formula, "p.csv", *options, "--json")), bh.lm(formula, penguins)
    means = fit.means("species", "sex", scale="response")
    expected = {
        "ratios": fit.table(ratio=True),
        "effects": fit.marginal_effects("bill_depth_mm", "sex", scale="response"),
        "pairs": means.pairs(),
        "simple_effects": means.test(),
    }
    for key, table in expected.items():
        assert_allclose(pd.DataFrame(found[key]).statistic, table.statistic)
    assert [row["letters"] for row in found["means"]] == list(means.letters().letters)
    assert "quadratic" in run("fit", formula, "p.csv", "--means", "species", "--contrast", "poly")
    assert "--means" in run("fit", formula, "p.csv", "--letters", status=2)


def test_the_page_has_contents_an_interaction_plot_and_the_commands_advice(run, tmp_path):
    run("fit", "body_mass_g ~ flipper_length_mm + island * sex", "p.csv", "--means", "island | sex", "--html", "p.html")
    page = (tmp_path / "p.html").read_text(encoding="utf-8")
    assert re.findall(r'href="#([\w-]+)"', page) == re.findall(r'<section id="([\w-]+)"', page)
    assert 'alt="Interaction plot: island | sex"' in page and "Use --" in page
    assert not re.search(r"fit\.|gls\(|boxcox\(", page)
    assert "--scale response" in run("fit", "sex ~ species", "p.csv", "--family", "binomial", "--means", "species")


def test_a_report_of_saved_fits(run, penguins):
    formulas = {"a": 'log(body_mass_g) ~ C(sex, ref="male")', "b": "log(body_mass_g) ~ bill_depth_mm | species"}
    for name, formula in formulas.items():
        run("fit", formula, "p.csv", "--cluster", "year", "--save", f"{name}.json")
    fits = {name: bh.lm(formula, penguins).robust(cluster="year") for name, formula in formulas.items()}
    expected = bh.report(
        fits, drop="Intercept", labels={'C(sex, ref="male")': "Sex"}, stars=True, ratio=True, stats=["r2"]
    )
    options = ["--drop", "Intercept", "--label", 'C(sex, ref="male")=Sex', "--stars", "--ratio", "--stats", "r2"]
    assert run("report", "a.json", "b.json", *options) == str(expected)
    assert ["species effects", "No", "Yes"] in expected.rows and ["Clusters", "3", "3"] in expected.rows
    run("report", "a.json", "b.json", "--heading", "One", "--heading", "Two", "-o", "t.docx")
    assert [cell.text for cell in docx.Document("t.docx").tables[0].rows[0].cells] == ["", "One", "Two"]
    assert ".docx" in run("report", "a.json", "-o", "a.json", status=2)


@pytest.mark.parametrize("response", ["log(body_mass_g)", "sqrt(body_mass_g)"])
def test_a_saved_fit_smears(run, penguins, response):
    formula = f"{response} ~ flipper_length_mm"
    run("fit", formula, "p.csv", "--save", "fit.json")
    bh.load("fit.json").save("again.json")
    run("predict", "again.json", "p.csv", "--scale", "mean", "--interval", "confidence", "-o", "out.csv")
    assert_allclose(
        pd.read_csv("out.csv"), bh.lm(formula, penguins).predict(penguins, "confidence", scale="mean"), rtol=1e-10
    )
