import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA, KernelPCA

import jaxkern as jk


def rows(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 3)) * [1.5, 1.0, 0.5]


def scores(kernel, X, k=5, Z=None):
    return jk.evaluate(jk.kernel_pca(kernel, X, k), X if Z is None else Z)


def sklearn_scores(X, lengthscale, Z):
    model = KernelPCA(5, kernel="rbf", gamma=0.5 / lengthscale**2, eigen_solver="dense")
    return model.fit(X).transform(Z)


# 40 rows are decomposed in full, and 400 by iteration.
@pytest.mark.parametrize("n", [40, 400])
@given(seed=st.integers(0, 10**6), lengthscale=st.floats(0.3, 10))
def test_kernel_pca_matches_sklearn_on_new_points(n, seed, lengthscale):
    X, Z = rows(n, seed), rows(n, seed + 1)
    expected = sklearn_scores(X, lengthscale, Z)
    np.testing.assert_allclose(scores(jk.RBF(lengthscale), X, Z=Z), expected, atol=1e-7)


@pytest.mark.parametrize("n", [40, 400])
def test_a_linear_kernel_gives_pca_and_then_zero_components(n):
    X = rows(n) + 20
    values = scores(jk.Linear(), X)
    np.testing.assert_allclose(np.abs(values[:, :3]), np.abs(PCA().fit_transform(X)), atol=1e-9)
    assert np.all(values[:, 3:] == 0)


@pytest.mark.parametrize("shape", ["circle", "line", "point", "apart"])
def test_tied_and_crowded_eigenvalues_are_all_found(shape):
    t = np.arange(400.0)
    X = {
        "circle": 3 * np.c_[np.cos(t * np.pi / 200), np.sin(t * np.pi / 200), 0 * t],
        "line": np.c_[t, t, t],
        "point": np.ones((400, 3)),
        "apart": 100 * np.c_[t, t, t],
    }[shape]
    H = np.eye(400) - 1 / 400
    expected = np.linalg.eigvalsh(H @ jk.gram(jk.RBF(), X) @ H)[:-6:-1]
    values = scores(jk.RBF(), X)
    np.testing.assert_allclose(values.T @ values, np.diag(expected), atol=1e-9)


def test_signs_do_not_depend_on_row_order_or_units():
    X = rows(400)
    expected = scores(jk.RBF(), X)
    np.testing.assert_allclose(scores(jk.RBF(), X[::-1], Z=X), expected, atol=1e-8)
    np.testing.assert_allclose(1e100 * scores(jk.RBF(1e4, 1e-200), 1e4 * X), expected, atol=1e-8)


def test_first_and_second_derivatives_match_differences():
    X, Z = rows(40), rows(4, 1)

    def loss(p):
        return jnp.sum(jnp.sin(scores(jk.RBF(p[0], p[1]), X + p[2] * X**2, Z=Z)))

    p, steps = np.array([1.2, 0.7, 0.1]), 1e-6 * np.eye(3)
    both = jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (np.ones(3),)))
    expected = [(loss(p + h) - loss(p - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(both(p)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(both(p)[1], (both(p + 1e-6)[0] - both(p - 1e-6)[0]) / 2e-6, 1e-5)


def test_gradients_are_right_with_repeated_and_zero_eigenvalues():
    # The corners of a square have eigenvalues 4v, 4v, 0 and 0, which the scores' squares add up.
    X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    total = jax.grad(lambda k, X: jnp.sum(scores(k, X, 4) ** 2), (0, 1))
    by_kernel, by_rows = jax.jit(total)(jk.Linear(2.0), X)
    np.testing.assert_allclose(by_kernel.variance, 8.0)
    assert np.isfinite(by_rows).all()


def test_kernel_pca_works_in_float32_and_under_vmap():
    X, lengthscales = rows(400), np.array([1.0, 2.0, -1.0])
    values = jax.jit(jax.vmap(lambda l: scores(jk.RBF(l), X.astype(np.float32))))(lengthscales)
    assert values.dtype == np.float32 and np.isnan(values[2]).all()
    np.testing.assert_allclose(values[1], sklearn_scores(X, 2.0, X), atol=1e-3)


def test_a_single_row_has_only_a_zero_component():
    assert scores(jk.RBF(), [1.0], 1, Z=[3.0]).tolist() == [[0.0]]


@pytest.mark.parametrize(
    "X, k, message",
    [
        ([0.0, 1.0], 3, r"n_components is 3 and X has shape \(2, 1\)"),
        ([0.0, 1.0], 0, "n_components is 0"),
        ([0.0, 1.0], 0.9, "n_components is 0.9"),
        ([0.0, np.nan], 1, "X has nan at row 1"),
        ([], 1, "at least one row"),
        ([0.0, 1e200], 1, "kernel is not finite"),
        (np.zeros(10**6), 2, "solver=Sparse"),
    ],
)
def test_kernel_pca_refuses_bad_input_by_name(X, k, message):
    with pytest.raises(ValueError, match=message):
        jk.kernel_pca(jk.Linear(), X, k)
