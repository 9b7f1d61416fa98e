import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxkern.runtime import hoisting
from jaxkern.runtime.hoisting import hoisted
from jaxkern.runtime.memory import along_each


@pytest.mark.parametrize(("rounds", "reverse"), [(3, False), (3, True), (6, False)])
def test_a_hoisted_loop_keeps_its_values_and_derivatives_but_not_its_fixed_work(rounds, reverse):
    def loop(table, x):
        def step(total, row):
            total = total * row[0] + jnp.cos(row[1]) @ x
            return total, total**2

        return jnp.append(*jax.lax.scan(step, x[0], (x[:rounds], table), reverse=reverse))

    rng = np.random.default_rng(0)
    plain, x = jax.tree_util.Partial(loop, rng.normal(size=(rounds, 6))), rng.normal(size=6)
    quick = hoisted(plain, np.zeros(6))
    found, expected = (jax.jit(lambda x, f=f: (f(x), jax.jacrev(f)(x)))(x) for f in (quick, plain))
    for pair in zip(found, expected, strict=True):
        assert_allclose(*pair, rtol=1e-12)
    assert " cos " not in str(quick.jaxpr)


def test_a_jaxpr_that_cannot_be_read_is_run_as_it_is(monkeypatch):
    monkeypatch.setattr(hoisting, "_scan", lambda equation, _: equation.params["renamed"])
    plain = jax.tree_util.Partial(lambda a, x: jax.lax.map(lambda t: jnp.cos(t) * x, a), np.ones(3))
    assert_allclose(hoisted(plain, np.zeros(()))(np.float64(2)), 2 * np.cos(np.ones(3)))


def test_derivatives_that_are_taken_a_few_at_a_time_are_the_jacobian():
    t, x = np.linspace(0, 1, 200_000), np.linspace(1, 2, 13)

    def moments(x):
        return jnp.stack([jnp.mean(jnp.exp(x[0] * t)), x @ x])

    along = jax.jit(lambda x: along_each(moments, x, np.eye(13)))
    assert "while" in along.lower(x).as_text()
    expected = np.c_[np.eye(13)[0] * np.mean(t * np.exp(t)), 2 * x]
    assert_allclose(along(x)[1], expected)
