"""The refusal of work that cannot fit in memory. Every compiled program passes through it."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.extend.core import jaxprs_in_params

# The operations whose results XLA holds in memory. It may fuse any other away.
_STORED = {"scan", "while", "dot_general", "buffer_callback", "sort", "cholesky", "eigh", "lu"}
_STORED |= {"qr", "svd", "triangular_solve"}
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@functools.cache
def memory_limit() -> int:
    """The bytes that one device has. A CPU has the machine's, or its container's if fewer."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def require_memory(needed: float, shape: tuple[int, ...], mend: str) -> None:
    """Refuse work that holds `needed` bytes at once, in arrays as large as `shape`."""
    if needed > memory_limit():
        raise ValueError(
            f"A dense {' × '.join(f'{side:,}' for side in shape)} problem needs at least "
            f"{_gigabytes(needed)}, and this device has {_gigabytes(memory_limit())}. {mend}"
        )


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.{0 if count >= 1e10 else 2}f} GB"


def _stored_arrays(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _STORED:
            yield from (result.aval for result in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _stored_arrays(inner)


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize


def peak_memory(traced: Any) -> int:
    """The bytes that a traced program holds at once on one device, by the compiler's own plan."""
    plan = traced.lower().compile().memory_analysis()
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes


def require_fit(traced: Any, mend: str) -> None:
    """Refuse a program, the result of `jax.jit(...).trace`, that cannot run in memory.

    Its largest array settles most cases. Only those in between are compiled to find out.
    """
    arrays = [*traced.jaxpr.out_avals, *_stored_arrays(traced.jaxpr.jaxpr)]
    largest = max(map(_bytes, arrays), default=0)
    if largest < memory_limit() / 32:
        return
    large = [array for array in arrays if 2 * _bytes(array) > largest]
    shape = min(large, key=lambda array: (array.ndim != 2, array.size)).shape
    require_memory(largest / jax.device_count(), shape, mend)
    require_memory(peak_memory(traced), shape, mend)
