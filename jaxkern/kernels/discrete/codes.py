"""Inputs that name things (nodes, categories, tokens) by whole numbers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxkern.inputs import as_rows, float_dtype, on_device, require

MAX_CODES = 2**24  # float32 holds every whole number up to here


def _are_codes(X: Any, first: int, count: Any) -> Any:
    return (first <= X) & (count > X) & (X % 1 == 0)


def as_codes(X: Any, name: str, rule: str, count: Any, first: int = 0) -> Shaped[Array, "n d"]:
    """Rows of whole numbers in [first, count). Floats stay floats, as beside numeric columns."""
    X = as_rows(X, name)
    require(X, lambda values: _are_codes(values.astype(float), first, count), name, rule)
    if jnp.issubdtype(X.dtype, jnp.floating):
        return on_device(X, float_dtype(X))
    return on_device(X, int)


def read_codes(
    X: Array, dtype: Any, count: Any, first: int = 0
) -> tuple[Int[Array, "n d"], Float[Array, " n"]]:
    """Codes that are safe to index with, and a factor for each row: 1, or NaN if it is bad."""
    good = _are_codes(X, first, np.asarray(count))
    factor = jnp.where(jnp.all(good, axis=1), 1, jnp.nan).astype(dtype)
    return jnp.where(good, X, 0).astype(jnp.int32), factor
