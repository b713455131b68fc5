"""A frame, files, a LazyFrame and a Dask DataFrame give one answer, however the rows are split."""

import itertools
import pickle
import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import betahat as bh
from betahat.data.files.delimited import DelimitedFile

SIZE = 240


@pytest.fixture(autouse=True)
def stream_everything(monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", 0)
    with dask.config.set(scheduler="synchronous"):
        yield


def make_table(seed, size=SIZE):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": np.sort(rng.normal(50, 3, size)), "z": rng.integers(0, 40, size) / 4})
    # The reference level comes last, and the clusters straddle any split.
    table["g"] = np.where(np.arange(size) > 0.9 * size, "a", rng.choice(["d", "b", "c"], size))
    table["h"], table["firm"] = rng.choice(["u", "v"], size), rng.integers(0, 15, size)
    table["w"] = rng.integers(0, 4, size)
    table["y"] = np.exp(0.05 * table.x + 0.3 * (table.g == "b") + rng.normal(0, 0.3, size))
    table["won"] = (rng.random(size) < 0.4).astype(int)
    for name in ("z", "g", "y"):
        table.loc[rng.choice(size, 6), name] = None
    table.loc[:2, ["z", "h"]] = None
    return table


def as_files(parts, folder, suffix):
    paths = [folder / f"{place}.{suffix}" for place in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        part.to_csv(path, index=False) if suffix == "csv" else part.to_parquet(path, index=False)
    return paths


SOURCES = {
    "csv": lambda parts, folder: as_files(parts, folder, "csv"),
    "parquet": lambda parts, folder: as_files(parts, folder, "parquet"),
    "lazy": lambda parts, folder: pl.concat([pl.from_pandas(part).lazy() for part in parts]),
    "dask": lambda parts, folder: dd.from_map(lambda part: part, parts, meta=parts[0][:0]),
}


def results(data):
    fit = bh.lm("y ~ x + g * h + z", data, weights="w")
    curved = bh.lm("log(y) ~ scale(z) + poly(x, 3) + g", data)
    spline = bh.lm("y ~ bs(x, df=5) + ns(z, df=3) + C(firm)", data)
    logit = bh.glm("won ~ x + g", data, family="binomial")
    boxcox = bh.boxcox("y ~ x + g", data)
    yield from (fit.table(), curved.table(), spline.table(), logit.table(), logit.anova())
    yield from (fit.robust(kind).table() for kind in ("HC3", "HAC"))
    yield from (fit.robust(kind, cluster="firm").table() for kind in ("CR1", "CR2"))
    yield fit.robust(cluster=["firm", "g"]).se.to_frame()
    yield fit.robust(cluster=np.arange(SIZE) % 11).table()
    yield from (fit.anova(3), fit.means("g", weights="proportional").pairs(), curved.residuals.to_frame())
    yield curved.predict(data, interval="prediction")
    yield bh.select("y ~ x + z + g + h", data).table()
    yield pd.DataFrame([boxcox.test(1).statistic])  # rounding leaves the flat maximum's place only half its digits
    yield from (bh.lm("y ~ x", data, by="h").table(), pd.DataFrame([bh.rq("y ~ x + g", data).objective]))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=3)
@example(seed=0, cuts=[0, 1, 3, 3, 239, 240])
@given(seed=st.integers(1, 1000), cuts=st.lists(st.integers(0, SIZE), max_size=9))
def test_any_split_gives_the_frames_results(source, seed, cuts, tmp_path_factory):
    table = make_table(seed)
    parts = [table[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), SIZE])]
    data = SOURCES[source](parts, tmp_path_factory.mktemp("parts"))
    for found, expected in zip(results(data), results(table), strict=True):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-7, atol=1e-10, check_index_type=False)


def test_a_plain_fit_parses_the_file_once_and_only_its_columns(tmp_path, monkeypatch):
    make_table(0, 5000).to_csv(path := tmp_path / "data.csv", index=False)
    passes, batches = [], DelimitedFile.batches
    monkeypatch.setattr(DelimitedFile, "batches", lambda file, names: passes.append(set(names)) or batches(file, names))
    for small_bytes in (0, 2**25):
        monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", small_bytes)
        fit = bh.lm("y ~ x + g", path, weights="w")
        assert "g[T.b]" in repr(fit) and len(fit.anova()) == 3
    assert passes == [{"y", "x", "g", "w"}] * 2


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 2**16)
    header, body = make_table(0, 10_000).to_csv(index=False).split("\n", 1)
    peaks = []
    for copies in (1, 2, 20):
        (path := tmp_path / f"{copies}.csv").write_text(f"{header}\n{body * copies}")
        tracemalloc.start()
        bh.lm("y ~ x + g", path).robust()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("small_bytes", [0, 2**25])
def test_a_file_that_changed_between_passes_is_an_error(small_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", small_bytes)
    make_table(0).to_csv(path := tmp_path / "data.csv", index=False)
    fit = bh.lm("y ~ x", path)
    make_table(1).to_csv(path, index=False)
    with pytest.raises(bh.DataError, match=r"data\.csv has changed"):
        fit.robust()


@pytest.mark.parametrize("source", SOURCES)
def test_what_needs_all_rows_refuses_with_the_size(source, tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.runtime.memory.memory_limit", lambda: 1000)
    monkeypatch.setattr("betahat.runtime.memory._ALWAYS_FITS", 0)
    with pytest.raises(bh.DataError, match="about 240 rows of 2 columns"):
        bh.rq("y ~ x", SOURCES[source]([make_table(0)], tmp_path))


@pytest.mark.parametrize("source", SOURCES)
def test_faults_are_found_in_any_batch(source, tmp_path):
    table = make_table(0)
    table.loc[200, "x"] = np.inf
    data = SOURCES[source]([table[:100], table[100:]], tmp_path)
    with pytest.raises(bh.DataError, match=r"'x' is infinite in row 200"):
        bh.lm("won ~ x", data)
    with pytest.raises(bh.DataError, match="150 values, and the data have 240 rows"):
        bh.lm("y ~ z", data, weights=np.ones(150))
    with pytest.raises(bh.DataError, match="no usable rows"):
        bh.lm("y ~ x + g", SOURCES[source]([table[:0]], tmp_path))


@pytest.mark.parametrize("source", ["csv", "parquet", "lazy"])
def test_a_streamed_fit_pickles(source, tmp_path):
    fit = bh.lm("y ~ x + g", SOURCES[source]([make_table(0)], tmp_path))
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(fit)).residuals, fit.residuals)


def test_files_that_disagree_on_a_columns_type_are_an_error(tmp_path):
    table = make_table(0)
    with pytest.raises(bh.DataError, match="'firm' holds numbers in some files and text in others, from row 100"):
        bh.lm("y ~ C(firm)", as_files([table[:100], table[100:].astype({"firm": str})], tmp_path, "parquet"))


def test_a_failing_query_is_a_data_error():
    with pytest.raises(bh.DataError, match="query failed"):
        bh.lm("y ~ x", pl.LazyFrame({"x": ["1", "a"], "y": [1, 2]}).cast(pl.Float64))
