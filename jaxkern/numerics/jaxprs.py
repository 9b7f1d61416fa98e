"""A traced function run again, one operation at a time, with some operations exchanged."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jax.extend.core import ClosedJaxpr, Literal

Rule: TypeAlias = Callable[[Any, list[Any]], list[Any]]
"""Takes an equation of a jaxpr and its operands, and returns its results."""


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
