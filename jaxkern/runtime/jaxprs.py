"""A traced function run again, one operation at a time, with some operations exchanged."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jax.interpreters.partial_eval import convert_constvars_jaxpr
from jaxtyping import Array, Float

from jaxkern.core.arrays import abstract

Rule: TypeAlias = Callable[[Any, list[Any]], list[Any]]
"""Takes an equation of a jaxpr and its operands, and returns its results."""


def opened(closed: Any) -> Any:
    """The jaxpr without its constants, which may be tracers. They become its first arguments."""
    return convert_constvars_jaxpr(closed.jaxpr)


def evaluate(jaxpr: Any, *values: Any) -> list[Any]:
    """The results of an opened jaxpr, given its constants and then its arguments."""
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, []))(*values)


def plainly(equation: Any, operands: list[Any]) -> list[Any]:
    """The rule that exchanges nothing."""
    found = equation.primitive.get_bind_params(equation.params)
    functions, params = found if isinstance(found, tuple) else ((), found)  # by JAX's version
    results = equation.primitive.bind(*functions, *operands, **params)
    return results if equation.primitive.multiple_results else [results]


def interpret(closed: ClosedJaxpr, args: list[Any], rule: Rule) -> list[Any]:
    """The jaxpr's results, by this rule. Jitted calls are opened, and loops are not."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive.name == "jit":
            results = interpret(equation.params["jaxpr"], operands, rule)
        else:
            results = rule(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


# Whether a function is affine, so that one Newton step is exact.


def as_pytree(function: Callable[..., Any]) -> Any:
    """A callable that a program can take as an argument."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def is_affine(function: Callable[[Array], Array], x: Float[Array, " n"]) -> bool:
    """Whether the trace of `function` proves that its derivative does not depend on the point."""
    leaves, structure = jax.tree.flatten((as_pytree(function), x))
    return _is_affine(structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(maxsize=128)
def _is_affine(structure: Any, types: tuple) -> bool:
    depends = []

    @jax.custom_batching.custom_vmap
    def watch(tangent: Array) -> Array:
        return tangent

    @watch.def_vmap
    def _(axis_size: int, batched: list[bool], tangent: Array) -> tuple[Array, Any]:
        depends.extend(jax.tree.leaves(batched))
        return tangent, batched[0]

    def derivatives(function: Any, points: Array, direction: Array) -> Array:
        return jax.vmap(lambda point: watch(jax.jvp(function, (point,), (direction,))[1]))(points)

    function, x = structure.unflatten(map(abstract, types))
    jax.eval_shape(derivatives, function, jax.ShapeDtypeStruct((2, *x.shape), x.dtype), x)
    return not any(depends)
