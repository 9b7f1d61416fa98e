import itertools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk


def observed(likelihood, mean, std, covariance=None, dtype=float):
    latent = jk.Prediction(np.asarray(mean, dtype), np.asarray(std, dtype) ** 2, covariance)
    return jk.LatentGP(jk.RBF(), likelihood)._observe(latent)


def log_average(log_function, mean, std):
    """log E exp(log_function(f)) for a normal f, by the trapezoid rule on a very fine grid."""
    z = np.linspace(-60, 60, 240_001)
    with np.errstate(over="ignore", divide="ignore"):
        terms = log_function(np.minimum(mean + std * z, 600)) + scipy.stats.norm.logpdf(z)
    return scipy.special.logsumexp(terms) + np.log(120 / 240_000)


@pytest.mark.parametrize(("dtype", "rtol"), [(float, 1e-7), (np.float32, 1e-4)])
def test_label_probabilities_hold_at_any_variance_and_in_the_tails(dtype, rtol):
    mean, std = np.array(list(itertools.product([-40, -3, 0, 1, 25], [0, 0.1, 1, 4, 30, 300]))).T
    expected = [log_average(scipy.special.log_expit, *pair) for pair in zip(mean, std, strict=True)]
    prediction = observed(jk.Bernoulli(), mean, std, dtype=dtype)
    assert prediction.mean.dtype == dtype
    assert_allclose(prediction.mean, np.exp(expected), rtol=rtol)
    assert_allclose(prediction.log_density(np.ones(30)), expected, atol=rtol)
    assert_allclose(prediction.variance, np.exp(expected) * -np.expm1(expected), atol=rtol)


def test_a_label_interval_is_one_label_only_when_that_is_likely_enough():
    lower, upper = observed(jk.Bernoulli(), [-5, -2, 2, 5], np.zeros(4)).interval(0.95)
    assert_array_equal([lower, upper], [[0, 0, 0, 1], [0, 1, 1, 1]])


def test_count_probabilities_hold_at_any_variance_and_in_the_tails():
    cases = list(itertools.product([0, 1, 7, 1000], [-4, 2, 7], [0, 0.3, 2, 15]))
    expected = [
        log_average(lambda f, y=y: y * f - np.exp(f) - scipy.special.gammaln(y + 1), mean, std)
        for y, mean, std in cases
    ]
    y, mean, std = np.array(cases).T
    assert_allclose(observed(jk.Poisson(), mean, std).log_density(y), expected, 1e-9, 1e-6)


def test_count_intervals_are_the_quantiles_of_the_mixture():
    mean, std = np.array(list(itertools.product([-4, 0.5, 3, 9], [0, 0.05, 0.7, 2.5]))).T
    ends = observed(jk.Poisson(), mean, std).interval(0.9)
    z = np.linspace(-8, 8, 40_001)
    rates, weights = np.exp(mean[:, None] + std[:, None] * z), scipy.special.softmax(-(z**2) / 2)
    for end, level in zip(np.asarray(ends), (0.05, 0.95), strict=True):
        below, at = (scipy.stats.poisson.cdf(k[:, None], rates) @ weights for k in (end - 1, end))
        assert (below < level + 1e-9).all() and (at >= level - 1e-9).all()


def test_count_moments_match_simulation():
    rng, covariance = np.random.default_rng(0), np.array([[0.25, -0.1], [-0.1, 0.16]])
    counts = rng.poisson(np.exp(rng.multivariate_normal([1, 2], covariance, 400_000)))
    prediction = observed(jk.Poisson(), [1, 2], [0.5, 0.4], covariance)
    assert_allclose(prediction.mean, counts.mean(axis=0), rtol=0.005)
    assert_allclose(prediction.covariance, np.cov(counts.T), rtol=0.02)
    assert_allclose(prediction.variance, np.diag(prediction.covariance))


def test_the_log_probability_has_the_slope_of_its_differences():
    def score(p):
        latent = jk.Prediction(p[0] + np.zeros(3), p[1] * np.array([0, 1, 1e4]))
        return jk.LatentGP(jk.RBF(), jk.Poisson())._observe(latent).log_density([3, 50, 0]).sum()

    p, both = np.array([1.0, 2.0]), jax.jit(jax.value_and_grad(score))
    expected = [(both(p + s)[0] - both(p - s)[0]) / 2e-4 for s in 1e-4 * np.eye(2)]
    assert_allclose(both(p)[1], expected, rtol=1e-4)


def test_impossible_observations_and_a_joint_label_covariance_are_refused():
    with pytest.raises(ValueError, match="y has 2.0 at row 1.*Bernoulli"):
        observed(jk.Bernoulli(), [-5, -2, 2, 5], np.zeros(4)).log_density([0, 2, 1, 1])
    with pytest.raises(ValueError, match="no closed form"):
        jk.predict(jk.LatentGP(jk.RBF(), jk.Bernoulli()), [0], noisy=True, full_covariance=True)


class Logistic(jk.Likelihood):
    scale: jax.Array = jk.positive()

    def log_density(self, y, f):
        return jax.scipy.stats.logistic.logpdf(y, f, self.scale)

    def _cdf(self, y, f):
        return jax.nn.sigmoid((y - f) / self.scale)


@pytest.mark.parametrize("unit", [1e-100, 1.0, 1e100])
def test_quantiles_from_a_cdf_hold_in_any_units(unit):
    ends = observed(Logistic(unit), [-9 * unit, 0, 9 * unit], np.zeros(3)).interval(0.9)
    assert_allclose(np.divide(ends, unit), scipy.stats.logistic.interval(0.9, [-9, 0, 9]), 1e-12)


@pytest.mark.parametrize(
    ("likelihood", "noise"),
    [
        (Logistic, scipy.stats.logistic(0, 0.3)),
        (lambda s: jk.StudentT(4, s), scipy.stats.t(4, 0, 0.3)),
    ],
)
def test_a_prediction_that_was_rounded_to_float32_has_its_interval_and_density(likelihood, noise):
    with jax.enable_x64(False):
        gp = jk.LatentGP(jk.RBF(1.0, 1e-14), likelihood(0.3), inference=jk.Variational())
        prediction = jk.predict(gp, [0.0], noisy=True)
        ends, density = prediction.interval(0.9), prediction.log_density([0.5])
        assert prediction.latent.mean.dtype == ends[0].dtype == density.dtype == np.float32
    assert_allclose(np.r_[*ends, density], [*noise.interval(0.9), noise.logpdf(0.5)], rtol=1e-6)
