"""The functions of formulas, against NumPy, pandas and R."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import betahat as bh
from betahat.data.opening import open_source
from betahat.formula.evaluate import Evaluator
from betahat.formula.functions import FUNCTIONS, Dual
from betahat.formula.learning import learn
from betahat.formula.syntax import Parser

SMALL = pd.DataFrame(
    {"x": [1.0, 2, 4, 7, 8, 11, 15, 9], "z": [3.0, 1, 4, 1, 5, 9, 2, 6], "y": [2.0, 7, 1, 8, 2, 8, 1, 8]}
)
RNG = np.random.default_rng(3)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=90),
        "x": RNG.normal(5, 2, 90),
        "p": RNG.uniform(0.1, 0.9, 90),
        "a": RNG.choice(list("pqr"), 90),
        "dose": RNG.choice([1, 2, 4, 10], 90),
    }
)


def columns(right, data=SMALL):
    return bh.lm(f"y ~ {right}", data).design_matrix().iloc[:, 1:]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("asinh(x)", np.arcsinh(FRAME.x)),
        ("np.arccos(p)", np.arccos(FRAME.p)),
        ("stats::qlogis(p)", special.logit(FRAME.p)),
        ("round(x, 1)", FRAME.x.round(1)),
        ("np.where(x > 5, x, 0)", FRAME.x.where(FRAME.x > 5, 0)),
        ("ifelse(x > 5, log(x - 5), a == 'q')", np.log((FRAME.x - 5).abs()).where(FRAME.x > 5, 1.0 * (FRAME.a == "q"))),
        ("as.numeric(x > 5)", FRAME.x > 5),
        ("as.numeric(dose)", FRAME.dose),
        ("I((x - mean(x)) / sd(x))", (FRAME.x - FRAME.x.mean()) / FRAME.x.std()),
        ("I((x - min(x)) / max(p) * median(dose))", (FRAME.x - FRAME.x.min()) / FRAME.p.max() * FRAME.dose.median()),
        ("ifelse(x > median(x), 'high', 'low')", FRAME.x <= FRAME.x.median()),
    ],
)
def test_values_are_those_of_numpy(term, expected):
    assert_allclose(columns(term, FRAME).iloc[:, 0], expected, atol=1e-13)


def test_bases_are_those_of_r():
    """Rows of poly(x, z, degree=2), and of ns and bs with Boundary.knots=c(2, 10), in R 4.5."""
    surface = columns("poly(x, z, degree=2)")
    assert [name[-4:-1] for name in surface] == ["1.0", "2.0", "0.1", "1.1", "0.2"]
    expected = [-0.2511073136532212, -0.1144318553014417, 0.0171903541043132, -0.0043166236398817, -0.3608934828248356]
    assert_allclose(surface.iloc[2], expected, rtol=1e-12)
    assert_allclose(columns("poly(x, z, degree=2, raw=TRUE)").iloc[2], [4, 16, 4, 16, 16])
    natural = [
        [0.083168334949372, -0.26138619555517, 0.1782178606058],
        [-2.33509234828496, 0.91029023746702, 2.4248021108179],
    ]
    assert_allclose(columns("splines::ns(x, df=3, Boundary.knots=c(2, 10))").iloc[[0, 6]], natural, rtol=1e-11)
    beyond = [-0.65104166666667, 6.1631944444444, -23.475115740741, 18.962962962963]
    assert_allclose(columns("bs(x, df=4, Boundary.knots=c(2, 10))").iloc[6], beyond, rtol=1e-11)


@pytest.mark.parametrize(
    ("arguments", "counts"),
    [  # table(cut(x, ...)) in R
        ("3", {"(0.986,5.67]": 3, "(5.67,10.3]": 3, "(10.3,15]": 2}),
        ("c(1, 4, Inf), include.lowest=TRUE", {"[1,4]": 3, "(4,Inf]": 5}),
        ("c(1, 4, 15), right=FALSE, include.lowest=TRUE", {"[1,4)": 2, "[4,15]": 6}),
        ("breaks=[-np.inf, 7, 20], labels=['small', 'big']", {"small": 4, "big": 4}),
    ],
)
def test_intervals_are_those_of_r(arguments, counts):
    term = f"cut(x, {arguments})"
    found = bh.lm(f"y ~ 0 + {term}", SMALL).design_matrix().sum()
    assert list(found.items()) == [(f"{term}[{level}]", count) for level, count in counts.items()]


def test_a_value_outside_the_breaks_is_not_dropped_silently():
    with pytest.raises(bh.DataError, match=r"row 0.*outside the breaks"):
        bh.lm("y ~ cut(x, c(1, 5, 20))", SMALL)


def test_factor_calls():
    assert list(columns("relevel(factor(dose), 4)", FRAME)) == [f"relevel(factor(dose), 4)[T.{k}]" for k in (1, 2, 10)]
    cells = bh.lm("y ~ 0 + interaction(a, dose)", FRAME).coef
    means = FRAME.groupby(["dose", "a"]).y.mean()
    assert list(cells.index) == [f"interaction(a, dose)[{a}.{dose}]" for dose, a in means.index]
    assert_allclose(cells, means)


def test_numeric_levels_are_the_scores_of_polynomial_coding():
    """contr.poly(4, scores=c(1, 2, 4, 8)) in R, at the third level; text is equally spaced."""
    frame = SMALL.assign(dose=[4, 1, 2, 8] * 2, word=list("cabd") * 2)
    expected = [0.046625240412016, -0.76795935493195, -0.397573283972945]
    for doses in (frame.dose, frame.dose.astype(str), 1e9 + frame.dose, 1e-200 * frame.dose):
        assert_allclose(columns("C(dose, coding='poly')", frame.assign(dose=doses)).iloc[0], expected, rtol=1e-12)
    assert_allclose(columns("C(word, coding='poly')", frame).iloc[0], [20**-0.5, -0.5, -3 * 20**-0.5])


def test_a_gap_in_the_branch_not_taken_leaves_the_row_in():
    frame = FRAME.assign(x=FRAME.x.where(FRAME.a != "p"))
    frame.loc[frame.index[frame.a == "q"][:2], "x"] = np.nan
    fit = bh.lm("y ~ ifelse(a == 'p', 0, x)", frame)
    assert fit.nobs == 88
    assert_allclose(fit.means(at={"a": "q"}).table().estimate, fit.predict({"a": "q", "x": frame.x.mean()}))
    assert_allclose(fit.coef, bh.lm("y ~ x", frame.assign(x=frame.x.where(frame.a != "p", 0))).coef)
    assert bh.lm("y ~ ifelse(is.na(x), mean(x), x) + is.na(x)", frame).nobs == 90


def test_learnt_constants_serve_new_rows_any_source_and_a_saved_fit(tmp_path):
    formula = "y ~ I(x - median(p)) + cut(x, 3) + poly(x, dose, degree=2) + interaction(a, x > mean(x))"
    fit = bh.lm(formula, FRAME)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(FRAME.head(3).drop(columns="p")), fit.fitted[:3])
    partitioned = bh.lm(formula, dd.from_pandas(FRAME, npartitions=9))
    pd.testing.assert_series_equal(partitioned.coef, fit.coef)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}(p{' + 1' * (name == 'acosh')})" for name in FUNCTIONS),
        *("scale(p)", "poly(p, 3)", "poly(p, 3, raw=True)", "bs(p, df=5)", "ns(p, 3, Boundary.knots=c(0.3, 0.7))"),
        *("ifelse(x > 5, p^2, 1)", "(7 * p) %% 1", "round(p) + as.numeric(p) - mean(p)"),
    ],
)
def test_derivatives_agree_with_differences(text):
    node, p = Parser(text).expression(), FRAME.p.to_numpy()
    state = learn([n for n in node.walk() if n.calls("scale", "poly", "bs", "ns", "mean")], open_source(FRAME))

    def value(at):
        return Evaluator({"p": at, "x": FRAME.x.to_numpy()}, state).value(node)

    slopes = value(Dual(p, {0: 1.0})).slopes[0]
    assert_allclose(slopes, (value(p + 1e-6) - value(p - 1e-6)) / 2e-6, rtol=1e-6, atol=1e-7)
