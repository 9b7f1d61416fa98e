"""A new inference method is one more line of METHODS, set so that it should be exact."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.conformance.checks import (
    assert_float32_holds,
    assert_transformations_hold,
    joined,
    reloaded,
)

# Two rows are independent of all others, so `Vecchia` is exact without handing over to `Exact`.
X = np.array([0.3, 2.9, 1.1, 40.0, 0.7, 3.4, -40.0])
Y, KNOWN, QUERIES = np.c_[np.sin(X), np.cos(X)], np.linspace(0, 0.1, 7), np.array([-1, 1.5, 3.4])


class Inverted(jk.Conditioned):
    inverse: jax.Array

    def moments(self, kernel, X):
        mean = jk.gram(kernel, X, self.centers) @ self.coefficients
        return mean, jnp.diag(self.covariance(kernel, X))

    def covariance(self, kernel, X):
        cross = jk.gram(kernel, X, self.centers)
        return jk.gram(kernel, X) - cross @ self.inverse @ cross.T


class ByInverse(jk.Inference):
    """A user's method, from the public names alone."""

    def _evidence(self, kernel, X, residual, noise):
        C, zeros = jk.gram(kernel, X) + jnp.diag(noise), jnp.zeros_like(noise)
        return jk.Evidence(jax.scipy.stats.multivariate_normal.logpdf(residual.T, zeros, C).sum())

    def _condition(self, kernel, X, residual, noise):
        inverse = jnp.linalg.inv(jk.gram(kernel, X) + jnp.diag(noise))
        return Inverted(X, inverse @ residual, jnp.zeros((), noise.dtype), inverse)


METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(),
    "Panel": jk.Panel(),
    "Sparse": jk.Sparse(X),
    "StateSpace": jk.StateSpace(),
    "Vecchia": jk.Vecchia(5, rank=0),
    "Vecchia with a rank": jk.Vecchia(5, rank=3),
    "a user's": ByInverse(),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def model(method):
    return jk.GP(jk.Matern32(1.5, 2), jk.ConstantMean(0.3), 0.1, method)


def as_taken(gp):
    """The model, its rows and the queries. For `Panel`, each far row is a group of its own."""
    if not isinstance(gp.inference, jk.Panel):
        return gp, X, QUERIES
    gp = eqx.tree_at(lambda gp: gp.kernel, gp, jk.Grouped(gp.kernel, 1))
    return gp, *(np.c_[rows, np.round(rows / 40)] for rows in (X, QUERIES))


def answers(gp, dtype):
    gp, rows, queries = as_taken(gp)
    data = rows.astype(dtype), Y
    prediction = jk.predict(jk.condition(gp, *data, y_variance=KNOWN), queries)
    value = jk.log_marginal_likelihood(gp, *data, y_variance=KNOWN)
    return joined(value, prediction.mean, prediction.variance)


def test_every_exported_method_is_listed():
    classes = [getattr(jk, name) for name in jk.__all__ if name != "Inference"]
    assert {
        c.__name__ for c in classes if isinstance(c, type) and issubclass(c, jk.Inference)
    } <= set(METHODS)


def closed_form(scale):
    def k(a, b):
        r = 3**0.5 * abs(a[:, None] - b) / scale
        return 2 * (1 + r) * np.exp(-r)

    C, cross = k(X, X) + np.diag(0.1 + KNOWN), k(X, QUERIES)
    weights, value = np.linalg.solve(C, cross), scipy.stats.multivariate_normal(cov=C).logpdf
    variance = np.repeat(2 - np.sum(cross * weights, axis=0), 2)
    return joined(value(Y.T - 0.3).sum(), 0.3 + weights.T @ (Y - 0.3), variance)


@each_method
def test_a_method_gives_the_closed_form(method):
    assert_allclose(answers(model(method), float), closed_form(1.5), rtol=1e-7)


@pytest.mark.slow
@each_method
def test_shard_map_over_lengthscales_holds(method):
    def one(scales):
        return answers(
            eqx.tree_at(lambda gp: gp.kernel.lengthscale, model(method), scales[0]), float
        )

    mesh, spec = Mesh(jax.devices()[:1], ("scales",)), PartitionSpec("scales")
    found = jax.jit(jax.shard_map(one, mesh=mesh, in_specs=spec, out_specs=spec))(np.array([1.2]))
    assert_allclose(found, closed_form(1.2), rtol=1e-7)


@pytest.mark.slow
@each_method
def test_jit_vmap_and_grad_hold(method):
    def compute(gp, dtype):
        return answers(eqx.tree_at(lambda gp: gp.inference, gp, method), dtype)

    assert_transformations_hold(compute, model(jk.Exact()))


@pytest.mark.slow
@each_method
def test_float32_holds(method):
    assert_float32_holds(answers, model(method), 5e-3)


@each_method
def test_a_saved_posterior_predicts_the_same(method, tmp_path):
    gp, rows, queries = as_taken(model(method))
    posterior = jk.condition(gp, rows, Y, y_variance=KNOWN)
    found, expected = (
        jk.predict(p, queries) for p in (reloaded(posterior, tmp_path, posterior), posterior)
    )
    assert_array_equal([found.mean, found.variance], [expected.mean, expected.variance])
