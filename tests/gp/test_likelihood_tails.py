"""Tails, bounds and further zeros, held to SciPy far from the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import jaxkern as jk

X, KERNEL = np.array([0.3, 2.9, 1.1, 4.0, 0.7, 2.0]), jk.Matern32(1.5, 0.8)
GAMMA, lml = jk.Gamma(2.0), jk.log_marginal_likelihood


class Weibull(jk.Likelihood):
    shape: jax.Array = jk.positive(default=1.5)

    def log_density(self, y, f):
        z = self.shape * (jnp.log(y) - f)
        return jnp.log(self.shape / y) + z - jnp.exp(z)

    def _allows(self, y):
        return y > 0

    def _cdf(self, y, f):
        return -jnp.expm1(-((jnp.maximum(y, 0) / jnp.exp(f)) ** self.shape))


class Geometric(jk.Likelihood):
    _is_discrete = True

    def log_density(self, y, f):
        return y * jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)

    def _allows(self, y):
        return (y >= 0) & (y % 1 == 0)

    def _conditional_moments(self, f):
        return jnp.exp(f), jnp.exp(f) + jnp.exp(2 * f)

    def _cdf(self, y, f):
        return 1 - jax.nn.sigmoid(f) ** jnp.maximum(jnp.floor(y) + 1, 0)


def beta(f):
    return stats.beta(6 * special.expit(f), 6 * special.expit(-f))


# A likelihood, a y, its keys, and its distribution given f.
LINES = {
    "Normal": (jk.Normal(0.49), 0.3, {}, lambda f: stats.norm(f, 0.7)),
    "StudentT": (jk.StudentT(3.5, 0.7), 0.3, {}, lambda f: stats.t(3.5, f, 0.7)),
    "Gamma": (jk.Gamma(0.3), 2.0, {}, lambda f: stats.gamma(0.3, scale=np.exp(f) / 0.3)),
    "Beta": (jk.Beta(6), 0.2, {}, beta),
    "Poisson": (jk.Poisson(), 12, {"exposure": 4}, lambda f: stats.poisson(4 * np.exp(f))),
    "NegativeBinomial": (
        jk.NegativeBinomial(0.4),
        12,
        {"exposure": 4},
        lambda f: stats.nbinom(2.5, 1 / (1 + 1.6 * np.exp(f))),
    ),
    "Binomial": (jk.Binomial(), 7, {"trials": 30}, lambda f: stats.binom(30, special.expit(f))),
    "Weibull": (Weibull(), 2.0, {}, lambda f: stats.weibull_min(1.5, scale=np.exp(f))),
    "Geometric": (Geometric(), 12, {}, lambda f: stats.geom(special.expit(-f), loc=-1)),
}
each_line = pytest.mark.parametrize(("likelihood", "y", "given", "at"), LINES.values(), ids=LINES)


def observed(likelihood, mean, std, given):
    latent = jk.Prediction(*np.broadcast_arrays(np.array(mean, float), np.square(std)))
    given = {key: np.broadcast_to(value, len(mean)) * 1.0 for key, value in given.items()}
    return jk.LatentGP(KERNEL, likelihood)._observe(latent, given=given)


def log_p(distribution, y):
    return getattr(distribution, "logpmf" if hasattr(distribution.dist, "pmf") else "logpdf")(y)


def margin(likelihood):
    """Where a user's cdf has rounded to one, the tail is estimated from the density."""
    return 1e-3 if isinstance(likelihood, Weibull) else 1e-7


@each_line
def test_a_bound_has_the_chance_of_its_tail(likelihood, y, given, at):
    f, censored = np.linspace(-4.9, 3.6, 18), jk.Censored(likelihood)

    @jax.jit
    def found(side):
        def value(f):
            return censored.log_density(1.0 * y, f, side, **given)

        return jax.vmap(jax.value_and_grad(value))(f)

    def expected(side, f):
        below = y - likelihood._is_discrete
        return {0: log_p(at(f), y), 1: at(f).logsf(y), -1: at(f).logcdf(below)}[side]

    for side in (-1, 0, 1):
        values, slopes = found(float(side))
        assert_allclose(values, expected(side, f), rtol=1e-7, atol=margin(likelihood))
        change = (expected(side, f + 1e-5) - expected(side, f - 1e-5)) / 2e-5
        assert_allclose(slopes, change, rtol=1e-5, atol=10 * margin(likelihood))


