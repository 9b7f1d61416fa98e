"""Integrals of kernels over an interval of one input column."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.algebra import Scaled, Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.stationary import RBF, Matern12, Matern32, Matern52, Radial
from jaxkern.numerics.quadrature import integrate


def _matern(u: Array, order: int) -> Array:
    rate = math.sqrt(2 * order + 1)
    a = rate * jnp.abs(u)
    whole, rest = (1, 2, 8 / 3)[order], (0 * a, a, a * (5 + a) / 3)[order]
    return jnp.sign(u) * (-whole * jnp.expm1(-a) - rest * jnp.exp(-a)) / rate


# ∫₀ᵘ of the correlation, at unit lengthscale.
_PRIMITIVES: dict[type, Callable[[Array], Array]] = {
    RBF: lambda u: math.sqrt(math.pi / 2) * jax.lax.erf(u / math.sqrt(2)),
    Matern12: functools.partial(_matern, order=0),
    Matern32: functools.partial(_matern, order=1),
    Matern52: functools.partial(_matern, order=2),
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _primitive(family: type[Radial], u: Array) -> Array:
    return _PRIMITIVES[family](u)


@_primitive.defjvp
def _primitive_jvp(family: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The derivative is the correlation itself. Going through sign(u) would lose it at u = 0.
    (u,), (du,) = primals, tangents
    return _primitive(family, u), family()._profile(u**2) * du


class _Section(eqx.Module):
    """t ↦ k(t, centre)."""

    kernel: Kernel
    center: Float[Array, " 1"]

    def __call__(self, t: Array) -> Array:
        return self.kernel(t[None], self.center)


def kernel_integrals(
    kernel: Kernel, centers: Float[Array, "n 1"], a: Float[Array, ""], b: Float[Array, ""]
) -> Float[Array, " n"]:
    """∫ₐᵇ k(t, cᵢ) dt for each centre, with the limits in either order."""
    if not jnp.issubdtype(centers.dtype, jnp.floating):
        raise ValueError(
            f"The centres have dtype {centers.dtype}, but an integral needs a kernel on real "
            "numbers, not on nodes, categories or tokens."
        )
    # Exact types, because a subclass may have another formula.
    if type(kernel) is Sum:
        return functools.reduce(
            jnp.add, (kernel_integrals(part, centers, a, b) for part in kernel.kernels)
        )
    if type(kernel) is Scaled:
        return kernel.variance * kernel_integrals(kernel.kernel, centers, a, b)
    if isinstance(kernel, Radial) and type(kernel) in _PRIMITIVES:
        scale = kernel._scale(1)
        upper, lower = (_primitive(type(kernel), (t - centers[:, 0]) * scale) for t in (b, a))
        return kernel.variance / scale * (upper - lower)

    def one(center: Array) -> Array:
        split = jnp.clip(center[0], jnp.minimum(a, b), jnp.maximum(a, b))
        return integrate(_Section(kernel, center), a, b, split)

    return jax.vmap(one)(centers)


def quadrature(f: Callable[[Array], Array], a: Float[Array, ""], b: Float[Array, ""]) -> Array:
    """∫ₐᵇ f(t) dt, for an f that maps a point of shape `(1,)` to a scalar or a vector."""
    integrand = eqx.filter_closure_convert(lambda t: f(t[None]), a)
    return integrate(integrand, a, b, (a + b) / 2)
