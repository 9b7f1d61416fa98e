import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import jaxkern as jk

rng = np.random.default_rng(0)
X = np.r_[rng.uniform(0, 6, 28), 2.0, 2.0]
LABELS = (np.sin(X) + 0.5 * rng.standard_normal(30) > 0).astype(int)
COUNTS = rng.poisson(np.exp(1 + np.sin(X)))
QUERIES = np.linspace(-1, 7, 9)

likelihood_and_gradient = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood))


def counts_model(lengthscale=1.2, variance=0.8, level=0.5, **options):
    kernel = jk.Matern32(lengthscale, variance)
    return jk.LatentGP(
        kernel, jk.Poisson(), jk.ConstantMean(level), **{"inference": jk.Laplace()} | options
    )


def labels_model(lengthscale=1.2, variance=3.0, inference=jk.Laplace()):
    return jk.LatentGP(jk.RBF(lengthscale, variance), jk.Bernoulli(), inference=inference)


both_methods = pytest.mark.parametrize("method", [jk.Laplace(), jk.Variational()], ids=["L", "V"])


def matern32(x, z, lengthscale, variance):
    a = np.sqrt(3) * np.abs(x[:, None] - z) / lengthscale
    return variance * (1 + a) * np.exp(-a)


def textbook(x, y, lengthscale=1.2, variance=0.8, level=0.5):
    """The Laplace evidence for counts, and f at the queries, with the mode from SciPy."""
    K, cross = (matern32(z, x, lengthscale, variance) for z in (x, QUERIES))
    f = scipy.optimize.root(
        lambda f: (f - level - K @ (y - np.exp(f)), np.eye(len(x)) + K * np.exp(f)),
        np.log(y + 1.0),
        jac=True,
        tol=1e-14,
    ).x
    a, W = y - np.exp(f), np.exp(f)
    value = scipy.stats.poisson.logpmf(y, W).sum() - a @ (f - level) / 2
    value -= np.linalg.slogdet(np.eye(len(x)) + K * W)[1] / 2
    explained = cross @ np.linalg.solve(K + np.diag(1 / W), cross.T)
    return value, level + cross @ a, matern32(QUERIES, QUERIES, lengthscale, variance) - explained


def test_labels_agree_with_scikit_learn():
    peer = GaussianProcessClassifier(ConstantKernel(3.0) * RBF(1.2), optimizer=None)
    peer.fit(X[:, None], LABELS)
    expected, slopes = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    value, gradient = likelihood_and_gradient(labels_model(), X, LABELS)
    assert_allclose(value, expected, rtol=1e-9)
    assert_allclose([3 * gradient.kernel.variance, 1.2 * gradient.kernel.lengthscale], slopes, 1e-6)
    prediction = jk.predict(jk.condition(labels_model(), X, LABELS == 1), QUERIES, noisy=True)
    # The peer's own mode and factor, by algorithm 3.2 of Rasmussen and Williams.
    fitted, cross = peer.base_estimator_, peer.kernel_(X[:, None], QUERIES[:, None])
    mean = (fitted.y_train_ - fitted.pi_) @ cross
    variance = 3 - np.sum(np.linalg.solve(fitted.L_, fitted.W_sr_[:, None] * cross) ** 2, axis=0)
    assert_allclose(prediction.latent.mean, mean, atol=1e-6)
    assert_allclose(prediction.latent.variance, variance, atol=1e-6)
    assert_allclose(prediction.mean, peer.predict_proba(QUERIES[:, None])[:, 1], atol=1e-3)


def test_counts_agree_with_the_textbook_formulas():
    value, mean, covariance = textbook(X, COUNTS)
    assert_allclose(likelihood_and_gradient(counts_model(), X, COUNTS)[0], value, rtol=1e-10)
    posterior = jk.condition(counts_model(), X, COUNTS)
    prediction = jk.predict(posterior, QUERIES, full_covariance=True)
    assert posterior.converged
    assert_allclose(prediction.mean, mean, atol=1e-9)
    assert_allclose(prediction.covariance, covariance, atol=1e-9)
    draws = jk.sample(jax.random.key(0), posterior, QUERIES, 20_000)
    assert_allclose(np.cov(draws.T), covariance, atol=0.03)


def test_first_and_second_derivatives_follow_the_mode():
    def likelihood(p):
        return jk.log_marginal_likelihood(counts_model(*p), X, COUNTS)

    def slope(p, h=1e-4):
        steps = h * np.eye(3)
        rises = [textbook(X, COUNTS, *p + s)[0] - textbook(X, COUNTS, *p - s)[0] for s in steps]
        return np.array(rises) / (2 * h)

    p, direction = np.array([1.2, 0.8, 0.5]), np.array([1.0, -0.5, 2.0])
    first, second = jax.jit(lambda p: jax.jvp(jax.grad(likelihood), (p,), (direction,)))(p)
    assert_allclose(first, slope(p), rtol=1e-6)
    assert_allclose(
        second, (slope(p + 1e-3 * direction) - slope(p - 1e-3 * direction)) / 2e-3, 1e-3
    )


def test_leave_one_out_is_close_to_refitting_without_each_row():
    def without(i):
        rows = (i + 1 + jnp.arange(29)) % 30
        posterior = jk.condition(
            counts_model(throw=False), jnp.asarray(X)[rows], jnp.asarray(COUNTS)[rows]
        )
        return jk.predict(posterior, jnp.asarray(X)[i, None])

    expected = jax.jit(jax.vmap(without))(jnp.arange(30))
    latent = jk.leave_one_out(counts_model(), X, COUNTS).latent
    assert_allclose(latent.mean, expected.mean[:, 0], atol=0.05)
    assert_allclose(latent.variance, expected.variance[:, 0], rtol=0.2)


