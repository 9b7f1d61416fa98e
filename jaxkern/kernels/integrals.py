"""Integrals of kernels and of other functions over an interval."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul

# Self-refining tanh-sinh quadrature, differentiated by Leibniz's rule.
#
# The nodes crowd towards both ends of the interval, down to rounding, so a peak or a corner at an
# end is resolved however narrow it is. The grid is halved until two grids agree.


_MIN_PASSES = 4
_MAX_PASSES = 2048
_REACH = 3.2  # beyond it, nodes are within rounding of an end


def _sum(f: Callable[[Array], Array], a: Array, b: Array, split: Array, count: int) -> Array:
    shape = jax.eval_shape(f, a).shape
    eps = float(jnp.finfo(a.dtype).eps)
    low, high = jnp.append(a, split)[:, None], jnp.append(split, b)[:, None]
    spacing = 2 * _REACH / count

    def add_pass(state: tuple[Array, ...]) -> tuple[Array, ...]:
        done, level, total, magnitude, estimate, error = state
        shift = jnp.where(done == 0, 0, (2 * (done - level) + 1) / (2 * level))
        u = (jnp.arange(count, dtype=a.dtype) + shift) * spacing - _REACH
        gap = jax.nn.sigmoid(-jnp.pi * jnp.abs(jnp.sinh(u)))  # from the nearer end
        nodes = jnp.where(u < 0, low + gap * (high - low), high - gap * (high - low))
        weights = (spacing * jnp.pi * jnp.cosh(u) * gap * (1 - gap) * (high - low)).ravel()
        values = jax.vmap(f)(nodes.ravel()).reshape(len(weights), -1)
        total += matmul(weights, values)
        magnitude += jnp.max(matmul(jnp.abs(weights), jnp.abs(values)))

        done += 1
        whole = (done == 1) | (done == 2 * level)
        change = jnp.max(jnp.abs(total - done * estimate)) / jnp.where(magnitude > 0, magnitude, 1)
        level, estimate, error = (
            jnp.where(whole, new, old)
            for new, old in [(done, level), (total / done, estimate), (change, error)]
        )
        return done, level, total, magnitude, estimate, error

    def unfinished(state: tuple[Array, ...]) -> Array:
        done, *_, error = state
        return (done < _MIN_PASSES) | (done < _MAX_PASSES) & (error > eps**0.65)

    zero, zeros = jnp.zeros((), a.dtype), jnp.zeros(shape, a.dtype).ravel()
    state: tuple[Array, ...] = (zero, zero + 1, zeros, zero, zeros, zero)
    *_, estimate, error = jax.lax.while_loop(unfinished, add_pass, state)
    return jnp.where(error <= max(1e-4, eps**0.5), estimate, jnp.nan).reshape(shape)


@eqx.filter_custom_jvp
def integrate(
    f: Callable[[Array], Array],
    a: Float[Array, ""],
    b: Float[Array, ""],
    split: Array,
    *,
    nodes: int,
) -> Array:
    """∫ₐᵇ f(t) dt, in parts that meet at `split`: one or more points, in order from a to b.

    `f` is a callable pytree that holds all that it depends on. A smooth integrand gets about ten
    digits. The result is NaN if 2,048 passes do not give four. Each pass has so many `nodes` in
    each part, between those of the earlier passes.
    """
    return _sum(f, a, b, split, nodes)


class _Partial(eqx.Module):
    """The derivative of an integrand in one of its leaves."""

    f: Callable[[Array], Array]
    leaf: int = eqx.field(static=True)

    def __call__(self, t: Array) -> Array:
        leaves, structure = jax.tree.flatten(self.f)

        def moved(value: Array) -> Array:
            changed = [*leaves[: self.leaf], value, *leaves[self.leaf + 1 :]]
            return jax.tree.unflatten(structure, changed)(t)

        return jax.jacrev(moved)(leaves[self.leaf])


@integrate.def_jvp
def _integrate_jvp(primals: Any, tangents: Any, *, nodes: int) -> tuple[Array, Array]:
    (f, a, b, split), (df, da, db, _) = primals, tangents
    value = integrate(f, a, b, split, nodes=nodes)
    tangent = jnp.zeros_like(value)
    for limit, moved, sign in [(b, db, 1), (a, da, -1)]:
        if moved is not None:
            tangent += sign * f(limit) * moved
    structure: Any = jax.tree.structure(f)
    for leaf, moved in enumerate(structure.flatten_up_to(df)):
        if moved is not None:
            partial = integrate(_Partial(f, leaf), a, b, split, nodes=nodes)
            tangent += jnp.tensordot(partial, moved, moved.ndim, precision="highest")
    return value, tangent


# Integrals of kernels over an interval of one input column.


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
