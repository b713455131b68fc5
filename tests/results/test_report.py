import csv
import html
import re
import shutil
import subprocess

import docx
import markdown
import numpy as np
import openpyxl
import pandas as pd
import pytest

import betahat as bh


def html_rows(text):
    rows = re.findall(r"<tr>(.*?)</tr>", text, re.DOTALL)
    return [[html.unescape(cell) for cell in re.findall(r"<t[hd][^>]*>([^<]*)</t[hd]>", row)] for row in rows]


def test_models_stand_side_by_side(penguins):
    simple = bh.lm("body_mass_g ~ flipper_length_mm", penguins)
    logit = bh.glm("sex ~ body_mass_g", penguins, family="binomial").robust("HC0")
    rows = html_rows(bh.report({"mass": simple, "sex": logit}).to_html())
    # R: summary(lm(body_mass_g ~ flipper_length_mm, penguins)) gives 49.686 (1.518), and R² 0.759.
    assert rows[0] == ["", "mass", "sex"]
    assert rows[3:5] == [["flipper_length_mm", "49.686", ""], ["", "(1.518)", ""]]
    for row in (["n", "342", "333"], ["R²", "0.759", ""], ["Standard errors", "classical", "HC0"]):
        assert row in rows


def test_a_collection_is_headed_by_its_keys(penguins):
    assert bh.report(bh.lm("year ~ sex", penguins, by="island")).header == ["", "Biscoe", "Dream", "Torgersen"]


def test_what_is_not_estimable_is_marked(penguins):
    text = bh.report(bh.lm("body_mass_g ~ C(sex, coding='full')", penguins)).to_markdown()
    assert "not estimable" in text and text.count("†") == 3


def test_names_stay_text(rng):
    names = ["<b>", "a_b%", "=1+1", "x|y", "*a*", r"$\b{}&amp;#~^", "[a](b)"]
    fit = bh.lm(rng.normal(size=20), pd.DataFrame(rng.normal(size=(20, len(names))), columns=names))
    report = bh.report({"<i>_": fit})
    rows = html_rows(report.to_html())
    assert rows[0] == ["", "<i>_"] and [row[0] for row in rows[1:17:2]] == list(fit.coef.index)
    assert html_rows(markdown.markdown(report.to_markdown(), extensions=["tables"])) == rows[:-1]
    latex = report.to_latex()
    for escaped in (r"\textless{}b\textgreater{}", r"a\_b\%", r"\$\textbackslash{}b\{\}\&amp;\#\textasciitilde{}"):
        assert escaped in latex
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines()[4:20]} == {1}


@pytest.mark.parametrize("given", [[], ["y ~ x"], None])
def test_anything_but_fits_is_refused(given):
    with pytest.raises(bh.BetahatError, match="takes fits"):
        bh.report(given)


@pytest.fixture
def panel(rng):
    firm, year = np.divmod(np.arange(240), 6)
    x, age = rng.normal(size=(2, 240))
    frame = pd.DataFrame({"firm": firm, "year": year, "x": x, "age": 1e5 * age, "g": rng.choice(list("abc"), 240)})
    return frame.assign(y=np.exp(1 + x / 3 + rng.normal(size=40)[firm] + rng.normal(size=240)))


def cells(report):
    return {row[0]: list(row[1:]) for row in report.rows if row[0]}


def test_rows_are_chosen_ordered_and_relabelled(panel):
    fits = [bh.lm("y ~ x * g + age", panel), bh.lm("y ~ x + age + I(age^2) + C(firm) + C(year)", panel)]

    def names(**options):
        return [row[0] for row in bh.report(fits, **options).sections[0][::2]]

    assert names(keep=["*age*", "x"]) == ["age", "I(age^2)", "x"]
    assert names(keep=["g", "x:g[T.c]", "year[T.5]"]) == ["g[T.b]", "g[T.c]", "x:g[T.c]", "C(year)[T.5]"]
    assert names(keep="*", drop=["Intercept", "*g[*", "year", "a?e"]) == ["x", "I(age^2)"]
    assert names(keep="C(firm)[T.7]") == ["C(firm)[T.7]"]
    labels = {"g": "Group", "x": "Size", "g[T.c]": "Third"}
    assert names(keep=["g", "x:g"], labels=labels) == ["Group: b", "Third", "Size × Group: b", "Size × Third"]
    assert cells(bh.report(fits, keep="x"))["firm effects"] == ["No", "Yes"]
    assert len(bh.report(fits).rows) < 45
    with pytest.raises(bh.BetahatError, match="Did you mean 'age'"):
        bh.report(fits, keep=["aeg"])


