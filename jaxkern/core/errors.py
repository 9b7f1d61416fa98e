"""How a failure shows: as an exception or a warning, or under a trace as NaN."""

import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import in_64_bit_mode, is_traced, namespace

T = TypeVar("T")

IN_FLOAT32 = (
    "This call works in float32. For float64, give it NumPy's arrays, or under your own jit call "
    'jax.config.update("jax_enable_x64", True) before you build anything.'
)


class ConvergenceError(RuntimeError):
    """A solver did not reach its tolerance. Under `jit`, JAX's runtime error takes its place."""


class InfeasibleError(ConvergenceError, ValueError):
    """A solver failed because its input has no solution."""


class ConvergenceWarning(UserWarning):
    """`fit` stopped short of an optimum, and returned its best finite iterate."""


class JitterWarning(UserWarning):
    """`condition` added to the diagonal of a Gram matrix in order to factorise it."""


def warn(message: str, category: type[Warning]) -> None:
    """A warning that points at the user's line, however deep in the library it arises."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("jaxkern."), modules)
    warnings.warn(message, category, stacklevel=1 + len(list(ours)))


def about_precision(message: str) -> str:
    """The message of a failure that rounding may have caused, with the mend that people forget."""
    return message if in_64_bit_mode() else f"{message} {IN_FLOAT32}"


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
        if jax.sharding.get_abstract_mesh().manual_axes:  # the other devices would wait for ever
            return result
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


# NaN in place of what has failed or does not exist, in derivatives too.


def unless(failed: Bool[Array, ""], tree: T) -> T:
    """The pytree, or NaN for all its floats. A product, unlike `where`, spoils derivatives too."""

    def one(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        return leaf * namespace(failed).where(failed, np.nan, 1).astype(leaf.dtype)

    return jax.tree.map(one, tree) if is_traced(failed) or failed else tree


@jax.custom_jvp
def or_impossible(value: Float[Array, ""]) -> Float[Array, ""]:
    """A log density, with −inf where it could not be computed. Its derivative is then NaN."""
    return jnp.where(jnp.isnan(value), -jnp.inf, value)


@or_impossible.defjvp
def _or_impossible_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return or_impossible(*primals), unless(jnp.isnan(primals[0]), tangents[0])


def undefined_at(places: Bool[Array, "..."], tangent: Array) -> Array:
    """A tangent that is NaN at these places if anything moves there, in either mode.

    A product with NaN would spoil every direction, those that leave the places alone too.
    """

    def solve(_: Any, change: Array) -> Array:
        return jnp.where(places & (change != 0), jnp.nan, change)

    return jax.lax.custom_linear_solve(lambda change: change, tangent, solve, symmetric=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def corner(order: int, u: Array, places: Bool[Array, "..."]) -> Array:
    """Zeros, whose derivative in u of this order does not exist at these places."""
    return jnp.where(places & False, u, 0)  # `vmap` must batch this as it does the derivative


@corner.defjvp
def _corner_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (u, places), du = primals, tangents[0]
    change = corner(order - 1, u, places) * du if order > 1 else undefined_at(places, du * places)
    return corner(order, u, places), change


@jax.custom_jvp
def smooth_unless(failed: Bool[Array, ""], tree: T) -> T:
    """The pytree of floats as it is, but with NaN for its derivatives if it has failed."""
    return tree


@smooth_unless.defjvp
def _smooth_unless_jvp(primals: Any, tangents: Any) -> Any:
    return smooth_unless(*primals), unless(primals[0], tangents[1])
