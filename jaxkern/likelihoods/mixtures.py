"""Distributions whose parameter is normal, by quadrature that holds for any variance.

One fixed rule fails once the normal is much wider or narrower than the likelihood. So the panels
of a Gauss–Legendre rule are cut at the scales of both. Each function takes scalars.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr
from jaxtyping import Array, Float

from jaxkern.likelihoods.expectations import expectation

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
NORMAL = np.array([-8.5, -6, -4, -2, 0, 2, 4, 6, 8.5])
SKEWED = np.array([-36, -24, -16, -11, -8, -6, -4, -2, -1, 0, 1, 2, 3, 4, 6, 9, 14, 22, 36])
_CLOSING_IN = np.hstack([0, np.outer([-1, 1], 8 / 2.5 ** np.arange(16)).ravel()])


def float_range(dtype: Any) -> tuple[Array, Array]:
    """The least and the greatest positive number. A TPU's float64 has those of float32."""

    def of(kind: Any) -> Callable[[], Any]:
        return lambda: tuple(np.array([np.finfo(kind).tiny, np.finfo(kind).max], dtype))

    return jax.lax.platform_dependent(tpu=of(np.float32), default=of(dtype))


def capped(f: Array) -> Array:
    """Keep exp f finite, so that a density which underflows has a derivative of zero, not NaN."""
    return jnp.minimum(f, 0.8 * jnp.log(float_range(jnp.asarray(f * 1.0).dtype)[1]))


def panels(cuts: Array) -> tuple[Array, Array]:
    """Nodes and weights between the least and the greatest of the cuts."""
    cuts = jnp.sort(jax.lax.stop_gradient(cuts))[:, None]
    half, nodes = (cuts[1:] - cuts[:-1]) / 2, jnp.asarray(_NODES, cuts.dtype)
    return cuts[:-1] + half * (1 + nodes), half * jnp.asarray(_WEIGHTS, cuts.dtype)


