"""Any likelihood over any method, against the dense optimum from SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.problems import assert_trees_close

rng = np.random.default_rng(0)
T, QUERIES = np.r_[rng.uniform(0, 6, 22), 2.0, 2.0], np.linspace(-1, 7, 5)
COUNTS = rng.poisson(np.exp(0.5 + np.sin(T)))
LINE = jk.Trend(lambda x: jnp.array([1.0, x[0]]))


def matern(s, t, lengthscale, variance):
    a = np.sqrt(3) * np.abs(s[:, None] - t) / lengthscale
    return variance * (1 + a) * np.exp(-a)


def optimum(at_mode, trend, lengthscale=1.2, variance=0.8, constant=0.0):
    """The evidence of counts, f at the queries, and the cavities, from the precision of f.

    The rates λ = E exp f, or exp f at the mode, are both the sites' precisions and y less a.
    """
    K, cross, own = (
        matern(*pair, lengthscale, variance) + constant
        for pair in [(T, T), (QUERIES, T), (QUERIES, QUERIES)]
    )
    H, H_new = (np.vander(t, 2 * trend, increasing=True) for t in (T, QUERIES))

    def regression(rates):
        inverse = np.linalg.inv(np.block([[K + np.diag(1 / rates), H], [H.T, 0 * H.T @ H]]))
        both = np.hstack([K, H])
        return inverse, np.diag(K - both @ inverse @ both.T)

    def conditions(x):
        rates, beta = np.exp(x[: len(T)]), x[len(T) :]
        f = H @ beta + K @ (COUNTS - rates)
        return np.r_[
            f + (not at_mode) * regression(rates)[1] / 2 - x[: len(T)], (COUNTS - rates) @ H
        ]

    x = scipy.optimize.root(conditions, np.r_[np.log(COUNTS + 1), 0 * H[0]], tol=1e-13).x
    rates, beta = np.exp(x[: len(T)]), x[len(T) :]
    (inverse, v), a = regression(rates), COUNTS - rates
    f, both = H @ beta + K @ a, np.hstack([cross, H_new])
    value = np.sum(COUNTS * f - rates - scipy.special.gammaln(COUNTS + 1)) - a @ K @ a / 2
    value += (np.linalg.slogdet(inverse)[1] - np.log(rates).sum() + (not at_mode) * rates @ v) / 2
    cavity = v / (1 - rates * v)
    return (
        value + trend * np.log(2 * np.pi),
        (H_new @ beta + cross @ a, np.diag(own - both @ inverse @ both.T)),
        (f - cavity * a, cavity),
    )


class Inverted(jk.Conditioned):
    inverse: jax.Array

    def moments(self, kernel, X):
        return jk.gram(kernel, X, self.centers) @ self.coefficients, jnp.diag(
            self.covariance(kernel, X)
        )

    def covariance(self, kernel, X):
        cross = jk.gram(kernel, X, self.centers)
        return jk.gram(kernel, X) - cross @ self.inverse @ cross.T


class ByInverse(jk.Inference):
    """A user's method, with the two hooks that it must have."""

    def _evidence(self, kernel, X, residual, noise):
        C = jk.gram(kernel, X) + jnp.diag(noise)
        return jk.Evidence(
            jax.scipy.stats.multivariate_normal.logpdf(residual.T, 0 * noise, C).sum()
        )

    def _condition(self, kernel, X, residual, noise):
        inverse = jnp.linalg.inv(jk.gram(kernel, X) + jnp.diag(noise))
        return Inverted(X, inverse @ residual, 0.0, inverse)


def case(method, at_mode=False, trend=False, constant=0.0, tolerance=1e-6, quick=False):
    name = f"{'Laplace' if at_mode else 'Variational'}-{type(method).__name__}-{trend}-{constant}"
    marks = [] if quick else [pytest.mark.slow]
    return pytest.param(method, at_mode, trend, constant, tolerance, id=name, marks=marks)


def model(method, at_mode=False, trend=False, constant=0.0, lengthscale=1.2, variance=0.8):
    kernel = jk.Matern32(lengthscale, variance)
    kernel = kernel + jk.Constant(constant) if constant else kernel  # which takes the other filter
    inference = jk.Laplace(method) if at_mode else method
    return jk.LatentGP(kernel, jk.Poisson(), LINE if trend else jk.ZeroMean(), inference=inference)


