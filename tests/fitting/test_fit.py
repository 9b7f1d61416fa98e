import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxkern as jk
from tests.problems import Cauchy, assert_trees_close, compilations, sine

lml = jk.log_marginal_likelihood
GP = jk.GP(jk.RBF(1.0, 1.0), jk.ConstantMean(0.0), 1.0)
x, y = sine()


def test_snelson_reaches_the_best_known_optimum(dataset):
    data = dataset("snelson")
    result = jk.fit(jk.GP(jk.RBF()), data.x, data.y - data.y.mean())
    assert result.converged and len(result.losses) == result.steps
    assert -result.losses[-1] == pytest.approx(-55.564709, abs=1e-6)
    np.testing.assert_allclose(jax.tree.leaves(result.model), [0.59676, 0.68328, 0.079595], 1e-4)


@pytest.mark.slow
def test_raw_units_need_no_standardising(dataset):
    gp = jk.GP(jk.Matern32(1.0), jk.ConstantMean())
    cycle, meuse = dataset("mcycle"), dataset("meuse")
    assert jk.fit(gp, cycle.times, cycle.accel).losses[-1] == pytest.approx(623.5545, abs=1e-4)
    result = jk.fit(gp, meuse[["x", "y"]], np.log(meuse.zinc))
    assert result.losses[-1] == pytest.approx(97.3773, abs=1e-4)
    assert result.model.kernel.lengthscale == pytest.approx(762.3, abs=0.1)


@pytest.mark.release
def test_concrete_reaches_the_best_known_fit(dataset):
    rows = dataset("concrete").to_numpy()[np.random.default_rng(0).permutation(1030)]
    test, train = (rows[:103, :8], rows[:103, 8]), (rows[103:, :8], rows[103:, 8])
    result = jk.fit(jk.GP(jk.Matern52(np.ones(8)), jk.ConstantMean()), *train)
    prediction = jk.predict(jk.condition(result.model, *train), test[0], noisy=True)
    assert -result.losses[-1] >= -2892.0
    assert np.mean((prediction.mean - test[1]) ** 2) ** 0.5 <= 5.05
    assert prediction.log_density(test[1]).mean() >= -3.03


@pytest.mark.release
def test_mauna_loa_improves_on_the_textbook_with_the_period_frozen(co2):
    result = jk.fit(*co2, frozen=lambda gp: gp.kernel.kernels[1].kernels[1].period)
    assert -result.losses[-1] >= -108.50
    assert result.model.kernel.kernels[1].kernels[1].period == 1


@pytest.mark.parametrize(
    ("a", "b", "shift"), [(1e4, 1, 0), (1, 1e5, 0), (1, 1e-5, 0), (39, 1, 1e9)]
)
def test_other_units_give_the_same_fit_and_compile_nothing(a, b, shift):
    base = jk.fit(GP, x, y).model
    with compilations() as compiled:
        model = jk.fit(GP, a * x + shift, b * y + shift).model
    assert not compiled
    found = np.array(jax.tree.leaves(model)) - [0, 0, shift, 0]
    expected = np.array(jax.tree.leaves(base))
    # The mean is near zero, so it is judged by the prior's standard deviation.
    sizes = np.where([False, False, True, False], base.kernel.variance**0.5, expected)
    np.testing.assert_allclose((found / [a, b**2, b, b**2] - expected) / sizes, 0, atol=3e-3)


def test_a_linear_mean_fits_on_timestamps_as_on_centred_times():
    gp, times = jk.GP(jk.RBF(), jk.LinearMean([0.0])), np.arange(40.0)
    with compilations() as compiled:
        near = jk.fit(gp, times, y + times)
    far = jk.fit(gp, times + 1.7e9, y + times)
    assert compiled  # which shows that the counter counts
    assert far.losses[-1] == pytest.approx(float(near.losses[-1]), abs=1e-3)


def test_a_users_kernel_in_a_composite_starts_from_the_data():
    gp = jk.GP(2 * jk.Columns(Cauchy(1, 1), [1]) + jk.Columns(jk.Linear(), [0]))
    X, Y = np.stack([np.cos(99 * x), 1e6 * x], axis=1), 1e4 * y
    mean = jk.predict(jk.condition(jk.fit(gp, X, Y).model, X, Y), X).mean
    assert np.std(mean / 1e4 - np.sin(6 * x)) < 0.03


