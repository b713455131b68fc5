import contextlib
import random

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import mixed_frame

import betahat as bh

FRAME = mixed_frame(np.random.default_rng(0), 400)


@pytest.mark.parametrize(
    ("right", "terms"),
    [  # attr(terms(y ~ ...), "term.labels") in R
        ("a * b * x", "a b x a:b a:x b:x a:b:x"),
        ("(a + b + x)^2", "a b x a:b a:x b:x"),
        ("(a + b + x)**3 - a:b:x - b", "a x a:b a:x b:x"),
        ("a / b / x", "a a:b a:b:x"),
        ("(a + b) / x", "a b a:b:x"),
        ("a + b %in% a", "a a:b"),
        ("x:a + a + x", "a x x:a"),
        ("b:a + a:b + a:a", "a b:a"),
        ("(a + b):(x + z)", "a:x a:z b:x b:z"),
        ("x + offset(z) + log(w)", "x log(w)"),
        (". - w - u - c", "x z a b"),
        ("(x + z)^2", "x z x:z"),
    ],
)
def test_terms_are_those_of_r(right, terms):
    assert bh.lm(f"y ~ {right}", FRAME).terms == terms.split()


@pytest.mark.parametrize(
    ("right", "has_intercept"),
    [("x", True), ("x - 1", False), ("0 + x", False), ("-1 + x", False), ("x + 0 + 1", True), ("x - 0", True)],
)
def test_intercept(right, has_intercept):
    assert ("Intercept" in bh.lm(f"y ~ {right}", FRAME).coef) == has_intercept


def test_names_and_column_order():
    fit = bh.lm("y ~ a * c + poly(x, 2) + I(z > -2) + C(b, Sum):u", FRAME)
    assert list(fit.coef.index) == [
        *["Intercept", "a[T.a001]", "a[T.a002]", "c[T.c001]", "poly(x, 2)[1]", "poly(x, 2)[2]", "I(z > -2)[T.True]"],
        *["a[T.a001]:c[T.c001]", "a[T.a002]:c[T.c001]", *(f"C(b, Sum)[b00{k}]:u" for k in range(4))],
    ]


TERMS = st.lists(st.lists(st.sampled_from("abcxz"), min_size=1, max_size=3, unique=True), min_size=1, max_size=5)


def span_gap(first, second):
    return np.abs(second - first @ np.linalg.lstsq(first, second, rcond=1e-10)[0]).max()


@given(TERMS, st.booleans())
def test_design_spans_what_formulaic_spans(terms, intercept):
    text = f"{int(intercept)} + " + " + ".join(map(":".join, terms))
    fit, theirs = bh.lm(f"y ~ {text}", FRAME), formulaic.model_matrix(text, FRAME)
    ours = fit.design_matrix()
    assert max(span_gap(ours.to_numpy(), theirs.to_numpy()), span_gap(theirs.to_numpy(), ours.to_numpy())) < 1e-9
    assert fit.rank == np.linalg.matrix_rank(theirs.to_numpy())
    assert_allclose(ours @ fit.coef.fillna(0), fit.fitted, atol=1e-9)
    for name in set(ours) & set(theirs):
        assert_allclose(ours[name], theirs[name], atol=1e-12)


@given(TERMS, st.sampled_from(["Sum", 'coding="helmert"', 'coding="poly"', 'coding="full"', 'ref="a001"']))
def test_fitted_values_ignore_coding_and_term_order(terms, coding):
    plain = bh.lm("y ~ " + " + ".join(map(":".join, terms)), FRAME)
    recoded = [":".join(f"C(a, {coding})" if name == "a" else name for name in term) for term in reversed(terms)]
    other = bh.lm("y ~ " + " + ".join(recoded), FRAME)
    assert other.rank == plain.rank
    assert_allclose(other.fitted, plain.fitted, atol=1e-9)
    assert_allclose(other.design_matrix() @ other.coef.fillna(0), plain.fitted, atol=1e-9)


def test_expressions_follow_numpy():
    text = "log(w) + np.sqrt(abs(z)) + I(-x^2 / 2 + 2^-u) + I(sin(pi * x) * (z < -2 & u >= 0)) + log(w, 2):x"
    x, z, u, w = (FRAME[name] for name in "xzuw")
    expected = [
        np.log(w),
        abs(z) ** 0.5,
        -(x**2) / 2 + 2**-u,
        np.sin(np.pi * x) * ((z < -2) & (u >= 0)),
        np.log2(w) * x,
    ]
    assert_allclose(bh.lm(f"y ~ 0 + {text}", FRAME).design_matrix().T, expected, atol=1e-14)


def test_bases_are_those_of_r():
    data = {"x": [1.0, 2, 4, 7, 8, 11, 15, np.nan], "y": [3, 1, 4, 1, 5, 9, np.nan, 6]}
    # x <- c(1, 2, 4, 7, 8, 11, 15); the third rows of poly(x, 2), bs(x, df = 4), ns(x, df = 3) and scale(x)
    expected = [
        -0.2326210525996177,
        -0.1565882177426101,
        0.6301020408163265,
        0.2219387755102041,
        0.0229591836734694,
        0.0000000000000000,
        -0.1222799450967870,
        0.5505857480331374,
        -0.3364690682424729,
        -0.5698028822981897,
    ]
    fit = bh.lm("y ~ 0 + poly(x, 2) + bs(x, df=4) + ns(x, df=3) + scale(x)", data)
    assert_allclose(fit.design_matrix().iloc[2], expected, atol=1e-13)


