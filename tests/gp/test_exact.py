import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxkern as jk
from tests.problems import Cauchy, assert_trees_close, cloud, plain_likelihood, sine

lml = jk.log_marginal_likelihood
value_and_gradient = jax.jit(jax.value_and_grad(lml))
KEY = jax.random.key(0)
GP = jk.GP(jk.Matern52([0.8, 1.5, 2.0], 1.7), jk.ConstantMean(0.3), 0.05)
X, y = cloud()
Q, _ = cloud(6, seed=1)


def peer(X, y, alpha=0.0):
    kernel = sk.Matern([0.8, 1.5, 2.0], nu=2.5) * 1.7 + sk.WhiteKernel(0.05)
    return GaussianProcessRegressor(kernel, alpha=alpha, optimizer=None).fit(X, y - 0.3)


@pytest.mark.parametrize("n", [30, 601])  # one tile, and ragged tiles through LAPACK
def test_likelihood_and_gradient_equal_scikit_learns(n):
    X, y = cloud(n)
    Y, known = np.stack([y, X[:, 0]], axis=1), np.linspace(0, 0.2, n)
    reference = peer(X, Y, known)
    expected = reference.log_marginal_likelihood(reference.kernel_.theta, eval_gradient=True)
    in_logs = jax.value_and_grad(lambda raw: lml(jk.constrain(raw), X, Y, y_variance=known))
    value, g = jax.jit(in_logs)(jk.unconstrain(GP))
    gradient = np.hstack([g.kernel.lengthscale, g.kernel.variance, g.noise_variance])
    assert_trees_close((value, gradient), expected)
    assert_trees_close(lml(GP, X, Y, y_variance=known), expected[0])


def test_predictions_equal_scikit_learns():
    known = np.linspace(0, 0.2, 30)
    mean, covariance = peer(X, y, known).predict(Q, return_cov=True)
    posterior = jk.condition(GP, X, y, y_variance=known)
    noisy = jk.predict(posterior, Q, noisy=True, full_covariance=True)
    assert_trees_close(noisy, (mean + 0.3, np.diag(covariance), covariance))
    assert_trees_close(jk.predict(posterior, Q), (mean + 0.3, np.diag(covariance) - 0.05))
    assert_trees_close(jk.evaluate(posterior.mean_function, Q), mean + 0.3)
    normal = scipy.stats.norm(mean + 0.3, np.diag(covariance) ** 0.5)
    assert_trees_close(noisy.interval(0.9), normal.interval(0.9))
    assert_trees_close(noisy.log_density(Q[:, 0]), normal.logpdf(Q[:, 0]))
    assert posterior.jitter == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "n", "cpu"),
    [
        (GP.kernel, 12, True),
        (GP.kernel, 259, True),
        (Cauchy(1.5, 2), 259, True),
        (GP.kernel, 260, False),
    ],
)
def test_every_transformation_matches_the_plain_formula(kernel, n, cpu, request):
    if not cpu:
        request.getfixturevalue("accelerator")
    arguments = jk.GP(kernel, jk.LinearMean([0.1, 0.2, 0.3]), 0.1), *cloud(n)
    direction = jax.tree.map(jnp.cos, arguments)

    def transformations(likelihood, arguments):
        def along(t):
            return likelihood(*jax.tree.map(lambda a, v: a + t * v, arguments, direction))

        return (
            jax.grad(likelihood, (0, 1, 2))(*arguments),
            jax.vmap(lambda t: jax.jvp(along, (t,), (1.0,)))(jnp.array([0.0, 0.01])),
            jax.hessian(along)(0.0),
        )

    run = jax.jit(transformations, static_argnums=0)
    assert_trees_close(run(lml, arguments), run(plain_likelihood, arguments), 1e-8)


def test_the_accelerator_path_has_no_callback_and_full_precision():
    text = value_and_gradient.trace(GP, *cloud(263)).lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "callback" not in text
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("d", [8, 64])
def test_the_gradient_needs_less_than_one_matrix_of_scratch_beside_lapacks(d):
    compiled = value_and_gradient.lower(jk.GP(jk.Matern52(np.ones(d))), *cloud(2000, d)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2000**2


def test_leave_one_out_equals_conditioning_without_the_row():
    result = jk.leave_one_out(GP, X, y)
    for i in (0, 17):
        mean, std = peer(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]], return_std=True)
        assert_trees_close((result.mean[i], result.std[i]), (mean + 0.3, std))


@pytest.mark.parametrize("source", ["prior", "posterior"])
def test_draws_have_the_predicted_moments(source):
    source = GP if source == "prior" else jk.condition(GP, X, y)
    draws, expected = jk.sample(KEY, source, Q, 40_000), jk.predict(source, Q, full_covariance=True)
    np.testing.assert_allclose(np.mean(draws, axis=0), expected.mean, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), expected.covariance, atol=0.04)


