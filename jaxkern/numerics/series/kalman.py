"""The Kalman filter and its adjoint, for xₜ = Aₜ xₜ₋₁ + N(0, Qₜ) and yₜ = xₜ[0] + N(0, noiseₜ).

The backward pass is that of Bryson and Frazier, which inverts no matrix, so that steps of length
zero and observations without noise need no special care. Infinite noise marks a step with no
observation. The process is stationary, and starts with A₀ = 0. C is the covariance of all the yₜ.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkern.numerics.linalg.cholesky import pivots_hold
from jaxkern.numerics.series.recursions import (
    linear_recursion,
    observe,
    quadratic_recursion,
    riccati_recursion,
    times,
)
from jaxkern.numerics.trees import along


def previous(values: Array) -> Array:
    """Row t − 1 at row t, and zero at the first."""
    return jnp.concatenate([jnp.zeros_like(values[:1]), values[:-1]])


def following(values: Array) -> Array:
    """Row t + 1 at row t, and zero at the last."""
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


class Filter(NamedTuple):
    """The part of the filter that does not depend on the observed values."""

    A: Float[Array, "n d d"]
    P: Float[Array, "n d d"]  # the covariance of xₜ, given y up to t
    s: Float[Array, " n"]  # the variance of yₜ given the earlier ones: C's squared Cholesky pivot
    k: Float[Array, "n d 1"]  # the gain
    G: Float[Array, "n d d"]  # I − k e₀ᵀ
    factorises: Bool[Array, ""]  # whether C is numerically positive definite

    def forward(self, y: Float[Array, "n p"]) -> tuple[Float[Array, "n d p"], Float[Array, "n p"]]:
        """m, the mean of xₜ given y up to t, and v, each yₜ less its forecast."""
        m = linear_recursion(times(self.G, self.A), self.k * y[:, None])
        return m, y - times(self.A[:, :1], previous(m))[:, 0]

    def backward(self, v: Float[Array, "n p"]) -> tuple[Float[Array, "n d p"], Float[Array, "n p"]]:
        """r, the log density's slope in the forecast of xₜ, and α = C⁻¹y."""
        ahead, scaled = following(self.A), v / self.s[:, None]
        own = jnp.pad(scaled[:, None], ((0, 0), (0, self.A.shape[1] - 1), (0, 0)))
        r = linear_recursion(times(ahead, self.G).mT, own, reverse=True)
        return r, scaled - times(times(ahead, self.k).mT, following(r))[:, 0]

    def information(self) -> tuple[Float[Array, "n d d"], Float[Array, " n"]]:
        """N, the covariance of r, and the diagonal of C⁻¹."""
        ahead, rest = following(self.A), (0, self.A.shape[1] - 1)
        own = jnp.pad(1 / self.s[:, None, None], ((0, 0), rest, rest))
        N = quadratic_recursion(times(ahead, self.G).mT, own, reverse=True)
        gain = times(ahead, self.k)
        return N, 1 / self.s + times(gain.mT, following(N), gain)[:, 0, 0]


def kalman_filter(A: Array, Q: Array, noise: Array) -> Filter:
    """Run the filter's covariances."""
    P = riccati_recursion(A, Q, noise)
    forecast = times(A, previous(P), A.mT) + Q
    s = forecast[:, 0, 0] + noise
    G = observe(forecast, noise, jnp.eye(A.shape[1], dtype=A.dtype))
    holds = pivots_hold(jnp.sqrt(s), Q[0, 0, 0] + noise)
    return Filter(A, P, s, forecast[:, :, :1] / s[:, None, None], G, holds)


def _value(f: Filter, v: Array) -> Array:
    terms = jnp.sum(v**2, axis=1) / f.s + v.shape[1] * jnp.log(2 * math.pi * f.s)
    value = -0.5 * jnp.sum(terms)
    return jnp.where(f.factorises & ~jnp.isnan(value), value, -jnp.inf)


@jax.custom_jvp
def log_density(
    A: Float[Array, "n d d"],
    Q: Float[Array, "n d d"],
    noise: Float[Array, " n"],
    y: Float[Array, "n p"],
) -> Float[Array, ""]:
    """Σⱼ log N(y[:, j]; 0, C), or −inf where C does not factorise."""
    f = kalman_filter(A, Q, noise)
    return _value(f, f.forward(y)[1])


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    # The backward pass is the filter's adjoint, so nothing is differentiated through a recursion.
    A, Q, noise, y = primals
    f, p = kalman_filter(A, Q, noise), y.shape[1]
    m, v = f.forward(y)
    (r, alpha), (N, precision) = f.backward(v), f.information()
    W = _outer(r, r) - p * N  # twice the slope in the forecast's covariance
    slopes = (
        _outer(r, previous(m)) + times(W, A, previous(f.P)),
        0.5 * W,
        0.5 * (jnp.sum(alpha**2, axis=1) - p * precision),
        -alpha,
    )
    tangent = along(slopes, tangents)
    return _value(f, v), tangent * jnp.where(f.factorises, 1, jnp.nan).astype(y.dtype)


def _outer(a: Array, b: Array) -> Array:
    return jnp.sum(a[:, :, None] * b[:, None], axis=-1)
