"""Whether a function is affine, so that one Newton step is exact."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxkern.host import abstract


def as_pytree(function: Callable[..., Any]) -> Any:
    """A callable that a program can take as an argument."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def is_affine(function: Callable[[Array], Array], x: Float[Array, " n"]) -> bool:
    """Whether the trace of `function` proves that its derivative does not depend on the point."""
    leaves, structure = jax.tree.flatten((as_pytree(function), x))
    return _is_affine(structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(maxsize=128)
def _is_affine(structure: Any, types: tuple) -> bool:
    depends = []

    @jax.custom_batching.custom_vmap
    def watch(tangent: Array) -> Array:
        return tangent

    @watch.def_vmap
    def _(axis_size: int, batched: list[bool], tangent: Array) -> tuple[Array, Any]:
        depends.extend(jax.tree.leaves(batched))
        return tangent, batched[0]

    def derivatives(function: Any, points: Array, direction: Array) -> Array:
        return jax.vmap(lambda point: watch(jax.jvp(function, (point,), (direction,))[1]))(points)

    function, x = structure.unflatten(map(abstract, types))
    jax.eval_shape(derivatives, function, jax.ShapeDtypeStruct((2, *x.shape), x.dtype), x)
    return not any(depends)
