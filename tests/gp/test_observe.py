"""Derivatives, integrals and operators, against differences and quadrature of the plain kernel."""

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern import observe
from tests.conformance.checks import (
    assert_float32_holds,
    assert_transformations_hold,
    joined,
    reloaded,
)
from tests.problems import Cauchy, cloud

KEY = jax.random.key(0)


def three(dtype=float):
    one = np.ones(1, dtype)
    return observe.stack(0 * one, observe.derivatives(one), observe.integrals(2 * one, 3 * one))


Y = [1, -1, 0.5]
METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(tol=1e-10, variance_tol=1e-8),
    "Sparse": jk.Sparse(np.linspace(-1, 4, 16)),
}


@pytest.mark.parametrize(
    "name", ["Exact", *(pytest.param(m, marks=pytest.mark.slow) for m in METHODS if m != "Exact")]
)
def test_a_value_a_slope_and_an_integral_give_the_known_posterior(name):
    gp, tolerance = (
        jk.GP(jk.RBF(), jk.ZeroMean(), 0.01, METHODS[name]),
        1e-5 if name == "Sparse" else 1e-8,
    )
    posterior = jk.condition(gp, three(), Y)
    prediction = jk.predict(posterior, [1.5])
    assert_allclose(
        joined(jk.log_marginal_likelihood(gp, three(), Y), prediction.mean, prediction.variance),
        [-3.38613207, 0.05831570, 0.25289474],
        atol=tolerance,
    )
    assert_allclose(posterior.mean_function(1.5), 0.05831570, atol=tolerance)


def laplacian(f, x):
    return jnp.trace(jax.hessian(f)(x))


def mixed(f, x):
    return x[0] * laplacian(f, x) + 2 * jax.grad(f)(x)[1] - f(x) + 3 * f(x / 2)


@pytest.mark.parametrize(
    "kernel",
    [
        jk.RBF([1, 2], 3),
        pytest.param(jk.Matern52(2), marks=pytest.mark.slow),
        pytest.param(Cauchy(2, 3), marks=pytest.mark.slow),
        pytest.param(jk.Periodic(2, 1, 3) + jk.Linear(), marks=pytest.mark.slow),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_an_operators_covariance_is_the_operator_on_both_sides_of_the_kernel(kernel):
    X = cloud(3, 2)[0]

    def plain(x, z):
        return mixed(lambda u: mixed(lambda v: kernel(u, v), z), x)

    expected = jax.jit(jax.vmap(jax.vmap(plain, (None, 0)), (0, None)))(X, X)
    assert_allclose(jk.gram(kernel, observe.linear(mixed, X, order=2)), expected, atol=1e-11)


def test_gradients_have_the_rbf_kernels_closed_form_in_the_order_of_ravel():
    X, scale = cloud(4, 3)[0], np.array([1, 2, 3])
    u = (X[:, None] - X) / scale**2
    K = np.exp(-0.5 * np.sum((u * scale) ** 2, axis=-1))[..., None]
    cross = (K * u).reshape(4, 12)
    both = K[..., None] * (np.diag(1 / scale**2) - u[..., None] * u[..., None, :])
    expected = np.block([[K[..., 0], cross], [cross.T, both.swapaxes(1, 2).reshape(12, 12)]])
    found = jk.gram(jk.RBF(scale), observe.stack(X, observe.gradients(X)))
    assert_allclose(found, expected, atol=1e-14)


@pytest.mark.parametrize(
    ("kernel", "order", "variance"),
    [(jk.Matern32(2), 1, 3 / 4), (jk.Matern52(2), 1, 5 / 12), (jk.Matern52(2), 2, 25 / 16)],
)
def test_a_matern_derivative_has_its_spectral_variance(kernel, order, variance):
    assert_allclose(jk.gram(kernel, observe.derivatives([1, 1], order=order)), variance)


PROFILES = {
    jk.RBF: lambda r: mpmath.exp(-(r**2) / 2),
    jk.Matern12: lambda r: mpmath.exp(-r),
    jk.Matern32: lambda r: (1 + 3**0.5 * r) * mpmath.exp(-(3**0.5) * r),
    jk.Matern52: lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * mpmath.exp(-(5**0.5) * r),
    jk.RationalQuadratic: lambda r: 1 / (1 + r**2 / 2),
}
widths = st.sampled_from([1e-5, 0.01, 0.3, 1, 7])


@pytest.mark.slow
@pytest.mark.parametrize("family", PROFILES, ids=lambda family: family.__name__)
@hypothesis.given(st.sampled_from([-9, -1, -0.005, 0, 0.2, 3]), widths, widths)
def test_the_covariance_of_integrals_is_right_at_any_width_and_overlap(family, a, h, k):
    def overlap(u):
        return max(0, min(a + h, k + u) - max(a, u)) * PROFILES[family](abs(u))

    expected = float(
        mpmath.quad(overlap, sorted({a - k, a, a + h - k, a + h, np.clip(0, a - k, a + h)}))
    )
    K = jk.gram(family(), observe.integrals([a, 0], [a + h, k]))
    assert_allclose([K[0, 1], K[1, 0]], expected, rtol=1e-7, atol=1e-11 * h * k)


def test_the_mean_goes_through_the_functional():
    prediction = jk.predict(jk.GP(jk.RBF(), lambda x: 1 + x[0] ** 3), three())
    assert_allclose(prediction.mean, [1, 3, 1 + (81 - 16) / 4])


@pytest.mark.slow
def test_predicted_slopes_and_totals_are_those_of_the_posterior_of_values():
    posterior = jk.condition(jk.GP(jk.RBF(), jk.ConstantMean(2), 0.01), three(), Y)
    nodes, weights = np.polynomial.legendre.leggauss(12)
    values = jk.predict(posterior, np.r_[nodes, 0.4999, 0.5001], full_covariance=True)
    W = np.array([np.r_[weights, 0, 0], np.r_[0 * weights, -5000, 5000]])
    rows = observe.stack(observe.integrals(-1, 1), observe.derivatives([0.5]))
    found = jk.predict(posterior, rows, full_covariance=True)
    assert_allclose(found.mean, W @ values.mean, atol=1e-7)
    assert_allclose(found.covariance, W @ values.covariance @ W.T, atol=1e-7)
    draws = np.asarray(jk.sample(KEY, posterior, rows, 20_000))
    assert_allclose(draws.mean(axis=0), found.mean, atol=0.02)
    assert_allclose(np.cov(draws.T), found.covariance, atol=0.01)


@pytest.mark.slow
def test_function_draws_take_derivatives_as_data_and_as_rows():
    slopes = observe.derivatives([0, 1.0])
    posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.01), slopes, [1, -1])
    rows = observe.stack([0.5], observe.derivatives([0.3]))
    draws = jk.sample_functions(KEY, posterior, 4000, num_features=32).evaluate(rows)
    expected = jk.predict(posterior, rows)
    assert_allclose(np.mean(draws, axis=0), expected.mean, atol=0.05)
    assert_allclose(np.var(draws, axis=0), expected.variance, rtol=0.15)


