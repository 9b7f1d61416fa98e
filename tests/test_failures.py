"""A failed solve poisons all that is made from it, and what does not exist is never a number."""

import _thread
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.linalg import gaussian
from tests.problems import cloud
from tests.solvers import FLAGGED, SOLVERS


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_a_failed_solve_gives_no_finite_value_or_derivative(name):
    def results(scale):
        return (jnp.stack(SOLVERS[name](scale, starved=True, throw=False)),) * 2

    slopes, values = jax.jit(jax.vmap(jax.jacrev(results, has_aux=True)))(jnp.array([0.9, 1.0]))
    assert np.isnan(slopes).all()
    assert name in FLAGGED or not np.isfinite(values).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGGED)
def test_a_failure_that_cannot_be_raised_is_nan(name, monkeypatch):
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda default, tpu=None, **_: (tpu or default)()
    )
    assert np.isnan(jax.jit(lambda scale: SOLVERS[name](scale, True, throw=True))(1.0)).all()


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
@pytest.mark.slow
def test_a_gradient_alone_does_not_hide_a_failed_solve(transform):
    assert np.isnan(jax.jit(transform(lambda s: SOLVERS["iterative"](s, True, throw=True)[0]))(1.0))


@pytest.mark.slow
def test_a_derivative_that_a_kernel_lacks_is_nan_where_points_meet():
    def derivative(f, order):
        return f if order == 0 else derivative(jax.grad(f), order - 1)

    for kernel, order in [(jk.Matern12(), 2), (jk.Brownian(), 2), (jk.Matern32(), 4)]:
        f = jk.KernelFunction(kernel, [1.0], [1.0])
        for g in (f, lambda x, kernel=kernel: kernel(x, 1.0)):
            here, there = jax.jit(jax.vmap(derivative(g, order)))(jnp.array([1.0, 2.0]))
            assert np.isnan(here) and np.isfinite(there)
    assert np.isnan(jax.hessian(jk.Matern12())(1.0, 1.0))
    assert_allclose(jax.hessian(jk.Matern12())(2.0, 1.0), np.exp(-1))


def test_a_corner_spoils_no_derivative_that_moves_both_points_or_neither():
    def along(t):
        return jk.Matern12(1 + t, (1 + t) ** 2)(t, t)

    assert_allclose(jax.hessian(along)(0.0), 2)


def two_exponentials(b, data):
    s, y = data
    return b[0] + b[1] * jnp.exp(-b[3] * s) + b[2] * jnp.exp(-b[4] * s) - y


def test_least_squares_does_not_converge_on_the_way_to_infinity():
    s = np.arange(0, 330, 10.0)
    y = 0.4 + 2 * np.exp(-0.013 * s) - 1.5 * np.exp(-0.022 * s)
    y += 0.001 * np.random.default_rng(2).normal(size=33)

    def solve(start):
        return jk.least_squares(
            np.array(start), two_exponentials, 1e-30, args=(s, y), max_steps=2000
        )

    with pytest.raises(jk.ConvergenceError, match="towards infinity"):
        solve([50.0, 150, -100, 1, 2])
    assert_allclose(solve([0.5, 1.5, -1, 0.01, 0.02]).value, [0.4, 2, -1.5, 0.013, 0.022], rtol=0.1)


def test_no_solver_takes_an_underflow_for_a_solution():
    def vanishing(u, _):
        return jnp.exp(-u)

    start, x = np.float32(0), np.arange(3, dtype="f")
    solutions = [
        jk.min_norm(start, vanishing, throw=False),
        jk.least_squares(start, vanishing, 0, throw=False),
        jk.erm(jk.RBF(), x, x, vanishing, 1, mean=jk.ConstantMean(), throw=False),
    ]
    assert not any(solution.converged for solution in solutions)


@pytest.mark.parametrize(
    "residuals",
    [
        lambda u, _: (jnp.maximum(1 - u[0], 0), u[1] ** 3 - 1),  # flat on one side
        lambda u, _: (u[0] * jnp.exp(-u[1]), u[0]),  # at its minimum, one unknown has no effect
    ],
)
def test_a_minimum_that_is_flat_is_still_a_minimum(residuals):
    assert_allclose(
        residuals(jk.least_squares(np.array([0.5, 2]), residuals, 0).value, None), 0, atol=1e-8
    )


def test_a_sparse_bound_that_rounding_has_swamped_is_refused():
    x = np.linspace(0, 10, 2000)
    y = 1000 + np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=2000)
    gp = jk.GP(
        jk.RBF() + jk.Constant(1e6),
        noise_variance=0.01,
        inference=jk.Sparse(np.linspace(0, 10, 20)),
    )
    assert jk.log_marginal_likelihood(gp, x, y) == pytest.approx(1702.02, abs=0.01)
    for verb in (jk.log_marginal_likelihood, jk.condition):
        with pytest.raises(ValueError, match="rounding.*float64"):
            verb(gp, x.astype("f"), y)
    assert jax.jit(jk.log_marginal_likelihood)(gp, x.astype("f"), y) == -np.inf


def test_ctrl_c_inside_lapacks_callback_is_a_keyboard_interrupt(monkeypatch, request):
    # A background job ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def interrupted(*arguments):
        if not pressed:
            pressed.append(True)
            _thread.interrupt_main()
        return pivots_hold(*arguments)

    (X, y), gp, pressed, pivots_hold = cloud(300), jk.GP(jk.RBF()), [], gaussian.pivots_hold
    jk.fit(gp, X, y)
    monkeypatch.setattr(gaussian, "pivots_hold", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jk.fit(gp, X, y)
    assert jk.fit(gp, X, y).converged


def test_a_rough_kernel_is_differentiated_after_it_was_batched_and_compiled():
    x = np.array([0.3, 1.2])
    values = jax.jit(jax.vmap(jk.KernelFunction(jk.Matern32(), [0.0, 0.0, 0.0], [1.0, 1.0, -1.0])))
    slopes = jax.jvp(values, (x,), (np.ones(2),))[1]
    assert_allclose(slopes, -3 * x * np.exp(-(3**0.5) * x))
