"""Ridge, its leave-one-out and kernel PCA over the span of a few centres; and their choice."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge, RidgeCV

import jaxkern as jk

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2101, 2))  # two blocks, and a row of padding
Y = 50 + np.sin(X @ [2, 1]) + 0.1 * RNG.normal(size=len(X))
Z, RIDGES = X[:25], np.array([1e-3, 0.1, 10.0])


def features(lengthscale, X=X):
    return Nystroem(gamma=0.5 / lengthscale**2, n_components=len(Z)).fit(Z).transform(X)


def ridge(lengthscale, ridge, X=X, y=Y, points=Z, mean=jk.ConstantMean()):
    return jk.kernel_ridge(jk.RBF(lengthscale), X, y, ridge, mean=mean, solver=jk.Sparse(points))


def path(lengthscale, ridges=RIDGES, X=X, y=Y, mean=jk.ConstantMean()):
    return jk.kernel_ridge_loo(jk.RBF(lengthscale), X, y, ridges, mean=mean, solver=jk.Sparse(Z))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.2, 1.2), st.floats(1e-3, 10))  # the sums are whitened at the end below about 0.7
def test_ridge_and_its_path_are_scikit_learns_on_nystroem_features(lengthscale, alpha):
    A, f = features(lengthscale), ridge(lengthscale, alpha)
    assert_allclose(jk.evaluate(f, X), Ridge(alpha).fit(A, Y).predict(A), atol=2e-4)
    assert_allclose(f.centers, Z)
    expected = RidgeCV(alpha * RIDGES, store_cv_results=True).fit(A, Y).cv_results_.mean(axis=0)
    assert_allclose(path(lengthscale, alpha * RIDGES), expected, rtol=1e-3)


def test_centres_far_closer_than_the_lengthscale_give_the_whole_rkhs():
    x, y = X[:300, 0], Y[:300]
    expected = jk.kernel_ridge(jk.RBF(2.0), x, y, 1e-3, mean=jk.ConstantMean())
    found = ridge(2.0, 1e-3, x, y, np.linspace(-4, 4, 60))
    assert_allclose(jk.evaluate(found, x), jk.evaluate(expected, x), atol=1e-4)


def test_with_every_row_as_a_centre_outputs_that_share_a_mean_are_left_out_together():
    y, mean = np.c_[Y, Y + X[:, 0]][:25], jk.ConstantMean()
    expected = jk.kernel_ridge_loo(jk.RBF(0.5), Z, y, RIDGES, mean=mean)
    assert_allclose(path(0.5, X=Z, y=y), expected, rtol=1e-5)
    expected = jk.kernel_ridge(jk.RBF(0.5), Z, y, 0.1, mean=mean)
    assert_allclose(ridge(0.5, 0.1, Z, y).coefficients, expected.coefficients, atol=1e-6)


@pytest.mark.slow
def test_gradients_match_differences():
    def results(p):
        return jnp.stack([ridge(p[0], p[1])(X[30]), path(p[0], p[1])])

    point, steps = np.array([0.5, 0.3]), 1e-5 * np.eye(2)
    expected = [(results(point + h) - results(point - h)) / 2e-5 for h in steps]
    assert_allclose(jax.jit(jax.jacrev(results))(point).T, expected, rtol=1e-4, atol=1e-8)


def test_components_are_scikit_learns_on_nystroem_features():
    scores = np.asarray(jk.evaluate(jk.kernel_pca(jk.RBF(0.7), X, 3, solver=jk.Sparse(Z)), X))
    expected = PCA(3, svd_solver="full").fit_transform(features(0.7))
    expected *= np.sign(expected[abs(expected).argmax(axis=0), range(3)])
    assert_allclose(scores, expected, atol=1e-6)


def test_points_in_a_frame_are_read_by_name():
    table = pd.DataFrame(X, columns=["a", "b"])
    found = ridge(0.5, 0.1, table, points=table[["b", "a"]][:25])
    assert_allclose(jk.evaluate(found, table[["b", "a"]]), jk.evaluate(ridge(0.5, 0.1), X))


def test_float32_keeps_the_leading_digits():
    found = ridge(0.5, 0.1, *(a.astype(np.float32) for a in (X, Y, Z)))
    assert found.coefficients.dtype == np.float32
    errors = jk.evaluate(found, X.astype(np.float32)) - jk.evaluate(ridge(0.5, 0.1), X)
    assert np.sqrt(np.mean(errors**2)) < 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ridge(1.0, 0.1, points=Z[:, 0]), "inducing_points has shape"),
        (lambda: jk.kernel_ridge(jk.RBF(), X, Y, 0.1, solver="sparse"), r"Sparse\(points\)"),
        (lambda: jk.kernel_ridge_loo(jk.RBF(), X, Y, 0.1, solver=jk.Iterative()), "Sparse"),
        (lambda: jk.kernel_pca(jk.RBF(), X, 26, solver=jk.Sparse(Z)), "inducing_points has"),
    ],
)
def test_a_bad_solver_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("verb", [jk.kernel_ridge, jk.kernel_ridge_loo, jk.kernel_pca])
def test_the_message_for_too_many_rows_names_the_solver(verb):
    x = np.linspace(0, 1, 1_000_000)
    with pytest.raises(ValueError, match=r"solver=Sparse\(points\)"):
        verb(jk.RBF(), x, *((2,) if verb is jk.kernel_pca else (x, 0.1)))


@pytest.mark.heavy
def test_chosen_points_beat_random_rows_under_heavy_tails():
    rng = np.random.default_rng(0)
    X = rng.standard_t(3, (25_000, 4))
    y = np.sin(2 * X[:, 0]) * np.cos(2 * X[:, 1]) + np.tanh(X[:, 2]) + 0.1 * rng.normal(size=len(X))

    def error(points):
        f = ridge(1.0, 0.01, X[:20_000], y[:20_000], points, jk.ZeroMean())
        return np.sqrt(np.mean((jk.evaluate(f, X[20_000:]) - y[20_000:]) ** 2))

    assert error(jk.select_inducing_points(jk.RBF(1.0), X[:20_000], 300)) < error(X[:300])