def test_estimators_take_observations():
    f = jk.interpolate(jk.Matern52(), three(), Y)
    assert_allclose([f(0.0), jax.grad(f)(1.0), f.integral(2, 3)], Y, atol=1e-9)
    assert_allclose(jk.evaluate(f, three()), Y, atol=1e-9)
    assert_allclose(jk.rkhs_norm(f) ** 2, f.coefficients @ np.array(Y))
    assert_allclose(jk.kernel_ridge(jk.RBF(), three(), Y, 0.01)(1.5), 0.05831570, atol=1e-8)


@pytest.mark.slow
def test_min_norm_on_functionals_as_centres_is_the_interpolant():
    f = jk.min_norm(
        jk.KernelFunction(jk.RBF(), three()),
        lambda f, _: (f(0.0) - 1, jax.grad(f)(1.0) + 1, f.integral(2.0, 3.0) - 0.5),
    ).value
    assert_allclose(f.coefficients, np.linalg.solve(jk.gram(jk.RBF(), three()), Y), atol=1e-7)


def answers(gp, dtype):
    prediction = jk.predict(jk.condition(gp, three(dtype), Y), observe.derivatives([0.5]))
    value = jk.log_marginal_likelihood(gp, three(dtype), Y)
    return joined(value, prediction.mean, prediction.variance)


GROUPED = jk.GP(jk.Matern52(1.5, 2), jk.ConstantMean(0.3), [0.1, 0.2, 0.3])


@pytest.mark.release
def test_jit_vmap_grad_and_float32_hold():
    assert_transformations_hold(answers, GROUPED)
    assert_float32_holds(answers, GROUPED, 1e-4)


def test_a_saved_posterior_and_its_rows_predict_the_same(tmp_path):
    saved = jk.condition(GROUPED, three(), Y), three()
    found, expected = (
        jk.predict(*pair, noisy=True) for pair in (reloaded(saved, tmp_path, None), saved)
    )
    assert eqx.tree_equal(found, expected)


def test_each_group_has_its_own_noise():
    noisy, clean = (jk.predict(GROUPED, three(), noisy=noisy) for noisy in (True, False))
    assert_allclose(noisy.variance - clean.variance, [0.1, 0.2, 0.3])
    with pytest.raises(ValueError, match=r"shape \(3,\).*1 group"):
        jk.predict(GROUPED, [0.5], noisy=True)


@pytest.mark.slow
def test_update_takes_new_kinds_of_row():
    gp = jk.GP(jk.RBF(), noise_variance=0.01)
    posterior = jk.update(jk.condition(gp, [0.0], Y[:1]), observe.derivatives([1]), Y[1:2])
    prediction = jk.predict(jk.update(posterior, observe.integrals(2, 3), Y[2:]), [1.5])
    assert_allclose(joined(prediction.mean, prediction.variance), [0.05831570, 0.25289474], 1e-7)


