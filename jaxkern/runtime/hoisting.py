"""A function of x in two stages: all that does not depend on x, once, and then the rest.

A user's constraints evaluate kernels at fixed points, and a solver calls them many times. JAX's
own partial evaluation would drop custom derivative rules, and repeat what is checkpointed.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array

from jaxkern.core.arrays import abstract
from jaxkern.runtime.jaxprs import CALLS, carry_of, evaluate, opened, plainly
from jaxkern.runtime.memory import memory_limit
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import take

_SHARE = 1 / 32  # of memory: the most that one loop over tiles may keep
_FEW = 4  # rounds, up to which a loop is written out

_Rest = Callable[[list[Any]], list[Any]]


class Hoisted(eqx.Module):
    """What is left of a function, with the arrays that were computed for it."""

    jaxpr: Any = eqx.field(static=True)
    results: Any = eqx.field(static=True)
    known: list[Array]

    def __call__(self, *args: Array) -> Any:
        return self.results.unflatten(evaluate(self.jaxpr, *self.known, *args))


def _closed(rest: Callable[..., Any], *types: Any) -> Hoisted:
    closed, shapes = jax.make_jaxpr(rest, return_shape=True)(*map(abstract, types))
    return Hoisted(opened(closed), jax.tree.structure(shapes), list(closed.consts))


def _staged(closed: Any, args: list[Any]) -> tuple[list[Any], _Rest]:
    """Run what the known arguments allow. Unknown ones are None, and so are unknown results."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    later: list[tuple[Any, _Rest]] = []

    def read(values: dict, atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        results, rest = _equation(equation, read(known, equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
        later += [(equation, rest)] if rest else []

    def finish(args: list[Any]) -> list[Any]:
        values = known | dict(zip(jaxpr.invars, args, strict=True))
        for equation, rest in later:
            values.update(zip(equation.outvars, rest(read(values, equation.invars)), strict=True))
        return read(values, jaxpr.outvars)

    return read(known, jaxpr.outvars), finish


def _equation(equation: Any, operands: list[Any]) -> tuple[list[Any], _Rest | None]:
    if all(operand is not None for operand in operands):
        return plainly(equation, operands), None
    if equation.primitive.name in CALLS:
        return _staged(equation.params["jaxpr"], operands)
    if equation.primitive.name == "triangular_solve" and operands[0] is not None:
        flipped = operands[0].mT  # in LAPACK's order, so that no call copies the factor
        return [None], lambda operands: plainly(equation, [flipped.mT, operands[1]])
    rest = _scan(equation, operands) if equation.primitive.name == "scan" else None
    return [None] * len(equation.outvars), rest or (lambda operands: plainly(equation, operands))


def _scan(equation: Any, operands: list[Any]) -> _Rest | None:
    """One loop that keeps what each round knows, and one that uses it; None if that is too much."""
    body, length, reverse = (equation.params[name] for name in ("jaxpr", "length", "reverse"))
    first, last = carry_of(equation)
    carried = last - first
    unknown = [i for i, operand in enumerate(operands) if operand is None or first <= i < last]
    if all(operand is None for operand in operands[last:]):
        return None

    def prepare(_: None, slices: list[Any]) -> tuple[None, Hoisted]:
        given = [*operands[:first], *[None] * carried, *slices]
        finish = _staged(body, given)[1]

        def rest(*args: Any) -> list[Any]:
            supplied = iter(args)
            return finish([next(supplied) if value is None else value for value in given])

        return None, _closed(rest, *(body.in_avals[i] for i in unknown))

    rounds = jax.lax.scan(prepare, None, operands[last:], length)[1]
    if sum(leaf.size * leaf.dtype.itemsize for leaf in rounds.known) > _SHARE * memory_limit():
        return None

    # A loop copies each round's arrays out at every call, and under `vjp` its sums too.
    apart = [take(rounds, i) for i in range(length)] if length <= _FEW and not reverse else []

    def rest(operands: list[Any]) -> list[Any]:
        def use(carry: list[Any], this: tuple[Hoisted, list[Any]]) -> tuple[list[Any], list[Any]]:
            results = this[0](*(operands[i] for i in unknown if i < first), *carry, *this[1])
            return results[:carried], results[carried:]

        carry, slices = operands[first:last], [operands[i] for i in unknown if i >= last]
        if not apart:
            carry, stacked = jax.lax.scan(use, carry, (rounds, slices), length, reverse)
            return [*carry, *stacked]
        outputs = []
        for i, one in enumerate(apart):
            carry, output = use(carry, (one, take(slices, i)))
            outputs.append(output)
        return [*carry, *map(jnp.stack, zip(*outputs, strict=True))]

    return rest


@program(mend="Use fewer centres or constraints.")
def hoisted(function: Callable[[Array], Any], x: Array) -> Hoisted:
    """A callable pytree, for many calls on arrays like x."""
    whole = _closed(lambda x: function(x), x)
    if not whole.jaxpr.effects:  # whose order matters
        # The function has been traced, so an error here means a jaxpr of a form that is new to us.
        with contextlib.suppress(Exception):
            finish = _staged(whole.jaxpr, [*whole.known, None])[1]
            return _closed(lambda x: whole.results.unflatten(finish([*whole.known, x])), x)
    return whole
