"""Pairs a ≥ 0, b ≥ 0, a·b = 0, by an exact penalty (Anitescu 2005).

No point that meets such a pair has independent active constraints, so Newton's method cannot be
given them as they are. The inequalities stay, and ρ·Σab joins the objective. That problem is
regular, and convex where the pairs are the optimality conditions of a convex one, as most are.
Past a finite ρ its solution, derivatives and other multipliers are those sought, so ρ is raised in
stages from zero. Collocation may leave no such ρ: the pairs of an equation of high index can be
met only by a solution that chatters from point to point. So the stages end once a·b is within
tolerance and another stage gains little.

The problem's last 2p inequalities are a and then b.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained import sqp
from jaxkern.constrained.problem import Point, Problem
from jaxkern.constrained.qp import length, violation
from jaxkern.core.arrays import namespace, to_host
from jaxkern.runtime import status
from jaxkern.runtime.loops import int32, repeat_while, select
from jaxkern.runtime.programs import applied
from jaxkern.runtime.status import Report

_GROWTH, _STAGES = 100, 8


def _sides(c: Float[Array, " m"], p: int) -> Float[Array, "2 p"]:
    return c[len(c) - 2 * p :].reshape(2, p)


class _Penalised(eqx.Module):
    """The problem's values, with ρ·Σab in its loss."""

    problem: Problem
    rho: Float[Array, ""]
    p: int = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        c, loss = self.problem.split(self.problem.values(x))
        a, b = _sides(c, self.p)
        return jnp.append(c, loss + self.rho * (a @ b))


def penalised(problem: Problem, rho: Float[Array, ""], p: int) -> Problem:
    """The ordinary problem of one stage."""
    penalty = rho**0 if problem.penalty is None else problem.penalty
    return Problem(_Penalised(problem, rho, p), penalty, problem.sizes, problem.affine)


def misses(c: Float[Array, " m"], e: int, p: int) -> Float[Array, " m-p"]:
    """By how much each equality, inequality and pair fails to hold."""
    ordinary = violation(c[: len(c) - 2 * p], e)
    return abs(namespace(c).append(ordinary, _sides(c, p).min(axis=0)))


class _Stage(NamedTuple):
    """The best point so far with its ρ, and what the next stage needs."""

    rho: Array
    point: Point
    report: Report
    next_rho: Array
    reach: Array  # the most that the unknowns' size counts for, so that a huge norm excuses no miss
    number: Array


def _judged(last: _Stage, point: Point, found: Report, e: int, p: int, limits: tuple) -> _Stage:
    """Keep the better point, and end the search or raise ρ."""
    xp, (tol, max_steps), rho = namespace(point.x), limits, last.next_rho
    distances = _sides(point.c / point.rows, p)
    size = xp.maximum(length(point.x / point.columns), distances.min(axis=0).max())
    size = select(size == 0, size + 1, xp.minimum(size, last.reach))
    shares = xp.minimum(distances / size, 1)
    residual = xp.maximum(found.residual, shares.prod(axis=0).max())

    miss, last_miss = (misses(each.c, e, p).max() for each in (point, last.point))
    within, was_within, is_first = residual <= tol, last.report.residual <= tol, last.number == 0
    worse = select(within == was_within, ~(miss <= last_miss), was_within) & ~is_first
    trouble = status.first(
        (found.status == status.NON_FINITE, status.NON_FINITE),
        (found.status == status.RAN_AWAY, status.RAN_AWAY),
        (is_first & (found.status == status.INFEASIBLE), status.INFEASIBLE),
        (found.steps >= max_steps, status.OUT_OF_STEPS),
        (last.number == _STAGES, status.INFEASIBLE),
        otherwise=status.RUNNING,
    )
    goes_on = (shares.min(axis=0).max() > tol) & (miss < last_miss / 10)
    is_done = (within & found.converged | was_within) & ~(goes_on & (trouble == status.RUNNING))
    outcome = select(is_done, int32(status.CONVERGED), trouble)

    # The first ρ makes the penalty ten times the objective.
    first_rho = 10 * point.unit * size**2 / abs(_sides(point.c, p).prod(axis=0)).sum()
    next_rho, reach = select(is_first, (first_rho, 10 * size), (_GROWTH * rho, last.reach))
    old = last.rho, last.point, last.report.residual
    rho, point, residual = select(worse, old, (rho, point, residual))
    report = Report(residual, found.steps, outcome)
    return _Stage(rho, point, report, next_rho, reach, last.number + 1)


def solve(
    problem: Problem,
    p: int,
    start: Array,
    tol: Any,
    max_steps: Any,
    watch: Callable[[Any], None] | None = None,
) -> tuple[Float[Array, ""], Point, Report]:
    """ρ, and the solution under it or else the least violated point."""

    def stage(last: _Stage) -> _Stage:
        ordinary, taken = penalised(problem, last.next_rho, p), last.report.steps
        found = sqp.solve(ordinary, last.point.x, tol, max_steps, taken=taken, watch=watch)
        return _judged(last, *found, problem.sizes.equalities, p, (tol, max_steps))

    zero, infinity = start.dtype.type(0), start.dtype.type(np.inf)
    c, _ = problem.split(to_host(applied(problem.values, start)))
    point = sqp.blank_point(problem, start, c)
    report = Report(infinity, int32(0), int32(status.RUNNING))
    first = _Stage(zero, point, report, next_rho=zero, reach=infinity, number=int32(0))
    end = repeat_while(lambda last: last.report.status == status.RUNNING, stage, first)
    return end.rho, end.point, end.report
