import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

from betahat.design.layout import layout_of
from betahat.formula.plan import plan_of

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture(scope="session")
def penguins_path():
    return Path(__file__).parents[1] / "examples" / "penguins.csv"


@pytest.fixture
def penguins(penguins_path):
    return pd.read_csv(penguins_path)


@pytest.fixture
def absorbing(monkeypatch):
    """Call with the number of levels from which a factor is absorbed."""

    def from_levels(count):
        monkeypatch.setattr("betahat.formula.plan._MANY_LEVELS", count)
        monkeypatch.setattr("betahat.design.schema._DENSE_VALUES", 0)
        monkeypatch.setattr("betahat.linalg.rotation._SMALL_MATRIX", 0)
        plan_of.cache_clear()
        layout_of.cache_clear()

    yield from_levels
    plan_of.cache_clear()
    layout_of.cache_clear()
