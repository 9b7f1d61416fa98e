"""A local solution of a `Problem` by a sequence of quadratic programs, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import branch, int32, namespace, repeat_while, select
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import applied, for_loop
from jaxkern.numerics.hoisting import hoisted
from jaxkern.numerics.optimise import implicit, newton
from jaxkern.numerics.optimise.constrained.dense import Dense, solve_affine
from jaxkern.numerics.optimise.constrained.linearisation import Constraints
from jaxkern.numerics.optimise.constrained.optimality import is_finite, optimality
from jaxkern.numerics.optimise.constrained.problem import Method, Point, Problem
from jaxkern.numerics.optimise.constrained.qp import length, violation
from jaxkern.numerics.optimise.constrained.sqp_step import Search, step
from jaxkern.numerics.optimise.runaway import unless_ran_away
from jaxkern.numerics.precision import default_tolerance
from jaxkern.numerics.status import Report

_RESTARTS = 3
_NEAR = 0.01  # a residual


def _score(c: Array, residual: Array, e: int) -> Float[Array, ""]:
    """Points near a solution come first, by their residuals. The others rank by violation."""
    return select(residual < _NEAR, residual - 1, abs(violation(c, e)).max())


def _look(
    problem: Problem, values: Constraints, expand: Callable[..., Any], tol: Any, search: Search
) -> newton.Look:
    """Judge the search's point, and say how to leave it."""
    x, multipliers, xp = search.x, search.multipliers, namespace(search.x)
    local = expand(x, multipliers)
    infeasibility, residual = optimality(problem, x, multipliers, local)

    def retreat() -> Search:
        halfway = Search.at((x + search.anchor) / 2, len(multipliers), problem.sizes)
        return halfway._replace(anchor=search.anchor, idle=search.idle + 1)

    coarse = default_tolerance(x.dtype) ** 0.5
    finite, stuck = is_finite(local), search.idle >= newton.PATIENCE
    trouble = status.first(
        (~finite & (stuck | (x == search.anchor).all()), status.NON_FINITE),
        (stuck & (infeasibility > xp.maximum(tol, coarse)), status.INFEASIBLE),
        (stuck, status.STALLED),
        otherwise=status.RUNNING,
    )
    (rows, columns), unit = local.scales[:2], local.goal.unit
    point = Point(x, multipliers, local.c, search.active, rows, columns, unit, search.saddle)
    newton_step = functools.partial(step, problem, values, search, local)
    advance = functools.partial(branch, finite, newton_step, retreat)
    score = _score(local.c, residual, problem.sizes.equalities)
    final = residual <= coarse * tol
    return newton.Look(point, residual, residual <= tol, final, trouble, advance, score)


def _nudged(point: Point, report: Report, restarts: Array, k: int) -> Float[Array, " n"]:
    """A new start: near a saddle point, and further each time from an infeasible one."""
    xp, x = namespace(point.x), point.x
    nudges = xp.asarray(
        np.random.default_rng(1).normal(0, len(x) ** -0.5, (_RESTARTS, len(x))), x.dtype
    )
    reach = select(report.converged, 0.1, 1 + 2 * restarts.astype(x.dtype) ** 2)
    return x + reach * xp.maximum(length(x[:k]), 1) * point.columns * nudges[restarts]


def blank_point(problem: Problem, x: Float[Array, " n"], c: Float[Array, " m"]) -> Point:
    """A point for a loop to start from."""
    blank = Search.at(x, len(c), problem.sizes)
    return Point(x, blank.multipliers, c, blank.active, blank.rows, x, blank.penalty, blank.saddle)


def solve(
    problem: Problem,
    start: Float[Array, " n"],
    tol: Array | float,
    max_steps: Array | int,
    *,
    method: Method = Dense(),
    taken: Any = 0,
    watch: Callable[[Any], None] | None = None,
) -> tuple[Point, Report]:
    """Find a local solution from `start`, or else the best point. The options are `iterate`'s.

    A start at zero is often a point of symmetry, which Newton's steps never leave. So a search that
    ends on a saddle point, or infeasible, begins again from nearby.
    """
    if problem.affine and problem.penalty is None and isinstance(method, Dense):
        point, report = solve_affine(problem, start, tol)
        return point, Report(report.residual, report.steps + taken, report.status)
    (k, e), values = problem.sizes, for_loop(applied, problem.values)
    look = functools.partial(_look, problem, values, method.expander(problem), tol)

    def unfinished(state: tuple[Point, Report, Array]) -> Array:
        point, report, restarts = state
        lost = (report.status == status.INFEASIBLE) & (not problem.affine)
        doubtful = select(report.converged, point.saddle, lost)
        return (restarts < 0) | doubtful & (restarts < _RESTARTS) & (report.steps < max_steps)

    def search(state: tuple[Point, Report, Array]) -> tuple[Point, Report, Array]:
        old, before, restarts = state
        x = branch(restarts < 0, lambda: start, lambda: _nudged(old, before, restarts, k))
        first = Search.at(x, len(old.c), problem.sizes)
        new, report = newton.iterate(
            look, first, old, max_steps, taken=before.steps + 1, watch=watch
        )
        better = _score(new.c, report.residual, e) <= _score(old.c, before.residual, e)
        keep = (before.status == status.INFEASIBLE) & ~report.converged & ~better
        point, residual = select(keep, (old, before.residual), (new, report.residual))
        outcome = select(keep & (report.status == status.NON_FINITE), before.status, report.status)
        return point, Report(residual, report.steps, outcome), restarts + 1

    point, none = blank_point(problem, start, problem.split(values(start))[0]), int32(-1)
    first: Any = point, Report(point.unit, none + taken, none), none
    point, report, _ = repeat_while(unfinished, search, first)
    return point, report if problem.linear else unless_ran_away(report, values, point.x, start, k)


class ConstrainedOptimum(implicit.Optimum):
    """The conditions on (x, λ), in which the active inequalities count as equalities.

    Attributes:
        gradient: The gradient of half the squared norm, whose parameters may move it away from
            ½‖x[:k]‖².
    """

    gradient: Callable[[Array], Array]
    problem: Problem
    point: Point
    method: Method = eqx.field(static=True)

    def conditions(self, point: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, multipliers), problem, active = point, self.problem, self.point.active
        values, pullback = jax.vjp(problem.values, x)
        force = pullback(problem.weights(jnp.where(active, multipliers, 0)))[0]
        penalty = 1 if problem.penalty is None else problem.penalty
        return penalty * self.gradient(x) - force, jnp.where(active, problem.split(values)[0], 0)

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (_, _, _, active, rows, columns, unit, _), n = self.point, len(point[0])
        quick = eqx.tree_at(
            lambda o: o.problem.values, self, hoisted(self.problem.values, point[0])
        )
        change_of = jax.linearize(quick.conditions, point)[1]

        def unscaled(v: Array) -> tuple[Array, Array]:
            return columns * v[:n], -v[n:] * unit / rows

        def scaled(change: tuple[Array, Array]) -> Array:
            return jnp.append(columns * change[0] / unit, change[1] / rows)

        def multiply(v: Array) -> Array:
            return scaled(change_of(unscaled(v))) - jnp.append(0 * v[:n], ~active * v[n:])

        inverse = self.method.inverse(implicit.constant(quick.problem), self.point)
        return unscaled(
            jax.lax.custom_linear_solve(multiply, scaled(right), inverse, symmetric=True)
        )
