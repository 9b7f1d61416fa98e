"""Integrals of kernels over an interval of one input column."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul
from jaxkern.numerics.quadrature import integrate


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _primitive(family: Any, u: Array) -> Array:
    return family._primitive(u)


@_primitive.defjvp
def _primitive_jvp(family: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The derivative is the correlation itself. Going through sign(u) would lose it at u = 0.
    (u,), (du,) = primals, tangents
    return _primitive(family, u), family._profile(u**2) * du


def by_primitive(kernel: Any, centers: Float[Array, "n 1"], a: Array, b: Array) -> Array:
    """`_integrals` for a radial kernel whose class has `_primitive`, ∫₀ᵘ of its correlation."""
    scale = kernel._scale(1)
    upper, lower = (_primitive(type(kernel), (t - centers[:, 0]) * scale) for t in (b, a))
    return kernel.variance / scale * (upper - lower)


def _gauss(count: int, dtype: Any) -> tuple[Any, Any]:
    """Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((1 + nodes) / 2).astype(dtype), (weights / 2).astype(dtype)


def twice_by_primitive(kernel: Any, first: Float[Array, " 2"], second: Float[Array, " 2"]) -> Array:
    """`_double_integral` for a radial kernel whose class has `_tail`, its correlation's ∫ᵤ^∞∫ᵥ^∞.

    The result is a second difference of that. Where the difference would cancel, the correlation
    is nearly a polynomial, and Gauss's rule takes its place.
    """
    scale, family, (s, w) = kernel._scale(1)[0], type(kernel), _gauss(6, first.dtype)
    u, signs = (first[:, None] - second) * scale, np.array([[-1, 1], [1, -1]], first.dtype)
    h, k, size, zero = u[1, 0] - u[0, 0], u[0, 0] - u[0, 1], jnp.abs(u), jnp.zeros_like(scale)

    # ∫₀ᵘ∫₀ᵛ of the correlation, which is the tail plus a linear function of |u|.
    near = u**2 * matmul(family._profile((u[..., None] * s) ** 2), w * (1 - s))
    far = family._tail(size) - family._tail(zero) - jax.grad(family._tail)(zero) * size
    overlapping = jnp.sum(signs * jnp.where(size < 0.4, near, far))

    between = u[0, 0] + h * s[:, None] - k * s
    short = h * k * matmul(w, matmul(family._profile(between**2), w))
    is_short = jnp.maximum(jnp.abs(h), jnp.abs(k)) < 0.4
    apart = jnp.where(is_short, short, jnp.sum(signs * family._tail(size)))
    return kernel.variance / scale**2 * jnp.where((u > 0).all() | (u < 0).all(), apart, overlapping)


class _Section(eqx.Module):
    """t ↦ k(t, centre)."""

    kernel: Callable[[Array, Array], Array]
    center: Float[Array, " 1"]

    def __call__(self, t: Array) -> Array:
        return self.kernel(t[None], self.center)


def by_quadrature(kernel: Any, centers: Float[Array, "n 1"], a: Array, b: Array) -> Array:
    """`_integrals` for any kernel, in two parts that meet at the centre, where it may be rough."""

    def one(center: Array) -> Array:
        split = jnp.clip(center[0], jnp.minimum(a, b), jnp.maximum(a, b))
        return integrate(_Section(kernel, center), a, b, split, nodes=64)

    return jax.vmap(one)(centers)


class _Swept(eqx.Module):
    """z ↦ ∫ k(t, z) dt over an interval."""

    kernel: Callable[[Array, Array], Array]
    limits: Float[Array, " 2"]

    def __call__(self, z: Array) -> Array:
        split = jnp.clip(z, self.limits.min(), self.limits.max())
        return integrate(_Section(self.kernel, z[None]), *self.limits, split, nodes=16)


def twice_by_quadrature(
    kernel: Any, first: Float[Array, " 2"], second: Float[Array, " 2"]
) -> Array:
    """`_double_integral` for any kernel. The outer integral is rough at the inner one's limits."""
    splits = jnp.clip(jnp.sort(first), second.min(), second.max())
    splits = jnp.where(second[0] <= second[1], splits, splits[::-1])
    return integrate(_Swept(kernel, first), *second, splits, nodes=16)


def quadrature(f: Callable[[Array], Array], a: Float[Array, ""], b: Float[Array, ""]) -> Array:
    """∫ₐᵇ f(t) dt, for an f that maps a point of shape `(1,)` to a scalar or a vector."""
    integrand = eqx.filter_closure_convert(lambda t: f(t[None]), a)
    return integrate(integrand, a, b, (a + b) / 2, nodes=64)
