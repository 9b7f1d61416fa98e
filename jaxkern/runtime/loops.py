"""Steps that are written once, and run in NumPy on the host or in JAX under a trace.

XLA takes tens of milliseconds to compile each small operation, and NumPy none. So the loop around
a compiled model works on NumPy arrays where the values are known. The same code gets tracers under
`jit` and `vmap`, and its loops and branches then become JAX's.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm import tqdm

from jaxkern.core.arrays import is_traced, namespace, to_host

T = TypeVar("T")

# A loop's counters and flags start as these, and stay NumPy's or become JAX's.
int32: Any = np.int32
TRUE: Any = np.True_
FALSE: Any = np.False_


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


def stacked_for(count: int, one: Callable[[Any], T], inputs: Any) -> T:
    """`one(i)` for each i, stacked. If the inputs that it reads are traced, it is compiled once."""
    if count > 1 and is_traced(inputs):
        return jax.lax.map(one, jnp.arange(count))
    found = to_host([one(i) for i in range(count)])
    return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *found)


# The progress bar of long loops.


def progress_bar(description: str, total: int | None, progress: bool | None) -> tqdm:
    """A bar on standard error, to use in a `with` block.

    With `progress=None` it appears after two seconds, in a terminal or a notebook but not in a
    pipe, and leaves nothing behind. True and False force it on and off.
    """
    if progress is not None:
        return tqdm(desc=description, total=total, disable=not progress)
    # tqdm reads `disable=None` as "unless this is a terminal", which a notebook is not.
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(desc=description, total=total, disable=disable, delay=2, leave=False)


@contextlib.contextmanager
def watching(
    description: str, total: int | None, progress: bool | None, state: Any
) -> Iterator[Any]:
    """A function that counts a step and shows its loss, or None if there is no bar to show."""
    with progress_bar(description, total, False if is_traced(state) else progress) as bar:

        def watch(loss: Any) -> None:
            bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
            bar.update()

        yield None if bar.disable else watch


@contextlib.contextmanager
def watching_newton(description: str, progress: bool | None, state: Any) -> Iterator[Any]:
    """`watching`, for a few long steps. `progress=True` gives each a line, which a log keeps."""
    steps, hidden = itertools.count(), is_traced(state)
    with progress_bar(description, None, False if progress or hidden else progress) as bar:

        def watch(residual: Any, **figures: Any) -> None:
            named = figures | {"residual": residual}
            text = ", ".join(f"{name} {value:.6g}" for name, value in named.items())
            if progress:
                print(f"{description} step {next(steps)}: {text}", file=sys.stderr, flush=True)
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield None if hidden or bar.disable and not progress else watch
