"""Programs in a process of their own, with none of the settings that the other tests have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SETTINGS = "JAX_", "XLA_", "OPENBLAS_", "OMP_", "MKL_", "PJRT_"
START = """
import jax, numpy as np, scipy.stats
from numpy.testing import assert_allclose
import jaxkern as jk

rng = np.random.default_rng(0)

def matern(X, Z, scale):
    r = 3**0.5 * np.linalg.norm(X[:, None] - Z, axis=2) / scale
    return (1 + r) * np.exp(-r)

def density(y, K):
    return scipy.stats.multivariate_normal.logpdf(y, cov=K + 0.1 * np.eye(len(y)))

def model(scale, method=jk.Exact()):
    return jk.GP(jk.Matern32(scale), noise_variance=0.1, inference=method)
"""


def run(program, before=""):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(SETTINGS)}
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", before + START + program],
        env=environment,
        cwd=Path(__file__).parents[1],
        timeout=240,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_batched_factorisations_that_run_at_once_do_not_hang():
    run("""
X, Q, y = rng.normal(size=(100, 2)), rng.normal(size=(50, 2)), rng.normal(size=100)

def both(scale):
    gp = model(scale)
    return jk.log_marginal_likelihood(gp, X, y), jk.predict(jk.condition(gp, X, y), Q).variance

values, variances = jax.jit(jax.vmap(both))(np.linspace(0.5, 2, 200))
K, cross = matern(X, X, 2), matern(X, Q, 2)
assert_allclose(values[-1], density(y, K), rtol=1e-6)
explained = np.sum(cross * np.linalg.solve(K + 0.1 * np.eye(100), cross), axis=0)
assert_allclose(variances[-1], 1 - explained, rtol=1e-5)

# Vecchia from several threads. In blocks that are far apart, 30 neighbours make it exact.
from concurrent.futures import ThreadPoolExecutor
X = rng.normal(size=(100, 30, 2)) + 1e3 * np.arange(100)[:, None, None]
y = rng.normal(size=(100, 30))
gp, rows = model(1.0, jk.Vecchia(30)), (X.reshape(-1, 2), y.ravel())
expected = sum(density(b, matern(a, a, 1)) for a, b in zip(X, y))
for threads in (2, 8):
    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(lambda _: float(jk.log_marginal_likelihood(gp, *rows)), range(16))
        assert_allclose(list(found), expected, rtol=1e-6)

# Sparse, whose bound is exact when every row is an inducing point.
X, y = 3 * rng.normal(size=(256, 2)), rng.normal(size=256)
method = jk.Sparse(X)
bounds = jax.jit(jax.vmap(lambda s: jk.log_marginal_likelihood(model(s, method), X, y)))
for _ in range(200):
    found = np.asarray(bounds(np.array([0.5, 1.0])))
assert_allclose(found, [density(y, matern(X, X, s)) for s in (0.5, 1)], rtol=1e-4)
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the limits of Linux")
def test_a_problem_that_exceeds_a_ulimit_is_refused():
    run(
        """
x = np.arange(30_000.0)
for verb in (jk.log_marginal_likelihood, jk.condition, jk.fit):
    with np.testing.assert_raises_regex(ValueError, "30,000 × 30,000 problem needs at least"):
        verb(model(1.0), x, x)
""",
        before="import resource; resource.setrlimit(resource.RLIMIT_AS, (8_192_000_000,) * 2)",
    )


@pytest.mark.slow
def test_jaxkern_works_without_the_experimental_callback():
    run(
        """
X, y = rng.normal(size=(300, 1)), rng.normal(size=300)
assert_allclose(jk.log_marginal_likelihood(model(1.0), X, y), density(y, matern(X, X, 1)), 1e-6)
X, y = np.array([[0.0], [1], [1e3], [1e3 + 1]]), y[:4]
found = jk.log_marginal_likelihood(model(1.0, jk.Vecchia(1, rank=0)), X, y)
assert_allclose(found, density(y, matern(X, X, 1)), 1e-6)
""",
        before="import sys, jax; sys.modules['jax.experimental.buffer_callback'] = None",
    )


@pytest.mark.slow
def test_shard_map_over_two_devices_gives_values_and_gradients():
    run(
        """
from jax.sharding import Mesh, PartitionSpec as P
X, y = rng.normal(size=(9, 1)), rng.normal(size=9)

def total(scales, shift):
    def one(scale):
        gp = jk.GP(jk.Matern32(scale[0]), jk.ConstantMean(shift), 0.1, jk.StateSpace())
        return jk.log_marginal_likelihood(gp, X, y)[None]

    mesh = Mesh(jax.devices(), ("d",))
    return jax.shard_map(one, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(scales).sum()

def plain(p):
    return sum(density(y - p[2], matern(X, X, scale)) for scale in p[:2])

p = np.array([0.5, 2, 0.25])
value, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(p[:2], p[2])
assert_allclose(value, plain(p), rtol=1e-5)
expected = [(plain(p + h) - plain(p - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
assert_allclose(np.hstack(slopes), expected, rtol=1e-4)
""",
        before="import jax; jax.config.update('jax_num_cpu_devices', 2)",
    )
