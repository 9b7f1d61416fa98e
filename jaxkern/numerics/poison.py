"""NaN in place of what has failed or does not exist, in derivatives too."""

import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.errors import is_traced
from jaxkern.host import namespace

T = TypeVar("T")


def unless(failed: Bool[Array, ""], tree: T) -> T:
    """The pytree, or NaN for all its floats. A product, unlike `where`, spoils derivatives too."""

    def one(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        return leaf * namespace(failed).where(failed, np.nan, 1).astype(leaf.dtype)

    return jax.tree.map(one, tree) if is_traced(failed) or failed else tree


@jax.custom_jvp
def or_impossible(value: Float[Array, ""]) -> Float[Array, ""]:
    """A log density, with −inf where it could not be computed. Its derivative is then NaN."""
    return jnp.where(jnp.isnan(value), -jnp.inf, value)


@or_impossible.defjvp
def _or_impossible_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return or_impossible(*primals), unless(jnp.isnan(primals[0]), tangents[0])


def undefined_at(places: Bool[Array, "..."], tangent: Array) -> Array:
    """A tangent that is NaN at these places if anything moves there, in either mode.

    A product with NaN would spoil every direction, those that leave the places alone too.
    """

    def solve(_: Any, change: Array) -> Array:
        return jnp.where(places & (change != 0), jnp.nan, change)

    return jax.lax.custom_linear_solve(lambda change: change, tangent, solve, symmetric=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def corner(order: int, u: Array, places: Bool[Array, "..."]) -> Array:
    """Zeros, whose derivative in u of this order does not exist at these places."""
    return jnp.where(places & False, u, 0)  # `vmap` must batch this as it does the derivative


@corner.defjvp
def _corner_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (u, places), du = primals, tangents[0]
    change = corner(order - 1, u, places) * du if order > 1 else undefined_at(places, du * places)
    return corner(order, u, places), change


@jax.custom_jvp
def smooth_unless(failed: Bool[Array, ""], tree: T) -> T:
    """The pytree of floats as it is, but with NaN for its derivatives if it has failed."""
    return tree


@smooth_unless.defjvp
def _smooth_unless_jvp(primals: Any, tangents: Any) -> Any:
    return smooth_unless(*primals), unless(primals[0], tangents[1])
