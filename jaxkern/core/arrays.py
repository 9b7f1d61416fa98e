"""Pytrees of arrays that may be NumPy's, JAX's or traced, and arithmetic on them."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

T = TypeVar("T")


def in_64_bit_mode() -> bool:
    """Whether JAX keeps float64 here and now."""
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def read_only(array: Any) -> np.ndarray:
    """NumPy's view of an array that nobody else will change."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value Python cannot look at."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        if isinstance(array, jax.Array):
            return jnp
    return np


def _is_known(leaf: Any) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)


def to_host(tree: T) -> T:
    """The pytree with NumPy leaves, unless some are traced or belong to another process."""
    leaves, structure = jax.tree.flatten(tree)
    if not all(map(_is_known, leaves)):
        return tree
    return jax.tree.unflatten(structure, [np.asarray(leaf)[()] for leaf in leaves])


def to_device(tree: T) -> T:
    """The pytree with JAX's arrays as leaves. Unlike `jnp.asarray`, it compiles nothing."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, jax.Array)]))
    leaves = [leaf if isinstance(leaf, jax.Array) else next(moved) for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def on_host(*trees: Any) -> bool:
    """Whether the pytrees' values are known, and so are those of whatever is computed from them."""
    # Under `jit`, an operation on a constant is traced too.
    return all(map(_is_known, jax.tree.leaves(trees))) and not is_traced(_probe())


@jax.jit
def _probe() -> Any:
    return np.False_


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """What a trace sees of an array, or of its type."""
    is_type = isinstance(array, jax.core.ShapedArray | jax.ShapeDtypeStruct)
    kind: Any = array if is_type else jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


# Arithmetic on pytrees. Gradients that are assembled by hand have None at integer leaves.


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