def test_gradients_of_draws_match_central_differences():
    @jax.jit
    def total(scale):
        return jnp.sum(jk.sample(KEY, jk.condition(jk.GP(jk.RBF(scale)), X, y), Q, 2) ** 2)

    slope = (total(1 + 1e-6) - total(1 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.grad(total)(1.0), slope, rtol=1e-6)


def test_outputs_are_independent_and_keep_the_shape_of_y():
    Y = np.stack([y, X[:, 0]], axis=1)
    gp = eqx.tree_at(lambda gp: gp.mean, GP, jk.ConstantMean([0.3, 0.3]))
    assert_trees_close(lml(GP, X, y[:, None]), lml(GP, X, y))
    posterior = jk.condition(gp, X, Y)
    prediction = jk.predict(posterior, Q)
    assert_trees_close(prediction.mean, peer(X, Y).predict(Q) + 0.3)
    assert prediction.variance.shape == prediction.log_density(Y[:6]).shape == (6, 2)
    assert jk.sample(KEY, posterior, Q, 4).shape == jk.sample(KEY, gp, Q, 4).shape == (4, 6, 2)
    assert jk.leave_one_out(gp, X, Y).variance.shape == (30, 2)
    column = jk.predict(jk.condition(GP, X, y[:, None]), Q)
    assert column.mean.shape == (6, 1) and column.log_density(y[:6]).shape == (6,)


def test_one_row_has_the_closed_form():
    gp = jk.GP(jk.RBF(1, 2), noise_variance=1)
    assert_trees_close(lml(gp, [0], [3]), scipy.stats.norm(0, 3**0.5).logpdf(3))
    assert_trees_close(jk.predict(jk.condition(gp, [0], [3]), [0]), (2, 2 / 3))


@given(st.floats(-1e3, 1e3), st.floats(1e-4, 1e4), st.floats(1e-4, 1e4), st.permutations(range(30)))
def test_results_follow_shifts_units_and_row_order(shift, a, b, order):
    kernel = jk.Matern52(a * GP.kernel.lengthscale, 1.7 * b**2)
    gp = jk.GP(kernel, jk.ConstantMean(b * (0.3 + shift)), 0.05 * b**2)
    data = a * (X[order] + shift), b * (y[order] + shift)
    assert_trees_close(lml(gp, *data) + 30 * np.log(b), lml(GP, X, y), 1e-8)
    moved = jk.predict(jk.condition(gp, *data), a * (Q + shift))
    expected = jk.predict(jk.condition(GP, X, y), Q)
    assert_trees_close((moved.mean / b - shift, moved.variance / b**2), expected, 1e-8)


@pytest.mark.parametrize("d", [1, 3])
def test_timestamps_give_the_values_and_gradients_of_centred_times(d):
    gp = jk.GP(jk.RBF(12) + jk.Matern32(12) * jk.Periodic(period=7), noise_variance=0.01)
    times, y = np.tile(np.arange(40.0)[:, None], d), sine()[1]
    assert_trees_close(value_and_gradient(gp, times + 1.7e9, y), value_and_gradient(gp, times, y))


def test_mauna_loa_has_the_textbook_likelihood(co2):
    assert lml(*co2) == pytest.approx(-108.632670, abs=1e-6)


@pytest.mark.parametrize("n", [30, 601])
def test_a_singular_likelihood_is_minus_infinity_and_condition_reports_its_jitter(n):
    gp, x = jk.GP(jk.RBF(0.3), noise_variance=0), np.linspace(0, 1, n)
    value, gradient = value_and_gradient(gp, x, np.sin(6 * x))
    assert lml(gp, x, np.sin(6 * x)) == value == -np.inf and np.isnan(gradient.kernel.variance)
    with pytest.warns(jk.JitterWarning, match="jitter"):
        posterior = jk.condition(gp, x, np.sin(6 * x))
    assert 0 < posterior.jitter < 1e-10
    np.testing.assert_allclose(jk.predict(posterior, [0.51]).mean, np.sin(3.06), atol=1e-6)
    with pytest.raises(ValueError, match="singular"):
        jk.leave_one_out(gp, x, x)


@given(st.integers(0, 28), st.floats(0.1, 10))
def test_a_repeated_row_without_noise_never_gives_a_plausible_likelihood(row, variance):
    gp = jk.GP(jk.Matern12(1, variance), noise_variance=0)
    assert lml(gp, np.vstack([X[:29], X[row]]), y) == -np.inf


def test_an_indefinite_kernel_is_refused():
    gp = jk.GP(jk.FunctionKernel(lambda _, x, z: 1 + jnp.sum((x - z) ** 2), ()), noise_variance=0)
    for call in (lambda: jk.condition(gp, X, y), lambda: jk.sample(KEY, gp, X, 1)):
        with pytest.raises(ValueError, match="positive semi-definite"):
            call()


@pytest.mark.parametrize("n", [30, 601])
def test_float32_inputs_give_float32_results_near_the_float64_ones(n):
    X, y = cloud(n)
    single = value_and_gradient(GP, X.astype("float32"), y)
    assert single[0].dtype == "float32"
    assert_trees_close(single, value_and_gradient(GP, X, y), 5e-3)


@pytest.mark.filterwarnings("ignore::jaxkern.JitterWarning")
def test_float32_draws_and_variances_stay_finite_at_the_edge_of_rounding():
    x, y = (array.astype("float32") for array in sine())
    assert np.isfinite(jk.sample(KEY, jk.GP(jk.RBF()), np.linspace(0, 1, 200, dtype="f"), 3)).all()
    posterior = jk.condition(jk.GP(jk.RBF(0.3), noise_variance=0), x, np.sin(6 * x))
    np.testing.assert_allclose(jk.sample(KEY, posterior, x, 1)[0], np.sin(6 * x), atol=0.02)

    def total_std(gp, queries):
        prediction = jk.predict(jk.condition(gp, x, y), queries)
        return prediction.std.sum(), prediction.variance

    gp = jk.GP(jk.RBF(0.1, 100), noise_variance=3e-5)
    gradients, variance = jax.jit(jax.grad(total_std, (0, 1), has_aux=True))(gp, x)
    assert variance.dtype == "float32" and np.all(variance >= 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(("n", "m"), [(10, 1_000_000), (2000, 200_000)])
def test_memory_is_linear_in_the_queries(n, m):
    posterior = jax.eval_shape(jk.condition, GP, *cloud(n))
    compiled = jax.jit(jk.predict).lower(posterior, jax.ShapeDtypeStruct((m, 3), float)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e8


def test_a_rows_answer_is_independent_of_the_other_rows():
    posterior, many = jk.condition(GP, X, y), np.vstack([1e6 * cloud(300_001)[0], Q])
    among = jax.tree.map(lambda leaf: leaf[-6:], jk.predict(posterior, many))
    assert_trees_close(among, jk.predict(posterior, Q), 1e-13)


@pytest.mark.parametrize("verb", [lml, jk.condition, jk.leave_one_out, jk.fit])
def test_a_dense_problem_that_cannot_fit_is_refused(verb):
    with pytest.raises(ValueError, match=r"200,000 × 200,000.* GB.*Iterative.*Sparse"):
        verb(jk.GP(jk.RBF()), np.arange(200_000), np.ones(200_000))


def test_bad_traced_values_never_give_a_plausible_number():
    negative = eqx.tree_at(lambda gp: gp.kernel.lengthscale, GP, -GP.kernel.lengthscale)
    assert value_and_gradient(negative, X, y)[0] == -np.inf
    assert value_and_gradient(GP, X, np.append(y[1:], np.inf))[0] == -np.inf
    assert jax.jit(lml)(GP, X, y, y_variance=-0.01) == -np.inf
    assert np.isnan(jax.jit(jk.predict)(jk.condition(GP, X, y), Q + np.inf).mean).all()
    with pytest.raises(ValueError, match="lengthscale has -0.8"):
        lml(negative, X, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.predict(jk.condition(GP, X, y), Q[:, 0]), r"\(6, 1\).*\(30, 3\)"),
        (lambda: lml(GP, X, y[1:]), r"\(29,\).*\(30, 3\)"),
        (lambda: lml(GP, X, y, y_variance=[1, 2]), r"\(2,\).*\(30,\)"),
        (lambda: lml(GP, X, y, y_variance=1 - np.arange(30)), "y_variance has -1 at row 2"),
        (lambda: lml(GP.kernel, X, y), r"GP\(kernel\)"),
        (
            lambda: lml(jk.GP(jk.RBF(), jk.ConstantMean([1, 2])), X, y),
            r"mean returned shape \(2,\)",
        ),
        (lambda: lml(jk.GP(jk.RBF(), jk.LinearMean([1, 2])), X, y), r"\(2,\).*\(3,\)"),
        (lambda: jk.GP(jk.RBF(), noise_variance=-1), "noise_variance has -1"),
        (lambda: jk.GP(jk.RBF(), 0.1), "ConstantMean"),
        (lambda: jk.GP(jk.RBF(), inference="exact"), r"Exact\(\)"),
        (lambda: jk.sample(0, GP, Q, 1), "key is 0"),
        (lambda: jk.sample(KEY, GP, Q, 0), "num_samples is 0"),
        (lambda: jk.predict(GP, Q).interval(95), "level has 95"),
        (lambda: jk.predict(GP, Q).log_density(y), r"\(30,\).*\(6,\)"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
