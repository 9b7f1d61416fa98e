"""From naive starts, each economy has its classical solution, and is stable."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.rkhs import economies


@pytest.mark.parametrize("n", [30, pytest.param(60, marks=pytest.mark.slow)])
def test_a_saver_consumes_what_endogenous_grid_points_say(n):
    problem = economies.saving_problem(n)
    found, assets = jk.min_norm(**problem), np.linspace(0, 12, 25)
    c = jax.vmap(economies.consumption, (None, 0))(found.value, assets)
    assert_allclose(c[10], [1.1489, 1.2863], rtol=5e-3)
    assert_allclose(c, economies.saving_reference(assets), rtol=0.01)
    misses = abs(np.minimum(*problem["complementarity"](found.value, None)))
    assert found.steps <= 15 and misses.max() < 1e-6
    assert_allclose(found.violation, misses.max(), atol=1e-10)
    assert found.value(15.0).mean() < 0  # on average, the rich run their assets down


@pytest.mark.parametrize(
    ("family", "start"),
    [
        (jk.Matern52, 0.0),
        (jk.Matern52, -2.0),
        (jk.Matern52, 1.0),
        pytest.param(jk.RBF, 0.0, marks=pytest.mark.slow),
    ],
)
def test_a_business_cycle_has_the_stable_root_of_its_linearisation(family, start):
    found = jk.min_norm(**economies.cycle_problem(7, family(4 * economies.BOX), start))
    change, steady = found.value, np.array([economies.STEADY, 0])
    c = economies.resources(*steady) - steady[0] - change(steady)
    assert_allclose(c, 2.75373, rtol=1e-3)
    assert_allclose(1 + jax.grad(change)(steady)[0], 0.9765, atol=1e-3)
    assert found.steps <= 15


@pytest.mark.parametrize("lengthscale", [2.0, 5.0, 20.0])
def test_the_lower_bound_binds_for_as_long_as_backward_recursion_says(lengthscale):
    problem = economies.bound_problem(jk.Matern12(lengthscale))
    found, expected = jk.min_norm(**problem), economies.bound_reference()
    rate = problem["complementarity"](found.value, None)[0]
    assert list(np.flatnonzero(rate < 1e-8)) == [0, 1, 2, 3, 4] and found.steps <= 15
    assert_allclose(np.vstack([economies.paths(found.value)[:, :41], rate]), expected, atol=3e-4)


@pytest.mark.parametrize("units", [(1e-6, 1.0), (1.0, 1e-6), (1e4, 1e8)])
def test_a_pair_may_be_in_any_units(units):
    problem = economies.bound_problem()
    pair = problem.pop("complementarity")
    scaled = lambda u, units: tuple(map(jax.numpy.multiply, pair(u, None), units))  # noqa: E731
    found = jk.min_norm(**problem, complementarity=scaled, args=units)
    assert_allclose(found.value["first"], economies.bound_reference()[:2, 0], atol=3e-4)
    assert abs(np.minimum(*pair(found.value, None))).max() < 1e-8 and found.steps <= 15
