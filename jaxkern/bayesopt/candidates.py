"""Places worth a look: a Sobol sequence, and the minima of an acquisition."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, UInt32
from scipy.stats import qmc

from jaxkern.bayesopt.acquisitions import Loss
from jaxkern.bayesopt.cube import Cube
from jaxkern.host import namespace, to_host
from jaxkern.inputs import float_dtype
from jaxkern.numerics.execution.programs import applied, program
from jaxkern.numerics.optimise import lbfgs, lockstep

_BITS = 23  # all exact in float32
_GLOBAL, _LOCAL = 1024, 256  # candidates across the cube, and around the best point
_STARTS = 8
_NEAR, _FAR = 0.01, 0.1  # the least distance between two local starts, and between two others


@program
def random_bits(key: PRNGKeyArray, *, d: int) -> UInt32[Array, " d"]:
    """All the randomness of the candidates, at every step."""
    return jax.random.bits(key, (d,), jnp.uint32)


@functools.lru_cache(maxsize=8)
def _sobol_digits(d: int, log2_count: int) -> UInt32[np.ndarray, "count d"]:
    points = qmc.Sobol(d, scramble=False, bits=_BITS).random_base2(log2_count)
    return (points * 2**_BITS).astype(np.uint32)


def sobol(bits: UInt32[Array, " d"], count: int) -> Float[Array, "count d"]:
    """Sobol's first points, with the same random digits of every point flipped.

    Each is then uniform, and they stay evenly spread.
    """
    digits = _sobol_digits(len(bits), (count - 1).bit_length())[:count]
    return (((bits >> (32 - _BITS)) ^ digits).astype(float) + 0.5) / 2**_BITS


def _scattered(cube: Cube, bits: Array, step: Array, centre: Array) -> Array:
    """Places around `centre`, at all distances from it, and then across the cube."""
    xp = namespace(bits, centre)
    # Odd multiples of random bits are as random, and give each step a shift of its own.
    wide = sobol(bits * (2 * step + 1).astype(np.uint32), _GLOBAL)
    u, radii = wide[:_LOCAL], np.geomspace(1e-3, 0.3, _LOCAL)[:, None]
    near = xp.clip(centre + radii * 0.6 * xp.log(u / (1 - u)), 0, 1)  # logistic, about normal
    # No category is nearer than another, so now and then any takes its place.
    others = xp.where(u < 0.25, 4 * u, centre)
    return cube.snapped(xp.vstack([xp.where(cube.ordered, near, others), wide]))


def _in_angles(loss: Loss, free: Array, u: Float[Array, " k"]) -> tuple[Array, Array, Array]:
    value, gradient = jax.value_and_grad(lambda u: loss(jnp.sin(u)[None] ** 2)[0])(u)
    return value, jnp.zeros_like(value), gradient * free


def _descend(cube: Cube, loss: Loss, starts: Array, free: np.ndarray) -> tuple[Array, Array]:
    """L-BFGS in the `free` variables, as angles u with x = sin²u, so that faces can be reached."""
    xp, owners = namespace(starts), cube.owners
    # On a face the slope in u is zero, so a start there could never leave it.
    inside = cube.features(xp.where(free, xp.clip(starts, 1e-3, 1 - 1e-3), starts))
    angles = xp.arcsin(xp.sqrt(inside)).astype(float_dtype())
    limits = lbfgs.Limits(xp.full_like(angles[0], 0.2), xp.zeros_like(angles[0]))
    paths = lockstep.descend(Partial(_in_angles, loss, free[owners]), angles, 50, limits)
    x = xp.sin(paths.x[:, np.searchsorted(owners, np.arange(len(free)))]) ** 2
    x = xp.where(xp.minimum(x, 1 - x) < 1e-6, xp.round(x), x)
    return cube.snapped(xp.where(free, x, starts)), paths.value


def _best_apart(X: Array, values: Array, count: int, radius: float) -> Array:
    """The rows with the lowest values, of which no two lie within `radius` of each other."""
    xp, rows = namespace(X, values), []
    for _ in range(count):
        rows.append(xp.argmin(values))
        values = xp.where(((X - X[rows[-1]]) ** 2).sum(axis=1) <= radius**2, np.inf, values)
    return xp.stack(rows)


def explore(cube: Cube, loss: Loss, bits: Array, step: Any, centre: Array) -> tuple[Array, Array]:
    """Many places with their losses, among them the minima that are reached from the best few."""
    places = _scattered(cube, bits, step, centre)
    X = cube.features(places).astype(float_dtype())
    values = to_host(applied(loss, X))
    xp = namespace(values)
    # The lowest few are mostly neighbours, and would all reach one minimum.
    local = _best_apart(X[:_LOCAL], values[:_LOCAL], 2, _NEAR)
    wide = _best_apart(X[_LOCAL:], values[_LOCAL:], _STARTS - 2, _FAR)
    ends = places[xp.concatenate([local, _LOCAL + wide])]
    if (cube.ordered & ~cube.real).any():  # integers move as reals do, and are then rounded
        ends, _ = _descend(cube, loss, ends, cube.ordered)
    ends, lowest = _descend(cube, loss, ends, cube.real)
    return xp.vstack([ends, places]), xp.concatenate([lowest, values])
