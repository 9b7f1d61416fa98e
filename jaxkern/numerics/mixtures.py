"""Labels and counts whose parameter is normal, by quadrature that holds for any variance.

One fixed rule fails once the normal is much wider or narrower than the likelihood. So the panels
of a Gauss–Legendre rule are cut at the scales of both. Each function takes scalars.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp, ndtr
from jaxtyping import Array

from jaxkern.numerics.optimise.laplace import LogConcave

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_NORMAL = np.array([-8.5, -6, -4, -2, 0, 2, 4, 6, 8.5])
_SKEWED = np.array([-36, -24, -16, -11, -8, -6, -4, -2, -1, 0, 1, 2, 3, 4, 6, 9, 14, 22, 36])


def log_gamma_density(shape: Array, delta: Array) -> Array:
    """The log density of δ = log(G / shape) for G ~ Gamma(shape), without cancellation."""
    x = 1 / jnp.maximum(shape, 12)
    series = x * jnp.polyval(
        jnp.asarray([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], x.dtype), x**2
    )
    stirling = 0.5 * jnp.log(shape / (2 * math.pi)) - series
    peak = jnp.where(shape > 12, stirling, shape * jnp.log(shape) - shape - gammaln(shape))
    return peak - shape * (jnp.expm1(delta) - delta)


def _panels(cuts: Array) -> tuple[Array, Array]:
    """Nodes and weights between the least and the greatest of the cuts."""
    cuts = jnp.sort(jax.lax.stop_gradient(cuts))[:, None]
    half, nodes = (cuts[1:] - cuts[:-1]) / 2, jnp.asarray(_NODES, cuts.dtype)
    return cuts[:-1] + half * (1 + nodes), half * jnp.asarray(_WEIGHTS, cuts.dtype)


def log_marginal(likelihood: LogConcave, y: Array, mean: Array, std: Array) -> Array:
    """log ∫ p(y | f) N(f; mean, std²) df, with relative accuracy far into the tails."""
    mu, sigma = jax.lax.stop_gradient((mean, std))
    normal, skewed = jnp.asarray(_NORMAL, mean.dtype), jnp.asarray(_SKEWED, mean.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        z = jnp.sinh(middle)
        rising = sigma * likelihood._slope(y, mu + sigma * z) > z
        return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

    # In z = (f − mean)/std the integrand is log-concave, and no wider than a standard normal.
    peak = jnp.sinh(
        jax.lax.fori_loop(0, 40, halve, (jnp.full_like(mu, -40), jnp.full_like(mu, 40)))[0]
    )
    width = jax.lax.rsqrt(1 + sigma**2 * jnp.exp(likelihood._log_curvature(mu + sigma * peak)))
    bend = likelihood._guess(y) - mu + skewed * jax.lax.rsqrt(1 + y)
    cuts = jnp.hstack([normal, width * normal, bend / jnp.where(sigma > 0, sigma, 1) - peak])
    offsets, weights = _panels(jnp.clip(cuts, normal[0], normal[-1]))
    z = jax.lax.stop_gradient(peak) + offsets
    terms = likelihood._log_density(y, mean + std * z) - z**2 / 2
    return logsumexp(terms + jnp.log(weights)) - 0.5 * math.log(2 * math.pi)


def _count_tail(count: Array, mean: Array, std: Array, side: Array) -> Array:
    """P(Y ≤ count) for side 1, or P(Y > count) for −1, where Y ~ Poisson(exp f)."""
    # Y ≤ count just when arrival number count + 1 of a unit-rate process comes after exp f.
    shape, centre = count + 1, mean - jnp.log1p(count)
    own = jnp.asarray(_SKEWED[:-3], mean.dtype) * jax.lax.rsqrt(shape)
    other = jnp.clip(centre + std * jnp.asarray(_NORMAL, mean.dtype), own[0], own[-1])
    delta, weights = _panels(jnp.hstack([own, other]))
    later = ndtr(side * (delta - centre) / jnp.maximum(std, jnp.finfo(std.dtype).eps))
    return jnp.sum(weights * jnp.exp(log_gamma_density(shape, delta)) * later)


def count_quantile(tail: Array, side: Array, mean: Array, std: Array) -> Array:
    """The least k with P(Y ≤ k) ≥ tail for side 1, or with P(Y > k) ≤ tail for side −1."""
    tail, mean, std = jax.lax.stop_gradient((tail, mean, std))

    def middle(low: Array, high: Array) -> Array:
        return jnp.clip(jnp.floor(jnp.sqrt(low + 2) * jnp.sqrt(high + 2) - 2), low + 1, high - 1)

    def apart(ends: tuple[Array, Array]) -> Array:
        return (ends[0] < middle(*ends)) & (middle(*ends) < ends[1])

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        k = middle(*ends)
        enough = side * (_count_tail(k, mean, std, side) - tail) >= 0
        return jnp.where(enough, ends[0], k), jnp.where(enough, k, ends[1])

    largest = jnp.finfo(mean.dtype).max / 4
    high = jnp.minimum(jnp.ceil(2 * jnp.exp(mean + 9 * std) + 100 + 0 * tail), largest)
    k = jax.lax.while_loop(apart, halve, (jnp.full_like(high, -1), high))[1]
    return jnp.where(k == largest, jnp.inf, k)