@pytest.mark.release
@each_line
def test_predictions_hold_far_into_the_tails(likelihood, y, given, at):
    mean, std = np.array([-4, -4, 3, 0.5]), np.array([0.03, 0.3, 0.1, 2.5])
    z = np.linspace(-25, 25, 20_001)[:, None]
    distribution, logs = at(np.clip(mean + std * z, -30, 30)), special.log_softmax(-(z**2) / 2)
    found, weights = observed(likelihood, mean, std, given), np.exp(logs).ravel()
    expected = special.logsumexp(logs + log_p(distribution, y), axis=0)
    assert_allclose(found.log_density([y] * 4), expected, rtol=1e-6, atol=1e-5)
    bound = observed(jk.Censored(likelihood), mean, std, given | {"censored": 1})
    expected = special.logsumexp(logs + distribution.logsf(y), axis=0)
    assert_allclose(bound.log_density([y] * 4), expected, rtol=1e-6, atol=1e-5 + margin(likelihood))
    if not isinstance(likelihood, Weibull):
        centre = weights @ distribution.mean()
        variance = weights @ (distribution.var() + (distribution.mean() - centre) ** 2)
        assert_allclose([found.mean, found.variance], [centre, variance], rtol=1e-6)
    lower, upper = map(np.asarray, found.interval(1 - 2e-6))
    if likelihood._is_discrete:
        below, above = (weights @ distribution.cdf(lower - step) for step in (1, 0))
        assert (below < 1e-6).all() and (above >= 1e-6).all()
        below, above = (weights @ distribution.sf(upper - step) for step in (1, 0))
        assert (below > 0.99e-6).all() and (above < 1.01e-6).all()
    else:  # a Beta with a shape near zero has its quantiles within rounding of its ends
        inside = (lower > 1e-300) & (upper < 1 - 1e-12) | (not isinstance(likelihood, jk.Beta))
        tails = np.array([weights @ distribution.cdf(lower), weights @ distribution.sf(upper)])
        assert_allclose(tails[:, inside], 1e-6, rtol=1e-3)


@jax.jit
def binomial_terms(y, trials, mean, variance):
    likelihood = jk.Binomial()
    return likelihood.log_density(y, mean, trials), likelihood._expected(y, mean, variance, trials)


@for_all(st.integers(0, 9), st.floats(0, 1), st.floats(-12, 12), st.floats(-8, 6))
def test_the_binomial_keeps_its_digits_for_any_trials_and_variance(power, share, mean, spread):
    trials, std = 10.0**power, np.exp(spread / 2)
    y = np.round(share * trials)
    found = binomial_terms(y, trials, mean, std**2)

    def loss(z):
        low = -abs(mean)
        return (np.logaddexp(0, low + std * z) - np.logaddexp(0, low)) * stats.norm.pdf(z)

    rarer = (y, mean) if mean < 0 else (trials - y, -mean)
    at_mean = stats.binom.logpmf(rarer[0], trials, special.expit(rarer[1]))
    gap = integrate.quad(loss, -12, 12, points=[0, min(11, abs(mean) / std)], epsabs=1e-14)[0]
    assert_allclose(found, [at_mean, at_mean - trials * gap], rtol=2e-6, atol=1e-5)


def test_many_trials_vary_as_their_probability_does():
    found = observed(jk.Binomial(), [-3.0], 1e-5, {"trials": 1e12})
    slope = special.expit(3) * special.expit(-3)
    assert_allclose(found.variance, 1e12 * slope + (1e7 * slope) ** 2, rtol=1e-6)


