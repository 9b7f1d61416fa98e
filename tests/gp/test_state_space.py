import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special

import jaxkern as jk
from jaxkern.inference.state_space import blockwise

rng = np.random.default_rng(0)
T = rng.permutation(np.r_[rng.uniform(0, 5, 19), 1.0, 1.0, 1.0, 2.5, 2.5])
Y = np.c_[np.sin(2 * T), np.cos(T)] + 0.2 * rng.standard_normal((24, 2))
KNOWN = rng.uniform(0, 0.1, 24)
QUERIES = np.array([3.3, -1.0, 1.0, 7.0, T.min(), T.max(), 3.3, 0.4, 1e6])
SUM = jk.Matern52(1.5, 0.8) + 0.5 * (jk.Matern12(0.7) + jk.Matern32(0.3, 0.4))


def both(kernel, noise=0.05, mean=jk.ZeroMean()):
    return [jk.GP(kernel, mean, noise, method) for method in (jk.StateSpace(), jk.Exact())]


def assert_same(function, kernel, tolerance=1e-9, **options):
    ours, exact = (ravel_pytree(function(gp))[0] for gp in both(kernel, **options))
    assert np.isfinite(exact).all()
    assert_allclose(ours, exact, rtol=tolerance, atol=tolerance)


@jax.jit
def likelihood_and_gradients(gp):
    def likelihood(gp, t, y, known):
        return jk.log_marginal_likelihood(gp, t, y, y_variance=known)

    return jax.value_and_grad(likelihood, (0, 1, 2, 3))(gp, T, Y, KNOWN)


def predictions(gp):
    posterior = jk.condition(gp, T, Y, y_variance=KNOWN)
    prediction = jk.predict(posterior, QUERIES, full_covariance=True)
    return prediction, posterior.mean_function.coefficients


@pytest.mark.parametrize("kernel", [jk.Matern32(0.8, 2.0), SUM], ids=["Matern32", "sum"])
def test_likelihood_and_every_gradient_equal_exact_on_unsorted_tied_times(kernel):
    assert_same(likelihood_and_gradients, kernel, mean=jk.ConstantMean(0.3))


def test_predictions_and_joint_covariance_equal_exact():
    assert_same(predictions, SUM)


def test_leave_one_out_equals_exact():
    assert_same(lambda gp: jk.leave_one_out(gp, T, Y, y_variance=KNOWN), jk.Matern32(0.8))


def test_second_derivatives_equal_exact():
    def curvature(gp):
        def likelihood(p):
            model = jk.GP(jk.Matern12(p[0], p[1]), noise_variance=p[2], inference=gp.inference)
            return jk.log_marginal_likelihood(model, T, Y[:, 0])

        return jax.jit(jax.hessian(likelihood))(jnp.array([0.8, 1.2, 0.1]))

    assert_same(curvature, jk.Matern12())


@pytest.mark.slow
def test_gradients_of_predictions_equal_exact():
    def score(gp, t, x):
        prediction = jk.predict(jk.condition(gp, t, Y[:, 0]), x)
        return jnp.sum(prediction.mean + prediction.variance)

    gradients = jax.jit(jax.grad(score, (0, 1, 2)))
    assert_same(lambda gp: gradients(gp, T, QUERIES), jk.Matern32(0.8))


@pytest.mark.slow
def test_an_accelerators_scans_equal_exact(accelerator):
    # A noise-free row follows its tie.
    t = np.array([0.3, 1.0, 0.0, 1.0, 2.0, 2.001, 0.7])
    known = np.array([0.1, 0.2, 0.0, 0.0, 0.1, 0.0, 0.3])

    def likelihood(gp, t):
        return jk.log_marginal_likelihood(gp, t, Y[:7], y_variance=known)

    def everything(gp):
        posterior = jk.condition(gp, t, Y[:7], y_variance=known)
        return jax.value_and_grad(likelihood, (0, 1))(gp, t), jk.predict(posterior, QUERIES)

    assert "argmax" in str(jax.make_jaxpr(likelihood)(both(SUM, 0)[0], t))  # the doubling pivots
    assert_same(jax.jit(everything), jk.Matern32(0.8), noise=0)


@given(
    st.lists(st.integers(0, 40), min_size=24, max_size=24),
    st.floats(-2, 3),
    st.floats(-4, 1),
    st.sampled_from([0.0, 1.7e9]),
)
def test_any_times_scales_and_offset_give_the_exact_answer(ticks, length, noise, offset):
    t = offset + np.array(ticks) / 8
    kernel = jk.Matern52(10.0**length, 0.8) + 0.5 * (jk.Matern12(30.0) + jk.Matern32(0.3, 0.4))

    def answers(gp):
        posterior = jk.condition(gp, t, Y, y_variance=0 * KNOWN)
        prediction = jk.predict(posterior, offset + QUERIES, full_covariance=True)
        return jk.log_marginal_likelihood(gp, t, Y), prediction

    assert_same(answers, kernel, 1e-8, noise=10.0**noise)


