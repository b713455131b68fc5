import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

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