def test_the_textbook_run_ends_near_the_optimum_and_covers_the_truth():
    x = np.linspace(0, 1, 100)
    truth = np.sin(2 * np.pi * x)
    y = truth + 0.2 * np.random.default_rng(0).normal(size=100)
    result = jk.fit(GP, x, y, optimizer=optax.adam(0.1), steps=100)
    assert result.steps == len(result.losses) == 100
    assert lml(result.model, x, y) >= lml(jk.fit(GP, x, y).model, x, y) - 0.01 * 100
    lower, upper = jk.predict(jk.condition(result.model, x, y), x, noisy=True).interval(0.95)
    assert np.all((lower < truth) & (truth < upper))


def test_an_optimizer_takes_the_steps_of_a_users_own_loop():
    raw, losses = jk.unconstrain(GP), []
    loss = jax.jit(jax.value_and_grad(lambda raw: -lml(jk.constrain(raw), x, y)))
    for _ in range(3):
        value, gradient = loss(raw)
        raw, losses = jax.tree.map(lambda p, g: p - 0.01 * g, raw, gradient), [*losses, value]
    with pytest.warns(jk.ConvergenceWarning, match="after 3 steps"):
        result = jk.fit(GP, x, y, optimizer=optax.sgd(0.01), steps=3)
    assert_trees_close((result.model, result.losses), (jk.constrain(raw), np.array(losses)))


def test_an_optimizer_that_diverges_leaves_the_best_finite_iterate():
    with pytest.warns(jk.ConvergenceWarning):
        result = jk.fit(GP, x, y, optimizer=optax.sgd(1e6), steps=3)
    assert not result.converged
    assert_trees_close(result.model, GP)


def test_frozen_and_fixed_leaves_come_back_bit_identical_in_float32():
    class Weighted(jk.Kernel):
        inner: jk.Kernel
        table: jax.Array = jk.fixed()

        def __call__(self, x, z):
            return self.inner(x * self.table, z * self.table)

    gp = jk.GP(Weighted(jk.RBF(1, 0.7), [0.1]), jk.ConstantMean(0.1))
    result = jk.fit(gp, x.astype("float32"), y, frozen=lambda m: (m.mean, m.kernel.inner.variance))
    model = result.model
    assert (model.mean.value, model.kernel.inner.variance, model.kernel.table) == (0.1, 0.7, 0.1)
    assert result.converged and model.noise_variance.dtype == "float32"
    assert 0.02 < model.noise_variance**0.5 < 0.06


@pytest.mark.slow
def test_a_prior_and_known_noise_give_scipys_map_estimate():
    def log_prior(gp):
        return -20 * gp.kernel.lengthscale

    def loss(scale):
        gp = jk.GP(jk.RBF(scale), noise_variance=0)
        return -lml(gp, x, y, y_variance=0.01) - log_prior(gp)

    gp = jk.GP(jk.RBF(), noise_variance=0)
    model = jk.fit(
        gp, x, y, y_variance=0.01, log_prior=log_prior, frozen=lambda gp: gp.kernel.variance
    ).model
    best = scipy.optimize.minimize_scalar(loss, bounds=(0.05, 1), options={"xatol": 1e-8})
    assert model.kernel.lengthscale == pytest.approx(float(best.x), rel=1e-4)
    assert model.noise_variance == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 1e-9])
def test_another_objective_of_any_size_trains_any_pytree(size):
    def objective(p, X, y, y_variance):
        return -size * jnp.sum((p["slope"] * X[:, 0] + p["level"] - y) ** 2 / y_variance)

    p = jk.fit({"slope": 0, "level": 1.0}, x, y, y_variance=1 + x, objective=objective).model
    expected = np.polyfit(x, y, 1, w=(1 + x) ** -0.5)
    np.testing.assert_allclose([p["slope"], p["level"]], expected, rtol=1e-4)


def test_a_changed_value_that_the_objective_reads_is_not_stale():
    def objective(level, X, y):
        return -((level - target) ** 2)

    for target in (1.0, 2.0):
        assert jk.fit(0.0, x, y, objective=objective).model == pytest.approx(target)


@pytest.mark.slow
def test_fit_under_jit_and_vmap_equals_separate_fits_and_is_silent(capsys):
    Y = np.stack([y, 3 * y[::-1] + x])
    run = jax.vmap(lambda y: jk.fit(GP, x, y, key=jax.random.key(0), progress=True))
    results = jax.jit(run)(Y)
    assert results.converged.all() and capsys.readouterr().err == ""
    assert_trees_close(
        results.losses[:, -1], np.array([jk.fit(GP, x, y).losses[-1] for y in Y]), 1e-5
    )


def test_the_progress_bar_shows_on_request_and_not_in_a_pipe(capsys):
    jk.fit(GP, x, y)
    assert capsys.readouterr().err == ""
    jk.fit(GP, x, y, progress=True)
    assert "loss -55.03" in capsys.readouterr().err