@both_methods
@given(st.floats(-1, 2), st.floats(-3, 8))
def test_separable_classes_stay_finite_and_are_symmetric(method, length, variance):
    model, labels = labels_model(10.0**length, 10.0**variance, method), (X > 3).astype(int)
    ours, flipped = (likelihood_and_gradient(model, X, y) for y in (labels, 1 - labels))
    assert np.isfinite(jax.tree.leaves(ours)).all() and ours[0] < 0
    assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(flipped), rtol=1e-5, atol=1e-9)


@both_methods
@given(st.integers(2, 11), st.floats(-20, 40), st.booleans())
def test_large_counts_give_their_rate_from_any_prior_mean(method, digits, level, with_zeros):
    counts = np.round(10.0**digits * np.exp(np.sin(X))).astype(int) * ((X < 5) | (not with_zeros))
    model = counts_model(1.0, 25.0, level, inference=method)
    assert np.isfinite(jax.tree.leaves(likelihood_and_gradient(model, X, counts))).all()
    rates = np.exp(jk.predict(jk.condition(model, X, counts), X).mean)
    assert (np.abs(rates - counts) <= 3 * np.sqrt(counts + 10))[X < 4].all()


@pytest.mark.parametrize(("model", "y"), [(labels_model(), LABELS), (counts_model(), 300 * COUNTS)])
def test_float32_follows_float64(model, y):
    single = jax.tree.leaves(likelihood_and_gradient(model, X.astype(np.float32), y))
    assert single[0].dtype == np.float32
    assert_allclose(single, jax.tree.leaves(likelihood_and_gradient(model, X, y)), rtol=5e-3)


def test_a_single_row_in_a_column_keeps_its_shape():
    prediction = jk.predict(jk.condition(counts_model(), [1], [[4]]), QUERIES, noisy=True)
    assert prediction.mean.shape == (9, 1)
    assert_allclose(prediction.latent.mean[:, 0], textbook(np.ones(1), np.array([4]))[1])


@pytest.mark.slow
def test_too_few_steps_raise_or_are_reported():
    with pytest.raises(jk.ConvergenceError, match="max_steps.*After 2 steps"):
        jk.log_marginal_likelihood(counts_model(max_steps=2), X, COUNTS)
    with pytest.raises(jk.ConvergenceError):
        jk.condition(counts_model(max_steps=2), X, COUNTS)
    quiet = counts_model(max_steps=2, throw=False)
    assert jk.log_marginal_likelihood(quiet, X, COUNTS) == -np.inf
    assert not jk.condition(quiet, X, COUNTS).converged


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (labels_model(), [1, -1, 1], {}, "y has -1.0 at row 1.*0 or 1.*Bernoulli"),
        (labels_model(), ["a", "b", "a"], {}, "y holds text"),
        (counts_model(), [1, 2, 0.5], {}, "y has 0.5 at row 2.*count.*Poisson"),
        (counts_model(), [-1, 2, 0], {}, "y has -1.0 at row 0"),
        (counts_model(), np.ones((3, 2)), {}, r"\(3, 2\).*one output"),
        (counts_model(), [1, 2, 0], {"y_variance": 1.0}, "y_variance"),
    ],
)
def test_wrong_observations_are_refused_by_name(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        jk.condition(model, [0.0, 1.0, 2.0], y, **options)


def test_wrong_traced_labels_give_no_plausible_number():
    model = counts_model(throw=False)
    assert jax.jit(jk.log_marginal_likelihood)(model, X, COUNTS + 0.5) == -np.inf


def test_a_likelihood_must_be_an_instance():
    with pytest.raises(ValueError, match=r"must be Bernoulli\(\) or Poisson\(\)"):
        jk.LatentGP(jk.RBF(), jk.Bernoulli)


@pytest.mark.slow
def test_pima_reaches_the_known_likelihoods_and_errors(dataset):
    table = dataset("pima")
    test, y = table.pop("test") == 1, table.pop("diabetes")
    inputs = (table - table[~test].mean()) / table[~test].std(ddof=0)
    train = inputs[~test], y[~test]

    def errors(model):
        probability = jk.predict(jk.condition(model, *train), inputs[test], noisy=True).mean
        return np.sum((np.asarray(probability) > 0.5) != y[test])

    model = labels_model(3.0, 1.0)
    assert_allclose(jk.log_marginal_likelihood(model, *train), -106.513042, atol=1e-6)
    assert errors(model) == 69
    model = jk.fit(model, *train).model
    assert_allclose(jk.log_marginal_likelihood(model, *train), -102.7210, atol=1e-4)
    assert errors(model) == 67


@pytest.mark.slow
def test_the_coal_mining_rate_falls_and_its_band_holds_the_averages(dataset):
    year, counts = dataset("coal_yearly").to_numpy().T
    posterior = jk.condition(jk.fit(counts_model(), year, counts).model, year, counts)
    prediction = jk.predict(posterior, year, noisy=True)
    lower, upper = np.exp(prediction.latent.interval(0.95))
    for first, last in [(1851, 1885), (1895, 1925)]:
        period = (year >= first) & (year <= last)
        assert lower[period].mean() < counts[period].mean() < upper[period].mean()
    assert upper[year == 1910] < lower[year == 1870]
    fewest, most = prediction.interval(0.9)
    assert np.mean((fewest <= counts) & (counts <= most)) >= 0.9
