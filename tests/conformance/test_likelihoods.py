"""A new likelihood is one more line of LIKELIHOODS: targets, and log p(y | f) from SciPy."""

import itertools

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
COUNTS, REALS = [0, 4, 1, 7, 2], [0.2, -1, 0.5, 3, 0.1]
POSITIVE, SHARES, CUTS = np.exp(REALS), special.expit(REALS), [-1, 0.2, 2]


class Logistic(jk.Likelihood):
    scale: jax.Array = jk.positive()

    def log_density(self, y, f):
        return jax.scipy.stats.logistic.logpdf(y, f, self.scale)

    def _conditional_moments(self, f):
        return f, (np.pi * self.scale) ** 2 / 3

    def _cdf(self, y, f):
        return jax.nn.sigmoid((y - f) / self.scale)


class Table:
    """A distribution on 0, 1, 2, …, whose probabilities are along the last axis."""

    dist = stats.poisson  # which is discrete

    def __init__(self, chances):
        self.chances, self.values = chances, np.arange(chances.shape[-1])

    def logpmf(self, y):
        return np.log(np.sum(self.chances * (self.values == np.c_[y]), axis=-1) + 1e-300)

    def cdf(self, y):
        return np.sum(self.chances * (self.values <= np.c_[y]), axis=-1)

    def mean(self):
        return self.chances @ self.values

    def var(self):
        return self.chances @ self.values**2 - self.mean() ** 2


def ordinal(f):
    return Table(np.diff(special.expit(np.r_[-np.inf, CUTS, np.inf] - f[..., None])))


def zero_inflated(f):
    k = np.arange(1500)
    return Table(0.2 * (k == 0) + 0.8 * stats.poisson(np.exp(np.minimum(f, 7))[..., None]).pmf(k))


def keys(likelihood):
    return {jk.Binomial: {"trials": 7}, jk.Censored: {"censored": 0}}.get(type(likelihood), {})


# The last entry is the distribution of y, given each latent function in turn.
LIKELIHOODS = {
    "Bernoulli": (jk.Bernoulli(), [0, 1, 0, 1, 1], lambda f: stats.bernoulli(special.expit(f))),
    "Poisson": (jk.Poisson(), COUNTS, lambda f: stats.poisson(np.exp(f))),
    "NegativeBinomial": (
        jk.NegativeBinomial(0.4),
        COUNTS,
        lambda f: stats.nbinom(2.5, 1 / (1 + 0.4 * np.exp(f))),
    ),
    "Normal": (jk.Normal(0.49), REALS, lambda f: stats.norm(f, 0.7)),
    "Gamma": (jk.Gamma(2.5), POSITIVE, lambda f: stats.gamma(2.5, scale=np.exp(f) / 2.5)),
    "Binomial": (jk.Binomial(), COUNTS, lambda f: stats.binom(7, special.expit(f))),
    "Ordinal": (jk.Ordinal(4, cuts=CUTS), [0, 3, 1, 2, 1], ordinal),
    "Censored": (jk.Censored(jk.Normal(0.49)), REALS, lambda f: stats.norm(f, 0.7)),
    "a user's": (Logistic(0.5), REALS, lambda f: stats.logistic(f, 0.5)),
    "Beta": (jk.Beta(6), SHARES, lambda f: stats.beta(6 * special.expit(f), 6 * special.expit(-f))),
    "ZeroInflated": (jk.ZeroInflated(jk.Poisson(), 0.2), COUNTS, zero_inflated),
    "StudentT": (jk.StudentT(3.5, 0.7), REALS, lambda f: stats.t(3.5, f, 0.7)),
    "Heteroscedastic": (jk.Heteroscedastic(), REALS, lambda f, g: stats.norm(f, np.exp(g / 2))),
    "Softmax": (jk.Softmax(2), [0, 1, 0, 1, 1], lambda f, g: stats.bernoulli(special.expit(g - f))),
}
CONCAVE = dict(list(LIKELIHOODS.items())[:9])
each_likelihood = pytest.mark.parametrize(
    ("likelihood", "y", "given"), LIKELIHOODS.values(), ids=LIKELIHOODS
)
# Each of these checks compiles for several seconds, so some likelihoods wait for a release.
LATER = "Normal", "Gamma", "Beta", "Ordinal", "Censored", "ZeroInflated"
each_in_time = pytest.mark.parametrize(
    ("likelihood", "y", "given"),
    [
        pytest.param(
            *line, id=name, marks=pytest.mark.release if name in LATER else pytest.mark.slow
        )
        for name, line in LIKELIHOODS.items()
    ],
)


def log_p(distribution, y):
    is_discrete = isinstance(distribution.dist, stats.rv_discrete)
    return distribution.logpmf(y) if is_discrete else distribution.logpdf(y)


def model(likelihood, inference=None):
    is_concave = any(likelihood is line[0] for line in CONCAVE.values())
    inference = inference or (jk.Laplace() if is_concave else jk.Variational())
    return jk.LatentGP(jk.Matern32(1.5, 2), likelihood, jk.ConstantMean(0.3), inference=inference)