@pytest.mark.parametrize(
    ("method", "at_mode", "trend", "constant", "tolerance"),
    [
        case(jk.Exact(), quick=True),
        case(jk.StateSpace(), quick=True),
        case(jk.StateSpace(), trend=True, constant=0.5),
        case(jk.Sparse(T[:-1]), trend=True, tolerance=1e-5),
        case(ByInverse()),
        case(jk.Exact(), at_mode=True, trend=True),
        case(jk.StateSpace(), at_mode=True),
        case(jk.Sparse(T[:-1]), at_mode=True, tolerance=1e-5),
        case(jk.Iterative(), at_mode=True, tolerance=1e-4),
    ],
)
def test_counts_have_the_dense_optimum_under_every_method(
    method, at_mode, trend, constant, tolerance
):
    gp = model(method, at_mode, trend, constant)
    value, moments, cavities = optimum(at_mode, trend, constant=constant)
    assert_allclose(jk.log_marginal_likelihood(gp, T, COUNTS), value, atol=tolerance)
    prediction = jk.predict(jk.condition(gp, T, COUNTS), QUERIES)
    assert_allclose(prediction.mean, moments[0], atol=tolerance)
    assert_allclose(prediction.variance, moments[1], atol=tolerance, rtol=0.01 * (tolerance > 1e-5))
    if isinstance(method, jk.Exact | jk.StateSpace) and trend:
        left_out = jk.leave_one_out(gp, T, COUNTS).latent
        assert_allclose([left_out.mean, left_out.variance], cavities, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "at_mode", "trend"),
    [(jk.Exact(), False, True), (jk.StateSpace(), False, False), (jk.StateSpace(), True, True)],
)
def test_derivatives_of_the_evidence_and_of_a_prediction_follow_the_sites(method, at_mode, trend):
    def ours(p):
        gp = model(method, at_mode, trend, lengthscale=p[0], variance=p[1])
        prediction = jk.predict(jk.condition(gp, T, COUNTS), QUERIES)
        return jk.log_marginal_likelihood(gp, T, COUNTS) + jnp.sum(
            prediction.mean + prediction.variance
        )

    def theirs(p):
        value, moments, _ = optimum(at_mode, trend, *p)
        return value + np.sum(moments)

    p = np.array([1.2, 0.8])
    slopes = [(theirs(p + step) - theirs(p - step)) / 2e-4 for step in 1e-4 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(ours))(p), slopes, rtol=1e-5)


@pytest.mark.slow
def test_the_bounds_second_derivative_follows_the_sites():
    def ours(s):
        return jk.log_marginal_likelihood(model(jk.Exact(), lengthscale=s), T, COUNTS)

    values = [optimum(False, False, 1.2 + step)[0] for step in (-1e-3, 0, 1e-3)]
    assert_allclose(jax.jit(jax.hessian(ours))(1.2), np.diff(values, 2) / 1e-6, rtol=1e-4)


@pytest.mark.slow
def test_gaps_are_dropped_rows_beside_a_trend():
    gp, where = model(jk.StateSpace(), trend=True), np.arange(24) % 3 > 0

    def answers(*data, **options):
        posterior = jk.condition(gp, *data, **options)
        return jk.log_marginal_likelihood(gp, *data, **options), posterior.trend

    gapped = answers(T, np.where(where, COUNTS, np.nan), where=where)
    assert_trees_close(gapped, answers(T[where], COUNTS[where]), 1e-6)


@pytest.mark.slow
def test_outliers_under_state_space_have_the_dense_optimum_and_its_draws():
    y = np.sin(T) + 0.1 * rng.normal(size=24) + np.where(np.arange(24) % 8, 0, 1.5)
    dense, linear = (
        jk.LatentGP(jk.Matern52(1.5), jk.StudentT(3, 0.1), inference=method)
        for method in (jk.Variational(), jk.StateSpace())
    )

    def answers(gp):
        prediction = jk.predict(jk.condition(gp, T, y), QUERIES, full_covariance=True)
        return jax.value_and_grad(jk.log_marginal_likelihood)(gp, T, y), prediction

    assert_trees_close(answers(linear), expected := answers(dense), 1e-5)
    posterior = jk.condition(linear, T, y)
    assert (posterior._state.noise < 0).any()
    draws = jk.sample(jax.random.key(0), posterior, QUERIES, 20_000)
    assert_allclose(draws.var(axis=0), expected[1].variance, rtol=0.04)


def test_a_likelihood_that_is_not_concave_is_refused_where_no_noise_can_hold_it():
    seasons = jk.LatentGP(jk.Periodic(), jk.StudentT(), inference=jk.StateSpace())
    with pytest.raises(ValueError, match=r"not concave.*Variational\(\)"):
        jk.condition(seasons, T, np.sin(T))


