import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pandas as pd
import pytest

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def dataset():
    """Reads a reference data set by name. Their licences keep them out of the repository."""

    def read(name):
        path = Path(os.environ.get("JAXKERN_DATA", "data")) / f"{name}.csv"
        if not path.exists():
            pytest.skip(f"{name}.csv is not in the folder that JAXKERN_DATA names")
        return pd.read_csv(path)

    return read
