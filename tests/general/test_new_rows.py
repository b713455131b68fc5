import pandas as pd
import pytest
from general.general_data import close, trial

import betahat as bh

NEW = pd.DataFrame({"x": [1.0, 9.0], "a": ["r", "p"], "z": [0.0, 1.0], "w": [2.0, 3.0]}, index=["first", "second"])


def test_intervals_match_r():
    fit = bh.lm("y ~ poly(x, 2) + a + offset(z)", trial(), weights="w")
    table = fit.predict(NEW, "prediction", 0.9)
    assert table.index.equals(NEW.index)
    # R: m <- lm(y ~ poly(x, 2) + a + offset(z), d, weights=w); new <- data.frame(x=c(1, 9), a=c("r", "p"), z=0:1);
    #    predict(m, new, interval="prediction", level=0.9, weights=2:3)[, 2]
    close(table.lower, [3.7872085804, 6.2543775432])
    # R: predict(m, new, interval="confidence")[, 3]
    close(fit.predict(NEW, "confidence").upper, [7.1925242137, 20.927339547])
    close(fit.predict(NEW.drop(columns="w"), "prediction", 0.9, weights=[2, 3]), table)
    with pytest.raises(bh.DataError, match="weights"):
        fit.predict(NEW.drop(columns="w"), "prediction")


@pytest.mark.parametrize("new", [{"x": 9, "a": "p"}, [{"x": 9, "a": "p"}], NEW.iloc[1], NEW[1:]])
def test_one_row_in_many_forms(new):
    fit = bh.lm("y ~ x + a", trial())
    close(fit.predict(new), [fit.coef["Intercept"] + 9 * fit.coef["x"]])


def test_incomplete_and_undetermined_rows_are_nan():
    data = trial(without=["a == 'q' and b == 'v'"])
    new = {"a": ["q", "q", None], "b": ["u", "v", "u"]}
    table = bh.lm("y ~ a * b", data).predict(new, "prediction")
    close(table.estimate[0], data.query("a == 'q' and b == 'u'").y.mean())
    assert table[1:].isna().all(axis=None)


@pytest.mark.parametrize(("new", "message"), [({"x": 1, "a": "k"}, "has not seen"), ({"x": 1}, "no column 'a'")])
def test_bad_rows(new, message):
    with pytest.raises(bh.DataError, match=message):
        bh.lm("y ~ x + a", trial()).predict(new)


def test_many_rows_with_coded_factors_match_the_dense_formula(rng):
    n = 40_000
    data = pd.DataFrame({"g": rng.integers(0, 60, n).astype(str), "x": rng.normal(size=n), "y": rng.normal(size=n)})
    fit = bh.lm("y ~ x + g", data)
    x = fit.design_matrix().to_numpy()
    for each in fit, fit.robust():
        table = each.predict(data, "confidence")
        close(table.estimate, x @ fit.coef, atol=1e-13)
        close(table.se**2, (x @ each.vcov.to_numpy() * x).sum(axis=1))
