"""Time a workload beside its peers on the same data, and check that the answers agree."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

SECONDS_EACH = float(os.environ.get("BENCH_SECONDS", 1.5))

R_SCRIPT = """
suppressMessages({{ {libraries} }})
input <- file("{folder}/data.bin", "rb")
d <- list()
{columns}
d <- as.data.frame(d)
se <- function(m) sqrt(diag(vcov(m)))
{setup}
job <- function() {{ {code} }}
clock <- function(times) {{
  start <- Sys.time()
  for (i in seq_len(times)) answer <<- job()
  as.numeric(Sys.time() - start, units = "secs") / times
}}
best <- clock(1)
if (best < 3) {{
  best <- min(best, clock(1))
  times <- max(1, floor(0.01 / best))
  for (i in seq_len(min(50, floor({seconds} / (best * times))))) best <- min(best, clock(times))
}}
writeBin(c(best, as.numeric(unlist(answer))), "{folder}/answer.bin")
"""


class Unavailable(Exception):
    """A peer that is not installed."""


@dataclass
class Timing:
    seconds: float
    answer: np.ndarray
    megabytes: float = float("nan")


def flat(answer):
    if isinstance(answer, (list, tuple)):
        return np.concatenate([flat(part) for part in answer] or [[]])
    return np.asarray(answer, float).ravel()


def best_time(job, seconds=SECONDS_EACH):
    """The best of several runs; a very short job is timed in batches."""

    def clock(times):
        start = time.perf_counter()
        for _ in range(times):
            answer = job()
        return (time.perf_counter() - start) / times, answer

    gc.collect()
    best, answer = clock(1)
    if best < 3:
        best = min(best, clock(1)[0])
        times = max(1, int(0.01 / best))
        for _ in range(min(50, int(seconds / (best * times)))):
            best = min(best, clock(times)[0])
    return best, answer


@dataclass
class Python:
    """`prepare` puts the data in the form that the call takes, and `read` takes the answer from its result, untimed."""

    call: Callable
    read: Callable = lambda result: result
    prepare: Callable = lambda data: data

    def time(self, data, memory=False):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                given = self.prepare(data)
                seconds, result = best_time(lambda: self.call(given))
                timing = Timing(seconds, flat(self.read(result)))
                if memory:
                    tracemalloc.start()
                    self.call(given)
                    timing.megabytes = tracemalloc.get_traced_memory()[1] / 1e6
                    tracemalloc.stop()
        except ImportError as error:
            raise Unavailable(str(error)) from error
        return timing


@dataclass
class R:
    """R code that sees the data frame `d`. Its value is the answer."""

    code: str
    libraries: str = ""
    setup: str = ""

    def time(self, data, memory=False):
        if not shutil.which("Rscript"):
            raise Unavailable("Rscript is not on the PATH")
        with tempfile.TemporaryDirectory() as folder:
            columns = []
            with open(f"{folder}/data.bin", "wb") as file:
                for name, column in data.items():
                    read = f'readBin(input, "double", {len(data)})'
                    if not pd.api.types.is_numeric_dtype(column):
                        column, read = column.astype("category").cat.codes.replace(-1, np.nan), f"factor({read})"
                    file.write(column.to_numpy(float).tobytes())
                    columns.append(f'd[["{name}"]] <- {read}')
            libraries = "; ".join(f"library({name})" for name in self.libraries.split())
            Path(folder, "job.R").write_text(
                R_SCRIPT.format(
                    libraries=libraries,
                    folder=Path(folder).as_posix(),
                    columns="\n".join(columns),
                    setup=self.setup,
                    code=self.code,
                    seconds=SECONDS_EACH,
                )
            )
            done = subprocess.run(["Rscript", f"{folder}/job.R"], capture_output=True, text=True)
            if done.returncode:
                raise (Unavailable if "no package called" in done.stderr else RuntimeError)(done.stderr.strip())
            seconds, *answer = np.fromfile(f"{folder}/answer.bin")
        return Timing(seconds, np.array(answer))


@dataclass
class Process:
    """A whole Python process. It finds the data's path in `sys.argv[1]`, and `read` parses its output."""

    arguments: list[str]
    read: Callable = lambda output: [float(word) for word in output.splitlines()[-1].split()]
    needs: str = "betahat"

    def time(self, path, memory=False):
        if subprocess.run([sys.executable, "-c", f"import {self.needs}"], capture_output=True).returncode:
            raise Unavailable(f"{self.needs} is not installed")
        # A small parent of its own, since a child's peak memory starts from that of the process it was forked from.
        launcher = (
            "import resource, subprocess, sys, time; start = time.perf_counter();"
            "subprocess.run(sys.argv[1:], check=True);"
            "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss;"
            "print(time.perf_counter() - start, peak, file=sys.stderr)"
        )
        command = [sys.executable, "-c", launcher, sys.executable, *self.arguments, str(path)]
        # An installed package has its bytecode, so the first run may write it.
        runs, variables = [], {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        while len(runs) < 2 or (len(runs) < 7 and sum(seconds for seconds, _ in runs) < 6):
            done = subprocess.run(command, capture_output=True, text=True, check=True, env=variables)
            runs.append(tuple(map(float, done.stderr.split()[-2:])))
        unit = 1e6 if sys.platform == "darwin" else 1e3
        return Timing(min(runs)[0], flat(self.read(done.stdout)), max(peak for _, peak in runs) / unit)


@dataclass
class Workload:
    name: str
    goal: float
    """The fastest peer's time over betahat's that is aimed at."""
    data: Callable
    ours: Python | Process
    peers: dict = field(default_factory=dict)
    tolerance: float = 1e-7
    allowance: float = 0.0
    """The seconds by which betahat may take longer than the goal implies."""

    def run(self, with_peers=True):
        """One row of results."""
        with tempfile.TemporaryDirectory() as folder:
            data = self.data(np.random.default_rng(1), Path(folder))
            ours = self.ours.time(data, memory=True)
            timings = {}
            for name, peer in self.peers.items() if with_peers else ():
                try:
                    timings[name] = peer.time(data)
                except Unavailable as reason:
                    print(f"  {self.name}: skipped {name} ({reason})", file=sys.stderr)
        fastest = min(timings, key=lambda name: timings[name].seconds, default=None)
        return {
            "workload": self.name,
            "seconds": ours.seconds,
            "megabytes": ours.megabytes,
            "peer": fastest,
            "peer_seconds": timings[fastest].seconds if fastest else float("nan"),
            "goal": self.goal,
            "missed": bool(fastest) and ours.seconds > timings[fastest].seconds / self.goal + self.allowance,
            "disagree": [name for name, timing in timings.items() if not self.agrees(ours.answer, timing.answer)],
        }

    def agrees(self, ours, theirs):
        if ours.shape != theirs.shape:
            return False
        floor = self.tolerance * np.nanmedian(np.abs(theirs)) if theirs.size else 0
        return np.allclose(ours, theirs, rtol=self.tolerance, atol=floor, equal_nan=True)
