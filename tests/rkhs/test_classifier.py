import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_circles
from sklearn.svm import SVC

import jaxkern as jk


def problem(seed=0, n=60):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, (X[:, 0] * X[:, 1] + 0.4 * rng.normal(size=n) > 0).astype(int)


def decisions(kernel, X, y, Z, **options):
    return jk.evaluate(jk.svm(kernel, X, y, **options).value, Z)


def libsvm(X, y, Z, lengthscale=1.0, C=1.0, weights=None):
    model = SVC(C=C, gamma=0.5 / lengthscale**2, tol=1e-9)
    return model.fit(X, y, weights).decision_function(Z)


def duality_gap(f, X, y, C):
    """The primal objective less the dual, relative to the primal: a proof of optimality."""
    signs, beta, norm2 = 2 * y - 1, np.asarray(f.coefficients), jk.rkhs_norm(f) ** 2
    assert abs(beta.sum()) < 1e-8 * C and np.all((signs * beta >= 0) & (signs * beta <= C))
    primal = norm2 / 2 + C * np.sum(np.maximum(0, 1 - signs * jk.evaluate(f, X)))
    return (primal - signs @ beta + norm2 / 2) / primal


@pytest.mark.parametrize("C", [0.01, 1.0, 100.0])
def test_svm_matches_libsvm_on_banana(dataset, C):
    data = dataset("banana")
    X, y = data[["x1", "x2"]], data["label"]
    expected = libsvm(X, y, X + 0.1, C=C)
    np.testing.assert_allclose(decisions(jk.RBF(), X, y, X + 0.1, C=C), expected, atol=1e-3)


def test_svm_matches_libsvm_on_pima(dataset):
    data = dataset("pima")
    X, train = data.iloc[:, :7], data["test"] == 0
    X, y = (X - X[train].mean()) / X[train].std(), data["diabetes"][train]
    expected = libsvm(X[train], y, X, 3.0)
    np.testing.assert_allclose(decisions(jk.RBF(3.0), X[train], y, X), expected, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.slow
def test_svm_solves_an_ill_conditioned_problem_in_raw_units(dataset):
    data = dataset("pima")
    X, y = data.iloc[:, :7], data["diabetes"].to_numpy()
    solution = jk.svm(jk.Linear(), X, y, C=10.0)
    assert duality_gap(solution.value, X, y, 10.0) < 1e-5 and solution.steps < 100


@pytest.mark.slow
def test_svm_matches_libsvm_with_repeated_and_contradictory_rows():
    X, y = problem(n=500)
    X, y = np.vstack([X, X, X[:100]]), np.concatenate([y, y, 1 - y[:100]])
    np.testing.assert_allclose(decisions(jk.RBF(), X, y, X), libsvm(X, y, X), atol=1e-3)


@given(st.integers(0, 10**6), st.floats(-3, 3), st.floats(-1, 1))
def test_svm_closes_the_duality_gap(seed, log_C, log_lengthscale):
    (X, y), C = problem(seed, 1100), 10**log_C
    solution = jk.svm(jk.RBF(10**log_lengthscale), X, y, C=C, tol=1e-8)
    assert duality_gap(solution.value, X, y, C) < 1e-5


def test_a_quadratic_kernel_separates_rings_that_no_line_does():
    X, y = make_circles(60, noise=0.05, factor=0.5, random_state=0)
    assert np.all((decisions(jk.Polynomial(2), X, y, X, C=10.0) > 0) == y)
    assert np.mean((decisions(jk.Linear(), X, y, X, C=10.0) > 0) == y) < 0.75


def test_two_points_give_the_bisector():
    f = jk.svm(jk.Linear(), [1.0, 3.0], [5, 2], C=10.0).value
    np.testing.assert_allclose(jk.evaluate(f, [1.0, 2.0, 3.0]), [1, 0, -1], atol=1e-12)


def test_any_two_labels_give_the_same_function():
    X, y = problem()
    expected = libsvm(X, y, X)
    for labels in (2 * y - 1, y > 0, list(y + 7.5), pd.Series(y), y[:, None], y + 2**60):
        np.testing.assert_allclose(decisions(jk.RBF(), X, labels, X), expected, atol=1e-4)


def test_costs_by_row_are_sample_weights_and_zero_drops_a_row():
    X, y = problem()
    C = np.arange(60) % 3 * 2.0
    expected = libsvm(X[C > 0], y[C > 0], X, weights=C[C > 0])
    np.testing.assert_allclose(decisions(jk.RBF(), X, y, X, C=C), expected, atol=1e-4)


def test_svm_works_in_float32():
    X, y = problem()
    values = decisions(jk.RBF(), X.astype(np.float32), y, X)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, libsvm(X, y, X), atol=5e-3)


