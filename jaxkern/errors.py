"""Exceptions and warnings, and the one way to raise from a value that may be traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

T = TypeVar("T")

TURN_ON_64_BITS = (
    'JAX\'s 64-bit mode is off: call jax.config.update("jax_enable_x64", True) before you build '
    "anything."
)


class ConvergenceError(RuntimeError):
    """A solver did not reach its tolerance. Under `jit`, JAX's runtime error takes its place."""


class InfeasibleError(ConvergenceError, ValueError):
    """A solver failed because its input has no solution."""


class ConvergenceWarning(UserWarning):
    """`fit` stopped short of an optimum, and returned its best finite iterate."""


class JitterWarning(UserWarning):
    """`condition` added to the diagonal of a Gram matrix in order to factorise it."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value Python cannot look at."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def about_precision(message: str) -> str:
    """The message of a failure that rounding may have caused, with the mend that people forget."""
    return message if jax.config.jax_enable_x64 else f"{message} {TURN_ON_64_BITS}"  # type: ignore[attr-defined]


def raise_if(
    result: T,
    failed: Any,
    message: str,
    *,
    detail: Callable[[], str] | None = None,
    error: type[Exception] = ConvergenceError,
) -> T:
    """Return `result`, unless `failed`: then raise `error`, or JAX's runtime error when traced.

    Call it outside the jitted core. `detail` gives a further sentence with figures, and is
    called only when they are concrete.
    """
    if is_traced(failed):
        message = about_precision(message)
        leaves, structure = jax.tree.flatten(result)
        # The callback that raises would hang a TPU. Failed results are NaN on every platform.
        leaves = jax.lax.platform_dependent(
            tpu=lambda: leaves, default=lambda: eqx.error_if(leaves, failed, message)
        )
        return jax.tree.unflatten(structure, leaves)
    if failed:
        if detail is not None and not is_traced(result):
            message = f"{message} {detail()}"
        raise error(about_precision(message))
    return result
