"""The memory guard's estimate is what a program really takes."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.runtime import memory, programs
from tests.problems import cloud

MEASURE = r"""
import json, re, sys, jax, jaxkern as jk, numpy as np
from pathlib import Path
from jaxkern.runtime.memory import peak_memory
jax.config.update("jax_enable_x64", True)
X = np.random.default_rng(0).normal(size=(2500, 2))
gp, latent, y = jk.GP(jk.RBF()), jk.LatentGP(jk.RBF(), jk.Bernoulli(), tol=0.5), X[:, 0] > 0

def resident(name):
    return 1024 * int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

found = []
for work in [
    jax.grad(lambda X: jk.log_marginal_likelihood(gp, X, y)),
    jax.grad(lambda X: jk.log_marginal_likelihood(latent, X, y)),
    lambda X: jk.condition(gp, X, y),
    lambda X: jk.kernel_ridge_loo(gp.kernel, X, y, 1.0),
]:
    traced = jax.jit(work).trace(X)
    estimate, compiled = peak_memory(traced), traced.lower().compile()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    jax.block_until_ready(compiled(X))
    found.append((resident("VmHWM") - before) / estimate)
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_estimate_is_the_measured_peak():
    ratios = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE]))
    assert min(ratios) > 0.6 and max(ratios) < 1.25, ratios


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    files = tmp_path / "unlimited", tmp_path / "limited", tmp_path / "absent"
    files[0].write_text("max\n")
    files[1].write_text("123456789\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", files)
    assert memory.memory_limit.__wrapped__() == 123456789


def test_a_gradient_that_cannot_fit_is_refused_although_its_value_can(monkeypatch):
    X, y = cloud(411, 1)
    monkeypatch.setattr(memory, "memory_limit", lambda: 4.5 * 8 * 411**2)

    def score(scale):
        return jk.leave_one_out(jk.GP(jk.RBF(scale)), X, y).mean.sum()

    assert np.isfinite(score(1.0))
    with pytest.raises(ValueError, match="411 × 411 problem needs at least"):
        jax.grad(score)(1.0)


def test_the_workspace_of_a_callback_counts(monkeypatch):
    X, y = cloud(1499, 1)
    monkeypatch.setattr(memory, "memory_limit", lambda: 1.3 * 8 * 1499**2)  # tiles take 0.6 n²
    with pytest.raises(ValueError, match="1,499 × 1,499 problem needs at least"):
        jk.log_marginal_likelihood(jk.GP(jk.RBF()), X, y)


def test_a_loop_is_refused_before_its_first_program_runs(monkeypatch):
    X, y = cloud(413, 1)
    monkeypatch.setattr(memory, "memory_limit", lambda: 1.9 * 8 * 413**2)
    monkeypatch.setattr(programs, "threads_for", None)  # which every loop on the host enters
    with pytest.raises(ValueError, match="413 × 413 problem"):
        jk.erm(jk.RBF(), X, y, lambda value, target: (value - target) ** 2, 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: jk.Softmax(10**4), "n_classes is 10,000, but must be at most 1,000"),
        (lambda X: jk.fit(jk.GP(jk.RBF()), X[:9], X[:9], steps=10**10), "at most 10,000,000"),
        (
            lambda X: jk.condition(jk.GP(jk.RBF(), inference=jk.Vecchia(50_000)), X, X),
            "neighbors is 50,000, but must be at most 1,000",
        ),
    ],
)
def test_a_count_that_would_fill_memory_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(60_000.0))


@pytest.mark.parametrize("verb", [jk.fit, jk.condition, jk.log_marginal_likelihood])
@pytest.mark.parametrize("likelihood", [jk.Bernoulli(), jk.Softmax(3)], ids=["sites", "tiles"])
def test_a_dense_bound_on_too_many_rows_is_refused(verb, likelihood):
    X = np.arange(200_000.0)
    with pytest.raises(ValueError, match="GB"):
        verb(jk.LatentGP(jk.RBF(), likelihood), X, X % 2)
