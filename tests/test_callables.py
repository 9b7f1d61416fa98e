import copy
import dataclasses
import functools
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.runtime import weak
from tests.problems import compilations

SLOPE = 1.0


def line(x):
    return SLOPE * x[0]


def test_a_mean_and_a_feature_map_see_a_changed_global(monkeypatch):
    gp = jk.GP(jk.Warped(jk.Linear(), line), mean=line)
    for slope in (1.0, 3.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        prior = jk.predict(gp, [2.0])
        assert_allclose([prior.mean, prior.std], [[2 * slope]] * 2)


def test_an_array_that_changes_in_place_is_seen():
    weights = np.ones(1)
    kernel = jk.FunctionKernel(lambda _, x, z: jnp.sum(weights * x * z))
    for weights[0] in (1.0, 5.0):
        assert_allclose(jk.gram(kernel, [2.0]), 4 * weights[0])


def test_a_function_that_logs_its_calls_compiles_once():
    log = []

    def reach(f, level):
        log.append(level)
        return f(0.0) - level

    def solve(level):
        return jk.min_norm(jk.KernelFunction(jk.RBF(), [0.0]), reach, args=level).value(0.0)

    solve(1.0)
    with compilations() as compiled:
        value = solve(2.0)
    assert not compiled
    assert_allclose(value, 2)


def test_a_second_fit_with_the_same_functions_and_optimizer_compiles_nothing():
    network = eqx.nn.MLP(1, 1, 2, 1, activation=lambda h: jnp.tanh(h), key=jax.random.key(0))
    optimizer = optax.adam(optax.linear_schedule(0.1, 0.01, 200))

    def fit(y):
        gp = jk.GP(jk.Warped(jk.RBF(), network), mean=line)
        return jk.fit(gp, [0.0, 1.0, 2.0], y, optimizer=optimizer, steps=200)

    first = fit([0.0, 2.0, 1.0])
    with compilations() as compiled:
        second = fit([1.0, 0.0, 3.0])
    assert not compiled and first.losses[-1] != second.losses[-1]


def test_a_model_with_functions_keeps_its_structure_when_copied_or_pickled():
    gp = jk.GP(jk.Warped(jk.RBF(), jnp.log), mean=line)
    assert jax.tree.structure(copy.deepcopy(gp)) == jax.tree.structure(gp)
    gp = jk.GP(jk.RBF(), mean=functools.partial(jnp.sum, axis=0))
    assert_allclose(jk.predict(pickle.loads(pickle.dumps(gp)), [[2.0, 3.0]]).mean, 5)


def primitive(t):
    return SLOPE * t**2 / 2


def with_default(x, *, slope=1.0):
    return slope * x[0]


class Line(eqx.Module):
    def __call__(self, x):
        return SLOPE * x[0]


class Sloped(jk.Kernel):
    def __call__(self, x, z):
        return SLOPE**2 * x @ z


class FastSloped(Sloped):
    def _features(self, X):
        return SLOPE * X

    def _block(self, F, G):
        return F @ G.T


class Settings:
    slope = 1.0


TABLE, derivative = np.ones(1), jax.grad(primitive)
LINES = {
    "global": line,
    "helper under grad": lambda x: derivative(x[0]),
    "keyword default": with_default,
    "attribute": lambda x: Settings.slope * x[0],
    "array": lambda x: (TABLE * x)[0],
    "module": Line(),
}
MODELS = {name: jk.GP(jk.Warped(jk.Linear(), f), mean=f) for name, f in LINES.items()}
MODELS |= {type(k).__name__: jk.GP(k, mean=line) for k in (Sloped(), FastSloped())}


@pytest.fixture
def set_slope(monkeypatch):
    def set_to(slope):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        monkeypatch.setitem(with_default.__kwdefaults__, "slope", slope)
        monkeypatch.setattr(Settings, "slope", slope)
        TABLE[0] = slope

    yield set_to
    TABLE[0] = 1


def by_hand(slope, t):
    """The mean and variance at t, after y = 5 at x = 1 with unit noise."""
    return slope * t + slope**2 * t * (5 - slope) / (slope**2 + 1), (slope * t) ** 2 / (
        slope**2 + 1
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_call_sees_its_functions_now_and_a_posterior_does_not_change(name, set_slope):
    set_slope(2.0)
    old = jk.condition(MODELS[name], [1.0], [5.0])
    set_slope(3.0)
    t = np.array([2.0, 4.0])
    before = jk.predict(old, t)  # first compiled after the change
    new = jk.condition(old.model, [1.0], [5.0])
    for slope, prediction in [(2, before), (3, jk.predict(new, t)), (2, jk.predict(old, t))]:
        assert_allclose([prediction.mean, prediction.variance], by_hand(slope, t))
    assert_allclose(old.mean_function(2.0), by_hand(2, 2.0)[0])
    assert type(old.model.kernel) is type(MODELS[name].kernel)
    assert jax.tree.structure(old.model) == jax.tree.structure(MODELS[name])


def test_every_kind_of_result_keeps_what_its_functions_computed(set_slope, tmp_path):
    gp, key = MODELS["array"], jax.random.key(0)
    set_slope(2.0)
    posterior = jk.condition(gp, [1.0], [5.0])
    jk.save(tmp_path / "posterior.jk", posterior)
    loaded = jk.load(tmp_path / "posterior.jk", like=gp)
    ridge = jk.kernel_ridge(gp.kernel, [1.0], [5.0], 1.0, mean=gp.mean)
    solved = jk.min_norm(ridge, lambda f, _: f(1.0) - 4).value
    draws = jk.sample_functions(key, posterior, 1)
    drawn = draws(2.0)
    set_slope(3.0)
    updated = jk.update(posterior, [0.0], [0.0])  # which says nothing
    found = [
        ridge(2.0),
        *(jax.jit(jk.predict)(p, np.array([2.0])).mean[0] for p in (loaded, updated)),
    ]
    assert_allclose(found, by_hand(2, 2.0)[0])
    assert_allclose([solved(2.0), draws.evaluate([2.0, 0.0])[0, 0]], [8, drawn[0]])
    assert_allclose(jk.min_norm(solved, lambda f, _: f(1.0) - 4).value.coefficients, 1 / 9)


def test_a_second_fit_sees_the_changed_function_alone(set_slope):
    x = np.linspace(0, 1, 20)
    y = 3 * x + np.sin(9 * x) + 0.1 * np.random.default_rng(0).normal(size=20)
    jk.fit(jk.GP(jk.RBF(), mean=line), x, y)
    set_slope(3.0)
    found, expected = (
        jk.fit(jk.GP(jk.RBF(), mean=line), x, y),
        jk.fit(jk.GP(jk.RBF()), x, y - 3 * x),
    )
    assert_allclose(found.losses[-1], expected.losses[-1], atol=1e-6)


def test_a_new_captured_array_or_an_equal_new_function_compiles_nothing():
    def solve(level):
        target = np.array([level])
        return jk.min_norm(jk.KernelFunction(jk.RBF(), [0.0]), lambda f, _: f(0.0) - target).value

    solve(1.0)(0.0)
    with compilations() as compiled:
        value = solve(2.0)(0.0)
    assert not compiled
    assert_allclose(value, 2)


def test_functions_that_differ_only_in_a_derivative_rule_are_told_apart():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jk.KernelFunction(jk.RBF(), [0.0], mean=lambda x: identity(x[0]))

    assert_allclose([jax.grad(with_slope(slope))(0.5) for slope in (1.0, 2.0)], [1, 2])


def test_a_result_whose_function_captured_integers_can_be_differentiated_and_replaced():
    columns = np.array([1, 0])
    f = jk.KernelFunction(jk.Warped(jk.Linear(), lambda x: x[columns]), [[1.0, 2.0]], [1.0])
    assert_allclose(jax.grad(lambda f: f(np.ones(2)))(f).coefficients, 3)
    assert_allclose(dataclasses.replace(f, coefficients=[2.0])(np.ones(2)), 6)


def test_built_in_parts_are_never_traced_again():
    gp = jk.GP(jk.RBF() + jk.Linear(), jk.ConstantMean())

    def run():
        jk.predict(jk.condition(gp, [0.0, 1.0], [1.0, 2.0]), [3.0])

    run()
    with compilations("jaxpr_trace_duration") as traces:
        run()
    assert not traces


def test_a_mean_that_closes_over_a_tracer_leaks_nothing():
    def likelihood(slope):
        gp = jk.GP(jk.RBF(), mean=lambda x: slope * x[0], noise_variance=1.0)
        return jk.log_marginal_likelihood(gp, [1.0], [5.0])

    with jax.checking_leaks():
        assert_allclose(jax.grad(likelihood)(2.0), (5 - 2) / 2)


def test_a_rebound_callback_is_seen_by_a_new_posterior_and_not_by_an_old_one():
    def mean(x):
        kind = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(callback, kind, x[0], vmap_method="sequential")

    gp, posteriors = jk.GP(jk.RBF(), mean=mean), []
    for callback in (np.sqrt, np.negative):  # noqa: B007
        posteriors.append(jk.condition(gp, [0.0], [0.0]))
    assert_allclose([jk.predict(p, [49.0]).mean[0] for p in posteriors], [7, -49])


def test_a_function_that_has_been_dropped_is_freed_with_its_programs():
    def predicted(slope):
        table = np.full(9, slope)
        gp = jk.GP(jk.RBF(), mean=lambda x: (table * x)[0])
        posterior = jk.condition(jk.fit(gp, [0.0, 1.0, 2.0], [0.1, 2.5, 4.2]).model, [0.0], [0.0])
        compiled = list(weak._stand_in(gp.mean.value).programs)
        return jk.predict(posterior, [1e6]).mean, weakref.ref(table), compiled

    mean, table, compiled = predicted(2.0)
    gc.collect()
    assert_allclose(mean, 2e6)
    assert table() is None and {program.jitted for program in compiled} == {None}


def test_a_function_that_was_made_under_jit_lasts_for_a_later_derivative():
    class Mapped(jk.Kernel):
        map: object

        def __call__(self, x, z):
            return self.map(x) @ self.map(z)

        def _block(self, F, G):
            return self.map(F) @ self.map(G).T

    @jax.jit
    def likelihood(scale):
        method = jk.Vecchia(1, rank=0)
        gp = jk.GP(scale * Mapped(lambda x: 2 * x), noise_variance=1.0, inference=method)
        return jk.log_marginal_likelihood(gp, [0.0, 0.0, 1.0], [0.0, 0.0, 5.0])

    likelihood(1.0), gc.collect()
    assert_allclose(jax.grad(likelihood)(1.0), 4 * (25 / 5**2 - 1 / 5) / 2)


class Shifted(jk.Likelihood):
    def log_density(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f)

    def _guess(self, y):
        return jnp.asarray(y)

    def _conditional_moments(self, f):
        return f + SLOPE, 1.0

    def _cdf(self, y, f):
        return jax.scipy.stats.norm.cdf(y, f + TABLE[0])


class Scores(jk.Softmax):
    def _conditional_moments(self, f):
        return f + SLOPE, 0 * f


@pytest.mark.parametrize("x64", [True, False])
def test_every_hook_of_a_likelihood_follows_the_rule(set_slope, x64):
    gp, posteriors = jk.LatentGP(jk.RBF(), Shifted()), []
    with jax.enable_x64(x64):
        for slope in (2.0, 3.0):
            set_slope(slope)
            posteriors.append(jk.condition(gp, [0.0], [0.0]))
        set_slope(4.0)
        for slope, posterior in zip((2, 3), posteriors, strict=True):
            prediction = jk.predict(posterior, [50.0], noisy=True)
            ends, density = prediction.interval(0.9), prediction.log_density(np.float32([0]))
            assert_allclose(prediction.mean, slope, rtol=1e-6)
            assert_allclose(np.ravel(ends), scipy.stats.norm.interval(0.9, slope, 2**0.5), 1e-6)
            assert_allclose(density, scipy.stats.norm.logpdf(0, 0, 2**0.5), rtol=1e-6)
            assert ends[0].dtype == density.dtype == prediction.mean.dtype


def test_a_hook_that_is_added_to_a_built_in_likelihood_follows_the_rule(set_slope):
    for slope in (2.0, 3.0):
        set_slope(slope)
        prediction = jk.predict(
            jk.LatentGP(jk.RBF(), Scores(2), inference=jk.Variational()), [0.0], noisy=True
        )
        assert_allclose(prediction.mean, [[slope, slope]])
