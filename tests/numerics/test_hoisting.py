import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxkern.runtime import hoisting
from jaxkern.runtime.hoisting import hoisted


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
