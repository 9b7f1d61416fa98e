"""Self-refining tanh-sinh quadrature, differentiated by Leibniz's rule.

The nodes crowd towards both ends of the interval, down to rounding, so a peak or a corner at an
end is resolved however narrow it is. The grid is halved until two grids agree.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul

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
        return (state[0] < _MIN_PASSES) | (state[0] < _MAX_PASSES) & (state[-1] > eps**0.65)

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
