"""Formulas with absorbed, random and instrument parts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.design.build import build_design
from betahat.formula.parts import parse_formula

RNG = np.random.default_rng(5)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=60),
        "x": 1e6 + RNG.normal(size=60),
        "t": RNG.uniform(1, 2, 60),
        "a": RNG.integers(0, 5, 60) * 1.5,
        "b": RNG.choice(list("pqr"), 60),
        "f": RNG.choice(list("uv"), 60),
    }
)
FRAME.loc[3, "a"] = FRAME.loc[7, "t"] = np.nan
FRAME.loc[3, "f"] = "only in an incomplete row"
USED = FRAME.dropna()


@pytest.fixture(params=["frame", "file"])
def data(request, tmp_path):
    if request.param == "frame":
        return FRAME
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def labels(design, grouping):
    def of_block(block):
        groups = design.parts.groups(grouping, block)
        return [groups.levels[code] for code in groups.codes]

    return design.reduce(of_block)


def test_absorbed_terms_are_named_and_merged():
    formula = parse_formula("y ~ w | firm + a^b + C(c):d[t, log(s)] + firm[t] + b:a | x1 + x2 ~ z")
    assert [term.label for term in formula.absorbed] == ["firm[t]", "a:b", "c:d[t, log(s)]"]
    assert (formula.right.text, formula.endogenous.text, formula.instruments.text) == ("w", "x1 + x2", "z")
    assert pickle.loads(pickle.dumps(formula)).text == formula.text
    assert parse_formula("y ~ w | g").without_intercept().text == "y ~ w - 1 | g"


def test_absorbed_parts_share_the_rows_of_the_fixed_part(data):
    design = build_design("y ~ x * f | a:b + b[log(t)]", data, parts=["absorbed"])
    assert design.schema.names == ("x", "f[T.v]", "x:f[T.v]")
    assert design.counts.missing == {"a": 1, "t": 1}
    first, second = design.parts.absorbed
    assert labels(design, first.grouping) == list(zip(USED.a, USED.b, strict=True))
    assert_allclose(design.collect(lambda block: design.parts.slopes(second, block)), [np.log(USED.t)])
    working = design.collect(lambda block: block.x.dense())
    assert np.abs(working).max() < 10
    mapped = design.schema.basis.functions_to_working(design.raw_matrix().T)
    assert_allclose(working.T, mapped + design.schema.constants, atol=1e-8)


def test_random_terms_have_coded_effects(data):
    design = build_design("y ~ x + (t + f | b/a) + (0 + f || a)", data, parts=["random"])
    parts = design.parts
    assert design.schema.names == ("Intercept", "x")
    assert [term.label for term in parts.random] == ["(t + f | b)", "(t + f | b:a)", "(0 + f || a)"]
    assert [parts.effect_names(place) for place in (0, 2)] == [("Intercept", "t", "f[T.v]"), ("f[u]", "f[v]")]
    assert_allclose(design.collect(lambda block: parts.effects(1, block)), [np.ones(58), USED.t, USED.f == "v"])
    assert labels(design, parts.random[2].grouping) == list(USED.a)
    assert design.plan.formula_text(terms=[]) == "y ~ (t + f | b) + (t + f | b:a) + (0 + f || a)"


def test_a_dot_leaves_out_the_groups():
    assert build_design("y ~ . | a + b[t]", FRAME, parts=["absorbed"]).schema.names == ("x", "f[T.v]")
    assert build_design("y ~ . - f + (1 | a:b)", FRAME, parts=["random"]).schema.names == ("Intercept", "x", "t")


def test_a_curve_has_no_parts():
    with pytest.raises(bh.FormulaError, match="no bar"):
        bh.nls("y ~ k * t | a", USED, start={"k": 1})
    assert bh.nls("y ~ k * (t < 1.2 | t > 1.8)", USED, start={"k": 1}).nobs == 58


def test_a_bar_inside_a_call_is_the_logical_or():
    fit = bh.lm("y ~ I(t > 1.8 | b == 'p')", USED)
    assert_allclose(fit.design_matrix().iloc[:, 1], (USED.t > 1.8) | (USED.b == "p"))


@pytest.mark.parametrize(
    ("formula", "shown"),
    [
        ("y ~ x + (1 | b)", "lmer('y ~ x + (1 | b)', data)"),
        ("y ~ x + Error(b/f)", "lmer('y ~ x + (1 | b/f)', data)"),
        ("y ~ x | t ~ a", "iv('y ~ x | t ~ a', data)"),
        ("y ~ x | b[t]", "'y ~ x + C(b) + C(b):t'"),
        ("y ~ x ~ t", "y ~ w | x ~ z"),
        ("y ~ x | t ~ a | b", "instruments come last"),
        ("y ~ x | a | b", "firm + year"),
        ("y ~ x | a * b", "cannot be absorbed"),
        ("y ~ x || a", "(x || g)"),
    ],
)
def test_a_part_that_the_model_does_not_take_shows_the_right_call(formula, shown):
    with pytest.raises(bh.FormulaError) as raised:
        bh.rlm(formula, FRAME)
    assert shown in str(raised.value)