def answers_for(y):
    def answers(gp, dtype):
        rows, given = X.astype(dtype), keys(gp.likelihood)
        posterior = jk.condition(gp, rows, y, given=given)
        prediction = jk.predict(posterior, QUERIES, noisy=True, given=given)
        value = jk.log_marginal_likelihood(gp, rows, y, given=given)
        return joined(value, prediction.mean, prediction.variance)

    return answers


def on_a_grid(given, latent):
    """The distribution of y at each node of a fine grid for each row's f, and their weights."""
    mean, std = (np.reshape(a, (len(a), -1)).T[:, None] for a in (latent.mean, latent.std))
    z = np.array(list(itertools.product(np.linspace(-9, 9, 181), repeat=len(mean)))).T
    return given(*mean + std * z[..., None]), special.softmax(-(z**2).sum(axis=0) / 2)


def test_every_exported_likelihood_is_listed():
    classes = [getattr(jk, name) for name in jk.__all__ if name != "Likelihood"]
    found = {c.__name__ for c in classes if isinstance(c, type) and issubclass(c, jk.Likelihood)}
    assert found <= set(LIKELIHOODS)


@pytest.mark.parametrize(("likelihood", "y", "given"), CONCAVE.values(), ids=CONCAVE)
def test_the_evidence_is_laplaces_approximation_of_the_density(likelihood, y, given):
    gp, h = model(likelihood), 1e-3
    K = np.asarray(jk.gram(gp.kernel, X))

    def negative_joint(f):
        return (f - 0.3) @ np.linalg.solve(K, f - 0.3) / 2 - log_p(given(f), y).sum()

    mode = optimize.minimize(negative_joint, np.zeros(5), jac="3-point", tol=1e-9)
    W = -np.diff([log_p(given(mode.x + s), y) for s in (-h, 0, h)], 2, axis=0) / h**2
    expected = -mode.fun - np.linalg.slogdet(np.eye(5) + W * K)[1] / 2
    assert_allclose(
        jk.log_marginal_likelihood(gp, X, y, given=keys(likelihood)), expected, rtol=1e-6
    )


@each_in_time
def test_the_bound_is_that_of_the_posterior_that_condition_keeps(likelihood, y, given):
    gp, k = model(likelihood, jk.Variational()), likelihood.n_latent
    q = jk.predict(jk.condition(gp, X, y, given=keys(likelihood)), X, full_covariance=True)
    K = np.kron(jk.gram(gp.kernel, X), np.eye(k))
    ratio, shift = np.linalg.solve(K, q.covariance.reshape(5 * k, -1)), np.ravel(q.mean) - 0.3
    twice = np.trace(ratio) + shift @ np.linalg.solve(K, shift) - np.linalg.slogdet(ratio)[1]
    distribution, weights = on_a_grid(given, q)
    expected = (weights @ log_p(distribution, y)).sum() - (twice - 5 * k) / 2
    assert_allclose(
        jk.log_marginal_likelihood(gp, X, y, given=keys(likelihood)), expected, rtol=1e-5
    )


@each_likelihood
def test_predictions_of_y_are_those_of_the_mixture(likelihood, y, given):
    shape = 5, *likelihood._shape
    places = np.arange(np.prod(shape)).reshape(shape)
    latent = jk.Prediction(np.cos(places), 0.1 + np.sin(places) ** 2)
    found = model(likelihood)._observe(
        latent, given={key: np.full(5, 1.0 * value) for key, value in keys(likelihood).items()}
    )
    distribution, weights = on_a_grid(given, latent)
    mean, square = weights @ distribution.mean(), distribution.var() + distribution.mean() ** 2
    assert_allclose(np.reshape(found.mean, (5, -1))[:, -1], mean, atol=1e-3)
    assert_allclose(np.reshape(found.variance, (5, -1))[:, -1], weights @ square - mean**2, 2e-3)
    expected = np.log(weights @ np.exp(log_p(distribution, y)))
    assert_allclose(found.log_density(y), expected, atol=2e-3)
    if isinstance(likelihood, jk.Softmax):
        return
    gap = 1 if isinstance(found, jk.DiscretePrediction) else 0
    for end, level in zip(np.asarray(found.interval(0.9)), (0.05, 0.95), strict=True):
        below, at = (weights @ distribution.cdf(point) for point in (end - gap, end))
        assert (below < level + 1e-6).all() and (at > level - 1e-6).all()


@each_in_time
def test_jit_vmap_and_grad_hold(likelihood, y, given):
    assert_transformations_hold(answers_for(y), model(likelihood), 3e-5)


@each_in_time
def test_float32_holds(likelihood, y, given):
    assert_float32_holds(answers_for(y), model(likelihood), 1e-3)


@each_in_time
def test_a_saved_posterior_predicts_the_same(likelihood, y, given, tmp_path):
    posterior = jk.condition(model(likelihood), X, y, given=keys(likelihood))
    found, expected = (
        jk.predict(p, QUERIES, noisy=True, given=keys(likelihood))
        for p in (reloaded(posterior, tmp_path, likelihood), posterior)
    )
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(*pair)
