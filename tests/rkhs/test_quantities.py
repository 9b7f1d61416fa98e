"""Standard errors and bands, against closed forms, least squares and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxkern as jk
from tests.rkhs import models

x, NOISE, KERNEL = np.linspace(0, 1, 30), 0.1, jk.Matern52(0.5)
Y = np.sin(5 * x) + NOISE * np.random.default_rng(0).normal(size=30)


def misfit(f, y):
    return jnp.sum((jk.evaluate(f, x) - y) ** 2) / (2 * NOISE**2)


def curve(f, _):
    return jk.evaluate(f, x)


def test_a_gaussian_loss_under_an_equality_is_a_gp_with_one_exact_row():
    def solve(y):
        f, held = jk.KernelFunction(KERNEL, x), lambda f, _: f(0.0)
        both = lambda f, _: {"curve": curve(f, _), "rise": f(1.0) - f(x[9])}  # noqa: E731
        return jk.min_loss(f, misfit, 2.0, equalities=held, quantities=both, args=y).quantities

    K, found = np.asarray(jk.gram(KERNEL, x)) / 2, solve(Y)
    gain = np.linalg.solve(K + np.diag(NOISE**2 * (x > 0)), K)
    covariance, rise = K - K @ gain, np.eye(30)[-1] - np.eye(30)[9]
    assert_allclose(found["curve"].mean, (Y * (x > 0)) @ gain, atol=1e-8)
    assert_allclose(found["curve"].variance, np.diag(covariance), atol=1e-10)
    width = 1.959964 * (rise @ covariance @ rise) ** 0.5
    assert_allclose(found["rise"].interval(), found["rise"].mean + np.array([-width, width]), 1e-6)
    slopes = jax.jit(jax.grad(lambda y: solve(y)["rise"].mean))(Y)
    assert_allclose(slopes, gain @ rise * (x > 0), atol=1e-7)


@pytest.mark.parametrize(("lengthscale", "seed"), [(1.0, 0), (1.5, 1), (2.0, 2)])
def test_an_inverse_problem_has_the_standard_errors_of_least_squares(lengthscale, seed):
    problem = models.logistic_problem(seed, kernel=jk.RBF(lengthscale))
    found = jk.min_loss(**problem, quantities=lambda p, _: jnp.stack([p["r"], p["K"]]))
    times, y = np.linspace(0, 10, 31)[1:], problem["args"]
    best, covariance = curve_fit(models.logistic, times, y, [1, 1], 0.05 + 0 * y, True)
    assert found.steps < 20 and found.violation < 1e-4
    assert_allclose(found.quantities.std, np.diag(covariance) ** 0.5, rtol=0.1)
    assert (abs(found.quantities.mean - best) < 0.5 * found.quantities.std).all()


def covered(solve, truth, draws):
    """The share of 95% intervals that hold the truth, over the draws of the noise."""
    ends = np.array([solve(draw).quantities.interval() for draw in draws])
    return ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean(axis=0)


@pytest.mark.slow
def test_the_intervals_of_an_inverse_problem_cover():
    problem, times = models.logistic_problem(kernel=jk.RBF(1.5)), np.linspace(0, 10, 31)[1:]
    path = models.logistic(times, 0.8, 2.0)

    def asked(p, _):
        return jnp.append(jnp.stack([p["r"], p["K"]]), jk.evaluate(p["u"], times))

    draws = path + 0.05 * np.random.default_rng(0).normal(size=(100, 30))
    solve = lambda y: jk.min_loss(**problem | {"args": y}, quantities=asked)  # noqa: E731
    shares = covered(solve, np.r_[0.8, 2.0, path], draws)
    assert shares.min() >= 0.88 and 0.92 < shares.mean() < 0.98


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "order"), [(np.tanh(6 * x - 3), 1), (np.sqrt(x + 0.1), 2)], ids=["rising", "concave"]
)
def test_the_bands_of_a_shaped_fit_cover_and_are_those_of_the_free_fit(truth, order):
    f = jk.KernelFunction(KERNEL, x, mean=jk.ConstantMean())

    def shape(f, _):
        return -((-1) ** order) * jnp.diff(curve(f, _), order)

    def solve(y, inequalities=shape):
        return jk.min_loss(f, misfit, 1.0, inequalities=inequalities, quantities=curve, args=y)

    shares = covered(solve, truth, truth + NOISE * np.random.default_rng(0).normal(size=(100, 30)))
    assert shares.min() >= 0.85 and 0.93 < shares.mean() < 0.998
    assert (solve(Y).multipliers["inequalities"] > 0).any()
    assert_allclose(solve(Y).quantities.variance, solve(Y, None).quantities.variance, rtol=1e-6)


def test_an_unknown_that_nothing_determines_has_no_finite_variance():
    def loss(u, _):
        return (u["a"] + u["b"] - 1) ** 2 / 2

    found = jk.min_loss(
        {"a": 0.0, "b": 0.0}, loss, 0.0, quantities=lambda u, _: (u["a"], sum(u.values()))
    )
    assert found.quantities[0].variance == np.inf
    assert_allclose(found.quantities[1].variance, 1)


def test_a_loss_that_only_an_inequality_holds_up_has_no_variance():
    problem = {"inequalities": lambda u, _: jnp.stack([u, 1 - u]), "quantities": lambda u, _: u}
    with pytest.raises(jk.ConvergenceError, match="no variance"):
        jk.min_loss(0.6, lambda u, _: -(u**2), 0.0, **problem)
    found = jk.min_loss(0.6, lambda u, _: -(u**2), 0.0, **problem, throw=False)
    assert_allclose(found.quantities.mean, 1)
    assert np.isnan(found.quantities.variance)


def test_quantities_are_saved_with_their_solution(tmp_path):
    found = jk.min_loss(jk.KernelFunction(KERNEL, x), misfit, 1.0, quantities=curve, args=Y)
    jk.save(tmp_path / "solution.jk", found)
    assert_allclose(jk.load(tmp_path / "solution.jk").quantities.std, found.quantities.std)
