"""Steps that are written once, and run in NumPy on the host or in JAX under a trace.

XLA takes tens of milliseconds to compile each small operation, and NumPy none. So the loop around
a compiled model works on NumPy arrays where the values are known. The same code gets tracers under
`jit` and `vmap`, and its loops and branches then become JAX's.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.errors import is_traced

T = TypeVar("T")

# A loop's counters and flags start as these, and stay NumPy's or become JAX's.
int32: Any = np.int32
TRUE: Any = np.True_
FALSE: Any = np.False_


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


def select(condition: Any, a: Any, b: T) -> T:
    """One of two pytrees, by a scalar. Under a trace it has the dtypes of the second."""
    if not isinstance(condition, jax.core.Tracer):
        return a if condition else b

    def one(u: Any, v: Any) -> Array:
        chosen = jnp.where(condition, u, v)
        return chosen.astype(getattr(v, "dtype", chosen.dtype))

    return jax.tree.map(one, a, b)


def branch(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`jax.lax.cond`, or Python's `if`."""
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def repeat_while(going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`jax.lax.while_loop` if the state is traced, or Python's `while`."""
    if is_traced(state):
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def repeat_for(count: int, step: Callable[[T], T], state: T) -> T:
    """`step`, `count` times. Under a trace it is compiled once."""
    if is_traced(state):
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)
    for _ in range(count):
        state = step(state)
    return state


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """What a trace sees of an array, or of its type."""
    is_type = isinstance(array, jax.core.ShapedArray | jax.ShapeDtypeStruct)
    kind: Any = array if is_type else jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
