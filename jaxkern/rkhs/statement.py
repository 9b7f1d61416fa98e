"""The arguments and limits with which a user states a problem."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import as_count, as_nonnegative, require
from jaxkern.parameters import hold


def check_args(args: Any) -> Any:
    """`args` with its numbers as arrays, and with whatever else it holds as structure."""

    def one(leaf: Any) -> Any:
        is_table = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
        return np.asarray(leaf) if is_table or type(leaf) is int else leaf

    return hold(jax.tree.map(one, args))


def check_scalar(value: Any, name: str, dtype: Any = float) -> Float[Array, ""]:
    """One number that is zero or positive."""
    array = as_nonnegative(value, name, jax.dtypes.canonicalize_dtype(dtype))
    if array.ndim != 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but must be one number. For many, use jax.vmap."
        )
    return array


def check_limits(tol: Any, max_steps: Any, dtype: Any = float) -> tuple[Any, int]:
    """A solver's tolerance, which may be None for the default, and its limit on steps."""
    if tol is not None:
        tol = check_scalar(tol, "tol", dtype)
        require(tol, lambda value: value > 0, "tol", "positive")
    return tol, as_count(max_steps, "max_steps")
