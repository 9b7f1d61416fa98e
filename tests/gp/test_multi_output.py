"""Correlated outputs, against the dense formula in NumPy."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxkern as jk
from jaxkern.inference import kronecker
from tests.conformance.checks import (
    assert_float32_holds,
    assert_transformations_hold,
    joined,
    reloaded,
)
from tests.problems import assert_trees_close, cloud

X, QUERIES, Y = cloud(6, 2)[0], cloud(2, 2, 1)[0], cloud(6, 3, 2)[0]
KEPT = np.arange(18).reshape(6, 3) % 4 > 0
ALL = np.ones_like(KEPT)
DENSITY_AND_SLOPES = jax.jit(jax.value_and_grad(kronecker.log_density, (0, 1)))


def model(kernel=jk.Matern32(1.5, 2), method=jk.Exact()):
    mean, noise = jk.ConstantMean([1, 0, -1]), [0.1, 0.2, 0.3]
    return jk.MultiOutputGP(kernel, 3, rank=2, mean=mean, noise_variance=noise, inference=method)


def dense(gp, where):
    """The likelihood, and the mean and covariance at the queries."""
    parts, rows = getattr(gp.kernel, "kernels", [gp.kernel]), np.r_[X, QUERIES]
    K = sum(np.kron(jk.gram(k, rows), B) for k, B in zip(parts, gp.output_covariance, strict=True))
    seen, mean = np.flatnonzero(where), np.asarray(gp.mean.value)
    C, r = (K + np.diag(np.tile(gp.noise_variance, 8)))[seen][:, seen], (Y - mean)[where]
    gain = np.linalg.solve(C, K[seen, 18:]).T
    covariance = (K[18:, 18:] - gain @ K[seen, 18:]).reshape(2, 3, 2, 3)
    return stats.multivariate_normal(cov=C).logpdf(r), mean + (gain @ r).reshape(2, 3), covariance


TWO = jk.Matern32(1.5, 2) + jk.RBF(3)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("gp", "where"),
    [
        pytest.param(model(), None, id="Kronecker"),
        pytest.param(model(TWO), KEPT, id="gaps"),
        pytest.param(model(TWO, jk.Sparse(X)), KEPT, id="Sparse", marks=slow),
        pytest.param(
            model(TWO, jk.Iterative(tol=1e-9, variance_tol=1e-8)), KEPT, id="Iterative", marks=slow
        ),
    ],
)
def test_the_answers_are_the_dense_formulas(gp, where, tmp_path):
    value, mean, covariance = dense(gp, ALL if where is None else where)
    y = Y if where is None else np.where(where, Y, np.nan)
    posterior = reloaded(jk.condition(gp, X, y, where=where), tmp_path, None)
    found = jk.predict(posterior, QUERIES, full_covariance=True)
    assert_allclose(jk.log_marginal_likelihood(gp, X, y, where=where), value, rtol=1e-7)
    assert_trees_close(found, (mean, np.einsum("ipip->ip", covariance), covariance), 1e-7)
    assert_allclose(jk.evaluate(posterior.mean_function, QUERIES), mean, atol=1e-7)
    noisy = jk.predict(posterior, QUERIES, noisy=True)
    assert_allclose(noisy.variance - found.variance, [[0.1, 0.2, 0.3]] * 2)


@slow
def test_draws_have_the_joint_covariance():
    _, mean, covariance = dense(model(), ALL)
    draws = np.asarray(jk.sample(jax.random.key(0), jk.condition(model(), X, Y), QUERIES, 40_000))
    assert_allclose(draws.mean(axis=0), mean, atol=0.02)
    assert_allclose(np.cov(draws.reshape(-1, 6).T), covariance.reshape(6, 6), atol=0.02)
    prior = np.asarray(jk.sample(jax.random.key(0), model(), QUERIES, 40_000))
    assert_allclose(np.cov(prior[:, 0].T), 2 * model().output_covariance[0], atol=0.05)


def answers_with(where):
    def answers(gp, dtype):
        prediction = jk.predict(jk.condition(gp, X.astype(dtype), Y, where=where), QUERIES)
        value = jk.log_marginal_likelihood(gp, X.astype(dtype), Y, where=where)
        return joined(value, prediction.mean, prediction.variance)

    return answers


@slow
@pytest.mark.parametrize("where", [None, KEPT], ids=["Kronecker", "gaps"])
def test_jit_vmap_grad_and_float32_hold(where):
    assert_transformations_hold(answers_with(where), model())
    assert_float32_holds(answers_with(where), model(), 1e-4)


@slow
def test_the_kronecker_gradient_is_right_at_repeated_eigenvalues():
    gp = jk.MultiOutputGP(jk.RBF(), 3)
    gp = eqx.tree_at(lambda gp: gp.outputs[0].loadings, gp, np.zeros((3, 1)))
    apart = np.array([0, 1, 100, 101, 200, 201])

    def total(gp, where):
        prediction = jk.predict(jk.condition(gp, apart, Y, where=where), [0.4])
        return jk.log_marginal_likelihood(gp, apart, Y, where=where) + prediction.std.sum()

    assert_trees_close(*(jax.jit(jax.grad(total))(gp, where) for where in (None, ALL)))


@pytest.mark.parametrize("kernel", [jk.Matern32(1.5, 2), jk.RBF(1e-3), jk.Linear()])
def test_many_rows_have_the_likelihood_and_gradient_of_the_dense_formula(kernel):
    """The Gram matrices are generic, diagonal, and of rank two."""
    K, B, noise = np.asarray(jk.gram(kernel, cloud(200, 2)[0])), np.cov(Y.T), np.r_[0.1, 0.2, 3]
    R = np.random.default_rng(0).normal(size=(2, 200, 3))
    C = np.kron(K, B) + np.diag(np.tile(noise, 200))
    A = np.linalg.solve(C, R.reshape(2, -1).T)
    W = (A @ A.T / 2 - np.linalg.inv(C)).reshape(200, 3, 200, 3)
    expected = (
        stats.multivariate_normal(cov=C).logpdf(R.reshape(2, -1)).sum(),
        *(np.einsum(*terms) for terms in [("ipjq,pq", W, B), ("ipjq,ij", W, K), ("ipip->p", W)]),
        -A.T.reshape(R.shape),
    )
    value, (slopes, in_R) = DENSITY_AND_SLOPES(kronecker.Separable(K, B, noise), R)
    assert_trees_close((value, (slopes.K + slopes.K.T) / 2, *slopes[1:], in_R), expected, 1e-8)
    assert DENSITY_AND_SLOPES(kronecker.Separable(K, B, 1e-20 * noise), R)[0] == -np.inf


@slow
@pytest.mark.parametrize("where", [None, KEPT], ids=["Kronecker", "gaps"])
def test_update_and_leave_one_out_agree_with_condition(where):
    def rows(part):
        return {"where": None if where is None else where[part]}

    posterior = jk.condition(model(), X[:4], Y[:4], **rows(np.s_[:4]))
    posterior = jk.update(posterior, X[4:], Y[4:], **rows(np.s_[4:]))
    kept = (ALL if where is None else where).copy()
    assert_allclose(jk.predict(posterior, QUERIES).mean, dense(model(), kept)[1])
    kept[1, 2] = False
    expected = jk.predict(jk.condition(model(), X, Y, where=kept), X, noisy=True)
    found = jk.leave_one_out(model(), X, Y, where=where)
    assert_trees_close(*(jax.tree.map(lambda leaf: leaf[1, 2], p) for p in (found, expected)))


@slow
def test_components_add_up_and_have_slopes():
    posterior = jk.condition(model(TWO), X, Y)
    parts = [jk.predict(jk.component(posterior, i, include_mean=i == 0), QUERIES) for i in (0, 1)]
    assert_allclose(parts[0].mean + parts[1].mean, dense(model(TWO), ALL)[1])
    slopes = jk.predict(posterior, jk.observe.gradients(QUERIES[:1])).mean
    assert_allclose(slopes.T, jax.jacfwd(posterior.mean_function)(QUERIES[0]))


def test_long_form_with_coregional_is_the_same_model():
    gp = jk.MultiOutputGP(jk.RBF(), 3, rank=2, noise_variance=0.1)
    kernel = jk.Columns(jk.RBF(), [0, 1]) * jk.Columns(jk.Coregional(3, 2), [2])
    rows = np.c_[X.repeat(3, axis=0), np.tile(range(3), 6)]
    found = jk.log_marginal_likelihood(jk.GP(kernel, noise_variance=0.1), rows, Y.ravel())
    assert_allclose(found, dense(gp, ALL)[0])


@slow
def test_a_fit_finds_a_negative_correlation_in_any_units():
    x, e = np.linspace(0, 10, 40), np.random.default_rng(0).normal(size=(40, 2))
    y = np.c_[np.sin(x), -np.sin(x)] + 0.1 * e

    def errors(scale, shift):
        where, raw = np.c_[x >= 0, x < 6], y * scale + shift
        gp = jk.fit(jk.MultiOutputGP(jk.RBF(), 2), 1e3 * x, raw, where=where).model
        mean = jk.predict(jk.condition(gp, 1e3 * x, raw, where=where), 1e3 * x).mean
        return (mean - shift) / scale - (y - 0.1 * e)

    assert np.abs(errors(1, 0)).max() < 0.2
    assert_allclose(errors(np.array([1e5, 1e-4]), np.array([1e7, 3])), errors(1, 0), atol=0.005)


@pytest.mark.release
@pytest.mark.heavy
def test_cokriging_predicts_cadmium_in_the_jura(dataset):
    data = dataset("jura")
    sites, y, test = data[["x", "y"]], np.log(data[["Cd", "Ni", "Zn"]]), data.test.to_numpy(bool)
    where = np.c_[~test, np.ones((len(y), 2), bool)]
    gp = jk.fit(jk.MultiOutputGP(jk.Matern12(), 3, rank=2), sites, y, where=where).model
    mean = jk.predict(jk.condition(gp, sites, y, where=where), sites[test]).mean[:, 0]
    assert np.mean(np.abs(np.exp(mean) - data.Cd[test].to_numpy())) <= 0.43


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.condition(model(), X, Y[:, :2]), r"\(6, 2\).*\(6, 3\)"),
        (lambda: jk.condition(model(), X, Y, where=ALL & [1, 0, 1] == 1), "no row of output 1"),
        (lambda: jk.condition(model(), X, Y, where=KEPT[:, 0]), r"\(6,\).*\(6, 3\)"),
        (lambda: jk.MultiOutputGP(jk.RBF(), 3, noise_variance=[1, 2]), r"\(2,\).*\(3,\)"),
        (lambda: jk.MultiOutputGP(jk.RBF(), 2, rank=3), "rank is 3"),
        (lambda: jk.condition(model(method=jk.StateSpace()), X[:, 0], Y), "StateSpace.*Exact"),
        (lambda: jk.gram(jk.Coregional(2), [0, 2]), "2 at row 1"),
    ],
)
def test_bad_outputs_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
