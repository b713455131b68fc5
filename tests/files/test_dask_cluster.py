"""A real cluster of worker processes on this machine's loopback interface."""

import os
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import betahat as bh
from betahat.data import dask as cluster

FORMULA = "y ~ x + g"


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=3, threads_per_worker=1, **settings) as workers, Client(workers) as client:
        yield client


def make_table(size):
    rng = np.random.default_rng(size)
    table = pd.DataFrame({"x": rng.normal(size=size), "g": np.sort(rng.choice(list("abcd"), size))[::-1]})
    return table.assign(y=table.x + rng.normal(size=size), won=rng.random(size) < 0.3, firm=rng.integers(0, 20, size))


def results(data):
    fit = bh.lm(FORMULA, data)
    yield from (fit.table(), fit.robust(cluster="firm").table(), fit.means("g").table())
    yield bh.glm("won ~ scale(x) + g", data, family="binomial").table()


def test_a_cluster_gives_the_frames_results(client, tmp_path):
    table = make_table(6000)
    for place in range(12):
        table[500 * place : 500 * (place + 1)].to_parquet(tmp_path / f"{place:02}.parquet")
    for found, expected in zip(results(dd.read_parquet(tmp_path)), results(table), strict=True):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-8)


def test_an_error_on_a_worker_reaches_the_caller(client):
    table = make_table(100)
    table.loc[70, "x"] = np.inf
    with pytest.raises(bh.DataError, match="'x' is infinite in row 70"):
        bh.lm(FORMULA, dd.from_pandas(table, npartitions=3).persist())


def test_a_worker_that_dies_mid_fit_changes_nothing(client, tmp_path):
    table, mark = make_table(6000), str(tmp_path / "died")

    def die_once(part):
        if 4000 in part.index and not os.path.exists(mark):
            open(mark, "w").close()
            os._exit(1)
        return part

    before = set(client.run(os.getpid).values())
    fit = bh.lm(FORMULA, dd.from_pandas(table, npartitions=12).map_partitions(die_once, meta=table[:0]))
    assert len(before - set(client.run(os.getpid, on_error="ignore").values())) == 1
    pd.testing.assert_frame_equal(fit.table(), bh.lm(FORMULA, table).table(), rtol=1e-10)


def test_what_leaves_a_partition_does_not_grow_with_its_rows(monkeypatch):
    sizes, reduce_partition = {}, cluster._reduce_partition

    def measured(*arguments):
        result = reduce_partition(*arguments)
        sizes.setdefault(len(arguments[-1]), []).append(len(pickle.dumps(result)) + len(arguments[0]))
        return result

    monkeypatch.setattr(cluster, "_reduce_partition", measured)
    with cluster.dask.config.set(scheduler="synchronous"):
        for size in (2000, 200_000):
            assert len(list(results(dd.from_pandas(make_table(size), npartitions=2)))) == 4
    assert max(sizes[100_000]) < 1.1 * max(sizes[1000]) < 40_000
