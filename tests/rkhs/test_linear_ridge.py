import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxkern as jk

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 4)), RNG.standard_normal(12)
DEFICIENT = X[:, :2] @ RNG.standard_normal((2, 4))


@pytest.mark.parametrize("form", ["auto", "primal", "dual"])
@pytest.mark.parametrize("wide", [False, True])
def test_both_forms_equal_scikit_learn_and_the_pseudo_inverse(form, wide):
    for A in (X, DEFICIENT):
        A, y = (A.T, Y[:4]) if wide else (A, Y)
        for ridge in (0.5, 1e-7):
            peer = Ridge(ridge, fit_intercept=False, solver="svd").fit(A, y)
            assert_allclose(jk.linear_ridge(A, y, ridge, form=form), peer.coef_, atol=1e-7)
        assert_allclose(jk.linear_ridge(A, y, 0, form=form), np.linalg.pinv(A) @ y, atol=1e-12)


def test_the_derivative_in_the_ridge_is_exact_down_to_zero():
    ridges = np.array([0.0, 0.5])
    slopes = jax.vmap(jax.jacrev(lambda r: jk.linear_ridge(DEFICIENT, Y, r)))(ridges)
    for ridge, slope in zip(ridges, slopes, strict=True):
        inverse = np.linalg.pinv(DEFICIENT.T @ DEFICIENT + ridge * np.eye(4), rcond=1e-10)
        assert_allclose(slope, -inverse @ inverse @ DEFICIENT.T @ Y, atol=1e-9)


@pytest.mark.parametrize(("degree", "offset"), [(1, 2.0), (3, 0.5), (2, 0)])
def test_polynomial_features_reproduce_their_kernel(degree, offset):
    features = jk.polynomial_features(X, degree, offset, 3.0)
    assert_allclose(features @ features.T, 3 * (X @ X.T + offset) ** degree, atol=1e-11)


def test_ridge_on_the_features_is_kernel_ridge():
    features = jk.polynomial_features(X, 3)
    f = jk.kernel_ridge(jk.Polynomial(3), X, Y, 0.1)
    assert_allclose(features @ jk.linear_ridge(features, Y, 0.1), jk.evaluate(f, X), atol=1e-10)


def test_bad_input_is_refused_by_name():
    with pytest.raises(ValueError, match="form is 'both'"):
        jk.linear_ridge(X, Y, 1.0, form="both")
    with pytest.raises(ValueError, match="ridge has -1"):
        jk.linear_ridge(X, Y, -1)
    with pytest.raises(ValueError, match="Polynomial kernel"):
        jk.polynomial_features(np.ones((1, 100)), 10)
