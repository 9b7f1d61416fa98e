"""What every part is held to. `compute(part, dtype)` returns a vector of that part's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.core.parameters import trainable


def moved(part, step):
    """The part with each trained number scaled by 1 + a share of `step` that is its own."""
    leaves, structure = jax.tree.flatten(part)
    for i, moves in enumerate(trainable(part)):
        if moves:
            shares = np.cos(i + np.arange(leaves[i].size)).reshape(leaves[i].shape)
            leaves[i] = leaves[i] * (1 + step * shares)
    return jax.tree.unflatten(structure, leaves)


def assert_transformations_hold(compute, part, tolerance=1e-6):
    """`jit` and `vmap` give a plain call's numbers, and their gradient is central differences'."""
    h, plain = 1e-5, compute(part, np.float64)
    weights = np.sin(1 + np.arange(len(plain)))

    def total(step):
        values = compute(moved(part, step), np.float64)
        return weights @ values, values

    (totals, values), slopes = jax.jit(jax.vmap(jax.value_and_grad(total, has_aux=True)))(
        jnp.array([0, h, -h])
    )
    assert_allclose(values[0], plain, rtol=1e-9, atol=1e-9)
    assert slopes[0] != 0
    assert_allclose(slopes[0], (totals[1] - totals[2]) / (2 * h), rtol=tolerance)


def assert_float32_holds(compute, part, tolerance):
    single, double = compute(part, np.float32), compute(part, np.float64)
    assert single.dtype == np.float32
    assert_allclose(single, double, rtol=tolerance, atol=tolerance)


def reloaded(saved, folder, like):
    jk.save(folder / "part.jk", saved)
    found = jk.load(folder / "part.jk", like=like)
    assert jax.tree.structure(found) == jax.tree.structure(saved)
    return found


def joined(*arrays):
    """One vector, in NumPy where that saves a compilation."""
    xp = jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np
    return xp.concatenate([xp.ravel(xp.asarray(array)) for array in arrays])
