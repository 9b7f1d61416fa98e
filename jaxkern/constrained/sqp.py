"""A local solution by a sequence of quadratic programs, and its derivative.

Each step solves the Newton model of the problem with soft constraints, which has a solution even
where their linearisations contradict each other. The constraints harden as their violation falls,
so that convergence is fast in the end. The step follows an arc that bends with the constraints, and
is cut until an exact penalty function falls. A cut damps the next step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.constrained.dense import Dense, solve_affine
from jaxkern.constrained.problem import (
    Constraints,
    Local,
    Method,
    Plan,
    Point,
    Problem,
    Sizes,
    is_finite,
    optimality,
)
from jaxkern.constrained.qp import length, violation
from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import replace
from jaxkern.core.precision import default_tolerance
from jaxkern.optimise import implicit, newton
from jaxkern.optimise.implicit import unless_ran_away
from jaxkern.optimise.line_search import Attempt, backtrack
from jaxkern.runtime import status
from jaxkern.runtime.hoisting import hoisted
from jaxkern.runtime.loops import FALSE, branch, int32, repeat_while, select
from jaxkern.runtime.programs import applied, for_loop
from jaxkern.runtime.status import Report

_SOFTEST = 0.1
_SHORTEST = 2.0**-24
_RESTARTS = 3
_NEAR = 0.01  # a residual


class _Search(NamedTuple):
    """What one step hands to the next.

    Attributes:
        anchor: Where the last step began.
        multipliers: In the problem's own units, as are `values` and `penalty`.
        rows: The scales of the constraints in the last step.
        values: The constraints where the last step began.
        softness: The most that the next step may use.
        damping: What the next step adds to the Hessian's diagonal.
        penalty: The weight of the violation in the penalty function.
        idle: The number of steps since the last one that made progress.
        saddle: Whether the last model had negative curvature along the constraints.
    """

    x: Float[Array, " n"]
    anchor: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    values: Float[Array, " m"]
    softness: Float[Array, ""]
    damping: Float[Array, ""]
    penalty: Float[Array, ""]
    idle: Int[Array, ""]
    saddle: Bool[Array, ""]

    @classmethod
    def at(cls, x: Float[Array, " n"], m: int, sizes: Sizes) -> Self:
        """A search with no history."""
        blank: Any = np.zeros(m, x.dtype)
        active: Any = np.arange(m) < sizes.equalities
        zero = x.dtype.type(0)
        return cls(x, x, blank, active, blank, blank, zero + _SOFTEST, zero, zero, int32(0), FALSE)


class _Merit(NamedTuple):
    """The objective + penalty·‖violation‖ along a step.

    Attributes:
        roundoff: Its rounding error.
        gain: The fall in the objective that counts as progress, if the violation is below `near`.
    """

    penalty: Float[Array, ""]
    slope: Float[Array, ""]
    roundoff: Float[Array, ""]
    gain: Float[Array, ""]
    near: Float[Array, ""]


def _miss(c: Float[Array, " m"], sizes: Sizes) -> Float[Array, ""]:
    return length(violation(c, sizes.equalities))


def _step(problem: Problem, values: Constraints, search: _Search, local: Local) -> _Search:
    """Move on from `search.x`."""
    own, scales, goal, x, sizes = local.c, local.scales, local.goal, search.x, problem.sizes
    xp, eps = namespace(own), float(np.finfo(x.dtype).eps)
    # A row's scale may shrink only as fast as the violation does, so that the penalty function
    # settles when progress stops.
    progress = _miss(own / scales.rows, sizes) / _miss(search.values / scales.rows, sizes)
    rows = xp.maximum(scales.rows, xp.fmin(progress, 1) * search.rows)
    c, norm = own / rows, _norm(problem, x, local)

    def values_after(move: Array) -> tuple[Array, Array]:
        """The scaled constraints, and the growth of the scaled objective."""
        (new, loss), k = problem.split(values(x + scales.columns * move)), sizes.penalised
        return new / rows, goal.ridge * (x + move / 2)[:k] @ move[:k] + loss / goal.unit - goal.loss

    # Affine constraints that contradict each other have no solution nearby either.
    softness = _softness(search, _miss(c, sizes), norm, rows / goal.unit) * (not problem.affine)
    plan = local.plan(rows, softness, search.damping, search.active)
    merit = _merit(search, plan, local, rows, norm, sizes)
    last = _along_arc(values_after, c, plan, merit, sizes)
    t, accepted, (move, _, useful) = last.t, last.accepted, last.found

    whole, change = t == 1, t * (plan.multipliers * goal.unit / rows - search.multipliers)
    raised = xp.maximum(search.damping + plan.shift, 0.01) / xp.maximum(t, 0.01)
    damping = select(whole, search.damping / 10, select(t < 0.5, raised, search.damping))
    softness = select(whole, 10 * softness, 100 * softness)
    return _Search(
        x + scales.columns * move,
        x,
        select(accepted, search.multipliers + change, search.multipliers),
        plan.active,
        rows,
        own,
        xp.minimum(xp.maximum(softness, 1e3 * eps), _SOFTEST),
        damping * (damping >= 1e-3),
        select(accepted, merit.penalty * goal.unit, search.penalty),
        (search.idle + 1) * ~useful,
        plan.shift > 0.01 * xp.maximum(goal.ridge, eps**0.25),
    )


def _norm(problem: Problem, x: Array, local: Local) -> Float[Array, ""]:
    """The size of the unknowns that the objective sees."""
    if problem.penalty is None:
        return local.goal.force
    return length(x / local.scales.columns)


def _softness(search: _Search, miss: Array, norm: Array, units: Array) -> Float[Array, ""]:
    """A soft step leaves a violation of softness·λ: choose what share of today's that should be."""
    xp = namespace(units)
    share = select(search.damping > 0, 0.3, xp.fmin(0.01, miss / norm))
    return xp.fmin(share * miss / length(search.multipliers * units), search.softness)


