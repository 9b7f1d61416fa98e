import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

import jaxkern as jk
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
