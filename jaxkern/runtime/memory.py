"""The refusal of work that cannot fit in memory. Every compiled program passes through it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import psutil
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxkern.core.arrays import abstract, is_traced
from jaxkern.runtime.jaxprs import inner_equations
from jaxkern.runtime.tiles import map_rows, on_cpu

# The operations whose results XLA holds in memory. It may fuse any other away.
_STORED = {"scan", "while", "dot_general", "buffer_callback", "sort", "cholesky", "eigh", "lu"}
_STORED |= {"qr", "svd", "triangular_solve"}
_CACHE = 2**21  # bytes
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@dataclasses.dataclass(frozen=True)
class WithWorkspace:
    """A host callback that allocates an array of its own, which the compiler's plan lacks."""

    callback: Callable[..., None]
    workspace: jax.ShapeDtypeStruct

    def __call__(self, *buffers: Any) -> None:
        self.callback(*buffers)


@functools.cache
def memory_limit() -> int:
    """The bytes that one device has. A CPU has the machine's, or what its process is allowed."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits)), *_ulimits()])


def _ulimits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave, beside the libraries and threads that they count."""
    process = psutil.Process()
    for name, used in ("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data"):
        if hasattr(psutil, name) and (limit := process.rlimit(getattr(psutil, name))[0]) > 0:
            yield limit - min(getattr(process.memory_info(), used), limit // 2)


def is_large(size: int) -> bool:
    """Whether work on arrays of this many bytes might not fit. None holds 32 of them at once."""
    return 32 * size >= memory_limit()


def require_memory(needed: float, shape: tuple[int, ...], mend: str) -> None:
    """Refuse work that holds `needed` bytes at once, in arrays as large as `shape`."""
    if needed > memory_limit():
        raise ValueError(
            f"A dense {' × '.join(f'{side:,}' for side in shape)} problem needs at least "
            f"{_gigabytes(needed)}, and this device has {_gigabytes(memory_limit())}. {mend}"
        )


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.{0 if count >= 1e10 else 2}f} GB"


def _equations(jaxpr: Any, operations: set[str] | None = None) -> list[Any]:
    found = (step for outer in jaxpr.eqns for step in (outer, *inner_equations(outer)))
    return [step for step in found if operations is None or step.primitive.name in operations]


def _results(traced: Any, operations: set[str]) -> list[Any]:
    return [v.aval for found in _equations(traced.jaxpr, operations) for v in found.outvars]


def _workspaces(traced: Any) -> list[Any]:
    callbacks = [e.params["callback"] for e in _equations(traced.jaxpr, {"buffer_callback"})]
    return [c.workspace for c in callbacks if isinstance(c, WithWorkspace) and on_cpu()]


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize


def _stored_arrays(traced: Any) -> list[Any]:
    return [*traced.jaxpr.out_avals, *_results(traced, _STORED), *_workspaces(traced)]


def largest_array(traced: Any) -> int:
    """The bytes of the largest array that a traced program is sure to hold."""
    return max(map(_bytes, _stored_arrays(traced)), default=0)


def along_each(fn: Callable[[Array], Any], x: Array, V: Array) -> tuple[Any, Any]:
    """fn(x), and its derivative along each row of V: so many at a time as stay in a CPU's cache."""
    at_once = jax.jit(jax.vmap(lambda x, v: jax.jvp(fn, (x,), (v,)), (None, 0), (None, 0)))
    steps = _equations(at_once.trace(x, V).jaxpr)
    batched = [v.aval for step in steps for v in step.outvars if len(V) in v.aval.shape]
    largest = max(map(_bytes, batched), default=0)
    # Matrix products, whose arrays are about as wide as V, gain from having all of it.
    if not on_cpu() or largest <= max(8 * _CACHE, 16 * _bytes(V)):
        return at_once(x, V)
    value, linear = jax.linearize(fn, x)
    return value, map_rows(jax.vmap(linear), V, max(1, _CACHE * len(V) // largest))


def peak_memory(traced: Any) -> int:
    """The bytes that a traced program holds at once on one device, by the compiler's own plan."""
    plan = traced.lower().compile().memory_analysis()
    planned = plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes
    # LAPACK's eigenvalue routine takes a workspace of twice its matrix, outside that plan.
    outside = [2 * _bytes(array) for array in _results(traced, {"eigh"})]
    return planned + max([*outside, *map(_bytes, _workspaces(traced))], default=0)


def require_fit(traced: Any, mend: str) -> bool:
    """Refuse a program, the result of `jax.jit(...).trace`, that cannot run in memory.

    Its largest array settles most cases. Only those in between are compiled to find out, and for
    those it returns True.
    """
    largest = largest_array(traced)
    if not is_large(largest):
        return False
    large = [array for array in _stored_arrays(traced) if 2 * _bytes(array) > largest]
    shape = min(large, key=lambda array: (array.ndim != 2, array.size)).shape
    require_memory(largest / jax.device_count(), shape, mend)
    require_memory(peak_memory(traced), shape, mend)
    return True


def with_gradient_checked(jitted: Callable[..., Any], mend: str) -> Callable[..., Any]:
    """A large program of flat arguments, which is refused again if its gradient cannot fit."""

    def floats(*leaves: Any) -> list[Array]:
        return list(filter(eqx.is_inexact_array, jax.tree.leaves(jitted(*leaves))))

    def gradient(moving: dict[int, Array], leaves: tuple) -> Any:
        results, back = jax.vjp(
            lambda m: floats(*(m.get(i, a) for i, a in enumerate(leaves))), moving
        )
        return back(results)

    @jax.custom_jvp
    def watch(*leaves: Any) -> tuple:
        return leaves

    def rule(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        shapes = tuple(map(abstract, primals))
        moving = {i: shapes[i] for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        require_fit(jax.jit(gradient).trace(moving, shapes), mend)
        return primals, tangents

    watch.defjvp(rule, symbolic_zeros=True)
    return lambda *leaves: jitted(*(watch(*leaves) if is_traced(leaves) else leaves))
