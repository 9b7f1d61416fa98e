import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import jaxkern as jk
from jaxkern.inference.iterative import cache

rng = np.random.default_rng(0)
X = rng.normal(size=(601, 2))  # two tiles, one of them padded
X[1] = X[0]
Y = np.sin(2 * X) + 0.1 * rng.normal(size=X.shape)
KNOWN = rng.uniform(0, 0.02, len(X))
QUERIES = np.vstack([rng.normal(size=(6, 2)), X[:1], [[30.0, 0.0]]])
METHOD = jk.Iterative(rank=100)
KEY = jax.random.key(0)


def model(inference, lengthscale=1.0, unit=1.0):
    kernel = jk.Matern52([lengthscale, 1.5 * lengthscale], unit**2)
    return jk.GP(kernel, jk.ConstantMean(0.2 * unit), 0.01 * unit**2, inference)


def dense(gp, X=X):
    return np.asarray(jk.gram(gp.kernel, X)) + np.diag(gp.noise_variance + KNOWN)


def cosine(a, b):
    a, b = ravel_pytree(a)[0], ravel_pytree(b)[0]
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@jax.jit
def slopes(gp, X, y, known):
    def value(raw, X, y, known):
        return jk.log_marginal_likelihood(jk.constrain(raw), X, y, y_variance=known)

    return jax.value_and_grad(value, (0, 1, 2, 3))(jk.unconstrain(gp), X, y, known)


@pytest.mark.slow
def test_gradients_in_hyperparameters_inputs_targets_and_noise_are_near_exact():
    found, expected = (slopes(model(m), X, Y, KNOWN)[1] for m in (METHOD, jk.Exact()))
    for a, b, least in zip(found, expected, (0.999, 0.98, 0.99999, 0.99), strict=True):
        assert cosine(a, b) > least
        assert np.linalg.norm(ravel_pytree(a)[0]) == pytest.approx(
            np.linalg.norm(ravel_pytree(b)[0]), rel=0.05
        )


def test_the_gradient_is_exact_where_the_preconditioner_is():
    found, expected = (slopes(model(m, 300.0), X, Y, KNOWN) for m in (METHOD, jk.Exact()))
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], 1e-4, 1e-3)


@pytest.mark.slow
def test_the_standard_error_describes_the_error():
    # The probes are fixed, so each order of the rows is a fresh estimate of the same number.
    exact, scores = slopes(model(jk.Exact()), X, Y, KNOWN)[0], []
    for seed in range(20):
        rows = np.random.default_rng(seed).permutation(len(X))
        found = jk.diagnose(model(METHOD), X[rows], Y[rows], y_variance=KNOWN[rows])
        assert found.converged and found.residual <= 1e-3
        scores.append((found.value - exact) / found.standard_error)
    assert abs(np.mean(scores)) < 0.7 and 0.6 < np.std(scores) < 1.6


def test_the_same_call_gives_the_same_number_and_new_values_compile_nothing(caplog):
    first = jk.diagnose(model(METHOD), X, Y, y_variance=KNOWN).value
    with jax.log_compiles():
        again = jk.log_marginal_likelihood(model(METHOD), X, Y, y_variance=KNOWN)
        other = jk.log_marginal_likelihood(model(METHOD, 2.0), X + 1, Y, y_variance=KNOWN)
    assert first == again != other
    assert "evidence" not in caplog.text


@given(st.floats(0.2, 20), st.integers(-6, 6))
def test_means_are_exact_and_variances_are_at_most_a_hundredth_too_large(lengthscale, power):
    unit = 10.0**power
    found, expected = (
        jk.predict(
            jk.condition(model(m, lengthscale, unit), X, unit * Y, y_variance=unit**2 * KNOWN),
            QUERIES,
        )
        for m in (METHOD, jk.Exact())
    )
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-4 * unit)
    excess = np.asarray(found.variance / expected.variance) - 1
    assert excess.min() > -1e-8 and excess.max() <= 0.01


def test_a_prediction_does_not_depend_on_the_other_rows():
    posterior = jk.condition(model(METHOD), X, Y, y_variance=KNOWN)
    others = np.vstack([QUERIES[:1], X[:7]])
    a, b = (jk.predict(posterior, rows).variance[0] for rows in (QUERIES, others))
    np.testing.assert_allclose(a, b, rtol=1e-12)


@pytest.mark.slow
def test_the_covariance_and_the_derivatives_of_a_prediction_are_exact():
    @jax.jit
    def run(gp, Q):
        def total(gp, Q):
            found = jk.predict(jk.condition(gp, X, Y, y_variance=KNOWN), Q, full_covariance=True)
            return jnp.sum(found.mean + 100 * found.variance), found.covariance

        return jax.grad(total, (0, 1), has_aux=True)(gp, Q)

    (a, S), (b, T) = (
        run(model(m), QUERIES) for m in (jk.Iterative(rank=100, tol=1e-8), jk.Exact())
    )
    np.testing.assert_allclose(ravel_pytree(a)[0], ravel_pytree(b)[0], 1e-4, 1e-5)
    np.testing.assert_allclose(np.tril(S, -1), np.tril(T, -1), atol=1e-10)


