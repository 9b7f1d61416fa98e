"""A search ends when it is done or makes no headway, and says how it went."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.rkhs import economies, models

TIMES = np.linspace(0, 5, 20)


@pytest.mark.heavy
@pytest.mark.release
def test_burgers_equation_converges_to_cole_and_hopfs_formula():
    unknown, equations, known = models.burgers_problem(1000)
    found = jk.min_norm(unknown, equations, args=known)
    X = np.random.default_rng(1).uniform([0, -1], [1, 1], (2000, 2))
    assert found.steps <= 20
    assert np.sqrt(np.mean((jk.evaluate(found.value, X) - models.cole_hopf(X)) ** 2)) < 4e-3


def through(f, y):
    return jnp.sinh(jk.evaluate(f, f.centers)) - jnp.sinh(y)


def test_detail_that_the_kernel_cannot_resolve_is_left_out_and_reported():
    x, between = np.linspace(0, 1, 40), np.linspace(-0.05, 1.05, 23)
    f, wiggle = jk.KernelFunction(jk.RBF(0.3), x), np.random.default_rng(0).normal(size=40)
    found = jk.min_norm(f, through, args=np.sin(3 * x) + 1e-4 * wiggle)
    assert_allclose(jk.evaluate(found.value, between), np.sin(3 * between), atol=3e-3)
    assert 1e-4 < found.violation < 1e-3 and found.steps <= 15
    for size, tol in (1e-2, None), (1e-4, 1e-10):
        with pytest.raises(jk.ConvergenceError):
            jk.min_norm(f, through, args=np.sin(3 * x) + size * wiggle, tol=tol)


def test_a_slight_contradiction_is_not_taken_for_such_detail():
    def clash(f, _):
        return jnp.exp(f(0.0)) - 2, jnp.exp(f(0.0)) - 2.0002

    with pytest.raises(jk.ConvergenceError):
        jk.min_norm(jk.KernelFunction(jk.RBF(), TIMES), clash)


def test_a_search_that_makes_no_headway_ends_early():
    """The policy has a corner, which this kernel is too smooth to follow."""
    problem = economies.saving_problem(40, jk.Matern52(15.0))
    with pytest.raises(jk.ConvergenceError, match="rougher kernel") as caught:
        jk.min_norm(**problem, max_steps=1000)
    assert int(re.search(r"After (\d+) step", str(caught.value))[1]) < 100


def test_the_message_counts_equations_and_unknowns():
    def decay(f, _):
        return f(0.0) - 1, jax.vmap(lambda t: jax.grad(f)(t) + f(t))(TIMES)

    with pytest.raises(jk.ConvergenceError, match="21 equations and only 20 unknowns"):
        jk.min_norm(jk.KernelFunction(jk.Matern52(), TIMES), decay)


def test_progress_writes_a_line_for_each_step(capsys):
    f = jk.KernelFunction(jk.RBF(0.3), np.linspace(0, 1, 40))
    found = jk.min_norm(f, through, args=np.sin(3 * f.centers[:, 0]), progress=True)
    lines = capsys.readouterr().err.splitlines()
    pattern = r"min_norm step \d+: violation (\S+), objective (\S+), residual \S+"
    figures = np.array([re.fullmatch(pattern, line).groups() for line in lines], float)
    assert len(lines) == found.steps + 1
    assert_allclose(figures[0], [np.sinh(1), 0], atol=1e-3)
    assert_allclose(figures[-1, 1], jk.rkhs_norm(found.value) ** 2, rtol=1e-3)


def test_a_mean_with_a_step_in_its_parameter_is_not_linear():
    class Rounded(eqx.Module):
        value: jax.Array

        def __call__(self, x):
            return self.value + jnp.sign(self.value)

    with pytest.raises(ValueError, match="not linear"):
        jk.kernel_ridge_loo(jk.RBF(), TIMES, TIMES, 0.1, mean=Rounded(jnp.array(0.3)))
