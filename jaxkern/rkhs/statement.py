"""The arguments and limits with which a user states a problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import to_host
from jaxkern.inputs import as_count, as_nonnegative, require, unmasked
from jaxkern.numerics.optimise.implicit import constant
from jaxkern.numerics.precision import default_tolerance
from jaxkern.parameters import hold
from jaxkern.statics import require_callable
from jaxkern.usercode.traces import Traced, trace


def check_args(args: Any) -> Any:
    """`args` with its numbers as arrays, and with whatever else it holds as structure."""

    def one(leaf: Any) -> Any:
        is_table = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
        return np.asarray(unmasked(leaf)) if is_table or type(leaf) is int else leaf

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


def traced_numbers(function: Any, name: str, form: str, *args: Any) -> Traced:
    """What a user's function computes now, for arguments like `args`. It must return numbers."""
    require_callable(function, name, form)
    traced = trace(function, *args, origin=function)
    kinds = [leaf.dtype for leaf in jax.tree.leaves(traced.shapes)]
    if traced.shapes is None or any(kind.kind in "bc" for kind in kinds):
        found = "None" if traced.shapes is None else [kind.name for kind in kinds]
        raise ValueError(
            f"{name} returned {found}, but must return real numbers. State a == b or a >= b as "
            "a - b."
        )
    return traced


def flattened(arrays: Any, dtype: Any) -> Float[Array, " m"]:
    """A pytree of arrays, as one vector."""
    pieces = (jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves(arrays))
    return jnp.concatenate([jnp.zeros(0, dtype), *pieces])


def count_numbers(traced: Traced | None) -> int:
    """How many numbers a function returns."""
    return 0 if traced is None else sum(leaf.size for leaf in jax.tree.leaves(traced.shapes))


def tolerance(tol: Array | None, dtype: Any) -> Any:
    """A checked tolerance, or the default for this precision, for a solver's loop."""
    return default_tolerance(dtype) if tol is None else to_host(constant(tol))