@pytest.mark.slow
def test_a_fit_of_values_and_slopes_does_not_depend_on_the_units():
    x, e = np.linspace(0, 10, 30), np.random.default_rng(0).normal(size=(2, 30))

    def fitted(unit, size):
        rows = observe.stack(unit * x, observe.derivatives(unit * x))
        y = size * np.r_[50 + np.sin(x) + 0.3 * e[0], (np.cos(x) + 0.02 * e[1]) / unit]
        gp = jk.fit(jk.GP(jk.RBF(), jk.ConstantMean(), [1, 1]), rows, y).model
        return np.r_[gp.kernel.lengthscale / unit, gp.noise_variance**0.5 * np.r_[1, unit] / size]

    assert_allclose(fitted(1, 1)[1:], [0.3, 0.02], rtol=0.3)
    assert_allclose(fitted(1e7, 1e4), fitted(1, 1), rtol=0.01)


@pytest.mark.slow
def test_slopes_alone_start_their_noise_in_their_own_units():
    x, e = np.linspace(0, 10, 30), np.random.default_rng(0).normal(size=30)
    gp = jk.fit(jk.GP(jk.RBF()), observe.derivatives(1e4 * x), (np.cos(x) + 0.1 * e) / 100).model
    assert_allclose(gp.noise_variance**0.5, 0.001, rtol=0.3)


def test_jitter_is_relative_to_each_row():
    x = 1e6 * np.array([0, 0, 1, 2])
    rows, y = observe.stack(x, observe.derivatives(x)), np.r_[1, 1, 2, 0, 1e-6 * np.r_[1, 1, 0, 2]]
    with pytest.warns(jk.JitterWarning):
        posterior = jk.condition(jk.GP(jk.RBF(1e6), noise_variance=0), rows, y)
    assert_allclose(jk.predict(posterior, rows).mean[4:], y[4:], atol=1e-14)


def test_roughness_is_judged_along_each_column():
    kernel, X = jk.Columns(jk.RBF(2), [0]) * jk.Columns(jk.Matern12(), [1]), [[0.0, 1.0]]
    assert_allclose(jk.gram(kernel, observe.derivatives(X, axis=0)), 1 / 4)
    with pytest.raises(ValueError, match="derivative of order 1 at row 0"):
        jk.gram(kernel, observe.derivatives(X, axis=1))
    assert np.isnan(jax.jit(jk.gram)(kernel, observe.derivatives(X, axis=1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.gram(jk.Matern32(), observe.derivatives([0], order=2)), "smoother kernel"),
        (lambda: observe.derivatives([0], axis=1), r"axis is 1.*\(1, 1\)"),
        (lambda: observe.integrals([0, 1], [1, 2, 3]), r"\(2,\).*\(3,\)"),
        (lambda: observe.stack([[0, 1]], [0]), r"\(1, 2\), \(1, 1\)"),
        (lambda: observe.linear(lambda f, x: f(x) ** 2, [0], order=0), "not linear"),
        (lambda: observe.linear(lambda f, x: f(x) + 1, [0], order=0), "constant term"),
        (lambda: observe.linear(laplacian, [0], order=1), "order is 1.*order 2"),
        (lambda: jk.condition(jk.GP(jk.RBF()), three(), [1, 2]), r"\(2,\).*\(3, 1\)"),
        (lambda: jk.condition(jk.GP(jk.RBF(), noise_variance=jnp.exp), three(), Y), "integrals"),
        (
            lambda: jk.condition(jk.GP(jk.Matern32(), inference=jk.StateSpace()), three(), Y),
            "StateSpace takes values.*Exact",
        ),
    ],
)
def test_bad_observations_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "term",
    [
        jnp.sign,
        jnp.floor,
        jnp.abs,
        jax.nn.relu,
        jax.lax.stop_gradient,
        lambda v: v > 1e30,
        lambda v: v.astype(int),
        lambda v: jnp.where(v == 3, 0, v),
        lambda v: jax.lax.cond(v > 0, lambda: 1.0, lambda: 0.0),
        lambda v: jax.lax.map(lambda u: 1.0 * (u > 0), v[None])[0],
        lambda v: v * v,
        lambda v: v[None] @ v[None],
        lambda v: v / (1 + v),
        lambda v: jnp.linalg.solve((1 + v) * jnp.eye(1), v[None])[0],
    ],
)
def test_an_operator_with_any_term_that_is_not_linear_is_refused(term):
    with pytest.raises(ValueError, match="not linear"):
        observe.linear(lambda f, x: f(x) + 5 * term(f(x)), [0.0], order=0)


def test_an_operator_may_branch_on_x_and_solve_with_values_of_f():
    def operator(f, x):
        values = jnp.stack([f(x), f(x + 1)])
        solved = jnp.linalg.solve(jnp.array([[2.0, 0.0], [1.0, 1.0]]), values)
        return jnp.where(x[0] > 0, jnp.sign(x[0]) * solved[1], jnp.cumsum(values).mean())

    rows = observe.linear(operator, [2.0, -3.0], order=0)
    assert_allclose(jk.gram(jk.Linear(), rows, [1.0])[:, 0], [3 - 2 / 2, -3 - 2 / 2])
