"""Points in the unit cube: a Sobol sequence to start with, then the minimum of an acquisition."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32
from scipy.stats import qmc

from jaxkern.bayesopt.acquisitions import ACQUISITIONS, Loss
from jaxkern.bayesopt.surrogate import Surrogate
from jaxkern.inputs import float_dtype
from jaxkern.numerics.optimise import lbfgs
from jaxkern.numerics.programs import program

_BITS = 23  # all exact in float32
_GLOBAL, _LOCAL = 1024, 256  # candidates across the cube, and around the best point
_STARTS = 8


def sobol_digits(d: int, count: int) -> UInt32[np.ndarray, "count d"]:
    """The first points of Sobol's sequence, as binary fractions."""
    points = qmc.Sobol(d, scramble=False, bits=_BITS).random_base2((count - 1).bit_length())
    return (points[:count] * 2**_BITS).astype(np.uint32)


@jax.jit
def shifted(key: PRNGKeyArray, digits: UInt32[Array, "*n d"]) -> Float[Array, "*n d"]:
    """Flip the same random digits of every point: each is uniform, and they stay evenly spread."""
    flips = jax.random.bits(key, digits.shape[-1:], jnp.uint32) >> (32 - _BITS)
    return ((digits ^ flips).astype(float_dtype()) + 0.5) / 2**_BITS


def _descend(loss: Loss, starts: Float[Array, "s d"]) -> Float[Array, " d"]:
    """L-BFGS from each start, in angles u with x = sin²u, so that the faces can be reached."""

    def in_angles(u: Array) -> tuple[Array, Array]:
        return loss(jnp.sin(u)[None] ** 2)[0], jnp.zeros((), u.dtype)

    # On a face the slope in u is zero, so a start there could never leave it.
    angles = jnp.arcsin(jnp.sqrt(jnp.clip(starts, 1e-3, 1 - 1e-3)))
    reach, retreat = jnp.full_like(angles[0], 0.2), jnp.zeros_like(angles[0])
    state = jax.lax.while_loop(
        lambda state: ~state.done,
        lambda state: lbfgs.advance(in_angles, state, reach, retreat),
        lbfgs.begin(angles, 50),
    )
    x = jnp.where(jnp.isfinite(state.best.value), jnp.sin(state.best.x) ** 2, jnp.nan)
    return jnp.where(jnp.minimum(x, 1 - x) < 1e-6, jnp.round(x), x)


@program
def propose(key: PRNGKeyArray, step: int, surrogate: Surrogate, *, acquisition: str) -> Array:
    """The minimum of the acquisition, by gradient descent from the best of many candidates."""
    keys = jax.random.split(jax.random.fold_in(key, step), 3)
    loss, best = ACQUISITIONS[acquisition](keys[0], surrogate), surrogate.best_x
    radii = np.geomspace(1e-3, 0.3, _LOCAL, dtype=best.dtype)[:, None]
    near = best + radii * jax.random.normal(keys[1], (_LOCAL, len(best)), best.dtype)
    candidates = jnp.vstack(
        [jnp.clip(near, 0, 1), shifted(keys[2], sobol_digits(len(best), _GLOBAL))]
    )
    values = loss(candidates)
    # Ranked together, the local candidates would take every start, and all reach one minimum.
    local, wide = jnp.argsort(values[:_LOCAL]), _LOCAL + jnp.argsort(values[_LOCAL:])
    return _descend(loss, candidates[jnp.concatenate([local[:2], wide[: _STARTS - 2]])])
