import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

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
