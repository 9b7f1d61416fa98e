import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk

rng = np.random.default_rng(0)
X = np.r_[rng.uniform(0, 5, 18), 2.0, 2.0]
Y = np.c_[X + np.sin(4 * X), np.cos(X)] + 0.2 * rng.standard_normal((20, 2))
KNOWN = rng.uniform(0, 0.1, 20)
QUERIES = np.array([-0.5, 0.7, 2.0, 2.1, 4.0, 6.0])
PARTS = jk.Matern12(0.5, 0.1), 2.0 * jk.Matern12(4.0), jk.Matern12(1.5, 0.5)
KEY = jax.random.key(0)
METHODS = {
    "Exact": jk.Exact(),
    "StateSpace": jk.StateSpace(),
    "Sparse": jk.Sparse(np.linspace(0, 5, 20)),
    "Iterative": jk.Iterative(tol=1e-10, variance_tol=1e-9, max_steps=10),
}


def model(method="Exact"):
    return jk.GP(sum(PARTS), jk.ConstantMean(1.0), 0.05, METHODS[method])


def conditioned(method="Exact"):
    return jk.condition(model(method), X, Y, y_variance=KNOWN)


def joint(posterior):
    return jk.predict(posterior, QUERIES, full_covariance=True)


def assert_moments(draws, mean, covariance):
    """Independent draws of shape (count, m, p) have these moments, to five standard errors."""
    draws, std = np.asarray(draws), np.sqrt(np.diag(covariance))
    errors = (draws - np.reshape(mean, draws.shape[1:])).reshape(len(draws), len(std), -1)
    flat = (errors / std[:, None]).reshape(len(draws), -1)
    expected = np.kron(covariance / np.outer(std, std), np.eye(errors.shape[2]))
    assert_allclose(flat.mean(axis=0), 0, atol=5 / np.sqrt(len(draws)))
    assert_allclose(flat.T @ flat / len(draws), expected, atol=5 * np.sqrt(2 / len(draws)))


@pytest.mark.parametrize("method", ["Exact", "StateSpace", "Sparse"])
@pytest.mark.slow
def test_update_equals_conditioning_afresh(method):
    first = jk.condition(model(method), X[:17], Y[:17], y_variance=KNOWN[:17])
    updated = jk.update(first, X[17:], Y[17:], y_variance=KNOWN[17:])
    ours, expected = joint(updated), joint(conditioned(method))
    assert_allclose(ours.mean, expected.mean, atol=1e-10)
    assert_allclose(ours.covariance, expected.covariance, atol=1e-10)


@given(st.permutations(range(20)))
def test_any_rows_may_come_last(order):
    old, new = order[:17], order[17:]
    first = jk.condition(model(), X[old], Y[old], y_variance=KNOWN[old])
    updated = jk.update(first, X[new].tolist(), Y[new].tolist(), y_variance=KNOWN[new])
    assert_allclose(joint(updated).mean, joint(conditioned()).mean, atol=1e-10)


def test_update_with_a_noise_free_repeat_adds_jitter_and_keeps_gradients_finite():
    posterior = jk.condition(jk.GP(jk.Matern12(), noise_variance=0), [0, 1], [1, 2])
    with pytest.warns(jk.JitterWarning):
        updated = jk.update(posterior, [1], [2])
    assert 0 < updated.jitter < 1e-12
    assert_allclose(jk.predict(updated, [0, 1, 2]).mean, [1, 2, 2 / np.e])
    slope = jax.jit(jax.grad(lambda y, x: jk.update(posterior, x[None], y[None]).mean_function(x)))
    assert_allclose([slope(2.0, 3.0), slope(2.0, 1.0)], [1, 0.5], atol=0.1)


def test_update_refuses_what_it_cannot_do():
    posterior, latent = conditioned(), jk.LatentGP(jk.RBF(), jk.Bernoulli())
    for arguments, message in [
        ((model(), X, Y), "must be the result of infer.*condition"),
        ((posterior, Y, Y), r"X_new has shape \(20, 2\).*\(20, 1\)"),
        ((posterior, X, X), r"y_new has shape \(20,\).*\(20, 2\)"),
        ((posterior, [1.0], [[np.nan, 0]]), "y_new has nan at row 0"),
        ((posterior, [], []), r"X_new has shape \(0,\)"),
        ((jk.component(posterior, 0), X, Y), "is a component"),
        ((conditioned("Iterative"), X, Y), "keeps none"),
        ((jk.Posterior(latent, posterior._state, ()), X, X > 2), "LatentGP"),
    ]:
        with pytest.raises(ValueError, match=message):
            jk.update(*arguments)


def expected_component(kernel):
    gram = np.asarray(jk.gram(kernel, np.r_[QUERIES, X]))
    cross, C = gram[:6, 6:], jk.gram(sum(PARTS), X) + np.diag(0.05 + KNOWN)
    return cross @ np.linalg.solve(C, Y - 1), gram[:6, :6] - cross @ np.linalg.solve(C, cross.T)


