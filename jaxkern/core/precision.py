"""Arithmetic that keeps its digits, on every platform."""

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at the highest precision. Derivative rules need it even inside a `program`."""
    return jnp.matmul(a, b, precision="highest")


def safe_sqrt(x: Array) -> Array:
    """√max(x, 0), whose derivative is zero and not infinite where x ≤ 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def default_tolerance(dtype: Any) -> float:
    """A relative accuracy that ill-conditioned Gram matrices still allow."""
    return 1e-6 if dtype == jnp.float64 else 1e-3


def log_gamma_density(shape: Array, delta: Array) -> Array:
    """The log density of δ = log(G / shape) for G ~ Gamma(shape), without cancellation."""
    x = 1 / jnp.maximum(shape, 12)
    series = x * jnp.polyval(
        jnp.asarray([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], x.dtype), x**2
    )
    stirling = 0.5 * jnp.log(shape / (2 * math.pi)) - series
    peak = jnp.where(shape > 12, stirling, shape * jnp.log(shape) - shape - gammaln(shape))
    return peak - shape * (jnp.expm1(delta) - delta)