@pytest.mark.slow
def test_successes_are_so_many_labels_and_an_exposure_is_an_offset():
    trials, y = np.array([3, 0, 5, 1, 2, 4]), np.array([1, 0, 5, 0, 1, 3])
    labels, weight = np.repeat([1, 0], 6), np.r_[y, trials - y]
    for inference in (jk.Variational(), jk.Laplace()):

        def value(likelihood, X, y, inference=inference, **given):
            return lml(jk.LatentGP(KERNEL, likelihood, inference=inference), X, y, given=given)

        expected = value(jk.Bernoulli(), np.r_[X, X], labels, weight=weight)
        expected += np.log(special.comb(trials, y)).sum()
        assert_allclose(value(jk.Binomial(), X, y, trials=trials), expected, rtol=1e-7)
    seen = trials > 0
    expected = value(jk.Poisson(), X[seen], y[seen], offset=np.log(trials[seen]))
    assert_allclose(value(jk.Poisson(), X, y, exposure=trials), expected)


@pytest.mark.slow
def test_further_zeros_of_a_positive_number_say_nothing_of_f():
    y = np.array([0, 1.3, 0.2, 0, 4.0, 2.2])
    inflated, plain = (jk.LatentGP(KERNEL, a) for a in (jk.ZeroInflated(GAMMA, 0.3), GAMMA))
    expected = lml(plain, X, y, where=y > 0) + 2 * np.log(0.3) + 4 * np.log(0.7)
    assert_allclose(lml(inflated, X, y), expected, rtol=1e-7)
    found = observed(inflated.likelihood, [0.0, 0.0], 0.0, {})
    assert_allclose(np.exp(found.log_density([0, 1])), [0.3, 0.7 * stats.gamma(2, 0, 0.5).pdf(1)])
    assert_allclose(np.array(found.interval(0.2))[:, 0], stats.gamma(2, 0, 0.5).ppf([1 / 7, 3 / 7]))
    assert_array_equal(found.interval(0.5)[0], 0)


def test_a_users_count_takes_further_zeros_and_then_bounds():
    likelihood, own = jk.Censored(jk.ZeroInflated(Geometric(), 0.25)), stats.geom(0.5, loc=-1)
    found = observed(likelihood, [0.0] * 4, 0.0, {"censored": [0, 0, 1, -1]})
    expected = [0.25 + 0.75 * own.pmf(0), 0.75 * own.pmf(3), 0.75 * own.sf(3), 1 - 0.75 * own.sf(2)]
    assert_allclose(np.exp(found.log_density([0, 3, 3, 3])), expected, rtol=1e-6)
    assert_allclose([found.mean[0], found.variance[0]], [0.75, 0.75 * 3 - 0.75**2])


