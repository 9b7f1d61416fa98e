import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk

PARTS = jk.Matern52(2.0, 3.0), jk.Matern32(0.5, 0.7), jk.Constant(2.0)
X, NEW = np.array([0.3, 2.9, 1.1, 4.0, 0.7, 3.4, 2.0]), np.array([-1.0, 1.5, 3.4])
Y, KNOWN, KEPT = 2 + np.sin(X), np.linspace(0, 0.3, 7), X != 1.1
METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(),
    "Sparse": jk.Sparse(X),
    "StateSpace": jk.StateSpace(),
    "Vecchia": jk.Vecchia(),
}


def closed_form(index, include_mean, trend=0.0):
    """From the joint Gaussian of all the parts at all the rows. The last one stands for a trend."""
    rows, n, m = np.r_[X[KEPT], NEW], KEPT.sum(), len(NEW)
    grams = [*(jk.gram(part, rows) for part in PARTS), trend * (1 + np.outer(rows, rows))]
    prior, eye = jax.scipy.linalg.block_diag(*grams), np.eye(n + m)
    seen, level = np.tile(eye[:n], 4), np.tile(eye[:n].mean(axis=0), (m, 1))
    A = [eye[n:] * (i == index) + level * (include_mean - (i == index)) for i in range(3)]
    A = np.hstack([*A, include_mean * eye[n:]])
    cross = A @ prior @ seen.T
    weights = np.linalg.solve(seen @ prior @ seen.T + np.diag(0.1 + KNOWN[KEPT]), cross.T).T
    return weights @ Y[KEPT], A @ prior @ A.T - weights @ cross.T


def posterior_of(method, **options):
    gp = jk.GP(sum(PARTS), noise_variance=0.1, inference=method, **options)
    return jk.condition(gp, X, Y, y_variance=KNOWN, where=KEPT)


def assert_predicts(part, expected, tol):
    found = jk.predict(part, NEW, full_covariance=True)
    assert_allclose(found.mean, expected[0], atol=tol)
    assert_allclose(found.covariance, expected[1], atol=tol)


@pytest.mark.parametrize(
    ("name", "include_mean"),
    [("Exact", False), *(pytest.param(name, True, marks=pytest.mark.slow) for name in METHODS)],
)
def test_a_centred_part_is_the_part_less_its_mean_over_the_kept_rows(name, include_mean, tmp_path):
    part = jk.component(posterior_of(METHODS[name]), 1, centered=True, include_mean=include_mean)
    jk.save(tmp_path / "part.jk", part)
    assert_predicts(jk.load(tmp_path / "part.jk"), closed_form(1, include_mean), 1e-6)


@pytest.mark.parametrize("include_mean", [False, True])
def test_a_centred_part_allows_for_a_trend(include_mean):
    posterior = posterior_of(jk.Exact(), mean=jk.Trend([0]))
    part = jax.jit(lambda p: jk.component(p, 0, centered=True, include_mean=include_mean))
    assert_predicts(part(posterior), closed_form(0, include_mean, trend=1e7), 1e-5)


def test_rows_that_update_adds_count_under_sparse():
    gp = jk.GP(sum(PARTS), noise_variance=0.1, inference=METHODS["Sparse"])
    first = jk.condition(gp, X[:3], Y[:3], y_variance=KNOWN[:3], where=KEPT[:3])
    posterior = jk.update(first, X[3:], Y[3:], y_variance=KNOWN[3:])
    assert_predicts(jk.component(posterior, 1, centered=True), closed_form(1, False), 1e-6)


@pytest.mark.release
def test_a_sample_of_many_rows_gives_the_variance_of_all():
    random = np.random.default_rng(0)
    rows = random.exponential(size=(2500, 2))
    parts = jk.Columns(jk.RBF(1.0), [0]), jk.Columns(jk.RBF(2.0), [1])
    y = np.sin(2 * rows[:, 0]) + rows[:, 1] + random.normal(size=2500)
    posterior = jk.condition(jk.GP(sum(parts)), rows, y)
    whole = jk.predict(jk.component(posterior, 0), rows, full_covariance=True)
    V = np.asarray(whole.covariance)
    found = jk.predict(jk.component(posterior, 0, centered=True), rows[:50])
    assert_allclose(found.mean, (whole.mean - whole.mean.mean())[:50], atol=1e-9)
    assert_allclose(found.std, np.sqrt(np.diag(V) - 2 * V.mean(axis=1) + V.mean())[:50], rtol=0.02)


def test_what_cannot_be_centred_is_refused():
    posterior = posterior_of(jk.Exact())
    with pytest.raises(ValueError, match="a component already"):
        jk.component(jk.component(posterior, [0, 1]), 0, centered=True)
    with pytest.raises(ValueError, match="no mean_function"):
        _ = jk.component(posterior, 0, centered=True).mean_function
    slopes = jk.condition(posterior.model, jk.observe.derivatives(X), Y)
    with pytest.raises(ValueError, match="derivatives"):
        jk.component(slopes, 0, centered=True)
