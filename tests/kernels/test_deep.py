import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk


def network():
    return eqx.nn.MLP(1, 2, width_size=16, depth=2, activation=jnp.tanh, key=jax.random.key(0))


def test_the_network_runs_once_for_each_row():
    mlp, rows = network(), []

    def counted(x):
        jax.debug.callback(rows.append, x)
        return mlp(x)

    jk.gram(jk.Warped(jk.RBF(), counted), np.linspace(-1, 1, 20)).block_until_ready()
    jax.effects_barrier()
    assert len(rows) == 20


@pytest.mark.slow
def test_a_deep_kernel_beats_an_rbf_on_a_step():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, 600)
    y = np.sign(X) + 0.1 * rng.normal(size=600)

    def held_out(gp):
        prediction = jk.predict(jk.condition(gp, X[:100], y[:100]), X[100:], noisy=True)
        return prediction.log_density(y[100:]).mean()

    def weight_prior(gp):
        return -0.5 * optax.tree.norm(gp.kernel.feature_map, squared=True)

    deep = jk.GP(jk.Warped(jk.RBF(), network()), noise_variance=0.1)
    fitted = jk.fit(
        deep,
        X[:100],
        y[:100],
        log_prior=weight_prior,
        frozen=lambda gp: gp.kernel.kernel.lengthscale,
    ).model
    plain = jk.fit(jk.GP(jk.RBF()), X[:100], y[:100]).model
    assert held_out(fitted) > held_out(plain) + 0.15
