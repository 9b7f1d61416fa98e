"""A new likelihood is one more line of LIKELIHOODS: targets, and log p(y | f) from SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxkern as jk
from tests.conformance.checks import (
    assert_float32_holds,
    assert_transformations_hold,
    joined,
    reloaded,
)

X, QUERIES = np.array([0.3, 2.9, 1.1, 4.0, 0.7]), np.array([-1, 1.5, 3.4])
LIKELIHOODS = {
    "Bernoulli": (
        jk.Bernoulli(),
        [0, 1, 0, 1, 1],
        lambda y, f: stats.bernoulli.logpmf(y, special.expit(f)),
    ),
    "Poisson": (jk.Poisson(), [0, 4, 1, 7, 2], lambda y, f: stats.poisson.logpmf(y, np.exp(f))),
}
each_likelihood = pytest.mark.parametrize(
    ("likelihood", "y", "log_p"), LIKELIHOODS.values(), ids=LIKELIHOODS
)


def model(likelihood):
    return jk.LatentGP(jk.Matern32(1.5, 2), likelihood, jk.ConstantMean(0.3))


def answers_for(y):
    def answers(gp, dtype):
        prediction = jk.predict(jk.condition(gp, X.astype(dtype), y), QUERIES, noisy=True)
        value = jk.log_marginal_likelihood(gp, X.astype(dtype), y)
        return joined(value, prediction.mean, prediction.variance)

    return answers


@each_likelihood
def test_the_evidence_is_laplaces_approximation_of_the_density(likelihood, y, log_p):
    gp, h = model(likelihood), 1e-3
    K = np.asarray(jk.gram(gp.kernel, X))

    def negative_joint(f):
        return (f - 0.3) @ np.linalg.solve(K, f - 0.3) / 2 - log_p(y, f).sum()

    mode = optimize.minimize(negative_joint, np.zeros(5), jac="3-point", tol=1e-9)
    W = (2 * log_p(y, mode.x) - log_p(y, mode.x + h) - log_p(y, mode.x - h)) / h**2
    expected = -mode.fun - np.linalg.slogdet(np.eye(5) + W * K)[1] / 2
    assert_allclose(jk.log_marginal_likelihood(gp, X, y), expected, rtol=1e-6)


@pytest.mark.slow
@each_likelihood
def test_jit_vmap_and_grad_hold(likelihood, y, log_p):
    assert_transformations_hold(answers_for(y), model(likelihood))


@pytest.mark.slow
@each_likelihood
def test_float32_holds(likelihood, y, log_p):
    assert_float32_holds(answers_for(y), model(likelihood), 1e-3)


@each_likelihood
def test_a_saved_posterior_predicts_the_same(likelihood, y, log_p, tmp_path):
    posterior = jk.condition(model(likelihood), X, y)
    found, expected = (
        jk.predict(p, QUERIES, noisy=True) for p in (reloaded(posterior, tmp_path, None), posterior)
    )
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(*pair)
