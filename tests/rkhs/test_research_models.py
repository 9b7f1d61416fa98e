"""Binding constraints, many countries and a PDE, against closed forms and collocation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.constrained.equalities import Factored
from jaxkern.rkhs import constrained
from tests.rkhs import models


def obstacle(height):
    return jk.min_norm(**models.obstacle_problem(41), args=height)


def test_a_string_touches_its_obstacle_where_the_closed_form_does():
    found, x = obstacle(0.5), np.linspace(-1, 1, 41)
    assert_allclose(found.value(0.5), 0.267949, atol=2e-3)
    touches = jk.evaluate(found.value, x) - (0.5 - 2 * x**2) < 1e-8
    assert abs(abs(x[touches]).max() - 0.133975) < 0.05
    assert found.violation < 1e-8


@pytest.mark.slow
def test_a_complementarity_solution_is_differentiable_and_the_same_under_jit():
    at_half = lambda height: obstacle(height).value(0.5)  # noqa: E731
    value, slope = jax.jit(jax.value_and_grad(at_half))(0.5)
    assert_allclose(value, at_half(0.5), atol=1e-8)
    assert_allclose(slope, (at_half(0.5 + 1e-5) - at_half(0.5 - 1e-5)) / 2e-5, rtol=1e-5)
    assert_allclose(slope, 0.5 / 0.75**0.5, rtol=0.03)  # u(½) = 2 − 2√(1 − height/2)


@pytest.mark.parametrize(
    ("n", "kernel"),
    [(41, jk.Matern12(5.0)), pytest.param(41, jk.Matern32(5.0), marks=pytest.mark.slow)],
)
def test_a_borrowing_limit_binds_when_the_closed_form_does(n, kernel):
    u = jk.min_norm(**models.borrowing_problem(n, kernel), args=1.0).value
    times = np.linspace(0, 20, 81)
    a, c = jax.vmap(lambda t: models.saver(u, 1.0, t))(times)
    assert_allclose(c, np.maximum(1.462876 * np.exp(-0.08 * times), 1), rtol=0.01)
    assert abs(a[times > 4.755]).max() < 2e-3 < a[times < 4.4].min()


def test_a_pair_picks_a_corner_even_from_a_point_of_symmetry():
    f = jk.KernelFunction(jk.RBF(0.1), [0.0, 9.0])
    total, pair = lambda f, _: f(0.0) + f(9.0) - 1, lambda f, _: (f(0.0), f(9.0))
    found = jk.min_norm(f, total, complementarity=pair)
    assert_allclose(np.sort(found.value.coefficients), [0, 1], atol=1e-8)
    assert_allclose(found.multipliers["equalities"], 2)


def test_a_pair_joins_a_loss():
    f, y = jk.KernelFunction(jk.RBF(0.1), [0.0, 9.0]), jnp.array([1.0, 3.0])
    squares = lambda f, _: jnp.sum((jk.evaluate(f, f.centers) - y) ** 2)  # noqa: E731
    found = jk.min_loss(f, squares, 2.0, complementarity=lambda f, _: (f(0.0), f(9.0)))
    assert_allclose(found.value.coefficients, [0, 1.5], atol=1e-8)


def test_a_pair_that_cannot_hold_is_named():
    f = jk.KernelFunction(jk.RBF(0.1), [0.0, 9.0])
    with pytest.raises(jk.ConvergenceError, match="infeasible.*worst constraint"):
        jk.min_norm(
            f,
            inequalities=lambda f, _: jk.evaluate(f, f.centers) - 1,
            complementarity=lambda f, _: (f(0.0), f(9.0)),
        )
    with pytest.raises(ValueError, match="pair"):
        jk.min_norm(f, complementarity=lambda f, _: f(0.0))


def grow(n, times, scale=1.0, **options):
    z, k0, _ = models.countries(n)
    unknowns = models.world_unknowns(n, np.linspace(0, 60, times))
    found = jk.min_norm(unknowns, models.world, args=(z, scale * k0), **options)
    return found.value, scale * k0


@pytest.mark.parametrize(
    ("n", "times", "solver", "expected"),
    [
        (3, 31, None, (1.302782, 3.725726, 5.189679)),
        pytest.param(3, 31, jk.Iterative(), (1.302782, 3.725726, 5.189679), marks=pytest.mark.slow),
        pytest.param(
            50,
            81,
            jk.Iterative(),
            (1.321644, 3.758898, 5.253458),
            marks=[pytest.mark.release, pytest.mark.heavy],
        ),
    ],
)
def test_countries_grow_as_collocation_says(n, times, solver, expected):
    (u, k0), grid = grow(n, times, solver=solver), np.linspace(0, 40, 41)
    k = models.capital(u, k0, grid)
    assert_allclose([u["mu"](0.0) ** -0.5, k[10, 0], k[10, -1]], expected, rtol=1e-3)
    assert_allclose(k, models.world_reference(n)(grid), rtol=2e-3)


def test_the_method_for_many_equalities_grows_as_collocation_says(monkeypatch):
    used, expander = [], Factored.expander
    monkeypatch.setattr(Factored, "expander", lambda *args: used.append(1) or expander(*args))
    monkeypatch.setattr(constrained, "_FACTORED_FROM", 100)
    (u, k0), grid = grow(3, 31), np.linspace(0, 40, 41)
    assert used
    assert_allclose(models.capital(u, k0, grid), models.world_reference(3)(grid), rtol=2e-3)


@pytest.mark.slow
def test_a_thousand_nonlinear_equalities_have_their_closed_form():
    """The last row repeats the first, and the free intercept is the generalised mean."""
    x = np.linspace(0, 10, 1000)
    y, kernel = 1 + np.sin(x), jk.Matern12(0.5)
    f = jk.KernelFunction(kernel, x, mean=jk.ConstantMean())
    rows = np.r_[0:1000:4, 0]

    def through(f, y):
        return jnp.sinh(jk.evaluate(f, x[rows])) - jnp.sinh(y[rows])

    found = jk.min_norm(f, through, args=y).value
    cross = np.exp(-abs(x[:, None] - x[::4]) / 0.5)
    a, b = np.linalg.solve(cross[::4], np.c_[y[::4], np.ones(250)]).T
    level = a.sum() / b.sum()
    assert_allclose(jk.evaluate(found, x), level + cross @ (a - level * b), atol=1e-6)


@pytest.mark.slow
def test_a_matrix_free_gradient_equals_finite_differences():
    price = lambda scale, **options: grow(3, 31, scale, **options)[0]["mu"](0.0)  # noqa: E731
    slope = jax.grad(price)(1.0, solver=jk.Iterative())
    assert_allclose(slope, (price(1.0001) - price(0.9999)) / 2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["least_squares", "min_loss"])
def test_matrix_free_penalised_problems_equal_dense_ones(verb):
    times = np.linspace(0, 3, 20)
    f = jk.KernelFunction(jk.Matern52(1.0), times)

    def decay(f, _):
        return f(0.0) - 1, jax.vmap(lambda t: jax.grad(f)(t) + f(t) ** 2)(times[::2])

    def solve(**options):
        if verb == "least_squares":
            return jk.least_squares(f, decay, 1e-4, **options).value
        return jk.min_loss(f, lambda f, _: f(1.1) ** 2, 0.1, equalities=decay, **options).value

    expected = jk.evaluate(solve(), times)
    assert_allclose(jk.evaluate(solve(solver=jk.Iterative()), times), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["inequalities", "complementarity"])
def test_the_matrix_free_solver_refuses_all_but_equalities(name):
    f = jk.KernelFunction(jk.RBF(), [0.0, 1.0])
    with pytest.raises(ValueError, match=name):
        jk.min_norm(f, solver=jk.Iterative(), **{name: lambda f, _: (f(0.0), f(1.0))})


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("side", "error"),
    [
        pytest.param(16, 0.05, marks=pytest.mark.slow),
        pytest.param(30, 2e-5, marks=pytest.mark.release),
    ],
)
def test_a_nonlinear_pde_is_solved_over_the_whole_rkhs(side, error):
    unknown, equations, g = models.elliptic_problem(side)
    u = jk.min_norm(unknown, equations, args=g).value
    X = np.vstack(models.square(48))
    assert abs(jk.evaluate(u, X) - models.membrane(X)[0]).max() < error