@pytest.mark.release
@pytest.mark.parametrize(("stretch", "noise"), [(1.0, 1e-2), (1.3, 1e-6)], ids=["plain", "ill"])
def test_defaults_match_exact_on_kin40k(dataset, stretch, noise):
    rows = dataset("kin40k").drop(columns="fold").to_numpy()
    X, y, Q = rows[:2500, :8], rows[:2500, 8], rows[-10:, :8]
    kernel = jk.RBF(stretch * np.array([3, 2.9, 1.4, 1.9, 1.7, 1.5, 1.4, 2]), 1.5)
    gps = [jk.GP(kernel, noise_variance=noise, inference=m) for m in (jk.Iterative(), jk.Exact())]
    (a, da), (b, db) = (slopes(gp, X, y, None) for gp in gps)
    assert abs(a - b) <= 0.01 * len(y) and cosine(da[0], db[0]) >= 0.99
    found, expected = (jk.predict(jk.condition(gp, X, y), Q) for gp in gps)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-3, rtol=0)
    np.testing.assert_allclose(found.variance, expected.variance, rtol=0.01)


@pytest.mark.release
def test_all_of_kin40k_reaches_the_published_error(dataset):
    rows = dataset("kin40k").drop(columns="fold").to_numpy()
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    rows = (rows - rows[:25_600].mean(axis=0)) / rows[:25_600].std(axis=0)
    X, y = rows[:, :8], rows[:, 8]
    fitted = jk.fit(jk.GP(jk.RBF(np.ones(8))), X[:1500], y[:1500]).model
    gp = jk.GP(
        fitted.kernel, noise_variance=fitted.noise_variance, inference=jk.Iterative(tol=0.01)
    )
    mean = jk.evaluate(jk.condition(gp, X[:25_600], y[:25_600]).mean_function, X[-8000:])
    assert np.sqrt(np.mean((mean - y[-8000:]) ** 2)) <= 0.099  # Wang et al. (2019)


def test_cg_cut_off_after_two_steps_reports_its_true_residual():
    gp = model(jk.Iterative(rank=5, max_steps=2, throw=False))
    posterior = jk.condition(gp, X, Y, y_variance=KNOWN)
    found, r = jk.diagnose(posterior), Y - 0.2
    miss = r - dense(gp) @ posterior._state.coefficients
    assert not found.converged and not posterior.converged and found.steps == 2
    assert found.residual == pytest.approx(
        max(np.linalg.norm(miss, axis=0) / np.linalg.norm(r, axis=0))
    )
    assert np.isnan(jk.predict(posterior, QUERIES).variance).all()
    # With a mean that needs no step, only the last query is so far that its variance needs none.
    variance = jk.predict(jk.condition(gp, X, 0 * Y + 0.2, y_variance=KNOWN), QUERIES).variance
    assert np.isnan(variance[:-1]).all() and np.allclose(variance[-1], gp.kernel.variance)


@pytest.mark.slow
def test_a_failed_solve_raises_except_in_diagnose():
    gp = jk.GP(jk.RBF(), noise_variance=0, inference=jk.Iterative(rank=5, max_steps=2))
    x, y = X[:50], Y[:50, 0]
    assert not jk.diagnose(gp, x, y).converged
    with pytest.raises(jk.ConvergenceError, match="After 2 steps the relative residual is"):
        jk.log_marginal_likelihood(gp, x, y)
    with pytest.raises(jk.ConvergenceError, match="Raise rank or max_steps"):
        jk.condition(gp, x, y)
    posterior = jk.condition(gp, x, 0 * y)  # whose mean needs no step
    with pytest.raises(jk.ConvergenceError, match="variances or draws"):
        jk.predict(posterior, QUERIES)


def test_a_noise_free_model_interpolates():
    x = np.linspace(0, 10, 200)
    gp = jk.GP(jk.Matern12(), noise_variance=0, inference=jk.Iterative(rank=30))
    found = jk.predict(jk.condition(gp, x, np.sin(x)), [x[7], (x[7] + x[8]) / 2, 12.0])
    np.testing.assert_allclose(found.mean[::2], [np.sin(x[7]), np.sin(10) / np.e**2], atol=1e-4)
    np.testing.assert_allclose(found.variance, [0, np.tanh(x[1] / 2), 1 - np.e**-4], 0.01, 1e-10)


def test_float32_holds_with_little_noise_on_sorted_inputs():
    x = np.linspace(0, 10, 1000)
    y = np.sin(x) + 0.03 * np.random.default_rng(0).normal(size=1000)
    gp = jk.GP(jk.RBF(), noise_variance=1e-3, inference=jk.Iterative(rank=200))
    found = jk.log_marginal_likelihood(gp, x.astype(np.float32), y.astype(np.float32))
    C = np.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-3 * np.eye(1000)
    expected = -0.5 * (y @ np.linalg.solve(C, y) + np.linalg.slogdet(2 * np.pi * C)[1])
    assert found.dtype == np.float32 and found == pytest.approx(expected, abs=1)