@pytest.mark.parametrize("method", ["Exact", "StateSpace", "Iterative"])
def test_a_component_has_the_closed_form(method):
    mean, covariance = expected_component(PARTS[2])
    part = jk.component(jk.component(conditioned(method), [-1, 0]), 1)
    prediction = joint(part)
    assert_allclose(prediction.mean, mean, atol=1e-8)
    assert_allclose(prediction.covariance, covariance, atol=1e-8)
    assert_allclose(jk.evaluate(part.mean_function, QUERIES), mean, atol=1e-8)


def test_draws_of_a_state_space_component_have_the_closed_form():
    draws = jk.sample(KEY, jk.component(conditioned("StateSpace"), 1), QUERIES, 4000)
    assert_moments(draws, *expected_component(PARTS[1]))


def test_the_means_of_components_add_up_under_jit():
    @jax.jit
    def total(posterior):
        parts = jk.component(posterior, [0, 1], include_mean=True), jk.component(posterior, 2)
        return sum(jk.predict(part, QUERIES).mean for part in parts)

    assert_allclose(total(conditioned("Sparse")), joint(conditioned("Sparse")).mean, atol=1e-10)


@pytest.mark.parametrize("index", [3, -4, [0, 0], [0, -3], [], 0.5, "trend", True])
def test_a_wrong_index_is_refused(index):
    with pytest.raises(ValueError, match="index is .* from 0 to 2"):
        jk.component(conditioned(), index)


def test_a_component_needs_a_sum():
    with pytest.raises(ValueError, match="Matern12, but component needs a Sum"):
        jk.component(jk.component(conditioned(), 2), 0)


def draws_at_queries(posterior):
    return jk.sample_functions(KEY, posterior, 2000, num_features=32).evaluate(QUERIES)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_function_draws_of_a_component_have_the_moments_of_predict(method):
    posterior = jk.component(conditioned(method), 2)
    expected = joint(posterior)
    assert_moments(draws_at_queries(posterior), expected.mean, expected.covariance)


def test_function_draws_of_a_latent_process_have_the_moments_of_predict():
    posterior = jk.condition(jk.LatentGP(jk.RBF(0.7, 4.0), jk.Bernoulli()), X, Y[:, 1] > 0)
    expected = joint(posterior)
    assert_moments(draws_at_queries(posterior), expected.mean, expected.covariance)


def test_a_prior_on_several_columns_has_its_kernel_as_covariance():
    kernel = 0.5 * (jk.Columns(jk.Linear(), [1]) + jk.Warped(jk.RBF(0.7), jnp.tanh))
    draws = jk.sample_functions(KEY, jk.GP(kernel, jnp.sum), 2000, num_features=64, num_columns=2)
    assert_moments(draws.evaluate(Y[:6]), Y[:6].sum(axis=1), jk.gram(kernel, Y[:6]))
    with pytest.raises(ValueError, match="num_columns"):
        draws(0.5)


def test_typical_draws_keep_their_spread_where_the_variance_is_tiny():
    # Frequencies drawn from the prior itself would leave most of these draws far too narrow.
    x = np.linspace(0, 1, 30) + 1.7e9
    posterior = jk.condition(jk.GP(jk.Matern52(), noise_variance=0), x, np.sin(x))
    draws = jk.sample_functions(KEY, posterior, 400)
    expected = jk.predict(posterior, [x[14] + 0.017])
    assert expected.variance < 1e-7
    errors = (draws(x[14] + 0.017) - expected.mean) / expected.std
    assert_allclose(np.median(np.abs(errors)), 0.6745, rtol=0.2)
    assert_allclose(draws(x[3]), np.sin(x[3]), atol=1e-6)


def test_one_draw_is_a_function_with_a_derivative_in_float32_too():
    posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), X.astype(np.float32), Y[:, 0])
    draws = jk.sample_functions(KEY, posterior, 3)
    values = draws.evaluate([0.99, 1.0, 1.01])
    assert values.dtype == np.float32 and len(list(draws)) == 3
    assert_allclose(draws[-1](1.0), values[2, 1], rtol=1e-5)
    slopes = jax.jit(jax.vmap(lambda i: jax.grad(draws[i])(1.0)))(jnp.arange(3))
    assert_allclose(slopes, (values[:, 2] - values[:, 0]) / 0.02, atol=2e-3)
    with pytest.raises(ValueError, match=r"x has shape \(2,\).*evaluate"):
        draws([0.0, 1.0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (jk.Polynomial(2), "holds a Polynomial"),
        (jk.Linear() * jk.RBF(), "holds a Linear"),
        (jk.RBF() + jk.Periodic(1e-3), "lengthscale has 0.001.*at least 0.002"),
    ],
)
def test_a_kernel_without_a_known_spectrum_is_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        jk.sample_functions(KEY, jk.GP(kernel), 2)
