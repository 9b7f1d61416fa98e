"""Programs inside a user's `jax.shard_map`.

There an array's type says over which devices it varies, and a loop's carry must keep its type, so
no loop could start from zeros. A program has no collectives, and needs none of that. Its arguments
lose the mark on their way in, and its results get it back.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern.runtime.jaxprs import evaluate, interpret, plainly

# The identity. Its result varies as an array of the type `like` does.
_mark = Primitive("mark")


def _type(array: Any, *, like: Any) -> Any:
    sharding = array.sharding
    if sharding.mesh.empty:  # a constant's
        sharding = sharding.update(mesh=like.sharding.mesh)
    return like.update(
        shape=array.shape, dtype=array.dtype, weak_type=array.weak_type, sharding=sharding
    )


_mark.def_abstract_eval(_type)
_mark.def_impl(lambda array, like: array)
ad.deflinear2(_mark, lambda change, array, like: [_mark.bind(change, like=array.aval)])
batching.defvectorized(_mark)
mlir.register_lowering(_mark, lambda _, array, like: [array])


def varying_axes(kind: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which an array of this type varies."""
    manual = getattr(kind, "manual_axis_type", None)  # by JAX's version
    return getattr(kind, "vma", frozenset()) if manual is None else manual.varying


def _varied(array: Any, axes: frozenset[Any]) -> Any:
    missing, lax = tuple(axes - varying_axes(jax.typeof(array))), vars(jax.lax)
    if "pcast" in lax:
        return lax["pcast"](array, missing, to="varying") if missing else array
    return lax["pvary"](array, missing)


def on_each_device(jitted: Callable[..., Any], axes: frozenset[Any]) -> Callable[..., Any]:
    """A program of flat arguments, some of which vary over these axes."""

    def run(*leaves: Any) -> Any:
        leaves = tuple(_varied(leaf, axes) for leaf in leaves)
        marked, plain = jax.typeof(leaves[0]), jax.typeof(0)
        results = jitted(*(_mark.bind(leaf, like=plain) for leaf in leaves))
        return jax.tree.map(lambda result: _mark.bind(result, like=marked), results)

    # A gradient keeps only the arguments: JAX would take any array from inside to be replicated.
    return jax.jit(jax.checkpoint(run))


def evaluate_unmarked(jaxpr: Any, *values: Any) -> list[Any]:
    """`evaluate`, for a function that may have captured an array which has since lost its mark."""
    pairs = zip(jaxpr.invars, values, strict=True)
    if not any(varying_axes(v.aval) and not varying_axes(jax.typeof(a)) for v, a in pairs):
        return evaluate(jaxpr, *values)

    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        return operands if equation.primitive.name == "pvary" else plainly(equation, operands)

    return interpret(ClosedJaxpr(jaxpr, []), list(values), rule)
