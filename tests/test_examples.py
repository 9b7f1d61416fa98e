import re
import runpy
import textwrap
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import optax
import pytest
import scipy.special

import jaxkern as jk

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.heavy
def test_the_demo_forecasts_better_than_last_years_values(tmp_path):
    demo = runpy.run_path(str(ROOT / "examples/forecast_co2.py"))
    y, past = demo["y"], demo["past"]
    naive = np.tile(y[past][-12:], 5)
    assert np.mean((demo["forecast"].mean - y[~past]) ** 2) < np.mean((naive - y[~past]) ** 2) / 4
    assert (tmp_path / "forecast_co2.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.heavy
def test_nuts_agrees_with_the_posterior_on_a_grid():
    example = runpy.run_path(str(ROOT / "examples/sample_hyperparameters.py"))
    logs = np.stack(np.meshgrid(np.linspace(-4, 2, 50), np.linspace(-6, 0, 50)), -1).reshape(-1, 2)

    def likelihood(values):
        return jk.log_marginal_likelihood(example["build"](*values), example["X"], example["y"])

    density = jax.jit(jax.vmap(likelihood))(np.exp(logs)) - np.sum((logs - [-1, -3]) ** 2, 1) / 2
    found = [np.log(example["draws"][name]).mean() for name in ("lengthscale", "noise_variance")]
    np.testing.assert_allclose(found, scipy.special.softmax(density) @ logs, atol=0.05)


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page == PAGES[0] else pytest.mark.slow)
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_every_code_block_of_a_page_runs(page):
    blocks, namespace = re.findall(r"```python\n(.*?)```", page.read_text(), re.S), {}
    with jax.enable_x64(any("jax_enable_x64" in block for block in blocks)):  # as a reader has it
        for block in blocks:
            exec(compile(block, page.name, "exec"), namespace)
    assert namespace["jk"] is jk


@pytest.mark.slow
def test_every_docstring_example_runs():
    documented = [getattr(module, name) for module in (jk, jk.bayesopt) for name in module.__all__]
    blocks = [b for o in documented for b in re.findall(r"```python\n(.*?)```", o.__doc__, re.S)]
    assert len(blocks) > 30
    for block in blocks:
        exec(
            textwrap.dedent(block),
            {"jax": jax, "jnp": jax.numpy, "jk": jk, "np": np, "optax": optax},
        )


@pytest.mark.release
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_pictures(path, monkeypatch):
    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored = pictures()
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert pictures() == stored > 0
