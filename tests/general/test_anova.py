import numpy as np
import pandas as pd
import pytest
from general.general_data import close, trial

import betahat as bh

ONE_CELL = ["a == 'r' and b == 'w' and c == 'l'"]
THREE_CELLS = ["a == 'p' and b == 'u' and c == 'l'", "a == 'q' and b == 'v'"]


def column(formula, data, type, name, **options):
    return bh.lm(formula, data, **options).anova(type)[name].iloc[:-1]


def test_three_way_types_match_r_and_car():
    data = trial()
    # R: anova(lm(y ~ a * b * c, d, weights=w))[1:7, 2]
    expected = [25.744851792, 3.2255088607, 6.554090034, 8.7769854385, 7.6443129441, 23.472594694, 46.483934682]
    close(column("y ~ a * b * c", data, 1, "sum_sq", weights="w"), expected)
    # R: Anova(lm(y ~ a * b * c, d, weights=w))[1:7, 1]
    expected = [16.159330295, 3.3142281924, 9.4632453999, 7.7541072605, 8.8549969166, 23.472594694, 46.483934682]
    close(column("y ~ a * b * c", data, 2, "sum_sq", weights="w"), expected)
    # R: Anova(lm(y ~ a * b * c, d, contrasts=list(a=contr.sum, b=contr.sum, c=contr.sum)), type=3)[2:8, 1]
    expected = [13.209729845, 0.19546298792, 4.4501918099, 5.4369891486, 9.5850851082, 14.887535133, 24.798119121]
    close(column("y ~ a * b * c", data, 3, "sum_sq"), expected)


def test_three_way_with_empty_cells_matches_car():
    data = trial(without=THREE_CELLS)
    # R: d <- three_cells; anova(lm(y ~ a * b * c, d))[1:7, 2]
    expected = [14.889414726, 4.3716520536, 0.93965771118, 15.154625624, 2.0515690793, 4.3866068657, 17.976532489]
    close(column("y ~ a * b * c", data, 1, "sum_sq"), expected)
    # R: d <- three_cells; Anova(lm(y ~ a * b * c, d))[1:7, 2]
    close(column("y ~ a * b * c", data, 2, "df"), [2, 2, 1, 3, 2, 2, 2])
    # R: d <- three_cells; Anova(lm(y ~ a * b * c, d))[1:7, 4]
    expected = [
        0.18571543365,
        0.75262504713,
        0.77365869348,
        0.43609733668,
        0.72730572286,
        0.49979288635,
        0.061493346941,
    ]
    close(column("y ~ a * b * c", data, 2, "p_value"), expected)


def test_type_3_with_empty_cells_matches_joint_tests():
    table = bh.lm("y ~ a * b * c", trial(without=ONE_CELL)).anova(3)
    assert table.df.tolist()[:-1] == [1, 1, 0, 3, 1, 1, 3]
    assert table.loc["c"].drop("df").isna().all()
    # joint_tests rounds to three decimals, and leaves out the term with nothing estimable.
    # R: d <- one_cell; joint_tests(lm(y ~ a * b * c, d))$F.ratio[1:6]
    close(table.statistic.drop(["c", "Residual"]), [4.326, 0.057, 0.603, 2.983, 1.517, 1.819], 0, 5e-4)


def test_nested_layout_with_an_empty_cell():
    data = trial(without=["a == 'q' and b == 'v'"])
    # R: Anova(lm(y ~ a / b, subset(d, a != "q" | b != "v")))[1:2, 1]
    close(column("y ~ a / b", data, 2, "sum_sq"), [8.7984118635, 2.4062666753])
    # R: joint_tests(lm(y ~ a / b, subset(d, a != "q" | b != "v")))$F.ratio
    close(column("y ~ a / b", data, 3, "statistic"), [1.333, 0.146], 0, 5e-4)


@pytest.mark.parametrize("type", [1, 2, 3])
def test_nested_levels_may_have_labels_of_their_own(type):
    data = trial(without=["a == 'q' and b == 'v'"])
    close(bh.lm("y ~ a / s", data.assign(s=data.a + data.b)).anova(type), bh.lm("y ~ a / b", data).anova(type))