def test_under_vmap_each_problem_stands_alone_and_bad_ones_are_nan():
    X, y = problem()
    labels = np.stack([y, y, y, np.arange(60) % 3, 0 * y])
    solve = jax.jit(jax.vmap(lambda y, C: jk.svm(jk.RBF(), X, y, C=C, throw=False)))
    solutions = solve(labels, np.array([0.5, 20.0, -1.0, 1.0, 1.0]))
    assert solutions.converged.tolist() == [True, True, False, False, False]
    values = jax.vmap(lambda f: jk.evaluate(f, X))(solutions.value)
    np.testing.assert_allclose(values[1], libsvm(X, y, X, C=20.0), atol=1e-3)
    assert np.isnan(values[2:]).all()


@pytest.mark.slow
def test_gradients_match_differences_of_solves():
    X, y = problem()
    X[50:], y[50:] = X[:10], y[:10]

    def loss(p):
        values = decisions(jk.RBF(p[0]), X + p[2] * X**2, y, X[:5] + 0.2, C=p[1], tol=1e-12)
        return jnp.sum(jnp.sin(values))

    gradient = jax.jit(jax.grad(loss))
    for p in np.array([[0.9, 3.0, 0.1], [0.9, 1e-2, 0.1]]):
        expected = [(loss(p + h) - loss(p - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
        np.testing.assert_allclose(gradient(p), expected, rtol=1e-4, atol=1e-6)


def test_running_out_of_steps_is_reported():
    X, y = problem(n=1100)
    with pytest.raises(jk.ConvergenceError, match="residual is .* after 1 of 1 steps"):
        jk.svm(jk.RBF(), X, y, max_steps=1)
    solution = jk.svm(jk.RBF(), X, y, max_steps=1, throw=False)
    assert not solution.converged and solution.residual > 1e-2


def test_a_kernel_that_overflows_is_named():
    X, y = problem()
    with pytest.raises(jk.ConvergenceError, match="not finite"):
        jk.svm(jk.Polynomial(2), 1e100 * X, y)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"y": [0, 1, 2]}, "y has 3 distinct labels"),
        ({"X": [0.0], "y": [1]}, "y has 1 distinct"),
        ({"y": [0, 1]}, r"y has shape \(2,\) and X has shape \(3, 1\)"),
        ({"y": [0, np.nan, 1]}, "y has nan at row 1"),
        ({"y": ["a", "b", "a"]}, "y holds text"),
        ({"X": [], "y": []}, "at least one row"),
        ({"C": -1.0}, "C has -1.0"),
        ({"C": 0.0}, "C is zero"),
        ({"C": [1.0, 0.0, 1.0]}, "C is zero for a whole class"),
        ({"C": [1.0, 2.0]}, "C has shape"),
        ({"tol": 0.0}, "tol has 0.0"),
        ({"max_steps": 0}, "max_steps is 0"),
    ],
)
def test_svm_refuses_bad_input_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        jk.svm(jk.RBF(), **{"X": [0.0, 1.0, 2.0], "y": [0, 1, 0]} | change)
