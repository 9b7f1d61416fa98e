"""The smallest ½‖x[:k]‖² that meets constraints, by one quadratic program or a sequence of them.

Only the constraints and their derivatives are compiled. Given a start in NumPy, the host does the
rest.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.host import FALSE, branch, int32, namespace, repeat_while, select, to_host
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import applied, for_loop, program
from jaxkern.numerics.linalg.either import plus_diagonal
from jaxkern.numerics.optimise import implicit, newton
from jaxkern.numerics.optimise.affine import as_pytree
from jaxkern.numerics.optimise.constrained import kkt, qp
from jaxkern.numerics.optimise.constrained.linearisation import (
    Constraints,
    Sizes,
    directions,
    linearise,
)
from jaxkern.numerics.optimise.constrained.optimality import optimality
from jaxkern.numerics.optimise.constrained.qp import length
from jaxkern.numerics.optimise.constrained.sqp_step import Search, step
from jaxkern.numerics.optimise.runaway import unless_ran_away
from jaxkern.numerics.precision import default_tolerance
from jaxkern.numerics.status import Report

_RESTARTS = 3
MEND = "Use fewer centres or constraints."


class Point(NamedTuple):
    """An answer, with the scales and the active set that its derivative needs."""

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    saddle: Bool[Array, ""]


def _along_directions(fn: Callable[[Array], Any], x: Array, sizes: Sizes) -> tuple[Any, Any]:
    return jax.vmap(lambda v: jax.jvp(fn, (x,), (v,)), out_axes=(None, 0))(directions(x, sizes))


@program(mend=MEND)
def _slopes(constraints: Constraints, x: Array, *, sizes: Sizes) -> tuple[Array, Array]:
    """c(x), and its derivatives along `directions`."""
    return _along_directions(constraints, x, sizes)


@program(mend=MEND)
def _expand(
    constraints: Constraints, x: Array, multipliers: Array, *, sizes: Sizes
) -> tuple[Float[Array, " m"], Float[Array, "r m"], Float[Array, "r n"]]:
    """c(x), and the derivatives of c and of the gradient of λᵀc along `directions`."""

    def value_and_pullback(x: Array) -> tuple[Array, Array]:
        c, pullback = jax.vjp(constraints, x)
        return c, pullback(multipliers)[0]

    (c, _), (derivatives, curvature) = _along_directions(value_and_pullback, x, sizes)
    return c, derivatives, curvature


def _is_penalised(x: Array, sizes: Sizes) -> Any:
    return (np.arange(len(x)) < sizes.penalised).astype(x.dtype)


def solve_affine(
    constraints: Constraints, start: Float[Array, " n"], sizes: Sizes, tol: Array | float
) -> tuple[Point, Report]:
    """Solve a problem whose constraints are affine. The start matters to free unknowns only."""
    xp, (k, e), constraints = namespace(start), sizes, as_pytree(constraints)
    penalised = _is_penalised(start, sizes)
    x = start * (1 - penalised)
    c, derivatives = to_host(_slopes(constraints, x, sizes=sizes))
    linear = linearise(derivatives, x, sizes)
    rows, hard = linear.rows, x.dtype.type(0)
    problem = qp.Program(xp.diag(penalised), xp.zeros_like(x), linear.scaled(rows), c / rows, hard)
    answer = qp.solve(problem, e, identity=k == len(x))
    finite, data = xp.isfinite(c @ linear.rounding), abs(qp.violation(c / rows, e)).max()

    x, multipliers = x + linear.columns * answer.x, answer.multipliers / rows
    c = to_host(applied(constraints, x))
    verdict = optimality(x, c, multipliers, linear, sizes)
    # Infeasible means that every feasible point is provably far beyond the data or the answer.
    beyond_data = data * np.finfo(x.dtype).eps ** -0.25
    remote = xp.minimum(beyond_data, 10 * xp.maximum(data, length(answer.x)))
    outcome = status.first(
        (~finite, status.NON_FINITE),
        (verdict.residual <= tol, status.CONVERGED),
        ((verdict.infeasibility > tol) & (answer.radius > remote), status.INFEASIBLE),
        otherwise=status.STALLED,
    )
    active = qp.active_set(c / rows, answer.multipliers, e)
    point = Point(x, multipliers, active, rows, linear.columns, FALSE)
    return point, Report(verdict.residual, int32(1), outcome)


def _look(
    values: Constraints, expand: Callable[..., Any], sizes: Sizes, tol: Any, search: Search
) -> newton.Look:
    """Judge the search's point, and say how to leave it."""
    x, multipliers, xp = search.x, search.multipliers, namespace(search.x)
    c, derivatives, curvature = expand(x, multipliers)
    linear = linearise(derivatives, x, sizes, curvature)
    infeasibility, residual, _ = optimality(x, c, multipliers, linear, sizes)

    def newton_step() -> Search:
        bend = linear.columns[:, None] * curvature[: len(x)] * linear.columns
        H = plus_diagonal(xp.where(xp.isfinite(bend), -bend, 0), _is_penalised(x, sizes))
        return step(values, search, c, linear, H, sizes)

    def retreat() -> Search:
        halfway = Search.at((x + search.anchor) / 2, len(c), sizes)
        return halfway._replace(anchor=search.anchor, idle=search.idle + 1)

    coarse = default_tolerance(x.dtype) ** 0.5
    finite, stuck = xp.isfinite(c @ linear.rounding), search.idle >= newton.PATIENCE
    trouble = status.first(
        (~finite & (stuck | (x == search.anchor).all()), status.NON_FINITE),
        (stuck & (infeasibility > xp.maximum(tol, coarse)), status.INFEASIBLE),
        (stuck, status.STALLED),
        otherwise=status.RUNNING,
    )
    point = Point(x, multipliers, search.active, linear.rows, linear.columns, search.saddle)
    advance = functools.partial(branch, finite, newton_step, retreat)
    return newton.Look(point, residual, residual <= tol, residual <= coarse * tol, trouble, advance)


