import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

import jaxkern as jk

RNG = np.random.default_rng(0)
X = np.linspace(0, 1, 30)
Y = np.sin(6 * X) + 0.05 * RNG.standard_normal(30)
NEW = np.linspace(-0.1, 1.1, 30)


def matern(x, z, lengthscale=0.3):
    a = 3**0.5 * jnp.abs(x[:, None] - z) / lengthscale
    return (1 + a) * jnp.exp(-a)


def bordered(x, y, ridge, new, lengthscale=0.3):
    """Predictions of the saddle-point system with a linear trend."""
    M = jnp.stack([x, jnp.ones_like(x)], 1)
    A = jnp.block(
        [[matern(x, x, lengthscale) + ridge * jnp.eye(len(x)), M], [M.T, np.zeros((2, 2))]]
    )
    solved = jnp.linalg.solve(A, jnp.append(y, np.zeros(2)))
    return matern(new, x, lengthscale) @ solved[:-2] + solved[-2] * new + solved[-1]


def test_kernel_ridge_equals_scikit_learn_and_the_posterior_mean():
    values = jk.evaluate(jk.kernel_ridge(jk.RBF(0.3), list(X), pd.Series(Y), 0.01), NEW)
    peer = KernelRidge(alpha=0.01, kernel="rbf", gamma=0.5 / 0.3**2).fit(X[:, None], Y)
    assert_allclose(values, peer.predict(NEW[:, None]), atol=1e-10)
    posterior = jk.condition(jk.GP(jk.RBF(0.3), noise_variance=0.01), X, Y)
    assert_allclose(values, jk.predict(posterior, NEW).mean, atol=1e-10)


def test_an_intercept_is_not_penalised_and_can_be_frozen():
    y, far = np.full(30, 1000), np.linspace(0, 100, 30)
    f = jk.kernel_ridge(jk.RBF(0.3), X, y, 1.0, mean=jk.ConstantMean())
    assert_allclose(jk.evaluate(f, far), 1000, rtol=1e-13)
    f = jk.kernel_ridge(jk.RBF(0.3), X, y, 1.0, mean=jk.ConstantMean(7), frozen=lambda f: f.mean)
    assert f(100.0) == 7


@pytest.mark.parametrize("solver", [None, "iterative"])
def test_values_and_gradients_equal_those_of_the_bordered_system(solver):
    solver = solver and jk.Iterative(rank=8, tol=1e-11)

    def ours(lengthscale, ridge, y):
        mean = jk.LinearMean(0.0)
        f = jk.kernel_ridge(jk.Matern32(lengthscale), X, y, ridge, mean=mean, solver=solver)
        return jnp.sum(jk.evaluate(f, NEW) ** 2)

    def plain(lengthscale, ridge, y):
        return jnp.sum(bordered(X, y, ridge, NEW, lengthscale) ** 2)

    got, want = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(0.3, 0.01, Y) for f in (ours, plain))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, atol=1e-8), got, want)


def test_an_iterative_solve_that_is_cut_off_raises():
    with pytest.raises(jk.ConvergenceError, match="Conjugate gradients"):
        jk.kernel_ridge(jk.Matern32(0.3), X, Y, 1e-6, solver=jk.Iterative(rank=1, max_steps=2))


def test_a_linear_trend_on_timestamps_loses_no_accuracy():
    times = 1.7e9 + np.arange(30)
    f = jk.kernel_ridge(jk.Matern32(0.3 * 29), times, Y, 0.01, mean=jk.LinearMean(0.0))
    assert_allclose(jk.evaluate(f, times), bordered(X, Y, 0.01, X), atol=1e-6)


class Decay(jk.ZeroMean):
    rate: jax.Array = jk.positive()

    def __call__(self, x):
        return jnp.exp(-self.rate * x[0])


def test_a_nonlinear_mean_is_solved_for_and_differentiated():
    def rate(truth):
        return jk.kernel_ridge(jk.RBF(0.3), X, jnp.exp(-truth * X), 0.1, mean=Decay(1.0)).mean.rate

    assert_allclose(jax.jit(jax.value_and_grad(rate))(3.0), (3, 1), rtol=1e-7)
    with pytest.raises(ValueError, match="not linear in its parameters"):
        jk.kernel_ridge_loo(jk.RBF(0.3), X, Y, [0.1], mean=Decay(1.0))


def test_the_ridgeless_limit_is_the_interpolant():
    limit = jk.evaluate(jk.interpolate(jk.Matern32(0.3), X, Y), NEW)
    for ridge in [1e-6, 1e-9, 0]:
        values = jk.evaluate(jk.kernel_ridge(jk.Matern32(0.3), X, Y, ridge), NEW)
        assert_allclose(values, limit, atol=1e4 * ridge + 1e-12)


def test_leave_one_out_errors_and_gradients_equal_refits():
    ridges, others = np.array([1e-4, 0.1]), np.array([np.delete(range(30), i) for i in range(30)])

    def ours(lengthscale):
        return jk.kernel_ridge_loo(jk.Matern32(lengthscale), X, Y, ridges, mean=jk.LinearMean(0.0))

    def refits(lengthscale):
        def error(ridge):
            refit = jax.vmap(lambda x, y, new: bordered(x, y, ridge, new, lengthscale))
            return jnp.mean((refit(X[others], Y[others], X[:, None])[:, 0] - Y) ** 2)

        return jax.vmap(error)(ridges)

    got, want = (jax.jit(lambda f=f: (f(0.3), jax.jacrev(f)(0.3)))() for f in (ours, refits))
    assert_allclose(got, want, rtol=1e-7)