def test_natural_splines_go_on_straight():
    fit = bh.lm("y ~ ns(x, df=4)", FRAME)
    assert_allclose(np.diff(fit.predict({"x": [20, 30, 40]}), 2), 0, atol=1e-10)


def test_names_of_any_script_and_in_backticks():
    frame = FRAME.rename(columns={"x": "मूल्य", "z": "a.b", "u": "net `€` value", "y": "体重"})
    fit = bh.lm("体重 ~ मूल्य + a.b + `net \\`€\\` value`", frame)
    assert_allclose(fit.coef, bh.lm("y ~ x + z + u", FRAME).coef)
    assert fit.terms == ["मूल्य", "a.b", "net `€` value"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y ~ x + zz", "Did you mean 'z'?\n    y ~ x + zz\n            ^^"),
        ("y ~ lg(x)", "Did you mean 'log'?"),
        ("y ~ lead(x)", "lag(x, -1)"),
        ("y ~ sec(x)", "Compute it as a column"),
        ("y ~ x + x^2", "I(x^2)"),
        ("y ~ a * log(w)**3", "I(log(w)**3)"),
        ("y ~ (x - 1)^2", "I((x - 1)^2)"),
        ("y ~ I(max(x, 0))", "pmax(a, b)"),
        ("y ~ lag(x, 1:3)", "one whole number"),
        ("y ~ lag(scale(x))", "scale(lag(x))"),
        ("y ~ i(a, 5)", "i(period, ref=5)"),
        ("y ~ x + (z ~ w)", "y ~ w | x ~ z"),
        ("y ~ x +", "missing"),
        ("y x", "operator is missing"),
        ("y + x", "needs '~'"),
        ("~ x", "no response"),
        ("y ~ 2 * x", "I()"),
        ("y ~ (x", "')'"),
        ("y ~ x & a", "does not join"),
        ("y ~ y + x", "response"),
        ("y ~ C(a, coding='hot')", "coding"),
        ("y ~ poly(x, 2.5)", "whole number"),
        ("y ~ poly(x, degre=2)", "'degree'"),
        ("y ~ log(poly(x, 2))", "several columns"),
        ("y ~ x:offset(z)", "offset"),
        ("y ~ __import__('os')", "no function"),
        ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "nesting"),
        ("y ~ " + "x + " * 300_000 + "x", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_cause_and_place(text, words):
    with pytest.raises(bh.FormulaError) as caught:
        bh.lm(text, FRAME)
    assert words in str(caught.value)


def test_any_text_gives_a_fit_or_a_clear_error():
    atoms, operators = "x z a b w . 0 1 2 0.5".split(), "+ + + - * : / ^ ** %in% %% < == & |".split()  # noqa: SIM905
    calls = "( I( log( C( poly( bs( ns( scale( center( offset( cbind( c( boxcox( Q(".split()  # noqa: SIM905
    calls += "i( lag( diff( cut( ifelse( interaction( relevel( mean( sd( round( as.numeric( is.na(".split()  # noqa: SIM905
    keywords = ["df=", "ref=", "knots=", "levels=", "raw=", "time=", "group=", "Boundary.knots="]
    pieces = [*atoms, *operators, *calls, *keywords, *"),=![]`'\"\\é~", "1e999", "pi", "True", "'a001'", "Sum"]
    pick, fitted, frame = random.Random(1), 0, FRAME.head(40)

    def expression(depth):
        if not depth or pick.random() < 0.3:
            return pick.choice(atoms if pick.random() < 0.9 else pieces)
        if pick.random() < 0.5:
            return f"{expression(depth - 1)} {pick.choice(operators)} {expression(depth - 1)}"
        further = (
            pick.choice(["", "", "", *keywords]) + expression(depth - 1) for _ in range(pick.choice([0, 0, 1, 2]))
        )
        return f"{pick.choice(calls)}{', '.join([expression(depth - 1), *further])})"

    for attempt in range(6000):
        soup = " ".join(pick.choices(pieces, k=pick.randint(1, 8)))
        texts = [soup, f"y ~ {soup}", f"{expression(1)} ~ {expression(3)}", *[f"y ~ {expression(3)}"] * 3]
        with contextlib.suppress(bh.FormulaError, bh.DataError):
            str(bh.lm(texts[attempt % 6], frame))
            fitted += 1
    assert fitted > 400


@pytest.mark.parametrize(
    ("formula", "term"), [("y ~ x + id", "id"), ("y ~ C(k)", "C(k)"), ("y ~ (. - id)^9", "^9"), ("y ~ g:h", "g:h")]
)
def test_a_design_too_large_is_refused_by_name(formula, term, rng):
    n = 30_000
    frame = pd.DataFrame(rng.normal(size=(n, 25))).add_prefix("v").assign(x=1.0, y=1.0, k=np.arange(n))
    frame = frame.assign(id=frame.k.astype(str), g=(frame.k % 200).astype(str), h=(frame.k % 199).astype(str))
    with pytest.raises(bh.BetahatError, match="too large") as caught:
        bh.lm(formula, frame)
    assert term in str(caught.value)


def test_an_identifier_in_a_long_table_is_refused_from_its_first_rows():
    with pytest.raises(bh.DataError, match="term id makes the design too large: at least"):
        bh.lm("y ~ id", {"y": np.zeros(600_000), "id": np.arange(600_000).astype(str)})


def test_a_hinge():
    assert_allclose(bh.lm("y ~ 0 + pmax(x - 3, 0)", FRAME).design_matrix().iloc[:, 0], (FRAME.x - 3).clip(lower=0))
