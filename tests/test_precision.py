"""With JAX's 64-bit mode off, data from NumPy and pandas give float64's answers."""

import pickle
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk

rng = np.random.default_rng(0)
X = np.linspace(0, 10, 200)
Y = np.sin(X) + 1e-3 * rng.normal(size=200)
QUERIES, KEY = np.array([0.33, 5.01, 9.9]), jax.random.key(0)


@pytest.fixture(autouse=True)
def mode_off():
    with jax.enable_x64(False):
        yield


def dense(lengthscale, noise, X=X, y=Y):
    """The log marginal likelihood, and the mean and variance at the queries."""
    K, cross = (np.exp(-((a[:, None] - X) ** 2) / (2 * lengthscale**2)) for a in (X, QUERIES))
    L = np.linalg.cholesky(K + noise * np.eye(len(X)))
    e, w = np.linalg.solve(L, y), np.linalg.solve(L, cross.T)
    value = -e @ e / 2 - np.log(L.diagonal() * np.sqrt(2 * np.pi)).sum()
    return np.r_[value, e @ w, 1 - np.sum(w**2, axis=0)]


def answers(lengthscale, noise=1e-6):
    gp = jk.GP(jk.RBF(lengthscale), noise_variance=noise)
    prediction = jk.predict(jk.condition(gp, X, Y), QUERIES)
    return jnp.hstack([jk.log_marginal_likelihood(gp, X, Y), prediction.mean, prediction.variance])


def test_answers_are_rounded_once_and_models_keep_their_digits(tmp_path):
    found = answers(2.0)
    assert found.dtype == np.float32 and not jax.config.jax_enable_x64
    assert_allclose(found, dense(2.0, 1e-6), rtol=2e-6)
    posterior = jk.condition(jk.GP(jk.RBF(2.0, 0.1), noise_variance=1e-7), X, Y)
    jk.save(tmp_path / "posterior.jk", posterior)
    for copy in (
        posterior,
        jk.load(tmp_path / "posterior.jk"),
        pickle.loads(pickle.dumps(posterior)),
    ):
        assert float(copy.model.kernel.variance) == 0.1
        assert_allclose(jk.predict(copy, QUERIES).variance, dense(2.0, 1e-6)[4:] / 10, rtol=1e-5)
        jax.tree.map(lambda leaf: jnp.sum(leaf) + jnp.zeros_like(leaf), copy)  # with no warning


def test_variances_among_many_rows_are_those_of_float64():
    x = np.linspace(0, 10, 2000)
    posterior = jk.condition(jk.GP(jk.RBF(2.0), noise_variance=1e-3), x, np.sin(x))
    assert_allclose(jk.predict(posterior, QUERIES).variance, dense(2, 1e-3, x, x)[4:], rtol=1e-5)


def test_transformations_keep_float64_inside():
    slope = (dense(2.0 + 1e-3, 1e-6) - dense(2.0 - 1e-3, 1e-6)) / 2e-3
    assert_allclose(jax.jit(jax.vmap(answers))(jnp.full(2, 2.0))[1], dense(2.0, 1e-6), rtol=1e-5)
    assert_allclose(jax.grad(jax.jit(lambda s: answers(s)[0]))(2.0), slope[0], rtol=1e-4)
    assert_allclose(jax.jit(jax.jacfwd(answers))(2.0)[4:], slope[4:], rtol=1e-2)


def test_a_tracer_in_a_closure_is_differentiated_in_float64():
    def evidence(level):
        return jk.log_marginal_likelihood(jk.GP(jk.RBF(2.0), lambda x: level, 1e-6), X, Y)

    values = [dense(2.0, 1e-6, y=Y - level)[0] for level in (-1, 0, 1)]
    assert_allclose(jax.grad(evidence)(0.0), (values[2] - values[0]) / 2, rtol=1e-4)


def test_a_function_with_huge_coefficients_has_its_derivatives():
    f = jk.interpolate(jk.RBF(3.0), X[::14], np.sin(X[::14]))
    assert abs(f.coefficients).max() > 100
    assert_allclose(
        [f(5.0), jax.grad(f)(5.0), -jax.hessian(f)(5.0)], [np.sin(5), np.cos(5), np.sin(5)], 1e-4
    )
    assert_allclose(f.integral(0, 5), 1 - np.cos(5), rtol=1e-4)


