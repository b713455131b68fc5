"""The DataFrame that prints itself."""

import io
import pickle

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

from betahat.present.table import result_table


def estimates(labels=("a", "b", "c"), **caption):
    columns = {
        "estimate": [1234.5678, 0.25, np.nan],
        "se": [0.02, 0.5, np.nan],
        "df": [12.0] * 3,
        "statistic": [61728.39, np.nan, np.nan],
        "p_value": [1e-20, np.nan, np.nan],
        "lower": [1234.52, np.nan, np.nan],
        "upper": [1234.61, np.nan, np.nan],
        "estimable": [True, False, False],
    }
    return result_table(columns, pd.Index(labels, name="function"), "Estimates", level=0.9, **caption)


def test_an_estimate_table_states_its_method_and_its_gaps():
    lines = str(estimates(facts=["On the log scale"])).splitlines()
    assert lines[:3] == ["Estimates", "On the log scale", "t tests on 12 df, with 90% intervals"]
    assert lines[4].split() == ["function", "estimate", "se", "statistic", "p_value", "lower", "upper"]
    assert lines[5].split() == ["a", "1234.568", "0.02000", "61728.39", "1.0e-20", "1234.520", "1234.610"]
    assert lines[6].split() == ["b", "†", "0.2500", "0.5000"]
    assert lines[7].split() == ["c", "not", "estimable"]
    assert lines[9].startswith("† Not estimable on its own")


def test_rows_with_one_reason_share_a_note():
    assert "b, c: no rows here." in str(estimates(reasons={"b": "no rows here", "c": "no rows here"}))


def test_long_labels_and_many_columns_are_not_cut(rng):
    label = "a_long_name_" * 7
    text = str(estimates([label, "b", "c"]))
    assert label in text and "1.0e-20" in text
    wide = result_table({f"column_{j}": rng.normal(size=2) for j in range(30)}, [label, "short"], "Wide")
    assert all(name in str(wide) for name in wide)
    for printed in (text, str(wide)):
        assert max(map(len, printed.splitlines())) <= 100 and "..." not in printed


def test_a_long_table_prints_its_ends_and_the_rows_between_large_terms():
    columns, labels = {"value": np.arange(1001.0)}, [f"row{j}" for j in range(1001)]
    ends = str(result_table(columns, labels, "Long"))
    assert "row0 " in ends and "row1000 " in ends and "981 more rows" in ends
    folded = str(result_table(columns, labels, "Long", folds={"a": range(500), "b": range(501, 1001)}))
    assert "row500 " in folded and len(folded.splitlines()) < 30


def test_it_stays_a_data_frame():
    table = estimates()
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    assert (
        type(table[["se"]])
        is type(np.exp(table.drop(columns=["estimate", "lower", "upper", "statistic"])))
        is pd.DataFrame
    )
    assert_array_equal(pd.read_csv(io.StringIO(table.to_csv()))["se"], table["se"])
    table["note"] = ["<b>", "y", "z"]
    del table["se"]
    assert "<b>" in str(table) and "&lt;b&gt;" in table._repr_html_()
