"""Integrals of kernels over an interval of one input column."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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
        return integrate(_Section(kernel, center), a, b, split)

    return jax.vmap(one)(centers)


def quadrature(f: Callable[[Array], Array], a: Float[Array, ""], b: Float[Array, ""]) -> Array:
    """∫ₐᵇ f(t) dt, for an f that maps a point of shape `(1,)` to a scalar or a vector."""
    integrand = eqx.filter_closure_convert(lambda t: f(t[None]), a)
    return integrate(integrand, a, b, (a + b) / 2)
