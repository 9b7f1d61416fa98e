import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import jaxkern as jk

rng = np.random.default_rng(0)
X = rng.normal(size=(2051, 3))  # two blocks, one of them padded
Y = np.sin(X[:, :2]) + 0.1 * rng.normal(size=(len(X), 2))
KNOWN = rng.uniform(0, 0.05, len(X))
Z, QUERIES = rng.normal(size=(12, 3)), rng.normal(size=(5, 3))
KEY = jax.random.key(0)


def model(inference, lengthscale=1.0):
    kernel = jk.Warped(jk.Matern52(lengthscale * np.array([1, 2, 3.0])), jnp.arcsinh)
    return jk.GP(kernel, jk.ConstantMean(0.1), 0.02, inference)


def ours(gp, X, y, known):
    return jk.log_marginal_likelihood(gp, X, y, y_variance=known)


def textbook(gp, X, y, known):
    """Titsias's bound by the matrix inversion lemma, with all of k(Z, X) in memory."""
    Z, noise, r = gp.inference.inducing_points, gp.noise_variance + known, y - gp.mean.value
    Kzz, Kzx = jk.gram(gp.kernel, Z), jk.gram(gp.kernel, Z, X)
    inner, c = (Kzx / noise) @ Kzx.T, (Kzx / noise) @ r
    fit = jnp.sum(r**2 / noise[:, None]) - jnp.sum(c * jnp.linalg.solve(Kzz + inner, c))
    volume = jnp.linalg.slogdet(Kzz + inner)[1] - jnp.linalg.slogdet(Kzz)[1]
    lost = jnp.sum(jk.gram_diagonal(gp.kernel, X) / noise) - jnp.trace(jnp.linalg.solve(Kzz, inner))
    return -0.5 * (fit + y.shape[1] * (volume + jnp.sum(jnp.log(2 * np.pi * noise)) + lost))


def test_the_bound_and_all_its_gradients_equal_the_textbook_form():
    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2, 3)))(model(jk.Sparse(Z)), X, Y, KNOWN)
        for f in (ours, textbook)
    )
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], 1e-6, 1e-6)


def test_second_derivatives_under_vmap_are_exact_at_the_data():
    x, y = np.linspace(0, 5, 10), Y[:10, 0]

    def curvatures(inference):
        def value(scale):
            return ours(jk.GP(jk.RBF(scale), noise_variance=0.1, inference=inference), x, y, None)

        return jax.jit(jax.vmap(jax.hessian(value)))(np.array([0.5, 1.0]))

    np.testing.assert_allclose(curvatures(jk.Sparse(x)), curvatures(jk.Exact()), rtol=1e-6)


def test_the_bound_equals_gpjax():
    # GPJax 1.0.0's collapsed_elbo for this model and these data, with a jitter of 1e-12.
    gp = jk.GP(jk.RBF(), noise_variance=0.25, inference=jk.Sparse(Z))
    assert ours(gp, X, Y[:, 0], None) == pytest.approx(-3143.0374101697, rel=1e-9)


@given(st.integers(0, 2**16), st.floats(0.1, 100))
def test_the_bound_rises_with_its_points_to_the_exact_value(seed, lengthscale):
    rows = np.random.default_rng(seed).choice(len(X), 30, replace=False)
    data = X[rows], Y[rows], KNOWN[rows]
    # Repeats keep the shape, and must add nothing.
    nested = [X[rows[np.arange(30) % m]] for m in (1, 5, 20, 30)]
    bounds = [ours(model(jk.Sparse(points), lengthscale), *data) for points in nested]
    exact = ours(model(jk.Exact(), lengthscale), *data)
    assert np.all(np.diff([*bounds, exact]) > -1e-6)
    assert bounds[-1] == pytest.approx(float(exact), abs=1e-6)


def test_the_posterior_is_exact_when_the_points_are_the_data():
    found, expected = (
        jk.condition(model(m), X[:30], Y[:30], y_variance=KNOWN[:30])
        for m in (jk.Sparse(X[:30]), jk.Exact())
    )
    a, b = (jk.predict(p, QUERIES, noisy=True, full_covariance=True) for p in (found, expected))
    np.testing.assert_allclose(ravel_pytree(a)[0], ravel_pytree(b)[0], atol=1e-7)
    np.testing.assert_allclose(jk.evaluate(found.mean_function, QUERIES), b.mean, atol=1e-7)


