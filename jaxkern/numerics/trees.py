"""Arithmetic on pytrees. Gradients that are assembled by hand have None at integer leaves."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array


def pull_back(fn: Callable[..., Any], cotangent: Any, *args: Any) -> tuple[Any, ...]:
    """The gradient of ⟨cotangent, fn(*args)⟩ in each argument."""
    return eqx.filter_vjp(fn, *args)[1](cotangent)


def add(*slopes: Any) -> Any:
    """The sum of gradients in the same pytree."""
    return jax.tree.map(lambda *leaves: sum(leaves[1:], leaves[0]), *slopes)


def along(slopes: Any, tangents: Any) -> Array:
    """⟨slopes, tangents⟩, where None is zero. What only a zero would meet is never computed."""

    def term(tangent: Array | None, slope: Array) -> Array | None:
        return None if tangent is None else jnp.sum(slope * tangent)

    terms = jax.tree.map(term, tangents, slopes, is_leaf=lambda node: node is None)
    return sum(jax.tree.leaves(terms), jnp.zeros((), jax.tree.leaves(slopes)[0].dtype))
