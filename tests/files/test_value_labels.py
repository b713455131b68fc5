"""Value labels: a factor's levels, a scale's points, and codes for missing answers."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.data.files.labels import missing_codes

SCALE = {1: "poor", 2: "fair", 3: "good", 4: "very good", 5: "excellent"}


@pytest.fixture
def table(rng):
    return pd.DataFrame({"s": rng.permutation(np.arange(60) % 5 + 1.0), "y": rng.normal(size=60)})


@pytest.fixture
def write(tmp_path):
    def write(table, **labels):
        pyreadstat.write_dta(table, tmp_path / "data.dta", variable_value_labels=labels)
        return tmp_path / "data.dta"

    return write


@pytest.mark.parametrize(
    "model",
    [
        lambda d: bh.lm("s ~ y", d),
        lambda d: bh.lm("y ~ s + I(s^2)", d),
        lambda d: bh.lm("y ~ I(s)", d),
        lambda d: bh.lm("y ~ as.numeric(s)", d),
        lambda d: bh.lm("y ~ poly(s, 2)", d),
        lambda d: bh.lm("y ~ I(s >= 4) + I(s %in% c(1, 5))", d),
        lambda d: bh.lm("y ~ 1", d, weights="s"),
        lambda d: bh.glm("s ~ y", d, family="poisson"),
        lambda d: bh.nls("y ~ a + b * s", d, start={"a": 0, "b": 1}),
    ],
)
@pytest.mark.parametrize("small_bytes", [0, 2**25])
def test_a_labelled_scale_is_its_numbers_where_numbers_are_needed(model, small_bytes, table, write, monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", small_bytes)
    path = write(table, s=SCALE)
    fit, expected = model(path), model(table)
    assert_allclose(fit.coef, expected.coef)
    assert_allclose(fit.predict(path), expected.fitted)


def test_a_labelled_factor_saves_and_predicts(table, write, tmp_path):
    fit = bh.lm("y ~ s", path := write(table, s=SCALE))
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(path), fit.fitted)
    assert fit.predict({"s": "good"}).iloc[0] == pytest.approx(table.y[table.s == 3].mean())
    assert bh.lm("y ~ s", bh.read(path, labels=False)).rank == 2


def test_codes_that_share_a_name_stay_apart(table, write):
    fit = bh.lm("y ~ 0 + s", write(table, s={1: "other", 2: "5", 3: "north", 4: "other"}))
    assert list(fit.coef.index) == ["s[other (1)]", "s[5]", "s[north]", "s[other (4)]", "s[5 (5)]"]


@pytest.mark.parametrize("formula", ["s ~ y", "y ~ log(s)"])
@pytest.mark.parametrize("labels", [{77: "no idea"}, {**SCALE, 77: "no idea"}])
def test_a_far_code_is_never_fitted(formula, labels, table, write):
    path = write(table.assign(s=table.s.where(table.index != 50, 77)), s=labels)
    with pytest.raises(bh.DataError, match=r"code 77, labelled 'no idea'.*missing=\{'s': \['77'\]\}"):
        bh.lm(formula, path)
    for missing in ({"s": 77}, "no idea"):
        assert_allclose(bh.lm(formula, bh.read(path, missing=missing)).coef, bh.lm(formula, table.drop(50)).coef)


def test_a_far_code_is_found_in_any_batch(table, write, monkeypatch):
    monkeypatch.setattr("betahat.data.streaming._BATCH_VALUES", 1)
    monkeypatch.setattr("betahat.data.streaming._LEAST_BATCH_ROWS", 20)
    path = write(table.assign(s=table.s.where(table.index != 50, -9)), s={-9: "left"})
    with pytest.raises(bh.DataError, match="code -9"), pytest.warns(bh.BetahatWarning):
        bh.lm("y ~ s", path)


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "expected"),
    [
        ([1, 2, 3, 4, 5, 8, 9], [], [8, 9]),
        ([-2, -1, 1, 2, 3], [], [-2, -1]),
        ([1, 2, 9], [], [9]),
        ([0, 10, 98, 99], range(1, 10), [98, 99]),
        ([-1], range(0, 9000, 50), [-1]),
        ([999], [12, 340, 870], [999]),
        ([-2, -1, 0, 1, 2], [], []),
        (range(1, 11), [], []),
        ([1, 10], [4, 5, 6, 7], []),
        ([0, 89], range(18, 89), []),
        ([0, 50, 100], [15, 30, 40, 60, 85], []),
    ],
)
def test_which_codes_are_far(labelled, unlabelled, expected):
    assert missing_codes(dict.fromkeys(labelled, "a label"), [*labelled, *unlabelled]) == expected


def test_a_code_next_to_the_scale_is_known_by_its_label():
    assert missing_codes({**SCALE, 6: "Don't know"}, [1, 2, 6]) == [6]
