"""Work on wide rows is cut to a bounded number of bytes, and what cannot fit is refused before it starts."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.linalg.bordered import to_dense


@pytest.fixture
def fit(rng):
    size = 60_000
    data = {"x": rng.normal(size=size), "y": rng.normal(size=size), "g": np.arange(size) % 600}
    return bh.lm("y ~ x + C(g)", data)


@pytest.mark.parametrize("method", ["design_matrix", "dfbetas"])
def test_a_result_beyond_memory_is_refused_with_its_size(fit, method, monkeypatch):
    monkeypatch.setattr("betahat.runtime.memory.memory_limit", lambda: 3e8)
    tracemalloc.start()
    with pytest.raises(bh.DataError, match=r"needs about 0\.6 GB of memory, and 0\.3 GB"):
        getattr(fit, method)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5e8


def test_slices_do_not_change_a_result(penguins, monkeypatch):
    fit = bh.lm("body_mass_g ~ flipper_length_mm + species", penguins)
    whole = fit.dfbetas()
    monkeypatch.setattr("betahat.linalg.rows._SLICE_VALUES", 100)
    assert_allclose(fit.dfbetas(), whole, rtol=1e-10)


def test_a_fit_keeps_no_dense_copy(fit):
    tracemalloc.start()
    assert fit.vcov.shape == (601, 601)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8 * 601**2 / 4


@pytest.mark.parametrize("levels", [5, 600])
def test_the_factorisation_agrees_with_dense_algebra(rng, levels):
    data = {"x": rng.normal(size=3000), "y": rng.normal(size=3000), "g": np.arange(3000) % levels}
    design = bh.lm("y ~ x + C(g)", data).design
    cholesky, gram, right = design.factorise(), to_dense(design.moments.gram), rng.normal(size=(levels + 1, 2))
    assert cholesky.is_blocked == (levels == 600)
    assert_allclose(cholesky.solve(right), np.linalg.solve(gram, right), rtol=1e-8)
    assert_allclose(cholesky.to_dense().triangle.T @ cholesky.half_solve(right), right, atol=1e-9)
    assert_allclose(cholesky.logdet(), np.linalg.slogdet(gram)[1])
    assert_allclose(cholesky.inverse_diagonal(), np.linalg.inv(gram).diagonal())
    if cholesky.is_blocked:
        with pytest.raises(TypeError, match="to_dense"):
            np.asarray(cholesky.root)
