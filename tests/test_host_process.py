"""Using betahat leaves the process as it was, and forks, signals and full disks leave no hang or stray file."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import betahat as bh
from betahat.runtime.threads import entry_point, in_threads

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and resource limits")


def run(script, folder):
    """Without bytecode, which a limit on the size of files would leave cut short in the cache."""
    start = "import numpy as np, betahat as bh; d = {'x': np.arange(9.0), 'y': np.arange(9.0) ** 2}\n"
    return subprocess.run(
        [sys.executable, "-B", "-c", start + script], cwd=folder, capture_output=True, text=True, timeout=120
    )


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture
def frame(rng):
    return pd.DataFrame({"x": rng.normal(size=100_000), "y": rng.normal(size=100_000)})


def test_blas_and_threads_are_as_before_after_any_call(frame):
    bh.lm("y ~ x", parts := dd.from_pandas(frame, 8))
    with threadpool_limits(2, "blas"):
        before = threading.active_count(), signal.getsignal(signal.SIGTERM), blas_threads()
        for data in (frame, parts, parts):
            bh.lm("y ~ x", data).robust("HC1")
            assert blas_threads() == before[2]
        with pytest.raises(bh.DataError):
            bh.lm("y ~ log(x)", frame)
        assert (threading.active_count(), signal.getsignal(signal.SIGTERM), blas_threads()) == before


def test_the_thread_that_limited_blas_restores_it_though_another_finishes_last():
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()
    before, seen = blas_threads(), []

    def first():
        entry_point(lambda: (seen.append(blas_threads()), first_in.set(), second_in.wait(9)))()
        first_out.set()

    def second():
        first_in.wait(9)
        entry_point(lambda: (second_in.set(), first_out.wait(9)))()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: job(), [first, second]))
        assert (seen, blas_threads()) == ([{1}], before)


def test_the_first_error_in_row_order_is_raised():
    with threadpool_limits(2, "blas"), pytest.raises(KeyError, match="3"):
        in_threads(lambda item: {0: 0, 1: 1, 2: 2}[item], range(50))


def test_running_out_of_memory_is_a_data_error(frame, monkeypatch):
    monkeypatch.setattr("betahat.design.reader.Reader.read", lambda *_: np.empty(2**58))
    with pytest.raises(bh.DataError, match=r"not enough memory for lm\(\)"):
        bh.lm("y ~ x", frame)


@posix
def test_a_forked_worker_reads_what_its_parent_can(frame, tmp_path):
    frame = frame[:3000].assign(g=["a", "b", "c"] * 1000)
    frame.to_csv(tmp_path / "d.csv", index=False), frame.to_parquet(tmp_path / "d.parquet")
    done = run(
        """
import multiprocessing, polars as pl, pyarrow.parquet
sources = ["d.csv", "d.parquet", pl.scan_csv("d.csv"), pl.read_csv("d.csv"), pyarrow.parquet.read_table("d.parquet")]
inherited = bh.lm("y ~ x", "d.csv")
def answers():
    try: bh.lm("y ~ x", bh.read("d.csv", text="absent"))
    except bh.DataError as error: message = str(error)
    fits = [*(bh.lm("y ~ x + g", data) for data in sources), inherited.robust(cluster="g")]
    return [fit.se.tolist() for fit in fits], message, str(bh.read("d.csv"))
bh.lm("y ~ x + g", "d.parquet")
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(answers).get(60) == answers()
""",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr


@posix
def test_a_full_disk_is_explained_and_loses_nothing(tmp_path):
    done = run(
        """
import os, resource, signal
fit = bh.lm("y ~ poly(x, 5)", d)
means = {"m": lambda x: {"mu": x.mean()}}
study = lambda **options: bh.study(lambda rng: rng.normal(size=5), means, truth={"mu": 0}, reps=200, seed=1, **options)
open("fit.json", "w").write("old")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
report = bh.report([fit] * 9)
reports = [lambda suffix=suffix: report.save(f"t.{suffix}") for suffix in ("html", "xlsx", "docx")]
for write in (lambda: fit.save("fit.json"), lambda: study(checkpoint="c.jsonl"), *reports):
    try: write()
    except bh.BetahatError as error: print("space" in str(error))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print(open("fit.json").read(), sorted(os.listdir()), study(checkpoint="c.jsonl").table().equals(study().table()))
""",
        tmp_path,
    )
    assert done.stdout.splitlines() == ["True"] * 5 + ["old ['c.jsonl', 'fit.json'] True"], done.stderr


@posix
def test_a_terminated_writer_leaves_nothing(tmp_path):
    done = run(
        """
import os, signal
from betahat.data.writing import atomic_write
with atomic_write("a.csv"), atomic_write("b.csv") as file:
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGTERM)
""",
        tmp_path,
    )
    assert (done.returncode, os.listdir(tmp_path)) == (-signal.SIGTERM, [])