def _nudged(point: Point, report: Report, restarts: Array, sizes: Sizes) -> Float[Array, " n"]:
    """A new start: near a saddle point, and further each time from an infeasible one."""
    xp, x = namespace(point.x), point.x
    nudges = xp.asarray(
        np.random.default_rng(1).normal(0, len(x) ** -0.5, (_RESTARTS, len(x))), x.dtype
    )
    reach = select(report.converged, 0.1, 1 + 2 * restarts.astype(x.dtype) ** 2)
    return (
        x + reach * xp.maximum(length(x[: sizes.penalised]), 1) * point.columns * nudges[restarts]
    )


def solve_nonlinear(
    constraints: Constraints,
    start: Float[Array, " n"],
    sizes: Sizes,
    tol: Array | float,
    max_steps: Array | int,
) -> tuple[Point, Report]:
    """Find a local solution from `start`.

    A start at zero is often a point of symmetry, which Newton's steps never leave. So a search that
    ends on a saddle point, or infeasible, begins again from nearby.
    """
    values = for_loop(applied, as_pytree(constraints))
    expand = for_loop(_expand, as_pytree(constraints), sizes=sizes)
    look, m = functools.partial(_look, values, expand, sizes, tol), len(values(start))

    def unfinished(state: tuple[Point, Report, Array]) -> Array:
        point, report, restarts = state
        doubtful = select(report.converged, point.saddle, report.status == status.INFEASIBLE)
        return (restarts < 0) | doubtful & (restarts < _RESTARTS) & (report.steps < max_steps)

    def search(state: tuple[Point, Report, Array]) -> tuple[Point, Report, Array]:
        point, report, restarts = state
        x = branch(restarts < 0, lambda: start, lambda: _nudged(point, report, restarts, sizes))
        found = newton.iterate(
            look, Search.at(x, m, sizes), point, max_steps, taken=report.steps + 1
        )
        return *found, restarts + 1

    blank, before = Search.at(start, m, sizes), int32(-1)
    point = Point(start, blank.multipliers, blank.active, blank.rows, start, blank.saddle)
    first: Any = point, Report(blank.penalty, before, before), before
    point, report, _ = repeat_while(unfinished, search, first)
    return point, unless_ran_away(report, values, point.x, start, sizes.penalised)


class ConstrainedOptimum(implicit.Optimum):
    """The conditions on (x, λ), in which the active inequalities count as equalities.

    Attributes:
        gradient: The objective's gradient, whose parameters may move away from ½‖x[:k]‖².
    """

    gradient: Callable[[Array], Array]
    constraints: Constraints
    point: Point
    sizes: Sizes = eqx.field(static=True)

    def conditions(self, point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = point
        c, pullback = jax.vjp(self.constraints, x)
        force = pullback(jnp.where(self.point.active, multipliers, 0))[0]
        return self.gradient(x) - force, jnp.where(self.point.active, c, 0)

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = point
        active, rows, columns = self.point[2:5]
        multipliers = jnp.where(active, multipliers, 0)
        _, derivatives, curvature = _expand(self.constraints, x, multipliers, sizes=self.sizes)
        J = linearise(derivatives, x, self.sizes).J
        H = columns[:, None] * (jax.jacfwd(self.gradient)(x) - curvature[: len(x)]) * columns
        C = jnp.where(active[:, None], J * columns / rows[:, None], 0)
        system = kkt.factor(H, C, (~active).astype(x.dtype), self.sizes.equalities)
        dx, d_multipliers = kkt.solve_linearly(
            system, columns * right[0], right[1] / rows, passes=5
        )
        return columns * dx, d_multipliers / rows