def test_digits_stars_intervals_ratios_and_statistics(panel):
    fit = bh.lm("log(y) ~ x + age", panel).robust("CR1", cluster="firm")
    x, ratio = fit.table().loc["x"], fit.table(level=0.9, ratio=True).loc["x"]
    found = bh.report(fit, digits=2, stars=[0.1, 2 * x.p_value, x.p_value / 2], stats=["r2", "rss"])
    assert found.rows[2:4] == [["x", f"{x.estimate:.2f}**"], ["", f"({x.se:.2f})"]]
    assert float(found.rows[5][1].strip("()")) == pytest.approx(fit.se["age"], rel=0.05)  # not 0.00
    assert list(cells(found))[3:] == ["n", "Clusters", "R²", "RSS", "Standard errors"]
    assert cells(found)["Clusters"] == ["40"]
    found = bh.report(fit, ratio=True, show="interval", level=0.9)
    assert found.rows[2:4] == [["x", f"{ratio.estimate:.3f}"], ["", f"[{ratio.lower:.3f}, {ratio.upper:.3f}]"]]
    assert found.note == "Geometric-mean ratios of y. 90% intervals in brackets. Covariance: CR1, clustered by firm."
    lines = bh.report(fit, stars=True, drop="age").to_markdown().splitlines()
    assert len({line.index(".") for line in lines[2:6]}) == 1


def test_estimate_tables_stand_beside_fits(panel):
    fit = bh.lm("log(y) ~ x", panel)
    found = bh.report({"log": fit, "ratio": fit.table(ratio=True)}, keep="x")
    assert cells(found)["x"] == [f"{fit.coef['x']:.3f}", f"{np.exp(fit.coef['x']):.3f}"]
    assert found.note.startswith("ratio: Geometric-mean ratios of y.")


NAMES = ["=1+1", "@SUM(A1)", "dose ≥ 5", "α_1 & Ωμ", "naïve çå ж 中", "[a]", "\x07m²", r"\input{x}"]


@pytest.fixture
def odd_report(rng):
    frame = pd.DataFrame(rng.normal(size=(30, len(NAMES))) * 10.0 ** np.arange(-14, 18, 4), columns=NAMES)
    fit = bh.lm(rng.normal(size=30) + 100 * frame.iloc[:, 4] / frame.iloc[:, 4].std(), frame)
    return bh.report({"=A1": fit}, stars=True, title="-1+1\n\\stop"), fit


def test_every_format_holds_the_same_cells_as_text(odd_report, tmp_path):
    (report, fit), path = odd_report, tmp_path / "table"
    for ending in ("md", "tex", "html", "docx", "XLSX", "csv"):
        report.save(path.with_suffix(f".{ending}"))
    expected = [[cell.replace("\x07", r"\x07") for cell in row] for row in (report.header, *report.rows)]
    assert [[cell.text for cell in row.cells] for row in docx.Document(f"{path}.docx").tables[0].rows] == expected
    assert html_rows(path.with_suffix(".html").read_text(encoding="utf-8"))[:-1] == expected
    with open(f"{path}.XLSX", "rb") as file:
        sheet = openpyxl.load_workbook(file).active
    assert "f" not in {cell.data_type for row in sheet for cell in row}
    assert [sheet["B3"].value, sheet["A6"].value] == ["=A1", "=1+1"]
    assert [sheet["B4"].value, sheet["B5"].value] == pytest.approx([fit.coef.iloc[0], fit.se.iloc[0]], rel=1e-14)
    assert sheet["B5"].number_format.startswith(r"\(0.000\)")
    rows = list(csv.reader(path.with_suffix(".csv").read_text(encoding="utf-8").splitlines()))
    assert [rows[0][1], rows[3][0], rows[5][0]] == ["'=A1", "'=1+1", "'@SUM(A1)"]
    assert r"dose $\geq$ 5" in report.to_latex() and r"$\alpha$\_1 \& $\Omega$$\mu$" in report.to_latex()
    with pytest.raises(bh.BetahatError, match=r"\.docx"):
        report.save(path.with_suffix(".pdf"))
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_the_latex_compiles_without_packages(odd_report, tmp_path):
    odd_report[0].save(tmp_path / "table.tex")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_any_result_table_saves_with_its_caption(panel, tmp_path):
    letters = bh.lm("y ~ g * C(year)", panel).means("g", by="year").letters()
    letters.save(tmp_path / "means.docx", labels={"g": "Group"})
    document = docx.Document(tmp_path / "means.docx")
    rows = [[cell.text for cell in row.cells] for row in document.tables[0].rows]
    assert rows[0][:3] == ["year", "Group", "estimate"] and [row[-1] for row in rows[1:]] == list(letters.letters)
    assert document.paragraphs[0].text == "Marginal means of y" and "Tukey" in document.paragraphs[-1].text
