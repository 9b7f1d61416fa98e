"""Calls from a program to NumPy and SciPy on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

# A callback on XLA's own buffers, or None where JAX lacks it. `pure_callback` queues a copy of its
# arguments on XLA's threads, and on a CPU can then wait for ever on the thread that was to make it.
buffer_callback: Any
try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None


def ask_host(answer: Callable[..., Any], types: tuple, *arrays: Array) -> Any:
    """`answer(*arrays)`, which returns NumPy arrays of these types. It has no derivative."""

    def fill(_context: Any, results: Any, *buffers: Any) -> None:
        for result, value in zip(results, answer(*map(np.asarray, buffers)), strict=True):
            np.asarray(result)[...] = value

    copying = functools.partial(jax.pure_callback, answer, types, vmap_method="sequential")
    direct = buffer_callback and buffer_callback(fill, types, vmap_method="sequential")
    held = jax.lax.stop_gradient(arrays)
    return jax.lax.platform_dependent(*held, cpu=direct or copying, default=copying)
