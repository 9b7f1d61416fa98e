import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxkern as jk
from jaxkern.inference.sites import tiled
from tests.problems import assert_trees_close

rng = np.random.default_rng(0)
X, Z, QUERIES = rng.uniform(0, 6, 30), np.linspace(0, 6, 7), np.linspace(-1, 7, 5)
Y = np.sin(X) + 0.3 * rng.standard_normal(30)
KERNEL, MEAN, KEY = jk.Matern52(1.2, 0.8), jk.ConstantMean(0.2), jax.random.key(0)


class Normal(jk.Likelihood):
    variance: jax.Array = jk.positive()

    def log_density(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))


def answers(gp, X=X, y=Y, **options):
    prediction = jk.predict(jk.condition(gp, X, y, **options), QUERIES, full_covariance=True)
    return jk.log_marginal_likelihood(gp, X, y, **options), prediction


METHODS = {
    "Laplace": (jk.Laplace(), jk.Exact()),
    "dense": (jk.Variational(), jk.Exact()),
    "inducing points": (jk.Variational(Z), jk.Sparse(Z)),
}
each_method = pytest.mark.parametrize(("method", "twin"), METHODS.values(), ids=METHODS)


@each_method
def test_a_users_gaussian_likelihood_gives_the_regression(method, twin):
    ours = jk.LatentGP(KERNEL, Normal(0.1), MEAN, inference=method)
    assert_trees_close(answers(ours), answers(jk.GP(KERNEL, MEAN, 0.1, twin)), 1e-6)


@pytest.mark.slow
@each_method
def test_a_users_parameters_are_fitted_as_a_noise_variance_is(method, twin):
    frozen = None if isinstance(twin, jk.Exact) else "inference"
    ours, theirs = (
        jk.fit(gp, X, Y, frozen=frozen).model
        for gp in (jk.LatentGP(KERNEL, Normal(1), inference=method), jk.GP(KERNEL, inference=twin))
    )
    assert_allclose(ours.likelihood.variance, theirs.noise_variance, rtol=2e-3)
    assert_trees_close(ours.kernel, theirs.kernel, 5e-3)


@pytest.mark.slow
@each_method
def test_derivatives_and_gaps_are_observed_as_in_a_regression(method, twin):
    rows = jk.observe.stack(X[:20], jk.observe.derivatives(X[20:]))
    where = np.arange(30) % 4 > 0
    data = rows, np.where(where, Y, np.nan)
    ours = answers(jk.LatentGP(KERNEL, Normal(0.1), MEAN, inference=method), *data, where=where)
    assert_trees_close(ours, answers(jk.GP(KERNEL, MEAN, 0.1, twin), *data, where=where), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "y", "method"),
    [
        (jk.Bernoulli(), Y > 0, jk.Laplace()),
        (jk.Softmax(3), np.digitize(Y, [-0.4, 0.4]), jk.Variational(Z)),
    ],
)
def test_folds_under_vmap_equal_dropping_their_rows(likelihood, y, method):
    gp, folds = jk.LatentGP(KERNEL, likelihood, inference=method), np.arange(30) % 2 == [[0], [1]]
    found = jax.vmap(lambda where: answers(gp, X, y, where=where))(folds)
    expected = answers(gp, X[folds[1]], y[folds[1]])
    assert_trees_close(jax.tree.map(lambda leaf: leaf[1], found), expected, 1e-5)


@pytest.mark.slow
def test_leave_one_out_is_that_of_the_regression():
    gp = jk.LatentGP(KERNEL, Normal(0.1), MEAN, inference=jk.Variational())
    expected = jk.leave_one_out(jk.GP(KERNEL, MEAN, 0.1), X, Y).log_density(Y)
    assert_allclose(jk.leave_one_out(gp, X, Y).log_density(Y), expected, atol=1e-6)


def test_a_likelihood_without_moments_gives_densities_and_names_the_hooks():
    prediction = jk.predict(jk.LatentGP(KERNEL, Normal(0.1), MEAN), QUERIES, noisy=True)
    assert_allclose(prediction.log_density(QUERIES), stats.norm.logpdf(QUERIES, 0.2, 0.9**0.5))
    with pytest.raises(ValueError, match="Normal does not define _conditional_moments"):
        _ = prediction.mean
    with pytest.raises(ValueError, match="Normal does not define _cdf"):
        prediction.interval()


