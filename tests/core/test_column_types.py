"""Typed values stay typed: identifiers keep their digits, float32 codes their spelling, and levels their order."""

import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import betahat as bh

SMALL = [None if row == 4 else row % 6 for row in range(48)]
Y = np.cos(np.arange(48.0))


def shifted(by):
    return [None if key is None else by + key for key in SMALL]


LONG = {
    "pandas": lambda: pd.array(shifted(2**63), "UInt64"),
    "arrow": lambda: pa.array(shifted(-(2**62))),
    "ArrowDtype": lambda: pd.array(shifted(2**53), "int64[pyarrow]"),
    "arrow decimal": lambda: pa.array(shifted(10**25), pa.decimal128(30)),
    "polars": lambda: pl.Series(shifted(2**60)),
    "polars 128": lambda: pl.Series(shifted(2**100), dtype=pl.UInt128),
    "list": lambda: shifted(10**30),
    "decimals": lambda: [key if key is None else Decimal(key) for key in shifted(10**18)],
    "masked": lambda: np.ma.array([key or 0 for key in shifted(2**60)], mask=[key is None for key in SMALL]),
}


@pytest.mark.parametrize("kind", LONG)
def test_long_identifiers_with_gaps_stay_apart(kind):
    data, small = {"k": LONG[kind](), "y": Y}, {"k": SMALL, "y": Y}
    fit = pickle.loads(pickle.dumps(bh.lm("y ~ C(k)", data)))
    assert_allclose(fit.residuals, bh.lm("y ~ C(k)", small).residuals)
    assert len(bh.lm("y ~ 1", data, by="k")) == 6
    assert bh.lm("y ~ k", data).coef.index.tolist() == ["Intercept", "k"]


def test_long_identifiers_stay_apart_where_only_some_files_have_gaps(tmp_path):
    table = pl.DataFrame({"k": shifted(2**60), "y": Y})
    table[:20].write_parquet(tmp_path / "0.parquet"), table[20:].write_parquet(tmp_path / "1.parquet")
    assert bh.lm("y ~ C(k)", tmp_path).rank == 6


def test_float32_codes_are_compared_as_written():
    data = {"dose": np.float32([0.1, 0.2, 0.3] * 16), "y": Y}
    fit = bh.lm("y ~ C(dose, ref=0.2)", data)
    assert fit.predict({"dose": 0.3}).iloc[0] == pytest.approx(Y[2::3].mean())
    for condition in ("dose == 0.1", "dose <= 0.1", "dose %in% c(0.1)"):
        assert bh.lm(f"y ~ I({condition})", data).coef.sum() == pytest.approx(Y[::3].mean())


@pytest.mark.parametrize("model", [bh.lm, bh.rq])
@pytest.mark.parametrize("ordered", [False, True])
def test_declared_order_survives_arrow_and_dask(model, ordered, tmp_path):
    frame = pd.DataFrame(
        {"g": pd.Categorical(["mid", "low", "high"] * 15, ["mid", "low", "high"], ordered), "y": Y[:45]}
    )
    frame[:20].to_parquet(tmp_path / "0.parquet"), frame[20:].to_parquet(tmp_path / "1.parquet")
    table = pa.Table.from_pandas(frame)
    for data in (
        table,
        pa.concat_tables([table[:7], table[7:]]),
        table.to_pandas(types_mapper=pd.ArrowDtype),
        dd.read_parquet(tmp_path),
    ):
        assert model("y ~ g", data).coef.index.tolist() == ["Intercept", "g[T.low]", "g[T.high]"]


def test_an_order_of_first_appearance_is_not_declared():
    words = ["c", "b", "c", "b", "a", None] * 8
    by_dask = dd.from_pandas(pd.DataFrame({"g": words, "y": Y}), 16).astype({"g": "category"})
    for data in (pa.table({"g": pa.array(words).dictionary_encode(), "y": Y}), by_dask):
        for model in (bh.lm, bh.ridge):
            assert model("y ~ g", data).coef.index.tolist() == ["Intercept", "g[T.b]", "g[T.c]"]


def test_a_stored_index_is_no_predictor():
    table = pa.Table.from_pandas(pd.DataFrame({"x": Y**2, "y": Y}).sample(frac=1, random_state=0))
    for data in (table, pl.from_arrow(table), pl.from_arrow(table).lazy()):
        assert bh.lm("y ~ .", data).terms == ["x"]


@pytest.mark.parametrize(
    "levels",
    [pd.period_range("2020Q1", periods=3, freq="Q"), pd.date_range("2020", periods=3), pd.interval_range(0, 3)],
)
@pytest.mark.parametrize("as_factor", [False, True])
def test_periods_and_intervals_can_be_predicted_at(levels, as_factor):
    values = levels[np.arange(48) % 3]
    frame = pd.DataFrame({"g": pd.Categorical(values) if as_factor else values, "y": Y})
    fit = bh.lm("y ~ g", frame)
    for new in (frame.iloc[1], {"g": levels[1]}, {"g": [levels[1]]}, pd.DataFrame({"g": levels[1:2]})):
        assert fit.predict(new).iloc[0] == pytest.approx(fit.fitted[1])
