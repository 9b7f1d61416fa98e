"""Matrix products at full precision, so that a GPU or TPU does not drop to TF32 or bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at the highest precision. Derivative rules need it even under `precise_jit`."""
    return jnp.matmul(a, b, precision="highest")


def precise_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, with every product that `fn` traces (a user's too) at the highest precision."""

    @functools.wraps(fn)
    def precise(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return jax.jit(precise, **options)


def safe_sqrt(x: Array) -> Array:
    """√max(x, 0), whose derivative is zero and not infinite where x ≤ 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
