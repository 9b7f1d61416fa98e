"""Derivatives of a solution by the implicit function theorem, in forward and reverse mode."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxkern.errors import is_traced
from jaxkern.numerics.poison import unless

T = TypeVar("T")


class Optimum(eqx.Module):
    """The conditions F(point) = 0 of a solved problem, whose parameters are the leaves."""

    def conditions(self, point: Any) -> Any:
        """F, which is zero at the solution."""
        raise NotImplementedError

    def solve(self, point: Any, right: Any) -> Any:
        """(∂F/∂point)⁻¹ `right`, by operations that are linear in `right`."""
        raise NotImplementedError


def constant(tree: T) -> T:
    """The same pytree, hidden from differentiation."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def differentiable(optimum: Optimum, point: T, converged: Bool[Array, ""]) -> T:
    """`point`, with the derivative that keeps the conditions at zero; NaN unless `converged`."""
    return _differentiable(optimum, point, converged) if is_traced(point) else point


@eqx.filter_custom_jvp
def _differentiable(optimum: Optimum, point: T, converged: Bool[Array, ""]) -> T:
    return point


@_differentiable.def_jvp
def _differentiable_jvp(primals: Any, tangents: Any) -> Any:
    optimum, _, converged = primals
    point = _differentiable(*primals)
    with jax.default_matmul_precision("highest"):
        _, change = eqx.filter_jvp(lambda o: o.conditions(point), (optimum,), (tangents[0],))
        change = jax.tree.map(lambda x, dx: jnp.zeros_like(x) if dx is None else dx, point, change)
        step = optimum.solve(point, change)
    return point, unless(~converged, jax.tree.map(jnp.negative, step))


@eqx.filter_custom_jvp
def best_choice(problem: Any, *, solve: Callable[[Any], T]) -> T:
    """`solve(problem)`, for use in an objective that it maximises, and nowhere else.

    By the envelope theorem, the objective's gradient need not follow it. Higher derivatives do.
    """
    return solve(problem)


@best_choice.def_jvp
def _best_choice_jvp(primals: Any, tangents: Any, *, solve: Callable[[Any], T]) -> Any:
    found = solve(*primals)
    return found, jax.tree.map(lambda _: None, found)
