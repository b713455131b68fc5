"""The betahat command, called in this process except where a real pipe matters."""

import io
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from betahat.cli import main

FORMULA = "body_mass_g ~ flipper_length_mm + species * sex"
DATA = "penguins.csv"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, penguins_path):
    shutil.copy(penguins_path, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            assert main(arguments) == status
        except SystemExit as stop:
            assert stop.code == status
        printed = capsys.readouterr()
        assert not status or not printed.out
        return printed.err if status else printed.out

    return run


def assert_records(records, table):
    found = pd.DataFrame(records)[table.columns].astype(float).to_numpy()
    np.testing.assert_allclose(found, table.astype(float).replace([np.inf, -np.inf], np.nan), rtol=1e-9)


def test_fit_prints_the_summary(run):
    assert run("fit", FORMULA, DATA) == f"{bh.lm(FORMULA, DATA)}\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--weights", "year", "--robust"], lambda d: bh.lm(FORMULA, d, weights="year").robust()),
        (["--cluster", "year", "--robust", "CR2"], lambda d: bh.lm(FORMULA, d).robust("CR2", "year")),
        (["--cluster", "year,bill_length_mm"], lambda d: bh.lm(FORMULA, d).robust(None, ["year", "bill_length_mm"])),
        (["--robust", "HAC", "--lags", "0"], lambda d: bh.lm(FORMULA, d).robust("HAC", lags=0)),
        (
            ["--sampling-weights", "year", "--cluster", "year", "--strata", "island"],
            lambda d: bh.lm(FORMULA, d, sampling_weights="year").robust(cluster="year", strata="island"),
        ),
        (["--cluster", "year:island"], lambda d: bh.lm(FORMULA, d).robust(cluster="year:island")),
        (
            ["--lags", "1", "--time", "year", "--group", "island"],
            lambda d: bh.lm(FORMULA, d).robust(lags=1, time="year", group="island"),
        ),
        (["--restrict", "flipper_length_mm = 9"], lambda d: bh.lm(FORMULA, d, restrict="flipper_length_mm = 9")),
        (["--family", "poisson"], lambda d: bh.glm(FORMULA, d, family="poisson")),
        (["--model", "rq", "--tau", "0.3"], lambda d: bh.rq(FORMULA, d, tau=0.3)),
        (["--model", "rlm"], lambda d: bh.rlm(FORMULA, d)),
    ],
)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_json_holds_the_estimate_table(options, expected, run, penguins):
    found, table = json.loads(run("fit", FORMULA, DATA, "--json", *options)), expected(penguins).table()
    assert [record["term"] for record in found["coefficients"]] == list(table.index)
    assert_records(found["coefficients"], table)


def test_further_results_are_printed_and_in_the_json(run, penguins):
    options = [
        "--anova",
        "3",
        "--means",
        "species | sex",
        "--test",
        "flipper_length_mm = 20",
        "--estimate",
        "Intercept",
    ]
    found, fit = json.loads(run("fit", FORMULA, DATA, *options, "--json")), bh.lm(FORMULA, penguins)
    assert_records(found["anova"], fit.anova(3))
    assert_records(found["pairs"], fit.means("species", "sex").pairs())
    assert found["means"][0]["species"] == "Adelie" and found["rows_left_out"] == 11
    assert found["tests"][0]["p_value"] == pytest.approx(fit.test("flipper_length_mm = 20").p_value)
    text = run("fit", FORMULA, DATA, *options)
    assert all(title in text for title in ("ANOVA, type 3", "Marginal means", "Tukey", "Test of flipper"))


def test_an_aliased_coefficient_is_null(run):
    assert (
        json.loads(run("fit", "year ~ sex + I(sex == 'male')", DATA, "--json"))["coefficients"][2]["estimate"] is None
    )


def test_standard_input_can_be_read_twice(run, penguins_path):
    command = [sys.executable, "-m", "betahat", "fit", FORMULA, "-", "--robust"]
    done = subprocess.run(command, input=penguins_path.read_bytes(), capture_output=True, check=True)
    assert done.stdout.split()[:40] == run("fit", FORMULA, DATA, "--robust").encode().split()[:40]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.csv.gz"])
