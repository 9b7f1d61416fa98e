"""Small problems and plain formulas that several test files share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk


class Cauchy(jk.Kernel):
    """A user's kernel."""

    scale: jax.Array = jk.positive(units="x")
    height: jax.Array = jk.positive(units="y2")

    def __call__(self, x, z):
        return self.height / (1 + jnp.sum(((x - z) / self.scale) ** 2))


def sine():
    """40 even points of sin 6x with noise of standard deviation 0.05."""
    x = np.linspace(0, 1, 40)
    return x, np.sin(6 * x) + 0.05 * np.random.default_rng(0).normal(size=40)


def cloud(n=30, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(X).sum(axis=1) + 0.1 * rng.normal(size=n)


def plain_gram(kernel, X, Z):
    return jax.vmap(lambda x: jax.vmap(lambda z: kernel(x, z))(Z))(X)


def plain_likelihood(gp, X, y):
    K = plain_gram(gp.kernel, X, X) + gp.noise_variance * jnp.eye(len(X))
    return jax.scipy.stats.multivariate_normal.logpdf(y, jax.vmap(gp.mean)(X), K)


def assert_trees_close(actual, expected, tolerance=1e-9):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


_WATCHING = {}


@jax.monitoring.register_event_duration_secs_listener
def _listen(event, duration, **_):
    _WATCHING.get(event.rpartition("/")[2], []).append(event)


@contextlib.contextmanager
def compilations(kind="backend_compile_duration"):
    """Yields a list that gains an entry for each compilation."""
    _WATCHING[kind] = []
    try:
        yield _WATCHING[kind]
    finally:
        del _WATCHING[kind]