def _crossing(is_below: Callable[[Array], Array], like: Array) -> Array:
    """The z at which a test turns false, at any distance from zero."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = is_below(jnp.sinh(middle))
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    ends = jnp.full_like(like, -40), jnp.full_like(like, 40)
    return jax.lax.stop_gradient(jnp.sinh(jax.lax.fori_loop(0, 40, halve, ends)[0]))


def log_marginal(
    log_p: Callable[[Array], Array], mean: Array, std: Array, bend: Array, width: Array | None
) -> Array:
    """log ∫ p(f) N(f; mean, std²) df, with relative accuracy far into the tails.

    Args:
        log_p: The log likelihood of a scalar.
        mean: That of the normal.
        std: Its standard deviation.
        bend: Where log p peaks or turns.
        width: The scale on which it does, if it is concave. None takes more nodes, for any shape.
    """
    mu, sigma, bend, width = jax.lax.stop_gradient((mean, std, bend, width))
    normal, slope = jnp.asarray(NORMAL, mean.dtype), jax.grad(log_p)

    def rising(z: Array) -> Array:
        pull = jax.lax.stop_gradient(sigma * slope(mu + sigma * z))
        return jnp.where(jnp.isfinite(pull), pull > z, z < 0)

    # In z = (f − mean)/std a log-concave integrand is no wider than a standard normal.
    peak, unit = _crossing(rising, mu), jnp.where(sigma > 0, sigma, 1)
    narrow = jax.lax.rsqrt(1 + jnp.fmax(-(sigma**2) * jax.grad(slope)(mu + sigma * peak), 0))
    cuts, ends = [normal, narrow * normal], (normal[0], normal[-1])
    if width is None:  # there may be a second peak, at the normal's own or at the bend
        cuts += [normal - peak, (bend - mu) / unit - peak + _CLOSING_IN.astype(mean.dtype)]
        ends = jnp.minimum(-peak, 0) + ends[0], jnp.maximum(-peak, 0) + ends[1]
    else:
        cuts += [(bend - mu + width * SKEWED.astype(mean.dtype)) / unit - peak]
    offsets, weights = panels(jnp.clip(jnp.hstack(cuts), *ends))
    z = peak + offsets
    terms = jax.vmap(log_p)(mean + std * z.ravel()).reshape(z.shape) - z**2 / 2
    return logsumexp(terms + jnp.log(weights)) - 0.5 * math.log(2 * math.pi)


def average_cdf(cdf: Callable[[Array], Array], mean: Array, std: Array) -> Array:
    """∫ cdf(f) N(f; mean, std²) df, for a probability that may pass ½ very steeply."""
    first = cdf(mean - 9 * std) > 0.5
    step = _crossing(lambda z: (cdf(mean + std * jnp.clip(z, -9, 9)) > 0.5) == first, mean)
    cuts = jnp.hstack([NORMAL.astype(mean.dtype), step + _CLOSING_IN.astype(mean.dtype)])
    z, weights = map(jnp.ravel, panels(jnp.clip(cuts, -8.5, 8.5)))
    weights *= jnp.exp(-(z**2) / 2)
    return jnp.sum(weights * jax.vmap(cdf)(mean + std * z)) / jnp.sum(weights)


def quantile(cdf: Callable[[Array], Array], level: Array) -> Array:
    """The least float y with cdf(y) ≥ level, by bisection. It has no derivative."""
    tiny, largest = float_range(level.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        # The sign is found first, then the exponent, and then the digits.
        low, high = ends
        near, far = jnp.maximum(jnp.minimum(abs(low), abs(high)), tiny), jnp.maximum(-low, high)
        geometric = jnp.sign(low + high) * jnp.sqrt(near) * jnp.sqrt(far)
        middle = jnp.where(far > 2 * near, geometric, low + (high - low) / 2)
        found = cdf(middle)  # NaN is taken to lie outside the support
        enough = jnp.where(jnp.isnan(found), middle > 0, found >= level)
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    low, y = jax.lax.fori_loop(0, 8 * level.dtype.itemsize + 2, halve, (-largest / 4, largest / 4))
    y = jnp.where(y == largest / 4, jnp.inf, jnp.where(low == -largest / 4, -jnp.inf, y))
    return y + jax.lax.stop_gradient(0 * (level + cdf(y)))


def half_width(tail: Array, variances: Float[Array, " k"], log_weights: Array) -> Array:
    """The point with this much above it, in a mixture of centred normals."""
    weights, stds = jax.nn.softmax(log_weights), jnp.sqrt(variances)

    def excess(w: Array) -> Array:
        return jnp.sum(weights * ndtr(-w / stds)) - tail

    unit = jax.lax.stop_gradient(stds[jnp.argmax(weights)])
    w = unit * _crossing(lambda z: jax.lax.stop_gradient(excess(unit * z)) > 0, tail)
    # One Newton step supplies the last digits, and the derivative.
    return w - excess(w) / jax.lax.stop_gradient(jax.grad(excess)(w))


def count_quantile(
    chance: Callable[[Array], Array], tail: Array, side: Array, most: Array
) -> Array:
    """The least whole k with P(Y > k) ≤ tail for side 1, or with P(Y ≤ k) ≥ tail for side −1.

    `chance(k)` is that probability, and k is known to be at most `most`.
    """

    def middle(low: Array, high: Array) -> Array:
        return jnp.clip(jnp.floor(jnp.sqrt(low + 2) * jnp.sqrt(high + 2) - 2), low + 1, high - 1)

    def apart(ends: tuple[Array, Array]) -> Array:
        return (ends[0] < middle(*ends)) & (middle(*ends) < ends[1])

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        k = middle(*ends)
        enough = jax.lax.stop_gradient(side * (tail - chance(k))) >= 0
        return jnp.where(enough, ends[0], k), jnp.where(enough, k, ends[1])

    largest = float_range(tail.dtype)[1] / 4
    high = jax.lax.stop_gradient(jnp.minimum(jnp.ceil(most + 0 * tail), largest))
    k = jax.lax.while_loop(apart, halve, (jnp.full_like(high, -1), high))[1]
    return jnp.where(k == largest, jnp.inf, k)


def log_sigmoid_average(mean: Array, std: Array, power: int = 1) -> Array:
    """log E p^power, for p = 1 / (1 + exp(−f))."""
    one = jnp.ones_like(mean)
    return log_marginal(lambda f: power * jax.nn.log_sigmoid(f), mean, std, one, 0.7 * one)


def sigmoid_moments(mean: Array, variance: Array, std: Array) -> tuple[Array, Array, Array]:
    """E p, E p(1 − p) and the variance of that p. The rarer of p and 1 − p is integrated."""
    low = jnp.where(mean < 0, mean, -mean)
    rare, square = (jnp.exp(log_sigmoid_average(low, std, power)) for power in (1, 2))
    # For a narrow f, the difference of those would cancel.
    narrow = expectation(lambda f: (jax.nn.sigmoid(f) - rare) ** 2, low, variance)
    between = jnp.where(variance < 0.25, narrow, square - rare**2)
    return jnp.where(mean < 0, rare, 1 - rare), rare - square, between
