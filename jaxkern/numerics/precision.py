"""Matrix products at full precision, so that a GPU or TPU does not drop to TF32 or bfloat16."""

import jax.numpy as jnp
from jaxtyping import Array


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at the highest precision. Derivative rules need it even inside a `program`."""
    return jnp.matmul(a, b, precision="highest")


def safe_sqrt(x: Array) -> Array:
    """√max(x, 0), whose derivative is zero and not infinite where x ≤ 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def default_tolerance(dtype: jnp.dtype) -> float:
    """A relative accuracy that ill-conditioned Gram matrices still allow."""
    return 1e-6 if dtype == jnp.float64 else 1e-3
