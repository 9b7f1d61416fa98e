"""A mean with a flat prior, against the formulas of universal kriging."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxkern as jk
from tests.conformance.checks import (
    assert_float32_holds,
    assert_transformations_hold,
    joined,
    reloaded,
)
from tests.problems import assert_trees_close

X, QUERIES = np.array([0.3, 2.9, 1.1, 4.0, 0.7, 3.4, 1.9]), np.array([-1, 1.5, 6])
Y = 3 + X + np.sin(3 * X)
KERNEL = jk.Matern32(1.5, 2)
slow = pytest.mark.slow


def line(x):
    return jnp.array([1, x[0]])


def model(method=jk.Exact(), kernel=KERNEL):
    return jk.GP(kernel, jk.Trend(line), 0.1, method)


def kriged(X=X, y=Y, Z=QUERIES):
    """The evidence, the mean and covariance at Z, and those of β."""
    K, (H, h) = np.asarray(jk.gram(KERNEL, np.r_[X, Z])), (np.c_[x**0, x] for x in (X, Z))
    n = len(X)
    inverse = np.linalg.inv(C := K[:n, :n] + 0.1 * np.eye(n))
    V = np.linalg.inv(H.T @ inverse @ H)
    beta, gain = V @ H.T @ inverse @ y, K[n:, :n] @ inverse
    R = h - gain @ H
    value = (
        stats.multivariate_normal(H @ beta, C).logpdf(y) + np.linalg.slogdet(2 * np.pi * V)[1] / 2
    )
    return value, gain @ y + R @ beta, K[n:, n:] - gain @ K[:n, n:] + R @ V @ R.T, beta, V


@pytest.mark.parametrize(
    "method",
    [
        jk.Exact(),
        pytest.param(jk.Iterative(tol=1e-9, variance_tol=1e-8), marks=slow),
        pytest.param(jk.Sparse(X), marks=slow),
        pytest.param(jk.StateSpace(), marks=slow),
    ],
    ids=lambda method: type(method).__name__,
)
def test_every_method_gives_universal_kriging(method, tmp_path):
    gp, (value, mean, covariance, beta, V) = model(method), kriged()
    posterior = reloaded(jk.condition(gp, X, Y), tmp_path, gp)
    found = jk.predict(posterior, QUERIES, full_covariance=True)
    assert_allclose(jk.log_marginal_likelihood(gp, X, Y), value, rtol=1e-7)
    assert_trees_close(found, (mean, np.diag(covariance), covariance), 1e-7)
    assert_trees_close(posterior.trend, (beta, np.diag(V), V), 1e-7)
    assert_allclose(jk.evaluate(posterior.mean_function, QUERIES), mean, rtol=1e-7)


def answers(gp, dtype):
    posterior = jk.condition(gp, X.astype(dtype), Y)
    found = jk.predict(posterior, QUERIES), posterior.trend.std
    return joined(jk.log_marginal_likelihood(gp, X.astype(dtype), Y), *jax.tree.leaves(found))


@slow
def test_jit_vmap_grad_and_float32_hold():
    assert_transformations_hold(answers, model())
    assert_float32_holds(answers, model(), 1e-4)


@slow
def test_the_second_derivative_follows_the_coefficients():
    slope = jax.grad(lambda s: jk.log_marginal_likelihood(model(kernel=jk.Matern32(s)), X, Y))
    slopes, curvatures = jax.jit(jax.vmap(jax.value_and_grad(slope)))(
        jnp.array([1, 1.0001, 0.9999])
    )
    assert_allclose(curvatures[0], (slopes[1] - slopes[2]) / 0.0002, rtol=1e-6)


@slow
def test_gaps_columns_draws_and_leave_one_out():
    kept = np.arange(7) != 2
    value, mean, covariance, *_ = kriged(X[kept], Y[kept], X[2:3])
    other = kriged(X[kept], X[kept] ** 2)[0]
    found = jk.log_marginal_likelihood(model(), X, np.c_[Y, X**2], where=kept)
    assert_allclose(found, value + other)
    left_out = jk.leave_one_out(model(), X, Y)
    assert_allclose([left_out.mean[2], left_out.variance[2]], [mean[0], covariance[0, 0] + 0.1])
    draws = np.asarray(jk.sample(jax.random.key(0), jk.condition(model(), X, Y), QUERIES, 40_000))
    assert_allclose(draws.mean(axis=0), kriged()[1], atol=0.05)
    assert_allclose(np.cov(draws.T), kriged()[2], atol=0.15)


@slow
def test_a_trend_is_the_limit_of_a_wide_prior_for_slopes_outputs_and_components():
    rows, y = jk.observe.stack(X, jk.observe.derivatives(X)), np.r_[Y, 1 + 3 * np.cos(3 * X)]
    both, wide = KERNEL + jk.RBF(), jk.Constant(1e7) + jk.Linear(1e7)
    flat = jk.condition(model(kernel=both), rows, y)
    limit = jk.condition(jk.GP(both + wide, noise_variance=0.1), rows, y)
    for pair in [(flat, limit), (jk.component(flat, 1), jk.component(limit, 1))]:
        assert_trees_close(*(jk.predict(each, QUERIES) for each in pair), 1e-5)

    gp = jk.MultiOutputGP(KERNEL, 2, mean=jk.Trend(line), noise_variance=0.1)
    two = jk.condition(gp, X, np.c_[2 + 3 * X, 5 - X])
    assert_allclose(two.trend.mean, [[2, 5], [3, -1]])
    assert_allclose(jk.predict(two, [10]).mean, [[32, -5]])
    assert_allclose(two.mean_function(10.0), [32, -5])


@slow
def test_a_fit_is_unchanged_by_a_vast_trend_on_years():
    x, e = np.linspace(0, 10, 60), np.random.default_rng(0).normal(size=60)
    y = np.sin(2 * x) + 0.1 * e
    found, expected = (jk.fit(model(), *data).model for data in [(x + 2000, y + 1e6 * x), (x, y)])
    assert_trees_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.predict(model(), X), "prior is flat"),
        (lambda: jk.sample(jax.random.key(0), model(), X, 1), "prior is flat"),
        (lambda: jk.LatentGP(KERNEL, jk.Softmax(3), jk.Trend()), "Trend"),
        (lambda: jk.condition(model(), [1, 1, 1], [1, 2, 3]), "collinear"),
        (lambda: jk.update(jk.condition(model(), X, Y), X, Y), "Call condition"),
        (lambda: jk.condition(jk.GP(KERNEL), X, Y).trend, "no trend"),
    ],
)
def test_what_a_trend_cannot_do_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