def _merit(
    search: _Search, plan: Plan, local: Local, rows: Array, norm: Array, sizes: Sizes
) -> _Merit:
    """The step minimises the model of the penalty function whose weight is ‖λ‖, so that one falls.

    A larger weight is safe only if the step lessens the violation.
    """
    xp, c, force = namespace(plan.d), local.c / rows, plan.force
    scales, goal = local.scales, local.goal
    gain, last = _miss(c, sizes) - _miss(c + plan.slopes, sizes), search.penalty / goal.unit
    penalty = select(gain > 0, xp.sqrt(2 * force * xp.maximum(2 * force, last)), force)
    # Near the solution the penalty function changes by less than its own rounding error.
    size = goal.force * norm + abs(goal.loss) + penalty * length(search.x / scales.columns)
    roundoff = 100 * np.finfo(c.dtype).eps * size
    roundoff += 10 * penalty * norm * length(scales.rounding / rows) + goal.roundoff * goal.force
    slope = xp.minimum(goal.g @ plan.d - penalty * gain, 0)
    return _Merit(penalty, slope, roundoff, 1e-9 * goal.force * norm, 1e-3 * norm)


def _along_arc(values_after: Any, c: Array, plan: Plan, merit: _Merit, sizes: Sizes) -> Attempt:
    """Cut the step until the penalty function falls, and bend it where a straight one fails.

    An attempt finds the move, the bend to try next, and whether it has made progress.
    """
    xp, d, before = namespace(plan.d), plan.d, _miss(c, sizes)
    still = xp.zeros_like(d)

    def attempt(t: Array, last: Attempt) -> Attempt:
        _, bend, _ = last.found
        move = t * d + t**2 * bend
        c_new, growth = values_after(move)
        after = _miss(c_new, sizes)
        # NaN fails the comparison, so a step into it is cut like any other bad step.
        rise = growth + merit.penalty * (after - before)
        accepted = rise <= 1e-4 * t * merit.slope + merit.roundoff

        def correction() -> Array:
            return plan.correction(xp.where(plan.active, (c + t * plan.slopes - c_new) / t**2, 0))

        bend = branch(~last.again & ~accepted & xp.isfinite(after), correction, lambda: still)
        again = (t**2 * (bend @ bend) < d @ d) & (bend @ bend > 0)
        useful = (after < 0.999 * before) | (growth < -merit.gain) & (before < merit.near)
        found = select(accepted, move, still), select(again, bend, still), accepted & useful
        return Attempt(t, accepted, found, again)

    return backtrack(attempt, (still, still, FALSE), d.dtype.type(_SHORTEST))


def _score(c: Array, residual: Array, e: int) -> Float[Array, ""]:
    """Points near a solution come first, by their residuals. The others rank by violation."""
    return select(residual < _NEAR, residual - 1, abs(violation(c, e)).max())


def _look(
    problem: Problem, values: Constraints, expand: Callable[..., Any], tol: Any, search: _Search
) -> newton.Look:
    """Judge the search's point, and say how to leave it."""
    x, multipliers, xp = search.x, search.multipliers, namespace(search.x)
    local = expand(x, multipliers)
    infeasibility, residual = optimality(problem, x, multipliers, local)

    def retreat() -> _Search:
        halfway = _Search.at((x + search.anchor) / 2, len(multipliers), problem.sizes)
        return halfway._replace(anchor=search.anchor, idle=search.idle + 1)

    coarse = default_tolerance(x.dtype) ** 0.5
    finite, stuck = is_finite(local), search.idle >= newton.PATIENCE
    trouble = status.first(
        (~finite & (stuck | (x == search.anchor).all()), status.NON_FINITE),
        (stuck & (infeasibility > xp.maximum(tol, coarse)), status.INFEASIBLE),
        (stuck, status.STALLED),
        otherwise=status.RUNNING,
    )
    rows, columns, unit = local.scales.rows, local.scales.columns, local.goal.unit
    point = Point(x, multipliers, local.c, search.active, rows, columns, unit, search.saddle)
    newton_step = functools.partial(_step, problem, values, search, local)
    advance = functools.partial(branch, finite, newton_step, retreat)
    score = _score(local.c, residual, problem.sizes.equalities)
    final = residual <= coarse * tol
    return newton.Look(point, residual, residual <= tol, final, trouble, advance, score)


def _nudged(point: Point, report: Report, restarts: Array, k: int) -> Float[Array, " n"]:
    """A new start: near a saddle point, and further each time from an infeasible one."""
    xp, x = namespace(point.x), point.x
    nudges = np.random.default_rng(1).normal(0, len(x) ** -0.5, (_RESTARTS, len(x)))
    reach = select(report.converged, 0.1, 1 + 2 * restarts.astype(x.dtype) ** 2)
    nudge = xp.asarray(nudges, x.dtype)[restarts]
    return x + reach * xp.maximum(length(x[:k]), 1) * point.columns * nudge


def blank_point(problem: Problem, x: Float[Array, " n"], c: Float[Array, " m"]) -> Point:
    """A point for a loop to start from."""
    blank = _Search.at(x, len(c), problem.sizes)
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
        first = _Search.at(x, len(old.c), problem.sizes)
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
        c, _ = problem.split(values)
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
