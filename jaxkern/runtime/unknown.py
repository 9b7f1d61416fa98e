"""An operator that is traced on an unknown function, and run on given derivatives of it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jaxtyping import Array

from jaxkern.runtime.jaxprs import inner_equations, interpret, plainly

# The derivatives of the unknown f of some order, at points (*batch, d): shape (*batch, d, …, d).
_unknown = Primitive("unknown")


@_unknown.def_abstract_eval
def _shape(points: Any, *, order: int) -> Any:
    return jax.core.ShapedArray(points.shape[:-1] + points.shape[-1:] * order, points.dtype)


def _tangent(change: Array, points: Array, *, order: int) -> Array:
    change = jnp.expand_dims(change, range(points.ndim - 1, points.ndim - 1 + order))
    return jnp.sum(_unknown.bind(points, order=order + 1) * change, axis=-1)


def _batched(operands: Any, axes: Any, *, order: int) -> tuple[Array, int]:
    return _unknown.bind(jnp.moveaxis(operands[0], axes[0], 0), order=order), 0


ad.defjvp(_unknown, _tangent)
batching.primitive_batchers[_unknown] = _batched


def on_unknown(operator: Callable[..., Any], x: jax.ShapeDtypeStruct) -> Any:
    """The trace of `operator(f, x)`, for `run_operator`."""

    def f(point: Any) -> Array:
        point = jnp.asarray(point, x.dtype)
        if (point.shape or (1,)) != x.shape:
            raise ValueError(
                f"operator called f on shape {point.shape}, but f takes one point, of shape "
                f"{x.shape}. For many, use jax.vmap."
            )
        return _unknown.bind(point if point.ndim else point[None], order=0)

    def scalar(x: Array) -> Array:
        if (value := jnp.asarray(operator(f, x), x.dtype)).size != 1:
            raise ValueError(
                f"operator returned shape {value.shape}, but must return a scalar. For several "
                "operators, use stack."
            )
        return value.reshape(())

    return jax.make_jaxpr(scalar)(x)


def run_operator(closed: Any, x: Array, supplied: dict | None) -> tuple[Array, list[Array], dict]:
    """The operator's value if f has the `supplied` derivatives, and where it asks for which.

    They are keyed by the number of the point and their order. By default they are zero.
    """
    sites: list[Array] = []
    asked = {}

    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive is not _unknown:
            if any(inner.primitive is _unknown for inner in inner_equations(equation)):
                raise ValueError(
                    f"operator calls f inside {equation.primitive.name}, where its terms cannot "
                    "be counted. Use a Python loop, jax.vmap or jnp.where."
                )
            return plainly(equation, operands)
        (points,), kind = operands, equation.outvars[0].aval
        if not any(site is points for site in sites):
            sites.append(points)
        key = [site is points for site in sites].index(True), equation.params["order"]
        asked[key] = jnp.zeros(kind.shape, kind.dtype)
        # The product shows in the trace if the point depends on f, which is not linear.
        return [(supplied or asked)[key] * (1 + 0 * jnp.sum(points))]

    return interpret(closed, [x], rule)[0], sites, asked
