"""A traced function run again, one operation at a time, with some operations exchanged."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jaxtyping import Array, Float

from jaxkern.core.arrays import abstract
from jaxkern.runtime.weak import flatten_weakly

Rule: TypeAlias = Callable[[Any, list[Any]], list[Any]]
"""Takes an equation of a jaxpr and its operands, and returns its results."""


def opened(closed: Any) -> Any:
    """The jaxpr without its constants, which may be tracers. They become its first arguments."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def evaluate(jaxpr: Any, *values: Any) -> list[Any]:
    """The results of an opened jaxpr, given its constants and then its arguments."""
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, []))(*values)


def inner_equations(equation: Any) -> Iterator[Any]:
    """Those in the calls, loops and branches that an equation holds, at any depth."""
    for value in equation.params.values():
        for inner in value if isinstance(value, tuple) else [value]:
            for found in getattr(inner, "eqns", ()):
                yield found
                yield from inner_equations(found)


def carry_of(scan: Any) -> tuple[int, int]:
    """Where the carry begins and ends among the operands of a scan."""

    def count_whole(outside: Any, inside: Any) -> int:
        return sum(atom.aval.ndim == kind.ndim for atom, kind in zip(outside, inside, strict=True))

    # The operands are constants, the carry and what is sliced; only the last lose an axis inside.
    body = scan.params["jaxpr"]
    last = count_whole(scan.invars, body.in_avals)
    return last - count_whole(scan.outvars, body.out_avals), last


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


# Whether a function's value is linear. Its derivative cannot tell: that of a step is zero.


def is_linear(function: Callable[[Array], Any], x: Array) -> bool:
    """Whether every operation between x and the result is linear, up to a constant term."""
    return _OTHER not in _kinds(jax.make_jaxpr(function)(x), [_LINEAR])


_CONSTANT, _LINEAR, _OTHER = range(3)
CALLS = {"jit", "pjit", "checkpoint", "remat2"}


def _kinds(closed: Any, given: list[int]) -> list[int]:
    """How each result of a jaxpr depends on x, given how its arguments do."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atoms: Any) -> list[int]:
        return [_CONSTANT if isinstance(a, Literal) else known.get(a, _CONSTANT) for a in atoms]

    for equation in jaxpr.eqns:
        operands, name = read(equation.invars), equation.primitive.name
        kind = max(operands, default=_CONSTANT)
        if kind != _CONSTANT and name in CALLS:
            results = _kinds(equation.params["jaxpr"], operands)
        elif kind != _CONSTANT and name == "scan":
            results = _kinds_after_loop(equation, operands)
        else:
            if kind == _LINEAR and not _transposes(equation, [k == _LINEAR for k in operands]):
                kind = _OTHER
            results = [kind] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _kinds_after_loop(equation: Any, operands: list[int]) -> list[int]:
    first, last = carry_of(equation)
    results = _kinds(equation.params["jaxpr"], operands)
    later = [*operands[:first], *map(max, operands[first:last], results), *operands[last:]]
    return results if later == operands else _kinds_after_loop(equation, later)


def _transposes(equation: Any, moves: list[bool]) -> bool:
    """Whether it is linear in the operands that move: JAX can transpose no other operation."""

    def has_floats(atoms: Any) -> bool:
        return any(jax.dtypes.issubdtype(atom.aval.dtype, np.inexact) for atom in atoms)

    # JAX passes over a comparison or a cast to integers, and trusts a user's derivative rule.
    for step in (equation, *inner_equations(equation)):
        has_rule = step.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        if has_rule or has_floats(step.invars) and not has_floats(step.outvars):
            return False

    def transposed(operands: list[Array]) -> Any:
        def run(moving: dict[int, Array]) -> list[Array]:
            return plainly(equation, [moving.get(i, held) for i, held in enumerate(operands)])

        moving = {i: operand for i, operand in enumerate(operands) if moves[i]}
        return jax.linear_transpose(run, moving)(run(moving))

    try:
        jax.eval_shape(transposed, [abstract(atom.aval) for atom in equation.invars])
    except Exception:  # each operation has its own way to refuse
        return False
    return True


def as_pytree(function: Callable[..., Any]) -> Any:
    """A callable that a program can take as an argument."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def is_affine(function: Callable[[Array], Array], x: Float[Array, " n"]) -> bool:
    """`is_linear` for a callable pytree, which is traced once for each shape."""
    leaves, structure, _ = flatten_weakly((as_pytree(function), x))
    return _is_affine(structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(maxsize=128)
def _is_affine(structure: Any, types: tuple) -> bool:
    closed = jax.make_jaxpr(lambda f, x: f(x))(*structure.unflatten(map(abstract, types)))
    return _OTHER not in _kinds(closed, [_CONSTANT] * (len(types) - 1) + [_LINEAR])