@pytest.mark.slow
@pytest.mark.heavy
def test_draws_at_many_rows_have_the_predicted_moments():
    t, x = np.linspace(0, 10, 4100), np.linspace(0, 10, 100)
    gp = jk.GP(jk.Matern32(0.3), noise_variance=0.1, inference=jk.Sparse(np.linspace(0, 10, 25)))
    for source in (gp, jk.condition(gp, x, np.sin(x))):
        draws = np.asarray(jk.sample(KEY, source, t, 4))[:, ::20]
        expected = jk.predict(source, t[::20], full_covariance=True)
        white = np.linalg.solve(np.linalg.cholesky(expected.covariance), (draws - expected.mean).T)
        assert abs(white.mean()) < 0.12 and white.var() == pytest.approx(1, abs=0.15)


def test_fit_moves_the_points_to_the_exact_optimum_in_raw_units(dataset):
    data = dataset("snelson")
    x, y = 1e4 * data.x, data.y - data.y.mean()
    gp = jk.GP(jk.RBF(), inference=jk.Sparse(np.linspace(1e4, 5e4, 15)))
    result = jk.fit(gp, x, y)
    assert result.converged and -55.58 < -result.losses[-1] <= -55.564709
    assert result.model.kernel.lengthscale == pytest.approx(5967.6, rel=0.01)


def test_integer_points_reach_their_kernel_and_have_no_gradient():
    nodes, ring = np.arange(24) % 8, np.roll(np.eye(8), 1, axis=0)
    kernel = jk.GraphDiffusion(ring + ring.T)
    points = jk.select_inducing_points(kernel, nodes, 8)
    assert points.dtype.kind == "i" and sorted(points[:, 0]) == list(range(8))
    gp = jk.GP(kernel, noise_variance=0.1, inference=jk.Sparse(points))
    value, gradient = jax.value_and_grad(ours)(gp, nodes, Y[:24], None)
    assert value == pytest.approx(ours(jk.GP(kernel, noise_variance=0.1), nodes, Y[:24], None))
    assert not gradient.inference.inducing_points.any()
    with pytest.raises(ValueError, match="inducing_points has 0.5"):
        ours(jk.GP(kernel, inference=jk.Sparse([0.5])), nodes, Y[:24], None)


def test_float32_pandas_and_a_single_row_work():
    gp = jk.GP(jk.RBF(), noise_variance=0.5, inference=jk.Sparse(pd.Series([2, 3])))
    found = ours(gp, np.float32([2]), [1], None)
    assert found.dtype == np.float32
    assert found == pytest.approx(-0.5 * (1 / 1.5 + np.log(3 * np.pi)), rel=1e-4)


def test_memory_does_not_grow_with_rows_times_points():
    data = jax.ShapeDtypeStruct((10**6, 3), float), jax.ShapeDtypeStruct((10**6,), float)
    gradient = jax.jit(jax.grad(ours)).lower(model(jk.Sparse(X[:200])), *data, None)
    assert gradient.compile().memory_analysis().temp_size_in_bytes < 8 * 10**6 * 20


@pytest.mark.parametrize(
    ("points", "message"),
    [(20, "select_inducing_points"), ([], r"shape \(0,\)"), ([0, np.nan], "nan at row 1")]
    + [(np.ones((2, 2, 2)), "must have shape"), (np.ones((4, 2)), r"\(4, 2\).*\(2051, 3\)")],
)
def test_bad_points_are_refused_by_name(points, message):
    with pytest.raises(ValueError, match=f"inducing_points.*{message}"):
        ours(model(jk.Sparse(points)), X, Y, None)


@pytest.mark.parametrize("known", [None, np.arange(len(X))])
def test_a_row_without_noise_is_refused(known):
    gp = jk.GP(jk.RBF(), noise_variance=0, inference=jk.Sparse(Z))
    with pytest.raises(ValueError, match="positive noise_variance or y_variance"):
        jk.condition(gp, X, Y, y_variance=known)


def test_selected_points_leave_less_variance_than_the_pivots_of_lapack():
    kernel = jk.RBF(2.0) + jk.Linear()
    K = np.asarray(jk.gram(kernel, X[:200]))

    def left(points):
        cross = jk.gram(kernel, points, X[:200])
        return np.trace(K - cross.T @ np.linalg.solve(jk.gram(kernel, points), cross))

    pivots = scipy.linalg.lapack.dpstrf(K)[1] - 1
    assert left(jk.select_inducing_points(kernel, X[:200], 30)) < left(X[pivots[:30]])


def test_selected_points_differ_past_the_rank_of_the_kernel():
    x = np.repeat(np.arange(50.0), 40)
    points = jk.select_inducing_points(jk.Linear(), x, 50, candidates=500)
    np.testing.assert_array_equal(np.sort(points[:, 0]), np.arange(50))


def test_more_points_than_rows_are_refused():
    with pytest.raises(ValueError, match="count is 6, but there are only 5"):
        jk.select_inducing_points(jk.RBF(), QUERIES, 6)
