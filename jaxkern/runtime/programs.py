"""How arithmetic is compiled, and how the loops around it are run.

The positional arguments of a program or a driver are pytrees of arrays, and its keyword arguments
are static.
"""

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkern.core.arrays import abstract, on_host, to_device, to_host
from jaxkern.runtime.memory import is_large, largest_array, require_fit, with_gradient_checked
from jaxkern.runtime.threads import threads_for
from jaxkern.runtime.tiles import on_cpu
from jaxkern.runtime.traces import captures_tracers
from jaxkern.runtime.varying import on_each_device, varying_axes
from jaxkern.runtime.weak import flatten_weakly, with_functions

_KEPT = 128  # programs; each holds a few megabytes and dozens of the process's memory maps
# XLA's older code generator for CPUs compiles in half the time, and on arrays of up to this many
# bytes runs as fast. Later versions of JAX lack it.
_SMALL = 2**20
_QUICKLY = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
_ON_HOST = 1000  # rows, past which an accelerator's linear algebra is worth a longer compilation

_private = contextvars.ContextVar("private", default=False)


def is_private() -> bool:
    """Whether what is being traced is no part of a caller's program, which might be exported."""
    return _private.get()


@functools.lru_cache(maxsize=_KEPT)
def _jitted(
    fn: Any,
    mend: str,
    reversible: bool,
    alone: bool,
    private: bool,
    structure: Any,
    types: tuple,
    static: tuple,
) -> Any:
    """`fn` on flat arguments of these types, to run `alone` or inside a trace.

    JAX lets the compiled code go with this function.
    """

    def flat(*leaves: Any) -> Any:
        before = _private.set(private)
        try:
            # A GPU or TPU would drop to TF32 or bfloat16, in a user's own products too.
            with jax.default_matmul_precision("highest"):
                return fn(*structure.unflatten(leaves), **dict(static))
        finally:
            _private.reset(before)

    flat.__name__ = flat.__qualname__ = fn.__name__
    jitted = jax.jit(flat)
    traced = jitted.trace(*map(abstract, types))
    if require_fit(traced, mend) and reversible:
        jitted = with_gradient_checked(jitted, mend)  # type: ignore[assignment]
    elif alone and largest_array(traced) <= _SMALL:
        jitted = jax.jit(flat, compiler_options=_QUICKLY)
    if axes := frozenset().union(*map(varying_axes, types)):
        jitted = on_each_device(jitted, axes)  # type: ignore[assignment]
    return _Compiled(jitted)


class _Compiled:
    """A jitted function that can be let go while a cache still holds this."""

    def __init__(self, jitted: Any):
        self.jitted = jitted

    def release(self) -> None:
        self.jitted = None

    def __call__(self, *leaves: Any) -> Any:
        try:
            return self.jitted(*leaves)
        except (RuntimeError, ValueError) as error:
            # XLA reports a Ctrl-C that lands in a host callback as an error of its own.
            if "callback" in str(error) and "\nKeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            raise


def program(fn: Any = None, /, *, mend: str = "Use fewer rows.", reversible: bool = True) -> Any:
    """`jax.jit`, at full precision, with a check of memory and a bound on what stays compiled.

    Args:
        fn: The function to compile.
        mend: What to tell a user whose problem does not fit in memory.
        reversible: Whether it always has a gradient, whose memory is then checked too.
    """
    if fn is None:
        return functools.partial(program, mend=mend, reversible=reversible)

    def find(args: tuple, static: dict[str, Any]) -> tuple[Any, list[Any]]:
        leaves, structure, functions = flatten_weakly(args)
        types = tuple(map(jax.typeof, leaves))
        alone = on_host(leaves)
        key = alone, alone or is_private(), structure, types, tuple(static.items())
        compiled = _jitted(fn, mend, reversible, *key)
        if not functions:
            return compiled, leaves
        # JAX may differentiate a caller's `jit` after the function that was made in it has gone.
        outlives = not on_host() and not captures_tracers(args)
        for stand_in, function in functions.items():
            stand_in.programs.add(compiled)
            stand_in.kept = function if outlives else stand_in.kept
        return lambda *leaves: with_functions(compiled(*leaves), functions), leaves

    @functools.wraps(fn)
    def run(*args: Any, **static: Any) -> Any:
        jitted, leaves = find(args, static)
        return jitted(*leaves)

    run.find = find  # type: ignore[attr-defined]
    return run


def for_loop(
    compiled: Any, *fixed: Any, results_on_host: bool = True, **static: Any
) -> Callable[..., Any]:
    """A program with its first arguments given, for many calls with others of the same types."""
    held, jitted, calls = jax.tree.leaves(fixed), None, itertools.count()
    # Moving small arrays to the device costs as much as passing them with eight calls.
    moved_at = 0 if sum(map(np.size, held)) > 100_000 else 8

    def run(*args: Any) -> Any:
        nonlocal held, jitted
        jitted = jitted or compiled.find((*fixed, *args), static)[0]
        if next(calls) == moved_at and on_host(args):
            held = to_device(held)
        results = jitted(*held, *jax.tree.leaves(args))
        return to_host(results) if results_on_host else results

    return run


def driver(
    fn: Any = None,
    /,
    *,
    mend: str = "Use fewer rows.",
    dense: bool = False,
    host_algebra: bool = False,
) -> Any:
    """A loop around programs. The host runs it where it can; under a trace it is one program.

    A call takes `rows=`, the size of its problem. The host's results may be in NumPy.

    Args:
        fn: The loop.
        mend: As for `program`.
        dense: Whether its programs pass matrices of that side to each other. The memory of a
            large problem is then checked as a whole, before any of them runs.
        host_algebra: Whether the loop itself factorises such matrices. An accelerator then gets
            the whole of a large problem.
    """
    if fn is None:
        return functools.partial(driver, mend=mend, dense=dense, host_algebra=host_algebra)
    whole = program(fn, mend=mend)

    @functools.wraps(fn)
    def run(*args: Any, rows: int, **static: Any) -> Any:
        if not on_host(args) or rows > _ON_HOST and host_algebra and not on_cpu():
            return whole(*args, **static)
        if dense and is_large(8 * rows**2):
            whole.find(args, static)
        # As in JAX, NaN and infinity are values like any other.
        with np.errstate(all="ignore"), threads_for(rows):
            return fn(*args, **static)

    return run


@program
def applied(function: Callable[..., Any], *args: Any) -> Any:
    """The program of a callable pytree."""
    return function(*args)
