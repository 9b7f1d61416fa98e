"""The tails of y given f, in logarithms that keep their digits however small the chance.

Most rest on one variable, Δ = log((A / a) / (B / b)) for gamma variables A and B of shapes a and b.
Where b is None, B / b is one. Its density is log-concave, with its mode at zero. A `side` of 1
means above a point, and −1 means at or below it. Each function takes scalars.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.precision import log_gamma_density
from jaxkern.likelihoods.expectations import blend
from jaxkern.likelihoods.mixtures import capped, float_range

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_FALL = 24  # in the log density, past which nothing is left to integrate


def log_ratio_density(a: Array, b: Array | None, delta: Array) -> Array:
    """The log density of Δ: its value at the mode and the fall from there. Neither cancels."""
    if b is None:
        return log_gamma_density(a, capped(delta))

    def term(own: Array, other: Array, x: Array) -> Array:
        # log(1 + change), in whichever form keeps its digits.
        change = other / (a + b) * jnp.expm1(jnp.minimum(x, 40))
        far = jnp.logaddexp(-jnp.log1p(other / own), x - jnp.log1p(own / other))
        is_near = (change > -0.5) & (x < 40)
        return own * jnp.where(is_near, jnp.log1p(jnp.where(is_near, change, 0)), far)

    first, second, both = (
        log_gamma_density(shape, jnp.zeros_like(a + b)) for shape in (a, b, a + b)
    )
    return first + second - both - term(a, b, -delta) - term(b, a, delta)


def _change(a: Array, b: Array | None, delta: Array, t: Array) -> Array:
    """That of the log density, from δ to δ + t."""
    if b is None:
        return a * (t - jnp.exp(delta) * jnp.expm1(capped(t)))
    odds = delta + jnp.log(a / b)
    own, t = jnp.where(odds > 0, b, a), jnp.where(odds > 0, -t, t)
    rare = jax.nn.sigmoid(jnp.where(odds > 0, -odds, odds))
    return own * t - (a + b) * (jnp.log1p(rare * jnp.expm1(capped(t))) + (t - capped(t)))


def log_ratio_tail(a: Array, b: Array | None, delta: Array, side: Array) -> Array:
    """The logarithm of the chance that Δ is on this side of δ, with derivatives in all three."""
    delta = capped(delta) if b is None else delta
    away = jnp.where(delta > 0, 1, -1).astype(delta.dtype)  # the density falls all the way
    change = functools.partial(_change, *jax.lax.stop_gradient((a, b, delta)))

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_short = change(away * jnp.exp(middle)) > -_FALL
        return jnp.where(is_short, middle, ends[0]), jnp.where(is_short, ends[1], middle)

    ends = tuple(jnp.full_like(change(0 * away), jnp.log(x)) for x in float_range(delta.dtype))
    reach = jnp.exp(jax.lax.fori_loop(0, 15, halve, ends)[1])
    # The nodes crowd towards δ, where a small shape's density has its only bend.
    u, weights = ((1 + _NODES) / 2).astype(delta.dtype), _WEIGHTS.astype(delta.dtype)
    area = jnp.sum(weights * u * jnp.exp(_change(a, b, delta, away * reach * u**2)))
    beyond = log_ratio_density(a, b, delta) + jnp.log(reach) + jnp.log(area)
    rest = jnp.log1p(-jnp.exp(jnp.minimum(beyond, -jnp.finfo(delta.dtype).eps)))
    return jnp.where(side == away, beyond, rest)


def log_tail_from(
    cdf: Array, log_p: Callable[[Array], Array], y: Array, side: Array, is_discrete: bool
) -> Array:
    """The logarithm of a tail from the cdf, or where rounding swamps that, from the density."""
    eps, tiny = float(jnp.finfo(y.dtype).eps), float_range(y.dtype)[0]
    chance = jnp.where(side > 0, 1 - cdf, cdf)
    lost = jnp.where(side > 0, 0.65 * np.log(eps), 0.8 * jnp.log(tiny)).astype(y.dtype)
    near = jnp.log(jnp.where(chance <= tiny, tiny, chance))
    place = 1 + (lost - near) / (-0.2 * float(np.log(eps)))  # from 0 to 1 as the cdf is lost
    if is_discrete:  # as if each chance were the same share of the one before
        first = jnp.floor(y) + (side > 0)
        second = jnp.where(first + side < 0, first, first + side)
        step = log_p(second) - log_p(first)
        far = log_p(first) - jnp.log1p(-jnp.exp(jnp.where(step < 0, step, -jnp.inf)))
    else:  # Mills' ratio, in a form that is exact for exponential tails and for powers
        slope, curvature = jax.value_and_grad(jax.grad(log_p))(y)
        falls = (place > 0) & (side * slope < 0)
        rate = jnp.where(falls, -side * slope, 1)
        rate -= curvature / rate
        far = log_p(y) - jnp.log(jnp.where(falls & (rate > 0), rate, 1 / (abs(y) + eps)))
    return blend(near, jnp.where(place > 0, far, 0), place)