def test_tiny_gaps_without_noise_match_fifty_digits():
    t = np.array([0.0, 1e-3, 2e-3, 0.5, 0.5001, 3.0])
    with mpmath.workdps(50):
        K, y = mpmath.matrix(6, 6), mpmath.matrix(np.sin(t))
        for i, j in np.ndindex(6, 6):
            a = mpmath.sqrt(5) * abs(mpmath.mpf(t[i]) - mpmath.mpf(t[j]))
            K[i, j] = (1 + a + a**2 / 3) * mpmath.exp(-a)
        expected = -((y.T * K**-1 * y)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * K))) / 2
    value = jk.log_marginal_likelihood(both(jk.Matern52(), 0)[0], t, np.sin(t))
    assert_allclose(value, float(expected), rtol=1e-9)


def test_noise_free_ties_have_no_likelihood_and_condition_with_jitter():
    kernel = jk.Matern32(0.8) + jk.Matern12(3.0)
    ours, exact = both(kernel, 0)
    assert jk.log_marginal_likelihood(ours, T, np.sin(T)) == -np.inf
    with pytest.warns(jk.JitterWarning):
        posterior = jk.condition(ours, T, np.sin(T))
    assert 0 < posterior.jitter < 1e-12
    distinct = np.unique(T)
    expected = jk.predict(jk.condition(exact, distinct, np.sin(distinct)), QUERIES)
    prediction = jk.predict(posterior, QUERIES)
    assert_allclose(prediction.mean, expected.mean, atol=1e-10)
    assert_allclose(prediction.variance, expected.variance, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("conditioned", [False, True])
def test_draws_have_the_exact_mean_and_covariance(conditioned):
    ours, exact = both(SUM)
    if conditioned:
        ours, exact = (jk.condition(gp, T, Y, y_variance=KNOWN) for gp in (ours, exact))
    count = 20_000
    draws = np.asarray(jk.sample(jax.random.key(0), ours, QUERIES, count))
    expected = jk.predict(exact, QUERIES, full_covariance=True)
    errors = ((draws - expected.mean) / expected.std).reshape(count, len(QUERIES), -1)
    std = np.sqrt(np.diag(expected.covariance))
    correlation = np.kron(expected.covariance / np.outer(std, std), np.eye(errors.shape[2]))
    assert_allclose(errors.mean(axis=0), 0, atol=0.03)
    assert_allclose(np.cov(errors.reshape(count, -1).T), correlation, atol=0.04)
    assert_allclose(draws[:, 0], draws[:, 6], atol=1e-12)


@pytest.mark.slow
def test_float32_follows_float64_on_dense_data():
    t = np.sort(rng.uniform(0, 20, 20_000)).astype(np.float32)
    y = (np.sin(t) + 0.1 * rng.standard_normal(len(t))).astype(np.float32)
    gp = both(jk.Matern52(2.0), 0.01)[0]

    @jax.jit
    def answers(t, y):
        return jk.log_marginal_likelihood(gp, t, y), jk.predict(jk.condition(gp, t, y), t[::999])

    (value, single), (expected, double) = answers(t, y), answers(t.astype(float), y.astype(float))
    assert value.dtype == single.mean.dtype == single.variance.dtype == np.float32
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(single.mean, double.mean, atol=1e-4)
    assert_allclose(single.variance, double.variance, rtol=1e-2)


def test_a_single_row_gives_the_closed_form():
    gp = both(jk.Matern12(2.0, 3.0), 1.0)[0]
    prediction = jk.predict(jk.condition(gp, [1], [2]), [0, 1, 3])
    cross = 3 * np.exp(-np.array([0.5, 0, 1]))
    assert_allclose(prediction.mean, cross / 2)
    assert_allclose(prediction.variance, 3 - cross**2 / 4)


def test_a_traced_nan_gives_no_plausible_number():
    t = np.where(np.arange(24) == 3, np.nan, T)
    assert jax.jit(jk.log_marginal_likelihood)(both(jk.Matern32())[0], t, Y) == -np.inf


@pytest.mark.parametrize("kernel", [jk.RBF(), jk.Matern12() + jk.Matern32() * jk.RBF()])
def test_other_kernels_are_refused_with_the_list(kernel):
    with pytest.raises(ValueError, match="RBF.*Matern12, Matern32 and Matern52"):
        jk.log_marginal_likelihood(both(kernel)[0], T, Y)


def test_several_columns_and_several_lengthscales_are_refused():
    with pytest.raises(ValueError, match=r"\(24, 2\).*one input column"):
        jk.condition(both(jk.Matern32())[0], Y, T)
    with pytest.raises(ValueError, match=r"lengthscale has shape \(2,\)"):
        jk.condition(both(jk.Matern32([1.0, 2.0]))[0], T, Y)


SEASONAL = jk.Linear(0.1) + jk.Constant(0.5) + jk.Matern32(4.0) * jk.Periodic(1.2, 0.7, 1.5)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_block_length", lambda _: 7)


@pytest.mark.parametrize(
    "kernel",
    [
        SEASONAL,
        pytest.param(jk.Matern32(2) * jk.Matern52() + jk.Polynomial(2), marks=pytest.mark.slow),
    ],
    ids=["seasonal", "products"],
)
def test_seasons_trends_and_products_have_the_exact_likelihood_and_gradients(kernel, short_blocks):
    assert_same(likelihood_and_gradients, kernel, 1e-8)


@pytest.mark.slow
def test_a_season_its_component_and_leave_one_out_are_exact(short_blocks):
    def answers(gp):
        posterior = jk.condition(gp, T, Y)
        parts = posterior, jk.component(posterior, 2)
        found = [jk.predict(part, QUERIES[:-1], full_covariance=True) for part in parts]
        return found, jk.leave_one_out(gp, T, Y), posterior.mean_function.coefficients

    assert_same(answers, SEASONAL, 1e-8)


@pytest.mark.slow
def test_a_season_is_saved_and_its_draws_have_the_exact_moments(short_blocks, tmp_path):
    ours, exact = (jk.condition(gp, T, Y[:, 0]) for gp in both(SEASONAL))
    jk.save(tmp_path / "season.jk", ours)
    draws = jk.sample(jax.random.key(0), jk.load(tmp_path / "season.jk"), QUERIES[:-1], 20_000)
    expected = jk.predict(exact, QUERIES[:-1], full_covariance=True)
    errors = (np.asarray(draws) - expected.mean) / expected.std
    assert_allclose(errors.mean(axis=0), 0, atol=0.03)
    assert_allclose(
        np.cov(errors.T), expected.covariance / np.outer(*[expected.std] * 2), atol=0.04
    )


def test_too_few_harmonics_are_refused_with_their_error():
    lost = 1 - special.ive(0, 4) - 2 * special.ive([1, 2, 3], 4).sum()
    gp = jk.GP(jk.Periodic(0.5), inference=jk.StateSpace(harmonics=3))
    with pytest.raises(ValueError, match=f"harmonics is 3, which leaves out {lost:.2g}"):
        jk.log_marginal_likelihood(gp, T, Y)
    assert jax.jit(jk.log_marginal_likelihood)(gp, T, Y) == -np.inf


def test_brownian_motion_is_exact_on_both_sides_of_zero_and_on_one_column_of_two(short_blocks):
    kernel = jk.Columns(jk.Brownian(0.7) * jk.Matern12(3.0) + jk.Brownian(), [1]) + jk.Constant()
    X, queries = np.c_[KNOWN, T - 2], np.c_[QUERIES, QUERIES - 2][:-1]

    def answers(gp):
        prediction = jk.predict(jk.condition(gp, X, Y), queries, full_covariance=True)
        return jk.log_marginal_likelihood(gp, X, Y), prediction

    assert_same(answers, kernel, 1e-8)


def test_a_sharp_season_gets_its_harmonics_and_keeps_them_under_jit():
    ours, exact = both(jk.Periodic(0.2, period=1.5))
    found = jax.jit(jk.log_marginal_likelihood)(ours, T, Y)
    assert_allclose(found, jk.log_marginal_likelihood(exact, T, Y), rtol=1e-6)
    with pytest.raises(ValueError, match="harmonics is 100000, but at most 512"):
        jk.StateSpace(harmonics=10**5)


@pytest.mark.slow
def test_a_fit_is_not_stopped_by_its_harmonics():
    t = np.sort(np.random.default_rng(0).uniform(0, 4, 150))
    y = np.exp(-200 * np.sin(np.pi * t) ** 2) + 0.02 * np.random.default_rng(1).normal(size=150)
    ours, exact = (jk.fit(gp, t, y, frozen="kernel.period") for gp in both(jk.Periodic()))
    assert ours.converged and exact.model.kernel.lengthscale < 0.25
    assert_allclose(ours.losses[-1], exact.losses[-1], atol=1e-2)


@pytest.mark.release
def test_three_years_of_births_reach_the_exact_optimum(dataset):
    y = np.log(dataset("births").births[:1096])
    kernel = jk.Matern32() + jk.Periodic(period=365.25) + jk.Periodic(period=7)
    periods = ["kernel.kernels[1].period", "kernel.kernels[2].period"]
    ours, exact = (
        jk.fit(gp, np.arange(1096), y, frozen=periods)
        for gp in both(kernel, mean=jk.ConstantMean())
    )
    assert ours.converged and ours.losses[-1] < exact.losses[-1] + 0.05
