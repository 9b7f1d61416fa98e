import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.special import ive

import jaxkern as jk

CENTERS, WEIGHTS = np.array([0.0, 0.7, 3.0]), np.array([1.0, -2.0, 0.5])
FORMULAS = {
    jk.RBF: lambda r: np.exp(-(r**2) / 2),
    jk.Matern12: lambda r: np.exp(-r),
    jk.Matern32: lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    jk.Matern52: lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    jk.RationalQuadratic: lambda r: 1 / (1 + r**2 / 2),
}


@pytest.mark.parametrize("family", FORMULAS)
def test_integrals_equal_scipy_with_limits_in_either_order(family):
    for lengthscale, a, b in [(0.5, -1, 2), (0.5, 2, 0.7), (1e7, 0, 1), (0.5, 1, 1)]:

        def values(t, lengthscale=lengthscale):
            return 2 * FORMULAS[family](abs(t - CENTERS) / lengthscale) @ WEIGHTS

        f = jk.KernelFunction(family(lengthscale, 2.0), CENTERS, WEIGHTS)
        assert_allclose(f.integral(a, b), quad(values, a, b, points=CENTERS)[0], atol=1e-11)


@pytest.mark.parametrize("kernel", [jk.Matern12(), 2 * jk.Matern52() + jk.Matern32() * jk.RBF()])
def test_derivatives_are_exact_where_a_limit_is_a_centre(kernel):
    f = jk.KernelFunction(kernel, CENTERS, WEIGHTS)
    slope = jax.grad(lambda b: f.integral(0.0, b))
    assert_allclose(jax.jit(jax.value_and_grad(slope))(0.7), (f(0.7), jax.grad(f)(0.7)), 1e-12)


@pytest.mark.parametrize("lengthscale", [1.0, 1e-6])
def test_quadrature_resolves_a_narrow_kernel_and_its_gradient(lengthscale):
    def exact(scale):
        return 2**0.5 * scale * jnp.sum(jnp.arctan(jnp.array([300.0, 700.0]) / (2**0.5 * scale)))

    def ours(scale):
        return jk.KernelFunction(jk.RationalQuadratic(scale), [300.0], [1.0]).integral(0, 1000)

    assert_allclose(*(jax.value_and_grad(f)(lengthscale) for f in (ours, exact)), rtol=1e-7)


def test_quadrature_resolves_many_periods_or_gives_nan():
    f = jk.KernelFunction(jk.Periodic(0.2), [0.3], [1.0])
    assert_allclose(f.integral(0, 200), 200 * ive(0, 25), rtol=1e-9)
    assert np.isnan(f.integral(0, 1e6))


def test_the_mean_is_integrated_and_differentiated():
    def total(weights):
        mean = jk.LinearMean(weights, [1.0, 2.0])
        return jk.KernelFunction(jk.RBF(), [0.0], np.zeros((1, 2)), mean).integral(1, 3).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.array([[1.0, 0.5]]))
    assert_allclose([value, *gradient[0]], [12, 4, 4])