def test_a_likelihood_is_read_at_each_call_and_a_posterior_keeps_it():
    noise = [0.1]

    class Global(jk.Likelihood):
        def log_density(self, y, f):
            return jax.scipy.stats.norm.logpdf(y, f, noise[0] ** 0.5)

    gp = jk.LatentGP(KERNEL, Global())
    old, noise[0] = jk.condition(gp, X, Y), 0.5
    for posterior, variance in [(old, 0.1), (jk.condition(gp, X, Y), 0.5)]:
        twin = jk.condition(jk.GP(KERNEL, noise_variance=variance), X, Y)
        found, expected = (jk.predict(p, X, noisy=True).log_density(Y) for p in (posterior, twin))
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
def test_streaming_in_tiles_gives_the_bound_of_sparse_and_its_gradient(monkeypatch):
    monkeypatch.setattr(tiled, "_KEPT", 0)
    x = np.linspace(0, 6, 5000)
    ours, theirs = (
        jax.value_and_grad(jk.log_marginal_likelihood)(gp, x, np.sin(x))
        for gp in (
            jk.LatentGP(KERNEL, Normal(0.1), MEAN, inference=jk.Variational(Z)),
            jk.GP(KERNEL, MEAN, 0.1, jk.Sparse(Z)),
        )
    )
    assert_allclose(ours[0], theirs[0], rtol=1e-9)
    assert_allclose(ours[1].inference.inducing_points, theirs[1].inference.inducing_points, 1e-5)
    assert_allclose(ours[1].likelihood.variance, theirs[1].noise_variance, rtol=1e-6)


@pytest.mark.slow
def test_each_latent_function_keeps_its_own_kernel_and_mean():
    kernels, means = (KERNEL, jk.RBF(3.0, 0.3)), (MEAN, jk.ConstantMean(-2))
    gp = jk.LatentGP(kernels, jk.Heteroscedastic(), means, inference=jk.Variational(Z))
    posterior = jk.condition(gp, X, Y)
    far = jk.predict(posterior, [100.0])
    assert_allclose([far.mean[0], far.variance[0]], [[0.2, -2], [0.8, 0.3]])
    near, draws = jk.predict(posterior, QUERIES), jk.sample(KEY, posterior, QUERIES, 20_000)
    assert_allclose(jk.evaluate(posterior.mean_function, QUERIES), near.mean, atol=1e-8)
    assert_allclose([draws.mean(axis=0), draws.var(axis=0)], [near.mean, near.variance], atol=0.03)


@pytest.mark.slow
@given(st.floats(-1, 1), st.floats(-2, 2), st.floats(-2, 1), st.integers(0, 99))
def test_outliers_leave_the_search_positive_definite(length, variance, scale, seed):
    y = Y + 30 * (np.random.default_rng(seed).random(30) < 0.2)
    kernel, likelihood = jk.RBF(10.0**length, 10.0**variance), jk.StudentT(3, 10.0**scale)
    gp = jk.LatentGP(kernel, likelihood, inference=jk.Variational(), max_steps=1000)
    found = jk.predict(jk.condition(gp, X, y), X)
    assert np.isfinite(found.mean).all() and (found.variance > 0).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: jk.LatentGP(KERNEL, jk.StudentT(), inference=jk.Laplace()),
            "StudentT.*not concave.*Variational",
        ),
        (
            lambda: jk.LatentGP(KERNEL, jk.Softmax(3), inference=jk.Laplace()),
            "3 latent functions.*Variational",
        ),
        (lambda: jk.LatentGP((KERNEL,) * 2, jk.Poisson()), "tuple of 2.*1 latent"),
        (lambda: jk.LatentGP(KERNEL, jk.Softmax(3), jk.Trend()), "ConstantMean.*Trend"),
        (
            lambda: jk.LatentGP(KERNEL, jk.Poisson(), inference=jk.Iterative()),
            r"Laplace\(Iterative",
        ),
        (lambda: jk.GP(KERNEL, inference=jk.Variational()), "Exact.*Sparse"),
        (lambda: jk.Variational(20), "select_inducing_points"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_laplace_refuses_a_users_likelihood_that_is_not_concave():
    class Cauchy(jk.Likelihood):
        def log_density(self, y, f):
            return jax.scipy.stats.cauchy.logpdf(y, f)

    with pytest.raises(ValueError, match="Cauchy.*Variational"):
        jk.condition(jk.LatentGP(KERNEL, Cauchy(), inference=jk.Laplace()), X, Y)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [(jk.Softmax(3), "3.0 at row 1.*from 0 to 2"), (jk.NegativeBinomial(), "0.5 at row 2.*count")],
)
def test_wrong_labels_and_counts_are_refused_by_name(likelihood, message):
    gp = jk.LatentGP(KERNEL, likelihood, inference=jk.Variational())
    with pytest.raises(ValueError, match=message):
        jk.condition(gp, [0, 1, 2], [0, 3, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize("method", [jk.Laplace(), jk.Variational()], ids=repr)
def test_large_counts_in_float32_are_right_or_refused(method):
    x, refused = np.linspace(0, 6, 30), 0
    for digits in range(1, 9):
        gp = jk.LatentGP(KERNEL, jk.Poisson(), jk.ConstantMean(2.3 * digits), inference=method)
        counts = np.random.default_rng(digits).poisson(10.0**digits * np.exp(np.sin(x)))
        try:
            single = jk.log_marginal_likelihood(gp, x.astype("float32"), counts)
        except (ValueError, jk.ConvergenceError) as error:
            assert "float64" in str(error)
            refused += 1
        else:
            assert_allclose(single, jk.log_marginal_likelihood(gp, x, counts), rtol=0.01)
    assert 0 < refused < 7
