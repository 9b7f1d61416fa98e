"""A local solution by a sequence of quadratic programs, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained.dense import Dense, solve_affine
from jaxkern.constrained.problem import (
    Constraints,
    Method,
    Point,
    Problem,
    is_finite,
    objective,
    optimality,
    worst,
)
from jaxkern.constrained.qp import length
from jaxkern.constrained.step import Search, allowance, step
from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import replace
from jaxkern.core.precision import default_tolerance
from jaxkern.optimise import implicit, newton
from jaxkern.optimise.implicit import unless_ran_away
from jaxkern.runtime import status
from jaxkern.runtime.hoisting import hoisted
from jaxkern.runtime.loops import branch, int32, repeat_while, select
from jaxkern.runtime.status import Report

_RESTARTS = 3
_CRAWL = 25  # steps without headway, after which the search has stalled
_NEAR = 0.01  # a residual


def _score(c: Array, residual: Array, e: int) -> Float[Array, ""]:
    """Points near a solution come first, by their residuals. The others rank by violation."""
    return select(residual < _NEAR, residual - 1, worst(c, e))


def _look(
    problem: Problem, values: Constraints, expand: Callable[..., Any], tol: Any, search: Search
) -> newton.Look:
    """Judge the search's point, and say how to leave it."""
    x, multipliers, xp = search.x, search.multipliers, namespace(search.x)
    local, e = expand(x, multipliers), problem.sizes.equalities
    rows, columns, unit = local.scales.rows, local.scales.columns, local.goal.unit
    reach, infeasibility, imbalance = optimality(problem, x, multipliers, local)
    unexcused = worst((local.c + search.nugget * search.rows**2 / unit * multipliers) / reach, e)
    unexcused = select(infeasibility <= allowance(problem, tol), unexcused, infeasibility)
    imbalance = select(search.decrement < imbalance, search.decrement, imbalance)
    residual = xp.maximum(unexcused, imbalance)

    def retreat() -> Search:
        halfway = Search.at((x + search.anchor) / 2, len(multipliers), problem)
        return halfway._replace(anchor=search.anchor, idle=search.idle + 1)

    def figures() -> dict[str, Array]:
        return {"violation": worst(local.c, e), "objective": objective(problem, x, local)}

    coarse = default_tolerance(x.dtype) ** 0.5
    finite, stuck = is_finite(local), search.idle >= newton.PATIENCE
    trouble = status.first(
        (~finite & (stuck | (x == search.anchor).all()), status.NON_FINITE),
        (stuck & (infeasibility > xp.maximum(tol, coarse)), status.INFEASIBLE),
        (stuck | (search.slow >= _CRAWL), status.STALLED),
        otherwise=status.RUNNING,
    )
    scales = rows, columns, unit
    point = Point(x, multipliers, local.c, search.active, *scales, search.saddle, search.nugget)
    newton_step = functools.partial(step, problem, values, tol, search, local, reach)
    advance = functools.partial(branch, finite, newton_step, retreat)
    # Under a nugget the steps converge slowly, and add nothing that the kernel can resolve.
    final, score = (residual <= coarse * tol) | (search.nugget > 0), _score(local.c, residual, e)
    return newton.Look(point, residual, residual <= tol, final, trouble, advance, score, figures)


def _nudged(point: Point, report: Report, restarts: Array, k: int) -> Float[Array, " n"]:
    """A new start: near a saddle point, and further each time from an infeasible one."""
    xp, x = namespace(point.x), point.x
    nudges = np.random.default_rng(1).normal(0, len(x) ** -0.5, (_RESTARTS, len(x)))
    reach = select(report.converged, 0.1, 1 + 2 * restarts.astype(x.dtype) ** 2)
    nudge = xp.asarray(nudges, x.dtype)[restarts]
    return x + reach * xp.maximum(length(x[:k]), 1) * point.columns * nudge


def _blank_point(problem: Problem, x: Float[Array, " n"], c: Float[Array, " m"]) -> Point:
    """A point for a loop to start from."""
    s = Search.at(x, len(c), problem)
    return Point(x, s.multipliers, c, s.active, s.rows, x, s.penalty, s.saddle, s.nugget)


def solve(
    problem: Problem,
    start: Float[Array, " n"],
    tol: Array | float,
    max_steps: Array | int,
    *,
    method: Method = Dense(),
    watch: Callable[..., None] | None = None,
) -> tuple[Point, Report]:
    """Find a local solution from `start`, or else the best point. The options are `iterate`'s.

    A start at zero is often a point of symmetry, which Newton's steps never leave. So a search that
    ends on a saddle point, or infeasible, begins again from nearby.
    """
    if problem.affine and problem.penalty is None and isinstance(method, Dense):
        return solve_affine(problem, start, tol)
    (k, e), values = problem.sizes, method.evaluator(problem)
    look = functools.partial(_look, problem, values, method.expander(problem), tol)

    def unfinished(state: tuple[Point, Report, Array]) -> Array:
        point, report, restarts = state
        lost = (report.status == status.INFEASIBLE) & (not problem.affine)
        doubtful = select(report.converged, point.saddle, lost)
        return (restarts < 0) | doubtful & (restarts < _RESTARTS) & (report.steps < max_steps)

    def search(state: tuple[Point, Report, Array]) -> tuple[Point, Report, Array]:
        old, before, restarts = state
        x = branch(restarts < 0, lambda: start, lambda: _nudged(old, before, restarts, k))
        first = Search.at(x, len(old.c), problem)
        new, report = newton.iterate(
            look, first, old, max_steps, taken=before.steps + 1, watch=watch
        )
        better = _score(new.c, report.residual, e) <= _score(old.c, before.residual, e)
        keep = (before.status == status.INFEASIBLE) & ~report.converged & ~better
        point, residual = select(keep, (old, before.residual), (new, report.residual))
        outcome = select(keep & (report.status == status.NON_FINITE), before.status, report.status)
        return point, Report(residual, report.steps, outcome), restarts + 1

    point, none = _blank_point(problem, start, problem.split(values(start))[0]), int32(-1)
    first: Any = point, Report(point.unit, none, none), none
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
        c, _ = problem.split(values)
        c += self.point.nugget * self.point.rows**2 / self.point.unit * multipliers
        return problem.ridge * self.gradient(x) - force, jnp.where(active, c, 0)

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, _), rows, columns, unit = point, self.point.rows, self.point.columns, self.point.unit
        n, active = len(x), self.point.active
        quick = replace(self, problem=replace(self.problem, values=hoisted(self.problem.values, x)))
        change_of = jax.linearize(quick.conditions, point)[1]

        def unscaled(v: Array) -> tuple[Array, Array]:
            return columns * v[:n], -v[n:] * unit / rows

        def scaled(change: tuple[Array, Array]) -> Array:
            return jnp.append(columns * change[0] / unit, change[1] / rows)

        def multiply(v: Array) -> Array:
            return scaled(change_of(unscaled(v))) - jnp.append(0 * v[:n], ~active * v[n:])

        inverse = self.method.inverse(implicit.constant(quick.problem), self.point)
        found = jax.lax.custom_linear_solve(multiply, scaled(right), inverse, symmetric=True)
        return unscaled(found)
