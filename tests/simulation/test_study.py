import subprocess
import sys

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh

KILLED = """
import itertools, os, signal, sys
import betahat as bh

calls = itertools.count()

def generate(rng, n):
    if next(calls) == 70:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    return rng.normal(size=n)

estimators = {"mean": lambda x: {"mu": (x.mean(), x.std(ddof=1) / len(x) ** 0.5)}}
bh.study(generate, estimators, truth={"mu": 0}, grid={"n": [5, 20]}, reps=50, seed=1, checkpoint=sys.argv[1])
"""


def means(**options):
    usual = {
        "generate": lambda rng, n: rng.normal(size=n),
        "estimators": {"mean": lambda x: {"mu": (x.mean(), x.std(ddof=1) / len(x) ** 0.5)}},
        "truth": {"mu": 0},
        "grid": {"n": [5, 20]},
        "reps": 50,
        "seed": 1,
    }
    return bh.study(**usual | options)


def test_table_follows_from_the_draws():
    study = means(reps=400)
    estimates, se = study.draws.mu.unstack("rep"), study.draws_se.mu.unstack("rep")
    covered = (estimates.abs() <= 1.959963984540054 * se).mean(axis=1)
    expected = {
        "bias": estimates.mean(axis=1),
        "bias_mcse": estimates.sem(axis=1),
        "sd": estimates.std(axis=1),
        "mean_se": se.mean(axis=1),
        "coverage": covered,
        "coverage_mcse": (covered * (1 - covered) / 400) ** 0.5,
        "rejection": 1 - covered,
    }
    assert_allclose(study.table()[list(expected)].T, list(expected.values()))
    assert_allclose(study.table().sd, np.array([5, 20]) ** -0.5, rtol=0.1)
    assert_allclose(study.losses().distance, estimates.abs().mean(axis=1))


@pytest.mark.parametrize(
    "truth",
    [lambda b: {"x": b}, lambda **cell: {"x": cell["b"]}, lambda cell: {"x": cell["b"]}, lambda sd, b: {"x": b}],
)
def test_fits_over_a_grid_with_a_truth_that_follows_it(truth):
    def generate(rng, b, sd):
        return {"x": np.arange(9.0), "y": b * np.arange(9) + sd * rng.normal(size=9)}

    grid = {"b": [1, 5], "sd": [0.01, 0.1]}
    table = bh.study(generate, {"lm": lambda d: bh.lm("y ~ x", d)}, truth=truth, grid=grid, reps=20, seed=1).table()
    assert table[["b", "grid_sd", "truth"]].to_numpy().tolist() == [
        [1, 0.01, 1],
        [1, 0.1, 1],
        [5, 0.01, 5],
        [5, 0.1, 5],
    ]
    assert (table.rmse < table.grid_sd).all()
    assert (table.rejection == 1).all()


def test_failures_are_counted_and_shown():
    def fragile(x):
        if x[0] > 1:
            raise ArithmeticError("too large")
        return {"mu": x[0] if x[0] > -1 else np.nan}

    with pytest.warns(bh.BetahatWarning, match="failed"):
        study = means(estimators={"first": lambda x: {"mu": x[0]}, "fragile": fragile}, grid={"n": [3]})
    first = study.draws.mu[3, "first"]
    expected = {"ArithmeticError: too large": (first > 1).sum(), "no finite estimate of mu": (first <= -1).sum()}
    assert dict(zip(study.failures.reason, study.failures["count"], strict=True)) == expected
    assert list(study.table().failures) == [0, sum(expected.values())]
    assert_allclose(study.table()["mean"][1], first[first.abs() < 1].mean())
    assert "too large" in str(study)


def test_an_estimator_cannot_spoil_the_data():
    shared = np.ones(3)

    def vandal(x):
        x += 1
        return x[0]

    study = means(generate=lambda rng, n: shared, estimators={"a": vandal, "b": vandal})
    assert (study.draws.mu == 2).all()


def test_integrated_squared_error():
    estimators = {"line": lambda slope: lambda t: np.sin(t) + slope * t, "scalar": lambda _: lambda t: float(t > 1)}
    study = bh.study(lambda rng: rng.choice([-1, 1]), estimators, truth={"f": np.sin}, reps=5, seed=1)
    step = 1 - np.sin(4) / 4 + 1 - 2 * (np.cos(1) - np.cos(2))
    assert_allclose(study.losses(over=(0, 2)).ise, [8 / 3, step])
    assert "losses(over=" in str(study)
    with pytest.raises(bh.BetahatError, match="range"):
        study.losses()


def test_results_do_not_depend_on_the_workers():
    assert means(jobs=2).draws.equals(means(jobs=1).draws)


def test_runs_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "dashboard_address": None}
    with distributed.Client(**options), joblib.parallel_config(backend="dask"):
        remote = means()
        assert (
            means(generate=lambda rng, n: np.full(2, len(distributed.get_worker().address)), reps=2)
            .table()["mean"]
            .all()
        )
    assert remote.draws.equals(means().draws)


def test_resumes_after_a_kill_with_nothing_lost(tmp_path):
    path, calls = tmp_path / "study.jsonl", []
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode not in (0, 1)
    with path.open("ab") as file:
        file.write(b'[[1, 20, [{"mu": [0.1')
    resumed = means(generate=lambda rng, n: calls.append(n) or rng.normal(size=n), checkpoint=path)
    assert len(calls) == 30 + 4  # those left, and two of each cell that prove it is the same study
    assert resumed.table().equals(means().table())
    assert means(checkpoint=path).draws.equals(resumed.draws)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"reps": 51},
        {"truth": {"mu": 1}},
        {"grid": {"n": [5, 21]}},
        {"generate": lambda rng, n: rng.standard_t(5, size=n)},
        {"estimators": {"mean": lambda x: {"mu": np.median(x)}}},
    ],
)
def test_a_checkpoint_of_another_study_is_refused_and_left_alone(tmp_path, change):
    path = tmp_path / "study.jsonl"
    means(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(bh.BetahatError, match="different study"):
        means(checkpoint=path, **change)
    assert path.read_bytes() == before


def test_another_kind_of_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(bh.BetahatError, match="not a checkpoint"):
        means(checkpoint=path)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(("kind", "column"), [(None, "coverage"), ("power", "rejection"), ("rmse", "rmse")])
def test_plots_over_the_grid(kind, column):
    study = means()
    figure = study.plot(kind)
    plt.close(figure)
    assert_allclose(figure.axes[0].lines[0].get_xydata(), study.table()[["n", column]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimators": [np.mean]}, "by name"),
        ({"truth": 0}, "truth must map"),
        ({"truth": {"nu": 0}}, "none of the parameters"),
        ({"grid": {"n": []}}, "some values"),
        ({"grid": {"size": [3]}}, "Match it to the grid"),
        ({"jobs": 0}, "workers"),
        ({"seed": None, "checkpoint": "unused"}, "Give a seed"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        means(**options)