@pytest.mark.slow
def test_second_derivatives_estimate_the_exact_ones():
    def curvature(inference):
        def value(scale):
            gp = jk.GP(jk.RBF(scale), noise_variance=0.1, inference=inference)
            return jk.log_marginal_likelihood(gp, X[:30], Y[:30, 0])

        return jax.jit(jax.hessian(value))(1.0)

    found = curvature(jk.Iterative(rank=5, probes=4000, tol=1e-8))
    assert found == pytest.approx(float(curvature(jk.Exact())), rel=0.03)


@pytest.mark.slow
def test_the_default_fit_copes_with_an_estimate_in_raw_units():
    x, y = 1e5 + 1e3 * X[:200], 3e5 + 1e4 * Y[:200, 0]
    gp = jk.GP(jk.Matern52(), jk.ConstantMean())
    result = jk.fit(dataclasses.replace(gp, inference=jk.Iterative(rank=20)), x, y)
    reached = jk.log_marginal_likelihood(
        dataclasses.replace(result.model, inference=jk.Exact()), x, y
    )
    assert result.converged and reached > -jk.fit(gp, x, y).losses[-1] - 0.5


@pytest.mark.heavy
@pytest.mark.slow
def test_prior_draws_at_many_rows_have_the_innovations_of_their_process():
    t = np.arange(4100.0)
    gp = jk.GP(jk.Matern12(20.0, 4.0), jk.ConstantMean(3.0), inference=jk.Iterative(rank=200))
    f = np.asarray(jk.sample(KEY, gp, t, 8)) - 3
    rho = np.exp(-1 / 20)
    innovations = (f[:, 1:] - rho * f[:, :-1]) / np.sqrt(4 * (1 - rho**2))
    assert np.var(innovations) == pytest.approx(1, abs=0.03)
    # The stated error of the covariance, a thousandth of the variance, as it reaches them.
    allowed = 1e-3 * (1 + rho) / (1 - rho)
    assert abs(np.mean(innovations[:, 1:] * innovations[:, :-1])) < allowed
    assert np.var(f) == pytest.approx(4, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 260], ids=["factorised", "matrix-free"])
def test_posterior_draws_have_the_exact_moments(rows):
    Q = np.vstack([QUERIES, X[100 : 92 + rows]])
    found, exact = (jk.condition(model(m), X[:40], Y[:40]) for m in (METHOD, jk.Exact()))
    draws = np.asarray(jk.sample(KEY, found, Q, 500))
    expected = jk.predict(exact, QUERIES, full_covariance=True)
    assert draws.shape == (500, rows, 2)
    root = np.linalg.cholesky(expected.covariance)
    white = np.hstack(np.linalg.solve(root, draws[:, :8] - expected.mean))
    np.testing.assert_allclose(white @ white.T / 1000, np.eye(8), atol=0.15)


def test_integer_inputs_reach_their_kernel():
    nodes, ring = np.arange(24) % 8, np.roll(np.eye(8), 1, axis=0)
    gp = jk.GP(jk.GraphDiffusion(ring + ring.T), noise_variance=0.1)
    found, expected = (
        jax.grad(jk.log_marginal_likelihood)(dataclasses.replace(gp, inference=m), nodes, Y[:24])
        for m in (METHOD, jk.Exact())
    )
    assert found.kernel.lengthscale == pytest.approx(float(expected.kernel.lengthscale), rel=1e-6)


def test_a_problem_too_large_for_exact_is_accepted():
    data = jax.ShapeDtypeStruct((200_000, 2), float), jax.ShapeDtypeStruct((200_000,), float)
    with pytest.raises(ValueError, match="200,000.*Iterative.*Sparse"):
        jax.eval_shape(jk.log_marginal_likelihood, model(jk.Exact()), *data)
    assert jax.eval_shape(jk.log_marginal_likelihood, model(METHOD), *data).shape == ()


@pytest.mark.parametrize(
    "setting",
    [{"tol": 0}, {"tol": np.nan}, {"rank": 0}, {"max_steps": 2.5}, {"probes": 1}, {"seed": -1}]
    + [{"variance_tol": 2}, {"mesh": 4}],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is"):
        jk.Iterative(**setting)


def test_diagnose_refuses_other_methods_and_missing_data():
    with pytest.raises(ValueError, match="but got Exact"):
        jk.diagnose(model(jk.Exact()), X, Y)
    with pytest.raises(ValueError, match="both X and y"):
        jk.diagnose(model(METHOD), X)


@pytest.mark.parametrize("kept", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_many_variances_come_from_a_cache_and_are_exact(kept, monkeypatch):
    monkeypatch.setattr(cache, "SIDE", 48)
    rows = np.random.default_rng(0).uniform(0, 5, (430, 2))
    exact, ours = (
        jk.condition(
            jk.GP(jk.Matern32(), noise_variance=0.01, inference=m), rows[:130], rows[:130, 0]
        )
        for m in (jk.Exact(), jk.Iterative(rank=20, cache=kept))
    )
    found, expected = (jk.predict(p, rows[130:]).variance for p in (ours, exact))
    np.testing.assert_allclose(found, expected, rtol=1e-9)
