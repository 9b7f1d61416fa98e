"""Points in the unit cube: a Sobol sequence to start with, then the minimum of an acquisition."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32
from scipy.stats import qmc

from jaxkern.bayesopt.acquisitions import ACQUISITIONS, Loss
from jaxkern.bayesopt.surrogate import Surrogate
from jaxkern.host import namespace, to_host
from jaxkern.inputs import float_dtype
from jaxkern.numerics.execution.programs import driver, program
from jaxkern.numerics.optimise import lbfgs, lockstep

_BITS = 23  # all exact in float32
_GLOBAL, _LOCAL = 1024, 256  # candidates across the cube, and around the best point
_STARTS = 8


def sobol_digits(d: int, count: int) -> UInt32[np.ndarray, "count d"]:
    """The first points of Sobol's sequence, as binary fractions."""
    points = qmc.Sobol(d, scramble=False, bits=_BITS).random_base2((count - 1).bit_length())
    return (points[:count] * 2**_BITS).astype(np.uint32)


@program
def shifted(key: PRNGKeyArray, digits: UInt32[Array, "*n d"]) -> Float[Array, "*n d"]:
    """Flip the same random digits of every point: each is uniform, and they stay evenly spread."""
    flips = jax.random.bits(key, digits.shape[-1:], jnp.uint32) >> (32 - _BITS)
    return ((digits ^ flips).astype(float_dtype()) + 0.5) / 2**_BITS


def _in_angles(loss: Loss, u: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    value, gradient = jax.value_and_grad(lambda u: loss(jnp.sin(u)[None] ** 2)[0])(u)
    return value, jnp.zeros_like(value), gradient


def _descend(loss: Loss, starts: Float[Array, "s d"]) -> Float[Array, " d"]:
    """L-BFGS from each start, in angles u with x = sin²u, so that the faces can be reached."""
    xp = namespace(starts)
    # On a face the slope in u is zero, so a start there could never leave it.
    angles = xp.arcsin(xp.sqrt(xp.clip(starts, 1e-3, 1 - 1e-3)))
    limits = lbfgs.Limits(xp.full_like(angles[0], 0.2), xp.zeros_like(angles[0]))
    best = lockstep.minimise(jax.tree_util.Partial(_in_angles, loss), angles, 50, limits)
    x = xp.where(xp.isfinite(best.value), xp.sin(best.x) ** 2, np.nan)
    return xp.where(xp.minimum(x, 1 - x) < 1e-6, xp.round(x), x)


@program
def _candidates(
    key: PRNGKeyArray, step: int, surrogate: Surrogate, *, acquisition: str
) -> tuple[Loss, Array, Array]:
    """The acquisition, points near the best so far and across the cube, and its values there."""
    keys = jax.random.split(jax.random.fold_in(key, step), 3)
    loss, best = ACQUISITIONS[acquisition](keys[0], surrogate), surrogate.best_x
    radii = np.geomspace(1e-3, 0.3, _LOCAL, dtype=best.dtype)[:, None]
    near = best + radii * jax.random.normal(keys[1], (_LOCAL, len(best)), best.dtype)
    candidates = jnp.vstack(
        [jnp.clip(near, 0, 1), shifted(keys[2], sobol_digits(len(best), _GLOBAL))]
    )
    return loss, candidates, loss(candidates)


@driver
def propose(key: PRNGKeyArray, step: int, surrogate: Surrogate, *, acquisition: str) -> Array:
    """The minimum of the acquisition, by gradient descent from the best of many candidates."""
    loss, *found = _candidates(key, step, surrogate, acquisition=acquisition)
    (candidates, values), xp = to_host(found), namespace(to_host(found[1]))
    # Ranked together, the local candidates would take every start, and all reach one minimum.
    local, wide = (xp.argsort(part, stable=True) for part in (values[:_LOCAL], values[_LOCAL:]))
    return _descend(loss, candidates[xp.concatenate([local[:2], _LOCAL + wide[: _STARTS - 2]])])