def test_type_3_of_a_doubly_nested_layout_tests_equal_cell_means():
    data = trial(without=["a == 'p' and b == 'u'"])
    cells = bh.lm("y ~ 0 + s", data.assign(s=data.a + data.b + data.c))
    levels = {"p": "vw", "q": "uvw", "r": "uvw"}
    hypothesis = [" = ".join(f"s[{a}{b}l] + s[{a}{b}m]" for b in own) for a, own in levels.items()]
    close(column("y ~ a / b / c", data, 3, "statistic")["a:b"], cells.test(hypothesis).statistic)


@pytest.mark.parametrize("type", [2, 3])
@pytest.mark.parametrize("without", [[], ONE_CELL, THREE_CELLS])
@pytest.mark.parametrize("coding", ["sum", "helmert", "poly", "full"])
def test_types_2_and_3_ignore_coding_and_order(type, without, coding):
    data = trial(without=without)
    expected = bh.lm("y ~ x + a * b * c", data).anova(type)
    other = bh.lm(f'y ~ c * C(b, ref="w") * C(a, coding="{coding}") + x', data.iloc[::-1]).anova(type)
    plain = other.index.str.replace(r"C\((\w)[^)]*\)", r"\1", regex=True)
    other.index = [":".join(sorted(term.split(":"))) for term in plain]
    close(other.loc[expected.index], expected, 1e-7)


def test_covariates_are_held_at_zero_and_the_table_says_so():
    table = bh.lm("y ~ a * x", trial()).anova(3)
    # R: Anova(lm(y ~ a * x, d, contrasts=list(a=contr.sum)), type=3)[-1, 1]
    close(table.sum_sq, [8.2674153682, 165.51029384, 3.0364996299, 266.72745415])
    assert "x held at zero" in str(table)


def test_type_2_ignores_units_and_timestamps():
    data = trial()
    moved = data.assign(x=1.7e9 + 1e3 * data.x, z=1e-12 * data.z, y=1e12 * data.y)
    close(column("y ~ a * x + z", moved, 2, "statistic"), column("y ~ a * x + z", data, 2, "statistic"), 1e-7)


def test_robust_covariance_changes_the_tests_but_not_the_sums_of_squares():
    fit = bh.lm("y ~ x + a * b", trial())
    table = fit.robust("HC3").anova()
    # R: Anova(lm(y ~ x + a * b, d), white.adjust="hc3")$F[c(1, 4)]
    close(table.statistic[["x", "a:b"]], [103.4648482, 0.94019458829])
    # The hypothesis for a is that of its sum of squares: its columns, made orthogonal to x and b, explain nothing.
    x, y = fit.design_matrix(), trial().y.to_numpy()
    others, own = x[["Intercept", "x", "b[T.v]", "b[T.w]"]].to_numpy(), x[["a[T.q]", "a[T.r]"]].to_numpy()
    added = own - others @ np.linalg.lstsq(others, own)[0]
    scores = added * (fit.residuals / (1 - fit.influence().leverage)).to_numpy()[:, None]
    close(table.statistic["a"], y @ added @ np.linalg.solve(scores.T @ scores, added.T @ y) / 2)
    close(table.sum_sq, fit.anova().sum_sq)
    close(table.partial_eta_sq[:-1], table.sum_sq[:-1] / (table.sum_sq[:-1] + fit.rss))


def test_a_term_inside_another_has_no_degrees_of_freedom():
    data = trial()
    table = bh.lm("y ~ a + s", data.assign(s=data.a + data.b)).anova()
    assert table.df.tolist() == [0, 6, 141]
    assert np.isnan(table.p_value["a"])


def test_many_rows_and_levels_match_differences_of_fits(rng):
    n = 45_000
    data = pd.DataFrame({"g": rng.integers(0, 35, n).astype(str), "h": rng.choice(list("abc"), n)})
    data = data.assign(x=rng.normal(size=n), y=rng.normal(size=n)).query("g != '7' or h != 'b'")
    rss = {terms: bh.lm(f"y ~ {terms}", data).rss for terms in ("g * h + x", "g + h + x", "h + x", "g * h")}
    table = bh.lm("y ~ g * h + x", data).anova()
    assert table.df["g:h"] == 67
    expected = [rss["h + x"] - rss["g + h + x"], rss["g * h"] - rss["g * h + x"], rss["g + h + x"] - rss["g * h + x"]]
    close(table.sum_sq[["g", "x", "g:h"]], expected, atol=1e-8)


def test_unknown_type():
    with pytest.raises(bh.BetahatError, match="1, 2, 3"):
        bh.lm("y ~ a", trial()).anova(4)
