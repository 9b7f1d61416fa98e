import jax
import numpy as np
import pytest

import jaxkern as jk

f = jk.KernelFunction(jk.RBF(), [0, 1], [2, -1], jk.LinearMean(3, 1))


def test_values_derivative_and_norm_have_their_closed_forms():
    x = np.array([0.0, 0.5, 2.0])
    expected = 3 * x + 1 + 2 * np.exp(-(x**2) / 2) - np.exp(-((x - 1) ** 2) / 2)
    np.testing.assert_allclose(jk.evaluate(f, x), expected)
    np.testing.assert_allclose(f(0.5), expected[1])
    np.testing.assert_allclose(jax.jit(f)(0.5), expected[1])
    np.testing.assert_allclose(jax.grad(f)(0.0), 3 - np.exp(-0.5))
    np.testing.assert_allclose(jk.rkhs_norm(f) ** 2, 5 - 4 * np.exp(-0.5))


def test_coefficients_start_at_zero_where_the_norm_has_a_finite_gradient():
    zero = jk.KernelFunction(jk.RBF(), [0, 1])
    norm, gradient = jax.value_and_grad(jk.rkhs_norm)(zero)
    assert zero(0.3) == norm == 0
    assert all(np.all(leaf == 0) for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f([0.0, 1.0]), r"\(2,\).*evaluate"),
        (lambda: jk.evaluate(f, np.ones((3, 2))), r"\(3, 2\).*\(2, 1\)"),
        (lambda: jk.evaluate(jk.RBF(), [0]), "KernelFunction"),
        (lambda: jk.KernelFunction(jk.RBF(), [0, 1], [1]), r"\(1,\).*\(2, 1\)"),
        (lambda: jk.KernelFunction(jk.RBF(), [0, np.nan]), "centers has nan at row 1"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