@pytest.mark.slow
def test_a_users_likelihood_that_proves_not_to_be_concave_is_refused():
    class Cauchy(jk.Likelihood):
        def log_density(self, y, f):
            return jax.scipy.stats.cauchy.logpdf(y, f, 0.2)

    y = np.sin(T) + 1.0 * (np.arange(24) == 22)
    with pytest.raises(jk.ConvergenceError, match="not concave"):
        jk.condition(jk.LatentGP(jk.RBF(), Cauchy(), inference=jk.Vecchia()), T, y)


def test_a_subclass_inherits_no_shortcut_of_the_formulas_that_it_replaces():
    def noisier(cls):
        class Noisier(cls):
            def _evidence(self, kernel, X, residual, noise):
                return super()._evidence(kernel, X, residual, noise + 10)

            def _condition(self, kernel, X, residual, noise):
                return super()._condition(kernel, X, residual, noise + 10)

        return Noisier

    with pytest.raises(ValueError, match="Noisier, which defines no _leave_one_out"):
        jk.leave_one_out(jk.GP(jk.RBF(), inference=noisier(jk.Exact)()), T, COUNTS)
    with pytest.raises(ValueError, match="batch_size.*subclass"):
        jk.fit(jk.GP(jk.RBF(), inference=noisier(jk.Sparse)(QUERIES)), T, COUNTS, batch_size=8)


def fitted(gp, X, y):
    return jk.condition(jk.fit(gp, X, y).model, X, y)


def test_labels_that_are_certain_are_predicted_so():
    x = np.linspace(-3, 3, 60)
    posterior = fitted(jk.LatentGP(jk.RBF(), jk.Bernoulli()), x, x > 0)
    assert (jk.predict(posterior, [0.5, 1, 2, 3], noisy=True).mean > 0.99).all()


@pytest.mark.slow
def test_clusters_far_apart_are_classified_with_confidence():
    from jaxkern.sklearn import GPClassifier

    labels = np.arange(120) % 2
    X, new = np.random.default_rng(0).normal(size=(2, 120, 2)) + 7 * labels[:, None]
    chances = GPClassifier().fit(X, labels).predict_proba(new)
    assert -np.log(chances[np.arange(120), labels]).mean() < 0.02


@pytest.mark.slow
def test_counts_that_are_mostly_zero_add_up_at_new_sites_and_laplace_refuses_its_own():
    def rate(X):
        return 0.01 + 30 * np.exp(-np.sum((X - 7) ** 2, axis=1) / 2)

    random, side = np.random.default_rng(0), np.linspace(0.25, 9.75, 20)
    X, cells = random.uniform(0, 10, (150, 2)), np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    counts = random.poisson(rate(X))
    posterior = fitted(jk.LatentGP(jk.RBF(), jk.Poisson(), jk.ConstantMean()), X, counts)
    assert_allclose(
        jk.predict(posterior, cells, noisy=True).mean.sum(), rate(cells).sum(), rtol=0.1
    )
    with pytest.raises(jk.ConvergenceError, match="twice the data's.*Variational"):
        jk.condition(
            jk.LatentGP(jk.RBF(2.0, 99.0), jk.Poisson(), inference=jk.Laplace()), X, counts
        )


@pytest.mark.slow
@pytest.mark.parametrize("mean", [jk.ZeroMean(), jk.ConstantMean()])
def test_twenty_zeros_predict_next_to_nothing(mean):
    x = np.arange(20.0)
    posterior = fitted(jk.LatentGP(jk.RBF(), jk.Poisson(), mean), x, 0 * x)
    assert jk.predict(posterior, x, noisy=True).mean.mean() < 0.2


@pytest.mark.slow
def test_a_kernel_that_guesses_twice_is_fitted_among_several_latent_functions():
    x = np.linspace(1, 5, 60)
    y = 2 * x + np.exp(x / 2 - 3) * np.random.default_rng(0).normal(size=60)
    posterior = fitted(jk.LatentGP((jk.Linear(), jk.RBF()), jk.Heteroscedastic()), x, y)
    assert_allclose(jk.predict(posterior, [2.0, 4.0], noisy=True).mean, [4, 8], atol=0.1)


@pytest.mark.release
def test_births_are_forecast_a_year_ahead(dataset):
    from benchmarks.sites import births

    dataset("births")
    found = births("Matern32")  # chosen with 1988 in view, so this only guards against a change
    assert found["RMSE of the logarithm"] <= 0.033 and 0.92 <= found["coverage"] <= 0.98
