"""Where to evaluate next: acquisitions, and the places that minimise them."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, UInt32
from scipy.stats import qmc

from jaxkern.bayesopt.surrogate import Evaluations, Learnt, Surrogate, expecting, learn
from jaxkern.bayesopt.variables import Cube
from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.inputs import float_dtype
from jaxkern.gp.pathwise import FunctionDraws, sample_functions
from jaxkern.gp.posterior import Posterior
from jaxkern.optimise import lbfgs
from jaxkern.runtime.loops import int32, repeat_for
from jaxkern.runtime.programs import applied, driver, program

Loss: TypeAlias = Callable[[Float[Array, "m d"]], Float[Array, " m"]]  # a pytree

_SOFT = 1e-3  # the width of the hinge that keeps a gain positive, in standard deviations of y


def log_expected_improvement(mean: Array, std: Array, best: Array) -> Array:
    """log E[max(best − f, 0)] for f ~ N(mean, std²), accurate however far above `best` f lies."""
    z = (best - mean) / std
    near, a = jnp.where(z > -4, z, 0), jnp.where(z > -4, 4, -z)
    direct = jnp.log(norm.pdf(near) + near * norm.cdf(near))
    # Laplace's continued fraction gives Φ(−a) = φ(a)/(a + c), with c = 1/(a + 2/(a + 3/(a + …))).
    # So φ(a) − aΦ(−a) = φ(a)·c/(a + c), in which nothing cancels.
    c = jnp.zeros_like(a)
    for k in range(24, 0, -1):
        c = k / (a + c)
    tail = -0.5 * (a**2 + math.log(2 * math.pi)) + jnp.log(c) - jnp.log(a + c)
    return jnp.log(std) + jnp.where(z > -4, direct, tail)


def _moments(posterior: Posterior, X: Array) -> tuple[Array, Array]:
    mean, variance = posterior._at(X).moments()
    return mean, jnp.maximum(variance, 0) + jnp.finfo(X.dtype).eps


def _expected_improvement(surrogate: Surrogate, X: Array) -> Array:
    mean, variance = _moments(surrogate.posterior, X)
    # The factor 1 − √(noise/total) discounts a point whose evaluation would be mostly noise.
    total = variance + surrogate.noise
    discount = variance / (total + jnp.sqrt(total * surrogate.noise))
    gain = log_expected_improvement(mean, jnp.sqrt(variance), surrogate.best_mean)
    return -gain - jnp.log(discount)


def _below(value: Array, best_mean: Array) -> Array:
    """−log(best − value), which goes on rising smoothly where there is no gain."""
    return -log_expected_improvement(value, jnp.asarray(_SOFT, value.dtype), best_mean)


def _confidence_bound(surrogate: Surrogate, X: Array) -> Array:
    mean, variance = _moments(surrogate.posterior, X)
    return _below(mean - 2 * jnp.sqrt(variance), surrogate.best_mean)


def _one_draw(draws: FunctionDraws, best_mean: Array, X: Array) -> Array:
    return _below(draws.evaluate(X)[0], best_mean)


@program
def _thompson(key: PRNGKeyArray, step: Array, surrogate: Surrogate) -> Loss:
    draws = sample_functions(jax.random.fold_in(key, step), surrogate.posterior, 1)
    return Partial(_one_draw, draws, surrogate.best_mean)


ACQUISITIONS: dict[str, Callable[[PRNGKeyArray, Array, Surrogate], Loss]] = {
    "expected_improvement": lambda key, step, surrogate: Partial(_expected_improvement, surrogate),
    "confidence_bound": lambda key, step, surrogate: Partial(_confidence_bound, surrogate),
    "thompson": _thompson,
}


def _constrained(loss: Loss, any_feasible: Array, constraints: Any, X: Array) -> Array:
    def log_chance(posterior: Posterior, limit: Array) -> Array:
        mean, variance = _moments(posterior, X)
        return norm.logcdf((limit - mean) / jnp.sqrt(variance))

    return jnp.where(any_feasible, loss(X), 0) - jax.vmap(log_chance)(*constraints).sum(axis=0)


def loss_of(acquisition: str, key: PRNGKeyArray, step: Array, surrogate: Surrogate) -> Loss:
    """The gain times the chance that all constraints hold; or until one point is feasible, that
    chance alone (Gelbart et al., 2014)."""
    loss = ACQUISITIONS[acquisition](key, step, surrogate._replace(constraints=None))
    if surrogate.constraints is None:
        return loss
    return Partial(_constrained, loss, surrogate.any_feasible, surrogate.constraints)


# Places worth a look: a Sobol sequence, and the minima of an acquisition.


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
    paths = lbfgs.descend(Partial(_in_angles, loss, free[owners]), angles, 50, limits)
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


# The next places in the unit cube, one after another: each takes the earlier ones as pending.


_SAME = 1e-5  # places that differ by less than this in every variable are one
_AHEAD = 64  # how far along Sobol's sequence to look for a new place

Ranked = tuple[Float[Array, "m d"], Float[Array, " m"]]  # places, and their losses


def _choose(cube: Cube, ranked: Ranked, U: Array, aversion: Array) -> Array:
    """The best of the places that repeat the least. `aversion` weighs a repeat of each row of U."""
    xp, (places, losses) = namespace(U, *ranked), ranked
    spare = cube.unvisited(U, aversion > 0)
    worst = xp.where(xp.isfinite(losses), losses, -np.inf).max()
    places, losses = xp.vstack([places, spare]), xp.append(losses, worst + 1 + np.zeros(len(spare)))
    same = True
    for new, old in zip(places.T, U.T, strict=True):
        same &= abs(new[:, None] - old) < _SAME
    repeats = xp.where(xp.isfinite(losses), (same * aversion).sum(axis=1), np.inf)
    best = xp.argmin(xp.where(repeats == repeats.min(), losses, np.inf))
    return xp.where(xp.isfinite(losses[best]), places[best], np.nan)


def _fill(
    cube: Cube, U: Array, rows: range, n: int, may_repeat: Any, rank: Callable[..., Ranked]
) -> Array:
    """Choose these rows of U in turn. The first n are evaluated, and those between are pending."""
    xp, index = namespace(U), np.arange(len(U))

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, U = state
        pending = (index >= n) & (index < step)
        # Where something must be repeated, that is a finished point before a running one.
        aversion = ((index < n) & ~may_repeat) + len(U) * pending
        u = _choose(cube, rank(step, U, pending), U[: rows.stop], aversion[: rows.stop])
        return step + 1, xp.where((index == step)[:, None], u, U)

    return repeat_for(len(rows), add, (int32(rows.start), U))[1][rows.start : rows.stop]


@driver
def spread_out(key: PRNGKeyArray, U: Array, *, cube: Cube, n: int, new: range) -> Array:
    """The `new` rows of U from Sobol's sequence, without repeats."""
    places = cube.snapped(sobol(to_host(random_bits(key, d=U.shape[1])), new.stop + _AHEAD))
    ahead: Any = np.arange(_AHEAD)
    return _fill(cube, U, new, n, np.False_, lambda step, *_: (places[step + ahead], 1.0 * ahead))


def _features(cube: Cube, U: Array) -> Array:
    return cube.features(U).astype(float_dtype())


@driver
def learnt_from(U: Array, data: Evaluations, noisy: Array, *, cube: Cube, n: int) -> Learnt:
    """The models of the first n rows of U. Pending points have no say in them."""
    return learn(_features(cube, U[np.arange(len(U)) % n]), data, noisy, U.shape[1])


@driver
def guided(
    key: PRNGKeyArray,
    U: Float[Array, "size d"],
    data: Evaluations,
    noisy: Array,
    *,
    cube: Cube,
    n: int,
    new: range,
    acquisition: str,
) -> Array:
    """The `new` rows of U at minima of the acquisition, given what its first n rows measured."""
    learnt = learnt_from(U, data, noisy, rows=len(U), cube=cube, n=n)
    bits = to_host(random_bits(key, d=U.shape[1]))

    def rank(step: Array, U: Array, pending: Array) -> Ranked:
        surrogate = expecting(learnt, _features(cube, U), pending if new.stop > n + 1 else None)
        loss = loss_of(acquisition, key, step, surrogate)
        return explore(cube, loss, bits, step, U[learnt.best_row])

    return _fill(cube, U, new, n, noisy, rank)