def test_float32_arrays_ask_for_float32_and_a_swamped_variance_is_not_zero():
    gp = jk.GP(jk.RBF(2.0), noise_variance=1e-6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jk.JitterWarning)
        posterior = jk.condition(gp, np.float32(X), np.float32(Y))
    assert posterior.model.kernel.lengthscale.dtype == np.float32
    assert (jk.predict(posterior, X).std > 0).all()


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (0, 1e25), (0, 1e-25)])
def test_what_float32_cannot_hold_is_not_rounded(offset, unit):
    gp = jk.GP(jk.RBF(2.0, unit**2), jk.ConstantMean(offset), 0.01 * unit**2)
    lower, upper = jk.predict(jk.condition(gp, X, offset + unit * Y), QUERIES[:1]).interval(
        0.6826895
    )
    expected = dense(2.0, 0.01)
    assert_allclose(
        (np.r_[lower, upper] - offset) / unit,
        expected[1] + np.sqrt(expected[4]) * np.array([-1, 1]),
        1e-5,
    )


@pytest.mark.parametrize("dated", [False, True])
def test_a_season_on_a_line_is_forecast(dated):
    t = np.arange(214.0)
    truth = 100 + 0.5 * t + 3 * np.sin(2 * np.pi * t / 7)
    y = truth[:200] + 0.3 * np.random.default_rng(0).normal(size=200)
    t = pd.date_range("2024-01-01", periods=214) if dated else t
    result = jk.fit(jk.GP(jk.Periodic(period=7) + jk.Linear(), jk.ConstantMean()), t[:200], y)
    assert_allclose(
        jk.predict(jk.condition(result.model, t[:200], y), t[200:]).mean, truth[200:], atol=0.3
    )


def test_little_noise_leaves_a_band_that_covers():
    result = jk.fit(jk.GP(jk.RBF(), jk.ConstantMean()), X, Y)
    prediction = jk.predict(jk.condition(result.model, X, Y), X)
    assert (prediction.std > 1e-4).all() and (
        abs(prediction.mean - np.sin(X)) < 4 * prediction.std
    ).all()


@pytest.mark.release
def test_a_sparse_fit_of_many_rows_is_that_of_64_bit_mode():
    x = np.random.default_rng(0).uniform(0, 10, 100_000)
    y = np.sin(x) + 0.02 * np.random.default_rng(1).normal(size=len(x))

    def lengthscale():
        gp = jk.GP(jk.RBF(), jk.ConstantMean(), inference=jk.Sparse(np.linspace(0, 10, 30)))
        return float(jk.fit(gp, x, y, frozen="inference").model.kernel.lengthscale)

    found = lengthscale()
    with jax.enable_x64(True):
        assert found == pytest.approx(lengthscale(), rel=1e-6) and 2 < found < 4


def test_a_users_own_optax_loop_meets_no_warning():
    raw, adam = jk.unconstrain(jk.GP(jk.RBF(2.0), noise_variance=1e-6)), optax.adam(0.1)
    gradient = jax.grad(lambda raw: -jk.log_marginal_likelihood(jk.constrain(raw), X, Y))(raw)
    moved = eqx.apply_updates(raw, adam.update(gradient, adam.init(raw))[0])
    direction = np.sign(dense(2.001, 1e-6)[0] - dense(2.0, 1e-6)[0])
    assert_allclose(moved.kernel.lengthscale, np.log(2) + 0.1 * direction, rtol=1e-5)


def test_inputs_that_the_library_makes_keep_their_digits():
    times = 1.7e9 + X
    assert np.isin(jk.select_inducing_points(jk.RBF(), times, 5), times).all()
    assert_allclose(jk.RBF()(1.7e9, 1.7e9 + 1), np.exp(-0.5), rtol=1e-6)
    slopes = jk.observe.derivatives(times[:2])
    assert_allclose(jk.gram(jk.RBF(), slopes, times[:1])[1], -X[1] * np.exp(-(X[1] ** 2) / 2), 1e-5)
