import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxkern as jk
from jaxkern.core.parameters import trainable
from tests.problems import cloud

POINTS = cloud(8, 2)[0]


@jax.jit
def matern_and_slopes(r, nu):
    def value(r, nu):
        return jk.Matern(nu=nu)(r, 0.0)

    return jax.vmap(jax.value_and_grad(value, (0, 1)), (0, None))(r, nu)


def by_mpmath(r, nu):
    def power_times_k(nu, order):
        a = mpmath.sqrt(2 * nu) * r
        return 2 ** (1 - nu) / mpmath.gamma(nu) * a**nu * mpmath.besselk(order, a)

    with mpmath.workdps(40):
        nu, h = mpmath.mpf(nu) + mpmath.mpf(10) ** -20, mpmath.mpf(10) ** -12
        in_nu = (power_times_k(nu + h, nu + h) - power_times_k(nu - h, nu - h)) / (2 * h)
        in_r = -mpmath.sqrt(2 * nu) * power_times_k(nu, nu - 1)
        return [float(v) for v in (power_times_k(nu, nu), in_r, in_nu)]


@pytest.mark.parametrize("nu", [0.1, 0.5, 1.0, 2.0, 3.7, 20.0])
def test_matern_and_both_slopes_match_mpmath_from_zero_to_underflow(nu):
    r = np.r_[0, 1e-140, 1e-30, 1e-8, 1e-3, 0.4, 2, np.array([25, 650, 1e4]) / np.sqrt(2 * nu)]
    value, (in_r, in_nu) = jax.tree.map(np.asarray, matern_and_slopes(r, nu))
    expected = np.array([[1, 0, 0], *(by_mpmath(x, nu) for x in r[1:-1]), [0, 0, 0]]).T
    assert_allclose(value, expected[0], rtol=1e-10)
    assert_allclose(in_r, expected[1], rtol=1e-10)
    assert_allclose(in_nu[:5], expected[2, :5], rtol=1e-9, atol=1e-13)
    assert_allclose(in_nu[5:], expected[2, 5:], rtol=1e-9)


@pytest.mark.parametrize(
    ("nu", "family", "tolerance"),
    [(0.5, jk.Matern12, 1e-13), (1.5, jk.Matern32, 1e-13), (2.5, jk.Matern52, 1e-13)]
    + [(1e9, jk.RBF, 1e-8)],
)
def test_matern_has_the_closed_forms_as_cases(nu, family, tolerance):
    expected = jk.gram(family([1.0, 2.0], 3.0), POINTS)
    assert_allclose(jk.gram(jk.Matern([1.0, 2.0], 3.0, nu), POINTS), expected, atol=tolerance)


@pytest.mark.slow
def test_a_matern_has_the_derivatives_that_its_nu_allows():
    slopes = jk.observe.derivatives([0.0, 0.7])
    traced = jax.jit(lambda nu: jk.gram(jk.Matern(nu=nu) + jk.RBF(1, 1e-20), slopes))
    assert_allclose(traced(1.5), jk.gram(jk.Matern32(), slopes), atol=1e-12)
    assert_allclose(traced(1.2)[0, 0], 1.2 / 0.2)  # ν / (ν − 1)
    assert np.isnan(traced(1.0)).all()
    with pytest.raises(ValueError, match="derivative of order 1.*f has 0"):
        jk.gram(jk.Matern(nu=1.0), slopes)
    curvature = jax.jit(lambda nu: jax.hessian(jk.Matern(nu=nu))(0.0, 0.0))
    assert np.isnan(curvature(0.9)) and curvature(3.0) == pytest.approx(-1.5)


def test_a_bad_nu_is_refused_or_nan():
    with pytest.raises(ValueError, match="Matern's nu has 0"):
        jk.Matern(nu=0)
    assert np.isnan(jax.jit(lambda nu: jk.gram(jk.Matern(nu=nu), POINTS))(-1.0)).all()


@pytest.mark.slow
def test_fit_finds_the_smoothness():
    t = np.random.default_rng(0).uniform(0, 20, 250)
    y = jk.sample(jax.random.key(0), jk.GP(jk.Matern12(2.0)), t, 1)[0]
    result = jk.fit(jk.GP(jk.Matern(), noise_variance=0), t, y)
    assert result.converged and 0.42 < result.model.kernel.nu < 0.58


def test_spherical_is_its_polynomial_up_to_the_range_and_then_zero():
    r = cdist(POINTS, POINTS) / 2.5
    assert (r > 1).any()
    expected = 3 * (1 - 1.5 * r + 0.5 * r**3) * (r < 1)
    assert_allclose(jk.gram(jk.Spherical(2.5, 3), POINTS), expected, atol=1e-14)
    slopes = jax.jit(jax.vmap(jax.grad(jk.Spherical()), (0, None)))(jnp.array([0, 0.5, 1, 2]), 0.0)
    assert_allclose(slopes, [0, -1.125, 0, 0])
    with pytest.raises(ValueError, match="at most 3 columns"):
        jk.gram(jk.Spherical(), np.eye(4))


@given(st.lists(st.tuples(st.floats(-720, 720), st.floats(-90, 90)), min_size=4, max_size=4))
def test_geographic_distances_are_the_haversines_chords(places):
    lon, lat = np.radians(places).T
    haversine = np.sin((lat[:, None] - lat) / 2) ** 2
    haversine += np.outer(np.cos(lat), np.cos(lat)) * np.sin((lon[:, None] - lon) / 2) ** 2
    expected = np.exp(-2 * 6371 * np.sqrt(haversine) / 5000)
    assert_allclose(jk.gram(jk.Geographic(jk.Matern12(5000)), places), expected, atol=1e-12)


def test_the_date_line_and_the_poles_have_no_seam():
    K = jk.gram(jk.Geographic(jk.Matern12(1e-9)), [[180, 5], [-180, 5], [10, 90], [-77, 90]])
    assert_array_equal(K, np.kron(np.eye(2), np.ones((2, 2))))


def test_the_radius_sets_the_units_and_is_not_trained():
    kernel = jk.Geographic(jk.Matern12(), radius=1)
    assert kernel([0, 0], [90, 0]) == pytest.approx(np.exp(-(2**0.5)))
    assert trainable(kernel) == (True, True, False)


def test_a_place_off_the_globe_is_refused_or_nan():
    kernel = jk.Geographic(jk.RBF())
    with pytest.raises(ValueError, match="91.0 at row 1, column 1.*Longitude comes first"):
        jk.gram(kernel, [[0, 0], [0, 91]])
    with pytest.raises(ValueError, match="two columns"):
        jk.gram(kernel, np.eye(3))
    with pytest.raises(ValueError, match="radius"):
        jk.Geographic(jk.RBF(), radius=0)
    assert np.isnan(jax.jit(jk.gram)(kernel, np.array([[0, -91.0]]))).all()