@pytest.mark.slow
def test_a_noise_free_fit_stays_finite_and_says_why_it_stopped():
    gp, x = jk.GP(jk.RBF(0.3, 1.0), noise_variance=0), np.linspace(0, 1, 30)
    with pytest.warns(jk.ConvergenceWarning, match="singular"):
        result = jk.fit(gp, x, np.sin(6 * x))
    assert np.isfinite(result.losses).all() and np.isfinite(lml(result.model, x, np.sin(6 * x)))
    with pytest.warns(jk.ConvergenceWarning, match="not finite"):
        assert_trees_close(jk.fit(gp, np.append(x[1:], 1), x).model, gp)


def test_a_model_with_nothing_to_train_comes_back_as_it_is():
    result = jk.fit(GP, x, y, frozen=lambda gp: gp)
    assert result.converged
    assert_trees_close((result.model, result.losses), (GP, -lml(GP, x, y)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": lambda gp: gp.kernel.period}, "frozen.*period"),
        ({"frozen": lambda gp: "mean"}, "frozen.*'mean'"),
        ({"frozen": lambda gp: gp.kernel.lengthscale[0]}, "held whole.*Columns"),
        ({"optimizer": optax.adam}, r"optax.adam\(0.1\)"),
        ({"steps": 0}, "steps is 0"),
        ({"objective": lambda gp, X, y: y}, r"objective returned shape \(40,\)"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        jk.fit(GP, x, y, **options)


def test_float32_stops_when_rounding_leaves_nothing_to_gain(evaluations):
    x = np.linspace(0, 10, 50)
    y = x**2 / 10 + 0.01 * np.random.default_rng(0).normal(size=50)
    x, y = np.float32(x), np.float32(y)
    with jax.enable_x64(False), warnings.catch_warnings():
        warnings.simplefilter("ignore", jk.ConvergenceWarning)
        model = jk.fit(jk.GP(jk.RBF(), jk.ConstantMean(), 0.1), x, y).model
        mean = jk.predict(jk.condition(model, x, y), x).mean
    assert len(evaluations) < 600
    np.testing.assert_allclose(mean, x**2 / 10, atol=0.03)


@pytest.mark.slow
def test_derivatives_of_a_fit_follow_the_units_of_y():
    def fitted(scale):
        result = jk.fit(GP, x, scale * y)
        kernel = result.model.kernel
        return (jnp.stack([kernel.variance, kernel.lengthscale, result.losses[-1]]),) * 2

    def both_ways(scale):
        return jax.jacrev(fitted, has_aux=True)(scale), jax.jacfwd(lambda s: fitted(s)[0])(scale)

    (backward, values), forward = jax.jit(both_ways)(1.0)
    np.testing.assert_allclose(backward, [2 * values[0], 0, 40], atol=1e-3)
    np.testing.assert_allclose(forward, backward, atol=1e-9)


@pytest.mark.slow
def test_a_fit_that_has_not_converged_has_no_derivative_and_nor_has_an_early_loss():
    def level(target, steps):
        def objective(level, X, y):
            return -jnp.cosh(level - target) - target

        result = jk.fit(0.0, x, y, objective=objective, steps=steps)
        return jnp.stack([result.model, result.losses[-1], result.losses[0]])

    slopes = jax.jit(jax.jacrev(level), static_argnums=1)
    np.testing.assert_allclose(slopes(2.0, 50), [1, 1, np.nan], 1e-4)
    assert np.isnan(slopes(2.0, 2)).all()


def test_the_derivative_of_an_optimizers_steps_is_exact():
    def level(target):
        def objective(level, X, y):
            return -((level - target) ** 2)

        return jk.fit(0.0, x, y, objective=objective, optimizer=optax.sgd(0.25), steps=3).model

    np.testing.assert_allclose(jax.jit(jax.grad(level))(2.0), 1 - 0.5**3)


@pytest.mark.parametrize(
    ("optimizer", "steps"), [(optax.lbfgs(), 40), (optax.MultiSteps(optax.adam(0.2), 2), 400)]
)
def test_other_kinds_of_optimizer_work_on_float32_data_in_64_bit_mode(optimizer, steps):
    gp = jk.GP(jk.RBF(0.3), jk.ConstantMean(), 0.01)
    result = jk.fit(gp, x.astype("float32"), y, optimizer=optimizer, steps=steps)
    assert result.model.noise_variance.dtype == "float32"
    assert lml(result.model, x, y) == pytest.approx(-float(jk.fit(GP, x, y).losses[-1]), abs=0.1)
