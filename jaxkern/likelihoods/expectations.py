"""Expectations under normal distributions, by fixed rules that are smooth in their moments."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import erfc
from jaxtyping import Array, Float

from jaxkern.core.inputs import as_count
from jaxkern.core.precision import safe_sqrt
from jaxkern.runtime.tiles import map_rows

MOST_LATENTS = 1000  # the rule for k of them has 8k² numbers
_HERMITE = {1: 40, 2: 20, 3: 8}  # nodes along each axis, for so many dimensions


@functools.lru_cache(maxsize=16)
def scattered_nodes(dimensions: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sobol points in opposite pairs, with equal weights and exactly a unit covariance."""
    from scipy.stats import qmc  # slow to import, and seldom needed

    as_count(dimensions, "The likelihood's n_latent", maximum=MOST_LATENTS)
    pairs = max(count // 2, 4 * dimensions)
    uniform = qmc.Sobol(dimensions, rng=0).random_base2(math.ceil(math.log2(pairs)))
    half = scipy.special.ndtri(uniform + 2.0**-31)
    values, vectors = np.linalg.eigh(half.T @ half / len(half))
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return np.vstack([half, -half]), np.full(2 * len(half), 0.5 / len(half))


@functools.lru_cache(maxsize=16)
def normal_nodes(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for independent standard normals: Gauss–Hermite, for up to three."""
    if dimensions not in _HERMITE:
        return scattered_nodes(dimensions, 256)
    rule = np.polynomial.hermite_e.hermegauss(_HERMITE[dimensions])
    nodes, factors = (np.array(list(itertools.product(a, repeat=dimensions))) for a in rule)
    weights = factors.prod(axis=1)
    kept = weights > 1e-14 * weights.sum()
    return nodes[kept], weights[kept] / weights[kept].sum()


def prediction_nodes(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """A finer rule, since a prediction is made only once. For one function, it reaches further."""
    if dimensions > 1:
        return scattered_nodes(dimensions, 8192)
    z = np.linspace(-12, 12, 241)
    return z, scipy.special.softmax(-(z**2) / 2)


def each_row(fn: Callable[..., Any], *arrays: Array, nodes: int = 512) -> Any:
    """A function of one row at every row, in tiles, since it holds so many nodes for each."""
    return map_rows(lambda rows: jax.vmap(fn)(*rows), arrays, max(1, 2**19 // nodes))


def at_nodes(
    fn: Callable[[Array], Array], mean: Float[Array, "*k"], variance: Array, nodes: np.ndarray
) -> Array:
    """`fn` at each standard node, moved to this mean and variance."""
    standard = nodes.reshape(-1, *mean.shape).astype(mean.dtype)
    return jax.vmap(fn)(mean + safe_sqrt(variance) * standard)


def expectation(fn: Callable[[Array], Array], mean: Float[Array, "*k"], variance: Array) -> Array:
    """E fn(f), for a scalar f or a vector with independent entries."""
    nodes, weights = normal_nodes(mean.size)
    return jnp.sum(weights.astype(mean.dtype) * at_nodes(fn, mean, variance, nodes))


def blend(first: Array, second: Array, place: Array) -> Array:
    """Of two forms of one number, the first up to a place of 0, and from 1 the second; smoothly."""
    t = jnp.clip(place, 0, 1)
    share = t**3 * (10 - 15 * t + 6 * t**2)
    return (1 - share) * first + share * second


def _logistic_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Variances and weights: a logistic is normal, with twice a Kolmogorov variable as scale."""
    k, j = np.geomspace(0.27, 3.2, 14), np.arange(1, 40)[:, None]
    weights = k**2 * np.sum((-1.0) ** (j + 1) * j**2 * np.exp(-2 * (j * k) ** 2), axis=0)
    return 4 * k**2, weights / weights.sum()


_LOGISTIC = _logistic_mixture()


@jax.custom_jvp
def expected_softplus(mean: Float[Array, ""], variance: Float[Array, ""]) -> Float[Array, ""]:
    """E log(1 + exp f), to 1e-8 at any variance. It is E max(f + e, 0) for a logistic e."""
    below, density, total = _mixed_normals(mean, variance)
    return jnp.sum(mean * below + total * density)


@expected_softplus.defjvp
def _expected_softplus_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    below, density, _ = _mixed_normals(*primals)
    change = jnp.sum(below) * tangents[0] + jnp.sum(density) / 2 * tangents[1]
    return expected_softplus(*primals), change


def _mixed_normals(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """For each part of the mixture, its share of P(f + e > 0) and of the density there."""
    extra, weights = (part.astype(mean.dtype) for part in _LOGISTIC)
    scale = jax.lax.rsqrt(2 * (variance + extra))
    density = scale * jnp.exp(-((mean * scale) ** 2)) / math.sqrt(math.pi)
    return weights * erfc(-mean * scale) / 2, weights * density, variance + extra


def expected_log1p_square(mean: Float[Array, ""], variance: Float[Array, ""]) -> Float[Array, ""]:
    """E log(1 + f²), at any variance, from log(1 + x) = ∫ (1 − exp(−tx)) exp(−t) dt / t."""
    square = mean**2 + variance
    first = -11 - jnp.log1p(jax.lax.stop_gradient(square))
    spacing = (3.3 - first) / 55
    t = jnp.exp(first + spacing * np.arange(56, dtype=mean.dtype))
    wider = 1 + 2 * t * variance
    gap = jnp.exp(-t * square) - jnp.exp(-t * mean**2 / wider) * jax.lax.rsqrt(wider)
    return jnp.log1p(square) + spacing * jnp.sum(gap * jnp.exp(-t))
