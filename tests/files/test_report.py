import html
import re

import markdown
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
    assert rows[3:5] == [["flipper_length_mm", "49.69", ""], ["", "(1.518)", ""]]
    for row in (["n", "342", "333"], ["R²", "0.7590", ""], ["Standard errors", "classical", "HC0"]):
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