def test_leave_one_out_refits_an_intercept_that_outputs_share():
    y, k, mean = np.stack([Y, 3 + Y**2], 1), jk.Matern32(0.3), jk.ConstantMean()
    fits = [
        jk.kernel_ridge(k, np.delete(X, i), np.delete(y, i, 0), 0.1, mean=mean) for i in range(30)
    ]
    errors = np.array([f(x) for f, x in zip(fits, X, strict=True)]) - y
    assert_allclose(jk.kernel_ridge_loo(k, X, y, 0.1, mean=mean), np.mean(errors**2))


def test_a_ridge_below_working_precision_is_flagged():
    errors = jk.kernel_ridge_loo(jk.RBF(0.3), X, Y, [0, 0.01])
    held_out = jk.leave_one_out(jk.GP(jk.RBF(0.3), noise_variance=0.01), X, Y).mean
    assert_allclose(errors, [np.inf, np.mean((held_out - Y) ** 2)])
    with pytest.raises(jk.ConvergenceError, match="Raise ridge"):
        jk.kernel_ridge(jk.RBF(0.3), X, Y, 1e-17)


def test_interpolation_is_accurate_on_a_singular_gram_matrix():
    x, between = np.linspace(0, 1, 200), np.linspace(0, 1, 777)
    f = jk.interpolate(jk.RBF(0.3), x, np.sin(6 * x))
    assert_allclose(jk.evaluate(f, between), np.sin(6 * between), atol=1e-6)


def test_ties_interpolate_only_if_they_agree():
    f = jk.interpolate(jk.RBF(), [0, 0, 1], [1, 1, 2])
    assert_allclose(jk.evaluate(f, [0, 0, 1]), [1, 1, 2], rtol=1e-12)
    with pytest.raises(ValueError, match="kernel_ridge"):
        jk.interpolate(jk.RBF(), [0, 0, 1], [1, 3, 2])


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_noise_that_no_coefficients_reproduce_raises_with_the_miss(unit):
    with pytest.raises(jk.ConvergenceError, match=r"kernel_ridge.*misses by \d"):
        jk.interpolate(jk.RBF(0.3), X, unit * Y)


def test_a_failed_interpolation_under_vmap_is_nan_or_an_error():
    def fit(y, throw):
        return jk.interpolate(jk.RBF(), [0, 0, 1], y, throw=throw)(0.0)

    ys = jnp.array([[1.0, 1, 2], [1, 3, 2]])
    assert_allclose(jax.jit(jax.vmap(lambda y: fit(y, False)))(ys), [1, np.nan])
    with pytest.raises(Exception, match="kernel_ridge"):
        jax.jit(lambda y: fit(y, True))(ys[1]).block_until_ready()


@given(st.floats(-1e6, 1e6), st.integers(-8, 8))
def test_interpolants_follow_shifts_and_units_in_each_output(shift, power):
    y = np.stack([Y, (Y + shift) * 10.0**power], 1)
    values = jk.evaluate(jk.interpolate(jk.Matern32(0.3), X, y, mean=jk.ConstantMean([0, 0])), NEW)
    assert_allclose(values[:, 1] / 10.0**power - shift, values[:, 0], atol=1e-7)


def test_one_row_and_float32_work():
    assert_allclose(jk.interpolate(jk.RBF(), [2.0], [3.0], mean=jk.LinearMean(0.0))(2.0), 3)
    x, y = X.astype(np.float32), Y.astype(np.float32)
    values = jk.evaluate(jk.kernel_ridge(jk.Matern32(0.3), x, y, 0.01, mean=jk.LinearMean(0.0)), x)
    assert values.dtype == np.float32
    assert_allclose(values, bordered(X, Y, 0.01, X), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[:5], 1.0), r"\(5,\).*\(30, 1\)"),
        (([], [], 1.0), "at least one row"),
        ((X, Y * np.nan, 1.0), "y has nan at row 0"),
        ((X, Y, -1.0), "ridge has -1"),
        ((X, Y, [1.0, 2.0]), "ridge has shape"),
        ((np.zeros(200_000), np.zeros(200_000), 1.0), "GB.*Iterative"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        jk.kernel_ridge(jk.RBF(), *arguments)


@pytest.mark.parametrize(("ridge", "unit"), [(0.1, 1.0), (0.1, 1e40), (1e-7, 1.0)])
def test_a_factor_in_float32_is_refined_to_float64_or_passed_over(ridge, unit, monkeypatch):
    monkeypatch.setattr("jaxkern.rkhs.ridge._REFINED_FROM", 600)
    x = np.random.default_rng(1).uniform(0, 9, 600)
    y, K = np.c_[np.sin(x), 0 * x] * unit**0.5, np.array(matern(x, x)) + ridge * np.eye(600)
    kernel, mean = jk.Matern32(0.3, unit), jk.ConstantMean(np.zeros(2))
    found = jk.kernel_ridge(kernel, x, y, ridge * unit, mean=mean)
    misses = K @ found.coefficients * unit + found.mean.value - y
    assert_allclose(misses / unit**0.5, 0, atol=1e-11)
    assert_allclose(found.coefficients.sum(axis=0) * unit**0.5, 0, atol=1e-7)
