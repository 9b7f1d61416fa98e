"""Derivatives of a solution by the implicit function theorem, in forward and reverse mode."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import is_traced, namespace
from jaxkern.core.errors import unless
from jaxkern.runtime import status
from jaxkern.runtime.loops import int32, select
from jaxkern.runtime.status import Report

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


def _probes(x: Array, start: Array, k: int) -> Float[Array, "4*q n"]:
    """x with each free unknown in turn further out, halfway back, at its start, and at zero."""
    xp, now, then = namespace(x), x[k:], start[k:]
    further = now + xp.sign(now - then) * xp.maximum(abs(now), abs(now - then))
    values = xp.stack([further, (now + then) / 2, then, 0 * now])
    is_moved = np.arange(len(x)) == np.arange(k, len(x))[:, None]
    return xp.where(is_moved, values[..., None], x).reshape(-1, len(x))


def unless_ran_away(
    report: Report, values: Callable[[Array], Array], x: Array, start: Array, k: int
) -> Report:
    """The report, unless it claims convergence on a plateau that a free unknown has run out onto.

    There the problem's `values` stay the same far to either side, yet the unknown does matter
    elsewhere. One that never matters is only unidentified.

    Args:
        report: How the search ended.
        values: The residuals, the constraints or the objective.
        x: Where it ended. The unknowns from number k on are free.
        start: Where it began.
        k: The number of penalised unknowns, which cannot run away.
    """
    if k == len(x):
        return report
    xp, eps = namespace(x), np.finfo(x.dtype).eps
    points = xp.concatenate([xp.stack([x, start]), _probes(x, start, k)])
    found: Any = jax.vmap(values)(points) if xp is jnp else np.stack(list(map(values, points)))
    here, first, probed = xp.split(found.reshape(len(points), -1), [1, 2])
    same = (abs(probed - here) <= 100 * eps * (abs(here) + abs(first))).all(axis=1)
    further, halfway, at_start, at_zero = same.reshape(4, -1)
    lost = report.converged & (further & halfway & (x != start)[k:] & ~(at_start & at_zero)).any()
    return Report(
        report.residual, report.steps, select(lost, int32(status.RAN_AWAY), report.status)
    )