def test_predict_streams_a_row_for_each_row(output, run, penguins, monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", 0)
    run("fit", FORMULA, DATA, "--save", "fit.json")
    run("predict", "fit.json", DATA, DATA, "--interval", "prediction", "--keep", "island", "-o", output)
    new = pd.concat([penguins] * 2, ignore_index=True)
    expected = new[["island"]].join(bh.lm(FORMULA, penguins).predict(new, "prediction"))
    pd.testing.assert_frame_equal(pd.read_csv(output, sep="\t" if "tsv" in output else ","), expected)


def test_predict_takes_a_saved_non_linear_fit(run, penguins):
    fit = bh.nls("body_mass_g ~ a * flipper_length_mm^b", penguins, start={"a": 0.01, "b": 2.4})
    fit.save("fit.json")
    found = pd.read_csv(io.StringIO(run("predict", "fit.json", DATA)))
    np.testing.assert_allclose(found.estimate, fit.predict(penguins))


def test_select_and_simulate(run, penguins):
    found = json.loads(run("select", "body_mass_g ~ .", DATA, "--criterion", "aic", "--json", "--save", "best.json"))
    assert (
        found["terms"]
        == bh.load("best.json").terms
        == bh.select("body_mass_g ~ .", penguins, criterion="aic").best.terms
    )
    assert "flipper_length_mm" in run("select", FORMULA, DATA, "--method", "stepwise")
    options = ["--coef", "-1,2", "--reps", "200", "--seed", "3", "--errors", "t:5"]
    study = bh.simulate("y ~ year", penguins, coef=[-1, 2], reps=200, seed=3, errors=("t", 5))
    assert_records(json.loads(run("simulate", "y ~ year", DATA, *options, "--json"))["table"], study.table()[["mean"]])
    assert run("simulate", "y ~ year", DATA, *options) == f"{study}\n"


def test_simulate_a_wrong_model_with_subjects(run, penguins):
    formula, asked = "y ~ year + (1 | island)", {"fit": "y ~ year + species", "hypothesis": "species"}
    study = bh.simulate(
        formula, penguins, coef=[1, 2], random_cov={"island": 3}, functions="2 * year", **asked, reps=50, seed=0
    )
    options = ["--coef", "1,2", "--random-cov", "island=3", "--function", "2 * year", "--reps", "50"]
    assert run("simulate", formula, DATA, *options, "--fit", asked["fit"], "--hypothesis", "species") == f"{study}\n"


def test_manova_and_estimability(run, penguins):
    formula = "cbind(bill_length_mm, bill_depth_mm) ~ species * sex"
    found = json.loads(run("manova", formula, DATA, "--statistic", "wilks", "--type", "3", "--json"))
    assert_records(found["manova"], bh.lm(formula, penguins).manova("wilks", 3))
    found = json.loads(run("estimability", "~ species * island", DATA, "--function", "island[T.Dream]", "--json"))
    assert (found["rank"], len(found["aliased"]), found["estimable"]) == (5, 4, {"island[T.Dream]": True})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "body_mass ~ sex", DATA], "Did you mean 'body_mass_g'"),
        (["fit", "year ~ (", DATA], "~"),
        (["fit", FORMULA, "nothing.csv"], "no file"),
        (["fit", FORMULA], "FILE"),
        (["fit", FORMULA, DATA, "--robust", "HC9"], "HC9"),
        (["fit", FORMULA, DATA, "--model", "glm"], "--family"),
        (["fit", FORMULA, DATA, "--model", "lm", "--tau", "0.5"], "--model rq"),
        (["fit", FORMULA, DATA, "--tau", "0"], "tau"),
        (["fit", FORMULA, DATA, "--level", "95"], "0.95"),
        (["fit", FORMULA, DATA, "--weights", "sex"], "sex"),
        (["fit", FORMULA, DATA, "--test", "nothing = 0", "--save", "fit.json"], "nothing"),
        (["fit", FORMULA, DATA, "--means", "island", "--html", "page.html"], "island"),
        (["fit", "cbind(year, body_mass_g) ~ sex", DATA], "one response"),
        (["fit", FORMULA, DATA, "--html", f"./{DATA}"], "is an input"),
        (["fit", FORMULA, "*.csv", "--save", DATA], "is an input"),
        (["fit", FORMULA, DATA, "--save", "same", "--html", "same"], "same path"),
        (["fit", FORMULA, DATA, "--save", "nowhere/fit.json"], "folder"),
        (["predict", DATA, DATA], "not a saved betahat fit"),
        (["simulate", "y ~ year", DATA, "--coef", "1"], "coef"),
        (["simulate", "y ~ year", DATA, "--coef", "1,2", "--errors", "t:x"], "t:3"),
        (["explain"], "invalid choice"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(arguments, message, run, tmp_path, penguins_path):
    printed = run(*arguments, status=2)
    assert printed.startswith("betahat: ") and printed.count("betahat: ") == 1 and message in printed
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [penguins_path.read_bytes()]


def test_a_fault_in_a_late_batch_leaves_the_old_output(run, tmp_path, penguins, monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", 0)
    run("fit", FORMULA, DATA, "--save", "fit.json")
    penguins.assign(species="Emperor").to_csv("late.csv")
    (tmp_path / "out.csv").write_text("old")
    assert "Emperor" in run("predict", "fit.json", DATA, "late.csv", "-o", "out.csv", status=2)
    assert "is an input" in run("predict", "fit.json", DATA, "-o", "fit.json", status=2)
    assert (tmp_path / "out.csv").read_text() == "old" and len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("command", ["fit", "predict", "select", "simulate", "report"])
def test_help_has_examples(command, run):
    assert f"examples:\n  betahat {command} " in run(command, "--help")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("options", [[], ["--family", "gamma"], ["--tau", "0.5"]])
def test_names_stay_text_in_the_page_and_in_predictions(options, run, rng, tmp_path):
    table = pd.DataFrame({"<b>": rng.normal(size=40), "=1+1": rng.choice(["=1+1", "<b>", r"$\x$"], 40)})
    table.assign(**{"a_b%": rng.uniform(1, 2, 40)}).to_csv("odd.csv", index=False)
    run(
        "fit", "`a_b%` ~ `<b>` + `=1+1`", "odd.csv", "--means", "=1+1", "--html", "page.html", "--save", "fit", *options
    )
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "b" not in page.tags and "Not shown" not in page.text
    assert all(text in page.text for text in ("<b>", "a_b%", "=1+1", "ANOVA"))
    assert options or "breusch_pagan" in page.text
    assert [link[:14] for link in page.links if not link.startswith("#")] == ["data:image/png"] * 3
    kept = pd.read_csv(io.StringIO(run("predict", "fit", "odd.csv", "--keep", "=1+1")))
    assert set(kept["'=1+1"]) == {"'=1+1", "<b>", r"$\x$"}