def test_further_zeros_thin_the_covariance():
    def covariance(likelihood):
        gp = jk.LatentGP(KERNEL, likelihood)
        return jk.predict(gp, X[:2], noisy=True, full_covariance=True)

    plain, found = covariance(jk.Poisson()), covariance(jk.ZeroInflated(jk.Poisson(), 0.25))
    assert_allclose(found.covariance[0], [found.variance[0], 0.75**2 * plain.covariance[0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("points", [None, pytest.param(X[:4], marks=pytest.mark.release)])
def test_a_trend_beside_any_likelihood_is_a_flat_prior(points):
    class Noise(jk.Likelihood):  # not known to be log-concave
        def log_density(self, y, f):
            return jax.scipy.stats.norm.logpdf(y, f, 0.5)

    def answers(gp):
        y, where = 100 + np.sin(3 * X), X[4] != X
        posterior = jk.condition(gp, X, y, where=where)
        value, slopes = jax.value_and_grad(lml)(gp, X, y, where=where)
        found = jk.predict(posterior, [-1.0, 2.5], full_covariance=True)
        return jax.tree.leaves((value, slopes.kernel, found, posterior.trend))

    gp = jk.GP(KERNEL, jk.Trend([0]), 0.25, jk.Exact() if points is None else jk.Sparse(points))
    latent = jk.LatentGP(KERNEL, Noise(), gp.mean, inference=jk.Variational(points))
    for found, expected in zip(answers(latent), answers(gp), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


def test_an_ordered_category_is_read_as_its_codes():
    levels, codes = ["poor", "fair", "good"], [0, 2, 1, 2, 0, 1]
    labels, gp = np.array(levels)[codes], jk.LatentGP(KERNEL, jk.Ordinal(3))
    ordered = pd.Series(labels, dtype=pd.CategoricalDtype(levels, ordered=True))
    prediction = jk.predict(gp, X, noisy=True)
    for y in (ordered, ordered.to_frame(), ordered.array, pl.Series(labels, dtype=pl.Enum(levels))):
        assert lml(gp, X, y) == lml(gp, X, codes)
        assert_array_equal(prediction.log_density(y), prediction.log_density(codes))
    assert lml(gp, X, ordered.where(X < 4), where=X < 4) == lml(gp, X, codes, where=X < 4)
    for y in (pd.Series(labels), ordered.cat.as_unordered(), ordered.cat.add_categories("fine")):
        with pytest.raises(ValueError, match="Ordinal takes 3"):
            lml(gp, X, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "frozen", "is_held"),
    [
        (jk.ConstantMean(), ["kernel"], True),
        (jk.ConstantMean(), ["kernel", "mean"], False),
        pytest.param(jk.Trend(lambda x: 2.0), ["kernel"], True, marks=pytest.mark.release),
    ],
)
def test_the_cuts_leave_the_level_to_a_mean_that_has_one(mean, frozen, is_held):
    y, x = np.repeat([0, 1, 2], [20, 60, 120]), np.arange(200.0)
    inference = jk.Laplace(jk.Sparse([0.0]))
    gp = jk.LatentGP(jk.Constant(1e-9), jk.Ordinal(3), mean, inference=inference)
    model = jk.fit(gp, x, y, frozen=[*frozen, "inference"]).model
    level = jk.predict(jk.condition(model, x, y), [0.0]).mean
    assert_allclose(model.likelihood.cuts - level, special.logit([0.1, 0.4]), atol=0.02)
    assert (model.likelihood.centre == 0) == is_held


@pytest.mark.parametrize(
    ("likelihood", "y", "given", "message"),
    [
        (jk.Binomial(), [1, 4], {"trials": 3}, "4.0 at row 1.*trials"),
        (jk.Binomial(), [1, 0.5], {"trials": 3}, "0.5 at row 1"),
        (jk.Binomial(), [1, 1], {"trials": [3, 2.5]}, r"\['trials'\] has 2.5 at row 1"),
        (jk.Binomial(), [1, 1], {}, "lacks the key 'trials'"),
        (jk.Poisson(), [1, 1], {"exposure": [1, -2]}, r"\['exposure'\] has -2.0 at row 1"),
        (jk.Poisson(), [1, 1], {"exposure": [1, 0]}, "at row 1.*exposure"),
        (jk.Gamma(), [1, 0], {}, "at row 1.*ZeroInflated"),
        (jk.Beta(), [0.5, 1], {}, "at row 1.*strictly"),
        (jk.Ordinal(3), [1, 3], {}, "at row 1.*from 0 to 2"),
        (jk.ZeroInflated(jk.Binomial()), [0, 4], {"trials": 3}, "at row 1"),
        (jk.Censored(jk.Normal()), [1, 1], {}, "lacks the key 'censored'"),
        (jk.Censored(jk.Normal()), [1, 1], {"censored": [0, 2]}, "2.0 at row 1"),
        (jk.Censored(jk.Poisson()), [1, 0], {"censored": -1}, "at row 1.*bound"),
        (jk.Censored(jk.Binomial()), [1, 3], {"censored": 1, "trials": 3}, "at row 1.*bound"),
    ],
)
def test_what_is_ruled_out_is_refused_by_row(likelihood, y, given, message):
    with pytest.raises(ValueError, match=message):
        lml(jk.LatentGP(KERNEL, likelihood), X[:2], y, given=given)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jk.Censored(jk.Softmax(3)), "_cdf"),
        (lambda: jk.Censored(jk.Normal), "instance"),
        (lambda: jk.ZeroInflated(jk.Normal()), "counts or positive"),
        (lambda: jk.ZeroInflated(jk.Censored(jk.Poisson())), "outermost"),
        (lambda: jk.ZeroInflated(jk.Poisson(), 1), "below 1"),
        (lambda: jk.Ordinal(3, cuts=[1, 0]), "increasing"),
        (lambda: jk.Ordinal(3, cuts=[1]), r"\(2,\)"),
    ],
)
def test_unsuitable_parts_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
